"""What is being maximised: a discounted, episodic or average reward."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pgjax import checks
from pgjax.struct import Struct, static


class Discounted(Struct):
    """J = E Σ γᵗ rₜ, over `horizon` steps if one is given.

    The stored number is 1 − γ, formed in float64. A float32 γ near 1 has already lost digits, so
    pass a Python float or `one_minus_gamma`. To differentiate in γ, build the criterion inside
    the function.

    >>> pg.Discounted(0.99, horizon=100)
    Discounted(0.99, horizon=100)
    """

    one_minus_gamma: jax.Array
    horizon: int | None = static()

    def __init__(
        self,
        gamma: ArrayLike | None = None,
        horizon: int | None = None,
        *,
        one_minus_gamma: ArrayLike | None = None,
    ) -> None:
        if (gamma is None) == (one_minus_gamma is None):
            raise ValueError("Discounted takes one of gamma and one_minus_gamma: Discounted(0.99).")
        name = "one_minus_gamma" if gamma is None else "gamma"
        given = checks.as_numbers(one_minus_gamma if gamma is None else gamma, name)
        if given.ndim:
            raise ValueError(f"{name} must be one number, not shape {given.shape}; use jax.vmap.")
        checked = checks.as_fraction(given, name)
        given = given.astype(np.float64) if checks.is_concrete(given) else checked
        leak = given if gamma is None else 1 - given
        if horizon is None and checks.is_concrete(leak):
            checks.require(
                leak > 0, "gamma", "is 1: use Episodic() or Average(), or set a horizon."
            )
        vars(self).update(one_minus_gamma=checks.to_device(leak, float), horizon=_horizon(horizon))

    @property
    def gamma(self) -> jax.Array:
        return 1 - self.one_minus_gamma

    def powers(self, times: jax.Array) -> jax.Array:
        """γᵗ, without rounding γ first."""
        near_one = self.one_minus_gamma < 0.5
        rate = jnp.log1p(-jnp.where(near_one, self.one_minus_gamma, 0))
        return jnp.where(near_one, jnp.exp(times * rate), self.gamma**times)

    def __repr__(self) -> str:
        leak = self.one_minus_gamma
        gamma = "..."
        if hasattr(leak, "dtype") and checks.is_concrete(leak) and len(set(np.ravel(leak))) == 1:
            # Six digits of 1 − γ are all that float32 holds.
            gamma = f"{1 - float(f'{np.ravel(leak)[0]:.6g}'):.15g}"
        return f"Discounted({gamma}{f', horizon={self.horizon}' if self.horizon else ''})"


class Episodic(Struct):
    """J = E Σ rₜ until termination, or for at most `horizon` steps."""

    horizon: int | None = static()

    gamma = 1.0
    one_minus_gamma = 0.0

    def __init__(self, horizon: int | None = None) -> None:
        vars(self).update(horizon=_horizon(horizon))

    def __repr__(self) -> str:
        return f"Episodic({f'horizon={self.horizon}' if self.horizon else ''})"


class Average(Struct):
    """J = lim (1/T) E Σ rₜ, the gain. Termination restarts from the start distribution."""

    gamma = 1.0
    one_minus_gamma = 0.0
    horizon = None


Criterion = Discounted | Episodic | Average


def as_criterion(criterion: Any) -> Criterion:
    """`criterion` itself, or an error that lists the three."""
    if not isinstance(criterion, Criterion):
        raise ValueError(
            "criterion must be pg.Discounted(gamma), pg.Episodic() or pg.Average(), "
            f"but got {criterion!r}."
        )
    return criterion


def _horizon(horizon: int | None) -> int | None:
    return None if horizon is None else checks.as_count(horizon, "horizon")
