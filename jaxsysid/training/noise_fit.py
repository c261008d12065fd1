"""A noise model for fixed dynamics, from the errors that their simulation leaves.

Those errors are the outputs of `x[t+1] = A x + K e`, `v = C x + e`. So `K` is what makes the
innovations `e` smallest, and their covariance is measured.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core.linalg import cholesky, epsilon, identity, inverse_factor, positive_or_one
from ..core.model import StateSpace
from .losses import SimulationError
from .objective import Curved
from .trajectory import Predictor, Trajectory, in_innovation_form, second_moment

_JACOBIAN_VALUES = 2**23
_MOST_SAMPLES = 2048  # These set the gain. All of them set the covariance.
_SETTLING = 16  # The predictor's first samples of a trial, from rest, do not count.


class GainObjective(Curved):
    """The log-determinant of the innovations' covariance, as a function of `K` in natural units."""

    model: StateSpace
    x_unit: Float[Array, "n n"]
    y_unit: Float[Array, " outputs"]
    errors: Float[Array, "time outputs"]
    seen: Bool[Array, "time outputs"]
    counted: Bool[Array, "time outputs"]

    def gain(self, parameters: Array) -> Float[Array, "n outputs"]:
        return self.x_unit @ parameters / self.y_unit

    def innovations(self, parameters: Array, rows: Array) -> Float[Array, "rows outputs"]:
        """At these consecutive rows, in the unit of the errors."""
        A, C, K = self.model.A, self.model.C, self.gain(parameters)

        def advance(x: Array, sample: tuple[Array, Array]) -> tuple[Array, Array]:
            e = jnp.where(sample[1], sample[0] - C @ x, 0)
            return A @ x + K @ e, e

        e = lax.scan(advance, jnp.zeros_like(A[0]), (self.errors[rows], self.seen[rows]))[1]
        return jnp.where(self.counted[rows], e, 0) / self.y_unit

    def _fullest_stretch(self) -> Array:
        n, p = self.model.S.shape
        length = min(len(self.errors), _MOST_SAMPLES, max(_JACOBIAN_VALUES // (n * p * p), 16 * n))
        before = jnp.pad(jnp.cumsum(self.counted.sum(1)), (1, 0))
        return jnp.argmax(before[length:] - before[:-length]) + jnp.arange(length)

    def _factor(self, e: Array) -> tuple[Float[Array, ""], Float[Array, "outputs outputs"]]:
        lower = cholesky(e.T @ e + epsilon(e) ** 0.6 * len(e) * identity(e))
        return jnp.log(jnp.diag(lower)).sum(), lower

    def loss(self, parameters: Array) -> Float[Array, ""]:
        return self._factor(self.innovations(parameters, self._fullest_stretch()))[0]

    def quadratic(self, parameters: Array) -> tuple[Array, Array, Array]:
        rows = self._fullest_stretch()
        slopes, e = jax.jacfwd(lambda K: (self.innovations(K, rows),) * 2, has_aux=True)(parameters)
        loss, lower = self._factor(e)
        whitener = inverse_factor(lower)
        jacobian = (whitener @ slopes.reshape(*e.shape, -1)).reshape(e.size, -1)
        return loss, (e @ whitener.T).ravel() @ jacobian, jacobian.T @ jacobian


def whitening(loss: SimulationError, model: StateSpace, runs: list[Trajectory]) -> GainObjective:
    """The problem that these simulations of the model pose."""
    settled = [
        mask
        & (jnp.arange(t.y.shape[1]) >= jnp.minimum(t.length // 4, _SETTLING)[:, None])[..., None]
        for t, mask in zip(loss.stacks, loss.counted, strict=True)
    ]
    errors, seen, counted = (
        jnp.concatenate([x.reshape(-1, model.n_outputs) for x in stacks])
        for stacks in ([run.error for run in runs], loss.counted, settled)
    )
    y_unit = jnp.sqrt(positive_or_one(jnp.diag(second_moment([errors[None]], [seen[None]]))))
    x_unit = loss.coordinates.units.x * jnp.mean(y_unit * jnp.sqrt(loss.weights * seen.sum(0)))
    return GainObjective(model, x_unit, y_unit, errors, seen, counted)


def with_noise(loss: SimulationError, problem: GainObjective, gain: Array) -> StateSpace:
    """The model in innovation form."""
    e = problem.innovations(gain, jnp.arange(len(problem.errors))) * problem.y_unit
    V, K = second_moment([e[None]], [problem.counted[None]]), problem.gain(gain)
    return loss.with_start(in_innovation_form(problem.model, Predictor(K, V)))
