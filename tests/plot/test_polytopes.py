import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import pgjax as pg
from pgjax.plot.polytopes import value_polytope
from tests.envs import support


def test_the_shaded_set_holds_every_policy_and_the_path_is_its_values():
    rng = np.random.default_rng(0)
    rows, rewards = rng.dirichlet(np.ones(2), (2, 3)), rng.normal(size=(2, 3))
    mdp = pg.FiniteMDP.from_dense(rows, rewards, [1, 0], pg.Discounted(0.8))
    tables = rng.dirichlet(np.full(3, 0.7), (9, 2))
    values = [support.values(mdp, table) for table in tables]
    ax = value_polytope(mdp, {"_$x$": tables}, Figure().subplots(), policy=pg.policies.direct)
    inside = [face.contains_points(values) for face in ax.collections[0].get_paths()]
    assert np.any(inside, axis=0).all()
    assert_allclose(ax.lines[1].get_xydata()[0], support.best_values(mdp), rtol=1e-5)
    assert_allclose(ax.lines[2].get_xydata(), values, atol=1e-5)
    assert ax.get_legend().get_texts()[2].get_text() == r"_\$x\$"
    with pytest.raises(ValueError, match="pass policy="):
        value_polytope(mdp, {"plain": tables})


def test_other_problems_are_refused():
    for mdp in (pg.problems.forest(), pg.problems.two_state()):
        with pytest.raises(ValueError, match=r"two states.*discounted"):
            value_polytope(mdp)
