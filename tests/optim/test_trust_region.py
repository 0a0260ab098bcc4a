import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgjax as pg
from pgjax.optim.trust_region import halved_until_uphill


@jax.jit
def step(gradient, hessian, quartic, radius):
    def objective(x):
        return gradient @ x + 0.5 * x @ hessian @ x - quartic * jnp.sum(x**4)

    found = pg.optim.newton_step(objective, jnp.zeros(3), radius, 100.0)
    return found, objective(found.params)


def test_a_concave_quadratic_is_solved_in_one_step():
    gradient, hessian = np.array([1.0, -2, 3]), -np.array([[3.0, 1, 0], [1, 2, 0], [0, 0, 10]])
    found, _ = step(gradient, hessian, 0.0, 10.0)
    np.testing.assert_allclose(found.params, -np.linalg.solve(hessian, gradient), rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-25, 1.0])
def test_upward_curvature_is_followed_uphill_where_newton_goes_down(scale):
    found, _ = step(scale * np.array([1.0, 0, 0]), scale * np.eye(3), 0.0, 0.5)
    np.testing.assert_allclose(found.params, [0.5, 0, 0], rtol=1e-5)
    assert found.radius == pytest.approx(1)


def test_a_step_that_falls_is_refused_and_the_radius_shrinks():
    found, _ = step(np.array([1.0, 0, 0]), np.eye(3), 10.0, 2.0)
    assert not found.accepted
    assert not found.params.any()
    assert found.radius == pytest.approx(0.5)


@given(st.integers(0, 2**31))
def test_no_step_falls_or_leaves_the_region(seed):
    rng = np.random.default_rng(seed)
    half, radius = rng.normal(size=(3, 3)), float(rng.uniform(0.1, 3))
    found, value = step(rng.normal(size=3), half + half.T, float(rng.uniform()), radius)
    assert value >= 0
    assert np.linalg.norm(found.params) <= radius * (1 + 1e-5)


@pytest.mark.parametrize(("whole", "expected"), [(1.5, 1.5), (10.0, 1.25), (-100.0, 0.0)])
def test_halving_stops_at_the_first_step_that_does_not_fall(whole, expected):
    end = halved_until_uphill(lambda x: -((x - 1) ** 2), jnp.zeros(()), lambda share: share * whole)
    assert end == expected
