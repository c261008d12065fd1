"""`sweep_dmd`: choose DMD's ridge by its multi-step error on held-out samples."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...core import checks
from ...core.calls import is_traced, replace, run
from ...core.data import as_data
from ...core.doubling import radius_tolerance
from ...core.linalg import positive_or_one, resolution, safe_sqrt
from ...core.record import Record, pack
from ...core.result import Status, deliver, first_failure, seal
from ...core.routes import rarely
from ...windows.gram import window_sums
from ..growth import stability_costs_too_much
from ..sweeping import each_ridge, validation_data
from .fit import dmd_settings, dmd_side, explain_dmd
from .kernel import Settings, dmd_windows, fit_windows
from .radii import operator_norms, operator_radii
from .result import DMDFit
from .validation import Spectrum, fewer_channels, rollout_squares, rollouts, spectrum

_GRID = 48
_FOLDS = 5
_PREDICTIONS = 2000  # A short record starts roll-outs more densely, to make about this many.


class DMDSweep(DMDFit):
    """The fit at the chosen `.ridge`, as a `DMDFit`, and one entry for each ridge that was tried.

    Attributes:
        ridges: The ridges.
        error: The RMS error of forecasts 1 to `steps` ahead on held-out samples, over that of the
            training mean.
        radius: The spectral radius of the operator that is fitted to all of `data`.
        norm: The Frobenius norm of its `A`.
    """

    ridge: Float[Array, ""]
    ridges: Float[Array, " ridges"]
    error: Float[Array, " ridges"]
    radius: Float[Array, " ridges"]
    norm: Float[Array, " ridges"]


def sweep_dmd(
    data: Any,
    *,
    ridges: Any = None,
    valid: Any = None,
    steps: int = 10,
    max_radius: float = 1.0,
    rank: int | None = None,
    delays: int = 1,
    center: bool = False,
) -> DMDSweep:
    """Fit DMD at many ridges, and return the stable one that forecasts held-out samples best.

    The data is factorised once, or once a fold. Each ridge then costs its roll-outs and its
    spectral radius.

    Args:
        data: A `Data`, or the outputs alone.
        ridges: The ridges to try. By default: zero, and a grid from far under the data's weakest
            direction to a ridge that is sure to be stable.
        valid: Held-out data. By default, each fifth of `data` is held out in turn.
        steps: How far ahead to forecast.
        max_radius: The largest spectral radius to accept. A record that really grows is refused
            rather than bent to fit: pass `float("inf")` for it.
        rank: As in `fit_dmd`.
        delays: As in `fit_dmd`.
        center: As in `fit_dmd`.

    Example:
        >>> import jaxsysid as sid
        >>> plant = sid.datasets.random_system(6, outputs=100)
        >>> sweep = sid.sweep_dmd(sid.datasets.sample(plant, 120))
        >>> bool(sweep.ridge > 0 and sid.spectral_radius(sweep.model) < 1)
        True
    """
    data = as_data(data)
    settings = dmd_settings(data, rank, delays, center)
    held_out = data if valid is None else validation_data(valid, data)
    if max(held_out.lengths) <= settings.delays:
        raise ValueError(f"valid needs more than delays={settings.delays} samples. Pass more.")
    steps = min(checks.count("steps", steps), max(held_out.lengths))
    max_radius = _radius_cap(max_radius)
    if ridges is not None:
        ridges = checks.penalty("ridges", ridges, ndim=1)
    sweep = run(
        _sweep,
        pack(data, pad=False),
        None if valid is None else pack(held_out, pad=False),
        ridges,
        max_radius,
        side=dmd_side(data, settings),
        gaps_in=(data, held_out),
        settings=settings,
        steps=steps,
    )
    return deliver(sweep, data, lambda status: _explain(status, sweep, max_radius, settings))


def _radius_cap(value: Any) -> Any:
    value = checks.real_array("max_radius", value)
    if value.ndim or not (is_traced(value) or value > 0):
        raise ValueError(f"max_radius={value} must be one positive number, or inf for no cap.")
    return value if is_traced(value) else np.asarray(value, np.float64)


def _explain(status: Status, sweep: DMDSweep, cap: float, settings: Settings) -> str | None:
    if status == Status.RECORD_GROWS:
        best = np.argmin(np.asarray(sweep.error))
        return (
            f"The record grows: the model that forecasts it best has radius "
            f"{sweep.radius[best]:.5g}, and every one within max_radius={cap:g} is much worse. "
            "Pass max_radius=inf, as float('inf'), to keep the growing model."
        )
    if status == Status.NO_STABLE_MODEL:
        return (
            f"No ridge gives a spectral radius within max_radius={cap:g}; the least is "
            f"{np.min(sweep.radius):.5g}. Add larger ridges, leave them at their default, or pass "
            "max_radius=inf if the record grows."
        )
    if status == Status.TOO_FEW_SAMPLES:
        return f"There is too little to validate on. {explain_dmd(status, settings)}"
    return None


def _sweep(
    record: Record,
    valid: Record | None,
    ridges: Array | None,
    max_radius: Array,
    *,
    settings: Settings,
    steps: int,
) -> DMDSweep:
    p, delays = record.n_outputs, settings.delays
    original, channels = dmd_windows(record, settings)
    # The third "record" carries the training mean into whatever coordinates the others get.
    mean = Record(channels.mean[None, :p], channels.mean[None, p:], jnp.ones(1, jnp.int32), 1)
    all_windows = [original, *(replace(original, record=r) for r in (valid, mean) if r is not None)]
    if p > sum(windows.record.size for windows in all_windows):
        all_windows = fewer_channels(all_windows)
    windows, held_out = all_windows[0], all_windows[-2]
    baseline = all_windows[-1].samples(jnp.array(0))[: windows.record.n_outputs]

    sums = window_sums(windows, channels.has_gaps)
    whole = spectrum(windows, sums, settings.rank)
    grid = _default_grid(whole, delays, max_radius) if ridges is None else ridges
    stride = min(steps, -(-held_out.record.size * steps // _PREDICTIONS))

    def validate(fitted: Spectrum, start: Array | int, length: int) -> tuple[Array, Array, Array]:
        first = start + jnp.arange(0, length, stride)
        runs = rollouts(held_out, first, jnp.asarray(start + length), steps)
        size = len(first) * delays * len(fitted.cross) + fitted.V.size
        squares = each_ridge(lambda ridge: rollout_squares(fitted, ridge, runs), grid, size)
        if fitted.L is not None:
            squares += runs.squares(runs.targets - runs.targets @ fitted.L @ fitted.L.T)
        return squares, runs.squares(runs.targets - baseline), runs.counted.sum()

    def validate_fold(start: Array) -> tuple[Array, Array, Array]:
        rows = jnp.arange(record.size)
        training = replace(windows, allowed=(rows + delays < start) | (rows >= start + fold))
        return validate(
            spectrum(training, window_sums(training, channels.has_gaps), settings.rank), start, fold
        )

    if valid is None:
        fold = -(-record.size // _FOLDS)
        folds = lax.map(validate_fold, jnp.arange(0, record.size, fold))
        squares, reference, predictions = (x.sum(0) for x in folds)
    else:
        squares, reference, predictions = validate(whole, delays, valid.size - delays)
    error = safe_sqrt(jnp.where(jnp.isnan(squares), jnp.inf, squares) / positive_or_one(reference))
    radii = operator_radii(whole, grid, delays, max_radius)
    norms = operator_norms(whole, grid, delays, p)

    stable = radii <= max_radius * (1 + radius_tolerance(radii))
    chosen = jnp.argmin(jnp.where(stable, jnp.minimum(error, jnp.finfo(error.dtype).max), jnp.inf))
    cost = error[chosen] / (error.min() + resolution(error) ** 0.6)
    grows = rarely(
        "unstable",
        (cost > 1) & (radii[error.argmin()] > 1),
        lambda: (radii[error.argmin()] > 1) & stability_costs_too_much(cost, record),
        lambda: jnp.array(False),
    )
    fit = fit_windows(
        original, channels, grid[chosen], settings, sums if windows is original else None
    )
    code = first_failure(
        {
            Status.NEGATIVE_RIDGE: ~(grid >= 0).all(),
            Status.TOO_FEW_SAMPLES: predictions == 0,
            Status.NO_STABLE_MODEL: ~stable.any(),
            Status.RECORD_GROWS: grows,
        }
    )
    code = jnp.where(fit.ok, code, fit.code)
    return seal(
        DMDSweep(fit.model, code, fit._gains, delays, grid[chosen], grid, error, radii, norms)
    )


def _default_grid(whole: Spectrum, delays: int, max_radius: Array) -> Float[Array, " ridges"]:
    # The operator's norm is at most |X1| / (2 sqrt(ridge)), so the last ridge is within the cap.
    top = positive_or_one(delays * whole.target_squares) / jnp.minimum(max_radius, 1) ** (
        2 * delays
    )
    present = whole.squares > (1e3 * resolution(top)) ** 2 * whole.squares[0]
    bottom = 1e-4 * jnp.min(jnp.where(present, whole.squares, top))
    grid = bottom * (top / bottom) ** jnp.linspace(0, 1, _GRID - 1, dtype=top.dtype)
    return jnp.pad(grid, (1, 0))
