"""The kernel of `fit_dmd`: from windows to a model in innovation form."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...core.linalg import symmetric
from ...core.model import StateSpace
from ...core.record import Record
from ...core.recursion import linear_recursion
from ...core.result import Status, first_failure, seal
from ...windows.gram import Sums, Windows, window_sums
from ...windows.moments import Moments
from ...windows.pooled import PooledWindows
from ...windows.reading import windows_of
from ...windows.survey import Channels
from .operator import Operator
from .regression import Regression, Samples, regress_tall
from .result import DMDFit


class Settings(NamedTuple):
    """What fixes the shapes of a DMD."""

    rank: int | None
    delays: int
    center: bool
    wide: bool  # More regressors than samples.


def dmd_windows(source: Record | Moments, settings: Settings) -> tuple[Windows, Channels]:
    """The regressors and targets, with the gaps filled if they would leave too few."""
    length, centred = settings.delays + 1, settings.center
    return windows_of(source, length, centred=centred, needs_last_input=False, enough=(0.25, 2))


def fit_source(source: Record | Moments, ridge: Array, *, settings: Settings) -> DMDFit:
    """The kernel of `fit_dmd`."""
    return fit_windows(*dmd_windows(source, settings), ridge, settings)


def fit_windows(
    windows: Windows, channels: Channels, ridge: Array, settings: Settings, sums: Sums | None = None
) -> DMDFit:
    """Regress over the regressors or over the samples, whichever are fewer."""
    if settings.wide:
        samples = Samples.of(windows, channels.has_gaps)
        regression = samples.regress(samples.solve(ridge, settings.rank), ridge, settings.rank)
    else:
        sums = window_sums(windows, channels.has_gaps) if sums is None else sums
        regression = regress_tall(windows, sums, ridge, settings.rank)
    return as_fit(regression, windows, channels, ridge, settings)


def as_fit(
    regression: Regression, windows: Windows, channels: Channels, ridge: Array, settings: Settings
) -> DMDFit:
    """Write a regression as a model."""
    operator, R, pairs, imprecise = regression
    p, K = windows.record.n_outputs, operator.K
    S = K * R if R.ndim == 1 else K @ R
    model = StateSpace(
        A=operator.A,
        B=operator.B,
        C=operator.C,
        Q=symmetric(S @ K.T),
        R=R,
        S=S,
        y_offset=channels.mean[:p] if settings.center else None,
        u_offset=channels.mean[p:] if settings.center else None,
        P0=_state_in_operation(operator, windows) if windows.record.n_inputs else None,
    )
    failures = channels.failures(ridge) | {Status.TOO_FEW_SAMPLES: pairs < 1}
    failures[Status.IMPRECISE] |= imprecise & (pairs >= 1)
    return seal(DMDFit(model, first_failure(failures), K, settings.delays))


def _state_in_operation(operator: Operator, windows: Windows) -> Float[Array, "n n"]:
    """The second moment of the state, over the start of a record or over all its moments."""
    record, gains = windows.record, jnp.concatenate([operator.K, operator.B], axis=1).T
    if isinstance(windows, PooledWindows):

        def states(rows: Array) -> Array:
            drives = rows.reshape(len(rows), windows.length, -1).swapaxes(0, 1) @ gains
            return lax.scan(lambda x, d: (x @ operator.shift.T + d, None), drives[0], drives[1:])[0]

        return windows.gram_of(states) / jnp.maximum(windows.weights.sum(), 1)
    z = windows.samples(jnp.arange(min(record.size, 4096)))
    x = linear_recursion(operator.shift, z @ gains, jnp.zeros_like(gains[0]))
    return x.T @ x / jnp.minimum(record.ends[-1], len(z)).astype(x.dtype)
