"""The Gauss-Newton matrix of a linear predictor, at a cost that hardly grows with the record.

A change of the parameters moves the predicted state by `dx[t+1] = F dx[t] + dG r[t]`, where
`F = A - K C` and `r = [x; u; 1; innovation]`. So one recursion for each entry of `r` and each
output gives the derivatives by all the parameters. The matrix only steers the steps, while the loss
and the gradient are exact, so a sample of the rows will do, and the recursion leaps between them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..core.linalg import whiten
from ..core.model import StateSpace
from ..core.recursion import observability
from .trajectory import Stacked, information_factor, powers

_CHUNK_VALUES = 2**21


class Signals(NamedTuple):
    """What the derivatives of a stack of trials are made of."""

    x: Float[Array, "*stack time n"]
    u: Float[Array, "*stack time inputs"]
    innovation: Float[Array, "*stack time gains"]  # Of width zero in a simulation.
    counted: Stacked  # Which predictions from the state at this time enter the loss.


def gauss_newton(
    model: StateSpace,
    K: Float[Array, "n gains"],
    tangents: tuple[StateSpace, Float[Array, "size n gains"]],
    stacks: list[Signals],
    whitener: Float[Array, "outputs outputs"],
    steps: int = 1,
    density: int = 25,
) -> Float[Array, "size size"]:
    """`J' J` for the whitened predictions `steps` ahead, with the first states eliminated.

    `tangents` are the derivatives of the model and of `K` by each parameter. About `density`
    predicted values are sampled for each parameter.
    """
    feedback = K if K.size else jnp.zeros_like(model.C.T)

    def coefficients(moved: StateSpace, gain: Array) -> tuple[Array, Array]:
        """Of the regressors that drive the state, and of those that reach the outputs directly."""
        u_shift, y_shift = moved.u_offset - model.u_offset, moved.y_offset - model.y_offset
        state = jnp.column_stack([moved.A, moved.B, -moved.B @ u_shift])
        output = jnp.column_stack([moved.C, moved.D, y_shift - moved.D @ u_shift])
        drive = jnp.concatenate([state - feedback @ output, gain], axis=1)
        if steps > 1:
            ahead = observability(moved.A, moved.C, steps)
            pulse = jnp.concatenate([ahead[-2::-1] @ moved.B, moved.D[None]])
            output = jnp.column_stack([ahead[-1], *pulse, y_shift - pulse.sum(0) @ u_shift])
        return drive.T.ravel(), whitener @ output

    (_, output), (d_drive, d_output) = jax.vmap(
        lambda *tangent: jax.jvp(coefficients, (model, K), tangent), out_axes=(None, 0)
    )(*tangents)
    F, C = model.A - feedback @ model.C, output[:, : model.order]
    rows = max(density * len(d_drive) // len(C), 20 * density)
    share = rows / sum(s.x.shape[0] * s.x.shape[1] for s in stacks)
    return jnp.stack([_of_stack(F, C, d_drive, d_output, s, share, steps) for s in stacks]).sum(0)


def _sample_times(size: int, share: float) -> Int[np.ndarray, " rows"]:
    """Dense at first, where transients are, and then irregular, so that no period is aliased."""
    stride = min(round(1 / share), size // 32, 256)
    if stride < 2:
        return np.arange(size)
    leaps = np.random.default_rng(0).integers(stride - stride // 2, stride + stride // 2 + 1, size)
    times = np.cumsum(np.minimum(leaps, 1 + np.arange(size) // 4)) - 1
    return times[times < size]


def _of_stack(
    F: Array, C: Array, d_drive: Array, d_output: Array, signals: Signals, share: float, steps: int
) -> Float[Array, "size size"]:
    (trials, size, n), width = signals.x.shape, d_drive.shape[1]
    times = _sample_times(size, share)
    # Of many trials, a few hundred stand for all.
    every = max(1, min(int(len(times) / (4 * share * size)), trials // 256))
    signals = jax.tree.map(lambda x: x[::every], signals)

    chunks = -(-len(times) * len(C) * width // _CHUNK_VALUES)
    padding = -len(times) % chunks
    leaps = np.pad(np.diff(times, prepend=0), (0, padding))
    weights = np.pad(np.diff(times, append=size), (0, padding)) * trials / len(signals.x)
    schedule = [x.reshape(chunks, -1) for x in (np.cumsum(leaps), leaps, weights.astype(F.dtype))]
    lags = np.arange(max(leaps.max(), 1))
    transitions = powers(F, len(lags) + 1)[1]
    responses = C @ transitions[:-1]

    def add_trial(sums: tuple, trial: Signals) -> tuple[tuple, Array]:
        one = jnp.ones((size, 1), F.dtype)
        # The last regressor is silent: its recursion starts from C, and carries the first state.
        regressors = jnp.concatenate([trial.x, trial.u, one, trial.innovation, 0 * one], axis=1)

        def add_chunk(carry: tuple, rows: list) -> tuple[tuple, None]:
            time, leap, weight = rows
            past = regressors.at[time[:, None] - 1 - lags].get(mode="clip")
            past = jnp.where((lags < leap[:, None])[..., None], past, 0)
            pushes = jnp.einsum("tlq,lpn->tpqn", past, responses).reshape(len(time), -1, n)
            last, states = lax.scan(
                lambda state, row: (state @ transitions[row[0]] + row[1],) * 2,
                carry[0],
                (leap, pushes),
            )
            root = jnp.sqrt(weight[:, None] * trial.counted[time])[..., None]
            coming = trial.u.at[time[:, None] + np.arange(steps)].get(mode="clip")
            parts = [trial.x[time], coming.reshape(len(time), -1), one[time]]
            direct = root * jnp.concatenate(parts, axis=1)[:, None]
            through = root * states.reshape(len(time), len(C), -1)
            grams = (
                jnp.einsum("tpi,tpj->ij", through, through),
                jnp.einsum("tpi,tpd->ipd", through, direct),
                jnp.einsum("tpc,tpd->pcd", direct, direct),
            )
            return (last, jax.tree.map(jnp.add, carry[1], grams)), None

        first = jnp.pad(C[:, None], ((0, 0), (width // n, 0), (0, 0))).reshape(-1, n)
        grams = lax.scan(add_chunk, (first, nothing), schedule)[0][1]
        shared = grams[0][width:, :width] @ d_drive.T
        shared += jnp.einsum("npd,kpd->nk", grams[1][width:], d_output)
        explained = whiten(information_factor(grams[0][width:, width:]), shared)
        return jax.tree.map(jnp.add, sums, grams), explained

    p, d = d_output.shape[1:]
    shapes = (width + n, width + n), (width + n, p, d), (p, d, d)
    nothing = tuple(jnp.zeros(shape, F.dtype) for shape in shapes)
    (through, mixed, direct), explained = lax.scan(add_trial, nothing, signals)
    flat = d_output.reshape(len(d_output), -1)
    half = d_drive @ (
        through[:width, :width] @ d_drive.T / 2 + mixed[:width].reshape(width, -1) @ flat.T
    )
    half += flat @ jnp.einsum("pcd,kpd->pck", direct, d_output).reshape(-1, len(flat)) / 2
    return half + half.T - jnp.einsum("snk,snl->kl", explained, explained)
