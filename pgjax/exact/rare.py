"""Refining an iterative solution whose gradient rests on rare events.

An iteration's errors are small beside its largest entry. Where the reward lies far from the start,
every state has a tiny occupancy or a tiny advantage, and those errors swamp the gradient. Each
round here solves again for only the residuals that are large beside their own state's terms, and
so reaches about five digits further down.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax import checks
from pgjax.exact.bellman import Bellman, Totals
from pgjax.linalg import krylov
from pgjax.linalg.compensated import two_sum
from pgjax.linalg.sparse import Sparse

# How far the largest occupancy times the largest advantage may exceed the largest of their
# products before the first solution is no longer trusted.
MAX_SPREAD = 16
MAX_ROUNDS = 40


class _Round(NamedTuple):
    totals: Totals
    residuals: tuple[jax.Array, jax.Array]
    doubt: jax.Array
    turns: jax.Array


def sharpened(
    bellman: Bellman, probs: jax.Array, initial: jax.Array, held: jax.Array | None, totals: Totals
) -> Totals:
    """`totals`, accurate wherever it matters to the gradient; or NaN if that cannot be reached."""
    tolerance, tiny = krylov.tolerance(probs.dtype), jnp.finfo(probs.dtype).tiny
    free = True if held is None else ~held

    def sizes(totals: Totals) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The largest occupancy, weighted advantage and product of the two."""
        stakes = abs(probs * totals.advantages).max(1) * free
        return totals.occupancy.max(), stakes.max(), abs(totals.occupancy * stakes).max()

    def refine() -> Totals:
        chain = bellman.chain.mix(probs).holding(held)
        method = Sparse.of(chain)

        def judged(totals: Totals, turns: jax.Array) -> _Round:
            coarse, fine = totals.coarse, totals.fine
            steps = abs(chain.at_successors(coarse) - coarse[:, None])
            scale = (chain.weights * steps).sum(1) + abs(fine)
            scale += (probs * abs(bellman.surplus(coarse, fine))).sum(1)
            of_values = (probs * totals.advantages).sum(1) * free
            residuals = (
                jnp.where(abs(of_values) > tolerance / 4 * scale, of_values, 0),
                method.unresolved(initial, totals.occupancy),
            )
            most_visits, most_stakes, largest = sizes(totals)
            harm = abs(residuals[0]).max() * most_visits + abs(residuals[1]).max() * most_stakes
            return _Round(totals, residuals, harm / jnp.maximum(largest, tiny**0.6), turns)

        def improve(now: _Round) -> _Round:
            units = [jnp.maximum(abs(residual).max(), tiny) for residual in now.residuals]
            change = units[0] * method.solve(now.residuals[0] / units[0])
            more = units[1] * method.solve_transposed(now.residuals[1] / units[1])
            coarse, fine = two_sum(now.totals.coarse, now.totals.fine + change)
            advantages = bellman.advantages(coarse, fine)
            totals = Totals(coarse + fine, coarse, fine, advantages, now.totals.occupancy + more)
            return judged(totals, now.turns + 1)

        first = _Round(
            totals, (0 * initial, 0 * initial), jnp.array(jnp.inf, probs.dtype), jnp.int32(0)
        )
        last = lax.while_loop(
            lambda now: (now.doubt > tolerance / 100) & (now.turns < MAX_ROUNDS), improve, first
        )
        return checks.nan_unless(last.doubt <= tolerance, last.totals)

    most_visits, most_stakes, largest = sizes(totals)
    return lax.cond(most_visits * most_stakes > MAX_SPREAD * largest, refine, lambda: totals)
