"""`refine_pcca`: gradient steps on the window likelihood of a probabilistic CCA model."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..core import checks
from ..core.calls import replace, run
from ..core.data import Data, refuse_empty_channels
from ..core.model import one_model, unlabelled
from ..core.result import Result, Status, deliver, first_failure, seal
from ..estimators.pcca.likelihood import Tally, read_windows
from ..estimators.pcca.model import PCCA, check_noise, windowed_data_for
from ..windows.survey import Channels
from .loop import minimise
from .pcca_objective import Parameters, WindowObjective, set_up

_NAMES = ("F1", "F2", "Psi1", "Psi2", "mean")


class PCCARefinement(Result):
    """A refined `PCCA`: `.model`, `.ok` and `.status`, and the diagnostics below.

    Attributes:
        losses: The negative log-likelihood of the windows plus the prior, for each measured value
            in them: at the start, and for the best model after each step.
        prior: The strength of the prior, in windows.
    """

    losses: Float[Array, " steps+1"]
    prior: Float[Array, ""]


def refine_pcca(
    model: PCCA,
    data: Any,
    *,
    noise: str = "full",
    prior: float | str | None = "auto",
    free: Any = ("Psi1", "Psi2"),
    optimizer: Any = None,
    max_steps: int = 2000,
    bandwidth: int = 1,
) -> PCCARefinement:
    """Improve a `PCCA` on `data`, by gradient steps on

        -log_likelihood(model, data) + prior * KL(N(0, D) | N(0, Psi))

    where `D` is the diagonal of the covariance of the start's residuals. `Psi` stays positive
    definite. The closed form already maximises the likelihood of its own complete data, so the gain
    comes from the prior, a structure, gaps or new data. A step costs `O((horizon outputs)^3)` at
    any length, plus `O((horizon outputs)^2 + m^3)` for each window that lacks `m` values.

    Args:
        model: The start, such as `fit_pcca(...).model`.
        data: The record of that fit, a new one, or the `Moments` of either.
        noise: The structure of each free `Psi`: `"full"`, `"diagonal"`, or `"banded"`.
        prior: How hard to shrink `Psi` towards its diagonal: as that many more windows of
            uncorrelated noise would. `"auto"` takes the strength that the data makes likeliest.
        free: What moves, among `"F1"`, `"F2"`, `"Psi1"`, `"Psi2"` and `"mean"`.
        optimizer: Any Optax optimiser. The default is L-BFGS.
        max_steps: The most steps. It stops sooner once nothing is left to gain.
        bandwidth: Banded noise is uncorrelated between samples further apart than this.

    Example:
        >>> import jaxsysid as sid
        >>> y = sid.datasets.sample(sid.datasets.random_system(2, 3), 1000).y
        >>> start = sid.fit_pcca(y[:80], order=2, horizon=6).model
        >>> refined = sid.refine_pcca(start, y[:80]).model
        >>> bool(refined.log_likelihood(y[80:]) > start.log_likelihood(y[80:]))
        True
    """
    if not isinstance(one_model(model), PCCA):
        raise ValueError(
            f"model is a {type(model).__name__}, not a PCCA. Pass fit_pcca(...).model, or use "
            "refine for other models."
        )
    check_noise(model)
    data = windowed_data_for(model, data)
    if isinstance(data, Data):
        refuse_empty_channels(data)
    bands = dict(full=model.horizon, diagonal=-1, banded=checks.count("bandwidth", bandwidth, 0))
    band = bands[checks.choice("noise", noise, tuple(bands))]
    free, strength = checks.free_names(free, _NAMES), _strength(prior)

    side, windows = model.mean.size, read_windows(data, 2 * model.horizon)
    objective, start, failure = run(
        _prepare, unlabelled(model), *windows, strength, side=side, band=band, free=free
    )
    descent = minimise(objective, start, optimizer=optimizer, max_steps=max_steps, tolerance=1e-7)
    # The losses stay outside, since their number varies and would recompile the kernel.
    end = run(_conclude, objective, descent.parameters, descent.code, failure)
    return deliver(replace(end, losses=descent.losses), data, _explain)


def _strength(prior: Any) -> Any:
    if not isinstance(prior, str):
        return checks.penalty("prior", 0.0 if prior is None else prior)
    if prior != "auto":
        raise ValueError(f'prior={prior!r} is not known. Pass "auto", or a number of windows.')
    return None


def _explain(status: Status) -> str | None:
    if status == Status.TOO_FEW_SAMPLES:
        return "data has no window with a measured value in it. Pass longer trials."
    return None


def _prepare(
    model: PCCA,
    tally: Tally,
    channels: Channels,
    prior: Array | None,
    *,
    band: int,
    free: tuple[str, ...],
) -> tuple[WindowObjective, Parameters, Int[Array, ""]]:
    failure = first_failure(channels.failures(prior) | {Status.TOO_FEW_SAMPLES: tally.windows == 0})
    return *set_up(model.factors(), tally, channels, prior, band, free), failure


def _conclude(
    objective: WindowObjective, parameters: Parameters, code: Array, failure: Array
) -> PCCARefinement:
    model = PCCA.of(objective.factors(parameters))
    code = jnp.where(failure > 0, failure, code)
    return seal(PCCARefinement(model, code, jnp.zeros(0), objective.strength))
