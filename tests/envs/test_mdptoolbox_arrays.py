import mdptoolbox.example
import mdptoolbox.mdp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import pgjax as pg
from tests.envs import support

GAMMA = pg.Discounted(0.9)
P, R = np.array([[[0.9, 0.1], [0.4, 0.6]], [[0.2, 0.8], [1, 0]]]), [[1, 0], [3, 2]]


def cell_array(arrays):
    cells = np.empty(len(arrays), object)
    cells[:] = [sparse.csr_matrix(array) for array in arrays]
    return cells


FORMS = [np.array, list, lambda arrays: tuple(map(sparse.coo_array, arrays)), cell_array]


@pytest.mark.parametrize("reward_form", FORMS)
@pytest.mark.parametrize("form", FORMS)
def test_dense_list_and_sparse_input_agree(form, reward_form):
    rows, paid = [[[0.7, 0.3], [0.1, 0.9]]], [[[0, 10], [5, 0]]]
    mdp = pg.from_mdptoolbox(form(rows), reward_form(paid), [1, 0], GAMMA)
    assert_allclose(support.values(mdp), [15.32608696, 9.89130435], rtol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_axes_are_not_swapped(form):
    by_transition = np.repeat(np.transpose(R)[..., None], 2, axis=2)
    for rewards in (R, sparse.csr_array(R), form(by_transition)):
        mdp = pg.from_mdptoolbox(form(P), rewards, [1, 0], GAMMA)
        assert_allclose(support.values(mdp, [[0.25, 0.75], [0.5, 0.5]])[0], 12.29206963, rtol=1e-6)


def test_best_values_agree_with_policy_iteration():
    transitions, rewards = mdptoolbox.example.forest(S=7)
    solver = mdptoolbox.mdp.PolicyIteration(transitions, rewards, 0.9)
    solver.run()
    imported = pg.from_mdptoolbox(transitions, rewards, np.eye(7)[0], GAMMA)
    for mdp in (imported, pg.problems.forest(num_states=7)):
        assert_allclose(support.best_values(mdp), solver.V, rtol=1e-6)


def test_sparse_input_stays_sparse():
    size = 200_000
    ring = sparse.eye_array(size, k=1) + sparse.eye_array(size, k=1 - size)
    matrices = [ring, (ring + sparse.eye_array(size)) / 2]
    mdp = pg.from_mdptoolbox(matrices, matrices, np.full(size, 1 / size), GAMMA)
    assert mdp.probs.shape == (size, 2, 2)
    assert (np.asarray(mdp.probs) * np.asarray(mdp.rewards)).sum(2)[-1].tolist() == [1, 0.5]


def test_one_full_row_in_a_huge_matrix_is_refused_at_once():
    size = 500_000
    matrix = sparse.vstack([np.full((1, size), 1 / size), sparse.eye_array(size - 1, size)])
    with pytest.raises(ValueError, match="GB of memory"):
        pg.from_mdptoolbox([matrix], np.zeros(size), np.full(size, 1 / size), GAMMA)


@pytest.mark.parametrize("form", FORMS)
def test_bad_input_is_named(form):
    with pytest.raises(ValueError, match=r"transitions\[0, 1\] sums to 2.*state first"):
        pg.from_mdptoolbox(form([P[0], 2 * P[1]]), R, [1, 0], GAMMA)
    with pytest.raises(ValueError, match=r"must have shape \[A, S, S\]"):
        pg.from_mdptoolbox(form(P[:, :1]), R, [1, 0], GAMMA)
    with pytest.raises(ValueError, match=r"rewards must have shape \[S\], \[S, A\]"):
        pg.from_mdptoolbox(form(P), [1, 2, 3], [1, 0], GAMMA)
