"""What `find_modes` reads of a record: a few standardised signals, and their window moments."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core.calls import replace, run
from ..core.data import Data, as_list
from ..core.record import Record, pack
from ..estimators.subspace.feedback import shows_feedback
from ..windows.covariance import window_covariance
from ..windows.layout import Layout
from ..windows.reading import windows_of
from .spans import standardise

_MOST_SIGNALS = 32
_USUAL_SIDE, _LARGEST_SIDE = 240, 1000  # Of the past, for an automatic horizon.
_HORIZONS = np.array([3, 4, 6, 8, 12, 16, 20, 24, 30, 40, 50, 60, 80, 120, 160, 240, 320, 480])


class WindowMoments(NamedTuple):
    """The covariance of the windows, with columns as in `layout`."""

    cov: Float[np.ndarray, "width width"]
    layout: Layout
    windows: int
    overlap: Float[np.ndarray, " horizon"]  # The share of the windows with another this far on.


def signals(data: Data) -> tuple[Data, Float[np.ndarray, "signals outputs"]]:
    """Standardise the outputs, and reduce many to their principal components.

    Also gives the map from those signals back to the outputs.
    """
    y = np.concatenate([np.asarray(trial, np.float64) for trial in as_list(data.y)])
    gaps = np.isnan(y)
    z, _, std = standardise(y)
    z, back = np.where(gaps, 0, z), None
    if (most := int(np.clip(len(y) // 200, 4, _MOST_SIGNALS))) < data.n_outputs:
        basis = _principal_directions(z, most)
        for _ in range(10 * gaps.any()):
            z = np.where(gaps, z @ basis.T @ basis, z)
        z, back = z @ basis.T, basis * std
        gaps = np.broadcast_to(gaps.mean(1, keepdims=True) > 0.7, z.shape)
    trials = np.split(np.where(gaps, np.nan, z), np.cumsum(data.lengths)[:-1])
    inputs = None if data.u is None else [np.asarray(u, np.float64) for u in as_list(data.u)]
    return replace(data, y=trials, u=inputs), np.diag(std) if back is None else back


def _principal_directions(z: np.ndarray, count: int) -> Float[np.ndarray, "count outputs"]:
    """By a few rounds of subspace iteration, whose cost is linear in the number of channels."""
    basis = np.random.default_rng(0).standard_normal((z.shape[1], min(2 * count, z.shape[1])))
    for _ in range(3):
        basis = np.linalg.qr(z.T @ (z @ basis))[0]
    scores = z @ basis
    return (basis @ np.linalg.eigh(scores.T @ scores)[1][:, : -count - 1 : -1]).T


def suitable_horizon(data: Data) -> int:
    """Two periods of the slow vibration, as far as the record's length and a fair cost allow."""
    channels, lengths = data.n_outputs + data.n_inputs, np.array(data.lengths)
    wanted = np.clip(min(_USUAL_SIDE, lengths.sum() / 40) / channels, 20, 60)
    wanted = max(wanted, 2 / _slow_frequency(data))
    measured = np.mean([np.isfinite(y).mean() for y in data.y])
    windows = measured * np.maximum(lengths[:, None] - 2 * _HORIZONS + 1, 0).sum(0)
    needed = np.where(_HORIZONS > 12, 12, 5) * channels * _HORIZONS
    affordable = channels * _HORIZONS <= _LARGEST_SIDE
    possible = _HORIZONS[affordable & (windows >= np.maximum(needed, measured * lengths.sum() / 2))]
    if not possible.size:
        return int(_HORIZONS[0])
    return int(possible[min(np.searchsorted(possible, wanted), len(possible) - 1)])


def _slow_frequency(data: Data) -> float:
    """In cycles a sample, the frequency below which lies a quarter of the power, less any drift."""
    y = np.nan_to_num(max(data.y, key=len)[:16384])
    length = min(len(y), 2048)
    segments = y[: len(y) // length * length].reshape(-1, length, y.shape[1])
    spectra = np.fft.rfft(segments * np.hanning(length)[:, None], axis=1)[:, 3:]
    power = np.cumsum(np.r_[0, np.sum(spectra.real**2 + spectra.imag**2, axis=(0, 2))])
    return (np.searchsorted(power, power[-1] / 4) + 2) / length


def window_moments(data: Data, horizon: int) -> tuple[WindowMoments, bool]:
    """The moments of the outputs as they are, and of standardised inputs; and any feedback."""
    layout = Layout(horizon, data.n_outputs, data.n_inputs)
    cov, complete, feedback = run(_window_moments, pack(data), side=layout.width, layout=layout)
    count = int(np.count_nonzero(complete))
    pairs = [np.count_nonzero(complete[lag:] & complete[: -lag or None]) for lag in range(horizon)]
    overlap = np.array(pairs) / max(count, 1)
    return WindowMoments(np.asarray(cov), layout, count, overlap), bool(feedback)


def _window_moments(
    record: Record, *, layout: Layout
) -> tuple[Array, Bool[Array, " time"], Array | None]:
    # Gaps are filled even in a long record, or weak modes would rest on a few of its windows.
    windows, channels = windows_of(record, 2 * layout.horizon, enough=(0.5, 1000))
    # Only the test for feedback reads the factor. Without it, a ridge spares the careful route.
    ridge = jnp.full(windows.width, not layout.inputs, channels.mean.dtype)
    moments, feedback = window_covariance(windows, channels, layout.columns, ridge), None
    if layout.inputs:
        feedback = shows_feedback(moments, layout, windows.record, channels, None)
    scale = channels.scale.at[layout.outputs :].set(1)
    unit = jnp.tile(scale, windows.length)[layout.columns]
    return moments.cov * jnp.outer(unit, unit), windows.complete(), feedback
