"""Small dense linear algebra: factors and solves that survive rank deficiency."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .calls import shielded
from .devices import chunk_values, on_cpu
from .routes import rarely


def epsilon(x: Array) -> float:
    """The rounding unit of `x`."""
    return float(jnp.finfo(x.dtype).eps)


def identity(x: Array) -> Float[Array, "n n"]:
    """The identity that multiplies `x` from the right."""
    return jnp.eye(x.shape[-1], dtype=x.dtype)


def symmetric(x: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    return (x + x.mT) / 2


def transposed(x: Array) -> Array:
    """`x.T` as a real copy: XLA's fastest CPU products want the summed axis last on the left."""
    return lax.optimization_barrier(x.T)


def safe_sqrt(x: Array) -> Array:
    """A square root that is zero, with a zero derivative, where `x` is not positive."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def positive_or_one(x: Array) -> Array:
    """Make `x` safe to divide by."""
    return jnp.where(x > 0, x, 1)


def unless_constant(std: Any, level: Any) -> Any:
    """A channel's spread, or exactly zero if that is only the rounding of its level."""
    return std * ~(std <= 4 * epsilon(std) * abs(level))


def column_sums(term: Callable[..., Array], *arrays: Array) -> Float[Array, " columns"]:
    """`term(*arrays).sum(0)`, for a `term` that works row by row."""
    rows, columns = arrays[0].shape
    if columns <= 4096 or rows < 8 or not on_cpu():
        return term(*arrays).sum(0)

    # XLA's own sum down long rows is up to thirty times slower than adding them a few at a time.
    def add(total: Array, first: Array) -> tuple[Array, None]:
        for row in first + jnp.arange(8):
            total += jnp.where(row < rows, term(*(x[row] for x in arrays)), 0)
        return total, None

    return lax.scan(add, jnp.zeros_like(term(*(x[0] for x in arrays))), jnp.arange(0, rows, 8))[0]


def row_gram(x: Float[Array, "rows columns"]) -> Float[Array, "rows rows"]:
    """`x x'`. Long rows go in slabs that stay in the cache."""
    slab = max(chunk_values(2**19) // len(x), 1024)
    slabs, rest = divmod(x.shape[1], slab)
    half = len(x) // 2

    def add(total: Array, first: Array) -> tuple[Array, None]:
        top, bottom = (
            lax.dynamic_slice(x, (jnp.full_like(first, row), first), (rows, slab))
            for row, rows in ((0, half), (half, len(x) - half))
        )
        corner = top @ bottom.T  # Symmetry saves a quarter of the work.
        return total + jnp.block([[top @ top.T, corner], [corner.T, bottom @ bottom.T]]), None

    if slabs < 2:
        return x @ x.T
    return lax.scan(add, x[:, :rest] @ x[:, :rest].T, rest + slab * jnp.arange(slabs))[0]


def probe(shape: tuple[int, ...], like: Array) -> Array:
    """A fixed matrix in general position."""
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape), like.dtype)


def cholesky(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of a symmetric matrix."""
    # LAPACK reads by columns, so the transpose of a symmetric matrix saves a copy.
    return lax.linalg.cholesky(cov.mT, symmetrize_input=False)


def psd_factor(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """A lower factor of a covariance that may be singular."""
    scale = safe_sqrt(jnp.diag(cov))
    unit = cov / jnp.outer(positive_or_one(scale), positive_or_one(scale))
    return scale[:, None] * cholesky(unit + 8 * len(cov) * epsilon(cov) * identity(cov))


def whiten(lower: Float[Array, "n n"], x: Float[Array, "n m"]) -> Float[Array, "n m"]:
    """`lower^-1 x`: the columns of `x` in coordinates where `lower lower'` is the identity."""
    return lax.linalg.triangular_solve(lower, x, left_side=True, lower=True)


def inverse_factor(lower: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """`lower^-1` as a matrix, where a product will be faster than a solve."""
    return whiten(lower, jnp.broadcast_to(identity(lower), lower.shape))


def unwhiten_map(x: Float[Array, "m n"], lower: Float[Array, "n n"]) -> Float[Array, "m n"]:
    """`x lower^-1`: a map on whitened coordinates, rewritten to act on the original ones."""
    return lax.linalg.triangular_solve(lower, x, left_side=False, lower=True)


def least_squares(
    a: Float[Array, "m n"], b: Float[Array, "m k"], damping: Float[Array, "#n"] | float
) -> Float[Array, "n k"]:
    """Minimise `|a x - b|^2 + |damping * x|^2`, without squaring the condition number."""
    q, r = jnp.linalg.qr(jnp.concatenate([a, damping * identity(a)]))
    return lax.linalg.triangular_solve(r, q[: len(a)].T @ b, left_side=True)


def resolution(x: Array) -> float:
    """The amplitude, relative to unit columns, below which `precise_factor` sees only rounding."""
    return 1e-12 if x.dtype == jnp.float64 else 1e-6


def orthonormalise(
    rows: Float[Array, "k width"], ridge: Array | float = 0.0
) -> tuple[Float[Array, "k k"], Float[Array, "k width"]]:
    """The lower factor of `rows rows' + ridge I` at any condition, and `rows` whitened by it."""
    floor = jnp.sqrt(ridge + resolution(rows) ** 2) * identity(rows.T)
    q, r = jnp.linalg.qr(jnp.concatenate([rows.T, floor.astype(rows.dtype)]))
    signs = jnp.where(jnp.diag(r) < 0, -1, 1)
    return r.T * signs, (q[: rows.shape[1]] * signs).T


def checked_cholesky(
    gram: Float[Array, "n n"], tolerance: float
) -> tuple[Float[Array, "n n"], Bool[Array, ""]]:
    """The lower factor, and whether rounding in `gram` may change a solve by over `tolerance`.

    The columns behind `gram` must have about unit length. The factor may be NaN if the flag is
    set, but it then passes no derivative on.
    """

    def attempt(gram: Array) -> tuple[Array, Array]:
        lower = cholesky(gram)
        inverse_trace = jnp.sum(whiten(lower, probe((len(gram), 2), gram)) ** 2) / 2
        return lower, inverse_trace * epsilon(gram) < tolerance

    lower, enough = shielded(attempt, lambda result: result[1])(gram)
    # A Gram matrix that is not finite is past help.
    return lower, ~enough & jnp.isfinite(jnp.diag(gram).sum())


def gram_factor(
    gram: Float[Array, "n n"],
    ridge: Float[Array, " n"],
    gram_of: Callable[[Float[Array, "n n"]], Float[Array, "n n"]],
    digits: float = 0.4,
) -> tuple[Float[Array, "n n"], Bool[Array, ""]]:
    """The lower factor of `gram + diag(ridge)`, and whether it took `precise_factor` to get it.

    It does when a plain Cholesky factor would keep under this share of the format's digits.
    """
    lower, needed = checked_cholesky(gram + jnp.diag(ridge), epsilon(gram) ** digits)
    precise = rarely(
        "ill-conditioned", needed, lambda: precise_factor(gram, ridge, gram_of), lambda: lower
    )
    return precise, needed


def compress_rows(gram_of: Callable[[Array | None], Array]) -> Float[Array, "rows rows"]:
    """Rotate long rows `H` onto as many columns as there are rows, keeping `H H'`.

    `gram_of(M)` is `row_gram(M H)`, with None for the identity.
    """
    gram = gram_of(None)
    scale = jnp.sqrt(positive_or_one(lax.stop_gradient(jnp.diag(gram))))
    unit = gram / jnp.outer(scale, scale)
    lower = precise_factor(unit, jnp.zeros_like(scale), lambda M: gram_of(M / scale))
    return jnp.where(jnp.diag(gram)[:, None] > 0, scale[:, None] * lower, 0)


def precise_factor(
    gram: Float[Array, "n n"],
    ridge: Float[Array, " n"],
    gram_of: Callable[[Float[Array, "n n"]], Float[Array, "n n"]],
) -> Float[Array, "n n"]:
    """The lower factor of `H' H + diag(ridge)`, however ill-conditioned `H` is.

    `gram` is `H' H`, for columns of about unit length, and `gram_of(M)` is `(H M')' (H M')`. The
    first whitens `H` roughly, and the second goes back to `H` for what is left.

    This is as accurate as a QR of `H`, but made of matrix products, and its derivative holds at
    rank deficiency. The result does not depend on the rough factor, which is therefore held fixed.
    """
    slack = 8 * len(gram) * epsilon(gram) * identity(gram)
    floor = ridge + resolution(gram) ** 2

    def remainder(rough: Array) -> Array:
        inverse = inverse_factor(rough)
        return gram_of(inverse) + (inverse * floor) @ inverse.T

    # Where a few samples dwarf the rest, as in a decay, `gram` has far more rounding than usual.
    fixed = lax.stop_gradient(gram + jnp.diag(ridge))
    rough, tries = lax.while_loop(
        lambda state: jnp.isnan(state[0]).any() & (state[1] < 6),
        lambda state: (cholesky(fixed + slack * 30 ** state[1]), state[1] + 1),
        (jnp.full_like(fixed, jnp.nan), jnp.zeros((), gram.dtype)),
    )
    if gram.dtype != jnp.float64:  # One round gains only half the digits of the format.
        rough = lax.stop_gradient(rough @ cholesky(remainder(rough) + slack))
    return rough @ cholesky(remainder(rough) + (tries > 1) * slack)
