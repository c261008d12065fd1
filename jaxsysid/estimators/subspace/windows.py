"""From a record to the covariance of its windows, as the subspace fits need it."""

import numpy as np
from jaxtyping import Array, Float, Int

from ...core.record import Record
from ...windows.covariance import Covariance, window_covariance
from ...windows.moments import Moments
from ...windows.reading import windows_of
from ...windows.survey import Channels
from .kernel import Observed, Settings


def measure(
    source: Record | Moments,
    length: int,
    columns: Int[np.ndarray, " width"],
    ridge: Array | float = 0.0,
) -> tuple[Covariance, Channels, Record | None]:
    """The covariance of the windows, the scales of the channels, and any record as it was used."""
    windows, channels = windows_of(source, length)
    record = windows.record if isinstance(source, Record) else None
    return window_covariance(windows, channels, columns, ridge), channels, record


def observe_for_any_ridge(record: Record | Moments, settings: Settings) -> Observed:
    """Measure a record, and leave the ridge to `find_states`."""
    layout = settings.layout
    return Observed.of(*measure(record, 2 * layout.horizon, layout.columns), settings)


def observe(record: Record | Moments, ridge: Float[Array, ""], settings: Settings) -> Observed:
    """Measure a record for fits at this one ridge."""
    layout = settings.layout
    if settings.method != "cca":
        return observe_for_any_ridge(record, settings)
    # One factorisation serves, if nothing needs the windows without the ridge.
    measured = measure(record, 2 * layout.horizon, layout.columns, ridge * layout.whitened)
    return Observed(*measured, feedback=None, halves=None)
