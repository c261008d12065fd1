"""`Data`: measured outputs and inputs, in one trial or several."""

import numbers
from typing import Any

import equinox as eqx
import numpy as np

from . import checks
from .calls import is_traced, replace
from .labels import Labels, sampling_interval


class Data(eqx.Module):
    """A measured record.

    Args:
        y: Outputs `(time, outputs)`, one channel `(time,)`, or a list of such trials, which may
            differ in length. NaN marks a gap.
        u: Inputs, laid out as `y`. `u[t]` is applied at the time of `y[t]`.
        dt: The time between two samples.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> train, test = sid.Data(np.zeros((300, 2)), np.ones(300), dt=0.1).split(2 / 3)
        >>> train.y.shape, test.u.shape
        ((200, 2), (100, 1))
    """

    y: Any
    u: Any
    labels: Labels = eqx.field(static=True)

    def __init__(self, y: Any, u: Any = None, *, dt: float = 1.0):
        self.y = as_signal("y", y)
        self.u = None if u is None else _match_trials(self.y, as_signal("u", u))
        self.labels = Labels(sampling_interval(dt))
        refuse_infinities(self)

    @property
    def dt(self) -> float:
        """The time between two samples."""
        return self.labels.dt

    @property
    def trials(self) -> list[tuple[Any, Any]]:
        """The `(y, u)` pair of each trial. Without inputs, `u` has width zero."""
        ys = as_list(self.y)
        us = [np.zeros((len(y), 0)) for y in ys] if self.u is None else as_list(self.u)
        return list(zip(ys, us, strict=True))

    @property
    def lengths(self) -> list[int]:
        """The number of samples in each trial."""
        return [len(y) for y in as_list(self.y)]

    @property
    def n_outputs(self) -> int:
        """The number of output channels."""
        return as_list(self.y)[0].shape[-1]

    @property
    def n_inputs(self) -> int:
        """The number of input channels."""
        return 0 if self.u is None else as_list(self.u)[0].shape[-1]

    def split(self, fraction: float) -> tuple["Data", "Data"]:
        """Cut every trial in time, with `fraction` of its samples in the first part."""
        if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
            raise ValueError(f"fraction={fraction!r} must lie between 0 and 1, such as 2 / 3.")
        # The nudge keeps 0.29 * 100 from rounding down to 28.
        cuts = [int(float(fraction) * length + 1e-9) for length in self.lengths]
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

        return replace(self, y=take(self.y), u=None if self.u is None else take(self.u))


def as_data(data: Any, name: str = "y") -> Data:
    """Accept a `Data`, or the outputs alone."""
    if isinstance(data, Data):
        return data
    # Skips the constructor's pass over the values: kernels notice infinities for free.
    return replace(object.__new__(Data), y=as_signal(name, data), u=None, labels=Labels())


def as_list(signal: Any) -> list:
    """The trials of a signal."""
    return signal if isinstance(signal, list) else [signal]


def as_signal(name: str, value: Any) -> Any:
    """Convert to one `(time, channel)` array, or to a list of them."""
    if not _holds_trials(name, value):
        return _as_trial(name, value)
    trials = [_as_trial(f"{name}[{i}]", trial) for i, trial in enumerate(value)]
    for i, trial in enumerate(trials):
        if trial.shape[1] != trials[0].shape[1]:
            raise ValueError(
                f"The trials of {name} have different channels: {trials[0].shape[1]} in trial 0 "
                f"and {trial.shape[1]} in trial {i}. Give every trial the same channels, as "
                "(time, channel), with NaN for one that was not measured."
            )
    return trials


def _holds_trials(name: str, value: Any) -> bool:
    """Tell a list of trials from an array that is written as a list of rows."""
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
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


def _as_trial(name: str, value: Any) -> Any:
    array = checks.real_array(name, value)
    if array.ndim not in (1, 2):
        remedy = f" Pass list({name}) for trials, or flatten each sample." if array.ndim else ""
        raise ValueError(f"{name} has shape {array.shape}, but arrays are (time, channel).{remedy}")
    if len(array) == 0 or (array.size == 0 and not name.startswith("u")):
        raise ValueError(f"{name} is empty: its shape is {array.shape}. Pass at least one sample.")
    return array[:, None] if array.ndim == 1 else array


def _match_trials(y: Any, u: Any) -> Any:
    ys, us = as_list(y), as_list(u)
    if len(ys) != len(us):
        raise ValueError(f"y has {len(ys)} trials and u has {len(us)}. Pass one u for each y.")
    for i, (outputs, inputs) in enumerate(zip(ys, us, strict=True)):
        if len(outputs) != len(inputs):
            where = f" in trial {i}" if len(ys) > 1 else ""
            raise ValueError(
                f"y has {len(outputs)} samples and u has {len(inputs)}{where}, but their lengths "
                "must be equal. Trim them to the same times; arrays are (time, channel)."
            )
    return us if isinstance(y, list) else us[0]


def refuse_infinities(data: Data) -> None:
    """Raise at the first infinite value that is concrete."""
    for name, signal in (("y", data.y), ("u", data.u)):
        for i, trial in enumerate(as_list(signal)):
            if trial is not None and not is_traced(trial) and np.isinf(trial).any():
                sample, channel = np.argwhere(np.isinf(trial))[0]
                where = f"{name}[{i}]" if isinstance(signal, list) else name
                raise ValueError(
                    f"{where} is infinite at sample {sample} of channel {channel}. "
                    "Replace infinities with NaN to treat them as gaps."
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
                f"Channel {empty.argmax()} of {name} holds nothing but gaps (NaN). "
                f"Drop the {empty.sum()} empty channel(s)."
            )
