"""DMD at many ridges from one factorisation, and their multi-step errors on held-out samples."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.calls import replace
from ...core.linalg import (
    compress_rows,
    gram_factor,
    positive_or_one,
    resolution,
    row_gram,
)
from ...core.record import Record
from ...core.spectra import right_singular
from ...windows.gram import Sums, Windows
from .operator import Operator, regressor_columns


class Spectrum(NamedTuple):
    """`Z Z' = V diag(squares) V'`, and the coefficients are `L cross diag(1 / (squares + λ)) V'`.

    `L` has orthonormal columns, and is None unless there are more outputs than directions.
    """

    squares: Float[Array, " r"]
    V: Float[Array, "regressors r"]
    cross: Float[Array, "q r"]
    L: Float[Array, "outputs q"] | None
    target_squares: Float[Array, ""]

    def filter(self, ridge: Float[Array, ""]) -> Float[Array, " r"]:
        total = self.squares + ridge
        present = total > (10 * resolution(total)) ** 2 * self.squares[0]
        return jnp.where(present, 1 / positive_or_one(total), 0)

    def operator(self, ridge: Float[Array, ""], delays: int) -> Operator:
        outputs = len(self.cross if self.L is None else self.L)
        return Operator.of(self.L, (self.cross * self.filter(ridge)) @ self.V.T, delays, outputs)


def spectrum(windows: Windows, sums: Sums, rank: int | None) -> Spectrum:
    """Factorise the regression of these windows."""
    record = windows.record
    columns = regressor_columns(windows.length - 1, record.n_outputs, record.n_inputs)
    k = len(columns) - record.n_outputs
    if record.size <= 2 * len(columns):  # The windows are no larger than their Gram matrix.
        rows = windows.starting_at(jnp.arange(record.size))[:, columns]
        rows = jnp.where(windows.complete()[:, None], rows, 0)
        Z, Y = rows[:, :k], rows[:, k:]
        target_squares = jnp.sum(Y**2)
    else:
        gram = sums.gram[columns[:, None], columns]
        scale = jnp.sqrt(positive_or_one(lax.stop_gradient(jnp.diag(gram))))
        lower, _ = gram_factor(
            gram / jnp.outer(scale, scale),
            jnp.zeros_like(scale),
            lambda M: windows.gram_of(lambda z: z[:, columns] @ (M / scale).T),
            digits=0.6,
        )
        factor = lower[:, :k].T * jnp.where(jnp.diag(gram) > 0, scale, 0)
        Z, Y = factor[:, :k], factor[:, k:]
        target_squares = jnp.trace(gram[k:, k:])
    squares, V = right_singular(Z)
    squares, V = squares[:rank], V[:, :rank]
    cross = Y.T @ (Z @ V)
    if len(cross) <= len(squares):
        return Spectrum(squares, V, cross, None, target_squares)
    # Any basis of the outputs that the operator can reach would do, but it must move with them.
    nudge = resolution(V) * jnp.eye(len(cross), len(squares), dtype=V.dtype)
    L = jnp.linalg.qr(cross / positive_or_one(squares) + nudge)[0]
    return Spectrum(squares, V, L.T @ cross, L, target_squares)


def fewer_channels(all_windows: list[Windows]) -> list[Windows]:
    """Rotate the outputs onto as many channels as there are samples, which changes no error."""
    p = all_windows[0].record.n_outputs
    parts = [windows.samples(jnp.arange(windows.record.size)) for windows in all_windows]
    y = jnp.concatenate([z[:, :p] for z in parts])
    rotated = compress_rows(lambda M: row_gram(y if M is None else M @ y))
    reduced = []
    for windows, z in zip(all_windows, parts, strict=True):
        record = windows.record
        own, rotated = rotated[: record.size], rotated[record.size :]
        own = jnp.where(jnp.isnan(record.y).any(1, keepdims=True), jnp.nan, own)
        u = jnp.where(jnp.isnan(record.u), jnp.nan, z[:, p:])
        reduced.append(replace(windows, record=replace(record, y=own, u=u), shift=None))
    return reduced


class Rollouts(NamedTuple):
    """Stretches of held-out samples: `delays` to start from, then `steps` to predict."""

    y: Float[Array, "span starts outputs"]
    u: Float[Array, "span starts inputs"]
    counted: Bool[Array, "steps starts"]

    def squares(self, errors: Float[Array, "steps starts outputs"]) -> Float[Array, ""]:
        return jnp.sum(jnp.where(self.counted[..., None], errors, 0) ** 2)

    @property
    def targets(self) -> Float[Array, "steps starts outputs"]:
        return self.y[-len(self.counted) :]


def rollouts(windows: Windows, first: Int[Array, " starts"], stop: Array, steps: int) -> Rollouts:
    """Predict from each row in `first`, up to `stop`, a trial's end or a gap in the inputs."""
    record: Record = windows.record
    delays, p = windows.length - 1, record.n_outputs
    index = first + jnp.arange(-delays, steps)[:, None]
    raw, z = record.rows(jnp.maximum(index, 0)), windows.samples(jnp.maximum(index, 0))
    trial = record.trial_of_rows()
    inside = (index >= 0) & (index < stop) & (trial[index] == trial[first])
    has_y, has_u = (inside & jnp.isfinite(x).all(-1) for x in (raw[..., :p], raw[..., p:]))
    driven = jnp.cumsum(~has_u, axis=0)[delays - 1 : -1] == 0
    return Rollouts(z[..., :p], z[..., p:], has_y[:delays].all(0) & driven & has_y[delays:])


def rollout_squares(fitted: Spectrum, ridge: Array, held_out: Rollouts) -> Float[Array, ""]:
    """The squared error of all the roll-outs, less any part outside the range of `fitted.L`."""
    delays, r = len(held_out.y) - len(held_out.counted), len(fitted.cross)
    operator = fitted.operator(ridge, delays)
    history, targets = held_out.y[:delays], held_out.targets
    K, B, feedback = operator.K.T, operator.B.T, operator.feedback.T
    weights = jnp.ones((), K.dtype)
    if fitted.L is not None:
        targets = targets @ fitted.L
    elif fitted.V.shape == (r, r):
        # In the basis V, the ridges differ only in a diagonal, and share one large product a step.
        history, targets = history @ fitted.V, targets @ fitted.V
        K = feedback = fitted.cross.T @ fitted.V
        weights = fitted.filter(ridge)

    def advance(x: Array, drive: Array, u: Array) -> Array:
        if delays > 1:
            drive += jnp.pad(x[:, r:], ((0, 0), (0, r)))
        return drive + u @ B if len(B) else drive

    def observe(x: Array, sample: tuple[Array, Array]) -> tuple[Array, None]:
        return advance(x, (weights * sample[0]) @ K, sample[1]), None

    def squares(x: Array, target: Array, counted: Array) -> Array:
        return jnp.sum(jnp.where(counted, jnp.sum((x[:, :r] - target) ** 2, axis=1), 0))

    def predict(x: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        u, target, counted = step
        x = advance(x, (weights * x[:, :r]) @ feedback, u)
        return x, squares(x, target, counted)

    x = jnp.zeros((held_out.y.shape[1], delays * r), K.dtype)
    x, _ = lax.scan(observe, x, (history, held_out.u[:delays]))
    later = held_out.u[delays:-1], targets[1:], held_out.counted[1:]
    return squares(x, targets[0], held_out.counted[0]) + lax.scan(predict, x, later)[1].sum()
