"""Eigenvectors and singular vectors whose derivatives survive ties."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .linalg import epsilon, positive_or_one, probe, symmetric
from .routes import rarely

_GUARD_VECTORS = 8
_ROUNDS, _DEGREE = 16, 5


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


def leading_eigenpairs(
    a: Float[Array, "n n"], rank: int
) -> tuple[Float[Array, " rank"], Float[Array, "n rank"]]:
    """The first `rank` pairs of `eigh(a)`, for a positive semidefinite `a`."""

    def complete() -> tuple[Array, Array]:
        values, vectors = eigh(a)
        return values[:rank], vectors[:, :rank]

    if len(a) < max(72, 4 * (rank + _GUARD_VECTORS)):
        return complete()
    values, vectors, converged = _iterate(a, rank)
    return rarely("clustered spectrum", ~converged, complete, lambda: (values, vectors))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _iterate(a: Array, rank: int) -> tuple[Array, Array, Bool[Array, ""]]:
    """Subspace iteration, sped up by a Chebyshev polynomial that is flat under the block."""
    eps = epsilon(a)

    def improve(state: tuple) -> tuple:
        values, vectors, image, _, rounds = state
        # The floor bounds the polynomial's growth, so that the weak vectors keep their digits.
        edge = jnp.maximum(values[-1], eps**0.125 * values[0]) / 2 + jnp.finfo(a.dtype).tiny
        older, newer = vectors, image / edge - vectors
        for _ in range(_DEGREE - 1):
            older, newer = newer, 2 * (a @ newer / edge - newer) - older
        block = jnp.linalg.qr(newer)[0]
        image = a @ block
        values, rotation = eigh(block.T @ image)
        vectors, image = block @ rotation, image @ rotation
        residual = jnp.max(jnp.abs(image - vectors * values)[:, :rank])
        excess = residual / (32 * eps * positive_or_one(values[0]))
        return values, vectors, image, excess, rounds + 1

    def worth_going_on(state: tuple) -> Array:
        values, *_, excess, rounds = state
        gap = jnp.maximum(values[rank - 1] / positive_or_one(values[-1]), 1)
        reach = _DEGREE * jnp.arccosh(2 * gap - 1) * (_ROUNDS - rounds)  # Of the polynomials left.
        return (excess > 1) & (rounds < _ROUNDS) & ((rounds < 3) | (jnp.log(excess) < reach))

    start = probe((len(a), rank + _GUARD_VECTORS), a)
    guess = jnp.full(start.shape[1], jnp.diag(a).mean())
    first = guess, start, a @ start, jnp.array(jnp.inf, a.dtype), 0
    values, vectors, _, excess, _ = lax.while_loop(worth_going_on, improve, first)
    return values[:rank], fix_signs(vectors[:, :rank]), ~(excess > 1)


@_iterate.defjvp
def _iterate_derivative(rank: int, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # A derivative needs the gaps to every other eigenvalue.
    pairs, moves = jax.jvp(eigh, primals, tangents)
    kept = [x[..., :rank] for x in (*pairs, *moves)]
    return (*kept[:2], jnp.array(True)), (*kept[2:], np.zeros((), jax.dtypes.float0))
