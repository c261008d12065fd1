"""The regression behind DMD, over its regressors or over its samples, whichever are fewer."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...core.linalg import column_sums, epsilon, positive_or_one, row_gram, symmetric
from ...core.routes import rarely
from ...windows.gram import Sums, Windows
from .operator import Operator, regressor_columns
from .ridge import Ridge, solve_ridge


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


class Samples(NamedTuple):
    """A wide record, whose regressors are only ever read as its shifted rows."""

    y: Float[Array, "time outputs"]
    u: Float[Array, "time inputs"]
    complete: Bool[Array, " pairs"]

    @staticmethod
    def of(windows: Windows, has_gaps: Array) -> "Samples":
        record, delays = windows.record, windows.length - 1

        def around_gaps() -> Samples:
            y, u = (jnp.where(jnp.isfinite(x), x, 0) for x in (record.y, record.u))
            return Samples(y, u, windows.complete())

        def plain() -> Samples:
            trial = record.trial_of_rows()
            return Samples(record.y, record.u, trial == jnp.roll(trial, -delays))

        y, u, complete = rarely("gaps", has_gaps, around_gaps, plain)
        if windows.shift is not None:
            y, u = y - windows.shift[: record.n_outputs], u - windows.shift[record.n_outputs :]
        return Samples(y, u, complete[:-delays])

    @property
    def delays(self) -> int:
        return len(self.y) - len(self.complete)

    def _on_rows(self, weights: Array, delay: int) -> Array:
        return jnp.pad(weights * self.complete, ((0, 0), (self.delays - 1 - delay, delay + 1)))

    def _regressors(self, weights: Float[Array, "r pairs"]) -> Float[Array, "r regressors"]:
        delays = range(self.delays)
        return jnp.hstack([self._on_rows(weights, i) @ x for x in (self.y, self.u) for i in delays])

    def solve(self, ridge: Array, rank: int | None) -> Ridge:
        """Factor `(Z' Z + ridge I)^-1`. It depends on the outputs only through `y y'`."""
        size, complete = len(self.complete), self.complete
        samples = row_gram(self.y) + self.u @ self.u.T
        gram = jnp.stack([samples[i : i + size, i : i + size] for i in range(self.delays)]).sum(0)
        gram = jnp.where(complete & complete[:, None], gram, 0)
        return solve_ridge(
            gram, size, ridge, rank, lambda M: row_gram(self._regressors(M)), same_units=True
        )

    def regress(self, solution: Ridge, ridge: Array, rank: int | None) -> Regression:
        """`X1 (Z' Z + ridge I)^-1 Z'`, in which each output's part needs only its own samples."""
        y, complete, basis = self.y, self.complete, solution.basis
        L = self._on_rows(basis.T, -1) @ y
        targets = jnp.pad(complete, (self.delays, 0))[:, None]
        energy = column_sums(lambda row, used: used * row**2, y, targets)
        R = _wide_noise(basis, complete, L, energy, ridge, orthogonal=rank is not None)
        operator = Operator.of(L.T, self._regressors(basis.T), self.delays, y.shape[1])
        return Regression(operator, R, complete.sum().astype(y.dtype), solution.imprecise)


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
