"""Fast, differentiable system identification on JAX."""

from . import datasets, plot
from .core.data import Data
from .core.model import StateSpace
from .core.result import Status
from .estimators.cca import CCA, cca
from .estimators.dmd import fit_dmd
from .estimators.dmd_operator import DMDFit
from .estimators.dmd_sweep import DMDSweep, sweep_dmd
from .estimators.pcca import PCCAFit, fit_pcca
from .estimators.pcca_model import PCCA
from .estimators.subspace import SubspaceFit, fit_subspace
from .estimators.subspace_sweep import SubspaceSweep, sweep_subspace
from .inference.backward import backward_model
from .inference.forecast import Forecast, forecast
from .inference.kalman import States, kalman_filter, kalman_smoother
from .inference.likelihood import log_likelihood
from .inference.modes import Modes, modes, spectral_radius
from .inference.residuals import Residuals, check_residuals
from .inference.responses import (
    FrequencyResponse,
    frequency_response,
    impulse_response,
    step_response,
)
from .inference.score import score
from .inference.simulate import simulate
from .inference.trials import to_frame
from .interop import (
    ContinuousStateSpace,
    from_control,
    from_scipy,
    to_continuous,
    to_control,
    to_scipy,
)
from .storage import load, save
from .training.refine import refine
from .training.refine_pcca import PCCARefinement, refine_pcca
from .training.refinement import Refinement
from .windows.moments import Moments, moments

__all__ = [
    "CCA",
    "PCCA",
    "ContinuousStateSpace",
    "DMDFit",
    "DMDSweep",
    "Data",
    "Forecast",
    "FrequencyResponse",
    "Modes",
    "Moments",
    "PCCAFit",
    "PCCARefinement",
    "Refinement",
    "Residuals",
    "StateSpace",
    "States",
    "Status",
    "SubspaceFit",
    "SubspaceSweep",
    "backward_model",
    "cca",
    "check_residuals",
    "datasets",
    "fit_dmd",
    "fit_pcca",
    "fit_subspace",
    "forecast",
    "frequency_response",
    "from_control",
    "from_scipy",
    "impulse_response",
    "kalman_filter",
    "kalman_smoother",
    "load",
    "log_likelihood",
    "modes",
    "moments",
    "plot",
    "refine",
    "refine_pcca",
    "save",
    "score",
    "simulate",
    "spectral_radius",
    "step_response",
    "sweep_dmd",
    "sweep_subspace",
    "to_continuous",
    "to_control",
    "to_frame",
    "to_scipy",
]
