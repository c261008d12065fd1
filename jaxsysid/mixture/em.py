"""EM for a mixture of probabilistic CCA models of a record's windows.

Beside its own windows, each component owns a faint copy of all of them, and sees every window
through a little white noise. Both terms are part of the objective, so each round still raises it,
and no covariance can collapse.
"""

import math
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Bool, Float

from ..core.linalg import (
    cholesky,
    epsilon,
    identity,
    inverse_factor,
    transposed,
    unwhiten_map,
)
from ..core.routes import scan_until, select, without_routes
from ..estimators.cca import canonical
from ..windows.layout import Layout

ROUNDS = 60
_TOLERANCE = 2e-4  # For each window.
_PRIOR = 0.25  # The weight of the faint copy, in windows for each of their values.


class Regimes(NamedTuple):
    """A Gaussian for each component, on standardised windows in the order of a `Layout`."""

    shares: Float[Array, " components"]
    means: Float[Array, "components width"]
    roots: Float[Array, "components width width"]  # The lower factors of the covariances.

    def log_densities(
        self, windows: Float[Array, "rows width"], blur: float = 0.0
    ) -> Float[Array, "rows components"]:
        """Of each window under each component, on average over added noise of variance `blur`."""

        def one(component: tuple[Array, Array]) -> Array:
            mean, root = component
            inverse = inverse_factor(root)
            distance = jnp.sum(((windows - mean) @ inverse.T) ** 2, 1) + blur * jnp.sum(inverse**2)
            log_volume = jnp.log(jnp.diag(root)).sum()
            return -(distance + len(mean) * math.log(2 * math.pi)) / 2 - log_volume

        return lax.map(one, (self.means, self.roots)).T

    def marginal(self, columns: slice) -> "Regimes":
        """The mixture of these columns alone."""
        rows = self.roots[:, columns]
        return Regimes(self.shares, self.means[:, columns], cholesky(rows @ rows.mT))


class Clustering(NamedTuple):
    """Where EM ended."""

    regimes: Regimes
    state_maps: Float[Array, "components n past"]  # From the centred past to each local state.
    objectives: Float[Array, " rounds"]  # For each window. The last one repeats after convergence.


def _blur(like: Array) -> float:
    return epsilon(like) ** 0.5


def _fit_one(
    windows: Array, weights: Float[Array, " rows"], layout: Layout, order: int
) -> tuple[Array, Array, Array]:
    """The mean, the factor and the state map of highest weighted likelihood.

    Given the future inputs, past and future keep only their leading canonical correlations.
    """
    weights = weights / weights.sum()
    mean = weights @ windows
    rows = (windows - mean) * jnp.sqrt(weights)[:, None]
    lower = cholesky(transposed(rows) @ rows + _blur(rows) * identity(rows))
    first, last = layout.past.start, layout.past.stop
    with without_routes("ill-conditioned"):
        pairs = canonical(lower[first:, first:], last - first, order, jnp.array(False))
    kept = pairs.U @ (pairs.U.T @ pairs.coupling)
    rest = cholesky(identity(pairs.future) - kept @ kept.T)
    root = lower.at[last:, first:].set(pairs.future @ jnp.concatenate([kept, rest], axis=1))
    return mean, root, unwhiten_map(pairs.V.T, pairs.past)


def cluster(
    windows: Float[Array, "rows width"],
    real: Bool[Array, " rows"],
    seeds: Float[Array, "rows components"],
    layout: Layout,
    order: int,
) -> Clustering:
    """Run EM on the `real` rows, from the responsibilities `seeds`."""
    weight = real.astype(windows.dtype)
    count = jnp.maximum(weight.sum(), 1)
    faint = _PRIOR * windows.shape[1] / count

    def improve(responsibilities: Array) -> tuple[Array, Array, tuple[Regimes, Array]]:
        owned = responsibilities.T * weight
        means, roots, state_maps = lax.map(
            lambda own: _fit_one(windows, own + faint * weight, layout, order), owned
        )
        regimes = Regimes(owned.sum(1) / owned.sum(), means, roots)
        densities = regimes.log_densities(windows, _blur(windows))
        joint = densities + jnp.log(regimes.shares + jnp.finfo(windows.dtype).tiny)
        objective = weight @ (logsumexp(joint, axis=1) + faint * densities.sum(1)) / count
        return jax.nn.softmax(joint), objective, (regimes, state_maps)

    def advance(state: tuple) -> tuple:
        new = improve(state[0])
        better = ~(new[1] < state[1])  # Rounding alone can make a round lose.
        return *select(better, new, state[:3]), ~(new[1] > state[1] + _TOLERANCE)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(improve, seeds)[2])
    start = seeds, jnp.array(-jnp.inf, windows.dtype), nothing, jnp.array(False)
    state, objectives = scan_until(advance, itemgetter(3), start, ROUNDS, itemgetter(1))
    return Clustering(state[2][0], state[2][1], objectives)
