"""The covariance of standardised windows, as a triangular factor."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..core.linalg import gram_factor
from .gram import Windows, window_sums
from .survey import Channels


class Covariance(NamedTuple):
    """`lower lower' = cov + diag(ridge)`, for chosen columns of the standardised windows."""

    lower: Float[Array, "columns columns"]
    cov: Float[Array, "columns columns"]  # Good to rounding, which its small eigenvalues are not.
    ridge: Float[Array, " columns"]
    mean: Float[Array, " columns"]
    count: Float[Array, ""]  # type: ignore[assignment]
    ill_conditioned: Bool[Array, ""]


def window_covariance(
    windows: Windows,
    channels: Channels,
    columns: Int[np.ndarray, " columns"],
    ridge: Float[Array, "#columns"] | float = 0.0,
) -> Covariance:
    """Centre and standardise the windows, put their columns in this order, and factor."""
    in_order = np.array_equal(columns, np.arange(windows.width))

    def select(x: Array) -> Array:
        return x if in_order else x[..., columns]

    sums = window_sums(windows, channels.has_gaps)
    count = jnp.maximum(sums.count, 1)
    standardise = select(jnp.tile(channels.inverse_scale, windows.length))
    mean = select(sums.total) * standardise / count
    gram = sums.gram if in_order else sums.gram[np.ix_(columns, columns)]
    cov = gram * jnp.outer(standardise, standardise / count) - jnp.outer(mean, mean)
    # A constant channel stands in as unrelated noise, and so needs no careful route.
    ridges = ridge + (standardise == 0).astype(cov.dtype)

    def gram_of(whitener: Array) -> Array:
        return windows.gram_of(lambda z: (select(z) * standardise - mean) @ whitener.T) / count

    lower, ill_conditioned = gram_factor(cov, ridges, gram_of)
    return Covariance(lower, cov, ridges, mean, sums.count, ill_conditioned)
