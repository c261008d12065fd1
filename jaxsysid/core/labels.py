"""What a record and its models know about time and channels, apart from the numbers."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from .calls import is_traced


@dataclass(frozen=True)
class Labels:
    """Static metadata. Kernels never see it, so a change here does not recompile them."""

    dt: float = 1.0


def sampling_interval(dt: Any) -> float:
    """Check `dt`."""
    if is_traced(dt):
        raise ValueError("dt is a traced value, but it is metadata. Make it static: pass a float.")
    value = np.asarray(dt).item() if np.size(dt) == 1 else dt
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"dt={dt!r} must be a positive number: the time between two samples.")
    return float(value)
