"""The critic that an agent starts with: the user's, or one with just the parts that are read."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from pgjax import checks
from pgjax.agents.agent import Task
from pgjax.agents.streams import episode
from pgjax.critic import Critic, Situation
from pgjax.distributions import as_categorical
from pgjax.envs.finite import FiniteMDP
from pgjax.estimators.forms import Estimator, RolloutEstimator
from pgjax.exact.variance import checked_critic
from pgjax.struct import PyTree, Struct, static
from pgjax.trajectories import MissingCriticError, Trajectory

HIDDEN = (64, 64)
# Values are sums of many rewards, which a layer of unit size would take long to reach.
OUTPUT_SCALE = 10.0


class FirstCritic(Struct):
    """A user's critic or function of a key; or, if `given` is None, which parts to make."""

    given: Critic | Callable[[jax.Array], Critic] | None
    values: bool = static(False)
    q_values: bool = static(False)

    def is_table(self, task: Task) -> bool:
        """Whether the critic is made of tables over a finite MDP's states."""
        if not isinstance(self.given, Critic):
            return self.given is None and isinstance(task.env, FiniteMDP)
        table = Critic.from_tables([0], [[0]])
        return self.given.value_fn in (None, table.value_fn) and self.given.q_fn in (
            None,
            table.q_fn,
        )

    def make(self, key: jax.Array, task: Task) -> Critic:
        """One seed's critic."""
        env = task.env
        if self.given is not None:
            critic = checked_critic(self.given(key) if callable(self.given) else self.given, env)
            return critic.replace(gain=checks.as_float(critic.gain, "critic's gain"))
        if not isinstance(env, FiniteMDP):
            return _networks(key, task, self.values, self.q_values)
        horizon = env.criterion.horizon
        shape = (*([horizon] if horizon else []), *env.action_mask.shape)
        return Critic.from_tables(
            jnp.zeros(shape[:-1]) if self.values else None,
            jnp.zeros(shape) if self.q_values else None,
        )


def first_critic(critic: Any, estimator: Estimator, task: Task) -> FirstCritic:
    """The user's `critic` once it is known to serve `estimator`, or else the least that does."""
    task = task.first()
    if hasattr(critic, "apply"):
        raise ValueError(
            "critic is a flax module: wrap it with pg.critics.from_flax(key, env, module)."
        )

    def estimate(first: FirstCritic) -> PyTree:
        key = jax.random.key(0)
        params, made = task.first_params(key), first.make(key, task)
        if isinstance(estimator, RolloutEstimator):
            simulate = Partial(episode, task=task, length=1)
            return estimator.gradient(key, params, task.policy, simulate, made)
        trajectory = episode(key, params, task, 1)
        return estimator.gradient(params, task.policy, trajectory, made)  # type: ignore[attr-defined]

    first = FirstCritic(Partial(critic) if callable(critic) else critic)
    while True:
        try:
            jax.eval_shape(lambda first=first: estimate(first))
        except MissingCriticError as error:
            part = "q_values" if "q_values" in str(error) else "values"
            if critic is not None or getattr(first, part):
                raise
            first = first.replace(**{part: True})
        else:
            return first


def _networks(key: jax.Array, task: Task, values: bool, q_values: bool) -> Critic:
    """Small tanh networks of the observation, and of the time left where there is a horizon."""
    params = task.first_params(key)
    steps: Trajectory = jax.eval_shape(lambda: episode(key, params, task, 1))
    record = jax.tree.map(lambda field: jnp.zeros(field.shape[1:], field.dtype), steps)
    horizon = task.env.criterion.horizon
    num_actions = None
    if q_values and jnp.issubdtype(record.actions.dtype, jnp.integer):
        distribution = task.policy(params, record.observations)
        num_actions = as_categorical(distribution, 0).num_actions
    network = _Network(horizon, num_actions)
    value_key, q_key = jax.random.split(key)
    return Critic(
        network.init(value_key, record.situations) if values else None,
        network.init(q_key, record.situations, record.actions) if q_values else None,
        jnp.zeros(()),
        network if values else None,
        network if q_values else None,
    )


class _Network(NamedTuple):
    horizon: int | None
    num_actions: int | None

    def inputs(self, at: Situation, action: jax.Array | None) -> jax.Array:
        if action is not None and self.num_actions:
            action = jax.nn.one_hot(action, self.num_actions)
        elapsed = at.time / self.horizon if self.horizon else None
        return ravel_pytree((at.observation, action, elapsed))[0].astype(float)

    def init(self, key: jax.Array, at: Situation, action: jax.Array | None = None) -> PyTree:
        sizes = (len(self.inputs(at, action)), *HIDDEN)
        draw = jax.nn.initializers.lecun_normal()
        layers = [
            (draw(part, shape, float), jnp.zeros(shape[1]))
            for part, shape in zip(jax.random.split(key, len(HIDDEN)), pairwise(sizes), strict=True)
        ]
        return [*layers, (jnp.zeros(sizes[-1]), jnp.zeros(()))]

    def __call__(self, layers: PyTree, at: Situation, action: jax.Array | None = None) -> jax.Array:
        hidden = self.inputs(at, action)
        for weights, bias in layers[:-1]:
            hidden = jnp.tanh(jnp.matmul(hidden, weights, precision="highest") + bias)
        return OUTPUT_SCALE * (jnp.sum(hidden * layers[-1][0]) + layers[-1][1])
