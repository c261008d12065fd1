"""A probabilistic CCA model as kernels read it, and what a window says of its state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from ...core.linalg import cholesky, epsilon, identity, safe_sqrt, symmetric, whiten
from ...core.printing import Printable
from ...core.routes import rarely

PAST, FUTURE = 0, 1


class Factors(NamedTuple):
    """`window = mean + loadings x + noise`, as a past and a future side, all in time order."""

    loadings: Float[Array, "2 half n"]
    noise: Float[Array, "2 half half"]
    mean: Float[Array, "length outputs"]

    @property
    def roots(self) -> Float[Array, "2 half half"]:
        """The lower factors of `noise`."""
        return cholesky(symmetric(self.noise))

    @property
    def covariance(self) -> Float[Array, "width width"]:
        """Of a whole window."""
        loadings = jnp.concatenate(self.loadings)
        return loadings @ loadings.T + block_diag(*symmetric(self.noise))

    def side_mean(self, side: int) -> Float[Array, "horizon outputs"]:
        return jnp.split(self.mean, 2)[side]


def noise_floor(noise: Float[Array, "... half half"]) -> float:
    """The share of a channel's variance that keeps `noise` definite in spite of rounding."""
    return 8 * noise.shape[-1] * epsilon(noise)


def log_determinant(roots: Float[Array, "*batch m m"]) -> Float[Array, ""]:
    """Of `root root'` for a triangular `root`, summed over the batch."""
    return 2 * jnp.sum(jnp.log(jnp.abs(roots.diagonal(axis1=-2, axis2=-1))))


class Gaussian(Printable):
    """The distribution of a state or of a future window, or a batch of them."""

    mean: Float[Array, "*batch n"]
    cov: Float[Array, "*batch n n"]

    @property
    def std(self) -> Float[Array, "*batch n"]:
        """The standard deviation of each entry of `mean`."""
        variance = self.cov.diagonal(axis1=-2, axis2=-1).reshape(self.mean.shape)
        return safe_sqrt(variance) if isinstance(variance, jax.Array) else variance**0.5


def posterior_qr(
    white: Float[Array, "rows n"],
) -> tuple[Float[Array, "rows+n n"], Float[Array, "n n"]]:
    """The QR of `[white; I]`. If `z = white x + unit noise`, then `x | z` has precision `R' R`."""
    return jnp.linalg.qr(jnp.concatenate([white, identity(white)]))


def posterior(factors: Factors, windows: dict[int, Float[Array, "batch horizon p"]]) -> Gaussian:
    """The state given a batch of windows on these sides. NaN is a gap."""
    sides = jnp.array(list(windows))
    loadings, noise = factors.loadings[sides], symmetric(factors.noise[sides])
    z = jnp.stack([window - factors.side_mean(side) for side, window in windows.items()], axis=1)
    z = z.reshape(*z.shape[:2], -1)
    seen, n = ~jnp.isnan(z), loadings.shape[-1]
    z = jnp.where(seen, z, 0)

    def given(z: Float[Array, "batch sides half"], seen: Array) -> Gaussian:
        roots = cholesky(jnp.where(seen[:, None] & seen[..., None], noise, identity(noise)))
        Q, _ = posterior_qr(whiten(roots, jnp.where(seen[..., None], loadings, 0)).reshape(-1, n))
        white = whiten(roots, z.transpose(1, 2, 0)).reshape(-1, len(z))
        spread = Q[-n:]  # The inverse of R.
        cov = jnp.broadcast_to(spread @ spread.T, (len(z), n, n))
        return Gaussian(white.T @ Q[:-n] @ spread.T, cov)

    def one_by_one() -> Gaussian:
        def one(pair: tuple[Array, Array]) -> Gaussian:
            return jax.tree.map(lambda x: x[0], given(pair[0][None], pair[1]))

        return lax.map(jax.checkpoint(one), (z, seen))

    return rarely("gaps", ~seen.all(), one_by_one, lambda: given(z, jnp.ones_like(seen[0])))


def future_given_past(factors: Factors, past: Float[Array, "batch horizon p"]) -> Gaussian:
    """The distribution of the future window."""
    state, F1 = posterior(factors, {PAST: past}), factors.loadings[FUTURE]
    mean = factors.side_mean(FUTURE) + (state.mean @ F1.T).reshape(past.shape)
    return Gaussian(mean, symmetric(F1 @ state.cov @ F1.T + factors.noise[FUTURE]))


class StateSequences(Printable):
    """The state at each sample `t` of a record, as the window on either side shows it."""

    forward: Float[Array, "time n"]  # From the `horizon` samples before `t`.
    backward: Float[Array, "time n"]  # From the `horizon` samples from `t` on.


def state_sequences(factors: Factors, y: Float[Array, "time outputs"]) -> StateSequences:
    """The posterior mean given each side. Samples beyond the record count as gaps."""
    horizon = len(factors.mean) // 2
    rows = min(len(y), 64)  # Few, since one gap sends its whole chunk down the slow route.

    def sequence(side: int) -> Array:
        span = jnp.arange(rows)[:, None] + jnp.arange(horizon) + side * horizon

        def chunk(first: Array) -> Array:
            windows = jnp.take(padded, first + span, axis=0, mode="fill", fill_value=0)
            return posterior(factors, {side: windows}).mean

        means = lax.map(jax.checkpoint(chunk), jnp.arange(0, len(y), rows))
        return means.reshape(-1, means.shape[-1])[: len(y)]

    padded = jnp.pad(y, ((horizon, horizon), (0, 0)), constant_values=jnp.nan)
    return StateSequences(sequence(PAST), sequence(FUTURE))


class Draws(Printable):
    """Independent draws from the model. The windows are in time order."""

    past: Float[Array, "count horizon outputs"]
    future: Float[Array, "count horizon outputs"]
    state: Float[Array, "count n"]


def draw(factors: Factors, key: Array, *, count: int) -> Draws:
    """Draw states, and a past and a future for each."""
    _, half, n = factors.loadings.shape
    normal = jax.random.normal(key, (count, n + 2 * half), factors.noise.dtype)
    state, white = normal[:, :n], normal[:, n:].reshape(count, 2, half)
    sides = state @ factors.loadings.mT + white.swapaxes(0, 1) @ factors.roots.mT
    windows = factors.mean + sides.swapaxes(0, 1).reshape(count, *factors.mean.shape)
    past, future = jnp.split(windows, 2, axis=1)
    return Draws(past, future, state)
