import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal

import jaxsysid as sid

pytestmark = pytest.mark.slow

SAMPLES = 20_000


def closed_loop(plant, gain, references, rng, noise=1.0):
    """`u[t] = references[t] - gain y[t]`, with white noise on the state and on the outputs."""
    A, B, C = plant.A, plant.B, plant.C
    w, v = (noise * rng.standard_normal((len(references), len(M))) for M in (A, C))
    poles, modes = np.linalg.eig(A - B @ gain @ C)
    drive = np.linalg.solve(modes, ((references - v @ gain.T) @ B.T + w).T)
    x = modes @ [
        signal.lfilter([0, 1], [1, -pole], d) for pole, d in zip(poles, drive, strict=True)
    ]
    y = (C @ x).real.T + v
    return sid.Data(y, references - y @ gain.T)


def scalar_loop(pole, rng, references=None, noise=1.0):
    plant = sid.StateSpace(A=[[pole]], B=[[1.0]], C=[[1.0]])
    references = rng.standard_normal((SAMPLES, 1)) if references is None else references
    return closed_loop(plant, np.array([[pole - 0.4 * np.sign(pole)]]), references, rng, noise)


def fit(data, **settings):
    return sid.fit_subspace(data, **{"order": 1, "horizon": 10} | settings)


def pole_and_gain(result):
    return result.model.A.item(), (result.model.C @ result.model.B).item()


def test_feedback_is_noticed_and_its_bias_avoided(rng):
    data = scalar_loop(0.9, rng)
    result = fit(data)
    assert (result.method, result.model.D.item()) == ("ssarx", 0)
    assert_allclose(pole_and_gain(result), [0.9, 1], atol=0.03)
    biased = fit(data, method="cca")
    assert biased.method == "cca"
    assert abs(pole_and_gain(biased)[1] - 1) > 0.2


@pytest.mark.parametrize("noise", [1.0, 0.1, 0.01])
@pytest.mark.parametrize("pole", [1.05, 1.3, -1.2])
def test_a_stabilised_plant_comes_back_unstable(rng, pole, noise):
    assert_allclose(pole_and_gain(fit(scalar_loop(pole, rng, noise=noise))), [pole, 1], atol=0.04)


def test_a_smooth_reference_is_enough(rng):
    references = signal.lfilter(*signal.butter(4, 0.1), rng.standard_normal((SAMPLES, 1)), axis=0)
    result = fit(scalar_loop(0.9, rng, 3 * references, noise=0.1))
    assert_allclose(pole_and_gain(result), [0.9, 1], atol=0.05)


def test_the_ridge_does_not_bias_ssarx(rng):
    assert_allclose(pole_and_gain(fit(scalar_loop(0.9, rng), ridge=1.0)), [0.9, 1], atol=0.03)


def test_an_input_that_is_only_feedback_is_refused(rng):
    with pytest.raises(ValueError, match="nothing but feedback"):
        fit(scalar_loop(0.9, rng, np.zeros((SAMPLES, 1))), method="ssarx")


INPUTS = {
    "white": lambda e: e,
    "slow": lambda e: signal.lfilter([1], [1, -0.95], e),
    "band-limited": lambda e: signal.sosfilt(signal.butter(6, 0.1, output="sos"), e),
    "moving average": lambda e: np.convolve(e, np.ones(20), "same"),
    "held": lambda e: np.repeat(np.sign(e), 10)[:SAMPLES],
    "periodic": lambda e: np.resize(e[:127], SAMPLES),
    "chirp": lambda e: signal.chirp(np.arange(SAMPLES), 0, SAMPLES, 0.2),
}


@pytest.mark.parametrize("kind", INPUTS)
@given(noise=st.sampled_from([0, 1e-3, 0.03, 0.3, 1]), radius=st.sampled_from([0.7, 0.97]))
def test_an_open_loop_is_never_taken_for_a_closed_one(kind, noise, radius):
    rng = np.random.default_rng(0)
    u = INPUTS[kind](rng.standard_normal(SAMPLES))
    y = signal.lfilter([0.5, 1, 0.3], np.poly(radius * np.exp([0.2j, -0.2j, -0.1])).real, u)
    assert fit(sid.Data(y / y.std() + noise * rng.standard_normal(SAMPLES), u)).method == "cca"


@pytest.mark.parametrize("gain", [0, 0.01])
def test_noise_that_the_plant_integrates_does_not_bend_its_gain(gain):
    plant = sid.StateSpace(A=[[1.0]], B=[[1.0]], C=[[1.0]])
    for rng in map(np.random.default_rng, range(4)):
        data = closed_loop(plant, np.array([[gain]]), rng.standard_normal((SAMPLES, 1)), rng)
        assert_allclose(pole_and_gain(fit(data)), (1, 1), atol=0.07)
