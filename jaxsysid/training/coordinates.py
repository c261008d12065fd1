"""The numbers that an optimiser moves, and the model that they stand for.

They are changes from the start, in units where the states and the channels have unit variance. The
model itself never changes basis, so what is not free stays as it was, to the last bit. Every value
of them gives valid covariances, and a stable model if the start was stable.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core.calls import replace
from ..core.doubling import finite_gramian, radius, radius_tolerance
from ..core.linalg import (
    cholesky,
    epsilon,
    inverse_factor,
    positive_or_one,
    psd_factor,
    safe_sqrt,
    whiten,
)
from ..core.model import StateSpace
from ..core.noise import full, variances
from .trajectory import Predictor, in_innovation_form

Parameters = dict[str, Array]
Square = Float[Array, "n n"]

NOISE = ("Q", "R", "S")


class Units(eqx.Module):
    """Factors of the covariances of the state and the outputs, and the inputs' spread."""

    x: Float[Array, "n n"]
    per_x: Float[Array, "n n"]
    y: Float[Array, "outputs outputs"] | Float[Array, " outputs"]
    u: Float[Array, " inputs"]

    @staticmethod
    def of(model: StateSpace, y: Array, u: Array, rho: Array) -> "Units":
        drive = (model.B * u**2) @ model.B.T + model.Q
        cov = finite_gramian(model.A / jnp.maximum(rho, 1), drive, 1024, 1024)[0]
        variances = jnp.diag(cov)
        x = cholesky(cov + jnp.diag(jnp.where(variances > 0, epsilon(cov) ** 0.4 * variances, 1)))
        return Units(x, inverse_factor(x), y, u)

    @property
    def y_std(self) -> Float[Array, " outputs"]:
        return self.y if self.y.ndim == 1 else safe_sqrt(jnp.sum(self.y**2, axis=1))

    def outputs(self, change: Float[Array, "outputs k"]) -> Float[Array, "outputs k"]:
        # Through the whole factor, constant channels stay constant and duplicates stay equal.
        return self.y[:, None] * change if self.y.ndim == 1 else self.y @ change


class Point(NamedTuple):
    """What some parameters stand for."""

    model: StateSpace
    excess: Float[Array, ""]  # How far past the knee the radius of A was, before it was shrunk.


class Coordinates(eqx.Module):
    """A map from `Parameters` to models, which takes zeros to the start."""

    start: StateSpace
    units: Units
    knee: Float[Array, ""]  # Up to this spectral radius, A moves freely.
    feedthrough: Bool[Array, ""]  # Whether D moves, if it is free.
    noise: dict[str, Array]  # The factors of the start's noise.
    free: tuple[str, ...] = eqx.field(static=True)

    def zeros(self) -> Parameters:
        """The parameters of the start."""
        n, p = self.start.order, self.start.n_outputs
        moving = set(self.free) - ({"P0", "Q"} if "K" in self.noise else {"P0"})
        shapes = {name: getattr(self.start, name).shape for name in moving}
        shapes |= {name: (side * (side + 1) // 2,) for name, side in (("Q", n), ("R", p))}
        if "R" in self.noise and self.noise["R"].ndim == 1:
            shapes["R"] = (p,)
        return {name: jnp.zeros(shapes[name], self.knee.dtype) for name in moving}

    def point(self, parameters: Parameters) -> Point:
        """The model of these parameters."""
        units, per_u = self.units, 1 / positive_or_one(self.units.u)
        changes = dict(
            A=lambda X: units.x @ X @ units.per_x,
            B=lambda X: units.x @ X * per_u,
            C=lambda X: units.outputs(X @ units.per_x),
            D=lambda X: units.outputs(X * per_u * self.feedthrough),
            y_offset=lambda X: units.outputs(X[:, None])[:, 0],
            u_offset=lambda X: positive_or_one(units.u) * X,
        )
        fields = {
            name: getattr(self.start, name) + change(parameters[name])
            for name, change in changes.items()
            if name in parameters
        }
        excess = jnp.zeros_like(self.knee)
        if "A" in fields:
            fields["A"], excess = _held_stable(fields["A"], self.knee)
        model = replace(self.start, **fields)
        if "K" in self.noise:
            K = self.noise["K"] + units.x @ parameters["S"] / positive_or_one(units.y_std)
            V = _covariance(self.noise["R"], parameters.get("R", self.zeros()["R"]))
            return Point(in_innovation_form(model, Predictor(K, V)), excess)
        return Point(replace(model, **self._noise(parameters)) if self.noise else model, excess)

    def _noise(self, parameters: Parameters) -> dict[str, Array]:
        factors, R, S = self.noise, self.start.R, self.start.S
        if "R" in parameters:
            R = _covariance(factors["R"], parameters["R"])
        root = safe_sqrt(R) if R.ndim == 1 else psd_factor(R)
        if "S" in parameters:
            change = factors["Q"] @ parameters["S"]
            S += change * root if R.ndim == 1 else change @ root.T
        shared = _whiten_singular(root, S.T)
        if "Q" in parameters:
            return dict(Q=shared.T @ shared + _covariance(factors["Q"], parameters["Q"]), R=R, S=S)
        # With Q fixed, S or R gives way, so that no correlation of w and v is over 1.
        correlation = _whiten_singular(factors["Q"], shared.T)
        excess = jnp.maximum(radius(correlation @ correlation.T), 1)
        return dict(R=R, S=S / jnp.sqrt(excess)) if "S" in parameters else dict(R=R * excess)


def free_radius(rho: Float[Array, ""], samples: Array) -> Float[Array, ""]:
    """The `knee` for a start of spectral radius `rho`: a memory as long as the record."""
    tolerance = radius_tolerance(rho)
    slowest = 1 - jnp.maximum(1 / samples.astype(rho.dtype), 4 * tolerance)
    return jnp.where(rho <= 1 + tolerance, jnp.maximum(rho, slowest), jnp.inf)


def innovation_factors(predictor: Predictor) -> dict[str, Array]:
    """With all the noise free, `w = K v` loses no model and has no redundant parameters."""
    return dict(K=predictor.K, R=psd_factor(predictor.V))


def noise_factors(model: StateSpace, units: Units, free: tuple[str, ...]) -> dict[str, Array]:
    """Factors of `R`, and of `Q` less what `v` explains. One that is free cannot start at zero."""
    R, Q = model.R, model.Q
    if "R" in free:
        guess = jnp.where(variances(R) > 0, 0, units.y_std**2 / 10)
        R += guess if R.ndim == 1 else full(guess)
    root = safe_sqrt(R) if R.ndim == 1 else psd_factor(R)
    if "Q" in free:
        shared, own = _whiten_singular(root, model.S.T), jnp.diag(Q)
        floor = jnp.where(own > 0, 1e-4 * own, jnp.sum(units.x**2, axis=1) / 100)
        Q += jnp.diag(floor) - shared.T @ shared
    return dict(Q=psd_factor(Q), R=root)


def _covariance(factor: Array, change: Float[Array, " entries"]) -> Array:
    """The covariance of factor `factor (I + lower triangle)`, whose diagonal is logarithmic."""
    if factor.ndim == 1:
        return factor**2 * jnp.exp(2 * change)
    lower = jnp.zeros_like(factor).at[jnp.tril_indices(len(factor))].set(change)
    moved = factor @ (jnp.tril(lower, -1) + jnp.diag(jnp.exp(jnp.diag(lower))))
    return moved @ moved.T


def _whiten_singular(factor: Array, x: Array) -> Array:
    if factor.ndim == 1:
        return x / positive_or_one(factor)[:, None]
    return whiten(factor + jnp.diag(jnp.diag(factor) == 0), x)


def _held_stable(A: Square, knee: Float[Array, ""]) -> tuple[Square, Float[Array, ""]]:
    """Past the knee, shrink `A` so that its radius bends smoothly towards a ceiling under 1."""
    rho = radius(A)
    beyond = rho > knee
    rho, knee = jnp.where(beyond, rho, 2), jnp.where(beyond, knee, 1)
    room, excess = jnp.maximum(1 - 2 * radius_tolerance(A) - knee, 0), rho - knee
    shrinkage = (knee + room * excess / (room + excess)) / rho
    return A * jnp.where(beyond, shrinkage, 1), jnp.where(beyond, excess, 0)
