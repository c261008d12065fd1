import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample
from jaxsysid.estimators.cca import canonical

from . import reference
from .pcca_plant import (
    HALF,
    HORIZON,
    LONG,
    ORDER,
    OUTPUTS,
    PLANT,
    UNITS,
    fit,
    measure,
    standardised,
)


@pytest.fixture(scope="module")
def y():
    return measure()


@pytest.fixture(scope="module")
def model(y):
    return fit(y).model


def flatten(windows):
    """Windows in time order as rows `[past, newest first; future]`."""
    rows = np.concatenate([windows[..., HORIZON - 1 :: -1, :], windows[..., HORIZON:, :]], -2)
    return rows.reshape(*windows.shape[:-2], -1)


def joint(model):
    """The loadings and the covariance of those rows."""
    F = np.vstack([model.F2, model.F1])
    return F, F @ F.T + block_diag(model.Psi2, model.Psi1)


def dense_posterior(model, window):
    F, cov = joint(model)
    z = flatten(window - model.mean)
    seen = ~np.isnan(z)
    gain = np.linalg.solve(cov[np.ix_(seen, seen)], F[seen]).T
    return gain @ z[seen], np.eye(model.order) - gain @ F[seen]


def dense_likelihood(model, trials):
    cov, total = joint(model)[1], 0
    scale = np.sqrt(np.diag(cov))
    for y in trials:
        for z in flatten(sliding_window_view(y, 2 * HORIZON, 0).swapaxes(1, 2) - model.mean):
            if (seen := ~np.isnan(z)).any():
                unit = (cov / np.outer(scale, scale))[np.ix_(seen, seen)]
                total += multivariate_normal(cov=unit).logpdf((z / scale)[seen])
                total -= np.log(scale[seen]).sum()
    return total


@pytest.mark.parametrize("ridge", [0, 0.3])
def test_the_closed_form_satisfies_its_identities(y, ridge):
    result = fit(y, ridge=ridge)
    model, S = result.model, result.correlations[:ORDER]
    past, future = reference.past_and_future([y], HORIZON)
    extra = ridge * np.diag(np.tile(y.var(0), HORIZON))
    roots = []
    for x, F, Psi in ((past, model.F2, model.Psi2), (future, model.F1, model.Psi1)):
        cov = x.T @ x / len(x) + extra
        assert_allclose(standardised(F @ F.T + Psi), standardised(cov), atol=1e-10)
        roots.append(np.linalg.cholesky(cov))
    white_past, white_future = (
        np.linalg.solve(roots[0], past.T),
        np.linalg.solve(roots[1], future.T),
    )
    U, s, Vt = np.linalg.svd(white_future @ white_past.T / len(past))
    cross = roots[1] @ U[:, :ORDER] * s[:ORDER] @ Vt[:ORDER] @ roots[0].T
    assert_allclose(result.correlations, s, atol=1e-10)
    assert_allclose(standardised(model.F1 @ model.F2.T), standardised(cross), atol=1e-9)
    for side in ("past", "future"):
        assert_allclose(model.posterior(**{side: y[:HORIZON]}).cov, np.diag(1 - S), atol=1e-10)


def test_the_loadings_are_the_forward_and_the_backward_observability():
    model = fit(sample(PLANT, 200_000).y).model
    forward = model.to_state_space()
    A, C = forward.A, forward.C
    powers = [np.linalg.matrix_power(A, t) for t in range(HORIZON)]
    assert reference.pole_error(A, PLANT.A) < 0.005
    assert_allclose(model.F1, np.vstack([C @ power for power in powers]), atol=0.02)
    assert_allclose(
        model.F2, np.vstack([model.F2[:OUTPUTS] @ power.T for power in powers]), atol=0.02
    )
    truth = reference.autocovariance(PLANT)
    assert_allclose(reference.autocovariance(forward), truth, atol=0.03 * np.abs(truth).max())


@pytest.mark.slow
def test_the_state_space_is_that_of_the_subspace_fit_and_its_bands_are_calibrated(y, model):
    subspace = sid.fit_subspace(y, order=ORDER, horizon=HORIZON)
    assert_allclose(model.F1, subspace.observability, rtol=1e-7)
    refined = sid.refine_pcca(model, y, free=("F1", "F2", "Psi1", "Psi2", "mean"), prior=20).model
    assert reference.pole_error(model.to_state_space().A, subspace.model.A) < 1e-3
    fresh = measure(1).reshape(-1, 20, OUTPUTS)
    ahead = sid.forecast(refined, list(fresh[:, :16]), 4)
    assert 0.92 < np.mean(np.abs(fresh[:, 16:] - ahead.mean) < 1.96 * np.array(ahead.std)) < 0.98


@pytest.mark.slow
@pytest.mark.parametrize("radius", [0.999, 1.01])
def test_the_state_space_is_stable_unless_the_record_grows(radius):
    plant = random_system(ORDER, OUTPUTS, radius=radius)
    for seed in range(10):
        y = sample(plant, LONG, seed=seed).y[: 600 if radius > 1 else 80]
        found = np.abs(np.linalg.eigvals(fit(y).model.to_state_space().A)).max()
        assert found == pytest.approx(radius, abs=1e-3) if radius > 1 else found < 1 + 1e-6


def test_a_plant_that_outlasts_the_horizon_keeps_its_variance():
    plant = sid.datasets.oscillators([0.05, 0.17], damping=0.01, outputs=OUTPUTS, noise=0.5)
    y = sample(plant, 200_000).y
    variance = np.diag(reference.autocovariance(fit(y).model.to_state_space())[0])
    assert_allclose(variance, y.var(0), rtol=0.1)


@given(seed=st.integers(0, 2**16), share=st.sampled_from([0, 0.1, 0.6, 1]))
def test_posteriors_and_predictions_are_those_of_the_joint_gaussian(y, model, seed, share):
    rng = np.random.default_rng(seed)
    windows = reference.with_gaps(rng, rng.choice(reference.windows([y], 2 * HORIZON), 3), share)
    both = model.posterior(windows[:, :HORIZON], windows[:, HORIZON:])
    for window, mean, cov in zip(windows, both.mean, both.cov, strict=True):
        assert_allclose(mean, dense_posterior(model, window)[0], atol=1e-8)
        assert_allclose(cov, dense_posterior(model, window)[1], atol=1e-8)

    past = windows[0, :HORIZON]
    mean, cov = dense_posterior(model, np.vstack([past, np.nan * past]))
    coming = model.predict(past)
    assert_allclose(coming.mean.ravel(), model.mean[HORIZON:].ravel() + model.F1 @ mean)
    assert_allclose(coming.cov, model.F1 @ cov @ model.F1.T + model.Psi1, rtol=1e-6)
    assert_allclose(coming.std.ravel() ** 2, np.diag(coming.cov))


def test_state_sequences_are_the_posteriors_at_every_sample(rng, y, model):
    record = y.copy()
    record[500:520] = reference.with_gaps(rng, record[500:520], 0.5)
    states = model.states(record)
    blank = np.full((HORIZON, OUTPUTS), np.nan)
    padded = np.vstack([blank, record, blank])
    for t in (0, 3, 100, 510, LONG - 2):
        past, future = np.split(padded[t : t + 2 * HORIZON], 2)
        for state, window in ((states.forward, [past, blank]), (states.backward, [blank, future])):
            assert_allclose(state[t], dense_posterior(model, np.vstack(window))[0], atol=1e-8)
    whole = model.states(y)
    for state in (whole.forward, whole.backward):
        cov = np.cov(state[HORIZON : 1 - HORIZON].T, bias=True)
        assert_allclose(cov, np.diag(fit(y).correlations[:ORDER]), atol=1e-9)


def test_draws_have_the_models_moments(model):
    draws = model.sample(jax.random.key(0), 40_000)
    z = flatten(np.concatenate([draws.past, draws.future], 1) - model.mean)
    F, cov = joint(model)
    scale = np.sqrt(np.diag(cov))
    assert_allclose((z.T @ z / len(z) - cov) / np.outer(scale, scale), 0, atol=0.03)
    assert_allclose((z.T @ draws.state / len(z) - F) / scale[:, None], 0, atol=0.03)


@pytest.mark.slow
def test_the_likelihood_sums_every_window_and_marginalises_gaps(rng, y, model):
    assert_allclose(model.log_likelihood(y), dense_likelihood(model, [y]), rtol=1e-10)
    trials = [reference.with_gaps(rng, y[:150], 0.03), y[200:212], y[300:305], y[400:480].copy()]
    trials[-1][20:45] = np.nan
    trials[-1][60:, 1] = np.nan
    expected = dense_likelihood(model, [trial for trial in trials if len(trial) >= 2 * HORIZON])
    assert_allclose(model.log_likelihood(trials), expected, rtol=1e-10)


@pytest.mark.slow
def test_the_closed_form_is_where_the_gradient_vanishes(y, model):
    def gradient(model):
        with jax.enable_x64():
            slope = jax.device_get(jax.grad(lambda model: model.log_likelihood(y))(model))
        unit = np.tile(UNITS, HORIZON)[:, None]
        parts = [slope.F1 * unit, slope.F2 * unit, slope.mean * UNITS]
        parts += [slope.Psi1 * unit * unit.T, slope.Psi2 * unit * unit.T]
        return max(np.abs(part).max() for part in parts) / LONG

    assert gradient(model) < 1e-9 < 0.01 < gradient(fit(y, ridge=0.1).model)
    refined = sid.refine_pcca(model, y, prior=0)
    assert_allclose(standardised(refined.model.Psi1), standardised(model.Psi1), atol=1e-8)
    assert_allclose(refined.losses, -model.log_likelihood(y) / (2 * HALF * (LONG - 11)), rtol=1e-9)


def test_derivatives_of_the_loadings_hold_at_tied_correlations(rng):
    coupling = np.diag([0.8, 0.8, 0.5, 0.2, 0.2])
    cov = np.block([[np.eye(5), coupling], [coupling, np.eye(5)]])
    direction = rng.standard_normal((10, 10))
    direction += direction.T

    @jax.jit
    def products(cov):
        F = jnp.concatenate(canonical(jnp.linalg.cholesky(cov), 5, 3, jnp.array(False)).loadings())
        return F @ F.T

    with jax.enable_x64():
        slope = jax.jvp(products, (cov,), (direction,))[1]
        difference = (products(cov + 1e-5 * direction) - products(cov - 1e-5 * direction)) / 2e-5
    assert_allclose(slope, difference, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["noise-free", "constant", "duplicated"])
def test_degenerate_channels_are_ordinary(y, kind):
    y = y.copy()
    if kind == "noise-free":
        A = block_diag(reference.rotation(1, 0.3), reference.rotation(1, 1.1))
        y = reference.free_response(A, PLANT.C, np.ones(4), LONG) + 3
    else:
        y[:, 1] = 7.0 if kind == "constant" else 2 * y[:, 0]
    start = fit(y).model
    refined = sid.refine_pcca(start, y)
    assert refined.status == sid.Status.OK
    for model in (start, refined.model):
        np.linalg.cholesky(model.Psi1)
        coming = model.predict(y[100:106])
        assert np.all(np.abs(coming.mean - y[106:112]) < 4 * coming.std)
        assert np.isfinite(model.log_likelihood(y))
        poles = np.linalg.eigvals(model.to_state_space().A)
        if kind == "noise-free":
            assert coming.std.max() < 1e-5
            assert_allclose(np.sort(np.angle(poles)), [-1.1, -0.3, 0.3, 1.1], atol=1e-7)
        else:
            assert np.abs(poles).max() == pytest.approx(0.95, abs=0.02)


def test_bad_arguments_are_named(y, model):
    F, eye = model.F1, np.eye(HALF)
    parts = dict(F1=F, F2=F, Psi1=eye, Psi2=eye, horizon=HORIZON)
    calls = {
        "outputs alone": lambda: fit(sid.Data(y, y[:, 0])),
        "order=16 is too large": lambda: fit(y, order=16),
        "ridge is negative": lambda: fit(y, ridge=-1),
        "Psi1 is not symmetric positive": lambda: sid.PCCA(**parts | dict(Psi1=-eye)),
        "Psi2 is singular": lambda: sid.PCCA(**parts | dict(Psi2=np.ones_like(eye))),
        "F2 has shape": lambda: sid.PCCA(**parts | dict(F2=F[:, :2])),
        "past has shape": lambda: model.posterior(y[:5]),
        "one future for each": lambda: model.posterior(y[:6], y[None, :6]),
        "infinite": lambda: model.predict(np.inf * y[:6]),
        "span 12 samples": lambda: model.log_likelihood(y[:11]),
        "3 outputs": lambda: sid.refine_pcca(model, y[:, :2]),
        "0 inputs": lambda: sid.refine_pcca(model, sid.Data(y, y[:, 0])),
        "not a PCCA": lambda: sid.refine_pcca(PLANT, y),
        "free='A'": lambda: sid.refine_pcca(model, y, free=("A",)),
        "free is empty": lambda: sid.refine_pcca(model, y, free=()),
        "noise='sparse'": lambda: sid.refine_pcca(model, y, noise="sparse"),
        "prior is negative": lambda: sid.refine_pcca(model, y, prior=-1),
        "prior='big'": lambda: sid.refine_pcca(model, y, prior="big"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
