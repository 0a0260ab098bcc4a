import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from pgjax.agents import Run, TrainState
from pgjax.agents.runs import bootstrap


def run_of(curves, axes=None):
    """A run with these curves [..., records], whose seeds diverged where "episodes" ends in NaN."""
    curves = {name: np.array(curve, float) for name, curve in curves.items()}
    last = curves.get("episodes", next(iter(curves.values())))
    updates = np.arange(1, last.shape[-1] + 1)
    state = TrainState(None, updates[-1], np.isnan(last[..., -1]))
    return Run(updates, curves, state, None, axes or (None, None, len(last)), False)


@given(st.integers(0, 2**31), st.integers(1, 30))
def test_the_statistics_match_numpy_and_scipy(seed, count):
    samples = np.random.default_rng(seed).standard_cauchy((count, 3))
    np.testing.assert_allclose(bootstrap(samples, "median").centre, np.median(samples, 0))
    # Four copies of each make the quarters whole, which is all that SciPy trims.
    trimmed = scipy.stats.trim_mean(np.repeat(samples, 4, axis=0), 0.25)
    np.testing.assert_allclose(bootstrap(samples, "iqm").centre, trimmed)


@pytest.mark.parametrize("statistic", ["median", "iqm"])
def test_intervals_cover_the_truth_as_often_as_they_claim(statistic):
    _, low, high = bootstrap(np.random.default_rng(0).normal(size=(40, 1000)), statistic, 0.9)
    # The standard error is 0.01.
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.9, abs=0.035)


def test_diverged_seeds_rank_last_instead_of_being_left_out():
    objective = np.array([[1, 1, 1], [2, 2, np.nan], [3, np.nan, np.nan]])
    run = run_of({"objective": objective, "gap": 5 - objective})
    assert run.curve().centre.tolist() == [2, 1, -np.inf]
    assert run.curve("gap").centre.tolist() == [3, 4, np.inf]
    assert not np.isnan(run.curve(statistic="iqm")).any()


def test_a_record_without_an_episode_repeats_the_last_return():
    run = run_of({"return": [[np.nan, 4, np.nan, np.nan]], "episodes": [[0, 1, 0, np.nan]]})
    assert run.curve().centre.tolist() == [-np.inf, 4, 4, -np.inf]


def test_unknown_names_are_refused():
    run = run_of({"objective": [[1]]})
    with pytest.raises(KeyError, match=r"recorded .'objective'., and no 'loss'"):
        run["loss"]
    with pytest.raises(ValueError, match='must be "median" or "iqm"'):
        run.curve(statistic="mean")
