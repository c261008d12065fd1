"""The refinement of a `Mixture`: choose the penalty on held-out blocks, then fit all of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core.calls import is_traced, replace, run
from ..core.data import Data, refuse_empty_channels
from ..core.model import unlabelled
from ..core.record import Record, pack
from ..core.result import Result, Status, deliver, first_failure, seal
from ..core.routes import scan_until
from ..inference.trials import labels_of
from ..training.loop import Descent, minimise
from ..training.objective import FirstOrder
from ..training.optimisers import LevenbergMarquardt
from ..training.refine import refiner
from .blend import Blend
from .calibration import calibrated
from .lanes import FOLDS, follow, lay_out
from .model import Mixture
from .objective import BlendLoss
from .penalties import STRENGTHS, Verdict, Walk, judge

_SHORT = 4096  # Up to this many samples, one fold alone is too few to choose by.
_MOST_CURVED = 600  # Past this many parameters, their derivatives take longer than they save.


class MixtureRefinement(Result):
    """A refined `Mixture`: `.model`, `.ok` and `.status`, and the diagnostics below.

    Attributes:
        losses: The log of the standardised error, plus the chosen penalty's terms: for the given
            model, and for the best one through the last descent.
        penalty: The one that was chosen.
        penalties: Those on offer, descending.
        errors: The held-out error at each of them, or NaN where it was not tried.
    """

    losses: Float[Array, " steps+2"]
    penalty: Float[Array, ""]
    penalties: Float[Array, " strengths"]
    errors: Float[Array, " strengths"]


class _Task(NamedTuple):
    """A descent that is still to be made."""

    loss: BlendLoss
    start: Blend


@refiner.register(Mixture)
def refine_mixture(
    model: Mixture,
    data: Data,
    *,
    objective: str | None,
    steps: int | None,
    free: Any,
    optimizer: Any,
    max_steps: int | None,
) -> MixtureRefinement:
    """`refine`, for a `Mixture`."""
    objective = objective or ("simulation" if model.n_inputs else "forecast")
    if objective == "forecast" and steps is None:
        steps = model.horizon
    steps = steps or int(objective == "likelihood" or not model.n_inputs)
    _check(model, data, steps, free)
    labels, model = labels_of(model, data), unlabelled(model)

    curved = optimizer is None and sum(x.size for x in model._blend) <= _MOST_CURVED
    folds, brief = (FOLDS, 12) if sum(data.lengths) <= _SHORT else (1, 8)
    brief, full = (brief, 40) if curved else (10 * brief, 2000)
    full = full if max_steps is None else max_steps

    def descend(task: _Task, most: int, label: str, tolerance: float = 1e-5) -> Descent:
        # Most descents start near a solution, where the usual first damping only wastes steps.
        rule = LevenbergMarquardt(damping=1e-6) if curved else optimizer
        loss = task.loss if curved else FirstOrder(task.loss)
        settings: dict[str, Any] = dict(max_steps=min(most, full), tolerance=tolerance, label=label)
        return minimise(loss, task.start, optimizer=rule, **settings)

    def try_penalty(walk: Walk) -> Walk:
        task = run(_on_the_walk, loss, walk)
        blend = descend(task, brief, "choosing the penalty").parameters
        return run(Walk.after, walk, blend, run(judge, task.loss, blend))

    settings = np.int32(steps), np.bool_(objective == "likelihood")
    loss, walk = run(
        _prepare, model, pack(data), *settings, gaps_in=data, ahead=steps > 1, folds=folds
    )
    walk = _until_done(try_penalty, walk, folds * len(STRENGTHS))

    loss, starts = run(_on_the_whole, loss, walk)
    verdicts = [run(judge, loss, start) for start in starts]
    start = run(_best, starts, verdicts)
    descent = descend(_Task(loss, start), full, "refining")
    ends = [start, descent.parameters]
    verdicts += [run(judge, loss, end) for end in ends]
    blend = run(_best, ends, verdicts[-2:])
    if steps == 0:  # A simulation has hardly felt the gains.
        predictor, starts = run(_for_the_gains, loss, blend)
        start = run(_best, starts, [run(judge, predictor, start) for start in starts])
        blend = descend(_Task(predictor, start), brief, "fitting the noise", 1e-3).parameters

    outcome = verdicts[0], verdicts[-2], verdicts[-1], descent.code
    fit = run(_conclude, model, loss, walk, blend, *outcome)
    library = jnp if is_traced(fit.losses) else np
    later = library.clip(descent.losses, fit.losses[1], fit.losses[0])
    fit = deliver(replace(fit, losses=library.concatenate([fit.losses[:1], later])), data, _explain)
    return replace(fit, model=replace(fit.model, labels=labels))


def _check(model: Mixture, data: Data, steps: int, free: Any) -> None:
    refuse_empty_channels(data)
    if free is not None:
        raise ValueError(
            f"free={free!r} names parts of a StateSpace, but the components and gates of a Mixture "
            "only mean something together. Leave free out."
        )
    if max(data.lengths) < (needed := 2 * model.horizon + steps):
        raise ValueError(
            f"Refining this model needs at least {needed} consecutive samples, but data has "
            f"{max(data.lengths)}. Pass a longer record{', or fewer steps' * (steps > 1)}."
        )


def _explain(status: Status) -> str | None:
    return {
        Status.TOO_FEW_SAMPLES: "data is too short to refine this mixture: once each trial has set "
        "the state, too few measured samples are left to hold some out. Pass a longer record.",
        Status.NO_STABLE_MODEL: "The mixture diverges on the inputs of data, and refining did not "
        "mend that. Start from fit_mixture on this record.",
    }.get(status)


def _until_done(step: Callable[[Walk], Walk], walk: Walk, most: int) -> Walk:
    """Repeat `step`: from Python where that is possible, so that it can be interrupted."""
    if not is_traced(walk.done):
        while not np.asarray(walk.done):
            walk = step(walk)
        return walk
    return scan_until(step, lambda walk: walk.done, walk, most)[0]


def _prepare(
    model: Mixture, record: Record, steps: Array, by_likelihood: Array, *, ahead: bool, folds: int
) -> tuple[BlendLoss, Walk]:
    mean = jnp.concatenate([model.y_offset, model.u_offset])
    lanes = lay_out(record, mean, jnp.concatenate([model.y_scale, model.u_scale]), model.horizon)
    unset = 0 * mean[0], jnp.int32(-1), jnp.array(False)
    loss = BlendLoss(lanes, model._blend, steps, by_likelihood, *unset, ahead)
    return loss, Walk.begin(loss, folds)


def _row(blends: Blend, index: Array | int) -> Blend:
    return jax.tree.map(lambda x: x[index], blends)


def _on_the_walk(loss: BlendLoss, walk: Walk) -> _Task:
    loss = replace(loss, penalty=walk.penalties[walk.place], held_out=FOLDS - 1 - walk.fold)
    return _Task(loss, _row(walk.blends, walk.fold))


def _on_the_whole(loss: BlendLoss, walk: Walk) -> tuple[BlendLoss, list[Blend]]:
    """The loss at the chosen penalty, and the places to start from: the given model first."""
    solutions = map(partial(_row, walk.best_blends), range(len(walk.blends.maps)))
    return replace(loss, penalty=walk.penalties[walk.best]), [loss.anchor, *solutions]


def _for_the_gains(loss: BlendLoss, blend: Blend) -> tuple[BlendLoss, list[Blend]]:
    """The loss of the predictor, and its starts. Without gains it is as stable as a simulation."""
    yes = jnp.array(True)
    loss = replace(loss, steps=jnp.int32(1), by_likelihood=yes, gains_only=yes)
    return loss, [blend, blend._replace(gains=0 * blend.gains)]


def _usable(verdict: Verdict) -> Bool[Array, ""]:
    return ~verdict.diverges & jnp.isfinite(verdict.loss)


def _best(blends: list[Blend], verdicts: list[Verdict]) -> Blend:
    """The one of least loss among those that do not diverge, or else the last."""
    losses = jnp.stack([jnp.where(_usable(v), v.loss, jnp.inf) for v in verdicts[::-1]])
    return jax.tree.map(lambda *x: jnp.stack(x[::-1])[losses.argmin()], *blends)


def _conclude(
    model: Mixture,
    loss: BlendLoss,
    walk: Walk,
    blend: Blend,
    given: Verdict,
    start: Verdict,
    end: Verdict,
    code: Array,
) -> MixtureRefinement:
    """The result, whose `losses` are only the first and the last."""
    lanes = loss.lanes
    in_folds = jnp.sum(
        lanes.scored.any(-1) & (lanes.fold == jnp.arange(FOLDS)[:, None, None]), (1, 2)
    )
    code = first_failure(
        {
            Status.TOO_FEW_SAMPLES: in_folds.min() <= model.order + model.n_inputs,
            Status.NO_STABLE_MODEL: ~_usable(start) & ~_usable(end),
            Status.DIVERGED: ~_usable(end) | (code == Status.DIVERGED.value),
        }
    )
    last = jnp.where(_usable(end), end.loss, start.loss)
    losses = jnp.stack([jnp.fmax(given.loss, last), last])
    model = calibrated(model, blend, lanes, follow(blend, lanes, jnp.int32(1)))
    return seal(MixtureRefinement(model, code, losses, loss.penalty, walk.penalties, walk.errors))
