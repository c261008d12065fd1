"""From a model and a record to a loss and its start. A start that is far off is mended first."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.calls import replace
from ..core.doubling import mirror_poles, radius, radius_tolerance
from ..core.linalg import epsilon, psd_factor, safe_sqrt
from ..core.model import StateSpace
from ..core.result import Status, first_failure
from ..core.routes import rarely
from ..inference.trials import Trial, deviations
from .coordinates import (
    NOISE,
    Coordinates,
    Parameters,
    Units,
    free_radius,
    innovation_factors,
    noise_factors,
)
from .losses import ForecastError, Likelihood, ModelLoss, SimulationError, relative_weights, scored
from .trajectory import Predictor, predicted, second_moment, seen, total

# Beyond this many outputs, a diagonal R stays diagonal.
MOST_CORRELATED_OUTPUTS = 128
_NEGLIGIBLE_NATS = 0.02  # Of log-likelihood. Sampling moves it by half a nat for each parameter.


class Prepared(NamedTuple):
    loss: ModelLoss
    start: Parameters
    values: Float[Array, ""]  # How many outputs were measured.
    tolerance: Float[Array, ""]
    as_given: Bool[Array, ""]  # Whether the dynamics and the offsets needed no mending.
    settles: Bool[Array, ""]  # Whether every model on the way has a stationary distribution.
    failure: Int[Array, ""]


class _Spread(NamedTuple):
    mean: Float[Array, " channels"]
    std: Float[Array, " channels"]  # Zero for a constant channel.

    @staticmethod
    def of(stacks: list[Array], masks: list[Array]) -> "_Spread":
        def average(stacks: list[Array]) -> Array:
            kept = [jnp.where(mask, x, 0) for x, mask in zip(stacks, masks, strict=True)]
            return total(kept) / jnp.maximum(total(masks), 1)

        rough = average(stacks)
        mean = rough + average([x - rough for x in stacks])
        std = safe_sqrt(average([(x - mean) ** 2 for x in stacks]))
        return _Spread(mean, jnp.where(std > 4 * epsilon(std) * jnp.abs(mean), std, 0))

    def is_far_from(self, offset: Array) -> Bool[Array, ""]:
        return jnp.any(
            jnp.abs(offset - self.mean) > 3 * self.std + 4 * epsilon(offset) * jnp.abs(offset)
        )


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
    """Set the loss up. The optimiser changes the fields in `moving`, and mending those in `free`."""
    stacks = [t._replace(u=deviations(model, t).u + model.u_offset) for t in stacks]
    measured, samples = [seen(t) for t in stacks], sum(t.length.sum() for t in stacks)
    y = _Spread.of([t.y for t in stacks], measured)
    u = _Spread.of([t.u for t in stacks], [t.is_real[..., None] for t in stacks])
    rho, mended = radius(model.A), jnp.array(False)

    if objective == "simulation" and "A" in free:
        longest = jnp.concatenate([t.length for t in stacks]).max()
        mended = longest * jnp.log(rho) > -jnp.log(epsilon(rho)) / 2

        def mirrored() -> tuple[Array, Array]:
            A = jnp.where(mended, mirror_poles(model.A), model.A)
            return A, radius(A)

        A, rho = rarely("unstable", mended, mirrored, lambda: (model.A, rho))
        model = replace(model, A=A)
    if {"y_offset", "u_offset"} <= set(free):
        # A plant that settles many times within the record is in equilibrium at about its means.
        far = (y.is_far_from(model.y_offset) | u.is_far_from(model.u_offset)) & (
            samples * (1 - rho) > 10
        )
        y_offset, u_offset = (
            jnp.where(far, y.mean, model.y_offset),
            jnp.where(far, u.mean, model.u_offset),
        )
        model, mended = replace(model, y_offset=y_offset, u_offset=u_offset), mended | far

    y_unit = y.std
    if model.n_outputs <= MOST_CORRELATED_OUTPUTS:
        cov = second_moment([(t.y - y.mean) * (y.std > 0) for t in stacks], measured)
        y_unit = psd_factor(cov)
    units = lax.stop_gradient(Units.of(model, y_unit, u.std, rho))
    knee = free_radius(rho, samples)
    noise = _noise(model, stacks, units, moving)
    # A fit leaves D out on purpose: in a closed loop, the controller would pass for a feedthrough.
    feedthrough = model.D.any() | (model.P0 is None) | (not by_default)
    coordinates = Coordinates(model, units, knee, feedthrough, noise, moving)

    loss: ModelLoss = Likelihood(coordinates, stacks)
    if objective != "likelihood":
        counted = [scored(model, trials, steps) for trials in stacks]
        shared = coordinates, stacks, counted, relative_weights(stacks, counted, y.std > 0)
        loss = SimulationError(*shared) if steps is None else ForecastError(*shared, steps)
    values = total(measured).sum().astype(rho.dtype)
    usable = jnp.isfinite(y.mean.sum() + u.mean.sum()) & (values > 0)
    failure = first_failure({Status.BAD_DATA: ~usable})
    settles = knee < 1 - radius_tolerance(rho)
    tolerance = _NEGLIGIBLE_NATS / jnp.maximum(values, 1)
    return Prepared(loss, coordinates.zeros(), values, tolerance, ~mended, settles, failure)


def _noise(
    model: StateSpace, stacks: list[Trial], units: Units, moving: tuple[str, ...]
) -> dict[str, Array]:
    if not set(NOISE) & set(moving):
        return {}
    if set(NOISE) - set(moving) or (model.R.ndim == 1 and len(model.R) > MOST_CORRELATED_OUTPUTS):
        return noise_factors(model, units, moving)
    return innovation_factors(calibrated(model, stacks))


def calibrated(model: StateSpace, stacks: list[Trial]) -> Predictor:
    """The model's predictor, with the covariance that its innovations really have."""
    predictor = Predictor.of(model)
    errors = [predicted(model, predictor, deviations(model, trials)).error for trials in stacks]
    return predictor._replace(V=second_moment(errors, [seen(trials) for trials in stacks]))
