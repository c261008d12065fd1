"""Moments in the place of a record's windows, so that the fits read both through one code."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.record import Record
from .accumulation import Totals
from .gram import Sums, Windows, window_sums


class PooledWindows(Windows):
    """Groups of windows, known by their means and their scatter. `record` is only the tail."""

    weights: Float[Array, " groups"] = eqx.field(kw_only=True)
    means: Float[Array, "groups width"] = eqx.field(kw_only=True)  # Less the shift.
    squares: Float[Array, "width width"] = eqx.field(kw_only=True)
    root: Float[Array, "rows width"] = eqx.field(kw_only=True)

    @staticmethod
    def of(totals: Totals, outputs: int, length: int, shift: Array | None) -> "PooledWindows":
        """Windows of any length up to that of the moments."""
        overlap, channels = totals.tail.shape
        assert length <= overlap + 1, "The windows are longer than those of the moments."
        width = length * channels
        # Each long window starts a short one. The others lie at the end of a stretch.
        groups = [(totals.windows, slice(width))]
        groups += [
            (totals.ends, slice(i * channels, i * channels + width))
            for i in range(overlap - length + 1)
        ]
        # What the tail holds before a gap is a finished stretch, and is among the ends already.
        gaps = ~jnp.isfinite(totals.tail).all(1, keepdims=True)
        tail = jnp.where(jnp.cumsum(gaps[::-1], 0)[::-1] > 0, jnp.nan, totals.tail)
        y, u = jnp.split(tail, [outputs], axis=1)
        means = jnp.stack([scatter.running.mean[span] for scatter, span in groups])
        return PooledWindows(
            Record(y, u, jnp.array([overlap], jnp.int32), overlap),
            shift,
            length,
            weights=jnp.stack([scatter.running.weight for scatter, _ in groups]),
            means=means if shift is None else means - jnp.tile(shift, length),
            squares=jnp.stack([s.running.squares[span, span] for s, span in groups]).sum(0),
            root=jnp.concatenate([scatter.root[: span.stop, span] for scatter, span in groups]),
        )

    def gram_of(self, transform: Callable[[Array], Array]) -> Float[Array, "k k"]:
        """As for a record, but `transform` must be affine."""

        def linear(rows: Array) -> Array:
            return jax.jvp(transform, (jnp.zeros_like(rows),), (rows,))[1]

        centres, root = transform(self.means), linear(self.root)
        gram = (centres.T * self.weights) @ centres + root.T @ root + linear(linear(self.squares).T)
        return gram + super().gram_of(transform) if self.length <= self.record.size else gram


@window_sums.register
def _pooled_sums(windows: PooledWindows, has_gaps: Array) -> Sums:
    gram = windows.gram_of(lambda z: jnp.pad(z, ((0, 0), (0, 1)), constant_values=1))
    return Sums(gram[:-1, :-1], gram[-1, :-1], gram[-1, -1])
