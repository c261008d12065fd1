"""The linear candidates of `identify`: sketch many, refine a few, and choose on held-out rows."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.model import StateSpace, unlabelled
from ..estimators.dmd.fit import fit_dmd
from .candidates import Candidate
from .polish import Polished, Polisher, parameter_count
from .sketches import Sketch, WindowRows, grows
from .spans import Fold, Source, resized, with_drift
from .validation import Squares, Validation

# The higher orders are tried only if the best of the lower ones is among their last few.
_ORDERS = tuple(range(17)), (18, 20, 24, 28, 32), (40, 48, 64)
_RIDGES = 0.0, 0.01, 1.0
_DMD_RIDGES = 1e-10, 1e-7, 1e-5, 1e-3, 1e-2, 0.1, 1.0, 10.0
_SHORT, _LONGEST, _USUAL_WIDTH, _MOST_WIDTH = 5, 64, 384, 1024
_WINDOWS_PER_COLUMN = 3
_MOST_MOVING = 400  # Parameters of a model that is refined.
_REFINED_SHARES = 1, 0.4, 0.7, 0.25, 0.55, 0.85  # Of the best order so far.
_OVERFLOW = "its predictions overflow"


class Entry(NamedTuple):
    """A candidate that did not fail."""

    candidate: Candidate
    squares: Squares
    fit: Callable[[range], Any]  # Its model of any span.
    refit: Callable[[], Any]  # Its model of the whole record.


def horizons(source: Source, folds: list[Fold]) -> list[int]:
    """From the longest that the record allows, by halves. None suits very many channels."""
    channels, k = len(source.mean), np.arange(2, _LONGEST + 1)
    lengths = [source.pieces(fold.fitted)[1] for fold in folds]
    windows = np.min([np.maximum(n - 2 * k[:, None] + 1, 0).sum(1) for n in lengths], axis=0)
    width = 2 * k * channels
    ample = (width <= windows / _WINDOWS_PER_COLUMN) & (
        width <= np.where(k <= 8, 768, _USUAL_WIDTH)
    )
    # A short record leans on the ridges, rather than have no horizon that shows its states.
    ample |= (k <= _SHORT) & (width <= np.minimum(windows, 768))
    if not ample.any():
        return [2] * bool(width[0] <= _MOST_WIDTH)
    longest = int(k[ample][-1])
    return sorted({max(longest >> halvings, min(longest, 3)) for halvings in range(4)})


def _by_score(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: -entry.candidate.score)


class Search:
    """The candidates so far. Each of the `add_` methods tries more."""

    def __init__(self, source: Source, folds: list[Fold], tick: Callable[[str], None]):
        self.source, self.folds, self._tick = source, folds, tick
        self.horizons = horizons(source, folds)
        self.entries: list[Entry] = []
        self.failures: list[Candidate] = []
        self.windows = functools.cache(functools.partial(WindowRows.of, source))
        self.validation: Validation
        self._states_shown = 0
        # By order: the subspace fit to refine, and that or its drifting form to judge the order by.
        self._standing: dict[int, tuple[Entry, Entry]] = {}

    def attempt(
        self, candidate: Candidate, fit: Callable[[range], Any], refit: Callable | None = None
    ) -> Entry | None:
        """Fit a candidate to each fold and score it, or note why that fails."""
        self._tick("refining" if candidate.refined else candidate.method)
        try:
            models = [fit(fold.fitted) for fold in self.folds]
            squares = self.validation.squares([self._padded(model) for model in models])
            if not np.isfinite(error := self.validation.error(squares)):
                raise ValueError(_OVERFLOW)
        except ValueError as reason:  # NumPy's LinAlgError is one.
            self.failures.append(candidate._replace(failure=str(reason).split(". ")[0]))
            return None
        linear = [model for model in models if isinstance(model, StateSpace)]
        growing = any(grows(model.A) for model in linear)
        order = candidate.order if candidate.method != "dmd" else models[0].order
        candidate = candidate._replace(order=order, growing=growing, score=100 * (1 - error))
        refit = refit or functools.partial(fit, self.source.everything)
        self.entries.append(Entry(candidate, squares, fit, refit))
        return self.entries[-1]

    def _padded(self, model: Any) -> Any:
        """Linear models are scored at a few orders, so that they share their programs."""
        if not isinstance(model, StateSpace):
            return model
        levels = self.source.outputs * self._may_drift
        rungs = *(orders[-1] + levels for orders in _ORDERS), model.order
        return resized(model, next(order for order in rungs if order >= model.order))

    @property
    def _may_drift(self) -> bool:
        """A forecast follows a drift by its filter, but a simulation needs states for it."""
        return self.validation.leads is None and self.source.outputs <= _ORDERS[0][-1]

    def choice(self, among: list[Entry] | None = None) -> Entry:
        """The smallest of those that tie with the best. What is unlikely must clearly win."""
        entries = _by_score(among or self.entries)
        for unlikely, deviations in (lambda c: c.growing, 2), (self._lacks_support, 4):
            if others := [entry for entry in entries if not unlikely(entry.candidate)]:
                lead, deviation = self.validation.lead(entries[0].squares, others[0].squares)
                entries = entries if lead > deviations * deviation else others
        tied = (e for e in entries if self.validation.ties(e.squares, entries[0].squares))
        return min(tied, key=lambda entry: (entry.candidate.components, entry.candidate.order))

    def _lacks_support(self, candidate: Candidate) -> bool:
        """Whether it has states that no horizon shows. Among hundreds, one such wins by luck."""
        states = candidate.order - candidate.drifts * (self.source.outputs - 1)
        return candidate.method in ("cca", "ssarx") and states > self._states_shown

    def _add_drifting(self, entry: Entry) -> Entry | None:
        """The same with wandering levels, which count only if the held-out rows show a drift."""
        if not self._may_drift:
            return None
        source = self.source
        variances = self.validation.variances(entry.squares) * source.std[: source.outputs] ** 2
        drifting = functools.partial(with_drift, variances=variances, samples=len(source.values))
        candidate = entry.candidate._replace(
            order=entry.candidate.order + source.outputs, drifts=True
        )
        fits = (lambda span: drifting(entry.fit(span))), (lambda: drifting(entry.refit()))
        if new := self.attempt(candidate, *fits):
            lead, deviation = self.validation.lead(new.squares, entry.squares)
            if lead <= deviation:
                self.reject(new, "no clear drift")
                return None
        return new

    def final_choice(self) -> Entry:
        """`choice`, unless its wandering levels alone do about as well as it does."""
        chosen, source = self.choice(), self.source
        if not chosen.candidate.drifts:
            return chosen
        levels = self.attempt(
            Candidate("levels", source.outputs, 1, drifts=True), lambda _: source.levels_alone()
        )
        if levels is None:
            return chosen
        lead, deviation = self.validation.lead(chosen.squares, levels.squares)
        return chosen if lead > 2 * deviation else levels

    def reject(self, entry: Entry, reason: str) -> None:
        """Move a candidate to the failures."""
        self.entries = [other for other in self.entries if other is not entry]
        self.failures.append(entry.candidate._replace(score=np.nan, failure=reason))

    def add_subspace(self, closed_loop: bool) -> None:
        """Both methods, at each horizon, ridge and order, stable and growing."""

        @functools.cache
        def sketch(span: range, horizon: int, method: str, ridge: float) -> Sketch:
            return Sketch(self.windows(span, horizon), method, ridge, not closed_loop)

        def fit(c: Candidate, stable: bool, span: range) -> StateSpace:
            model = sketch(span, c.horizon, c.method, c.ridge).model(c.order, stable)
            return self.source.in_units(model)

        settings = list(itertools.product(("cca", "ssarx"), self.horizons, _RIDGES))
        if closed_loop:
            biased = (Candidate("cca", 1, k, failure="biased by feedback") for k in self.horizons)
            self.failures.extend(biased)
            settings = [setting for setting in settings if setting[0] == "ssarx"]
        for fold, horizon in itertools.product(self.folds, self.horizons):
            with contextlib.suppress(ValueError):  # Its candidates give the reason.
                shown = sketch(fold.fitted, horizon, settings[0][0], 0.0).states_above_chance()
                self._states_shown = max(self._states_shown, shown)
        for orders in _ORDERS:
            for order, (method, horizon, ridge) in itertools.product(orders, settings):
                # Without states, all the settings give one model.
                first = (method, horizon, ridge) == settings[0]
                if order > (horizon - 1) * self.source.outputs or not (order or first):
                    continue
                candidate = Candidate(method, order, horizon, ridge)
                entry = self.attempt(candidate, functools.partial(fit, candidate, False))
                if entry is not None and not entry.candidate.growing:
                    refit = functools.partial(fit, candidate, True, self.source.everything)
                    self.entries[-1] = entry._replace(refit=refit)
                elif entry is not None or self.failures[-1].failure == _OVERFLOW:
                    self.attempt(candidate, functools.partial(fit, candidate, True))
            for start in self._starts(orders):
                drifting = self._add_drifting(start)
                self._standing[start.candidate.order] = start, drifting or start
            if self._wanted_order(_ORDERS[-1][-1]) < 0.75 * orders[-1]:
                break

    def _starts(self, orders: Sequence[int]) -> list[Entry]:
        """The choice at each of these orders."""
        plain = [entry for entry in self.entries if not entry.candidate.drifts]
        groups = ([entry for entry in plain if entry.candidate.order == n] for n in orders)
        return [self.choice(group) for group in groups if group]

    def _wanted_order(self, most: int) -> int:
        """That of the choice among the subspace fits up to an order, without its levels."""
        entries = [judged for order, (_, judged) in self._standing.items() if order <= most]
        chosen = self.choice(entries).candidate if entries else Candidate("", 0, 0)
        return chosen.order - chosen.drifts * self.source.outputs

    def add_dmd(self) -> None:
        """A long autoregression with a ridge, which also copes with more channels than samples."""
        source = self.source
        delays = max(min(_LONGEST // source.outputs, max(self.horizons, default=1)), 1)

        def fit(ridge: float, span: range) -> StateSpace:
            data = source.data(span, standardised=True)
            fit = fit_dmd(data, ridge=ridge * len(span), delays=delays, center=True)
            return source.in_units(unlabelled(fit.model))

        # With more channels than samples, the data's own scale grows with their number.
        scale = max(len(source.mean) / len(self.folds[0].fitted), 1)
        for ridge in scale * np.array(_DMD_RIDGES):
            candidate = Candidate("dmd", delays * source.outputs, delays, float(ridge))
            self.attempt(candidate, functools.partial(fit, ridge))

    def add_refined(self, objective: str, steps: int | None) -> None:
        """The best subspace fit of a few orders. The small ones have the most to gain."""
        counts = {n: parameter_count(n, self.source, objective) for n in self._standing}
        most = max((n for n, count in counts.items() if count <= _MOST_MOVING), default=0)
        if not (top := self._wanted_order(most)):
            return
        polisher = Polisher(self.source, objective, steps, max(top + top % 2, 4))
        orders = dict.fromkeys(max(round(share * top), 1) for share in _REFINED_SHARES)
        # Where steps are dear, each descent is short, and there are fewer of them too.
        for order in list(orders)[: 1 + polisher.max_steps // 10]:
            if order in self._standing:
                self._add_polished(polisher, self._standing[order][0])

    def _add_polished(self, polisher: Polisher, start: Entry) -> None:
        @functools.cache
        def polished(restrained: bool, span: range) -> Polished:
            if restrained:
                return polisher.restrained(polished(False, span))
            return polisher.descend(polisher.begin(start.fit(span), span))

        def fit(restrained: bool, span: range) -> StateSpace:
            return polisher.model(polished(restrained, span))

        def refit(restrained: bool) -> StateSpace:
            # Going on from a fold's model keeps to the optimum that was validated.
            models = [fit(restrained, fold.fitted) for fold in self.folds]
            starts = [polisher.begin(model, self.source.everything) for model in models]
            best = min(starts, key=lambda start: start.value)
            end = polisher.restrained(best) if restrained else polisher.descend(best, effort=2)
            return polisher.model(end, final=True)

        for restrained in (False, True):
            name = polisher.objective + ", restrained" * restrained
            candidate = start.candidate._replace(refined=name, score=np.nan)
            fits = (functools.partial(function, restrained) for function in (fit, refit))
            if not (entry := self.attempt(candidate, *fits)):
                break
            self._add_drifting(entry)
            if not polisher.restraint(polished(False, self.folds[0].fitted)):
                break
