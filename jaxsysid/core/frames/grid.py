"""From the times in a frame to even steps, with gaps where rows were dropped."""

from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from .timeline import DAY, JITTER, MONTH, Timeline, is_monthly

_RUN = 32  # Over this many rows, jitter averages out and a change of rate does not.
_DRIFT = 0.03
_MAX_VALUES = 2**22  # Gaps may swell a record to this, or else to ten times its size.


class Grid(NamedTuple):
    """Even steps, and the row of the frame at each: -1 at a gap, or None if nothing moves."""

    timeline: Timeline
    rows: np.ndarray | None


def even_grid(stamps: Timeline, channels: int, argument: str) -> Grid:
    """Find the step of these times, and the place of each. Rows without a time are left out."""
    timed = ~lacks_time(stamps)
    rows = None if timed.all() else np.flatnonzero(timed)
    stamps = stamps if rows is None else stamps[rows]
    if len(stamps) < 2:
        return Grid(stamps, rows)

    times = Times(stamps, rows, argument)
    ticks, tick = times.on_calendar()
    counts, step = times.count_steps(ticks, tick)
    timeline = replace(stamps, step=step)
    if counts is None:
        return Grid(timeline, rows)

    if counts.sum() > max(10 * len(stamps), _MAX_VALUES // max(channels, 4)):
        row = int(counts.argmax()) + 1
        raise ValueError(
            f"{argument} skips {counts.max() - 1:,.0f} steps of {step:g} before {times.row(row)}, "
            "so it would be nearly all gaps. Mend that time if it is wrong, or pass the "
            "unbroken stretches as a list of trials."
        )
    places = np.concatenate([[0], np.cumsum(counts.astype(np.int64))])
    source = np.full(places[-1] + 1, -1)
    source[places] = np.arange(len(places)) if rows is None else rows
    gaps = np.flatnonzero(source < 0)
    before = np.searchsorted(places, gaps) - 1
    filling = timeline.later(stamps.times[before], gaps - places[before])
    filled = np.empty(len(source), filling.dtype)
    filled[places], filled[gaps] = stamps.times, filling
    return Grid(replace(timeline, times=filled), source)


def lacks_time(stamps: Timeline) -> np.ndarray:
    """Which rows have no time."""
    return ~np.isfinite(stamps.times)


class Times(NamedTuple):
    """The times of a frame, with what a message needs to point at one."""

    stamps: Timeline
    rows: np.ndarray | None
    argument: str

    def on_calendar(self) -> tuple[np.ndarray, float]:
        """The differences on the clock or calendar that makes them even, and its unit."""
        stamps, tick = self.stamps, self.stamps.tick
        ticks = np.diff(stamps.times if stamps.kind == "numbers" else stamps.times.view(np.int64))
        shortest = ticks.min() * tick
        if shortest <= 0:
            self._refuse_disorder(ticks)
        if stamps.times.dtype.kind != "M" or shortest <= 3600:
            return ticks, tick
        dates = stamps.wall_clock() if stamps.keeps_wall_clock(shortest) else stamps.times
        if shortest > 27 * DAY and is_monthly(dates):
            return np.diff(dates.astype("M8[M]").view(np.int64)), MONTH
        return np.diff(dates.view(np.int64)), tick

    def count_steps(self, ticks: np.ndarray, tick: float) -> tuple[np.ndarray | None, float]:
        """The steps from each row to the next, or None if always one, and their length."""
        low, high = ticks.min(), ticks.max()
        if high - low <= 1e-6 * low:
            error = (high - low) / len(ticks) + self._rounding(ticks)
            return None, self._rounded(ticks.mean() * tick, error * tick)

        # Not the very shortest step, or one stray row would make half of the record gaps.
        some = ticks[:: len(ticks) // 4096 + 1]
        short = np.partition(some, len(some) // 10)[len(some) // 10]
        step = ticks[(ticks > 0.6 * short) & (ticks < 1.55 * short)].mean()
        counts = np.maximum(np.rint(ticks / step), 1)
        step = ticks.sum() / counts.sum()
        misses = ticks - counts * step
        if np.abs(misses).max() > JITTER * step:
            self._refuse_uneven(int(np.argmax(np.abs(misses) > JITTER * step)) + 1, ticks, tick)
        offsets = np.cumsum(misses)
        drifts = np.abs(offsets[_RUN:] - offsets[:-_RUN])
        if drifts.size and drifts.max() > (JITTER + _DRIFT * _RUN) * step:
            self._refuse_uneven(int(drifts.argmax()) + _RUN // 2, ticks, tick)
        error = 2 * np.ptp(offsets) / counts.sum() + self._rounding(ticks)
        return counts if counts.max() > 1 else None, self._rounded(step * tick, error * tick)

    def _rounding(self, ticks: np.ndarray) -> float:
        """How far floating-point times can move the mean step."""
        times = self.stamps.times
        spacing = np.spacing(np.abs(times[[0, -1]]).max()) if times.dtype.kind == "f" else 0
        return 2 * float(spacing) / len(ticks)

    def _rounded(self, step: float, error: float) -> float:
        """The roundest step within the error, so that two records of one logger share a `dt`."""
        units = [] if self.stamps.kind == "numbers" else [MONTH, DAY, 3600.0, 60.0]
        candidates = [round(step / unit) * unit for unit in units]
        for digits in range(12):
            rounded = [float(f"{step:.{digits}e}")]
            rounded += [1 / float(f"{1 / step:.{digits}e}")] if step < 1 else []  # A round rate.
            candidates += sorted(rounded, key=lambda candidate: abs(candidate - step))
        error = min(error, 0.01 * step) + 1e-13 * step
        return float(next((c for c in candidates if abs(c - step) <= error), step))

    def row(self, i: int) -> str:
        return f"row {i if self.rows is None else self.rows[i]} ({self.stamps.show(i)})"

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        name = self.stamps.name
        source = "index" if name is None else f"time column {name!r}"
        raise ValueError(
            f"The {source} of {self.argument} {problem}. {remedy} To take the rows as they come, "
            "pass Data(..., time=False)."
        )

    def _refuse_disorder(self, ticks: np.ndarray) -> NoReturn:
        i = int(np.argmax(ticks <= 0)) + 1
        earlier = np.flatnonzero(self.stamps.times[:i] == self.stamps.times[i])
        if earlier.size:
            problem = f"has a duplicate: {self.row(i)} repeats {self.row(int(earlier[0]))}"
            remedy = "Drop or average repeated rows, or pass separate runs as a list of trials."
        else:
            problem = f"is not sorted: {self.row(i)} comes after {self.row(i - 1)}"
            remedy = "Sort the rows by time, or pass separate runs as a list of trials."
        if self.stamps.kind.endswith("without a time zone") and (
            -ticks[i - 1] * self.stamps.tick < 3600
        ):
            remedy += " If daylight saving ends there, give the times their time zone."
        self._refuse(problem, remedy)

    def _refuse_uneven(self, i: int, ticks: np.ndarray, tick: float) -> NoReturn:
        unit = f" {self.stamps.unit}" if self.stamps.unit else ""
        self._refuse(
            f"is irregular: {self.row(i)} comes {ticks[i - 1] * tick:g}{unit} after the row "
            f"before, but the steps run from {ticks.min() * tick:g} to {ticks.max() * tick:g}"
            f"{unit}, with a median of {np.median(ticks) * tick:g}",
            "A model needs even steps: resample the frame, or pass its even stretches as a list of "
            "trials.",
        )
