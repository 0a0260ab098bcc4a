"""Small problems that the agents' tests share."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import pgjax as pg

KEY = jax.random.key(0)


class Ladder(pg.Environment):
    """Each step climbs a rung. Action 1 on rung 1 ends the episode; time runs out on rung 3."""

    def reset(self, key):
        return jnp.zeros((), jnp.int32)

    def step(self, key, state, action):
        ends = (state == 1) & (action == 1)
        return pg.Transition(state + 1, 1.0 + 2 * action + 0.5 * state, ends, state == 2)


def history(agent, num_updates, key=KEY):
    """The state and the metrics after each update, by the agent's own two functions."""
    init, step = agent

    def update(state, key):
        state, metrics = step(key, state)
        return state, (state, metrics)

    run = jax.jit(lambda: jax.lax.scan(update, init(key), jax.random.split(key, num_updates))[1])
    return jax.tree.map(np.asarray, run())


def assert_mean_within_errors(samples, expected):
    """The mean over the first axis lies within four standard errors, which are small themselves."""
    samples = np.asarray(samples, np.float64)
    errors = samples.std(0, ddof=1) / np.sqrt(len(samples))
    assert (abs(samples.mean(0) - expected) <= 4 * errors + 1e-6).all()
    assert errors.max() < 0.02 * abs(np.asarray(expected)).max()


def trained(agent, num_updates, num_seeds=8):
    """A run with one record and no exact curves, whose solver would double the compilation."""
    options = {"num_seeds": num_seeds, "record_every": num_updates, "exact": False}
    run = pg.train(KEY, agent, num_updates=num_updates, **options)
    assert not np.any(run.diverged)
    return run


_objectives = jax.jit(jax.vmap(pg.exact.objective, (0, None, None)))


def median_objective(agent, run):
    """The median over seeds of the last exact objective."""
    return np.median(_objectives(run.params, agent.task.policy, agent.task.env))


def corridor_objective(logits):
    """J in closed form, for logits [..., 1, 2]."""
    right = softmax(np.asarray(logits, np.float64), axis=-1)[..., 0, 0]
    return -2 * (2 - right) / (right * (1 - right))
