"""Windows with gaps, marginalised exactly at a cost that follows the size of the gaps.

Such a window takes the values that make it most likely, and pays for the room around them. With
`Λ` the precision of a window and `m` its missing places:

    p(seen) = p(filled) det(Λmm / 2 pi)^-1/2
"""

import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float, Int

from ...core.calls import is_traced, replace
from ...core.data import Data, as_list
from ...core.linalg import cholesky, epsilon, identity, inverse_factor, transposed
from ...core.record import Record
from ...core.routes import any_in_batch
from ...windows.lags import sum_over_chunks
from .factors import log_determinant


class Gapped(eqx.Module):
    """Some windows of a record, none of which lacks more than `capacity` values."""

    y: Float[Array, "time outputs"]  # Zero in the gaps: a kernel that returns NaN has failed.
    gaps: Bool[Array, "time outputs"]
    starts: Int[Array, " time"]  # Only the first `count` are real.
    count: Int[Array, ""]
    capacity: int = eqx.field(static=True)


def capacities(data: Data, length: int) -> tuple[int, ...]:
    """The groups to sort the windows into, by the most values that they may lack.

    A group of capacity zero is read through its moments. The others make room for the bulk of the
    windows with gaps, and for the rest.
    """
    width = length * data.n_outputs
    if any(map(is_traced, as_list(data.y))):
        return 0, width // 2, width
    gaps = [np.isnan(np.asarray(y)) for y in as_list(data.y)]
    if not any(gap.any() for gap in gaps):
        return (0,)
    totals = [np.r_[0, gap.sum(1).cumsum()] for gap in gaps]
    missing = np.concatenate([total[length:] - total[:-length] for total in totals])
    complete, missing = np.sum(missing == 0), missing[(missing > 0) & (missing < width)]
    if not missing.size:
        return (0,)
    # Few sizes, so that records with similar gaps share a compiled program.
    sizes = [math.ceil(width * sixteenths / 16) for sixteenths in (1, 2, 4, 6, 8, 12, 16)]
    bulk = min(sizes, key=lambda size: np.where(missing <= size, size**3, width**3).sum())
    groups = (bulk,) if missing.max() <= bulk else (bulk, width)
    return (0, *groups) if complete > missing.size / 4 else groups


def sort_windows(
    record: Record, length: int, sizes: tuple[int, ...]
) -> tuple[tuple[Gapped, ...], Int[Array, " time"]]:
    """The groups of these `capacities` but zero, and how many values each of their windows has."""
    width = length * record.n_outputs
    first, trial = jnp.arange(record.size), record.trial_of_rows()
    last = jnp.minimum(first + length - 1, record.size - 1)
    gaps = jnp.isnan(record.y)
    before = jnp.pad(jnp.cumsum(gaps.sum(1)), (1, 0))
    missing = before[last + 1] - before[first]
    usable = (first + length <= record.ends[-1]) & (trial == trial[last]) & (missing < width)
    groups = []
    for fewer, most in zip((-1, *sizes), sizes, strict=False):
        member = usable & (missing > fewer) & (missing <= most)
        if most:
            starts = jnp.flatnonzero(member, size=record.size)
            groups.append(Gapped(jnp.where(gaps, 0, record.y), gaps, starts, member.sum(), most))
        else:
            usable &= ~member
    return tuple(groups), jnp.where(usable, width - missing, 0)


@jax.custom_jvp
def gapped_deviance(
    group: Gapped, whitener: Float[Array, "rows width"], mean: Float[Array, "length outputs"]
) -> Float[Array, ""]:
    """`filled' Λ filled + log det Λmm` summed over a group, where `Λ = whitener' whitener`."""
    return _deviance_and_slopes(group, whitener, mean)[0]


@partial(gapped_deviance.defjvp, symbolic_zeros=True)
def _derivative(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    group, whitener, mean = primals
    with jax.default_matmul_precision("highest"):
        deviance, *slopes = _deviance_and_slopes(*primals)
        change = jnp.zeros_like(deviance)
        for slope, tangent in zip(slopes, tangents[1:], strict=True):
            if not isinstance(tangent, SymbolicZero):
                change += jnp.sum(slope * tangent)
        if not isinstance(tangents[0].y, SymbolicZero):

            def of_record(y: Array) -> Array:
                return _deviance_and_slopes(replace(group, y=y), whitener, mean)[0]

            change += jax.jvp(of_record, (group.y,), (tangents[0].y,))[1]
    return deviance, change


def _deviance_and_slopes(group: Gapped, whitener: Array, mean: Array) -> tuple[Array, Array, Array]:
    """The slopes are those of complete windows, averaged over the gaps, so one pass gives all."""
    size, width, slots = len(group.y), mean.size, jnp.arange(group.capacity)
    rows = int(np.clip(2**17 // (group.capacity**2 + width), 8, max(size // 8, 8)))
    # Columns of unit length, so that the precision neither overflows nor depends on units.
    unit = lax.stop_gradient(jnp.linalg.norm(whitener, axis=0))
    whitener /= unit
    # Unused slots point past the window, at independent variables of unit variance.
    precision = block_diag(whitener.T @ whitener, jnp.eye(group.capacity, dtype=unit.dtype))
    precision += (group.capacity + 8) * epsilon(unit) * identity(precision)

    def part(index: Array) -> tuple[Array, ...]:
        real, each = (index < group.count)[:, None], jnp.arange(len(index))[:, None]
        span = group.starts[index][:, None] + jnp.arange(len(mean))
        missing = group.gaps[span].reshape(-1, width) & real
        z = jnp.where(missing | ~real, 0, (group.y[span] - mean).reshape(-1, width)) * unit
        slot = jnp.where(missing, jnp.cumsum(missing, axis=1) - 1, group.capacity)
        places = jnp.tile(width + slots, (len(z), 1))
        places = places.at[each, slot].set(jnp.arange(width), mode="drop")
        pairs = places[:, :, None] * len(precision) + places[:, None]

        root = cholesky(precision.ravel()[pairs])
        inverse = inverse_factor(root)
        pull = jnp.take_along_axis(z @ precision[:width], places, axis=1)
        fill = jnp.sum(jnp.sum(inverse * pull[:, None], 2)[..., None] * inverse, 1)
        z = z.at[each, places].add(-fill, mode="drop")
        white = z @ whitener.T
        deviance = jnp.sum(white**2) + log_determinant(root) + 2 * jnp.sum(missing * jnp.log(unit))
        doubt = jnp.zeros_like(precision).ravel().at[pairs].add(inverse.mT @ inverse)
        return deviance, transposed(white) @ z, white.sum(0), doubt.reshape(precision.shape)

    @jax.checkpoint
    def total() -> tuple[Array, Array, Array]:
        deviance, cross, white, doubt = sum_over_chunks(part, size, rows, group.count)
        slope = 2 * (cross + whitener @ doubt[:width, :width]) / unit
        return deviance, slope, (-2 * white @ whitener * unit).reshape(mean.shape)

    nothing = jax.tree.map(jnp.zeros_like, (unit[0], whitener, mean))
    return lax.cond(any_in_batch(group.count > 0), total, lambda: nothing)
