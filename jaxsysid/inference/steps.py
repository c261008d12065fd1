"""The Kalman predictor's arithmetic: at the steady covariance, at one sample, over one piece."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core.calls import replace
from ..core.doubling import finite_gramian
from ..core.lifting import Lifted, block_length
from ..core.linalg import cholesky, epsilon, identity, inverse_factor, symmetric, transposed, whiten
from ..core.model import StateSpace
from ..core.noise import Sensor, Steady, full, regular, sensor, steady
from ..core.recursion import discounted_sum, linear_recursion
from .start import Evidence, Gaussian
from .trials import Trial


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


def steady_summary(filter: Filter, x0: Array, trial: Trial) -> Summary:
    """Filter a trial without gaps, and keep nothing of each sample."""
    model, _, sensor, (P, F, _, weights, _) = filter
    size = len(trial.y)
    if length := block_length(size, model.n_outputs + model.n_inputs, model.order):
        x, score, energy = _by_lifting(filter, x0, trial, length)
    else:
        states, step = steady_steps(filter, x0, trial.y, trial.u)
        x, energy = states[trial.length], jnp.sum(jnp.where(trial.is_real, step.energy, 0))
        score = discounted_sum(F, jnp.where(trial.is_real[:, None], step.h, 0))
    information, reach = finite_gramian(F.T, symmetric(weights.T @ sensor.C), trial.length, size)
    return Summary(x, P, Evidence(reach.T, information, score), energy)


def innovation_whitener(filter: Filter) -> Float[Array, "outputs outputs"]:
    """The map that gives the steady innovations of the sensor's outputs unit covariance."""
    sensor, P, eye = filter.sensor, filter.steady.P, identity(filter.sensor.C.T)

    def whitened(G: Array, slack: float) -> Array:
        V = G @ G.T + (G @ sensor.C) @ P @ (G @ sensor.C).T
        return whiten(cholesky(V + slack * jnp.trace(V) * eye), G)

    # The second round wins back the digits that a tiny output noise costs the first.
    return whitened(lax.stop_gradient(whitened(eye, 8 * epsilon(P))), epsilon(P) ** 1.5)


def _by_lifting(filter: Filter, x0: Array, trial: Trial, length: int) -> tuple[Array, Array, Array]:
    """The last state, the score and the energy, from the system that whitens the innovations."""
    model, _, sensor, (_, F, gain, _, log_determinant) = filter
    eye, G = identity(sensor.C.T), innovation_whitener(filter)

    to_z = sensor.whiten(jnp.concatenate([eye, -model.D], axis=1))
    B = gain @ to_z + jnp.pad(model.B, ((0, 0), (len(eye), 0)))
    lifted = Lifted.of(F, B, -G @ sensor.C, G @ to_z, length)
    samples = jnp.concatenate([trial.y, trial.u], axis=1)
    white, starts = lifted.run(samples, x0)
    real = jnp.arange(white.size).reshape(white.shape) < trial.length * len(eye)
    white = jnp.where(real, white, 0)
    energy = jnp.sum(white**2) + trial.length * (sensor.log_determinant + log_determinant)
    score = -discounted_sum(lifted.powers[-1], white @ lifted.C)
    return lifted.state_at(trial.length, samples, starts), score, energy


def varying_step(model: StateSpace, state: Gaussian, sample: tuple) -> tuple[Gaussian, Step]:
    """Filter one sample `(y, u, real, doubt)`, which may have gaps. Padding changes nothing."""
    y, u, real, doubt = sample
    many_outputs = model.R.ndim == 1 and model.n_outputs > 2 * model.order
    if doubt is not None:
        B, D = model.B * doubt, model.D * doubt
        model = replace(model, Q=model.Q + B @ model.B.T)
        if many_outputs:  # No square array of them may be formed.
            model = replace(model, R=model.R + jnp.sum(D * model.D, axis=1))
        else:
            model = replace(model, R=full(model.R) + D @ model.D.T, S=model.S + B @ model.D.T)
    update = _update_over_states if many_outputs else _update_over_outputs
    (x, P), step = update(model, *state, y - model.D @ u, ~jnp.isnan(y) & real)
    following = Gaussian(jnp.where(real, x + model.B @ u, state[0]), jnp.where(real, P, state[1]))
    return following, step._replace(F=jnp.where(real, step.F, identity(P)))


def _update_over_outputs(
    model: StateSpace, x: Array, P: Array, y: Array, seen: Bool[Array, " outputs"]
) -> tuple[Gaussian, Step]:
    """Factor the innovation covariance. One Gram matrix then holds every term of the update."""
    p, n = model.C.shape
    R = full(model.R)
    both = jnp.concatenate([model.C, model.A]).T
    joint = transposed(P @ both) @ both + jnp.block([[R, model.S.T], [model.S, model.Q]])
    floor = 1 + 2 * p * epsilon(P) * identity(R)
    lower = cholesky(jnp.where(seen & seen[:, None], joint[:p, :p] * floor, identity(R)))
    expected = x @ both
    terms = jnp.concatenate([joint[p:, :p], model.C.T, jnp.where(seen, y, 0)[None] - expected[:p]])
    inverse = inverse_factor(lower)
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
