"""Drawing the missing values of a record, given the covariance of its windows."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from ..core.linalg import cholesky, identity, inverse_factor
from ..core.routes import any_in_batch

Window = Float[Array, " width"]


def draw_gaps(
    cov: Float[Array, "width width"],
    root: Float[Array, "width width"],
    z: Float[Array, "time channels"],
    seen: Bool[Array, "time channels"],
    trial: Int[Array, " time"],
    key: Array,
) -> Float[Array, "time channels"]:
    """Draw from front to back, given what lies behind and what was measured just ahead.

    A free draw of a window, corrected by its misfit to the known values, is a conditional draw.
    """
    size, channels = z.shape
    length = len(cov) // channels
    stride = length // 3
    behind = length - 2 * stride
    rows = jnp.arange(0, size, stride)[:, None] + jnp.arange(-behind, 2 * stride)
    owners = jnp.where(rows < 0, -1, trial[rows])
    ahead = jnp.take(seen, rows[:, behind:], axis=0, mode="fill", fill_value=False)
    known = jnp.pad(ahead, ((0, 0), (behind, 0), (0, 0)), constant_values=True)
    measured, known = (x.reshape(len(rows), -1) for x in (z[rows[:, behind:]], known))
    free = jax.random.normal(key, known.shape, jnp.float32).astype(z.dtype) @ root.T

    few, inverse = stride * channels, inverse_factor(root)
    precision = inverse.T @ inverse
    unknown = lax.top_k(jnp.where(known, -1, jnp.arange(len(cov), dtype=jnp.float32)), few)[0]
    hard = (owners[:, 0] != owners[:, -1]) | (jnp.sum(~known, axis=1) > few)

    @jax.checkpoint
    def step(past: Array, window: tuple) -> tuple[Array, Array]:
        measured, known, free, owner, unknown, hard = window
        values = jnp.concatenate([past, measured])
        misfit = jnp.where(known, values - free, 0)
        correction = lax.cond(
            any_in_batch(hard),
            lambda: _from_the_known(cov, misfit, known, jnp.repeat(owner, channels)),
            lambda: _from_the_unknown(precision, misfit, unknown),
        )
        past = jnp.where(known, values, free + correction)[few : few + len(past)]
        return past, past[-few:]

    windows = measured, known, free, owners, unknown.astype(jnp.int32), hard
    drawn = lax.scan(step, jnp.zeros(behind * channels, z.dtype), windows)[1]
    return drawn.reshape(-1, channels)[:size]


def _from_the_known(cov: Array, misfit: Window, known: Array, owner: Array) -> Window:
    """The conditional mean of a window whose values may belong to several trials."""
    joint = jnp.where(owner == owner[:, None], cov, 0)
    factor = cholesky(jnp.where(known & known[:, None], joint, identity(cov)))
    return joint @ cho_solve((factor, True), misfit)


def _from_the_unknown(precision: Array, misfit: Window, unknown: Int[Array, " few"]) -> Window:
    """The same within one trial, from a matrix a third as wide. `unknown` is padded with -1."""
    real, own = unknown >= 0, precision[unknown[:, None], unknown]
    factor = cholesky(jnp.where(real & real[:, None], own, identity(own)))
    change = cho_solve((factor, True), jnp.where(real, (precision @ misfit)[unknown], 0))
    return jnp.zeros_like(misfit).at[unknown].add(-change)
