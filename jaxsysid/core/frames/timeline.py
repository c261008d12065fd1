"""`Timeline`: when a trial's samples were taken, and how its index goes on."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ..labels import Name, Names
from .libraries import Column, Library, any_library

DAY = 86_400.0
MONTH = 365.2425 * DAY / 12
JITTER = 0.3  # The share of a step by which a time may miss its place.


@dataclass(frozen=True, eq=False)
class Timeline:
    """The time of each sample, and what it takes to give a frame the same kind of index."""

    times: np.ndarray  # Numbers, durations or dates. Dates with a zone are in UTC.
    name: Name | None = None
    library: Library | None = None
    zone: Any = None
    period: Any = None
    unit: str | None = None
    step: float | None = None  # In seconds for dates and durations. One row has none.

    @staticmethod
    def counting(stop: int, dt: float, start: int = 0) -> "Timeline":
        """The times of samples that came without any."""
        samples = np.arange(start, stop)
        return Timeline(samples, step=1.0) if dt == 1 else Timeline(samples * dt, "time", step=dt)

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice | np.ndarray) -> "Timeline":
        return replace(self, times=self.times[rows])

    @property
    def counts_rows(self) -> bool:
        """Whether these are mere row numbers."""
        return self.name is None and self.times.dtype.kind == "i"

    @property
    def kind(self) -> str:
        """Timelines of one kind can be compared."""
        if self.times.dtype.kind == "M":
            return "dates without a time zone" if self.zone is None else "dates with a time zone"
        return "durations" if self.times.dtype.kind == "m" else "numbers"

    @property
    def tick(self) -> float:
        """The unit of the stored times, in that of `step`."""
        if self.times.dtype.kind not in "Mm":
            return 1.0
        unit, multiple = np.datetime_data(self.times.dtype)
        return float(np.timedelta64(multiple, unit) / np.timedelta64(1, "s"))  # type: ignore[call-overload]

    def wall_clock(self, times: np.ndarray | None = None) -> np.ndarray:
        """These times, or others, as a local clock shows them."""
        times = self.times if times is None else times
        if self.zone is None or self.library is None:
            return times
        return self.library.to_wall_clock(times, self.zone)

    def keeps_wall_clock(self, step: float) -> bool:
        """Whether samples come at fixed local times, so that daylight saving stretches a step."""
        if self.zone is None or step <= 3600:
            return False
        day = round(DAY / self.tick)
        local, universal = (
            len(np.unique(times.view(np.int64) % day)) for times in (self.wall_clock(), self.times)
        )
        return local < universal or (local == universal and step > 0.9 * DAY)

    def later(self, times: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The times that lie so many steps after the given ones."""
        step = self.step or 1.0
        if times.dtype.kind not in "Mm":
            whole = times.dtype.kind == "i" and step.is_integer()
            return times + steps * (int(step) if whole else step)
        local = self.keeps_wall_clock(step)
        times = self.wall_clock(times) if local else times
        if times.dtype.kind == "M" and step % MONTH == 0:
            day = day_of_month(self.wall_clock() if local else self.times)
            times = _months_later(times, steps * round(step / MONTH), day)
        else:
            ticks = times.view(np.int64) + np.rint(steps * (step / self.tick)).astype(np.int64)
            times = ticks.view(times.dtype)
        return self.library.from_wall_clock(times, self.zone) if local and self.library else times

    def following(self, steps: int) -> "Timeline":
        """The times of the next samples."""
        return replace(self, times=self.later(self.times[-1:], np.arange(1, steps + 1)))

    def find(self, time: Any, step: float | None) -> int | None:
        """The sample that was taken at this time, give or take the jitter of a `step`."""
        after = int(np.searchsorted(self.times, time))
        near = np.arange(max(after - 1, 0), min(after + 1, len(self)))
        misses = distance(self.times[near], time)
        return int(near[misses.argmin()]) if misses.min() <= JITTER * (step or 0) else None

    def show(self, row: int) -> str:
        """One time, for a message."""
        time = self.wall_clock(self.times[[row]])[0]
        if self.times.dtype.kind == "M":
            return np.datetime_as_string(time, unit="auto").replace("T", " ")
        return f"{time / np.timedelta64(1, 's'):.12g} s" if self.kind == "durations" else f"{time}"

    def frame(self, values: Any, names: Names) -> Any:
        """A frame of `(time, channel)` values on these times."""
        times = Column(self.times, self.zone, self.period)
        return (self.library or any_library()).build(np.asarray(values), names, self.name, times)


class Timelines(tuple[Timeline | None, ...]):
    """The timeline of each trial, as a pytree that holds nothing.

    As static metadata a new start time would recompile a caller's `jit`, and as leaves dates would
    be cut to 32 bits. So a transformation leaves them behind.
    """


jax.tree_util.register_pytree_node(Timelines, lambda _: ((), None), lambda *_: Timelines())


def distance(a: Any, b: Any) -> np.ndarray:
    """How far times lie apart, in the unit of a step."""
    apart = np.abs(a - b)
    return apart / np.timedelta64(1, "s") if apart.dtype.kind == "m" else apart


def day_of_month(dates: np.ndarray) -> int:
    """The day on which monthly dates fall, with 31 for the last of each month."""
    days = dates.astype("M8[D]")
    numbers = (days - days.astype("M8[M]")).astype(int) + 1
    return 31 if np.all(numbers == _month_lengths(dates.astype("M8[M]"))) else int(numbers.max())


def is_monthly(dates: np.ndarray) -> bool:
    """Whether all the dates fall on the same day of their months."""
    return np.array_equal(_months_later(dates, np.array(0), day_of_month(dates)), dates)


def _month_lengths(months: np.ndarray) -> np.ndarray:
    return ((months + np.timedelta64(1, "M")).astype("M8[D]") - months.astype("M8[D]")).astype(int)


def _months_later(dates: np.ndarray, months: np.ndarray, day: int) -> np.ndarray:
    month = dates.astype("M8[M]") + months.astype("m8[M]")
    days = month.astype("M8[D]") + (np.minimum(day, _month_lengths(month)) - 1).astype("m8[D]")
    return days + (dates - dates.astype("M8[D]"))
