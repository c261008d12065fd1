"""`forecast`: the coming outputs and their uncertainty, from a history."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core import checks
from ..core.calls import run
from ..core.data import Data, as_list
from ..core.linalg import safe_sqrt
from ..core.model import StateSpace, as_model, unlabelled
from ..core.noise import variances
from .filtering import Filter, Summary, summarise
from .simulate import coming_inputs, respond
from .start import Start, default_start, plausible_start
from .trials import Trial, data_for, deviations, each_trial, stack, stack_like, unstack


class Forecast(eqx.Module):
    """The mean and standard deviation of each coming output. A 95% band is `mean ± 1.96 std`."""

    mean: Float[Array, "steps outputs"]
    std: Float[Array, "steps outputs"]


def forecast(model: StateSpace, history: Any, steps: int, *, u: Any = None) -> Any:
    """Predict the `steps` samples that follow `history`.

    A Kalman filter takes the state from the history, which need not be the data of the fit and
    may have gaps. The standard deviation covers the noise and that state's uncertainty, but not
    the uncertainty of the model itself. The cost is `O(samples order^2 + steps order^3)`.

    Args:
        model: The model.
        history: Past outputs, as a `Data` with the past inputs if the model has any.
        steps: How many samples to predict.
        u: The coming inputs, `(steps, inputs)`.

    Returns:
        A `Forecast`, or a list of them for a list of trials.

    Example:
        >>> import jaxsysid as sid
        >>> model = sid.StateSpace(A=[[0.5]], C=[[1.0]], Q=[[1.0]])
        >>> ahead = sid.forecast(model, [0.3, 2.0], 3)
        >>> ahead.mean.ravel().round(3), ahead.std.ravel().round(3)
        (array([1.  , 0.5 , 0.25]), array([1.   , 1.118, 1.146]))
    """
    model = as_model(model)
    history = data_for(model, history, "history")
    steps = checks.count("steps", steps)
    trials = len(history.lengths)
    checks.limit_elements(
        (trials, steps, model.n_outputs), f"steps={steps:,}", "Ask for fewer steps at a time."
    )
    inputs = as_list(coming_inputs(model, u.u if isinstance(u, Data) else u, steps))
    if len(inputs) not in (1, trials):
        raise ValueError(
            f"history has {trials} trials and u has {len(inputs)}. Pass one u for each, or for all."
        )
    coming = stack_like(history, inputs * (trials // len(inputs)))
    stacks = run(_forecast, unlabelled(model), stack(history), coming)
    return unstack(history, stacks, per_sample=False)


def _forecast(model: StateSpace, stacks: list[Trial], coming: list[Array]) -> list[Forecast]:
    filter = Filter.of(model)
    scaled, usual = filter.model, default_start(filter.model)

    def ahead(start: Start, summary: Summary, u: Array) -> Forecast:
        x, P = summary.evidence.correct(start.cov - filter.steady.P, summary.x, summary.P)

        def spread(P: Array, _: None) -> tuple[Array, Array]:
            return scaled.A @ P @ scaled.A.T + scaled.Q, jnp.sum((scaled.C @ P) * scaled.C, axis=1)

        variance = lax.scan(spread, P, length=len(u))[1] + variances(model.R)
        mean = respond(scaled, u - model.u_offset, x) + model.y_offset
        return Forecast(mean, safe_sqrt(variance))

    forecasts = []
    for trials, u in zip(stacks, coming, strict=True):
        trials = deviations(model, trials)
        starts = each_trial(lambda trial: plausible_start(scaled, usual, trial), trials)
        forecasts.append(each_trial(ahead, starts, summarise(filter, starts.mean, trials), u))
    return forecasts
