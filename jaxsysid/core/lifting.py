"""A linear system that takes a block of samples a step.

With few channels, every product along a record is too narrow for the processor. A block of samples
as one row makes them wide, and only the first state of each block is ever formed.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .linalg import identity
from .recursion import in_blocks, linear_recursion, observability

_ROW_VALUES = 96
_LEAST_BLOCK, _LEAST_BLOCKS = 4, 256


def block_length(time: int, channels: int, order: int) -> int:
    """How many samples to lift at once, or 0 where that would not pay."""
    length = _ROW_VALUES // max(channels, 4)
    return length if length >= _LEAST_BLOCK and time >= length * max(_LEAST_BLOCKS, order) else 0


class Lifted(NamedTuple):
    """`x[t+1] = A x + B u` and `y = C x + D u`, on rows that each hold a block of samples."""

    powers: Float[Array, "block+1 n n"]
    B: Float[Array, "block*inputs n"]
    C: Float[Array, "block*outputs n"]
    D: Float[Array, "block*inputs block*outputs"]

    @staticmethod
    def of(A: Array, B: Array, C: Array, D: Array, length: int) -> "Lifted":
        (p, m), n = D.shape, len(A)
        powers = observability(A, identity(A), length + 1)
        seen = C @ powers[:-1]
        impulses = jnp.concatenate([jnp.zeros_like(D)[None], D[None], seen[:-1] @ B])
        lags = np.maximum(np.arange(length) - np.arange(length)[:, None] + 1, 0)
        return Lifted(
            powers,
            (powers[-2::-1] @ B).mT.reshape(length * m, n),
            seen.reshape(length * p, n),
            impulses[lags].transpose(0, 3, 1, 2).reshape(length * m, length * p),
        )

    @property
    def length(self) -> int:
        return len(self.powers) - 1

    def run(
        self, u: Float[Array, "time inputs"], x0: Float[Array, " n"]
    ) -> tuple[Float[Array, "blocks block*outputs"], Float[Array, "blocks+1 n"]]:
        """The outputs, and the first state of each block."""
        rows = in_blocks(u, self.length).reshape(-(-len(u) // self.length), len(self.B))
        starts = linear_recursion(self.powers[-1], rows @ self.B, x0)
        return rows @ self.D + starts[:-1] @ self.C.T, starts

    def state_at(self, time: Int[Array, ""], u: Array, starts: Array) -> Float[Array, " n"]:
        """The state at any sample of a run."""
        block, since = jnp.divmod(time, self.length)
        lags = jnp.arange(self.length, 0, -1)
        recent = jnp.where((lags <= since)[:, None], u[jnp.maximum(time - lags, 0)], 0)
        return self.powers[since] @ starts[block] + recent.ravel() @ self.B
