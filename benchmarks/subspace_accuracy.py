"""Checks of subspace fits that compile too much for the test suite. Name some: `float32 orders`.

The records are those of DaISy (De Moor, KU Leuven), in the folder that JAXSYSID_DATA names.
"""

import sys

import jax.numpy as jnp
import numpy as np
from harness import RECORDS

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

SHAPES = {
    "robot_arm": (6, 15),
    "glassfurnace": (5, 10),
    "CD_player_arm": (8, 15),
    "dryer": (4, 15),
    "evaporator": (4, 10),
    "steamgen": (8, 15),
}


def float32():
    """The simulation score on the last third of each record, fitted in either precision."""
    for name, (order, horizon) in SHAPES.items():
        if not (path := RECORDS / f"daisy_{name}.npz").exists():
            print(f"{name}: absent")
            continue
        arrays = np.load(path)
        train, test = sid.Data(arrays["y"], arrays["u"]).split(2 / 3)
        single = sid.Data(*(jnp.asarray(x, jnp.float32) for x in (train.y, train.u)))
        scores = []
        for data in (train, single):
            fit = sid.fit_subspace(data, order=order, horizon=horizon)
            names = ("A", "B", "C", "D", "y_offset", "u_offset")
            model = sid.StateSpace(**{key: np.asarray(getattr(fit.model, key)) for key in names})
            scores.append(f"{sid.score(model, test).mean():.1f} ({fit.method})")
        print(f"{name}: float64 {scores[0]}, float32 {scores[1]}", flush=True)


def orders():
    """How often the true order is found, with the horizon left open too, each on a new plant."""
    for inputs in (0, 1):
        plants = [random_system(4, 2, inputs, noise=0.3, seed=seed) for seed in range(100)]
        fits = [sid.fit_subspace(sample(plant, 10_000, seed=i)) for i, plant in enumerate(plants)]
        found = sum(fit.order == 4 for fit in fits)
        horizons = sorted({fit.horizon for fit in fits})
        print(f"{inputs} inputs: order 4 in {found} of 100, at horizons {horizons}", flush=True)


if __name__ == "__main__":
    for check in (float32, orders):
        if check.__name__ in sys.argv or len(sys.argv) == 1:
            check()
