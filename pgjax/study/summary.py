"""From the totals of groups of seeds to each lane's figures and their standard errors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pgjax import stats
from pgjax.sampling.groups import Groups


class Measured(NamedTuple):
    """A sampled figure and its standard error."""

    value: Any
    error: Any


class Summary(NamedTuple):
    """The sampled figures of L lanes: `mean` and `variance` are [D, L], and the rest [L]."""

    mean: Any
    variance: Any
    total_variance: Measured
    bias: Measured
    mse: Measured
    cosine: Measured


@jax.jit
def summarise(groups: Groups, gradient: jax.Array) -> Summary:
    """The figures against the exact `gradient` [D], with errors by a jackknife over the groups.

    The error of the bias is the root mean square distance of the sampled mean from its
    expectation, which is also the bias that noise alone would show.
    """
    counts, count = groups.counts[:, None], groups.counts.sum()
    origin = groups.means[0]
    mean = origin + stats.sum_rows(counts, groups.means, of=lambda n, m: n * (m - origin)) / count
    between = stats.sum_rows(counts, groups.means, of=lambda n, m: n * (m - mean) ** 2)
    squares = groups.squares + between

    # Everything is split along ∇J and across it, where a cosine near 1 keeps its digits.
    length = jnp.linalg.norm(gradient)
    unit = (gradient / jnp.where(length == 0, 1, length))[:, None]
    total, along = stats.sum_rows(squares, mean, unit, of=lambda s, m, u: jnp.stack([s, m * u]))
    across = mean - along * unit
    across_squared = stats.sum_rows(across, of=jnp.square)

    def products(means: jax.Array, mean: jax.Array, unit: jax.Array, across: jax.Array) -> Any:
        offsets = means - mean
        return jnp.stack([offsets**2, offsets * unit, offsets * across])

    by_coordinate = jnp.moveaxis(groups.means, 1, 0)
    distances, offsets_along, offsets_across = stats.sum_rows(
        by_coordinate, mean, unit, across, of=products
    )

    # Leaving a group out moves the mean by −step × its offset. Row 0 leaves none out.
    def with_whole(rows: jax.Array) -> jax.Array:
        return jnp.pad(rows, ((1, 0), (0, 0)))

    step, kept = counts / (count - counts), count - with_whole(counts)
    totals = total - with_whole(groups.totals + count * step * distances)
    forwards = along - with_whole(step * offsets_along)
    change = step**2 * (distances - offsets_along**2) - 2 * step * offsets_across
    sideways = jnp.sqrt(jnp.maximum(across_squared + with_whole(change), 0))
    biases = jnp.hypot(forwards - length, sideways)
    cosines = forwards / jnp.where(length == 0, jnp.nan, jnp.hypot(forwards, sideways))
    variance, mse, cosine = (
        Measured(rows[0], stats.jackknife_error(rows[0], rows[1:], groups.counts))
        for rows in (totals / (kept - 1), totals / kept + biases**2, cosines)
    )
    bias = Measured(biases[0], jnp.sqrt(variance.value / count))
    return Summary(mean, squares / (count - 1), variance, bias, mse, cosine)
