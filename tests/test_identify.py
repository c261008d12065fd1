"""The searches share their shapes, since compiling is nearly all of their cost."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsysid as sid
from jaxsysid.selection.sketches import Sketch, WindowRows
from jaxsysid.selection.spans import Source, folds, resized
from jaxsysid.selection.validation import Validation

from . import reference

pytestmark = pytest.mark.slow

PLANT = sid.datasets.random_system(order=3, outputs=2, inputs=1)


@pytest.fixture(scope="module")
def data():
    return sid.datasets.sample(PLANT, 1000)


@pytest.fixture(scope="module")
def found(data):
    return sid.identify(data)


def test_the_plant_and_its_order_are_found(found):
    assert found.ok and found.model.order == found.chosen.order == 3
    assert (found.closed_loop, found.steps, found.chosen.growing) == (False, None, False)
    assert reference.pole_error(found.model.A, PLANT.A) < 0.02
    assert_allclose(*map(reference.impulse_response, (found.model, PLANT)), atol=0.1)


def test_the_smallest_of_the_best_is_chosen(found):
    chosen, *others = found.candidates
    assert max(c.score for c in others if not c.failure) < chosen.score + 0.5
    assert max(c.score for c in others if c.order < 3 and not c.failure) < chosen.score - 1
    assert {c.method for c in others} == {"cca", "ssarx"}
    assert len({c.horizon for c in others}) > 2 and len({c.ridge for c in others}) > 2
    assert any(c.refined for c in found.candidates)


def test_the_table_gives_scores_and_reasons(found):
    failed = [c for c in found.candidates if c.failure]
    assert failed and all(np.isnan(c.score) for c in failed)
    text = repr(found.candidates)
    assert f"{found.chosen.score:.2f}" in text and f"failed: {failed[-1].failure}" in text
    assert "simulation" in repr(found) and "<table>" in found.candidates._repr_html_()


def test_a_frame_in_odd_units_with_gaps_keeps_its_names_and_poles(data, rng):
    y = reference.with_gaps(rng, data.y * [1e6, 1e-6] + [3e7, 1.0], 0.03)
    times = pd.date_range("2020-01-01", periods=len(y), freq="500ms")
    frame = pd.DataFrame(np.c_[y, 1e3 * data.u], columns=["flow", "level", "valve"], index=times)
    model = sid.identify(sid.Data(frame, input_names="valve")).model
    assert (model.output_names, model.input_names, model.dt) == (("flow", "level"), ("valve",), 0.5)
    assert model.order == 3 and reference.pole_error(model.A, PLANT.A) < 0.02
    assert_allclose(model.D * [[1e-3], [1e9]], PLANT.D, atol=0.1)


def test_slowly_sampled_outputs_are_not_taken_for_feedback(data):
    slow = sid.Data(np.where(np.arange(1000)[:, None] % 4, np.nan, data.y), data.u)
    found = sid.identify(slow)
    assert not found.closed_loop and sid.score(found.model, data).min() > 85
    with pytest.raises(ValueError, match="two successive samples"):
        sid.fit_subspace(slow, order=3, horizon=5)


def test_a_drifting_level_gets_states_of_its_own(data, rng):
    drift = np.linspace(0, 1, len(data.y))[:, None] * [12.0, -12.0]
    found = sid.identify(sid.Data(data.y + drift, data.u))
    poles = np.linalg.eigvals(found.model.A)
    assert 0.999 < np.abs(poles).max() < 1.002
    assert all(np.abs(poles - pole).min() < 0.03 for pole in np.linalg.eigvals(PLANT.A))


def test_a_short_drifting_record_is_not_trusted_further_than_it_validates(record):
    plant = record("daisy_powerplant")
    train, test = sid.Data(plant["y"], plant["u"]).split(2 / 3)
    found = sid.identify(train)
    assert found.chosen.method == "levels" and not found.model.B.any()
    assert sid.score(found.model, test).min() > -1
    ahead = sid.forecast(found.model, train, 1, u=test.u)
    assert np.all(np.abs(ahead.mean - test.y[0]) < 3 * ahead.std)


def test_outputs_that_ignore_the_input_give_no_dynamics(data, rng):
    model = sid.identify(sid.Data(rng.standard_normal(data.y.shape), data.u)).model
    assert model.order == 1 and not model.A.any() and not model.C.any()
    assert_allclose(model.R, np.eye(2), atol=0.15)


@pytest.mark.parametrize("pole", [0.9, 1.1])
def test_a_closed_loop_comes_back_unbiased(pole, rng):
    x, y, u = 0.0, np.zeros(4000), np.zeros(4000)
    for t, (v, r, w) in enumerate(rng.standard_normal((4000, 3))):
        y[t] = x + v
        u[t] = r - (pole - 0.4) * y[t]
        x = pole * x + u[t] + w
    found = sid.identify(sid.Data(y, u))
    model = found.model
    assert found.closed_loop and model.order == 1 and not model.D.any()
    assert_allclose([model.A.item(), (model.C @ model.B).item()], [pole, 1], atol=0.06)
    assert {c.failure for c in found.candidates if c.method == "cca"} == {"biased by feedback"}


@given(seed=st.integers(0, 999), method=st.sampled_from(["cca", "ssarx"]), cut=st.integers(40, 160))
def test_a_sketch_is_exact_on_noise_free_trials(seed, method, cut):
    plant = sid.datasets.random_system(order=3, outputs=2, inputs=1, seed=seed)
    rng = np.random.default_rng(seed)
    us, ys = np.split(rng.standard_normal((200, 1)), [cut]), []
    for u in us:
        states = [rng.standard_normal(3)]
        for push in u[:-1]:
            states.append(plant.A @ states[-1] + plant.B @ push)
        ys.append(np.array(states) @ plant.C.T + u @ plant.D.T + 5.0)
    source = Source(sid.Data(ys, us))
    sketch = Sketch(WindowRows.of(source, source.everything, 5), method, 0.0, feedthrough=True)
    model = source.in_units(sketch.model(3, stable=True))
    assert_allclose(*map(reference.impulse_response, (model, plant)), atol=1e-5)
    gain = plant.D + plant.C @ np.linalg.solve(np.eye(3) - plant.A, plant.B)
    assert_allclose(model.y_offset, 5.0 + gain @ model.u_offset, atol=1e-5)


def test_the_validation_score_is_that_of_score_on_the_held_out_parts(data):
    validation = Validation(Source(data), folds(1000), None)
    error = validation.error(validation.squares([resized(PLANT, 18)] * 2))
    parts = [sid.Data(data.y[rows], data.u[rows]) for rows in (slice(700, None), slice(300))]
    errors = [1 - sid.score(PLANT, part).mean() / 100 for part in parts]
    # The first states are fitted with the whole record's scales, and by `score` with the part's.
    assert_allclose(error, np.sqrt(np.prod(errors)), rtol=1e-4)


@given(samples=st.integers(30, 10**6))
def test_no_held_out_row_is_fitted(samples):
    for fitted, held_out in folds(samples):
        assert fitted.stop <= held_out.start or held_out.stop <= fitted.start
        assert len(fitted) > len(held_out) > 0 and max(fitted.stop, held_out.stop) <= samples


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.arange(12.0), {}, "too short to validate on.*fit_subspace an order and a horizon"),
        (np.ones((3, 500)), {}, r"pass y\.T"),
        (np.arange(100.0), {"steps": 50}, "allow 30. Pass fewer steps"),
        (np.arange(100.0), {"steps": 0}, "at least 1"),
        (np.arange(100.0), {"nonlinear": "yes"}, "not known"),
        (np.r_[np.full(40, np.nan), np.arange(20.0), np.full(40, np.nan)], {}, "all gaps"),
        (np.c_[np.arange(100.0), np.full(100, np.nan)], {}, "nothing but gaps"),
    ],
)
def test_bad_input_says_what_to_pass(y, options, message):
    with pytest.raises(ValueError, match=message):
        sid.identify(y, **options)


def test_a_constant_input_is_refused(data):
    with pytest.raises(ValueError, match="excites the plant too little"):
        sid.identify(sid.Data(data.y, np.ones_like(data.u)))


def test_under_jit_it_names_the_way_out(data):
    with pytest.raises(ValueError, match="an order and a horizon"):
        jax.jit(lambda y: sid.identify(y).model)(data.y)


def test_a_large_record_with_gaps_scores_a_model_as_the_complete_record_does(rng):
    plant = sid.datasets.random_system(order=3, outputs=3, noise=0.3)
    y = sid.datasets.sample(plant, 4000).y
    gappy = reference.with_gaps(rng, y, 0.2)
    gappy[3300:3380] = np.nan

    def error(y):
        validation = Validation(Source(sid.Data(y)), folds(len(y)), 4)
        return validation.error(validation.squares([plant, plant]))

    assert error(gappy) == pytest.approx(error(y), rel=0.02)


def test_held_out_trials_are_scored_as_score_does():
    trials = [sid.datasets.sample(PLANT, 100, seed=seed) for seed in range(10)]

    def joined(trials):
        return sid.Data([trial.y for trial in trials], [trial.u for trial in trials])

    validation = Validation(Source(joined(trials)), folds(1000), None)
    errors = [1 - sid.score(PLANT, joined(part)).mean() / 100 for part in (trials[7:], trials[:3])]
    found = validation.error(validation.squares([PLANT, PLANT]))
    assert found == pytest.approx(np.sqrt(np.prod(errors)), rel=0.01)
