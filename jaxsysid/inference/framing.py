"""`to_frame`: results on the index of the record that they came from."""

from typing import Any

import numpy as np

from ..core.data import Data, as_data
from ..core.frames.timeline import Timeline
from ..core.labels import as_names, numbered
from ..core.model import Model


def timelines(data: Data) -> list[Timeline]:
    """The times of each trial. Those that came as arrays count from zero."""
    return [
        times or Timeline.counting(length, data.dt)
        for times, length in zip(data.timelines, data.lengths, strict=True)
    ]


def to_frame(values: Any, data: Any, names: Any = None) -> Any:
    """Put values that have one row a sample of `data` into a frame on the data's index.

    The frame is of the library that `data` came in, and has a row at each gap too.

    Args:
        values: `(time, channel)`, such as a simulation or smoothed outputs, or a list of trials.
        data: The record: a frame, a `Data`, or a list of trials.
        names: The columns. By default those of the outputs, or `x0`, `x1`, ... if there are not as
            many. Pass a model to take those of its outputs.

    Example:
        >>> import jaxsysid as sid
        >>> sid.to_frame([0.5, 1.5], sid.Data([0, 2], dt=0.1, output_names="level"))
        ... # doctest: +NORMALIZE_WHITESPACE
              level
        time
        0.0     0.5
        0.1     1.5
    """
    model = names if isinstance(names, Model) else None
    data = as_data(data, "data", like=model.labels if model else None)
    trials = [np.asarray(x) for x in (values if isinstance(data.y, list) else [values])]
    if [x.shape[:1] for x in trials] != [(n,) for n in data.lengths] or trials[0].ndim > 2:
        raise ValueError(
            f"values has shape {trials[0].shape}, but data has {data.lengths[0]} samples, gaps "
            f"included, in the first of {len(data.lengths)} trial(s). Pass one row for each."
        )
    trials = [x.reshape(len(x), -1) for x in trials]
    width = trials[0].shape[1]
    if names is None or model:
        names = data.output_names if width == data.n_outputs else numbered("x", width)
    names = as_names("names", names, width) or ()
    frames = [times.frame(x, names) for times, x in zip(timelines(data), trials, strict=True)]
    return frames if isinstance(data.y, list) else frames[0]
