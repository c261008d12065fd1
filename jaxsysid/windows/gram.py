"""The Gram matrix of all complete windows of a record, without the Hankel matrix.

Sliding every window on by one sample changes the sum only at the ends of each unbroken stretch.
So the first block row, which is a set of lag sums, and those ends determine the whole matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.record import Record
from ..core.routes import rarely
from .lags import chunk_rows, lag_sums, sum_over_chunks, transposed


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
        z = self.record.rows(index)
        return jnp.where(jnp.isfinite(z), z if self.shift is None else z - self.shift, 0)

    def starting_at(self, index: Int[Array, " rows"]) -> Float[Array, "rows width"]:
        span = index[:, None] + jnp.arange(self.length, dtype=index.dtype)
        return self.samples(span).reshape(len(index), -1)

    def complete(self) -> Bool[Array, " time"]:
        """Which rows start a window that lies in one trial and has no gap."""
        record, length = self.record, self.length

        def clear(bad: Array, span: int) -> Array:
            before = jnp.cumsum(jnp.pad(bad, (1, span), constant_values=True), dtype=jnp.int32)
            return before[span : span + record.size] == before[: record.size]

        border = jnp.zeros(record.size, bool).at[record.ends - 1].set(True)
        complete = clear(~jnp.isfinite(record.y).all(1) | ~record.is_real(), length)
        complete &= clear(border, length - 1)
        if record.n_inputs:
            complete &= clear(~jnp.isfinite(record.u).all(1), length - 1 + self.needs_last_input)
        return complete if self.allowed is None else complete & self.allowed

    def gram_of(self, transform: Callable[[Array], Array]) -> Float[Array, "k k"]:
        """The Gram matrix of `transform(windows)`, formed chunk by chunk."""
        complete = self.complete()

        def part(index: Array) -> Array:
            keep = jnp.take(complete, index, mode="fill", fill_value=False)
            rows = jnp.where(keep[:, None], transform(self.starting_at(index)), 0)
            return transposed(rows) @ rows

        size = self.record.size
        return sum_over_chunks(part, size, chunk_rows(size, self.width, least=1024))


class Sums(NamedTuple):
    """Sums over the complete windows."""

    gram: Float[Array, "width width"]
    total: Float[Array, " width"]
    count: Float[Array, ""]


def window_sums(windows: Windows, has_gaps: Bool[Array, ""]) -> Sums:
    """Sum the complete windows and their outer products, at a cost that barely grows with length."""
    if len(windows.record.ends) > 1 or windows.allowed is not None:
        parts = _broken_record(windows)
    else:
        parts = rarely(
            "gaps", has_gaps, lambda: _broken_record(windows), lambda: _unbroken_record(windows)
        )
    first_row, first_total, gram_change, total_change, count = parts
    channels = windows.record.n_channels

    def slide(row: Array, change: Array) -> tuple[Array, Array]:
        return jnp.pad((row + change)[:, :-channels], ((0, 0), (channels, 0))), row

    first_row = first_row.swapaxes(0, 1).reshape(channels, -1)
    _, rows = lax.scan(slide, first_row, gram_change.reshape(-1, channels, windows.width))
    upper = rows.reshape(windows.width, -1)
    above = jnp.arange(windows.width) >= jnp.arange(windows.width)[:, None]
    earlier = jnp.tri(windows.length, k=-1, dtype=upper.dtype)
    total = first_total + earlier @ total_change.reshape(-1, channels)
    return Sums(jnp.where(above, upper, upper.T), total.ravel(), count.astype(upper.dtype))


def _unbroken_record(windows: Windows) -> tuple[Array, ...]:
    record, length = windows.record, windows.length
    lagged, total = lag_sums(windows.samples, record.size, record.n_channels, length)
    count = record.ends[0] - length + 1
    partial = windows.starting_at(count + jnp.arange(length, dtype=jnp.int32))
    leading = partial[:, : record.n_channels]
    lagged -= (leading.T @ partial).reshape(record.n_channels, length, -1).swapaxes(0, 1)
    gained, lost = partial[0], windows.starting_at(jnp.zeros(1, jnp.int32))[0]
    change = jnp.outer(gained, gained) - jnp.outer(lost, lost)
    return lagged, total - leading.sum(0), change, gained - lost, count


def _broken_record(windows: Windows) -> tuple[Array, ...]:
    record, length = windows.record, windows.length
    complete = windows.complete()
    lagged, total = lag_sums(windows.samples, record.size, record.n_channels, length, complete)

    # +1 for the window just past each stretch, and -1 for its first.
    signs = -jnp.diff(jnp.pad(complete, 1).astype(jnp.int32))
    stretches = record.size // length + 2 + 2 * (windows.allowed is not None)
    rows = min(2 * stretches, 128)
    edges = jnp.flatnonzero(signs, size=2 * stretches + rows, fill_value=record.size + 1)

    def changes(index: Array) -> tuple[Array, Array]:
        starts = edges[index].astype(jnp.int32)
        z = windows.starting_at(starts)
        signed = jnp.take(signs, starts, mode="fill", fill_value=0)[:, None].astype(z.dtype) * z
        return transposed(signed) @ z, signed.sum(0)

    change, total_change = sum_over_chunks(changes, 2 * stretches, rows, jnp.count_nonzero(signs))
    return lagged, total, change, total_change, jnp.sum(complete, dtype=jnp.int32)
