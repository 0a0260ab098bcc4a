"""Turning a block of seeds into the mean and spread of each lane's estimate.

Every sampler gives the estimates that `estimate` gives; they differ in cost. A sampler works on F
features that are linear in the D parameters' gradient, and converts only the totals.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from pgjax import devices, stats
from pgjax.envs.finite import FiniteMDP
from pgjax.envs.protocol import Environment
from pgjax.estimators.forms import LocalEstimator, RolloutEstimator
from pgjax.policies import Policy
from pgjax.sampling.alias import add_at, look_up
from pgjax.sampling.credit import Credit
from pgjax.sampling.estimates import Lane, seed_estimates
from pgjax.sampling.walks import Walker
from pgjax.struct import PyTree, Struct, static

_LARGEST_SCORE_TABLE = 1 << 26
_ROWS_AT_ONCE = 128


class Sampler(Struct):
    """The common case: features are the gradient's own coordinates."""

    @property
    def shape(self) -> tuple[int, int]:
        """(F, L): the numbers of features and of lanes."""
        raise NotImplementedError

    @property
    def numbers_per_seed(self) -> int:
        """About how many numbers a seed holds while it runs, which also measures its time."""
        raise NotImplementedError

    @property
    def block_size(self) -> int:
        """The best number of seeds to run together on a CPU, where the cache decides."""
        return 128

    def features(self, keys: jax.Array, valid: jax.Array) -> jax.Array:
        """[B, F, L] for the seeds `keys` [B], and 0 for those not `valid`."""
        raise NotImplementedError

    def absorb(
        self, keys: jax.Array, valid: jax.Array, count: jax.Array, mean: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The mean [F, L] once these seeds join `count` others, and the squares that they add."""
        features = self.features(keys, valid)
        added = valid.sum(dtype=mean.dtype)
        mean, centre = stats.absorb(
            count, mean, added, stats.sum_rows(features) / jnp.maximum(added, 1)
        )
        return mean, self.squares(features, centre, valid)

    def squares(self, features: jax.Array, centre: jax.Array, valid: jax.Array) -> jax.Array:
        """The squared deviations from `centre`, summed over the `valid` seeds."""
        return stats.sum_rows(features, valid, of=lambda x, valid: (x - centre * valid) ** 2)

    def total(self, squares: jax.Array) -> jax.Array:
        """The squares summed over the gradient's coordinates, [L]."""
        return squares.sum(0)

    def in_parameters(self, means: jax.Array, squares: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Means [G, F, L] and squares as [G, D, L] and [D, L]."""
        return means, squares


@partial(jax.jit, static_argnames="num_steps")
def make_sampler(
    lanes: Sequence[Lane],
    params: PyTree,
    policy: Policy,
    env: Environment,
    start: jax.Array | None,
    num_steps: int,
) -> Sampler:
    """The cheapest sampler for these lanes, chosen from shapes alone."""
    general = _AnyEstimator(tuple(lanes), params, policy, env, start, num_steps)
    if not isinstance(env, FiniteMDP) or not all(isinstance(e, LocalEstimator) for e, _ in lanes):
        return general
    is_table = policy.table == "logits" and env.observed is None
    cells, size = env.action_mask.size, general.shape[0]
    # A backward pass costs a step a few times the parameters; the score table, a cell once.
    if not is_table and (cells > 16 * num_steps or cells * size > _LARGEST_SCORE_TABLE):
        return general
    actions = env.action_distribution(params, policy)
    walker = Walker.of(env, actions.probs, env.initial if start is None else start)
    credit = Credit.of(walker, lanes, num_steps)  # type: ignore[arg-type]
    if is_table:
        sparse = env.num_states > min(num_steps, 128) and devices.on_cpu()
        kind = _VisitedRows if sparse else _SoftmaxTable
        return kind(credit, actions.probs, -jnp.expm1(actions.logits))
    scores = _score_table(params, policy, env)
    if cells < size:
        return _Covariance(credit, scores, jnp.matmul(scores, scores.T, precision="highest"))
    return _ScoreTable(credit, scores)


class _AnyEstimator(Sampler):
    """Any estimator in any environment, by mapping `estimate` over the seeds."""

    lanes: tuple[Lane, ...]
    params: PyTree
    policy: Policy
    env: Environment
    start: jax.Array | None
    num_steps: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params)), len(self.lanes)

    @property
    def numbers_per_seed(self) -> int:
        episodes = sum(
            estimator.num_episodes(self.params) if isinstance(estimator, RolloutEstimator) else 1
            for estimator, _ in self.lanes
        )
        # A network's activations number about the root of its parameters, per layer.
        size = self.shape[0]
        return episodes * (self.num_steps * (32 + 4 * math.isqrt(size)) + 2 * size)

    @property
    def block_size(self) -> int:
        return 256

    def features(self, keys: jax.Array, valid: jax.Array) -> jax.Array:
        # The forward view gives the same estimate without a gradient for every step.
        lanes = [
            (e.replace(view="forward") if isinstance(e, LocalEstimator) else e, critic)
            for e, critic in self.lanes
        ]
        problem = (self.params, self.policy, self.env, self.start, self.num_steps)

        def of_seed(key: jax.Array) -> jax.Array:
            estimates = seed_estimates(key, lanes, *problem)
            return jnp.stack([ravel_pytree(each)[0] for each in estimates], -1).astype(float)

        return jnp.where(valid[:, None, None], jax.vmap(of_seed)(keys), 0)


class _ByCell(Sampler):
    """Local estimators on a finite MDP, from their credit summed by state and action."""

    credit: Credit

    @property
    def shape(self) -> tuple[int, int]:
        return self.credit.walker.mdp.action_mask.size, self.credit.width

    @property
    def numbers_per_seed(self) -> int:
        return (
            8 * self.credit.num_steps + self.credit.walker.mdp.action_mask.size * self.credit.width
        )

    def credit_by_cell(self, keys: jax.Array, valid: jax.Array) -> jax.Array:
        """[B, S, A, L]."""
        mdp = self.credit.walker.mdp
        moves, used = self.credit.walk(keys, valid)
        states, actions, _ = self.credit.walker.decode(moves)
        # Idle moves add their 0 to the last state.
        rows = jnp.arange(len(keys), dtype=jnp.int32) * mdp.num_states
        cells = (rows + jnp.minimum(states, mdp.num_states - 1)) * mdp.num_actions + actions
        sums = self.credit.sum_into(len(keys) * mdp.action_mask.size, cells, keys, moves, used)
        return sums.reshape(len(keys), mdp.num_states, mdp.num_actions, -1)


class _SoftmaxTable(_ByCell):
    """Tabular softmax, whose score needs no table. `complements` is 1 − π, to full accuracy."""

    probs: jax.Array
    complements: jax.Array

    @property
    def block_size(self) -> int:
        return min(max((1 << 17) // math.prod(self.shape), 32), 128)

    def features(self, keys: jax.Array, valid: jax.Array) -> jax.Array:
        gradients = _softmax_rows(self.credit_by_cell(keys, valid), self.probs, self.complements)
        return gradients.reshape(len(keys), *self.shape)


class _VisitedRows(_SoftmaxTable):
    """Tabular softmax with many states: a seed has rows only for the states that it visits."""

    @property
    def block_size(self) -> int:
        # Each block also makes a few passes over the whole table, which many seeds must share.
        return max(128, 32 * len(self.probs) // self.credit.num_steps)

    @property
    def numbers_per_seed(self) -> int:
        num_states, num_actions = self.probs.shape
        rows = min(self.credit.num_steps, num_states)
        return 8 * self.credit.num_steps + rows * num_actions * self.credit.width + num_states

    def absorb(
        self, keys: jax.Array, valid: jax.Array, count: jax.Array, mean: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        num_states, num_actions = self.probs.shape
        moves, used = self.credit.walk(keys, valid)
        states, actions, _ = self.credit.walker.decode(moves)
        rows, row_states, num_rows = _number_visits(states, used, num_states)
        cells = rows * num_actions + actions
        credit = self.credit.sum_into(len(row_states) * num_actions, cells, keys, moves, used)
        credit = credit.reshape(-1, _ROWS_AT_ONCE, num_actions, self.credit.width)
        row_states = row_states.reshape(-1, _ROWS_AT_ONCE)

        def over_rows(update: Any, first: Any) -> Any:
            return jax.lax.fori_loop(jnp.int32(0), -(-num_rows // _ROWS_AT_ONCE), update, first)

        def add_credit(part: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            at = row_states[part]
            return add_at(carry[0], at, credit[part]), add_at(carry[1], at, 1)

        def add_squares(part: jax.Array, sums: jax.Array) -> jax.Array:
            at = row_states[part]
            gradients = _softmax_rows(
                credit[part], look_up(self.probs, at), look_up(self.complements, at)
            )
            return add_at(sums, at, (gradients - look_up(centre, at)) ** 2)

        zeros = jnp.zeros((num_states, *credit.shape[2:]))
        sums, visitors = over_rows(add_credit, (zeros, zeros[:, 0, 0]))
        sums = _softmax_rows(sums, self.probs, self.complements)
        added = valid.sum(dtype=mean.dtype)
        mean, centre = stats.absorb(
            count, mean.reshape(zeros.shape), added, sums / jnp.maximum(added, 1)
        )
        squares = over_rows(add_squares, (added - visitors)[:, None, None] * centre**2)
        return mean.reshape(self.shape), squares.reshape(self.shape)


class _ScoreTable(_ByCell):
    """Any policy with few parameters: one product with its table of `scores` [S·A, D]."""

    scores: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.scores.shape[1], self.credit.width

    def features(self, keys: jax.Array, valid: jax.Array) -> jax.Array:
        credit = self.credit_by_cell(keys, valid).reshape(len(keys), len(self.scores), -1)
        return jnp.einsum("bcl,cd->bdl", credit, self.scores, precision="highest")


class _Covariance(_ByCell):
    """Any policy with more parameters than cells: only the credit's covariance is kept.

    `gram` is `scores` times its transpose.
    """

    scores: jax.Array
    gram: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scores), len(self.credit.lanes)

    def features(self, keys: jax.Array, valid: jax.Array) -> jax.Array:
        credit = self.credit_by_cell(keys, valid)[..., : len(self.credit.lanes)]
        return credit.reshape(len(keys), *self.shape)

    def squares(self, features: jax.Array, centre: jax.Array, valid: jax.Array) -> jax.Array:
        by_lane = jnp.moveaxis(features - centre * valid[:, None, None], 2, 0)
        return jnp.einsum("lbf,lbg->lfg", by_lane, by_lane, precision="highest")

    def total(self, squares: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.sum(squares * self.gram, axis=(1, 2)), 0)

    def in_parameters(self, means: jax.Array, squares: jax.Array) -> tuple[jax.Array, jax.Array]:
        half = jnp.einsum("lfg,gd->lfd", squares, self.scores, precision="highest")
        means = jnp.einsum("gfl,fd->gdl", means, self.scores, precision="highest")
        return means, jnp.maximum(jnp.sum(half * self.scores, axis=1), 0).T


def _softmax_rows(credit: jax.Array, probs: jax.Array, complements: jax.Array) -> jax.Array:
    """Σ_b credit_b ∂ln π_b/∂θ_a for `credit` [..., A, L], without cancelling where π_a is near 1."""
    others = stats.sum_rows(jnp.moveaxis(credit, -2, 0))[..., None, :] - credit
    return complements[..., None] * credit - probs[..., None] * others


def _number_visits(
    states: jax.Array, used: jax.Array, num_states: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One row for each seed and state that it visits, numbered without gaps.

    Returns the row of each of `states` [segments, steps, B], the state of each row (S for those
    not in use), and the number in use.
    """
    size = states.shape[-1]
    pairs = (states + (num_states + 1) * jnp.arange(size, dtype=jnp.int32)).reshape(-1, size)
    visits = jnp.arange(pairs.size, dtype=jnp.int32).reshape(pairs.shape)
    quick = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    chosen = look_up(
        jnp.zeros(size * (num_states + 1), jnp.int32).at[pairs].max(visits, **quick), pairs
    )
    is_chosen = (chosen == visits).astype(jnp.int32)
    counts, before = jax.lax.scan(
        lambda n, new: (n + new, n), jnp.zeros(size, jnp.int32), is_chosen
    )
    rows = look_up((before + jnp.cumsum(counts) - counts).ravel(), chosen)
    capacity = -(-size * min(len(pairs), num_states + 1) // _ROWS_AT_ONCE) * _ROWS_AT_ONCE
    row_states = (
        jnp.full(capacity, num_states, jnp.int32).at[rows].min(states.reshape(pairs.shape), **quick)
    )
    return rows.reshape(states.shape), row_states, counts.sum(dtype=jnp.int32)


def _score_table(params: PyTree, policy: Policy, mdp: FiniteMDP) -> jax.Array:
    """ψ(s, a) as [S·A, D]."""
    flat, unflatten = ravel_pytree(params)

    def of_state(observation: PyTree, mask: jax.Array) -> jax.Array:
        return jax.jacrev(lambda flat: policy(unflatten(flat), observation, mask).logits)(flat)

    return jax.vmap(of_state)(mdp.observations, mdp.action_mask).reshape(-1, len(flat))
