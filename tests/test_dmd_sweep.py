import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsysid as sid

from . import reference


def forecast_error(A, y, steps):
    """The RMS error of forecasts from every sample of a centred record, over that of zero."""
    x, squares, reference_squares = y[:-steps], 0, 0
    for step in range(1, steps + 1):
        x, target = x @ A.T, y[step : len(y) - steps + step]
        squares += np.sum((x - target) ** 2)
        reference_squares += np.sum(target**2)
    return np.sqrt(squares / reference_squares)


@pytest.mark.slow
@pytest.mark.parametrize(
    "outputs, settings",
    [(4, {}), (6, {"rank": 4, "center": True}), (3, {"delays": 3}), (150, {"delays": 2})],
    ids=str,
)
def test_each_ridge_gets_the_error_radius_and_norm_of_a_dense_loop(rng, outputs, settings):
    data = sid.datasets.sample(sid.datasets.random_system(4, outputs, 1), 100)
    train, valid = data.split(0.7)
    train.y[11, 0] = valid.y[14, 1] = np.nan
    ridges, steps, d = np.array([0.01, 1, 100]), 4, settings.get("delays", 1)
    sweep = sid.sweep_dmd(train, valid=valid, ridges=ridges, steps=steps, **settings)

    mean = np.nanmean(train.y, 0)
    y0, u0 = (mean, train.u.mean(0)) if settings.get("center") else (0, 0)
    for i, ridge in enumerate(ridges):
        A, B = reference.dmd([train.y], [train.u], ridge=ridge, **settings)
        errors, baseline = [], []
        for start in range(d, 30):
            y = list(valid.y[start - d : start] - y0)
            for t in range(start, min(start + steps, 30)):
                y.append(
                    A @ np.ravel(y[: -d - 1 : -1]) + B @ (valid.u[t - d : t] - u0)[::-1].ravel()
                )
                if not np.isnan(y[-1] + valid.y[t]).any():
                    errors.append(y[-1] + y0 - valid.y[t])
                    baseline.append(mean - valid.y[t])
        companion = np.vstack([A, np.eye((d - 1) * outputs, d * outputs)])
        assert_allclose(
            sweep.error[i], np.linalg.norm(errors) / np.linalg.norm(baseline), rtol=1e-7
        )
        assert_allclose(sweep.radius[i], np.abs(np.linalg.eigvals(companion)).max(), rtol=2e-5)
        assert_allclose(sweep.norm[i], np.linalg.norm(companion), rtol=1e-7)

    assert sweep.ridge == ridges[np.argmin(np.where(sweep.radius <= 1, sweep.error, np.inf))]
    A, _ = reference.dmd([train.y], [train.u], ridge=sweep.ridge, **settings)
    assert_allclose(sweep.A[:outputs], A, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["few poles", "poles on the circle", "inputs and a rank"])
def test_the_radius_of_a_large_operator_is_that_of_its_eigenvalues(rng, kind):
    data = sid.datasets.sample(sid.datasets.random_system(6, 150, 2), 400)
    y = rng.standard_normal((400, 150)).cumsum(0) if kind == "poles on the circle" else data.y
    u, rank = (data.u, 140) if kind == "inputs and a rank" else (None, None)
    ridges = np.logspace(-2, 6, 9)
    sweep = sid.sweep_dmd(sid.Data(y, u), ridges=ridges, rank=rank, max_radius=np.inf)
    As = [reference.dmd([y], u if u is None else [u], ridge=r, rank=rank)[0] for r in ridges]
    assert_allclose(sweep.radius, np.abs(np.linalg.eigvals(As)).max(1), rtol=3e-5)
    assert_allclose(sweep.norm, np.linalg.norm(As, axis=(1, 2)), rtol=1e-7)


@pytest.mark.slow
def test_the_radius_of_a_large_operator_has_the_slope_of_its_eigenvalues():
    y = sid.datasets.sample(sid.datasets.random_system(6, 150), 400).y

    def dense(ridge):
        return np.abs(np.linalg.eigvals(reference.dmd([y], None, ridge=ridge)[0])).max()

    def ours(ridge):
        return sid.sweep_dmd(y, valid=y[:30], ridges=ridge[None], steps=2).radius[0]

    with jax.enable_x64():
        assert_allclose(jax.grad(ours)(np.array(300.0)), (dense(301) - dense(299)) / 2, rtol=1e-4)


def test_with_100_channels_and_few_samples_no_ridge_diverges_and_the_chosen_one_holds():
    y = sid.datasets.sample(sid.datasets.random_system(6, 100, radius=0.99), 400).y
    sweep = sid.sweep_dmd(y[:101])
    assert forecast_error(sid.fit_dmd(y[:101]).A, y[101:], 30) > 100
    assert forecast_error(sweep.A, y[101:], 30) < 1
    assert np.abs(np.linalg.eigvals(sweep.A)).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, key, train, test, steps, hindsight",
    [
        ("mocap_walk_subject35", "y0", 150, 150, 30, 0.398),
        ("air_temperature_profile", "y", 100, 300, 10, 0.982),
        ("air_temperature_profile", "y", 2400, 1200, 10, 0.920),
    ],
)
def test_default_sweep_is_near_the_best_ridge_in_hindsight(
    record, name, key, train, test, steps, hindsight
):
    y = record(name)[key].astype(float)
    y = y - y[:train].mean(0)
    error = forecast_error(sid.sweep_dmd(y[:train]).A, y[train : train + test], steps)
    assert error < 1.1 * hindsight


@pytest.mark.slow
@pytest.mark.parametrize("radius", [1.01, 1.02])
def test_a_growing_record_is_refused_rather_than_bent(rng, radius):
    A = reference.rotation(radius, 0.3)
    y = reference.free_response(A, np.eye(2), np.ones(2), 300) + 0.01 * rng.normal(size=(300, 2))
    with pytest.raises(ValueError, match=r"grows.*max_radius=inf"):
        sid.sweep_dmd(y)
    assert reference.pole_error(sid.sweep_dmd(y, max_radius=np.inf).A, A) < 1e-3


@pytest.mark.slow
def test_the_transient_of_a_cylinder_wake_grows(record):
    with pytest.raises(ValueError, match="max_radius=inf"):
        sid.sweep_dmd(record("cylinder_pod")["y"][:700])


def test_an_undamped_oscillation_is_kept():
    A = reference.rotation(1, 0.3)
    sweep = sid.sweep_dmd(reference.free_response(A, np.eye(2), np.ones(2), 300))
    assert_allclose(sweep.A, A, atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_drift_is_not_growth(seed):
    rng = np.random.default_rng(seed)
    noise, ramp = rng.standard_normal((300, 2)), np.arange(300)[:, None] * [1, -0.3]
    for y in (ramp + noise, 300 + ramp + 0.01 * noise, noise.cumsum(0), ramp + noise.cumsum(0)):
        sweep = sid.sweep_dmd(y)
        assert np.abs(np.linalg.eigvals(sweep.A)).max() <= 1 + 1e-7
        assert np.abs(sweep.A @ y[-2] - y[-1]).max() < 0.3 * np.ptp(y, axis=0).max()


def test_a_grid_without_a_stable_member_is_refused():
    x = np.array([[-1, -1], [1, -3], [1, -5], [4, -5]])
    with pytest.raises(ValueError, match=r"No ridge.*1\.04"):
        sid.sweep_dmd(x, valid=x, ridges=[2.0])
    assert sid.sweep_dmd(x, valid=x, ridges=[0.0, 2.0]).ridge == 0
