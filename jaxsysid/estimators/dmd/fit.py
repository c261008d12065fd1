"""`fit_dmd`: ridge regression of the next sample on the last few."""

from typing import Any

from ...core import checks
from ...core.calls import run
from ...core.data import Data
from ...core.result import Status, deliver
from ...windows.moments import Moments
from ...windows.reading import as_source, packed
from .kernel import Settings, fit_source
from .result import DMDFit
from .slabs import fit_in_slabs, spread_over_channels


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
        data: A `Data`, the outputs alone, or their `Moments`.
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
    in_slabs = spread_over_channels(data)
    data = in_slabs or as_source(data, checks.count("delays", delays) // 2 + 1)
    settings, ridge = dmd_settings(data, rank, delays, center), checks.penalty("ridge", ridge)
    if in_slabs:
        fit = fit_in_slabs(in_slabs, ridge, settings)
    else:
        source, side = packed(data, pad=not settings.wide), dmd_side(data, settings)
        fit = run(fit_source, source, ridge, side=side, gaps_in=data, settings=settings)
    return deliver(fit, data, lambda status: explain_dmd(status, settings))


def dmd_settings(data: Data | Moments, rank: Any, delays: Any, center: Any) -> Settings:
    """Check the settings against the shape of the data."""
    delays = checks.count("delays", delays)
    p, channels = data.n_outputs, data.n_outputs + data.n_inputs
    if max(data.lengths) <= delays:
        raise ValueError(
            f"delays={delays} needs at least {delays + 1} consecutive samples, but y has "
            f"{max(data.lengths)} of {p} channels. Pass more samples, or fewer delays; arrays are "
            "(time, channel)."
        )
    if isinstance(data, Moments) and delays >= 2 * data.horizon:
        raise ValueError(
            f"delays={delays} is too many for moments of horizon={data.horizon}, whose windows "
            f"hold {2 * data.horizon} samples. Take the moments at horizon={delays // 2 + 1}."
        )
    regressors, pairs = delays * channels, sum(data.lengths) - delays
    if rank is not None:
        rank = checks.count("rank", rank)
        rank = rank if rank < min(regressors, pairs) else None
    center = checks.choice("center", center, (False, True))
    settings = Settings(rank, delays, center, wide=isinstance(data, Data) and regressors > pairs)
    checks.limit_side(
        dmd_side(data, settings),
        f"DMD of {pairs + delays:,} samples of {channels:,} channels at delays={delays}",
        "Use fewer delays, channels or samples.",
    )
    return settings


def dmd_side(data: Data | Moments, settings: Settings) -> int:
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
