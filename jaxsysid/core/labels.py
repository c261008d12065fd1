"""What a record and its models know about time and channels, apart from the numbers."""

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .calls import is_traced

Name = str | int | float  # A frame's columns may be numbers, such as the heights on a mast.
Names = tuple[Name, ...]


@dataclass(frozen=True)
class Labels:
    """Static metadata. Kernels never see it, so a change here does not recompile them.

    It holds no start time, so that the models of two stretches of one record are the same pytree.
    """

    dt: float = 1.0
    outputs: Names | None = None
    inputs: Names | None = None
    time_unit: str | None = None
    index_step: float | None = None  # Of a time index. It is `dt`, unless the user chose that.

    @property
    def is_timed(self) -> bool:
        """The default `dt` of 1 says nothing, unless a time index gave it."""
        return bool(self.dt != 1 or self.index_step)

    @property
    def frequency_unit(self) -> str:
        """The unit of a frequency, in words."""
        span = self.time_unit or ("sample" if self.dt == 1 else "unit of time")
        return {"s": "Hz", "ms": "kHz"}.get(span, f"cycles per {span}")


NO_LABELS = Labels()


class Labelled:
    """The labels of a record or a model, as attributes."""

    labels: Labels

    @property
    def dt(self) -> float:
        """The time between two samples."""
        return self.labels.dt

    @property
    def output_names(self: Any) -> Names:
        """The names of the outputs: `y0`, `y1`, ... if none were given."""
        return self.labels.outputs or numbered("y", self.n_outputs)

    @property
    def input_names(self: Any) -> Names:
        """The names of the inputs: `u0`, `u1`, ... if none were given."""
        return self.labels.inputs or numbered("u", self.n_inputs)


def numbered(prefix: str, count: int) -> Names:
    """Names for channels that have none."""
    return tuple(f"{prefix}{i}" for i in range(count))


def relabelled(
    labels: Labels, channels: tuple[int, int], dt: Any, outputs: Any, inputs: Any, time_unit: Any
) -> Labels:
    """Check what the user chose for so many outputs and inputs, and put it over `labels`."""
    dt = labels.dt if dt is None else sampling_interval(dt)
    if time_unit is not None and not isinstance(time_unit, str):
        raise ValueError(f"time_unit={time_unit!r} must be text, such as 's'.")
    if time_unit and labels.time_unit not in (None, time_unit) and dt == labels.index_step:
        raise ValueError(
            f"time_unit={time_unit!r}, but the times give dt={dt:g} {labels.time_unit}. Pass dt "
            "in that unit as well."
        )
    return Labels(
        dt,
        as_names("output_names", outputs, channels[0]) or labels.outputs,
        as_names("input_names", inputs, channels[1]) or labels.inputs,
        time_unit or (labels.time_unit if same_step(dt, labels.dt) else None),
        labels.index_step,
    )


def sampling_interval(dt: Any) -> float:
    """Check `dt`."""
    if is_traced(dt):
        raise ValueError("dt is a traced value, but it is metadata. Make it static: pass a float.")
    if isinstance(dt, np.timedelta64) or hasattr(dt, "total_seconds"):
        raise ValueError(f"dt={dt!r} is a duration. Pass a number, such as its seconds.")
    value = np.asarray(dt).item() if np.size(dt) == 1 else dt
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"dt={dt!r} must be a positive number: the time between two samples.")
    return float(value)


def as_names(argument: str, value: Any, count: int | None = None) -> Names | None:
    """Check the names of `count` channels. No names, or no channels, give None."""
    if value is None:
        return None
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    names = tuple(value)
    if not set(map(type, names)) <= {str, int, float}:
        names = tuple(map(as_name, names))
    if count is not None and len(names) != count:
        raise ValueError(
            f"{argument} has {len(names)} names for {count} channels. Give each channel one name."
        )
    if len(set(names)) < len(names):
        raise ValueError(
            f"{argument} has the name {Counter(names).most_common(1)[0][0]!r} more than once, but "
            "channels are matched by name. Give each a name of its own."
        )
    return names or None


def as_name(label: Any) -> Name:
    """A column's label as a plain string or number, which any file can hold."""
    if isinstance(label, tuple):
        return "/".join(map(str, label))
    label = label.item() if isinstance(label, np.number) else label
    return label if type(label) in (int, float) else str(label)


def listing(names: Sequence[Name]) -> str:
    """The first few names, for a message."""
    limit = 6
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more


def positions(wanted: Names, present: Names, argument: str) -> list[int]:
    """Where each wanted channel lies among those present."""
    place = {name: i for i, name in enumerate(present)}
    if missing := [name for name in wanted if name not in place]:
        raise ValueError(
            f"{argument} is missing the channel {listing(missing)}: it has {listing(present)}. "
            "Channels are matched by name, so add or rename it; an array is matched by position."
        )
    return [place[name] for name in wanted]


def same_step(a: float, b: float) -> bool:
    """Whether two sampling intervals agree, as far as jittered clocks can."""
    return math.isclose(a, b, rel_tol=0.02)


def combined(first: Labels, second: Labels) -> Labels:
    """All that either knows, and the first where they differ."""
    timing = first if first.is_timed else second
    return Labels(
        timing.dt,
        first.outputs or second.outputs,
        first.inputs or second.inputs,
        timing.time_unit
        or (first.time_unit or second.time_unit if first.dt == second.dt else None),
        timing.index_step or second.index_step,
    )


def refuse_other_sampling(labels: Labels, like: Labels, argument: str) -> None:
    """Raise if data is known to be sampled at another rate than the model or record `like`."""
    known = labels.is_timed and like.is_timed
    steps = labels.index_step, like.index_step
    if not known or same_step(labels.dt, like.dt) or (all(steps) and same_step(*steps)):  # type: ignore[arg-type]
        return
    raise ValueError(
        f"{argument} is sampled at dt={labels.dt:g}, but dt={like.dt:g} is needed: a discrete "
        "model holds at one rate only. Resample it, or if only the unit of time differs, pass "
        f"Data(..., dt={like.dt:g})."
    )
