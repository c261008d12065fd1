"""The refinement of a `StateSpace`: what moves, the descent, and the check against the start."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core import checks
from ..core.calls import is_traced, known_complete, replace, run
from ..core.data import Data, refuse_empty_channels
from ..core.doubling import decays, lyapunov
from ..core.model import StateSpace, unlabelled
from ..core.result import Result, deliver, seal
from ..core.routes import rarely, without_routes
from ..inference.likelihood import log_likelihood
from ..inference.score import score
from ..inference.start import samples_to_set_state
from ..inference.trials import labels_of, stack
from .coordinates import NOISE, Parameters
from .loop import Descent, minimise
from .losses import ModelLoss
from .noise_fit import whitening, with_noise
from .objective import FirstOrder, Objective
from .optimisers import select
from .preparation import MOST_CORRELATED_OUTPUTS, Prepared, calibrated, prepare
from .refinement import Refinement
from .trajectory import full, in_innovation_form

_DYNAMICS = ("A", "B", "C", "D", "y_offset", "u_offset")
_NAMES = (*_DYNAMICS, *NOISE, "P0")
_MOST_CURVED = 1200  # Past this side of the curvature, a step takes seconds.
_AMPLE_VALUES = 10  # For each parameter. A record with fewer is short.


def refine_linear(
    model: StateSpace,
    data: Data,
    *,
    objective: str,
    steps: int | None,
    free: Any,
    optimizer: Any,
    max_steps: int | None,
) -> Refinement:
    """`refine`, for a `StateSpace`."""
    refuse_empty_channels(data)
    if objective == "simulation" and not model.n_inputs:
        objective, steps = "forecast", 1
    _check_size(model, data, steps)
    labels, model = labels_of(model, data), unlabelled(model)
    names = _NAMES if free is None else _free_names(free)
    moving = _moving(model, names, objective, by_default=free is None)
    settings = dict(objective=objective, steps=steps, free=names, moving=moving)
    prepared = run(prepare, model, stack(data), gaps_in=data, by_default=free is None, **settings)

    ruled_out = ("gaps",) * known_complete(data.y) + ("diffuse",) * _certainly(prepared.settles)
    loss = replace(prepared.loss, ruled_out=ruled_out)
    descent = _descend(loss, prepared, steps or 1, optimizer, max_steps)
    noise = tuple(name for name in NOISE if name in names and name not in moving)
    refined = _finish(loss, descent.parameters, objective, noise, data)

    judged = None
    if objective != "simulation" or not _certainly(prepared.as_given):
        judged = [_judge(candidate, data, objective, steps) for candidate in (model, refined)]
    # Only the default method holds back: a caller's optimiser is taken at its word.
    restrain = objective != "likelihood" and optimizer is None
    unknowns = np.float64(_unknowns(model, moving) * restrain)
    ends = descent._replace(parameters=None, losses=(descent.losses[0], descent.losses[-1]))
    result, first, kept = run(_choose, model, refined, prepared, ends, judged, unknowns)
    library = jnp if is_traced(first) else np
    later = library.where(kept, first, library.fmin(descent.losses[1:], first))
    losses = library.concatenate([first[None], later])
    optimum = (loss, descent.parameters) if objective == "likelihood" else None
    fit = deliver(Refinement(result.model, result.code, losses, optimum), data, lambda _: None)
    return replace(fit, model=replace(fit.model, labels=labels))


def _certainly(flag: Bool[Array, ""]) -> bool:
    return not is_traced(flag) and bool(np.asarray(flag))


def _check_size(model: StateSpace, data: Data, steps: int | None) -> None:
    needed = samples_to_set_state(model) + (steps or 0) + 1
    if max(data.lengths) < needed:
        raise ValueError(
            f"Refining this model needs at least {needed} consecutive samples, but data has "
            f"{max(data.lengths)}. Pass a longer record{', or fewer steps' * bool(steps)}."
        )
    cause = f"Refining a model of {model.n_outputs:,} outputs"
    checks.limit_side(model.n_outputs, cause, "Project them on their leading components first.")


def _free_names(free: Any) -> tuple[str, ...]:
    given = list(free) if isinstance(free, list | tuple | set | frozenset) else [free]
    names = {checks.choice("free", name, _NAMES) for name in given}
    return tuple(name for name in _NAMES if name in names)


def _moving(
    model: StateSpace, names: tuple[str, ...], objective: str, by_default: bool
) -> tuple[str, ...]:
    """What the optimiser changes, and `P0` if it follows them."""
    felt = _DYNAMICS if objective == "simulation" else _DYNAMICS + NOISE
    # Both offsets shift the level of the outputs, so one of them is enough.
    felt = tuple(n for n in felt if getattr(model, n).size and not (by_default and n == "u_offset"))
    if not set(names) & set(felt):
        raise ValueError(
            f"free={names} leaves nothing to move, since the {objective} of this model depends "
            f"only on {felt}. Name some of those."
        )
    return tuple(name for name in names if name in (*felt, "P0"))


def _unknowns(model: StateSpace, moving: tuple[str, ...]) -> int:
    """The number of parameters of the predictions, less those that only change the basis."""
    count = sum(getattr(model, name).size for name in moving if name in (*_DYNAMICS, "S"))
    return count - model.A.size * ({"A", "C"} <= set(moving))


def _descend(
    loss: ModelLoss, prepared: Prepared, ahead: int, optimizer: Any, max_steps: int | None
) -> Descent:
    model = loss.coordinates.start
    n, p, m = model.order, model.n_outputs, model.n_inputs
    sides = sum(x.size for x in prepared.start.values()), n * (n + m), n + ahead * m, p
    curved = optimizer is None and max(sides) <= _MOST_CURVED
    return minimise(
        loss if curved else FirstOrder(loss),
        prepared.start,
        optimizer=optimizer,
        max_steps=(200 if curved else 2000) if max_steps is None else max_steps,
        tolerance=prepared.tolerance,
    )


def _finish(
    loss: Any, parameters: Parameters, objective: str, noise: tuple[str, ...], data: Data
) -> StateSpace:
    """The model of these parameters, with the free `noise` that the objective has not seen."""
    model = loss.coordinates.start
    if noise == NOISE and model.n_outputs <= MOST_CORRELATED_OUTPUTS:
        problem, start = run(whitening, loss, parameters)
        objective_: Objective = problem if start.size <= _MOST_CURVED else FirstOrder(problem)
        gain = minimise(objective_, start, max_steps=50, tolerance=3e-3, label="noise").parameters
        return run(_with_fitted_noise, loss, problem, gain)
    model = run(_model, loss, parameters, recalibrate=objective == "forecast")
    if not noise:
        return model
    free = noise + ("P0",) * ("P0" in loss.coordinates.free)
    defaults: dict[str, Any] = dict(steps=None, optimizer=None, max_steps=None)
    return unlabelled(
        refine_linear(model, data, objective="likelihood", free=free, **defaults).model
    )


def _with_fitted_noise(loss: ModelLoss, problem: Any, gain: Array) -> StateSpace:
    return loss.with_start(with_noise(problem, gain))


def _model(loss: ModelLoss, parameters: Parameters, *, recalibrate: bool) -> StateSpace:
    with without_routes(*loss.ruled_out):
        model = loss.with_start(loss.coordinates.model(parameters))
        # A forecast's mean depends on the gain, and says nothing of the size of the noise.
        if recalibrate and "K" in loss.coordinates.noise:
            return loss.with_start(in_innovation_form(model, calibrated(model, loss.stacks)))
        return model


def _judge(model: StateSpace, data: Data, objective: str, steps: int | None) -> Array:
    """The objective, as a caller would measure it."""
    return (
        log_likelihood(model, data)
        if objective == "likelihood"
        else score(model, data, steps=steps)
    )


def _choose(
    given: StateSpace,
    refined: StateSpace,
    prepared: Prepared,
    descent: Descent,
    judged: list[Array] | None,
    unknowns: Array,
) -> tuple[Result, Float[Array, ""], Bool[Array, ""]]:
    """The better model, the loss of the given one, and whether it was kept."""
    first, last = descent.losses if judged is None else map(prepared.loss.of_measure, judged)
    # On a short record, a gain that so many parameters could make by chance is overfitting.
    values = prepared.values
    chance = jnp.where(
        values < _AMPLE_VALUES * unknowns, unknowns * jnp.log(values) / 2 / values, 0
    )
    better = (descent.steps > 0) & jnp.isfinite(last) & ~(last >= first - chance)

    def start_or_refined() -> StateSpace:
        R, P0 = full(given.R) if refined.R.ndim == 2 else given.R, given.P0
        if P0 is None and refined.P0 is not None:
            P0 = lyapunov(jnp.where(decays(given.A), given.A, 0), given.Q)
        return select(better, refined, replace(given, R=R, P0=P0))

    model = rarely("no gain", ~better, start_or_refined, lambda: refined)
    code = jnp.where(prepared.failure > 0, prepared.failure, descent.code)
    return seal(Result(model, code)), first, ~better
