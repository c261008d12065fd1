"""The regression behind DMD, over its regressors or over its samples, whichever are fewer."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core.linalg import cholesky, epsilon, positive_or_one, symmetric, whiten
from ..core.routes import rarely
from ..windows.gram import Windows, window_sums
from ..windows.lags import sum_over_chunks
from .dmd_operator import Operator, regressor_columns
from .ridge import solve_ridge


class Regression(NamedTuple):
    operator: Operator
    R: Float[Array, "outputs outputs"] | Float[Array, " outputs"]  # Of the residuals.
    pairs: Float[Array, ""]
    imprecise: Bool[Array, ""]


def regress_tall(
    windows: Windows, has_gaps: Array, ridge: Array, rank: int | None
) -> Regression:
    """`X1 Z' (Z Z' + ridge I)^-1`, from the Gram matrix of the windows."""
    delays = windows.length - 1
    p, m = windows.record.n_outputs, windows.record.n_inputs
    columns = regressor_columns(delays, p, m)
    k = len(columns) - p
    gram, _, pairs = window_sums(windows, has_gaps)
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
        rows = regressors(M)
        return rows @ rows.T

    samples = y @ y.T + u @ u.T
    gram = jnp.stack([samples[i : i + size, i : i + size] for i in range(delays)]).sum(0)
    gram = jnp.where(complete & complete[:, None], gram, 0)
    basis, _, _, imprecise = solve_ridge(gram, size, ridge, rank, gram_of, same_units=True)
    L = on_rows(basis.T, -1) @ y
    energy = _column_squares(y, jnp.pad(complete, (delays, 0)))
    R = _wide_noise(basis, complete, L, energy, ridge)
    operator = Operator.of(L.T, regressors(basis.T), delays, p)
    return Regression(operator, R, complete.sum().astype(y.dtype), imprecise)


def _wide_noise(
    basis: Float[Array, "pairs r"],
    complete: Bool[Array, " pairs"],
    L: Float[Array, "r outputs"],
    energy: Float[Array, " outputs"],
    ridge: Array,
) -> Float[Array, " outputs"]:
    """The residual variance of each output: its sum of squares over its degrees of freedom.

    A wide fit without ridge or rank has neither. Their ratio has a limit all the same, in which
    the weakest directions of the data speak for the noise.
    """
    used, pairs = basis.any(axis=0), complete.sum().astype(L.dtype)
    spare = jnp.maximum(pairs - used.sum().astype(L.dtype), 0)
    inverse = basis.T @ basis
    lower = cholesky(inverse + jnp.diag(~used).astype(L.dtype))
    weight = jnp.where(spare > 0, ridge, 1 / positive_or_one(jnp.trace(inverse)))
    kept = whiten(lower, jnp.eye(len(L), dtype=L.dtype))
    outside = jnp.where(spare > 0, jnp.maximum(energy - _column_squares(kept @ L), 0), 0)
    inside = _column_squares((weight * lower.T) @ L)
    freedom = spare + jnp.sum(((weight * basis * complete[:, None]) @ basis.T) ** 2)
    return (outside + inside) / positive_or_one(freedom) + epsilon(L) * energy / (pairs + 1)


def _column_squares(x: Float[Array, "rows columns"], counted: Array | None = None) -> Array:
    """A few rows at a time, which XLA does many times faster than one sum down the columns."""
    weights = jnp.ones(len(x), x.dtype) if counted is None else counted.astype(x.dtype)
    rows = min(len(x), 8)

    def part(index: Array) -> Array:
        scaled = jnp.take(weights, index, mode="fill", fill_value=0)
        return functools.reduce(jnp.add, (scaled[i] * x[index[i]] ** 2 for i in range(rows)))

    return sum_over_chunks(part, len(x), rows)
