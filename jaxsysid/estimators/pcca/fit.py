"""`fit_pcca`: the canonical correlations of past and future, read as a latent-variable model."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...core import checks
from ...core.calls import run
from ...core.data import Data
from ...core.linalg import symmetric
from ...core.record import Record
from ...core.result import Result, deliver, seal
from ...windows.covariance import Covariance, window_covariance
from ...windows.layout import Layout
from ...windows.moments import Moments
from ...windows.reading import as_source, own_horizon, packed, windows_of
from ...windows.survey import Channels
from ..adequacy import check_windows, explain_windows, window_failure
from ..cca import Canonical, all_correlations, canonical
from .factors import Factors, noise_floor
from .model import PCCA


class PCCAFit(Result):
    """A probabilistic fit: its `.model` is a `PCCA`. It also has `.ok` and `.status`.

    Attributes:
        correlations: All the canonical correlations, descending. The first `order` are `S`.
    """

    _coupling: Float[Array, "future past"]

    @property
    def correlations(self) -> Float[Array, " future"]:
        return run(all_correlations, self._coupling)


def fit_pcca(data: Any, *, order: int, horizon: int | None = None, ridge: float = 0.0) -> PCCAFit:
    """Fit a Gaussian state that explains both the past and the future window, in closed form.

    With `Σff^-1/2 Σfp Σpp^-1/2 = U S V'` cut to `order` pairs, the window likelihood is highest at

        F1 = Σff^1/2 U S^1/2        Psi1 = Σff - F1 F1'
        F2 = Σpp^1/2 V S^1/2        Psi2 = Σpp - F2 F2'

    The moments and the CCA are those of `fit_subspace`, so `F1` is its observability matrix. The
    cost is about `O(samples outputs^2 + (horizon outputs)^3)`.

    Args:
        data: A `Data` without inputs, the outputs alone, or their `Moments`.
        order: The number of states, at most `(horizon - 1) * outputs`.
        horizon: The length of the past and of the future window. Moments bring their own.
        ridge: Added to the variance of each standardised channel, in `Σff` and `Σpp`. The model
            keeps it, as white noise in `Psi1` and `Psi2`.

    Example:
        >>> import numpy as np, jaxsysid as sid
        >>> y = sid.datasets.sample(sid.datasets.random_system(2, 3), 500).y
        >>> fit = sid.fit_pcca(y, order=2, horizon=6)
        >>> state = fit.model.posterior(past=y[-6:])
        >>> np.allclose(state.cov, np.diag(1 - fit.correlations[:2]))
        True
    """
    data = as_source(data, horizon)
    horizon = own_horizon(data, horizon)
    refuse_inputs(data)
    order, horizon = checks.count("order", order), checks.count("horizon", horizon, minimum=2)
    check_windows(data, order, horizon)
    ridge = checks.penalty("ridge", ridge)
    side = 2 * horizon * data.n_outputs
    fit = run(_fit_pcca, packed(data), ridge, side=side, gaps_in=data, order=order, horizon=horizon)
    return deliver(fit, data, lambda status: explain_windows(status, data, horizon))


def refuse_inputs(data: Data | Moments) -> None:
    """Raise if the data has inputs."""
    if data.n_inputs:
        raise ValueError(
            f"data has {data.n_inputs} input(s), but a PCCA describes outputs alone: the coming "
            "inputs would move the future in a way that no state explains. Use fit_subspace and "
            "kalman_smoother for a driven plant, or pass np.hstack([y, u]) to model the inputs as "
            "further outputs."
        )


def _fit_pcca(record: Record | Moments, ridge: Array, *, order: int, horizon: int) -> PCCAFit:
    windows, channels = windows_of(record, 2 * horizon)
    moments = window_covariance(
        windows, channels, np.arange(windows.width), jnp.full(windows.width, ridge)
    )
    return from_covariance(moments, channels, ridge, order)


def from_covariance(moments: Covariance, channels: Channels, ridge: Array, order: int) -> PCCAFit:
    """The closed form, from the covariance of standardised windows in time order."""
    half, outputs = len(moments.lower) // 2, len(channels.mean)
    horizon = half // outputs
    pairs = canonical(moments.lower, half, order, moments.ill_conditioned)
    loadings, noise = (jnp.stack(sides) for sides in closed_form(pairs))

    std, scale = jnp.tile(channels.std, horizon), jnp.tile(channels.scale, horizon)
    floor = noise_floor(noise) * (1 + ridge) + jnp.where(std == 0, ridge, 0)
    noise = noise * jnp.outer(std, std) + jnp.diag(floor * scale**2)
    mean = channels.mean + channels.std * moments.mean.reshape(-1, outputs)
    model = PCCA.of(Factors(std[:, None] * loadings, noise, mean))
    code = window_failure(moments, channels, Layout(horizon, outputs, 0), ridge, order)
    return seal(PCCAFit(model, code, pairs.coupling))


def closed_form(pairs: Canonical) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """`(F2, F1)` and `(Psi2, Psi1)`, in the coordinates of any past and future."""
    F2, F1 = pairs.loadings()
    Psi2 = symmetric(pairs.past @ pairs.past.T - F2 @ F2.T)
    Psi1 = symmetric(pairs.future @ pairs.future.T - F1 @ F1.T)
    return (F2, F1), (Psi2, Psi1)
