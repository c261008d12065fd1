"""The linear recursion `x[t+1] = A x[t] + drive[t]`, without a step for each sample."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .linalg import identity


def linear_recursion(
    A: Float[Array, "n n"], drive: Float[Array, "time n"], x0: Float[Array, " n"]
) -> Float[Array, "time+1 n"]:
    """The states `x[0]` to `x[time]`, in about `2 sqrt(time)` sequential steps.

    The record is cut into blocks. One product gives what each adds to the state, which links
    their starts, and from those they all advance together.
    """
    time, n = drive.shape
    if time <= 64:
        return _advance(A, jnp.pad(drive, ((0, 1), (0, 0))), x0)[1]
    length = math.isqrt(time)
    blocks = jnp.pad(drive, ((0, length - time % length), (0, 0))).reshape(-1, length, n)
    powers = observability(A.T, identity(A), length + 1)
    forced = blocks.reshape(len(blocks), -1) @ powers[-2::-1].reshape(-1, n)
    _, starts = _advance(powers[-1].T, forced, x0)
    return _advance(A, blocks.swapaxes(0, 1), starts)[1].swapaxes(0, 1).reshape(-1, n)[: time + 1]


def discounted_sum(A: Float[Array, "n n"], rows: Float[Array, "time n"]) -> Float[Array, " n"]:
    """`sum_t rows[t] A^t`: what the rows say about the first state of a recursion in `A`."""
    time, n = rows.shape
    length = math.isqrt(time)
    powers = observability(A, identity(A), length + 1)
    blocks = jnp.pad(rows, ((0, -time % length), (0, 0))).reshape(-1, length * n)
    sums = blocks @ powers[:-1].reshape(-1, n)
    return _advance(powers[-1].T, sums[::-1], jnp.zeros_like(sums[0]))[0]


def _advance(A: Array, drives: Array, start: Array) -> tuple[Array, Array]:
    transposed = A.T
    return lax.scan(lambda x, drive: (x @ transposed + drive, x), start, drives)


def observability(
    A: Float[Array, "n n"], C: Float[Array, "p n"], steps: int
) -> Float[Array, "steps p n"]:
    """`C A^t` for `t < steps`, in about `2 sqrt(steps)` sequential steps."""

    def powers(A: Array, C: Array, steps: int) -> Array:
        return lax.scan(lambda rows, _: (rows @ A, rows), C, length=steps)[1]

    if steps <= 256:
        return powers(A, C, steps)
    length = math.isqrt(steps)
    first = powers(A, C, length).reshape(-1, len(A))
    rows = powers(jnp.linalg.matrix_power(A, length), first, -(-steps // length))
    return rows.reshape(-1, *C.shape)[:steps]
