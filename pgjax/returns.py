"""Returns, TD errors and advantages. Time is the first axis, and further axes are a batch.

Termination is a discount of 0. `truncated[t]` cuts the episode after step t: its discount stays,
and `next_values[t]` is the value of the true successor. The last step is always cut. Scalars
broadcast, and an array with fewer axes than the rewards is aligned on time.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pgjax import checks


def discounted_returns(
    rewards: Any, discounts: Any, next_values: Any = None, *, truncated: Any = None
) -> jax.Array:
    """Gₜ = rₜ + dₜ Gₜ₊₁, shaped [T, ...]. Cuts bootstrap from `next_values`, if given.

    >>> print(pg.discounted_returns([1, 2, 3], 0.5))
    [2.75 3.5  3.  ]
    """
    inputs = _steps(rewards, discounts, next_values=next_values, truncated=truncated)
    return _lambda_returns(*inputs, lam=None)


def lambda_returns(
    rewards: Any, discounts: Any, next_values: Any, lam: Any, *, truncated: Any = None
) -> jax.Array:
    """Gₜ = rₜ + dₜ ((1 − λ) V′ₜ + λ Gₜ₊₁), shaped [T, ...].

    It is differentiable in every input. To fit a critic to it, use `value_loss`.
    """
    lam = checks.as_fraction(lam, "lam")
    inputs = _steps(rewards, discounts, next_values=next_values, truncated=truncated, lam=lam)
    return _lambda_returns(*inputs)


def n_step_returns(
    rewards: Any, discounts: Any, next_values: Any, n: int, *, truncated: Any = None
) -> jax.Array:
    """The next `n` discounted rewards plus the value after them, shaped [T, ...].

    A cut that comes sooner bootstraps there.
    """
    inputs = _steps(rewards, discounts, next_values=next_values, truncated=truncated)
    return _n_step_returns(*inputs, n=min(checks.as_count(n, "n"), len(inputs[0])))


def td_errors(rewards: Any, discounts: Any, values: Any, next_values: Any) -> jax.Array:
    """δₜ = rₜ + dₜ V′ₜ − Vₜ, for arrays [T, ...] or for one step.

    No gradient flows into `next_values`, so descending δ²/2 is TD learning.
    """
    rewards, discounts, values, next_values = _steps(
        rewards, discounts, over_time=False, values=values, next_values=next_values
    )
    return rewards + discounts * jax.lax.stop_gradient(next_values) - values


def gae(
    rewards: Any, discounts: Any, values: Any, next_values: Any, lam: Any, *, truncated: Any = None
) -> jax.Array:
    """Generalised advantage estimates Aₜ = δₜ + λ dₜ Aₜ₊₁, shaped [T, ...].

    >>> print(pg.gae([1, 2], 0.5, [0, 1], [1, 4], 0.5))
    [2.25 3.  ]
    """
    lam = checks.as_fraction(lam, "lam")
    return _gae(
        *_steps(
            rewards, discounts, values=values, next_values=next_values, truncated=truncated, lam=lam
        )
    )


def value_loss(values: Any, targets: Any) -> jax.Array:
    """(target − value)² / 2, entry by entry, with no gradient into the targets."""
    values, targets = checks.as_float(values, "values"), checks.as_float(targets, "targets")
    checks.require_shape(targets, "targets", values.shape, "that of values")
    return 0.5 * (jax.lax.stop_gradient(targets) - values) ** 2


def backward_sums(signals: jax.Array, decays: jax.Array) -> jax.Array:
    """Xₜ = xₜ + κₜ Xₜ₊₁ from X_T = 0, for signals [T, ...] and decays that broadcast to them."""

    def step(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = now[0] + now[1] * later
        return total, total

    shape = jnp.broadcast_shapes(signals.shape, decays.shape)
    decays = jnp.broadcast_to(decays, (shape[0], *decays.shape[1:]))
    last = jnp.zeros(shape[1:], jnp.result_type(signals, decays))
    return jax.lax.scan(step, last, (signals, decays), reverse=True)[1]


def align_on_time(array: jax.Array, name: str, shape: tuple[int, ...]) -> jax.Array:
    """`array` with axes added after its last, so that it broadcasts to `shape` [T, ...]."""
    fits = array.ndim <= len(shape) and all(
        size in (1, full) for size, full in zip(array.shape, shape, strict=False)
    )
    if not fits or array.shape[:1] not in ((), shape[:1]):
        raise ValueError(
            f"{name} has shape {array.shape}, which does not fit {shape}. Time is the first axis, "
            "with one entry per step."
        )
    return array.reshape(array.shape + (1,) * (len(shape) - array.ndim))


def _steps(rewards: Any, discounts: Any, *, over_time: bool = True, **others: Any) -> list[Any]:
    """The arguments as float arrays that broadcast to the rewards; None stays None."""
    rewards = checks.as_float(rewards, "rewards")
    if over_time and (rewards.ndim == 0 or len(rewards) == 0):
        raise ValueError(f"rewards needs a first axis of time, but has shape {rewards.shape}.")
    if checks.is_concrete(discounts):
        discounts = checks.as_fraction(discounts, "discounts")
    return [rewards] + [
        None if x is None else align_on_time(checks.as_float(x, name), name, rewards.shape)
        for name, x in {"discounts": discounts, **others}.items()
    ]


def _carried(rewards: jax.Array, truncated: jax.Array | None, lam: jax.Array | None) -> jax.Array:
    """The share of the next step's return that a step takes: λ, or 0 at a cut."""
    size = len(rewards)
    continues = (jnp.arange(size) < size - 1).reshape(size, *(1,) * (rewards.ndim - 1))
    if truncated is not None:
        continues = continues & (truncated == 0)
    return jnp.where(continues, jnp.ones((), rewards.dtype) if lam is None else lam, 0)


@jax.jit
def _lambda_returns(
    rewards: jax.Array,
    discounts: jax.Array,
    next_values: jax.Array | None,
    truncated: jax.Array | None,
    lam: jax.Array | None,
) -> jax.Array:
    carried = _carried(rewards, truncated, lam)
    if next_values is not None:
        rewards = rewards + discounts * (1 - carried) * next_values
    return backward_sums(rewards, discounts * carried)


@jax.jit
def _gae(
    rewards: jax.Array,
    discounts: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    truncated: jax.Array | None,
    lam: jax.Array,
) -> jax.Array:
    errors = rewards + discounts * next_values - values
    return backward_sums(errors, discounts * _carried(rewards, truncated, lam))


@partial(jax.jit, static_argnames="n")
def _n_step_returns(
    rewards: jax.Array,
    discounts: jax.Array,
    next_values: jax.Array,
    truncated: jax.Array | None,
    n: int,
) -> jax.Array:
    continues = _carried(rewards, truncated, None) > 0

    def lengthen(_: int, returns: jax.Array) -> jax.Array:
        return rewards + discounts * jnp.where(continues, jnp.roll(returns, -1, 0), next_values)

    return jax.lax.fori_loop(1, n, lengthen, rewards + discounts * next_values)
