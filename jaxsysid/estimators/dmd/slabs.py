"""Wide DMD of outputs that are split by channel: slabs of a file, or shards on several devices.

The fit depends on the outputs only through the inner products of the samples. So it is made on a
small record with the same ones, and then each slab gives its own rows of the model.
"""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from ...core import checks
from ...core.calls import replace, run
from ...core.data import Data
from ...core.labels import Labels
from ...core.linalg import compress_rows, row_gram, symmetric
from ...core.record import Record
from ...core.result import Status
from ...windows import sources
from ...windows.reading import windows_of
from .kernel import Settings, as_fit
from .regression import Samples
from .result import DMDFit
from .ridge import Ridge


def spread_over_channels(data: Any) -> Data | None:
    """The data, unread, if it is one wide trial that is too large to load or is sharded so."""
    y = data.y if isinstance(data, Data) else data
    if len(getattr(y, "shape", ())) != 2 or y.shape[1] <= y.shape[0]:
        return None
    mesh, axes = sources.sharded_axes(y, 1, guess=True)
    if not (sources.is_too_large_to_load(y) or (axes and y.shape[1] > y.shape[0] * mesh.size)):
        return None
    if isinstance(data, Data):
        return data
    return replace(Data(np.zeros((1, 1))), y=y, labels=Labels())


def fit_in_slabs(data: Data, ridge: Any, settings: Settings) -> DMDFit:
    """`fit_dmd` of what `spread_over_channels` gave."""
    y, u = data.y, np.zeros((data.y.shape[0], 0)) if data.u is None else data.u
    mesh, axes = sources.sharded_axes(y, 1, guess=True)
    if axes:
        return run(_fit_shards, y, u, ridge, settings=settings, mesh=mesh, axes=axes)
    return _fit_file(y, u, ridge, settings)


class _Rows(NamedTuple):
    """The part of a model that belongs to some outputs, which come first in every array."""

    C: Float[Array, "outputs n"]
    K: Float[Array, "outputs n"]
    S: Float[Array, "outputs n"]
    R: Float[Array, " outputs"]
    offset: Float[Array, " outputs"]


def _cleaned(y: Array, center: bool) -> tuple[Array, Array, Bool[Array, ""]]:
    """The slab less any mean, with zeros in its gaps; that mean; whether the slab is unusable."""
    seen = jnp.isfinite(y)
    mean = jnp.where(seen, y, 0).sum(0) / jnp.maximum(seen.sum(0), 1).astype(y.dtype) * center
    return jnp.where(seen, y - mean, 0), mean, jnp.isinf(y).any() | ~seen.any(0).all()


def _inner_products(y: Array, M: Array | None, *, center: bool) -> tuple[Array, Array]:
    """Of the rows of `M y`; and for each sample its number of gaps, infinite if all is lost."""
    z, _, unusable = _cleaned(y, center)
    gaps = jnp.isnan(y).sum(1).astype(y.dtype) + jnp.where(unusable, jnp.inf, 0)
    return row_gram(z if M is None else M @ z), gaps


def _fit_compressed(
    y: Array, gaps: Array, u: Array, ridge: Array, *, settings: Settings
) -> tuple[DMDFit, Samples, Ridge]:
    record = Record(jnp.where(gaps[:, None] > 0, jnp.nan, y), u, jnp.array([len(y)]), len(y))
    windows, channels = windows_of(record, settings.delays + 1, needs_last_input=False, enough=None)
    inputs_only = jnp.arange(record.n_channels) >= record.n_outputs
    windows = replace(windows, shift=channels.mean * inputs_only * settings.center)
    samples = Samples.of(windows, channels.has_gaps)
    solution = samples.solve(ridge, settings.rank)
    regression = samples.regress(solution, ridge, settings.rank)
    # The offsets of the compressed outputs say nothing about the precision of the real ones.
    channels = channels._replace(mean=channels.mean * inputs_only)
    return as_fit(regression, windows, channels, ridge, settings), samples, solution


def _own_rows(
    y: Array, samples: Samples, solution: Ridge, ridge: Array, *, settings: Settings
) -> tuple[_Rows, Float[Array, "n n"]]:
    """A slab's rows, and its term of `Q`."""
    z, mean, _ = _cleaned(y, settings.center)
    operator, R, *_ = samples._replace(y=z).regress(solution, ridge, settings.rank)
    K = operator.K.T
    return _Rows(operator.C, K, R[:, None] * K, R, mean), symmetric((K.T * R) @ K)


def _with_rows(fit: DMDFit, rows: _Rows, Q: Array) -> DMDFit:
    D = rows.C[:, :1] * np.zeros(fit.model.n_inputs, rows.C.dtype)
    model = replace(fit.model, C=rows.C, D=D, Q=Q, R=rows.R, S=rows.S.T, y_offset=rows.offset)
    return replace(fit, model=model, _gains=rows.K.T)


def _fit_shards(
    y: Array, u: Array, ridge: Array, *, settings: Settings, mesh: Any, axes: tuple[Hashable, ...]
) -> DMDFit:
    def on_one_device(y: Array, u: Array, ridge: Array) -> tuple[DMDFit, _Rows, Array]:
        def summed(M: Array | None) -> tuple[Array, Array]:
            return lax.psum(_inner_products(y, M, center=settings.center), axes)

        compressed = compress_rows(lambda M: summed(M)[0])
        gaps = summed(None)[1]
        fit, samples, solution = _fit_compressed(compressed, gaps, u, ridge, settings=settings)
        rows, Q = _own_rows(y, samples, solution, ridge, settings=settings)
        rows, Q = jax.tree.map(lambda x: jnp.where(fit.ok, x, jnp.nan), (rows, Q))
        return fit, rows, lax.psum(Q, axes)

    whole = PartitionSpec()
    mapped = jax.shard_map(
        on_one_device,
        mesh=mesh,
        in_specs=(PartitionSpec(None, axes), whole, whole),
        out_specs=(whole, PartitionSpec(axes), whole),
        check_vma=False,
    )
    return _with_rows(*mapped(y, u, ridge))


def _fit_file(y: Any, u: Any, ridge: Any, settings: Settings) -> DMDFit:
    """Three passes over the file."""
    samples, outputs = y.shape
    order = settings.delays * (settings.rank or samples - settings.delays)
    checks.limit_elements((outputs, order), "The model of this record", "Pass a lower rank.")
    width = max(sources.CHUNK_VALUES // samples, 2 * samples)

    def slabs() -> Iterator[tuple[slice, Any]]:
        for first in sources.progress(range(0, outputs, width), "fit_dmd"):
            span = slice(first, min(first + width, outputs))
            slab = checks.real_array("y", y[:, span])
            yield span, np.pad(slab, ((0, 0), (0, width - slab.shape[1])))

    gaps = np.zeros(samples)

    def gram_of(M: Array | None) -> Array:
        gram = np.zeros((samples, samples))
        M = M if M is None else np.asarray(M)  # type: ignore[assignment]
        for _, slab in slabs():
            term, missing = run(_inner_products, slab, M, side=samples, center=settings.center)
            gram, gaps[:] = gram + term, gaps + missing
        return jnp.asarray(gram)

    with jax.enable_x64(True), jax.core.eval_context():
        compressed = np.asarray(compress_rows(gram_of))
    fit, *shared = run(_fit_compressed, compressed, gaps, u, ridge, side=samples, settings=settings)
    if fit.status != Status.OK:
        return fit

    rows = _Rows._make(np.empty(shape) for shape in [(outputs, order)] * 3 + [outputs] * 2)
    Q: Any = 0
    own_rows = partial(run, _own_rows, side=samples, copy=False, settings=settings)
    for span, slab in slabs():
        part, term = own_rows(slab, *shared, ridge)
        Q = Q + term
        for whole, values in zip(rows, part, strict=True):
            whole[span] = values[: span.stop - span.start]
    return _with_rows(fit, rows, Q)
