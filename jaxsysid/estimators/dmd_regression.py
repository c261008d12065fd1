"""The regression behind DMD, over its regressors or over its samples, whichever are fewer."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core.linalg import column_sums, epsilon, positive_or_one, row_gram, symmetric
from ..core.routes import rarely
from ..windows.gram import Sums, Windows
from .dmd_operator import Operator, regressor_columns
from .ridge import solve_ridge


class Regression(NamedTuple):
    operator: Operator
    R: Float[Array, "outputs outputs"] | Float[Array, " outputs"]  # Of the residuals.
    pairs: Float[Array, ""]
    imprecise: Bool[Array, ""]


def regress_tall(windows: Windows, sums: Sums, ridge: Array, rank: int | None) -> Regression:
    """`X1 Z' (Z Z' + ridge I)^-1`, from the Gram matrix of the windows."""
    delays = windows.length - 1
    p, m = windows.record.n_outputs, windows.record.n_inputs
    columns = regressor_columns(delays, p, m)
    k = len(columns) - p
    gram, _, pairs = sums
    if delays > 1 or m:
        gram = gram[np.ix_(columns, columns)]

    def gram_of(M: Array) -> Array:
        return windows.gram_of(lambda z: z[:, columns] @ M.T)

    solution = solve_ridge(gram, k, ridge, rank, gram_of)
    basis, fitted, *_ = solution
    residual = jnp.concatenate([-fitted.T @ basis.T, jnp.eye(p, dtype=gram.dtype)], axis=1)
    rounding = 4 * k**0.5 * epsilon(gram) * (residual**2 @ jnp.diag(gram))
    squares = rarely(
        "ill-conditioned",
        solution.ill_conditioned,
        lambda: gram_of(residual) + jnp.diag(epsilon(gram) * rounding),
        lambda: symmetric(residual @ gram @ residual.T) + jnp.diag(rounding),
    )
    shrinkage = ridge * basis.T @ basis
    freedom = pairs - basis.any(axis=0).sum().astype(gram.dtype) + jnp.sum(shrinkage**2)
    # The floor keeps R invertible when channels are duplicated, so that K is recovered from S.
    R = (squares + epsilon(gram) ** 0.5 * jnp.diag(jnp.diag(squares))) / jnp.maximum(freedom, 1)
    return Regression(Operator.of(fitted.T, basis.T, delays, p), R, pairs, solution.imprecise)


def regress_wide(windows: Windows, has_gaps: Array, ridge: Array, rank: int | None) -> Regression:
    """`X1 (Z' Z + ridge I)^-1 Z'`, where `Z` is only ever read as shifted rows of the record."""
    record, delays = windows.record, windows.length - 1
    p, size = record.n_outputs, record.size - delays

    def around_gaps() -> tuple[Array, ...]:
        return windows.complete(), *(jnp.where(jnp.isfinite(x), x, 0) for x in (record.y, record.u))

    def plain() -> tuple[Array, ...]:
        trial = record.trial_of_rows()
        return trial == jnp.roll(trial, -delays), record.y, record.u

    complete, y, u = rarely("gaps", has_gaps, around_gaps, plain)
    complete = complete[:size]
    if windows.shift is not None:
        y, u = y - windows.shift[:p], u - windows.shift[p:]

    def on_rows(weights: Array, delay: int) -> Array:
        return jnp.pad(weights * complete, ((0, 0), (delays - 1 - delay, delay + 1)))

    def regressors(weights: Array) -> Array:
        parts = [on_rows(weights, delay) @ x for x in (y, u) for delay in range(delays)]
        return jnp.concatenate(parts, axis=1)

    def gram_of(M: Array) -> Array:
        return row_gram(regressors(M))

    samples = row_gram(y) + u @ u.T
    gram = jnp.stack([samples[i : i + size, i : i + size] for i in range(delays)]).sum(0)
    gram = jnp.where(complete & complete[:, None], gram, 0)
    basis, _, _, imprecise = solve_ridge(gram, size, ridge, rank, gram_of, same_units=True)
    L = on_rows(basis.T, -1) @ y
    energy = column_sums(
        lambda row, used: used * row**2, y, jnp.pad(complete, (delays, 0))[:, None]
    )
    R = _wide_noise(basis, complete, L, energy, ridge, orthogonal=rank is not None)
    operator = Operator.of(L.T, regressors(basis.T), delays, p)
    return Regression(operator, R, complete.sum().astype(y.dtype), imprecise)


def _wide_noise(
    basis: Float[Array, "pairs r"],
    complete: Bool[Array, " pairs"],
    L: Float[Array, "r outputs"],
    energy: Float[Array, " outputs"],
    ridge: Array,
    orthogonal: bool,
) -> Float[Array, " outputs"]:
    """The residual variance of each output: its sum of squares over its degrees of freedom.

    A wide fit without ridge or rank has neither. Their ratio has a limit all the same, in which
    the weakest directions of the data speak for the noise.
    """
    used, pairs = basis.any(axis=0), complete.sum().astype(L.dtype)
    spare = jnp.maximum(pairs - used.sum().astype(L.dtype), 0)
    inverse = basis.T @ basis
    weight = jnp.where(spare > 0, ridge, 1 / positive_or_one(jnp.diag(inverse).sum()))
    # The residuals are the targets' part outside the basis, and the part that the ridge leaves.
    scale = jnp.sqrt(positive_or_one(jnp.diag(inverse)))
    kept = jnp.linalg.inv(inverse / jnp.outer(scale, scale) + jnp.diag(~used)) / jnp.outer(
        scale, scale
    )
    form = weight**2 * inverse - (spare > 0) * kept
    if orthogonal:
        change = column_sums(lambda row, weight: weight * row**2, L, jnp.diag(form)[:, None])
    else:
        change = column_sums(jnp.multiply, L, form @ L)
    squares = jnp.maximum((spare > 0) * energy + change, 0)
    freedom = spare + jnp.sum(((weight * basis * complete[:, None]) @ basis.T) ** 2)
    return squares / positive_or_one(freedom) + epsilon(L) * energy / (pairs + 1)
