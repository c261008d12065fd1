"""`fit_dmd`: ridge regression of the next sample on the last few."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core import checks
from ..core.calls import run
from ..core.data import Data, as_data
from ..core.linalg import symmetric
from ..core.model import StateSpace
from ..core.record import Record, pack
from ..core.recursion import linear_recursion
from ..core.result import Status, deliver, first_failure, seal
from ..windows.gram import Sums, Windows, window_sums
from ..windows.imputation import with_enough_windows
from ..windows.survey import Channels, survey
from .dmd_operator import DMDFit, Operator
from .dmd_regression import regress_tall, regress_wide


def fit_dmd(
    data: Any,
    *,
    ridge: float = 0.0,
    rank: int | None = None,
    delays: int = 1,
    center: bool = False,
) -> DMDFit:
    """Fit `y(t+1) = A y(t) + B u(t)` by dynamic mode decomposition with a ridge.

    With `Z = [X0; U0]` the samples and `X1` their successors, `[A B] = X1 Z' (Z Z' + ridge I)^-1`.
    The cost is `O(large small^2)`, where those are the numbers of samples and of regressors in
    either order: more channels than samples never form a square array of channels.

    Args:
        data: A `Data`, or the outputs alone.
        ridge: The penalty on `|[A B]|^2`, in the squared units of the data. At 0, rank-deficient
            data gives the solution of least norm.
        rank: Keep only this many singular values of `Z`.
        delays: Regress on this many of the latest samples, of the outputs and of the inputs.
        center: Take each channel's mean off first. The model keeps it as its offset.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> sid.fit_dmd(0.9 ** np.arange(20)).A.round(9)
        array([[0.9]])
    """
    data = as_data(data)
    settings = dmd_settings(data, rank, delays, center)
    record = pack(data, pad=not settings.wide)
    ridge = checks.penalty("ridge", ridge)
    side = dmd_side(data, settings)
    fit = run(fit_record, record, ridge, side=side, gaps_in=data, settings=settings)
    return deliver(fit, data, lambda status: explain_dmd(status, settings))


class Settings(NamedTuple):
    """What fixes the shapes of a DMD."""

    rank: int | None
    delays: int
    center: bool
    wide: bool  # More regressors than samples.


def dmd_settings(data: Data, rank: Any, delays: Any, center: Any) -> Settings:
    """Check the settings against the shape of the data."""
    delays = checks.count("delays", delays)
    p, channels = data.n_outputs, data.n_outputs + data.n_inputs
    if max(data.lengths) <= delays:
        raise ValueError(
            f"delays={delays} needs at least {delays + 1} consecutive samples, but y has "
            f"{max(data.lengths)} of {p} channels. Pass more samples, or fewer delays; arrays are "
            "(time, channel)."
        )
    regressors, pairs = delays * channels, sum(data.lengths) - delays
    if rank is not None:
        rank = checks.count("rank", rank)
        rank = rank if rank < min(regressors, pairs) else None
    center = checks.choice("center", center, (False, True))
    settings = Settings(rank, delays, center, wide=regressors > pairs)
    checks.limit_side(
        dmd_side(data, settings),
        f"DMD of {pairs + delays:,} samples of {channels:,} channels at delays={delays}",
        "Use fewer delays, channels or samples.",
    )
    return settings


def dmd_side(data: Data, settings: Settings) -> int:
    """The side of the largest square matrix in the fit: its Gram matrix, or its state matrix."""
    rank, delays, _, wide = settings
    pairs = sum(data.lengths) - delays
    gram = pairs if wide else (delays + 1) * (data.n_outputs + data.n_inputs)
    return max(gram, delays * min(data.n_outputs, rank or pairs))


def explain_dmd(status: Status, settings: Settings) -> str | None:
    """The message for a failure that only the values could reveal."""
    if status != Status.TOO_FEW_SAMPLES:
        return None
    return (
        f"The gaps leave no run of {settings.delays + 1} samples to fit at "
        f"delays={settings.delays}. Pass more samples, or fewer delays."
    )


def dmd_windows(record: Record, channels: Channels, settings: Settings) -> Windows:
    """The regressors and targets, with the gaps filled if they would leave too few."""
    shift = channels.mean if settings.center else None
    windows = Windows(record, shift, settings.delays + 1, needs_last_input=False)
    return with_enough_windows(windows, channels, share=0.25, count=2 * windows.width)


def fit_record(record: Record, ridge: Array, *, settings: Settings) -> DMDFit:
    """The kernel of `fit_dmd`."""
    channels = survey(record)
    return fit_windows(dmd_windows(record, channels, settings), channels, ridge, settings)


def fit_windows(
    windows: Windows, channels: Channels, ridge: Array, settings: Settings, sums: Sums | None = None
) -> DMDFit:
    """Regress, and write the result as a model in innovation form."""
    if settings.wide:
        regression = regress_wide(windows, channels.has_gaps, ridge, settings.rank)
    else:
        sums = window_sums(windows, channels.has_gaps) if sums is None else sums
        regression = regress_tall(windows, sums, ridge, settings.rank)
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
    failures = {
        Status.BAD_DATA: channels.unusable,
        Status.NEGATIVE_RIDGE: ~(ridge >= 0),
        Status.TOO_FEW_SAMPLES: pairs < 1,
        Status.IMPRECISE: imprecise | channels.imprecise,
    }
    return seal(DMDFit(model, first_failure(failures), K, settings.delays))


def _state_in_operation(operator: Operator, windows: Windows) -> Float[Array, "n n"]:
    """The second moment of the state over the start of the record."""
    record = windows.record
    z = windows.samples(jnp.arange(min(record.size, 4096)))
    drive = z @ jnp.concatenate([operator.K, operator.B], axis=1).T
    x = linear_recursion(operator.shift, drive, jnp.zeros_like(drive[0]))
    return x.T @ x / jnp.minimum(record.ends[-1], len(z)).astype(x.dtype)
