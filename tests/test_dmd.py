import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsysid as sid

from . import reference


def top_rows(fit):
    return fit.A[: fit.model.n_outputs], fit.B[: fit.model.n_outputs]


@given(seed=st.integers(0, 1000), ridge=st.sampled_from([0, 1e-6, 0.1, 30, 1e5]))
def test_equals_the_dense_formula_in_float64_with_64_bit_mode_off(seed, ridge):
    x = np.random.default_rng(seed).standard_normal((300, 7)).cumsum(0)
    X0, X1 = x[:-1].T, x[1:].T
    fit = sid.fit_dmd(x, ridge=ridge)
    assert not jax.config.jax_enable_x64
    assert isinstance(fit.A, np.ndarray)
    assert_allclose(fit.A, X1 @ X0.T @ np.linalg.inv(X0 @ X0.T + ridge * np.eye(7)), atol=1e-9)
    assert_allclose(fit.model.A, fit.A, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [5, 120], ids=["tall", "wide"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"rank": 4}, {"delays": 3, "center": True}, {"rank": 6, "delays": 8, "center": True}],
    ids=str,
)
def test_ridge_rank_delays_inputs_centring_trials_and_gaps_combine(rng, outputs, settings):
    ys = [3 + rng.standard_normal((length, outputs)) for length in (60, 1, 45)]
    us = [1 + rng.standard_normal((len(y), 2)) for y in ys]
    ys[0][20, 1] = us[2][30, 0] = us[0][-1, 1] = np.nan
    for ridge in (0, 2.0):
        fit = sid.fit_dmd(sid.Data(ys, us), ridge=ridge, **settings)
        A, B = reference.dmd(ys, us, ridge=ridge, **settings)
        assert_allclose(np.hstack(top_rows(fit)), np.hstack([A, B]), atol=1e-9)

    d, model = settings.get("delays", 1), fit.model
    coming = rng.standard_normal((4, 2))
    y, u = list(ys[2] - model.y_offset), list(us[2] - model.u_offset)
    for step in coming:
        y.append(A @ np.ravel(y[: -d - 1 : -1]) + B @ np.ravel(u[: -d - 1 : -1]))
        u.append(step - model.u_offset)
    ahead = sid.forecast(model, sid.Data(ys[2][-d:], us[2][-d:]), 4, u=coming)
    assert_allclose(ahead.mean, y[-4:] + model.y_offset, atol=1e-6)


def test_delays_give_a_companion_matrix_with_the_poles_of_the_model():
    truth = reference.rotation(0.97, 0.4)
    y = reference.free_response(truth, np.ones((1, 2)), np.ones(2), 80)
    fit = sid.fit_dmd(y, delays=2)
    assert_allclose(fit.A[1], [1, 0])
    assert reference.pole_error(fit.A, truth) < 1e-9
    assert reference.pole_error(fit.model.A, truth) < 1e-9


@pytest.mark.parametrize("shape", [(200, 8), (30, 70)])
def test_rank_deficient_data_gives_the_solution_of_least_norm(rng, shape):
    x = rng.standard_normal((shape[0], 4)) @ rng.standard_normal((4, shape[1]))
    x[:, 0], x[:, 1] = 0, x[:, 2]
    x[-1] += 1
    assert_allclose(sid.fit_dmd(x).A, (np.linalg.pinv(x[:-1], 1e-10) @ x[1:]).T, atol=1e-9)


def test_stays_accurate_when_the_gram_matrix_has_lost_every_digit(rng):
    mixing = np.linalg.qr(rng.standard_normal((8, 8)))[0]
    x = rng.standard_normal((200, 8)) * np.logspace(0, -9, 8) @ mixing
    expected = np.linalg.lstsq(x[:-1], x[1:])[0].T
    assert np.linalg.norm(sid.fit_dmd(x).A - expected) < 1e-4 * np.linalg.norm(expected)


def test_channels_far_apart_in_scale_and_large_offsets_change_no_pole():
    y = sid.datasets.sample(sid.datasets.random_system(8, 8), 200).y
    plain, scale = sid.fit_dmd(y, center=True), np.logspace(-5, 5, 8)
    scaled = sid.fit_dmd((y + 1e6) * scale, center=True)
    assert_allclose(scaled.A * scale / scale[:, None], plain.A, atol=1e-7)
    ahead = sid.forecast(scaled.model, (y + 1e6) * scale, 5)
    expected = sid.forecast(plain.model, y, 5)
    assert_allclose(ahead.mean / scale - 1e6, expected.mean, atol=1e-6)
    assert_allclose(ahead.std / scale, expected.std, rtol=1e-6)


def test_constant_and_duplicated_channels_forecast_as_themselves():
    y = sid.datasets.sample(sid.datasets.random_system(6, 6), 200).y
    messy = np.c_[y, y[:, 0], np.full(200, 0.1)]
    ahead = sid.forecast(sid.fit_dmd(messy, center=True).model, messy, 5).mean
    clean = sid.forecast(sid.fit_dmd(y, center=True).model, y, 5).mean
    assert_allclose(ahead, np.c_[clean, clean[:, 0], np.full(5, 0.1)], atol=1e-6)


def test_many_channels_never_form_a_square_array(rng):
    truth = reference.rotation(0.98, 0.3)
    y = reference.free_response(truth, rng.standard_normal((100_000, 2)), np.ones(2), 33)
    fit = sid.fit_dmd(y[:30], rank=2)
    assert fit.model.R.shape == (100_000,)
    assert reference.pole_error(fit.model.A, truth) < 1e-9
    assert_allclose(sid.forecast(fit.model, y[:30], 3).mean, y[30:], atol=1e-7)
    with pytest.raises(ValueError, match=r"memory.*\.model"):
        _ = fit.A


def test_the_gain_of_the_model_is_the_operator(rng):
    fit = sid.fit_dmd(rng.standard_normal((300, 7)))
    assert_allclose(fit.model.K, fit.A, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("outputs, settings", [(4, {}), (400, {"rank": 4})], ids=["tall", "wide"])
def test_forecast_bands_match_the_errors(outputs, settings):
    y = sid.datasets.sample(sid.datasets.random_system(4, outputs, noise=0.3), 1300).y
    model = sid.fit_dmd(y[:300], **settings).model
    ahead = sid.forecast(model, [y[t - 1 : t] for t in range(301, 1300, 5)], 1)
    errors = (np.concatenate(ahead.mean) - y[301::5]) / np.concatenate(ahead.std)
    assert 0.92 < np.mean(np.abs(errors) < 1.96) < 0.98


@pytest.mark.slow
def test_gaps_in_nearly_every_sample_still_give_the_operator(rng):
    y = sid.datasets.sample(sid.datasets.random_system(6, 20), 2000).y
    gappy = reference.with_gaps(rng, y, 0.2)
    assert len(reference.windows([gappy], 2)) < 5
    clean, filled = (sid.score(sid.fit_dmd(x).model, y).mean() for x in (y, gappy))
    assert filled > clean - 1
