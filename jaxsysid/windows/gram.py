"""The Gram matrix of all complete windows of a record, without the Hankel matrix.

Sliding every window on by one sample changes the sum only at the ends of each unbroken stretch.
So the lag sums and those ends determine the whole matrix, exactly.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.linalg import transposed
from ..core.record import Record
from ..core.routes import rarely
from .lags import chunk_rows, lag_sums, only_counted, sum_over_chunks


class Windows(eqx.Module):
    """The windows of `length` consecutive samples of `[y, u] - shift`, flattened oldest first."""

    record: Record
    shift: Float[Array, " channels"] | None
    length: int = eqx.field(static=True)
    # DMD does not read the input beside its target, so a gap there spoils nothing.
    needs_last_input: bool = eqx.field(static=True, default=True)
    allowed: Bool[Array, " time"] | None = None  # By first row: for cross-validation.

    @property
    def width(self) -> int:
        return self.length * self.record.n_channels

    def samples(self, index: Int[Array, "*shape"]) -> Float[Array, "*shape channels"]:
        """Shifted samples, with zeros in the gaps and past the end."""
        z = self.record.rows(index, shift=self.shift)
        return jnp.where(jnp.isfinite(z), z, 0)

    def unbroken_samples(self, index: Int[Array, "*shape"]) -> Float[Array, "*shape channels"]:
        """`samples`, a little faster, for a record without gaps."""
        return self.record.rows(index, shift=self.shift, beyond=0)

    def starting_at(self, index: Int[Array, " rows"]) -> Float[Array, "rows width"]:
        span = index[:, None] + jnp.arange(self.length, dtype=index.dtype)
        return self.samples(span).reshape(len(index), -1)

    def complete(self) -> Bool[Array, " time"]:
        """Which rows start a window that lies in one trial and has no gap."""
        record, row = self.record, jnp.arange(self.record.size, dtype=jnp.int32)
        # The row at which each sample makes a window stop, if it does.
        ends = record.ends.astype(row.dtype)
        stop = jnp.full_like(row, record.size).at[ends - 1].set(ends)
        if record.n_inputs:
            stop = jnp.where(jnp.isfinite(record.u).all(1), stop, row + (not self.needs_last_input))
        stop = jnp.where(jnp.isfinite(record.y).all(1) & record.is_real(), stop, row)
        complete = lax.cummin(stop, reverse=True) - row >= self.length
        return complete if self.allowed is None else complete & self.allowed

    def gram_of(self, transform: Callable[[Array], Array]) -> Float[Array, "k k"]:
        """The Gram matrix of `transform(windows)`, formed chunk by chunk."""
        complete = self.complete()

        def part(index: Array) -> Array:
            rows = only_counted(complete, index, transform(self.starting_at(index)))
            return transposed(rows) @ rows

        size = self.record.size
        return sum_over_chunks(part, size, chunk_rows(size, self.width, least=1024))


class Sums(NamedTuple):
    """Sums over the complete windows."""

    gram: Float[Array, "width width"]
    total: Float[Array, " width"]
    count: Float[Array, ""]  # type: ignore[assignment]


@functools.singledispatch
def window_sums(windows: Windows, has_gaps: Bool[Array, ""]) -> Sums:
    """Sum the complete windows and their outer products, at much the same cost for any length."""
    if len(windows.record.ends) > 1 or windows.allowed is not None:
        return _broken_record(windows)
    return rarely("gaps", has_gaps, lambda: _broken_record(windows), lambda: _one_stretch(windows))


def block_toeplitz(lagged: Float[Array, "lags c c"]) -> Float[Array, "lags*c lags*c"]:
    """The symmetric matrix with these blocks in its first row."""
    lags, c, _ = lagged.shape
    strip = jnp.concatenate([lagged[:0:-1].mT, lagged]).swapaxes(0, 1).reshape(c, -1)
    return _sliding(strip, lags * c, c * jnp.arange(lags - 1, -1, -1)).reshape(lags * c, -1)


def _sliding(x: Array, width: int, starts: Array) -> Array:
    """Slices of the last axis. The barrier keeps XLA from recomputing `x` for each."""
    x = lax.optimization_barrier(x)
    return jax.vmap(lambda start: lax.dynamic_slice_in_dim(x, start, width, axis=-1))(starts)


def _one_stretch(windows: Windows) -> Sums:
    """All the windows of the zero-padded record, less those that hang over its two ends."""
    record, length, c = windows.record, windows.length, windows.record.n_channels
    used = record.ends[0] if record.padded else None
    lagged, total = lag_sums(windows.unbroken_samples, record.size, c, length, used=used)
    count = record.ends[0] - length + 1
    if length == 1:
        return Sums(lagged[0], total, count.astype(total.dtype))
    edge = jnp.arange(length - 1, dtype=jnp.int32)
    zeros = jnp.zeros((length - 1, c), total.dtype)
    # Head and tail, with zeros between that serve as the padding of both.
    ends = jnp.concatenate([windows.samples(count + edge), zeros, windows.samples(edge)])
    partial = _sliding(ends.ravel(), windows.width, c * jnp.arange(2 * length - 2))
    gram = block_toeplitz(lagged) - transposed(partial) @ partial
    return Sums(gram, jnp.tile(total, length) - partial.sum(0), count.astype(total.dtype))


def _broken_record(windows: Windows) -> Sums:
    """The first block row, then each next one: the same sums, with every stretch slid on by one."""
    record, length, c = windows.record, windows.length, windows.record.n_channels
    complete = windows.complete()
    lagged, first_total = lag_sums(windows.samples, record.size, c, length, complete)

    # +1 for the window just past each stretch, and -1 for its first.
    signs = -jnp.diff(jnp.pad(complete, 1).astype(jnp.int32))
    most = 2 * (record.size // length + 3)
    rows = min(most, max(2**14 // windows.width, 128))
    edges = jnp.flatnonzero(signs, size=most + rows, fill_value=record.size + 1)

    def changes(index: Array) -> tuple[Array, Array]:
        starts = edges[index].astype(jnp.int32)
        z = windows.starting_at(starts)
        signed = jnp.take(signs, starts, mode="fill", fill_value=0)[:, None].astype(z.dtype) * z
        return transposed(signed) @ z, signed.sum(0)

    def slide(state: tuple, change: tuple) -> tuple[tuple, tuple]:
        row, total = jax.tree.map(jnp.add, state, change)
        return (jnp.pad(row[:, :-c], ((0, 0), (c, 0))), total), state

    gram_change, total_change = sum_over_chunks(changes, most, rows, jnp.count_nonzero(signs))
    first = lagged.swapaxes(0, 1).reshape(c, -1), first_total
    upper, total = lax.scan(
        slide, first, (gram_change.reshape(length, c, -1), total_change.reshape(length, c))
    )[1]
    upper = upper.reshape(windows.width, -1)
    gram = jnp.where(jnp.tri(windows.width, dtype=bool), upper.T, upper)
    return Sums(gram, total.ravel(), complete.sum().astype(total.dtype))
