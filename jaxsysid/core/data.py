"""`Data`: measured outputs and inputs, in one trial or several."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from . import checks, printing
from .calls import is_traced, replace
from .frames.reading import Signal
from .frames.timeline import Timeline, Timelines
from .labels import Labelled, Labels, Names, as_names, refuse_other_sampling, relabelled
from .signals import read_record


class Data(printing.Printable, Labelled):
    """A measured record.

    pandas and Polars frames and series bring their channels' names and their times. The times
    give `dt`, in seconds for dates, turn dropped rows into gaps, and align `u` with `y`.

    Args:
        y: Outputs `(time, outputs)`, one channel `(time,)`, or a list of such trials, which may
            differ in length. NaN marks a gap.
        u: Inputs, laid out as `y`. `u[t]` is applied at the time of `y[t]`.
        dt: The time between two samples. By default it is that of a frame's times, or else 1.
        output_names: Names for the channels of an array, or the columns to take from a frame.
        input_names: The same for `u`. Without `u`, these columns of the frame `y` are the inputs.
        time: The column of a frame that holds the times, if it is not found by itself. False
            takes the rows as they come.
        time_unit: The unit of `dt`, such as `"s"`, for printouts and plots.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> train, test = sid.Data(np.zeros((300, 2)), np.ones(300), dt=0.1).split(2 / 3)
        >>> train.y.shape, test.u.shape
        ((200, 2), (100, 1))
    """

    y: Any
    u: Any
    labels: Labels = eqx.field(static=True)
    _timelines: Timelines = Timelines()

    def __init__(
        self,
        y: Any,
        u: Any = None,
        *,
        dt: float | None = None,
        output_names: Any = None,
        input_names: Any = None,
        time: Any = None,
        time_unit: str | None = None,
    ):
        outputs = as_names("output_names", output_names)
        inputs = as_names("input_names", input_names)
        self.y, self.u, labels, self._timelines = read_record("y", y, u, outputs, inputs, time)
        shape = self.n_outputs, self.n_inputs
        self.labels = relabelled(labels, shape, dt, outputs, inputs, time_unit)
        refuse_infinities(self)

    @property
    def trials(self) -> list[tuple[Any, Any]]:
        """The `(y, u)` pair of each trial. Without inputs, `u` has width zero."""
        ys = as_list(self.y)
        us = [np.zeros((len(y), 0)) for y in ys] if self.u is None else as_list(self.u)
        return list(zip(ys, us, strict=True))

    @property
    def lengths(self) -> list[int]:
        """The number of samples in each trial."""
        return [y.shape[0] for y in as_list(self.y)]

    @property
    def n_outputs(self) -> int:
        """The number of output channels."""
        return as_list(self.y)[0].shape[-1]

    @property
    def n_inputs(self) -> int:
        """The number of input channels."""
        return 0 if self.u is None else as_list(self.u)[0].shape[-1]

    @property
    def timelines(self) -> list[Timeline | None]:
        """The times of each trial that came as a frame. They do not cross `jit` or `vmap`."""
        lengths = self.lengths
        if len(self._timelines) != len(lengths):
            return [None] * len(lengths)
        pairs = zip(self._timelines, lengths, strict=True)
        return [times if times and len(times) == length else None for times, length in pairs]

    def split(self, fraction: float) -> tuple["Data", "Data"]:
        """Cut every trial in time, with `fraction` of its samples in the first part."""
        fraction = checks.fraction("fraction", fraction, "2 / 3")
        # The nudge keeps 0.29 * 100 from rounding down to 28.
        cuts = [int(fraction * length + 1e-9) for length in self.lengths]
        if any(not 0 < cut < length for cut, length in zip(cuts, self.lengths, strict=True)):
            raise ValueError(
                f"fraction={fraction:g} leaves one part of a trial of {min(self.lengths)} samples "
                "empty. Choose a fraction nearer to one half, or drop the shortest trials."
            )
        return self._take([slice(c) for c in cuts]), self._take([slice(c, None) for c in cuts])

    def _take(self, spans: list[slice]) -> "Data":
        def take(signal: Any) -> Any:
            parts = [x[span] for x, span in zip(as_list(signal), spans, strict=True)]
            return parts if isinstance(signal, list) else parts[0]

        timelines = Timelines(t and t[span] for t, span in zip(self.timelines, spans, strict=True))
        u = None if self.u is None else take(self.u)
        return replace(self, y=take(self.y), u=u, _timelines=timelines)

    def _facts(self) -> dict[str, Any]:
        ys = as_list(self.y)
        facts: dict[str, Any] = {"batch": ys[0].shape[:-2]} if ys[0].ndim > 2 else {}
        lengths = [y.shape[-2] for y in ys]
        facts["samples"] = sum(lengths)
        if isinstance(self.y, list):
            facts["trials"] = f"{len(ys):,}, of {min(lengths):,} to {max(lengths):,} samples"
        elif times := self.timelines[0]:
            facts["rows" if times.counts_rows else "times"] = f"{times.show(0)} to {times.show(-1)}"
        facts |= printing.channels_and_dt(self)
        arrays = ys + ([] if self.u is None else as_list(self.u))
        if all(map(printing.is_concrete, arrays)):
            gaps, values = sum(int(np.isnan(x).sum()) for x in arrays), sum(x.size for x in arrays)
            facts["gaps"] = f"{gaps:,} of {values:,} values" if gaps else "none"
        return facts


def as_data(data: Any, name: str = "y", like: Labels | None = None) -> Data:
    """Accept a `Data`, or the outputs alone.

    `like` holds the labels of a model or of earlier data. Named channels are then taken by name,
    inputs too if one frame holds both, and another sampling rate is refused.
    """
    if isinstance(data, Labelled) and not isinstance(data, Data):
        raise ValueError(
            f"{name} is a {type(data).__name__}, but this needs the record itself. Pass that."
        )
    if isinstance(data, Iterator):
        raise ValueError(
            f"{name} is an iterator, but this needs the whole record. Join its chunks, or sum them "
            "with moments for a closed-form fit."
        )
    if isinstance(data, tuple) and len(data) == 2 and name != "u" and _could_be_y_and_u(*data):
        raise ValueError(
            f"{name} is a pair, which could be two trials or outputs and inputs. Pass a list for "
            "trials, or Data(y, u)."
        )
    outputs, inputs = (like.outputs, like.inputs) if like else (None, None)
    if not isinstance(data, Data):
        # Skips the constructor's pass over the values: kernels notice infinities for free.
        y, u, labels, timelines = read_record(name, data, None, outputs, inputs)
        data = replace(object.__new__(Data), y=y, u=u, labels=labels, _timelines=timelines)
    elif like:
        data = _with_channels(data, outputs, inputs, name)
    if like:
        refuse_other_sampling(data.labels, like, name)
    return data


def concrete_data(data: Any, if_traced: str) -> Data:
    """`as_data` with its values checked, for a call that chooses a shape from them."""
    data = as_data(data)
    if any(map(is_traced, jax.tree.leaves(data))):
        raise ValueError(if_traced)
    refuse_infinities(data)
    refuse_empty_channels(data)
    return data


def _could_be_y_and_u(a: Any, b: Any) -> bool:
    return all(getattr(x, "ndim", 0) for x in (a, b)) and len(a) == len(b)


def _with_channels(data: Data, outputs: Names | None, inputs: Names | None, name: str) -> Data:
    """Put the channels in the order of these names, wherever both sides have names."""

    def take(signal: Any, names: Names | None, wanted: Names | None) -> tuple[Any, Names | None]:
        trials = [Signal(x, names).select(wanted, name) for x in as_list(signal)]
        values = [trial.values for trial in trials]
        return values if isinstance(signal, list) else values[0], trials[0].names

    labels = data.labels
    together = (
        data.u is None and labels.outputs and inputs and set(inputs).isdisjoint(outputs or ())
    )
    u, inputs = take(*((data.y, labels.outputs) if together else (data.u, labels.inputs)), inputs)
    y, outputs = take(data.y, labels.outputs, outputs)
    labels = dataclasses.replace(labels, outputs=outputs, inputs=inputs)
    return replace(data, y=y, u=u, labels=labels)


def as_list(signal: Any) -> list:
    """The trials of a signal."""
    return signal if isinstance(signal, list) else [signal]


def _channel(data: Data, signal: str, index: int) -> str:
    names = data.labels.outputs if signal == "y" else data.labels.inputs
    return repr(names[index]) if names else str(index)


def refuse_infinities(data: Data) -> None:
    """Raise at the first infinite value that is concrete."""
    for name, signal in (("y", data.y), ("u", data.u)):
        for i, trial in enumerate(as_list(signal)):
            if trial is not None and not is_traced(trial) and np.isinf(trial).any():
                sample, channel = np.argwhere(np.isinf(trial))[0]
                where = f"{name}[{i}]" if isinstance(signal, list) else name
                raise ValueError(
                    f"{where} is infinite at sample {sample} of channel "
                    f"{_channel(data, name, int(channel))}. Replace infinities with NaN to treat "
                    "them as gaps."
                )


def refuse_empty_channels(data: Data, *, some_outputs_suffice: bool = False) -> None:
    """Raise if a concrete channel was never measured."""
    for name, signal in (("y", data.y), ("u", data.u)):
        if signal is None or any(map(is_traced, as_list(signal))):
            continue
        empty = np.all([np.isnan(trial).all(0) for trial in as_list(signal)], axis=0)
        if empty.any() and empty.all():
            raise ValueError(f"{name} holds nothing but gaps (NaN). Pass measured values.")
        if empty.any() and not (some_outputs_suffice and name == "y"):
            raise ValueError(
                f"Channel {_channel(data, name, empty.argmax())} of {name} holds nothing but gaps "
                f"(NaN). Drop the {empty.sum()} empty channel(s)."
            )
