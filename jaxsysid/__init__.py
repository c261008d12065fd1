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
from .inference.backward import backward_model
from .inference.forecast import Forecast, forecast
from .inference.kalman import States, kalman_filter, kalman_smoother
from .inference.likelihood import log_likelihood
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
    "States",
    "Status",
    "SubspaceFit",
    "backward_model",
    "cca",
    "datasets",
    "fit_dmd",
    "fit_subspace",
    "forecast",
    "kalman_filter",
    "kalman_smoother",
    "log_likelihood",
    "modes",
    "score",
    "simulate",
    "spectral_radius",
    "sweep_dmd",
]
