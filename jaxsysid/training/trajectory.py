"""The states along a record, of a simulation or of a predictor, and statistics that skip gaps."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.calls import replace
from ..core.linalg import cholesky, epsilon, positive_or_one, symmetric, unwhiten_map, whiten
from ..core.model import StateSpace
from ..core.noise import full
from ..core.recursion import linear_recursion
from ..core.routes import rarely
from ..inference.predictions import predicted_states
from ..inference.start import default_start
from ..inference.steps import Filter
from ..inference.trials import Trial, each_trial, seen, total

Stacked = Float[Array, "stack time channels"]


class Trajectory(NamedTuple):
    """Along a stack of trials. The errors are zero in gaps and in padding."""

    x: Float[Array, "stack time n"]
    error: Float[Array, "stack time outputs"]


def second_moment(stacks: list[Stacked], masks: list[Array]) -> Float[Array, "channels channels"]:
    """`E[x x']` over what the masks keep. It is positive semidefinite, whatever the gaps."""
    kept = [jnp.where(mask, x, 0) for x, mask in zip(stacks, masks, strict=True)]
    gram = jnp.stack([jnp.einsum("sti,stj->ij", x, x) for x in kept]).sum(0)
    scale = lax.rsqrt(jnp.maximum(total(masks), 1).astype(gram.dtype))
    return gram * scale * scale[:, None]


def powers(A: Float[Array, "n n"], count: int) -> tuple[Float[Array, "n n"], Float[Array, "k n n"]]:
    """`A^count`, and `A^k` for `k < count`."""
    return lax.scan(
        lambda power, _: (power @ A, power), jnp.eye(len(A), dtype=A.dtype), None, count
    )


def forced_states(A: Array, B: Array, stacks: list[Trial]) -> list[Stacked]:
    """From rest, with the trials end to end, so that short ones also build up the slow states."""
    drives = [(trials.u @ B.T).reshape(-1, len(A)) for trials in stacks]
    states = [linear_recursion(A, drive, jnp.zeros_like(A[0]))[:-1] for drive in drives]
    return [x.reshape(*t.u.shape[:2], -1) for x, t in zip(states, stacks, strict=True)]


def _best_run(A: Array, C: Array, drive: Stacked, target: Stacked, weights: Stacked) -> Trajectory:
    """`x[t+1] = A x + drive`, from the first states that bring `C x` closest to `target`."""
    stack, size, n = drive.shape
    length = int(size**0.5) + 1
    blocks = -(-size // length)
    # Two short tables hold every power, since A^(k length + j) = near[j] far[k].
    leap, near = powers(A, length)
    far, rows = powers(leap, blocks)[1], (C @ near).reshape(-1, n)

    def in_blocks(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, blocks * length - size), (0, 0))).reshape(stack, blocks, -1)

    forced = each_trial(lambda drive: linear_recursion(A, drive, jnp.zeros_like(A[0]))[:-1], drive)
    miss = jnp.where(weights > 0, target - forced @ C.T, 0)
    own = in_blocks(weights) @ (rows[:, :, None] * rows[:, None]).reshape(-1, n * n)
    information = jnp.einsum("kai,skab,kbj->sij", far, own.reshape(stack, blocks, n, n), far)
    pull = jnp.einsum("kai,ska->si", far, in_blocks(weights * miss) @ rows)

    def first_state(information: Array, pull: Array) -> Array:
        lower = information_factor(information)
        half = whiten(lower, pull[:, None])
        return lax.linalg.triangular_solve(
            lower, half, left_side=True, lower=True, transpose_a=True
        )

    x0 = each_trial(first_state, information, pull)[..., 0]
    free = jnp.einsum("ska,jba->skjb", jnp.einsum("kai,si->ska", far, x0), near)
    x = forced + free.reshape(stack, -1, n)[:, :size]
    return Trajectory(x, target - x @ C.T)


def information_factor(information: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of what a trial says about its first state, which may be nothing."""
    floor = 16 * len(information) * epsilon(information) * positive_or_one(jnp.diag(information))
    return cholesky(information + jnp.diag(floor))


def simulated(model: StateSpace, trials: Trial, weights: Float[Array, " outputs"]) -> Trajectory:
    """The simulation that `score` judges. `trials` are deviations from the model's offsets."""
    measured = seen(trials)
    target = jnp.where(measured, trials.y - trials.u @ model.D.T, 0)
    x, error = _best_run(model.A, model.C, trials.u @ model.B.T, target, measured * weights)
    return Trajectory(x, jnp.where(measured, error, 0))


class Predictor(NamedTuple):
    """The steady Kalman predictor, in the model's own coordinates."""

    K: Float[Array, "n outputs"]
    V: Float[Array, "outputs outputs"]  # The covariance of the innovations.

    @staticmethod
    def of(model: StateSpace) -> "Predictor":
        scaled, unit, sensor, steady = Filter.of(model)
        R, factor = full(scaled.R), full(sensor.factor)
        K = unwhiten_map(unit[:, None] * steady.gain, factor)
        return Predictor(K, scaled.C @ steady.P @ scaled.C.T + R)


def in_innovation_form(model: StateSpace, predictor: Predictor) -> StateSpace:
    """The model with the noise `w = K v`."""
    K, V = predictor
    return replace(model, Q=symmetric(K @ V @ K.T), R=V, S=K @ V)


def predicted(model: StateSpace, predictor: Predictor, trials: Trial) -> Trajectory:
    """The steady predictor, from the best first state. The exact filter fills the gaps for it."""
    target, measured, (K, V) = trials.y - trials.u @ model.D.T, seen(trials), predictor

    def filled() -> Array:
        filter = Filter.of(model)
        x = each_trial(partial(predicted_states, filter, default_start(filter.model)), trials)
        return jnp.where(measured, target, x @ filter.model.C.T)

    complete = rarely("gaps", jnp.isnan(target).any(), filled, lambda: target)
    drive = trials.u @ model.B.T + complete @ K.T
    x, error = _best_run(model.A - K @ model.C, model.C, drive, complete, measured / jnp.diag(V))
    return Trajectory(x, jnp.where(measured, error, 0))
