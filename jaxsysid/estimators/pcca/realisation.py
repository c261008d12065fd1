"""The `StateSpace` that a probabilistic CCA model implies, from its parameters alone."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...core.doubling import has_growing_pole, mirror_poles, radius
from ...core.linalg import epsilon, psd_factor, unwhiten_map, whiten
from ...core.model import StateSpace
from ...core.recursion import observability
from ...core.routes import rarely
from ...windows.covariance import Covariance
from ...windows.layout import Layout
from ...windows.survey import Channels
from ..cca import canonical
from ..subspace.long_memory import steady_noise
from ..subspace.realisation import assemble, centred, shift_invariance
from ..subspace.states import States
from .factors import FUTURE, PAST, Factors, posterior_qr


def state_space(factors: Factors) -> StateSpace:
    """Realise the model as `fit_subspace` does a record, with its covariance for the moments."""
    length, p = factors.mean.shape
    layout = Layout(length // 2, p, 0)
    level = factors.mean.mean(0)
    std = jnp.sqrt(jnp.diag(factors.covariance).reshape(length, p).mean(0))
    unit = jnp.tile(std, layout.horizon)
    factors = Factors(
        factors.loadings / unit[:, None],
        factors.noise / jnp.outer(unit, unit),
        (factors.mean - level) / std,
    )
    O, n = factors.loadings[FUTURE], factors.loadings.shape[-1]
    root = factors.roots[PAST]
    Q, _ = posterior_qr(whiten(root, factors.loadings[PAST]))
    state_map = unwhiten_map(Q[-n:] @ Q[:-n].T, root)

    A = shift_invariance(O, p)
    outside = has_growing_pole(A)

    def mirrored() -> Array:
        inside = mirror_poles(A)
        return jnp.where(outside & ~_grows(factors, A, inside), inside, A)

    A, C = rarely("unstable", outside, mirrored, lambda: A), O[:p]
    cov, mean, no = factors.covariance, factors.mean.ravel(), jnp.array(False)
    moments = Covariance(psd_factor(cov), cov, jnp.zeros_like(mean), mean, jnp.array(jnp.inf), no)
    equations = centred(A, A[:, :0], C, C[:, :0], state_map, moments, layout)
    pairs = canonical(moments.lower, len(O), n, no)
    states = States(pairs, O, state_map, jnp.ones(n, bool))
    noise = steady_noise(equations, states, moments, jnp.zeros((), O.dtype), layout)
    return assemble(equations, O, state_map, moments, Channels(level, std, no, no), layout, noise)


def _grows(factors: Factors, A: Float[Array, "n n"], inside: Array) -> Bool[Array, ""]:
    """Whether the variance swells along the window as `A` says, and `inside` would miss that."""
    length, p = factors.mean.shape
    variance = jnp.diag(factors.covariance).reshape(length, p)
    swells = jnp.max(variance[-1] / variance[0]) > radius(A) ** (length - 1)
    O, noise = factors.loadings[FUTURE], jnp.trace(factors.noise[FUTURE])

    def error(A: Array) -> Array:
        return noise + jnp.sum((observability(A, O[:p], length // 2).reshape(O.shape) - O) ** 2)

    return swells & (error(inside) > 2 * error(A) + epsilon(A))
