"""The windows of a kernel's data, be it a record or its moments."""

from ..core.record import Record
from .gram import Windows
from .imputation import with_enough_windows
from .moments import Moments
from .pooled import PooledWindows
from .survey import Channels, survey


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
