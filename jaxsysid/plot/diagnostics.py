"""How a fit went: its sweep, its canonical correlations, its losses and its residuals."""

from typing import Any

import numpy as np

from ..inference.residuals import Residuals, check_residuals
from .canvas import ALERT, BAND, GUIDE, choose, legend, panel, panels, values, whole_ticks

_SWEPT = {"error": "Held-out error", "radius": "Spectral radius", "norm": "Norm of A"}


def sweep(result: Any, *, ax: Any = None) -> Any:
    """Draw a sweep's error, radius and (for DMD) norm against the ridge, with its choice marked.

    Fewer axes take the first panels: a single `ax` shows the error.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> sid.plot.sweep(sid.sweep_dmd(np.sin(np.arange(60.0)), delays=2)).shape
        (3,)
    """
    ridges = values(result, "ridges", 1, "a sweep")
    order, chosen = np.argsort(ridges), float(result.ridge)
    names = [name for name in _SWEPT if hasattr(result, name)][
        : None if ax is None else np.size(ax)
    ]
    figure = panels(ax, len(names), 1, (6, 1.7), sharex=True)
    for axes, name in zip(figure.grid[:, 0], names, strict=True):
        y = np.asarray(getattr(result, name), float)
        axes.plot(ridges[order], y[order], ".-")
        axes.axvline(chosen, color=ALERT, linewidth=0.8)
        mark = y[np.abs(ridges - chosen).argmin()]
        axes.plot(chosen, mark, "o", color=ALERT, label=f"chosen, λ = {chosen:.3g}")
        if name == "radius":
            axes.axhline(1, linestyle="--", **GUIDE)
        elif name == "error" and mark > 0:
            _keep_the_minimum_in_view(axes, y, mark)
        else:
            _log_if_wide(axes, y)
        axes.set_ylabel(_SWEPT[name])
        _ridge_scale(axes, ridges)
    legend(figure.grid[0, 0])
    figure.grid[-1, 0].set_xlabel("Ridge λ")
    return figure.result


def _keep_the_minimum_in_view(ax: Any, error: np.ndarray, chosen: float) -> None:
    """Forecasts that diverge would flatten the rest, so they become arrows at the top edge."""
    ceiling = 3 * max(chosen, 1)
    if (beyond := ~(error <= ceiling)).any():
        x, y = ax.lines[0].get_data()
        off = np.asarray(x)[~(np.asarray(y) <= ceiling)]
        label = f"off the scale, up to {np.nanmax(error):.2g}"
        ax.plot(off, np.full(beyond.sum(), ceiling), "^", color="0.4", ms=4, label=label)
        ax.set_ylim(0, 1.08 * ceiling)
    else:
        _log_if_wide(ax, error)


def _ridge_scale(ax: Any, ridges: np.ndarray) -> None:
    """A logarithmic axis, with a place at its left for zero."""
    positive = ridges[ridges > 0]
    if positive.size == ridges.size:
        ax.set_xscale("log")
    elif positive.size:
        low, high = np.floor(np.log10(positive.min())), np.ceil(np.log10(positive.max()))
        stride = max(np.ceil((high - low) / 7), 1)
        ax.set_xscale("symlog", linthresh=10**low, linscale=0.8 * stride)
        ax.set_xticks([0, *10 ** np.arange(low, high + 1, stride)])
        ax.set_xlim(-0.3 * 10**low, 2 * positive.max())


def _log_if_wide(ax: Any, y: np.ndarray) -> None:
    y = y[np.isfinite(y)]
    if y.size and 0 < 30 * y.min() < y.max():
        ax.set_yscale("log")


def correlations(fit: Any, *, count: int | None = None, ax: Any = None) -> Any:
    """Draw the canonical correlations of a subspace fit, a PCCA fit or a `cca`.

    Those that the model keeps are filled. The first `count` are drawn: by default 40, or twice
    the order.
    """
    found = values(fit, "correlations", 1, "fit_subspace, fit_pcca or cca")
    order = min(fit.model.order, len(found)) if hasattr(fit, "model") else len(found)
    found = found[: max(40, 2 * order) if count is None else count]
    places = np.arange(len(found)) + 1
    ax = panel(ax)
    colour = ax.plot(places[:order], found[:order], "o", label=f"kept: {order}")[0].get_color()
    if order < len(found):
        ax.plot(places[order:], found[order:], "o", color=colour, mfc="none", label="left out")
    ax.vlines(places, 0, found, color=colour, linewidth=0.6)
    ax.set(xlabel="Index", ylabel="Canonical correlation", ylim=(0, 1.05))
    whole_ticks(ax.xaxis)
    legend(ax)
    return ax


def losses(refinement: Any, *, ax: Any = None) -> Any:
    """Draw the loss at each step of a refinement, with the best one marked."""
    loss = values(refinement, "losses", 1, "refine or refine_pcca")
    ax = panel(ax)
    colour = ax.plot(loss, marker="." if np.isfinite(loss).sum() < 60 else None)[0].get_color()
    if np.isfinite(loss).any():
        best = np.nanargmin(loss)
        ax.plot(best, loss[best], "o", color=colour, label=f"lowest: {loss[best]:.6g}")
    _log_if_wide(ax, loss)
    ax.set(xlabel="Step", ylabel="Loss")
    whole_ticks(ax.xaxis)
    legend(ax)
    return ax


def residuals(
    model: Any, data: Any = None, *, outputs: Any = None, inputs: Any = None, ax: Any = None
) -> Any:
    """Draw each output's residual correlations, with itself and with each input, in their limits.

    Args:
        model: A model, or what `check_residuals` gave.
        data: With a model, the record to check it on.
        outputs: The outputs to draw; by default the first six.
        inputs: The inputs to draw; by default the first three.
        ax: `(outputs, 1 + inputs)` axes. One for each output, or one in all, shows only the
            correlations of the residuals with themselves.
    """
    if not isinstance(model, Residuals) and data is None:
        raise ValueError("Pass a model and its data, or what check_residuals gives.")
    found = model if data is None else check_residuals(getattr(model, "model", model), data)
    auto = values(found, "autocorrelation", 2, "check_residuals")
    rows = choose("outputs", outputs, found.output_names, 6)
    columns = choose("inputs", inputs, found.input_names, 3)
    height, width = len(rows.places), 1 + len(columns.places)
    size = (5.5 if width == 1 else 2.9, 2.4 if height == 1 else 1.3)
    figure = panels(ax, height, width, size, sharex="col", sharey="row")

    for row, i in enumerate(rows.places):
        limit = found.autocorrelation_limit[:, i]
        parts: list[tuple] = [("With itself", found.lags, auto[:, i], limit, found.whiteness_p[i])]
        for j, name in zip(columns.places, columns.names, strict=True):
            cross, limit = found.cross_correlation[:, i, j], found.cross_correlation_limit[i, j]
            parts += [(f"With {name}", found.cross_lags, cross, limit, found.independence_p[i, j])]
        parts = parts[: 1 if figure.columns_overlap else None]
        for axes, (title, lags, y, limit, p) in zip(figure.grid[row], parts, strict=False):
            colour = f"C{row * figure.rows_overlap}"
            axes.fill_between(lags, -limit, limit, step="mid", color=colour, **BAND)
            axes.vlines(lags, 0, y, color=colour, linewidth=0.8)
            axes.plot(lags, y, ".", color=colour, label=f"{rows.names[row]}, p = {p:.2g}")
            axes.set(title=title if row == 0 or figure.rows_overlap else None)
            axes.set(xlabel="Lag (samples)" if row == height - 1 else None)
            whole_ticks(axes.xaxis)
            if not figure.rows_overlap:
                verdict = {"color": ALERT if p < 1 - found.level else "0.3", "fontsize": "small"}
                axes.margins(y=0.25)
                axes.annotate(
                    f"p = {p:.2g}",
                    (0.98, 0.96),
                    None,
                    "axes fraction",
                    ha="right",
                    va="top",
                    **verdict,
                )
        figure.name_row(row, rows.names[row], "Correlation")
    if figure.rows_overlap:
        legend(figure.grid[0, 0])
    elif figure.own:
        label = f"Residual correlation, {100 * found.level:g}% limits"
        figure.grid[0, 0].figure.supylabel(label, fontsize="medium")
    figure.note(rows, columns)
    return figure.result
