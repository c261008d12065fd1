"""One frame, taken apart into its channels and its times."""

import numbers
import re
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from ..labels import Name, Names, as_name, as_names, listing, positions
from .dates import layouts_of, parse_dates
from .libraries import Column, Library, Pandas, Polars
from .timeline import Timeline

_UNITS = {"sec": "s", "secs": "s", "second": "s", "seconds": "s", "hour": "h", "hours": "h"}
_UNITS |= {"minutes": "min", "days": "day", "years": "year"}
_UNIT = "|".join([*_UNITS, *_UNITS.values(), "ms", "us", "µs", "ns"])
# A capital T is left alone: it is more often a temperature.
_TIME_NAME = re.compile(
    rf"(?P<stem>t|(?i:time_?(stamp)?|date(time)?|elapsed|seconds|year|index|sample))"
    rf"(?:[ _/(\[]+(?P<unit>(?i:{_UNIT}))[)\]]?)?"
)
# What `read_csv` calls a column without a heading: a saved index, or a trailing comma.
_NO_HEADING = re.compile(r"|Unnamed: \d+|_duplicated_\d+")
_NO_VALUE = {"", "na", "n/a", "#n/a", "null", "none"}
_ENDS = 128  # Of a wide frame, only so many columns at each end are searched for the time.


class Signal(NamedTuple):
    """The outputs or the inputs of one trial. An array has neither names nor times."""

    values: Any
    names: Names | None = None
    stamps: Timeline | None = None

    def select(self, names: Names | None, argument: str) -> "Signal":
        """Take these channels in this order, if both sides have names."""
        if names is None or self.names is None or names == self.names:
            return self
        return Signal(self.values[:, positions(names, self.names, argument)], names, self.stamps)


def read_frame(
    library: Library, value: Any, argument: str, wanted: Names | None = None, time: Any = None
) -> Signal:
    """The `wanted` columns, or else all but the time, with the time of each row as it stands.

    `time` names the column or index that holds the times. None finds it; False counts the rows.
    """
    frame = library(value)
    names = as_names(argument, frame.names)
    unusual = set(frame.not_numbers())
    chosen = positions(wanted, names, argument) if wanted and names else None
    clocks = {} if frame.is_series else _clocks(frame, names or (), unusual, chosen or [])
    stamps = _stamps(frame, argument, names or (), clocks, time)

    if chosen is None and names and not frame.is_series:
        left_out = {*clocks, *_blank_columns(frame, names)}
        left_out |= {names.index(time)} if time is not False and time in names else set()
        chosen = [i for i in range(len(names)) if i not in left_out] if left_out else None
    values = _values(frame, chosen, unusual, argument, names)
    return Signal(values, names and (names if chosen is None else _at(names, chosen)), stamps)


def has_column(library: Library, value: Any, name: Any) -> bool:
    """Whether a column or the index has this name."""
    frame = library(value)
    return name in (frame.names or ()) or name == frame.index()[0]


def _at(names: Names, places: list[int]) -> Names:
    return tuple(map(names.__getitem__, places))


def _end_columns(names: Names) -> list[tuple[int, str]]:
    places = [*range(len(names))[:_ENDS], *range(_ENDS, len(names))[-_ENDS:]]
    return [(i, name) for i in places if isinstance(name := names[i], str)]


def _blank_columns(frame: Pandas | Polars, names: Names) -> list[int]:
    unheaded = [i for i, name in _end_columns(names) if _NO_HEADING.fullmatch(name)]
    return [i for i in unheaded if all(x is None or x != x for x in frame.column(i).values)]


def _clocks(
    frame: Pandas | Polars, names: Names, unusual: set[int], channels: list[int]
) -> dict[int, Column]:
    """The columns that tell the time rather than measure anything."""
    named = {
        i: name
        for i, name in _end_columns(names)
        if _TIME_NAME.fullmatch(name.strip()) or (i == 0 and _NO_HEADING.fullmatch(name))
    }
    columns = {i: frame.column(i) for i in sorted({*unusual, *named} - {*channels})}
    return {
        i: column
        for i, column in columns.items()
        if _holds_dates(column) or (i in named and len(names) > 1 and _counts(column, named[i]))
    }


def _holds_dates(column: Column) -> bool:
    kind = column.values.dtype.kind
    return kind in "Mm" or (kind == "O" and bool(layouts_of(column.values)))


def _counts(column: Column, name: str) -> bool:
    """Whether numbers under a name such as `t` are times, and not a channel of that name."""
    if column.values.dtype.kind not in "fiu":
        return False
    if name.strip().lower().startswith("time"):
        return True
    values = column.values[np.isfinite(column.values)].astype(float)
    if _NO_HEADING.fullmatch(name):
        return len(values) > 0
    if name.strip().lower() in ("index", "sample") and np.any(values % 1):
        return False
    return len(values) > 1 and np.mean(np.diff(values) > 0) > 0.9


def _stamps(
    frame: Pandas | Polars, argument: str, names: Names, clocks: dict[int, Column], time: Any
) -> Timeline:
    """Choose the times: dates before numbers, the index before a column, and row numbers last."""
    library = type(frame)
    rows = Timeline(np.arange(len(frame.frame)), library=library)
    if time is False:
        return rows
    label, index = frame.index()
    label = None if label is None else as_name(label)
    if time is not None and time != label:
        if time not in names:
            raise ValueError(
                f"time={time!r} is not a column of {argument}, which has {listing(names)}. "
                "Pass the name of the column that holds the times."
            )
        return _timeline(library, time, frame.column(names.index(time)), argument)

    dated = [i for i, column in clocks.items() if _holds_dates(column) and names[i] != label]
    if time is None and index is None and not clocks:
        raise ValueError(
            f"{argument} has an index of several levels, so its rows may be of several trials. "
            "Pass a list with one frame for each trial, indexed by time alone; or if read_csv made "
            "those levels, check its separator and header."
        )
    index_is_dated = index is not None and _holds_dates(index)
    if time is None and len(dated) + index_is_dated > 1:
        raise ValueError(
            f"{argument} has dates or times in {'its index and ' * index_is_dated}the columns "
            f"{listing(_at(names, dated))}. Keep one that holds the whole time of each row, or "
            "name it with Data(..., time=...)."
        )
    found: list[tuple[Any, Column]]
    found = [] if time is not None else [(names[i], clocks[i]) for i in dated or clocks]
    if index is not None and (index_is_dated or index.values.dtype.kind in "fiu" or not found):
        found.insert(len(dated) if time is None else 0, (label, index))
    timelines = [_timeline(library, name, column, argument) for name, column in found]
    if times := [timeline for timeline in timelines if not timeline.counts_rows]:
        return times[0]
    return timelines[-1] if timelines else rows


def _timeline(library: Library, name: Name | None, column: Column, argument: str) -> Timeline:
    where = f"The index of {argument}" if name is None else f"Column {name!r} of {argument}"
    name = None if isinstance(name, str) and _NO_HEADING.fullmatch(name) else name
    words = _TIME_NAME.fullmatch(name.strip()) if isinstance(name, str) else None
    stem = words["stem"].lower() if words else None
    times = column.values
    if times.dtype.kind == "O" and times.size:
        if not (layouts := layouts_of(times)):
            raise ValueError(
                f"{where} holds {times[0]!r:.40}, which cannot be read as a time. Convert it to "
                "dates or numbers, or take the rows as they come with Data(..., time=False)."
            )
        column = parse_dates(library, times, layouts, where)
    elif stem == "date" and (layout := _digits_layout(times)):
        text = np.array([f"{x:.0f}" if x == x else None for x in times.tolist()], object)
        column = parse_dates(library, text, [layout], where)

    times, unit = column.values, "s"
    if times.dtype.kind not in "Mm":
        times = times if times.dtype.kind == "f" else times.astype(np.int64, copy=False)
        unit = ((words and words["unit"]) or (stem if stem in ("seconds", "year") else "")).lower()
        name = None if stem in ("index", "sample") else name
    return Timeline(
        times, name, library, column.zone, column.period, _UNITS.get(unit, unit) or None
    )


def _digits_layout(numbers: np.ndarray) -> str | None:
    """The layout of dates that were read as numbers, such as 20240131."""
    if numbers.dtype.kind not in "fiu" or not np.isfinite(numbers).any():
        return None
    for layout, scale in (("%Y%m", 10**2), ("%Y%m%d", 10**4)):
        if 1000 * scale < np.nanmin(numbers) <= np.nanmax(numbers) < 3000 * scale:
            return layout
    return None


def _values(
    frame: Pandas | Polars,
    chosen: list[int] | None,
    unusual: set[int],
    argument: str,
    names: Names | None,
) -> np.ndarray:
    """The chosen columns as floats."""
    if unusual.isdisjoint(unusual if chosen is None else chosen):
        return frame.numbers(chosen) if chosen != [] else np.empty((len(frame.frame), 0))
    chosen = list(range(frame.frame.shape[1])) if chosen is None else chosen
    values = np.empty((len(frame.frame), len(chosen)))
    if plain := [k for k, i in enumerate(chosen) if i not in unusual]:
        values[:, plain] = frame.numbers([chosen[k] for k in plain])
    for k, i in enumerate(chosen):
        if i in unusual:
            where = f"Column {names[i]!r} of {argument}" if names else argument
            values[:, k] = _as_numbers(frame.column(i).values, where)
    return values


def _as_numbers(entries: np.ndarray, where: str) -> np.ndarray:
    """Numbers that are held as objects or text, as one blank cell can make a whole column."""
    if entries.dtype.kind in "Mmc":
        kind = "complex values" if entries.dtype.kind == "c" else "dates or durations"
        raise ValueError(
            f"{where} holds {kind}, but channels are real numbers. Convert or drop it."
        )

    def number(row: int, entry: Any) -> float:
        if entry is None or (isinstance(entry, str) and entry.strip().lower() in _NO_VALUE):
            return np.nan
        try:
            if isinstance(entry, str | numbers.Real | Decimal | np.bool_):
                return float(entry)
        except ValueError:
            pass
        kind = "text" if isinstance(entry, str) else "something that is not a number"
        raise ValueError(
            f"{where} holds {kind}: {entry!r:.40} in row {row}. Drop the column, or convert it to "
            "numbers, with NaN for a gap."
        )

    return np.array([number(row, entry) for row, entry in enumerate(entries)])
