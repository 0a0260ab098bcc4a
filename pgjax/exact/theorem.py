"""J with the policy gradient theorem for its derivative, so that J and ∇J cost one solve."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pgjax import checks
from pgjax.criteria import Average, Discounted
from pgjax.distributions import Categorical
from pgjax.envs.finite import FiniteMDP
from pgjax.exact import average, solvers, totals
from pgjax.exact.bellman import Bellman, Totals
from pgjax.exact.evaluation import endless_states, evaluate_table, promoted
from pgjax.linalg.batching import from_lanes, in_chunks, to_lanes
from pgjax.linalg.lanes import Lanes
from pgjax.linalg.products import stored, sum_of_products, total

# The most states, and the most actions, for which a batch is faster on the last axis.
MAX_IN_LANES = 32


def objective_of_table(policy: Categorical, mdp: FiniteMDP, weight: jax.Array | None) -> jax.Array:
    """J for the distributions [S, A] of all states, with no checks."""
    if mdp.criterion.horizon:
        return evaluate_table(policy, mdp, weight).objective
    return _objective(*promoted((policy, mdp, weight)))


@jax.custom_jvp
def _objective(policy: Categorical, mdp: FiniteMDP, weight: Any) -> jax.Array:
    return _solved(policy, mdp, weight)[0]


@_objective.defjvp
def _objective_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    policy = primals[0]
    objective, slopes, found, between = _solved(*primals)

    def surrogate(mdp: FiniteMDP, weight: Any) -> jax.Array:
        """A function with the derivatives of J in everything but the policy."""
        bellman, start = _bellman(policy, mdp, weight), found if between is None else between
        rows = (
            found.occupancy[:, None] * policy.probs * bellman.advantages(found.coarse, found.fine)
        )
        if between is not None:
            choice = bellman.chain.drift(between.coarse, between.fine)
            rows += between.occupancy[:, None] * policy.probs * choice
        return rows.sum() + (mdp.initial * start.values).sum()

    change = jax.jvp(surrogate, primals[1:], tangents[1:])[1]
    return objective, change + (slopes * tangents[0].weights).sum()


def _solved(policy: Categorical, mdp: FiniteMDP, weight: Any) -> "_Solved":
    size = mdp.num_states
    is_small = max(size, mdp.num_actions) <= MAX_IN_LANES
    if mdp.successors is None and is_small and isinstance(mdp.criterion, Discounted):
        # Fewer than 64 lanes are not vectorised, and a power of two collides in the cache.
        lanes = 8 + max(64, 1024 // size**2 * 4)
        return in_chunks(_theorem, lanes, _theorem_in_lanes)(policy, mdp, weight)
    return in_chunks(_theorem)(policy, mdp, weight)


class _Solved(NamedTuple):
    """J, its gradient in the policy's weights [S, A], and the solution, as in `LongRun`."""

    objective: jax.Array
    slopes: jax.Array
    found: Totals
    between: Totals | None = None


def _theorem(policy: Categorical, mdp: FiniteMDP, weight: Any) -> _Solved:
    bellman, probs = _bellman(policy, mdp, weight), stored(policy.probs)
    if isinstance(mdp.criterion, Average):
        evaluation, found, between = average.long_run(bellman, probs, mdp.initial)
        slopes = _slopes(policy, found) + _slopes(policy, between)
        return _checked(_Solved(evaluation.objective, slopes, found, between))
    endless = endless_states(bellman, probs, mdp.criterion)
    found = totals.solve(bellman, probs, mdp.initial, endless)
    ends = True if endless is None else ~(endless & (mdp.initial > 0)).any()
    return _checked(_Solved(total(mdp.initial * found.values), _slopes(policy, found), found), ends)


def _bellman(policy: Categorical, mdp: FiniteMDP, weight: Any) -> Bellman:
    return Bellman.of(mdp).with_entropy(policy, weight)


def _slopes(policy: Categorical, found: Totals) -> jax.Array:
    # The order matters: an occupancy times an advantage may overflow where a probability is tiny.
    return policy.gradient_of_mean(found.advantages) * found.occupancy[:, None]


def _checked(solved: _Solved, exists: Any = True) -> _Solved:
    return checks.nan_unless(exists & jnp.isfinite(solved.objective), solved)


class _PolicyInLanes(Categorical):
    _axis = 1

    def _sum(self, x: jax.Array) -> jax.Array:
        return stored(total(x, 1))[:, None]


class _RowsInLanes(NamedTuple):
    """What refinement needs of a `Chain`, for dense rows with a last axis of problems."""

    weights: jax.Array
    leak: jax.Array
    discount: Any

    def drift(self, *parts: jax.Array) -> jax.Array:
        axis = self.weights.ndim - 2
        changes = sum(x - jnp.expand_dims(x, range(1, axis + 1)) for x in parts)
        return self.discount * sum_of_products(self.weights, stored(changes), axis)


def _theorem_in_lanes(policy: Categorical, mdp: FiniteMDP, weight: Any) -> _Solved:
    """`vmap(_theorem)` for small dense discounted MDPs, with the batch on the last axis."""
    bellman = jax.vmap(_bellman)(policy, mdp, weight)
    arrays = bellman.chain.weights, bellman.rewards, policy.weights, mdp.initial
    weights, rewards, logits, initial = map(to_lanes, arrays)
    # These two are usually constants, which a plain transposition leaves unstored.
    leak, extra = (jnp.moveaxis(x, 0, -1) for x in (bellman.chain.leak, bellman.extra))
    policy = _PolicyInLanes(logits, policy.logarithmic)  # type: ignore[call-arg]
    rows, probs = _RowsInLanes(weights, leak, bellman.chain.discount), stored(policy.probs)
    matrix = stored(sum_of_products((rows.discount * probs)[:, :, None], weights, 1))
    chain = _RowsInLanes(matrix, total(probs * leak, 1), 1)
    bellman = Bellman(rows, rewards, extra)  # type: ignore[arg-type]
    coarse, fine, occupancy = solvers.refined(
        bellman, probs, initial, None, chain, Lanes.of(matrix, chain.leak)
    )
    advantages = stored(bellman.advantages(coarse, fine))
    found = Totals(coarse + fine, coarse, fine, advantages, occupancy)
    solved = _Solved(total(initial * found.values, 0), _slopes(policy, found), found)
    return jax.tree.map(lambda x: from_lanes(stored(x)), _checked(solved))
