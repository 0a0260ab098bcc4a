"""Evaluating a table of action probabilities, under any criterion."""

import jax
import jax.numpy as jnp
from jax import lax

from pgjax import checks
from pgjax.criteria import Average, Criterion, Discounted
from pgjax.distributions import Categorical
from pgjax.envs.finite import FiniteMDP
from pgjax.exact import average, horizon, totals
from pgjax.exact.bellman import Bellman, Evaluation
from pgjax.linalg import graph
from pgjax.struct import PyTree


def evaluate_table(policy: Categorical, mdp: FiniteMDP, weight: jax.Array | None) -> Evaluation:
    """`evaluate` for the distributions [S, A] of all states, with no checks."""
    policy, mdp, weight = promoted((policy, mdp, weight))
    bellman, probs = Bellman.of(mdp).with_entropy(policy, weight), policy.probs
    endless = endless_states(bellman, probs, mdp.criterion)
    found = solve_policy(bellman, probs, mdp, endless)[0]
    q_values = jnp.where(mdp.action_mask, found.q_values, found.values[..., None])
    advantages = jnp.where(mdp.action_mask, policy.centred(found.advantages), 0)
    values, solved = found.values, jnp.isfinite(found.objective + found.occupancy.max())
    if endless is not None:
        solved &= ~(endless & (mdp.initial > 0)).any()
        lost = endless[:, None] | (mdp.action_mask & graph.can_enter(bellman.chain, endless))
        values = jnp.where(endless, jnp.nan, values)
        q_values, advantages = (jnp.where(lost, jnp.nan, x) for x in (q_values, advantages))
    numbers = found.objective, values, q_values, advantages, found.occupancy
    return Evaluation._make((*checks.nan_unless(solved, numbers), solved, found.single_class))


def solve_policy(
    bellman: Bellman, probs: jax.Array, mdp: FiniteMDP, endless: jax.Array | None
) -> tuple[Evaluation, jax.Array | None]:
    """The raw evaluation, with 0 at `endless` states; for average reward, also E[Δ gain] [S, A]."""
    if isinstance(mdp.criterion, Average):
        evaluation, _, between = average.long_run(bellman, probs, mdp.initial)
        return evaluation, between.advantages
    if mdp.criterion.horizon:
        return horizon.evaluate_steps(bellman, probs, mdp.initial, mdp.criterion.horizon), None
    values, _, _, advantages, occupancy = totals.solve(bellman, probs, mdp.initial, endless)
    objective, yes = (mdp.initial * values).sum(), jnp.array(True)
    tables = values, bellman.q_values(values), advantages, occupancy
    return Evaluation(objective, *tables, yes, yes), None


def may_not_end(criterion: Criterion) -> bool:
    """Whether J exists only if the episodes end by themselves."""
    return not (criterion.horizon or isinstance(criterion, Average | Discounted))


def endless_states(bellman: Bellman, probs: jax.Array, criterion: Criterion) -> jax.Array | None:
    """True [S] where an episode may never end, or None if the criterion does not mind."""
    if not may_not_end(criterion):
        return None
    return graph.endless_states(lax.stop_gradient(bellman.chain.mix(probs)))


def promoted(tree: PyTree) -> PyTree:
    """`tree` with all its floats in the widest type among them."""

    def is_float(leaf: jax.Array) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.floating)

    dtype = jnp.result_type(*filter(is_float, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)
