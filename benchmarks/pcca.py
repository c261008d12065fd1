"""What `refine_pcca` gains over the closed form, what a step costs, and its derivatives.

These take too long for the test suite. Name parts to run only those: `pcca.py short gaps`.
"""

import sys
import time

import jax
import numpy as np
import optax

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

ORDER, HORIZON, OUTPUTS = 4, 6, 3


def gains(samples, gaps, noise, seeds):
    """The rise in held-out log-likelihood of one window, for a new plant at each seed."""
    for seed in range(seeds):
        plant = random_system(ORDER, OUTPUTS, radius=0.9, seed=seed)
        plant = sid.StateSpace(A=plant.A, C=plant.C, Q=plant.Q, R=noise**2 * plant.R)
        train, test = sample(plant, 2000, seed=seed).y[:samples], sample(plant, 2000, seed=999).y
        hidden = np.random.default_rng(seed).random(train.shape) < gaps
        train = np.where(hidden, np.nan, train)
        start = sid.fit_pcca(train, order=ORDER, horizon=HORIZON).model
        refined = sid.refine_pcca(start, train).model
        yield (refined.log_likelihood(test) - start.log_likelihood(test)) / (2001 - 2 * HORIZON)


def report(samples, gaps, noise, seeds):
    rise = np.array(list(gains(samples, gaps, noise, seeds)))
    print(
        f"{samples} samples, {gaps:.0%} gaps, sensor noise {noise:g} x state noise: better on "
        f"{np.sum(rise > 0)} of {seeds} plants, by a median of {np.median(rise):.3f} a window"
    )


def short():
    for samples, noise in ((80, 0.01), (80, 1), (80, 10), (300, 1), (2000, 1)):
        report(samples, 0, noise, 100)


def gaps():
    for samples in (200, 2000):
        report(samples, 0.3, 1, 30)


def steps():
    """The time of 100 further steps, which leaves out reading the record."""
    y = sample(random_system(ORDER, OUTPUTS), 200_000).y
    start = sid.fit_pcca(y[:80], order=ORDER, horizon=HORIZON).model
    for samples, share in ((2000, 0), (200_000, 0), (20_000, 0.01), (20_000, 0.3)):
        hidden = np.random.default_rng(0).random((samples, OUTPUTS)) < share
        record, seconds = np.where(hidden, np.nan, y[:samples]), []
        for count in (1, 1, 101):
            began = time.perf_counter()
            sid.refine_pcca(start, record, optimizer=optax.adam(1e-3), max_steps=count)
            seconds.append(time.perf_counter() - began)
        print(
            f"{samples} samples, {share:.0%} gaps: {10 * (seconds[2] - seconds[1]):.3g} ms a step"
        )


def derivatives():
    """Through the fit and ten steps, with respect to a record with gaps. It compiles slowly."""
    rng = np.random.default_rng(0)
    y = sample(random_system(2, 2), 300).y
    record = np.where(rng.random((100, 2)) < 0.02, np.nan, y[:100])
    direction = 0.1 * rng.standard_normal(record.shape)

    def held_out(step):
        moved = record + step * direction
        start = sid.fit_pcca(moved, order=2, horizon=3).model
        refined = sid.refine_pcca(start, moved, optimizer=optax.sgd(1.0), max_steps=10)
        return refined.model.log_likelihood(y[100:])

    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(held_out))
        slope, difference = both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5
    print(f"derivative {slope:.8g}, finite difference {difference:.8g}")
    np.testing.assert_allclose(slope, difference, rtol=1e-5)


if __name__ == "__main__":
    for part in (short, gaps, steps, derivatives):
        if not sys.argv[1:] or part.__name__ in sys.argv:
            part()
