"""Solving A x = b from products with A alone.

An iteration's own residual drifts from the true one, which in float32 can hide any error. So each
run only proposes a correction, and a residual that is computed without cancellation judges it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.linalg.products import dot, stored

Linear = Callable[[jax.Array], jax.Array]

MAX_ROUNDS = 16
MAX_STEPS = 3_000
MAX_SWEEPS = 10_000


class System(NamedTuple):
    """What an iteration needs of A.

    Attributes:
        apply: x ↦ A x, quickly.
        apply_exactly: the same, with an error that is small beside the result.
        sweep: a rough inverse whose repetition always converges, however slowly.
        guess: a better rough inverse, with no such promise.
        norm: one in which `sweep` never lets the residual grow.
    """

    apply: Linear
    apply_exactly: Linear
    sweep: Linear
    guess: Linear
    norm: Linear


def tolerance(dtype: Any) -> float:
    """The relative residual that a solve must reach: 3e-6 in float32, 3e-13 in float64."""
    return float(jnp.finfo(dtype).eps) ** 0.8


def iterate(system: System, b: jax.Array, goal: jax.Array) -> jax.Array:
    """x [S] whose residual has a norm within `goal`, or NaN."""

    def improve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, residual, size, _, count = state
        # Unit size keeps squares from overflowing. Below the floor, a run's progress is not real.
        share = jnp.maximum(goal / size / 2, 4 * tolerance(b.dtype))
        change = _correction(system, residual / size, share, size)
        residual = stored(residual - system.apply_exactly(change))
        return x + change, residual, system.norm(residual), size, count + 1

    def unfinished(state: tuple[Any, ...]) -> jax.Array:
        _, _, size, before, count = state
        # The first round finds a huge x, whose rounding may leave a residual larger than b.
        return (size > goal) & ((size < before) | (count == 1)) & (count < MAX_ROUNDS)

    start = jnp.zeros_like(b), b, system.norm(b), jnp.full_like(goal, jnp.inf), jnp.int32(0)
    x, _, size, _, _ = lax.while_loop(unfinished, improve, start)
    return jnp.where(size <= goal, x, jnp.nan)


def _correction(system: System, b: jax.Array, share: jax.Array, scale: jax.Array) -> jax.Array:
    """Roughly `scale` · A⁻¹ b, by three methods in turn, until `share` of the residual is left."""
    size = _length(b)
    aim = share * size
    # Where a chain mixes fast, nothing beats repeating the guess.
    x, residual, left = _repeat(system, system.guess, jnp.zeros_like(b), b, aim, 0.7, MAX_STEPS)
    z, left = _bicgstab(system, residual, left, aim)
    # BiCGSTAB fails on some chains, such as long cycles.
    limit = jnp.where(left < size / 10, 0, MAX_SWEEPS)
    # Leaving through the loop stores the result. Older XLA would compute it anew in each reader,
    # and round it differently.
    found = jnp.where(limit == 0, scale * (x + system.guess(z)), 0)
    return _repeat(system, system.sweep, found, scale * b, scale * aim, jnp.inf, limit)[0]


def _length(x: jax.Array) -> jax.Array:
    return jnp.sqrt(dot(x, x))


def _repeat(
    system: System, inverse: Linear, x: jax.Array, residual: jax.Array, *limits: Any
) -> tuple[jax.Array, ...]:
    """Correct x by `inverse` until the aim is met, a step falls short of the rate, or the limit."""
    aim, rate, limit = limits

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, residual, size, _, count = state
        change = stored(inverse(residual))
        residual = stored(residual - system.apply(change))
        return x + change, residual, _length(residual), size, count + 1

    def unfinished(state: tuple[Any, ...]) -> jax.Array:
        _, _, size, before, count = state
        return (size > aim) & (count < limit) & ((count < 2) | (size <= rate * before))

    size = _length(residual)
    return lax.while_loop(unfinished, step, (x, residual, size, size, jnp.int32(0)))[:3]


class _Bicgstab(NamedTuple):
    z: jax.Array
    residual: jax.Array
    size: jax.Array
    direction: jax.Array
    rho: jax.Array
    best: tuple[jax.Array, jax.Array]
    patience: jax.Array
    steps: jax.Array


def _bicgstab(system: System, b: jax.Array, size: jax.Array, aim: jax.Array) -> tuple[Any, ...]:
    """The best z for A guess(z) = b by van der Vorst's method, and its residual's length."""
    # The usual shadow vector, b, breaks down at once when b is a single state.
    index = jnp.arange(len(b), dtype=jnp.uint32)
    noise = (index * index * jnp.uint32(2654435761) >> 8).astype(b.dtype) / 2**24
    shadow = stored(b + abs(b).mean() * noise)

    def image_of(z: jax.Array) -> jax.Array:
        return stored(system.apply(stored(system.guess(z))))

    def step(state: _Bicgstab) -> _Bicgstab:
        image = image_of(state.direction)
        alpha = state.rho / dot(shadow, image)
        half = stored(state.residual - alpha * image)
        half_image = image_of(half)
        squared = dot(half_image, half_image)
        omega = dot(half_image, half) / jnp.where(squared > 0, squared, 1)
        residual = stored(half - omega * half_image)
        rho, size = dot(shadow, residual), _length(residual)
        z, is_best = state.z + alpha * state.direction + omega * half, size < state.best[1]
        return _Bicgstab(
            z,
            residual,
            size,
            residual + rho / state.rho * alpha / omega * (state.direction - omega * image),
            rho,
            (jnp.where(is_best, z, state.best[0]), jnp.fmin(size, state.best[1])),
            jnp.where(is_best, 2 * state.steps + 500, state.patience),
            state.steps + 1,
        )

    def unfinished(state: _Bicgstab) -> jax.Array:
        return (state.size > aim) & (state.steps < jnp.minimum(state.patience, MAX_STEPS))

    counts = jnp.int32(500), jnp.int32(0)
    zeros = jnp.zeros_like(b)
    start = _Bicgstab(zeros, b, size, b, dot(shadow, b), (zeros, size), *counts)
    return lax.while_loop(unfinished, step, start).best
