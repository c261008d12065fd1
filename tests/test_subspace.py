import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal
from scipy.linalg import block_diag, solve_discrete_are

import jaxsysid as sid
from jaxsysid.datasets import oscillators, random_system, sample

from . import reference

PLANT, DRIVEN = random_system(4, 2, noise=0.5), random_system(4, 2, 2, noise=0.5)


def fit(data, **settings):
    return sid.fit_subspace(data, **{"order": 4, "horizon": 10} | settings)


@pytest.mark.parametrize("plant", [PLANT, DRIVEN], ids=["outputs only", "with inputs"])
@pytest.mark.parametrize("broken", [False, True], ids=["whole", "trials and gaps"])
def test_correlations_and_predictor_equal_a_dense_computation(rng, plant, broken):
    records = [sample(plant, n, seed=n) for n in ([900, 15, 1100] if broken else [2000])]
    ys = [reference.with_gaps(rng, data.y * [1, 30] + 5, 0.004 * broken) for data in records]
    us = [data.u for data in records] if plant.n_inputs else None
    result = fit(sid.Data(ys, us))
    past, future = reference.past_and_future(ys, 10, us)
    assert_allclose(result.correlations, reference.correlations(past, future), atol=1e-10)
    assert_allclose(result.predictor, np.linalg.lstsq(past, future)[0].T, atol=1e-8)


def test_observability_is_the_weighted_singular_vectors_with_the_ridge_in_the_whitening():
    y = sample(PLANT, 2000).y * [1, 30]
    result = fit(y, ridge=0.3)
    past, future = reference.past_and_future([y / y.std(0)], 10)
    Lp, Lf = (np.linalg.cholesky(x.T @ x / len(x) + 0.3 * np.eye(20)) for x in (past, future))
    U, s, _ = np.linalg.svd(np.linalg.inv(Lf) @ future.T @ past @ np.linalg.inv(Lp).T / len(past))
    O = np.tile(y.std(0), 10)[:, None] * Lf @ U[:, :4] * np.sqrt(s[:4])
    assert_allclose(result.correlations, s, atol=1e-10)
    assert_allclose(result.observability @ result.observability.T, O @ O.T, atol=1e-7)
    assert_allclose(result.model.C, result.observability[:2])


@pytest.mark.parametrize("plant", [PLANT, DRIVEN], ids=["outputs only", "with inputs"])
def test_poles_impulse_response_and_autocovariance_converge(plant):
    def errors(samples, seed):
        model = fit(sample(plant, samples, seed=seed)).model
        measures = [reference.autocovariance] + [reference.impulse_response] * bool(plant.n_inputs)
        relative = [
            np.linalg.norm(f(model) - f(plant)) / np.linalg.norm(f(plant)) for f in measures
        ]
        return [reference.pole_error(model.A, plant.A), *relative]

    short, long = (np.mean([errors(n, seed) for seed in range(3)], 0) for n in (2000, 200_000))
    assert np.all(long < short / 4)
    assert np.all(long < 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("ridge", [0, 0.1])
def test_a_plant_that_outlasts_the_horizon_gets_its_own_autocovariance_and_bands(ridge):
    plant = oscillators([0.05, 0.14], damping=0.005, outputs=2, noise=0.5)
    model = fit(sample(plant, 200_000), ridge=ridge).model
    ours, true = reference.autocovariance(model), reference.autocovariance(plant)
    assert np.linalg.norm(ours - true) < 0.1 * np.linalg.norm(true)
    history = np.zeros((2000, 2))
    assert_allclose(*(sid.forecast(m, history, 20).std for m in (model, plant)), rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("plant", [PLANT, DRIVEN], ids=["outputs only", "with inputs"])
def test_95_percent_bands_cover(rng, plant, gaps):
    train, test = sample(plant, 4000), sample(plant, 40_000, seed=1)
    u = None if train.u is None else reference.with_gaps(rng, train.u, gaps / 4)
    model = fit(sid.Data(reference.with_gaps(rng, train.y, gaps), u)).model
    y, u = test.y.reshape(-1, 40, 2), None if u is None else test.u.reshape(-1, 40, 2)
    history = sid.Data(list(y[:, :30]), None if u is None else list(u[:, :30]))
    ahead = sid.forecast(model, history, 10, u=None if u is None else list(u[:, 30:]))
    inside = np.abs(np.array(ahead.mean) - y[:, 30:]) < 1.96 * np.array(ahead.std)
    assert 0.93 < inside.mean() < 0.97
    assert 0.93 < inside[:, 0].mean() < 0.97
    assert reference.pole_error(model.A, plant.A) < 0.03


def test_the_gain_solves_the_riccati_equation_of_the_noise_model():
    model = fit(sample(DRIVEN, 2000)).model
    A, C, Q, R, S = model.A, model.C, model.Q, model.R, model.S
    P = solve_discrete_are(A.T, C.T, Q, R, s=S)
    assert_allclose(model.K, (A @ P @ C.T + S) @ np.linalg.inv(C @ P @ C.T + R), atol=1e-8)
    assert np.linalg.eigvalsh(np.block([[Q, S], [S.T, R]]))[0] > -1e-14


@given(st.lists(st.integers(-6, 6), min_size=4, max_size=4), st.sampled_from([0, 1e3, -1e6]))
def test_units_and_offsets_change_nothing(powers, offset):
    data, scale = sample(DRIVEN, 2000), 10.0 ** np.array(powers)
    moved = sid.Data((data.y + offset) * scale[:2], (data.u - offset) * scale[2:])
    model, plain = fit(moved).model, fit(data).model
    assert reference.pole_error(model.A, plain.A) < 1e-8
    for steps in (None, 1):
        assert_allclose(
            sid.score(model, moved, steps=steps), sid.score(plain, data, steps=steps), 1e-6
        )


@pytest.mark.slow
def test_constant_and_duplicated_channels_are_ordinary():
    y = sample(PLANT, 2000).y
    messy = np.c_[y, y[:, 0], np.full(2000, 0.1)]
    model, clean = fit(messy).model, fit(y).model
    assert reference.pole_error(model.A, clean.A) < 5e-3
    ahead, expected = sid.forecast(model, messy, 5), sid.forecast(clean, y, 5)
    assert_allclose(ahead.mean[:, :2], expected.mean, atol=0.05)
    assert_allclose(ahead.mean[:, 2:], np.c_[ahead.mean[:, 0], np.full(5, 0.1)], atol=1e-6)
    assert_allclose(sid.score(model, messy), [*sid.score(clean, y)[[0, 1, 0]], 100], atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("order", [4, 7])
def test_noise_free_data_gives_the_exact_plant_even_at_too_high_an_order(rng, order):
    u = rng.standard_normal((2000, 2)) + 3
    data = sid.Data(sid.simulate(DRIVEN, u, x0=np.ones(4)) + 7, u)
    model = fit(data, order=order).model
    assert_allclose(
        reference.impulse_response(model), reference.impulse_response(DRIVEN), atol=1e-8
    )
    history, future = data.split(0.99)
    assert_allclose(sid.forecast(model, history, 20, u=future.u).mean, future.y, atol=1e-6)


@pytest.mark.parametrize("noise", [1e-13, 1e-10, 1e-8, 1e-7, 1e-5])
def test_spare_states_cost_no_more_than_the_noise(rng, noise):
    u = rng.standard_normal((2000, 2)) + 3
    y = sid.simulate(DRIVEN, u) + 7
    history, future = sid.Data(y + noise * rng.standard_normal(y.shape), u).split(0.99)
    ahead = sid.forecast(fit(history, order=7).model, history, 20, u=future.u)
    assert np.abs(ahead.mean - y[-20:]).max() < 10 * noise + 1e-10
    assert ahead.std.max() < 10 * noise + 1e-10


@pytest.mark.slow
def test_each_trial_and_each_gap_in_the_inputs_starts_afresh(rng):
    us = [rng.standard_normal((length, 2)) for length in (900, 15, 1100)]
    ys = [sid.simulate(DRIVEN, u, x0=50 * rng.standard_normal(4)) for u in us]
    us[0][300:340] = us[2][77, 1] = ys[2][500] = np.nan
    model = fit(sid.Data(ys, us)).model
    assert_allclose(
        reference.impulse_response(model), reference.impulse_response(DRIVEN), atol=1e-8
    )


def test_without_feedthrough_D_is_zero():
    plant = sid.StateSpace(A=DRIVEN.A, B=DRIVEN.B, C=DRIVEN.C, R=[0.01, 0.01])
    model = fit(sample(plant, 2000), feedthrough=False).model
    assert not model.D.any()
    assert_allclose(reference.impulse_response(model), reference.impulse_response(plant), atol=0.02)


def test_correlations_stay_accurate_where_the_gram_matrix_has_no_digits(rng):
    y = signal.sosfilt(signal.butter(8, 0.08, output="sos"), rng.standard_normal((2000, 2)), 0)
    past, future = reference.past_and_future([y], 10)
    assert np.linalg.cond(past) > 1e8
    assert_allclose(fit(y).correlations, reference.correlations(past, future), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("radius", [1.0, 1.01])
def test_growing_and_undamped_records_keep_their_poles(rng, radius, noise):
    A = block_diag(reference.rotation(radius, 0.3), reference.rotation(1, 1.1))
    y = reference.free_response(A, PLANT.C, np.ones(4), 520) + 3
    measured = y[:500] + noise * rng.standard_normal((500, 2))
    model = fit(measured).model
    assert reference.pole_error(model.A, A) < 1e-9 + noise / 50
    error = sid.forecast(model, measured, 20).mean - y[500:]
    assert np.abs(error).max() < (1e-7 + noise) * np.abs(y).max()
    assert sid.spectral_radius(fit(measured, stable=True).model) <= 1 + 1e-7


@pytest.mark.slow
def test_a_growing_plant_with_inputs_is_kept():
    plant = random_system(4, 2, 2, radius=1.01, noise=0.01)
    data = sample(plant, 700)
    model = fit(data).model
    assert reference.pole_error(model.A, plant.A) < 1e-3
    assert sid.score(model, data).min() > 98


def test_an_integrator_follows_the_mean_of_its_input(rng):
    plant = sid.StateSpace(A=np.diag([1, 0.5, -0.3, 0.8]), B=DRIVEN.B, C=DRIVEN.C)
    u = rng.standard_normal((2000, 2)) + 0.5
    data = sid.Data(sid.simulate(plant, u), u)
    assert sid.score(fit(data).model, data).min() > 99.99


def test_a_ramp_is_continued():
    t = np.arange(520)[:, None]
    y = 0.1 * t * [1, 2] + np.sin(0.5 * t + [0, 1])
    assert_allclose(sid.forecast(fit(y[:500]).model, y[:500], 20).mean, y[500:], atol=1e-3)


@pytest.mark.slow
def test_stable_plants_get_stable_models_from_short_records():
    records = [sample(random_system(4, 2, radius=0.995, seed=s), 120, seed=s) for s in range(40)]
    raw = [sid.spectral_radius(fit(data, order=8, stable=False).model) for data in records]
    auto = [sid.spectral_radius(fit(data, order=8).model) for data in records]
    assert max(raw) > 1.001
    assert max(auto) <= 1 + 1e-7


# The best score of SIPPY, PSID and nfoursid on each record of DaISy (De Moor, KU Leuven).
BEST_PEER = {
    "CD_player_arm": (8, 15, 73.1),
    "dryer": (4, 15, 85.1),
    "evaporator": (4, 10, 48.2),
    "glassfurnace": (5, 10, 50.0),
    "robot_arm": (6, 15, 97.4),
    "steamgen": (8, 15, 75.9),
}


def daisy(record, name):
    arrays = record(f"daisy_{name}")
    return sid.Data(arrays["y"], arrays["u"]).split(2 / 3)


@pytest.mark.slow
def test_real_records_match_the_best_subspace_peer(record):
    margins = []
    for name, (order, horizon, peer) in BEST_PEER.items():
        train, test = daisy(record, name)
        margins.append(
            sid.score(fit(train, order=order, horizon=horizon).model, test).mean() - peer
        )
    assert min(margins) > -2.5, margins
    assert np.mean(margins) > 0


@pytest.mark.parametrize("name, order, horizon", [("flutter", 6, 15), ("powerplant", 4, 5)])
def test_hard_records_give_stable_finite_models(record, name, order, horizon):
    train, test = daisy(record, name)
    model = fit(train, order=order, horizon=horizon).model
    assert np.abs(np.linalg.eigvals(model.A)).max() < 1
    assert np.isfinite(sid.score(model, test)).all()


def test_cca_of_two_tables_equals_a_dense_computation(rng):
    a = rng.standard_normal((400, 5)) * np.logspace(-4, 4, 5) + 3
    b = a / a.std(0) @ rng.standard_normal((5, 3)) + 2 * rng.standard_normal((400, 3))
    result = sid.cca(a, b, rank=2)
    expected = reference.correlations(a - a.mean(0), b - b.mean(0))[:2]
    assert_allclose(result.correlations, expected, atol=1e-10)
    variates = np.c_[(a - result.a_mean) @ result.a_weights, (b - result.b_mean) @ result.b_weights]
    joint = np.block([[np.eye(2), np.diag(expected)], [np.diag(expected), np.eye(2)]])
    assert_allclose(variates.T @ variates / 400, joint, atol=1e-9)
