"""The distribution of the first state, and its exact effect on a filter that ignored it.

Every filter here starts from the steady covariance `P`, where it is fast and well scaled. The
true start differs by an unknown shift of the first state, of covariance `P0 - P`. The filter
tracks what the samples say about that shift, and its posterior then corrects the results. No
huge covariance is carried from update to update, so a diffuse start loses no digits.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core import checks
from ..core.doubling import decays, lyapunov, radius_tolerance
from ..core.linalg import epsilon, identity, symmetric
from ..core.model import Model, StateSpace, check_covariance
from ..core.noise import variances
from .simulate import as_state
from .trials import Trial

FAR = 5  # Standard deviations.


class Start(NamedTuple):
    """The first state, in the coordinates of a `regular` model."""

    mean: Float[Array, " n"]
    cov: Float[Array, "n n"]
    diffuse: Bool[Array, ""]


def _vague(model: StateSpace) -> Float[Array, ""]:
    """A variance that is as good as infinite, with digits to spare."""
    return epsilon(model.A) ** -0.65 * jnp.maximum(lax.stop_gradient(jnp.diag(model.Q).max()), 1)


def _or_diffuse(model: StateSpace, start: Start, diffuse: Array) -> Start:
    vague = _vague(model) * identity(start.cov)
    return Start(start.mean, jnp.where(diffuse, vague, start.cov), start.diffuse | diffuse)


def default_start(model: StateSpace) -> Start:
    """The stationary distribution of a stable model, and a diffuse start for any other."""
    stable = decays(model.A, 1 - radius_tolerance(model.A))
    cov = lyapunov(jnp.where(stable, model.A, 0), model.Q) if model.P0 is None else model.P0
    start = Start(jnp.zeros(model.order, cov.dtype), cov, jnp.array(False))
    # The powers of a far from normal A can round the covariance to NaN, which also fails this.
    bounded = jnp.all(jnp.abs(cov) <= _vague(model))
    return _or_diffuse(model, start, ~(stable & bounded))


def checked_start(model: StateSpace, x0: Any, P0: Any) -> tuple[Any, Any]:
    """Check the mean and the covariance of a first state, either of which may be None."""
    if P0 is not None:
        P0 = checks.finite_array("P0", P0)
        if P0.shape != model.A.shape and not P0.size == model.order == 1:
            raise ValueError(
                f"P0 has shape {P0.shape}. Pass the covariance of the model's {model.order} "
                f"states, of shape {model.A.shape}."
            )
        check_covariance("P0", P0 := P0.reshape(model.A.shape))
    return None if x0 is None else as_state(model, x0), P0


def given_start(model: StateSpace, unit: Array, x0: Array | None, P0: Array | None) -> Start:
    """The default start, but for what the user gave, in the original coordinates."""
    if P0 is None:
        start = default_start(model)
    else:
        start = Start(jnp.zeros_like(unit), P0 / jnp.outer(unit, unit), jnp.array(False))
    return start if x0 is None else start._replace(mean=x0 / unit)


def surprise(model: StateSpace, cov: Float[Array, "n n"], trial: Trial) -> Float[Array, ""]:
    """The mean square of the first samples, in standard deviations of a start about zero."""
    expected = jnp.sum((model.C @ cov) * model.C, axis=1) + variances(model.R)
    first = (trial.y - trial.u @ model.D.T)[: model.order]
    return jnp.mean(jnp.where(jnp.isnan(first), 0, first) ** 2 / expected)


def plausible_start(model: StateSpace, start: Start, trial: Trial, sigmas: float = FAR) -> Start:
    """Widen a start that the first samples lie this far outside, as in a free decay or a trend.

    It widens only by as much as they ask: a diffuse start would make the first predictions wild.
    """
    squares = lax.stop_gradient(surprise(model, start.cov, trial))
    far = squares > sigmas**2
    # A power of two, so that it has no derivative to miss.
    factor = jnp.minimum(jnp.exp2(jnp.ceil(jnp.log2(squares)) + 2), _vague(model))
    cov = jnp.where(far, factor * (start.cov + identity(start.cov)), start.cov)
    return _or_diffuse(
        model, start._replace(cov=cov), far & (jnp.max(jnp.diag(cov)) > _vague(model))
    )


def samples_to_set_state(model: Model) -> int:
    """How many samples it takes to see every state of a typical model."""
    return -(-model.order // model.n_outputs)


class Gaussian(NamedTuple):
    mean: Float[Array, "*time n"]
    cov: Float[Array, "*time n n"]


class Evidence(NamedTuple):
    """What the samples so far say about the shift of the first state."""

    reach: Float[Array, "n n"]  # The effect of the shift on the predicted state now.
    information: Float[Array, "n n"]
    score: Float[Array, " n"]

    @staticmethod
    def none(like: Float[Array, "n n"]) -> "Evidence":
        return Evidence(identity(like), jnp.zeros_like(like), jnp.zeros_like(like[0]))

    def posterior(self, prior: Float[Array, "n n"], mean: Array | None = None) -> "Gaussian":
        """The distribution of the shift. Its `prior` covariance need not be definite."""
        cov = symmetric(jnp.linalg.solve(identity(prior) + prior @ self.information, prior))
        if mean is None:
            return Gaussian(cov @ self.score, cov)
        return Gaussian(mean + cov @ (self.score - self.information @ mean), cov)

    def correct(self, prior: Float[Array, "n n"], x: Array, P: Array) -> tuple[Array, Array]:
        """Turn the filter's present prediction into that of the true start."""
        mean, cov = self.posterior(prior)
        return x + self.reach @ mean, P + self.reach @ cov @ self.reach.T
