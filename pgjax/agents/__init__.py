"""Learning agents, and the loop that trains them."""

from pgjax.agents.agent import Agent, LearnerState
from pgjax.agents.batched import batch, natural_gradient
from pgjax.agents.methods import METHODS, method
from pgjax.agents.model_based import exact_gradient, exact_natural_gradient, newton
from pgjax.agents.runs import Curve, Run, TrainState
from pgjax.agents.stepwise import natural_actor_critic, online
from pgjax.agents.training import train

__all__ = [
    "METHODS",
    "Agent",
    "Curve",
    "LearnerState",
    "Run",
    "TrainState",
    "batch",
    "exact_gradient",
    "exact_natural_gradient",
    "method",
    "natural_actor_critic",
    "natural_gradient",
    "newton",
    "online",
    "train",
]
