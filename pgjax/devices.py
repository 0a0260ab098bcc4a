"""Spreading a batch over every device and host that JAX sees, or over the cores of one CPU."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pgjax import checks
from pgjax.struct import PyTree

Work = Callable[[PyTree, PyTree], PyTree]

# XLA stops at 256 bits unless asked. Other processors and backends ignore the request.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def on_cpu() -> bool:
    """Whether the default backend is the CPU."""
    return jax.default_backend() == "cpu"


def num_workers() -> int:
    """Into how many parts `map_batch` divides a batch: the devices, or a lone CPU's cores."""
    return _num_cores() if on_cpu() and jax.device_count() == 1 else jax.device_count()


def map_batch(fn: Work, batched: PyTree, shared: PyTree = None) -> PyTree:
    """`vmap(fn, (0, None))(batched, shared)`, compiled, with the batch divided among workers.

    The batch need not divide evenly. Under `jax.distributed`, every process passes the same
    arguments and receives the whole result. `fn` is compiled once for each shape, so define it
    once rather than as a new lambda for each call.

    >>> def scaled(x, factor):
    ...     return factor * x
    >>> print(pg.map_batch(scaled, jnp.arange(3.0), 2.0))
    [0. 2. 4.]
    """
    return map_parts(_Vmapped(fn), batched, shared)


def map_parts(fn: Work, batched: PyTree, shared: PyTree = None) -> PyTree:
    """As `map_batch`, but each worker calls `fn(part, shared)` once, on its part of the batch.

    The results are joined along their leading axis, which must be that of the part.
    """
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batched)}
    if len(sizes) != 1 or sizes <= {(), (0,)}:
        raise ValueError(f"batched needs one leading axis on all its arrays, but has {sizes}.")
    size = sizes.pop()[0]
    if not checks.is_concrete(batched, shared) or checks.is_tracing():
        return fn(batched, shared)
    if size == 1 or num_workers() == 1:
        return _compiled(fn, batched, shared)
    if jax.device_count() > 1:
        return _on_devices(fn, batched, shared, size)
    count = -(-size // -(-size // num_workers()))
    parts = _split(batched, count)
    return _join(_in_threads(lambda part: _compiled(fn, part, shared), parts), size)


def _in_threads(call: Callable[[PyTree], PyTree], parts: list[PyTree]) -> list[PyTree]:
    """`call` on each part at once. One thread's XLA calls would run one after another."""
    # A `jax.enable_x64` block holds only in the thread that entered it.
    x64 = bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]

    def finish(part: PyTree) -> PyTree:
        with jax.enable_x64(x64):
            return jax.block_until_ready(call(part))

    others = [_pool().submit(finish, part) for part in parts[1:]]
    return [finish(parts[0]), *(future.result() for future in others)]


@dataclasses.dataclass(frozen=True)
class _Vmapped:
    fn: Work

    def __call__(self, part: PyTree, shared: PyTree) -> PyTree:
        return jax.vmap(self.fn, (0, None))(part, shared)


@functools.cache
def _num_cores() -> int:
    import psutil

    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_num_cores(), "pgjax")


@functools.partial(jax.jit, static_argnums=0, compiler_options=_WIDE_VECTORS)
def _compiled(fn: Work, batched: PyTree, shared: PyTree) -> PyTree:
    return fn(batched, shared)


@functools.partial(jax.jit, static_argnums=1)
def _padded(batched: PyTree, count: int) -> PyTree:
    """The batch with its last item repeated until `count` divides it."""

    def pad(leaf: jax.Array) -> jax.Array:
        return jnp.concatenate([leaf, jnp.repeat(leaf[-1:], -len(leaf) % count, axis=0)])

    return jax.tree.map(pad, batched)


@functools.partial(jax.jit, static_argnums=1)
def _split(batched: PyTree, count: int) -> list[PyTree]:
    leaves, structure = jax.tree.flatten(_padded(batched, count))
    pieces = [jnp.split(leaf, count) for leaf in leaves]
    return [jax.tree.unflatten(structure, part) for part in zip(*pieces, strict=True)]


@functools.partial(jax.jit, static_argnums=1)
def _join(parts: list[PyTree], size: int) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:size], *parts)


def _on_devices(fn: Work, batched: PyTree, shared: PyTree, size: int) -> PyTree:
    mesh = Mesh(np.array(jax.devices()), "batch")
    batched = _placed(_padded(batched, mesh.size), NamedSharding(mesh, PartitionSpec("batch")))
    result = _sharded(
        fn, mesh, size, batched, _placed(shared, NamedSharding(mesh, PartitionSpec()))
    )
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), result)


def _placed(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Values that every process holds, as global arrays. Nothing crosses between hosts."""

    def place(leaf: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            words = place(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(place, tree)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=_WIDE_VECTORS)
def _sharded(fn: Work, mesh: Mesh, size: int, batched: PyTree, shared: PyTree) -> PyTree:
    # With `shard_map` each device runs its own loops, instead of agreeing on them at every step.
    split, whole = PartitionSpec("batch"), PartitionSpec()
    result = jax.shard_map(
        fn,
        mesh=mesh,
        in_specs=(split, whole),
        out_specs=split,
        check_vma=False,
    )(batched, shared)
    result = jax.lax.with_sharding_constraint(result, NamedSharding(mesh, whole))
    return jax.tree.map(lambda leaf: leaf[:size], result)
