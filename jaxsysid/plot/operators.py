"""An operator's entries and its eigenvalues."""

from typing import Any

import numpy as np

from ..core import checks
from ..core.data import as_data
from ..core.doubling import radius_tolerance
from ..core.labels import Names
from ..core.model import state_matrix
from ..estimators.dmd.fit import fit_dmd
from ..estimators.dmd.result import DMDFit
from .canvas import ALERT, GUIDE, panel, panels, text, whole_ticks

_MAX_SIDE = 2000  # A heat map has no pixels for more.
_MAX_NAMES = 20


def operator(source: Any, *, ax: Any = None) -> Any:
    """Draw the heat map of a DMD fit's operator `A`, of a model's `A`, or of a square matrix.

    A DMD of more than 2,000 channels shows the small `A` of its model.

    Example:
        >>> import jaxsysid as sid
        >>> sid.plot.operator(sid.datasets.random_system(6)).get_xlabel()
        'From state'
    """
    dense = isinstance(source, DMDFit) and source.delays * source.model.n_outputs <= _MAX_SIDE
    A = np.asarray(state_matrix(source.A if dense else source), float)
    names: Names | None = source.model.labels.outputs if dense and source.delays == 1 else None
    kind = "state" if not dense else "channel" if source.delays == 1 else "delayed channel"

    ax = panel(ax, (4.4, 3.4))
    reach = np.abs(A).max() or 1
    image = ax.imshow(A, cmap="RdBu_r", vmin=-reach, vmax=reach)
    ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.04, 1)))
    ax.set(xlabel=f"From {kind}", ylabel=f"To {kind}", title=f"‖A‖ = {np.linalg.norm(A):.3g}")
    if names and len(names) <= _MAX_NAMES:
        shown = list(map(text, names))
        ax.set_xticks(range(len(A)), shown, rotation=45, ha="right", rotation_mode="anchor")
        ax.set_yticks(range(len(A)), shown)
    else:
        whole_ticks(ax.xaxis)
        whole_ticks(ax.yaxis)
    return ax


def eigenvalues(source: Any, *, ax: Any = None) -> Any:
    """Draw the poles of a fit, a model or a square matrix, with the unit circle.

    Those outside the circle are red crosses.

    Example:
        >>> import jaxsysid as sid
        >>> sid.plot.eigenvalues([[0.5, 0], [0, 1.25]]).get_title()
        'Radius 1.25, 1 outside'
    """
    A = state_matrix(source)
    poles = np.linalg.eigvals(np.asarray(A, float))
    outside = np.abs(poles) > 1 + radius_tolerance(A)
    ax = panel(ax, (3.6, 3.4))
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    ax.plot(circle.real, circle.imag, **GUIDE)
    ax.plot(poles[~outside].real, poles[~outside].imag, "o", ms=6 if len(poles) < 30 else 3)
    ax.plot(poles[outside].real, poles[outside].imag, "x", color=ALERT)
    title = f"Radius {np.abs(poles).max():.4g}" + f", {outside.sum()} outside" * bool(outside.any())
    ax.set(xlabel="Real part", ylabel="Imaginary part", title=title, aspect="equal")
    return ax


def compare_ridges(data: Any, ridges: Any, *, ax: Any = None, **settings: Any) -> Any:
    """Fit DMD at each of a few ridges, and draw its heat map above its eigenvalues.

    `settings` go to `fit_dmd`. `ax` is `(2, ridges)`. Each heat map has its own colour scale.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> sid.plot.compare_ridges(0.9 ** np.arange(20), [0, 1, 10]).shape
        (2, 3)
    """
    data, ridges = as_data(data), checks.penalty("ridges", ridges, ndim=1)
    if len(ridges) > 8:
        raise ValueError(f"ridges has {len(ridges)} entries, and 8 fit side by side. Pass a few.")
    if ax is not None and np.size(ax) != 2 * len(ridges):
        raise ValueError(
            f"ax needs two axes a ridge. Pass those of plt.subplots(2, {len(ridges)})."
        )
    fits = [fit_dmd(data, ridge=ridge, **settings) for ridge in ridges]
    figure = panels(ax, 2, len(ridges), (3.1, 2.8))
    for ridge, fit, (top, bottom) in zip(ridges, fits, figure.grid.T, strict=True):
        top.set_title(f"λ = {ridge:.3g}, {operator(fit, ax=top).get_title()}")
        eigenvalues(fit, ax=bottom)
    for later in figure.grid[:, 1:].flat:
        later.set_ylabel("")
    for later in figure.grid[0, 1:]:
        later.tick_params(labelleft=False)
    return figure.result
