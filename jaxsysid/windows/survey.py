"""The mean and scale of each channel, and whether a record has gaps."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core.linalg import epsilon, positive_or_one, safe_sqrt
from ..core.record import Record
from ..core.routes import rarely
from .lags import chunk_rows, sum_over_chunks


class Channels(NamedTuple):
    """What one pass over the samples says of each channel of `[y, u]`."""

    mean: Float[Array, " channels"]
    std: Float[Array, " channels"]  # Exactly zero for a constant channel.
    has_gaps: Bool[Array, ""]
    unusable: Bool[Array, ""]  # There is an infinity, or a channel with nothing but gaps.

    @property
    def inverse_scale(self) -> Float[Array, " channels"]:
        """The factor that standardises a channel, or silences it if it is constant."""
        return jnp.where(self.std > 0, 1 / self.scale, 0)

    @property
    def scale(self) -> Float[Array, " channels"]:
        return positive_or_one(self.std)

    @property
    def imprecise(self) -> Bool[Array, ""] | bool:
        """Whether float32 has too few digits left, after an offset, for a channel's variation."""
        if self.mean.dtype == jnp.float64:
            return False
        return jnp.any((self.std > 0) & (self.std < 300 * epsilon(self.mean) * jnp.abs(self.mean)))


def survey(record: Record) -> Channels:
    """The mean and standard deviation of each channel, over the samples that it has."""
    sums = [jnp.ones(record.size, x.dtype) @ x for x in (record.y, record.u)]
    plain_mean = lax.stop_gradient(jnp.concatenate(sums)) / record.ends[-1].astype(record.y.dtype)
    has_gaps = ~jnp.isfinite(plain_mean).all()
    rows = chunk_rows(record.size, record.n_channels, least=1)

    def column_sums(terms: Callable[[Array], tuple]) -> tuple:
        def part(index: Array) -> tuple:
            ones = jnp.ones(rows, plain_mean.dtype)
            return tuple(ones @ x.astype(ones.dtype) for x in terms(record.rows(index)))

        return sum_over_chunks(part, record.size, rows)

    def around_gaps() -> tuple[Array, Array, Array]:
        total, seen, infinite = column_sums(
            lambda z: (jnp.where(jnp.isfinite(z), z, 0), jnp.isfinite(z), jnp.isinf(z))
        )
        unusable = jnp.any((seen == 0) | (infinite > 0))
        return lax.stop_gradient(total) / jnp.maximum(seen, 1), jnp.maximum(seen, 1), unusable

    def plain() -> tuple[Array, Array, Array]:
        return plain_mean, jnp.full_like(plain_mean, record.ends[-1]), jnp.array(False)

    rough, seen, unusable = rarely("gaps", has_gaps, around_gaps, plain)

    def deviations(z: Array) -> tuple[Array, Array]:
        deviation = jnp.where(jnp.isfinite(z), z - rough, 0)
        return deviation, deviation**2

    first, second = (total / seen for total in column_sums(deviations))
    variance = second - first**2
    constant = variance <= 16 * epsilon(rough) * (second + epsilon(rough) * rough**2)
    return Channels(rough + first, jnp.where(constant, 0, safe_sqrt(variance)), has_gaps, unusable)
