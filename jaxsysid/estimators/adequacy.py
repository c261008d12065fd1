"""Whether a record's windows can support a fit, and what to say if they cannot."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from ..core import checks
from ..core.data import Data
from ..core.linalg import cholesky, epsilon, identity, resolution
from ..core.result import Status, first_failure
from ..core.routes import rarely
from ..windows.covariance import Covariance
from ..windows.layout import Layout
from ..windows.moments import Moments
from ..windows.survey import Channels


def check_windows(data: Data | Moments, order: int, horizon: int) -> None:
    """Refuse an order and a horizon that the shape of the data rules out."""
    p, samples = data.n_outputs, max(data.lengths)
    if samples < 2 * horizon:
        where = "y has" if len(data.lengths) == 1 else "the longest trial has"
        raise ValueError(
            f"horizon={horizon} needs at least {2 * horizon} consecutive samples, but {where} "
            f"{samples} samples of {p} channels. {shorter_or_transposed(data)}"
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
        shorter_or_transposed(data) + " For very many channels, use fit_dmd.",
    )


def shorter_or_transposed(data: Data | Moments) -> str:
    if data.n_outputs > max(data.lengths):
        return "Arrays are (time, channel): pass y.T if time runs along the columns."
    if isinstance(data, Moments) and data.forgetting is not None:
        return "Forgetting leaves only that many: choose a factor nearer 1, or a shorter horizon."
    return "Choose a shorter horizon."


def explain_windows(status: Status, data: Data | Moments, horizon: int) -> str | None:
    """The message for a failure that only the values could reveal."""
    if status == Status.TOO_FEW_SAMPLES and _is_sampled_slowly(data):
        return (
            "No output is ever measured at two successive samples, so nothing shows how it moves "
            "in one. Keep only the rows of the outputs' own rate, or use identify."
        )
    if status == Status.TOO_FEW_SAMPLES:
        return (
            f"y has too few samples for horizon={horizon}: its {sum(data.lengths)} samples, less "
            f"any gaps, give no more windows than a window has values "
            f"({2 * horizon * (data.n_outputs + data.n_inputs)}), so any past would predict its "
            f"future exactly. {shorter_or_transposed(data)} More data or a ridge also helps."
        )
    if status == Status.WEAK_INPUT:
        return (
            "u excites the plant too little: one of its channels is constant, or has too few "
            f"frequencies (one sine, say) for horizon={horizon}, or is nothing but feedback. "
            "Record with a richer input or reference, such as noise, a PRBS or a chirp, or leave "
            "that channel out, or choose a shorter horizon."
        )
    return None


def _is_sampled_slowly(data: Data | Moments) -> bool:
    return isinstance(data, Data) and all(
        np.isnan(np.diff(y, axis=0)).all() for y, _ in data.trials
    )


def window_failure(
    moments: Covariance, channels: Channels, layout: Layout, ridge: Array, order: Array | int
) -> Array:
    """The status of a fit to these windows."""
    pivots = jnp.diag(moments.lower)
    rank = jnp.sum((pivots > resolution(pivots) ** 0.6) & (moments.ridge == 0))
    return first_failure(
        {
            **channels.failures(ridge),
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
    share = max(1e-8, 16 * epsilon(cov))

    def count() -> Array:
        values = jnp.linalg.eigvalsh(own)[:, ::-1]
        faint = share * values[:, :1]
        abrupt = (values[:, 1 : k + 1] <= 1e-8 * values[:, :k]) & (values[:, :k] > 1e5 * faint)
        return jnp.any(values[:, 2:3] <= faint) | abrupt.any()

    # A Cholesky factor shows far sooner that no eigenvalue is faint.
    shift = share * jnp.trace(own, axis1=1, axis2=2)[:, None, None] * identity(own)
    return rarely(
        "ill-conditioned", jnp.isnan(cholesky(own - shift)).any(), count, lambda: jnp.array(False)
    )
