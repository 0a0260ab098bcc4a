"""An estimator's local terms and a policy's scores, as tables over a finite MDP's outcomes.

The tables are [A, K, S, 1], so that they broadcast against D gradient coordinates on the last
axis, and a mean over a state's outcomes adds contiguous slices.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from pgjax import checks
from pgjax.criteria import Average
from pgjax.critic import Critic, Situation
from pgjax.envs.finite import FiniteMDP
from pgjax.envs.protocol import Transition
from pgjax.envs.stepping import record_step
from pgjax.estimators.forms import LocalEstimator
from pgjax.exact.refined import RefinedCritic, refined_terms
from pgjax.policies import Policy
from pgjax.struct import PyTree, Struct, static

Lane = tuple[LocalEstimator, Critic]

# Up to this many entries, all scores are found at once by reverse mode.
_LARGEST_SCORE_TABLE = 2**25


class Factor(NamedTuple):
    """A multiplier of each outcome, and 1 − that multiplier, formed without cancelling."""

    share: jax.Array
    leak: jax.Array

    def times(self, other: "Factor") -> "Factor":
        return Factor(self.share * other.share, self.leak + self.share * other.leak)


class Tables(NamedTuple):
    """x, b, κ and ω = wₜ₊₁/wₜ of every outcome, with what x and b lost to rounding."""

    signal: jax.Array
    signal_rest: jax.Array
    baseline: jax.Array
    baseline_rest: jax.Array
    decay: Factor
    weight: Factor


class Process(Struct):
    """The chain that a policy makes of an MDP, and the distribution [S] that it starts from.

    For average reward a terminal outcome restarts, so it becomes one outcome for each of the
    `num_restarts` possible first states.
    """

    mdp: FiniteMDP
    start: jax.Array
    action_probs: jax.Array
    num_restarts: int = static()

    def outcomes(self) -> tuple[jax.Array, Transition]:
        """Each outcome's probability given its action, and its result."""
        probs, successors, rewards, terminated = self.mdp.outcomes()
        if self.num_restarts:
            shares, restarts = jax.lax.top_k(self.mdp.initial, self.num_restarts)
            successors = jnp.where(terminated[..., None], restarts, successors[..., None])
            probs, successors, rewards = (
                jnp.broadcast_to(table, successors.shape).reshape(*probs.shape[:2], -1)
                for table in (probs[..., None] * shares, successors, rewards[..., None])
            )
            terminated = jnp.zeros(probs.shape, bool)
        tables = (probs, successors, rewards, terminated)
        probs, *result = (jnp.moveaxis(table, 0, 2)[..., None] for table in tables)
        return probs, Transition(*result)

    @property
    def joint_probs(self) -> jax.Array:
        """Each outcome's probability given its state."""
        return self.action_probs.T[:, None, :, None] * self.outcomes()[0]

    def tables(self, lanes: Sequence[Lane], time: jax.Array) -> Tables:
        """The terms of a step at `time`, with a first axis for the lanes."""
        mdp, (probs, result) = self.mdp, self.outcomes()
        actions, _, states, _ = jnp.indices(probs.shape, jnp.int32)
        flat = jax.tree.map(jnp.ravel, (states, actions, result[:3]))
        records = jax.vmap(lambda s, a, to: record_step(mdp, time, s, a, Transition(*to)))(*flat)
        discount = Factor(
            records.discounts, jnp.where(records.terminated, 1, mdp.criterion.one_minus_gamma)
        )
        survival = Factor(1.0 - records.terminated, 1.0 * records.terminated)
        possible = (probs > 0) & mdp.action_mask.T[:, None, :, None]

        def of_lane(estimator: LocalEstimator, critic: Critic) -> Tables:
            (signal, decay, baseline), rest = jax.tree.map(
                lambda term: jnp.where(possible.ravel(), term, 0),
                jax.vmap(partial(refined_terms, estimator, critic))(records, discount.leak),
            )
            # Where κ is the discount, its leak is the stored 1 − γ, with all its digits.
            decays = Factor(decay, (discount.share - decay) + discount.leak)
            weights = discount if estimator.discount_weighting else survival
            return Tables(signal, rest.signal, baseline, rest.baseline, decays, weights)

        return jax.tree.map(
            lambda *tables: jnp.stack(tables).astype(float).reshape(-1, *probs.shape),
            *(of_lane(*lane) for lane in lanes),
        )


def num_restarts(mdp: FiniteMDP) -> int:
    """How many states an ending may restart from, or 0 if none restarts."""
    if not isinstance(mdp.criterion, Average) or mdp.terminated is None:
        return 0
    if not checks.is_concrete(mdp.initial):
        return mdp.num_states
    return int(np.count_nonzero(mdp.initial, axis=-1).max())


def sees_time(critic: Critic, mdp: FiniteMDP) -> bool:
    """Whether the critic's outputs depend on the step."""
    try:
        # `vmap` refuses to leave unmapped an output that depends on the mapped input.
        jax.eval_shape(
            jax.vmap(lambda time: _outputs(critic, mdp, time), out_axes=None), jnp.arange(2)
        )
    except ValueError:
        return True
    return False


def tabulated(critic: Critic, mdp: FiniteMDP) -> Critic:
    """A critic that ignores the step as tables, so that a network runs once for each state."""
    if isinstance(critic, RefinedCritic):
        return critic
    return Critic.from_tables(*_outputs(critic, mdp, jnp.zeros((), jnp.int32)), critic.gain)


def _outputs(critic: Critic, mdp: FiniteMDP, time: jax.Array) -> tuple[PyTree, PyTree]:
    def in_state(state: jax.Array) -> tuple[PyTree, PyTree]:
        at, actions = Situation(state, mdp.observe(state), time), jnp.arange(mdp.num_actions)
        return critic.value(at), jax.vmap(critic.q_value, (None, 0))(at, actions)

    return jax.vmap(in_state)(jnp.arange(mdp.num_states, dtype=jnp.int32))


def score_columns(
    params: PyTree, policy: Policy, mdp: FiniteMDP
) -> Callable[[jax.Array], jax.Array]:
    """A function from W flat coordinates to their scores, [A, 1, S, W]."""
    flat, unravel = ravel_pytree(params)
    if policy.table or mdp.action_mask.size * flat.size > _LARGEST_SCORE_TABLE:

        def logits(flat: jax.Array) -> jax.Array:
            return mdp.action_distribution(unravel(flat), policy).logits.T[:, None]

        def column(index: jax.Array) -> jax.Array:
            direction = (jnp.arange(flat.size) == index).astype(flat.dtype)
            return jax.jvp(logits, (flat,), (direction,))[1]

        return jax.vmap(column, out_axes=-1)

    def in_state(seen: tuple[PyTree, jax.Array]) -> jax.Array:
        return jax.jacrev(lambda flat: policy(unravel(flat), *seen).logits)(flat)

    at_once = math.ceil(2**20 / (mdp.num_actions * flat.size))
    table = map_evenly(in_state, (mdp.observations, mdp.action_mask), at_once)
    return lambda indices: jnp.moveaxis(table[..., indices], 1, 0)[:, None]


def map_evenly(fn: Callable[[PyTree], PyTree], inputs: PyTree, at_once: int) -> PyTree:
    """`lax.map` with a batch size, but padded, so that no remainder compiles `fn` again."""
    size = len(jax.tree.leaves(inputs)[0])
    outputs = jax.lax.map(
        lambda rows: jax.vmap(fn)(jax.tree.map(lambda leaf: leaf[rows], inputs)),
        even_chunks(size, at_once),
    )
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], outputs)


def even_chunks(size: int, largest: int) -> jax.Array:
    """The indices below `size` in equal rows of at most `largest`; the last one may repeat."""
    count = math.ceil(size / max(largest, 1))
    indices = jnp.arange(count * math.ceil(size / count), dtype=jnp.int32)
    return jnp.minimum(indices, size - 1).reshape(count, -1)
