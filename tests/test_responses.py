"""Pulse, step and frequency responses, against dense formulas and simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_are

import jaxsysid as sid

from . import reference

MODEL = reference.general_model(np.random.default_rng(0), inputs=2)
FREQUENCIES = np.array([0.0, 0.03, 0.2, 0.5])


def transfer(A, B, C, D, cycles):
    z = np.exp(2j * np.pi * cycles)[:, None, None]
    return C @ np.linalg.inv(z * np.eye(len(A)) - A) @ B + D


@given(st.integers(0, 10**6))
def test_responses_match_the_dense_formulas(seed):
    m = reference.general_model(np.random.default_rng(seed), inputs=2)
    assert_allclose(sid.impulse_response(m), reference.impulse_response(m, 99), atol=1e-10)
    expected = transfer(m.A, m.B, m.C, m.D, FREQUENCIES)
    assert_allclose(sid.frequency_response(m, FREQUENCIES).response, expected, atol=1e-10)


def test_step_response_is_the_simulation_of_a_step_about_the_offsets():
    y = sid.simulate(MODEL, np.tile(MODEL.u_offset + np.array([0, 1]), (100, 1)))
    assert_allclose(sid.step_response(MODEL)[..., 1], y - MODEL.y_offset, atol=1e-12)


def test_a_sine_in_hertz_comes_out_with_that_magnitude_and_phase():
    model = sid.StateSpace(A=MODEL.A / 2, B=MODEL.B, C=MODEL.C, D=MODEL.D, dt=0.01)
    angle = 2 * np.pi * 7.0 * 0.01 * np.arange(100)[:, None]
    found = sid.frequency_response(model, [1.0, 3.0, 5.0, 7.0])
    steady = found.magnitude[-1, :, 0] * np.sin(angle + found.phase[-1, :, 0])
    assert_allclose(sid.simulate(model, np.sin(angle) * [1, 0])[50:], steady[50:], atol=1e-10)


def test_without_inputs_the_innovations_drive_the_response():
    A, C, Q, R, S = MODEL.A, MODEL.C, MODEL.Q, MODEL.R, MODEL.S
    P = solve_discrete_are(A.T, C.T, Q, R, s=S)
    K = (A @ P @ C.T + S) @ np.linalg.inv(C @ P @ C.T + R)
    found = sid.frequency_response(sid.StateSpace(A=A, C=C, Q=Q, R=R, S=S))
    assert found.frequencies[-1] == 0.5
    assert_allclose(found.response, transfer(A, K, C, np.eye(2), found.frequencies), atol=1e-8)


def test_responses_compose_with_jit_vmap_and_grad():
    def size(scale):
        model = sid.StateSpace(A=scale * MODEL.A, B=MODEL.B, C=MODEL.C, D=MODEL.D)
        gains = sid.frequency_response(model, FREQUENCIES).magnitude
        return gains.sum() + sid.step_response(model).mean()

    slopes = jax.jit(jax.vmap(jax.grad(size)))(jnp.array([0.5, 0.9]))
    differences = [(size(s + 1e-6) - size(s - 1e-6)) / 2e-6 for s in (0.5, 0.9)]
    assert_allclose(slopes, differences, rtol=1e-3)


def test_radians_and_huge_results_are_refused():
    with pytest.raises(ValueError, match=r"nothing above 0\.5.*2 pi"):
        sid.frequency_response(MODEL, [1.0, np.pi])
    with pytest.raises(ValueError, match=r"memory.*fewer steps"):
        sid.step_response(MODEL, 10**9)
