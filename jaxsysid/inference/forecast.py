"""`forecast`: the coming outputs and their uncertainty, from a history."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core import checks
from ..core.calls import is_traced, known_complete, replace
from ..core.data import Data
from ..core.frames.timeline import Timeline, Timelines
from ..core.labels import Labels, Names, numbered
from ..core.linalg import safe_sqrt
from ..core.model import Model, StateSpace
from ..core.noise import variances
from ..core.printing import Printable
from .filtering import Filter, Summary, start_matters, summarise
from .simulate import coming_inputs, respond, runnable
from .start import Start, default_start, plausible_start
from .trials import (
    PerTrial,
    Trial,
    data_for,
    deviations,
    each_trial,
    labels_of,
    run_on_trials,
    stack_like,
)

_RECENT = 2048  # Samples, within which most filters forget their start.


class Forecast(Printable):
    """The mean and standard deviation of each coming output. A 95% band is `mean ± 1.96 std`."""

    mean: Float[Array, "steps outputs"]
    std: Float[Array, "steps outputs"]
    labels: Labels = eqx.field(static=True, default=Labels())
    _past: Timelines = Timelines()

    @property
    def output_names(self) -> Names:
        """The names of the outputs."""
        return self.labels.outputs or numbered("y", self.mean.shape[-1])

    @property
    def timeline(self) -> Timeline:
        """The coming times. Past `jit` or `vmap`, they count from the history's last sample."""
        past = self._past[0] if self._past else None
        return (past or Timeline.counting(1, self.labels.dt)).following(self.mean.shape[-2])

    def to_frame(self, which: str = "mean") -> Any:
        """The `"mean"` or the `"std"`, as a frame whose index continues that of the history.

        It is a Polars frame if the history was one, and otherwise a pandas frame.
        """
        values = getattr(self, checks.choice("which", which, ("mean", "std")))
        if is_traced(values) or values.ndim > 2:
            raise ValueError(
                "A frame holds one finished forecast, and this one is traced or batched. Call "
                "to_frame outside jit, on one member: jax.tree.map(lambda x: x[i], forecast)."
            )
        return self.timeline.frame(values, self.output_names)

    def _facts(self) -> dict[str, Any]:
        *batch, steps, outputs = self.mean.shape
        facts = {"steps": steps, "outputs": outputs}
        return {"batch": batch, **facts} if batch else facts

    def _table(self) -> dict[str, Any]:
        if is_traced(self.mean) or self.mean.ndim > 2:
            return {}
        times = self.timeline
        rows = range(min(len(times), 8))
        table = {str(times.name or ""): [times.show(i) for i in rows]}
        for k, name in enumerate(self.output_names[:4]):
            pairs = zip(self.mean[: len(rows), k], self.std[: len(rows), k], strict=True)
            table[str(name)] = [f"{mean:.5g} ± {std:.2g}" for mean, std in pairs]
        if self.mean.shape[1] > 4:
            table["..."] = ["..."] * len(rows)
        return {k: column + ["..."] * (len(times) > len(rows)) for k, column in table.items()}


def forecast(model: Model, history: Any, steps: int, *, u: Any = None) -> Any:
    """Predict the `steps` samples that follow `history`.

    A Kalman filter takes the state from the history, which need not be the data of the fit and
    may have gaps. The standard deviation covers the noise and that state's uncertainty, but not
    the uncertainty of the model itself. The cost is `O(samples order^2 + steps order^3)`.

    For a `Mixture` the filter uses sigma points. The mean is then the simulation without noise, and
    the standard deviation is taken about it.

    Args:
        model: The model.
        history: Past outputs, as a `Data` with the past inputs if the model has any. One frame
            may hold both, if the model knows their names.
        steps: How many samples to predict.
        u: The coming inputs, `(steps, inputs)`. A frame with times is read from where the history
            ends.

    Returns:
        A `Forecast`, or a list of them for a list of trials.

    Example:
        >>> import jaxsysid as sid
        >>> model = sid.StateSpace(A=[[0.5]], C=[[1.0]], Q=[[1.0]])
        >>> ahead = sid.forecast(model, [0.3, 2.0], 3)
        >>> ahead.mean.ravel().round(3), ahead.std.ravel().round(3)
        (array([1.  , 0.5 , 0.25]), array([1.   , 1.118, 1.146]))
    """
    model = runnable(model)
    history = data_for(model, history, "history")
    steps = checks.count("steps", steps)
    trials = len(history.lengths)
    checks.limit_elements(
        (trials, steps, model.n_outputs), f"steps={steps:,}", "Ask for fewer steps at a time."
    )
    coming = stack_like(history, coming_inputs(model, u, steps, history))
    forecasts = _from_the_end(model, history, coming) or run_on_trials(
        forecast_kernel, model, history, coming, each="trial"
    )
    return continuing(model, history, forecasts)


def _from_the_end(model: Model, history: Data, coming: list[Array]) -> Forecast | None:
    """The forecast from the end of one long trial, if the filter forgets all that came before."""
    if not isinstance(model, StateSpace) or isinstance(history.y, list):
        return None
    if len(history.y) < 4 * _RECENT or any(
        map(is_traced, jax.tree.leaves((model, history, coming)))
    ):
        return None
    if not known_complete(history.u):  # Missing inputs are guessed from the whole trial.
        return None
    with jax.core.eval_context():  # Inside a caller's `jit`, a slice would otherwise be traced.
        recent = jax.tree.map(lambda x: x[-_RECENT:], history)
        forecast, remembers = run_on_trials(_linear_forecasts, model, recent, coming, each="trial")
    return None if remembers else forecast


def continuing(model: Model, history: Data, forecasts: Any) -> Any:
    """Give the forecast of each trial the names of the outputs, and the times of its history."""
    labels = labels_of(model, history)

    def label(forecast: Forecast, past: Timeline | None, length: int) -> Forecast:
        past = past or Timeline.counting(length, labels.dt, start=length - 1)
        # One row has no step of its own.
        past = dataclasses.replace(past, step=past.step or labels.index_step or labels.dt)
        return replace(forecast, labels=labels, _past=Timelines([past]))

    if not isinstance(forecasts, list):
        return label(forecasts, history.timelines[0], history.lengths[0])
    return PerTrial(map(label, forecasts, history.timelines, history.lengths))


@functools.singledispatch
def forecast_kernel(model: Any, stacks: list[Trial], coming: list[Array]) -> list[Forecast]:
    """The forecasts of each stack of histories, under its coming inputs."""
    return [forecasts for forecasts, _ in _linear_forecasts(model, stacks, coming)]


def _linear_forecasts(
    model: StateSpace, stacks: list[Trial], coming: list[Array]
) -> list[tuple[Forecast, Bool[Array, " stack"]]]:
    """With each forecast, whether it depends on the first state."""
    filter = Filter.of(model)
    scaled, usual = filter.model, default_start(filter.model)

    def ahead(start: Start, summary: Summary, u: Array) -> tuple[Forecast, Array]:
        x, P = summary.evidence.correct(start.cov - filter.steady.P, summary.x, summary.P)

        def spread(P: Array, _: None) -> tuple[Array, Array]:
            return scaled.A @ P @ scaled.A.T + scaled.Q, jnp.sum((scaled.C @ P) * scaled.C, axis=1)

        variance = lax.scan(spread, P, length=len(u))[1] + variances(model.R)
        mean = respond(scaled, u - model.u_offset, x) + model.y_offset
        return Forecast(mean, safe_sqrt(variance)), start_matters(summary.evidence.reach)

    forecasts = []
    for trials, u in zip(stacks, coming, strict=True):
        trials = deviations(model, trials)
        starts = each_trial(lambda trial: plausible_start(scaled, usual, trial), trials)
        forecasts.append(each_trial(ahead, starts, summarise(filter, starts.mean, trials), u))
    return forecasts
