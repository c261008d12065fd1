"""Small dense linear algebra whose derivatives survive ties and rank deficiency."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .calls import shielded
from .routes import rarely


def epsilon(x: Array) -> float:
    """The rounding unit of `x`."""
    return float(jnp.finfo(x.dtype).eps)


def identity(x: Array) -> Float[Array, "n n"]:
    """The identity that multiplies `x` from the right."""
    return jnp.eye(x.shape[-1], dtype=x.dtype)


def symmetric(x: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    return (x + x.mT) / 2


def safe_sqrt(x: Array) -> Array:
    """A square root that is zero, with a zero derivative, where `x` is not positive."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def positive_or_one(x: Array) -> Array:
    """Make `x` safe to divide by."""
    return jnp.where(x > 0, x, 1)


def probe(shape: tuple[int, ...], like: Array) -> Array:
    """A fixed matrix in general position."""
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape), like.dtype)


def cholesky(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of a symmetric matrix."""
    return lax.linalg.cholesky(cov, symmetrize_input=False)


def psd_factor(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """A lower factor of a covariance that may be singular."""
    scale = safe_sqrt(jnp.diag(cov))
    unit = cov / jnp.outer(positive_or_one(scale), positive_or_one(scale))
    return scale[:, None] * cholesky(unit + 8 * len(cov) * epsilon(cov) * identity(cov))


def whiten(lower: Float[Array, "n n"], x: Float[Array, "n m"]) -> Float[Array, "n m"]:
    """`lower^-1 x`: the columns of `x` in coordinates where `lower lower'` is the identity."""
    return lax.linalg.triangular_solve(lower, x, left_side=True, lower=True)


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
    return lower, ~enough & jnp.isfinite(jnp.trace(gram))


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
        inverse = whiten(rough, identity(gram))
        return gram_of(inverse) + (inverse * floor) @ inverse.T

    rough = lax.stop_gradient(cholesky(gram + jnp.diag(ridge) + slack))
    if gram.dtype != jnp.float64:  # One round gains only half the digits of the format.
        rough = lax.stop_gradient(rough @ cholesky(remainder(rough) + slack))
    return rough @ cholesky(remainder(rough))


@jax.custom_jvp
def eigh(a: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Eigenvalues, descending, and eigenvectors with a fixed sign, of a symmetric matrix."""
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False)
    return values[::-1], fix_signs(vectors[:, ::-1])


@eigh.defjvp
def _eigh_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    values, vectors = eigh(*primals)
    change = vectors.T @ symmetric(tangents[0]) @ vectors
    turn = change * _inverse_gaps(values, values[0] * epsilon(values))
    return (values, vectors), (jnp.diag(change), vectors @ turn)


@jax.custom_jvp
def right_singular(a: Float[Array, "m n"]) -> tuple[Float[Array, " r"], Float[Array, "n r"]]:
    """The squared singular values and right singular vectors, without forming `a' a`."""
    _, values, rows = jnp.linalg.svd(a, full_matrices=False)
    return values**2, fix_signs(rows.T)


@right_singular.defjvp
def _singular_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    (a,), (da,) = primals, tangents
    values, vectors = right_singular(a)
    image, moved = a @ vectors, da @ vectors
    change = 2 * symmetric(image.T @ moved)
    noise = values[0] * (len(values) * epsilon(a)) ** 2
    turn = vectors @ (change * _inverse_gaps(values, noise))
    if a.shape[0] < a.shape[1]:  # The vectors also turn towards the null space.
        outside = (da.T - vectors @ moved.T) @ image
        turn += outside * jnp.where(values > noise, 1 / positive_or_one(values), 0)
    return (values, vectors), (jnp.diag(change), turn)


def fix_signs(vectors: Float[Array, "n r"]) -> Float[Array, "n r"]:
    """Choose each column's sign by a rule that is the same on every device and for near data."""
    return jnp.where(probe((len(vectors),), vectors) @ vectors < 0, -vectors, vectors)


def _inverse_gaps(values: Float[Array, " n"], noise: Array) -> Float[Array, "n n"]:
    """`1 / (values[j] - values[i])`, and zero at a tie: no subspace moves when tied vectors mix."""
    gaps = values - values[:, None]
    tied = jnp.abs(gaps) <= epsilon(values) ** 0.75 * jnp.abs(values + values[:, None]) + noise
    return jnp.where(tied, 0, 1 / jnp.where(tied, 1, gaps))
