"""Mixtures of local linear models. Compiling dominates, so the records share their shapes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.stats import multivariate_normal

import jaxsysid as sid
from jaxsysid.core.calls import replace
from jaxsysid.core.record import pack
from jaxsysid.mixture.blend import Blend
from jaxsysid.mixture.lanes import lay_out
from jaxsysid.mixture.objective import BlendLoss

pytestmark = pytest.mark.slow

SAMPLES = 2048
SHAPE = dict(components=6, order=2, horizon=5)
KEY = jax.random.key(0)


def duffing(seed):
    """A hardening spring: its position, and its speed through a sensor that saturates."""
    rng = np.random.default_rng(seed)
    u, q, v, y = lfilter([0.8], [1, -0.7], rng.standard_normal(SAMPLES)), 0.0, 0.0, []
    for force in u:
        y.append((q, np.tanh(v / 2)))
        for _ in range(5):
            v += 0.08 * (force - 0.5 * v - q - 0.5 * q**3)
            q += 0.08 * v
    return sid.Data(y + 0.01 * np.std(y, 0) * rng.standard_normal((SAMPLES, 2)), u, dt=0.4)


def free_run(model, data):
    """The forecast of a record from its first 50 samples."""
    return sid.forecast(model, sid.Data(data.y[:50], data.u[:50]), SAMPLES - 50, u=data.u[50:])


def error(model, data):
    return rms(free_run(model, data).mean - data.y[50:]) / data.y.std(0)


def rms(x):
    return np.sqrt(np.mean(np.square(x), 0))


TRAIN, TEST = duffing(0), duffing(1)


@pytest.fixture(scope="module")
def fit():
    return sid.fit_mixture(TRAIN, **SHAPE, key=KEY)


@pytest.fixture(scope="module")
def refined(fit):
    return sid.refine(fit.model, TRAIN)


@pytest.fixture(scope="module")
def model(refined):
    return refined.model


def test_em_never_lowers_its_objective(fit):
    gains = np.diff(fit.objectives)
    assert gains.min() >= 0 and np.sum(gains > 0) > 5
    # A round that lost would have been discarded, and ended the run after a large gain.
    assert gains[-1] > 0 or gains[gains > 0][-1] < 2e-4


def test_the_key_alone_decides_the_model(fit):
    assert eqx.tree_equal(sid.fit_mixture(TRAIN, **SHAPE, key=KEY), fit)
    other = sid.fit_mixture(TRAIN, **SHAPE, key=jax.random.key(1))
    assert not np.allclose(other.errors, fit.errors)


def test_units_do_not_matter(fit):
    scale = np.array([1e5, 1e-4])
    data = sid.Data((TRAIN.y + 30) * scale, 1e3 * TRAIN.u - 7)
    other = sid.fit_mixture(data, **SHAPE, key=KEY).model
    assert_allclose(sid.score(other, data), sid.score(fit.model, TRAIN), atol=0.01)


def test_a_nonlinear_plant_is_simulated_with_a_tenth_of_the_linear_error(refined, model):
    linear = sid.fit_subspace(TRAIN, order=2, horizon=5).model
    assert (error(model, TEST) < 0.1 * (1 - sid.score(linear, TEST) / 100)).all()
    assert refined.status == sid.Status.OK and model.dt == 0.4
    assert np.diff(refined.losses).max() <= 0 and refined.losses[-1] < refined.losses[0] - 1
    assert refined.errors[refined.penalties == refined.penalty] < 1.011 * np.nanmin(refined.errors)


@pytest.mark.parametrize("first", [0, 49])
def test_a_simulation_continues_from_a_state(model, first):
    x0 = model.states(TEST)[first]
    u = np.roll(TEST.u, -first, axis=0)
    y = sid.simulate(model, u, x0=x0)[: SAMPLES - first]
    assert (rms(y - TEST.y[first:]) / TEST.y.std(0) < 1.1 * error(model, TEST)).all()


def test_scores_measure_the_simulation_and_the_forecasts(model):
    assert_allclose(1 - sid.score(model, TEST) / 100, error(model, TEST), rtol=0.05)
    short = sid.Data(TEST.y[:50], TEST.u[:50])
    histories = [sid.Data(TEST.y[:t], TEST.u[:t]) for t in range(1, 48)]
    ahead = sid.forecast(
        model,
        sid.Data([h.y for h in histories], [h.u for h in histories]),
        3,
        u=[TEST.u[t : t + 3] for t in range(1, 48)],
    )
    misses = np.array(ahead.mean)[:, -1] - short.y[3:]
    expected = 100 * (1 - rms(misses) / short.y[3:].std(0))
    assert_allclose(sid.score(model, short, steps=3), expected, rtol=1e-8)


def test_the_bands_cover_the_models_own_noise_and_the_plants(model):
    own = sid.Data(sid.simulate(model, TEST.u, key=KEY), TEST.u)
    for data, least in (own, 0.93), (TEST, 0.88):
        ahead = free_run(model, data)
        assert least < np.mean(np.abs(data.y[50:] - ahead.mean) < 1.96 * ahead.std) < 0.98


def test_the_state_bridges_a_gap(model):
    y = TEST.y.copy()
    y[300:340], y[500:900, 0] = np.nan, np.nan
    assert rms(model.states(sid.Data(y, TEST.u)) - model.states(TEST)).max() < 0.02


def test_the_linearisation_gives_the_response_to_a_small_input(model):
    tangent = model.linearise(u=1.5)
    u = 1.5 + 1e-5 * TEST.u
    y, expected = sid.simulate(model, u)[500:], sid.simulate(tangent, u)[500:]
    assert np.abs(y - expected).max() < 1e-3 * expected.std(0).min()
    # The spring rests at q = 1, where its stiffness is 2.5.
    assert_allclose(tangent.y_offset[0], 1, atol=0.03)
    assert_allclose(2 * np.pi * sid.modes(tangent).frequency, [2.5**0.5], rtol=0.05)


def test_a_component_is_the_model_with_only_its_gate_open(model):
    gates = np.zeros_like(model._blend.gates)
    gates[2, -1] = 100
    alone = replace(model, _blend=model._blend._replace(gates=gates))
    assert_allclose(alone.gates(np.zeros(2)), np.eye(6)[2], atol=1e-12)
    local, tangent = model.component(2), alone.linearise(np.ones(2), 0.3)
    for name in "ABCDQRS":
        assert_allclose(getattr(local, name), getattr(tangent, name), atol=1e-10)
    assert local.dt == 0.4


def test_one_component_is_the_linear_model():
    data = sid.datasets.sample(sid.datasets.random_system(2, 2, 1), SAMPLES)
    linear = sid.fit_subspace(data, order=2, horizon=5).model
    model = sid.fit_mixture(data, **SHAPE | {"components": 1}, key=KEY).model
    ours, theirs = free_run(model, data), free_run(linear, data)
    assert_allclose(ours.mean, theirs.mean, atol=1e-6)
    assert_allclose(ours.std, theirs.std, rtol=0.03)
    steady = [sid.simulate(m, data.u)[500:] for m in (model.component(0), linear)]
    assert_allclose(*steady, atol=1e-8)


def test_more_components_do_no_harm_on_a_linear_plant():
    plant = sid.datasets.random_system(2, 2, 1)
    train, test = (sid.datasets.sample(plant, SAMPLES, seed=seed) for seed in (1, 2))
    linear = error(sid.fit_subspace(train, order=2, horizon=5).model, test)
    model = sid.fit_mixture(train, **SHAPE, key=KEY).model
    for mixture in model, sid.refine(model, train).model:
        assert (error(mixture, test) < 1.05 * linear).all()


def test_the_likelihood_objective_predicts_down_to_the_noise(fit):
    model = sid.refine(fit.model, TRAIN, objective="likelihood").model
    assert sid.score(model, TEST, steps=1).min() > 97.5


def test_the_aligned_state_of_a_pendulum_is_an_affine_image_of_the_true_one(rng):
    q, v, truth = 2.0, 0.0, []
    for kicks in 0.02 * rng.standard_normal((SAMPLES, 5)):
        truth.append((q, v))
        for kick in kicks:  # An escapement keeps it swinging.
            v += 0.06 * (0.1 * (0.2 + np.cos(q) - v**2 / 2) * v - np.sin(q)) + kick
            q += 0.06 * v
    truth = np.array(truth)
    y = np.c_[np.sin(truth[:, 0]), np.cos(truth[:, 0])] + 0.03 * rng.standard_normal((SAMPLES, 2))

    def unexplained(x):
        x = np.c_[x, np.ones(SAMPLES)]
        return np.mean((truth - x @ np.linalg.lstsq(x, truth)[0]).var(0) / truth.var(0))

    fit = sid.fit_mixture(y, **SHAPE, key=KEY)
    linear = sid.kalman_smoother(sid.fit_subspace(y, order=2, horizon=5).model, y).mean
    assert fit.candidates[fit.chosen] == "aligned"
    assert unexplained(fit.model.states(y)) < min(0.05, unexplained(linear) / 2)


@pytest.fixture(scope="module")
def switching():
    """An oscillator that changes its pitch at random times, and a mixture of two fitted to it."""
    rng = np.random.default_rng(0)
    regime = np.repeat(np.arange(30) % 2, rng.integers(100, 300, 30))[:SAMPLES]
    z, path = 0j, []
    for pole in 0.9 * np.exp(0.3j + 0.7j * regime):
        z = pole * z + complex(*rng.standard_normal(2))
        path.append((z.real, z.imag))
    y = path + 0.3 * rng.standard_normal((SAMPLES, 2))
    return regime, y, sid.fit_mixture(y, **SHAPE | {"components": 2}, key=KEY).model


def test_the_regimes_of_a_switching_system_are_recovered(switching):
    regime, y, model = switching
    agreement = np.mean(model.responsibilities(y).argmax(1) == regime)
    assert max(agreement, 1 - agreement) >= 0.95


@given(st.integers(0, 2**32), st.floats(0, 0.9))
def test_responsibilities_marginalise_gaps_exactly(switching, seed, missing):
    _, y, model = switching
    rng = np.random.default_rng(seed)
    y = np.where(rng.random((12, 2)) < missing, np.nan, y[rng.integers(2000) :][:12])
    y[4, 0] = 0.5
    posteriors = []
    for first in range(3):
        window = ((y[first : first + 10] - model.y_offset) / model.y_scale).ravel()
        seen = ~np.isnan(window)
        joint = [
            share * multivariate_normal.pdf(window[seen], mean[seen], root[seen] @ root[seen].T)
            for share, mean, root in zip(*model._regimes, strict=True)
        ]
        posteriors.append(np.divide(joint, sum(joint)))
    expected = [np.mean(posteriors[max(t - 9, 0) : t + 1], 0) for t in range(12)]
    assert_allclose(model.responsibilities(y), expected, atol=1e-9)


def test_a_component_that_empties_is_dropped(switching):
    y = switching[1].copy()
    y[1000] += 300  # A wild value claims a component, which then owns only the windows around it.
    fit = sid.fit_mixture(y, **SHAPE | {"components": 2}, key=KEY)
    assert fit.ok and fit.status == sid.Status.COMPONENT_DROPPED and "dropped" in repr(fit.model)
    assert fit.model.dropped.sum() == 1
    assert not fit.model.responsibilities(y)[:, fit.model.dropped].any()


def test_the_normal_equations_hold_the_gradient_across_trials_and_gaps(rng):
    y, u = rng.standard_normal((2, 90, 1))
    y[40:44] = np.nan
    blend = Blend(*(0.3 * rng.standard_normal(s) for s in ((2, 3, 4), (2, 2, 1), (2, 4))))
    flat, direction = np.concatenate([x.ravel() for x in blend]), rng.standard_normal(36)

    @jax.jit
    def slopes(record, blend):
        lanes = lay_out(record, jnp.zeros(2), jnp.ones(2), 2)
        anchor = jax.tree.map(jnp.zeros_like, blend)
        no = jnp.array(False)
        loss = BlendLoss(lanes, anchor, jnp.int32(4), no, jnp.array(0.1), jnp.int32(1), no, True)
        points = flat + 1e-6 * np.outer([1, -1], direction)
        ends = jax.lax.map(lambda x: loss.loss(ravel_pytree(blend)[1](x)), points)
        return loss.quadratic(blend)[1] @ direction, (ends[0] - ends[1]) / 2e-6

    with jax.enable_x64(True):
        assert_allclose(
            *slopes(pack(sid.Data([y[:55], y[55:]], [u[:55], u[55:]])), blend), rtol=1e-6
        )


def test_a_mixture_forecasts_under_jit_and_vmap_in_float32(model):
    def mean(y, u):
        return sid.forecast(model, sid.Data(y[:50], u[:50]), SAMPLES - 50, u=u[50:]).mean

    batch = jax.jit(jax.vmap(mean))(np.stack([TRAIN.y, TEST.y]), np.stack([TRAIN.u, TEST.u]))
    assert batch.dtype == np.float32
    assert_allclose(batch[1], free_run(model, TEST).mean, atol=1e-3)


def test_a_mixture_is_saved_printed_and_drawn(fit, model, tmp_path):
    sid.save(tmp_path / "spring.npz", model)
    assert eqx.tree_equal(sid.load(tmp_path / "spring.npz"), model, typematch=True)
    assert "components  6" in repr(model) and fit.candidates[fit.chosen] in repr(fit)
    pyplot = pytest.importorskip("matplotlib.pyplot")
    ax = sid.plot.components(model, TEST)
    x = model.states(TEST)
    strongest = (model.gates(x, TEST.u) / model.shares).argmax(1)
    for points in ax.collections:
        assert_allclose(points.get_offsets(), x[strongest == int(points.get_label())])
    assert sum(len(points.get_offsets()) for points in ax.collections) == SAMPLES
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"components": 100}, "components=100 is too many for 2,048 samples"),
        ({"components": 0}, "components=0 must be a whole number"),
        ({"order": 9}, "order=9 is too large"),
        ({"key": 0}, "not one JAX random key"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        sid.fit_mixture(TRAIN, **SHAPE | {"key": KEY} | settings)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: sid.refine(model, TRAIN, free="A"), "Leave free out"),
        (lambda model: sid.refine(model, sid.Data(TRAIN.y[:8], TRAIN.u[:8])), "at least 10"),
        (lambda model: sid.kalman_filter(model, TRAIN), "not linear"),
        (lambda model: model.states(TRAIN.y), "1 inputs, but data has 0"),
        (lambda model: model.component(6), "from 0 to 5"),
        (lambda model: model.gates(np.zeros(3)), "Pass 2 values"),
        (lambda model: model.linearise(np.zeros((4, 2))), "at one point"),
    ],
)
def test_bad_uses_are_refused(model, use, message):
    with pytest.raises(ValueError, match=message):
        use(model)
