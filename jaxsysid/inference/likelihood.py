"""`log_likelihood`: the exact Gaussian density of a record under a model."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.linalg import epsilon
from ..core.model import StateSpace, as_model, one_model
from ..core.routes import rarely, select
from .filtering import by_route, cut, link, run_pieces
from .start import Evidence, Gaussian, Start, checked_start, given_start
from .steps import Filter, Summary, absorb, leap, steady_summary, varying_step
from .trials import Trial, data_for, deviations, each_trial, run_on_trials


def log_likelihood(model: Any, data: Any, *, x0: Any = None, P0: Any = None) -> Float[Array, ""]:
    """`log p(y | u)`, exactly, summed over the trials. Missing outputs are marginalised.

    A stable model starts from its stationary distribution. Any other starts diffuse, and its
    likelihood is that of the later samples given the first few: those that it takes to measure
    as many values as there are states. For a `PCCA`, it is the sum over the windows.

    The cost is `O(samples order^2)`, and `O(order^3)` more for each sample near a gap.

    Args:
        model: The model.
        data: The record.
        x0: The mean of the first state; by default zero.
        P0: Its covariance.

    Example:
        >>> import jaxsysid as sid
        >>> white = sid.StateSpace(A=[[0.0]], C=[[1.0]], Q=[[0.5]], R=[0.5])
        >>> print(sid.log_likelihood(white, [0.0, 1.0]).round(4))
        -2.3379
    """
    if hasattr(one_model(model), "log_likelihood"):
        if x0 is not None or P0 is not None:
            raise ValueError(f"A {type(model).__name__} has no first state. Leave out x0 and P0.")
        return model.log_likelihood(data)
    model = as_model(model)
    data = data_for(model, data)
    x0, P0 = checked_start(model, x0, P0)
    return _scalar(run_on_trials(likelihood, model, data, x0, P0, each=None))


def _scalar(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else value[()]


def likelihood(
    model: StateSpace,
    stacks: list[Trial],
    x0: Array | None = None,
    P0: Array | None = None,
    widening: Array | None = None,
) -> Float[Array, ""]:
    """The kernel of `log_likelihood`. Its rare routes are "gaps", "far start" and "diffuse".

    `widening` is added to the covariance of the first state.
    """
    filter = Filter.of(model)
    start = given_start(filter.model, filter.unit, x0, P0)
    if widening is not None:
        start = start._replace(cov=start.cov + widening / jnp.outer(filter.unit, filter.unit))

    def energy(trials: Trial) -> Array:
        x0 = jnp.broadcast_to(start.mean, (len(trials.y), model.order))
        usual = x0, jnp.zeros_like(x0[:, 0])

        def diffuse() -> tuple[Array, Array]:
            found = each_trial(partial(_first_samples, filter, start), trials)
            return select(start.diffuse, found, usual)

        x0, given = (
            rarely("diffuse", start.diffuse, diffuse, lambda: usual) if P0 is None else usual
        )
        known = filter, start.cov, _far_from_rest(filter, trials)
        routes = partial(_energy_with_gaps, *known), partial(_complete_energy, *known)
        return jnp.sum(by_route(*routes, trials, x0) - given)

    return -jnp.stack([energy(deviations(model, trials)) for trials in stacks]).sum() / 2


def _far_from_rest(filter: Filter, trials: Trial) -> Array:
    """Whether a filter that starts at zero would sum errors so large that the rest is lost."""
    y, scale = lax.stop_gradient((trials.y, filter.sensor.factor))
    spread = jnp.abs(jnp.diag(scale)) if scale.ndim == 2 else scale
    spread += jnp.sqrt(jnp.abs(jnp.sum((filter.model.C @ filter.steady.P) * filter.model.C, 1)))
    return jnp.any(jnp.abs(y[:, :: max(y.shape[1] // 64, 1)]) > epsilon(y) ** -0.25 * spread)


def _complete_energy(filter: Filter, P0: Array, far: Array, x0: Array, trial: Trial) -> Array:
    prior = P0 - filter.steady.P

    def near_the_data() -> Array:
        fixed, guess, cov, data = lax.stop_gradient((filter, x0, prior, trial))
        return guess + steady_summary(fixed, guess, data).evidence.posterior(cov).mean

    anchor = rarely("far start", far, near_the_data, lambda: lax.stop_gradient(x0))
    summary = steady_summary(filter, anchor, trial)
    return leap(summary, Gaussian(x0 - anchor, prior))[1].energy


def _energy_with_gaps(filter: Filter, P0: Array, far: Array, x0: Array, trial: Trial) -> Array:
    pieces, first = cut(trial), Gaussian(x0, P0)
    at_rest = jnp.zeros((len(pieces.y), len(x0)), x0.dtype)

    def near_the_data() -> Array:
        fixed, prior, data = lax.stop_gradient((filter, first, pieces))
        summaries = run_pieces(fixed, at_rest, data).summary
        mean, cov = link(fixed, prior, at_rest, summaries)[1]
        return jax.vmap(Evidence.posterior)(summaries.evidence, cov, mean).mean

    anchors = rarely("far start", far, near_the_data, lambda: at_rest)
    return link(filter, first, anchors, run_pieces(filter, anchors, pieces).summary)[0].energy


def _first_samples(filter: Filter, start: Start, trial: Trial) -> tuple[Array, Array]:
    """The first state by the samples that a diffuse likelihood is conditioned on, and their energy.

    The start is centred there, since no finite variance is vague enough for data without noise.
    """
    model, most = filter.model, 8 * filter.model.order + 16
    y, u, doubt = jax.tree.map(lambda x: x[:most], (trial.y, trial.u, trial.doubt))
    measured = jnp.sum(~jnp.isnan(y), axis=1)
    wanted = trial.is_real[:most] & (jnp.cumsum(measured) - measured < model.order)
    prior = start.cov - filter.steady.P

    def from_anchor(anchor: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        state = Gaussian(anchor, filter.steady.P)
        state, steps = lax.scan(partial(varying_step, model), state, (y, u, wanted, doubt))
        evidence = lax.scan(absorb, Evidence.none(prior), steps)[0]
        shift = Gaussian(jnp.zeros_like(anchor), prior)
        energy = leap(Summary(*state, evidence, steps.energy.sum()), shift)[1].energy
        return lax.stop_gradient(anchor + evidence.posterior(prior).mean), (anchor, energy)

    anchors, energies = lax.scan(from_anchor, lax.stop_gradient(start.mean), length=3)[1]
    return anchors[-1], energies[-1]
