from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import pgjax as pg


@jax.jit
def step(logits, gradient, max_kl):
    divergence = partial(pg.kl_divergence, logits)
    return pg.optim.kl_step(divergence, logits, gradient, max_kl, 0.0, 10)


@pytest.mark.parametrize("scale", [1e-25, 1.0])
def test_a_small_step_is_the_natural_gradient_of_that_kl(scale):
    logits, rewards = np.array([0.0, 1, -1]), np.array([1.0, 0, 3])
    probs = softmax(logits)
    gradient = probs * (rewards - probs @ rewards)
    natural = np.linalg.pinv(np.diag(probs) - np.outer(probs, probs), 1e-10) @ gradient
    after, kl = step(logits, scale * gradient, 1e-3)
    shares = (after - logits) / (np.sqrt(2e-3 / (gradient @ natural)) * natural)
    np.testing.assert_allclose(shares, shares[0], rtol=1e-3)
    assert 0.9 < shares[0] < 1.001
    assert 0.85e-3 < kl <= 1e-3


def test_a_step_is_shortened_where_the_quadratic_model_fails():
    # Towards a rare action the model allows 7.7 in the logit, whose KL is over 0.3.
    logits = np.array([0.0, 0, -8])
    after, kl = step(logits, np.array([-0.5, -0.5, 1]), 0.005)
    taken = rel_entr(softmax(logits), softmax(np.float64(after))).sum()
    assert 0.0005 < taken <= 0.005
    assert kl == pytest.approx(taken, rel=1e-3)


def test_no_gradient_takes_no_step_and_nan_is_passed_on():
    after, kl = step(np.zeros(3), np.zeros(3), 0.01)
    assert not after.any()
    assert kl == 0
    assert np.isnan(step(np.zeros(3), np.full(3, np.nan), 0.01)[0]).all()


class Bare(NamedTuple):
    """A distribution with no `kl_divergence`."""

    inner: pg.Categorical

    def log_prob(self, action):
        return self.inner.log_prob(action)


def test_the_sampled_kl_is_right_with_and_without_a_closed_form():
    mdp, old, new = pg.problems.bandit(), jnp.zeros((1, 3)), jnp.array([[0.5, 0, -0.5]])
    first = pg.rollout(jax.random.key(0), old, pg.policies.softmax, mdp, num_steps=1)
    # One episode for each action, which the old policy takes equally often.
    batch = jax.tree.map(lambda field: np.stack([field] * 3), first)
    batch = batch.replace(actions=np.arange(3)[:, None], action_masks=None)
    bare = pg.Policy(lambda logits, state: Bare(pg.Categorical(logits[state])))
    for policy in (pg.policies.softmax, bare):
        kl = jax.jit(pg.optim.sampled_kl)(new, old, policy, batch, batch.weights)
        assert kl == pytest.approx(rel_entr(1 / 3, softmax(np.float64(new))).sum(), rel=1e-5)
