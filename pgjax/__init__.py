"""Policy gradients in JAX: exact gradients, exact estimator variance, and fast seed studies."""

from pgjax import estimators, policies
from pgjax.criteria import Average, Discounted, Episodic
from pgjax.critic import Critic
from pgjax.distributions import Categorical, Normal, entropy, kl_divergence
from pgjax.envs.finite import FiniteMDP
from pgjax.envs.protocol import Environment, Transition
from pgjax.envs.stacking import stack
from pgjax.estimators import Terms
from pgjax.policies import Policy, score
from pgjax.returns import (
    discounted_returns,
    gae,
    lambda_returns,
    n_step_returns,
    td_errors,
    value_loss,
)
from pgjax.struct import static
from pgjax.traces import eligibility_traces, trace_step
from pgjax.trajectories import Step, Trajectory, criticise, weighted_score
