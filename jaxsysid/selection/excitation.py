"""What the inputs allow: whether they excite the plant, and whether they react to its outputs."""

import numpy as np
from jaxtyping import Array, Float

from ..core.calls import run
from ..core.result import Status
from ..estimators.adequacy import window_failure
from ..estimators.subspace.feedback import shows_feedback
from ..windows.covariance import Covariance
from ..windows.layout import Layout
from ..windows.survey import Channels
from .sketches import WindowRows, flat, regress, upper_factor

_COMPACT = 16  # Past outputs in an ARX fit. A loop that needs no more is always taken as one.
_UNUSED = Channels(np.zeros(0), np.zeros(0), np.False_, np.False_)  # type: ignore[arg-type]


def has_feedback(windows: WindowRows) -> bool:
    """Whether the outputs drive the inputs. The windows should be long enough to hold the state."""
    moments, layout = _moments(windows)
    return bool(run(_feedback, moments, _UNUSED, layout=layout))


def bias_matters(
    whole: WindowRows, halves: list[WindowRows], inputs: Float[np.ndarray, "time inputs"]
) -> bool:
    """Whether a consistent fit of a closed loop is nearer the truth than a biased one.

    It is not if it takes so many parameters that it varies by more than the bias. As in Hausman's
    test, the bias is the distance from an ARX fit to an impulse response that ignores the feedback.
    The ARX fits of the record's two halves show the variance.
    """
    k, p = len(whole.samples) // 2, whole.outputs
    newest_first = [windows.samples[k::-1, :, 1:] for windows in (whole, *halves)]
    lags = min(range(1, k + 1), key=lambda n: _bic(newest_first[0][: n + 1], p, whole.windows))
    if lags * p <= _COMPACT:
        return True
    # On the unit circle, since the response of an unstable plant has no size in time.
    spectrum = np.fft.rfft(np.nan_to_num(inputs) * np.hanning(len(inputs))[:, None], axis=0)[1:]
    delays = np.exp(-2j * np.pi * np.fft.rfftfreq(len(inputs))[1:, None] * np.arange(k + 1))

    def transfer(samples: np.ndarray, regressors: np.ndarray, delays: np.ndarray) -> np.ndarray:
        taps = regress(samples[0, :p], flat(regressors)).reshape(p, *regressors.shape[:2])
        return np.tensordot(delays, taps, axes=(1, 1))

    def consistent(samples: np.ndarray) -> np.ndarray:
        arx = transfer(samples, samples[1 : lags + 1], delays[:, 1 : lags + 1])
        return np.linalg.solve(np.eye(p) - arx[..., :p], arx[..., p:] @ spectrum[..., None])

    both, first, second = map(consistent, newest_first)
    biased = transfer(newest_first[0], newest_first[0][:, p:], delays) @ spectrum[..., None]
    return bool(np.linalg.norm(both - biased) > 2 * np.linalg.norm(first - second))


def _bic(newest_first: np.ndarray, outputs: int, windows: int) -> float:
    y, past = newest_first[0, :outputs], flat(newest_first[1:])
    errors = y - regress(y, past) @ past
    size = np.linalg.slogdet(errors @ errors.T + 1e-14 * np.eye(outputs))[1]
    return size + outputs * len(past) * np.log(windows) / windows


def excites_too_little(windows: WindowRows) -> bool:
    """Whether an input is constant, or has too few frequencies even for these windows."""
    moments, layout = _moments(windows)
    return bool(run(_failure, moments, _UNUSED, layout=layout) == Status.WEAK_INPUT)


def _feedback(moments: Covariance, channels: Channels, *, layout: Layout) -> Array:
    return shows_feedback(moments, layout, None, channels, None)


def _failure(moments: Covariance, channels: Channels, *, layout: Layout) -> Array:
    return window_failure(moments, channels, layout, moments.ridge[0], 0)


def _moments(windows: WindowRows) -> tuple[Covariance, Layout]:
    length, channels, _ = windows.samples.shape
    layout = Layout(length // 2, windows.outputs, channels - windows.outputs)
    rows = windows.samples.reshape(layout.width, -1)[layout.columns]
    mean, rows = rows[:, 0], rows[:, 1:]
    ridge = 1.0 * ~rows.any(1)  # A constant channel stands in as unrelated noise.
    lower = upper_factor(np.vstack([rows.T, np.diag(ridge)])).T
    fields = lower, rows @ rows.T, ridge, mean, np.float64(windows.windows), np.False_
    return Covariance(*fields), layout  # type: ignore[arg-type]
