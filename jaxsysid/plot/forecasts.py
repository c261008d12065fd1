"""A forecast with its band, beside the truth."""

from statistics import NormalDist
from typing import Any

import numpy as np

from ..core import checks
from ..core.data import Data, as_data
from ..core.frames.timeline import Timeline
from ..core.labels import Labels
from ..inference.forecast import Forecast
from .canvas import BAND, choose, matplotlib, panels, text, time_label, values, whole_ticks


def forecast(
    ahead: Forecast,
    truth: Any = None,
    *,
    history: Any = None,
    outputs: Any = None,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """Draw a forecast and its band, one panel an output, or all of them on a single `ax`.

    Args:
        ahead: What `jaxsysid.forecast` gave for one trial.
        truth: What was measured. A frame is matched by name and time, and an array from its start.
        history: The record before the forecast, whose end is drawn too.
        outputs: The outputs to draw; by default the first six.
        level: The probability within the band.
        ax: One axes, or one for each output.

    Example:
        >>> import jaxsysid as sid
        >>> model = sid.StateSpace(A=[[0.5]], C=[[1.0]], Q=[[1.0]], output_names=["level"])
        >>> sid.plot.forecast(sid.forecast(model, [0.3, 2.0], 3), [1.2, 0.1, 0.4]).get_ylabel()
        'level'
    """
    mean, std = (values(ahead, name, 2, "forecast, for one trial,") for name in ("mean", "std"))
    level = checks.fraction("level", level, "0.95")
    reach = NormalDist().inv_cdf((1 + level) / 2) * std
    chosen = choose("outputs", outputs, ahead.output_names, 6)
    coming = ahead.timeline
    first, measured = _measured(ahead, coming, truth, history)
    times = _on_axis(coming.times)
    measured_times = _on_axis(coming.later(coming.times[:1], first + np.arange(len(measured))))

    count = len(chosen.places)
    figure = panels(ax, count, 1, (7, 2.6 if count == 1 else 1.3), sharex=True)
    overlaid, dots = figure.rows_overlap, "." if len(mean) < 3 else None
    for row, (i, name) in enumerate(zip(chosen.places, chosen.names, strict=True)):
        axes, colour = figure.grid[row, 0], f"C{row * overlaid}"
        once = not overlaid or row == count - 1
        axes.plot(
            times, mean[:, i], color=colour, marker=dots, label=name if overlaid else "forecast"
        )
        band = mean[:, i] - reach[:, i], mean[:, i] + reach[:, i]
        axes.fill_between(times, *band, color=colour, label=f"{100 * level:g}% band" * once, **BAND)
        if len(measured):
            style = {"color": colour, "ls": ":"} if overlaid else {"color": "0.15", "lw": 0.9}
            axes.plot(measured_times, measured[:, i], marker=dots, label="measured" * once, **style)
        figure.name_row(row, name, "Outputs")
    figure.legend(3)
    _label_times(figure.grid[-1, 0], coming, ahead.labels)
    figure.note(chosen)
    return figure.result


def _measured(ahead: Forecast, coming: Timeline, truth: Any, history: Any) -> tuple[int, Any]:
    """The end of the history joined to the truth, and its first step from that of the forecast."""
    steps, outputs = ahead.mean.shape
    before = after = np.empty((0, outputs))
    if history is not None:
        before = _one_trial(ahead, history, "history").trials[0][0][-max(2 * steps, 20) :]
    if truth is not None:
        record = _one_trial(ahead, truth, "truth")
        after, times = np.asarray(record.trials[0][0]), record.timelines[0]
        if times and not times.counts_rows and not coming.counts_rows and times.kind == coming.kind:
            rows = [times.find(time, coming.step) for time in coming.times]
            after = np.array([np.full(outputs, np.nan) if i is None else after[i] for i in rows])
            if np.isnan(after).all():
                raise ValueError(
                    f"truth runs from {times.show(0)} to {times.show(-1)}, and has nothing at the "
                    f"forecast's times, from {coming.show(0)}. Pass an array to go row by row."
                )
    return -len(before), np.concatenate([before, after[:steps]])


def _one_trial(ahead: Forecast, data: Any, name: str) -> Data:
    data = as_data(data, name, like=Labels(outputs=ahead.labels.outputs))
    if len(data.lengths) > 1 or data.n_outputs != ahead.mean.shape[1]:
        raise ValueError(
            f"{name} has {len(data.lengths)} trial(s) of {data.n_outputs} channels. Pass one trial "
            f"of the forecast's {ahead.mean.shape[1]} outputs."
        )
    return data


def _on_axis(times: np.ndarray) -> np.ndarray:
    return times / np.timedelta64(1, "s") if times.dtype.kind == "m" else times


def _label_times(ax: Any, times: Timeline, labels: Labels) -> None:
    if times.times.dtype.kind == "M":
        dates = matplotlib("dates")
        locator = dates.AutoDateLocator(times.zone, minticks=3, maxticks=8)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, times.zone))
        zone = f" ({times.zone})" if times.zone else ""
        ax.set_xlabel(text(f"{times.name or 'Date'}{zone}"))
    elif times.counts_rows:
        whole_ticks(ax.xaxis)
        ax.set_xlabel("Sample")
    elif times.kind == "durations":
        ax.set_xlabel("Time (s)")
    else:
        ax.set_xlabel(time_label(labels) if times.name in (None, "time") else text(times.name))
