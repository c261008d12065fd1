"""`score`: how much of each output a model predicts, in percent."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core import checks
from ..core.calls import run
from ..core.doubling import finite_gramian
from ..core.linalg import epsilon, positive_or_one, safe_sqrt, unless_constant
from ..core.model import Model, StateSpace, unlabelled
from ..core.recursion import discounted_sum, in_blocks, observability
from ..core.routes import rarely
from .predictions import forecast_error
from .simulate import respond, runnable
from .start import samples_to_set_state
from .steps import Filter
from .trials import Trial, data_for, deviations, each_trial, seen, stack, total


def score(model: Any, data: Any, *, steps: int | None = None) -> Float[Array, " outputs"]:
    """`100 (1 - |y - prediction| / |y - mean y|)` for each output.

    100 is perfect, and 0 is no better than the mean. Gaps are left out, and trials are pooled.
    A constant output scores 100 if the model holds it, and 0 if not.

    Args:
        model: The model.
        data: The record to predict.
        steps: Predict each sample from the outputs up to this many before it, leaving out the
            first few, which only set the state. `None` simulates from the inputs and the initial
            state that best fits the standardised outputs; without inputs it means 1.

    Example:
        >>> import jaxsysid as sid
        >>> model = sid.StateSpace(A=[[0.5]], B=[[1.0]], C=[[1.0]])
        >>> sid.score(model, sid.Data([4, 3, 1.5, 1.75], [1, 0, 1, 0])).round(3)
        array([100.])
    """
    model = runnable(model)
    data = data_for(model, data)
    if steps is not None or not model.n_inputs:
        steps = checks.count("steps", 1 if steps is None else steps)
    needed = 2 if steps is None else samples_to_set_state(model) + steps + 1
    if max(data.lengths) < needed:
        raise ValueError(
            f"Scoring this model at steps={steps} needs at least {needed} samples, but data has "
            f"{max(data.lengths)}. Pass a longer record, or fewer steps."
        )
    return run(_score, unlabelled(model), stack(data), steps=steps)


def scored(model: Model, trials: Trial, steps: int | None) -> Bool[Array, "stack time outputs"]:
    """The values that `score` counts."""
    skipped = 0 if steps is None else samples_to_set_state(model) + steps - 1
    return seen(trials) & (jnp.arange(trials.y.shape[1]) >= skipped)[:, None]


def _score(model: Any, stacks: list[Trial], *, steps: int | None) -> Array:
    stacks = [deviations(model, trials) for trials in stacks]
    counted = [scored(model, trials, steps) for trials in stacks]

    def summed(values: list[Array], power: int = 1) -> Array:
        return total([jnp.where(c, x, 0) ** power for c, x in zip(counted, values, strict=True)])

    samples = summed([jnp.ones_like(t.y) for t in stacks])
    mean = summed([t.y for t in stacks]) / positive_or_one(samples)
    spread = safe_sqrt(summed([t.y - mean for t in stacks], 2))
    level = jnp.sqrt(samples) * (jnp.abs(mean) + jnp.abs(model.y_offset))
    constant = unless_constant(spread, level) == 0

    weights = jnp.where(constant, 0, samples / jnp.where(constant, 1, spread) ** 2)
    miss = safe_sqrt(summed(prediction_errors(model, stacks, weights, steps), 2))
    held = miss <= epsilon(mean) ** 0.4 * jnp.maximum(level, epsilon(mean) ** 0.25)
    percent = 100 * jnp.where(constant, held, 1 - miss / jnp.where(constant, 1, spread))
    overflowed = jnp.isnan(percent) & jnp.isfinite(jax.tree.leaves(model)[0]).all()
    return jnp.where(samples == 0, jnp.nan, jnp.where(overflowed, -jnp.inf, percent))


@functools.singledispatch
def prediction_errors(
    model: Any, stacks: list[Trial], weights: Float[Array, " outputs"], steps: int | None
) -> list[Float[Array, "stack time outputs"]]:
    """The errors that `score` judges, on stacks of deviations from the model's offsets."""
    if steps is None:
        return [simulation_error(model, trials, weights) for trials in stacks]
    filter = Filter.of(model)
    return [each_trial(lambda t: forecast_error(filter, t, steps), s) for s in stacks]


def simulation_error(
    model: StateSpace, trials: Trial, weights: Float[Array, " outputs"]
) -> Float[Array, "stack time outputs"]:
    """The outputs less their simulation from the first states that fit them best; zero in gaps."""
    A, C = model.A, model.C
    size = trials.y.shape[1]
    measured = seen(trials)
    information = rarely(
        "gaps",
        jnp.isnan(trials.y).any(),
        lambda: each_trial(lambda seen: _information_with_gaps(model, seen * weights), measured),
        lambda: each_trial(
            lambda length: finite_gramian(A.T, (C.T * weights) @ C, length, size)[0], trials.length
        ),
    )

    def fit(trial: Trial, seen: Bool[Array, "time outputs"], information: Array) -> Array:
        floor = 16 * epsilon(A) * positive_or_one(jnp.diag(information))

        def error_from(x0: Array) -> Array:
            return jnp.where(seen, trial.y - respond(model, trial.u, x0), 0)

        def improve(x0: Array, _: None) -> tuple[Array, None]:
            pull = (error_from(x0) * weights) @ C
            gradient = discounted_sum(A, pull)
            return x0 + jnp.linalg.solve(information + jnp.diag(floor), gradient), None

        # The second round wins back the digits that the normal equations lose.
        return error_from(lax.scan(improve, jnp.zeros_like(A[0]), length=2)[0])

    return each_trial(fit, trials, measured, information)


def _information_with_gaps(model: StateSpace, weights: Float[Array, "time outputs"]) -> Array:
    """`sum_t (C A^t)' diag(weights[t]) C A^t`, by Horner's rule over blocks."""
    block = max(1, min(64, 2**20 // model.C.size))
    rows = observability(model.A, model.C, block).reshape(-1, model.order)
    leap = jnp.linalg.matrix_power(model.A, block)

    @jax.checkpoint
    def earlier(later: Array, weights: Array) -> tuple[Array, None]:
        return (rows.T * weights.ravel()) @ rows + leap.T @ later @ leap, None

    return lax.scan(earlier, jnp.zeros_like(model.A), in_blocks(weights, block), reverse=True)[0]
