import numpy as np
import pytest
from matplotlib.figure import Figure

import pgjax as pg


def test_the_cloud_is_drawn_along_and_across_the_gradient():
    samples = np.array([[2.0, 3, 0], [4, -3, 0]])
    axes = Figure().subplots()
    assert pg.plot.gradient_cloud({"mine": samples}, np.array([2.0, 0, 0]), axes) is axes
    np.testing.assert_allclose(abs(axes.collections[0].get_offsets()), [[1, 1.5], [2, 1.5]])
    with pytest.raises(ValueError, match="shaped like gradient"):
        pg.plot.gradient_cloud({"mine": samples}, np.ones(2), axes)
