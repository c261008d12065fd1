"""What the figures share: their panels, their choice of channels, and their labels."""

import importlib
import textwrap
from typing import Any, NamedTuple

import numpy as np

from ..core.calls import is_traced
from ..core.labels import Labels, Names, listing

GUIDE = {"color": "0.55", "linewidth": 0.8, "zorder": 1}
BAND = {"alpha": 0.22, "linewidth": 0}
ALERT = "C3"


def matplotlib(module: str) -> Any:
    """A module of matplotlib."""
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib, which the extra `jaxsysid[plot]` installs: "
            "pip install matplotlib."
        ) from error


class Panels(NamedTuple):
    """A grid of axes. Where the caller gave fewer, several places hold the same one."""

    grid: np.ndarray
    result: Any  # What the plot returns.
    own: bool  # Whether the figure was made here.

    @property
    def rows_overlap(self) -> bool:
        return len(self.grid) > 1 and self.grid[0, 0] is self.grid[-1, 0]

    @property
    def columns_overlap(self) -> bool:
        return self.grid.shape[1] > 1 and self.grid[0, 0] is self.grid[0, -1]

    def name_row(self, row: int, name: str, overlaid: str) -> None:
        """Label a row of panels with its channel, or with `overlaid` if all the rows share one."""
        if self.rows_overlap or len(self.grid) == 1:
            self.grid[row, 0].set_ylabel(overlaid if self.rows_overlap else name)
        else:
            lines = textwrap.fill(name, 20, break_long_words=False)
            self.grid[row, 0].set_ylabel(lines, fontsize="small")

    def legend(self, columns: int, **options: Any) -> None:
        """The legend of the first panel. A figure of several has it underneath, off the data."""
        first = self.grid[0, 0]
        if not self.own or self.grid.size == 1:
            legend(first, **options)
            return
        options |= {"loc": "outside lower center", "ncols": columns, "fontsize": "small"}
        first.figure.legend(*first.get_legend_handles_labels(), frameon=False, **options)

    def note(self, *choices: "Choice") -> None:
        """Say what the figure leaves out."""
        parts = [f"{len(c.places)} of {c.total:,} {c.kind}" for c in choices if c.shortened]
        if parts and self.own:
            self.grid[0, 0].figure.suptitle("The first " + " and ".join(parts), fontsize="medium")
        elif parts:
            self.grid[0, -1].set_title(", ".join(parts), loc="right", fontsize="small")


def panels(ax: Any, rows: int, columns: int, size: tuple[float, float], **sharing: Any) -> Panels:
    """New panels of this `size` each, or the caller's: one for each place, each row, or all."""
    if ax is None:
        inches = 0.5 + size[0] * columns, 0.7 + size[1] * rows
        _, grid = matplotlib("pyplot").subplots(
            rows, columns, figsize=inches, layout="constrained", squeeze=False, **sharing
        )
        return Panels(grid, grid.squeeze()[()], own=True)
    given = np.array(ax, object).ravel()
    is_axes = all(isinstance(x, matplotlib("axes").Axes) for x in given)
    if not is_axes or given.size not in (1, rows, rows * columns):
        raise ValueError(
            f"ax holds {given.size} {'axes' if is_axes else 'things that are not axes'}, but this "
            f"figure has {rows} x {columns} panels. Pass those of plt.subplots({rows}, {columns})."
        )
    grid = given.reshape(rows if given.size > 1 else 1, -1)
    return Panels(np.broadcast_to(grid, (rows, columns)), ax, own=False)


def panel(ax: Any, size: tuple[float, float] = (5.5, 3.2)) -> Any:
    """One new axes, or the caller's."""
    return panels(ax, 1, 1, size).grid[0, 0]


class Choice(NamedTuple):
    """The channels to draw."""

    kind: str
    places: list[int]
    names: list[str]
    total: int
    shortened: bool


def choose(kind: str, wanted: Any, names: Names, limit: int) -> Choice:
    """The `wanted` channels, by name or else by position, or the first `limit`."""

    def place(key: Any) -> int:
        if key in names:
            return names.index(key)
        if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
            return int(key) % len(names)
        raise ValueError(f"{kind} has {key!r}, which is not one of {listing(names)} or a position.")

    if wanted is None:
        places = list(range(min(len(names), limit)))
    else:
        places = list(map(place, [wanted] if np.isscalar(wanted) else wanted))
        if not places:
            raise ValueError(f"{kind} is empty. Name at least one, or leave it out.")
    shortened = wanted is None and len(names) > limit
    return Choice(kind, places, [text(names[i]) for i in places], len(names), shortened)


def text(name: Any) -> str:
    """A user's name, such that matplotlib shows it as it is."""
    name = " ".join(str(name).split())
    name = name if len(name) <= 40 else name[:39] + "…"
    # Dollars would start mathematics, and a legend drops what starts with an underscore.
    return " " * name.startswith("_") + name.replace("$", r"\$")


def legend(ax: Any, **options: Any) -> None:
    """A small legend of whatever has a label."""
    if count := len(ax.get_legend_handles_labels()[0]):
        ax.legend(**{"fontsize": "small", "ncols": -(-count // 4)} | options)


def whole_ticks(axis: Any) -> None:
    """Tick an axis that counts."""
    locator = matplotlib("ticker").MaxNLocator
    axis.set_major_locator(locator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def time_label(labels: Labels) -> str:
    """The label of an axis in the unit of `dt`."""
    unit = labels.time_unit or ("samples" if labels.dt == 1 else None)
    return f"Time ({text(unit)})" if unit else "Time"


def frequency_label(labels: Labels) -> str:
    """The label of an axis of frequencies."""
    return f"Frequency ({text(labels.frequency_unit)})"


def values(owner: Any, name: str, ndim: int, source: str) -> np.ndarray:
    """A field of one finished result, such as `source` returns."""
    if not hasattr(owner, name):
        raise ValueError(
            f"A {type(owner).__name__} has no .{name} to draw. Pass what {source} gives."
        )
    value = getattr(owner, name)
    if is_traced(value) or np.ndim(value) != ndim:
        raise ValueError(
            f"A plot shows one finished result, and this {type(owner).__name__} is traced or "
            "batched. Draw it outside jit, and take a member with jax.tree.map(lambda x: x[i], it)."
        )
    return np.asarray(value)
