"""Chains whose steps take only a few different offsets, as on grids and in queues.

Their products need no gather or scatter, only shifted copies of a vector, which is over ten times
faster. They also mix slowly, so they are the chains that need the most products.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.linalg.products import dot

NUM_BANDS = 8


class Bands(NamedTuple):
    """M[s, (s + offsets[d]) mod S] = weights[d][s], which is all of M only if `complete`."""

    offsets: tuple[jax.Array, ...]
    weights: tuple[jax.Array, ...]
    complete: jax.Array

    @classmethod
    def of(cls, weights: jax.Array, successors: jax.Array) -> "Bands":
        """From outcome lists [S, K] that have no weight on staying in place."""
        size = len(weights)

        def steps(stride: int) -> jax.Array:
            """Each outcome's offset in every `stride`-th row, or 0 if it has no weight."""
            forward = successors[::stride] - jnp.arange(0, size, stride, successors.dtype)[:, None]
            forward = jnp.where(forward < 0, forward + size, forward)
            return jnp.where(weights[::stride] > 0, forward, 0)

        def search() -> tuple[jax.Array, ...]:
            every = steps(1)
            return lax.while_loop(
                lambda state: (state[0] < NUM_BANDS) & (state[1] > 0),
                partial(next_band, every),
                (jnp.int32(0), every.max(), *empty),
            )

        def next_band(every: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            count, offset, offsets, bands = state
            band = dot(jnp.where(every == offset, weights, 0), jnp.ones_like(weights[0]))
            smaller = jnp.where(every < offset, every, 0).max()
            return count + 1, smaller, offsets.at[count].set(offset), bands.at[count].set(band)

        # A few rows are enough to show that most chains are not banded.
        sample = jnp.sort(steps(-(-size // 16)).ravel())
        may_be = (sample[1:] != sample[:-1]).sum() <= NUM_BANDS
        empty = jnp.zeros(NUM_BANDS, successors.dtype), jnp.zeros((NUM_BANDS, size), weights.dtype)
        _, left_over, offsets, bands = lax.cond(
            may_be, search, lambda: (jnp.int32(0), jnp.int32(1), *empty)
        )
        return cls(tuple(offsets), tuple(bands), left_over == 0)

    def transposed(self) -> "Bands":
        backward = tuple(len(self.weights[0]) - offset for offset in self.offsets)
        shifted = tuple(
            _shifted(jnp.tile(band, 2), at) for band, at in zip(self.weights, backward, strict=True)
        )
        return Bands(backward, shifted, self.complete)

    def step(self, x: jax.Array) -> jax.Array:
        """M x."""
        twice = lax.optimization_barrier(jnp.concatenate([x, x]))
        terms = zip(self.weights, self.offsets, strict=True)
        return sum(band * _shifted(twice, offset) for band, offset in terms)  # type: ignore[return-value]


def _shifted(twice: jax.Array, offset: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(twice, offset, len(twice) // 2, allow_negative_indices=False)
