import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal, stats
from scipy.linalg import solve_discrete_lyapunov

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

from .reference import JointGaussian, autocovariance, dense_R, general_model, with_gaps

SAMPLES = 70  # Enough for two pieces, and for more than one block in each.


def assert_matches_dense(model, y, u, times, atol=1e-8, **start):
    data, joint = sid.Data(y, u), JointGaussian(model, u, **start)
    filtered, smoothed = (f(model, data, **start) for f in (sid.kalman_filter, sid.kalman_smoother))
    for states, seen, ts in [(smoothed, len(y), slice(None))] + [
        (filtered, t + 1, t) for t in times
    ]:
        mean, cov = joint.given(y[:seen])
        x = joint.x[ts]
        assert_allclose(states.mean[ts], mean[x], atol=atol)
        assert_allclose(states.cov[ts], cov[x[..., None], x[..., None, :]], atol=atol)
        assert_allclose(states.outputs[ts], mean[joint.y[ts]], atol=atol)
    assert_allclose(sid.log_likelihood(model, data, **start), joint.log_density(y), atol)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.02, 0.4]), st.integers(65, 80))
def test_filter_smoother_and_likelihood_equal_the_dense_joint_gaussian(seed, gaps, samples):
    rng = np.random.default_rng(seed)
    model = general_model(rng)
    y, u = with_gaps(rng, rng.standard_normal((samples, 2)), gaps), rng.random((samples, 1))
    assert_matches_dense(model, y, u, [0, 1, 17, 48, samples - 1])


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 30])
def test_a_given_start_is_exact_even_for_a_growing_model_with_many_outputs(rng, spread):
    model = general_model(rng, order=2, outputs=5, radius=1.02, diagonal=True)
    y, u = with_gaps(rng, rng.standard_normal((SAMPLES, 5)), 0.3), rng.random((SAMPLES, 1))
    y[20:55] = np.nan
    assert_matches_dense(model, y, u, [0, 30, 60], x0=np.array([3.0, -1]), P0=spread * np.eye(2))


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_trials_are_independent(rng, gaps):
    model = general_model(rng)
    ys = [with_gaps(rng, rng.standard_normal((n, 2)), gaps) for n in (300, 150)]
    us = [rng.random((len(y), 1)) for y in ys]
    smoothed = sid.kalman_smoother(model, sid.Data(ys, us))
    joints = [JointGaussian(model, u) for u in us]
    for states, joint, y in zip(smoothed, joints, ys, strict=True):
        mean, cov = joint.given(y)
        assert_allclose(states.mean, mean[joint.x], atol=1e-8)
        assert_allclose(states.std, np.sqrt(np.diag(cov)[joint.x]), atol=1e-8)
    expected = sum(joint.log_density(y) for joint, y in zip(joints, ys, strict=True))
    assert_allclose(sid.log_likelihood(model, sid.Data(ys, us)), expected, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 1e7])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_a_random_walk_has_the_likelihood_of_its_increments(rng, level, gaps):
    y = with_gaps(rng, rng.standard_normal(SAMPLES).cumsum(), gaps)
    times = np.flatnonzero(~np.isnan(y))
    jumps, variances = np.diff(y[times]), np.diff(times)
    expected = -np.sum(jumps**2 / variances + np.log(2 * np.pi * variances)) / 2
    walk = sid.StateSpace(A=[[1.0]], C=[[1.0]], Q=[[1.0]])
    assert_allclose(sid.log_likelihood(walk, y + level), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_a_slow_model_without_sensor_noise_starts_stationary(rng, gaps):
    full = general_model(rng, inputs=0, radius=0.999)
    model = sid.StateSpace(A=full.A, C=full.C, Q=full.Q)
    y = with_gaps(rng, sample(model, SAMPLES).y, gaps)
    expected = JointGaussian(model, np.zeros((SAMPLES, 0))).log_density(y)
    assert_allclose(sid.log_likelihood(model, y), expected, 1e-8)


@pytest.mark.slow
def test_a_fitted_model_with_inputs_is_calibrated_from_the_first_sample():
    plant = random_system(3, 2, 1, noise=0.1)
    model = sid.fit_subspace(sample(plant, 4000), order=3, horizon=10).model
    test = sample(plant, 30_000, seed=1)
    y, u = test.y.reshape(-1, 50, 2)[:, :4], test.u.reshape(-1, 50, 1)[:, :4]
    hidden = y * [1, np.nan]
    states = sid.kalman_filter(model, sid.Data(list(hidden), list(u)))
    variance = np.array(states.cov) @ model.C[1] @ model.C[1] + model.R[1, 1]
    inside = np.abs(np.array(states.outputs) - y)[..., 1] < 1.96 * np.sqrt(variance)
    assert np.all(np.abs(inside.mean(0) - 0.95) < 0.03)


@pytest.mark.slow
def test_float32_filters_a_stiff_model_from_a_diffuse_start(rng):
    trend = sid.StateSpace(A=[[1, 1], [0, 1]], C=[[1, 0]], Q=np.diag([1e-4, 1e-8]), R=[1e-2])
    y = with_gaps(rng, sample(trend, 300).y, 0.2)
    exact = sid.kalman_smoother(trend, y)
    single = sid.kalman_smoother(trend, jax.numpy.asarray(y, "float32"))
    assert single.mean.dtype == "float32"
    assert np.all(np.abs(single.mean - exact.mean) < 0.1 * exact.std)
    assert_allclose(single.std, exact.std, 0.02)


@given(st.integers(0, 10**6), st.booleans())
def test_backward_model_gives_the_reversed_record_the_same_likelihood(seed, unreachable):
    rng = np.random.default_rng(seed)
    model = general_model(rng, inputs=0)
    if unreachable:
        basis, mask = np.linalg.qr(rng.standard_normal((3, 3)))[0], np.array([1, 1, 0])
        A, Q = basis * [0.5, -0.7, 0.3] @ basis.T, basis * mask @ basis.T
        model = sid.StateSpace(A=A, C=model.C, Q=Q, R=dense_R(model))
    backward, y = sid.backward_model(model), rng.standard_normal((SAMPLES, 2))
    assert_allclose(sid.log_likelihood(backward, y[::-1]), sid.log_likelihood(model, y), 1e-7)
    assert_allclose(autocovariance(backward), autocovariance(model).mT, atol=1e-6)


def test_backward_model_is_the_transposed_one(rng):
    model = general_model(rng, inputs=0)
    backward, P = sid.backward_model(model), solve_discrete_lyapunov(model.A, model.Q)
    assert_allclose(backward.A, model.A.T, atol=1e-10)
    assert_allclose(backward.C, (model.A @ P @ model.C.T + model.S).T, atol=1e-10)


@pytest.mark.slow
def test_the_smoother_fills_hidden_hours_of_the_air_quality_record(record, rng):
    """The record is by De Vito et al."""
    y = record("air_quality_uci")["y"]
    runs = rng.random((-(-len(y) // 12), y.shape[1])) < 0.1
    hidden = np.repeat(runs, 12, axis=0)[: len(y)] & ~np.isnan(y)
    rest, time = np.where(hidden, np.nan, y), np.arange(len(y))
    model = sid.fit_subspace(rest, order=20, horizon=5).model
    lines = np.array([np.interp(time, time[~np.isnan(x)], x[~np.isnan(x)]) for x in rest.T]).T
    ours, theirs = (
        np.sqrt(np.mean((((guess - y) / np.nanstd(y, 0))[hidden]) ** 2))
        for guess in (sid.kalman_smoother(model, rest).outputs, lines)
    )
    assert ours < 0.3 * theirs


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m, d: sid.kalman_filter(m, d, P0=-np.eye(3)), "P0 is not .* semidefinite"),
        (lambda m, d: sid.kalman_smoother(m, d, P0=np.eye(2)), r"P0 has shape \(2, 2\)"),
        (lambda m, d: sid.log_likelihood(m, d, x0=[1, 2]), "x0 has shape"),
        (lambda m, d: sid.log_likelihood(m, d.y), r"1 inputs.*Data\(y, u\)"),
        (lambda m, d: sid.backward_model(m), "inputs"),
        (lambda m, d: sid.backward_model(random_system(3, 2, radius=1.1)), "not stable"),
    ],
)
def test_bad_arguments_name_their_cause(rng, call, message):
    with pytest.raises(ValueError, match=message):
        call(general_model(rng), sid.Data(np.zeros((9, 2)), np.zeros(9)))


@pytest.mark.slow
@pytest.mark.parametrize("outputs, noise", [(2, 1), (5, 1e-12)])
def test_a_long_record_has_the_likelihood_and_forecast_of_a_plain_filter(rng, outputs, noise):
    full = general_model(rng, outputs=outputs)
    A, B, C, D, Q, R = full.A, full.B, full.C, full.D, full.Q, noise * dense_R(full)
    model = sid.StateSpace(A=A, B=B, C=C, D=D, Q=Q, R=R)
    data = sample(model, 6501)
    x, P, expected = np.zeros(3), solve_discrete_lyapunov(A, Q), 0
    # The information form, which keeps its digits at the tiny noise.
    information, weights = C.T @ np.linalg.solve(R, C), np.linalg.inv(R)
    for y, u in zip(data.y - data.u @ D.T, data.u, strict=True):
        after = np.linalg.inv(np.linalg.inv(P) + information)
        move = after @ C.T @ weights @ (y - C @ x)
        error = y - C @ (x + move)
        logs = np.linalg.slogdet([P, after])[1] @ [1, -1] + np.linalg.slogdet(2 * np.pi * R)[1]
        expected -= (error @ weights @ error + move @ np.linalg.solve(P, move) + logs) / 2
        x, P = A @ (x + move) + B @ u, A @ after @ A.T + Q
    assert_allclose(sid.log_likelihood(model, data), expected, 1e-8)
    assert_allclose(sid.forecast(model, data, 1, u=[0]).mean[0], C @ x, atol=1e-8)
    quiet = signal.dlsim((A, B, C, D, 1), data.u, x0=x)[1]
    assert_allclose(sid.simulate(model, data.u, x0=x), quiet, atol=1e-10)


def test_a_free_decay_is_followed_from_its_first_sample(rng):
    decay = 100 * 0.99 ** np.arange(300)
    model, y = sid.StateSpace(A=0.99, C=1, Q=1e-4, R=1), decay + rng.standard_normal(300)
    assert_allclose(sid.kalman_smoother(model, y).mean[:, 0], decay, atol=0.5)


@pytest.mark.slow
def test_a_missing_white_input_is_marginalised_like_state_noise(rng):
    # The reference takes the input for a second output, of a state that nothing predicts.
    u = rng.standard_normal(2000)
    u = (u - u.mean()) / u.std()
    model = sid.StateSpace(A=0.9, B=1, C=1, D=0.5, Q=0.01, R=0.01)
    y = sid.datasets.sample(model, 2000, u=u).y[:, 0]
    u[100:110] = u[500::50] = y[100:110] = np.nan
    joint = sid.StateSpace(
        A=[[0.9, 1], [0, 0]], C=[[1, 0.5], [0, 1]], Q=np.diag([0.01, 1]), R=[0.01, 1e-8]
    )
    ours, exact = (
        sid.kalman_smoother(model, sid.Data(y, u)),
        sid.kalman_smoother(joint, np.c_[y, u]),
    )
    assert_allclose(ours.std[50:, 0], exact.std[50:, 0], rtol=0.1)
    assert np.all(np.abs(ours.mean[50:, 0] - exact.mean[50:, 0]) < 0.3 * exact.std[50:, 0])


@pytest.mark.slow
def test_a_diffuse_likelihood_holds_when_the_noise_is_at_rounding_level(rng):
    noise = 1e-11
    walk = 5 + np.cumsum(noise * rng.standard_normal(200))
    model = sid.StateSpace(A=1, C=1, Q=noise**2, R=(noise / 100) ** 2)
    exact = stats.norm.logpdf(np.diff(walk), scale=noise).sum()
    assert_allclose(sid.log_likelihood(model, walk), exact, atol=0.1)


@pytest.mark.parametrize("dtype, noise", [("float32", 1e-9), ("float64", 1e-19)])
def test_noise_under_rounding_filters_like_none(dtype, noise):
    plant = random_system(4, 3, radius=0.9, seed=1)
    faint, small = (
        sid.StateSpace(A=plant.A, C=plant.C, Q=np.eye(4), R=[r] * 3) for r in (noise, 1e-9)
    )
    y = sample(small, SAMPLES).y
    joint = JointGaussian(small, np.zeros((SAMPLES, 0)))
    exact = joint.given(y)[0][joint.x]
    states = sid.kalman_smoother(faint, jax.numpy.asarray(y) if dtype == "float32" else y)
    assert states.mean.dtype == dtype
    assert_allclose(states.mean, exact, atol=0.01 * exact.std())


@pytest.mark.parametrize("wander", [0.3, 1e-9])
def test_a_long_history_forecasts_as_its_filter_does_however_long_the_memory(rng, wander):
    level = sid.StateSpace(A=1.0, C=1.0, Q=wander, R=1.0)
    y = rng.standard_normal(9000) + np.linspace(5, 0, 9000)
    x, P = y[0], 1 + wander
    for value in y[1:]:
        x, P = x + P / (P + 1) * (value - x), P / (P + 1) + wander
    ahead = sid.forecast(level, y, 1)
    assert_allclose([ahead.mean.item(), ahead.std.item() ** 2], [x, P + 1], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [1e3, 0])
def test_a_filter_with_a_long_memory_scores_as_a_plain_one_and_differentiates(rng, spread):
    full = general_model(rng, order=4, radius=0.999)
    A, B, C, D, R, P0 = full.A, full.B, full.C, full.D, full.R, spread * np.eye(4)

    def model(drive):
        return sid.StateSpace(A=A, B=B, C=C, D=D, Q=1e-5 * drive * np.eye(4), R=R, P0=P0)

    u, x0 = rng.standard_normal((700, 1)), spread**0.5 * rng.standard_normal(4)
    data = sid.Data(np.asarray(sid.simulate(model(1.0), u, x0=x0, key=jax.random.key(0))), u)
    x, P, errors = np.zeros(4), P0, []
    for t, y in enumerate(data.y[:-2]):
        u = data.u[t : t + 3]
        errors.append(data.y[t + 2] - C @ (A @ (A @ x + B @ u[0]) + B @ u[1]) - D @ u[2])
        gain = A @ P @ C.T @ np.linalg.inv(C @ P @ C.T + R)
        x = A @ x + B @ u[0] + gain @ (y - C @ x - D @ u[0])
        P = (A - gain @ C) @ P @ A.T + 1e-5 * np.eye(4)
    counted = data.y[4:]
    ratio = np.linalg.norm(errors[2:], axis=0) / np.linalg.norm(counted - counted.mean(0), axis=0)
    assert_allclose(sid.score(model(1.0), data, steps=3), 100 * (1 - ratio), 1e-9)

    def mean_score(drive):
        return sid.score(model(drive), data, steps=3).mean()

    slope = (mean_score(1.001) - mean_score(0.999)) / 0.002
    with jax.enable_x64():
        assert_allclose(jax.grad(mean_score)(1.0), slope, 1e-4)
