"""A DMD operator kept as thin factors, and its form as a `StateSpace`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...core.linalg import identity


class Operator(NamedTuple):
    """`y(t+1) = L sum_i (gains[i] y(t-i) + input_gains[i] u(t-i))`, with `L` None for `I`.

    As a model, block `i` of the state holds what the samples so far contribute to the output `i`
    steps on. So delayed inputs need no states of their own, and the gain `K` is `gains`.
    """

    L: Float[Array, "outputs r"] | None
    gains: Float[Array, "delays r outputs"]
    input_gains: Float[Array, "delays r inputs"]

    @staticmethod
    def of(
        L: Array | None, M: Float[Array, "r regressors"], delays: int, outputs: int
    ) -> "Operator":
        """From the coefficients on the `regressor_columns`."""
        if L is not None and L.shape[0] <= L.shape[1]:
            M = L @ M
            L = None
        y, u = jnp.split(M, [delays * outputs], axis=1)
        gains = (x.reshape(len(M), delays, x.shape[1] // delays).swapaxes(0, 1) for x in (y, u))
        return Operator(L, *gains)

    @property
    def K(self) -> Float[Array, "n outputs"]:
        return self.gains.reshape(-1, self.gains.shape[-1])

    @property
    def B(self) -> Float[Array, "n inputs"]:
        return self.input_gains.reshape(len(self.K), self.input_gains.shape[-1])

    @property
    def feedback(self) -> Float[Array, "n r"]:
        """The first block column of the state matrix."""
        return self.K if self.L is None else self.K @ self.L

    @property
    def shift(self) -> Float[Array, "n n"]:
        """The rest of the state matrix."""
        return jnp.eye(len(self.K), k=self.gains.shape[1], dtype=self.gains.dtype)

    @property
    def A(self) -> Float[Array, "n n"]:
        return self.shift + self._first_block(self.feedback)

    @property
    def C(self) -> Float[Array, "outputs n"]:
        return self._first_block(identity(self.gains) if self.L is None else self.L)

    def _first_block(self, x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, len(self.K) - x.shape[1])))


def regressor_columns(delays: int, outputs: int, inputs: int) -> Int[np.ndarray, " both"]:
    """The places of `[y(t), y(t-1), ..., u(t), u(t-1), ..., y(t+1)]` in a window."""
    place = np.arange((delays + 1) * (outputs + inputs)).reshape(delays + 1, -1)
    past = place[-2::-1]
    return np.concatenate(
        [past[:, :outputs].ravel(), past[:, outputs:].ravel(), place[-1, :outputs]]
    )
