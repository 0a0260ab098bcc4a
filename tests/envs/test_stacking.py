from operator import itemgetter

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgjax as pg
from tests.envs import support


def test_mdps_of_different_forms_and_gammas_keep_their_values():
    mdps = [
        pg.problems.value_polytope(),
        pg.problems.two_state(pg.Discounted(0.5)),
        pg.problems.dropped_discount(),
    ]
    stack = pg.stack(iter(mdps))
    assert stack.batch_shape == (3,)
    assert stack.observations.tolist() == [[0, 1], [0, 1], [0, 0]]
    for index, mdp in enumerate(mdps):
        one = jax.tree.map(itemgetter(index), jax.device_get(stack))
        assert_allclose(support.values(one), support.values(mdp))


def test_dense_mdps_stay_dense_and_stack_under_jit():
    mdp = pg.problems.value_polytope()
    stack = jax.jit(pg.stack)([mdp, mdp])
    assert stack.successors is None
    assert_allclose(stack.probs, [mdp.probs, mdp.probs])
    assert repr(stack).startswith("2 × FiniteMDP(2 states")


def test_bad_input_is_named():
    forest = pg.problems.forest()
    for mdps, message in [
        ([], "at least one"),
        (forest, "must be a list"),
        ([forest, None], r"mdps\[1\] must be one pg.FiniteMDP"),
        ([pg.stack([forest])], r"mdps\[0\] must be one pg.FiniteMDP"),
        ([forest, pg.problems.value_polytope()], "same numbers of states"),
        ([forest, pg.problems.forest(pg.Average())], r"mdps\[1\] is .*Average"),
        ([forest, forest.with_observations(np.eye(3))], "shape of observation"),
    ]:
        with pytest.raises(ValueError, match=message):
            pg.stack(mdps)
    with pytest.raises(ValueError, match=r"jax.vmap"):
        pg.exact.objective(np.zeros((3, 2)), pg.policies.softmax, pg.stack([forest]))
