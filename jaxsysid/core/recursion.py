"""The linear recursion `x[t+1] = A x[t] + drive[t]`, without a step for each sample."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .linalg import identity


def linear_recursion(
    A: Float[Array, "n n"], drive: Float[Array, "time n"], x0: Float[Array, " n"]
) -> Float[Array, "time+1 n"]:
    """The states `x[0]` to `x[time]`, in about `2 sqrt(time)` sequential steps."""

    def drives(x: Array) -> Array:
        return x - jnp.pad(x[:-1] @ A.T, ((1, 0), (0, 0)))

    def forwards(_: Callable, rows: Array) -> Array:
        return _by_blocks(A, rows[1:], rows[0])

    def backwards(_: Callable, rows: Array) -> Array:
        return _by_blocks(A.T, rows[-2::-1], rows[-1])[::-1]

    # As a linear solve, its gradient is one recursion backwards, and nothing is stored for it.
    return lax.custom_linear_solve(drives, jnp.concatenate([x0[None], drive]), forwards, backwards)


def _by_blocks(A: Array, drive: Array, x0: Array) -> Array:
    """One product gives what each block adds to the state, which links their starts.

    From those they all advance together.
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


def in_blocks(x: Array, block: int) -> Array:
    """Split the time axis into blocks, padded with zeros."""
    padded = jnp.pad(x, [(0, -len(x) % block)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(len(padded) // block, block, *x.shape[1:])


def discounted_sum(A: Float[Array, "n n"], rows: Float[Array, "time n"]) -> Float[Array, " n"]:
    """`sum_t rows[t] A^t`: what the rows say about the first state of a recursion in `A`."""
    time, n = rows.shape
    length = math.isqrt(time)
    powers = observability(A, identity(A), length + 1)
    blocks = in_blocks(rows, length).reshape(-1, length * n)
    sums = blocks @ powers[:-1].reshape(-1, n)
    return _advance(powers[-1].T, sums[::-1], jnp.zeros_like(sums[0]))[0]


def _advance(A: Array, drives: Array, start: Array) -> tuple[Array, Array]:
    transposed = A.T
    return lax.scan(lambda x, drive: (x @ transposed + drive, x), start, drives)


def observability(
    A: Float[Array, "n n"], C: Float[Array, "p n"], steps: int
) -> Float[Array, "steps p n"]:
    """`C A^t` for `t < steps`. Many of them are found by doubling."""
    if steps <= 32:
        return lax.scan(lambda rows, _: (rows @ A, rows), C, length=steps)[1]
    # Without the barrier, XLA miscompiles the square of a transposed batch.
    A, rows, size = lax.optimization_barrier(A), C, steps * len(C)
    while len(rows) < size:
        rows, A = jnp.concatenate([rows, rows[: size - len(rows)] @ A]), A @ A
    return rows.reshape(steps, *C.shape)
