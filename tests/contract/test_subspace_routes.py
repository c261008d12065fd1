"""Closed loops and sweeps whose programs are too large for the quick suite."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal
from scipy.linalg import solve_discrete_are

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

from .. import reference
from ..test_closed_loop import closed_loop, fit, scalar_loop
from ..test_subspace_choices import PLANT


@pytest.mark.parametrize("radius", [0.95, 1.1])
def test_a_multivariable_loop_gives_its_plant(rng, radius):
    plant = random_system(3, 3, 2, radius=radius)
    plant = sid.StateSpace(A=plant.A, B=plant.B, C=np.eye(3))
    P = solve_discrete_are(plant.A, plant.B, np.eye(3), np.eye(2))
    gain = np.linalg.solve(np.eye(2) + plant.B.T @ P @ plant.B, plant.B.T @ P @ plant.A)
    data = closed_loop(plant, gain, rng.standard_normal((100_000, 2)), rng, 0.5)
    ours, true = (reference.impulse_response(m, 10) for m in (fit(data, order=3).model, plant))
    assert np.linalg.norm(ours - true) < 0.02 * np.linalg.norm(true)


def test_each_member_of_a_batch_takes_its_own_route_and_has_true_derivatives(rng):
    closed, u = scalar_loop(0.9, rng).split(0.1)[0], rng.standard_normal((2000, 1))
    y = signal.lfilter([0.5, 1], [1, -0.9], u, axis=0) + rng.standard_normal((2000, 1))
    ys, us = np.stack([closed.y, y]), np.stack([closed.u, u])

    def summary(ys):
        batch = jax.vmap(lambda y, u: fit(sid.Data(y, u), stable=False))(ys, us)
        model = batch.model
        return (model.A + model.C @ model.B + model.R).sum() + model.y_offset.sum(), batch

    direction = 1e-5 * rng.standard_normal(ys.shape)
    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(summary, has_aux=True))
        (_, batch), gradient = jax.device_get(both(ys))
        above, below = (float(both(ys + sign * direction)[0][0]) for sign in (1, -1))
    assert batch.method == ["ssarx", "cca"]
    assert_allclose(batch.model.A.ravel(), 0.9, atol=0.06)
    assert_allclose(batch.model.D.ravel(), [0, 0.5], atol=0.06)
    assert_allclose(np.sum(gradient * direction), (above - below) / 2, rtol=1e-5)


def test_the_sweep_makes_its_own_folds_across_trials():
    trials = [sample(PLANT, length, seed=length).y for length in (900, 1100)]
    sweep = sid.sweep_subspace(trials, order=4, horizon=10, steps=1)
    truth = np.sqrt(np.mean((1 - sid.score(PLANT, trials) / 100) ** 2))
    assert_allclose(sweep.error.min(), truth, rtol=0.03)
    assert sweep.ridge == sweep.ridges[sweep.error.argmin()]
    assert reference.pole_error(sweep.model.A, PLANT.A) < 0.03
