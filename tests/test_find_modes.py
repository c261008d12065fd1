import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal
from scipy.optimize import linear_sum_assignment

import jaxsysid as sid

from . import reference
from .test_closed_loop import closed_loop

DT, SAMPLES, HORIZON = 0.02, 5000, 30
FREQUENCY, DAMPING = np.array([2.5, 6.0]), 0.02
SHAPES = np.array([[1.0, 0.5], [-0.6, 1.0]])


def vibration(seed, *, damping=DAMPING, shapes=SHAPES, frequency=FREQUENCY, noise=0.3, u=None):
    """Modes of unit variance under white forces, and under `u` if given."""
    rng, settle = np.random.default_rng(seed), 3000
    poles = np.exp(2 * np.pi * DT * frequency * (1j * np.sqrt(1 - damping**2) - damping))
    force = rng.standard_normal((len(poles), SAMPLES + settle, 2)) @ [1, 1j]
    force += 0 if u is None else np.pad(u, (settle, 0))
    modal = [
        signal.lfilter([np.sqrt(1 - abs(pole) ** 2)], [1, -pole], drive)[settle:].real
        for pole, drive in zip(poles, force, strict=True)
    ]
    return np.transpose(modal) @ shapes + noise * rng.standard_normal((SAMPLES, shapes.shape[1]))


def find(y, u=None, **options):
    return sid.find_modes(sid.Data(y, u, dt=DT), **{"horizon": HORIZON} | options)


def assert_found(found, frequency=FREQUENCY, damping=DAMPING):
    assert len(found.frequency) == len(frequency)
    assert np.all(np.abs(found.frequency - frequency) < 4 * found.frequency_std)
    assert np.all(np.abs(found.damping - damping) < 4 * found.damping_std)
    assert np.all(found.frequency_std < 0.01 * frequency)


def test_a_clean_decay_has_only_its_own_mode():
    time = np.arange(1000) * 0.02
    found = sid.find_modes(sid.Data(np.exp(-0.25 * time) * np.cos(4 * np.pi * time), dt=0.02))
    assert_allclose(found.frequency, [2], 1e-3)


def test_it_needs_nothing_but_the_data():
    found = sid.find_modes(sid.Data(vibration(0), dt=DT))
    assert_found(found)
    assert_allclose(found.shapes, SHAPES, atol=0.05)
    rates = np.log(found.poles) / DT
    assert_allclose(np.abs(rates) / (2 * np.pi), found.frequency)
    assert_allclose(-rates.real / np.abs(rates), found.damping)
    assert "frequency std" in repr(found)


def test_the_diagram_holds_every_pole_and_marks_those_of_the_modes():
    found = find(vibration(0), max_order=20)
    diagram = found.diagram
    assert_array_equal(np.unique(diagram.order[diagram.order > 3]), np.arange(4, 21))
    assert diagram.order.shape == diagram.frequency.shape == diagram.damping.shape
    assert 20 < diagram.stable.sum() < len(diagram.stable)
    own = found.frequency[diagram.mode[diagram.stable]]
    assert_allclose(diagram.frequency[diagram.stable], own, rtol=0.02)


@pytest.mark.slow
def test_intervals_cover_the_truth_95_times_in_100():
    covered = []
    for seed in range(200):
        found = find(vibration(seed))
        near = np.abs(found.frequency - FREQUENCY[:, None]).argmin(1)
        errors = np.array([found.frequency[near] - FREQUENCY, found.damping[near] - DAMPING])
        stds = np.array([found.frequency_std[near], found.damping_std[near]])
        covered.append(np.abs(errors) < 1.96 * stds)
    assert np.all((np.mean(covered, 0) >= 0.90) & (np.mean(covered, 0) <= 0.98))


@settings(max_examples=8)
@given(st.lists(st.floats(-6, 6), min_size=2, max_size=2), st.floats(-1e3, 1e3))
def test_units_and_offsets_change_only_the_shapes(exponents, offset):
    y, units = vibration(1), 10.0 ** np.array(exponents)
    plain, scaled = find(y), find((y + offset) * units)
    for name in ("frequency", "damping", "frequency_std", "damping_std"):
        assert_allclose(getattr(scaled, name), getattr(plain, name), rtol=1e-6)
    ratio = scaled.shapes / (plain.shapes * units)
    assert_allclose(ratio[:, 0], ratio[:, 1], rtol=1e-6)


@pytest.mark.parametrize("memory", [0, 0.8])
def test_noise_alone_has_no_modes(rng, memory):
    for _ in range(20):
        found = find(signal.lfilter([1], [1, -memory], rng.standard_normal((SAMPLES, 2)), axis=0))
        assert found.frequency.shape == found.damping_std.shape == (0,)
        assert found.shapes.shape == (0, 2) and not found.diagram.stable.any()


def test_light_damping_and_a_close_pair():
    assert_found(find(vibration(2, damping=0.002)), damping=0.002)
    pair = np.array([5.0, 5.05])
    assert_found(find(vibration(2, frequency=pair)), pair)


def test_noise_free_decays_are_exact():
    poles = np.array([0.999 * np.exp(0.3j), np.exp(1.1j)])
    found = find((poles ** np.arange(SAMPLES)[:, None]).real @ SHAPES)
    assert_allclose(found.poles, poles, atol=1e-7)
    assert np.all(found.frequency_std < 1e-4)


@pytest.mark.parametrize("second", [0, 2], ids=["constant", "duplicated"])
def test_one_channel_suffices_and_an_idle_one_does_no_harm(second):
    found = find(vibration(3)[:, :1] * [1, second] + 7)
    assert_found(found)
    assert_allclose(found.shapes[:, 1], second * found.shapes[:, 0], atol=1e-6)
    assert find(np.ones((SAMPLES, 2))).frequency.size == 0


def test_many_channels_with_gaps_keep_their_shapes(rng):
    shapes = rng.standard_normal((2, 150))
    found = find(reference.with_gaps(rng, vibration(4, shapes=shapes, noise=2), 0.1), horizon=8)
    assert_found(found)
    for shape, truth in zip(found.shapes, shapes, strict=True):
        assert abs(shape @ truth) > 0.99 * np.linalg.norm(shape) * np.linalg.norm(truth)


def test_windows_cross_neither_trials_nor_gaps(rng):
    trials = list(rng.permutation(vibration(5).reshape(-1, 250, 2)))
    trials[3][100:140, 0] = np.nan
    assert_found(find(trials))


def test_a_measured_input_lends_the_plant_none_of_its_own_resonance(rng):
    u = signal.lfilter([2], [1, -2 * 0.98 * np.cos(1.2), 0.98**2], rng.standard_normal(SAMPLES))
    y = vibration(6, u=u)
    assert np.abs(find(y).frequency - 1.2 / (2 * np.pi * DT)).min() < 0.1
    assert_found(find(y, u))


def test_the_three_storey_frame(record):
    frame = record("oma_3sl")
    found = sid.find_modes(sid.Data(frame["y"], dt=float(frame["dt"])))
    near = linear_sum_assignment(np.abs(found.frequency - frame["ref_fn"][:, None]))[1]
    assert 9 <= len(found.frequency) <= 11
    assert_allclose(found.frequency[near], frame["ref_fn"], rtol=0.005)


def test_the_timber_building(record):
    building = record("oma_palisaden")
    found = sid.find_modes(sid.Data(building["y"], dt=float(building["dt"])))
    assert_allclose(found.frequency[abs(found.frequency - 2) < 1], building["ref_fn"], rtol=0.01)


def test_bad_arguments_are_named():
    y = vibration(0)
    calls = {
        "cannot run under jit": lambda: jax.jit(sid.find_modes)(y),
        "too few samples": lambda: find(y[:150]),
        "at least 60 consecutive": lambda: find(y[:50]),
        "pass y.T": lambda: sid.find_modes(y.T),
        "order=100 is too large": lambda: find(y, max_order=100),
        "above the limit": lambda: find(y, max_order=10_000),
        "max_damping=5": lambda: find(y, max_damping=5),
        "ridge is negative": lambda: find(y, ridge=-1),
        "Channel 1 of y holds nothing": lambda: find(y * [1, np.nan]),
        "infinite": lambda: sid.find_modes(y * [1, np.inf]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_a_force_that_reacts_to_the_outputs_is_refused_but_a_filtered_one_is_not(rng):
    turn = 0.99 * np.exp(0.4j)
    A = [[turn.real, -turn.imag], [turn.imag, turn.real]]
    plant = sid.StateSpace(A=A, B=[[1.0], [0.0]], C=[[1.0, 0.0]])
    references = rng.standard_normal((SAMPLES, 1))
    loose, damped = (closed_loop(plant, np.array([[gain]]), references, rng) for gain in (0, 0.2))
    assert_allclose(sid.find_modes(loose, horizon=HORIZON).poles, [turn], atol=0.01)
    clean = closed_loop(plant, np.zeros((1, 1)), rng.standard_normal((4 * SAMPLES, 1)), rng, 0.02)
    decimated = sid.Data(*(signal.decimate(x, 4, axis=0) for x in (clean.y, clean.u)))
    assert np.abs(sid.find_modes(decimated, horizon=HORIZON).poles - turn**4).min() < 0.005
    with pytest.raises(ValueError, match="feedback"):
        sid.find_modes(damped, horizon=HORIZON)
