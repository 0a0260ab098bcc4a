"""The exact objective of a policy, its gradient, and its values and occupancy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pgjax import checks
from pgjax.criteria import Average
from pgjax.critic import Critic
from pgjax.distributions import Categorical
from pgjax.envs.finite import FiniteMDP, checked_params
from pgjax.exact import average, horizon, totals
from pgjax.exact.bellman import Bellman, Evaluation, centred
from pgjax.linalg import graph
from pgjax.policies import Policy
from pgjax.struct import PyTree


def objective(params: PyTree, policy: Policy, mdp: Any, *, entropy_weight: Any = 0.0) -> jax.Array:
    """J, differentiable to any order in the parameters and in the MDP's arrays.

    `entropy_weight` τ adds τ times the policy's entropy to the reward of every step.
    """
    params = checked_params(params, policy, mdp)
    return require_solved(_objective(params, policy, mdp, as_weight(entropy_weight)), mdp)


def gradient(params: PyTree, policy: Policy, mdp: Any, *, entropy_weight: Any = 0.0) -> PyTree:
    """∇J, shaped like `params`. It is `jax.grad(objective)`."""
    params = checked_params(params, policy, mdp)
    return require_solved(_gradient(params, policy, mdp, as_weight(entropy_weight)), mdp)


def evaluate(
    params: PyTree, policy: Policy, mdp: FiniteMDP, *, entropy_weight: Any = 0.0
) -> Evaluation:
    """J, V, Q, the advantages and the occupancy, all differentiable: see `Evaluation`."""
    params = checked_params(params, policy, mdp)
    evaluation = _evaluate(params, policy, mdp, as_weight(entropy_weight))
    require_solved(evaluation.objective, mdp)
    return evaluation


def critic(params: PyTree, policy: Policy, mdp: Any) -> Critic:
    """The policy's exact V, Q and gain. Unreachable states that have no value get 0."""
    return critic_of(evaluate(params, policy, mdp), mdp)


def critic_of(evaluation: Evaluation, mdp: FiniteMDP) -> Critic:
    """The exact critic, from an evaluation that is already at hand."""
    return _critic(evaluation, isinstance(mdp.criterion, Average))


def evaluate_table(policy: Categorical, mdp: FiniteMDP, weight: jax.Array | None) -> Evaluation:
    """`evaluate` for the distributions [S, A] of all states, with no checks."""
    bellman, probs = Bellman.of(mdp).with_entropy(policy, weight), policy.probs
    bellman, probs, initial = promoted((bellman, probs, mdp.initial))
    endless = jnp.zeros(mdp.num_states, bool)
    if isinstance(mdp.criterion, Average):
        found = average.evaluate(bellman, probs, initial)
    elif mdp.criterion.horizon:
        found = horizon.evaluate(bellman, probs, initial, mdp.criterion.horizon)
    else:
        endless = graph.endless_states(lax.stop_gradient(bellman.chain.mix(probs)))
        total = totals.solve(bellman, probs, initial, endless)
        values, ends = total.values, ~(endless & (initial > 0)).any()
        tables = values, bellman.q_values(values), total.advantages, total.occupancy
        found = Evaluation((initial * values).sum(), *tables, ends, jnp.array(True))
    solved = found.solved & jnp.isfinite(found.objective)
    lost = bellman.chain.step(endless.astype(probs.dtype)) > 0
    lost = endless[:, None] | (lost & mdp.action_mask)
    q_values = jnp.where(mdp.action_mask, found.q_values, found.values[..., None])
    advantages = jnp.where(mdp.action_mask, centred(found.advantages, probs), 0)
    numbers = (
        found.objective,
        jnp.where(endless, jnp.nan, found.values),
        jnp.where(lost, jnp.nan, q_values),
        jnp.where(lost, jnp.nan, advantages),
        found.occupancy,
    )
    return Evaluation(*checks.nan_unless(solved, numbers), solved, found.single_class)


def promoted(tree: PyTree) -> PyTree:
    """`tree` with all its floats in the widest type among them."""
    is_float = lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating)  # noqa: E731
    dtype = jnp.result_type(*filter(is_float, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


def as_weight(entropy_weight: Any) -> jax.Array | None:
    """The entropy weight as a scalar array, or None for a plain 0, which costs nothing."""
    if isinstance(entropy_weight, int | float) and entropy_weight == 0:
        return None
    weight = checks.as_numbers(entropy_weight, "entropy_weight")
    checks.require_shape(weight, "entropy_weight", (), "[]")
    valid = checks.require(
        (weight >= 0) & (weight < jnp.inf), "entropy_weight", "must be finite and at least 0."
    )
    return checks.nan_unless(valid, checks.as_float(weight, "entropy_weight"))


def require_solved(result: PyTree, mdp: FiniteMDP) -> PyTree:
    """`result`, or an error that gives the likely cause if it is concrete and not finite."""
    for leaf in jax.tree.leaves(result):
        if checks.is_concrete(leaf):
            checks.require(
                checks.namespace(leaf).isfinite(leaf).all(),
                "mdp",
                f"has no finite objective under this policy and {mdp.criterion}.",
            )
    return result


@jax.jit
def _evaluate(params: PyTree, policy: Policy, mdp: FiniteMDP, weight: Any) -> Evaluation:
    return evaluate_table(mdp.action_distribution(params, policy), mdp, weight)


@jax.jit
def _objective(params: PyTree, policy: Policy, mdp: FiniteMDP, weight: Any) -> jax.Array:
    return evaluate_table(mdp.action_distribution(params, policy), mdp, weight).objective


_gradient = jax.jit(jax.grad(_objective))


@jax.jit(static_argnums=1)
def _critic(evaluation: Evaluation, has_gain: bool) -> Critic:
    values, q_values = (
        jnp.where(evaluation.solved & jnp.isnan(table), 0, table)
        for table in (evaluation.values, evaluation.q_values)
    )
    return Critic.from_tables(values, q_values, evaluation.objective if has_gain else 0.0)
