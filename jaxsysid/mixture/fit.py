"""`fit_mixture`: EM on the windows, alignment, local dynamics, and a choice on held-out data."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..core import checks
from ..core.calls import is_traced, run
from ..core.data import Data, as_data
from ..core.labels import Labels
from ..core.linalg import epsilon
from ..core.model import StateSpace, unlabelled
from ..core.record import Record, pack
from ..core.result import Result, Status, deliver, first_failure, seal
from ..estimators.adequacy import check_windows
from ..estimators.subspace.fit import fit_subspace
from ..windows.reading import windows_of
from .blend import Blend
from .calibration import calibrated
from .candidates import CANDIDATES, EM_RESTARTS, candidates, sample_windows
from .lanes import FOLDS, Lanes, follow, lay_out
from .model import Mixture

_MOST_WINDOWS = 8192  # A longer record is sampled evenly.
_MARGIN = 0.02  # The gain on held-out data that makes a candidate better than the linear model.


class MixtureFit(Result):
    """A mixture's fit: `.model`, `.ok` and `.status`, and the diagnostics below.

    Attributes:
        objectives: What EM maximises, for each window, after each round of its best restart.
        errors: The held-out error of each of the `candidates`, as a share of the outputs' standard
            deviation. It is infinite for one whose simulation diverged.
        chosen: The index of the candidate that became the model.
    """

    objectives: Float[Array, " rounds"]
    errors: Float[Array, " candidates"]
    chosen: Int[Array, ""]

    @property
    def candidates(self) -> tuple[str, ...]:
        """How each candidate started: `"linear"`, `"aligned"` or `"clustered"`."""
        return CANDIDATES

    def _facts(self) -> dict[str, Any]:
        facts = super()._facts()
        if not is_traced(self.chosen) and not self.chosen.ndim:
            facts["chosen"] = f"{int(self.chosen)} ({self.candidates[int(self.chosen)]})"
        return facts


def fit_mixture(
    data: Any, *, components: int, order: int, horizon: int, key: PRNGKeyArray
) -> MixtureFit:
    """Identify a nonlinear `Mixture` of local linear models, as a start for `refine`.

    EM fits a mixture of probabilistic CCA models to the windows. Their states are aligned into one,
    on which gates and local dynamics are regressed. Plainer candidates cluster the state of
    `fit_subspace` instead, and that linear model is a candidate itself. Held-out blocks of the
    record choose. The cost is about
    `O(components (samples order^2 + windows (horizon channels)^2))`, on some 8,000 windows at most.

    Args:
        data: A `Data`, or the outputs alone.
        components: The number of local models. One gives the linear model.
        order: The number of states, at most `(horizon - 1) * outputs`.
        horizon: The length of the past and of the future window. A short one keeps them local.
        key: A JAX random key, for the restarts. The same key gives the same model.

    Example:
        >>> import jax, numpy as np, jaxsysid as sid
        >>> lag = sid.datasets.sample(sid.StateSpace(A=0.8, B=1, C=1, R=1e-4), 500)
        >>> data = sid.Data(np.tanh(lag.y), lag.u)
        >>> fit = sid.fit_mixture(data, components=3, order=1, horizon=3, key=jax.random.key(0))
        >>> fit.model.responsibilities(data).shape
        (500, 3)
    """
    data = as_data(data)
    components, order = checks.count("components", components), checks.count("order", order)
    horizon = checks.count("horizon", horizon, minimum=2)
    key = checks.key(key)
    check_windows(data, order, horizon)
    least = 2 * horizon + 4 * (order + data.n_inputs + 1)
    windows = sum(max(length - 2 * horizon + 1, 0) for length in data.lengths)
    if windows < components * least:
        raise ValueError(_too_many(data, components, least, f"{windows:,}"))
    width = 2 * horizon * (data.n_outputs + data.n_inputs)
    cause, remedy = f"components={components:,}", "Use fewer, or a lower order and horizon."
    checks.limit_side(components * (order + data.n_inputs + data.n_outputs + 1), cause, remedy)
    checks.limit_elements((EM_RESTARTS, components, width, width), cause, remedy)

    linear = fit_subspace(data, order=order, horizon=horizon)
    fit = run(
        _fit_mixture,
        pack(data),
        unlabelled(linear.model),
        linear.code,
        key,
        side=width,
        gaps_in=data,
        components=components,
        horizon=horizon,
        least=least,
    )
    messages = {
        Status.TOO_FEW_SAMPLES: _too_many(data, components, least, "fewer, between its gaps"),
        Status.NO_STABLE_MODEL: "Every candidate diverges on the inputs of the record, the linear "
        "model too. A mixture needs a plant that stays bounded: if it grows, use fit_subspace.",
    }
    return deliver(fit, data, messages.get)


def _too_many(data: Data, components: int, least: int, windows: str) -> str:
    return (
        f"components={components} is too many for {sum(data.lengths):,} samples: each component "
        f"needs {least} windows at this order and horizon, and the record has {windows}. Use fewer "
        "components, or more data."
    )


def _fit_mixture(
    record: Record,
    linear: StateSpace,
    linear_code: Array,
    key: PRNGKeyArray,
    *,
    components: int,
    horizon: int,
    least: int,
) -> MixtureFit:
    windows, channels = windows_of(record, 2 * horizon, enough=(0.7, 10 * components))
    lanes = lay_out(record, channels.mean, channels.scale, horizon)
    sample = sample_windows(windows, channels, max(_MOST_WINDOWS, 4 * components * least))
    blends, clustering = candidates(sample, lanes, linear, channels, key, components, least // 2)

    errors = lax.map(lambda blend: _held_out_error(blend, lanes, horizon), blends)
    nonlinear = jnp.sum(clustering.regimes.shares > 0) > 1
    handicap = jnp.where(nonlinear, _MARGIN * errors + epsilon(errors) ** 0.5, jnp.inf)
    chosen = jnp.argmin(errors + handicap.at[0].set(0))
    blend = jax.tree.map(lambda x: x[chosen], blends)

    offsets, scales = (jnp.split(x, [record.n_outputs]) for x in (channels.mean, channels.scale))
    unset: Any = None
    fields: Any = blend, unset, clustering.regimes, unset, unset, *offsets, *scales
    draft = Mixture(*fields, labels=Labels())
    model = calibrated(draft, blend, lanes, follow(blend, lanes, jnp.int32(1)))
    code = first_failure(
        {
            Status.TOO_FEW_SAMPLES: sample.real.sum() < components * least,
            Status.NO_STABLE_MODEL: jnp.isinf(errors[chosen]),
            Status.COMPONENT_DROPPED: model.dropped.any(),
        }
    )
    code = jnp.where(linear_code > 0, linear_code, code)
    return seal(MixtureFit(model, code, clustering.objectives, errors, chosen))


def _held_out_error(blend: Blend, lanes: Lanes, horizon: int) -> Float[Array, ""]:
    """Of forecasts over a few horizons; with inputs, its geometric mean with a simulation's."""
    counted = lanes.scored & (lanes.fold == FOLDS - 1)[..., None]

    def judge(steps: Array) -> tuple[Array, Array]:
        run = follow(blend, lanes, steps, ahead=True)
        squares = jnp.where(counted, run.errors, 0) ** 2
        error = jnp.sqrt(squares.sum((0, 1)) / jnp.maximum(counted.sum((0, 1)), 1)).mean()
        return error, run.diverges(lanes)

    errors, diverges = lax.map(judge, jnp.array([2 * horizon, 0], jnp.int32))
    error = jnp.sqrt(errors.prod()) if lanes.u.shape[-1] else errors[0]
    return jnp.where(diverges.any(), jnp.inf, error)
