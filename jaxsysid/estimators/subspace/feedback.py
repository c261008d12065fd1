"""The test for feedback: in an open loop, later inputs say nothing about an output's innovation."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.linalg import cholesky, identity, orthonormalise, whiten
from ...core.record import Record
from ...core.routes import rarely
from ...windows.covariance import Covariance, window_covariance
from ...windows.gram import Windows
from ...windows.layout import Layout
from ...windows.survey import Channels
from .states import Root

_SIGMAS = 5.0  # Of significance: chance passes it in under one record of a million.
_LEAST_SHARE = 1e-3  # Of the innovation. Less feedback than this biases little.
_FAINT_INNOVATION = 3e-4  # Of an output's variance. Under it lies more distortion than noise.
_LONG_PAST = 80
_MOST_COLUMNS = 1024


def shows_feedback(
    moments: Covariance,
    layout: Layout,
    record: Record | None,
    channels: Channels,
    feedthrough: bool | None,
) -> Bool[Array, ""]:
    """Whether the outputs drive the inputs. `moments` must have no ridge.

    A past that is too short to hold the state leaves traces of older inputs in the innovation, and
    coloured inputs carry those into the future too. So if there is a record, any sign of feedback
    must show again after a long past.
    """
    moments, record, channels = lax.stop_gradient((moments, record, channels))
    k, p, m = layout
    # With a feedthrough, `u[t]` may explain `y[t]` in an open loop too.
    later = (k - (feedthrough is not False)) * m
    lower = _refactor(moments, np.argsort(layout.columns)[_columns(layout, k)])
    suspect = _explains(lower, later, p, moments.count)
    if feedthrough is None:
        suspect &= ~_reaches_many_outputs_at_once(lower, layout)
    if record is None:
        return suspect
    past = min(_LONG_PAST, min(record.size // 4, _MOST_COLUMNS) // (p + m), record.longest // 4)
    if past <= k:
        return suspect

    def confirm() -> Array:
        windows = Windows(record, channels.mean, past + k)
        columns = _columns(layout, past)
        longer = window_covariance(windows, channels, columns)
        too_few = longer.count < 2 * len(columns)
        return suspect & (too_few | _explains(longer.lower, later, p, longer.count))

    return rarely("feedback", suspect, confirm, lambda: suspect)


def _columns(layout: Layout, past: int) -> Int[np.ndarray, " k"]:
    """The places of `[past samples, future inputs, first future output]` in a window."""
    k, p, m = layout
    place = np.arange((past + k) * (p + m)).reshape(past + k, p + m)
    return np.concatenate([place[:past].ravel(), place[past:, p:].ravel(), place[past, :p]])


def _refactor(moments: Covariance, place: Int[np.ndarray, " k"]) -> Float[Array, "k k"]:
    """The lower factor of these columns of the moments."""
    cov = moments.cov[np.ix_(place, place)] + jnp.diag(moments.ridge[place])
    root = Root(moments.lower[place], cov)
    lower, poor = root.cholesky(0.0)
    return rarely("ill-conditioned", poor, lambda: orthonormalise(root.rows)[0], lambda: lower)


def _reaches_many_outputs_at_once(lower: Float[Array, "k k"], layout: Layout) -> Bool[Array, ""]:
    """Whether `u[t]` explains most of the news in `y[t]`, for far more outputs than inputs.

    A controller could do that for about one output an input, so this is feedthrough, as from a
    shaker to accelerometers. A fit without `D` would lose far more than feedback can cost.
    """
    _, p, m = layout
    news = lower[-p:, layout.past.stop - layout.past.start :] ** 2
    return jnp.sum(news[:, :m].sum(1) > 0.75 * news.sum(1)) > 3 * m


def _explains(lower: Float[Array, "k k"], later: int, outputs: int, count: Array) -> Array:
    """Whether the `later` columns explain more of the last ones than chance, and enough."""
    explained, rest = lower[-outputs:, -outputs - later : -outputs], lower[-outputs:, -outputs:]
    freedom, degrees = jnp.maximum(count - len(lower), 1), later * outputs

    # Wilks' statistic is chi-squared, whose cube root is close to normal.
    ratio = whiten(rest, explained)
    statistic = freedom * jnp.linalg.slogdet(identity(rest) + ratio @ ratio.T)[1]
    variance = 2 / (9 * degrees)
    significant = jnp.cbrt(statistic / degrees) > 1 - variance + _SIGMAS * variance**0.5

    floored = cholesky(rest @ rest.T + _FAINT_INNOVATION * identity(rest))
    share, chance = (jnp.sum(whiten(floored, x) ** 2) for x in (explained, rest))
    return significant & (share - chance * later / freedom > _LEAST_SHARE)
