"""Most tests share one shape of model and of record, since each program takes long to compile."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import jaxsysid as sid
from jaxsysid.core.calls import replace, run
from jaxsysid.training.coordinates import Coordinates, Units, free_radius, noise_factors
from jaxsysid.training.curvature import Signals, gauss_newton

pytestmark = pytest.mark.slow

SAMPLES = 1000
PLANT = sid.datasets.random_system(2, 2, 1, radius=0.9, noise=0.3)
GUESS = sid.StateSpace(A=np.diag([0.2, 0.5]), B=[1.0, -1.0], C=np.eye(2))


def draw(seed=0, plant=PLANT, samples=SAMPLES):
    rng = np.random.default_rng(seed)
    u, x, y = rng.standard_normal((samples, 1)), np.zeros(2), np.zeros((samples, 2))
    w, v = (rng.standard_normal((samples, 2)) * np.sqrt(s) for s in (np.diag(plant.Q), plant.R))
    for t in range(samples):
        y[t], x = plant.C @ x + plant.D @ u[t] + v[t], plant.A @ x + plant.B @ u[t] + w[t]
    return sid.Data(y, u)


def simulation(model, data, **settings):
    return sid.refine(model, data, objective="simulation", **settings)


def poles(model):
    return np.sort_complex(np.linalg.eigvals(model.A))


def test_a_simulation_from_a_guess_finds_the_plant_and_its_losses_are_the_scores():
    data = draw()
    fit = simulation(GUESS, data)
    scores = np.array([sid.score(model, data).mean() for model in (GUESS, fit.model)])
    assert fit.status == sid.Status.OK and len(fit.losses) < 50
    assert_allclose(fit.losses[[0, -1]], np.log(1 - scores / 100), atol=1e-9)
    assert np.all(np.diff(fit.losses) <= 0)
    assert scores[1] > sid.score(PLANT, data).mean()
    assert_allclose(poles(fit.model), poles(PLANT), atol=0.02)


def test_after_a_simulation_the_bands_are_calibrated_at_every_horizon():
    model, test = simulation(GUESS, draw()).model, draw(1, samples=12_000)
    y, u = test.y.reshape(400, 30, 2), test.u.reshape(400, 30, 1)
    history = sid.Data(list(y[:, :10]), list(u[:, :10]))
    ahead = sid.forecast(model, history, 20, u=list(u[:, 10:]))
    z = (np.array(ahead.mean) - y[:, 10:]) / np.array(ahead.std)
    assert_allclose(z.std((0, 2)), 1, atol=0.15)
    assert np.all(ahead.std[0][0] < 0.85 * ahead.std[0][-1])  # The history does help.


def test_units_and_offsets_that_the_start_knows_nothing_of_change_no_pole():
    data = draw()
    odd = sid.Data((data.y + 1e4) * [1e-6, 1e6], (data.u - 300) * 1e3)
    assert_allclose(poles(simulation(GUESS, odd).model), poles(simulation(GUESS, data).model), 2e-3)


def test_gaps_are_left_out_and_not_read_as_zeros(rng):
    data = draw()
    holed = sid.Data(np.where(rng.random(data.y.shape) < 0.3, np.nan, data.y), data.u)
    model = simulation(GUESS, holed).model
    assert sid.score(model, data).mean() > sid.score(PLANT, data).mean() - 0.3


def test_a_record_without_noise_is_fitted_to_rounding():
    clean = draw(plant=replace(PLANT, Q=0 * PLANT.Q, R=0 * PLANT.R))
    assert_allclose(poles(simulation(GUESS, clean).model), poles(PLANT), atol=1e-10)


def test_a_stable_start_stays_stable_on_a_record_that_grows():
    data = draw(plant=replace(PLANT, A=PLANT.A / 0.9 * 1.002))
    fit = simulation(replace(GUESS, A=PLANT.A, B=PLANT.B, C=PLANT.C), data)
    assert 0.999 < np.abs(poles(fit.model)).max() < 1
    assert fit.losses[-1] < fit.losses[0] - 0.5


def test_what_is_not_free_stays_and_the_rest_agrees_with_scipy():
    data = draw()
    trials = sid.Data([data.y[:600], data.y[600:]], [data.u[:600], data.u[600:]])
    start = replace(PLANT, B=PLANT.B / 2)
    model = simulation(start, trials, free="B").model
    for name in ("A", "C", "D", "Q", "R", "S", "y_offset", "u_offset", "P0"):
        assert_array_equal(getattr(model, name), getattr(start, name))
    best = minimize(
        lambda B: -sid.score(replace(start, B=B[:, None]), trials).mean(), start.B.ravel()
    )
    assert_allclose(model.B.ravel(), best.x, atol=2e-3)


def test_under_vmap_a_runaway_optimiser_returns_its_start_and_a_nan_record_fails_alone():
    data = draw(samples=48)
    start = replace(PLANT, D=PLANT.D + 0.5)

    def refine(y, rate):
        optimizer = optax.sgd(rate)
        return simulation(start, sid.Data(y, data.u), free="D", optimizer=optimizer, max_steps=30)

    ys = jnp.array([data.y, data.y, data.y * np.nan])
    fits = jax.vmap(lambda y: refine(y, 0.05))(ys[::2])
    assert list(fits.ok) == [True, False] and fits.losses[0, -1] < fits.losses[0, 0] - 0.05
    wild = refine(data.y, 1e4)
    assert wild.status == sid.Status.DIVERGED
    assert_array_equal(wild.model.D, start.D)


def test_the_likelihood_passes_the_truth_and_its_error_bars_match_the_scatter():
    data = draw()
    fit = sid.refine(GUESS, data)
    reached = sid.log_likelihood(fit.model, data)
    assert_allclose(-fit.losses[-1] * data.y.size, reached)
    assert 0 < reached - sid.log_likelihood(PLANT, data) < 25  # Half a chi-square of 19.

    fits = [sid.refine(PLANT, draw(seed)) for seed in range(60)]
    found, truth = [fit.modes() for fit in fits], sid.modes(PLANT)
    for name in ("frequency", "damping"):
        z = [(getattr(m, name) - getattr(truth, name)) / getattr(m, f"{name}_std") for m in found]
        assert 0.75 < np.sqrt(np.mean(np.square(z))) < 1.25
    responses = [fit.frequency_response([0.01, 0.1, 0.4]) for fit in fits]
    scatter = np.std([r.response for r in responses], axis=0)
    assert_allclose(scatter / np.mean([r.std for r in responses], axis=0), 1, atol=0.25)
    assert_allclose(fits[0].std(lambda m: m.A[0, 1]) ** 2, fits[0].covariance[1, 1])


def test_a_forecast_from_a_guess_passes_the_truth_at_its_own_horizon():
    data = draw()
    fit = sid.refine(GUESS, data, objective="forecast", steps=3)
    reached = sid.score(fit.model, data, steps=3).mean()
    assert 0 < reached - sid.score(PLANT, data, steps=3).mean() < 1
    assert_allclose(fit.losses[-1], np.log(1 - reached / 100))
    assert len(fit.losses) < 50


def test_the_curvature_of_a_forecast_is_that_of_a_dense_jacobian(rng):
    data, steps, K = draw(samples=40), 3, 0.1 * rng.standard_normal((2, 2))
    unravel = ravel_pytree((PLANT, K))[1]
    flat = np.concatenate([np.ravel(x) for x in jax.tree.leaves((PLANT, K))] + [np.zeros(2)])
    sizes = np.cumsum([x.size for x in jax.tree.leaves((PLANT, K))])

    def predict(flat):
        *parts, x = np.split(flat, sizes)
        leaves, tree = jax.tree.flatten((PLANT, K))
        m, gain = tree.unflatten([p.reshape(a.shape) for p, a in zip(parts, leaves, strict=True)])
        y, u, rows = data.y - m.y_offset, data.u - m.u_offset, []
        for t in range(40):
            far, e = x, y[t] - m.C @ x - m.D @ u[t]
            for k in range(t, min(t + steps, 40) - 1):
                far = m.A @ far + m.B @ u[k]
            rows.append([x, e, m.C @ far + m.D @ u[min(t + steps - 1, 39)] + m.y_offset])
            x = m.A @ x + m.B @ u[t] + gain @ e
        return np.swapaxes(rows, 0, 1)

    nudges = 1e-6 * np.eye(len(flat))
    J = np.array([(predict(flat + d) - predict(flat - d))[2, :38].ravel() / 2e-6 for d in nudges]).T
    J = J[:, :-2] - J[:, -2:] @ np.linalg.lstsq(J[:, -2:], J[:, :-2])[0]
    x, e, _ = predict(flat)
    counted = np.arange(40)[:, None] < [38, 38]
    signals = [Signals(x[None], data.u[None], e[None], counted[None])]
    tangents = jax.tree.map(np.float64, jax.vmap(unravel)(np.eye(len(flat) - 2)))
    found = run(gauss_newton, PLANT, K, tangents, signals, np.eye(2), steps=steps)
    assert_allclose(found, J.T @ J, rtol=1e-5, atol=1e-5)


def _model_at(model, numbers, *, free):
    rho = jnp.array(0.9)
    units = Units.of(model, jnp.ones(2), jnp.ones(1), rho)
    knee, noise = free_radius(rho, jnp.array(100)), noise_factors(model, units, free)
    coordinates = Coordinates(model, units, knee, jnp.array(True), noise, free)
    zeros, unravel = ravel_pytree(coordinates.zeros())
    return coordinates.point(unravel(numbers[: len(zeros)])).model


@pytest.mark.parametrize("free", [("A", "Q", "R"), ("R",), ("S",)])
@given(seed=st.integers(0, 2**31))
def test_any_parameters_give_a_stable_model_with_valid_noise(free, seed):
    rng = np.random.default_rng(seed)
    root = rng.standard_normal((4, 4))
    joint = root @ root.T
    start = replace(PLANT, Q=joint[:2, :2], S=joint[:2, 2:], R=joint[2:, 2:])
    model = run(_model_at, start, 2 * rng.standard_normal(10), free=free)
    values = np.linalg.eigvalsh(np.block([[model.Q, model.S], [model.S.T, model.R]]))
    assert values[0] > -1e-10 * values[-1] and np.abs(poles(model)).max() < 1
    for name in "AQRS":
        assert np.array_equal(getattr(model, name), getattr(start, name)) == (name not in free)


def test_the_glass_furnace_is_simulated_well_despite_its_drift(record):
    r = record("daisy_glassfurnace")
    train, test = sid.Data(r["y"], r["u"]).split(2 / 3)
    start = sid.StateSpace(A=np.diag([0.5, 0.6, 0.7, 0.8, 0.9]), B=np.eye(5, 3), C=np.eye(6, 5))
    assert sid.score(simulation(start, train).model, test).mean() > 62


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(free=("A", "K")), "free='K' is not known"),
        (dict(free=()), "nothing to move"),
        (dict(free="Q", objective="simulation"), "nothing to move"),
        (dict(objective="error"), "objective='error' is not known"),
        (dict(steps=5), 'Pass objective="forecast"'),
        (dict(objective="forecast", steps=SAMPLES), "needs at least 1002"),
        (dict(max_steps=-1), "max_steps"),
        (dict(data=np.zeros((50, 2))), "has 1 inputs"),
    ],
)
def test_bad_input_is_explained(settings, message):
    with pytest.raises(ValueError, match=message):
        sid.refine(**dict(model=PLANT, data=draw()) | settings)


def test_only_the_likelihood_gives_error_bars():
    with pytest.raises(ValueError, match='objective="likelihood"'):
        simulation(GUESS, draw()).modes()


def test_a_record_that_starts_far_from_rest_does_not_swell_the_noise():
    plant = sid.datasets.random_system(2, 2, radius=0.9, noise=0.01)
    y = sid.simulate(plant, steps=SAMPLES, x0=[5.0, -3.0], key=jax.random.key(0))
    start = sid.fit_subspace(y, order=2, horizon=5).model
    refined = sid.refine(start, y).model
    rest = sid.datasets.sample(plant, 200).y
    assert_allclose(sid.forecast(refined, rest, 1).std, sid.forecast(plant, rest, 1).std, rtol=0.1)
    assert sid.log_likelihood(refined, y) > sid.log_likelihood(start, y)
