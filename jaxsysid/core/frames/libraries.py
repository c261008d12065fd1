"""The little that is needed of pandas and of Polars, behind one interface.

Neither is imported here: whoever holds a frame has done that already.
"""

import importlib
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np


class Column(NamedTuple):
    """One column in NumPy. Dates with a zone are in UTC, and missing objects are None."""

    values: np.ndarray
    zone: Any = None
    period: Any = None  # The frequency of pandas periods, whose starts are the values.


class Pandas:
    """A pandas frame or series."""

    def __init__(self, frame: Any):
        self.is_series = frame.ndim == 1
        self.frame = frame.to_frame() if self.is_series else frame
        unnamed = self.is_series and frame.name is None
        self.names = None if unnamed else self.frame.columns.tolist()
        self.not_floats = _others(self.frame.dtypes.tolist(), np.dtype(float))

    def not_numbers(self) -> list[int]:
        return [i for i, dtype in self.not_floats.items() if dtype.kind not in "fiub"]

    def numbers(self, columns: list[int] | None) -> np.ndarray:
        frame = self.frame if columns is None else self.frame.iloc[:, _slice_if_possible(columns)]
        if all(isinstance(d, np.dtype) or d.kind not in "fiub" for d in self.not_floats.values()):
            return frame.to_numpy(float)
        return frame.to_numpy(float, na_value=np.nan)  # This costs a pass, even over plain floats.

    def column(self, i: int) -> Column:
        return self._convert(self.frame.iloc[:, i])

    def index(self) -> tuple[Any, Column | None]:
        """The index and its name, or None if it has several levels."""
        index = self.frame.index
        return index.name, self._convert(index) if index.nlevels == 1 else None

    @staticmethod
    def _convert(column: Any) -> Column:
        pd = sys.modules["pandas"]
        if column.dtype == object:
            column = pd.Index(column).infer_objects()
            if column.inferred_type in ("date", "datetime"):
                column = pd.to_datetime(column, utc=column.inferred_type == "datetime")
        if isinstance(column.dtype, pd.PeriodDtype):
            periods = pd.PeriodIndex(column)
            return Column(periods.to_timestamp().to_numpy(), period=periods.freq)
        if column.dtype.kind == "M":
            return _dates(pd.DatetimeIndex(column))
        if isinstance(column.dtype, np.dtype) and column.dtype != object:
            return Column(column.to_numpy())
        if column.dtype.kind in "fium":
            return Column(np.asarray(column))
        return Column(column.to_numpy(object, na_value=None))

    @staticmethod
    def parse(text: np.ndarray, layout: str, zoned: bool) -> Column:
        """Read dates in a `strftime` layout, "iso" or "clock". What does not fit becomes NaT."""
        pd = sys.modules["pandas"]
        if layout == "clock":
            return Column(pd.to_timedelta(text, errors="coerce").to_numpy())
        layout = "ISO8601" if layout == "iso" else layout
        try:
            dates = pd.to_datetime(text, format=layout, errors="coerce")
        except ValueError:  # The offsets differ, as they do across daylight saving.
            dates = pd.to_datetime(text, format=layout, errors="coerce", utc=zoned)
        return _dates(dates)

    @staticmethod
    def to_wall_clock(times: np.ndarray, zone: Any) -> np.ndarray:
        dates = importlib.import_module("pandas").DatetimeIndex(times, tz="UTC")
        return dates.tz_convert(zone).tz_localize(None).to_numpy()

    @staticmethod
    def from_wall_clock(times: np.ndarray, zone: Any) -> np.ndarray:
        dates = importlib.import_module("pandas").DatetimeIndex(times)
        earlier = np.ones(len(times), bool)
        return _dates(dates.tz_localize(zone, earlier, nonexistent="shift_forward")).values

    @staticmethod
    def build(values: np.ndarray, names: tuple, name: Any, times: Column) -> Any:
        pd = importlib.import_module("pandas")
        index = pd.Index(times.values, name=name)
        if times.zone is not None:
            index = index.tz_localize("UTC").tz_convert(times.zone)
        if times.period is not None:
            index = index.to_period(times.period)
        return pd.DataFrame(values, index, list(names), copy=True)


def _dates(index: Any) -> Column:
    return Column((index if index.tz is None else index.tz_convert(None)).to_numpy(), index.tz)


class Polars:
    """A Polars frame, lazy or not, or a series."""

    def __init__(self, frame: Any):
        self.is_series = not hasattr(frame, "collect_schema")
        frame = frame.collect() if hasattr(frame, "collect") else frame
        self.frame = frame.to_frame() if self.is_series else frame
        self.names = None if self.is_series and not frame.name else self.frame.columns
        self.not_floats = _others(self.frame.dtypes, sys.modules["polars"].Float64())

    def not_numbers(self) -> list[int]:
        pl, dtypes = sys.modules["polars"], self.not_floats.items()
        return [i for i, d in dtypes if not (d.is_float() or d.is_integer() or d == pl.Boolean)]

    def numbers(self, columns: list[int] | None) -> np.ndarray:
        frame = self.frame if columns is None else self.frame[:, columns]
        if not self.not_floats.keys().isdisjoint(self.not_floats if columns is None else columns):
            frame = frame.cast(sys.modules["polars"].Float64)
        return frame.to_numpy()

    def column(self, i: int) -> Column:
        return self._convert(self.frame.to_series(i))

    def index(self) -> tuple[Any, Column | None]:
        return None, Column(np.arange(len(self.frame)))

    @staticmethod
    def _convert(column: Any) -> Column:
        pl = sys.modules["polars"]
        if column.dtype == pl.Time:
            column = column.cast(pl.Duration("ns"))
        if column.dtype.is_temporal() or column.dtype.is_float() or column.dtype.is_integer():
            return Column(column.to_numpy(), getattr(column.dtype, "time_zone", None))
        return Column(np.fromiter(column.to_list(), object, len(column)))

    @classmethod
    def parse(cls, text: np.ndarray, layout: str, zoned: bool) -> Column:
        pl = sys.modules["polars"]
        strings = pl.Series(text.tolist(), dtype=pl.String, strict=False).str.strip_chars().str
        try:
            if layout == "clock":
                return cls._convert(strings.to_time("%H:%M:%S%.f", strict=False))
            layout_or_any = None if layout == "iso" else layout.replace(".%f", "%.f")
            zone = "UTC" if zoned else None
            return cls._convert(strings.to_datetime(layout_or_any, time_zone=zone, strict=False))
        except pl.exceptions.PolarsError:
            return Column(np.full(len(text), "NaT", "M8[us]"))

    @staticmethod
    def to_wall_clock(times: np.ndarray, zone: Any) -> np.ndarray:
        dates = importlib.import_module("polars").Series(times).dt.convert_time_zone(zone)
        return dates.dt.replace_time_zone(None).to_numpy()

    @staticmethod
    def from_wall_clock(times: np.ndarray, zone: Any) -> np.ndarray:
        def read(times: np.ndarray) -> np.ndarray:
            dates = importlib.import_module("polars").Series(times).dt
            return dates.replace_time_zone(
                zone, ambiguous="earliest", non_existent="null"
            ).to_numpy()

        exact = read(times)
        return np.where(np.isnat(exact), read(times + np.timedelta64(1, "h")), exact)

    @staticmethod
    def build(values: np.ndarray, names: tuple, name: Any, times: Column) -> Any:
        pl = importlib.import_module("polars")
        frame = pl.DataFrame(np.array(values), [str(name) for name in names], orient="row")
        if name is None:
            return frame
        column = pl.Series(str(name), times.values)
        if times.zone is not None:
            column = column.dt.convert_time_zone(times.zone)
        return frame.insert_column(0, column)


def _others(dtypes: list, usual: Any) -> dict[int, Any]:
    """The columns of any other type. Comparing classes is what keeps a wide frame quick."""
    kind = type(usual)
    return {i: dtype for i, dtype in enumerate(dtypes) if type(dtype) is not kind}


def _slice_if_possible(columns: list[int]) -> slice | list[int]:
    """Neighbouring columns as a slice, which copies nothing."""
    first, stop = columns[0], columns[0] + len(columns)
    return slice(first, stop) if columns == list(range(first, stop)) else columns


Library = type[Pandas] | type[Polars]


def library_of(value: Any) -> Library | None:
    """The library of a frame or series, and None for anything else."""
    pd, pl = sys.modules.get("pandas"), sys.modules.get("polars")
    if pd and isinstance(value, pd.DataFrame | pd.Series):
        return Pandas
    if pl and isinstance(value, pl.DataFrame | pl.LazyFrame | pl.Series):
        return Polars
    return None


def any_library() -> Library:
    """A library to build a frame with, for data that did not come as one."""
    if find_spec("pandas"):
        return Pandas
    if find_spec("polars"):
        return Polars
    raise ImportError("A frame needs pandas or Polars: pip install pandas.")
