"""Timing beside peers: the same data, warm, results waited for, answers checked."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

RECORDS = Path(os.environ.get("JAXSYSID_DATA", Path(__file__).parents[2] / "shared" / "data"))


@dataclass
class Peer:
    name: str
    call: Callable[[], Any]
    target: float | None = None  # How many times faster we mean to be.
    module: str = "numpy"  # The peer is skipped if this is not installed.


@dataclass
class Job:
    """`ours(*arrays)` and each peer do the same work; `check(our result, peer's)` compares them."""

    name: str
    arrays: tuple[np.ndarray, ...]
    ours: Callable[..., Any]
    peers: list[Peer]
    check: Callable[[Any, Any], bool]


def once(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def warm(call: Callable[[], Any], budget: float = 1.0) -> float:
    """The median time, over about `budget` seconds and at least three calls."""
    once(call)  # It may compile.
    time.sleep(0.2)  # Lets the previous library's threads stop spinning.
    times = [once(call)[0]]
    while times[0] < 3 * budget and (len(times) < 3 or sum(times) < budget):
        times.append(once(call)[0])
    return float(np.median(times))


def best_of_threads(call: Callable[[], Any], budget: float = 1.0) -> float:
    from threadpoolctl import threadpool_limits

    times = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            times.append(warm(call, budget))
    return min(times)


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds > 0.1 else f"{1e3 * seconds:.3g}"


def compare(makers: list[Callable[[], Job]]) -> None:
    """Print a Markdown table of the jobs whose function name holds a command-line word."""
    print("| job | JAX arrays, ms | NumPy, ms | first call, ms | peer | ms | ratio | target |")
    print("|---|---|---|---|---|---|---|---|")
    for make in makers:
        if sys.argv[1:] and not any(word in make.__name__ for word in sys.argv[1:]):
            continue
        job = make()
        on_device = jax.device_put(job.arrays)
        first, result = once(lambda job=job, arrays=on_device: job.ours(*arrays))
        ours = warm(lambda job=job, arrays=on_device: job.ours(*arrays))
        from_numpy = warm(lambda job=job: job.ours(*job.arrays))
        row = " | ".join([job.name, *map(milliseconds, (ours, from_numpy, first))])
        for peer in job.peers:
            if find_spec(peer.module) is None:
                print(f"| {row} | {peer.name} | not installed | | |")
                continue
            if not job.check(result, peer.call()):
                raise SystemExit(f"{job.name}: the answer differs from that of {peer.name}")
            theirs = best_of_threads(peer.call)
            missed = ", missed" if peer.target and theirs / ours < peer.target else ""
            target = f"{peer.target:.3g}x{missed}" if peer.target else ""
            ratio = f"{theirs / ours:.1f}x"
            print(
                f"| {row} | {peer.name} | {milliseconds(theirs)} | {ratio} | {target} |", flush=True
            )
            row = " | | | "
