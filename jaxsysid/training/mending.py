"""Repairs to a start that is too far off for small steps: its growth, its gain, its offsets.

A fitted model needs none of them. `refine` compares its result with the start as it was given.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core.calls import replace
from ..core.doubling import mirror_poles, radius
from ..core.linalg import epsilon, positive_or_one, safe_sqrt, unless_constant
from ..core.model import StateSpace
from ..core.routes import rarely
from ..inference.trials import Trial, total
from .trajectory import forced_states

Flag = Bool[Array, ""]
Scalar = Float[Array, ""]

_FAR = 3  # Standard deviations.


class Spread(NamedTuple):
    """Of each channel, over what the masks keep."""

    mean: Float[Array, " channels"]
    std: Float[Array, " channels"]  # Zero for a constant channel.

    @staticmethod
    def of(stacks: list[Array], masks: list[Array]) -> "Spread":
        def average(stacks: list[Array]) -> Array:
            kept = [jnp.where(mask, x, 0) for x, mask in zip(stacks, masks, strict=True)]
            return total(kept) / jnp.maximum(total(masks), 1)

        # A gap that is masked only after it is squared would spoil the derivative.
        stacks = [jnp.where(mask, x, 0) for x, mask in zip(stacks, masks, strict=True)]
        rough = average(stacks)
        mean = rough + average([x - rough for x in stacks])
        std = safe_sqrt(average([(x - mean) ** 2 for x in stacks]))
        return Spread(mean, unless_constant(std, mean))

    def is_far_from(self, offset: Float[Array, " channels"]) -> Flag:
        rounding = 4 * epsilon(offset) * jnp.abs(offset)
        return jnp.any(jnp.abs(offset - self.mean) > _FAR * self.std + rounding)


def mend_growth(
    model: StateSpace, rho: Scalar, stacks: list[Trial]
) -> tuple[StateSpace, Scalar, Flag]:
    """Mirror poles whose growth would drown a simulation. Also gives the new radius."""
    longest = jnp.concatenate([trials.length for trials in stacks]).max()
    drowns = longest * jnp.log(rho) > -jnp.log(epsilon(rho)) / 2

    def mirrored() -> tuple[Array, Array]:
        A = jnp.where(drowns, mirror_poles(model.A), model.A)
        return A, radius(A)

    A, rho = rarely("unstable", drowns, mirrored, lambda: (model.A, rho))
    return replace(model, A=A), rho, drowns


def mend_offsets(
    model: StateSpace, time_constants: Scalar, y: Spread, u: Spread
) -> tuple[StateSpace, Flag]:
    """A plant that settles many times within the record is in equilibrium at about its means."""
    far = (y.is_far_from(model.y_offset) | u.is_far_from(model.u_offset)) & (time_constants > 10)
    y_offset = jnp.where(far, y.mean, model.y_offset)
    return replace(model, y_offset=y_offset, u_offset=jnp.where(far, u.mean, model.u_offset)), far


def mend_gain(
    model: StateSpace, rho: Scalar, stacks: list[Trial], y: Spread, u: Spread
) -> tuple[StateSpace, Flag]:
    """Shrink each output whose response to the inputs is far wider than the data."""

    def shrinkage() -> Array:
        centred = [t._replace(u=(t.u - u.mean) * t.is_real[..., None]) for t in stacks]
        states = forced_states(model.A / jnp.maximum(rho, 1), model.B, centred)
        outputs = [x @ model.C.T + t.u @ model.D.T for x, t in zip(states, centred, strict=True)]
        width = Spread.of(outputs, [trials.is_real[..., None] for trials in stacks]).std
        return jnp.where((width > _FAR * y.std) & (rho < 1), y.std / positive_or_one(width), 1)

    first = jnp.abs(model.C @ model.B) + jnp.abs(model.C @ model.A @ model.B) + jnp.abs(model.D)
    suspect = jnp.any(first @ u.std > 10 * _FAR * y.std)
    scale = rarely("wrong gain", suspect, shrinkage, lambda: jnp.ones_like(y.std))
    scale = jnp.where(suspect, scale, 1)[:, None]
    return replace(model, C=scale * model.C, D=scale * model.D), jnp.any(scale < 1)
