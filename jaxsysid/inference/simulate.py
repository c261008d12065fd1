"""`simulate`: the outputs of a model, from inputs and an initial state."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..core import checks
from ..core.calls import is_traced, replace, run
from ..core.data import Data, as_data, as_list
from ..core.frames.timeline import Timeline
from ..core.lifting import Lifted, block_length
from ..core.linalg import psd_factor
from ..core.model import Model, StateSpace, as_model, one_model, unlabelled
from ..core.noise import regular, sensor, variances
from ..core.recursion import linear_recursion
from ..core.signals import refuse_other_clock


def simulate(
    model: Model,
    u: Any = None,
    *,
    steps: int | None = None,
    x0: Any = None,
    key: PRNGKeyArray | None = None,
) -> Any:
    """Run `x[t+1] = A x[t] + B u[t]`, `y[t] = C x[t] + D u[t]`, in the units of the data.

    Args:
        model: The model. A `Mixture` runs its own equations.
        u: Inputs `(steps, inputs)`, or a list of trials of them. A frame is read by name.
        steps: The number of samples; by default, the length of `u`.
        x0: The first state; by default zero, the equilibrium at the model's offsets, or
            the mean state of a `Mixture`.
        key: A JAX random key. With one, the model's noise is added.

    Returns:
        Outputs `(steps, outputs)`, or a list of them. The cost is `O(steps order^2)`.

    Example:
        >>> import jaxsysid as sid
        >>> model = sid.StateSpace(A=[[0.5]], B=[[1.0]], C=[[1.0]])
        >>> sid.simulate(model, [1, 1, 1, 1]).ravel()
        array([0.  , 1.  , 1.5 , 1.75])
    """
    model = runnable(model)
    x0 = np.zeros(model.order) if x0 is None else as_state(model, x0)
    key = None if key is None else checks.key(key)
    inputs = coming_inputs(model, u, steps)
    if not isinstance(inputs, list):
        return run(simulate_kernel, unlabelled(model), inputs, x0, key)
    keys = [None] * len(inputs) if key is None else list(jax.random.split(key, len(inputs)))
    pairs = zip(inputs, keys, strict=True)
    return [run(simulate_kernel, unlabelled(model), u, x0, key) for u, key in pairs]


def runnable(model: Any) -> Model:
    """Check that this is one model, and give its `StateSpace` unless it has kernels of its own."""
    return model if type(one_model(model)) in simulate_kernel.registry else as_model(model)


def as_state(model: Model, x0: Any) -> Float[Array, " n"]:
    """Check an initial state."""
    x0 = checks.finite_array("x0", x0)
    if x0.size != model.order:
        raise ValueError(
            f"x0 has shape {x0.shape}. Pass one value for each of {model.order} states."
        )
    return x0.reshape(-1)


def coming_inputs(model: Model, u: Any, steps: int | None, history: Data | None = None) -> Any:
    """Check the inputs of `steps` samples that are still to come: an array, or a list of them.

    With a `history`, there is one for each of its trials, starting where that ends.
    """
    if steps is not None:
        steps = checks.count("steps", steps)
        width = max(model.n_outputs, model.order)
        checks.limit_elements((steps, width), f"steps={steps:,}", "Ask for fewer steps at a time.")
    inputs = _as_inputs(model, u, steps)
    trials, timelines = as_list(inputs.y), inputs.timelines
    if history is not None:
        count = len(history.lengths)
        if len(trials) not in (1, count):
            raise ValueError(
                f"history has {count} trials and u has {len(trials)}. Pass one u for each, or for "
                "all."
            )
        repeats = count // len(trials)
        trials, timelines = trials * repeats, timelines * repeats
        if history.labels.index_step and not history.timelines[0]:
            _refuse_unplaced(timelines, steps)
        starts = map(_first_coming_row, trials, timelines, history.trials, history.timelines)
        trials = [trial[i:] for trial, i in zip(trials, starts, strict=True)]

    for trial in trials:
        if trial.shape[1] != model.n_inputs or len(trial) < (steps or 0):
            raise ValueError(
                f"u has shape {trial.shape}, but the model has {model.n_inputs} inputs. Pass one "
                f"row of them for each of the {steps or 'coming'} steps, as (time, channel)."
            )
        if not is_traced(trial) and not np.isfinite(trial[:steps]).all():
            step, channel = np.argwhere(~np.isfinite(trial[:steps]))[0]
            raise ValueError(
                f"u holds NaN or an infinite value, or lacks a row, at step {step} of channel "
                f"{inputs.output_names[channel]!r}. Fill it in: every coming input must be known."
            )
    trials = [trial[:steps] for trial in trials]
    return trials if history is not None or isinstance(inputs.y, list) else trials[0]


def _as_inputs(model: Model, u: Any, steps: int | None) -> Data:
    """The model's inputs, as the only channels of a record."""
    if isinstance(u, Data):
        labels = dataclasses.replace(u.labels, outputs=u.labels.inputs, inputs=None)
        u = None if u.u is None else replace(u, y=u.u, u=None, labels=labels)
    if u is None:
        if model.n_inputs:
            raise ValueError(
                f"The model has {model.n_inputs} inputs, and its outputs depend on them. Pass the "
                f"coming inputs as u, of shape ({steps or 'steps'}, {model.n_inputs})."
            )
        if steps is None:
            raise ValueError("The model has no inputs to set the length. Pass steps.")
        u = np.zeros((steps, 0))
    return as_data(
        u, "u", dataclasses.replace(model.labels, outputs=model.labels.inputs, inputs=None)
    )


def _refuse_unplaced(timelines: list[Timeline | None], steps: int | None) -> None:
    if any(times and not times.counts_rows and len(times) != steps for times in timelines):
        raise ValueError(
            "history has lost its times in jit, vmap or a tree map, so nothing says where in u the "
            f"forecast starts. Pass just the {steps} coming rows of u."
        )


def _row_after(u: Any, rows: Timeline, past_u: Any, past_rows: Timeline) -> int:
    """Row numbers may start afresh, so they count only where they number the same inputs."""
    last = rows.find(past_rows.times[-1], None)
    if last is None or is_traced(past_u):
        return 0
    shared = min(last + 1, len(past_u))
    same = np.array_equal(u[last + 1 - shared : last + 1], past_u[-shared:], equal_nan=True)
    # A steady input agrees with itself anywhere.
    return last + 1 if same and last + 1 < len(u) and np.any(past_u[-shared:] != past_u[-1]) else 0


def _first_coming_row(u: Any, coming: Timeline | None, before: tuple, past: Timeline | None) -> int:
    """The row of the inputs that follows the history, if both are frames that tell it."""
    if not coming or not past or coming.counts_rows != past.counts_rows:
        return 0
    if coming.counts_rows:
        return _row_after(u, coming, before[1], past)
    refuse_other_clock(past, coming, "history", "u")
    step = past.step or coming.step
    if step is None:
        return 0
    wanted = dataclasses.replace(past, step=step).following(1)
    if (row := coming.find(wanted.times[0], step)) is None:
        raise ValueError(
            f"u runs from {coming.show(0)} to {coming.show(-1)}, but the forecast starts at "
            f"{wanted.show(0)}. Pass the inputs from then on, or an array to take them row by row."
        )
    return row


@functools.singledispatch
def simulate_kernel(model: Any, u: Array, x0: Array, key: PRNGKeyArray | None) -> Array:
    """A nonlinear type registers here, and with `forecast_kernel` and `prediction_errors`."""
    return respond(model, u - model.u_offset, x0, key) + model.y_offset


def respond(
    model: StateSpace,
    u: Float[Array, "time inputs"],
    x0: Float[Array, " n"],
    key: PRNGKeyArray | None = None,
) -> Float[Array, "time outputs"]:
    """Simulate in deviations from the offsets."""
    A, B, C, D = model.A, model.B, model.C, model.D
    if key is None and (length := block_length(len(u), max(D.shape), len(A))):
        return Lifted.of(A, B, C, D, length).run(u, x0)[0].reshape(-1, len(C))[: len(u)]
    w, v = (0, 0) if key is None else _draw_noise(model, len(u), key)
    return linear_recursion(A, u @ B.T + w, x0)[:-1] @ C.T + u @ D.T + v


def _draw_noise(model: StateSpace, steps: int, key: PRNGKeyArray) -> tuple[Array, Array]:
    scaled, unit = regular(model)
    noise = sensor(scaled)
    white = jax.random.normal(key, (steps, model.n_outputs + model.order), model.A.dtype)
    shared, own = jnp.split(white, [model.n_outputs], axis=1)
    v = shared * noise.factor if noise.factor.ndim == 1 else shared @ noise.factor.T
    # The variance of w sets the floor, since subtracting what v explains can leave only rounding.
    floor = 64 * model.order * jnp.finfo(v.dtype).eps * jnp.diag(jnp.diag(scaled.Q))
    w = (shared @ noise.S + own @ psd_factor(noise.Q + floor).T) * unit
    return jnp.where(jnp.diag(model.Q) > 0, w, 0), jnp.where(variances(model.R) > 0, v, 0)
