"""Time and memory on large records. Each case runs in a process of its own, on Linux."""

import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import milliseconds, once, warm

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

SHAPE = {"order": 16, "horizon": 30}


def watch_memory():
    """The peak so far of the memory that no file backs, in GB."""
    peak = [0.0]

    def watch():
        while True:
            kilobytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
            peak[0] = max(peak[0], int(kilobytes) * 1024e-9)
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    return lambda: peak[0]


def record(samples):
    return np.tile(sample(random_system(16, 8), 100_000).y, (samples // 100_000, 1))


def in_memory():
    y = record(10**6)
    short, long = (warm(lambda y=x: sid.fit_subspace(y, **SHAPE), 3) for x in (y[:100_000], y))
    return f"subspace of 1e5 and 1e6 x 8: {milliseconds(short)} and {milliseconds(long)} ms"


def streamed():
    y = record(10**6)
    whole = warm(lambda: sid.fit_subspace(y, **SHAPE), 3)
    first = sid.moments(y[:10_000], horizon=30)
    sid.moments(iter([y, y]), horizon=30)
    seconds, last = once(lambda: sid.moments((y for _ in range(100)), horizon=30))
    small = warm(lambda: last.update(y[:100_000]))
    refits = [
        milliseconds(warm(lambda m=m: sid.fit_subspace(m.update(y[:1000]), order=16)))
        for m in (first, last)
    ]
    return (
        f"1e8 x 8 in chunks of 1e6: {seconds:.1f} s, {100 * whole / seconds:.0%} of the rate in "
        f"memory ({whole / 10 / small:.0%} in chunks of 1e5); update and refit at 1e4 and at 1e8 "
        f"samples: {refits[0]} and {refits[1]} ms"
    )


def wide_file():
    rng = np.random.default_rng(0)
    x = sample(random_system(20, 20, radius=0.99), 200).y
    with tempfile.TemporaryDirectory() as folder:
        y = np.memmap(Path(folder) / "wide", np.float64, "w+", shape=(200, 2_000_000))
        for first in range(0, y.shape[1], 20_000):
            y[:, first : first + 20_000] = x @ rng.standard_normal((20, 20_000))
        seconds, fit = once(lambda: sid.fit_dmd(y, rank=20))
    assert np.isclose(np.trace(fit.model.A), np.trace(np.linalg.lstsq(x[:-1], x[1:])[0]))
    return f"DMD of a 200 x 2,000,000 memmap at rank 20: {seconds:.1f} s"


def tenfold():
    """How much longer ten times the samples take. The manual says ten times."""
    plant, shape = random_system(6, 3, 2, noise=0.3), {"order": 6, "horizon": 8}
    whole = sample(plant, 300_000)
    holed = np.where(np.random.default_rng(0).random(whole.y.shape) < 0.2, np.nan, whole.y)

    def seconds(call, y, samples):
        return warm(partial(call, sid.Data(y[:samples], whole.u[:samples])))

    jobs = {
        "fit_dmd": (sid.fit_dmd, whole.y),
        "fit_subspace": (partial(sid.fit_subspace, **shape), whole.y),
        "fit_subspace with gaps": (partial(sid.fit_subspace, **shape), holed),
        "kalman_smoother": (partial(sid.kalman_smoother, plant), whole.y),
        "log_likelihood with gaps": (partial(sid.log_likelihood, plant), holed),
        "refine": (partial(sid.refine, plant, max_steps=3), whole.y),
    }
    growth = {name: seconds(*job, 300_000) / seconds(*job, 30_000) for name, job in jobs.items()}
    return "3e5 samples over 3e4: " + ", ".join(f"{k} {v:.1f}x" for k, v in growth.items())


if __name__ == "__main__":
    if sys.argv[1:]:
        peak = watch_memory()
        print(f"{globals()[sys.argv[1]]()}; peak memory {peak():.2f} GB")
    else:
        for case in (in_memory, streamed, wide_file, tenfold):
            subprocess.run([sys.executable, __file__, case.__name__], check=True)
