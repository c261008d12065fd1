"""The Kalman predictor: steady where the data is complete, time-varying around the gaps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from ..core.doubling import finite_gramian
from ..core.linalg import epsilon, identity, symmetric
from ..core.model import StateSpace
from ..core.noise import Sensor, Steady, regular, sensor, steady
from ..core.recursion import linear_recursion
from ..core.routes import any_in_batch, rarely
from .start import Evidence, Start
from .trials import Trial, each_trial

_BLOCK = 64


class Filter(NamedTuple):
    """A model made ready to filter. States are in multiples of `unit`."""

    model: StateSpace
    unit: Float[Array, " n"]
    sensor: Sensor
    steady: Steady

    @staticmethod
    def of(model: StateSpace) -> "Filter":
        scaled, unit = regular(model)
        complete = sensor(scaled)
        return Filter(scaled, unit, complete, steady(complete))


class Step(NamedTuple):
    """The filter at one sample, or at each of many, with innovation `e` of covariance `V`."""

    x: Float[Array, "*time n"]  # Predicted from the samples before.
    P: Float[Array, "*time n n"]
    h: Float[Array, "*time n"]  # C' V^-1 e
    J: Float[Array, "*time n n"]  # C' V^-1 C
    F: Float[Array, "*time n n"]  # How an error in x carries to the next sample.
    energy: Float[Array, "*time"]  # -2 log p(e)


class Summary(NamedTuple):
    """The filter after the last sample."""

    x: Float[Array, " n"]
    P: Float[Array, "n n"]
    evidence: Evidence
    energy: Float[Array, ""]


def steady_steps(filter: Filter, x0: Array, y: Array, u: Array) -> tuple[Array, Step]:
    """Filter complete samples at the steady covariance. The matrices have no time axis."""
    model, _, sensor, (P, F, gain, damping) = filter
    z = sensor.whiten((y - u @ model.D.T).T).T
    states = linear_recursion(F, z @ gain.T + u @ model.B.T, x0)
    error = z - states[:-1] @ sensor.C.T
    h = error @ (sensor.C @ damping.T)
    constant = sensor.log_determinant - jnp.linalg.slogdet(damping)[1]
    energy = jnp.sum(error * (error - h @ (P @ sensor.C.T)), axis=1) + constant
    return states, Step(states[:-1], P, h, damping @ sensor.information, F, energy)


def _varying_step(model: StateSpace, state: tuple, sample: tuple) -> tuple[tuple, Step]:
    (x, P), (y, u, real) = state, sample
    seen = sensor(model, ~jnp.isnan(y) & real)
    z = seen.whiten((y - model.D @ u)[:, None])[:, 0]
    error = z - seen.C @ x
    coupling = identity(P) + seen.information @ P
    damping = jnp.linalg.inv(coupling)
    h = damping @ (error @ seen.C)
    F = seen.A @ damping.T
    constant = seen.log_determinant + jnp.linalg.slogdet(coupling)[1]
    energy = error @ (error - seen.C @ (P @ h)) + constant
    x_next = seen.A @ (x + P @ h) + z @ seen.S + model.B @ u
    P_next = symmetric(F @ P @ seen.A.T + seen.Q)
    # Padding leaves the filter as it is.
    state = jnp.where(real, x_next, x), jnp.where(real, P_next, P)
    return state, Step(x, P, h, damping @ seen.information, jnp.where(real, F, identity(F)), energy)


def _absorb(evidence: Evidence, step: Step) -> tuple[Evidence, Evidence]:
    reach, information, score = evidence
    return Evidence(
        step.F @ reach, information + reach.T @ step.J @ reach, score + step.h @ reach
    ), evidence


def start_matters(reach: Float[Array, "n n"]) -> Bool[Array, ""]:
    """Whether the filter still remembers its first state."""
    return any_in_batch(jnp.max(jnp.abs(reach)) > epsilon(reach) ** 1.5)


def run_filter(
    filter: Filter, x0: Array, trial: Trial, report: Callable[[Step, Evidence | None], PyTree]
) -> tuple[Summary, PyTree]:
    """Filter one trial block by block, and keep only what `report` makes of each block.

    It receives the steps, and the evidence before each, or None once the start is forgotten.
    """
    P_steady = filter.steady.P
    size = len(trial.y)
    block = min(_BLOCK, size)

    def constant(x: Array, P: Array, y: Array, u: Array, real: Array) -> tuple[tuple, Step]:
        states, step = steady_steps(filter, x, y, u)
        P, J, F = (jnp.broadcast_to(M, (block, *M.shape)) for M in (step.P, step.J, step.F))
        return (states[-1], P_steady), step._replace(P=P, J=J, F=F)

    def varying(x: Array, P: Array, *samples: Array) -> tuple[tuple, Step]:
        return lax.scan(lambda *args: _varying_step(filter.model, *args), (x, P), samples)

    def remembering(evidence: Evidence, steps: Step) -> tuple[Evidence, PyTree]:
        evidence, before = lax.scan(_absorb, evidence, steps)
        return evidence, report(steps, before)

    def forgotten(evidence: Evidence, steps: Step) -> tuple[Evidence, PyTree]:
        return evidence, report(steps, None)

    @jax.checkpoint
    def advance(summary: Summary, samples: tuple) -> tuple[Summary, PyTree]:
        x, P, evidence, energy = summary
        y, _, real = samples
        unsettled = jnp.max(jnp.abs(P - P_steady)) > 64 * epsilon(P) * jnp.maximum(P.max(), 1)
        irregular = any_in_batch(unsettled | jnp.isnan(y).any() | ~real.all())
        (x, P), steps = lax.cond(irregular, varying, constant, x, P, *samples)
        matters = start_matters(evidence.reach)
        evidence, reported = lax.cond(matters, remembering, forgotten, evidence, steps)
        return Summary(x, P, evidence, energy + steps.energy.sum()), reported

    first = Summary(x0, P_steady, Evidence.none(P_steady), jnp.zeros((), x0.dtype))
    blocks = tuple(in_blocks(x, block) for x in (trial.y, trial.u, trial.is_real))
    summary, reported = lax.scan(advance, first, blocks)
    return summary, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:size], reported)


def in_blocks(x: Array, block: int) -> Array:
    """Split the time axis into blocks, padded with zeros."""
    padded = jnp.pad(x, [(0, -len(x) % block)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(len(padded) // block, block, *x.shape[1:])


def _steady_summary(filter: Filter, x0: Array, trial: Trial) -> Summary:
    states, step = steady_steps(filter, x0, trial.y, trial.u)
    h = jnp.where(trial.is_real[:, None], step.h, 0)
    score = linear_recursion(step.F.T, h[::-1], jnp.zeros_like(x0))[-1]
    information, reach = finite_gramian(step.F.T, step.J, trial.length, len(h))
    energy = jnp.sum(jnp.where(trial.is_real, step.energy, 0))
    return Summary(states[trial.length], step.P, Evidence(reach.T, information, score), energy)


def summarise(filter: Filter, x0: Float[Array, "stack n"], trials: Trial) -> Summary:
    """Filter a stack of trials to their ends."""

    def with_gaps(x0: Array, trial: Trial) -> Summary:
        return run_filter(filter, x0, trial, lambda *_: None)[0]

    return rarely(
        "gaps",
        jnp.isnan(trials.y).any(),
        lambda: each_trial(with_gaps, x0, trials),
        lambda: each_trial(lambda *args: _steady_summary(filter, *args), x0, trials),
    )


def predicted_states(filter: Filter, start: Start, trial: Trial) -> Float[Array, "time n"]:
    """The mean of each state, given the samples before it."""
    prior = start.cov - filter.steady.P

    def report(steps: Step, before: Evidence | None) -> Array:
        if before is None:
            return steps.x
        return jax.vmap(lambda e, x, P: e.correct(prior, x, P)[0])(before, steps.x, steps.P)

    return run_filter(filter, start.mean, trial, report)[1]
