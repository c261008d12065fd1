"""`kalman_filter` and `kalman_smoother`: the state at each sample, and the gaps filled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core import checks
from ..core.calls import run
from ..core.linalg import identity, safe_sqrt, unwhiten_map
from ..core.model import StateSpace, as_model
from ..core.noise import sensor
from ..core.printing import Printable
from ..core.routes import rarely
from .filtering import by_route, each_sample
from .smoothing import Adjoint, conditioned, smooth_complete, smooth_with_gaps
from .start import Evidence, Gaussian, Start, checked_start, given_start, plausible_start
from .steps import Filter, Step, absorb
from .trials import Trial, data_for, deviations, each_trial, run_on_trials


class States(Printable):
    """The distribution of the state at each sample.

    Attributes:
        mean: Its mean.
        cov: Its covariance.
        outputs: The measured outputs, with their conditional means in the gaps.
    """

    mean: Float[Array, "time n"]
    cov: Float[Array, "time n n"]
    outputs: Float[Array, "time outputs"]

    @property
    def std(self) -> Float[Array, "time n"]:
        """The standard deviation of each state."""
        return run(safe_sqrt, self.cov.diagonal(axis1=-2, axis2=-1))


def kalman_filter(model: StateSpace, data: Any, *, x0: Any = None, P0: Any = None) -> Any:
    """The exact distribution of each state `x[t]`, given the samples up to and including `t`.

    The cost is `O(samples order^2)`, and `O(order^3)` more for each sample near a gap.

    Args:
        model: The model.
        data: The record. Any output may be missing at any sample. A missing input is guessed, and
            the doubt about it counts as noise.
        x0: The mean of the first state, before its sample is seen; by default zero.
        P0: Its covariance; by default the stationary one. It is diffuse if the model is not stable,
            and widened if the first samples lie 30 standard deviations outside that.

    Returns:
        `States`, or a list of them for a list of trials.

    Example:
        >>> import jaxsysid as sid
        >>> level = sid.StateSpace(A=[[1.0]], C=[[1.0]], R=[1.0])
        >>> sid.kalman_filter(level, [1.0, 3.0, 5.0]).mean.ravel().round(6)
        array([1., 2., 3.])
    """
    return _infer(_filter, model, data, x0, P0)


def kalman_smoother(model: StateSpace, data: Any, *, x0: Any = None, P0: Any = None) -> Any:
    """The exact distribution of each state, given all the samples of its trial.

    The arguments, the result and the cost are as for `kalman_filter`.

    Example:
        >>> import jaxsysid as sid
        >>> walk = sid.StateSpace(A=[[1.0]], C=[[1.0]], Q=[[1.0]])
        >>> sid.kalman_smoother(walk, [1.0, float("nan"), 5.0]).outputs.ravel().round(4)
        array([1., 3., 5.])
    """
    return _infer(_smooth, model, data, x0, P0)


def _infer(method: Callable, model: Any, data: Any, x0: Any, P0: Any) -> Any:
    model = as_model(model)
    data = data_for(model, data)
    checks.limit_elements(
        (sum(data.lengths), model.order, model.order),
        "A covariance for each sample",
        "Pass the record in parts, or use forecast or log_likelihood, which keep none.",
    )
    start = checked_start(model, x0, P0)
    return run_on_trials(_states, model, data, *start, each="sample", method=method)


def _states(
    model: StateSpace, stacks: list[Trial], x0: Array | None, P0: Array | None, *, method: Callable
) -> list[States]:
    filter = Filter.of(model)
    start, unit = given_start(filter.model, filter.unit, x0, P0), filter.unit

    def start_of(trial: Trial) -> Start:
        if x0 is not None or P0 is not None:
            return start
        # These results are exact under the model, which only the impossible may overrule.
        return plausible_start(filter.model, start, trial, sigmas=30)

    def of_stack(measured: Trial) -> States:
        trials = deviations(model, measured)
        starts = each_trial(start_of, trials)
        (mean, cov), later = method(filter, starts, trials)

        def filled() -> Array:
            expected = _expected_outputs(filter.model, trials, mean, later) + model.y_offset
            return jnp.where(jnp.isnan(measured.y), expected, measured.y)

        outputs = rarely("gaps", jnp.isnan(trials.y).any(), filled, lambda: measured.y)
        return States(mean * unit, cov * jnp.outer(unit, unit), outputs)

    return [of_stack(trials) for trials in stacks]


def _filter(filter: Filter, starts: Start, trials: Trial) -> tuple[Gaussian, None]:
    def report(step: Step, before: Evidence | None, shift: Gaussian) -> Gaussian:
        if before is not None:
            shift = absorb(before, step)[0].posterior(shift.cov, shift.mean)
        reach = None if before is None else before.reach
        return conditioned(step, Adjoint(step.h, step.J), reach, shift)

    return each_sample(filter, starts, trials, report), None


def _smooth(filter: Filter, starts: Start, trials: Trial) -> tuple[Gaussian, Array]:
    routes = partial(smooth_with_gaps, filter), partial(smooth_complete, filter)
    return by_route(*routes, trials, starts)


def _expected_outputs(
    model: StateSpace, trials: Trial, x: Float[Array, "stack time n"], later: Array | None
) -> Float[Array, "stack time outputs"]:
    """The conditional mean of the missing outputs.

    That is more than `C x + D u`: a missing output's noise is correlated with that of the outputs
    beside it, and with the state noise, of which the adjoint `later` holds what the future says.
    """
    expected = x @ model.C.T + trials.u @ model.D.T
    if later is not None:
        expected += later @ model.S
    if model.R.ndim == 1:
        return expected

    p = model.n_outputs
    seen = ~jnp.isnan(trials.y).reshape(-1, p)
    residual = jnp.where(seen, (trials.y - expected).reshape(-1, p), 0)

    def weighed(seen: Bool[Array, " p"], columns: Float[Array, "p k"]) -> Float[Array, "k p"]:
        partial = sensor(model, seen)
        return unwhiten_map(partial.whiten(columns).T, partial.factor)

    if 2**p < len(seen) // 4:  # One factorisation for each pattern of gaps, not for each sample.
        patterns = np.arange(2**p)[:, None] >> np.arange(p) & 1 == 1
        inverses = jax.vmap(weighed, (0, None))(jnp.asarray(patterns), identity(model.R))
        weights = jnp.matvec(inverses[jnp.sum(seen << jnp.arange(p), axis=1)], residual)
    else:
        each = (seen, residual[..., None])
        weights = lax.map(lambda sample: weighed(*sample)[0], each, batch_size=64)
    return expected + (weights @ model.R).reshape(expected.shape)
