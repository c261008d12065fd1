"""`sweep_subspace`: choose the whitening ridge by its multi-step error on held-out samples."""

from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ...core import checks
from ...core.calls import replace, run
from ...core.data import Data, as_data
from ...core.doubling import radius
from ...core.linalg import positive_or_one, safe_sqrt
from ...core.record import Record, pack
from ...core.result import Status, deliver, first_failure, seal
from ...core.routes import is_compiled, on_one_record, require
from ...windows.covariance import window_covariance
from ...windows.gram import Windows
from ...windows.reading import windows_of
from ..adequacy import explain_windows
from ..sweeping import each_ridge, validation_data
from .fit import choose_settings, with_found_method
from .kernel import Observed, Settings, by_method, fit_at
from .result import SubspaceFit
from .states import Halves
from .validation import HeldOut, cut
from .windows import observe_for_any_ridge

_GRID = np.r_[0, np.logspace(-6, 1, 15)]
_FOLDS = 5
# From either on, one held-out fifth ranks the ridges about as well as five.
_AMPLE_SAMPLES, _AMPLE_VALUES = 10_000, 50_000


class SubspaceSweep(SubspaceFit):
    """The fit at the chosen `.ridge`, as a `SubspaceFit`, and one entry for each ridge tried.

    Attributes:
        ridges: The ridges.
        error: The RMS error of forecasts 1 to `steps` ahead on held-out samples, over that of the
            training mean, on standardised outputs. It is infinite where the fit failed.
        radius: The spectral radius of the model that made those forecasts; of several, the largest.
    """

    ridge: Float[Array, ""]
    ridges: Float[Array, " ridges"]
    error: Float[Array, " ridges"]
    radius: Float[Array, " ridges"]


@on_one_record()
def sweep_subspace(
    data: Any,
    *,
    order: int | None = None,
    horizon: int | None = None,
    ridges: Any = None,
    valid: Any = None,
    steps: int = 10,
    method: str = "auto",
    stable: bool | str = "auto",
    feedthrough: bool | None = None,
) -> SubspaceSweep:
    """Fit a subspace model at many ridges, and return the one that forecasts held-out samples best.

    The windows are summed once, or once a fold. Each ridge then costs `O((horizon channels)^3)`,
    and with inputs in an open loop also the pass over the record that fits `B` and `D`.

    Args:
        data: A `Data`, or the outputs alone.
        order: As in `fit_subspace`.
        horizon: As in `fit_subspace`. It is also the history from which each forecast starts.
        ridges: The ridges to try. By default: zero, and two a decade from 1e-6 to 10.
        valid: Held-out data. By default, each fifth of `data` is held out in turn, or of a long
            record just one, and the chosen ridge is then fitted to all of it.
        steps: How far ahead to forecast.
        method: As in `fit_subspace`.
        stable: As in `fit_subspace`.
        feedthrough: As in `fit_subspace`.

    Example:
        >>> import jaxsysid as sid
        >>> plant = sid.datasets.random_system(4, 2, noise=0.5)
        >>> train, valid = sid.datasets.sample(plant, 2400).split(5 / 6)
        >>> options = {"order": 4, "horizon": 10, "steps": 7}
        >>> sweep = sid.sweep_subspace(train, ridges=[0, 0.5, 3], valid=valid, **options)
        >>> bool(sweep.ridge == 0 and sweep.error.max() < 1)
        True
    """
    data = as_data(data)
    ridges = _GRID if ridges is None else checks.penalty("ridges", ridges, ndim=1)
    steps = checks.count("steps", steps)
    valid = None if valid is None else validation_data(valid, data)
    record = pack(data, pad=False)
    settings, choice = choose_settings(data, record, order, horizon, method, stable, feedthrough)
    steps = _steps_that_fit(steps, data, valid, settings.layout.horizon)
    held_out = None if valid is None else pack(valid, pad=False)

    # In stages, so that a rare route in the first or the last does not compile the long one again.
    stage = partial(run, side=settings.layout.width, gaps_in=data)
    whole = choice.observed or stage(observe_for_any_ridge, record, copy=False, settings=settings)
    stage = partial(stage, settings=with_found_method(settings, whole))
    scores = stage(_score_ridges, whole, held_out, ridges, gaps_in=(data, valid), steps=steps)
    sweep = stage(_fit_best, whole, scores)
    sweep = replace(sweep, criterion=choice.criterion, horizon_criterion=choice.aic)
    return deliver(sweep, data, partial(_explain, data=data, settings=settings, steps=steps))


def _steps_that_fit(steps: int, data: Data, valid: Data | None, horizon: int) -> int:
    """No more steps than the held-out samples can show."""
    longest = max((data if valid is None else valid).lengths)
    room = min(longest - horizon, steps if valid is not None else sum(data.lengths) // _FOLDS)
    if room < 1:
        raise ValueError(
            f"There is too little to validate on: a forecast starts from horizon={horizon} samples "
            f"and needs one more to predict, but the longest trial has {longest}. Pass a longer "
            "valid, or a shorter horizon."
        )
    steps = min(steps, room)
    side = (horizon + steps) * (data.n_outputs + data.n_inputs)
    checks.limit_side(side, f"steps={steps:,}", "Validate on fewer steps.")
    return steps


def _explain(status: Status, data: Data, settings: Settings, steps: int) -> str | None:
    horizon = settings.layout.horizon
    message = explain_windows(status, data, horizon)
    if status == Status.TOO_FEW_SAMPLES:
        return (
            f"Either no held-out stretch has {horizon + steps} samples without a gap, so pass a "
            f"longer valid or fewer steps, or too little is left to fit: {message}"
        )
    return message


class _Scores(NamedTuple):
    ridges: Float[Array, " ridges"]
    error: Float[Array, " ridges"]
    radius: Float[Array, " ridges"]
    ok: Bool[Array, ""]  # Whether the ridges are valid, and any could be fitted and judged.


def _score_ridges(
    whole: Observed, valid: Record | None, ridges: Array, *, settings: Settings, steps: int
) -> _Scores:
    layout = k, p, _ = settings.layout
    record, channels = cast(Record, whole.record), whole.channels
    require("gaps", channels.has_gaps)
    fold = record.size // _FOLDS

    def validate(training: Observed, held_out: HeldOut, settings: Settings) -> tuple[Array, ...]:
        def attempt(ridge: Array) -> tuple[Array, Array]:
            fit = fit_at(training, ridge, settings)
            model = jax.tree.map(lambda x: jnp.where(fit.ok, x, 0), fit.model)
            squares = held_out.squares(model, channels, k)
            usable = fit.ok & jnp.isfinite(squares)
            return jnp.where(usable, squares, jnp.inf), jnp.where(fit.ok, radius(model.A), jnp.nan)

        values = layout.width**2 + held_out.windows.size + (record.size if layout.inputs else 0)
        return *each_ridge(attempt, ridges, values), held_out.reference(k, p), held_out.count

    def validate_fold(start: Array | int, settings: Settings) -> tuple[Array, ...]:
        rest = cut(record, start + fold, record.size - fold)
        windows = Windows(rest, channels.mean, 2 * k)
        moments = window_covariance(windows, channels, layout.columns)
        halves = Halves.given_inputs(moments, layout)
        held_out = Windows(cut(record, start - k, fold + k), channels.mean, k + steps)
        training = whole._replace(moments=moments, record=rest, halves=halves)
        return validate(training, HeldOut.of(held_out, channels), settings)

    def errors(method: str) -> tuple[Array, ...]:
        fixed = settings._replace(method=method)
        if valid is not None:
            windows, own = windows_of(valid, k + steps)
            scales = channels._replace(has_gaps=own.has_gaps)
            return validate(whole, HeldOut.of(replace(windows, shift=channels.mean), scales), fixed)
        ample = record.size >= _AMPLE_SAMPLES or record.y.size >= _AMPLE_VALUES
        if ample and fold >= 10 * (k + steps):
            return validate_fold(_fullest_fold(record, k + steps), fixed)
        starts = record.size - fold * jnp.arange(1, _FOLDS + 1, dtype=jnp.int32)
        squares, radii, *totals = lax.map(partial(validate_fold, settings=fixed), starts)
        return squares.sum(0), radii.max(0), *(total.sum() for total in totals)

    squares, radii, reference, count = by_method(
        whole, settings, partial(errors, "cca"), partial(errors, "ssarx")
    )
    usable = jnp.isfinite(squares)
    error = safe_sqrt(jnp.where(usable, squares, 0) / positive_or_one(reference))
    ok = (count > 0) & usable.any() & (ridges >= 0).all()
    return _Scores(ridges, jnp.where(usable, error, jnp.inf), radii, ok)


def _fullest_fold(record: Record, length: int) -> Array | int:
    """The first row of the last fold that has at least half as many whole windows as any."""
    fold = record.size // _FOLDS
    if len(record.ends) == 1 and not is_compiled("gaps"):
        return record.size - fold
    whole = Windows(record, None, length).complete()[::-1][: _FOLDS * fold]
    counts = whole.reshape(_FOLDS, fold).sum(1)
    return (record.size - fold * (1 + jnp.argmax(2 * counts >= counts.max()))).astype(jnp.int32)


def _fit_best(whole: Observed, scores: _Scores, *, settings: Settings) -> SubspaceSweep:
    require("gaps", whole.channels.has_gaps)
    ridges, error, radii, ok = scores
    ridge = ridges[jnp.argmin(error)]
    fit = fit_at(whole, ridge, settings)
    failures = {Status.NEGATIVE_RIDGE: ~(ridges >= 0).all(), Status.TOO_FEW_SAMPLES: ~ok}
    fields = vars(fit) | {"code": jnp.where(fit.ok, first_failure(failures), fit.code)}
    return seal(SubspaceSweep(**fields, ridge=ridge, ridges=ridges, error=error, radius=radii))
