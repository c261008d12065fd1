"""`Clock`: where a streamed record has got to in time, and the place of the rows that come next."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from ..core.calls import is_traced
from ..core.frames.grid import Times
from ..core.frames.timeline import JITTER, Timeline

SETTLED = 32  # So many rows show the step, whatever their jitter and their gaps.
_OUTAGE = 16  # After so many steps a logger may come back out of phase.
_LAYOUT = np.dtype(
    [
        ("times", "<i8", SETTLED),
        ("count", "<i8"),
        ("since", "<i8"),
        ("step", "<f8"),
        ("dtype", "S16"),
        ("kind", "S32"),
        ("column", "S32"),
    ]
)


class Clock(NamedTuple):
    """The latest times of a record, and its step."""

    times: np.ndarray = np.empty(0)
    kind: str = ""
    step: float | None = None
    since: int = 0  # The samples without a time that came after the latest one.
    column: str | None = None

    def to_bytes(self) -> UInt8[np.ndarray, " bytes"]:
        """The clock as one leaf: new times recompile nothing, and 32-bit JAX cuts no digits."""
        times = self.times.astype(float) if self.times.dtype.kind == "f" else self.times
        ticks = np.zeros(SETTLED, np.int64)
        ticks[: len(times)] = times.view(np.int64)
        column = (self.column or "").encode()
        text = times.dtype.str, self.kind, column if len(column) <= 32 else b""
        fields = ticks, len(times), self.since, self.step or 0, *text
        return np.array([fields], _LAYOUT).view(np.uint8)

    @staticmethod
    def from_bytes(leaf: Any) -> "Clock":
        """Undo `to_bytes`. A traced clock cannot be read, so it starts anew."""
        if is_traced(leaf):
            return Clock()
        ticks, count, since, step, *text = np.array(leaf).view(_LAYOUT)[0].item()
        dtype, kind, column = (x.decode() for x in text)
        return Clock(ticks[:count].view(dtype), kind, step or None, since, column or None)

    def passing(self, samples: int) -> "Clock":
        """The clock after so many samples that came without times."""
        return self._replace(since=self.since + samples) if len(self.times) else self

    def follow(self, stamps: Timeline, name: str) -> tuple["Clock", np.ndarray, float | None]:
        """The clock after these rows, the samples skipped before each row, and their step."""
        if stamps.counts_rows:
            # Row numbers may start again in each chunk, so they say nothing about the border.
            timed = len(self.times) > 0
            counts, step = _steps(stamps, None if timed else self.step, name)
            clock = self.passing(int(counts.sum()) + 1) if timed else Clock(step=step)
            return clock, np.r_[0, counts - 1], step

        known = len(self.times)
        if known:
            self._refuse_other_times(stamps, name)
            stamps = dataclasses.replace(stamps, times=np.concatenate([self.times, stamps.times]))
        settled = known == SETTLED or (known > 1 and self.since > 0)
        if self.since and not settled:
            return Clock().follow(stamps[known:], name)
        counts, step = _steps(stamps, self.step if settled else None, name, known)
        if known and self.step and step and self.step > 1.5 * step:
            raise ValueError(
                f"{name} shows a step of {step:g}, but the {known} rows before it were read on one "
                f"of {self.step:g}. Start again with a first chunk that is long enough to show "
                "the step."
            )
        skipped = counts[known - 1 :] - 1 if known else np.r_[0, counts - 1]
        skipped[0] -= self.since
        if skipped[0] < 0:
            raise ValueError(
                f"{name} starts at {stamps.show(known)}, but {self.since:,} samples without times "
                f"have come since {stamps.show(known - 1)}. Drop the rows that were passed already."
            )
        column = stamps.name if isinstance(stamps.name, str) else None
        return Clock(stamps.times[-SETTLED:], stamps.kind, step, 0, column), skipped, step

    def _refuse_other_times(self, stamps: Timeline, name: str) -> None:
        if stamps.kind != self.kind:
            raise ValueError(
                f"The times of {name} are {stamps.kind}, but those before it were {self.kind}. "
                "Give every chunk the same kind of time."
            )
        if stamps.times[0] <= self.times[-1]:
            last = dataclasses.replace(stamps, times=self.times).show(-1)
            raise ValueError(
                f"{name} starts at {stamps.show(0)}, but the record has already reached {last}. "
                "Pass chunks in the order of time and without overlap, or use merge for a "
                "separate run."
            )


def _steps(
    stamps: Timeline, step: float | None, name: str, known: int = 0
) -> tuple[np.ndarray, float | None]:
    """The steps from each row to the next, and their length, which is found if it is not given.

    The first `known` rows are of earlier chunks. No gap is filled, so none costs memory.
    """
    if len(stamps) < 2:
        return np.empty(0, np.int64), step
    times = Times(stamps, np.arange(-known, len(stamps) - known), name)
    ticks, tick = times.on_calendar()
    if step is None:
        counts, step = times.count_steps(ticks, tick)
        return (np.ones(len(ticks)) if counts is None else counts).astype(np.int64), step

    spans = ticks * (tick / step)
    counts = np.maximum(np.rint(spans), 1)
    misses = np.where(counts < _OUTAGE, spans - counts, 0)
    new = slice(max(known - 1, 0), None)
    # Over many rows jitter averages out, and not all of them follow a dropped one.
    slower = len(counts[known:]) >= SETTLED and counts[known:].min() > 1
    drifts = len(counts) >= SETTLED and abs(misses.mean()) > 0.05
    uneven = np.abs(misses[new]) > JITTER * 1.05  # The step is itself an estimate.
    if slower or drifts or uneven.any():
        i = new.start + int(uneven.argmax() if uneven.any() else len(spans[new]) - 1)
        raise ValueError(
            f"In {name}, {times.row(i + 1)} comes {spans[i] * step:g} after the row before, but "
            f"the record so far has a step of {step:g}, and a model has one sampling rate. "
            "Resample it; or if the first chunk was too short to show the step, make that longer."
        )
    return counts.astype(np.int64), step
