"""Gaussian elimination without subtraction, after Grassmann, Taksar and Heyman.

Each pivot is rebuilt as its row's leak plus its weights to the states that remain. Every other
step adds products of non-negative numbers, so each entry of the result keeps its relative accuracy
however nearly singular I − M is, and no pivoting is needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

BLOCK = 16


class Inverse(NamedTuple):
    """(I − M)⁻¹ = upper · diag(scale) · lower, with unit triangular factors.

    The product is never formed. Its entries can be huge and nearly equal, and their rounding would
    swamp the differences between the entries of a solution.
    """

    upper: jax.Array
    scale: jax.Array
    lower: jax.Array

    def solve(self, b: jax.Array) -> jax.Array:
        return _dot(self.upper, self.scale * _dot(self.lower, b))

    def solve_transposed(self, b: jax.Array) -> jax.Array:
        return _dot(_dot(b, self.upper) * self.scale, self.lower)


def factor(matrix: jax.Array, leak: jax.Array) -> Inverse:
    """Factorise I − M, from M [S, S] and its leak [S]. It holds NaN if Σ Mᵗ diverges."""
    size = len(leak)
    if size <= BLOCK:
        return _by_states(matrix, leak)
    extra = -size % BLOCK
    padded = jnp.pad(matrix, (0, extra)), jnp.pad(leak, (0, extra), constant_values=1)
    upper, scale, lower = _by_blocks(*padded)
    return Inverse(upper[:size, :size], scale[:size], lower[:size, :size])


def _by_states(matrix: jax.Array, leak: jax.Array) -> Inverse:
    index = jnp.arange(len(leak))

    def eliminate(state: tuple[jax.Array, jax.Array], k: jax.Array) -> tuple[tuple, jax.Array]:
        matrix, leak = state
        later = index > k
        pivot = leak[k] + jnp.where(later, matrix[k], 0).sum()
        scale = 1 / jnp.where(pivot > 0, pivot, jnp.nan)
        column = jnp.where(index == k, 0, matrix[:, k] * scale)
        row = jnp.where(index == k, 0, matrix[k])
        matrix = jnp.where(later[:, None] | later, matrix + column[:, None] * row, matrix)
        matrix = jnp.where(later[:, None] & (index == k), column[:, None], matrix)
        matrix = jnp.where((index == k)[:, None] & later, row * scale, matrix)
        return (matrix, leak + column * leak[k]), scale

    (matrix, _), scale = lax.scan(eliminate, (matrix, leak), index)
    return _unpack(matrix, scale)


def _by_blocks(matrix: jax.Array, leak: jax.Array) -> Inverse:
    size = len(leak)
    index = jnp.arange(size)

    def eliminate(state: tuple[jax.Array, jax.Array], start: jax.Array) -> tuple[tuple, tuple]:
        matrix, leak = state
        later = index >= start + BLOCK
        rows = lax.dynamic_slice_in_dim(matrix, start, BLOCK, 0)
        columns = lax.dynamic_slice_in_dim(matrix, start, BLOCK, 1)
        own_leak = lax.dynamic_slice_in_dim(leak, start, BLOCK)
        block = _by_states(
            lax.dynamic_slice_in_dim(rows, start, BLOCK, 1),
            own_leak + jnp.where(later, rows, 0).sum(1),
        )
        rows = lax.dynamic_update_slice_in_dim(_dot(block.lower, rows), block.lower, start, 1)
        columns = lax.dynamic_update_slice_in_dim(_dot(columns, block.upper), block.upper, start, 0)
        inside = (index >= start) & ~later
        scaled = columns * block.scale
        matrix = jnp.where(inside[:, None] | inside, 0, matrix) + _dot(scaled, rows)
        leak += _dot(scaled, _dot(block.lower, own_leak))
        done = jnp.where(later, 0, columns.T), block.scale, jnp.where(later, 0, rows)
        return (matrix, leak), done

    upper, scale, lower = lax.scan(eliminate, (matrix, leak), index[::BLOCK])[1]
    return Inverse(upper.reshape(size, size).T, scale.reshape(size), lower.reshape(size, size))


def _unpack(matrix: jax.Array, scale: jax.Array) -> Inverse:
    identity = jnp.eye(len(scale), dtype=matrix.dtype)
    return Inverse(jnp.triu(matrix, 1) + identity, scale, jnp.tril(matrix, -1) + identity)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")
