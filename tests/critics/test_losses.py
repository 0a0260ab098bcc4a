import jax
import jax.numpy as jnp
import numpy as np

import pgjax as pg
from pgjax.envs.stepping import record_step

CRITERION = pg.Discounted(0.9)
VALUES, Q_VALUES = [2.0, 3.0, 5.0], [[1.0, 4.0], [6.0, 7.0], [8.0, 9.0]]


def steps(criterion, terminated=(0, 0, 0), truncated=(0, 0, 0)):
    """0 → 1 → 2 → 0 by the actions 0, 1, 0, paying 1, 2, 3."""
    mdp, times = pg.problems.forest(criterion=criterion), jnp.arange(3)
    flags = (jnp.array(flags, bool) for flags in (terminated, truncated))
    results = pg.Transition((times + 1) % 3, times + 1.0, *flags)
    return jax.vmap(record_step, (None, 0, 0, 0, 0))(mdp, times, times, times % 2, results)


def test_no_gradient_leaks_into_the_target():
    first = jax.tree.map(lambda field: field[:1], steps(CRITERION))
    slope = jax.grad(pg.critics.loss)(pg.Critic.from_tables(VALUES), first, CRITERION, 0.0)
    np.testing.assert_allclose(slope.value_params, [-1.7, 0, 0], rtol=1e-6)


def test_a_cut_bootstraps_and_an_ending_does_not():
    critic = pg.Critic.from_tables(VALUES, Q_VALUES)
    for flags, middle in [({"truncated": (0, 1, 0)}, 2 + 0.9 * 5), ({"terminated": (0, 1, 0)}, 2)]:
        found = pg.critics.targets(critic, steps(CRITERION, **flags), CRITERION, 0.5)
        np.testing.assert_allclose(found.values, [1 + 0.45 * (3 + middle), middle, 4.8], 1e-6)
        np.testing.assert_allclose(found.q_values, [1 + 0.45 * (7 + middle), middle, 4.8], 1e-6)
        assert found.gain is None


def test_sarsa_without_values_learns_nothing_from_the_last_step():
    found = pg.critics.targets(
        pg.Critic.from_tables(None, Q_VALUES), steps(CRITERION), CRITERION, 1
    )
    np.testing.assert_allclose(found.q_values, [1 + 0.9 * (2 + 0.9 * 8), 2 + 0.9 * 8, 8], 1e-6)


def test_differential_targets_take_off_the_gain_and_have_no_discount():
    critic = pg.Critic.from_tables(VALUES, gain=1.5)
    found = pg.critics.targets(critic, steps(pg.Average()), pg.Average(), 1.0)
    np.testing.assert_allclose(found.values, [3.5, 4, 3.5])
    np.testing.assert_allclose(found.gain, [2, 4, 0])
