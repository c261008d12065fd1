"""Nonlinear models: local linear ones, blended on one state."""

# Importing these registers a mixture with `simulate`, `forecast`, `score` and `refine`.
from . import prediction, refine

__all__ = ["prediction", "refine"]
