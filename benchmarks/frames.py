"""What a frame costs over its array, in a whole call. The target is 1 ms, or a fifth."""

import numpy as np
import pandas as pd
import polars as pl
from harness import milliseconds, warm

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample


def frames(y):
    names = [f"sensor {i}" for i in range(y.shape[1])]
    seconds = pd.date_range("2024-01-01", periods=len(y), freq="s", tz="Europe/Berlin")
    jittered = np.arange(len(y)) + np.random.default_rng(0).uniform(-0.02, 0.02, len(y))
    plain = pd.DataFrame(y, columns=names)
    times = pl.Series("time", seconds.tz_convert(None).to_numpy())
    return {
        "pandas": plain,
        "pandas, dates": plain.set_axis(seconds),
        "pandas, jittered column": plain.assign(time=jittered),
        "Polars, dates": pl.DataFrame(y, names, orient="row").with_columns(times),
    }


def subspace(order, horizon):
    return lambda data: sid.fit_subspace(data, order=order, horizon=horizon)


JOBS = {
    "subspace, 2,000 x 2": (2_000, 2, subspace(6, 12)),
    "subspace, 200,000 x 8": (200_000, 8, subspace(16, 30)),
    "DMD, 10,000 x 100": (10_000, 100, sid.fit_dmd),
    "DMD, 150 x 90,000": (150, 90_000, lambda data: sid.fit_dmd(data, rank=21)),
}

if __name__ == "__main__":
    print("| job | array, ms | frame | ms | target |")
    print("|---|---|---|---|---|")
    for name, (samples, channels, fit) in JOBS.items():
        y = sample(random_system(6, channels, noise=1), samples).y
        poles = np.sort(abs(np.linalg.eigvals(fit(y).model.A)))
        bare = warm(lambda fit=fit, y=y: fit(y))
        for kind, frame in frames(y).items():
            if not np.allclose(np.sort(abs(np.linalg.eigvals(fit(frame).model.A))), poles):
                raise SystemExit(f"{name}: the fit of the frame ({kind}) differs")
            framed = warm(lambda fit=fit, frame=frame: fit(frame))
            verdict = "met" if framed - bare <= max(1e-3, bare / 5) else "missed"
            print(
                f"| {name} | {milliseconds(bare)} | {kind} | {milliseconds(framed)} | {verdict} |"
            )
