"""The Kalman smoother: each state, and each missing output, given the whole trial."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.linalg import unwhiten_map
from ..core.model import StateSpace
from ..core.noise import sensor
from .filtering import Filter, Step, run_filter
from .start import Evidence, Start
from .trials import Trial


class Smoothed(NamedTuple):
    mean: Float[Array, "time n"]
    outputs: Float[Array, "time outputs"]


def smooth(filter: Filter, start: Start, trial: Trial) -> Smoothed:
    """Smooth one trial, by the adjoint recursion, which inverts no state covariance."""

    def report(steps: Step, before: Evidence | None) -> tuple[Step, Array]:
        return steps, jnp.zeros_like(steps.P) if before is None else before.reach

    summary, (steps, reach) = run_filter(filter, start.mean, trial, report)
    shift = reach @ summary.evidence.posterior(start.cov - filter.steady.P)[0]
    h = steps.h - jnp.einsum("tij,tj->ti", steps.J, shift)

    def backward(later: Array, step: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        adjoint = step[0] + later @ step[1]
        return adjoint, (adjoint, later)

    _, (adjoint, later) = lax.scan(backward, jnp.zeros_like(h[0]), (h, steps.F), reverse=True)
    mean = steps.x + shift + jnp.einsum("tij,tj->ti", steps.P, adjoint)
    return Smoothed(mean, fill_outputs(filter.model, trial, mean, later))


def fill_outputs(
    model: StateSpace, trial: Trial, x: Float[Array, "time n"], later: Float[Array, "time n"]
) -> Float[Array, "time outputs"]:
    """The outputs, with their conditional mean in the gaps.

    That is more than `C x + D u`: a missing output's noise is correlated with that of the outputs
    beside it, and with the state noise, of which the adjoint `later` holds what the future says.
    """
    expected = x @ model.C.T + trial.u @ model.D.T + later @ model.S

    def from_neighbours(residual: Array) -> Array:
        seen = sensor(model, ~jnp.isnan(residual))
        return model.R @ unwhiten_map(seen.whiten(residual[:, None]).T, seen.factor)[0]

    if model.R.ndim == 2:
        expected += lax.map(from_neighbours, trial.y - expected, batch_size=64)
    return jnp.where(jnp.isnan(trial.y), expected, trial.y)
