import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pgjax import stats


def test_merged_blocks_keep_a_small_variance_beside_a_large_mean(float32):
    samples = np.random.default_rng(0).normal(1000, 1, (1000, 1000)).astype(np.float32)
    empty = stats.Tally(*jnp.zeros(3))
    total = jax.lax.scan(
        lambda so_far, block: (stats.merge(so_far, stats.tally(block)), None), empty, samples
    )[0]
    assert total.variance == pytest.approx(samples.var(dtype=np.float64, ddof=1), rel=1e-5)
    assert total.mean == pytest.approx(samples.mean(dtype=np.float64), rel=1e-6)


@pytest.mark.parametrize("size", [1, 8, 13, 32])
def test_sum_rows_is_a_sum(size):
    rows, weights = jnp.arange(3.0 * size).reshape(size, 3), jnp.arange(1.0 * size)
    np.testing.assert_allclose(stats.sum_rows(weights, rows, of=jnp.multiply), weights @ rows)


def test_the_jackknife_of_a_mean_is_its_standard_error():
    samples = np.random.default_rng(0).normal(size=20)
    left_out = (samples.sum() - samples) / 19
    error = stats.jackknife_error(jnp.mean(samples), left_out, jnp.ones(20))
    assert error == pytest.approx(samples.std(ddof=1) / np.sqrt(20), rel=1e-5)
