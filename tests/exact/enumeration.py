"""Estimators' moments by listing every path, in NumPy float64 and with none of pgjax's code."""

from typing import NamedTuple

import numpy as np

import pgjax as pg


class Toy(NamedTuple):
    """Three states of which two look alike, one masked action, endings, and a wrong critic."""

    probs: np.ndarray
    successors: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    initial: np.ndarray
    logits: np.ndarray
    values: np.ndarray
    q_values: np.ndarray

    observations = np.array([0, 1, 0])
    mask = np.array([[1, 1, 1], [1, 1, 0], [1, 1, 1]], bool)

    @classmethod
    def draw(cls, seed, horizon=None):
        rng, steps = np.random.default_rng(seed), (horizon,) if horizon else ()
        terminated = np.zeros((3, 3, 2), bool)
        terminated[:, 0, 1] = True
        # Every state can reach every other, so there is one stationary distribution.
        successors = rng.integers(3, size=(3, 3, 2))
        successors[:, 1, 0] = [1, 2, 0]
        return cls(
            rng.dirichlet([3, 3], (3, 3)),
            successors,
            rng.normal(size=(3, 3, 2)),
            terminated,
            np.append(rng.dirichlet([3, 3]), 0),
            rng.normal(size=(2, 3)) / 2,
            rng.normal(size=(*steps, 3)),
            rng.normal(size=(*steps, 3, 3)),
        )

    def mdp(self, criterion):
        return pg.FiniteMDP.from_outcomes(
            *self[:5], criterion, observations=self.observations, action_mask=self.mask
        )

    def critic(self, gain=0.0):
        return pg.Critic.from_tables(self.values, self.q_values, gain)

    @property
    def policy(self):
        weights = np.exp(self.logits[self.observations]) * self.mask
        return weights / weights.sum(1, keepdims=True)

    def moves(self, state, restarts):
        """Each (probability, action, reward, successor or None) from `state`."""
        for action, outcome in np.ndindex(3, 2):
            at = state, action, outcome
            chance = self.policy[state, action] * self.probs[at]
            if chance and self.terminated[at] and restarts:
                for first in np.flatnonzero(self.initial):
                    yield chance * self.initial[first], action, self.rewards[at], first
            elif chance:
                successor = None if self.terminated[at] else self.successors[at]
                yield chance, action, self.rewards[at], successor

    def stationary(self):
        chain = np.zeros((3, 3))
        for state in range(3):
            for chance, _, _, successor in self.moves(state, True):
                chain[state, successor] += chance
        return np.linalg.lstsq(np.vstack([chain.T - np.eye(3), np.ones(3)]), [0, 0, 0, 1])[0]


class Paths(NamedTuple):
    """Every path: its probability [N], and arrays [N, T] that are 0 after its end."""

    chances: np.ndarray
    scores: np.ndarray
    r: np.ndarray
    d: np.ndarray
    v: np.ndarray
    next_v: np.ndarray
    q: np.ndarray
    state: np.ndarray
    alive: np.ndarray

    @property
    def delta(self):
        return self.r + self.d * self.next_v - self.v

    def sums(self, signal, decay):
        """Xₜ = Σᵤ κₜ ⋯ κᵤ₋₁ xᵤ, term by term."""
        signal, decay = (np.broadcast_to(x, self.r.shape) * self.alive for x in (signal, decay))
        steps = range(self.r.shape[1])
        columns = [sum(decay[:, t:u].prod(1) * signal[:, u] for u in steps[t:]) for t in steps]
        return np.stack(columns, 1)

    def moments(self, samples):
        mean = np.tensordot(self.chances, samples, 1)
        return mean, np.tensordot(self.chances, (samples - mean) ** 2, 1)

    def gradient_moments(self, coefficients):
        return self.moments(np.einsum("nt,ntoa->noa", coefficients, self.scores))


def all_paths(toy, gamma, num_steps, horizon=None, average=False):
    moves, policy = [list(toy.moves(state, average)) for state in range(3)], toy.policy

    def at(table, time):
        return table[min(time, horizon - 1)] if horizon else table

    def extend(time, state):
        if time == num_steps or state is None:
            yield 1.0, [(np.zeros((2, 3)), 0, 0, 0, 0, 0, 0, 0)] * (num_steps - time)
            return
        for chance, action, reward, successor in moves[state]:
            successor = None if time + 1 == horizon else successor
            score = np.zeros((2, 3))
            score[toy.observations[state]] = np.eye(3)[action] - policy[state]
            ahead = (0, 0) if successor is None else (gamma, at(toy.values, time + 1)[successor])
            value, q_value = at(toy.values, time)[state], at(toy.q_values, time)[state, action]
            step = (score, reward, ahead[0], value, ahead[1], q_value, state, 1)
            for rest_chance, rest in extend(time + 1, successor):
                yield chance * rest_chance, [step, *rest]

    start = toy.stationary() if average else toy.initial
    listed = [(start[s] * chance, path) for s in range(3) for chance, path in extend(0, s)]
    fields = (np.array([[step[i] for step in path] for _, path in listed]) for i in range(8))
    return Paths(np.array([chance for chance, _ in listed]), *fields)
