"""Which component explains the windows around each sample."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.linalg import cholesky, identity, whiten
from ..core.routes import any_in_batch
from ..inference.trials import Trial
from ..windows.layout import Layout
from .em import Regimes

_CHUNK = 256


def responsibilities(regimes: Regimes, trial: Trial) -> Float[Array, "time components"]:
    """The mean posterior of the windows that hold each sample of a standardised trial."""
    size, p, m = *trial.y.shape, trial.u.shape[1]
    length = regimes.means.shape[1] // (p + m)
    columns = Layout(length // 2, p, m).columns
    samples = jnp.where(trial.is_real[:, None], jnp.concatenate([trial.y, trial.u], 1), jnp.nan)
    last = jnp.maximum(trial.length - length, 0)  # A trial too short for a window ends in gaps.
    covariances = regimes.roots @ regimes.roots.mT

    def with_gaps(window: Array) -> Array:
        seen = ~jnp.isnan(window)
        roots = cholesky(jnp.where(seen & seen[:, None], covariances, identity(window)))
        white = whiten(roots, jnp.where(seen, window - regimes.means, 0)[..., None])
        return -jnp.sum(white[..., 0] ** 2 / 2 + jnp.log(roots.diagonal(axis1=1, axis2=2)), axis=1)

    def mended(row: tuple[Array, Array]) -> Array:
        gapped = any_in_batch(jnp.isnan(row[0]).any())
        return lax.cond(gapped, lambda: with_gaps(row[0]), lambda: row[1])

    def posterior(first: Array) -> Array:
        span = jnp.minimum(first + jnp.arange(_CHUNK), last)[:, None] + jnp.arange(length)
        windows = jnp.take(samples, span, axis=0, mode="fill").reshape(_CHUNK, -1)[:, columns]
        densities = lax.map(mended, (windows, regimes.log_densities(jnp.nan_to_num(windows))))
        return jax.nn.softmax(densities + jnp.log(regimes.shares))

    chunks = lax.map(posterior, jnp.arange(0, size, _CHUNK))
    starting = chunks.reshape(-1, chunks.shape[-1])[:size] * (jnp.arange(size) <= last)[:, None]
    total = lax.reduce_window(
        starting, 0.0, lax.add, (length, 1), (1, 1), ((length - 1, 0), (0, 0))
    )
    return total / jnp.maximum(total.sum(1, keepdims=True), 0.5)
