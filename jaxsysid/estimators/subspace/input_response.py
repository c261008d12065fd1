"""`B` and `D` by least squares on the simulation error, once `A` and `C` are fixed.

The simulation is linear in `B`, `D` and the first state, with a regressor for every output,
input and state. But all the responses `C A^t` lie in a space of `order` functions of time. So
the inputs are convolved with a basis of that space alone, one pass sums the Gram matrix of the
results, and every weighting of the outputs follows from it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.bridge import bridge
from ...core.calls import replace
from ...core.devices import chunk_values
from ...core.doubling import radius
from ...core.linalg import (
    cholesky,
    epsilon,
    identity,
    inverse_factor,
    positive_or_one,
    probe,
    transposed,
)
from ...core.record import Record
from ...core.recursion import observability
from ...core.routes import any_in_batch, is_compiled, rarely
from ...windows.survey import Channels

PIECE = 2048  # The record is simulated in pieces, each from a first state of its own.
_RESTARTS = 16  # Spare pieces, for growth, and to start afresh after long gaps in the inputs.
_PIECE_VALUES = 2**15  # With more in one piece, the pieces no longer fit the cache together.


class Response(NamedTuple):
    """In standardised units. The last column of `B` and of `D` belongs to a constant input."""

    B: Float[Array, "n inputs+1"]
    D: Float[Array, "outputs inputs+1"]
    error: Float[Array, "outputs outputs"]  # The covariance of the simulation error.


def longest_run(A: Float[Array, "n n"]) -> Int[Array, ""]:
    """How long a simulation may run before a growing mode drowns the digits of the others."""
    growth = jnp.log(jnp.maximum(radius(lax.stop_gradient(A), 16), 1 + 1e-5))
    return jnp.clip(-jnp.log(epsilon(A)) / 4 / growth, 2 * len(A), PIECE).astype(jnp.int32)


def fit_response(
    A: Float[Array, "n n"],
    C: Float[Array, "outputs n"],
    record: Record,
    channels: Channels,
    run_length: Int[Array, ""],
    feedthrough: Bool[Array, ""] | bool,
    most: int | None = None,
) -> Response:
    """Fit with equal weights, then again weighted by the inverse covariance of the errors.

    With `most`, only about so many samples are read, in pieces from all over the record.
    """
    size = min(PIECE, record.longest)
    basis, mixing = _response_basis(A, C, size, run_length)
    grams = _piece_grams(basis, record, channels, run_length, most)
    rows = jnp.maximum(grams[:, -len(C) - 1, -len(C) - 1].sum(), 1)  # The constant input's square.

    def reweight(weight: Array, _: None) -> tuple[Array, Response]:
        B, D, squares = _solve(grams, mixing, weight, feedthrough)
        error = squares / rows
        floor = 1e-3 * jnp.abs(jnp.diag(error)) + 8 * epsilon(A) ** 0.5
        return inverse_factor(cholesky(error + jnp.diag(floor))), Response(B, D, error)

    _, fits = lax.scan(reweight, jnp.eye(len(C), dtype=A.dtype), length=min(len(C), 2))
    return jax.tree.map(lambda x: x[-1], fits)


def _response_basis(
    A: Array, C: Array, size: int, run_length: Array
) -> tuple[Float[Array, "basis time"], Float[Array, "basis outputs n"]]:
    """Orthonormal functions of time, and their mixtures that equal `C A^t`."""
    # Growth is taken out and put back, or the powers past the run's end would overflow.
    time, length = jnp.arange(size, dtype=A.dtype)[:, None], jnp.asarray(run_length, A.dtype)
    growth = jnp.where(run_length < size, epsilon(A) ** (-0.25 / length), 1)
    responses = observability(A / growth, C, size).reshape(size, -1)
    responses = jnp.where(time < length, responses * growth ** jnp.minimum(time, length), 0)
    # A few random mixtures of the responses span them all.
    sketch = responses if len(C) == 1 else responses @ probe((C.size, len(A) + 2), A)
    sketch = transposed(sketch)
    gram = sketch @ sketch.T
    floor = 16 * len(gram) * epsilon(A) * positive_or_one(jnp.diag(gram))
    basis = inverse_factor(cholesky(gram + jnp.diag(floor))) @ sketch
    mixing = basis @ responses
    mixing += mixing - (basis @ basis.T) @ mixing  # The basis is only nearly orthonormal.
    return basis, mixing.reshape(-1, *C.shape)


def _pieces(borders: Int[Array, " k"], length: Array, slots: int) -> tuple[Array, Array]:
    """Cut the stretches that end at `borders` into pieces: their first rows, and their lengths."""
    starts = jnp.pad(borders[:-1], (1, 0))
    counts = -(-(borders - starts) // length)
    last, slot = jnp.cumsum(counts), jnp.arange(slots)
    stretch = jnp.minimum(jnp.sum(last <= slot[:, None], axis=1), len(borders) - 1)
    first = starts[stretch] + (slot - (last - counts)[stretch]) * length
    return first, jnp.clip(borders[stretch] - first, 0, length)


def _mend_inputs(record: Record) -> tuple[Array, Array]:
    """Bridged inputs, and the rows that follow their longest gaps."""
    time = jnp.arange(record.size, dtype=jnp.int32)
    missing = jnp.isnan(record.u).any(1)
    gap = jnp.where(missing & ~jnp.roll(missing, -1), time - lax.cummax(time * ~missing) + 1, 0)
    lengths, last = lax.top_k(jnp.pad(gap, (0, _RESTARTS)), _RESTARTS)
    u = bridge(jnp.where(record.is_real()[:, None], record.u, jnp.nan))
    return u, jnp.where(lengths > 0, last + 1, 0)


def _piece_grams(
    basis: Float[Array, "basis time"],
    record: Record,
    channels: Channels,
    length: Array,
    most: int | None,
) -> Float[Array, "pieces features features"]:
    """For each piece, the Gram matrix of `[basis; (filtered input; input) for each; outputs]`."""
    size, p = basis.shape[1], record.n_outputs
    u, borders = record.u, record.ends
    if record.n_inputs and is_compiled("gaps"):
        whole = record.u, jnp.zeros(_RESTARTS, jnp.int32)
        u, restarts = rarely("gaps", channels.has_gaps, lambda: _mend_inputs(record), lambda: whole)
        borders = jnp.sort(jnp.concatenate([borders, restarts]))
    # Growth shortens the pieces. It is ruled out where their length is a constant.
    slots = record.size // size + len(record.ends)
    slots += _RESTARTS * (len(borders) > len(record.ends) or isinstance(length, jax.Array))
    pieces = _pieces(borders, jnp.minimum(length, size), slots)
    if most is not None and slots > (kept := max(most // size, 2)):
        last = jnp.maximum(jnp.count_nonzero(pieces[1]), kept) - 1
        spread = jnp.round(jnp.linspace(0, last, kept)).astype(jnp.int32)
        pieces = pieces[0][spread], pieces[1][spread]
    mended = replace(record, u=u)
    points = 2 << (size - 1).bit_length()
    delayed = jnp.pad(basis[:, :-1], ((0, 0), (1, 0)))
    spectrum = jnp.fft.rfft(delayed, points)
    constant = jnp.pad(jnp.cumsum(delayed, axis=1), ((0, 1), (0, 0)), constant_values=1)

    @jax.checkpoint
    def gram(first: Array, length: Array) -> Array:
        index, inside = first + jnp.arange(size), jnp.arange(size) < length
        raw = mended.rows(index)
        z = (jnp.where(jnp.isfinite(raw), raw - channels.mean, 0) * channels.inverse_scale).T
        inputs = jnp.where(inside, z[p:], 0)[:, None]
        filtered = jnp.fft.irfft(jnp.fft.rfft(inputs, points) * spectrum)[..., :size]
        forced = jnp.concatenate([filtered, inputs], axis=1).reshape(-1, size)
        counted = inside & jnp.isfinite(record.rows(index)).all(1)
        features = jnp.where(counted, jnp.concatenate([basis, forced, constant, z[:p]]), 0)
        return features @ features.T

    def nothing(first: Array, length: Array) -> Array:
        features = len(basis) + (record.n_inputs + 1) * (len(basis) + 1) + p
        return jnp.zeros((features, features), basis.dtype)

    return lax.map(
        lambda piece: lax.cond(any_in_batch(piece[1] > 0), gram, nothing, *piece), pieces
    )


def _without_first_states(
    grams: Float[Array, "pieces features features"], free: Array, forced: Array, weight: Array
) -> tuple[Float[Array, "pieces n unknowns+1"], Float[Array, "unknowns unknowns+1"]]:
    """How each piece's best first state follows from the unknowns, and what they all explain."""
    r, p, n = free.shape
    m = (grams.shape[1] - r - p) // (r + 1)

    def together(grams: Array) -> tuple[Array, Array]:
        reach = jnp.einsum("saf,aic->sfci", grams[:, :r], free)
        own = jnp.einsum("sbci,bid->scd", reach[:, :r], free)
        shared = jnp.einsum("skbci,bid->sckd", reach[:, r:-p].reshape(-1, m, r + 1, n, p), forced)
        shared = shared.reshape(len(grams), n, -1)
        seen = jnp.einsum("soci,io->sc", reach[:, -p:], weight)
        own += 16 * epsilon(own) * positive_or_one(own * identity(own)) * identity(own)
        eliminated = jnp.linalg.solve(own, jnp.concatenate([shared, seen[..., None]], axis=2))
        return eliminated, jnp.einsum("scq,scr->qr", shared, eliminated)

    if grams.shape[1] * n * p < chunk_values(_PIECE_VALUES):
        return together(grams)

    # One by one, which bounds the memory, and lets the spare pieces cost nothing.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(together, grams[:1]))

    def add(total: Array, gram: Array) -> tuple[Array, Array]:
        eliminated, explained = lax.cond(any_in_batch(gram.any()), together, lambda _: zeros, gram)
        return total + explained, eliminated[0]

    explained, eliminated = lax.scan(add, zeros[1], grams[:, None])
    return eliminated, explained


def _solve(
    grams: Float[Array, "pieces features features"],
    mixing: Float[Array, "basis outputs n"],
    weight: Float[Array, "outputs outputs"],
    feedthrough: Bool[Array, ""] | bool,
) -> tuple[Array, Array, Array]:
    """`B`, `D` and the sum of squared errors, with each piece's first state eliminated."""
    r, p, n = mixing.shape
    m = (grams.shape[1] - r - p) // (r + 1)
    eps, eye = epsilon(grams), identity(weight)
    # What each feature of an input adds to the outputs, given that input's column of [B; D].
    effect = jnp.concatenate(
        [jnp.pad(mixing, ((0, 0), (0, 0), (0, p))), jnp.pad(eye, ((0, 0), (n, 0)))[None]]
    )
    forced, free = weight @ effect, weight @ mixing
    total = grams.sum(0)[r:-p]
    normal = jnp.einsum(
        "jakb,aic,bid->jckd", total[:, r:-p].reshape(m, r + 1, m, r + 1), forced, forced
    ).reshape(m * (n + p), -1)
    target = jnp.einsum("jao,io,aic->jc", total[:, -p:].reshape(m, r + 1, p), weight, forced)

    eliminated, explained = _without_first_states(grams, free, forced, weight)

    # A constant into the state is redundant unless a pole sits at 1, so it is held back more.
    floor = jnp.full((m, n + p), 64 * eps).at[-1, :n].set(eps**0.5).ravel().astype(grams.dtype)
    moves = jnp.ones((m, n + p), bool).at[:-1, n:].set(feedthrough).ravel()
    system = normal - explained[:, :-1] + jnp.diag(floor * positive_or_one(jnp.diag(normal)))
    system = jnp.where(moves & moves[:, None], system, identity(system))
    columns = jnp.linalg.solve(system, jnp.where(moves, target.ravel() - explained[:, -1], 0))

    x0 = eliminated[..., -1] - eliminated[..., :-1] @ columns
    columns = columns.reshape(m, n + p)
    driven = jnp.concatenate([jnp.einsum("aic,jc->jai", effect, columns).reshape(-1, p), -eye])
    driven = jnp.broadcast_to(driven, (len(grams), *driven.shape))
    error = jnp.concatenate([jnp.einsum("aic,sc->sai", mixing, x0), driven], axis=1)
    return columns[:, :n].T, columns[:, n:].T, jnp.einsum("sfi,sfo->io", error, grams @ error)
