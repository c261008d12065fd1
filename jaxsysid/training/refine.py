"""`refine`: the entry point, which hands a model to the refiner of its type."""

import functools
from typing import Any

from ..core import checks
from ..core.model import Model, as_model, one_model
from ..core.result import Result
from ..inference.trials import data_for
from .refine_linear import refine_linear


def refine(
    model: Any,
    data: Any,
    *,
    objective: str | None = None,
    steps: int | None = None,
    free: Any = None,
    optimizer: Any = None,
    max_steps: int | None = None,
) -> Any:
    """Improve a model on `data`, from any start, by minimising one of

        "likelihood"    -log_likelihood(model, data)
        "simulation"    -mean(score(model, data))
        "forecast"      -mean(score(model, data, steps=steps))

    The result is never worse than the start by that measure. A stable start stays stable, and
    covariances stay positive semidefinite. As in `score`, a simulation without inputs means a
    forecast of one step. A step of the default optimiser costs `O(samples order^2 + parameters^3)`.

    A `Mixture` has its own defaults, and held-out data restrains it, so its error on `data` itself
    may rise: see the manual's page on mixtures.

    Args:
        model: The start, such as `fit_subspace(...).model`.
        data: The record, which may have trials and gaps.
        objective: By default the likelihood, or for a `Mixture` its simulation. After a
            simulation, the noise is fitted to the errors that are left.
        steps: How far ahead `"forecast"` predicts: by default 10, or a `Mixture`'s horizon.
        free: What may change, among `"A"`, `"B"`, `"C"`, `"D"`, `"Q"`, `"R"`, `"S"`, `"P0"`,
            `"y_offset"` and `"u_offset"`. By default all of them, except that a model that was
            fitted without a feedthrough keeps none.
        optimizer: Any Optax optimiser. The default is Levenberg-Marquardt, or L-BFGS for more than
            about a thousand parameters.
        max_steps: The most steps: by default 200 of Levenberg-Marquardt, or 2,000 of another
            optimiser. It stops sooner once nothing is left to gain.

    Returns:
        A `Refinement`.

    Example:
        >>> import jaxsysid as sid
        >>> data = sid.datasets.sample(sid.StateSpace(A=0.8, B=1, C=1, R=1e-4), 300)
        >>> guess = sid.StateSpace(A=0.1, B=1, C=1)
        >>> sid.refine(guess, data, objective="simulation", free="A").model.A.round(2)
        array([[0.8]])
    """
    model = one_model(model)
    if objective is not None:
        objective = checks.choice("objective", objective, ("likelihood", "simulation", "forecast"))
    if steps is not None and objective != "forecast":
        raise ValueError(
            f"steps={steps} is how far a forecast looks ahead, so it needs that objective. "
            'Pass objective="forecast", or limit the optimiser with max_steps.'
        )
    if steps is not None:
        steps = checks.count("steps", steps)
    if max_steps is not None:
        max_steps = checks.count("max_steps", max_steps, minimum=0)
    settings = dict(objective=objective, steps=steps, free=free, optimizer=optimizer)
    return refiner(model, data_for(model, data), max_steps=max_steps, **settings)


@functools.singledispatch
def refiner(model: Model, data: Any, *, objective: str | None, **settings: Any) -> Result:
    """Refine a checked model on checked data. Other types join by `refiner.register`."""
    return refine_linear(as_model(model), data, objective=objective or "likelihood", **settings)
