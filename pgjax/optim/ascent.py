"""First-order steps uphill: any optax optimiser, steps of a given length, and projection."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax

from pgjax import checks
from pgjax.linalg.conjugate import inner
from pgjax.struct import PyTree, Struct, static

Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]


class Ascent(Struct):
    """An optax optimiser that climbs, with its learning rate as a leaf.

    A finished optimiser hides its numbers in closures, so each new one compiles again. A function
    such as `optax.adam` is instead called on the traced rate.
    """

    optimizer: Optimizer = static()
    learning_rate: jax.Array | None

    @classmethod
    def of(cls, optimizer: Any, learning_rate: Any, default: float, prefix: str = "") -> Self:
        """From a user's arguments, whose names in messages start with `prefix`."""
        if isinstance(optimizer, optax.GradientTransformation):
            if learning_rate is not None:
                raise ValueError(
                    f"{prefix}optimizer already has its learning rate. Leave out "
                    f"{prefix}learning_rate, or pass the function itself, such as optax.adam."
                )
            return cls(optimizer, None)
        if not callable(optimizer):
            raise ValueError(
                f"{prefix}optimizer must be an optax optimiser, or a function of the learning rate "
                f"such as optax.adam, but got {optimizer!r}."
            )
        if callable(learning_rate):
            raise ValueError(
                f"{prefix}learning_rate must be a number. Give a schedule to the optimiser: "
                f"{prefix}optimizer=optax.adam(schedule)."
            )
        rate = default if learning_rate is None else learning_rate
        return cls(optimizer, as_amount(rate, f"{prefix}learning_rate"))

    def init(self, params: PyTree) -> PyTree:
        """The optimiser's first state."""
        return self._transformation().init(params)

    def step(
        self, params: PyTree, gradient: PyTree, state: PyTree, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        """The next parameters and state. `extra` goes to optimisers that take it, as it is."""
        downhill = with_types_of(params, jax.tree.map(jnp.negative, gradient))
        updates, new = self._transformation().update(
            downhill, state, params, grad=downhill, **extra
        )
        return optax.apply_updates(params, updates), with_types_of(state, new)

    def _transformation(self) -> optax.GradientTransformationExtraArgs:
        made: Any = self.optimizer
        return optax.with_extra_args_support(
            made if self.learning_rate is None else made(self.learning_rate)
        )


def fixed_length(length: Any) -> optax.GradientTransformation:
    """An optax optimiser whose every step has the Euclidean `length`, or none at a zero gradient.

    >>> optimizer = pg.optim.fixed_length(10)
    >>> step, _ = optimizer.update(jnp.array([3e-30, 4e-30]), optimizer.init(jnp.zeros(2)))
    >>> print(f"{step[0]:.3f}, {step[1]:.3f}")
    -6.000, -8.000
    """
    length = as_amount(length, "length")
    return optax.stateless(lambda updates, _: optax.tree.scale(-length, normalised(updates)[0]))


def normalised(tree: PyTree) -> tuple[PyTree, jax.Array]:
    """`tree` at length 1 (0 stays 0) and its length, even where the squares would underflow."""
    largest = optax.tree.max(jax.tree.map(jnp.abs, tree))
    scaled = jax.tree.map(lambda leaf: leaf / jnp.where(largest == 0, 1, largest), tree)
    length = jnp.sqrt(jnp.maximum(inner(scaled, scaled), 1))
    return with_types_of(tree, optax.tree.scale(1 / length, scaled)), largest * length


def project_rows(table: jax.Array, allowed: jax.Array | None = None) -> jax.Array:
    """The nearest probabilities to each row of `table` [N, A], with 0 where not `allowed`.

    >>> print(pg.optim.project_rows(jnp.array([[1.0, 0.5, -1.0]])))
    [[0.75 0.25 0.  ]]
    """
    table = checks.as_float(table, "table")
    if allowed is not None:
        table = jnp.where(allowed, table, -jnp.inf)
    # Whatever lies 1 below its row's top gets 0. Shifting keeps the digits after a long step.
    shifted = jnp.maximum(table - table.max(-1, keepdims=True), -2)
    return jax.vmap(optax.projections.projection_simplex)(shifted)


def as_amount(value: Any, name: str) -> jax.Array:
    """One finite number that is not negative, such as a step size; NaN if a traced one is not."""
    given = checks.as_numbers(value, name)
    if given.ndim:
        raise ValueError(
            f"{name} must be one number, not shape {given.shape}. To sweep it, pass pg.train a "
            "list of agents."
        )
    valid = checks.require(
        (given >= 0) & (given < jnp.inf), name, f"must be finite and not negative, but is {value}."
    )
    return checks.nan_unless(valid, checks.as_float(given.astype(float), name))


def moved(params: PyTree, scale: Any, direction: PyTree) -> PyTree:
    """`params` + `scale` · `direction`, in the types of `params`."""
    return optax.apply_updates(params, optax.tree.scale(scale, direction))


def with_types_of(model: PyTree, tree: PyTree) -> PyTree:
    """`tree` in the dtypes of `model`, none of them weak, so that a loop's carry stays the same."""

    def cast(old: Any, new: Any) -> jax.Array:
        dtype = old.dtype if hasattr(old, "dtype") else jnp.result_type(old)
        return new if jnp.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(new, dtype)

    return jax.tree.map(cast, model, tree)
