"""How well a candidate predicts the held-out parts of a record, and whether another does better."""

from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core.calls import run
from ..core.model import Model, StateSpace
from ..inference.predictions import forecast_errors
from ..inference.score import prediction_errors
from ..inference.steps import Filter
from ..inference.trials import Trial, deviations, each_trial
from .spans import Fold, Source

Squares = Float[np.ndarray, "folds blocks leads outputs"]

_BLOCKS = 8  # Of each held-out part. How they disagree gives the standard error of a comparison.
_LEADS = 4
_SETTLING = 32  # The most samples that only set the state of a forecast.
_MOST_FILTERED = 10_000  # Values in a record, up to which forecasts treat its gaps exactly.
_TIE = 1e-3, 2e-2  # As shares of the error: the first is always a tie, and over the second never.
_ROUNDING = 1e-6  # Of an output's spread.


class Validation:
    """The measure of `score` on held-out rows: of a simulation, or of forecasts up to `steps`."""

    def __init__(self, source: Source, folds: list[Fold], steps: int | None):
        self.leads: tuple[int, ...] | None = None
        settling = history = 0
        if steps is not None:
            self.leads = tuple(
                np.unique(np.linspace(1, steps, _LEADS).round().astype(int)).tolist()
            )
            longest = min(len(folds[0].held_out), int(np.max(source.ends - source.starts)))
            settling = int(np.clip((longest - steps) // 4, 1, _SETTLING))
            history = settling + steps
        spans = [range(max(fold.held_out.start - history, 0), fold.held_out.stop) for fold in folds]
        room = len(folds[0].held_out) + history
        read, scored = _as_read(source, history)
        self._parts, self._values = [], read.values
        earliest = settling + np.array(self.leads or (1,)) - 1
        for (_, held_out), (stacks, rows) in zip(folds, _stacks(read, spans, room), strict=True):
            blocks = [(row - held_out.start) * _BLOCKS // len(held_out) for row in rows]
            masks = [scored.take(row, axis=0, mode="clip") for row in rows]
            counted = [
                _counted(*each, earliest) for each in zip(stacks, masks, blocks, strict=True)
            ]
            self._parts.append((stacks, blocks, counted))
        self._weights = source.per_std[: source.outputs] ** 2
        self._spread = np.stack([self._about_the_mean(*part) for part in self._parts])

    @property
    def is_empty(self) -> bool:
        """Whether gaps leave nothing to judge by."""
        return not any(mask.any() for *_, counted in self._parts for mask in counted)

    def _about_the_mean(self, stacks: list[Trial], blocks: list, counted: list) -> np.ndarray:
        kept = [np.where(c, t.y[:, :, None], 0) for t, c in zip(stacks, counted, strict=True)]
        count = np.maximum(sum(c.sum((0, 1)) for c in counted), 1)
        mean = sum(y.sum((0, 1)) for y in kept) / count
        return self._by_block([y - mean for y in kept], blocks, counted)

    def _by_block(self, errors: list, blocks: list, counted: list) -> np.ndarray:
        sums = np.zeros((_BLOCKS, *errors[0].shape[2:]))
        for error, block, mask in zip(errors, blocks, counted, strict=True):
            squares = np.where(mask, error, 0).reshape(block.size, -1) ** 2
            sums += ((block.ravel() == np.arange(_BLOCKS)[:, None]) @ squares).reshape(sums.shape)
        return sums * self._weights

    def squares(self, models: list[Any]) -> Squares:
        """The squared errors of one model for each fold. They are NaN or infinite on overflow."""
        sums = []
        for model, (stacks, blocks, counted) in zip(models, self._parts, strict=True):
            options: dict[str, Any] = dict(gaps_in=self._values, leads=self.leads, copy=False)
            errors = run(_errors, model, stacks, self._weights, **options)
            with np.errstate(over="ignore", invalid="ignore"):
                sums.append(self._by_block(errors, blocks, counted))
        return np.stack(sums)

    def error(self, squares: Squares) -> float:
        """`1 - score / 100`: the mean over leads and outputs, and the geometric one over folds."""
        return float(_relative(squares.sum(1), self._spread.sum(1)))

    def variances(self, squares: Squares) -> Float[np.ndarray, " outputs"]:
        """The mean squared error of each standardised output."""
        counts = sum(mask.sum((0, 1, 2)) for *_, counted in self._parts for mask in counted)
        return squares.sum((0, 1, 2)) / np.maximum(counts, 1)

    def lead(self, better: Squares, worse: Squares) -> tuple[float, float]:
        """By how much one error is under the other, and the standard error of that."""
        # The jackknife: each block of each fold is left out in turn.
        shape = self._spread.shape[:2]
        kept = 1 - np.eye(shape[0] * shape[1]).reshape(-1, *shape)
        *errors, spread = (
            np.einsum("jfb,fblp->jflp", kept, x) for x in (worse, better, self._spread)
        )
        leads = _relative(errors[0], spread) - _relative(errors[1], spread)
        deviation = np.std(leads) * np.sqrt(len(leads) - 1)
        return self.error(worse) - self.error(better) - _ROUNDING, float(deviation)

    def ties(self, squares: Squares, best: Squares) -> bool:
        """Whether the best leads by under two standard errors, and by too little to matter."""
        least = self.error(best)
        if self.error(squares) > least * (1 + _TIE[1]) + _ROUNDING:
            return False
        lead, deviation = self.lead(best, squares)
        return lead <= max(2 * deviation, _TIE[0] * least)


def _relative(squares: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Reduces the axes of folds, leads and outputs. What does not vary is left out."""
    varies = spread > _ROUNDING**2 * spread.max(-3, keepdims=True) + _ROUNDING**4
    ratios = np.sqrt(squares / np.where(varies, spread, np.inf))
    count = varies.sum((-2, -1))
    logs = np.log(ratios.sum((-2, -1)) / np.maximum(count, 1) + _ROUNDING**2)
    return np.exp(np.sum(logs * (count > 0), -1) / np.maximum(np.sum(count > 0, -1), 1))


def _as_read(source: Source, history: int) -> tuple[Source, Bool[np.ndarray, "time outputs"]]:
    """The record as forecasts read it, and the values that they are scored on.

    Filtering a large record's gaps exactly would take seconds a candidate. Draws make it a complete
    record of the same process. Those are never scored, nor is what follows an outage.
    """
    gaps = np.isnan(source.values)
    measured = ~gaps[:, : source.outputs]
    if not (history and gaps.size >= _MOST_FILTERED and 0 < gaps.mean() <= 0.5):
        return source, measured
    completed, bridged = source.completed()
    clear = np.convolve(bridged, np.ones(history + 1))[: len(bridged)] == 0
    return (completed, measured & clear[:, None]) if clear.mean() > 0.5 else (source, measured)


def _stacks(source: Source, spans: list[range], room: int) -> list[tuple[list[Trial], list]]:
    """`Source.stacks` of each span, less as many empty trials as keeps their shapes alike."""
    parts = [source.stacks(span, room) for span in spans]
    for group, each in enumerate(zip(*(stacks for stacks, _ in parts), strict=True)):
        most = max(1, *(np.count_nonzero(trials.length) for trials in each))
        for trials, (stacks, rows) in zip(each, parts, strict=True):
            kept = np.argsort(trials.length == 0, kind="stable")[:most]
            stacks[group], rows[group] = jax.tree.map(itemgetter(kept), (trials, rows[group]))
    return parts


def _counted(
    trials: Trial, scored: np.ndarray, block: np.ndarray, earliest: np.ndarray
) -> np.ndarray:
    """Which errors count, by trial, time, lead and output."""
    time = np.arange(block.shape[1])
    inside = (block >= 0) & (time < trials.length[:, None])
    settled = time[:, None] >= earliest
    return (inside[..., None] & scored)[:, :, None] & settled[..., None]


def _errors(
    model: Model, stacks: list[Trial], weights: Array, *, leads: tuple[int, ...] | None
) -> list[Float[Array, "stack time leads outputs"]]:
    stacks = [deviations(model, trials) for trials in stacks]
    if leads and isinstance(model, StateSpace):
        at_each_lead = partial(forecast_errors, Filter.of(model), leads=leads)
        return [jnp.stack(each_trial(at_each_lead, s), axis=2) for s in stacks]
    by_lead = [prediction_errors(model, stacks, weights, lead) for lead in leads or (None,)]
    return [jnp.stack(errors, axis=2) for errors in zip(*by_lead, strict=True)]
