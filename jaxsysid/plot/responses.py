"""A model's responses in time and in frequency."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.frames.timeline import DAY, MONTH
from ..core.model import StateSpace, as_model
from ..inference.modes import modes
from ..inference.responses import (
    frequency_response,
    impulse_response,
    innovation_names,
    step_response,
)
from .canvas import (
    BAND,
    GUIDE,
    Choice,
    choose,
    frequency_label,
    panels,
    text,
    time_label,
    values,
)


def step(
    model: StateSpace,
    steps: int | None = None,
    *,
    outputs: Any = None,
    inputs: Any = None,
    ax: Any = None,
) -> Any:
    """Draw the step responses: one panel an output and one line an input, or all on a single `ax`.

    By default they run until the slowest mode has settled. Without inputs, the steps are in the
    innovations.

    Example:
        >>> import jaxsysid as sid
        >>> sid.plot.step(sid.StateSpace(A=0.5, B=1, C=1, dt=0.1, time_unit="s")).get_xlabel()
        'Time (s)'
    """
    return _in_time(step_response, "Step in", model, steps, outputs, inputs, ax)


def impulse(
    model: StateSpace,
    steps: int | None = None,
    *,
    outputs: Any = None,
    inputs: Any = None,
    ax: Any = None,
) -> Any:
    """Draw the responses to a pulse of height 1, laid out as by `step`."""
    return _in_time(impulse_response, "Pulse in", model, steps, outputs, inputs, ax)


def bode(
    model: Any, frequencies: Any = None, *, outputs: Any = None, inputs: Any = None, ax: Any = None
) -> Any:
    """Draw magnitude above phase: one column an input, and one line an output.

    Args:
        model: A model, or what `frequency_response` gave. If that has standard deviations, 95%
            bands are drawn too. Without inputs, the innovations stand for them.
        frequencies: In cycles for each unit of `dt`. By default they cover and resolve every mode.
        outputs: The outputs to draw; by default the first six.
        inputs: The inputs to draw; by default the first three.
        ax: `(2, inputs)` axes, two that all the inputs share, or one for the magnitudes alone.

    Example:
        >>> import jaxsysid as sid
        >>> [ax.get_ylabel() for ax in sid.plot.bode(sid.StateSpace(A=0.5, B=1, C=1))]
        ['Magnitude (dB)', 'Phase (degrees)']
    """
    if hasattr(model, "response"):
        found = model
        rows = choose("outputs", outputs, found.output_names, 6)
        columns = choose("inputs", inputs, found.input_names, 3)
        pairs = [[(i, j) for j in columns.places] for i in rows.places]
    else:
        model = as_model(getattr(model, "model", model))
        part, rows, columns = _chosen_part(model, outputs, inputs, 3)
        found = frequency_response(part, _grid(model) if frequencies is None else frequencies)
        pairs = [[(i, j) for j in range(part.n_inputs)] for i in range(part.n_outputs)]
    magnitude, phase = (values(found, k, 3, "frequency_response") for k in ("magnitude", "phase"))
    spreads = [getattr(found, k, None) for k in ("magnitude_std", "phase_std")]
    x, width = np.asarray(found.frequencies), len(columns.places)

    figure = panels(ax, 2, width, (6 if width == 1 else 3.4, 2.2), sharex=True, sharey="row")
    for row, column in np.ndindex(len(rows.places), width):
        (top, bottom), at = figure.grid[:, column], (slice(None), *pairs[row][column])
        label = f"{columns.names[column]} → " * figure.columns_overlap + rows.names[row]
        colour = top.plot(x, _decibels(magnitude[at]), label=label)[0].get_color()
        if spreads[0] is not None:
            # The band is even in the logarithm, which keeps it above zero.
            reach = 1.96 * 20 / np.log(10) * spreads[0][at] / np.maximum(magnitude[at], 1e-300)
            _band(top, x, _decibels(magnitude[at]), np.minimum(reach, 40), colour)
        if not figure.rows_overlap:
            bottom.plot(x, np.degrees(phase[at]), color=colour)
            if spreads[1] is not None:
                reach = np.minimum(1.96 * np.degrees(spreads[1][at]), 180)
                _band(bottom, x, np.degrees(phase[at]), reach, colour)
        if not figure.columns_overlap:
            top.set_title(f"From {columns.names[column]}")
        bottom.set_xlabel(frequency_label(model.labels))
    for axes in figure.grid.flat:
        axes.set_xscale("log")
        axes.grid(True, alpha=0.3)
    figure.grid[1, 0].set_ylabel("Phase (degrees)")
    figure.grid[0, 0].set_ylabel("Magnitude (dB)")
    figure.legend(3 * min(width, 2))
    figure.note(rows, columns)
    return figure.result


def _in_time(
    respond: Callable, cause: str, model: Any, steps: int | None, outputs: Any, inputs: Any, ax: Any
) -> Any:
    model = as_model(getattr(model, "model", model))
    part, rows, columns = _chosen_part(model, outputs, inputs, 4)
    response = np.asarray(respond(part, _settling_steps(model) if steps is None else steps))
    (times, label), count = _elapsed(model, len(response)), len(rows.places)

    figure = panels(ax, count, 1, (6.5, 2.8 if count == 1 else 1.3), sharex=True)
    style = "steps-post" if len(times) <= 100 else "default"
    for i, output in enumerate(rows.names):
        axes = figure.grid[i, 0]
        axes.axhline(0, **GUIDE)
        for j, source in enumerate(columns.names):
            path = source + f" → {output}" * figure.rows_overlap
            axes.plot(times, response[:, i, j], drawstyle=style, label=path)
        figure.name_row(i, output, "Response")
    figure.legend(2, title=cause, title_fontsize="small")
    figure.grid[-1, 0].set_xlabel(label)
    figure.note(rows, columns)
    return figure.result


def _elapsed(model: StateSpace, steps: int) -> tuple[np.ndarray, str]:
    """The times and their label. Dates give `dt` in seconds, which is no way to show weeks."""
    times = model.dt * np.arange(steps)
    for unit, seconds in (("years", 12 * MONTH), ("days", DAY), ("h", 3600)):
        if model.labels.time_unit == "s" and times[-1] >= 3 * seconds:
            return times / seconds, f"Time ({unit})"
    return times, time_label(model.labels)


def _chosen_part(
    model: StateSpace, outputs: Any, inputs: Any, limit: int
) -> tuple[StateSpace, Choice, Choice]:
    """The paths to draw as a small model, since all the responses of a wide one would not fit."""
    rows = choose("outputs", outputs, model.output_names, 6)
    if model.n_inputs:
        columns = choose("inputs", inputs, model.input_names, limit)
        B, D = model.B[:, columns.places], np.asarray(model.D)[np.ix_(rows.places, columns.places)]
    else:
        columns = choose("inputs", outputs if inputs is None else inputs, model.output_names, limit)
        names = innovation_names(model)
        columns = columns._replace(
            kind="innovations", names=[text(names[j]) for j in columns.places]
        )
        B, D = model.K[:, columns.places], np.equal.outer(rows.places, columns.places)
    C = np.asarray(model.C)[rows.places]
    return StateSpace(A=np.asarray(model.A), B=np.asarray(B), C=C, D=D, dt=model.dt), rows, columns


def _settling_steps(model: StateSpace) -> int:
    """Five time constants of the slowest mode that decays, or three of the fastest that grows."""
    rates = np.log(np.maximum(np.abs(modes(model).poles), 1e-9))
    decaying, growth = -rates[rates < -1e-6], rates.max()
    steps = max(
        5 / decaying.min(initial=np.inf), 100 * (growth >= -1e-6), min(model.order, 20) + 10
    )
    return int(np.clip(min(steps, 3 / growth) if growth > 1e-6 else steps, 10, 10_000))


def _grid(model: StateSpace) -> np.ndarray:
    """Frequencies from well under the slowest mode, with extra ones across each sharp peak."""
    found, nyquist = modes(model), 0.5 / model.dt
    slowest = found.frequency[found.frequency > 1e-7 * nyquist].min(initial=nyquist)
    lowest = min(slowest / 20, nyquist / 100)
    sharp = np.argsort(np.abs(found.damping))[:40]
    sharp = sharp[np.abs(found.damping[sharp]) < 0.05]
    widths = np.maximum(np.abs(found.damping[sharp]), 1e-5)
    peaks = found.frequency[sharp] * (1 + np.outer(np.linspace(-3, 3, 13) + 0.05, widths))
    grid = np.union1d(np.geomspace(lowest, nyquist, 500), peaks)
    return grid[(grid >= lowest) & (grid <= nyquist)]


def _decibels(magnitude: np.ndarray) -> np.ndarray:
    return 20 * np.log10(np.where(magnitude > 0, magnitude, np.nan))


def _band(ax: Any, x: np.ndarray, middle: np.ndarray, reach: np.ndarray, colour: Any) -> None:
    ax.fill_between(x, middle - reach, middle + reach, color=colour, **BAND)
