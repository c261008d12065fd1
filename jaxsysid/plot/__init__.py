"""Figures, on matplotlib, which is imported at the first of them.

Each function takes `ax=`, returns the axes that it drew on, and never calls `show`. A figure of
several panels takes and returns an array of axes. Of many channels it draws the first few, and
says so; `outputs=` and `inputs=` choose others, by name or by position.
"""

from .diagnostics import correlations, losses, residuals, sweep
from .forecasts import forecast
from .modal import mode_shapes, stabilisation
from .operators import compare_ridges, eigenvalues, operator
from .regions import components
from .responses import bode, impulse, step

__all__ = [
    "bode",
    "compare_ridges",
    "components",
    "correlations",
    "eigenvalues",
    "forecast",
    "impulse",
    "losses",
    "mode_shapes",
    "operator",
    "residuals",
    "stabilisation",
    "step",
    "sweep",
]
