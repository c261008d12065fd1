import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal
from scipy.linalg import block_diag

import jaxsysid as sid

from . import reference
from .reference import JointGaussian, general_model


def noisy_record(model, rng, samples):
    u = rng.standard_normal((samples, model.n_inputs))
    return sid.simulate(model, u, key=jax.random.key(int(rng.integers(1000)))), u


@pytest.mark.parametrize("steps", [1, 64, 1001])
def test_simulate_equals_scipy(rng, steps):
    model, x0, u = general_model(rng), rng.standard_normal(3), rng.standard_normal((steps, 1))
    _, y, _ = signal.dlsim((model.A, model.B, model.C, model.D, 1), u - model.u_offset, x0=x0)
    assert_allclose(sid.simulate(model, u, x0=x0), y + model.y_offset, atol=1e-11)


@pytest.mark.parametrize("diagonal", [False, True])
def test_simulated_noise_has_the_autocovariance_of_the_model(rng, diagonal):
    model = general_model(rng, inputs=0, radius=0.7, diagonal=diagonal)
    y = sid.simulate(model, steps=400_000, key=jax.random.key(0)) - model.y_offset
    measured = [y[lag:].T @ y[: len(y) - lag] / len(y) for lag in range(4)]
    expected = reference.autocovariance(model, 3)
    assert_allclose(measured, expected, atol=0.015 * expected.max())


@pytest.mark.slow
@given(
    seed=st.integers(0, 1000),
    gaps=st.sampled_from([0, 0.3]),
    samples=st.sampled_from([2, 70]),
    diagonal=st.booleans(),
)
def test_forecast_equals_the_dense_joint_gaussian(seed, gaps, samples, diagonal):
    rng = np.random.default_rng(seed)
    model = general_model(rng, diagonal=diagonal)
    y, u = noisy_record(model, rng, samples + 5)
    history = np.r_[y[:1], reference.with_gaps(rng, y[1:samples], gaps)]
    ahead = sid.forecast(model, sid.Data(history, u[:samples]), 5, u=u[samples:])
    joint = JointGaussian(model, u)
    mean, cov = joint.given(history)
    assert_allclose(ahead.mean, mean[joint.y[samples:]], atol=1e-8)
    assert_allclose(ahead.std, np.sqrt(np.diag(cov)[joint.y[samples:]]), atol=1e-8)


@pytest.mark.slow
def test_trials_are_forecast_one_by_one(rng):
    model = general_model(rng, inputs=0)
    trials = [noisy_record(model, rng, length)[0] for length in (3, 400, 5, 4, 2)]
    for trial, ahead in zip(trials, sid.forecast(model, trials, 3), strict=True):
        joint = JointGaussian(model, np.zeros((len(trial[-100:]) + 3, 0)))
        assert_allclose(ahead.mean, joint.given(trial[-100:])[0][joint.y[-3:]], atol=1e-7)


@pytest.mark.parametrize("radius", [0.95, 1.0, 1.05])
def test_a_model_without_noise_continues_its_own_free_response(radius):
    A = block_diag(reference.rotation(radius, 0.4), 0.9)
    y = reference.free_response(A, np.ones((1, 3)), np.array([100, 0, 50]), 40)
    ahead = sid.forecast(sid.StateSpace(A=A, C=np.ones((1, 3))), y[:30], 10)
    assert_allclose(ahead.mean, y[30:], atol=1e-6)
    assert ahead.std.max() < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("steps", [1, 3])
def test_score_of_predictions_equals_the_dense_joint_gaussian(rng, steps, gaps):
    model = general_model(rng)
    y, u = noisy_record(model, rng, 140)
    y[10:40] = reference.with_gaps(rng, y[10:40], gaps)
    joint, times = JointGaussian(model, u), range(steps + 1, 140)
    predicted = [joint.given(y[: t - steps + 1])[0][joint.y[t]] for t in times]
    miss = np.sqrt(np.nansum((y[times] - predicted) ** 2, 0))
    spread = np.sqrt(np.nansum((y[times] - np.nanmean(y[times], 0)) ** 2, 0))
    assert_allclose(sid.score(model, sid.Data(y, u), steps=steps), 100 * (1 - miss / spread), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_score_of_a_simulation_starts_from_the_least_squares_state(rng, gaps):
    model = general_model(rng, radius=0.99)
    trials = [noisy_record(model, rng, length) for length in (150, 90)]
    ys, us = [reference.with_gaps(rng, y * [1, 9], gaps) for y, _ in trials], [u for _, u in trials]
    std, errors = np.nanstd(np.concatenate(ys), 0), []
    for y, u in zip(ys, us, strict=True):
        _, forced, _ = signal.dlsim((model.A, model.B, model.C, model.D, 1), u - model.u_offset)
        free = reference.free_response(model.A, model.C / std[:, None], np.eye(3), len(y))
        left, seen = (y - forced - model.y_offset) / std, ~np.isnan(y)
        errors.append(left - free @ np.linalg.lstsq(free[seen], left[seen])[0])
    expected = 100 * (1 - np.sqrt(np.nanmean(np.concatenate(errors) ** 2, 0)))
    assert_allclose(sid.score(model, sid.Data(ys, us)), expected, atol=1e-8)


def both_radii(A):
    """A NumPy array goes to LAPACK, and a JAX array is squared."""
    with jax.enable_x64(True):
        return np.array([sid.spectral_radius(A), sid.spectral_radius(jax.device_put(A))])


@given(seed=st.integers(0, 1000), scale=st.sampled_from([1e-120, 0.1, 1, 1e120]))
def test_spectral_radius_equals_the_largest_eigenvalue(seed, scale):
    A = scale * np.random.default_rng(seed).standard_normal((12, 12))
    assert_allclose(both_radii(A), np.abs(np.linalg.eigvals(A)).max(), rtol=1e-10)


def test_spectral_radius_of_defective_matrices():
    assert np.all(both_radii(np.zeros((3, 3))) == 0)
    assert np.all(both_radii(np.eye(3, k=1)) == 0)
    assert_allclose(both_radii(np.eye(3) + np.eye(3, k=1)), 1, atol=1e-10)


def test_modes_are_those_of_the_continuous_system():
    s = 2 * np.pi * 3 * (-0.05 + 1j * np.sqrt(1 - 0.05**2))
    pair = reference.rotation(np.exp(0.01 * s.real), 0.01 * s.imag)
    C = [[1, 0, 2], [-0.5, 0, 1]]
    found = sid.modes(sid.StateSpace(A=block_diag(pair, np.exp(-0.02)), C=C, dt=0.01))
    assert_allclose(found.frequency, [2 / (2 * np.pi), 3])
    assert_allclose(found.damping, [1, 0.05])
    assert_allclose(found.shapes, [[1, 0.5], [1, -0.5]], atol=1e-12)


def test_a_trend_far_from_its_offset_does_not_spoil_the_first_predictions():
    A = block_diag(0.9998, *(reference.rotation(0.999, 0.12 * k) for k in (1, 2, 3)))
    model = sid.StateSpace(A=A, C=[1, 1, 0, 1, 0, 1, 0], Q=0.004 * np.eye(7), R=0.1)
    y = sid.simulate(model, steps=600, x0=[-160, 2, 0, 1, 0, 1, 0], key=jax.random.key(0))
    y[[6, 9, 10, 11, 12, 13]] = np.nan
    assert sid.score(model, y) > 75
