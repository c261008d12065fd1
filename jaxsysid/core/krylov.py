"""The spectral radius of a large matrix from its products with vectors alone."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .doubling import radius
from .linalg import epsilon, positive_or_one

Vector = Float[Array, " n"]

_ROUNDS, _STEPS_PER_ROUND = 192, 4
_BASIS = 32
_SMALLER_BASIS = 24


def krylov_radius(
    apply: Callable[[Vector], Vector], start: Vector
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The spectral radius of `apply` to about 1e-5, and whether to trust that.

    Power steps leave a vector with only the outermost poles in it, and Arnoldi's method tells those
    apart. If they are too many for it, a smaller basis gives another answer.
    """

    def power_steps(_: Array, x: Vector) -> Vector:
        for _step in range(_STEPS_PER_ROUND):
            x = apply(x)
        return _unit(x)

    H = _arnoldi(apply, lax.fori_loop(0, _ROUNDS, power_steps, start))
    value, check = radius(H, 21), radius(H[:_SMALLER_BASIS, :_SMALLER_BASIS], 21)
    return value, jnp.abs(value - check) < 1e-5 * value


def _unit(x: Vector) -> Vector:
    return x * lax.rsqrt(positive_or_one(jnp.sum(x**2)))


def _arnoldi(apply: Callable[[Vector], Vector], first: Vector) -> Float[Array, "basis basis"]:
    """The transpose of `apply` on an orthonormal basis of the first powers of `first`."""

    def extend(state: tuple[Array, Vector], index: Array) -> tuple[tuple[Array, Vector], Array]:
        basis, newest = state
        basis, rest = basis.at[index].set(newest), apply(newest)
        parts = jnp.zeros(_BASIS, first.dtype)
        for _ in range(2):
            overlap = basis @ rest
            parts, rest = parts + overlap, rest - overlap @ basis
        # Once the basis holds all of the vector, what is left is rounding.
        size = jnp.linalg.norm(rest)
        live = size > 16 * epsilon(rest) * jnp.linalg.norm(parts)
        return (basis, live * _unit(rest)), parts.at[index + 1].set(live * size, mode="drop")

    empty = jnp.zeros((_BASIS, len(first)), first.dtype)
    return lax.scan(extend, (empty, first), jnp.arange(_BASIS))[1]
