"""What a new process pays: the imports, the compilations, and a warm call's work in Python."""

import os
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
from harness import once, warm

import jaxsysid as sid
from jaxsysid.core import calls

SCRIPT = """
import numpy as np, jaxsysid as sid
noise = np.random.default_rng(0).standard_normal((3002, 3))
y = noise[2:] + noise[1:-1] + 0.5 * noise[:-2]
sid.forecast(sid.fit_subspace(y, order=6, horizon=10).model, y, 20)
"""


def processes():
    with tempfile.TemporaryDirectory() as folder:
        cached = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        cases = {
            "import jax": ("import jax", {}),
            "import jaxsysid": ("import jaxsysid", {}),
            "fit 3,000 x 3 and forecast": (SCRIPT, {}),
            "the same, with the persistent cache": (SCRIPT, cached),
        }
        times = {name: [] for name in cases}
        for _ in range(5):
            for name, (script, settings) in cases.items():
                began = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-c", script], env=os.environ | settings, check=True
                )
                times[name].append(time.perf_counter() - began)
    for name, seconds in times.items():
        ratio = np.median(seconds) / np.median(times["import jax"])
        print(f"{name}: {np.median(seconds):.2f} s, {ratio:.1f}x")


def compilations(y):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for length in np.linspace(2000, 3000, 30, dtype=int):
        sid.fit_subspace(y[:length], order=6, horizon=10)
    print("30 lengths:", sum("backend_compile" in name for name in events), "compilations")


def automatic(y):
    gappy = np.where(np.random.default_rng(0).random(y.shape) < 0.2, np.nan, y)
    for name, record in (("complete", y), ("20% gaps", gappy)):
        seconds, _ = once(lambda record=record: sid.fit_subspace(record))
        print(f"first fit with an automatic order and horizon, {name}: {seconds:.1f} s")


def overhead(name, call):
    """The call's time with its kernel's result at hand."""
    program, results = calls._lean_program, []
    calls._lean_program = lambda *args: results.append(program(*args)) or results[-1]
    call()
    calls._lean_program = lambda *_: results[-1]
    print(f"{name} adds {1e6 * warm(call):.0f} µs to its kernel")
    calls._lean_program = program


if __name__ == "__main__":
    processes()
    plant = sid.datasets.random_system(6, 3)
    y = sid.datasets.sample(plant, 3000).y
    compilations(y)
    automatic(y)
    overhead("fit_dmd", lambda: sid.fit_dmd(y))
    overhead("fit_subspace", lambda: sid.fit_subspace(y, order=6, horizon=10))
    overhead("log_likelihood", lambda: sid.log_likelihood(plant, y))
    overhead("forecast", lambda: sid.forecast(plant, y, 20))
