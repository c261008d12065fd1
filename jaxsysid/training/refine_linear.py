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
from ..core.noise import full
from ..core.result import Result, deliver, seal
from ..core.routes import rarely, select, without_routes
from ..inference.likelihood import log_likelihood
from ..inference.score import score
from ..inference.start import samples_to_set_state
from ..inference.trials import labels_of, stack
from .after_simulation import assess, shrunk, with_fitted_noise
from .coordinates import NOISE, Parameters
from .loop import Descent, minimise
from .losses import ModelLoss
from .objective import MOST_CURVED, FirstOrder
from .preparation import MOST_CORRELATED_OUTPUTS, Prepared, calibrated, prepare
from .refinement import Refinement
from .restraint import gain_by_chance
from .trajectory import in_innovation_form

DYNAMICS = ("A", "B", "C", "D", "y_offset", "u_offset")
_NAMES = (*DYNAMICS, *NOISE, "P0")
_USUAL_STEPS_AHEAD = 10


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
    if objective == "forecast" and steps is None:
        steps = _USUAL_STEPS_AHEAD
    _check_size(model, data, steps)
    labels, model = labels_of(model, data), unlabelled(model)
    names = _NAMES if free is None else checks.free_names(free, _NAMES)
    moving = _moving(model, names, objective, by_default=free is None)
    settings: dict[str, Any] = dict(objective=objective, steps=steps, free=names, moving=moving)
    prepared = run(prepare, model, stack(data), gaps_in=data, by_default=free is None, **settings)

    ruled_out = ("gaps",) * known_complete(data.y) + ("diffuse",) * _certainly(prepared.settles)
    loss: Any = replace(prepared.loss, ruled_out=ruled_out)
    widening = getattr(loss, "widening", None)
    if widening is not None and _certainly(~widening.any()):
        loss, widening = replace(loss, widening=None), None
    curved = optimizer is None and _curvature_side(model, prepared.start, steps) <= MOST_CURVED
    start = prepared.start
    if curved and (steps or 1) > 1 and _certainly(~model.S.any()):
        # A start that no fit made may be rough, and far forecasts have more local optima.
        near = replace(loss, steps=1)
        start = minimise(near, start, max_steps=50, tolerance=prepared.tolerance).parameters
    descent = minimise(
        loss if curved else FirstOrder(loss),
        start,
        optimizer=optimizer,
        max_steps=(200 if curved else 2000) if max_steps is None else max_steps,
        tolerance=prepared.tolerance,
    )

    # Only the default method holds back: a caller's optimiser is taken at its word.
    unknowns: Any = np.float64(_unknowns(model, moving) * (curved and objective != "likelihood"))
    noise, last = tuple(n for n in NOISE if n in names and n not in moving), descent.losses[-1]
    if noise == NOISE and model.n_outputs <= MOST_CORRELATED_OUTPUTS:
        assessment = run(assess, loss, descent.parameters, unknowns)
        if curved and free is None:
            assessment = shrunk(loss, descent, assessment, unknowns, prepared.tolerance)
        refined, last = with_fitted_noise(loss, assessment), assessment.error
    else:
        refined = run(model_at, loss, descent.parameters, recalibrate=objective == "forecast")
        refined = _with_likeliest(noise, refined, data, moving) if noise else refined
    # Under a transformation, the values cannot decide whether the model gets a P0.
    if widening is not None and not (refined.P0 is None and is_traced(widening)):
        refined = run(_with_wider_start, refined, widening)

    judged = None
    if objective != "simulation" or not _certainly(prepared.as_given):
        judged = [_judge(candidate, data, objective, steps) for candidate in (model, refined)]
    ends = Descent(None, (descent.losses[0], last), descent.code, descent.steps)  # type: ignore[arg-type]
    result, first, last = run(_choose, model, refined, prepared, ends, judged, unknowns)
    optimum = (loss, descent.parameters) if objective == "likelihood" else None
    fit = Refinement(result.model, result.code, _history(descent.losses, first, last), optimum)
    fit = deliver(fit, data, lambda _: None)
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


def _moving(
    model: StateSpace, names: tuple[str, ...], objective: str, by_default: bool
) -> tuple[str, ...]:
    """What the optimiser changes, and `P0` if it follows them."""
    felt: tuple[str, ...] = DYNAMICS if objective == "simulation" else DYNAMICS + NOISE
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
    count = sum(getattr(model, name).size for name in moving if name in (*DYNAMICS, "S"))
    return count - model.A.size * ({"A", "C"} <= set(moving))


def _curvature_side(model: StateSpace, parameters: Parameters, steps: int | None) -> int:
    """The largest side among the matrices of a Levenberg-Marquardt step."""
    n, p, m = model.order, model.n_outputs, model.n_inputs
    return max(sum(x.size for x in parameters.values()), n * (n + m), n + (steps or 1) * m, p)


def _with_likeliest(
    noise: tuple[str, ...], model: StateSpace, data: Data, moving: tuple[str, ...]
) -> StateSpace:
    """Fit these parts of the noise, which a simulation does not feel."""
    settings: dict[str, Any] = dict(steps=None, optimizer=None, max_steps=None)
    free = noise + ("P0",) * ("P0" in moving)
    fit = refine_linear(model, data, objective="likelihood", free=free, **settings)
    return unlabelled(fit.model)


def model_at(loss: ModelLoss, parameters: Parameters, *, recalibrate: bool) -> StateSpace:
    with without_routes(*loss.ruled_out):
        model = loss.with_start(loss.coordinates.point(parameters).model)
        # A forecast's mean depends on the gain, and says nothing of the size of the noise.
        if recalibrate and "K" in loss.coordinates.noise:
            return loss.with_start(in_innovation_form(model, calibrated(model, loss.stacks)))
        return model


def _with_wider_start(model: StateSpace, widening: Array | float) -> StateSpace:
    P0 = model.P0
    if P0 is None:
        P0 = lyapunov(jnp.where(decays(model.A), model.A, 0), model.Q)
    return replace(model, P0=P0 + widening)


def _judge(model: StateSpace, data: Data, objective: str, steps: int | None) -> Array:
    """The objective, as a caller would measure it."""
    if objective == "likelihood":
        return log_likelihood(model, data)
    return score(model, data, steps=steps)


def _choose(
    given: StateSpace,
    refined: StateSpace,
    prepared: Prepared,
    descent: Descent,
    judged: list[Array] | None,
    unknowns: Array,
) -> tuple[Result, Float[Array, ""], Float[Array, ""]]:
    """The better of the two models, the loss of the given one, and that of the better."""
    first, last = descent.losses if judged is None else map(prepared.loss.of_measure, judged)
    too_little = last >= first - gain_by_chance(prepared.values, unknowns)
    better = (descent.steps > 0) & jnp.isfinite(last) & ~too_little

    def start_or_refined() -> StateSpace:
        start = given if refined.P0 is None else _with_wider_start(given, 0)
        return select(
            better, refined, replace(start, R=full(start.R)) if refined.R.ndim == 2 else start
        )

    model = rarely("no gain", ~better, start_or_refined, lambda: refined)
    code = jnp.where(prepared.failure > 0, prepared.failure, descent.code)
    return seal(Result(model, code)), first, jnp.where(better, last, first)


def _history(losses: Array, first: Array, last: Array) -> Float[Array, " steps+1"]:
    """The descent's losses, from that of the given model to that of the returned one."""
    library = jnp if is_traced(first) else np
    between = library.fmin(library.fmax(losses[1:-1], last), first)
    return library.concatenate([first[None], between, last[None]])[: len(losses)]
