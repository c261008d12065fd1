"""The plant that the tests of probabilistic CCA share, with channels in very different units."""

import numpy as np

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

HORIZON, OUTPUTS, ORDER = 6, 3, 4
HALF = HORIZON * OUTPUTS
PLANT = random_system(ORDER, OUTPUTS, noise=0.5)
UNITS = np.array([1, 1e-4, 1e3])
LONG = 2000


def measure(seed=0, plant=PLANT):
    return (sample(plant, LONG, seed=seed).y + 20) * UNITS


def fit(y, **settings):
    return sid.fit_pcca(y, **{"order": ORDER, "horizon": HORIZON} | settings)


def standardised(matrix):
    unit = np.tile(UNITS, HORIZON)
    return matrix / np.outer(unit, unit)
