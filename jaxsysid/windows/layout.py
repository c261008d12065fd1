"""The order of a window's columns in the subspace methods."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int


class Layout(NamedTuple):
    """The columns of a window, ordered as `[future inputs, past samples, future outputs]`.

    In that order, one triangular factor holds every regression of the method. Each part runs from
    its oldest sample to its newest, and a past sample is `[y, u]`.
    """

    horizon: int
    outputs: int
    inputs: int

    @property
    def past(self) -> slice:
        start = self.horizon * self.inputs
        return slice(start, start + self.horizon * (self.outputs + self.inputs))

    @property
    def width(self) -> int:
        return 2 * self.horizon * (self.outputs + self.inputs)

    @property
    def whitened(self) -> Bool[np.ndarray, " width"]:
        """The columns that get the ridge. The future inputs are regressed out in full."""
        return np.arange(self.width) >= self.past.start

    @property
    def columns(self) -> Int[np.ndarray, " width"]:
        """The place of each column in a window in time order."""
        k, p, m = self
        place = np.arange(self.width).reshape(2 * k, p + m)
        return np.concatenate([place[k:, p:].ravel(), place[:k].ravel(), place[k:, :p].ravel()])
