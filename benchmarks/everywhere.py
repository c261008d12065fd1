"""Each public function through each interface, on a small, a large and some odd records.

The ratio is the peer's time over ours from NumPy arrays. Name words to run only the rows that hold
them all, and `jit` to fill that column too, which compiles for long.
"""

import logging
import os
import sys
from functools import cache, partial

os.environ["TQDM_DISABLE"] = "1"

import jax
import numpy as np
import pandas as pd
from fits import pyoma
from harness import best_of_threads, milliseconds, once, warm
from inference import statsmodels
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, signal

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

# Samples, outputs, order, horizon.
SIZES = {"small": (700, 3, 4, 8), "large": (60_000, 12, 14, 16)}
ODD = {
    "one channel": (30_000, 1, 6, 20),
    "28 outputs": (8500, 28, 20, 10),
    "horizon 100": (30_000, 4, 12, 100),
    "order 60": (30_000, 10, 60, 15),
    "500 trials": (40_000, 4, 6, 8),
    "20% gaps": (20_000, 4, 6, 8),
}
ON_ODD_RECORDS = "fit_dmd", "fit_subspace", "forecast", "kalman_smoother"


@cache
def problem(size):
    samples, outputs, order, horizon = (SIZES | ODD)[size]
    model = random_system(order, outputs, noise=0.4, seed=7)
    y, rng = sample(model, samples, seed=7).y, np.random.default_rng(7)
    if size == "20% gaps":
        y[rng.random(y.shape) < 0.2] = np.nan
    if size == "500 trials":
        y = np.split(y, np.cumsum(rng.integers(40, 110, 500)))[:-1]
    return model, y, {"order": order, "horizon": horizon}


def trials(y):
    return y if isinstance(y, list) else [y]


def window_covariance(y, length):
    """Of the windows of each trial, with any gaps interpolated."""
    filled = [pd.DataFrame(x).interpolate().bfill().values if np.isnan(x).any() else x for x in y]
    rows = [sliding_window_view(x, length, 0).mT.reshape(len(x) - length + 1, -1) for x in filled]
    return np.cov(np.concatenate(rows).T)


def canonical_pairs(cov, split):
    a, b = linalg.cholesky(cov[:split, :split]), linalg.cholesky(cov[split:, split:])
    white = linalg.solve_triangular(a, cov[:split, split:], trans="T")
    return linalg.svd(linalg.solve_triangular(b, white.T, trans="T"))


def dmd_formula(y):
    before, after = (np.concatenate([x[rows] for x in y]) for rows in (np.s_[:-1], np.s_[1:]))
    if np.isnan(before).any():
        whole = ~np.isnan(before + after).any(1)
        before, after = before[whole], after[whole]
    return np.linalg.solve(before.T @ before, before.T @ after)


def fits(y, shape):
    """By name: ours, as a function of the record; the peer's name; and the peer."""
    k, p = shape["horizon"], trials(y)[0].shape[1]
    dense = "NumPy", lambda: canonical_pairs(window_covariance(trials(y), 2 * k), k * p)
    plain = not isinstance(y, list) and not np.isnan(y).any()
    peer = ("pyOMA2", partial(pyoma, y, k, shape["order"], "cov_R")) if plain else dense
    return {
        "fit_dmd": (sid.fit_dmd, "NumPy", partial(dmd_formula, trials(y))),
        "fit_subspace": (partial(sid.fit_subspace, **shape), *peer),
        "fit_pcca": (partial(sid.fit_pcca, **shape), *dense),
        "moments": (
            partial(sid.moments, horizon=k),
            "NumPy",
            partial(window_covariance, trials(y), 2 * k),
        ),
    }


def uses(model, y):
    peers = [statsmodels(model, x) for x in trials(y)]

    def kalman(ours, method, **options):
        def theirs():
            return [getattr(peer, method)() for peer in peers]

        return partial(ours, model, **options), "statsmodels", theirs

    return {
        "forecast": kalman(sid.forecast, "loglike", steps=20),
        "score": kalman(sid.score, "filter"),
        "check_residuals": kalman(sid.check_residuals, "filter"),
        "log_likelihood": kalman(sid.log_likelihood, "loglike"),
        "kalman_filter": kalman(sid.kalman_filter, "filter"),
        "kalman_smoother": kalman(sid.kalman_smoother, "smooth"),
    }


def blocks(free, y):
    """These take no record with gaps or trials. The record serves as an input, or as a table."""
    model = sid.StateSpace(A=free.A, B=free.C.T, C=free.C)
    system, frequencies = (model.A, model.B, model.C, model.D, 1), np.linspace(0, 0.5, 500)
    circle = np.exp(2j * np.pi * frequencies)[:, None, None] * np.eye(model.order)

    def backwards():
        P = linalg.solve_discrete_lyapunov(free.A, free.Q)
        G, inverse = free.A @ P @ free.C.T, np.linalg.inv(P)
        return G.T, inverse - free.A.T @ inverse @ free.A, free.C.T - free.A.T @ inverse @ G

    def of_model(function, model, *args):
        return lambda _: function(model, *args)

    return {
        "simulate": (partial(sid.simulate, model), "SciPy", partial(signal.dlsim, system, y)),
        "cca": (
            lambda y: sid.cca(y[:-1], y[1:], rank=1),
            "NumPy",
            lambda: canonical_pairs(np.cov(y[:-1].T, y[1:].T), y.shape[1]),
        ),
        "step_response": (
            of_model(sid.step_response, model, 200),
            "SciPy",
            partial(signal.dstep, system, n=200),
        ),
        "frequency_response": (
            of_model(sid.frequency_response, model, frequencies),
            "NumPy",
            lambda: model.C @ np.linalg.solve(circle - model.A, model.B),
        ),
        "backward_model": (of_model(sid.backward_model, free), "SciPy", backwards),
        "modes": (of_model(sid.modes, model), "NumPy", partial(np.linalg.eig, model.A)),
        "spectral_radius": (
            of_model(sid.spectral_radius, model.A),
            "NumPy",
            partial(np.linalg.eigvals, model.A),
        ),
    }


def row(name, size, ours, peer_name, peer, y, with_jit):
    first = once(partial(ours, y))[0]
    calls = [partial(ours, y)]
    if size in SIZES and name in READ_A_RECORD:
        on_device = jax.device_put(y)
        calls += [partial(ours, on_device), partial(ours, pd.DataFrame(y))]
        calls += [partial(jax.jit(ours), on_device)] * with_jit
    times = [warm(call, 0.3) for call in calls]
    theirs = best_of_threads(peer, 0.3)
    cells = [*map(milliseconds, times), *[""] * (4 - len(times)), milliseconds(first), peer_name]
    cells = [f"`{name}`", size, *cells, milliseconds(theirs), f"{theirs / times[0]:.2g}x"]
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    logging.disable(logging.INFO)
    model, y, shape = problem("small")
    READ_A_RECORD = [*fits(y, shape), *uses(model, y), "simulate"]
    words = [word for word in sys.argv[1:] if word != "jit"]
    print("| call | record | NumPy | JAX | frame | `jit` | first call | peer | its time | ratio |")
    print("|---" * 10 + "|")
    for size in SIZES | ODD:
        model, y, shape = problem(size)
        jobs = fits(y, shape) | uses(model, y) | (blocks(model, y) if size in SIZES else {})
        for name, job in jobs.items():
            wanted = size in SIZES or name in ON_ODD_RECORDS
            if wanted and all(word in f"{name} {size}" for word in words):
                row(name, size, *job, y, "jit" in sys.argv)
