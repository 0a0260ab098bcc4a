import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgjax as pg


@jax.jit
def mean_and_gradient(new, old, advantages):
    surrogate = lambda new: pg.optim.clipped_surrogate(new, old, advantages, 0.2).mean()  # noqa: E731
    return jax.value_and_grad(surrogate)(new)


@given(st.integers(0, 2**31))
def test_the_clipped_surrogate_and_its_gradient_match_rlax(seed):
    rlax = pytest.importorskip("rlax")
    new, old, advantages = jnp.asarray(np.random.default_rng(seed).normal(size=(3, 16)) * 0.3)
    expected = jax.value_and_grad(
        lambda new: -rlax.clipped_surrogate_pg_loss(jnp.exp(new - old), advantages, 0.2)
    )(new)
    for ours, theirs in zip(mean_and_gradient(new, old, advantages), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)


def test_a_clipped_ratio_that_overflows_has_a_gradient_of_zero():
    value, gradient = mean_and_gradient(jnp.zeros(16), jnp.full(16, -1000.0), jnp.ones(16))
    assert value == pytest.approx(1.2)
    assert not gradient.any()


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="advantages must have shape"):
        pg.optim.clipped_surrogate(np.zeros(3), np.zeros(3), np.zeros((3, 1)))
