"""Matrix powers by repeated squaring: the spectral radius, Lyapunov and Riccati equations.

These need only products and solves, so they differentiate and run on every device, which
eigenvalue and Schur decompositions do not.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .linalg import epsilon, identity, positive_or_one, probe, symmetric

Square = Float[Array, "n n"]


def _mantissa_bits(x: Array) -> int:
    return int(jnp.finfo(x.dtype).nmant)


def _square_repeatedly(A: Square, times: int) -> tuple[Square, Array, Array]:
    """`A^k / bound^k` for `k = 2^times`, the squared norms on the way, and `bound`."""

    def square(power: Array, _: None) -> tuple[Array, Array]:
        size = jnp.sum(power**2)
        return power @ power / positive_or_one(size), size

    largest = positive_or_one(lax.stop_gradient(jnp.max(jnp.abs(A))))
    power, sizes = lax.scan(square, A / largest, length=times)
    weights = 0.5 ** jnp.arange(1, times + 1, dtype=A.dtype)
    return power, sizes, largest * jnp.exp(weights @ jnp.log(jnp.where(sizes == 0, 1, sizes)))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def radius(A: Square, squarings: int | None = None) -> Float[Array, ""]:
    """`|A^k|^(1/k)` for `k = 2^squarings`: an upper bound that falls to the spectral radius."""
    _, sizes, bound = _square_repeatedly(A, (squarings or _mantissa_bits(A) - 2) + 1)
    return jnp.where(sizes[-1] == 0, 0, bound)


@radius.defjvp
def _radius_derivative(squarings: int | None, primals: tuple, tangents: tuple) -> tuple:
    value = radius(primals[0], squarings)
    return value, value * _relative_change(*primals, *tangents)


def _relative_change(A: Square, change: Square) -> Float[Array, ""]:
    """Of the radius, from the determinant of `A` on the subspace that its powers end in.

    The derivative of the powers themselves would be wrong for a complex pair: it keeps the turning
    of their phase.
    """
    power = _square_repeatedly(lax.stop_gradient(A), _mantissa_bits(A) - 8)[0]
    U, strengths, Vt = jnp.linalg.svd(power)
    kept = strengths > epsilon(A) ** 0.5 * strengths[0]
    block = jnp.where(kept & kept[:, None], Vt @ A @ U, identity(A))
    gradient = (U * kept) @ jnp.linalg.solve(block, kept[:, None] * Vt) / kept.sum(dtype=A.dtype)
    return jnp.sum(jnp.where(jnp.isfinite(gradient), gradient, 0).T * change)


def rough_radius(A: Square) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The spectral radius to about 1e-5, at a fifth of the cost, and whether to trust even that.

    It squares in float32, and takes the last doublings on a vector. Far from normal matrices, whose
    squares are much smaller than their size suggests, lose too many digits that way.
    """

    def apply(vector: Array, _: None) -> tuple[Array, Array]:
        size = jnp.sum(vector**2)
        return power @ vector * lax.rsqrt(positive_or_one(size)), size

    power, sizes, bound = _square_repeatedly(A.astype(jnp.float32), 13)
    _, growth = lax.scan(apply, probe((len(A),), power), length=65)
    rest = jnp.mean(jnp.log(positive_or_one(growth[1:]))) / 2**14
    return (bound * jnp.exp(rest)).astype(A.dtype), (sizes[1:].min() > 1e-5) & (growth[-1] > 0)


@jax.custom_jvp
def with_radius_derivative(value: Float[Array, ""], A: Square) -> Float[Array, ""]:
    """`value`, which was found to be the spectral radius of `A` by a route with no derivative."""
    return value


@with_radius_derivative.defjvp
def _given_radius_derivative(primals: tuple, tangents: tuple) -> tuple:
    value, A = primals
    return value, value * _relative_change(A, tangents[1])


def radius_tolerance(x: Array) -> float:
    """How far rounding can carry a pole past the unit circle; a double pole moves by its root."""
    return 1e-7 if x.dtype == jnp.float64 else 1e-5


def decays(A: Square, limit: float = 1.0) -> Bool[Array, ""]:
    """Whether the spectral radius is under `limit`. It stops at the first power that shows it."""

    def undecided(state: tuple) -> Array:
        size = jnp.sum(state[0] ** 2)
        return (size >= 0.25) & jnp.isfinite(size) & (state[1] < _mantissa_bits(A) - 2)

    start = (lax.stop_gradient(A) / limit, 0)
    power, _ = lax.while_loop(undecided, lambda s: (s[0] @ s[0], s[1] + 1), start)
    return jnp.sum(power**2) < 0.25


def has_growing_pole(A: Square) -> Bool[Array, ""]:
    """Whether a finite `A` has a pole outside the unit circle, by more than rounding."""
    return ~decays(A, 1 + radius_tolerance(A)) & jnp.isfinite(A).all()


def _double_until_spent(step: Callable[..., tuple], start: tuple) -> tuple:
    """Repeat `step` until the first entry, a matrix power, has died out."""

    def alive(state: tuple) -> Array:
        (power, *_), rounds = state
        return (jnp.max(jnp.abs(power)) > epsilon(power) ** 1.5) & (rounds > 0)

    most = jnp.int32(_mantissa_bits(start[0]) - 2)
    return lax.while_loop(alive, lambda state: (step(*state[0]), state[1] - 1), (start, most))[0]


def lyapunov(A: Square, Q: Square) -> Square:
    """Solve `P = A P A' + Q` for a stable `A`."""

    def solver(A: Square) -> Callable:
        return lambda _, Q: _double_until_spent(lambda A, P: (A @ A, P + A @ P @ A.T), (A, Q))[1]

    # As a linear solve, its derivatives are one more solve each, and not a loop run backwards.
    return symmetric(lax.custom_linear_solve(lambda P: P - A @ P @ A.T, Q, solver(A), solver(A.T)))


@jax.custom_jvp
def riccati(A: Square, J: Square, Q: Square) -> Square:
    """Solve `P = A P (I + J P)^-1 A' + Q`: the steady covariance, at information `J` a sample."""

    def step(A: Array, J: Array, P: Array) -> tuple[Array, Array, Array]:
        solved = jnp.linalg.solve(identity(A) + P @ J, jnp.concatenate([A, P], axis=1))
        damped, posterior = jnp.split(solved, 2, axis=1)
        return A @ damped, symmetric(J + A.T @ J @ damped), symmetric(P + A @ posterior @ A.T)

    return _double_until_spent(step, (A, J, Q))[2]


@riccati.defjvp
def _riccati_derivative(primals: tuple, tangents: tuple) -> tuple[Square, Square]:
    (A, J, _), (dA, dJ, dQ) = primals, tangents
    with jax.default_matmul_precision("highest"):
        P = riccati(*primals)
        closed = jnp.linalg.solve(identity(A) + J @ P, A.T).T
        carried = closed @ P
        return P, lyapunov(closed, dQ + 2 * symmetric(dA @ carried.T) - carried @ dJ @ carried.T)


def finite_gramian(
    A: Square, Q: Square, steps: Int[Array, ""] | int, most: int
) -> tuple[Square, Square]:
    """`sum(A^t Q A^t' for t < steps)` and `A^steps`, where `steps <= most` may be traced."""

    def step(state: tuple[Array, Array], bit: Array) -> tuple[tuple[Array, Array], None]:
        total, power = state
        total, power = total + power @ total @ power.T, power @ power
        return (jnp.where(bit, Q + A @ total @ A.T, total), jnp.where(bit, A @ power, power)), None

    bits = (steps >> jnp.arange(most.bit_length() - 1, -1, -1)) & 1 == 1
    return lax.scan(step, (jnp.zeros_like(Q), identity(A)), bits)[0]


def mirror_poles(A: Square) -> Square:
    """Reflect the poles outside the unit circle to `1 / conj(pole)`, and leave the others."""
    nudge = 1e-13 if A.dtype == jnp.float64 else 1e-8
    X = riccati(A.T, identity(A), nudge * identity(A))
    return jnp.linalg.solve(identity(A) + X, A)
