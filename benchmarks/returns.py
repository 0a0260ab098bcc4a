"""R1: returns, GAE and traces beside rlax, with time first and with the batch first."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pgjax as pg
from benchmarks.harness import Case

LAM = 0.9
SIZES = ((4096, 128), (64, 2048), (1, 2**20))


def scanned_traces(increments: jax.Array, decays: jax.Array) -> jax.Array:
    """rlax has no traces. Of the plain scans, this one, which shifts nothing, is the fastest."""

    def step(decayed: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        trace = decayed + now[0]
        return now[1] * trace, trace

    return jax.lax.scan(step, jnp.zeros((), increments.dtype), (increments, decays))[1]


def contenders() -> dict[str, tuple[Callable[..., Any], Callable[..., Any]]]:
    """Each side as a function of rewards, discounts, values, next values, and all T + 1 values."""
    import rlax

    return {
        "returns": (
            lambda r, d, v, next_v, all_v: pg.discounted_returns(r, d),
            lambda r, d, v, next_v, all_v: rlax.discounted_returns(r, d, 0.0),
        ),
        "λ-returns": (
            lambda r, d, v, next_v, all_v: pg.lambda_returns(r, d, next_v, LAM),
            lambda r, d, v, next_v, all_v: rlax.lambda_returns(r, d, next_v, LAM),
        ),
        "GAE": (
            lambda r, d, v, next_v, all_v: pg.gae(r, d, v, next_v, LAM),
            lambda r, d, v, next_v, all_v: rlax.truncated_generalized_advantage_estimation(
                r, d, LAM, all_v
            ),
        ),
        "traces": (
            lambda r, d, v, next_v, all_v: pg.eligibility_traces(r, d),
            lambda r, d, v, next_v, all_v: scanned_traces(r, d),
        ),
    }


def agree(ours: jax.Array, theirs: jax.Array) -> None:
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-5)


def returns(quick: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for batch, steps in [(64, 128)] if quick else SIZES:
        values = rng.normal(size=(steps + 1, batch))
        discounts = 0.99 * (rng.random((steps, batch)) > 0.01)
        arrays = rng.normal(size=(steps, batch)), discounts, values[:-1], values[1:], values
        for layout, axis in (("time first", 1), ("batch first", 0)):
            inputs = [jnp.asarray(array if axis else array.T, jnp.float32) for array in arrays]
            for name, (ours, theirs) in contenders().items():
                yield Case(
                    f"{name}, {batch:,} × {steps:,}, {layout}",
                    partial(jax.jit(ours if axis else jax.vmap(ours)), *inputs),
                    partial(jax.jit(jax.vmap(theirs, axis, axis)), *inputs),
                    agree,
                    batch * steps,
                    "steps",
                )


WORKLOADS = {"R1": returns}
