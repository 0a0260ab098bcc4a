"""Figures, on matplotlib axes that the caller may supply."""

from pgjax.plot.curves import learning_curves
from pgjax.plot.estimators import comparison, gradient_cloud
from pgjax.plot.grids import policy_grid
from pgjax.plot.polytopes import value_polytope
from pgjax.plot.sweeps import sweep_errors

__all__ = [
    "comparison",
    "gradient_cloud",
    "learning_curves",
    "policy_grid",
    "sweep_errors",
    "value_polytope",
]
