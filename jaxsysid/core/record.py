"""`Record`: the trials of a `Data` laid end to end, as the estimators' kernels read them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .data import Data, as_list

# Above this many values, a copy costs more on every call than a compilation does once.
_PADDING_LIMIT = 2**18


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)  # Every fit builds one, and a Module takes ten times as long.
class Record:
    """Packed trials. Rows from `ends[-1]` on are zero padding, and NaN is a gap."""

    y: Float[Array, "time outputs"]
    u: Float[Array, "time inputs"]
    ends: Int[Array, " trials"]
    longest: int = field(metadata={"static": True})  # No trial is longer.
    padded: bool = field(metadata={"static": True}, default=False)

    @property
    def size(self) -> int:
        """The number of rows, with padding."""
        return self.y.shape[0]

    @property
    def n_outputs(self) -> int:
        return self.y.shape[1]

    @property
    def n_inputs(self) -> int:
        return self.u.shape[1]

    @property
    def n_channels(self) -> int:
        return self.n_outputs + self.n_inputs

    @property
    def starts(self) -> Int[Array, " trials"]:
        """The first row of each trial."""
        return jnp.pad(self.ends[:-1], (1, 0))

    def rows(
        self, index: Int[Array, "*shape"], shift: Array | None = None, beyond: float = np.nan
    ) -> Float[Array, "*shape channels"]:
        """`[y, u] - shift` at these rows, and the value `beyond` past the last trial."""
        parts = [jnp.take(x, index, axis=0, mode="clip") for x in (self.y, self.u) if x.shape[1]]
        z = jnp.concatenate(parts, -1)
        return jnp.where(
            (index < self.ends[-1])[..., None], z if shift is None else z - shift, beyond
        )

    def trial_of_rows(self) -> Int[Array, " time"]:
        """The trial of each row. Padding counts as one more."""
        return jnp.cumsum(jnp.zeros(self.size, jnp.int32).at[self.ends].add(1, mode="drop"))

    def is_real(self) -> Bool[Array, " time"]:
        """Which rows are not padding."""
        return jnp.arange(self.size) < self.ends[-1]


def pack(data: Data, *, pad: bool = True) -> Record:
    """Lay the trials end to end. With `pad`, NumPy records of similar length share one shape."""
    ys = as_list(data.y)
    us = [np.zeros((sum(map(len, ys)), 0))] if data.u is None else as_list(data.u)
    lengths, channels = data.lengths, data.n_outputs + data.n_inputs
    ends: Any = np.array([*accumulate(lengths)], np.int32)
    size = sum(lengths)
    on_host = not any(isinstance(x, jax.Array) for x in ys + us)
    if pad := pad and on_host and size * channels <= _PADDING_LIMIT:
        size = padded_length(size, channels)
    longest = min(size, 1 << (max(lengths) - 1).bit_length())
    return Record(join(ys, size), join(us, size), ends, longest, pad)


def padded_length(length: int, channels: int) -> int:
    """Round a length up to one of four steps an octave, unless the record is large."""
    step = 1 << max(length.bit_length() - 3, 0)
    return length if length * channels > _PADDING_LIMIT else -(-length // step) * step


def join(parts: Sequence[Any], size: int) -> Any:
    """Concatenate `(time, channel)` arrays, and append zeros up to `size` rows."""
    missing = size - sum(map(len, parts))
    if len(parts) == 1 and not missing:
        return parts[0]
    if not parts[0].shape[1]:
        return np.zeros((size, 0))
    if any(isinstance(x, jax.Array) for x in parts):
        return jnp.concatenate([*parts, np.zeros((missing, parts[0].shape[1]), np.float32)])
    return aligned(parts, size)


def aligned(parts: Sequence[np.ndarray], size: int) -> np.ndarray:
    """`join` into memory that JAX takes as it is, where it would copy any other."""
    channels, dtype = parts[0].shape[1], parts[0].dtype
    memory = np.empty(size * channels + 16, dtype)
    start = -memory.__array_interface__["data"][0] % 64 // dtype.itemsize
    joined = memory[start : start + size * channels].reshape(size, channels)
    rows = sum(map(len, parts))
    np.concatenate(parts, out=joined[:rows])
    joined[rows:] = 0
    return joined
