"""SSARX: states and matrices that stay consistent when the inputs react to the outputs.

The future inputs cannot be regressed out, since they carry the future noise. Instead, each future
output loses what an ARX fit predicts from the future's own earlier samples. That leaves the free
response of the Kalman predictor, plus innovations that nothing in the past foretells.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ...core.linalg import epsilon, least_squares, orthonormalise, unwhiten_map
from ...core.recursion import observability
from ...windows.covariance import Covariance
from ...windows.layout import Layout
from .states import Halves, States


def _samples(moments: Covariance, layout: Layout) -> Float[Array, "time channels width"]:
    """The rows of the window factor, in time order."""
    rows = moments.lower[np.argsort(layout.columns)]
    return rows.reshape(2 * layout.horizon, -1, len(rows))


def ssarx_states(
    moments: Covariance, layout: Layout, ridge: Array, rank: int, feedthrough: bool
) -> States:
    """The canonical pairs of the past and the corrected future. `moments` must have no ridge."""
    k, p, m = layout
    samples, size = _samples(moments, layout), k * (p + m)
    past, ahead = (half.reshape(size, -1) for half in (samples[:k], samples[k:]))
    regressors = jnp.concatenate([past, samples[k, p:]]) if feedthrough else past
    lower, basis = orthonormalise(regressors)
    # A smooth reference leaves mixtures of coefficients undetermined. They cancel in the whole
    # fit but not in its first few lags, so a faint prior of size 1 / lag holds them down.
    explained = samples[k, :p] @ basis.T
    variance = jnp.sum((samples[k, :p] - explained @ basis) ** 2) / p
    lags = np.repeat(np.r_[k:0:-1, 1], p + m)[: len(lower)].astype(lower.dtype)
    damping = lags * jnp.sqrt(variance / jnp.maximum(moments.count, 1))
    arx = least_squares(lower.T, explained.T, damping).T

    # The map from a window that ends at y[t] to its innovation, slid along the future.
    innovation = jnp.concatenate([-arx[:, :size], jnp.eye(p, dtype=arx.dtype), -arx[:, size:]], 1)
    padded = jnp.pad(innovation, ((0, 0), (0, 2 * size - innovation.shape[1])))
    shifts = (k - np.arange(k))[:, None] * (p + m) + np.arange(size)
    future = padded[:, shifts].swapaxes(0, 1).reshape(k * p, size) @ ahead
    pairs = Halves.of(past, future).pairs(ridge, rank)

    # The ridge picks the directions only: a shrunken state would bias every regression on it.
    directions = unwhiten_map((pairs.U / jnp.sqrt(pairs.correlations)).T, pairs.future)
    state_map = unwhiten_map(directions @ future @ basis[:size].T, lower[:size, :size])
    return States.of(pairs, state_map)


class Transition(NamedTuple):
    """One step of the state sequence, as rows whose inner products are covariances."""

    past: Float[Array, "past width"]
    x: Float[Array, "n width"]
    following: Float[Array, "n width"]
    y: Float[Array, "outputs width"]
    u: Float[Array, "inputs width"]
    C: Float[Array, "outputs n"]
    D: Float[Array, "outputs inputs"]

    @staticmethod
    def of(
        moments: Covariance, layout: Layout, state_map: Array, feedthrough: Array | bool
    ) -> "Transition":
        """Also regresses `y[t]` on `x[t]`, and with a feedthrough on `u[t]`."""
        k, p, _ = layout
        samples, n = _samples(moments, layout), len(state_map)
        past, shifted = (samples[t : k + t].reshape(state_map.shape[1], -1) for t in (0, 1))
        x, following = state_map @ past, state_map @ shifted
        y, u = samples[k, :p], samples[k, p:]
        both = _regress(y, x, u * feedthrough)
        return Transition(past, x, following, y, u, both[:, :n], both[:, n:])

    @property
    def innovation(self) -> Float[Array, "outputs width"]:
        return self.y - self.C @ self.x - self.D @ self.u

    def state_matrix(self) -> Float[Array, "n n"]:
        """`A`. The innovation is among the regressors, since the input may react to it."""
        return _regress(self.following, self.x, self.u, self.innovation)[:, : len(self.x)]

    def input_matrix(self, A: Float[Array, "n n"]) -> Float[Array, "n inputs"]:
        """The `B` that goes with `A`."""
        return _regress(self.following - A @ self.x, self.u, self.innovation)[:, : len(self.u)]

    def lacks_excitation(self) -> Bool[Array, ""]:
        """Whether an input is a function of the state and the output, which hides its effect."""
        own = _unexplained(*lax.stop_gradient((self.u, self.x, self.y * ~self.D.any())))
        return jnp.any(jnp.sum(own**2, axis=1) < 64 * epsilon(own) ** 1.5)

    def is_too_small(self, count: Array) -> Bool[Array, ""]:
        """Whether the states that the model lacks cost it half as much as the noise does."""
        noise = _unexplained(*lax.stop_gradient((self.y - self.D @ self.u, self.past)))
        freedom = count - len(self.past)
        return freedom * jnp.sum(self.innovation**2) > 1.5 * count * jnp.sum(noise**2)

    def rejects(self, other: Array, A: Array, count: Array, horizon: int) -> Bool[Array, ""]:
        """Whether `other` predicts worse than `A` by two and a half standard deviations."""
        O = observability(A, self.C, horizon).reshape(-1, len(A))
        best, x = self.state_matrix(), _unexplained(self.x, self.u, self.innovation)
        excess = jnp.sum((O @ (other - best) @ x) ** 2) - jnp.sum((O @ (A - best) @ x) ** 2)
        noise = O @ (self.following - A @ self.x - self.input_matrix(A) @ self.u)
        # Missing states show as poles at high frequencies, where the test then means nothing.
        valid = (jnp.trace(A - other) > 0) | ~self.is_too_small(count)
        return valid & (count * excess > 25 * jnp.sum(noise**2))


def _regress(target: Float[Array, "k width"], *regressors: Array) -> Float[Array, "k regressors"]:
    # The damping gives no weight to a regressor that is nothing but rounding.
    return least_squares(jnp.concatenate(regressors).T, target.T, epsilon(target) ** 0.7).T


def _unexplained(target: Float[Array, "k width"], *regressors: Array) -> Float[Array, "k width"]:
    return target - _regress(target, *regressors) @ jnp.concatenate(regressors)
