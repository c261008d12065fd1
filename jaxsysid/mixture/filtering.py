"""A square-root sigma-point filter and smoother for a blend.

The mean follows the equations themselves, and the covariance is the mean square of the sigma points
about it. So where nothing is measured, the mean is exactly the simulation without noise. For a
linear model this is the Kalman filter.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.linalg import epsilon, identity, whiten
from .blend import Blend, blended

_REACH = math.sqrt(3)  # It gives a Gaussian's fourth moment, and so the error of a parabola.


class Belief(NamedTuple):
    """A state with covariance `root' root`."""

    mean: Float[Array, "*time n"]
    root: Float[Array, "*time n n"]


class Filtered(NamedTuple):
    """What the filter makes of each sample."""

    y: Float[Array, "time outputs"]  # Predicted from the samples before.
    variance: Float[Array, "time outputs"]
    x: Float[Array, "time n"]  # Given this sample too.
    following: Belief  # The next state, given the same.
    link: Float[Array, "time n n"]  # The covariance of the whitened next state with this one.


def filter_states(
    blend: Blend,
    noise: Float[Array, "components outputs outputs"],
    y: Float[Array, "time outputs"],
    u: Float[Array, "time inputs"],
    start: Belief | None = None,
) -> Filtered:
    """Run from `start`, or from the spread of the state in operation. NaN is a gap.

    `noise` holds the lower factor of each component's innovation covariance.
    """
    n, p, floor = blend.order, y.shape[1], epsilon(y) ** 0.7

    def advance(belief: Belief, sample: tuple[Array, Array]) -> tuple[Belief, Filtered]:
        y, u = sample
        seen = ~jnp.isnan(y)
        offsets = _REACH * jnp.concatenate([0 * belief.root[:1], belief.root, -belief.root])
        steps = jax.vmap(blend.step, (0, None))(belief.mean + offsets, u)
        centre = jax.tree.map(lambda x: x[0], steps)
        points = jnp.concatenate([steps.y, steps.x, offsets], 1)
        shocks = blended(centre.weights, noise).T
        shocks = jnp.pad(jnp.concatenate([shocks, shocks @ centre.gain.T], 1), ((0, 0), (0, n)))
        rows = jnp.concatenate([(points[1:] - points[0]) / (math.sqrt(2) * _REACH), shocks])
        # An output that was not measured stands in as unrelated noise.
        kept = jnp.pad(seen, (0, 2 * n), constant_values=True)
        extra = jnp.diag(jnp.where(kept, floor, 1).astype(rows.dtype))
        R = jnp.linalg.qr(jnp.concatenate([rows * kept, extra]), mode="r")
        innovation = whiten(R[:p, :p].T, jnp.where(seen, y - centre.y, 0)[:, None])
        change = jnp.sum(innovation * R[:p, p:], axis=0)
        following = Belief(centre.x + change[:n], R[p : p + n, p : p + n])
        variance = jnp.sum(rows[:, :p] ** 2, axis=0)
        link = R[p : p + n, p + n :]
        return following, Filtered(centre.y, variance, belief.mean + change[n:], following, link)

    unit = identity(blend.gains.mT)
    return lax.scan(advance, start or Belief(0 * unit[0], unit), (y, u))[1]


def smooth(filtered: Filtered) -> Float[Array, "time n"]:
    """The state at each sample, given all of them."""
    gains = lax.linalg.triangular_solve(filtered.following.root, filtered.link, left_side=True)

    def earlier(later: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        x, following, gain = row
        return (x + (later - following) @ gain,) * 2

    rows = filtered.x, filtered.following.mean, gains
    return lax.scan(earlier, filtered.following.mean[-1], rows, reverse=True)[1]
