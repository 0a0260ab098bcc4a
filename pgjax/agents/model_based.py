"""Agents that know the model: exact gradient, exact natural gradient, and Newton's method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from pgjax.agents import truth
from pgjax.agents.agent import Agent, LearnerState, Metrics, Task
from pgjax.envs.finite import require_single
from pgjax.envs.protocol import Environment
from pgjax.exact import natural, values
from pgjax.optim.ascent import Ascent, Optimizer, as_amount, fixed_length, normalised
from pgjax.optim.trust_region import newton_step
from pgjax.policies import Policy
from pgjax.struct import PyTree


class _Settings(NamedTuple):
    ascent: Ascent
    entropy: jax.Array | None
    max_kl: jax.Array | None = None


def exact_gradient(
    params: PyTree,
    policy: Policy,
    env: Environment,
    *,
    optimizer: Optimizer = optax.adam,
    learning_rate: Any = None,
    entropy: Any = None,
) -> Agent:
    """Ascent along ∇J of a finite MDP or an LQR. For `policies.direct` it is projected ascent.

    Args:
        params: the first parameters, or a function from each seed's key to them.
        policy: the policy.
        env: a finite MDP, a stack of them, or an LQR.
        optimizer: an optax optimiser, or a function of the learning rate: `optax.sgd` for plain
            ascent, `pg.optim.fixed_length` for steps of a given length. Line searches work.
        learning_rate: for such a function; by default 0.1 for a table of logits, else 0.01.
        entropy: τ, to climb J with τ times the policy's entropy added to each reward.

    >>> import optax
    >>> mdp, logits = pg.problems.bandit(), jnp.zeros((1, 3))
    >>> agent = pg.agents.exact_gradient(logits, pg.policies.softmax, mdp, optimizer=optax.sgd(0.4))
    >>> print(f'{pg.train(jax.random.key(0), agent, num_updates=99)["gap"][-1]:.4f}')
    0.0273
    """
    task = _task(params, policy, env)
    ascent = Ascent.of(optimizer, learning_rate, 0.1 if policy.table == "logits" else 0.01)
    return Agent(_init, _gradient_step, task, _Settings(ascent, _tau(entropy)))


def exact_natural_gradient(
    params: PyTree,
    policy: Policy,
    env: Environment,
    *,
    optimizer: Optimizer = fixed_length,
    learning_rate: Any = None,
    max_kl: Any = None,
    entropy: Any = None,
) -> Agent:
    """Ascent along F⁺∇J of a finite MDP.

    By default each step has the Euclidean length `learning_rate`, which suits rewards of any size;
    `optimizer=optax.sgd` gives the textbook θ + η F⁺∇J. With `max_kl` the step is instead the one
    whose KL is that, to second order. The rest is as in `exact_gradient`.
    """
    task = _task(params, policy, env)
    require_single(task.first().env)
    if max_kl is None:
        ascent = Ascent.of(optimizer, learning_rate, 1.0 if policy.table == "logits" else 0.05)
        return Agent(_init, _natural_step, task, _Settings(ascent, _tau(entropy)))
    if optimizer is not fixed_length or learning_rate is not None or entropy is not None:
        raise ValueError("max_kl sets the step: leave out optimizer, learning_rate and entropy.")
    settings = _Settings(Ascent.of(optax.sgd, 1, 1), None, as_amount(max_kl, "max_kl"))
    return Agent(_init, _natural_step, task, settings)


def newton(
    params: PyTree,
    policy: Policy,
    env: Environment,
    *,
    max_radius: Any = 1.0,
    entropy: Any = None,
) -> Agent:
    """Newton's method in a trust region, on Hessian-vector products. J never falls.

    No step is longer than `max_radius`, since a long one that helps at first can leave a softmax
    saturated on the wrong actions. The rest is as in `exact_gradient`.
    """
    task = _task(params, policy, env)
    if policy.table == "probs":
        raise ValueError(
            "newton takes unconstrained steps, which policies.direct does not allow. Use "
            "policies.softmax, or exact_gradient for projected ascent."
        )
    return Agent(
        _newton_init, _newton_step, task, as_amount(max_radius, "max_radius"), _tau(entropy)
    )


def _task(params: PyTree, policy: Policy, env: Environment) -> Task:
    task = Task.of(params, policy, env)
    if not truth.is_known(task):
        raise ValueError(
            "An exact method needs a finite MDP, or an LQR with policies.linear_gaussian, but env "
            f"is a {type(env).__name__}. Use a sampled one, such as pg.agents.batch."
        )
    return task


def _tau(entropy: Any) -> jax.Array | None:
    return None if entropy is None else as_amount(entropy, "entropy")


def _objective(task: Task, entropy: jax.Array | None) -> Callable[[PyTree], jax.Array]:
    weight = 0.0 if entropy is None else entropy
    return lambda params: values.objective(params, task.policy, task.env, entropy_weight=weight)


def _init(key: jax.Array, task: Task, settings: _Settings) -> LearnerState:
    params = task.first_params(key)
    return LearnerState(params, settings.ascent.init(params))


def _gradient_step(
    key: jax.Array, state: LearnerState, task: Task, settings: _Settings
) -> tuple[LearnerState, Metrics]:
    objective = _objective(task, settings.entropy)
    value, gradient = jax.value_and_grad(objective)(state.params)
    params, optimizer = settings.ascent.step(
        state.params, gradient, state.optimizer, value=-value, value_fn=lambda x: -objective(x)
    )
    return LearnerState(task.feasible(params), optimizer), {
        "gradient_norm": normalised(gradient)[1]
    }


def _natural_step(
    key: jax.Array, state: LearnerState, task: Task, settings: _Settings
) -> tuple[LearnerState, Metrics]:
    problem: Any = (state.params, task.policy, task.env)
    if settings.max_kl is None:
        weight = 0.0 if settings.entropy is None else settings.entropy
        direction = natural.natural_gradient(*problem, entropy_weight=weight)
    else:
        direction = natural.natural_step(*problem, settings.max_kl)
    params, optimizer = settings.ascent.step(state.params, direction, state.optimizer)
    return LearnerState(task.feasible(params), optimizer), {}


def _newton_init(
    key: jax.Array, task: Task, max_radius: jax.Array, entropy: jax.Array | None
) -> LearnerState:
    return LearnerState(task.first_params(key), max_radius)


def _newton_step(
    key: jax.Array,
    state: LearnerState,
    task: Task,
    max_radius: jax.Array,
    entropy: jax.Array | None,
) -> tuple[LearnerState, Metrics]:
    step = newton_step(_objective(task, entropy), state.params, state.optimizer, max_radius)
    return LearnerState(step.params, step.radius), {
        "radius": step.radius,
        "accepted": step.accepted,
    }
