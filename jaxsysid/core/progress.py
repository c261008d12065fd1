"""The progress bar of a long direct call."""

import warnings
from collections.abc import Iterable
from typing import Any

_QUIET_SECONDS = 2.0


def progress(
    iterable: Iterable | None = None, *, desc: str, unit: str, total: int | None = None
) -> Any:
    """A tqdm bar that appears only if the work takes a while, and leaves no trace."""
    with warnings.catch_warnings(action="ignore"):  # It falls back to text without ipywidgets.
        from tqdm.auto import tqdm

    return tqdm(iterable, desc=desc, unit=unit, total=total, leave=False, delay=_QUIET_SECONDS)
