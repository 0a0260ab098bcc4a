"""The total reward until the chain leaks: the Bellman solve behind every unlimited horizon.

The solvers find values, advantages and occupancy by whatever means keep them accurate. Derivatives
do not pass through those means: they come from differentiating the Bellman equation.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.exact import solvers
from pgjax.exact.bellman import Bellman, Totals
from pgjax.linalg import systems


@jax.custom_jvp
def solve(bellman: Bellman, probs: jax.Array, initial: jax.Array, held: jax.Array | None) -> Totals:
    """Evaluate the policy `probs` [S, A], with the value fixed at 0 in the `held` states [S].

    Every state must lead to a leak or to a held state. With `held` None, every row must leak.
    """
    if held is None:
        return solvers.discounted(bellman, probs, initial)
    return solvers.undiscounted(bellman, probs, initial, held)


@solve.defjvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Totals, Totals]:
    bellman, probs, initial, held = primals
    d_bellman, d_probs, d_initial, _ = tangents
    totals = solve(*primals)

    d_direct = jax.jvp(
        lambda bellman: bellman.advantages(totals.coarse, totals.fine), (bellman,), (d_bellman,)
    )[1]
    d_residual = (d_probs * totals.advantages + probs * d_direct).sum(1)
    if held is not None:
        # A product, since `where` would turn the NaN of a failed solve into a gradient of 0.
        d_residual *= ~held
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
