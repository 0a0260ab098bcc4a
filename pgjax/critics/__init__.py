"""Critics of every quality: exact, noisy, fitted to features, and learned from episodes."""

from pgjax.critics.learnable import from_flax, linear, table
from pgjax.critics.losses import loss, targets

__all__ = ["from_flax", "linear", "loss", "table", "targets"]
