"""A finite horizon, by backward induction on values that are kept in two parts."""

import jax
import jax.numpy as jnp
from jax import lax

from pgjax import checks
from pgjax.exact.bellman import Bellman, Evaluation
from pgjax.linalg.compensated import constant, two_sum

Values = tuple[jax.Array, jax.Array]


def backup(bellman: Bellman, later: Values, rough: jax.Array) -> jax.Array:
    """q − `rough` [S, A], for a constant `rough` [S] near the values one step before `later`."""
    coarse, fine = later
    change, change_error = two_sum(coarse, -rough)
    rewards, error = two_sum(bellman.rewards, change[:, None])
    extra = bellman.extra + error + (change_error + fine)[:, None]
    return Bellman(bellman.chain, rewards, extra).advantages(coarse, fine)


def require_room(bellman: Bellman, horizon: int) -> None:
    """Refuse a horizon whose tables [H, S, A] cannot be held."""
    size = 3 * horizon * bellman.rewards.size * bellman.rewards.dtype.itemsize
    checks.require_memory(size, f"A horizon of {horizon:,}", "Shorten it, or leave it out.")


def evaluate_steps(
    bellman: Bellman, probs: jax.Array, initial: jax.Array, horizon: int
) -> Evaluation:
    """J and the tables of every step, [H, S] and [H, S, A]."""
    require_room(bellman, horizon)
    chain = bellman.chain.mix(probs)
    rewards = (probs * (bellman.rewards + bellman.extra)).sum(1)

    def earlier(later: Values, _: None) -> tuple[Values, tuple[jax.Array, ...]]:
        rough = constant(rewards + chain.step(jnp.add(*later)))
        excess = backup(bellman, later, rough)
        fine = (probs * excess).sum(1)
        return (rough, fine), (
            rough + fine,
            bellman.q_values(jnp.add(*later)),
            excess - fine[:, None],
        )

    def onward(occupancy: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        # Rows sum to 1 − leak only to rounding, which would add up over a long horizon.
        pushed = chain.push(occupancy)
        mass, due = pushed.sum(), (occupancy * chain.leak).sum()
        excess = (occupancy - pushed).sum() - due
        scale = jnp.where(due < mass, excess / jnp.where(due < mass, mass, 1), 0)
        return pushed + pushed * lax.stop_gradient(scale), occupancy

    zeros = jnp.zeros_like(initial)
    first, (values, q_values, advantages) = lax.scan(
        earlier, (zeros, zeros), length=horizon, reverse=True
    )
    occupancy = lax.scan(onward, initial, length=horizon)[1]
    objective = (initial * jnp.add(*first)).sum()
    yes = jnp.array(True)
    return Evaluation(objective, values, q_values, advantages, occupancy, yes, yes)
