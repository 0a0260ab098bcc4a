import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from numpy.testing import assert_allclose
from scipy.special import softmax

import pgjax as pg
from tests.envs import support

GAMMA = pg.Discounted(0.99)
value_and_gradient = jax.jit(jax.value_and_grad(pg.exact.objective))


def tilted(mdp):
    return np.tile(np.arange(mdp.num_actions) / 2, (mdp.num_states, 1))


@pytest.mark.parametrize(
    ("name", "uniform", "tilted_value", "norm"),
    [
        ("FrozenLake-v1", 0.012356137, 0.00787099462, 0.0050126568),
        ("CliffWalking-v1", -1072.236027, -1330.28234, 1144.5424),
        ("CliffWalkingSlippery-v1", -1072.236027, -1001.60272, 452.23183),
        ("Taxi-v4", -384.804037, -681.715842, 13.214174),
    ],
)
def test_objectives_and_gradients(name, uniform, tilted_value, norm):
    mdp = pg.from_gymnasium(name, GAMMA)
    assert_allclose(value_and_gradient(0 * tilted(mdp), pg.policies.softmax, mdp)[0], uniform, 1e-5)
    value, slope = value_and_gradient(tilted(mdp), pg.policies.softmax, mdp)
    assert_allclose([value, np.linalg.norm(slope)], [tilted_value, norm], rtol=1e-5)


def test_the_time_limit_counts_only_as_a_horizon():
    taxi = pg.from_gymnasium("Taxi-v4", pg.Episodic())
    assert np.count_nonzero(taxi.initial) == 300
    assert_allclose(np.asarray(taxi.initial) @ support.values(taxi), -9681.79297, rtol=1e-6)
    for gamma, expected in [(0.99, -336.839426), (1, -771.090999)]:
        limited = taxi.with_criterion(pg.Discounted(gamma, horizon=200))
        value = pg.exact.objective(np.zeros((500, 6)), pg.policies.softmax, limited)
        assert_allclose(value, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [("FrozenLake-v1", {"desc": ["SFH", "FFG"]}), ("CliffWalkingSlippery-v1", {})],
)
def test_returns_in_the_real_environment_average_to_the_objective(name, options):
    env = gymnasium.make(name, max_episode_steps=12, **options)
    mdp = pg.from_gymnasium(env, pg.Discounted(0.9, horizon=12))
    logits, returns = tilted(mdp), np.zeros(2000)
    # The tilted policy is the same in every state, so its actions can be drawn in advance.
    plans = np.random.default_rng(0).choice(4, (len(returns), 12), p=softmax(logits[0]))
    env.reset(seed=0)
    for episode, plan in enumerate(plans):
        env.reset()
        for t, action in enumerate(plan):
            _, reward, terminated, _, _ = env.step(action)
            returns[episode] += 0.9**t * reward
            if terminated:
                break
    support.assert_mean(returns, float(pg.exact.objective(logits, pg.policies.softmax, mdp)))


def test_wrappers_that_only_watch_are_accepted():
    env = wrappers.RecordEpisodeStatistics(gymnasium.make("FrozenLake-v1", is_slippery=False))
    assert pg.from_gymnasium(env, GAMMA).num_outcomes == 1


class Table(gymnasium.Env):
    def __init__(self, table):
        self.P = table


def test_a_users_table_with_rows_of_different_lengths():
    table = [[[(0.5, 0, 1, False), (0.5, 0, 3, True)], [(1, 0, 0, True)]]]
    mdp = pg.from_gymnasium(Table(table), pg.Episodic(), initial=[1])
    assert_allclose(support.values(mdp), [4 / 3])


class Bonus(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward + 1, *rest


def lake():
    return gymnasium.make("FrozenLake-v1")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "dynamics.*not its table"),
        (lambda: "Blackjack-v1", "no transition table"),
        (lambda: "FrozenLake-v0", "Did you mean FrozenLake-v1"),
        (lambda: wrappers.TimeLimit(wrappers.ClipReward(lake(), 0, 0.5), 9), "in ClipReward"),
        (lambda: wrappers.FlattenObservation(lake()), "in FlattenObservation"),
        (lambda: wrappers.StickyAction(lake(), 0.25), "in StickyAction"),
        (Bonus, "Bonus overrides step"),
        (lambda: gymnasium.make_vec("FrozenLake-v1", 2), "one Gymnasium environment"),
        (lambda: Table({}), "pass the start"),
    ],
)
def test_what_the_table_cannot_show_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        pg.from_gymnasium(make(), GAMMA)


@pytest.mark.parametrize("table", [{}, {1: {0: [(1, 0, 0, False)]}}, [[[(1, 0, 0)]]]])
def test_a_malformed_table_is_refused(table):
    with pytest.raises(ValueError, match=r"must give P\[s\]\[a\]"):
        pg.from_gymnasium(Table(table), GAMMA, initial=[1])
