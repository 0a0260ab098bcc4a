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
    offsets = groups.means - groups.means[0]
    shift = stats.sum_rows(counts, offsets, of=jnp.multiply) / count
    mean, offsets = groups.means[0] + shift, offsets - shift
    squares = groups.squares + stats.sum_rows(counts, offsets, of=lambda n, offset: n * offset**2)
    total = squares.sum(0)

    # Leaving a group out moves the mean by −step × its offset, so three products give the rest.
    error, unit = mean - gradient[:, None], gradient[:, None] / jnp.linalg.norm(gradient)
    along = jnp.sum(mean * unit, axis=0)
    across = mean - along * unit
    distances, offsets_along, offsets_across = (
        jnp.sum(offsets * other, axis=1) for other in (offsets, unit, across)
    )
    offsets_error = jnp.sum(offsets * error, axis=1)

    def figures(kept: jax.Array, total: jax.Array, step: Any) -> tuple[jax.Array, ...]:
        bias_squared = jnp.sum(error**2, 0) - 2 * step * offsets_error + step**2 * distances
        sideways = jnp.sum(across**2, 0) - 2 * step * offsets_across
        sideways += step**2 * (distances - offsets_along**2)
        cosine = jnp.cos(
            jnp.arctan2(jnp.sqrt(jnp.maximum(sideways, 0)), along - step * offsets_along)
        )
        cosine = jnp.where(jnp.any(mean != 0, axis=0), cosine, jnp.nan)
        return jnp.broadcast_arrays(total / (kept - 1), total / kept + bias_squared, cosine)  # type: ignore[return-value]

    step = counts / (count - counts)
    whole = [figure[0] for figure in figures(count, total, 0.0)]
    left_out = figures(count - counts, total - groups.totals - count * step * distances, step)
    variance, mse, cosine = (
        Measured(value, stats.jackknife_error(value, others, groups.counts))
        for value, others in zip(whole, left_out, strict=True)
    )
    bias = Measured(jnp.linalg.norm(error, axis=0), jnp.sqrt(variance.value / count))
    return Summary(mean, squares / (count - 1), variance, bias, mse, cosine)
