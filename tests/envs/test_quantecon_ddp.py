import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP
from scipy import sparse

import pgjax as pg
from tests.envs import support

RNG = np.random.default_rng(0)
Q, R = RNG.dirichlet(np.ones(4), (4, 3)), RNG.normal(size=(4, 3))
R[0, 2] = R[3, 0] = -np.inf
Q[0, 2] = 0
START = np.eye(4)[0]


def pairs(form):
    states, actions = (index[::-1].copy() for index in np.nonzero(-np.inf < R))
    return DiscreteDP(R[states, actions], form(Q[states, actions]), 0.95, states, actions)


@pytest.mark.parametrize(
    "make",
    [lambda: DiscreteDP(R, Q, 0.95), lambda: pairs(np.array), lambda: pairs(sparse.csr_matrix)],
)
def test_both_forms_have_quantecons_best_values(make):
    mdp = pg.from_quantecon(make(), START)
    assert_array_equal(mdp.action_mask, -np.inf < R)
    assert_allclose(support.best_values(mdp), DiscreteDP(R, Q, 0.95).solve().v, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:infinite horizon")
def test_no_discount_needs_a_criterion():
    ddp = DiscreteDP(R, Q, 1)
    with pytest.raises(ValueError, match="pass criterion="):
        pg.from_quantecon(ddp, START)
    assert pg.from_quantecon(ddp, START, pg.Episodic(5)).criterion.horizon == 5
    with pytest.raises(ValueError, match="must be a quantecon DiscreteDP"):
        pg.from_quantecon((R, Q), START)
