"""What a DMD fit returns."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...core import checks
from ...core.calls import run
from ...core.result import Result


class DMDFit(Result):
    """A DMD fit: `.model`, `.ok` and `.status`, and the dense operators, formed when read.

    Attributes:
        A: The operator on `[y(t); y(t-1); ...]`: with delays, a companion matrix.
        B: The operator on `[u(t); u(t-1); ...]`.
    """

    _gains: Float[Array, "delays r outputs"]
    delays: int = eqx.field(static=True)

    @property
    def A(self) -> Float[Array, "stacked stacked"]:
        side = self.delays * self.model.n_outputs
        remedy = "Use .model, whose small A has the same nonzero eigenvalues."
        checks.limit_elements((side, side), "The dense operator", remedy)
        return run(_dense, self.model.C, self._gains, delays=self.delays, companion=True)

    @property
    def B(self) -> Float[Array, "stacked delayed_inputs"]:
        return run(_dense, self.model.C, self.model.B, delays=self.delays, companion=False)


def _dense(C: Array, gains: Array, *, delays: int, companion: bool) -> Array:
    *batch, p, n = C.shape
    r, width = n // delays, gains.shape[-1]
    blocks = gains.reshape(*batch, delays, r, width).swapaxes(-2, -3)
    top = C[..., :r] @ blocks.reshape(*batch, r, delays * width)
    below = companion * jnp.eye((delays - 1) * p, delays * width, dtype=C.dtype)
    return jnp.concatenate([top, jnp.broadcast_to(below, (*batch, *below.shape))], axis=-2)
