"""The linear recursion `x[t+1] = A x[t] + drive[t]`, without a step for each sample."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def linear_recursion(
    A: Float[Array, "n n"], drive: Float[Array, "time n"], x0: Float[Array, " n"]
) -> Float[Array, "time+1 n"]:
    """The states `x[0]` to `x[time]`, in about `3 sqrt(time)` sequential steps.

    The record is cut into blocks that advance together: once from rest, which links their
    starts, and once from those starts.
    """
    time, n = drive.shape
    if time <= 64:
        return _advance(A, jnp.pad(drive, ((0, 1), (0, 0))), x0)[1]
    length = math.isqrt(time)
    blocks = time // length + 1
    padded = jnp.pad(drive, ((0, blocks * length - time), (0, 0)))
    drives = padded.reshape(blocks, length, n).swapaxes(0, 1)
    forced, _ = _advance(A, drives, jnp.zeros((blocks, n), A.dtype))
    _, starts = _advance(jnp.linalg.matrix_power(A, length), forced, x0)
    return _advance(A, drives, starts)[1].swapaxes(0, 1).reshape(-1, n)[: time + 1]


def _advance(A: Array, drives: Array, start: Array) -> tuple[Array, Array]:
    transposed = A.T
    return lax.scan(lambda x, drive: (x @ transposed + drive, x), start, drives)


def observability(
    A: Float[Array, "n n"], C: Float[Array, "p n"], steps: int
) -> Float[Array, "steps p n"]:
    """`C A^t` for `t < steps`, in about `2 sqrt(steps)` sequential steps."""

    def powers(A: Array, C: Array, steps: int) -> Array:
        return lax.scan(lambda rows, _: (rows @ A, rows), C, length=steps)[1]

    if steps <= 64:
        return powers(A, C, steps)
    length = math.isqrt(steps)
    first = powers(A, C, length).reshape(-1, len(A))
    rows = powers(jnp.linalg.matrix_power(A, length), first, -(-steps // length))
    return rows.reshape(-1, *C.shape)[:steps]
