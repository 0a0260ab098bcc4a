"""One linear recurrence along time, run in the way that suits the device and the layout.

Returns and traces are each a `step(carry, *entries) -> (carry, output)`, entry by entry and affine
in the carry. This is a JAX primitive because only a batching rule learns where `vmap` put the
batch: a vmapped `scan` transposes batch-first arrays, which on a CPU costs more than the sums.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

Pair = tuple[jax.Array, jax.Array]


def _zero(*entries: jax.Array) -> float:
    return 0.0


class Recurrence(NamedTuple):
    """`step(carry, *entries)`, from the carry `start(*entries)` of the first step taken."""

    step: Callable[..., Pair]
    start: Callable[..., Any] = _zero
    reverse: bool = True


def run(rule: Recurrence, *arrays: Any) -> jax.Array:
    """The outputs [T, ...] of `rule` over arrays that broadcast together, or are None."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, arrays))
    rank = max(leaf.ndim for leaf in leaves)
    leaves = [jax.lax.broadcast_to_rank(leaf, rank) for leaf in leaves]
    return _primitive().bind(*leaves, rule=rule, structure=structure, axis=0)


def _in_order(rule: Recurrence, arrays: Any) -> jax.Array:
    """One step at a time, with all the arithmetic inside the loop so that it reads memory once."""
    length = _shape(arrays)[0]
    varying = jax.tree.map(lambda leaf: leaf if len(leaf) == length else None, arrays)

    def step(carry: jax.Array, now: Any) -> Pair:
        entries = jax.tree.map(lambda whole, row: whole[0] if row is None else row, arrays, now)
        return rule.step(carry, *entries)

    return jax.lax.scan(step, _first_carry(rule, arrays), varying, reverse=rule.reverse)[1]


def _end_to_end(rule: Recurrence, arrays: Any, length: int) -> jax.Array:
    """With time as the last axis: one pass over the rows as they lie in memory.

    A loop of single steps waits on each multiply-add. A block's effect on the carry is affine and
    known in advance, so this loop waits once for each block.
    """
    shape = _shape(arrays)
    size = math.prod(shape)
    flat = jax.tree.map(
        lambda leaf: leaf.reshape(1) if leaf.size == 1 else jnp.broadcast_to(leaf, shape).ravel(),
        arrays,
    )
    # XLA compiles a loop as one kernel only while each turn touches under a kilobyte. Blocks of 16
    # pass that limit, and run a hundred times slower.
    stride = 8 if sum(len(leaf) > 1 for leaf in jax.tree.leaves(flat)) <= 2 else 4

    def advance(done: Any, width: int, carry: jax.Array, outputs: jax.Array) -> Pair:
        corner = size - width - done if rule.reverse else done
        take = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
        block = jax.tree.map(
            lambda x: take(x, corner, width) if len(x) > 1 else jnp.broadcast_to(x, width), flat
        )

        def steps(carry: jax.Array) -> list[jax.Array]:
            results = []
            for count, place in enumerate(range(width)[:: -1 if rule.reverse else 1]):
                entries = jax.tree.map(itemgetter(slice(place, place + 1)), block)
                if size > length and (count == 0 or length % stride):
                    starts = jax.lax.rem(jnp.int32(done + count), jnp.int32(length)) == 0
                    carry = jnp.where(starts, rule.start(*entries), carry)
                carry, result = rule.step(carry, *entries)
                results.append(result)
            return [*results, carry]

        # A NaN in one row must not reach the next through a slope of 0.
        *results, carry = (
            offset + slope * jnp.where(slope == 0, 0, carry)
            for offset, slope in zip(*_affine(steps, carry), strict=True)
        )
        row = jnp.concatenate(results[::-1] if rule.reverse else results)
        return carry, jax.lax.dynamic_update_slice_in_dim(
            outputs, row, corner, 0, allow_negative_indices=False
        )

    blocks, rest = divmod(size, stride)
    state = _first_carry(rule, flat)[None], _zeros(flat)
    if blocks:
        state = jax.lax.fori_loop(0, blocks, lambda i, s: advance(i * stride, stride, *s), state)
    return (advance(size - rest, rest, *state) if rest else state)[1].reshape(shape)


def _by_halves(rule: Recurrence, arrays: Any) -> jax.Array:
    """In log T rounds, for accelerators, where each turn of a loop is a kernel launch."""
    offsets, slopes = _affine(lambda carry: rule.step(carry, *arrays)[0], _zeros(arrays))
    first, edge = _first_carry(rule, arrays), -1 if rule.reverse else 0
    offsets = offsets.at[edge].add(slopes[edge] * first)
    carries = jax.lax.associative_scan(
        lambda a, b: (b[0] + b[1] * a[0], b[1] * a[1]), (offsets, slopes), reverse=rule.reverse
    )[0]
    incoming = jnp.roll(carries, -1 if rule.reverse else 1, axis=0).at[edge].set(first)
    return rule.step(incoming, *arrays)[1]


def _affine(function: Callable[[jax.Array], Any], like: jax.Array) -> tuple[Any, Any]:
    """The offset and slope of a function that is affine entry by entry."""
    return jax.jvp(function, (jnp.zeros_like(like),), (jnp.ones_like(like),))


def _shape(arrays: Any) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(leaf.shape for leaf in jax.tree.leaves(arrays)))


def _zeros(arrays: Any) -> jax.Array:
    """Zeros of the output's shape and type, which under `shard_map` vary as the inputs do."""
    return jnp.zeros_like(sum(jax.tree.leaves(arrays)))


def _first_carry(rule: Recurrence, arrays: Any) -> jax.Array:
    entries = jax.tree.map(lambda leaf: leaf[-1 if rule.reverse else 0], arrays)
    return _zeros(entries) + rule.start(*entries)


def _along(
    method: Callable[..., jax.Array],
    *leaves: jax.Array,
    rule: Recurrence,
    structure: Any,
    axis: int,
) -> jax.Array:
    arrays = structure.unflatten(jnp.moveaxis(leaf, axis, 0) for leaf in leaves)
    return jnp.moveaxis(method(rule, arrays), 0, axis)


def _on_cpu(*leaves: jax.Array, rule: Recurrence, structure: Any, axis: int) -> jax.Array:
    shape = _shape(leaves)
    if math.prod(shape[axis + 1 :]) == 1 and 0 < math.prod(shape) < 2**31:
        return _end_to_end(rule, structure.unflatten(leaves), shape[axis])
    return _along(_in_order, *leaves, rule=rule, structure=structure, axis=axis)


def _batched(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, axis: int, **params: Any
) -> tuple[jax.Array, int]:
    """Leave the batch where the largest array has it, and move the others to match."""
    pairs = list(zip(leaves, axes, strict=True))
    _, place = max((leaf.size, at) for leaf, at in pairs if at is not None)
    moved = (
        jnp.expand_dims(leaf, place) if at is None else jnp.moveaxis(leaf, at, place)
        for leaf, at in pairs
    )
    return _primitive().bind(*moved, axis=axis + (place <= axis), **params), place


def _differentiated(leaves: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Pair:
    """The derivative of the plain scan, in the arrays that vary."""
    moving = {at: tangent for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def scan(changed: dict[int, jax.Array]) -> jax.Array:
        return _along(_in_order, *(changed.get(at, x) for at, x in enumerate(leaves)), **params)

    return jax.jvp(scan, ({at: leaves[at] for at in moving},), (moving,))


@cache
def _primitive() -> Any:
    # Made on first use, since importing `jax.extend` is slow.
    from jax.extend.core import Primitive

    primitive = Primitive("recurrence")
    primitive.def_impl(partial(_along, _in_order))
    primitive.def_abstract_eval(lambda *leaves, **_: jax.make_jaxpr(_zeros)(leaves).out_avals[0])
    ad.primitive_jvps[primitive] = _differentiated
    batching.primitive_batchers[primitive] = _batched
    mlir.register_lowering(primitive, mlir.lower_fun(partial(_along, _by_halves), False))
    mlir.register_lowering(primitive, mlir.lower_fun(_on_cpu, False), platform="cpu")
    return primitive
