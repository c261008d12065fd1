"""A model's noise in the form that filters use: white on the outputs, independent on the state."""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .calls import replace
from .doubling import finite_gramian, radius, riccati
from .linalg import (
    cholesky,
    epsilon,
    identity,
    inverse_factor,
    positive_or_one,
    symmetric,
    unwhiten_map,
    whiten,
)

if TYPE_CHECKING:
    from .model import StateSpace


def variances(R: Float[Array, "p p"] | Float[Array, " p"]) -> Float[Array, " p"]:
    """The diagonal of an output covariance, which may be stored as just that."""
    return R if R.ndim == 1 else jnp.diag(R)


def full(matrix: Float[Array, "p p"] | Float[Array, " p"]) -> Float[Array, "p p"]:
    """A matrix that may be stored as its diagonal."""
    return jnp.diag(matrix) if matrix.ndim == 1 else matrix


class Sensor(NamedTuple):
    """The outputs that were seen, whitened, and the state equation once their noise is known.

    With `z = sensor.whiten(y)`: `z = C x + white noise` and `x[t+1] = A x + S' z + w`, where `w`
    has covariance `Q` and is independent of the noise in `z`.
    """

    factor: Array  # Of R: lower triangular, or a vector.
    seen: Bool[Array, " p"]
    C: Float[Array, "p n"]
    S: Float[Array, "p n"]
    A: Float[Array, "n n"]
    Q: Float[Array, "n n"]
    information: Float[Array, "n n"]

    def whiten(self, y: Float[Array, "p k"]) -> Float[Array, "p k"]:
        return _whiten_seen(self.factor, self.seen, y)

    def whiten_rows(self, y: Float[Array, "time p"]) -> Float[Array, "time p"]:
        """`whiten` for many complete samples: a product is faster than a triangular solve."""
        if self.factor.ndim == 1:
            return y / self.factor
        return y @ inverse_factor(self.factor).T

    @property
    def log_determinant(self) -> Float[Array, ""]:
        """Of `2 pi R`, over the outputs that were seen."""
        terms = jnp.log(2 * jnp.pi * variances(self.factor) ** 2)
        return jnp.sum(jnp.where(self.seen, terms, 0))


def _whiten_seen(factor: Array, seen: Array, x: Array) -> Array:
    x = jnp.where(seen[:, None], x, 0)
    return x / factor[:, None] if factor.ndim == 1 else whiten(factor, x)


def sensor(model: "StateSpace", seen: Bool[Array, " p"] | None = None) -> Sensor:
    """Decorrelate the noise of a `regular` model, given which outputs were seen."""
    seen = jnp.ones(len(model.C), bool) if seen is None else seen
    if model.R.ndim == 1:
        factor = jnp.sqrt(model.R)
    else:
        factor = cholesky(jnp.where(seen & seen[:, None], model.R, identity(model.R)))
    both = _whiten_seen(factor, seen, jnp.concatenate([model.C, model.S.T], axis=1))
    C, S = jnp.split(both, 2, axis=1)
    return Sensor(factor, seen, C, S, model.A - S.T @ C, model.Q - S.T @ S, C.T @ C)


def regular(model: "StateSpace") -> tuple["StateSpace", Float[Array, " n"]]:
    """An equivalent model that filters safely, and the size of its state units in the old ones.

    Singular or very faint noise gets a floor. States are rescaled so that one unit is about
    what a few samples can resolve, which gives "tiny" and "huge" a meaning whatever the data's
    units.
    """
    n, eps = len(model.A), epsilon(model.A)
    A, C, Q, R = lax.stop_gradient((model.A, model.C, model.Q, variances(model.R)))
    tame = A / jnp.maximum(radius(A, 8), 1)
    reach = jnp.sum((C @ finite_gramian(tame, Q, n, n)[0]) * C, axis=1)
    noiseless = jnp.where(reach > 0, eps**0.6 * reach, eps**2 * positive_or_one(jnp.sum(C**2, 1)))
    rounding = 4 * eps * min(len(R), 64) * R if model.R.ndim == 2 else 0
    # Noise under the rounding of the variance that it is added to would wreck the gain. But where
    # it drives the state too, a floor would upset the balance of Q, R and S.
    holds = (30 * eps * reach < R) | (model.S.any(axis=0) & (R > 0))
    floor = jnp.where(holds, rounding, noiseless)
    resolved = jnp.diag(finite_gramian(tame.T, (C.T / (R + floor)) @ C, n, n)[0])
    unit = jnp.exp2(jnp.round(-jnp.log2(positive_or_one(resolved)) / 2))

    square = jnp.outer(unit, unit)
    Q = model.Q / square
    return replace(
        model,
        A=model.A * unit / unit[:, None],
        B=model.B / unit[:, None],
        C=model.C * unit,
        # Any noise at all makes the Riccati solution the stabilising one.
        Q=Q + jnp.diag(4 * n * eps * lax.stop_gradient(jnp.diag(Q)) + eps**1.25),
        R=model.R + (floor if model.R.ndim == 1 else jnp.diag(floor)),
        S=model.S / unit[:, None],
        P0=None if model.P0 is None else model.P0 / square,
    ), unit


class Steady(NamedTuple):
    """The converged Kalman predictor: `x[t+1] = F x[t] + gain z[t]` on whitened outputs `z`."""

    P: Float[Array, "n n"]
    F: Float[Array, "n n"]
    gain: Float[Array, "n p"]
    weights: Float[Array, "p n"]  # V^-1 C, where V = I + C P C' is the innovation's covariance.
    log_determinant: Float[Array, ""]  # Of V.


def steady(sensor: Sensor) -> Steady:
    """Solve the Riccati equation of a sensor."""
    P = riccati(sensor.A, sensor.information, symmetric(sensor.Q))
    C = sensor.C
    # The smaller of the two equal forms is also the better conditioned.
    if len(C) <= len(P):
        coupling = identity(C.T) + C @ P @ C.T
        weights = jnp.linalg.solve(coupling, C)
    else:
        coupling = identity(P) + sensor.information @ P
        weights = C @ jnp.linalg.inv(coupling).T
    update = sensor.A @ P @ weights.T
    log_determinant = jnp.linalg.slogdet(coupling)[1]
    return Steady(P, sensor.A - update @ C, update + sensor.S.T, weights, log_determinant)


def predictor_gain(model: "StateSpace") -> Float[Array, "n p"]:
    """The steady gain in the model's own coordinates."""
    scaled, unit = regular(model)
    full = sensor(scaled)
    gain = unit[:, None] * steady(full).gain
    return gain / full.factor if full.factor.ndim == 1 else unwhiten_map(gain, full.factor)
