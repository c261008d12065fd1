"""From a record to the covariance of its windows, as the subspace fits need it."""

import numpy as np
from jaxtyping import Array, Float, Int

from ..core.record import Record
from ..windows.covariance import Covariance, window_covariance
from ..windows.gram import Windows
from ..windows.imputation import with_enough_windows
from ..windows.survey import Channels, survey
from .subspace_model import Observed, Settings


def enough_windows(record: Record, channels: Channels, length: int) -> Windows:
    """The windows of a record, with its gaps filled if they leave too few."""
    windows = Windows(record, channels.mean, length)
    return with_enough_windows(windows, channels, share=0.7, count=10 * windows.width)


def measure(
    record: Record, length: int, columns: Int[np.ndarray, " width"], ridge: Array
) -> tuple[Covariance, Channels, Record]:
    """The covariance of the windows, the scales of the channels, and the record as it was used."""
    channels = survey(record)
    windows = enough_windows(record, channels, length)
    return window_covariance(windows, channels, columns, ridge), channels, windows.record


def observe(record: Record, ridge: Float[Array, ""], settings: Settings) -> Observed:
    """Measure a record for fits at this one ridge."""
    layout = settings.layout
    if settings.method != "cca":
        return Observed.of(
            *measure(record, 2 * layout.horizon, layout.columns, 0 * ridge), settings
        )
    # One factorisation serves, if nothing needs the windows without the ridge.
    measured = measure(record, 2 * layout.horizon, layout.columns, ridge * layout.whitened)
    return Observed(*measured, feedback=False, halves=None)
