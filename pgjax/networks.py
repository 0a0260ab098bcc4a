"""Flax modules, linen or nnx, as pure functions of their parameters."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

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
        return lambda params, *inputs: nnx.merge(graph, others, params, copy=True)(*inputs)
    if isinstance(module, type) or not hasattr(module, "apply"):
        raise ValueError(f"module must be an instance of a flax module, but got {module!r}.")
    return _Linen(module)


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
