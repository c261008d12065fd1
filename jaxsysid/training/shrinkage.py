"""The prior that draws a noise covariance towards a diagonal one, and how strong to make it."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from ..core.linalg import epsilon, identity, whiten
from ..estimators.pcca.factors import log_determinant

_SHARES = np.logspace(-15, 3, 145)  # Of the number of windows: the strengths to choose from.


def shrinkage_penalty(
    roots: Float[Array, "*sides half half"],
    target: Float[Array, "*sides half"],
    strength: Float[Array, ""],
    barrier: Float[Array, "*sides half"],
) -> Float[Array, ""]:
    """`strength KL(N(0, diag(target)) | N(0, Psi)) + tr(Psi^-1 diag(barrier)) / 2`.

    The first term acts as `strength` further windows of uncorrelated noise. The second stops `Psi`
    at rounding level where the data has no noise.
    """
    scale = jnp.sqrt(strength * target + barrier)
    trace = jnp.sum(whiten(roots, scale[..., None] * identity(roots)) ** 2)
    volume = log_determinant(roots / jnp.sqrt(target)[..., None])
    return (trace + strength * (volume - target.size)) / 2


def likeliest_strength(noise: Float[Array, "2 half half"], count: Array) -> Float[Array, ""]:
    """The strength under which `count` draws with these sample covariances are most probable.

    With an inverse Wishart prior of mean `D = diag(noise)` and `strength + half + 1` degrees of
    freedom, the posterior mean is `(count noise + strength D) / (count + strength)`, which is where
    the penalty leads. The probability of the draws is then a closed form in the eigenvalues of
    their correlation matrix, so no folds or refits are needed.
    """
    noise, count = lax.stop_gradient((noise, count))
    half, scale = noise.shape[-1], jnp.sqrt(noise.diagonal(axis1=1, axis2=2))
    values = jnp.linalg.eigvalsh(noise / scale[:, None] / scale[..., None])
    values = jnp.maximum(values, epsilon(noise)).ravel()
    share = jnp.asarray(_SHARES, noise.dtype)[:, None]
    freedom = count * share + half + 1
    steps = (freedom - jnp.tile(jnp.arange(half), 2)) / 2
    evidence = gammaln(steps + count / 2) - gammaln(steps)
    evidence -= freedom / 2 * jnp.log1p(values / share)
    evidence -= count / 2 * jnp.log(share + values)
    return count * share[jnp.argmax(evidence.sum(1)), 0]
