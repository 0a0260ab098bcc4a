"""The λ and the baseline of least error, from derivatives of the exact moments."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgjax import checks
from pgjax.critic import Critic
from pgjax.envs.finite import FiniteMDP
from pgjax.estimators import LocalEstimator, Terms, given_baseline, local, td_lambda_backward
from pgjax.exact import outcomes, values, variance
from pgjax.exact.refined import refined_critic
from pgjax.policies import Policy
from pgjax.struct import PyTree
from pgjax.study.sweeps import Point, checked_point, errors
from pgjax.trajectories import Step

# The error changes fastest near 1, where the trace is 1 / (1 − λ) steps long.
_GRID = np.concatenate([np.arange(9) / 10, 1 - np.geomspace(0.1, 1e-4, 7), [1]])


class Best(NamedTuple):
    """The best value, the estimator with that value, and its mean squared error."""

    value: jax.Array
    estimator: LocalEstimator
    mse: float


def best_lambda(
    params: PyTree,
    policy: Policy,
    mdp: FiniteMDP,
    *,
    critic: Critic | None = None,
    num_episodes: int = 1,
    num_steps: int | None = None,
    make: Callable[[float], LocalEstimator] = td_lambda_backward,
) -> Best:
    """The λ in [0, 1] of least bias² + variance / `num_episodes`.

    It compares the ends with each root of the error's derivative that a grid brackets. `make`
    turns λ into an estimator: `pg.estimators.gpomdp` gives the best β. The other arguments are as
    in `pg.exact.moments`.
    """
    from scipy.optimize import brentq

    share = 1 / checks.as_count(num_episodes, "num_episodes")
    point, sizes = _prepared(make(0.5), params, policy, mdp, critic, num_steps)

    def error_and_slope(lam: float) -> list[float]:
        found = _error_and_slope(checks.as_float(lam, "lam"), point, policy, share, make, *sizes)
        return [float(x) for x in variance.require_finite(found, f"λ = {lam:g}", sizes[0])]

    heights, slopes = np.transpose([error_and_slope(lam) for lam in _GRID])
    roots = [
        brentq(lambda lam: error_and_slope(lam)[1], _GRID[i], _GRID[i + 1], xtol=1e-7)
        for i in np.flatnonzero((slopes[:-1] < 0) & (slopes[1:] > 0))
    ]
    candidates = [*zip(heights, _GRID, strict=True), *((error_and_slope(x)[0], x) for x in roots)]
    mse, lam = min(candidates)
    return Best(checks.as_float(lam, "lam"), make(float(lam)), float(mse))


def best_baseline(
    params: PyTree,
    policy: Policy,
    mdp: FiniteMDP,
    *,
    per_state: bool = False,
    estimator: LocalEstimator | None = None,
    critic: Critic | None = None,
    num_steps: int | None = None,
) -> Best:
    """The constant baseline, or one for each state [S], of least total variance.

    It takes the place of the baseline of `estimator`, by default REINFORCE. A state where the
    baseline has no effect gets 0. The other arguments are as in `pg.exact.moments`.

    >>> mdp, policy = pg.problems.short_corridor(), pg.problems.one_logit
    >>> best = pg.best_baseline(jnp.zeros(1), policy, mdp, per_state=True)
    >>> print(best.value.shape, best.mse < 277)
    (3,) True
    """
    inner = given_baseline(0.0, estimator)
    point, sizes = _prepared(inner, params, policy, mdp, critic, num_steps)
    zeros = np.zeros(mdp.num_states if per_state else (), jnp.result_type(float))

    def error_and_slope(baseline: np.ndarray, scale: float) -> list[np.ndarray]:
        found = _baseline_slope(baseline, scale, point, policy, *sizes)
        return [np.asarray(x) for x in variance.require_finite(found, inner.name, sizes[0])]

    # The variance is quadratic in the baseline, and its Hessian is diagonal because scores at
    # different steps are uncorrelated. With no signal, the slope at 1 is that diagonal.
    slope, curvature = error_and_slope(zeros, 1.0)[1], error_and_slope(zeros + 1, 0.0)[1]
    best = np.divide(-slope, curvature, out=zeros, where=curvature > 0)
    mse = float(error_and_slope(best, 1.0)[0])
    return Best(jnp.asarray(best), given_baseline(best, estimator), mse)


def _prepared(
    estimator: LocalEstimator,
    params: PyTree,
    policy: Policy,
    mdp: FiniteMDP,
    critic: Critic | None,
    num_steps: int | None,
) -> tuple[Point, tuple[int | None, int]]:
    """The point with its critic and target solved for once, and the static sizes."""
    point = checked_point(estimator, params, mdp, critic, None, policy)
    num_steps = variance.checked_steps(num_steps, mdp, has_variance=True)
    problem = (point.params, policy, mdp)
    variance.stationary_start(*problem)
    critic = refined_critic(*problem) if critic is None else critic
    point = point._replace(critic=critic, target=values.gradient(*problem))
    return point, (num_steps, outcomes.num_restarts(mdp))


@jax.jit(static_argnames=("make", "num_steps", "restarts"))
def _error_and_slope(
    lam: jax.Array,
    point: Point,
    policy: Policy,
    share: float,
    make: Callable[[jax.Array], LocalEstimator],
    num_steps: int | None,
    restarts: int,
) -> tuple[jax.Array, jax.Array]:
    def error(lam: jax.Array) -> jax.Array:
        here = point._replace(estimators=[make(lam)])
        _, squared_bias, total_variance = errors(here, policy, num_steps, restarts)
        return (squared_bias + share * total_variance)[0]

    return jax.jvp(error, (lam,), (jnp.ones_like(lam),))


@jax.jit(static_argnames=("num_steps", "restarts"))
def _baseline_slope(
    baseline: jax.Array,
    scale: float,
    point: Point,
    policy: Policy,
    num_steps: int | None,
    restarts: int,
) -> tuple[jax.Array, jax.Array]:
    """The mean squared error, and the variance's gradient, with the signal times `scale`."""
    inner = point.estimators[0]
    scaled = local(_scaled, scale, inner, discount_weighting=inner.discount_weighting)

    def total_variance(baseline: jax.Array) -> tuple[jax.Array, jax.Array]:
        here = point._replace(estimators=[given_baseline(baseline, scaled)])
        _, squared_bias, total = errors(here, policy, num_steps, restarts)
        return total[0], (squared_bias + total)[0]

    slope, mse = jax.grad(total_variance, has_aux=True)(baseline)
    return mse, slope


def _scaled(step: Step, scale: jax.Array, estimator: LocalEstimator) -> Terms:
    terms = estimator.terms(step)
    return terms._replace(signal=scale * terms.signal)
