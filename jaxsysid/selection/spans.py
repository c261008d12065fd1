"""Stretches of a record whose trials lie end to end, in shapes that compiled programs share."""

import copy
import functools
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..core.bridge import bridge
from ..core.calls import replace, run
from ..core.data import Data
from ..core.labels import Labels
from ..core.linalg import unless_constant
from ..core.model import StateSpace
from ..core.record import Record, pack, padded_length
from ..inference.trials import Trial, stack, stack_like
from ..windows.reading import windows_of

_HELD_OUT = 0.3
_FILLING_WINDOW = 12
_MOST_SEARCHED = 2**15  # Samples. The choice rests on this many at each end of a longer record.


class Fold(NamedTuple):
    """The rows that a candidate is fitted to, and those that judge it."""

    fitted: range
    held_out: range


def folds(samples: int) -> list[Fold]:
    """Hold out the end of the record, and then its beginning. What is fitted stays in one piece."""
    searched = min(samples, _MOST_SEARCHED)
    held = round(_HELD_OUT * searched)
    return [
        Fold(range(samples - searched, samples - held), range(samples - held, samples)),
        Fold(range(held, searched), range(held)),
    ]


def standardise(values: Float[np.ndarray, "time channels"]) -> tuple[Any, Any, Any]:
    """The channels at zero mean and unit variance, with their gaps, and their means and scales."""
    gaps = np.isnan(values)
    # About a measured value, a constant cancels exactly.
    level = np.nanmax(values, 0) if gaps.any() else values[0]
    z, seen = np.where(gaps, 0, values - level), len(values) - gaps.sum(0)
    rest = z.sum(0) / seen
    z = np.where(gaps, 0, z - rest)
    std = unless_constant(np.sqrt(np.einsum("tc,tc->c", z, z) / seen), level)
    return np.where(gaps, np.nan, z / np.where(std > 0, std, np.inf)), level + rest, std


class Source:
    """A record in float64 on the host, and the mean and scale of each channel of `[y, u]`."""

    def __init__(self, data: Data):
        self.outputs, self.inputs = data.n_outputs, data.n_inputs
        self.values = np.concatenate([np.hstack(trial, dtype=np.float64) for trial in data.trials])
        self.ends = np.cumsum(data.lengths)
        self.starts = self.ends - data.lengths
        self.everything = range(len(self.values))
        self.standardised, self.mean, self.std = standardise(self.values)
        self.per_std = (self.std > 0) / np.where(self.std > 0, self.std, 1)
        self._template = data
        self._data: Data = self.data(self.everything)
        self._stacks = stack(self._data)

    @functools.cached_property
    def filled(self) -> Float[np.ndarray, "time channels"]:
        """`standardised`, with the gaps filled that `fit_subspace` could fill."""
        record = pack(self.data(self.everything, standardised=True))
        return np.asarray(run(_filled, record))[: len(self.values)]

    def completed(self) -> tuple["Source", Bool[np.ndarray, " time"]]:
        """A copy without gaps, and the rows that could only be bridged rather than drawn."""
        other, guess = copy.copy(self), self.mean + self.std * run(bridge, self.filled)
        other.values = np.where(np.isnan(self.values), guess, self.values)
        return other, np.isnan(self.filled).any(1)

    def pieces(self, span: range) -> tuple[Int[np.ndarray, " trials"], Int[np.ndarray, " trials"]]:
        """The first row and the length of each trial's part in a span, which may be empty."""
        first, last = (np.clip(row, self.starts, self.ends) for row in (span.start, span.stop))
        return first, last - first

    def data(self, span: range, *, standardised: bool = False) -> Data:
        """The span as a record of its own, without labels."""
        values = self.standardised if standardised else self.values
        trials = [values[i : i + n] for i, n in zip(*self.pieces(span), strict=True) if n]
        y, u = [x[:, : self.outputs] for x in trials], [x[:, self.outputs :] for x in trials]
        return replace(self._template, y=y, u=u if self.inputs else None, labels=Labels())

    def stacks(self, span: range, room: int) -> tuple[list[Trial], list[Int[np.ndarray, "k time"]]]:
        """The span, in the shapes of every span of up to `room` rows, and the rows that it has."""
        firsts, lengths = (stack_like(self._data, list(x)) for x in self.pieces(span))
        stacks, rows = [], []
        for whole, first, length in zip(self._stacks, firsts, lengths, strict=True):
            time = np.arange(min(whole.y.shape[1], padded_length(room, self.values.shape[1])))
            rows.append(first[:, None] + time)
            values = self.values.take(rows[-1], axis=0, mode="clip")
            values[time >= length[:, None]] = 0
            signals: Any = np.split(values, [self.outputs], axis=2)
            stacks.append(Trial(signals[0], signals[1], length.astype(np.int32)))
        return stacks, rows

    def room_to_fit(self, span: range) -> int:
        """A short record gives its folds its own shape, so that one program also does the refit."""
        return max(len(span), min(len(self.values), _MOST_SEARCHED))

    def levels_alone(self) -> StateSpace:
        """The model that claims nothing: each output wanders, whatever the inputs do."""
        p, m, rows = self.outputs, self.inputs, len(self.values)
        noise = np.ma.masked_invalid(np.diff(self.standardised[:, :p], axis=0)).var(0) / 2
        blank = StateSpace(A=0.0, B=np.zeros((1, m)), C=np.zeros((p, 1)), R=noise.filled(1) + 1e-12)
        return with_drift(resized(self.in_units(blank), 0), self.std[:p] ** 2, rows)

    def in_units(self, model: StateSpace) -> StateSpace:
        """A model of the standardised channels, in the units of the record."""
        p = self.outputs
        y_unit: Float[np.ndarray, " outputs"] = self.std[:p]
        return replace(
            model,
            B=model.B * self.per_std[p:],
            C=y_unit[:, None] * model.C,
            D=y_unit[:, None] * model.D * self.per_std[p:],
            R=model.R * y_unit * (y_unit if model.R.ndim == 1 else y_unit[:, None]),
            S=model.S * y_unit,
            y_offset=self.mean[:p] + y_unit * model.y_offset,
            u_offset=self.mean[p:] + self.std[p:] * model.u_offset,
        )


def _filled(record: Record) -> Float[Array, "time channels"]:
    record = windows_of(record, _FILLING_WINDOW, enough=(1.0, 2**20))[0].record
    return jnp.concatenate([record.y, record.u], axis=1)


def with_drift(
    model: StateSpace, variances: Float[np.ndarray, " outputs"], samples: int
) -> StateSpace:
    """Add a level to each output, which wanders by about this variance in this many samples."""
    n, p = model.order, model.n_outputs
    model = resized(model, n + p)
    A, C, Q, P0 = cast(tuple[Any, ...], (model.A, model.C, model.Q, model.P0))
    # A memory far longer than the record, but finite, so that the model stays stable.
    A[n:, n:] = (1 - 0.01 / min(samples, 10_000)) * np.eye(p)
    C[:, n:] = np.diag(np.sqrt(variances))
    Q[n:, n:] = np.eye(p) / samples
    if P0 is not None:
        P0[n:, n:] = np.eye(p)
    return model


def resized(model: StateSpace, order: int) -> StateSpace:
    """Add states that nothing drives and nothing sees, or drop them again."""

    def resize(x: np.ndarray, *axes: int) -> np.ndarray:
        result = np.zeros([order if axis in axes else n for axis, n in enumerate(x.shape)])
        shared = tuple(map(slice, np.minimum(x.shape, result.shape)))
        result[shared] = x[shared]
        return result

    axes = dict(A=(0, 1), B=(0,), C=(1,), Q=(0, 1), S=(0,), P0=(0, 1))
    fields = {name: getattr(model, name) for name in axes}
    return replace(model, **{k: resize(x, *axes[k]) for k, x in fields.items() if x is not None})
