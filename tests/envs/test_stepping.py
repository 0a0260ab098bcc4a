import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgjax as pg
from pgjax.envs import stepping
from tests.envs.support import assert_mean

COIN = pg.Policy(lambda params, observation: pg.Categorical(params))
run_episode = jax.jit(stepping.run_episode, static_argnums=5)


class Counter(pg.Environment):
    """Counts up and pays 1. Stepping on from its end gives NaN, as a real simulator may."""

    end: int
    limit: int

    def reset(self, key):
        return jnp.zeros(())

    def step(self, key, state, action):
        state = jnp.where(state < self.end, state + 1, jnp.nan)
        return pg.Transition(state, 1, state >= self.end, state >= self.limit)


@pytest.mark.parametrize(
    ("criterion", "end", "limit", "discounts", "weights", "cut"),
    [
        (pg.Discounted(0.5), 2, 9, [0.5, 0, 0, 0], [1, 0.5, 0, 0], []),
        (pg.Discounted(0.5), 9, 2, [0.5, 0.5, 0, 0], [1, 0.5, 0, 0], [1]),
        (pg.Discounted(0.5), 2, 2, [0.5, 0, 0, 0], [1, 0.5, 0, 0], []),
        (pg.Discounted(0.5), 9, 9, [0.5] * 4, [1, 0.5, 0.25, 0.125], [3]),
        (pg.Episodic(3), 9, 9, [1, 1, 0, 0], [1, 1, 1, 0], []),
        (pg.Average(), 2, 9, [1] * 4, [0.25] * 4, [3]),
    ],
    ids=["ending", "time limit", "both", "num_steps", "horizon", "restart"],
)
def test_how_an_episode_ends(criterion, end, limit, discounts, weights, cut):
    env = Counter(criterion, end, limit)
    episode = run_episode(jax.random.key(0), np.zeros(2), COIN, env, np.zeros(()), 4)
    assert_allclose(episode.discounts, discounts)
    assert_allclose(episode.weights, weights, rtol=1e-6)
    assert_allclose(episode.rewards, np.sign(weights))
    assert np.flatnonzero(episode.truncated).tolist() == cut
    assert np.isfinite(episode.next_observations).all()
    assert episode.next_observations[1] == (0 if isinstance(criterion, pg.Average) else 2)


def test_action_and_outcome_are_independent_and_masks_hold():
    rewards = np.broadcast_to(np.eye(3, 2), (2, 3, 2))
    mask = [[True, True, False]] * 2
    mdp = pg.FiniteMDP.from_dense(
        np.full((2, 3, 2), 0.5), rewards, [1, 0], pg.Episodic(), action_mask=mask
    )
    episode = run_episode(jax.random.key(0), np.zeros(3), COIN, mdp, np.int32(0), 4000)
    assert np.asarray(episode.actions).max() == 1
    assert_mean(episode.rewards, 0.5)
