"""Returns, TD errors and advantages. Time is the first axis, and further axes are a batch.

Termination is a discount of 0. `truncated[t]` cuts the episode after step t: its discount stays,
and `next_values[t]` is the value of the true successor. The last step is always cut. Scalars
broadcast, and an array with fewer axes than the rewards is aligned on time.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pgjax import checks, recurrences
from pgjax.recurrences import Recurrence


def discounted_returns(
    rewards: Any, discounts: Any, next_values: Any = None, *, truncated: Any = None
) -> jax.Array:
    """Gₜ = rₜ + dₜ Gₜ₊₁, shaped [T, ...]. Cuts bootstrap from `next_values`, if given.

    >>> print(pg.discounted_returns([1, 2, 3], 0.5))
    [2.75 3.5  3.  ]
    """
    next_values = 0 if next_values is None else next_values
    rewards, discounts, next_values = _steps(rewards, discounts, next_values=next_values)
    return _run(_RETURNS, rewards, discounts, next_values, _cuts(truncated, rewards), None)


def lambda_returns(
    rewards: Any, discounts: Any, next_values: Any, lam: Any, *, truncated: Any = None
) -> jax.Array:
    """Gₜ = rₜ + dₜ ((1 − λ) V′ₜ + λ Gₜ₊₁), shaped [T, ...].

    It is differentiable in every input. To fit a critic to it, use `value_loss`.
    """
    lam = checks.as_fraction(lam, "lam")
    *inputs, lam = _steps(rewards, discounts, next_values=next_values, lam=lam)
    return _run(_RETURNS, *inputs, _cuts(truncated, inputs[0]), lam)


def n_step_returns(
    rewards: Any, discounts: Any, next_values: Any, n: int, *, truncated: Any = None
) -> jax.Array:
    """The next `n` discounted rewards plus the value after them, shaped [T, ...].

    A cut that comes sooner bootstraps there.
    """
    rewards, discounts, next_values = _steps(rewards, discounts, next_values=next_values)
    n = min(checks.as_count(n, "n"), len(rewards))
    return _n_step_returns(rewards, discounts, next_values, _cuts(truncated, rewards), n)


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
    inputs = _steps(rewards, discounts, values=values, next_values=next_values, lam=lam)
    return _run(_GAE, *inputs, _cuts(truncated, inputs[0]))


def value_loss(values: Any, targets: Any) -> jax.Array:
    """(target − value)² / 2, entry by entry, with no gradient into the targets."""
    values, targets = checks.as_float(values, "values"), checks.as_float(targets, "targets")
    checks.require_shape(targets, "targets", values.shape, "that of values")
    return 0.5 * (jax.lax.stop_gradient(targets) - values) ** 2


def backward_sums(signals: jax.Array, decays: jax.Array) -> jax.Array:
    """Xₜ = xₜ + κₜ Xₜ₊₁ from X_T = 0, for signals [T, ...] and decays that broadcast to them."""
    return _run(_SUMS, signals, decays)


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
    """The arguments as float arrays that broadcast to the rewards."""
    rewards = checks.as_float(rewards, "rewards")
    if over_time and (rewards.ndim == 0 or len(rewards) == 0):
        raise ValueError(f"rewards needs a first axis of time, but has shape {rewards.shape}.")
    arrays = {name: checks.as_float(array, name) for name, array in others.items()}
    arrays = {"discounts": _as_discounts(discounts), **arrays}
    return [rewards] + [align_on_time(x, name, rewards.shape) for name, x in arrays.items()]


def _as_discounts(discounts: Any) -> jax.Array:
    """Floats, checked to lie in [0, 1] if concrete. A traced check would cost a pass over them."""
    if checks.is_concrete(discounts):
        array = checks.as_numbers(discounts, "discounts")
        if array.size and not 0 <= array.min() <= array.max() <= 1:
            checks.as_fraction(array, "discounts")
    return checks.as_float(discounts, "discounts")


def _cuts(truncated: Any, rewards: jax.Array) -> jax.Array | None:
    if truncated is None:
        return None
    flags = checks.as_numbers(truncated, "truncated")
    if flags.dtype != bool:
        checks.require((flags == 0) | (flags == 1), "truncated", "must be True or False.")
    return align_on_time(checks.to_device(flags, bool), "truncated", rewards.shape)


def _sum_step(later: jax.Array, signal: jax.Array, decay: jax.Array) -> tuple[jax.Array, jax.Array]:
    total = signal + decay * later
    return total, total


def _return_step(
    later: jax.Array,
    reward: jax.Array,
    discount: jax.Array,
    next_value: jax.Array,
    cut: jax.Array | None,
    lam: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    later = later if cut is None else jnp.where(cut, next_value, later)
    if lam is None:
        return _sum_step(later, reward, discount)
    return _sum_step(later, reward + discount * (1 - lam) * next_value, discount * lam)


def _gae_step(
    later: jax.Array,
    reward: jax.Array,
    discount: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    lam: jax.Array,
    cut: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    later = later if cut is None else jnp.where(cut, 0, later)
    return _sum_step(later, reward + discount * next_value - value, discount * lam)


_SUMS = Recurrence(_sum_step)
_RETURNS = Recurrence(_return_step, start=lambda reward, discount, next_value, *_: next_value)
_GAE = Recurrence(_gae_step)
_run = jax.jit(recurrences.run, static_argnums=0)


@partial(jax.jit, static_argnames="n")
def _n_step_returns(
    rewards: jax.Array, discounts: jax.Array, next_values: jax.Array, cuts: jax.Array | None, n: int
) -> jax.Array:
    is_last = align_on_time(jnp.arange(len(rewards)) == len(rewards) - 1, "time", rewards.shape)
    cuts = is_last if cuts is None else cuts | is_last

    # With span = 1, 2, 4, ...: returns[t] becomes earned[t] + kept[t] · returns[t + span] when it
    # is lengthened by `span` steps, unless a cut lies between. So n steps take log n passes.
    returns = rewards + discounts * next_values
    earned, kept = jnp.where(cuts, returns, rewards), jnp.broadcast_to(discounts, returns.shape)
    for bit in range((n - 1).bit_length()):
        ahead = partial(jnp.roll, shift=-(1 << bit), axis=0)
        if (n - 1) >> bit & 1:
            returns = earned + kept * jnp.where(cuts, 0, ahead(returns))
        earned = earned + kept * jnp.where(cuts, 0, ahead(earned))
        kept, cuts = kept * jnp.where(cuts, 0, ahead(kept)), cuts | ahead(cuts)
    return returns
