"""Refinement for a search: every order and every span of a record runs in one compiled program."""

from typing import Any, NamedTuple

import numpy as np

from ..core.calls import replace, run
from ..core.model import StateSpace
from ..training.after_simulation import Assessment, assess, with_fitted_noise
from ..training.coordinates import NOISE, Parameters
from ..training.loop import minimise
from ..training.optimisers import LevenbergMarquardt
from ..training.preparation import prepare
from ..training.refine_linear import DYNAMICS, model_at
from .spans import Source, resized

_WORK = 2.5e8  # For one descent, where a step takes about the cube of its parameters.
_STEPS = 10, 40
_RULE = LevenbergMarquardt(damping=1e-3)  # The starts are good, so the first steps can be long.


class Polished(NamedTuple):
    """Where a descent ended."""

    loss: Any
    parameters: Parameters
    value: float
    tolerance: Any
    order: int


def parameter_count(order: int, source: Source, objective: str) -> int:
    """How many numbers the optimiser moves."""
    p, m = source.outputs, source.inputs
    return (order + p) * (order + m) + p + (objective != "simulation") * p * (order + p // 2)


class Polisher:
    """Does what `refine` does, in fewer steps, with each model padded to `rank` states."""

    def __init__(self, source: Source, objective: str, steps: int | None, rank: int):
        self.objective, self._ahead, self._source, self._rank = objective, steps, source, rank
        moving = ("A", "B", "C", "D") if source.inputs else ("A", "C")
        self._moving = (*moving, "y_offset", *NOISE * (objective != "simulation"), "P0")
        self._complete = not np.isnan(source.values[:, : source.outputs]).any()
        passes = source.room_to_fit(range(0)) * (10 + (steps or 0))
        work = parameter_count(rank, source, objective) ** 3
        work += passes * rank * (rank + len(source.mean))
        self.max_steps = int(np.clip(_WORK / work, *_STEPS))

    def begin(self, model: StateSpace, span: range) -> Polished:
        """The objective on this span, at this model."""
        stacks, _ = self._source.stacks(span, self._source.room_to_fit(span))
        settings: dict[str, Any] = dict(objective=self.objective, steps=self._ahead)
        free, padded = (*DYNAMICS, *NOISE, "P0"), resized(model, self._rank)
        prepared = run(
            prepare, padded, stacks, free=free, moving=self._moving, by_default=True, **settings
        )
        loss = replace(prepared.loss, ruled_out=("gaps",) * self._complete)
        return self.descend(Polished(loss, prepared.start, 0, prepared.tolerance, model.order), 0)

    def descend(self, start: Polished, effort: int = 1) -> Polished:
        """Go on from there."""
        limits = dict(max_steps=effort * self.max_steps, tolerance=start.tolerance)
        descent = minimise(start.loss, start.parameters, optimizer=_RULE, **limits)
        value = np.nan_to_num(descent.losses[-1], nan=np.inf, posinf=np.inf)
        return start._replace(parameters=descent.parameters, value=float(value))

    def restraint(self, polished: Polished) -> float:
        """The penalty on ringing that `refine` would try next. It is 0 for an ample record."""
        return 2 * float(self._assess(polished).optimism) if self.objective == "simulation" else 0

    def restrained(self, polished: Polished) -> Polished:
        """Go on, with that penalty."""
        loss = replace(polished.loss, prior=np.array(self.restraint(polished), float))
        return self.descend(polished._replace(loss=loss))

    def model(self, polished: Polished, *, final: bool = False) -> StateSpace:
        """Until it is `final`, a model for simulation keeps the noise of its start."""
        loss, parameters, value, _, order = polished
        if not np.isfinite(value):
            raise ValueError("its refinement overflows")
        if self.objective != "simulation":
            model = run(model_at, loss, parameters, recalibrate=self.objective == "forecast")
        elif final:
            model = with_fitted_noise(loss, self._assess(polished))
        else:
            model = self._assess(polished).noise.model
        return resized(model, order)

    def _assess(self, polished: Polished) -> Assessment:
        n = polished.order
        unknowns = np.float64(parameter_count(n, self._source, self.objective) - n**2)
        return run(assess, polished.loss, polished.parameters, unknowns)
