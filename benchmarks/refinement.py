"""`refine` on public records beside jax-sysid, and its error bars against the Cramér-Rao bound.

Name the tables to print, among `records`, `bound` and `sizes`; by default all. JAXSYSID_DATA is the
folder of the records. JAX_SYSID_PYTHON is the interpreter of an environment with jax-sysid, which
needs its own JAX. Without it, that peer is left out.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import RECORDS

# Order, horizon, and the best score among SIPPY, PSID, nfoursid and jax-sysid.
SETTINGS = {
    "CD_player_arm": (8, 15, 73.9),
    "dryer": (4, 15, 85.1),
    "evaporator": (4, 10, 55.0),
    "glassfurnace": (5, 10, 66.7),
    "robot_arm": (6, 15, 97.4),
    "steamgen": (8, 15, 75.9),
    "flutter": (6, 15, 52.9),
    "powerplant": (4, 5, -0.9),
}


def standardised(name):
    """The outputs and inputs, in the units of their first two thirds, and that length."""
    record = np.load(RECORDS / f"daisy_{name}.npz")
    cut = 2 * len(record["y"]) // 3
    return *((x - x[:cut].mean(0)) / x[:cut].std(0) for x in (record["y"], record["u"])), cut


def fit_by_us(y, u, order, horizon):
    import jaxsysid as sid

    data = sid.Data(y, u)
    start = sid.fit_subspace(data, order=order, horizon=horizon).model
    model = sid.refine(start, data, objective="simulation").model
    return {name: getattr(model, name) for name in ("A", "B", "C", "D", "y_offset", "u_offset")}


def fit_by_peer(y, u, order, horizon):
    from jax_sysid.models import LinearModel

    model = LinearModel(order, y.shape[1], u.shape[1], feedthrough=True)
    model.optimization(iprint=-1)
    model.fit(y, u)
    return dict(zip("ABCD", model.ssdata(), strict=True))


def worker(side, name, path):
    """Time the first call and the best of three more, in a process that has compiled nothing."""
    __import__("jaxsysid" if side == "us" else "jax_sysid.models")
    y, u, cut = standardised(name)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        fit = fit_by_us if side == "us" else fit_by_peer
        matrices = fit(y[:cut], u[:cut], *SETTINGS[name][:2])
        times.append(time.perf_counter() - began)
    lists = {key: np.asarray(matrix).tolist() for key, matrix in matrices.items()}
    Path(path).write_text(json.dumps([times[0], min(times[1:]), lists]))


def in_own_process(python, side, name):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        command = [python, __file__, "--worker", side, name, path]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(path.read_text())


def records():
    import jaxsysid as sid

    peer = os.environ.get("JAX_SYSID_PYTHON")
    print("| record | best peer | start | refined | first call, s | later, s ", end="")
    print("| jax-sysid | first call, s | later, s | ratios (aim: 2x, 10x) |\n" + "|---" * 10 + "|")
    for name in [name for name in SETTINGS if name in sys.argv] or SETTINGS:
        order, horizon, best = SETTINGS[name]
        if not (RECORDS / f"daisy_{name}.npz").exists():
            print(f"| {name} | absent: set JAXSYSID_DATA |")
            continue
        train, test = sid.Data(*standardised(name)[:2]).split(2 / 3)
        start = sid.fit_subspace(train, order=order, horizon=horizon).model
        cells, times = [name, best, f"{sid.score(start, test).mean():.1f}"], []
        for python, side in [(sys.executable, "us")] + [(peer, "peer")] * bool(peer):
            first, later, matrices = in_own_process(python, side, name)
            score = sid.score(sid.StateSpace(**matrices), test).mean()
            cells += [f"{score:.1f}", f"{first:.1f}", f"{later:.3f}"]
            times.append(np.array([first, later]))
        cells += [", ".join(f"{r:.1f}x" for r in times[1] / times[0])] if peer else [""] * 4
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def whittle_bound(plant, samples):
    """The Cramér-Rao bound on each mode of a plant without inputs, from its spectrum alone."""
    import jaxsysid as sid

    (n, p), z = plant.K.shape, np.exp(2j * np.pi * np.arange(4096) / 4096)[:, None, None]
    P = sid.kalman_filter(plant, np.zeros((500, p))).cov[-1]
    V = plant.C @ (plant.A @ P @ plant.A.T + plant.Q) @ plant.C.T + np.diag(plant.R)
    truth = np.concatenate([x.ravel() for x in (plant.A, plant.K, plant.C, V)])

    def spectrum_and_modes(flat):
        A, K, C, V = np.split(flat, np.cumsum([n * n, n * p, n * p]))
        A, K, C, V = A.reshape(n, n), K.reshape(n, p), C.reshape(p, n), V.reshape(p, p)
        H = np.eye(p) + C @ np.linalg.inv(z * np.eye(n) - A) @ K
        modes = sid.modes(sid.StateSpace(A=A, C=C))
        return H @ (V + V.T) @ H.conj().mT / 2, np.r_[modes.frequency, modes.damping]

    nudges = 1e-6 * np.eye(len(truth))
    ahead, behind = ([spectrum_and_modes(truth + s * d) for d in nudges] for s in (1, -1))
    spectra, modes = (
        np.array([(a[i] - b[i]) / 2e-6 for a, b in zip(ahead, behind, strict=True)]) for i in (0, 1)
    )
    relative = np.linalg.inv(spectrum_and_modes(truth)[0]) @ spectra
    information = samples * np.einsum("afij,bfji->ab", relative, relative).real / (2 * len(z))
    return np.sqrt(np.diag(modes.T @ np.linalg.pinv(information, 1e-10, hermitian=True) @ modes))


def bound(samples=4000, repeats=200):
    import jaxsysid as sid

    plant = sid.datasets.oscillators([0.05, 0.17], damping=0.05, outputs=2, noise=0.05)
    truth = np.r_[sid.modes(plant).frequency, sid.modes(plant).damping]
    print("| gaps | | frequency 1 | frequency 2 | damping 1 | damping 2 |\n" + "|---" * 6 + "|")
    for share in (0, 0.2):
        errors, stds = [], []
        for seed in range(repeats):
            y = sid.datasets.sample(plant, samples, seed=seed).y
            start = sid.fit_subspace(y, order=4, horizon=5).model
            y[np.random.default_rng(seed).random(y.shape) < share] = np.nan
            modes = sid.refine(start, y).modes()
            errors.append(np.r_[modes.frequency, modes.damping] - truth)
            stds.append(np.r_[modes.frequency_std, modes.damping_std])
        spread = np.sqrt(np.mean(np.square(errors), axis=0))
        rows = {
            "error over the bound without gaps": spread / whittle_bound(plant, samples),
            "error over reported std": spread / np.mean(stds, axis=0),
            "coverage of 95% intervals": np.mean(np.abs(errors) < 1.96 * np.array(stds), axis=0),
        }
        for title, row in rows.items():
            print(
                f"| {share:.0%} | {title} |", " | ".join(f"{x:.2f}" for x in row), "|", flush=True
            )


def sizes():
    import resource

    import jaxsysid as sid

    print("| 200,000 x (6 out, 3 in), order 14 | steps | first call, s | peak memory, GB |")
    print("|---" * 4 + "|")
    plant = sid.datasets.random_system(14, 6, 3, noise=0.3)
    data = sid.datasets.sample(plant, 200_000)
    start = sid.StateSpace(A=0.97 * plant.A, B=plant.B, C=plant.C, Q=plant.Q, R=plant.R)
    for objective in ("simulation", "likelihood", "forecast"):
        began = time.perf_counter()
        fit = sid.refine(start, data, objective=objective)
        seconds = time.perf_counter() - began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"| {objective} | {len(fit.losses) - 1} | {seconds:.0f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        worker(*sys.argv[2:])
    else:
        tables = [records, bound, sizes]
        for table in [table for table in tables if table.__name__ in sys.argv] or tables:
            table()
            print()
