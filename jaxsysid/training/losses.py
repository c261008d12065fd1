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
from ..core.linalg import cholesky, epsilon, identity, positive_or_one, whiten
from ..core.model import StateSpace
from ..core.recursion import linear_recursion
from ..core.routes import without_routes
from ..inference.likelihood import likelihood
from ..inference.score import forecast_error
from ..inference.start import samples_to_set_state
from ..inference.steps import Filter
from ..inference.trials import Trial, deviations, each_trial
from .coordinates import Coordinates, Parameters
from .curvature import Signals, gauss_newton
from .objective import Curved
from .trajectory import (
    Predictor,
    Stacked,
    Trajectory,
    predicted,
    second_moment,
    seen,
    simulated,
    total,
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
    def curvature(self, model: StateSpace, tangents: StateSpace, reused: Any) -> Array:
        """Gauss-Newton's or Fisher's matrix, given the model's derivative by each parameter."""

    @abc.abstractmethod
    def of_measure(self, measure: Array) -> Scalar:
        """The loss that goes with a result of `log_likelihood` or of `score`."""

    def loss(self, parameters: Parameters) -> Scalar:
        with without_routes(*self.ruled_out):
            return self.measure(self.coordinates.model(parameters))[0]

    def linearise(self, parameters: Parameters) -> tuple[StateSpace, StateSpace]:
        """The model, and its derivatives by the parameters along a first axis."""
        flat, unravel = ravel_pytree(parameters)
        model, push = jax.linearize(lambda x: self.coordinates.model(unravel(x)), flat)
        return model, jax.vmap(push)(identity(flat))

    def quadratic(self, parameters: Parameters) -> tuple[Array, Array, Array]:
        with without_routes(*self.ruled_out):
            model, tangents = self.linearise(parameters)
            (loss, reused), slope = jax.value_and_grad(self.measure, has_aux=True)(model)
            terms = jax.tree.map(lambda t, g: jnp.tensordot(t, g, g.ndim), tangents, slope)
            return loss, sum(jax.tree.leaves(terms)), self.curvature(model, tangents, reused)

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
        self, model: StateSpace, tangents: StateSpace, counted: list[Array]
    ) -> tuple[Predictor, Predictor, list[Signals]]:
        """The predictor, its derivatives, and the signals along it."""
        predictor, push = jax.linearize(Predictor.of, model)
        signals = []
        for trials, mask in zip(self.centred(model), counted, strict=True):
            x, innovation = predicted(model, predictor, trials)
            signals.append(Signals(x, trials.u, innovation, mask))
        return predictor, jax.vmap(push)(tangents), signals


def _operating_covariance(model: StateSpace, stacks: list[Trial]) -> Float[Array, "n n"] | None:
    """`P0`: what these inputs and the noise drive. Without inputs, the default start is just that."""
    if not model.n_inputs and model.P0 is None:
        return None
    A = model.A / jnp.maximum(radius(jax.lax.stop_gradient(model.A), 24), 1)
    # End to end, short trials also reach the states that take long to build up.
    drives = [(trials.u @ model.B.T).reshape(-1, model.order) for trials in stacks]
    states = [linear_recursion(A, drive, jnp.zeros_like(A[0]))[None, 1:] for drive in drives]
    forced = second_moment(states, [trials.is_real.reshape(1, -1, 1) for trials in stacks])
    samples = sum(trials.length.sum() for trials in stacks)
    return forced + finite_gramian(A, model.Q, samples, sum(map(len, drives)))[0]


class Likelihood(ModelLoss):
    """The negative log-likelihood of one measured value."""

    @property
    def values(self) -> Scalar:
        """How many were measured."""
        return total([seen(trials) for trials in self.stacks]).sum().astype(self.stacks[0].y.dtype)

    def measure(self, model: StateSpace) -> tuple[Scalar, None]:
        return self.of_measure(likelihood(self.with_start(model), self.stacks)), None

    def of_measure(self, measure: Array) -> Scalar:
        return -measure / self.values

    def curvature(
        self, model: StateSpace, tangents: StateSpace, reused: None, density: int = 25
    ) -> Array:
        counted = [seen(trials) for trials in self.stacks]
        (K, V), (dK, dV), signals = self._of_predictor(model, tangents, counted)
        whitener = whiten(cholesky(V), identity(V))
        means = gauss_newton(model, K, (tangents, dK), signals, whitener, density=density)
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

    def _judge(self, errors: list[Array]) -> tuple[Scalar, Float[Array, "outputs outputs"]]:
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
    """Of the simulation from the best first states."""

    def runs(self, model: StateSpace) -> list[Trajectory]:
        """The simulation of each stack."""
        standardising = self.weights * total(self.counted)
        return [simulated(model, trials, standardising) for trials in self.centred(model)]

    def measure(self, model: StateSpace) -> tuple[Scalar, tuple]:
        runs, stacks = self.runs(model), self.centred(model)
        loss, whitener = self._judge([run.error for run in runs])
        signals = [
            Signals(run.x, trials.u, run.x[..., :0], mask)
            for run, trials, mask in zip(runs, stacks, self.counted, strict=True)
        ]
        return loss, (signals, whitener)

    def curvature(self, model: StateSpace, tangents: StateSpace, reused: tuple) -> Array:
        return gauss_newton(model, model.A[:, :0], (tangents, tangents.A[..., :0]), *reused)


class ForecastError(RelativeError):
    """Of the predictions from the outputs up to `steps` before."""

    steps: int = eqx.field(static=True)

    def measure(self, model: StateSpace) -> tuple[Scalar, Array]:
        filter = Filter.of(self.with_start(model))
        stacks = self.centred(model)
        return self._judge(
            [each_trial(lambda trial: forecast_error(filter, trial, self.steps), s) for s in stacks]
        )

    def curvature(self, model: StateSpace, tangents: StateSpace, whitener: Array) -> Array:
        lead = self.steps - 1
        origins = [jnp.pad(mask[:, lead:], ((0, 0), (0, lead), (0, 0))) for mask in self.counted]
        (K, _), (dK, _), signals = self._of_predictor(model, tangents, origins)
        return gauss_newton(model, K, (tangents, dK), signals, whitener, self.steps)


def scored(model: StateSpace, trials: Trial, steps: int | None) -> Stacked:
    """The values that `score` counts."""
    skipped = 0 if steps is None else samples_to_set_state(model) + steps - 1
    return seen(trials) & (jnp.arange(trials.y.shape[1]) >= skipped)[:, None]
