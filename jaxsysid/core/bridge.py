"""A model-free guess for the samples in a gap."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .linalg import positive_or_one


def bridge(x: Float[Array, "time channels"]) -> Float[Array, "time channels"]:
    """Fill NaN with its conditional mean, taking each channel for a first-order autoregression.

    That interpolates a smooth channel and gives a white one its mean. Plain interpolation would
    invent input that the plant never saw, and bias the gain.
    """
    return bridge_with_doubt(x)[0]


def bridge_with_doubt(x: Float[Array, "time channels"]) -> tuple[Array, Array]:
    """`bridge`, and the variance of a white noise that adds up to about as much as its errors."""
    if x.size == 0:
        return x, x
    seen = jnp.isfinite(x)
    mean = _average(jnp.where(seen, x, 0), seen)
    z = jnp.where(seen, x - mean, 0)
    steps = jnp.where(seen[1:] & seen[:-1], jnp.diff(z, axis=0), 0)
    variance = _average(z**2, seen)
    roughness = _average(steps**2, seen[1:] & seen[:-1]) / positive_or_one(variance)
    correlation = jnp.clip(1 - roughness / 2, 1e-3, 1 - 1e-4)

    time = jnp.arange(len(x), dtype=jnp.int32)[:, None]
    before = lax.cummax(jnp.where(seen, time, -1))
    after = lax.cummin(jnp.where(seen, time, len(x)), reverse=True)

    def neighbour(index: Array) -> tuple[Array, Array]:
        weight = correlation ** jnp.maximum(jnp.abs(index - time), 1).astype(x.dtype)
        value = jnp.take_along_axis(z, index, axis=0, mode="clip")
        return jnp.where((index < 0) | (index == len(x)), 0, weight), value

    (a, left), (b, right) = neighbour(before), neighbour(after)
    guess = (a * (1 - b**2) * left + b * (1 - a**2) * right) / (1 - (a * b) ** 2)
    doubt = variance * (1 - a**2) * (1 - b**2) / (1 - (a * b) ** 2)
    # So many neighbouring errors are alike.
    alike = jnp.minimum(
        0.75 * (after - before).astype(x.dtype) - 0.5, (1 + correlation) / (1 - correlation)
    )
    return jnp.where(seen, x, mean + guess), jnp.where(seen, 0, doubt * alike)


def _average(values: Array, seen: Array) -> Array:
    return values.sum(0) / jnp.maximum(seen.sum(0), 1).astype(values.dtype)
