"""A chunk as its user holds it, read as the next samples of a record."""

import dataclasses
import itertools
import numbers
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.calls import replace
from ..core.data import Data, as_data
from ..core.frames.dates import layouts_of
from ..core.frames.grid import lacks_time
from ..core.frames.libraries import Pandas, library_of
from ..core.frames.reading import has_column, read_frame
from ..core.frames.timeline import Timeline
from ..core.labels import Labels
from .clock import SETTLED, Clock
from .sources import one_stretch

_SHORT = 64  # A vector under this length could as well be one sample of so many channels.


class Chunk(NamedTuple):
    """Rows in the record's order of channels, and the samples that were skipped before each."""

    data: Data
    y: Any
    u: Any
    skipped: np.ndarray | None
    clock: Clock

    def stretches(self, longest: int, *, split: bool) -> Iterator[tuple[int, Any, Any]]:
        """Outputs and inputs with gaps of at most `longest` rows.

        With `split`, a longer gap starts a new stretch, which comes with the number left out.
        """
        if self.skipped is None or not self.skipped.any():
            yield 0, self.y, self.u
            return
        filled = np.minimum(self.skipped, longest)
        cuts = np.flatnonzero(split & (self.skipped[1:] > longest)) + 1
        for first, stop in itertools.pairwise([0, *cuts, len(filled)]):
            places = np.cumsum(filled[first:stop] + 1) - 1
            rows = np.full(places[-1] + 1, -1)
            rows[places] = np.arange(first, stop)
            left_out = int(self.skipped[first] - filled[first]) if split else 0
            if left_out:
                # The stretch before must be closed first, or its last samples would not fade.
                left_out, gap = left_out - 1, np.array([-1])
                yield 0, _at(self.y, gap), _at(self.u, gap)
            yield left_out, _at(self.y, rows), _at(self.u, rows)


def _at(x: Any, rows: np.ndarray) -> Any:
    return (jnp if isinstance(x, jax.Array) else np).where(rows[:, None] < 0, np.nan, x[rows])


def refuse_ambiguous(chunk: Any, name: str, *, first: bool) -> None:
    """Raise if a chunk could be read in two ways. After the first, the channels are known."""
    if isinstance(chunk, tuple):
        raise ValueError(
            f"{name} is a tuple, which could be outputs and inputs, or trials. Pass Data(y, u) for "
            "inputs, and a list for trials."
        )
    shape: Any = (len(chunk),) if _is_list_of_numbers(chunk) else getattr(chunk, "shape", ())
    if not (first and len(shape) == 1 and 1 < shape[0] < _SHORT):
        return
    # A series says what it is: a row has the channels' names, and a column has one of its own.
    if not (library_of(chunk) and (_has_text_labels(chunk) or isinstance(chunk.name, str))):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which could be one sample of {shape[0]} channels or "
            f"{shape[0]} samples of one. Pass row[None] for a sample, or x[:, None] for a channel."
        )


def _is_list_of_numbers(chunk: Any) -> bool:
    return isinstance(chunk, list) and bool(chunk) and isinstance(chunk[0], numbers.Real)


def _has_text_labels(series: Any) -> bool:
    if library_of(series) is not Pandas or not isinstance(series.index[0], str):
        return False
    return not layouts_of(np.array(series.index[:1], object))


def as_rows(chunk: Any, like: Labels, outputs: int) -> Any:
    """Give a single sample its time axis. `outputs` is 0 while the channels are not known."""
    if _is_list_of_numbers(chunk):
        return [chunk] if len(chunk) == outputs else chunk
    shape: Any = getattr(chunk, "shape", ())
    if len(shape) != 1 or not shape[0]:
        return chunk
    fits = outputs > 1 and shape[0] == outputs
    if library_of(chunk) is Pandas:
        by_name = outputs > 1 and like.outputs and all(x in chunk.index for x in like.outputs)
        labelled = fits and list(chunk.index) != list(range(outputs))
        if by_name or labelled or _has_text_labels(chunk):
            return chunk.to_frame().T.infer_objects()
    if not fits:
        return chunk
    return chunk[None] if isinstance(chunk, jax.Array) else np.asarray(chunk)[None]


def with_long_start(chunks: Iterator) -> Iterator:
    """The chunks, with the first few frames joined, so that they show the step of their times."""
    head: list = []
    rest: list = []
    for chunk in chunks:
        is_frame = library_of(chunk) and len(getattr(chunk, "shape", ())) == 2
        if not is_frame or (head and not _alike(head[0], chunk)):
            rest = [chunk]
            break
        if len(chunk):
            # A short frame is kept while the next is made, perhaps in the same memory.
            short = library_of(chunk) is Pandas and len(chunk) < SETTLED
            head.append(chunk.copy() if short else chunk)
        if sum(map(len, head)) >= SETTLED:
            break
    if len(head) > 1 and (library := library_of(head[0])):
        joined = sys.modules["pandas" if library is Pandas else "polars"].concat(head)
        stamps = read_frame(library, joined, "data").stamps
        # Row numbers may start again in each chunk.
        head = head if stamps is None or stamps.counts_rows else [joined]
    return itertools.chain(head, rest, chunks)


def _alike(a: Any, b: Any) -> bool:
    if library_of(a) is not library_of(b) or list(a.columns) != list(b.columns):
        return False
    return library_of(a) is Pandas or a.dtypes == b.dtypes


def read_chunk(chunk: Any, like: Labels, clock: Clock, name: str) -> Chunk:
    """Read the channels that `like` names, and place the rows after the times of `clock`."""
    names = Labels(outputs=like.outputs, inputs=like.inputs)
    stamps: Timeline | None = None
    if library := library_of(chunk):
        # Not through `Data`, which would take the step from these rows alone, and fill each gap.
        wanted = like.outputs and tuple(dict.fromkeys(like.outputs + (like.inputs or ())))
        named = clock.column and has_column(library, chunk, clock.column)
        signal = read_frame(library, chunk, name, wanted, clock.column if named else None)
        values, stamps = _timed_rows(signal.values, signal.stamps, name)
        if not len(values) and len(signal.values):
            data = as_data(Data(signal.values, output_names=signal.names), name, names)
            return Chunk(data, values, values, None, clock)
        chunk = replace(as_data(values, name), labels=Labels(outputs=signal.names))
    data = as_data(chunk, name, names)
    y, u = one_stretch(data)
    stamps = stamps or data.timelines[-1]
    if stamps is None:
        return Chunk(data, y, u, None, clock.passing(len(y)) if len(data.lengths) == 1 else Clock())
    if len(data.lengths) > 1:
        # Trials have times of their own, so the first does not continue the times so far.
        skipped = (np.arange(len(y)) == 0) * int(len(clock.times) > 0 and not stamps.counts_rows)
        return Chunk(data, y, u, skipped, Clock().follow(stamps, name)[0])
    clock, skipped, step = clock.follow(stamps, name)
    labels = with_step(data.labels, step, stamps.unit)
    return Chunk(replace(data, labels=labels), y, u, skipped, clock)


def _timed_rows(values: Any, stamps: Timeline | None, name: str) -> tuple[Any, Timeline | None]:
    """Leave out the rows that have neither a time nor values."""
    if stamps is None or not (untimed := lacks_time(stamps)).any():
        return values, stamps
    if (measured := untimed & ~np.isnan(values).all(1)).any():
        raise ValueError(
            f"Row {measured.argmax()} of {name} has no time. Fill that in, or drop the row."
        )
    return values[~untimed], stamps[~untimed]


def with_step(labels: Labels, step: float | None, unit: str | None) -> Labels:
    """The labels of a record whose times have this step. A `dt` that the user chose stays."""
    if step is None:
        return labels
    # A step of 1 in bare numbers is a count, and tells nothing of the time.
    index_step = step if step != 1 or unit else None
    if labels.dt != (labels.index_step or 1):
        return dataclasses.replace(labels, index_step=index_step)
    unit = labels.time_unit or unit
    return dataclasses.replace(labels, dt=step, time_unit=unit, index_step=index_step)
