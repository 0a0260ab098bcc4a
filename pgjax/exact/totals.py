"""The total reward until the chain leaks: the Bellman solve behind every unlimited horizon.

`solve` finds values, advantages and occupancy by whatever means keep them accurate. Derivatives
do not pass through those means: they come from differentiating the Bellman equation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.exact.bellman import Bellman
from pgjax.linalg import systems


class Totals(NamedTuple):
    """Values [S], again as an unevaluated sum `coarse` + `fine`, advantages and occupancy."""

    values: jax.Array
    coarse: jax.Array
    fine: jax.Array
    advantages: jax.Array
    occupancy: jax.Array


@jax.custom_jvp
def solve(bellman: Bellman, probs: jax.Array, initial: jax.Array, held: jax.Array) -> Totals:
    """Evaluate the policy `probs` [S, A], with the value fixed at 0 in the `held` states [S].

    Every state must lead to a leak or to a held state.
    """
    zeros = jnp.zeros_like(initial)

    def attempt(state: _Search) -> _Search:
        found, first_guess, visits = _refined(state.bellman, probs, initial, state.held)
        is_first = (state.held == held).all()
        occupancy = jnp.where(is_first, found.occupancy, state.totals.occupancy)
        coarse = jnp.where(is_first, found.coarse, state.removed)
        fine = jnp.where(is_first, found.fine, found.values)
        # In a trap, a set that is left once in about 1/ε steps, refinement cannot resolve the
        # differences between values. But one value is accurate as it is: fix it, take it out of
        # the rewards by shaping, and what remains is a problem without that trap.
        anchor = jnp.argmax(visits)
        level = first_guess[anchor]
        shared = jnp.where(abs(first_guess - level) <= abs(level) / 2, level, 0)
        return _Search(
            Bellman(bellman.chain, state.bellman.advantages(shared, zeros), 0 * bellman.extra),
            state.held.at[anchor].set(True),
            state.removed + shared,
            Totals(coarse + fine, coarse, fine, found.advantages, occupancy),
            (visits[anchor] * jnp.finfo(visits.dtype).eps > 0.02) & ~state.held[anchor],
        )

    nothing = Totals(zeros, zeros, zeros, jnp.zeros_like(probs), zeros)
    start = _Search(bellman, held, zeros, nothing, jnp.array(True))
    return lax.while_loop(lambda state: state.trapped, attempt, start).totals


class _Search(NamedTuple):
    bellman: Bellman
    held: jax.Array
    removed: jax.Array
    totals: Totals
    trapped: jax.Array


def _refined(
    bellman: Bellman, probs: jax.Array, initial: jax.Array, held: jax.Array
) -> tuple[Totals, jax.Array, jax.Array]:
    """One solve and one refinement; also the unrefined values, and visits from a uniform start."""
    chain = bellman.chain.mix(probs).holding(held)
    method = systems.prepare(chain)

    def mean(table: jax.Array) -> jax.Array:
        return jnp.where(held, 0, (probs * table).sum(1))

    coarse = method.solve(mean(bellman.rewards + bellman.extra))
    fine = method.solve(mean(bellman.surplus(coarse, 0 * coarse)) + chain.drift(coarse))
    advantages, occupancy = bellman.advantages(coarse, fine), method.solve_transposed(initial)
    totals = Totals(coarse + fine, coarse, fine, advantages, occupancy)
    return totals, coarse, method.solve_transposed(jnp.full_like(initial, 1 / len(initial)))


@solve.defjvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Totals, Totals]:
    bellman, probs, initial, held = primals
    d_bellman, d_probs, d_initial, _ = tangents
    totals = solve(*primals)

    d_direct = jax.jvp(
        lambda bellman: bellman.advantages(totals.coarse, totals.fine), (bellman,), (d_bellman,)
    )[1]
    d_residual = jnp.where(held, 0, (d_probs * totals.advantages + probs * d_direct).sum(1))
    solver = systems.Solver.of(bellman.chain.mix(probs).holding(held))
    leak, occupancy = solver.chain.leak, lax.stop_gradient(totals.occupancy)
    # Differences are taken after removing the change that all values share, which may be huge.
    shared = (occupancy * d_residual).sum()
    d_values, d_fine = solver.solve(jnp.stack([d_residual, d_residual - leak * shared], 1)).T
    d_advantages = d_direct - bellman.chain.leak * shared - bellman.chain.apply(d_fine)

    def outflow(bellman: Bellman, probs: jax.Array) -> tuple[jax.Array, jax.Array]:
        chain = bellman.chain.mix(probs).holding(held)
        return jax.linear_transpose(chain.apply, initial)(totals.occupancy)[0], chain.leak

    d_outflow, d_leak = jax.jvp(outflow, (bellman, probs), (d_bellman, d_probs))[1]
    d_occupancy = solver.solve_transposed(d_initial - d_outflow)
    # All that enters must leak. Rounding breaks that balance, and the solve magnifies the gap.
    d_occupancy += occupancy * (d_initial - d_leak * totals.occupancy - leak * d_occupancy).sum()
    d_coarse = jnp.full_like(d_fine, shared)
    return totals, Totals(d_values, d_coarse, d_fine, d_advantages, d_occupancy)
