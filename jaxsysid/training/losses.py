"""What `refine` minimises for a `StateSpace`: the measures of `log_likelihood` and of `score`."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from ..core.calls import replace
from ..core.doubling import finite_gramian, radius
from ..core.linalg import cholesky, epsilon, identity, inverse_factor, positive_or_one
from ..core.model import StateSpace
from ..core.routes import without_routes
from ..inference.likelihood import likelihood
from ..inference.predictions import forecast_error
from ..inference.steps import Filter
from ..inference.trials import Trial, deviations, each_trial, seen, total
from .coordinates import Coordinates, Parameters, Point
from .curvature import Signals, gauss_newton
from .objective import Curved
from .restraint import ringing
from .trajectory import (
    Predictor,
    Stacked,
    Trajectory,
    forced_states,
    predicted,
    second_moment,
    simulated,
)

Scalar = Float[Array, ""]


class ModelLoss(Curved):
    """A loss on the models of some `Coordinates`. The inputs of `stacks` have no gaps."""

    coordinates: Coordinates
    stacks: list[Trial]
    ruled_out: tuple[str, ...] = eqx.field(static=True, default=(), kw_only=True)

    @abc.abstractmethod
    def measure(self, model: StateSpace) -> tuple[Scalar, Any]:
        """The loss, and whatever `curvature` can reuse."""

    @abc.abstractmethod
    def curvature(self, point: Point, tangents: Point, reused: Any) -> Float[Array, "size size"]:
        """Gauss-Newton's or Fisher's matrix, given the point's derivative by each parameter."""

    @abc.abstractmethod
    def of_measure(self, measure: Array) -> Scalar:
        """The loss that goes with a result of `log_likelihood` or of `score`."""

    def loss(self, parameters: Parameters) -> Scalar:
        with without_routes(*self.ruled_out):
            return self._at(self.coordinates.point(parameters))[0]

    def _at(self, point: Point) -> tuple[Scalar, Any]:
        loss, reused = self.measure(point.model)
        # Far past the knee the radius hardly responds, so a pole would be stuck there for good.
        return loss + point.excess**2 / 2, reused

    def linearise(self, parameters: Parameters) -> tuple[Point, Point]:
        """The point, and its derivatives by the parameters along a first axis."""
        flat, unravel = ravel_pytree(parameters)
        point, push = jax.linearize(lambda x: self.coordinates.point(unravel(x)), flat)
        return point, jax.vmap(push)(identity(flat))

    def quadratic(self, parameters: Parameters) -> tuple[Array, Array, Array]:
        with without_routes(*self.ruled_out):
            point, tangents = self.linearise(parameters)
            (loss, reused), slope = jax.value_and_grad(self._at, has_aux=True)(point)
            curvature = self.curvature(point, tangents, reused)
        gradient = jax.vmap(lambda x: ravel_pytree(x)[0])(tangents) @ ravel_pytree(slope)[0]
        return loss, gradient, curvature + jnp.outer(tangents.excess, tangents.excess)

    def centred(self, model: StateSpace) -> list[Trial]:
        """The stacks, less the model's offsets."""
        with without_routes("gaps"):
            return [deviations(model, trials) for trials in self.stacks]

    def with_start(self, model: StateSpace) -> StateSpace:
        """Let a free `P0` follow the model, since no basis may suit the first sample specially."""
        if "P0" not in self.coordinates.free:
            return model
        return replace(model, P0=_operating_covariance(model, self.centred(model)))

    def _of_predictor(
        self, point: Point, tangents: Point, counted: list[Array]
    ) -> tuple[Predictor, Predictor, list[Signals]]:
        """The predictor, its derivatives, and the signals along it."""
        predictor, push = jax.linearize(Predictor.of, point.model)
        signals = []
        for trials, mask in zip(self.centred(point.model), counted, strict=True):
            x, innovation = predicted(point.model, predictor, trials)
            signals.append(Signals(x, trials.u, innovation, mask))
        return predictor, jax.vmap(push)(tangents.model), signals


def _operating_covariance(model: StateSpace, stacks: list[Trial]) -> Float[Array, "n n"] | None:
    """`P0`: what these inputs and the noise drive. Without inputs, that is the default start."""
    if not model.n_inputs and model.P0 is None:
        return None
    A = model.A / jnp.maximum(radius(jax.lax.stop_gradient(model.A), 24), 1)
    real = [trials.is_real[..., None] for trials in stacks]
    forced = second_moment(forced_states(A, model.B, stacks), real)
    return forced + finite_gramian(A, model.Q, total(real)[0], sum(x.size for x in real))[0]


class Likelihood(ModelLoss):
    """The negative log-likelihood of one measured value."""

    # Of the first state's covariance, for a record that starts far from rest.
    widening: Float[Array, "n n"] | None = None

    @property
    def values(self) -> Scalar:
        """How many were measured."""
        return total([seen(trials) for trials in self.stacks]).sum().astype(self.stacks[0].y.dtype)

    def measure(self, model: StateSpace) -> tuple[Scalar, None]:
        measure = likelihood(self.with_start(model), self.stacks, widening=self.widening)
        return self.of_measure(measure), None

    def of_measure(self, measure: Array) -> Scalar:
        return -measure / self.values

    def curvature(self, point: Point, tangents: Point, reused: None, density: int = 25) -> Array:
        counted = [seen(trials) for trials in self.stacks]
        (K, V), (dK, dV), signals = self._of_predictor(point, tangents, counted)
        whitener = inverse_factor(cholesky(V))
        means = gauss_newton(
            point.model, K, (tangents.model, dK), signals, whitener, density=density
        )
        spreads = (whitener @ dV @ whitener.T).reshape(len(dV), -1)
        return means / self.values + spreads @ spreads.T / (2 * len(V))


class RelativeError(ModelLoss):
    """`log(1 - mean score / 100)`, over the outputs that vary."""

    counted: list[Stacked]
    weights: Float[Array, " outputs"]  # One over each output's sum of squares about its mean.

    def of_measure(self, measure: Array) -> Scalar:
        return self._of_ratios(1 - measure / 100)

    def _of_ratios(self, ratios: Float[Array, " outputs"]) -> Scalar:
        varies = self.weights > 0
        mean = jnp.where(varies, ratios, 0).sum() / jnp.maximum(varies.sum(), 1)
        return jnp.log(jnp.maximum(mean, epsilon(mean)))

    def judge(self, errors: list[Array]) -> tuple[Scalar, Float[Array, "outputs outputs"]]:
        """The loss, and the scales on which it is half a sum of squared errors to first order."""
        kept = [jnp.where(mask, e, 0) for e, mask in zip(errors, self.counted, strict=True)]
        squares = self.weights * total([e**2 for e in kept])
        ratios = jnp.sqrt(squares + (4 * epsilon(squares)) ** 2)
        return self._of_ratios(ratios), jnp.diag(jnp.sqrt(self.weights / (ratios * ratios.sum())))


def relative_weights(stacks: list[Trial], counted: list[Array], varies: Array) -> Array:
    """The `weights` of a `RelativeError`."""
    ys = [jnp.where(mask, trials.y, 0) for trials, mask in zip(stacks, counted, strict=True)]
    mean = total(ys) / jnp.maximum(total(counted), 1)
    squares = total([mask * (y - mean) ** 2 for y, mask in zip(ys, counted, strict=True)])
    return jnp.where(varies & (squares > 0), 1 / positive_or_one(squares), 0)


class SimulationError(RelativeError):
    """Of the simulation from the best first states, plus `prior` times the model's `ringing`."""

    prior: Scalar

    def runs(self, model: StateSpace) -> list[Trajectory]:
        """The simulation of each stack."""
        standardising = self.weights * total(self.counted)
        return [simulated(model, trials, standardising) for trials in self.centred(model)]

    def measure(self, model: StateSpace) -> tuple[Scalar, tuple]:
        runs, stacks = self.runs(model), self.centred(model)
        loss, whitener = self.judge([run.error for run in runs])
        y_scale, longest = jnp.sqrt(self.weights * total(self.counted)), stacks[0].y.shape[1]
        loss += self.prior * ringing(model, y_scale, self.coordinates.units.u, longest)
        signals = [
            Signals(run.x, trials.u, run.x[..., :0], mask)
            for run, trials, mask in zip(runs, stacks, self.counted, strict=True)
        ]
        return loss, (signals, whitener)

    def curvature(self, point: Point, tangents: Point, reused: tuple) -> Array:
        model, slopes = point.model, tangents.model
        return gauss_newton(model, model.A[:, :0], (slopes, slopes.A[..., :0]), *reused)


class ForecastError(RelativeError):
    """Of the predictions from the outputs up to `steps` before."""

    steps: int = eqx.field(static=True)

    def measure(self, model: StateSpace) -> tuple[Scalar, Array]:
        filter = Filter.of(self.with_start(model))
        stacks = self.centred(model)
        return self.judge(
            [each_trial(lambda trial: forecast_error(filter, trial, self.steps), s) for s in stacks]
        )

    def curvature(self, point: Point, tangents: Point, whitener: Array) -> Array:
        lead = self.steps - 1
        origins = [jnp.pad(mask[:, lead:], ((0, 0), (0, lead), (0, 0))) for mask in self.counted]
        (K, _), (dK, _), signals = self._of_predictor(point, tangents, origins)
        return gauss_newton(point.model, K, (tangents.model, dK), signals, whitener, self.steps)
