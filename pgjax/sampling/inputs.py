"""Checking what a sampled estimate is given, and filling in its critic and start."""

from typing import Any

import jax
import jax.numpy as jnp

from pgjax import checks
from pgjax.criteria import Average
from pgjax.critic import Critic
from pgjax.envs.finite import FiniteMDP, checked_params
from pgjax.envs.lqr import LQR
from pgjax.envs.protocol import Environment, as_environment
from pgjax.envs.stepping import interact
from pgjax.exact import values
from pgjax.policies import Policy, as_policy
from pgjax.struct import PyTree


def has_model(env: Environment) -> bool:
    """Whether `env` has an exact objective, gradient and critic."""
    return isinstance(env, FiniteMDP | LQR)


def checked_inputs(params: PyTree, policy: Policy, env: Environment) -> PyTree:
    """`params` as float arrays, once it is known that the policy can act in one environment."""
    policy, env = as_policy(policy), as_environment(env)
    if isinstance(env, FiniteMDP):
        return checked_params(params, policy, env)
    params = checks.as_params(params)
    try:
        jax.eval_shape(_first_step, params, policy, env)
    except Exception as error:
        raise ValueError(
            f"The policy cannot take a step in {type(env).__name__} with params of shape "
            f"{jax.tree.map(jnp.shape, params)}: {checks.first_line(error)}"
        ) from error
    return params


def checked_critic(critic: Any, env: Environment) -> Critic:
    """`critic` itself, once it is known to suit `env`."""
    if not isinstance(critic, Critic):
        raise ValueError(
            f"critic must be a pg.Critic, but got {type(critic).__name__}. "
            "Wrap tables with pg.Critic.from_tables(values, q_values)."
        )
    if isinstance(env, FiniteMDP):
        critic.require_tables_fit(env.num_states, env.num_actions, env.criterion.horizon)
    if not isinstance(env.criterion, Average):
        checks.require(
            checks.as_numbers(critic.gain, "critic's gain") == 0,
            "critic's gain",
            f"must be 0 for {env.criterion}: only average reward has one.",
        )
    return critic


def default_critic(params: PyTree, policy: Policy, env: Environment) -> Critic:
    """The exact critic where there is a model, and otherwise one with neither V nor Q."""
    return values.critic(params, policy, env) if has_model(env) else Critic()


def start_distribution(params: PyTree, policy: Policy, env: Environment) -> jax.Array | None:
    """Where estimates start, if not where `env` does: the stationary distribution [S]."""
    if not (isinstance(env, FiniteMDP) and isinstance(env.criterion, Average)):
        return None
    evaluation = values.evaluate(params, policy, env)
    applies = checks.require(
        evaluation.single_class,
        "The policy",
        "can end up in several recurrent classes, where sampled estimators of the average reward "
        "do not apply. Use pg.exact.gradient, or a Discounted criterion.",
    )
    return jax.lax.stop_gradient(checks.nan_unless(applies, evaluation.occupancy))


def _first_step(params: PyTree, policy: Policy, env: Environment) -> Any:
    key = jax.random.key(0)
    return interact(key, params, policy, env, env.reset(key), jnp.zeros((), jnp.int32))
