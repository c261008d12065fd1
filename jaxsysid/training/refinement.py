"""What `refine` returns, and the uncertainty of a model of maximum likelihood.

The covariance of the parameters is the inverse of their information. A change of basis leaves the
likelihood as it is, so those directions are left out, which no invariant of the model can notice.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from ..core import checks
from ..core.calls import replace, run
from ..core.linalg import epsilon, positive_or_one, safe_sqrt, symmetric
from ..core.model import StateSpace, one_model, unlabelled
from ..core.result import Result
from ..core.routes import without_routes
from ..inference.modes import Modes, modes
from ..inference.responses import FrequencyResponse, frequency_gains, frequency_response
from .coordinates import Parameters
from .losses import Likelihood

_MOST_PARAMETERS = 3000
_DENSITY = 400  # Sampled values for each parameter, where a step of the optimiser takes 25.


class UncertainModes(Modes):
    """`Modes`, with the standard deviation of each frequency, damping and pole."""

    frequency_std: Float[np.ndarray, " modes"]
    damping_std: Float[np.ndarray, " modes"]
    pole_std: Float[np.ndarray, " modes"]  # The root mean square distance in the complex plane.

    def _table(self) -> dict[str, Any]:
        spreads = {"frequency std": self.frequency_std, "damping std": self.damping_std}
        return super()._table() | spreads


class UncertainResponse(FrequencyResponse):
    """A `FrequencyResponse`, with standard deviations. `.std` is that in the complex plane."""

    std: Float[Array, "frequencies outputs inputs"]
    magnitude_std: Float[Array, "frequencies outputs inputs"]
    phase_std: Float[Array, "frequencies outputs inputs"]  # In radians.


class Refinement(Result):
    """A refined `StateSpace`: `.model`, `.ok`, `.status` and `.losses`.

    After a refinement on the likelihood it also gives the model's uncertainty, to first order and
    supposing that the model can describe the plant. That is computed each time it is asked for.

    Attributes:
        losses: At the start, and for the best model after each step: the negative log-likelihood of
            one measured value, or `log(1 - mean score / 100)`.

    Example:
        >>> import jaxsysid as sid
        >>> lag = sid.StateSpace(A=0.8, C=1, Q=1, R=0.01)
        >>> fit = sid.refine(lag, sid.datasets.sample(lag, 400), free="A")
        >>> fit.modes().pole_std.round(2)  # The root of (1 - 0.8^2) / 400.
        array([0.03])
    """

    losses: Float[Array, " steps+1"]
    _optimum: tuple[Likelihood, Parameters] | None

    @property
    def covariance(self) -> Float[Array, "entries entries"]:
        """Of the entries of the model, in the order of `jax.flatten_util.ravel_pytree(model)`."""
        checks.limit_side(
            sum(x.size for x in jax.tree.leaves(self.model)), "covariance", "Use std."
        )
        return run(_covariance, self._deviations())

    def std(self, function: Callable[[StateSpace], PyTree]) -> PyTree:
        """The standard deviation of each entry of `function(model)`, a differentiable function."""
        deviations = replace(self._deviations(), labels=self.model.labels)
        return run(_spread, self.model, deviations, function=function)

    def modes(self) -> UncertainModes:
        """`modes(model)`, with `.frequency_std`, `.damping_std` and `.pole_std`."""
        found = modes(self.model)
        poles, vectors = np.linalg.eig(np.asarray(self.model.A, np.float64))
        rows = np.abs(found.poles[:, None] - poles).argmin(1)
        left, right = np.linalg.pinv(vectors)[rows], vectors[:, rows].T
        moves = np.einsum("mi,kij,mj->km", left, np.asarray(self._deviations().A), right)
        with np.errstate(divide="ignore", invalid="ignore"):
            s = np.log(found.poles)
            relative = moves / found.poles / s
            # In polar form, the frequency is the modulus of s and the damping a cosine.
            spreads = found.frequency * relative.real, s.imag / np.abs(s) * relative.imag, moves
        stds = (
            np.nan_to_num(np.linalg.norm(x, axis=0), nan=np.inf, posinf=np.inf) for x in spreads
        )
        plain = found.frequency, found.damping, found.shapes, found.poles
        return UncertainModes(*plain, *stds, labels=found.labels)

    def frequency_response(
        self, frequencies: Any = None, *, noise: bool = False
    ) -> UncertainResponse:
        """`frequency_response(model, ...)`, with `.std`, `.magnitude_std` and `.phase_std`."""
        plain = frequency_response(self.model, frequencies, noise=noise)
        cycles, noise = plain.frequencies * self.model.dt, noise or not self.model.n_inputs
        stds = run(
            _response_spread, unlabelled(self.model), self._deviations(), cycles, noise=noise
        )
        return UncertainResponse(plain.frequencies, plain.response, *stds, labels=plain.labels)

    def _deviations(self) -> StateSpace:
        """Independent changes of the model, one standard deviation each, along a first axis."""
        one_model(self.model)
        if self._optimum is None:
            raise ValueError(
                "The uncertainty comes from the likelihood, and this model was refined on another "
                'objective. Use refine(fit.model, data, objective="likelihood").'
            )
        if (size := sum(x.size for x in self._optimum[1].values())) > _MOST_PARAMETERS:
            raise ValueError(
                f"The uncertainty of {size:,} parameters would take too long, and the limit is "
                f"{_MOST_PARAMETERS:,}. Name fewer in free, or lower the order."
            )
        return run(_deviations, *self._optimum, self.model.P0, side=size)


def _deviations(loss: Likelihood, parameters: Parameters, P0: Array | None) -> StateSpace:
    with without_routes(*loss.ruled_out):
        point, tangents = loss.linearise(parameters)
        information = loss.curvature(point, tangents, None, _DENSITY)
    root = _inverse_root(loss.values * information)
    if "gaps" not in loss.ruled_out:
        root = _corrected_for_gaps(loss, parameters, root)
    deviations = jax.tree.map(lambda x: jnp.tensordot(root.T, x, 1), tangents.model)
    # P0 is no parameter, and the start may have had none.
    return replace(deviations, P0=None if P0 is None else jnp.zeros_like(deviations.A))


def _inverse_root(information: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """A factor of a generalised inverse. The columns of directions that do nothing are zero."""
    scale = lax.rsqrt(positive_or_one(jnp.diag(information)))
    values, vectors = jnp.linalg.eigh(information * scale * scale[:, None])
    felt = values > epsilon(values) ** 0.8 * values[-1]
    return scale[:, None] * vectors * jnp.where(felt, lax.rsqrt(positive_or_one(values)), 0)


def _corrected_for_gaps(loss: Likelihood, parameters: Parameters, root: Array) -> Array:
    """Around gaps that information is rough, so use it to scale the exact loss's Hessian."""
    flat, unravel = ravel_pytree(parameters)
    slope = jax.grad(lambda x: loss.values * loss.loss(unravel(x)))
    # Differences of the gradient compile far sooner than its derivative.
    reach = epsilon(flat) ** 0.25 / jnp.maximum(jnp.abs(root).max(0), 1)
    offsets = reach[:, None] * root.T
    ahead, behind = jnp.split(lax.map(slope, flat + jnp.concatenate([offsets, -offsets])), 2)
    values, vectors = jnp.linalg.eigh(symmetric((ahead - behind) @ root / (2 * reach[:, None])))
    return root @ vectors * lax.rsqrt(jnp.maximum(jnp.abs(values), 1e-3))


def _covariance(deviations: StateSpace) -> Float[Array, "entries entries"]:
    rows = jax.vmap(lambda model: ravel_pytree(model)[0])(deviations)
    return rows.T @ rows


def _spread(model: StateSpace, deviations: StateSpace, *, function: Callable) -> PyTree:
    value, push = jax.linearize(function, model)

    def add(total: PyTree, deviation: StateSpace) -> tuple[PyTree, None]:
        return jax.tree.map(lambda t, x: t + jnp.abs(x) ** 2, total, push(deviation)), None

    nothing = jax.tree.map(lambda x: jnp.zeros_like(jnp.abs(x)), value)
    return jax.tree.map(safe_sqrt, lax.scan(add, nothing, deviations)[0])


def _response_spread(
    model: StateSpace, deviations: StateSpace, cycles: Array, *, noise: bool
) -> tuple[Array, Array, Array]:
    def polar(model: StateSpace) -> tuple[Array, Array, Array]:
        gains = frequency_gains(model, cycles, noise=noise)
        return gains, jnp.abs(gains), jnp.angle(jnp.where(gains == 0, 1, gains))

    return _spread(model, deviations, function=polar)
