"""Flax modules, linen or nnx, as pure functions of their parameters."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from pgjax.struct import PyTree


def pure_function(module: Any) -> Callable[..., Any]:
    """`module` as `apply(params, *inputs)`.

    For linen, `params` is what `module.init` returns, or its "params" entry. For nnx it is
    `nnx.state(module, nnx.Param)`, and the module's other state is held fixed.
    """
    # Whoever holds an nnx module has imported nnx, which some flax and jax pairs cannot.
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(module, nnx.Module):
        graph, _, others = nnx.split(module, nnx.Param, ...)
        # Without other state, the graph alone says what the function is.
        return _Nnx(graph, others, object() if jax.tree.leaves(others) else graph)
    if isinstance(module, type) or not hasattr(module, "apply"):
        raise ValueError(f"module must be an instance of a flax module, but got {module!r}.")
    return _Linen(module)


@dataclasses.dataclass(frozen=True)
class _Nnx:
    """Equal for an equal `identity`, so that wrapping a module again compiles nothing."""

    graph: Any = dataclasses.field(compare=False)
    others: Any = dataclasses.field(compare=False)
    identity: Any = dataclasses.field(hash=False)

    def __call__(self, params: PyTree, *inputs: Any) -> Any:
        from flax import nnx

        return nnx.merge(self.graph, self.others, params, copy=True)(*inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class _Linen:
    """Equal for equal modules, so that wrapping one again compiles nothing."""

    module: Any

    def __call__(self, params: PyTree, *inputs: Any) -> Any:
        is_whole = isinstance(params, Mapping) and "params" in params
        return self.module.apply(params if is_whole else {"params": params}, *inputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Linen) and self.module == other.module

    def __hash__(self) -> int:
        # A module with a list among its fields cannot be hashed itself.
        return hash(type(self.module))
