"""Ridge regression on a Gram matrix, with a rank cut and a route for ill-conditioned data."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ...core.linalg import (
    checked_cholesky,
    cholesky,
    epsilon,
    identity,
    least_squares,
    positive_or_one,
    precise_factor,
    resolution,
    whiten,
)
from ...core.routes import rarely
from ...core.spectra import leading_eigenpairs, right_singular


class Ridge(NamedTuple):
    """For regressors `Z` and targets `Y`, the coefficients are `basis fitted`.

    `basis` spans the directions that are kept, and is scaled so that `basis basis'` is the inverse
    of `Z' Z + ridge I` on them. Its columns for directions that `Z` lacks are zero.
    """

    basis: Float[Array, "regressors kept"]
    fitted: Float[Array, "kept targets"]  # basis' Z' Y
    ill_conditioned: Bool[Array, ""]
    imprecise: Bool[Array, ""]


def solve_ridge(
    gram: Float[Array, "both both"],
    regressors: int,
    ridge: Float[Array, ""],
    rank: int | None,
    gram_of: Callable[[Array], Array],
    same_units: bool = False,
) -> Ridge:
    """Solve from `gram`, that of `[Z, Y]`; `gram_of` is as for `precise_factor`."""
    k = regressors
    penalty = ridge * (jnp.arange(len(gram)) < k)
    squares = lax.stop_gradient(jnp.diag(gram) + penalty)
    scale = jnp.sqrt(
        positive_or_one(jnp.full_like(squares, squares.max()) if same_units else squares)
    )
    tolerance = max(1e-9, 1e3 * epsilon(gram))
    penalised = gram[:k, :k] + ridge * identity(gram[:k, :k])

    if rank is None:
        directions = jnp.diag(1 / scale[:k])
        reduced = penalised / jnp.outer(scale[:k], scale[:k])
    else:
        values, vectors = leading_eigenpairs(gram[:k, :k], rank)
        directions = vectors / jnp.sqrt(positive_or_one(lax.stop_gradient(values[0] + ridge)))
        reduced = directions.T @ penalised @ directions
    lower, ill_conditioned = checked_cholesky(reduced, tolerance)
    if rank is not None:  # A ridge makes the solve easy, but not the choice of directions.
        ill_conditioned |= values[-1] * tolerance < epsilon(gram) * values[0]

    def from_gram() -> tuple[Array, Array, Array]:
        basis = whiten(lower, directions.T).T
        return basis, basis.T @ gram[:k, k:], jnp.array(False)

    def from_factor() -> tuple[Array, Array, Array]:
        unit_gram = gram / jnp.outer(scale, scale)
        factor = precise_factor(unit_gram, penalty / scale**2, lambda M: gram_of(M / scale))
        Z, Y = factor[:k, :k].T * scale[:k], factor[k:, :k].T * scale[k:]
        kept, strength = _kept_directions(Z, scale[:k], rank)
        image = Z @ kept
        lacking = ~kept.any(axis=0)
        lower = cholesky(image.T @ image + jnp.diag(lacking.astype(gram.dtype)))
        imprecise = (gram.dtype != jnp.float64) & _in_doubt(strength / resolution(gram), lacking)
        return whiten(lower, kept.T).T, whiten(lower, image.T @ Y), imprecise

    basis, fitted, imprecise = rarely("ill-conditioned", ill_conditioned, from_factor, from_gram)
    return Ridge(basis, fitted, ill_conditioned, imprecise)


def _in_doubt(strength: Array, lacking: Array) -> Bool[Array, ""]:
    """Near the resolution a direction cannot be trusted, nor dropped unless a wide gap says so."""
    return jnp.where(lacking, strength > 1.5, strength < jnp.where(lacking.any(), 300, 25)).any()


def _kept_directions(Z: Array, scale: Array, rank: int | None) -> tuple[Array, Array]:
    """Directions that `Z` maps to orthogonal vectors, and their singular values on unit columns."""
    threshold = (30 if Z.dtype == jnp.float64 else 3) * resolution(Z)
    if rank is not None:
        vectors = right_singular(Z)[1][:, :rank]
        strength = lax.stop_gradient(
            jnp.linalg.norm(Z @ vectors, axis=0) / jnp.linalg.norm(scale[:, None] * vectors, axis=0)
        )
        return jnp.where(strength > threshold, vectors, 0), strength

    # Rank is judged on unit columns, so that a small channel is not taken for rounding. Any basis
    # of the kept space gives the same answer, so none needs a derivative.
    squares, vectors = right_singular(lax.stop_gradient(Z) / scale)
    strength = jnp.sqrt(squares)
    absent = strength <= threshold
    null = jnp.where(absent & (jnp.abs(vectors) > resolution(Z)), vectors, 0) / scale[:, None]
    null /= positive_or_one(jnp.linalg.norm(null, axis=0))
    vectors /= scale[:, None]
    # The solution of least norm has no part in the null space, in the units of the data.
    vectors -= null @ least_squares(null, vectors, epsilon(Z) ** 0.5)
    return jnp.where(absent, 0, vectors), strength
