"""T1 and T2: whole training runs, beside the same algorithms written with rlax and optax.

The two sides draw different random numbers, so they are checked by what they learn: each must
improve, and their means over seeds must agree to within five standard errors. Neither side's
time includes setting up its algorithm; that of pgjax includes recording its curves.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pgjax as pg
from benchmarks.harness import Case

GAMMA, LAM = 0.99, 0.9


def online_tables(quick: bool) -> Iterator[Case]:
    """T1: online TD(λ) actor-critic with tables on FrozenLake-v1."""
    import rlax

    num_seeds, num_steps = (512, 1000) if quick else (4096, 2000)
    actor_rate, critic_rate = 1.0, 0.1
    mdp = pg.from_gymnasium("FrozenLake-v1", pg.Discounted(GAMMA))
    probs, successors, rewards, terminated = mdp.outcomes()
    outcome_logits, start_logits = jnp.log(probs), jnp.log(mdp.initial)
    logits, key = jnp.zeros((16, 4)), jax.random.key(0)

    agent = pg.agents.online(
        logits,
        pg.policies.softmax,
        mdp,
        pg.estimators.td_lambda_backward(LAM),
        optimizer=optax.sgd,
        learning_rate=actor_rate,
        critic_learning_rate=critic_rate,
        critic_lam=LAM,
    )

    def ours() -> jax.Array:
        return pg.train(key, agent, num_updates=num_steps, num_seeds=num_seeds, exact=False).params

    actor, critic = optax.sgd(actor_rate), optax.sgd(critic_rate)

    def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
        logits, values, trace, value_trace, state, weight, actor_state, critic_state = carry
        action_key, outcome_key, start_key = jax.random.split(key, 3)
        action = jax.random.categorical(action_key, logits[state])
        outcome = state, action, jax.random.categorical(outcome_key, outcome_logits[state, action])
        successor, done = successors[outcome], terminated[outcome]
        discount = GAMMA * (1.0 - done)
        error = rlax.td_learning(values[state], rewards[outcome], discount, values[successor])
        trace += weight * jax.grad(lambda x: jax.nn.log_softmax(x[state])[action])(logits)
        value_trace += jax.nn.one_hot(state, len(values))
        change, actor_state = actor.update(-error * trace, actor_state)
        value_change, critic_state = critic.update(-error * value_trace, critic_state)
        return (
            optax.apply_updates(logits, change),
            optax.apply_updates(values, value_change),
            LAM * discount * trace,
            LAM * discount * value_trace,
            jnp.where(done, jax.random.categorical(start_key, start_logits), successor),
            jnp.where(done, 1.0, GAMMA * weight),
            actor_state,
            critic_state,
        ), None

    @jax.jit
    @jax.vmap
    def baseline(key: jax.Array) -> jax.Array:
        values = jnp.zeros(16)
        first = (logits, values, logits, values, 0, 1.0, actor.init(logits), critic.init(values))
        return jax.lax.scan(step, first, jax.random.split(key, num_steps))[0][0]

    objectives = jax.jit(jax.vmap(lambda x: pg.exact.objective(x, pg.policies.softmax, mdp)))
    start = float(pg.exact.objective(logits, pg.policies.softmax, mdp))
    yield Case(
        f"online TD(λ), FrozenLake-v1, {num_seeds:,} seeds × {num_steps:,} steps",
        ours,
        partial(baseline, jax.random.split(key, num_seeds)),
        lambda mine, theirs: _require_same_learning(objectives(mine), objectives(theirs), start),
        num_seeds * num_steps,
        "steps",
    )


def batch_networks(quick: bool) -> Iterator[Case]:
    """T2: batch actor-critic with two flax networks of 64 × 64 on gymnax's CartPole-v1."""
    import gymnax
    import rlax
    from flax import linen

    class MLP(linen.Module):
        outputs: int

        @linen.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            for _ in range(2):
                x = linen.tanh(linen.Dense(64)(x))
            return linen.Dense(self.outputs)(x)

    num_seeds, num_updates = (16, 20) if quick else (64, 40)
    num_envs, num_steps, rate = 16, 32, 1e-3
    simulator, env_params = gymnax.make("CartPole-v1")
    env = pg.from_gymnax(simulator, env_params, pg.Discounted(GAMMA))
    actor, critic, observation, key = MLP(2), MLP(1), jnp.zeros(4), jax.random.key(0)
    first_params = lambda key: actor.init(key, observation)  # noqa: E731
    first_critic = lambda key: pg.critics.from_flax(key, env, critic)  # noqa: E731

    agent = pg.agents.batch(
        first_params,
        pg.policies.from_flax(actor),
        env,
        pg.estimators.td_lambda_backward(LAM, discount_weighting=False),
        learning_rate=rate,
        num_rollouts=num_envs,
        num_steps=num_steps,
        resume=True,
        critic=first_critic,
        critic_learning_rate=rate,
        critic_lam=LAM,
    )

    def ours() -> jax.Array:
        return pg.train(key, agent, num_updates=num_updates, num_seeds=num_seeds)["episodes"]

    optimizer = optax.adam(rate)

    def loss(params: Any, *batch: jax.Array) -> jax.Array:
        seen, actions, rewards, discounts, following, truncated = batch
        values, next_values = (critic.apply(params[1], x)[:, 0] for x in (seen, following))
        targets = rlax.lambda_returns(
            rewards, discounts, next_values, LAM * (1.0 - truncated), True
        )
        logits, errors = actor.apply(params[0], seen), targets - values
        weights = jnp.ones_like(errors)
        return (
            rlax.policy_gradient_loss(logits, actions, errors, weights)
            + rlax.l2_loss(errors).mean()
        )

    def update(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        params, optimizer_state, place = carry

        def step(place: Any, key: jax.Array) -> tuple[Any, Any]:
            action_key, step_key = jax.random.split(key)
            actions = jax.random.categorical(action_key, actor.apply(params[0], place[0]))
            *after, rewards, terminated, truncated, info = jax.vmap(
                simulator.step, (0, 0, 0, None)
            )(jax.random.split(step_key, num_envs), place[1], actions, env_params)
            discounts = GAMMA * (1.0 - terminated)
            record = place[0], actions, rewards, discounts, info["final_observation"], truncated
            return tuple(after), (record, terminated | truncated)

        place, (batch, ended) = jax.lax.scan(step, place, jax.random.split(key, num_steps))
        gradient = jax.grad(lambda x: jax.vmap(partial(loss, x), 1)(*batch).mean())(params)
        change, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(params, change), optimizer_state, place), ended.sum()

    @jax.jit
    @jax.vmap
    def baseline(key: jax.Array) -> jax.Array:
        actor_key, critic_key, reset_key, key = jax.random.split(key, 4)
        params = actor.init(actor_key, observation), critic.init(critic_key, observation)
        place = jax.vmap(simulator.reset, (0, None))(
            jax.random.split(reset_key, num_envs), env_params
        )
        first = params, optimizer.init(params), place
        return jax.lax.scan(update, first, jax.random.split(key, num_updates))[1]

    def lengths(ended: Any) -> np.ndarray:
        """Each seed's mean episode length over the last five updates."""
        return num_envs * num_steps / np.asarray(ended)[:, -5:].mean(1)

    yield Case(
        f"batch actor-critic, CartPole-v1, {num_seeds} seeds × {num_updates} updates of 16 × 32",
        ours,
        partial(baseline, jax.random.split(key, num_seeds)),
        # A uniform policy lasts about 22 steps.
        lambda mine, theirs: _require_same_learning(lengths(mine), lengths(theirs), 23),
        num_seeds * num_updates * num_envs * num_steps,
        "steps",
    )


def _require_same_learning(ours: Any, theirs: Any, start: float) -> None:
    sides = np.array([ours, theirs], np.float64)
    means, errors = sides.mean(1), sides.std(1, ddof=1) / np.sqrt(sides.shape[1])
    if not (means > start + 3 * errors).all() or abs(means[0] - means[1]) > 5 * np.hypot(*errors):
        raise AssertionError(f"From {start:g}, the two sides reached {means} ± {errors}.")


WORKLOADS = {"T1": online_tables, "T2": batch_networks}
