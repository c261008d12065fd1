"""Exchange with python-control and SciPy, whose own simulations are the reference."""

import control
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from scipy import signal

import jaxsysid as sid

from . import reference

RNG = np.random.default_rng(0)
GENERAL, U = reference.general_model(RNG, inputs=2), RNG.standard_normal((100, 2))
MODEL = sid.StateSpace(
    **{name: getattr(GENERAL, name) for name in (*"ABCDQRS", "y_offset", "u_offset")},
    dt=0.25,
    output_names=["level", "flow 1.5 m"],
    input_names=["valve", "pump"],
)


def matrices(system):
    return [np.asarray(getattr(system, name)) for name in "ABCD"]


def test_both_libraries_simulate_an_exported_model_as_we_do():
    ours = sid.simulate(MODEL, U + MODEL.u_offset) - MODEL.y_offset
    theirs = control.forced_response(sid.to_control(MODEL), 0.25 * np.arange(100), U.T)
    assert_allclose(theirs.outputs.T, ours, rtol=0, atol=1e-10)
    assert_allclose(signal.dlsim(sid.to_scipy(MODEL), U)[1], ours, rtol=0, atol=1e-10)


def test_the_way_back_keeps_matrices_dt_and_names():
    named = sid.from_control(sid.to_control(MODEL))
    for back in (named, sid.from_scipy(sid.to_scipy(MODEL))):
        assert_equal((matrices(back), back.dt), (matrices(MODEL), 0.25))
    assert (named.output_names, named.input_names) == (("level", "flow 1_5 m"), ("valve", "pump"))
    assert sid.from_control(sid.to_control(GENERAL)).labels == GENERAL.labels


def test_a_model_without_inputs_makes_the_trip():
    model = sid.StateSpace(A=0.5, C=2.0)
    free = control.initial_response(sid.to_control(model), np.arange(3), [1.0]).outputs
    assert_allclose(free, [2, 1, 0.5])
    assert_equal(matrices(sid.from_control(sid.to_control(model))), matrices(model))
    assert_equal(matrices(sid.from_scipy(sid.to_scipy(model))), matrices(model))


def test_innovations_can_be_further_inputs():
    system = sid.to_control(sid.StateSpace(A=0.8, B=1, C=1, Q=0.16, R=1, S=0.4), noise=True)
    assert_allclose([system.B, system.D], [[[1, 0.4]], [[0, 1]]], atol=1e-9)
    assert system.input_labels == ["u0", "innovation of y0"]


def test_transfer_functions_and_continuous_systems_are_sampled():
    pole = np.exp(-0.2)
    expected = 1.5 * (1 - pole ** np.arange(20))
    for model in (
        sid.from_control(control.tf([3], [1, 2]), dt=0.1),
        sid.from_scipy(signal.lti([3], [1, 2]), dt=0.1),
        sid.from_control(control.tf([1.5 * (1 - pole)], [1, -pole], True), dt=0.1),
    ):
        assert model.dt == 0.1
        assert_allclose(reference.impulse_response(model, 19).cumsum(), expected, atol=1e-12)


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([1.0, 1e6]))
def test_to_continuous_undoes_a_zero_order_hold(seed, integrator, unit):
    rng = np.random.default_rng(seed)
    A, B, C, D = (rng.standard_normal(shape) for shape in [(4, 4), (4, 2), (3, 4), (3, 2)])
    A[0] *= not integrator
    Ad, Bd, *_ = signal.cont2discrete((A, B, C, D), 0.2)
    T = np.array([1, unit, 1, 1 / unit])[:, None]
    model = sid.StateSpace(A=T * Ad / T.T, B=T * Bd, C=C / T.T, D=D, dt=0.2)
    found = sid.to_continuous(model)
    assert_allclose(np.hstack([found.A / T * T.T, found.B / T]), np.hstack([A, B]), atol=1e-8)
    assert_allclose(found.to_discrete(0.2).B / T, Bd, atol=1e-8)
    assert sid.to_control(found).isctime(strict=True) and sid.to_scipy(found).dt is None


def test_a_double_integrator_has_a_continuous_form():
    found = sid.to_continuous(sid.StateSpace(A=[[1, 1], [0, 1]], B=[0.5, 1], C=[1, 0]))
    assert_allclose(np.hstack([found.A, found.B]), [[0, 1, 0], [0, 0, 1]], atol=1e-12)


def continuous(A):
    return sid.to_continuous(sid.StateSpace(A=A, C=np.ones((1, len(A)))))


TURN = reference.rotation(1, 0.7)
BAD = {
    "negative real pole, at -0.5.*no real logarithm": lambda: continuous(np.diag([0.9, -0.5])),
    "no real logarithm.*pure delay": lambda: continuous([[0.9, 1], [0, 0]]),
    "no real logarithm": lambda: continuous(TURN @ [[0, 1], [0, 0]] @ TURN.T),
    "real logarithm": lambda: continuous(TURN @ [[-0.5, 1], [0, -0.5]] @ TURN.T),
    r"continuous time.*to_discrete\(dt\)": lambda: sid.simulate(continuous([[0.5]]), steps=3),
    "continuous time.*Pass dt": lambda: sid.from_control(control.ss(-1, 1, 1, 0)),
    "in continuous time": lambda: sid.from_scipy(signal.lti([1], [1, 1])),
    "already discrete with dt=0.25": lambda: sid.from_scipy(sid.to_scipy(MODEL), dt=1),
    "continuous or discrete": lambda: sid.from_control(control.ss(0.5, 1, 1, 0, None)),
    "static gain": lambda: sid.from_control(control.ss([], [], [], 2, 0.1)),
    "is a tuple": lambda: sid.from_scipy(([1], [1, 1])),
}


@pytest.mark.parametrize("message", BAD)
def test_what_cannot_be_exchanged_says_why(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
