"""Policy-gradient estimators, and the three ways to write your own."""

from pgjax.estimators.forms import (
    Estimator,
    LocalEstimator,
    RolloutEstimator,
    Terms,
    TrajectoryEstimator,
    from_rollouts,
    from_trajectory,
    local,
)
from pgjax.estimators.textbook import (
    actor_critic,
    advantage_actor_critic,
    classic,
    reinforce,
    reinforce_baseline,
    td_actor_critic,
    td_lambda_backward,
    td_lambda_forward,
)

__all__ = [
    "Estimator",
    "LocalEstimator",
    "RolloutEstimator",
    "Terms",
    "TrajectoryEstimator",
    "actor_critic",
    "advantage_actor_critic",
    "classic",
    "from_rollouts",
    "from_trajectory",
    "local",
    "reinforce",
    "reinforce_baseline",
    "td_actor_critic",
    "td_lambda_backward",
    "td_lambda_forward",
]
