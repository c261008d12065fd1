"""Continuing a record's moments with a chunk, on one device or with the chunk spread over many."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, PyTree

from ..core.linalg import epsilon, positive_or_one, safe_sqrt, unless_constant
from ..core.record import Record
from ..core.routes import rarely
from .gram import Windows, window_sums
from .lags import chunk_rows, sum_over_chunks
from .scatter import Rows, Running, Scatter
from .survey import Channels


class Totals(NamedTuple):
    """All that is kept of a record, for windows of `length` samples of `[y, u]`."""

    samples: Running
    windows: Scatter
    # The last `length - 1` samples of each finished stretch: shorter windows still fit in them.
    ends: Scatter
    tail: Float[Array, "length-1 channels"]  # The latest samples, NaN before the first.
    infinite: Bool[Array, ""]

    @staticmethod
    def empty(length: int, channels: int, dtype: jnp.dtype) -> "Totals":
        zeros = jnp.zeros(channels, dtype)
        return Totals(
            Running.of(zeros, zeros, zeros),
            Scatter.empty(length * channels, dtype),
            Scatter.empty((length - 1) * channels, dtype),
            jnp.full((length - 1, channels), jnp.nan, dtype),
            jnp.array(False),
        )

    def faded(self, factor: Array) -> "Totals":
        return self._replace(
            samples=self.samples.faded(factor),
            windows=self.windows.faded(factor),
            ends=self.ends.faded(factor),
        )

    def channels(self) -> Channels:
        weight, mean, squares, _ = self.samples
        std = unless_constant(safe_sqrt(squares / positive_or_one(weight)), mean)
        return Channels(mean, std, jnp.array(False), self.infinite | (weight == 0).any())


class _Team(NamedTuple):
    """The devices that hold consecutive parts of a chunk. Without axes, one holds it all."""

    axes: tuple[Hashable, ...]

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    @property
    def place(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def sum(self, x: PyTree) -> PyTree:
        return lax.psum(x, self.axes) if self.axes else x

    def stack(self, x: Array) -> Array:
        mine = jnp.arange(self.size)[:, None, None] == self.place
        return self.sum(jnp.where(mine, x, 0)).reshape(-1, x.shape[1])


def advance(
    totals: Totals | None,
    chunk: Record,
    forgetting: Array | None,
    *,
    length: int,
    mesh: Any = None,
    axes: tuple[Hashable, ...] = (),
) -> Totals:
    """Continue `totals`, or start them. `chunk` is one trial, sharded in time over any `axes`."""
    if totals is None:
        totals = Totals.empty(length, chunk.n_channels, chunk.y.dtype)
    if not axes:
        return _advance(_Team(()), totals, chunk, forgetting)

    def own_part(totals: Totals, y: Array, u: Array, forgetting: Array | None) -> Totals:
        part = Record(y, u, jnp.array([len(y)], jnp.int32), len(y))
        return _advance(_Team(axes), totals, part, forgetting)

    whole, spread = PartitionSpec(), PartitionSpec(axes)
    specs = whole, spread, spread if chunk.n_inputs else whole, whole
    mapped = jax.shard_map(own_part, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    u = chunk.u if chunk.n_inputs else chunk.u[: chunk.size // _devices(mesh, axes)]
    return mapped(totals, chunk.y, u, forgetting)


def _devices(mesh: Any, axes: tuple[Hashable, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _advance(team: _Team, totals: Totals, chunk: Record, forgetting: Array | None) -> Totals:
    overlap, rows = len(totals.tail), chunk.ends[0]
    last = rows - overlap + jnp.arange(overlap)
    before = totals.tail
    tail = jnp.where((last < 0)[:, None], before[last], chunk.rows(jnp.maximum(last, 0)))
    if team.axes:
        passed = lax.ppermute(tail, team.axes, [(i, i + 1) for i in range(team.size - 1)])
        before = jnp.where(team.place == 0, before, passed)
        tail = team.sum(jnp.where(team.place == team.size - 1, tail, 0))

    def weight_at(row: Array) -> Array:
        if forgetting is None:
            return jnp.ones(row.shape, tail.dtype)
        age = jnp.maximum((team.size - team.place) * rows - 1 - row, 0).astype(tail.dtype)
        return jnp.where((weight := forgetting**age) > epsilon(tail) ** 2, weight, 0)

    if forgetting is not None:
        totals = totals.faded(forgetting ** (team.size * rows).astype(tail.dtype))

    (weight, mean, squares), has_gaps, infinite = _survey(team, chunk, weight_at)
    totals = totals._replace(samples=totals.samples.add(weight, mean, squares))
    shift = lax.stop_gradient(jnp.where(weight > 0, mean, totals.samples.mean))
    varies = totals.channels().std > 0

    # Windows that begin before the chunk are read one by one. So are all, if few or weighted.
    one_by_one = forgetting is not None or chunk.size <= 2 * overlap + 32
    head = chunk.size if one_by_one else overlap
    z = jnp.concatenate([before, chunk.rows(jnp.arange(head))])
    ends = jnp.array([overlap + jnp.minimum(rows, head)], jnp.int32)
    border = Record(z[:, : chunk.n_outputs], z[:, chunk.n_outputs :], ends, len(z))
    records = [(border, -overlap)] + [(chunk, 0)] * (not one_by_one)

    def part(record: Record, first: int, length: int) -> Rows:
        windows, index = Windows(record, shift, length), jnp.arange(record.size)
        counted, most = windows.complete(), max(record.size - overlap, 1)
        if length == overlap:
            following = record.rows(index + length, beyond=0)
            counted, most = counted & ~jnp.isfinite(following).all(1), -(-most // (length + 1))
        return Rows(windows, jnp.where(counted, weight_at(index + first + length - 1), 0), most)

    def added(scatter: Scatter, length: int) -> Scatter:
        parts = [part(record, first, length) for record, first in records]
        sums = [
            window_sums(p.windows, has_gaps) if i and length > overlap else p.sums()
            for i, p in enumerate(parts)
        ]

        def root_of(centre: Array) -> Array:
            root = jnp.zeros_like(scatter.root)
            for rows in parts:
                root = rows.onto(root, centre)
            return team.stack(root)

        total = team.sum(jax.tree.map(lambda *terms: sum(terms), *sums))
        return scatter.add(total, jnp.tile(shift, length), jnp.tile(varies, length), root_of)

    return Totals(
        totals.samples,
        added(totals.windows, overlap + 1),
        rarely("gaps", has_gaps, partial(added, totals.ends, overlap), lambda: totals.ends),
        tail,
        totals.infinite | infinite,
    )


def _survey(team: _Team, chunk: Record, weight_at: Callable) -> tuple[tuple, Array, Array]:
    """Each channel's weight, mean and squares, and whether there are gaps, and infinities."""

    def sums(shift: Array | None, terms: Callable) -> Array:
        def part(index: Array) -> Array:
            z = chunk.rows(index, shift=shift, beyond=0)
            weights = jnp.where(index < chunk.ends[0], weight_at(index), 0)
            seen = jnp.isfinite(z)
            return jnp.stack([weights @ term for term in terms(jnp.where(seen, z, 0), seen)])

        rows = chunk_rows(chunk.size, 8 * chunk.n_channels)
        return team.sum(sum_over_chunks(part, chunk.size, rows, chunk.ends[0]))

    weight, total = sums(None, lambda z, seen: (seen.astype(z.dtype), z))
    rough = lax.stop_gradient(total / positive_or_one(weight))
    first, second = sums(rough, lambda z, _: (z, z**2))
    squares = jnp.maximum(second - first**2 / positive_or_one(weight), 0)

    signals = [x for x in (chunk.y, chunk.u) if x.size]
    has_gaps = ~jnp.isfinite(team.sum(sum(x.sum() for x in signals)))
    infinities = rarely(
        "gaps",
        has_gaps,
        lambda: jnp.stack([jnp.isinf(x).any() for x in signals]).sum(dtype=jnp.int32),
        lambda: jnp.int32(0),
    )
    return (
        (weight, rough + first / positive_or_one(weight), squares),
        has_gaps,
        team.sum(infinities) > 0,
    )


def pool(first: Totals, second: Totals, *, outputs: int) -> Totals:
    """The moments of two separate records. A further chunk would continue the second."""
    gap = jnp.full((1, first.tail.shape[1]), jnp.nan, first.tail.dtype)
    border = Record(gap[:, :outputs], gap[:, outputs:], jnp.ones(1, jnp.int32), 1)
    first = _advance(_Team(()), first, border, None)
    weight, mean, squares, _ = second.samples
    return Totals(
        first.samples.add(weight, mean, squares),
        first.windows.merge(second.windows),
        first.ends.merge(second.ends),
        second.tail,
        first.infinite | second.infinite,
    )
