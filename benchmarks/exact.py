"""E1 and E2: exact gradients of batches of dense MDPs, and of large sparse ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pgjax as pg
from benchmarks.harness import Case

GAMMA = 0.99

# (batch, states, actions)
DENSE_SHAPES = [
    (65536, 4, 2),
    (16384, 8, 4),
    (8192, 16, 4),
    (2048, 32, 4),
    (1024, 64, 4),
    (64, 256, 4),
    (1, 2048, 4),
]


def dense_batches(quick: bool, *, slow_mixing: bool = False) -> Iterator[Case]:
    """Random dense rows, or with `slow_mixing` a walk that only reaches its two neighbours."""
    from benchmarks.baselines import dense_gradients

    ours = jax.jit(jax.vmap(jax.value_and_grad(pg.exact.objective), (0, None, 0)))
    build = jax.vmap(partial(pg.FiniteMDP.from_dense, criterion=pg.Discounted(GAMMA)))
    for batch, size, actions in DENSE_SHAPES[1:5:3] if quick else DENSE_SHAPES:
        rng = np.random.default_rng(size)
        transitions = rng.standard_exponential((batch, size, actions, size), np.float32)
        if slow_mixing:
            transitions *= (abs(np.arange(size)[:, None] - np.arange(size)) <= 1)[:, None]
        transitions /= transitions.sum(-1, keepdims=True)
        logits, rewards = rng.standard_normal((2, batch, size, actions), np.float32)
        initial = np.full((batch, size), 1 / size, np.float32)
        logits, *arrays = map(jnp.asarray, (logits, transitions, rewards, initial))
        yield Case(
            f"{batch:,} × {size:,} states × {actions} actions",
            partial(ours, logits, pg.policies.softmax, build(*arrays)),
            partial(dense_gradients, logits, *arrays, GAMMA),
            _require_close,
            batch,
            "gradients",
        )


def sparse_problems(quick: bool) -> Iterator[Case]:
    """Garnets, which mix fast but scatter in memory, and a grid, which mixes slowly."""
    from benchmarks.baselines import Model, sparse_gradient

    criterion, side = pg.Discounted(GAMMA), 316
    layout = ["S" * side] * (side - 1) + ["S" * (side - 1) + "G"]
    problems = {
        f"Garnet of {size:,} states": partial(
            pg.problems.garnet, jax.random.key(0), size, 4, 4, criterion
        )
        for size in ([10**5] if quick else [10**5, 10**6])
    }
    problems[f"slippery {side} × {side} grid"] = partial(
        pg.problems.grid_from_map, layout, criterion, slip=2 / 3
    )
    for description, build in problems.items():
        mdp = build()
        logits = np.random.default_rng(0).standard_normal(mdp.action_mask.shape, np.float32)
        model = Model(*map(np.asarray, (*mdp.outcomes(), mdp.initial)))
        yield Case(
            description,
            partial(pg.exact.gradient, jnp.asarray(logits), pg.policies.softmax, mdp),
            partial(sparse_gradient, logits, model, GAMMA),
            _require_close,
            mdp.num_states,
            "states",
        )


def _require_close(ours: Any, theirs: Any) -> None:
    # The bound is the baselines' accuracy. The tests hold pgjax to exact arithmetic.
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        error = np.linalg.norm(np.asarray(mine) - np.asarray(other)) / np.linalg.norm(other)
        if not error < 1e-3:
            raise AssertionError(f"pgjax and the baseline differ by {error:.2g} in norm.")


WORKLOADS = {
    "E1": dense_batches,
    "E1-slow": partial(dense_batches, slow_mixing=True),
    "E2": sparse_problems,
}
