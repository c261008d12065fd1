"""Whether a record really grows, as opposed to drifting."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.linalg import positive_or_one
from ..core.record import Record
from ..core.routes import any_in_batch


def swell(record: Record) -> Float[Array, ""]:
    """How many times wider the outputs vary in the last quarter of the trials than in the first.

    Each quarter is taken about its own mean, so a steady drift gives 1. The result is that of the
    channel that swells most.
    """
    y, trials = lax.stop_gradient(record.y), len(record.ends)
    trial = jnp.minimum(record.trial_of_rows(), trials - 1)
    length = (record.ends - record.starts)[trial]
    quarter = (jnp.arange(record.size) - record.starts[trial]) * 4 // length

    def variance(which: int) -> Array:
        seen = (quarter == which)[:, None] & jnp.isfinite(y)

        def total(x: Array) -> Array:
            return jnp.zeros((trials, y.shape[1]), y.dtype).at[trial].add(jnp.where(seen, x, 0))

        count = total(jnp.ones_like(y))
        mean = total(y) / positive_or_one(count)
        return total((y - mean[trial]) ** 2).sum(0) / positive_or_one(count.sum(0))

    early = variance(0)
    return jnp.sqrt(jnp.max(jnp.where(early > 0, variance(3) / positive_or_one(early), 0)))


def stability_costs_too_much(error_ratio: Float[Array, ""], record: Record) -> Array:
    """Whether the record swells, and a stable model errs `error_ratio` times more because of it."""
    # A lightly damped plant swells threefold by chance, so the less swell, the more error it takes.
    errors, swells = jnp.array([(1.3, 10), (2, 4), (5, 2), (30, 1.2)]).T
    costly = error_ratio > errors
    return lax.cond(
        any_in_batch(costly.any()), lambda: jnp.any(costly & (swell(record) > swells)), costly.any
    )
