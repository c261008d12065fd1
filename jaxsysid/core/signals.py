"""Arrays, frames and lists of either, read as trials of `(time, channel)` on even steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import checks
from .frames.grid import even_grid, lacks_time
from .frames.libraries import library_of
from .frames.reading import Signal, has_column, read_frame
from .frames.timeline import Timeline, Timelines, distance
from .labels import NO_LABELS, Labels, Names, listing, same_step

_NO_TIMES = Timelines([None])


class Reading(NamedTuple):
    """The fields of a `Data`."""

    y: Any
    u: Any
    labels: Labels
    timelines: Timelines


def read_record(
    name: str,
    y: Any,
    u: Any = None,
    outputs: Names | None = None,
    inputs: Names | None = None,
    time: Any = None,
) -> Reading:
    """Read outputs and inputs. From frames, take the named columns; `y` may hold both kinds."""
    if u is None and type(y) is np.ndarray:  # It has no names or times to look for.
        return Reading(_as_trial(name, checks.real_array(name, y)), None, NO_LABELS, _NO_TIMES)
    together = u is None and inputs and set(inputs).isdisjoint(outputs or ())
    wanted = outputs + inputs if together and outputs and inputs else outputs
    ys, listed = _read_trials(name, y, wanted, time)
    us = None if u is None else _read_trials("u", u, inputs, time, optional_time=True)[0]
    if together and inputs and ys[0].names:
        rest = outputs or tuple(column for column in ys[0].names if column not in inputs)
        ys, us = ([trial.select(names, name) for trial in ys] for names in (rest, inputs))
    if us is not None and len(ys) != len(us):
        raise ValueError(f"y has {len(ys)} trials and u has {len(us)}. Pass one u for each y.")

    indices = [f"[{i}]" if listed else "" for i in range(len(ys))]
    if us is None:
        ys = [_on_grid(trial, name + i) for trial, i in zip(ys, indices, strict=True)]
    else:
        ys, us = map(list, zip(*map(_aligned, ys, us, [name] * len(ys), indices), strict=True))
    timelines = Timelines(trial.stamps for trial in ys)
    labels = _labels(name, timelines, ys[0].names, us[0].names if us else None)

    def values(trials: list[Signal]) -> Any:
        return [trial.values for trial in trials] if listed else trials[0].values

    return Reading(values(ys), us and values(us), labels, timelines)


def _read_trials(
    name: str, value: Any, wanted: Names | None, time: Any, optional_time: bool = False
) -> tuple[list[Signal], bool]:
    """The trials, all with the channels of the first, and whether they came as a list."""

    def read(name: str, value: Any) -> Signal:
        if not (library := library_of(value)):
            return Signal(_as_trial(name, checks.real_array(name, value)))
        absent = optional_time and time and not has_column(library, value, time)
        signal = read_frame(library, value, name, wanted, None if absent else time)
        return signal._replace(values=_as_trial(name, signal.values))

    if not _holds_trials(name, value):
        return [read(name, value)], False
    trials = [read(f"{name}[{i}]", trial) for i, trial in enumerate(value)]
    fullest = max((trial.names for trial in trials if trial.names), key=len, default=None)
    if fullest:
        trials = [trial.select(fullest, f"{name}[{i}]") for i, trial in enumerate(trials)]
        trials = [trial._replace(names=fullest) for trial in trials]
    widths = [trial.values.shape[1] for trial in trials]
    for i, width in enumerate(widths):
        if width != widths[0]:
            raise ValueError(
                f"The trials of {name} have different channels: {widths[0]} in trial 0 and {width} "
                f"in trial {i}. Give every trial the same channels, as (time, channel), with NaN "
                "for one that was not measured."
            )
    return trials, True


def _holds_trials(name: str, value: Any) -> bool:
    """Tell a list of trials from an array that is written as a list of rows."""
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    if library_of(first):
        return True
    if isinstance(first, list | tuple):
        return bool(first) and (isinstance(first[0], list | tuple) or np.ndim(first[0]) > 0)
    if np.ndim(first) != 1:
        return np.ndim(first) > 1
    if len(value) <= len(first) or any(np.shape(x) != np.shape(first) for x in value):
        return True
    if len(first) < 8:  # Too short to be trials.
        return False
    raise ValueError(
        f"{name} is a list of {len(value)} arrays of length {len(first)}, which could be samples "
        f"or trials. Pass np.stack({name}) for samples, or [x[:, None] for x in {name}] for trials."
    )


def _as_trial(name: str, array: Any) -> Any:
    if array.ndim not in (1, 2):
        remedy = f" Pass list({name}) for trials, or flatten each sample." if array.ndim else ""
        raise ValueError(f"{name} has shape {array.shape}, but arrays are (time, channel).{remedy}")
    if len(array) == 0 or (array.size == 0 and not name.startswith("u")):
        raise ValueError(f"{name} is empty: its shape is {array.shape}. Pass at least one sample.")
    return array[:, None] if array.ndim == 1 else array


def _on_grid(signal: Signal, name: str) -> Signal:
    return signal if signal.stamps is None else _on_one_grid([signal], signal.stamps, name)[0]


def _on_one_grid(signals: list[Signal], stamps: Timeline | None, name: str) -> list[Signal]:
    """Move the rows to their places among even steps, with NaN between them."""
    if stamps is None:
        return signals
    timeline, rows = even_grid(stamps, sum(s.values.shape[1] for s in signals), name)
    if rows is None:
        return [signal._replace(stamps=timeline) for signal in signals]
    untimed = np.flatnonzero(lacks_time(stamps))
    moved = []
    for values, names, _ in signals:
        if isinstance(values, jax.Array):
            values = jnp.where(rows[:, None] < 0, jnp.nan, values[rows])
        else:
            if (measured := untimed[~np.isnan(values[untimed]).all(1)]).size or not rows.size:
                raise ValueError(
                    f"Row {(measured if measured.size else untimed)[0]} of {name} has no time in "
                    f"{'its index' if stamps.name is None else listing([stamps.name])}. Fill that "
                    "in, or drop the row."
                )
            # Frames lie column by column, and gathering along the columns is the quicker way.
            values = values.T.take(rows, axis=1).T if values.flags.f_contiguous else values[rows]
            values[rows < 0] = np.nan
        moved.append(Signal(values, names, timeline))
    return moved


def _aligned(y: Signal, u: Signal, name: str, index: str) -> list[Signal]:
    """Outputs and inputs at the same times: by time if both tell it, and else row by row."""
    better = max(y.stamps, u.stamps, key=_how_telling)
    by_row = _how_telling(y.stamps) != _how_telling(u.stamps) or _same_times(y.stamps, u.stamps)
    if by_row and len(y.values) == len(u.values):
        return _on_one_grid([y, u], better, name + index)

    by_row = by_row or (_is_plain_count(y.stamps) and _is_plain_count(u.stamps))
    y, u = _on_grid(y, name + index), _on_grid(u, "u" + index)
    if not by_row and y.stamps is not None and u.stamps is not None:
        spans = _overlap(y.stamps, u.stamps, name + index, "u" + index)
        stamps = y.stamps[spans[0]]
        return [Signal(s.values[at], s.names, stamps) for s, at in zip((y, u), spans, strict=True)]
    if len(y.values) != len(u.values):
        raise ValueError(
            f"y has {len(y.values)} samples and u has {len(u.values)}"
            f"{index and f' in trial {index[1:-1]}'}, but their lengths must be equal. Trim them "
            "to the same times; arrays are (time, channel)."
        )
    return [y._replace(stamps=max(y.stamps, u.stamps, key=_how_telling)), u]


def _how_telling(stamps: Timeline | None) -> int:
    return 0 if stamps is None else 1 if stamps.counts_rows else 2


def _same_times(a: Timeline | None, b: Timeline | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.kind == b.kind and np.array_equal(a.times, b.times)


def _is_plain_count(stamps: Timeline | None) -> bool:
    """Row numbers from zero say nothing about which rows belong together."""
    if stamps is None or not stamps.counts_rows:
        return False
    return np.array_equal(stamps.times, np.arange(len(stamps)))


def refuse_other_clock(a: Timeline, b: Timeline, first: str, second: str) -> None:
    """Raise unless two timelines have the same kind of time, and the same step."""
    if a.kind != b.kind:
        raise ValueError(
            f"The times of {first} are {a.kind}, and those of {second} are {b.kind}, so they "
            "cannot be compared. Give both the same kind of time."
        )
    _refuse_other_step(a, b, first, second)


def _refuse_other_step(a: Timeline, b: Timeline, first: str, second: str) -> None:
    if a.step and b.step and not same_step(a.step, b.step):
        raise ValueError(
            f"{first} has a step of {a.step:g} and {second} one of {b.step:g}, but a model has one "
            "sampling rate. Resample them to the same step."
        )


def _overlap(y: Timeline, u: Timeline, first: str, second: str) -> tuple[slice, slice]:
    """The samples of each that lie at the same times."""
    refuse_other_clock(y, u, first, second)
    start, step = max(y.times[0], u.times[0]), y.step or u.step
    i, j = y.find(start, step), u.find(start, step)
    if i is not None and j is not None:
        length = min(len(y) - i, len(u) - j)
        spans = slice(i, i + length), slice(j, j + length)
        if distance(y.times[spans[0]], u.times[spans[1]]).max() <= (step or 0) / 2:
            return spans
    raise ValueError(
        f"{first} runs from {y.show(0)} to {y.show(-1)} and {second} from {u.show(0)} to "
        f"{u.show(-1)}, and their samples do not fall at the same times. Resample one to the "
        "times of the other, or pair the rows as they come with Data(..., time=False)."
    )


def _labels(name: str, timelines: Timelines, outputs: Names | None, inputs: Names | None) -> Labels:
    """The names, and the step that all the trials share."""
    timed = {i: t for i, t in enumerate(timelines) if t is not None and t.step}
    # A step of 1 in bare numbers is a count, and tells nothing of the time.
    timed = {i: t for i, t in timed.items() if t.step != 1 or t.unit}
    if not timed:
        return Labels(1.0, outputs, inputs)
    i = max(timed, key=lambda i: len(timed[i]))
    for j, timeline in timed.items():
        _refuse_other_step(timed[i], timeline, f"{name}[{i}]", f"{name}[{j}]")
    return Labels(timed[i].step or 1.0, outputs, inputs, timed[i].unit, timed[i].step)
