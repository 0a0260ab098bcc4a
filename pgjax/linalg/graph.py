"""Which states lead to which: the part of a chain that does not depend on the weights' sizes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.linalg.chain import Chain


def largest_reachable(chain: Chain, labels: jax.Array) -> jax.Array:
    """For each state, the largest of `labels` [S] (booleans, or integers ≥ 0) that it can reach."""
    nothing = jnp.zeros((), labels.dtype)
    edges = chain.weights > 0

    def spread(old: jax.Array) -> jax.Array:
        new = jnp.maximum(old, jnp.where(edges, chain.at_successors(old), nothing).max(-1))
        if chain.restart is not None and chain.target is not None:
            restarted = jnp.where(chain.target > 0, old, nothing).max()
            new = jnp.maximum(new, jnp.where(chain.restart > 0, restarted, nothing))
        return new

    return _settle(spread, labels)


def can_enter(chain: Chain, states: jax.Array) -> jax.Array:
    """True for each row that leads to one of `states` [S] in one step."""
    return chain.step(states.astype(chain.leak.dtype)) > 0


def entered_from(chain: Chain, states: jax.Array) -> jax.Array:
    """True [S] where one of `states` [S] leads in one step."""
    return chain.push(states.astype(chain.leak.dtype)) > 0


def reached_from(chain: Chain, states: jax.Array) -> jax.Array:
    """True [S] at `states` [S] and wherever they lead."""
    return _settle(lambda old: old | entered_from(chain, old), states)


def endless_states(chain: Chain) -> jax.Array:
    """True [S] where a state can reach a set of states that nothing leaks from."""
    return largest_reachable(chain, ~largest_reachable(chain, chain.leak != 0))


def recurrent_classes(chain: Chain, priority: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The closed classes of a chain without leak, each named by its state of highest `priority`.

    Returns:
        For each state, a head of a class that it can reach, which for a recurrent state is that
        of its own class; and whether it can reach only that one.
    """
    order = jnp.argsort(priority).astype(jnp.int32)
    last = chain.size - 1
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(chain.size, dtype=jnp.int32))
    best = largest_reachable(chain, rank)
    # A head sees nothing above itself, and all that it reaches can come back to it.
    is_head = last - largest_reachable(chain, last - best) == rank
    highest, lowest = jax.vmap(lambda x: largest_reachable(chain, jnp.where(is_head, x, 0)))(
        jnp.stack([rank, last - rank])
    )
    return order[highest], highest == last - lowest


def _settle(update: Callable[[jax.Array], jax.Array], start: jax.Array) -> jax.Array:
    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        new = update(state[0])
        return new, (new != state[0]).any()

    return lax.while_loop(lambda state: state[1], step, (start, jnp.array(True)))[0]
