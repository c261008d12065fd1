"""The spectral radius and the norm of DMD's operator at many ridges, each by its cheapest route."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ...core.doubling import radius, rough_radius, with_radius_derivative
from ...core.krylov import krylov_radius
from ...core.linalg import positive_or_one, probe, safe_sqrt
from ..sweeping import each_ridge, redo_ridges
from .validation import Spectrum

Ridges = Float[Array, " ridges"]

# The orders up to which precise squarings, and then rough ones, cost the least.
_PRECISE_ORDER = 32
_ROUGH_ORDER = 128


def operator_norms(whole: Spectrum, ridges: Ridges, delays: int, outputs: int) -> Ridges:
    """The Frobenius norms of the companion matrices, without forming them."""
    on_outputs = whole.V[: delays * len(whole.cross if whole.L is None else whole.L)]
    scale = jnp.sqrt(positive_or_one(lax.stop_gradient(whole.squares)))
    form = ((whole.cross / scale).T @ (whole.cross / scale)) * (on_outputs.T @ on_outputs)

    def norm(ridge: Array) -> Array:
        weights = scale * whole.filter(ridge)
        return safe_sqrt(weights @ form @ weights + (delays - 1) * outputs)

    return each_ridge(norm, ridges, len(form))


def operator_radii(whole: Spectrum, ridges: Ridges, delays: int, cap: Array) -> Ridges:
    """The spectral radii: to about 1e-5 for a large operator, but precise near `cap`."""
    order = delays * len(whole.cross)
    size = order**2 + whole.V.size
    if order <= _PRECISE_ORDER:
        return each_ridge(lambda ridge: radius(whole.operator(ridge, delays).A), ridges, size)

    fixed, grid = lax.stop_gradient((whole, ridges))

    def rough(ridge: Array) -> tuple[Array, Array]:
        return rough_radius(fixed.operator(ridge, delays).A)

    def precise(ridge: Array) -> Array:
        return radius(fixed.operator(ridge, delays).A)

    if order <= _ROUGH_ORDER or delays > 1:
        radii, trusted = each_ridge(rough, grid, size)
    else:
        radii, trusted = _from_shared_products(fixed, grid)
        radii, trusted = redo_ridges(rough, grid, size, ~trusted, (radii, trusted))
    radii = redo_ridges(precise, grid, size, ~trusted | (jnp.abs(radii - cap) < 1e-4), radii)
    return each_ridge(
        lambda each: with_radius_derivative(each[0], whole.operator(each[1], delays).A),
        jnp.stack([radii, ridges], axis=1),
        size,
    )


def _from_shared_products(whole: Spectrum, ridges: Ridges) -> tuple[Ridges, Bool[Array, " ridges"]]:
    """On whitened regressors the ridges differ in a diagonal, so all share one product a step."""
    reach = whole.cross if whole.L is None else whole.L @ whole.cross
    scale = jnp.sqrt(positive_or_one(whole.squares))
    shared = (reach / scale).T @ (whole.V[: len(reach)] / scale)

    def measure(ridge: Array) -> tuple[Array, Array]:
        weights = scale**2 * whole.filter(ridge)
        largest = positive_or_one(weights.max())
        value, trusted = krylov_radius(
            lambda x: (weights / largest * x) @ shared, probe(scale.shape, scale)
        )
        return largest * value, trusted

    return each_ridge(measure, ridges, 32 * len(shared))
