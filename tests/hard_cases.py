"""Awkward records from known plants, and a verdict on what an estimator makes of each."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxsysid as sid

KINDS = (
    *("plain", "short", "noise-free", "stiff", "nearly unstable", "growing"),
    *("collinear", "quantised", "gaps", "wild scales", "outliers"),
)
CHANNELS = (3, 0), (3, 2), (1, 0), (1, 1)
ORDER, HORIZON, SAMPLES, SHORT, TEST_SAMPLES = 4, 6, 640, 96, 256
HISTORY = 32
TARGETS = np.arange(HISTORY, TEST_SAMPLES, 3)  # Each is predicted from the HISTORY before it.


class Case(NamedTuple):
    kind: str
    train: sid.Data
    test: sid.Data  # From the same plant and sensors, without gaps or outliers.


def _plant(kind, outputs, inputs, rng):
    radius = {
        "nearly unstable": 1 - 10 ** rng.uniform(-6, -2.5),
        "growing": rng.uniform(1.005, 1.02),
    }.get(kind, rng.uniform(0.7, 0.98))
    plant = sid.datasets.random_system(
        ORDER, outputs, inputs, radius=radius, seed=int(rng.integers(2**31))
    )
    A = plant.A
    if kind == "stiff":
        A = np.diag(np.exp(-np.logspace(rng.uniform(-4, -2), rng.uniform(0, 1), ORDER)))
    return A, plant.B, plant.C, plant.D


def _run(plant, noise, samples, rng):
    A, B, C, D = plant
    u, x = rng.standard_normal((samples, B.shape[1])), [3 * rng.standard_normal(ORDER)]
    for drive in u[:-1] @ B.T + noise * rng.standard_normal((samples - 1, ORDER)):
        x.append(A @ x[-1] + drive)
    return np.array(x) @ C.T + u @ D.T + noise * rng.standard_normal((samples, len(C))), u


def case(seed):
    """The kinds take turns, and then the numbers of channels."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    p, m = CHANNELS[seed // len(KINDS) % len(CHANNELS)]
    plant = _plant(kind, p, m, rng)
    noise = 0 if kind == "noise-free" else 10 ** rng.uniform(-3, 0)
    samples = SHORT if kind == "short" else SAMPLES
    (y, u), (y_test, u_test) = (_run(plant, noise, n, rng) for n in (samples, TEST_SAMPLES))
    if kind == "collinear":
        mixing = np.eye(p)
        mixing[:, -1] = np.r_[rng.standard_normal(p - 1), (p == 1) + rng.choice([0, 1e-9, 1e-5])]
        y, y_test = y @ mixing, y_test @ mixing
    elif kind == "quantised":
        step = y.std(0) * 10 ** rng.uniform(-2, 0)
        y, y_test = (np.round(x / step) * step for x in (y, y_test))
    elif kind == "wild scales":
        y_unit, u_unit = (10 ** rng.uniform(-8, 8, n) for n in (p, m))
        level = rng.choice([0, 1e3, 1e6], p)
        y, y_test = (y + level) * y_unit, (y_test + level) * y_unit
        u, u_test = u * u_unit, u_test * u_unit
    elif kind == "outliers":
        y = y + (rng.random(y.shape) < 0.005) * 10 * y.std(0) * rng.standard_normal(y.shape)
    elif kind == "gaps":
        runs = rng.choice([1, 8])
        y[np.repeat(rng.random((samples // runs, p)) < rng.uniform(0.02, 0.4), runs, 0)] = np.nan
    return Case(kind, sid.Data(y, u if m else None), sid.Data(y_test, u_test if m else None))


def autoregression_error(train, test, lags):
    """The one-step error of dense least squares on the last few samples, over the std."""
    p, (known, unseen) = train.n_outputs, (np.hstack(data.trials[0]) for data in (train, test))
    mean, std = np.nanmean(known, 0), np.nanstd(known, 0) + 1e-300

    def regression(z):
        rows = sliding_window_view((z - mean) / std, lags + 1, axis=0)
        whole = np.isfinite(rows).all((1, 2))
        rows = rows[whole] if whole.sum() > 3 * rows[0].size else np.nan_to_num(rows)
        constant = np.full(len(rows), lags > 1)  # DMD has none, beyond the means.
        return np.c_[rows[..., :-1].reshape(len(rows), -1), constant], rows[:, :p, -1]

    coefficients = np.linalg.lstsq(*regression(known), rcond=1e-10)[0]
    past, y = (x[TARGETS - lags] for x in regression(unseen))
    return _relative((y - past @ coefficients) * std[:p], test)


def model_error(model, test):
    """The same for a model's forecasts. It is NaN if their bands are not finite."""
    y, u = test.trials[0]
    before = [slice(t - HISTORY, t) for t in TARGETS]
    history = sid.Data([y[rows] for rows in before], [u[rows] for rows in before])
    ahead = sid.forecast(model, history, 1, u=list(u[TARGETS, None]))
    errors = y[TARGETS] - np.concatenate(ahead.mean)
    return _relative(errors, test) if np.isfinite(ahead.std).all() else np.nan


def _relative(errors, test):
    return np.mean(np.sqrt(np.mean(errors**2, 0)) / (test.y.std(0) + 1e-300))


def _refined(data):
    return sid.refine(sid.fit_subspace(data, order=ORDER, horizon=HORIZON).model, data)


def _streamed(data):
    first, rest = data.split(0.4)
    return sid.fit_subspace(sid.moments(first, horizon=HORIZON).update(rest), order=ORDER)


# Each with the number of lags of the autoregression that it must come near.
ESTIMATORS = {
    "fit_dmd": (lambda data: sid.fit_dmd(data, center=True), 1),
    "sweep_dmd": (lambda data: sid.sweep_dmd(data, center=True), 1),
    "fit_subspace": (lambda data: sid.fit_subspace(data, order=ORDER, horizon=HORIZON), 4),
    "fit_subspace, automatic": (sid.fit_subspace, 4),
    "sweep_subspace": (lambda data: sid.sweep_subspace(data, order=ORDER, horizon=HORIZON), 4),
    "moments": (_streamed, 4),
    "fit_pcca": (lambda data: sid.fit_pcca(data, order=ORDER, horizon=HORIZON), 4),
    "refine": (_refined, 4),
    "identify": (lambda data: sid.identify(data, steps=1), 4),
}


def verdict(name, case):
    """`"right"`, `"refused"` or `"wrong"`, and the reason. Any other exception is a fault too."""
    estimator, lags = ESTIMATORS[name]
    try:
        model = estimator(case.train).model
    except ValueError as refusal:
        # A refusal of ours has a cause and a remedy, so at least two sentences.
        if type(refusal) is not ValueError or ". " not in str(refusal):
            raise
        return "refused", str(refusal)
    ours, dense = model_error(model, case.test), autoregression_error(case.train, case.test, lags)
    right = ours <= 2 * dense + 0.1
    return "right" if right else "wrong", f"error {ours:.3g}, and {dense:.3g} by least squares"
