"""What follows the least simulation error: shrinkage where that overfits, and the noise model."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.calls import is_traced, replace, run
from ..core.model import StateSpace
from ..core.routes import select
from .coordinates import Parameters
from .loop import Descent, minimise
from .losses import SimulationError
from .noise_fit import GainObjective, whitening, with_noise
from .objective import MOST_CURVED, FirstOrder
from .restraint import optimism

_SHRINKING_STEPS = 25


class Assessment(NamedTuple):
    """Of the simulation of one model."""

    error: Float[Array, ""]  # The loss, without any prior.
    optimism: Float[Array, ""]
    noise: GainObjective
    no_gain: Float[Array, "n outputs"]


def assess(loss: SimulationError, parameters: Parameters, unknowns: Array) -> Assessment:
    """Simulate the model of these parameters."""
    model = loss.coordinates.point(parameters).model
    runs = loss.runs(model)
    noise = whitening(loss, model, runs)
    error = loss.judge([run.error for run in runs])[0]
    flattery = optimism(noise.errors, noise.seen, unknowns)
    return Assessment(error, flattery, noise, jnp.zeros_like(model.S))


def shrunk(
    loss: SimulationError, descent: Descent, best: Assessment, unknowns: Array, tolerance: Array
) -> Assessment:
    """Trade some of the fit for a smaller impulse response, if that costs less than the optimism.

    Slow disturbances are otherwise imitated by modes that ring for most of the record. As in the
    estimator of James and Stein, the prior falls as the size to a power of the parameter count.
    """
    if not is_traced(best.optimism) and best.optimism == 0:
        return best
    penalised = replace(loss, prior=2 * best.optimism)
    found = minimise(penalised, descent.parameters, max_steps=_SHRINKING_STEPS, tolerance=tolerance)
    smaller = run(assess, loss, found.parameters, unknowns)
    cheap = (smaller.error < best.error + best.optimism) & (smaller.error < descent.losses[0])
    if is_traced(cheap):
        return select(cheap & (best.optimism > 0), smaller, best)
    return smaller if cheap else best


def with_fitted_noise(loss: SimulationError, assessment: Assessment) -> StateSpace:
    """The assessed model, with the noise that explains its errors."""
    problem, start = assessment.noise, assessment.no_gain
    objective = problem if start.size <= MOST_CURVED else FirstOrder(problem)
    gain = minimise(objective, start, max_steps=50, tolerance=0.01, label="fitting the noise")
    return run(with_noise, loss, problem, gain.parameters)
