"""`identify`: from a record to its best model, with no choices to make."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..core import checks
from ..core.data import Data, concrete_data
from ..core.model import StateSpace
from ..core.progress import progress
from ..core.result import Result, Status, deliver
from ..core.threads import quiet_blas
from ..estimators.adequacy import explain_windows
from .candidates import Candidate, Candidates
from .excitation import bias_matters, excites_too_little, has_feedback
from .mixtures import add_mixtures
from .search import Entry, Search
from .spans import Source, folds, resized
from .validation import Validation

_LEAST_SAMPLES, _LEAST_TRIAL = 30, 4
_USUAL_STEPS = 10


class Identification(Result):
    """What `identify` found: `.model`, `.ok` and `.status`, and how it chose.

    Attributes:
        candidates: What it tried, the chosen one first, with each one's score or failure.
        chosen: That first `Candidate`.
        closed_loop: Whether the data shows feedback.
        steps: How far ahead the held-out samples were forecast, or None if they were simulated.
    """

    candidates: Candidates
    closed_loop: bool = eqx.field(static=True)
    steps: int | None = eqx.field(static=True)

    @property
    def chosen(self) -> Candidate:
        return self.candidates[0]

    def _facts(self) -> dict[str, Any]:
        facts = super()._facts()
        facts.pop("steps", None)
        measure = "simulation" if self.steps is None else f"forecasts up to {self.steps} ahead"
        return facts | {"candidates": len(self.candidates), "judged by": measure}

    def _table(self) -> dict[str, Any]:
        return self.candidates[:5]._table()


def identify(data: Any, *, steps: int | None = None, nonlinear: bool = False) -> Identification:
    """Find the model that best predicts held-out parts of a record, and fit it to all of it.

    The candidates are subspace fits by both methods, at several horizons, orders and ridges, stable
    and growing; DMD with delays; and refinements of the promising ones. Each is fitted without the
    last 30% of the record and scored on that, and again without the first 30%. The smallest model
    that ties with the best wins. Under feedback, only consistent fits take part. This runs eagerly,
    and beyond 32,768 samples only the last fit costs more.

    Args:
        data: A `Data`, or the outputs alone.
        steps: How far ahead the model should forecast. By default a model with inputs is chosen
            for its simulation, and one without for forecasts up to 10 samples ahead.
        nonlinear: Also try a `Mixture` with each of several numbers of components.

    Example:
        >>> import jaxsysid as sid
        >>> plant = sid.datasets.random_system(order=3, outputs=2, inputs=1)
        >>> found = sid.identify(sid.datasets.sample(plant, 1000))
        >>> found.model.order, found.closed_loop
        (3, False)
    """
    steps = None if steps is None else checks.count("steps", steps)
    nonlinear = checks.choice("nonlinear", nonlinear, (False, True))
    data = _checked(data, steps)
    source = Source(data)
    with quiet_blas(0), progress(desc="identifying", unit=" candidates") as bar:

        def tick(stage: str) -> None:
            bar.set_postfix_str(stage, refresh=False)
            bar.update()

        search = Search(source, folds(len(source.values)), tick)
        closed_loop, consistent = _feedback(search, data)
        wide = max(search.horizons, default=0) <= 2
        objective, ahead = _aim(data, steps, consistent, wide)
        search.validation = Validation(source, search.folds, ahead)
        if search.validation.is_empty:
            raise ValueError(
                "y has nothing to validate on: its first and last 30% are all gaps. Cut them off."
            )
        search.add_subspace(consistent)
        if not data.n_inputs or wide:
            search.add_dmd()
        lead = ahead if objective == "forecast" else None
        search.add_refined(objective, lead)
        if nonlinear:
            add_mixtures(search, objective, lead)
        tick("refitting")
        chosen, model = _refitted(search)

    others = [entry.candidate for entry in search.entries if entry is not chosen]
    rows = (
        chosen.candidate._replace(order=model.order),
        *sorted(others, key=lambda c: -c.score),
        *search.failures,
    )
    found = Identification(model, np.int32(Status.OK), Candidates(rows), closed_loop, ahead)  # type: ignore[arg-type]
    return deliver(found, data, lambda _: None)


def _checked(data: Any, steps: int | None) -> Data:
    data = concrete_data(
        data,
        "identify chooses the shape of the model from the values of the data, which jit, vmap and "
        "grad hide. Call it outside them, and inside pass an order and a horizon to fit_subspace.",
    )
    samples, longest = sum(data.lengths), max(data.lengths)
    if samples < _LEAST_SAMPLES or longest < _LEAST_TRIAL:
        turned = " Arrays are (time, channel): pass y.T if time runs along the columns."
        raise ValueError(
            f"y is too short to validate on: it has {samples} samples of {data.n_outputs} "
            f"channels, and identify needs {_LEAST_SAMPLES}, with {_LEAST_TRIAL} in one trial. "
            "Pass more, or give fit_subspace an order and a horizon, or use fit_dmd."
            + (turned if data.n_outputs > longest else "")
        )
    if steps is not None and steps > _most_steps(data):
        raise ValueError(
            f"y is too short to validate forecasts of steps={steps}: its {samples:,} samples, "
            f"{longest:,} in the longest trial, allow {_most_steps(data)}. Pass fewer steps, or "
            "more data."
        )
    return data


def _most_steps(data: Data) -> int:
    held_out = folds(sum(data.lengths))[0].held_out
    return min(len(held_out), max(data.lengths) - 2)


def _feedback(search: Search, data: Data) -> tuple[bool, bool]:
    """Whether there is feedback, and whether its bias matters. It refuses too weak an input."""
    if not search.source.std[data.n_outputs :].all():
        raise ValueError(explain_windows(Status.WEAK_INPUT, data, min(search.horizons, default=1)))
    if not data.n_inputs or not search.horizons:
        return False, False
    span = range(min(len(search.source.values), 2**16))
    shortest, longest = (search.windows(span, search.horizons[i]) for i in (0, -1))
    if excites_too_little(shortest):
        raise ValueError(explain_windows(Status.WEAK_INPUT, data, search.horizons[0]))
    if longest.bridged or not has_feedback(longest):  # A bridge looks ahead, as feedback does.
        return False, False
    middle, inputs = len(span) // 2, search.source.standardised[: len(span), data.n_outputs :]
    try:
        halves = [
            search.windows(half, search.horizons[-1]) for half in (span[:middle], span[middle:])
        ]
    except ValueError:  # A half is all gaps, so nothing speaks against the consistent fit.
        return True, True
    return True, bias_matters(longest, halves, inputs)


def _aim(data: Data, steps: int | None, consistent: bool, wide: bool) -> tuple[str, int | None]:
    """The objective of the refinements, and how far ahead the held-out rows are predicted."""
    if consistent:  # Later inputs carry later noise, which rewards a biased model at any other.
        return "likelihood", 1
    if steps is not None:
        return "forecast" if steps > 1 else "likelihood", steps
    # A simulation fits its first state to the held-out rows, and a wide one could fit anything.
    if data.n_inputs and not wide:
        return "simulation", None
    return "likelihood", min(_USUAL_STEPS, _most_steps(data) // 2)


def _refitted(search: Search) -> tuple[Entry, Any]:
    """The best candidate that can also be fitted to the whole record, and that fit."""
    while search.entries:
        entry = search.final_choice()
        try:
            model = entry.refit()
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(model)):
                raise ValueError("it overflows on the whole record")
        except ValueError as reason:
            search.reject(entry, str(reason))
            continue
        static = isinstance(model, StateSpace) and not model.order
        return entry, resized(model, 1) if static else model
    raise ValueError(
        f"None of the {len(search.failures)} candidates could be fitted. The first says: "
        f"{search.failures[0].failure}. Pass longer stretches without gaps."
    )
