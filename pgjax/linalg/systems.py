"""The solve of x = b + M x, differentiable to any order in b and in M."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.linalg import elimination, graph, sparse
from pgjax.linalg.chain import Chain

Method = elimination.Factors | sparse.Sparse

# The most states of an outcome list for which an S × S array is formed.
MAX_ELIMINATED = 2048


def is_iterative(chain: Chain) -> bool:
    """Whether `chain` is solved by iteration, to a tolerance, and not by elimination."""
    return chain.successors is not None and chain.size > MAX_ELIMINATED


def prepare(chain: Chain) -> Method:
    """What solves with I − M, chosen by size. It carries no derivatives."""
    chain = lax.stop_gradient(chain)
    if is_iterative(chain):
        return sparse.Sparse.of(chain)
    return elimination.factor(chain.matrix(), chain.leak)


class Solver(NamedTuple):
    """One factorisation of I − M, for a chain in which every state leads to a leak."""

    chain: Chain
    method: Method

    @classmethod
    def of(cls, chain: Chain) -> "Solver":
        return cls(chain, prepare(chain))

    def solve(self, b: jax.Array) -> jax.Array:
        """(I − M)⁻¹ b, for b [S] or [S, D]."""
        return _implicit(self.chain.apply, b, self.method.solve, self.method.solve_transposed)

    def solve_transposed(self, b: jax.Array) -> jax.Array:
        """(I − M)⁻ᵀ b, for b [S] or [S, D]."""

        def apply(y: jax.Array) -> jax.Array:
            return jax.linear_transpose(self.chain.apply, y)(y)[0]

        return _implicit(apply, b, self.method.solve_transposed, self.method.solve)


def solve(chain: Chain, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x = Σ Mᵗ b for b [S] or [S, D], and whether it exists [S].

    It does not exist, and is given as 0, at states that can reach a set with no leak. It is NaN
    if a negative leak makes the sum diverge, or if an iteration fails.
    """
    endless = graph.endless_states(lax.stop_gradient(chain))
    b = jnp.where(endless.reshape(-1, *(1,) * (b.ndim - 1)), 0, b)
    return Solver.of(chain.holding(endless)).solve(b), ~endless


Linear = Callable[[jax.Array], jax.Array]


def _implicit(apply: Linear, b: jax.Array, solve: Linear, transposed: Linear) -> jax.Array:
    def one(b: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(apply, b, lambda _, b: solve(b), lambda _, b: transposed(b))

    return one(b) if b.ndim == 1 else jax.vmap(one, 1, 1)(b)


def popularity(chain: Chain) -> jax.Array:
    """Roughly how often each state of a chain without leak is visited [S], from a uniform start."""
    rate = 0.01 if is_iterative(chain) else jnp.finfo(chain.leak.dtype).tiny ** 0.8
    leak = jnp.full_like(chain.leak, rate)
    return prepare(chain._replace(leak=leak)).solve_transposed(jnp.ones_like(leak))
