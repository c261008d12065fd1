"""Guards against fitting the noise of a record that holds few independent samples."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core.linalg import positive_or_one
from ..core.model import StateSpace

Scalar = Float[Array, ""]

_AMPLE_VALUES = 10  # For each parameter. A record with fewer is short.
_AMPLE_INDEPENDENT_VALUES = 20
_MOST_OPTIMISM = 0.25


def gain_by_chance(values: Scalar, unknowns: Scalar) -> Scalar:
    """The fall in the loss that a short record must show: Schwarz's criterion. Zero for others."""
    short = values < _AMPLE_VALUES * unknowns
    return jnp.where(short, unknowns * jnp.log(values) / (2 * values), 0)


def ringing(model: StateSpace, y_scale: Array, u_std: Array, samples: int) -> Scalar:
    """`log sqrt(1 + sum_t t |C A^(t-1) B|^2)`, standardised: the size of the Hankel operator.

    It is large for a mode that is both strong and long-lived.
    """

    def double(state: tuple, _: None) -> tuple[tuple, None]:
        power, steps, plain, weighted = state
        weighted += power @ (weighted + steps * plain) @ power.T
        return (power @ power, 2 * steps, plain + power @ plain @ power.T, weighted), None

    B, C = model.B * u_std, y_scale[:, None] * model.C
    start = model.A, jnp.ones((), B.dtype), B @ B.T, B @ B.T
    weighted = lax.scan(double, start, length=samples.bit_length() - 1)[0][3]
    return jnp.log1p(jnp.sum((C @ weighted) * C) / len(C)) / 2


def optimism(
    errors: Float[Array, "time outputs"], seen: Bool[Array, "time outputs"], unknowns: Scalar
) -> Scalar:
    """By how much the least loss flatters its model: parameters for each independent value.

    Errors that drift slowly count as that many fewer values. It is zero where it hardly matters.
    """
    pairs = seen[1:] & seen[:-1]
    sums, differences = (
        jnp.sum(jnp.where(pairs, errors[1:] + sign * errors[:-1], 0) ** 2, axis=0)
        for sign in (1, -1)
    )
    memory = jnp.maximum(sums / positive_or_one(differences), 1)  # (1 + r) / (1 - r) at lag one.
    share = unknowns / jnp.maximum(jnp.sum(seen.sum(0) / memory), 1)
    return jnp.where(share * _AMPLE_INDEPENDENT_VALUES > 1, jnp.minimum(share, _MOST_OPTIMISM), 0)
