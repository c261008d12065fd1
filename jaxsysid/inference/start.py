"""The distribution of the first state, and its exact effect on a filter that ignored it.

Every filter here starts from the steady covariance `P`, where it is fast and well scaled. The
true start differs by an unknown shift of the first state, of covariance `P0 - P`. The filter
tracks what the samples say about that shift, and its posterior then corrects the results. No
huge covariance ever passes through an update, so a diffuse start loses no digits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core.doubling import decays, lyapunov, radius_tolerance
from ..core.linalg import epsilon, identity, symmetric
from ..core.model import StateSpace
from ..core.noise import variances
from .trials import Trial


class Start(NamedTuple):
    """The first state, in the coordinates of a `regular` model."""

    mean: Float[Array, " n"]
    cov: Float[Array, "n n"]
    diffuse: Bool[Array, ""]


def _vague(like: Array) -> float:
    """A variance that is as good as infinite, with digits to spare."""
    return epsilon(like) ** -0.65


def _or_diffuse(start: Start, diffuse: Array) -> Start:
    vague = _vague(start.cov) * identity(start.cov)
    return Start(start.mean, jnp.where(diffuse, vague, start.cov), start.diffuse | diffuse)


def default_start(model: StateSpace) -> Start:
    """The stationary distribution of a stable model, and a diffuse start for any other."""
    stable = decays(model.A, 1 - radius_tolerance(model.A))
    cov = lyapunov(jnp.where(stable, model.A, 0), model.Q) if model.P0 is None else model.P0
    start = Start(jnp.zeros(model.order, cov.dtype), cov, jnp.array(False))
    return _or_diffuse(start, ~stable | (jnp.max(jnp.diag(cov)) > _vague(cov)))


def plausible_start(model: StateSpace, start: Start, trial: Trial) -> Start:
    """Go diffuse if the first samples lie far outside the start, as in a free decay."""
    expected = jnp.sum((model.C @ start.cov) * model.C, axis=1) + variances(model.R)
    first = (trial.y - trial.u @ model.D.T)[: model.order]
    surprise = lax.stop_gradient(jnp.mean(jnp.where(jnp.isnan(first), 0, first) ** 2 / expected))
    return _or_diffuse(start, surprise > 25)


def samples_to_set_state(model: StateSpace) -> int:
    """How many samples it takes to see every state of a typical model."""
    return -(-model.order // model.n_outputs)


class Evidence(NamedTuple):
    """What the samples so far say about the shift of the first state."""

    reach: Float[Array, "n n"]  # The effect of the shift on the predicted state now.
    information: Float[Array, "n n"]
    score: Float[Array, " n"]

    @staticmethod
    def none(like: Float[Array, "n n"]) -> "Evidence":
        return Evidence(identity(like), jnp.zeros_like(like), jnp.zeros_like(like[0]))

    def posterior(self, prior: Float[Array, "n n"]) -> tuple[Array, Array]:
        """The mean and covariance of the shift. `prior` need not be definite."""
        cov = symmetric(jnp.linalg.solve(identity(prior) + prior @ self.information, prior))
        return cov @ self.score, cov

    def correct(self, prior: Float[Array, "n n"], x: Array, P: Array) -> tuple[Array, Array]:
        """Turn the filter's present prediction into that of the true start."""
        mean, cov = self.posterior(prior)
        return x + self.reach @ mean, P + self.reach @ cov @ self.reach.T
