"""The likelihood of all the windows of a record under a probabilistic CCA model."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from ...core.calls import run
from ...core.data import Data
from ...core.linalg import inverse_factor, whiten
from ...core.record import Record
from ...windows.covariance import Covariance, window_covariance
from ...windows.moments import Moments
from ...windows.reading import packed, windows_of
from ...windows.survey import Channels
from .factors import log_determinant, posterior_qr
from .gaps import Gapped, capacities, gapped_deviance, sort_windows


class Tally(NamedTuple):
    """All that the likelihood needs of the windows, in the data's units."""

    root: Float[Array, "width width"]  # `root root'` is the covariance of the complete windows.
    mean: Float[Array, " width"]
    complete: Float[Array, ""]  # How many windows those moments cover.
    windows: Float[Array, ""]  # Those that hold any value at all.
    values: Float[Array, ""]  # Measured ones, summed over the windows.
    gapped: tuple[Gapped, ...] = ()


def tally_moments(moments: Covariance, channels: Channels) -> Tally:
    """From the covariance of complete, standardised windows in time order, without a ridge."""
    length = len(moments.mean) // len(channels.mean)
    std, mean = jnp.tile(channels.std, length), jnp.tile(channels.mean, length)
    count = moments.count
    return Tally(
        std[:, None] * moments.lower, mean + std * moments.mean, count, count, count * len(std)
    )


def read_windows(data: Data | Moments, length: int) -> tuple[Tally, Channels]:
    """Read the windows of a record, once and apart from any model, so in the data's precision."""
    side = length * data.n_outputs
    sizes = capacities(data, length) if isinstance(data, Data) else (0,)
    return run(_read_windows, packed(data), side=side, length=length, sizes=sizes)


def _read_windows(
    source: Record | Moments, *, length: int, sizes: tuple[int, ...]
) -> tuple[Tally, Channels]:
    windows, channels = windows_of(source, length, enough=None)
    record = windows.record
    zeros = jnp.zeros(windows.width, record.y.dtype)
    if 0 in sizes:
        moments = window_covariance(windows, channels, np.arange(windows.width))
        tally = tally_moments(moments, channels)
    else:
        tally = Tally(jnp.diag(zeros), zeros, zeros[0], zeros[0], zeros[0])
    if not any(sizes):
        return tally, channels
    groups, seen = sort_windows(record, length, sizes)
    tally = tally._replace(
        windows=tally.windows + jnp.sum(seen > 0),
        values=tally.values + seen.astype(zeros.dtype).sum(),
        gapped=groups,
    )
    return tally, channels


def window_log_likelihood(
    tally: Tally,
    loadings: Float[Array, "2 half n"],
    roots: Float[Array, "2 half half"],
    mean: Float[Array, "length outputs"],
) -> Float[Array, ""]:
    """The sum over the windows of the log density of their measured values."""
    n = loadings.shape[-1]
    Q, R = posterior_qr(whiten(roots, loadings).reshape(-1, n))
    inverse = block_diag(*inverse_factor(roots))
    # `whitener' whitener` is the precision. As a projection, it loses nothing where noise is faint.
    whitener = jnp.pad(inverse, ((0, n), (0, 0))) - Q @ (Q[:-n].T @ inverse)

    spread = jnp.column_stack([tally.root, tally.mean - mean.ravel()])
    deviance = tally.complete * jnp.sum((whitener @ spread) ** 2)
    deviance += tally.windows * (log_determinant(roots) + log_determinant(R))
    deviance += sum(gapped_deviance(group, whitener, mean) for group in tally.gapped)
    return -(deviance + tally.values * math.log(2 * math.pi)) / 2
