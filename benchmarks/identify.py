"""The accuracy of `identify` on public records, and the time of its first call.

Name the records to run; by default all but `tanks`, which is the nonlinear one. JAXSYSID_DATA is
their folder. Each runs in a process that has compiled nothing.

The records are from DaISy (De Moor, KU Leuven), Keeling and Whorf, and Schoukens et al.
"""

import subprocess
import sys
import time

import numpy as np
from harness import RECORDS

# The best score among SIPPY, PSID, nfoursid and jax-sysid, which were told the order.
BEST_PEER = {
    "CD_player_arm": 73.9,
    "dryer": 85.1,
    "evaporator": 55.0,
    "glassfurnace": 66.7,
    "robot_arm": 97.4,
    "steamgen": 75.9,
    "flutter": 52.9,
    "powerplant": -0.9,
}
FILES = {name: f"daisy_{name}" for name in BEST_PEER}
FILES |= {"co2": "co2_weekly", "tanks": "cascaded_tanks"}
TWO_YEARS = 104


def timed(data, **options):
    began = time.perf_counter()
    return sid.identify(data, **options), time.perf_counter() - began


def daisy(name, record):
    """The simulation score on the last third."""
    train, test = sid.Data(record["y"], record["u"]).split(2 / 3)
    found, seconds = timed(train)
    return f"{sid.score(found.model, test).mean():.1f}", BEST_PEER[name], found, seconds


def co2(_, record):
    """The RMS error of two-year forecasts, beside that of last year plus the average drift."""
    y, errors, plain, runs = record["y"].ravel(), [], [], []
    for cut in range(1500, len(y) - TWO_YEARS + 1, 68):
        runs.append(timed(y[:cut], steps=TWO_YEARS))
        truth = y[cut : cut + TWO_YEARS]
        errors.append(sid.forecast(runs[-1][0].model, y[:cut], TWO_YEARS).mean.ravel() - truth)
        year, drift = y[cut - 52 : cut], np.nanmean(y[52:cut] - y[: cut - 52])
        plain.append(np.r_[year + drift, year + 2 * drift] - truth)
    ours, theirs = (f"{np.sqrt(np.nanmean(np.square(e))):.2f} ppm" for e in (errors, plain))
    return ours, theirs, *runs[0]


def tanks(_, record):
    """The RMS error on the test record, beside that of the linear choice."""
    train, test = sid.Data(record["y"], record["u"]), sid.Data(record["y_test"], record["u_test"])
    found, seconds = timed(train, nonlinear=True)
    models = found.model, sid.identify(train).model
    errors = [(1 - sid.score(model, test).item() / 100) * test.y.std() for model in models]
    return *(f"{error:.2f} V" for error in errors), found, seconds


if __name__ == "__main__" and sys.argv[1:2] == ["--worker"]:
    import jaxsysid as sid

    name = sys.argv[2]
    job = {"co2": co2, "tanks": tanks}.get(name, daisy)
    ours, theirs, found, seconds = job(name, np.load(RECORDS / f"{FILES[name]}.npz"))
    chosen = found.chosen
    how = f"{chosen.method}, order {chosen.order}, refined: {chosen.refined or 'no'}"
    print(f"| {name} | {ours} | {theirs} | {how} | {len(found.candidates)} | {seconds:.1f} |")
elif __name__ == "__main__":
    print(
        "| record | identify | rival | chosen | candidates | first call, s |\n" + "|---" * 6 + "|"
    )
    for name in sys.argv[1:] or [*BEST_PEER, "co2"]:
        sys.stdout.flush()
        if (RECORDS / f"{FILES[name]}.npz").exists():
            subprocess.run([sys.executable, __file__, "--worker", name], check=True)
        else:
            print(f"| {name} | absent: set JAXSYSID_DATA |")
