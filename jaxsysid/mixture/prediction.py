"""The kernels of `simulate`, `forecast` and `score` for a `Mixture`."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..core.linalg import identity, safe_sqrt
from ..inference.forecast import Forecast, forecast_kernel
from ..inference.score import prediction_errors
from ..inference.simulate import simulate_kernel
from ..inference.trials import Trial, deviations, each_trial
from .blend import blended
from .filtering import filter_states, smooth
from .model import Mixture, filtered, standardised

_OPENING = 1024  # The samples that the first state of a simulation is fitted to.
_TRIES = 10


def _respond(model: Mixture, u: Array, x0: Array, white: Array | None = None) -> Array:
    """Simulate on standardised channels. `white` is scaled into the innovations."""

    def advance(x: Array, sample: tuple) -> tuple[Array, Array]:
        step = model._blend.step(x, sample[0])
        if white is None:
            return step.x, step.y
        innovation = blended(step.weights, model._noise) @ sample[1]
        return step.corrected(innovation), step.y + innovation

    return lax.scan(advance, x0, (u, white))[1]


@simulate_kernel.register(Mixture)
def _simulate(model: Mixture, u: Array, x0: Array, key: PRNGKeyArray | None) -> Array:
    white = None if key is None else jax.random.normal(key, (len(u), model.n_outputs), x0.dtype)
    y = _respond(model, (u - model.u_offset) / model.u_scale, x0, white)
    return model.y_offset + model.y_scale * y


@forecast_kernel.register(Mixture)
def _forecast(model: Mixture, stacks: list[Trial], coming: list[Array]) -> list[Forecast]:
    def ahead(history: Trial, u: Array) -> Forecast:
        start = jax.tree.map(lambda x: x[history.length - 1], filtered(model, history).following)
        unknown = jnp.full((len(u), model.n_outputs), jnp.nan, u.dtype)
        u = (u - model.u_offset) / model.u_scale
        y, variance, *_ = filter_states(model._blend, model._noise, unknown, u, start)
        return Forecast(model.y_offset + model.y_scale * y, model.y_scale * safe_sqrt(variance))

    stacks = [standardised(model, deviations(model, trials)) for trials in stacks]
    return [each_trial(ahead, trials, u) for trials, u in zip(stacks, coming, strict=True)]


@prediction_errors.register(Mixture)
def _errors(model: Mixture, stacks: list[Trial], weights: Array, steps: int | None) -> list[Array]:
    def errors(trial: Trial) -> Array:
        if steps is not None:
            return trial.y - _predicted(model, trial, steps)
        opening = Trial(trial.y[:_OPENING], trial.u[:_OPENING], trial.length)
        x0 = _first_state(model, opening, safe_sqrt(weights) * model.y_scale)
        return trial.y - _respond(model, trial.u, x0)

    return [each_trial(errors, standardised(model, trials)) * model.y_scale for trials in stacks]


def _predicted(model: Mixture, trial: Trial, steps: int) -> Float[Array, "time outputs"]:
    """Each output, from the outputs up to `steps` before it."""
    step = jax.vmap(model._blend.step)

    def later(x: Array) -> Array:
        return jnp.pad(x[:-1], ((1, 0), (0, 0)))

    x = later(filtered(model, trial).following.mean)
    x, _ = lax.scan(lambda x, _: (later(step(x, trial.u).x), None), x, length=steps - 1)
    return step(x, trial.u).y


def _first_state(model: Mixture, trial: Trial, scales: Array) -> Float[Array, " n"]:
    """The start of the best simulation, by damped Gauss-Newton steps from the smoothed state."""

    def misses(x0: Array) -> tuple[Array, Array]:
        errors = jnp.where(jnp.isnan(trial.y), 0, trial.y - _respond(model, trial.u, x0))
        return ((scales * errors).ravel(),) * 2

    def improve(state: tuple, _: None) -> tuple[tuple, None]:
        best, least, x0 = state
        slopes, errors = jax.jacfwd(misses, has_aux=True)(x0)
        change = jnp.linalg.solve(slopes.T @ slopes + 1e-6 * identity(x0), errors @ slopes)
        better = errors @ errors < least
        proposal = jnp.where(better, x0 - jnp.nan_to_num(change), best + (x0 - best) / 4)
        return (jnp.where(better, x0, best), jnp.fmin(errors @ errors, least), proposal), None

    x0 = smooth(filtered(model, trial))[0]
    return lax.scan(improve, (x0, jnp.array(jnp.inf, x0.dtype), x0), length=_TRIES)[0][0]
