"""Average reward, from the excursions between visits to one state of each recurrent class."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.exact import totals
from pgjax.exact.bellman import Bellman, Evaluation, Totals
from pgjax.linalg import graph, systems
from pgjax.linalg.chain import Chain
from pgjax.linalg.compensated import constant
from pgjax.linalg.sparse import Sparse


class LongRun(NamedTuple):
    """An evaluation, and the two terms of its gain's derivative.

    Attributes:
        within: the differential values, under the limiting distribution.
        between: the gain from each state, how each action changes it, and the expected visits to
            states whose class is still undecided.
    """

    evaluation: Evaluation
    within: Totals
    between: Totals


def long_run(bellman: Bellman, probs: jax.Array, initial: jax.Array) -> LongRun:
    """The gain from `initial`, the differential values and the limiting distribution."""
    classes = _Classes.of(bellman.chain.mix(probs))
    heads, visits = classes.heads, classes.solver.solve_transposed(initial)
    absorbed = jnp.where(classes.is_head, visits, 0)
    absorbed /= absorbed.sum()

    # The gain in two parts, so that a large constant in the rewards costs no digits.
    rough = constant(classes.mean((probs * (bellman.rewards + bellman.extra)).sum(1)))
    rewards = bellman.rewards - rough[heads, None]
    rest = classes.mean((probs * (rewards + bellman.extra)).sum(1))
    gains = rough[heads], rest[heads] + classes.mixture(rough, rest)
    relative = Bellman(bellman.chain, rewards, bellman.extra - gains[1][:, None])
    found = totals.solve(relative, probs, initial, classes.is_head)

    # An excursion's relative reward is 0. Adding it changes no value, but the derivative then
    # comes from the accurate advantages, and that of `rest` cancels.
    excursion = classes.stationary * (probs * found.advantages).sum(1)
    likeliest = rough[jnp.argmax(absorbed)]
    gain = likeliest + (absorbed * ((rough - likeliest) + (rest + excursion))).sum()

    offsets = classes.mean(found.values)
    own, mixed = offsets[heads], classes.mixture(offsets)
    values = (found.coarse - own) + (found.fine - mixed)
    advantages = found.advantages - bellman.chain.drift(own, mixed)
    limit = absorbed[heads] * classes.stationary
    is_first_class = classes.is_certain & (heads == heads[jnp.argmax(initial)])
    flags = jnp.array(True), (is_first_class | (initial == 0)).all()
    undecided = jnp.where(classes.is_certain, 0, visits)
    return LongRun(
        Evaluation(gain, values, relative.q_values(values), advantages, limit, *flags),
        found._replace(occupancy=limit),
        Totals(gains[0] + gains[1], *gains, bellman.chain.drift(*gains), undecided),
    )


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
        visits = solver.solve_transposed(leaving)
        if isinstance(solver.method, Sparse):
            # The gain may rest on states far too rare for an iteration's first answer.
            rough = lax.stop_gradient(visits)
            visits = solver.method.resolved(lax.stop_gradient(leaving), rough) + (visits - rough)
        visits = jnp.where(is_head, 1, visits)
        lengths = jax.ops.segment_sum(visits, heads, chain.size)
        return cls(heads, is_head, is_certain, visits / lengths[heads], solver)

    def mean(self, x: jax.Array) -> jax.Array:
        """The stationary mean of x [S] over each class, at that class's head; 0 elsewhere."""
        return jax.ops.segment_sum(self.stationary * x, self.heads, len(x))

    def mixture(self, *parts: jax.Array) -> jax.Array:
        """The mean of Σ `parts` [S] at the head where each state ends up, less that at its own."""
        drift = self.solver.chain.drift(*(x[self.heads] for x in parts))
        # Exact zeros: a slowly mixing class would magnify rounding here, in derivatives too.
        mixed = self.solver.solve(jnp.where(self.is_certain, 0, drift))
        return jnp.where(self.is_certain, 0, mixed)
