"""The Kalman predictor's arithmetic: at the steady covariance, at one sample, over one piece."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core.linalg import cholesky, epsilon, identity, symmetric, transposed
from ..core.model import StateSpace
from ..core.noise import Sensor, Steady, regular, sensor, steady
from ..core.recursion import linear_recursion
from .start import Evidence, Gaussian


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
    model, _, sensor, (P, F, gain, weights, log_determinant) = filter
    z = sensor.whiten_rows(y - u @ model.D.T)
    states = linear_recursion(F, z @ gain.T + u @ model.B.T, x0)
    error = z - states[:-1] @ sensor.C.T
    h = error @ weights
    moved = h @ P
    # A sum of squares, which loses no digits however small the output noise is.
    energy = jnp.sum((error - moved @ sensor.C.T) ** 2, axis=1) + jnp.sum(h * moved, axis=1)
    energy += sensor.log_determinant + log_determinant
    return states, Step(states[:-1], P, h, symmetric(weights.T @ sensor.C), F, energy)


def varying_step(model: StateSpace, state: Gaussian, sample: tuple) -> tuple[Gaussian, Step]:
    """Filter one sample `(y, u, real)`, which may have gaps. Padding changes nothing."""
    y, u, real = sample
    many_outputs = model.R.ndim == 1 and model.n_outputs > 2 * model.order
    update = _update_over_states if many_outputs else _update_over_outputs
    (x, P), step = update(model, *state, y - model.D @ u, ~jnp.isnan(y) & real)
    following = Gaussian(jnp.where(real, x + model.B @ u, state[0]), jnp.where(real, P, state[1]))
    return following, step._replace(F=jnp.where(real, step.F, identity(P)))


def _update_over_outputs(
    model: StateSpace, x: Array, P: Array, y: Array, seen: Bool[Array, " outputs"]
) -> tuple[Gaussian, Step]:
    """Factor the innovation covariance. One Gram matrix then holds every term of the update."""
    p, n = model.C.shape
    R = jnp.diag(model.R) if model.R.ndim == 1 else model.R
    both = jnp.concatenate([model.C, model.A]).T
    joint = transposed(P @ both) @ both + jnp.block([[R, model.S.T], [model.S, model.Q]])
    floor = 1 + 2 * p * epsilon(P) * identity(R)
    lower = cholesky(jnp.where(seen & seen[:, None], joint[:p, :p] * floor, identity(R)))
    expected = x @ both
    terms = jnp.concatenate([joint[p:, :p], model.C.T, jnp.where(seen, y, 0)[None] - expected[:p]])
    inverse = lax.linalg.triangular_solve(lower, identity(R), left_side=True, lower=True)
    white = jnp.where(seen, terms, 0) @ transposed(inverse)
    gram = white @ transposed(white)
    gained, sensed = gram[:n], gram[n:-1]
    constant = jnp.sum(jnp.where(seen, jnp.log(2 * jnp.pi * jnp.diag(lower) ** 2), 0))
    following = Gaussian(expected[p:] + gained[:, -1], symmetric(joint[p:, p:] - gained[:, :n]))
    F = model.A - gained[:, n:-1]
    return following, Step(x, P, sensed[:, -1], sensed[:, n:-1], F, gram[-1, -1] + constant)


def _update_over_states(
    model: StateSpace, x: Array, P: Array, y: Array, seen: Bool[Array, " outputs"]
) -> tuple[Gaussian, Step]:
    """The same update, with no square array of outputs."""
    partial = sensor(model, seen)
    z = partial.whiten(y[:, None])[:, 0]
    own = Summary(
        z @ partial.S,
        partial.Q,
        Evidence(partial.A, partial.information, z @ partial.C),
        partial.log_determinant,
    )
    following, step = leap(own, Gaussian(x, P))
    # From the error itself, which loses no digits when the state is large.
    error = z - partial.C @ x
    coupling = jnp.linalg.slogdet(identity(P) + partial.information @ P)[1]
    energy = own.energy + coupling + error @ (error - partial.C @ (P @ step.h))
    return following, step._replace(energy=energy)


def leap(summary: Summary, shift: Gaussian) -> tuple[Gaussian, Step]:
    """A filtered stretch as one step, if the true start is that of its filter plus `shift`."""
    (reach, information, score), (d, P) = summary.evidence, shift
    coupling = identity(P) + information @ P
    damping = jnp.linalg.inv(coupling)
    h, F = damping @ (score - information @ d), reach @ damping.T
    # Taken at the posterior mean, where no two large terms cancel.
    likeliest = d + P @ h
    energy = summary.energy + likeliest @ (information @ likeliest - 2 * score) + h @ P @ h
    energy += jnp.linalg.slogdet(coupling)[1]
    following = Gaussian(summary.x + reach @ likeliest, summary.P + symmetric(F @ P @ reach.T))
    return following, Step(d, P, h, symmetric(damping @ information), F, energy)


def absorb(evidence: Evidence, step: Step) -> tuple[Evidence, Evidence]:
    """The evidence after one more step and before it, as a `scan` wants them."""
    reach, information, score = evidence
    after = Evidence(
        step.F @ reach, information + transposed(reach) @ (step.J @ reach), score + step.h @ reach
    )
    return after, evidence
