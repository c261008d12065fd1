"""The state space of a mixture, coloured by component."""

from typing import Any

import numpy as np

from ..core import checks
from ..core.data import as_list
from ..core.labels import numbered
from ..core.model import one_model
from ..inference.trials import data_for
from ..mixture.model import Mixture
from .canvas import choose, legend, matplotlib, panel, text

_MOST_POINTS = 4000


def components(
    model: Mixture, data: Any, *, states: Any = None, by: str = "gates", ax: Any = None
) -> Any:
    """Draw the states along a record, each in the colour of its strongest component.

    A gate's strength is taken relative to its share, since a soft one may nowhere be the largest.

    Args:
        model: A `Mixture`.
        data: The record. Of a long one, an even sample is drawn.
        states: The positions of the two states to draw; by default the first two. A single state is
            drawn against the first output.
        by: `"gates"`, which blend the dynamics, or `"responsibilities"`, which judge the windows.
        ax: One axes.
    """
    if not isinstance(one_model(model), Mixture):
        raise ValueError(
            f"A {type(model).__name__} has no components to draw. Pass the model of fit_mixture."
        )
    checks.choice("by", by, ("gates", "responsibilities"))
    chosen = choose("states", states, numbered("x", model.order), 2)
    if len(chosen.places) > 2:
        raise ValueError(f"states names {len(chosen.places)}, but a plane shows two. Pass two.")
    data = data_for(model, data)
    y, u = (np.concatenate(signal) for signal in zip(*data.trials, strict=True))
    x = np.concatenate(as_list(model.states(data)))
    if by == "gates":
        gates = model.gates(x, np.where(np.isnan(u), model.u_offset, u))
        weights = np.asarray(gates / np.where(model.dropped, 1, model.shares))
    else:
        weights = np.concatenate(as_list(model.responsibilities(data)))

    shown = slice(None, None, -(-len(x) // _MOST_POINTS))
    points = np.column_stack([x[:, chosen.places], y[:, 0]])[shown, :2]
    strongest = weights[shown].argmax(1)
    colours = matplotlib("pyplot").get_cmap("tab10" if model.components <= 10 else "tab20")
    axes = panel(ax, (4.6, 3.8))
    for index in np.unique(strongest):
        style = {"s": 7, "linewidths": 0, "color": colours(index % colours.N), "label": str(index)}
        axes.scatter(*points[strongest == index].T, **style)
    across, up, *_ = *chosen.names, text(model.output_names[0])
    axes.set(xlabel=across, ylabel=up)
    legend(axes, title="Component", markerscale=2, ncols=1, loc="upper left", bbox_to_anchor=(1, 1))
    return axes
