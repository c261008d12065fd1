import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

from . import reference

pytestmark = pytest.mark.slow

PLANT = random_system(4, 2, noise=0.5)


def test_the_true_order_is_found_and_the_criteria_show_why():
    for seed in range(10):
        fit = sid.fit_subspace(sample(PLANT, 2000, seed=seed), horizon=10)
        assert fit.order == fit.criterion.argmin() == 4
    assert fit.horizon_criterion is None


def test_a_chosen_order_gives_the_model_of_that_order():
    data = sample(PLANT, 2000)
    chosen, told = sid.fit_subspace(data, horizon=10), sid.fit_subspace(data, order=4, horizon=10)
    for name in ("A", "C", "Q", "R", "S", "y_offset"):
        assert_allclose(getattr(chosen.model, name), getattr(told.model, name), atol=1e-9)


def test_the_horizon_follows_the_aic_of_dense_arx_fits():
    y = sample(PLANT, 2000).y
    fit = sid.fit_subspace(y, order=4)
    z = reference.windows([(y - y.mean(0)) / y.std(0)], len(fit.horizon_criterion))
    z = z - z.mean(0)
    for lags in (1, 5, 20):
        past = z[:, -1 - lags : -1].reshape(len(z), -1)
        error = z[:, -1] - past @ np.linalg.lstsq(past, z[:, -1])[0]
        aic = np.linalg.slogdet(error.T @ error / len(z))[1] + 4 * (2 * lags + 1) / len(z)
        assert_allclose(fit.horizon_criterion[lags], aic, atol=3e-3)
    assert 1.5 < fit.horizon / fit.horizon_criterion.argmin() < 2.7


def test_white_noise_gives_a_model_without_dynamics(rng):
    y = rng.standard_normal((2000, 2)) * [1, 30] + 5
    model = sid.fit_subspace(y, horizon=10).model
    assert not model.A.any() and not model.C.any()
    ahead = sid.forecast(model, y, 5)
    assert_allclose(ahead.mean[0], y.mean(0), atol=0.3)
    assert_allclose(ahead.std[0], y.std(0), rtol=0.02)


@pytest.mark.parametrize("given", [{"order": 4}, {"horizon": 10}])
def test_under_jit_the_message_says_what_to_pass(given):
    with pytest.raises(ValueError, match="Pass both as Python ints"):
        jax.jit(lambda y: sid.fit_subspace(y, **given))(np.ones((100, 2)))


def test_the_sweep_scores_each_ridge_by_the_forecasts_of_its_own_fit():
    train, valid = sample(PLANT, 2000).y * [1, 30] + 5, sample(PLANT, 400, seed=1).y * [1, 30] + 5
    ridges = [3.0, 0.01, 0.5]
    sweep = sid.sweep_subspace(train, order=4, horizon=10, ridges=ridges, valid=valid, steps=7)
    history, targets = np.split(reference.windows([valid], 17), [10], axis=1)
    baseline = np.linalg.norm((train.mean(0) - targets) / train.std(0))
    models = [sid.fit_subspace(train, order=4, horizon=10, ridge=ridge).model for ridge in ridges]
    for model, error, radius in zip(models, sweep.error, sweep.radius, strict=True):
        ahead = np.array(sid.forecast(model, list(history), 7).mean)
        assert_allclose(error, np.linalg.norm((ahead - targets) / train.std(0)) / baseline, 2e-3)
        assert_allclose(radius, np.abs(np.linalg.eigvals(model.A)).max())
    assert sweep.ridge == 0.01
    assert_allclose(sweep.model.A, models[1].A, atol=1e-8)
    assert_allclose(sweep.model.Q, models[1].Q, atol=1e-8)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"ridges": [1, -1]}, "negative"),
        ({"valid": np.ones((8, 2))}, "too little to validate on"),
        ({"valid": np.ones((80, 3))}, "same channels"),
    ],
)
def test_the_sweep_refuses_bad_arguments(rng, arguments, message):
    with pytest.raises(ValueError, match=message):
        sid.sweep_subspace(rng.standard_normal((500, 2)), order=4, horizon=10, **arguments)


def test_gaps_in_the_inputs_count_after_a_complete_record_of_the_same_shape():
    data = sample(random_system(2, 1, 1), 1000)
    sid.fit_subspace(data, horizon=4)
    u = np.where(np.arange(1000)[:, None] % 200 // 10 == 5, np.nan, data.u)
    chosen = sid.fit_subspace(sid.Data(data.y, u), horizon=4)
    told = sid.fit_subspace(sid.Data(data.y, u), order=chosen.order, horizon=4)
    assert_allclose(chosen.model.D, told.model.D, atol=1e-8)


def test_concrete_jax_data_may_choose_its_order_and_forecast_inside_a_callers_jit():
    y = jax.numpy.asarray(sample(PLANT, 9000).y)

    def scaled(factor):
        return factor * sid.forecast(sid.fit_subspace(y, horizon=4).model, y, 3).mean

    assert_allclose(jax.jit(scaled)(2.0), scaled(2.0), rtol=1e-5)


def test_many_outputs_and_states_give_the_true_response_to_the_inputs():
    plant = random_system(24, 16, 2, noise=1e-4)
    trials = [sample(plant, length, seed=length) for length in (900, 1500)]
    data = sid.Data([trial.y for trial in trials], [trial.u for trial in trials])
    model = sid.fit_subspace(data, order=24, horizon=4, stable=False).model
    assert_allclose(*(reference.impulse_response(m, 10) for m in (model, plant)), atol=1e-2)


def test_the_sweep_validates_elsewhere_if_a_sensor_is_dead_for_the_last_fifth():
    y = sample(random_system(2, 2), 10_000).y
    whole = sid.sweep_subspace(y, order=2, horizon=3, ridges=[0, 3])
    y[7_900:, 0] = np.nan
    sweep = sid.sweep_subspace(y, order=2, horizon=3, ridges=[0, 3])
    assert_allclose(sweep.error, whole.error, rtol=0.05)


def test_the_sweep_takes_traced_held_out_data_beside_a_concrete_record(rng):
    y = rng.standard_normal((210, 1))
    error = jax.eval_shape(lambda v: sid.sweep_subspace(y, valid=v, order=1, horizon=2).error, y)
    assert error.shape == (16,)
