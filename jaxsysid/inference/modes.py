"""The poles of a model: its spectral radius, and its frequencies, dampings and shapes."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Complex, Float

from ..core import checks
from ..core.calls import is_traced, run
from ..core.doubling import radius
from ..core.labels import Labels
from ..core.model import StateSpace, as_model, state_matrix
from ..core.printing import Printable


def spectral_radius(A: Any) -> Float[Array, ""]:
    """The largest modulus of an eigenvalue of `A`, or of a model's `A`. Under 1 is stable.

    For a JAX array it comes from repeated squaring, so unlike `eigvals` it differentiates and runs
    on every device. That costs 50 products of `A`'s size, or 21 in float32.

    Example:
        >>> import jaxsysid as sid
        >>> print(sid.spectral_radius([[0.0, -0.81], [1.0, 0.0]]).round(9))
        0.9
    """
    A = state_matrix(A)
    return np.abs(np.linalg.eigvals(A)).max() if isinstance(A, np.ndarray) else run(radius, A)


class Modes(Printable):
    """One row for each real pole or conjugate pair, by ascending frequency."""

    frequency: Float[np.ndarray, " modes"]  # Undamped, in cycles for each unit of `dt`.
    damping: Float[np.ndarray, " modes"]  # A fraction of critical; negative if the mode grows.
    shapes: Complex[np.ndarray, "modes outputs"]  # The largest entry of each is 1.
    poles: Complex[np.ndarray, " modes"]  # In discrete time, from the upper half plane.
    labels: Labels = eqx.field(static=True, default=Labels(), kw_only=True)

    def _facts(self) -> dict[str, Any]:
        return {"modes": len(self.frequency), "outputs": self.shapes.shape[1]}

    def _table(self) -> dict[str, Any]:
        heading = f"frequency ({self.labels.frequency_unit})"
        return {heading: self.frequency, "damping": self.damping}


def modes(model: StateSpace) -> Modes:
    """The natural frequency `|s| / 2 pi` and damping `-Re s / |s|` of each `s = log(pole) / dt`.

    Frequencies are in Hz when `dt` is in seconds. A pole at zero, which is a pure delay, has an
    infinite frequency. This runs eagerly, at the cost of one eigendecomposition of `A`.

    Example:
        >>> import jaxsysid as sid
        >>> found = sid.modes(sid.datasets.oscillators([2.0, 5.0], damping=0.03, dt=0.01))
        >>> found.frequency.round(6), found.damping.round(6)
        (array([2., 5.]), array([0.03, 0.03]))
    """
    if any(map(is_traced, jax.tree.leaves(model))):
        raise ValueError(
            "modes cannot run under jit, vmap or grad, since the number of modes depends on the "
            "values. Call it on the finished model, or use spectral_radius inside."
        )
    model = as_model(model)
    poles, vectors = np.linalg.eig(np.asarray(checks.finite_array("model.A", model.A), np.float64))
    upper = poles.imag >= 0
    poles, shapes = poles[upper].astype(complex), (np.asarray(model.C) @ vectors[:, upper]).T

    with np.errstate(divide="ignore", invalid="ignore"):
        decay = -np.log(np.abs(poles))
        speed = np.hypot(decay, np.angle(poles))
        damping = np.where(poles == 0, 1.0, np.where(speed == 0, 0.0, decay / speed))
    peak = np.take_along_axis(shapes, np.abs(shapes).argmax(1)[:, None], axis=1)
    shapes = (shapes / np.where(peak == 0, 1, peak)).astype(complex)
    order = np.argsort(speed, kind="stable")
    frequency = speed[order] / (2 * np.pi * model.dt)
    return Modes(frequency, damping[order], shapes[order], poles[order], labels=model.labels)
