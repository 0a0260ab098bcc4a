"""Average reward, from the excursions between visits to one state of each recurrent class."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.exact import totals
from pgjax.exact.bellman import Bellman, Evaluation
from pgjax.linalg import graph, systems
from pgjax.linalg.chain import Chain


def evaluate_average(
    bellman: Bellman, probs: jax.Array, initial: jax.Array
) -> tuple[Evaluation, jax.Array]:
    """The evaluation from `initial`, and how much each action changes the gain to come [S, A]."""
    chain = bellman.chain.mix(probs)
    classes = _Classes.of(chain)
    absorbed = jnp.where(classes.is_head, classes.solver.solve_transposed(initial), 0)
    absorbed /= absorbed.sum()

    # The gain in two parts, so that a large constant in the rewards costs no digits.
    rough = lax.stop_gradient(classes.mean((probs * (bellman.rewards + bellman.extra)).sum(1)))
    rewards = bellman.rewards - rough[classes.heads, None]
    rest = classes.mean((probs * (rewards + bellman.extra)).sum(1))
    remainder = rest[classes.heads] + classes.mixture(rough, rest)
    relative = Bellman(bellman.chain, rewards, bellman.extra - remainder[:, None])
    found = totals.solve(relative, probs, initial, classes.is_head)

    # An excursion's relative reward is 0. Adding it changes no value, but the derivative then
    # comes from the accurate advantages, and that of `rest` cancels.
    excursion = classes.stationary * (probs * found.advantages).sum(1)
    likeliest = rough[jnp.argmax(absorbed)]
    gain = likeliest + (absorbed * ((rough - likeliest) + (rest + excursion))).sum()

    offsets = classes.mean(found.values)
    own, mixed = offsets[classes.heads], classes.mixture(offsets)
    values = (found.coarse - own) + (found.fine - mixed)
    reached = jnp.where(initial > 0, classes.heads, classes.heads[jnp.argmax(initial)])
    evaluation = Evaluation(
        gain,
        values,
        relative.q_values(values),
        found.advantages - bellman.chain.drift(own, mixed),
        absorbed[classes.heads] * classes.stationary,
        jnp.array(True),
        (classes.is_certain | (initial == 0)).all() & (reached == reached[0]).all(),
    )
    return evaluation, bellman.chain.drift(rough[classes.heads], remainder)


class _Classes(NamedTuple):
    """Each state's head, whether it is sure to reach it, and its share of its class's time."""

    heads: jax.Array
    is_head: jax.Array
    is_certain: jax.Array
    stationary: jax.Array
    solver: systems.Solver

    @classmethod
    def of(cls, chain: Chain) -> "_Classes":
        # A head that is seldom visited would make excursions long, and their sums cancel.
        fixed = lax.stop_gradient(chain)
        heads, is_certain = graph.recurrent_classes(fixed, systems.popularity(fixed))
        is_head = heads == jnp.arange(chain.size)
        solver = systems.Solver.of(chain.holding(is_head))
        leaving = jnp.where(is_head, 0, chain.push(is_head.astype(chain.leak.dtype)))
        visits = jnp.where(is_head, 1, solver.solve_transposed(leaving))
        lengths = jax.ops.segment_sum(visits, heads, chain.size)
        return cls(heads, is_head, is_certain, visits / lengths[heads], solver)

    def mean(self, x: jax.Array) -> jax.Array:
        """The stationary mean of x [S] over each class, at that class's head; 0 elsewhere."""
        return jax.ops.segment_sum(self.stationary * x, self.heads, len(x))

    def mixture(self, *parts: jax.Array) -> jax.Array:
        """Σ `parts` [S] at the head that each state ends in, less that at its own: the mean."""
        return self.solver.solve(self.solver.chain.drift(*(x[self.heads] for x in parts)))
