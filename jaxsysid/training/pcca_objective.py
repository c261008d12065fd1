"""The penalised window likelihood of a `PCCA`, over parameters that no step can make invalid."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core.linalg import cholesky, identity, symmetric, whiten
from ..estimators.pcca.factors import FUTURE, PAST, Factors, noise_floor
from ..estimators.pcca.likelihood import Tally, window_log_likelihood
from ..windows.survey import Channels
from .objective import Objective
from .shrinkage import likeliest_strength, shrinkage_penalty

Parameters = dict[str, Array]

_FAR_START = 5  # The penalty of one side for each measured value, where a loss is usually about 1.


class WindowObjective(Objective):
    """The negative log-likelihood of the windows plus the prior, for each measured value.

    Every parameter is in units of the noise, of which `basis` is a rough factor: loadings are
    `F + basis X`, and the factor of `Psi` is `basis diag(exp(diag X)) (I + X below its diagonal)`.
    There the curvature is about the same in every direction, whatever the units of the data.
    """

    tally: Tally
    start: Factors
    basis: Float[Array, "2 half half"]
    target: Float[Array, "2 half"]
    strength: Float[Array, ""]
    barrier: Float[Array, "2 half"]
    band: int = eqx.field(static=True)  # As for `within`.

    def unpack(self, parameters: Parameters) -> tuple[Array, Array, Array]:
        """The loadings, the Cholesky factors of the noise, and the mean."""
        loadings, roots, mean = self.start.loadings, self.start.roots, self.start.mean
        below = np.tril(within(self.band, mean), -1)
        for side, digit in ((PAST, 2), (FUTURE, 1)):
            if (X := parameters.get(f"F{digit}")) is not None:
                loadings = loadings.at[side].add(self.basis[side] @ X)
            if (X := parameters.get(f"Psi{digit}")) is not None:
                change = jnp.exp(jnp.diag(X))[:, None] * (identity(X) + below * X)
                roots = roots.at[side].set(self.basis[side] @ change)
        if (X := parameters.get("mean")) is not None:
            mean += (self.basis @ X[..., None]).reshape(mean.shape)
        return loadings, roots, mean

    def loss(self, parameters: Parameters) -> Float[Array, ""]:
        loadings, roots, mean = self.unpack(parameters)
        penalty = shrinkage_penalty(roots, self.target, self.strength, self.barrier)
        fit = window_log_likelihood(self.tally, loadings, roots, mean)
        return (penalty - fit) / self.tally.values

    def factors(self, parameters: Parameters) -> Factors:
        """The model at these parameters. What was not free is as it came."""
        loadings, roots, mean = self.unpack(parameters)
        noise = jnp.where(_moving(parameters), symmetric(roots @ roots.mT), self.start.noise)
        return Factors(loadings, noise, mean)


def within(band: int, mean: Array) -> Bool[np.ndarray, "half half"]:
    """The entries of `Psi` at most `band` samples apart, or for a negative `band` its diagonal."""
    sample = np.arange(mean.size // 2) // mean.shape[-1]
    return (np.abs(sample - sample[:, None]) <= band) | np.eye(len(sample), dtype=bool)


def _moving(free: Parameters | tuple[str, ...]) -> Bool[np.ndarray, "2 1 1"]:
    return np.array(["Psi2" in free, "Psi1" in free])[:, None, None]


def set_up(
    factors: Factors,
    tally: Tally,
    channels: Channels,
    prior: Array | None,
    band: int,
    free: tuple[str, ...],
) -> tuple[WindowObjective, Parameters]:
    """The objective and its start. `prior=None` chooses the strength from the data."""
    mean, horizon = factors.mean, len(factors.mean) // 2
    variance = jnp.tile(channels.std, horizon) ** 2
    # Data says nothing of the scale of a constant channel, so that keeps the noise it has.
    held = factors.noise.diagonal(axis1=1, axis2=2)
    floor = jnp.where(variance > 0, noise_floor(factors.noise) * variance, held)
    residual = _residual_covariance(factors, tally) + floor[:, None] * identity(floor)
    if band < 0:  # Diagonal noise is where the prior leads already.
        prior = jnp.zeros_like(tally.values)
    elif prior is None:
        seen = tally.values / (tally.windows * mean.size)
        prior = likeliest_strength(residual, tally.windows * seen**2)

    target, barrier = residual.diagonal(axis1=1, axis2=2), tally.windows * floor
    # The noise will end near the residuals, which for a new record may be far from where it starts.
    weight = tally.windows / (tally.windows + mean.size)
    guess = weight * residual + (1 - weight) * factors.noise
    shrinkage = _moving(free) * prior / (tally.windows + prior)
    guess += shrinkage * (target[:, None] * identity(target) - guess)
    # Cutting a covariance to a band can leave it indefinite; cutting it to single samples cannot.
    samples = within(min(band, 0), mean)
    if band < horizon - 1:  # A block-diagonal basis also keeps the band of what it multiplies.
        guess = jnp.where(samples, guess, 0)
    fits = jnp.all(within(band, mean) | (factors.noise == 0), axis=(1, 2), keepdims=True)
    noise = jnp.where(fits | samples, factors.noise, 0)
    # Collinear channels leave a start so deep in the prior's barrier that steps only crawl out.
    roots = cholesky(symmetric(noise))
    penalties = jax.vmap(shrinkage_penalty, (0, 0, None, 0))(roots, target, prior, barrier)
    noise = jnp.where(penalties[:, None, None] > _FAR_START * tally.values, guess, noise)
    start = factors._replace(noise=jnp.where(_moving(free), noise, factors.noise))

    basis = cholesky(symmetric(guess))
    change = whiten(basis, start.roots)
    scale = change.diagonal(axis1=1, axis2=2)
    X = jnp.tril(change / scale[..., None], -1) + jnp.log(scale)[:, None] * identity(scale)
    still = jnp.zeros_like(factors.loadings[0])
    parameters = dict(F1=still, F2=still, Psi1=X[FUTURE], Psi2=X[PAST], mean=jnp.zeros_like(scale))

    objective = WindowObjective(tally, start, basis, target, prior, barrier, band)
    return objective, {name: parameters[name] for name in free}


def _residual_covariance(factors: Factors, tally: Tally) -> Float[Array, "2 half half"]:
    """The mean of `e e'` for `e = window - mean - F x`, over the unknown states and gaps.

    By Fisher's identity that is `Psi` plus a multiple of the likelihood's gradient.
    """
    roots = factors.roots

    def likelihood(X: Array) -> Array:
        moved = roots @ (identity(X) + jnp.tril(X))
        return window_log_likelihood(tally, factors.loadings, moved, factors.mean)

    slope = jax.grad(likelihood)(jnp.zeros_like(roots)) / tally.windows
    return roots @ (identity(slope) + slope + jnp.tril(slope, -1).mT) @ roots.mT
