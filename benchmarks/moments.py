"""M1: exact moments against the sampling that would pin one variance down to 1%."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pgjax as pg
from benchmarks.harness import Case
from pgjax.sampling.lengths import resolve_num_steps

GAMMA, LAM, STANDARD_ERROR = 0.99, 0.9, 0.01
# The baseline is quickest in chunks of about this many seeds, and all would not fit at once.
CHUNK = 4_096


def frozen_lake_moments(quick: bool) -> Iterator[Case]:
    from benchmarks import baselines

    key, mdp = jax.random.key(0), pg.from_gymnasium("FrozenLake-v1", pg.Discounted(GAMMA))
    problem = (jnp.zeros((16, 4)), pg.policies.softmax, mdp)
    estimators, num_steps = pg.estimators.classic(LAM), resolve_num_steps(None, *problem)

    # The standard error falls with the root of the seeds, so one long run says how many it takes.
    pilot = pg.compare(key, *problem, num_seeds=2**21, exact=False)
    variance, error = pilot["reinforce"].total_variance
    num_seeds = round(pilot.num_seeds * float(error / variance / STANDARD_ERROR) ** 2)
    num_chunks = math.ceil(num_seeds / CHUNK / (8 if quick else 1))
    model, known = baselines.Model(*mdp.outcomes(), mdp.initial), pg.exact.evaluate(*problem)

    def sampled() -> list[Any]:
        arguments = (problem[0], model, known.values, known.q_values, GAMMA, LAM)
        return [
            baselines.variance_study(chunk_key, *arguments, num_seeds=CHUNK, num_steps=num_steps)
            for chunk_key in jax.random.split(key, num_chunks)
        ]

    def exact(num_steps: int | None) -> list[Any]:
        return [pg.exact.moments(e, *problem, num_steps=num_steps) for e in estimators.values()]

    for length, episodes in [(None, "uncut"), (num_steps, f"{num_steps} steps")]:
        yield Case(
            f"FrozenLake-v1, 7 estimators, {episodes}, against {num_seeds:,} seeds",
            lambda length=length: exact(length),  # type: ignore[misc]
            sampled,
            check,
            len(estimators),
            "estimators",
            num_seeds / (num_chunks * CHUNK),
        )


def check(exact: list[Any], chunks: list[Any]) -> None:
    """The baseline's six estimators must be within their standard errors of the exact figures."""
    mean, variance = np.moveaxis(np.array(exact[:6], float), 1, 0)
    means, variances = np.moveaxis(np.array(chunks, float), 1, 0)
    distance = ((means.mean(0) - mean) ** 2).sum((1, 2))
    assert np.all(distance < 16 * variance.sum((1, 2)) / (CHUNK * len(chunks))), "means differ"
    totals = variances.sum((2, 3))
    error = totals.std(0, ddof=1) / np.sqrt(len(chunks))
    assert np.all(abs(totals.mean(0) - variance.sum((1, 2))) < 5 * error), "variances differ"


WORKLOADS = {"M1": frozen_lake_moments}
