"""The horizon and the order, where the caller leaves them open. They fix shapes, so this is eager.

Both come from coarse ladders of compiled programs: a horizon is rounded to a rung, and an order
runs as the first states of the next power of two.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...core.calls import run
from ...core.data import Data, as_list
from ...core.linalg import cholesky, epsilon, identity
from ...core.record import Record
from ...windows.layout import Layout
from ...windows.moments import Moments
from .kernel import Observed, Settings, find_states
from .windows import measure, observe_for_any_ridge

_HORIZONS = np.array([2, 3, 4, 6, 10, 15, 24, 40, 64])
_WINDOWS_PER_COLUMN = 5, 2  # Ample, and just enough.
_MOST_COLUMNS = 1536
_MOST_LAGS = 32


def choose_horizons(data: Data, record: Record, order: int) -> tuple[list[int], Array]:
    """About twice the order of the best ARX fit, if the record allows, and each one's AIC.

    Up to two longer horizons follow, to try if the data has all the states that it can show.
    """
    p, channels = data.n_outputs, data.n_outputs + data.n_inputs
    rungs, tight = _rungs(data)
    lags = min(int(rungs[-1]), _MOST_LAGS)
    aic = run(_arx_criterion, record, side=(lags + 1) * channels, lags=lags)
    # A model of `order` states needs a horizon that shows them all with room to spare.
    shown = math.ceil(order / p)
    wanted = max(2 * _least(aic), 2 * shown + 1, 4)
    horizon = max(int(rungs[np.abs(np.log(rungs / wanted)).argmin()]), shown + 1)
    return [horizon, *tight[tight > horizon][:2].tolist()], aic


def _rungs(data: Data) -> list[Int[np.ndarray, " rungs"]]:
    """The horizons for which the record has ample windows, and just enough."""
    windows = np.maximum(np.array(data.lengths) - 2 * _HORIZONS[:, None] + 1, 0).sum(1)
    # Repeated samples say nothing new, as when a decay has sunk under the sensor's last digit.
    changes = sum((y[1:] != y[:-1]).any(1).sum() for y in map(np.asarray, as_list(data.y)))
    columns = 2 * _HORIZONS * (data.n_outputs + data.n_inputs)
    per_column = np.minimum(windows, changes) / columns * (columns <= _MOST_COLUMNS)
    return [_HORIZONS[: max(np.sum(per_column >= least), 1)] for least in _WINDOWS_PER_COLUMN]


def choose_order(record: Record | Moments, settings: Settings) -> tuple[int, Array, Observed]:
    """The order at which the criterion is least, which may be 0, the criterion, and its windows."""
    k, p, _ = layout = settings.layout
    widest = settings._replace(rank=(k - 1) * p, stable=False)
    criterion, observed = run(_order_criterion, record, side=layout.width, settings=widest)
    return _least(criterion), criterion, observed


def shared_rank(order: int, layout: Layout) -> int:
    """The number of states of the program that serves this order."""
    return min(max(8, 1 << (order - 1).bit_length()), (layout.horizon - 1) * layout.outputs)


def _least(criterion: Array) -> int:
    """Bad data gives NaN throughout, and so 0. The fit that follows says what is wrong with it."""
    return int(np.argmin(np.nan_to_num(np.asarray(criterion), nan=np.inf)))


def _arx_criterion(record: Record, *, lags: int) -> Float[Array, " lags+1"]:
    """AIC per sample, corrected for short records, of `y[t]` on `u[t]` and the samples before."""
    p, c = record.n_outputs, record.n_channels
    place = np.arange((lags + 1) * c).reshape(lags + 1, c)[::-1]
    columns = np.concatenate([place[0, p:], place[1:].ravel(), place[0, :p]])
    moments, _, _ = measure(record, lags + 1, columns)

    # With the newest samples first, the factor's last rows hold what each further lag explains.
    rows = jnp.pad(moments.lower[-p:, c - p :], ((0, 0), (0, c - p))).reshape(p, lags + 1, c)
    residual = lax.cumsum(jnp.einsum("ilc,jlc->lij", rows, rows), reverse=True)
    eps = epsilon(rows)
    floor = (16 * p * eps * residual + eps**1.5) * identity(residual)
    log_determinant = 2 * jnp.log(jnp.linalg.diagonal(cholesky(residual + floor))).sum(1)
    regressors = c * jnp.arange(lags + 1) + c - p + 1
    spare = moments.count - regressors - p - 1
    return jnp.where(spare > 0, log_determinant + 2 * p * regressors / spare, jnp.inf)


def _order_criterion(
    record: Record | Moments, *, settings: Settings
) -> tuple[Float[Array, " rank+1"], Observed]:
    """The information about the future that each order leaves unused, plus a price per state."""
    observed = observe_for_any_ridge(record, settings)
    states = find_states(observed, jnp.zeros_like(observed.moments.count), settings)
    squares = jnp.where(states.active, states.pairs.correlations**2, 0)
    information = -jnp.log(jnp.maximum(1 - squares, epsilon(squares)))
    unused = jnp.pad(lax.cumsum(information, reverse=True), (0, 1))
    price = state_price(observed.moments.count, layout=settings.layout)
    criterion = unused + price * jnp.arange(settings.rank + 1)
    return jnp.where(jnp.isinf(price), jnp.inf, criterion), observed


def state_price(windows: Float[Array, ""], *, layout: Layout) -> Float[Array, ""]:
    """What `-log(1 - correlation^2)` must exceed for a state to count.

    It is the price of its parameters, as in the BIC, plus a margin over the largest correlation
    that windows of this size show by chance. It is infinite if chance alone gives 1.
    """
    k, p, m = layout
    count = jnp.maximum(windows - k * m, 2)
    future, past = k * p / count, k * (p + m) / count
    chance = -jnp.log1p(-((jnp.sqrt(future * (1 - past)) + jnp.sqrt(past * (1 - future))) ** 2))
    price = 1.3 * chance + (p + m / 2) * jnp.log(count) / count
    return jnp.where(future + past < 1, price, jnp.inf)
