"""Models to and from python-control and SciPy, and in continuous time."""

import dataclasses
import importlib
import math
import warnings
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float
from scipy.linalg import expm, logm, matrix_balance

from .core import checks, printing
from .core.calls import is_traced, replace
from .core.labels import Labelled, Labels, Names, numbered, sampling_interval
from .core.model import StateSpace, as_model
from .inference.responses import innovation_names

_NO_INPUT = "unused"


class ContinuousStateSpace(printing.Printable, Labelled):
    """`dx/dt = A x + B u`, `y = C x + D u`, about the offsets, as `to_continuous` gives it.

    It has no noise model. `to_control`, `to_scipy` and `save` take it; whatever steps through
    samples refuses it.
    """

    A: Float[np.ndarray, "n n"]
    B: Float[np.ndarray, "n inputs"]
    C: Float[np.ndarray, "outputs n"]
    D: Float[np.ndarray, "outputs inputs"]
    y_offset: Float[np.ndarray, " outputs"]
    u_offset: Float[np.ndarray, " inputs"]
    labels: Labels = eqx.field(static=True)

    @property
    def dt(self) -> float:
        """Zero, which marks continuous time in python-control too."""
        return 0.0

    @property
    def n_outputs(self) -> int:
        """The number of output channels."""
        return self.C.shape[-2]

    @property
    def n_inputs(self) -> int:
        """The number of input channels."""
        return self.B.shape[-1]

    def to_discrete(self, dt: float) -> StateSpace:
        """The model that is exact at every `dt`, for inputs that are held between samples."""
        dt = sampling_interval(dt)
        A, hold = _held(self.A, dt)
        model = StateSpace(
            A=A, B=hold @ self.B, C=self.C, D=self.D, y_offset=self.y_offset, u_offset=self.u_offset
        )
        step = self.labels.index_step and self.labels.index_step * (dt / self.labels.dt)
        return replace(model, labels=dataclasses.replace(self.labels, dt=dt, index_step=step))

    def _facts(self) -> dict[str, Any]:
        return {"order": self.A.shape[-1], **printing.channels_and_dt(self), "dt": "continuous"}


def to_continuous(model: Any) -> ContinuousStateSpace:
    """The continuous model that gives this one under a zero-order hold.

    `A` is the principal logarithm of the discrete `A` over `dt`, so every frequency is taken to
    lie under `1 / (2 dt)`. The states, `C` and `D` stay as they are. The cost is `O(order^3)`.

    Example:
        >>> import jaxsysid as sid
        >>> plant = sid.to_continuous(sid.StateSpace(A=0.5, B=0.5, C=1))
        >>> plant.A.round(4), plant.B.round(4)
        (array([[-0.6931]]), array([[0.6931]]))
    """
    model = _finished(model, "to_continuous")
    if isinstance(model, ContinuousStateSpace):
        return model
    A, B, C, D = _matrices(model)
    # The logarithm is accurate relative to the norm, which odd units of the states would inflate.
    balanced, (unit, _) = matrix_balance(A, permute=False, separate=True)
    rate = _real_logarithm(balanced) / model.dt
    drive = np.linalg.solve(_held(rate, model.dt)[1], B / unit[:, None])
    y_offset, u_offset = (np.array(x, float) for x in (model.y_offset, model.u_offset))
    A, B = rate * unit[:, None] / unit, drive * unit[:, None]
    return ContinuousStateSpace(A, B, C, D, y_offset, u_offset, model.labels)


def _real_logarithm(A: np.ndarray) -> np.ndarray:
    poles = np.linalg.eigvals(A)
    remedy = "Fit a lower order or fewer delays, sample faster, or stay in discrete time."
    if np.abs(poles).min() <= len(A) * np.finfo(float).eps * np.abs(poles).max():
        raise ValueError(
            "A has no real logarithm, so there is no continuous model: it has a pole at zero, "
            f"which is a pure delay. {remedy}"
        )
    if (negative := poles[(poles.imag == 0) & (poles.real < 0)].real).size:
        raise ValueError(
            f"A has a negative real pole, at {negative.min():.4g}, which changes sign at every "
            f"sample. It has no real logarithm, so there is no continuous model. {remedy}"
        )
    with warnings.catch_warnings(action="ignore"):  # The accuracy is checked below.
        logarithm = logm(A).real
        miss = np.abs(expm(logarithm) - A).max() / np.abs(A).max()
    if not miss < 1e-8:
        raise ValueError(
            "A has no real logarithm that can be computed: its poles lie too near zero or the "
            f"negative real axis. {remedy}"
        )
    return logarithm


def _held(rate: np.ndarray, dt: float) -> tuple[np.ndarray, np.ndarray]:
    """`exp(rate dt)`, and its integral over the step. Neither needs `rate` to be invertible."""
    n = len(rate)
    both = expm(np.block([[rate * dt, np.eye(n)], [np.zeros((n, 2 * n))]]))
    return both[:n, :n], both[:n, n:] * dt


def to_control(model: Any, *, noise: bool = False) -> Any:
    """The `control.StateSpace` with this model's `A`, `B`, `C`, `D`, `dt` and names.

    Its signals are deviations from the offsets. `noise=True` adds the innovation of each output
    as a further input, through `K` and `I`. python-control allows no dot in a name, so any
    becomes an underscore. It needs an input, so a model without any gets one that does nothing.

    Example:
        >>> import jaxsysid as sid
        >>> print(sid.to_control(sid.StateSpace(A=0.5, B=1, C=1, dt=0.1)).dcgain())
        2.0
    """
    control, model = _control(), _finished(model, "to_control")
    A, B, C, D = _matrices(model, noise)
    names = {}
    if model.labels.outputs:
        names["outputs"] = _signal_names(model.output_names)
    if model.labels.inputs or noise:
        innovations = innovation_names(model) if noise else ()
        names["inputs"] = _signal_names(model.input_names + innovations)
    if not B.size:
        B, D, names["inputs"] = np.zeros((len(A), 1)), np.zeros((len(C), 1)), [_NO_INPUT]
    return control.ss(A, B, C, D, model.dt, remove_useless_states=False, **names)


def to_scipy(model: Any, *, noise: bool = False) -> Any:
    """The `scipy.signal.StateSpace` of this model, as for `to_control` but without the names.

    Example:
        >>> import jaxsysid as sid
        >>> sid.to_scipy(sid.StateSpace(A=0.5, B=1, C=1, dt=0.1)).dt
        0.1
    """
    from scipy import signal

    model = _finished(model, "to_scipy")
    return signal.StateSpace(*_matrices(model, noise), **({"dt": model.dt} if model.dt else {}))


def from_control(system: Any, *, dt: float | None = None) -> StateSpace:
    """The noise-free model of a python-control state space or transfer function, with its names.

    A continuous system needs `dt`, and is sampled under a zero-order hold.

    Example:
        >>> import control, jaxsysid as sid
        >>> sid.from_control(control.ss(-1, 1, 1, 0), dt=0.1).A.round(4)
        array([[0.9048]])
    """
    control = _control()
    if not isinstance(system, control.StateSpace | control.TransferFunction):
        raise ValueError(
            f"system is a {type(system).__name__}. Pass a control.StateSpace or TransferFunction."
        )
    if system.dt is None:
        raise ValueError(
            "system has dt=None, so it could be continuous or discrete. Give it dt=0, or its step."
        )

    def chosen(names: list[str], letter: str) -> list[str] | None:
        defaults = [f"{letter}[{i}]" for i in range(len(names))], list(numbered(letter, len(names)))
        return None if names in defaults else names

    outputs, inputs = chosen(system.output_labels, "y"), chosen(system.input_labels, "u")
    A, B, C, D = control.ssdata(system)
    if inputs == [_NO_INPUT] and not (B.any() or D.any()):
        B, D, inputs = None, None, None
    return _imported((A, B, C, D), system.dt, dt, output_names=outputs, input_names=inputs)


def from_scipy(system: Any, *, dt: float | None = None) -> StateSpace:
    """The noise-free model of a `scipy.signal.dlti`, or with `dt` of a `scipy.signal.lti`.

    Example:
        >>> import scipy.signal, jaxsysid as sid
        >>> sid.from_scipy(scipy.signal.dlti([1], [1, -0.5], dt=0.1)).A
        array([[0.5]])
    """
    from scipy import signal

    if not isinstance(system, signal.lti | signal.dlti):
        raise ValueError(
            f"system is a {type(system).__name__}. Pass a scipy.signal.dlti or lti, such as "
            "scipy.signal.StateSpace(A, B, C, D, dt=dt)."
        )
    system = system.to_ss()
    return _imported((system.A, system.B, system.C, system.D), system.dt, dt)


def _imported(matrices: tuple, own: Any, dt: float | None, **names: Any) -> StateSpace:
    """Both libraries give `True` as their `own` step for a discrete system that names none."""
    A, B, C, D = matrices
    if not len(A):
        raise ValueError("system is a static gain, but a model needs at least one state.")
    model = StateSpace(A=A, B=B, C=C, D=D, **names)
    if not own:
        if dt is None:
            raise ValueError(
                "system is in continuous time, and models are discrete. Pass dt to sample it under "
                "a zero-order hold."
            )
        fields = {f.name: getattr(model, f.name) for f in dataclasses.fields(ContinuousStateSpace)}
        return ContinuousStateSpace(**fields).to_discrete(dt)
    dt = sampling_interval(float(own) if dt is None else dt)
    if own is not True and not math.isclose(dt, own):
        raise ValueError(
            f"dt={dt:g}, but system is already discrete with dt={own:g}. Leave dt out; "
            "to_continuous(model).to_discrete(dt) changes the step."
        )
    return replace(model, labels=dataclasses.replace(model.labels, dt=dt))


def _finished(model: Any, caller: str) -> Any:
    if any(map(is_traced, jax.tree.leaves(model))):
        raise ValueError(f"{caller} cannot run under jit, vmap or grad. Call it on the result.")
    return model if isinstance(model, ContinuousStateSpace) else as_model(model)


def _matrices(model: Any, noise: bool = False) -> tuple[np.ndarray, ...]:
    """Copies of `A`, `B`, `C` and `D` in float64, with the innovations as inputs if asked."""
    A, B, C, D = (
        np.array(checks.finite_array(f"model.{k}", getattr(model, k)), float) for k in "ABCD"
    )
    if not checks.choice("noise", noise, (False, True)):
        return A, B, C, D
    if isinstance(model, ContinuousStateSpace):
        raise ValueError("A continuous model has no noise. Pass noise=True with the discrete one.")
    checks.limit_elements((len(C), len(C)), "noise=True", "Use model.K itself.")
    return A, np.hstack([B, model.K]), C, np.hstack([D, np.eye(len(C))])


def _signal_names(names: Names) -> list[str]:
    plain = [str(name).replace(".", "_") for name in names]
    return plain if len(set(plain)) == len(plain) else [f"{x}_{i}" for i, x in enumerate(plain)]


def _control() -> Any:
    try:
        return importlib.import_module("control")
    except ImportError as error:
        raise ImportError(
            "This needs python-control, which the extra `jaxsysid[control]` installs: "
            "pip install control."
        ) from error
