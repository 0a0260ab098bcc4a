import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgjax as pg
from tests.envs import support


def test_gridworld():
    grid = pg.problems.gridworld()
    assert_allclose(
        support.values(grid)[:5], [3.308996, 8.789292, 4.427619, 5.322368, 1.492179], 2e-6
    )
    best = [21.977485, 24.419428, 21.977485, 19.419428, 17.477485]
    assert_allclose(support.best_values(grid)[:5], best, rtol=2e-6)


def test_frozen_lakes_map_gives_gymnasiums_table():
    ours = pg.problems.grid_from_map("SFFF\n FHFH\n FFFH\n HFFG", slip=2 / 3)
    theirs = pg.from_gymnasium("FrozenLake-v1", ours.criterion)
    for mine, wanted in zip(support.dense(ours), support.dense(theirs), strict=True):
        assert_allclose(mine, wanted, atol=1e-7)


def test_walls_rewards_and_several_starts():
    grid = pg.problems.grid_from_map(
        ["S#$", "S~."], pg.Episodic(), rewards={"$": 10, "~": -3}, terminal="$", step_reward=-1
    )
    assert_allclose(support.best_values(grid), [3, 0, 0, 4, 8, 9])
    assert_allclose(grid.initial, [0.5, 0, 0, 0.5, 0, 0])


def test_slip_and_rewards_can_be_traced():
    def build(slip, prize):
        return pg.problems.grid_from_map(["S.G"], slip=slip, rewards={"G": prize})

    assert_allclose(support.values(jax.jit(build)(0.2, 3)), support.values(build(0.2, 3)), 1e-6)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        (["..G"], {}, "no start"),
        (["S.", "G"], {}, "row 1 has 1 cells"),
        (["S?"], {}, "row 0 has '\\?'"),
        (np.zeros((2, 2)), {}, "a string or a list of strings"),
        (["SG"], {"slip": 1.5}, "slip is 1.5"),
        (["SG"], {"rewards": {"goal": 1}}, "single characters"),
    ],
)
def test_bad_input_is_named(layout, options, message):
    with pytest.raises(ValueError, match=message):
        pg.problems.grid_from_map(layout, **options)
