"""Plain float64 NumPy on an MDP's arrays, and a count of compilations."""

import contextlib

import jax
import numpy as np


def dense(mdp):
    """Continuing transitions [S, A, S] and mean rewards [S, A]."""
    probs, successors, rewards, terminated = (np.asarray(x) for x in mdp.outcomes())
    probs = probs / probs.sum(-1, keepdims=True, dtype=np.float64)
    transitions = np.zeros((*probs.shape[:2], mdp.num_states))
    states, actions, _ = np.indices(probs.shape)
    np.add.at(transitions, (states, actions, successors), probs * ~terminated)
    return transitions, (probs * rewards).sum(-1)


def chain_of(mdp, policy=None):
    """Transitions [S, S] and rewards [S] under `policy`, by default the uniform one."""
    transitions, rewards = dense(mdp)
    policy = np.asarray(mdp.action_mask) * (1.0 if policy is None else np.asarray(policy))
    policy = policy / policy.sum(1, keepdims=True)
    return np.einsum("sa,sat->st", policy, transitions), (policy * rewards).sum(1)


def gamma_of(mdp):
    return 1 - float(mdp.criterion.one_minus_gamma)


def values(mdp, policy=None):
    chain, rewards = chain_of(mdp, policy)
    return np.linalg.solve(np.eye(len(chain)) - gamma_of(mdp) * chain, rewards)


def gain(mdp, policy=None):
    chain, rewards = chain_of(mdp, policy)
    return np.linalg.solve((np.eye(len(chain)) - chain + 1).T, np.ones(len(chain))) @ rewards


def best_values(mdp, sweeps=3000):
    """Value iteration. Undiscounted, its result over `sweeps` tends to the best gain."""
    transitions, rewards = dense(mdp)
    rewards, best = np.where(mdp.action_mask, rewards, -np.inf), np.zeros(mdp.num_states)
    for _ in range(sweeps):
        best = (rewards + gamma_of(mdp) * transitions @ best).max(1)
    return best


def assert_mean(samples, expected):
    """The mean over the first axis is within 4.5 standard errors of `expected`."""
    samples = np.asarray(samples, np.float64)
    error = samples.std(0, ddof=1) / np.sqrt(len(samples))
    np.testing.assert_array_less(abs(samples.mean(0) - expected), 4.5 * error + 1e-12)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program compiled inside the block."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
