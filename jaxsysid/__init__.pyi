from . import datasets, plot
from .core.data import Data
from .core.model import StateSpace
from .core.result import Status
from .estimators.cca import CCA, cca
from .estimators.dmd.fit import fit_dmd
from .estimators.dmd.result import DMDFit
from .estimators.dmd.sweep import DMDSweep, sweep_dmd
from .estimators.pcca.fit import PCCAFit, fit_pcca
from .estimators.pcca.model import PCCA
from .estimators.subspace.fit import SubspaceFit, fit_subspace
from .estimators.subspace.sweep import SubspaceSweep, sweep_subspace
from .inference.backward import backward_model
from .inference.forecast import Forecast, forecast
from .inference.framing import to_frame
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
from .interop import (
    ContinuousStateSpace,
    from_control,
    from_scipy,
    to_continuous,
    to_control,
    to_scipy,
)
from .mixture.fit import MixtureFit, fit_mixture
from .mixture.model import Mixture
from .selection.find_modes import FoundModes, find_modes
from .selection.identify import Identification, identify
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
    "FoundModes",
    "FrequencyResponse",
    "Identification",
    "Mixture",
    "MixtureFit",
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
    "find_modes",
    "fit_dmd",
    "fit_mixture",
    "fit_pcca",
    "fit_subspace",
    "forecast",
    "frequency_response",
    "from_control",
    "from_scipy",
    "identify",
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
