"""The equations of a mixture, on standardised channels.

With `z = [x; u; 1]`, weights `g = softmax(gates z)` and an innovation `e`,

    [x[t+1]; y[t]] = sum_c g_c (maps_c z + [gains_c; I] e[t])
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.linalg import cholesky, epsilon, identity, inverse_factor

# In standard deviations. It keeps a run finite that has left the data far behind.
_STATE_LIMIT = 1e4
SHUT = -1e9  # The constant in the gate of a dropped component.


class Step(NamedTuple):
    """Where the equations lead without an innovation."""

    x: Float[Array, " n"]
    y: Float[Array, " outputs"]
    gain: Float[Array, "n outputs"]
    weights: Float[Array, " components"]

    def corrected(self, innovation: Float[Array, " outputs"]) -> Float[Array, " n"]:
        """The next state."""
        return jnp.clip(self.x + _times(self.gain, innovation), -_STATE_LIMIT, _STATE_LIMIT)


class Blend(NamedTuple):
    """The parameters of the equations."""

    maps: Float[Array, "components n+outputs n+inputs+1"]
    gains: Float[Array, "components n outputs"]
    gates: Float[Array, "components n+inputs+1"]

    @property
    def order(self) -> int:
        return self.gains.shape[-2]

    def weights(self, x: Float[Array, "*rows n"], u: Array) -> Float[Array, "*rows components"]:
        """The share of each component."""
        return jax.nn.softmax(_times(self.gates, regressors(x, u)[..., None, :]))

    def step(self, x: Float[Array, " n"], u: Float[Array, " inputs"]) -> Step:
        weights = self.weights(x, u)
        both = blended(weights, _times(self.maps, regressors(x, u)))
        following = jnp.clip(both[: len(x)], -_STATE_LIMIT, _STATE_LIMIT)
        return Step(following, both[len(x) :], blended(weights, self.gains), weights)

    def in_basis(self, mean: Float[Array, " n"], root: Float[Array, "n n"]) -> "Blend":
        """The same model on the state `root^-1 (x - mean)`, for a lower triangular `root`."""
        n = self.order
        old = identity(self.gates).at[:n, :n].set(root).at[:n, -1].set(mean)
        inverse, maps = inverse_factor(root), self.maps @ old
        state = inverse @ maps[:, :n].at[..., -1].add(-mean)
        return Blend(maps.at[:, :n].set(state), inverse @ self.gains, self.gates @ old)


def regressors(x: Array, u: Array) -> Float[Array, "*rows n+inputs+1"]:
    """`[x; u; 1]`."""
    return jnp.concatenate([x, u, jnp.ones_like(x[..., :1])], axis=-1)


def blended(weights: Float[Array, " components"], parts: Array) -> Array:
    """The weighted sum over the first axis."""
    return jnp.sum(weights.reshape(-1, *[1] * (parts.ndim - 1)) * parts, axis=0)


def _times(matrix: Array, vector: Array) -> Array:
    # XLA fuses this into its neighbours, where a product this small would be a call of its own.
    return jnp.sum(matrix * vector, axis=-1)


def spread(x: Float[Array, "rows n"], weights: Array) -> tuple[Array, Float[Array, "n n"]]:
    """The weighted mean, and the lower factor of the covariance, made definite."""
    weights = weights.astype(x.dtype)
    weights = weights / jnp.maximum(weights.sum(), 1)
    mean = weights @ x
    cov = ((x - mean).T * weights) @ (x - mean)
    variance = jnp.diag(cov)
    floor = jnp.where(variance > epsilon(x) ** 2, epsilon(x) ** 0.5 * variance, 1)
    return mean, cholesky(cov + jnp.diag(floor))
