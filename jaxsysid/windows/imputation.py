"""Filling the gaps of a record that has too few complete windows to fit.

This is stochastic EM on the Gaussian of a window: estimate its covariance, draw the missing
values given their neighbours, and repeat. Conditional means would make the record look more
predictable than it is, and so narrow every forecast band; draws do not. They come from a fixed
key, so the result is a function of the data.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float

from ..core.bridge import bridge
from ..core.calls import replace
from ..core.linalg import cholesky, epsilon, identity
from ..core.record import Record
from ..core.routes import rarely
from ..core.spectra import eigh
from .gram import Windows, block_toeplitz, window_sums
from .lags import lag_sums
from .survey import Channels

_PASSES = 8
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
    time, empty = jnp.arange(len(z)), jnp.isnan(z).all(1)
    after = lax.cummin(jnp.where(empty, len(z), time), reverse=True)
    return after - lax.cummax(jnp.where(empty, -1, time)) - 1 > longest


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
    def improve(state: tuple, key: Array) -> tuple[tuple, None]:
        mean, cov, _ = state
        draw = mean + _draw(cov, z - mean, seen, trial, key)
        filled = replace(record, y=jnp.where(outage, jnp.nan, draw), u=draw[:, :0])
        windows = Windows(filled, mean, length, allowed=jnp.ones(size, bool))
        gram, total, count = window_sums(windows, jnp.array(True))
        count = jnp.maximum(count, 1)
        return (mean + total[:channels] / count, gram / count, draw), None

    start = (jnp.zeros(channels, z.dtype), _pairwise_covariance(z, seen, length), z)
    return lax.scan(improve, start, jax.random.split(jax.random.key(0), _PASSES))[0][2]


def _pairwise_covariance(z: Array, seen: Array, length: int) -> Float[Array, "width width"]:
    """From all pairs of samples that were both measured, shifted until it is definite."""

    def lagged(x: Array) -> Array:
        def read(index: Array) -> Array:
            return jnp.take(x, index, axis=0, mode="fill", fill_value=0)

        return lag_sums(read, len(x), x.shape[1], length)[0]

    cov = block_toeplitz(lagged(z) / jnp.maximum(lagged(seen.astype(z.dtype)), 1))
    return cov + 1.5 * jnp.maximum(-eigh(cov)[0][-1], 0) * identity(cov)


def _draw(cov: Array, z: Array, seen: Array, trial: Array, key: Array) -> Array:
    """Draw the gaps from front to back, given what lies behind and what was measured just ahead."""
    size, channels = z.shape
    length = len(cov) // channels
    stride = length // 3
    behind = length - 2 * stride
    cov = cov + epsilon(cov) ** 0.6 * identity(cov)
    root = cholesky(cov)

    @jax.checkpoint
    def step(past: Array, start: Array) -> tuple[Array, Array]:
        rows = start + jnp.arange(-behind, 2 * stride)
        owner = jnp.repeat(jnp.where(rows < 0, -1, trial[rows]), channels)
        ahead = jnp.take(seen, rows[behind:], axis=0, mode="fill", fill_value=False)
        known = jnp.pad(ahead, ((behind, 0), (0, 0)), constant_values=True).ravel()
        values = jnp.concatenate([past, z[rows[behind:]]]).ravel()
        joint = jnp.where(owner == owner[:, None], cov, 0)
        factor = cholesky(jnp.where(known & known[:, None], joint, identity(cov)))
        # A free draw, corrected by its misfit to the known values, is a conditional draw.
        free = root @ jax.random.normal(jax.random.fold_in(key, start), (len(cov),), jnp.float32)
        guess = free + joint @ cho_solve((factor, True), jnp.where(known, values - free, 0))
        window = jnp.where(known, values, guess).reshape(length, channels)
        return window[stride : behind + stride], window[behind : behind + stride]

    past = jnp.zeros((behind, channels), z.dtype)
    return lax.scan(step, past, jnp.arange(0, size, stride))[1].reshape(-1, channels)[:size]
