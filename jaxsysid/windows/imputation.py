"""Filling the gaps of a record that has too few complete windows to fit.

This is stochastic EM on the Gaussian of a window: estimate its covariance, draw the missing
values given their neighbours, and repeat. Conditional means would make the record look more
predictable than it is, and so narrow every forecast band; draws do not. They come from a fixed
key, so the result is a function of the data.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.bridge import bridge
from ..core.calls import replace
from ..core.linalg import cholesky, epsilon, identity, whiten
from ..core.record import Record
from ..core.routes import rarely, scan_until
from ..core.spectra import eigh
from .draws import draw_gaps
from .gram import Windows, block_toeplitz, window_sums
from .lags import lag_sums
from .survey import Channels

_MOST_PASSES = 8
_USUAL_WIDTH = 192  # Each step factorises a matrix as wide as the window.
_MOST_CHANNELS = 256


def with_enough_windows(windows: Windows, channels: Channels, share: float, count: int) -> Windows:
    """Fill the gaps if under `share` of the windows, and fewer than `count`, are complete."""
    record = windows.record

    def too_few() -> Array:
        complete = windows.complete().sum()
        possible = jnp.sum(jnp.maximum(record.ends - record.starts - windows.length + 1, 0))
        # Outputs that are never measured twice running would be filled with pure invention.
        fillable = (jnp.isfinite(jnp.diff(record.y, axis=0)).any(1) & record.is_real()[1:]).any()
        return (complete < share * possible) & (complete < count) & fillable & ~channels.unusable

    needed = rarely("gaps", channels.has_gaps, too_few, lambda: jnp.array(False))

    def filled() -> tuple[Array, Array]:
        raw = record.rows(jnp.arange(record.size))
        # Scaled before the gaps go back in, or they would spoil the derivative of the scale.
        z = jnp.where(jnp.isnan(raw), 0, raw - channels.mean) / channels.scale
        guess = _impute(record, jnp.where(jnp.isnan(raw), jnp.nan, z), windows.length)
        fillable = needed & jnp.isnan(raw) & ~_in_outage(raw, windows.length)[:, None]
        guess = jnp.where(fillable, channels.mean + channels.std * guess, raw)
        y, u = jnp.split(jnp.where(record.is_real()[:, None], guess, 0), [record.n_outputs], axis=1)
        return y, u

    y, u = rarely("mostly gaps", needed, filled, lambda: (record.y, record.u))
    return replace(windows, record=replace(record, y=y, u=u))


def _in_outage(z: Float[Array, "time channels"], longest: int) -> Bool[Array, " time"]:
    """Rows in a run of more than `longest` with nothing measured, which stay a gap."""
    empty, window = jnp.isnan(z).all(1), ((longest + 1,), (1,))
    starts = lax.reduce_window(jnp.pad(empty, longest), True, lax.bitwise_and, *window, "VALID")
    return lax.reduce_window(starts, False, lax.bitwise_or, *window, "VALID")


class _Pass(NamedTuple):
    mean: Float[Array, " channels"]
    cov: Float[Array, "width width"]
    draw: Float[Array, "time channels"]
    number: Int[Array, ""]
    settled: Bool[Array, ""]


def _impute(record: Record, z: Float[Array, "time channels"], length: int) -> Array:
    """Fill a standardised record."""
    size, channels = z.shape
    length = min(max(length, 4), max(3, _USUAL_WIDTH // channels), size // (3 * channels))
    if length < 3 or channels > _MOST_CHANNELS:  # No covariance of that size can be estimated.
        return bridge(z)
    seen = jnp.isfinite(z)
    z = jnp.where(seen, z, 0)
    outage = _in_outage(jnp.where(seen, z, jnp.nan), length)[:, None]
    trial = record.trial_of_rows()

    @jax.checkpoint
    def improve(state: _Pass) -> _Pass:
        cov = state.cov + epsilon(z) ** 0.6 * identity(state.cov)
        root, key = cholesky(cov), jax.random.fold_in(jax.random.key(0), state.number)
        draw = state.mean + draw_gaps(cov, root, z - state.mean, seen, trial, key)
        filled = replace(record, y=jnp.where(outage, jnp.nan, draw), u=draw[:, :0])
        windows = Windows(filled, state.mean, length, allowed=jnp.ones(size, bool))
        gram, total, count = window_sums(windows, jnp.array(True))
        count = jnp.maximum(count, 1)
        # Sampling alone would move each entry of this by about `count ** -0.5`.
        change = whiten(root, whiten(root, gram / count - state.cov).T)
        settled = jnp.all(count * jnp.mean(change**2, axis=0) < 1)
        return _Pass(
            state.mean + total[:channels] / count, gram / count, draw, state.number + 1, settled
        )

    cov = _pairwise_covariance(z, seen, length)
    start = _Pass(jnp.zeros(channels, z.dtype), cov, z, jnp.int32(0), jnp.array(False))
    return scan_until(improve, lambda state: state.settled, start, _MOST_PASSES)[0].draw


def _pairwise_covariance(z: Array, seen: Array, length: int) -> Float[Array, "width width"]:
    """From all pairs of samples that were both measured, shifted until it is definite."""

    def lagged(x: Array) -> Array:
        def read(index: Array) -> Array:
            return jnp.take(x, index, axis=0, mode="fill", fill_value=0)

        return lag_sums(read, len(x), x.shape[1], length)[0]

    cov = block_toeplitz(lagged(z) / jnp.maximum(lagged(seen.astype(z.dtype)), 1))
    return cov + 1.5 * jnp.maximum(-eigh(cov)[0][-1], 0) * identity(cov)
