"""The modes of a structure: which poles persist, and their shapes."""

from typing import Any

import numpy as np

from ..core.labels import numbered
from ..inference.modes import modes as modes_of
from .canvas import (
    ALERT,
    GUIDE,
    choose,
    frequency_label,
    legend,
    panel,
    panels,
    text,
    values,
    whole_ticks,
)

_MAX_NAMES = 12


def stabilisation(found: Any, *, ax: Any = None) -> Any:
    """Draw the poles that `find_modes` saw at each order, and a line at each mode that it kept."""
    diagram = getattr(found, "diagram", found)
    order, frequency, stable = (
        values(diagram, name, 1, "find_modes") for name in ("order", "frequency", "stable")
    )
    ax = panel(ax, (8, 4))
    ax.plot(frequency[~stable], order[~stable], ".", color="0.7", ms=3, label="other poles")
    ax.plot(frequency[stable], order[stable], "o", color="C0", ms=3, label="stable poles")
    for i, mode in enumerate(np.asarray(found.frequency)):
        ax.axvline(mode, color=ALERT, linewidth=0.7, zorder=1, label="modes" * (i == 0))
    ax.set(xlabel=frequency_label(found.labels), ylabel="Order", xlim=(0, 0.5 / found.labels.dt))
    whole_ticks(ax.yaxis)
    legend(ax, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def mode_shapes(found: Any, *, modes: Any = None, ax: Any = None) -> Any:
    """Draw mode shapes over the outputs, one panel a mode, or all of them on a single `ax`.

    Each is scaled so that its largest entry is 1. The imaginary part, which is zero when all the
    points move in phase, is dotted where it matters.

    Args:
        found: What `modes` or `find_modes` gave, or a model.
        modes: The positions of the modes to draw; by default the first nine.
        ax: One axes, or one for each mode.

    Example:
        >>> import jaxsysid as sid
        >>> sid.plot.mode_shapes(sid.datasets.oscillators([2.0], dt=0.01)).get_title()
        '2 cycles per unit of time, 2% damping'
    """
    found = found if hasattr(found, "shapes") else modes_of(getattr(found, "model", found))
    shapes = values(found, "shapes", 2, "modes or find_modes")
    if not len(shapes):
        raise ValueError("There are no modes to draw. Look at the stabilisation diagram.")
    chosen = choose("modes", modes, tuple(range(len(shapes))), 9)
    count, outputs = len(chosen.places), shapes.shape[1]
    names = found.labels.outputs or numbered("y", outputs)

    columns = 1 if ax is not None else 2 if count == 4 else min(count, 3)
    size = (5.5, 2.8) if count == 1 else (3.5, 2.6 if count <= 3 else 2)
    figure = panels(ax, -(-count // columns), columns, size, sharey=True)
    used = figure.grid.ravel()[:count]
    for k, (axes, i) in enumerate(zip(used, chosen.places, strict=True)):
        unit = text(found.labels.frequency_unit)
        title = f"{found.frequency[i]:.4g} {unit}, {100 * found.damping[i]:.3g}% damping"
        axes.axhline(0, **GUIDE)
        (line,) = axes.plot(
            shapes[i].real, marker="o" if outputs <= 30 else None, ms=4, label=title
        )
        if np.abs(shapes[i].imag).max() > 0.1:
            axes.plot(shapes[i].imag, ":", color=line.get_color())
        if not figure.rows_overlap:
            axes.set_title(title, fontsize="small")
        if outputs <= _MAX_NAMES:
            slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
            axes.set_xticks(range(outputs), list(map(text, names)), **slant)
        if k >= count - columns:
            axes.set_xlabel("Output")
        elif not figure.rows_overlap:
            axes.tick_params(labelbottom=False)
        axes.set(ylabel="Shape" if k % columns == 0 else None, ylim=(-1.15, 1.15))
    for spare in figure.grid.ravel()[count:]:
        spare.remove()
    if figure.rows_overlap:
        legend(used[0])
    figure.note(chosen)
    return used if figure.own and count > 1 else figure.result
