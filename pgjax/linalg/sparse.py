"""I − M for a large list of outcomes, solved by iteration with no S × S array."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pgjax.linalg import krylov
from pgjax.linalg.banded import Bands
from pgjax.linalg.chain import Chain
from pgjax.linalg.products import dot, stored


class Sparse(NamedTuple):
    """A chain without self-loops, the diagonal of its I − M, and what speeds up an iteration.

    `moving` is 1 at the states that lead anywhere. It is close to the slowest mode of most chains,
    and `outflow` is the sum of its image under I − M.
    """

    chain: Chain
    diagonal: jax.Array
    moving: jax.Array
    outflow: jax.Array
    bands: Bands

    @classmethod
    def of(cls, chain: Chain) -> "Sparse":
        assert chain.successors is not None
        stays = chain.successors == jnp.arange(chain.size)[:, None]
        weights = stored(jnp.where(stays, 0, chain.weights))
        bands, chain = Bands.of(weights, chain.successors), chain._replace(weights=weights)
        onward = _step(chain, jnp.ones_like(chain.leak))
        moving = stored((onward > 0).astype(onward.dtype))
        outflow = stored(moving * (chain.leak + _step(chain, 1 - moving))).sum()
        return cls(chain, stored(chain.leak + onward), moving, outflow, bands)

    def solve(self, b: jax.Array, like: jax.Array | None = None) -> jax.Array:
        """(I − M)⁻¹ b, or NaN. The largest residual is within tolerance of b's, or of `like`'s."""
        if b.ndim > 1:
            return jax.vmap(self.solve, 1, 1)(b)
        like, tolerance = b if like is None else like, krylov.tolerance(b.dtype)
        # A constant added to every reward must not loosen the tolerance on the differences.
        varying = like - self.chain.leak * (like.sum() / self.chain.leak.sum())
        size = jnp.clip(_largest(varying), tolerance * _largest(like), _largest(like))
        return krylov.iterate(self._system(False), b, tolerance * size)

    def solve_transposed(self, b: jax.Array) -> jax.Array:
        """(I − M)⁻ᵀ b, or NaN. The residual's absolute sum is within tolerance of b's."""
        if b.ndim > 1:
            return jax.vmap(self.solve_transposed, 1, 1)(b)
        return krylov.iterate(self._system(True), b, krylov.tolerance(b.dtype) * _mass(b))

    def unresolved(self, b: jax.Array, y: jax.Array) -> jax.Array:
        """The residual of (I − M)ᵀ y = b where it is large beside that entry of y; 0 elsewhere."""
        residual = b - self._net_outflow(y)
        return jnp.where(abs(residual) > krylov.tolerance(b.dtype) / 4 * abs(y), residual, 0)

    def resolved(self, b: jax.Array, y: jax.Array) -> jax.Array:
        """A solution `y` of (I − M)ᵀ y = b, refined until even its tiny entries are accurate."""

        def improve(state: tuple[Any, ...]) -> tuple[Any, ...]:
            y, residual, _ = state
            size = _largest(residual)
            y += size * self.solve_transposed(residual / size)
            return y, self.unresolved(b, y), size

        def unfinished(state: tuple[Any, ...]) -> jax.Array:
            size = _largest(state[1])
            return (size > jnp.finfo(b.dtype).tiny ** 0.8) & (size < state[2] / 2)

        start = y, self.unresolved(b, y), jnp.array(jnp.inf, b.dtype)
        return lax.while_loop(unfinished, improve, start)[0]

    def _system(self, transposed: bool) -> krylov.System:
        chain, scale = self.chain, stored(1 / self.diagonal)
        listed = Chain(chain.weights, chain.successors, chain.leak)
        bands = stored(self.bands.transposed()) if transposed else self.bands
        mode = stored(self.moving / jnp.where(self.outflow > 0, self.outflow, 1))

        def apply(x: jax.Array) -> jax.Array:
            general = listed.push if transposed else lambda x: _step(listed, x)
            image = self.diagonal * x - lax.cond(bands.complete, bands.step, general, x)
            if chain.restart is None:
                return image
            into, out_of = (chain.restart, chain.target)[:: -1 if transposed else 1]
            return image - into * dot(out_of, x)

        def guess(z: jax.Array) -> jax.Array:
            return scale * z + mode * dot(self.moving, z)

        exact, norm = (self._net_outflow, _mass) if transposed else (self._net_value, _largest)
        return krylov.System(apply, exact, lambda z: scale * z, guess, norm)

    def drift(self, x: jax.Array) -> Any:
        """As `Chain.drift`."""
        return sum(part.drift(x) for part in _outcomes(self.chain))

    def _net_value(self, x: jax.Array) -> jax.Array:
        """(I − M) x, from differences."""
        return self.chain.leak * x - self.drift(x)

    def _net_outflow(self, y: jax.Array) -> jax.Array:
        """(I − M)ᵀ y, such that what leaves one state arrives at another without rounding."""
        chain, net = self.chain, self.chain.leak * y
        # Multiples of this unit add up exactly, and what is left of a flow is too small to matter.
        unit = jnp.ldexp(4 * jnp.finfo(y.dtype).eps, jnp.frexp(_largest(self.diagonal * y))[1])

        def add_balance(is_rest: jax.Array, net: jax.Array) -> jax.Array:
            flows = chain.weights * stored(y / unit)[:, None]
            part = stored(jnp.where(is_rest, flows - jnp.round(flows), jnp.round(flows)))
            return net + unit * (dot(part, jnp.ones_like(part[0])) - chain.arrivals(part))

        net = lax.fori_loop(0, 2, add_balance, net)
        if chain.restart is None:
            return net
        return net + (chain.restart * y - chain.target * (chain.restart * y).sum())


def _outcomes(chain: Chain) -> list[Chain]:
    """Chains that sum to `chain`, one per outcome, so that gathered values are never stored."""
    count = chain.weights.shape[1]
    if count > 32 or chain.successors is None:
        return [chain]
    columns = [(chain.weights[:, k, None], chain.successors[:, k, None]) for k in range(count)]
    first = chain._replace(weights=columns[0][0], successors=columns[0][1])
    return [first, *(Chain(weights, to, chain.leak) for weights, to in columns[1:])]


def _step(chain: Chain, x: jax.Array) -> Any:
    return sum(part.step(x) for part in _outcomes(chain))


def _largest(x: jax.Array) -> jax.Array:
    return abs(x).max()


def _mass(x: jax.Array) -> jax.Array:
    return abs(x).sum()
