"""Outcome lists that are too large for elimination, against SciPy's sparse LU in float64."""

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import scipy.special

import pgjax as pg
from tests.exact.truth import SOFTMAX, relative_error

SIZE = 4200
SHAPE = SIZE, 2, 2
STATES = np.arange(SIZE)[:, None, None]


def listed(successors, criterion, *, probs=None, shift=0.0, exits=0.0):
    rng = np.random.default_rng(0)
    probs = rng.dirichlet([2, 2], SHAPE[:2]) if probs is None else np.broadcast_to(probs, SHAPE)
    rewards, ended = rng.random(SHAPE[:2]) + shift, rng.random(SHAPE) < exits
    initial = np.eye(1, SIZE)[0] / 2 + 0.5 / SIZE
    return pg.FiniteMDP.from_outcomes(probs, successors % SIZE, rewards, ended, initial, criterion)


def nearby(width, seed=1):
    """Successors within `width` on a ring, which keeps SciPy's factors small."""
    return STATES + np.random.default_rng(seed).integers(-width, width + 1, SHAPE)


def reference(logits, mdp):
    probs, successors, rewards, ended = map(np.asarray, mdp.outcomes())
    probs = np.float64(probs) / np.float64(probs).sum(-1, keepdims=True)
    policy, initial = scipy.special.softmax(np.float64(logits), 1), np.float64(mdp.initial)
    moves, rewards = (
        (1 - np.float64(mdp.criterion.one_minus_gamma)) * probs * ~ended,
        rewards[..., 0],
    )
    places = np.broadcast_to(STATES, SHAPE).ravel(), successors.ravel()
    chain = scipy.sparse.csc_matrix(((policy[..., None] * moves).ravel(), places), (SIZE, SIZE))
    factors = scipy.sparse.linalg.splu(scipy.sparse.identity(SIZE, format="csc") - chain)
    occupancy, gain = factors.solve(initial, "T"), 0
    if isinstance(mdp.criterion, pg.Average):
        # Every termination renews the process, so the gain is a ratio over one episode.
        occupancy /= occupancy.sum()
        gain = occupancy @ (policy * rewards).sum(1)
    values = factors.solve((policy * rewards).sum(1) - gain)
    advantages = rewards - gain + (moves * values[successors]).sum(2) - values[:, None]
    return gain or initial @ values, occupancy[:, None] * policy * advantages


def assert_right(mdp):
    logits = np.random.default_rng(2).normal(size=SHAPE[:2]).astype(np.float32)
    objective, gradient = jax.jit(jax.value_and_grad(pg.exact.objective))(logits, SOFTMAX, mdp)
    want = reference(logits, mdp)
    assert objective == pytest.approx(want[0], rel=1e-5)
    assert relative_error(gradient, want[1]) < 5e-5


def blocks(coupling):
    """Groups of 100 states that mix fast within, and step to the next group this rarely."""
    successors = STATES // 100 * 100 + np.random.default_rng(1).integers(100, size=SHAPE)
    successors[::10, 0, 1] += 100
    probs = np.full(SHAPE, 0.5)
    probs[::10, 0] = 1 - coupling, coupling
    return {"successors": successors, "probs": probs}


@pytest.mark.parametrize(
    ("gamma", "options"),
    [
        (0.99, {"successors": nearby(200)}),
        (0.99999, {"successors": nearby(200), "shift": 1000}),
        (0.999, {"successors": nearby(2)}),
        (0.999, {"successors": np.broadcast_to(STATES + 1, SHAPE)}),
        (0.99999, blocks(1e-6)),
    ],
    ids=["scattered", "shifted", "banded", "cycle", "weakly coupled"],
)
def test_discounted(gamma, options):
    assert_right(listed(criterion=pg.Discounted(gamma), **options))


@pytest.mark.parametrize("criterion", [pg.Episodic(), pg.Average()])
def test_without_a_discount(criterion):
    assert_right(listed(nearby(200), criterion, exits=0.01))


def test_average_reward_with_no_restarts_against_power_iteration():
    mdp = listed(nearby(SIZE), pg.Average())
    probs, successors, rewards, _ = map(np.asarray, mdp.outcomes())
    values = np.zeros(SIZE)
    for _ in range(200):
        values = (probs * (rewards + values[successors])).sum(2).mean(1)
        gain, values = values[0], values - values[0]
    found = pg.exact.evaluate(np.zeros(SHAPE[:2]), SOFTMAX, mdp)
    assert found.objective == pytest.approx(gain, rel=1e-5)
    assert relative_error(found.values - found.values[0], values) < 5e-5


def test_the_best_policy_against_value_iteration():
    mdp, values = listed(nearby(200), pg.Discounted(0.9)), np.zeros(SIZE)
    probs, successors, rewards, _ = map(np.asarray, mdp.outcomes())
    for _ in range(200):
        values = (probs * (rewards + 0.9 * values[successors])).sum(2).max(1)
    assert relative_error(pg.exact.optimal(mdp).values, values) < 1e-5


def test_an_iteration_that_fails_gives_no_number(float32):
    mdp = listed(np.broadcast_to(STATES + 1, SHAPE), pg.Discounted(1 - 1e-6))
    found = jax.jit(jax.value_and_grad(pg.exact.objective))(
        np.zeros(SHAPE[:2], np.float32), SOFTMAX, mdp
    )
    assert all(np.isnan(part).all() for part in found)


def test_a_million_states_fit_in_two_gigabytes(float32):
    mdp = jax.eval_shape(lambda: pg.problems.garnet(jax.random.key(0), 10**6, 4, 4))
    logits = jax.ShapeDtypeStruct((10**6, 4), np.float32)
    memory = jax.jit(pg.exact.gradient).lower(logits, SOFTMAX, mdp).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 1.2e9


@pytest.mark.parametrize(
    ("criterion", "exits"), [(pg.Discounted(0.9), 0), (pg.Episodic(), 0.05), (pg.Average(), 0.05)]
)
def test_a_distant_reward_gives_a_tiny_gradient_and_not_noise(criterion, exits):
    """The reward is 100 states from the start, so the gradient is far below the solver's errors."""
    mdp = listed(STATES + np.array([[1, -1], [2, -2]]), criterion, exits=exits)
    initial = jax.numpy.zeros(SIZE).at[0].set(1)
    assert_right(mdp.replace(rewards=(STATES == 100) + 0 * mdp.rewards, initial=initial))
