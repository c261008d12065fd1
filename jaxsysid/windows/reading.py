"""From an estimator's data to its windows, be it a record or its moments."""

from collections.abc import Iterator
from typing import Any

from ..core import checks
from ..core.calls import replace
from ..core.data import Data, as_data
from ..core.labels import Labels
from ..core.record import Record, pack
from . import sources
from .gram import Windows
from .imputation import with_enough_windows
from .moments import Moments, moments
from .pooled import PooledWindows
from .survey import Channels, survey


def as_source(data: Any, horizon: Any) -> Data | Moments:
    """The data of a closed form: its moments if it is not in one device's memory."""
    if isinstance(data, Moments):
        return data
    y, u = (data.y, data.u) if isinstance(data, Data) else (data, None)
    # Moments give another B and D than the record does, so a guess is not enough for those.
    spread = sources.sharded_axes(y, 0, guess=u is None)[1]
    if not (spread or isinstance(y, Iterator) or sources.is_too_large_to_load(y)):
        return as_data(data)
    if horizon is None:
        raise ValueError("data is streamed or sharded, so it is read only once. Pass a horizon.")
    result = moments(y, u, horizon=horizon)
    return replace(result, labels=data.labels) if isinstance(data, Data) else result


def own_horizon(source: Data | Moments, horizon: Any) -> Any:
    """The horizon that was asked for, or that of the moments."""
    if isinstance(source, Data):
        return horizon
    if horizon is not None and checks.count("horizon", horizon) != source.horizon:
        raise ValueError(
            f"horizon={horizon}, but the moments were taken at horizon={source.horizon}. Leave "
            "horizon out, or take the moments again."
        )
    return source.horizon


def packed(source: Data | Moments, *, pad: bool = True) -> Record | Moments:
    """The source as a kernel takes it."""
    if isinstance(source, Data):
        return pack(source, pad=pad)
    return replace(source, labels=Labels(), forgetting=None, clock=None)


def windows_of(
    source: Record | Moments,
    length: int,
    *,
    centred: bool = True,
    needs_last_input: bool = True,
    enough: tuple[float, int] | None = (0.7, 10),
) -> tuple[Windows, Channels]:
    """Gaps are filled unless `enough` windows are whole: a share, or so many for each column."""
    channels = source.totals.channels() if isinstance(source, Moments) else survey(source)
    shift = channels.mean if centred else None
    if isinstance(source, Moments):
        return PooledWindows.of(source.totals, source.n_outputs, length, shift), channels
    windows = Windows(source, shift, length, needs_last_input)
    if enough:
        windows = with_enough_windows(windows, channels, enough[0], enough[1] * windows.width)
    return windows, channels
