"""From a model and a record to a loss and its start. A start that is far off is mended first."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.doubling import radius, radius_tolerance
from ..core.linalg import epsilon, psd_factor
from ..core.model import StateSpace
from ..core.result import Status, first_failure
from ..core.routes import rarely
from ..inference.score import scored
from ..inference.start import FAR, surprise
from ..inference.trials import Trial, deviations, each_trial, seen, total
from .coordinates import (
    NOISE,
    Coordinates,
    Parameters,
    Units,
    free_radius,
    innovation_factors,
    noise_factors,
)
from .losses import ForecastError, Likelihood, ModelLoss, SimulationError, relative_weights
from .mending import Spread, mend_gain, mend_growth, mend_offsets
from .trajectory import Predictor, predicted, second_moment

# Beyond this many outputs, a diagonal R stays diagonal.
MOST_CORRELATED_OUTPUTS = 128
_NEGLIGIBLE_NATS = 0.02  # Of log-likelihood. Sampling moves it by half a nat for each parameter.
_NEGLIGIBLE_SHARE = 2e-4  # Of an error: at most 0.02 points of a score.


class Prepared(NamedTuple):
    loss: ModelLoss
    start: Parameters
    values: Float[Array, ""]  # How many outputs were measured.
    tolerance: Float[Array, ""]
    as_given: Bool[Array, ""]  # Whether the dynamics and the offsets needed no mending.
    settles: Bool[Array, ""]  # Whether every model on the way has a stationary distribution.
    failure: Int[Array, ""]

    @property
    def ok(self) -> Bool[Array, ""]:
        """For `run`, which would otherwise take the gaps in the loss's record for a failure."""
        return self.failure == 0


def prepare(
    model: StateSpace,
    stacks: list[Trial],
    *,
    objective: str,
    steps: int | None,
    free: tuple[str, ...],
    moving: tuple[str, ...],
    by_default: bool,
) -> Prepared:
    """Set the loss up. The optimiser changes what is `moving`, and mending what is `free`."""
    stacks = [t._replace(u=deviations(model, t).u + model.u_offset) for t in stacks]
    measured, samples = [seen(t) for t in stacks], jnp.concatenate([t.length for t in stacks]).sum()
    y = Spread.of([t.y for t in stacks], measured)
    u = Spread.of([t.u for t in stacks], [t.is_real[..., None] for t in stacks])

    rho = radius(model.A)
    grew = shifted = shrunk = jnp.array(False)
    if objective == "simulation" and "A" in free:
        model, rho, grew = mend_growth(model, rho, stacks)
    if {"y_offset", "u_offset"} <= set(free):
        model, shifted = mend_offsets(model, samples * (1 - rho), y, u)
    if model.n_inputs and {"C", "D"} <= set(free):
        model, shrunk = mend_gain(model, rho, stacks, y, u)
    mended = grew | shifted | shrunk

    y_unit = y.std
    if model.n_outputs <= MOST_CORRELATED_OUTPUTS:
        cov = second_moment([(t.y - y.mean) * (y.std > 0) for t in stacks], measured)
        y_unit = psd_factor(cov)
    units = Units.of(model, y_unit, u.std, rho)
    knee = free_radius(rho, samples)
    noise = _noise(model, stacks, units, moving)
    # A fit leaves D out on purpose: in a closed loop, the controller would pass for a feedthrough.
    feedthrough = model.D.any() | (model.P0 is None) | (not by_default)
    coordinates = Coordinates(model, units, knee, feedthrough, noise, moving)

    loss: ModelLoss = Likelihood(coordinates, stacks)
    if objective == "likelihood" and "P0" in free:
        loss = Likelihood(coordinates, stacks, _widening(model, stacks, units, rho))
    elif objective != "likelihood":
        counted = [scored(model, trials, steps) for trials in stacks]
        shared = coordinates, stacks, counted, relative_weights(stacks, counted, y.std > 0)
        loss = SimulationError(*shared, 0 * rho) if steps is None else ForecastError(*shared, steps)
    values = total(measured).sum().astype(rho.dtype)
    usable = jnp.isfinite(y.mean.sum() + u.mean.sum()) & (values > 0)
    failure = first_failure({Status.BAD_DATA: ~usable})
    settles = knee < 1 - radius_tolerance(rho)
    start = coordinates.zeros()
    if objective == "forecast" and "K" in noise:
        del start["R"]  # The mean of a forecast does not depend on the size of the innovations.
    tolerance = _NEGLIGIBLE_NATS / jnp.maximum(values, 1)
    if objective != "likelihood":
        tolerance = jnp.full_like(tolerance, _NEGLIGIBLE_SHARE)
    return Prepared(loss, start, values, tolerance, ~mended, settles, failure)


def _widening(model: StateSpace, stacks: list[Trial], units: Units, rho: Array) -> Array:
    """Room for first states that lie far outside the usual ones, as in a free decay.

    Without it, the likelihood would swell the noise until they are usual.
    """
    model, stacks, units = lax.stop_gradient((model, stacks, units))
    stacks, cov = [deviations(model, trials) for trials in stacks], units.x @ units.x.T
    usual = partial(surprise, model, cov if model.P0 is None else model.P0)
    far = (jnp.concatenate([each_trial(usual, s) for s in stacks]).max() > FAR**2) & (rho < 1)

    def room() -> Array:
        predictor = Predictor.of(model)
        first = jnp.concatenate([predicted(model, predictor, s).x[:, 0] for s in stacks])
        return jnp.where(
            far, first.T @ first / len(first) + jnp.mean((first @ units.per_x.T) ** 2) * cov, 0
        )

    return rarely("far start", far, room, lambda: jnp.zeros_like(cov))


def _noise(
    model: StateSpace, stacks: list[Trial], units: Units, moving: tuple[str, ...]
) -> dict[str, Array]:
    if not set(NOISE) & set(moving):
        return {}
    if set(NOISE) - set(moving) or (model.R.ndim == 1 and len(model.R) > MOST_CORRELATED_OUTPUTS):
        return noise_factors(model, units, moving)
    K, V = calibrated(model, stacks)
    # Without noise the likelihood has no maximum, and rounding would steer the first steps.
    return innovation_factors(Predictor(K, V + jnp.diag(epsilon(V) * units.y_std**2)))


def calibrated(model: StateSpace, stacks: list[Trial]) -> Predictor:
    """The model's predictor, with the covariance that its innovations really have."""
    predictor = Predictor.of(model)
    errors = [predicted(model, predictor, deviations(model, trials)).error for trials in stacks]
    return predictor._replace(V=second_moment(errors, [seen(trials) for trials in stacks]))
