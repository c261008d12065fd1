"""Fast, differentiable system identification on JAX."""

from . import datasets
from .core.data import Data
from .core.model import StateSpace
from .core.result import Status
from .estimators.cca import CCA, cca
from .estimators.dmd import fit_dmd
from .estimators.dmd_operator import DMDFit
from .estimators.dmd_sweep import DMDSweep, sweep_dmd
from .estimators.subspace import SubspaceFit, fit_subspace
from .inference.forecast import Forecast, forecast
from .inference.modes import Modes, modes, spectral_radius
from .inference.score import score
from .inference.simulate import simulate

__all__ = [
    "CCA",
    "DMDFit",
    "DMDSweep",
    "Data",
    "Forecast",
    "Modes",
    "StateSpace",
    "Status",
    "SubspaceFit",
    "cca",
    "datasets",
    "fit_dmd",
    "fit_subspace",
    "forecast",
    "modes",
    "score",
    "simulate",
    "spectral_radius",
    "sweep_dmd",
]
