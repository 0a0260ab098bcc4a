import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import pgjax as pg
from tests.envs.support import assert_mean


@jax.jit
def summary(first, second):
    return first.probs, first.logits, pg.entropy(first), pg.kl_divergence(first, second)


@given(st.integers(0, 2**31))
def test_categorical_agrees_with_scipy(seed):
    logits = 3 * np.random.default_rng(seed).normal(size=(2, 3, 4))
    p, q = special.softmax(logits, axis=-1)
    expected = p, np.log(p), stats.entropy(p, axis=1), stats.entropy(p, q, axis=1)
    for pair in (map(pg.Categorical, logits), (pg.Categorical(probs=2 * x) for x in (p, q))):
        for actual, wanted in zip(summary(*pair), expected, strict=True):
            assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def test_normal_and_its_gradients_agree_with_distrax():
    def parts(kind, mean, std):
        first, second = kind(mean[0], std[0]), kind(mean[1], std[1])
        return first.log_prob(mean[2]), first.entropy(), first.kl_divergence(second)

    def both(kind):
        def run(*args):
            return parts(kind, *args), jax.jacobian(parts, (1, 2))(kind, *args)

        return jax.tree.leaves(jax.jit(run)(*np.random.default_rng(0).uniform(1, 2, (2, 3, 2))))

    for ours, theirs in zip(both(pg.Normal), both(distrax.MultivariateNormalDiag), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_normal_samples_have_their_moments():
    drawn = jax.jit(pg.Normal.sample)(pg.Normal(np.full(20_000, 3), 2), jax.random.key(0))
    assert_mean(np.stack([drawn, (drawn - 3) ** 2], 1), [3, 4])


def test_a_masked_action_leaves_gradients_finite():
    logits = np.array([0, 1, -np.inf])
    value, slope = jax.jit(jax.value_and_grad(pg.entropy))(logits)
    assert_allclose(value, 0.5822031089, rtol=1e-6)
    assert_allclose(slope, [0.1966119332, -0.1966119332, 0], rtol=1e-6)
    divergence = jax.jit(jax.value_and_grad(pg.kl_divergence, (0, 1)))
    value, (_, slope) = divergence(logits, np.array([0, 0, -np.inf]))
    assert_allclose(value, np.log(2) - 0.5822031089, rtol=1e-5)
    assert_allclose(slope, [0.5 - special.expit(-1), 0.5 - special.expit(1), 0], rtol=1e-6)
    assert divergence(np.zeros(3), logits)[0] == np.inf


def test_every_action_masked():
    logits = np.full(2, -np.inf)
    with pytest.raises(ValueError, match="rules out every action"):
        pg.entropy(logits)
    with pytest.raises(ValueError, match="rules out every action"):
        pg.Categorical([0, 0]).masked([False, False])
    assert np.isnan(jax.jit(pg.entropy)(logits))
    assert np.isnan(jax.jit(lambda x: pg.Categorical(x).log_prob(0))(logits))


@pytest.mark.parametrize("action", [3, -1, 0.5])
def test_an_action_that_does_not_exist_is_not_clamped(action):
    distribution = pg.Categorical([0, 1, 2])
    with pytest.raises(ValueError, match="not one of 0 to 2"):
        distribution.log_prob(action)
    assert np.isnan(jax.jit(pg.Categorical.log_prob)(distribution, action))


def test_bfloat16_logits_are_sampled_in_float32():
    logits = np.tile(np.array([0, -7], jnp.bfloat16), (1_000_000, 1))
    assert_mean(jax.jit(lambda x: pg.Categorical(x).sample(jax.random.key(0)))(logits), 9.11e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.Categorical(), "one of logits and probs"),
        (lambda: pg.Categorical(1.0), "needs a last axis"),
        (lambda: pg.Categorical([0, np.nan]), r"logits\[1\] is nan"),
        (lambda: pg.Categorical(probs=[1.5, -0.5]), r"probs\[1\] is -0.5"),
        (lambda: pg.Categorical([0, 0]).masked([True] * 3), "there are 2 actions"),
        (lambda: pg.Normal(0, -1), "std must not be negative"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
