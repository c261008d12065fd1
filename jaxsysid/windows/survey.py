"""The mean and scale of each channel, and whether a record has gaps."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core.linalg import column_sums, epsilon, positive_or_one, safe_sqrt, unless_constant
from ..core.record import Record
from ..core.result import Status
from ..core.routes import rarely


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

    def failures(self, ridge: Array | None) -> dict[Status, Bool[Array, ""] | bool]:
        """What makes any fit fail, for `first_failure`."""
        return {
            Status.BAD_DATA: self.unusable,
            Status.NEGATIVE_RIDGE: ridge is not None and ~(ridge >= 0),
            Status.IMPRECISE: self.imprecise,
        }


def survey(record: Record) -> Channels:
    """The mean and standard deviation of each channel, over the samples that it has."""
    signals, real = (record.y, record.u), record.is_real()[:, None]
    totals = [column_sums(lambda x: x, x) for x in signals]
    has_gaps = ~jnp.isfinite(jnp.concatenate(totals)).all()

    def plain() -> tuple[Array, Array]:
        counted = real if record.padded else None
        counts = [jnp.full_like(total, record.ends[-1]) for total in totals]
        parts = [_moments(*each, counted) for each in zip(signals, totals, counts, strict=True)]
        return jnp.concatenate(parts, axis=1), jnp.array(False)

    def around_gaps() -> tuple[Array, Array]:
        parts, unusable = [], jnp.array(False)
        for x in signals:
            seen = jnp.isfinite(x) & real
            count = column_sums(lambda seen, x: seen.astype(x.dtype), seen, x)
            total = column_sums(lambda x, seen: jnp.where(seen, x, 0), x, seen)
            parts.append(_moments(x, total, positive_or_one(count), seen))
            unusable |= (count == 0).any() | jnp.isinf(x).any()
        return jnp.concatenate(parts, axis=1), unusable

    (mean, std), unusable = rarely("gaps", has_gaps, around_gaps, plain)
    return Channels(mean, std, has_gaps, unusable)


def _moments(
    x: Array, total: Array, count: Array, counted: Array | None
) -> Float[Array, "2 channels"]:
    """A second pass, about a rough mean, loses nothing to an offset and finds constants exactly."""
    rough = lax.stop_gradient(total / count)

    def average(term: Callable[[Array], Array], power: int) -> Array:
        if counted is None:
            return column_sums(lambda x: term(x) ** power, x) / count
        return column_sums(lambda x, keep: jnp.where(keep, term(x), 0) ** power, x, counted) / count

    # Written in two ways, or XLA would store the deviations to share them.
    first, second = average(lambda x: x + -rough, 1), average(lambda x: x - rough, 2)
    variance = second - first**2
    std = safe_sqrt(jnp.where(variance <= 16 * epsilon(x) * second, 0, variance))
    return jnp.stack([rough + first, unless_constant(std, rough)])
