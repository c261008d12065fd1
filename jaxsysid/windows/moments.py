"""`moments`: what the closed forms need of a record, in a size that does not grow with it."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, UInt8

from ..core import checks, printing
from ..core.calls import is_traced, replace, run
from ..core.data import Data, refuse_infinities
from ..core.labels import Labelled, Labels, combined, listing, refuse_other_sampling
from ..core.record import Record
from . import chunks, sources
from .accumulation import Totals, advance, pool
from .clock import Clock


class Moments(printing.Printable, Labelled):
    """The means and second moments of a record's windows, as an immutable pytree.

    `fit_dmd`, `fit_subspace`, `fit_pcca` and `refine_pcca` take it as their data.
    """

    totals: Totals
    forgetting: Float[Array, ""] | None
    clock: UInt8[np.ndarray, " bytes"]  # A `Clock`: where the record's times have got to.
    horizon: int = eqx.field(static=True)
    n_outputs: int = eqx.field(static=True)
    n_inputs: int = eqx.field(static=True)
    labels: Labels = eqx.field(static=True)

    @property
    def count(self) -> Float[Array, ""]:
        """The number of complete windows, or with forgetting their total weight."""
        return self.totals.windows.running.weight

    @property
    def lengths(self) -> list[int]:
        """The number of samples, as if of one trial. While that is traced, it is no limit."""
        weight = self.totals.samples.weight
        return [sys.maxsize if is_traced(weight) else math.ceil(np.max(np.asarray(weight)))]

    def update(self, chunk: Any) -> "Moments":
        """Continue the record with a chunk of any length. No window is lost at the border.

        A frame's times say where it belongs, and the samples that they skip are a gap.
        The cost is `O(samples channels^2 + horizon (horizon channels)^2)`.
        """
        return _continued(self, chunk, None, "chunk")

    def merge(self, other: "Moments") -> "Moments":
        """Pool two separate records, as trials. A later `update` continues `other`."""
        if not isinstance(other, Moments):
            raise ValueError(
                f"other is a {type(other).__name__}, not Moments. Pass "
                f"moments(other, horizon={self.horizon}), or use update to continue the record."
            )
        if other.horizon != self.horizon:
            raise ValueError(
                f"Moments of horizon={self.horizon} and horizon={other.horizon} cannot be merged. "
                "Take both at the same horizon."
            )
        self.refuse_other_channels(other, "other")
        _refuse_other_forgetting(self.forgetting, other.forgetting)
        totals = run(pool, self.totals, other.totals, copy=False, outputs=self.n_outputs)
        return replace(_knowing(self, other.labels), totals=totals, clock=other.clock)

    def refuse_other_channels(self, other: Any, name: str) -> None:
        """Raise unless a record, a model or other moments have these channels at this rate."""
        if (other.n_outputs, other.n_inputs) != (self.n_outputs, self.n_inputs):
            raise ValueError(
                f"{name} has {other.n_outputs} outputs and {other.n_inputs} inputs, but these "
                f"moments have {self.n_outputs} and {self.n_inputs}. Pass the same channels, as "
                "(time, channel), with NaN for one that was not measured."
            )
        for kind in ("outputs", "inputs"):
            mine, theirs = getattr(self.labels, kind), getattr(other.labels, kind)
            if mine and theirs and mine != theirs:
                raise ValueError(
                    f"{name} has the {kind} {listing(theirs)}, but these moments have "
                    f"{listing(mine)}. Take both from the same columns, in the same order."
                )
        refuse_other_sampling(other.labels, self.labels, name)

    def _facts(self) -> dict[str, Any]:
        facts = {"horizon": self.horizon, "windows": self.count} | printing.channels_and_dt(self)
        return facts if self.forgetting is None else facts | {"forgetting": self.forgetting}


def moments(data: Any, u: Any = None, *, horizon: int, forgetting: float | None = None) -> Moments:
    """Sum the windows of `2 * horizon` samples, in memory that does not grow with the record.

    Args:
        data: A `Data` or its outputs; an array in a file (a memmap, HDF5, Zarr), which is read in
            chunks; an iterator of consecutive chunks; or a JAX array that is sharded over time.
        u: The inputs, if `data` is an array of outputs.
        horizon: That of the fits to come. DMD can use up to `2 * horizon - 1` delays.
        forgetting: A factor under 1 by which the past fades at each sample, so that about the last
            `1 / (1 - forgetting)` count.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> y = sid.datasets.sample(sid.datasets.random_system(2, 2), 1000).y
        >>> streamed = sid.moments(y[:500], horizon=2).update(y[500:])
        >>> np.allclose(sid.fit_dmd(streamed).A, sid.fit_dmd(y).A)
        True
    """
    horizon = checks.count("horizon", horizon)
    if forgetting is not None:
        forgetting = checks.real_array("forgetting", forgetting)
        if np.ndim(forgetting) or not (is_traced(forgetting) or 0 < forgetting <= 1):
            raise ValueError(f"forgetting={forgetting} must be one number in (0, 1], like 0.999.")
        if not is_traced(forgetting) and forgetting == 1:
            forgetting = None
    blank: Any = None
    start = Moments(blank, blank, Clock().to_bytes(), horizon, 0, 0, Labels())
    return _continued(replace(start, forgetting=forgetting), data, u, "data")


def _continued(moments: Moments, y: Any, u: Any, name: str) -> Moments:
    if isinstance(y, Data) and u is not None:
        raise ValueError("data is a Data, which has its own inputs. Leave out u.")
    if u is None:
        chunks.refuse_ambiguous(y, name, first=moments.totals is None)
    if isinstance(y, Iterator):
        if u is not None:
            raise ValueError("data is an iterator. Let it yield Data(y, u), and leave out u.")
        stream = chunks.with_long_start(y) if moments.totals is None else y
        for chunk in sources.progress(stream, "moments"):
            if not _is_empty(chunk):
                moments = _continued(moments, chunk, None, "chunk")
    elif sources.is_stored(y):
        if u is not None and np.shape(u)[:1] != y.shape[:1]:
            raise ValueError(
                f"y has shape {y.shape} and u has {np.shape(u)}, but their lengths must be equal. "
                "Trim them to the same times; arrays are (time, channel)."
            )
        channels = math.prod(y.shape[1:]) + (0 if u is None else math.prod(np.shape(u)[1:]))
        rows = max(sources.CHUNK_VALUES // max(channels, 1), 64)
        for first in sources.progress(range(0, y.shape[0], rows), "moments"):
            span = slice(first, first + rows)
            chunk = np.asarray(y[span]), None if u is None else np.asarray(u[span])
            moments = _with_chunk(moments, *chunk, name, f" from sample {first:,} on")
    elif moments.totals is None or not _is_empty(y):
        moments = _with_chunk(moments, y, u, name)
    if moments.totals is None:
        raise ValueError("data is empty. Pass at least one sample.")
    return moments


def _is_empty(chunk: Any) -> bool:
    return getattr(chunk, "shape", ())[:1] == (0,)


def _with_chunk(moments: Moments, y: Any, u: Any, name: str, where: str = "") -> Moments:
    rows = chunks.as_rows(y, moments.labels, moments.n_outputs) if u is None else Data(y, u)
    clock = Clock.from_bytes(moments.clock)
    chunk = chunks.read_chunk(rows, moments.labels, clock, name)
    data = chunk.data
    if not len(chunk.y):
        return moments
    if moments.totals is None:
        channels = data.n_outputs + data.n_inputs
        checks.limit_side(
            2 * moments.horizon * channels,
            f"horizon={moments.horizon} on {channels:,} channels",
            "Choose a shorter horizon; arrays are (time, channel).",
        )
        moments = replace(
            moments, n_outputs=data.n_outputs, n_inputs=data.n_inputs, labels=data.labels
        )
    else:
        if len(clock.times) and clock.step != chunk.clock.step:
            # The first few rows gave only a rough step, or none.
            labels = chunks.with_step(moments.labels, chunk.clock.step, moments.labels.time_unit)
            moments = replace(moments, labels=labels)
        moments.refuse_other_channels(data, name)
        moments = _knowing(moments, data.labels)

    totals, forgetting = moments.totals, moments.forgetting
    # One row of NaN parts the windows as well as any number. Only forgetting counts them.
    fades = forgetting is not None
    for left_out, y, u in chunk.stretches(16 if fades else 1, split=fades):
        if left_out and forgetting is not None:
            totals = run(Totals.faded, totals, forgetting ** float(left_out), copy=False)
        totals = _advanced(totals, y, u, forgetting, 2 * moments.horizon)
    if not is_traced(totals.infinite) and np.asarray(totals.infinite):
        if not (where or sources.sharded_axes(chunk.y, 0)[1]):
            refuse_infinities(data)
        raise ValueError(f"The record holds infinities{where}. Replace them with NaN, for gaps.")
    return replace(moments, totals=totals, clock=chunk.clock.to_bytes())


def _knowing(moments: Moments, labels: Labels) -> Moments:
    """Take on the names and the step that the moments lack, unless they may be a scan's carry."""
    if is_traced(moments.count):
        return moments
    return replace(moments, labels=combined(moments.labels, labels))


def _advanced(totals: Totals, y: Any, u: Any, forgetting: Any, length: int) -> Totals:
    mesh, axes = sources.sharded_axes(y, 0, guess=True)
    if axes and len(y) < length * mesh.size:
        mesh, axes = None, ()
    if axes or is_traced(y) or is_traced(u):
        ends: Any = np.array([len(y)], np.int32)
        records = iter([Record(y, u, ends, len(y))])
    else:
        records = sources.padded_chunks(y, u)
    settings = dict(side=length * (y.shape[1] + u.shape[1]), length=length, mesh=mesh, axes=axes)
    for record in records:
        totals = run(advance, totals, record, forgetting, copy=False, **settings)
    return totals


def _refuse_other_forgetting(mine: Any, theirs: Any) -> None:
    if is_traced(mine) or is_traced(theirs):
        same = mine is not None and theirs is not None
    else:
        mine, theirs = (1.0 if x is None else float(x) for x in (mine, theirs))
        same = abs(mine - theirs) < 6e-8  # One of them may have been rounded to float32.
    if not same:
        raise ValueError(
            f"Moments of forgetting={mine} and forgetting={theirs} cannot be merged, as their "
            "windows are weighted differently. Take both with the same factor."
        )
