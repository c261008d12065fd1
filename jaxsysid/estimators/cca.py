"""Canonical correlation analysis, of two tables or of the past and the future of a record."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core import checks
from ..core.calls import is_traced, run
from ..core.data import Data
from ..core.frames.libraries import library_of
from ..core.linalg import cholesky, epsilon, identity, orthonormalise, unwhiten_map, whiten
from ..core.record import Record, pack
from ..core.routes import rarely
from ..core.spectra import leading_eigenpairs
from ..windows.covariance import window_covariance
from ..windows.gram import Windows
from ..windows.survey import survey


class Canonical(NamedTuple):
    """The whitened cross-covariance `coupling = U diag(correlations) V'` of a future and a past."""

    past: Float[Array, "past past"]  # The lower factor of its covariance.
    future: Float[Array, "future future"]
    coupling: Float[Array, "future past"]
    correlations: Float[Array, " rank"]
    U: Float[Array, "future rank"]

    @staticmethod
    def of(past: Array, future: Array, coupling: Array, rank: int) -> "Canonical":
        squares, U = leading_eigenpairs(coupling @ coupling.T, rank)
        return Canonical(past, future, coupling, jnp.sqrt(jnp.clip(squares, epsilon(U), None)), U)

    @property
    def V(self) -> Float[Array, "past rank"]:
        return self.coupling.T @ self.U / self.correlations

    def loadings(self) -> tuple[Float[Array, "past rank"], Float[Array, "future rank"]]:
        """`past V S^1/2` and `future U S^1/2`, with derivatives that hold at tied correlations."""
        image, root = self.coupling.T @ self.U, jnp.sqrt(self.correlations)
        # Tied vectors do not turn, so there `S^2 = image' image` moves off its diagonal instead.
        # This term is zero, but carries that motion through the fourth root.
        squares, total = image.T @ image, root + root[:, None]
        tied = (jnp.abs(root - root[:, None]) <= epsilon(root) ** 0.5 * total) & (
            identity(root) == 0
        )
        slope = jnp.where(tied, 1 / (total * (root**2 + root[:, None] ** 2)), 0)
        mixing = lax.stop_gradient(slope) * (squares - lax.stop_gradient(squares))
        return (
            self.past @ (image / root) @ (identity(root) - mixing / root),
            self.future @ self.U @ (jnp.diag(root) + mixing),
        )


def canonical(
    lower: Float[Array, "both both"], past: int, rank: int, ill_conditioned: Bool[Array, ""]
) -> Canonical:
    """The leading canonical pairs, from the lower factor of the covariance of `[past; future]`."""
    rows = lower[past:]

    def by_cholesky() -> tuple[Array, Array]:
        future = cholesky(rows @ rows.T)
        return future, whiten(future, rows[:, :past])

    def by_qr() -> tuple[Array, Array]:
        # Rows of an orthonormal matrix: no rounding can carry a correlation far past 1.
        future, white = orthonormalise(rows)
        return future, white[:, :past]

    future, coupling = rarely("ill-conditioned", ill_conditioned, by_qr, by_cholesky)
    return Canonical.of(lower[:past, :past], future, coupling, rank)


def all_correlations(coupling: Float[Array, "*batch future past"]) -> Float[Array, "*batch pairs"]:
    """Every canonical correlation, descending."""
    return jnp.minimum(jnp.linalg.svd(coupling, compute_uv=False), 1)


class CCA(eqx.Module):
    """`(a - a_mean) @ a_weights` and its twin for `b` are the canonical variates."""

    correlations: Float[Array, " rank"]
    a_weights: Float[Array, "a rank"]
    b_weights: Float[Array, "b rank"]
    a_mean: Float[Array, " a"]
    b_mean: Float[Array, " b"]

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether it succeeded. If not, everything is NaN."""
        return (self.correlations >= 0).all(-1)


def cca(a: Any, b: Any, *, rank: int, ridge: float = 0.0) -> CCA:
    """The most correlated combinations of the columns of `a` and of `b`.

    The correlations are the singular values of `Σaa^-1/2 Σab Σbb^-1/2`. Rows with a gap are left
    out. The cost is `O(samples columns^2 + columns^3)`.

    Args:
        a: Samples `(samples, columns)`.
        b: As many samples of other columns.
        rank: How many pairs to return.
        ridge: Added to the diagonals of `Σaa` and `Σbb`, once each column has unit variance.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> a = np.random.default_rng(0).standard_normal((500, 3))
        >>> sid.cca(a, 2 * a[:, :1] + 5, rank=1).correlations.round(6)
        array([1.])
    """
    # Rows are paired as they stand: a frame's index and times mean nothing here.
    a, b = (checks.real_array(k, x) if library_of(x) else x for k, x in (("a", a), ("b", b)))
    try:
        data = Data(a, b)
    except ValueError as error:
        raise ValueError(f"cca reads a as y and b as u. {error}") from error
    rank = checks.count("rank", rank)
    if rank > (most := min(data.n_outputs, data.n_inputs)):
        raise ValueError(f"rank={rank} is more than the narrower table's {most} columns. Lower it.")
    columns = data.n_outputs + data.n_inputs
    checks.limit_side(columns, f"cca of {columns:,} columns", "Reduce the columns first.")
    ridge = checks.penalty("ridge", ridge)
    result = run(_cca, pack(data), ridge, side=columns, gaps_in=data, rank=rank)
    if not is_traced(result.correlations) and not result.ok:
        raise ValueError("a and b have fewer than two rows without a gap (NaN). Pass more samples.")
    return result


def _cca(record: Record, ridge: Array, *, rank: int) -> CCA:
    channels = survey(record)
    windows = Windows(record, channels.mean, 1)
    moments = window_covariance(windows, channels, np.arange(windows.width), ridge)
    split = record.n_outputs
    pairs = canonical(moments.lower, split, rank, moments.ill_conditioned)
    standardise, mean = channels.inverse_scale, channels.mean + moments.mean * channels.scale
    result = CCA(
        jnp.minimum(pairs.correlations, 1),
        (unwhiten_map(pairs.V.T, pairs.past) * standardise[:split]).T,
        (unwhiten_map(pairs.U.T, pairs.future) * standardise[split:]).T,
        mean[:split],
        mean[split:],
    )
    ok = ~channels.unusable & (ridge >= 0) & (moments.count > 1)
    return jax.tree.map(lambda x: jnp.where(ok, x, jnp.nan), result)
