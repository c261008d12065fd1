"""`Mixture`: local linear models, blended by gates on one state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core import checks, printing
from ..core.calls import is_traced, replace, run
from ..core.labels import Labels
from ..core.linalg import epsilon, identity, least_squares
from ..core.model import Model, StateSpace, one_model, unlabelled
from ..inference.trials import Trial, data_for, deviations, each_trial, run_on_trials
from .blend import SHUT, Blend, blended, regressors
from .em import Regimes
from .filtering import Filtered, filter_states, smooth
from .responsibilities import responsibilities


class Mixture(Model):
    """A nonlinear model in discrete time, as an immutable pytree. `fit_mixture` makes one.

        [x[t+1]; y[t]] = sum_c g_c (M_c [x; u; 1] + [K_c; I] e[t]),    g = softmax(W [x; u; 1])

    On the data of the fit, the state has zero mean and unit covariance. The innovation `e` is
    white, and its size is blended like the rest. `simulate`, `forecast`, `score`, `refine` and
    `save` take a mixture as they take a `StateSpace`.
    """

    # These four act on standardised channels, as do the windows of the regimes.
    _blend: Blend
    _noise: Float[Array, "components outputs outputs"]  # Lower factors of cov(e).
    _regimes: Regimes
    _centres: Float[Array, "components n+inputs"]  # The mean of `[x; u]` under each gate.
    shares: Float[Array, " components"]  # The mean of each gate, on the data of the fit.
    y_offset: Float[Array, " outputs"]
    u_offset: Float[Array, " inputs"]
    y_scale: Float[Array, " outputs"]
    u_scale: Float[Array, " inputs"]
    labels: Labels = eqx.field(static=True, kw_only=True)

    @property
    def components(self) -> int:
        """The number of local models, with any that were dropped."""
        return self.shares.shape[-1]

    @property
    def order(self) -> int:
        """The number of states."""
        return self._blend.order

    @property
    def n_outputs(self) -> int:
        """The number of output channels."""
        return self.y_offset.shape[-1]

    @property
    def n_inputs(self) -> int:
        """The number of input channels."""
        return self.u_offset.shape[-1]

    @property
    def horizon(self) -> int:
        """The length of the past and of the future window behind `responsibilities`."""
        return self._regimes.means.shape[-1] // (2 * (self.n_outputs + self.n_inputs))

    @property
    def dropped(self) -> Bool[Array, " components"]:
        """Which components explained too little of the record, and so have no part in the model."""
        return self._blend.gates[..., -1] < SHUT / 2

    def states(self, data: Any) -> Any:
        """The state at each sample given the whole trial: `(time, order)`, or a list for trials.

        `simulate(model, u[t:], x0=states[t])` continues from one. Gaps are bridged by the model.
        """
        return run_on_trials(_states, self, data_for(one_model(self), data), each="sample")

    def responsibilities(self, data: Any) -> Any:
        """How likely each component is at each sample: `(time, components)`, or a list for trials.

        A row is the mean, over the windows that hold its sample, of their posterior under the
        mixture of probabilistic CCA models. So it also sees regimes that switch with time, where
        `gates` sees only those that the state and the input decide. Gaps are marginalised exactly.
        """
        data = data_for(one_model(self), data)
        return run_on_trials(_responsibilities, self, data, each="sample")

    def gates(self, x: Any, u: Any = None) -> Float[Array, "*rows components"]:
        """The weights `g` at states `(..., order)` and inputs `(..., inputs)`, or the mean u."""
        return run(_gates, unlabelled(one_model(self)), *self._point(x, u))

    def component(self, index: int) -> StateSpace:
        """One local model, `M_c` and `K_c`, in the units of the data.

        Its offsets are its own equilibrium, and its state is the distance from there. A blend is
        only ever fitted as a whole, so where gates overlap, `linearise` says more about the plant.
        """
        index = checks.count("index", index, minimum=0)
        if index >= self.components:
            raise ValueError(
                f"index={index} names no component. Pass one from 0 to {self.components - 1}."
            )
        local = run(_component, unlabelled(one_model(self)), np.int32(index))
        return replace(local, labels=self.labels)

    def linearise(self, x: Any = None, u: Any = None) -> StateSpace:
        """The tangent of the whole model at one state and input, the motion of the gates included.

        `u` defaults to its mean, and `x` to the equilibrium under that input. The offsets of the
        result are its own equilibrium, which is the operating point if that is one.
        """
        state, u = self._point(np.zeros(self.order) if x is None else x, u)
        if state.ndim > 1 or u.ndim > 1:
            raise ValueError(
                f"x has shape {state.shape} and u {u.shape}, but a linearisation is at one point. "
                "Pass one of each, or use jax.vmap."
            )
        tangent = run(_linearise, unlabelled(one_model(self)), state, u, settle=x is None)
        if x is None and not is_traced(tangent.A) and np.isnan(np.asarray(tangent.A)).any():
            raise ValueError(
                f"No equilibrium was found at u={np.asarray(u)}: the model may drift there, or "
                "that input lies beyond its data. Pass a state as x, such as a row of states(data)."
            )
        return replace(tangent, labels=self.labels)

    def _point(self, x: Any, u: Any) -> tuple[Any, Any]:
        """Check states and inputs. A single channel needs no axis of its own."""

        def checked(name: str, value: Any, width: int) -> Any:
            value = checks.finite_array(name, value)
            if width == 1 and value.shape[-1:] != (1,):
                return value[..., None]
            if value.shape[-1:] != (width,):
                raise ValueError(
                    f"{name} has shape {value.shape}, but the model has {self.order} states and "
                    f"{self.n_inputs} inputs. Pass {width} values along the last axis."
                )
            return value

        x = checked("x", x, self.order)
        u = self.u_offset if u is None else checked("u", u, self.n_inputs)
        if x.ndim > 1 and u.ndim > 1 and x.shape[:-1] != u.shape[:-1]:
            raise ValueError(
                f"x has shape {x.shape} and u {u.shape}. Pass one input for each state, or for all."
            )
        return x, u

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"components": self.components, "horizon": self.horizon}

    def _table(self) -> dict[str, Any]:
        if self.shares.ndim > 1 or not printing.is_concrete(self.shares):
            return {}
        from scipy.special import softmax

        maps, n = np.asarray(self._blend.maps, float), self.order
        if not np.isfinite(maps).all():
            return {}
        z = np.column_stack([np.asarray(self._centres), np.ones(len(maps))])
        weights = softmax(z @ np.asarray(self._blend.gates).T, axis=1)
        levels = np.einsum("kc,cij,kj->ki", weights, maps[:, n:], z) * self.y_scale + self.y_offset
        columns = {"share": np.round(np.asarray(self.shares, float), 3)}
        columns |= {
            f"at {name}": y for name, y in zip(self.output_names[:3], levels.T, strict=False)
        }
        columns["radius"] = np.abs(np.linalg.eigvals(maps[:, :n, :n])).max(1)
        gone = np.asarray(self.dropped)
        return {"component": list(range(len(maps)))} | {
            heading: ["dropped" if out else x for x, out in zip(column, gone, strict=True)]
            for heading, column in columns.items()
        }


def standardised(model: Mixture, trials: Trial) -> Trial:
    """A stack of `deviations` as the blend reads them. The padding becomes a gap in the outputs."""
    y, u, length, _ = trials
    y = jnp.where(trials.is_real[..., None], y / model.y_scale, jnp.nan)
    return Trial(y, u / model.u_scale, length)


def filtered(model: Mixture, trial: Trial) -> Filtered:
    """The filter along one standardised trial."""
    return filter_states(model._blend, model._noise, trial.y, trial.u)


def _states(model: Mixture, stacks: list[Trial]) -> list[Array]:
    stacks = [standardised(model, deviations(model, trials)) for trials in stacks]
    return [each_trial(lambda trial: smooth(filtered(model, trial)), trials) for trials in stacks]


def _responsibilities(model: Mixture, stacks: list[Trial]) -> list[Array]:
    def of_trial(trial: Trial) -> Array:
        y = (trial.y - model.y_offset) / model.y_scale
        u = (trial.u - model.u_offset) / model.u_scale
        return responsibilities(model._regimes, Trial(y, u, trial.length))

    return [lax.map(of_trial, trials) for trials in stacks]


def _gates(model: Mixture, x: Array, u: Array) -> Array:
    rows = jnp.broadcast_shapes(x.shape[:-1], u.shape[:-1])
    x, u = (jnp.broadcast_to(v, (*rows, v.shape[-1])) for v in (x, u))
    return model._blend.weights(x, (u - model.u_offset) / model.u_scale)


def _component(model: Mixture, index: Array) -> StateSpace:
    x, u = jnp.split(model._centres[index], [model.order])
    maps, gains, _ = model._blend
    return _state_space(model, maps[index], gains[index], model._noise[index], x, u)


def _linearise(model: Mixture, x: Array, u: Array, *, settle: bool) -> StateSpace:
    blend, n, u = model._blend, model.order, (u - model.u_offset) / model.u_scale
    if settle:
        x = _equilibrium(blend, u)
    point, step = jnp.concatenate([x, u]), blend.step(x, u)
    slopes = jax.jacfwd(lambda z: jnp.concatenate(blend.step(z[:n], z[n:])[:2]))(point)
    affine = jnp.column_stack([slopes, jnp.concatenate(step[:2]) - slopes @ point])
    return _state_space(model, affine, step.gain, blended(step.weights, model._noise), x, u)


def _equilibrium(blend: Blend, u: Array) -> Float[Array, " n"]:
    """Follow the flow in ever longer implicit steps, which end as Newton's. NaN if that fails."""

    def drift(x: Array) -> Array:
        return blend.step(x, u).x - x

    def improve(x: Array, inertia: Array) -> tuple[Array, None]:
        change = jnp.linalg.solve(inertia * identity(x) - jax.jacfwd(drift)(x), drift(x))
        return x + change / jnp.maximum(2 * jnp.abs(change).max(), 1), None

    start = jnp.zeros(blend.order, blend.maps.dtype)
    x = lax.scan(improve, start, jnp.logspace(0, -8, 100, dtype=start.dtype))[0]
    return jnp.where(jnp.abs(drift(x)).max() < epsilon(x) ** 0.6, x, jnp.nan)


def _state_space(
    model: Mixture, affine: Array, gain: Array, noise: Array, x: Array, u: Array
) -> StateSpace:
    """An affine model about its equilibrium nearest to `(x, u)`, in the units of the data."""
    n = model.order
    (A, B), (C, D) = (jnp.split(rows[:, :-1], [n], axis=1) for rows in jnp.split(affine, [n]))
    drift = affine[:n] @ regressors(x, u) - x
    x += least_squares(identity(A) - A, drift[:, None], epsilon(A) ** 0.8)[:, 0]
    shocks, errors = gain @ noise, model.y_scale[:, None] * noise
    return StateSpace(
        A=A,
        B=B / model.u_scale,
        C=model.y_scale[:, None] * C,
        D=model.y_scale[:, None] * D / model.u_scale,
        Q=shocks @ shocks.T,
        R=errors @ errors.T,
        S=shocks @ errors.T,
        y_offset=model.y_offset + model.y_scale * (affine[n:] @ regressors(x, u)),
        u_offset=model.u_offset + model.u_scale * u,
        P0=identity(A) + jnp.outer(x, x),
    )
