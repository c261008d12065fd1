"""`fit_subspace`: a state-space model from the canonical correlations of past and future."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core import checks
from ..core.calls import run
from ..core.data import Data, as_data
from ..core.linalg import epsilon, resolution, unwhiten_map
from ..core.record import Record, pack
from ..core.result import Result, Status, deliver, first_failure, seal
from ..windows.covariance import Covariance, window_covariance
from ..windows.gram import Windows
from ..windows.imputation import with_enough_windows
from ..windows.survey import Channels, survey
from .cca import canonical
from .input_response import fit_response
from .realisation import Equations, Layout, assemble, residual_map, shift_invariance, stabilise


class SubspaceFit(Result):
    """A subspace fit: `.model`, `.ok` and `.status`, and the diagnostics below.

    Attributes:
        observability: `[C; C A; ...]` over the horizon, as the data gave it.
        correlations: All the canonical correlations, descending. They drop after the true order.
        predictor: The regression of the future outputs `[y(t); y(t+1); ...]` on the past
            `[y(t-1); y(t-2); ...; u(t-1); u(t-2); ...]`, about their means.
    """

    observability: Float[Array, "future n"]
    _coupling: Float[Array, "future past"]
    _past: Float[Array, "past past"]
    _future: Float[Array, "future future"]

    @property
    def correlations(self) -> Float[Array, " future"]:
        return run(_correlations, self._coupling)

    @property
    def predictor(self) -> Float[Array, "future past"]:
        p, m = self.model.n_outputs, self.model.n_inputs
        return run(_predictor, self._coupling, self._past, self._future, outputs=p, inputs=m)


def _correlations(coupling: Array) -> Array:
    return jnp.minimum(jnp.linalg.svd(coupling, compute_uv=False), 1)


def _predictor(coupling: Array, past: Array, future: Array, *, outputs: int, inputs: int) -> Array:
    place = np.arange(past.shape[-1]).reshape(-1, outputs + inputs)[::-1]
    newest_first = np.concatenate([place[:, :outputs].ravel(), place[:, outputs:].ravel()])
    return unwhiten_map(future @ coupling, past)[..., newest_first]


def fit_subspace(
    data: Any,
    *,
    order: int,
    horizon: int,
    ridge: float = 0.0,
    method: str = "auto",
    stable: bool | str = "auto",
    feedthrough: bool | None = None,
) -> SubspaceFit:
    """Identify a `StateSpace`, with its noise model, by canonical correlation analysis.

    The state is the combination of the last `horizon` samples that correlates most with the next
    `horizon` outputs. `A` and `C` follow from its observability matrix, `B` and `D` from the
    simulation error, and `Q`, `R` and `S` from the residuals. The cost is about
    `O(samples channels^2 + (horizon channels)^3)`.

    Args:
        data: A `Data`, or the outputs alone.
        order: The number of states, at most `(horizon - 1) * outputs`.
        horizon: The length of the past and of the future window.
        ridge: Added to the variance of each standardised channel in the whitening. At 0 this is
            plain CCA; at about 1 it favours strong modes, which suits filtered vibration records.
        method: `"cca"`, which is what `"auto"` means. It assumes an open loop.
        stable: `True` mirrors poles outside the unit circle to the inside, `False` leaves them,
            and `"auto"` mirrors them unless the record itself grows.
        feedthrough: Whether to fit `D`, as is the default.

    Example:
        >>> import jaxsysid as sid
        >>> data = sid.datasets.sample(sid.datasets.random_system(4, 2, 1), 3000)
        >>> train, test = data.split(2 / 3)
        >>> fit = sid.fit_subspace(train, order=4, horizon=10)
        >>> bool(sid.score(fit.model, test).min() > 80)
        True
    """
    data = as_data(data)
    order, horizon = checks.count("order", order), checks.count("horizon", horizon, minimum=2)
    checks.choice("method", method, ("auto", "cca"))
    check_windows(data, order, horizon)
    fit = run(
        _fit_subspace,
        pack(data),
        checks.penalty("ridge", ridge),
        side=2 * horizon * (data.n_outputs + data.n_inputs),
        order=order,
        horizon=horizon,
        stable=checks.choice("stable", stable, ("auto", True, False)),
        feedthrough=checks.choice("feedthrough", feedthrough, (None, True, False)) is not False,
    )
    return deliver(fit, data, lambda status: explain_windows(status, data, horizon))


def check_windows(data: Data, order: int, horizon: int) -> None:
    """Refuse an order and a horizon that the shape of the data rules out."""
    p, samples = data.n_outputs, max(data.lengths)
    if samples < 2 * horizon:
        where = "y has" if len(data.lengths) == 1 else "the longest trial has"
        raise ValueError(
            f"horizon={horizon} needs at least {2 * horizon} consecutive samples, but {where} "
            f"{samples} samples of {p} channels. {_shorter_or_transposed(data)}"
        )
    if order > (horizon - 1) * p:
        raise ValueError(
            f"order={order} is too large for horizon={horizon}, which can show at most "
            f"{(horizon - 1) * p} states of {p} output(s). Lower the order, or raise the horizon "
            f"to at least {-(-order // p) + 1}."
        )
    checks.limit_side(
        2 * horizon * (p + data.n_inputs),
        f"horizon={horizon} on {samples:,} samples of {p + data.n_inputs:,} channels",
        _shorter_or_transposed(data) + " For very many channels, use fit_dmd.",
    )


def _shorter_or_transposed(data: Data) -> str:
    if data.n_outputs > max(data.lengths):
        return "Arrays are (time, channel): pass y.T if time runs along the columns."
    return "Choose a shorter horizon."


def explain_windows(status: Status, data: Data, horizon: int) -> str | None:
    """The message for a failure that only the values could reveal."""
    if status == Status.TOO_FEW_SAMPLES:
        return (
            f"y has too few samples for horizon={horizon}: its {sum(data.lengths)} samples, less "
            f"any gaps, give no more windows than a window has values "
            f"({2 * horizon * (data.n_outputs + data.n_inputs)}), so any past would predict its "
            f"future exactly. {_shorter_or_transposed(data)} More data or a ridge also helps."
        )
    if status == Status.WEAK_INPUT:
        return (
            "u excites the plant too little: one of its channels is constant, or has too few "
            f"frequencies (one sine, say) for horizon={horizon}. Record with a richer input, such "
            "as noise, a PRBS or a chirp, or leave that channel out, or choose a shorter horizon."
        )
    return None


def _fit_subspace(
    record: Record, ridge: Array, *, order: int, horizon: int, stable: bool | str, feedthrough: bool
) -> SubspaceFit:
    layout = k, p, m = Layout(horizon, record.n_outputs, record.n_inputs)
    channels = survey(record)
    windows = Windows(record, channels.mean, 2 * k)
    windows = with_enough_windows(windows, channels, share=0.7, count=10 * windows.width)
    record = windows.record
    # The future inputs are regressed out in full, so they get no ridge.
    whitened = np.arange(windows.width) >= layout.past.start
    moments = window_covariance(windows, channels, layout.columns, ridge * whitened)
    given_inputs = moments.lower[k * m :, k * m :]
    pairs = canonical(given_inputs, k * (p + m), order, moments.ill_conditioned)

    O = pairs.future @ pairs.U * jnp.sqrt(pairs.correlations)
    state_map = unwhiten_map((pairs.V * jnp.sqrt(pairs.correlations)).T, pairs.past)
    C = O[:p]
    A, run_length = stabilise(shift_invariance(O, p), C, record, channels, stable)
    if m:
        B, D, _ = fit_response(A, C, record, channels, run_length, feedthrough)
        equations = Equations(A, B[:, :m], C, D[:, :m], B[:, m], D[:, m])
    else:
        equations = Equations(A, A[:, :0], C, C[:, :0], A[0], C[:, 0])
        constants = residual_map(equations, state_map, layout) @ moments.mean
        equations = equations._replace(drift=constants[:order], level=constants[order:])

    y_unit = jnp.tile(channels.std[:p], k)[:, None]
    return seal(
        SubspaceFit(
            model=assemble(equations, O, state_map, moments, channels, layout),
            code=window_failure(moments, channels, layout, ridge, order),
            observability=y_unit * O,
            _coupling=pairs.coupling,
            _past=jnp.tile(channels.scale, k)[:, None] * pairs.past,
            _future=y_unit * pairs.future,
        )
    )


def window_failure(
    moments: Covariance, channels: Channels, layout: Layout, ridge: Array, order: int
) -> Array:
    """The status of a fit to these windows."""
    pivots = jnp.diag(moments.lower)
    rank = jnp.sum((pivots > resolution(pivots) ** 0.6) & (moments.ridge == 0))
    return first_failure(
        {
            Status.BAD_DATA: channels.unusable,
            Status.NEGATIVE_RIDGE: ~(ridge >= 0),
            Status.IMPRECISE: channels.imprecise,
            Status.TOO_FEW_SAMPLES: moments.count <= jnp.maximum(rank, order) + 1,
            Status.WEAK_INPUT: layout.inputs > 0 and _excites_too_little(moments.cov, layout),
        }
    )


def _excites_too_little(cov: Array, layout: Layout) -> Bool[Array, ""]:
    """Count the significant eigenvalues of each input's windows: a sine has two.

    A band-limited input has tiny ones too, but they fade gradually. With a few sines they end
    abruptly, and if that happens within one horizon, the future inputs explain the whole past.
    """
    k, p, m = layout
    place = np.argsort(layout.columns).reshape(2 * k, p + m)[:, p:].T
    own = jax.vmap(lambda i: lax.stop_gradient(cov)[i[:, None], i])(place)
    values = jnp.linalg.eigvalsh(own)[:, ::-1]
    faint = max(1e-8, 16 * epsilon(cov)) * values[:, :1]
    abrupt = (values[:, 1 : k + 1] <= 1e-8 * values[:, :k]) & (values[:, :k] > 1e5 * faint)
    return jnp.any(values[:, 2:3] <= faint) | abrupt.any()
