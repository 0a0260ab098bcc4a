import numpy as np
import pytest
from matplotlib.figure import Figure

from pgjax.plot.curves import learning_curves
from tests.agents.test_runs import run_of

VALUES = np.arange(12.0).reshape(4, 3) ** 2


def test_each_panel_draws_its_statistic_and_names_stay_text():
    broken = np.where(VALUES > 120, np.nan, VALUES)
    runs = {"_a $x$": run_of({"objective": VALUES}), "b": run_of({"objective": broken})}
    figure = Figure()
    left, right = learning_curves(runs, figure.subplots(1, 2))
    np.testing.assert_allclose(left.lines[0].get_ydata(), np.median(VALUES, 0))
    assert len(left.collections) == len(right.collections) == 2
    assert [text.get_text() for text in right.get_legend().texts] == [r"_a \$x\$", "b (1 diverged)"]
    assert (left.get_ylabel(), left.get_xlabel()) == ("exact objective", "updates")


def test_a_sweep_has_a_curve_for_each_agent_against_its_steps():
    curves = {"gap": [VALUES + 1, VALUES + 2], "steps": np.full((2, 4, 3), 10)}
    options = {"metric": "gap", "statistics": "iqm", "against": "steps", "labels": ["slow", "fast"]}
    run = run_of(curves, (2, None, 4))
    panel = run.plot(Figure().subplots(), **options)
    assert [line.get_label() for line in panel.lines] == ["slow", "fast"]
    assert panel.lines[1].get_xdata().tolist() == [10, 20, 30]
    assert panel.get_yscale() == "log"
    with pytest.raises(ValueError, match="labels has 1 names"):
        run.plot(labels=["one"])
