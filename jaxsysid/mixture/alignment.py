"""One global state from the local states of a mixture's components.

Each component maps its own state affinely, `x_c = L_c [local_c; 1]`, and the global state is their
mean under the responsibilities `r`. The maps minimise `sum r_c |x - x_c|^2` with `cov(x) = I`, so
that components that share a window agree on its state. That is a generalised eigenproblem.

They agree as well on the square of a state as on the state itself. A term in `|x[t+1] - x[t]|^2`
tells the two apart, since the square moves faster.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core.linalg import cholesky, epsilon, identity, whiten
from ..core.spectra import eigh
from .blend import regressors
from .em import Clustering


def local_states(
    clustering: Clustering, pasts: Float[Array, "*rows past"], columns: slice
) -> tuple[Float[Array, "*rows components n"], Float[Array, "*rows components"]]:
    """Each component's state after these pasts, and the log of its joint density with them."""
    regimes, maps = clustering.regimes.marginal(columns), clustering.state_maps
    states = jnp.einsum("...w,cnw->...cn", pasts, maps) - jnp.sum(maps * regimes.means[:, None], -1)
    densities = regimes.log_densities(pasts.reshape(-1, pasts.shape[-1]))
    return states, densities.reshape(states.shape[:-1]) + jnp.log(regimes.shares)


def align(
    states: Float[Array, "2 rows components n"],
    evidence: Float[Array, "2 rows components"],
    real: Bool[Array, " rows"],
    sharpness: Float[Array, ""],
    slowness: Float[Array, ""],
    skipped: Float[Array, ""],
) -> tuple[Float[Array, "2 rows n"], Float[Array, "rows components"]]:
    """The global state at one sample and the next, and the responsibilities at the first.

    Of the leading `n + 1` solutions, the one `skipped` places before the last is left out, since it
    may be no more than a function of the others.
    """
    weight = real.astype(states.dtype) / jnp.maximum(real.sum(), 1)
    possible = jnp.isfinite(evidence)
    power = _tempering(evidence[0], weight, sharpness)
    shares = jax.nn.softmax(power * jnp.where(possible, evidence, 0), where=possible)

    local = regressors(states, states[..., :0])
    own = jnp.einsum("tci,tcj->cij", (shares[0] * weight[:, None])[..., None] * local[0], local[0])
    inverse = whiten(
        cholesky(own + epsilon(own) ** 0.5 * identity(own)),
        jnp.broadcast_to(identity(own), own.shape),
    )
    features = shares[..., None] * jnp.einsum("cij,stcj->stci", inverse, local)
    features = features.reshape(*states.shape[:2], -1)
    # Centring removes the constant, on which all the components agree for nothing.
    features -= weight @ features[0]
    now, moves = features[0], features[1] - features[0]
    merit = (now.T * weight) @ now - slowness / 2 * (moves.T * weight) @ moves
    kept = jnp.arange(states.shape[-1])
    x = features @ eigh(merit)[1][:, kept + (kept >= len(kept) - skipped)]
    return x / jnp.sqrt(weight @ x[0] ** 2 + epsilon(x)), shares[0]


def _tempering(evidence: Float[Array, "rows components"], weight: Array, sharpness: Array) -> Array:
    """The power of the responsibilities at which they lie this far from equal towards certain.

    As they come they are nearly 0 or 1, which leaves the components no window to share.
    """
    powers = jnp.logspace(-5, 0, 26, dtype=evidence.dtype)
    largest = jax.lax.map(lambda power: weight @ jax.nn.softmax(power * evidence).max(1), powers)
    equal = 1 / jnp.isfinite(evidence[0]).sum()
    return powers[jnp.argmin(jnp.abs(largest - equal - sharpness * (1 - equal)))]
