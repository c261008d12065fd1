"""The nonlinear candidates of `identify`."""

import functools
import math

import jax

from ..core.model import unlabelled
from ..mixture.fit import fit_mixture
from ..mixture.model import Mixture
from ..training.refine import refine
from .candidates import Candidate
from .search import Search

_MOST_ORDER, _LEAST_HORIZON = 8, 5
_NEAR_ENOUGH = 1.1  # Of the best linear error.


def add_mixtures(search: Search, objective: str, steps: int | None) -> None:
    """Three components, and then twice as many for as long as that wins. Each number compiles."""
    order = _order(search)
    horizon = max(math.ceil(order / search.source.outputs) + 2, _LEAST_HORIZON)

    def fit(components: int, span: range) -> Mixture:
        data, key = search.source.data(span), jax.random.key(0)
        start = fit_mixture(data, components=components, order=order, horizon=horizon, key=key)
        return unlabelled(refine(start.model, data, objective=objective, steps=steps).model)

    def wins(components: int) -> bool:
        candidate = Candidate("mixture", order, horizon, refined=objective, components=components)
        entry = search.attempt(candidate, functools.partial(fit, components))
        return entry is not None and entry is search.choice()

    if not wins(3):
        return
    if wins(6):
        wins(12)
    else:
        wins(2)


def _order(search: Search) -> int:
    """A linear model spends states on imitating a nonlinearity, for little gain. These go."""
    plain = [entry.candidate for entry in search.entries if not entry.candidate.drifts]
    errors = [(100 - candidate.score, candidate.order) for candidate in plain]
    least = min(errors, default=(0, 1))[0]
    orders = [order for error, order in errors if error <= _NEAR_ENOUGH * least]
    return min(max(min(orders, default=1), 1), _MOST_ORDER)
