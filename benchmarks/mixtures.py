"""The accuracy of mixtures. Run all of it, or name parts: `mixtures.py tanks silverbox`.

The records are in the folder that JAXSYSID_DATA names. The first key's time includes compilation,
so run one part at a time to read it. `mocap` needs scikit-learn.
"""

import os
import sys
import time

os.environ["TQDM_DISABLE"] = "1"

import jax
import numpy as np
from harness import RECORDS
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import linear_sum_assignment
from scipy.signal import lfilter

import jaxsysid as sid

KEYS = 5
GIVEN = 50  # The samples of a test record that set the state.
HORIZON = 5


def error(model, test):
    """The root mean square error of the free simulation, over all the outputs."""
    history = sid.Data(test.y[:GIVEN], test.u[:GIVEN])
    ahead = sid.forecast(model, history, len(test.y) - GIVEN, u=test.u[GIVEN:])
    return np.sqrt(np.mean((ahead.mean - test.y[GIVEN:]) ** 2))


def free_simulation(train, tests, unit, factor=1):
    errors, seconds = [], []
    for key in map(jax.random.key, range(KEYS)):
        began = time.perf_counter(), time.process_time()
        fit = sid.fit_mixture(train, components=6, order=2, horizon=HORIZON, key=key)
        model = sid.refine(fit.model, train).model
        seconds.append(np.subtract((time.perf_counter(), time.process_time()), began))
        errors.append([factor * error(model, test) for test in tests.values()])
    linear = sid.fit_subspace(train, order=2, horizon=HORIZON).model
    linear = sid.refine(linear, train, objective="simulation").model
    for (name, test), each in zip(tests.items(), np.transpose(errors), strict=True):
        print(
            f"{name}: linear {factor * error(linear, test):.3g} {unit}, "
            f"mixture {np.median(each):.3g} {unit}, by key {each.round(3)}"
        )
    print("  first fit: {:.1f} s, {:.1f} CPU s;".format(*seconds[0]), end=" ")
    print("later ones: {:.1f} s, {:.1f} CPU s".format(*np.median(seconds[1:], 0)), flush=True)


def public(name, tests, unit, factor=1):
    record = np.load(RECORDS / f"{name}.npz")
    tests = {f"{name}, {t}": sid.Data(record[f"y_{t}"], record[f"u_{t}"]) for t in tests}
    free_simulation(sid.Data(record["y"], record["u"]), tests, unit, factor)


def tanks():
    public("cascaded_tanks", ["test"], "V")


def silverbox():
    public("silverbox", ["test", "arrow"], "mV", 1000)


def spring_record(samples):
    """A hardening spring, with its speed seen through a sensor that saturates, and 1% noise."""
    rng = np.random.default_rng(0)
    u, q, v, y = lfilter([0.8], [1, -0.7], rng.standard_normal(samples)), 0.0, 0.0, []
    for force in u:
        y.append((q, np.tanh(v / 2)))
        for _ in range(5):
            v += 0.08 * (force - 0.5 * v - q - 0.5 * q**3)
            q += 0.08 * v
    return sid.Data(y / np.std(y, 0) + 0.01 * rng.standard_normal((samples, 2)), u)


def spring():
    train, test = spring_record(3072).split(2 / 3)
    free_simulation(train, {"spring": test}, "%", 100)


def mocap():
    """How well twelve clusters match the twelve actions, as labelled by Fox and others."""
    from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
    from sklearn.metrics.cluster import contingency_matrix
    from sklearn.mixture import GaussianMixture

    record, horizon = np.load(RECORDS / "mocap6_exercises.npz"), 2
    trials = [record[f"y{i}"] for i in range(6)]
    actions = np.concatenate([record[f"label{i}"] for i in range(6)])
    pooled = np.concatenate(trials)
    standard = [(y - pooled.mean(0)) / pooled.std(0) for y in trials]

    def gaussians(length, seed):
        """Its posteriors are averaged over the windows that hold a sample, as ours are."""
        windows = [sliding_window_view(y, length, 0).reshape(-1, length * 12) for y in standard]
        fitted = GaussianMixture(12, random_state=seed).fit(np.concatenate(windows))
        padded = [np.pad(fitted.predict_proba(w), ((0, length - 1), (0, 0))) for w in windows]
        return [lfilter(np.ones(length), 1, p, axis=0) for p in padded]

    def ours(seed):
        key = jax.random.key(seed)
        fit = sid.fit_mixture(trials, components=12, order=4, horizon=horizon, key=key)
        return fit.model.responsibilities(trials)

    def agreement(weights):
        found = np.concatenate(weights).argmax(1)
        table = contingency_matrix(actions, found)
        matched = table[linear_sum_assignment(-table)].sum() / len(found)
        return (
            matched,
            normalized_mutual_info_score(actions, found),
            adjusted_rand_score(actions, found),
        )

    methods = {
        "Gaussian mixture on samples": lambda seed: gaussians(1, seed),
        "Gaussian mixture on windows": lambda seed: gaussians(2 * horizon, seed),
        "responsibilities": ours,
    }
    for name, method in methods.items():
        medians = np.median([agreement(method(seed)) for seed in range(KEYS)], 0)
        print("{}: matched {:.2f}, NMI {:.2f}, adjusted Rand {:.2f}".format(name, *medians))


def transformed():
    """A fit and its refinement under `jit` and `vmap`, which compile too slowly for a test."""

    def scores(y, u, key):
        data = sid.Data([y[:600], y[600:]], [u[:600], u[600:]])
        fit = sid.fit_mixture(data, components=4, order=2, horizon=3, key=key)
        refined = sid.refine(fit.model, data)
        return fit.ok & refined.ok, sid.score(refined.model, data)

    data = spring_record(1000)
    gapped = np.where(np.random.default_rng(0).random(data.y.shape) < 0.1, np.nan, data.y)
    batch = np.stack([data.y, gapped, np.nan * data.y]), jax.random.split(jax.random.key(0), 3)
    ok, found = jax.jit(jax.vmap(scores, (0, None, 0)))(batch[0], data.u, batch[1])
    print("whole, gapped and empty records: ok", ok, "scores", found.round(1).tolist())
    assert ok.tolist() == [True, True, False] and found[:2].min() > 97


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tanks, silverbox, spring, mocap, transformed)}
    for name in sys.argv[1:] or parts:
        parts[name]()
