import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsysid as sid
from jaxsysid.datasets import random_system

from . import reference
from .pcca_plant import (
    HALF,
    HORIZON,
    LONG,
    ORDER,
    OUTPUTS,
    fit,
    measure,
    standardised,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def y():
    return measure()


@pytest.fixture(scope="module")
def model(y):
    return fit(y).model


def test_the_default_prior_raises_the_held_out_likelihood_of_short_records():
    wins = 0
    for seed in range(100):
        y = measure(seed, random_system(ORDER, OUTPUTS, radius=0.9, seed=seed))
        start = fit(y[:80]).model
        held_out = np.roll(y, -80, axis=0)
        wins += sid.refine_pcca(start, y[:80]).model.log_likelihood(
            held_out
        ) > start.log_likelihood(held_out)
    assert wins >= 95


def test_a_strong_prior_gives_diagonal_noise_and_a_long_record_needs_none(y, model):
    Psi = standardised(sid.refine_pcca(model, y, prior=1e8).model.Psi1)
    assert_allclose(Psi, np.diag(np.diag(standardised(model.Psi1))), atol=1e-3)
    assert 0 < sid.refine_pcca(model, y).prior < 0.02 * LONG


def test_collinear_channels_reach_the_shrunken_noise_in_a_few_steps(y):
    y = np.c_[y[:, :-1], y[:, 0] - y[:, 1]]
    start = fit(y).model
    refined = sid.refine_pcca(start, y, prior=100, max_steps=30).model
    # The posterior mean under the prior, if the states were known.
    expected = (LONG * start.Psi1 + 100 * np.diag(np.diag(start.Psi1))) / (LONG + 100)
    assert_allclose(np.linalg.eigvalsh(refined.Psi1), np.linalg.eigvalsh(expected), rtol=0.15)


def test_the_gradient_through_gaps_matches_finite_differences(rng, y, model):
    y = reference.with_gaps(rng, y[:80], 0.2)
    change = jax.tree.map(lambda x: 1e-3 * x * rng.standard_normal(x.shape), model)

    def along(step):
        return jax.tree.map(lambda x, dx: x + step * dx, model, change).log_likelihood(y)

    with jax.enable_x64():
        assert_allclose(jax.grad(along)(0.0), (along(1e-4) - along(-1e-4)) / 2e-4, rtol=1e-6)


def test_refinement_through_gaps_beats_the_closed_form(rng):
    gaps = reference.with_gaps(rng, np.zeros((400, OUTPUTS)), 0.3)
    for seed in range(5):
        y = measure(seed)[:400] + gaps
        start, fresh = fit(y).model, measure(seed + 10)
        refined = sid.refine_pcca(start, y).model
        assert refined.log_likelihood(fresh) > start.log_likelihood(fresh)
        assert refined.log_likelihood(y) > start.log_likelihood(y)


@pytest.mark.parametrize(("noise", "reach"), [("diagonal", -1), ("banded", 1)])
def test_structured_noise_is_recovered(rng, noise, reach):
    apart = np.abs(np.subtract.outer(*2 * [np.arange(HALF) // OUTPUTS]))
    allowed = (apart <= reach) | np.eye(HALF, dtype=bool)
    root = np.tril(allowed * rng.uniform(-0.4, 0.4, (HALF, HALF))) + np.eye(HALF)
    F, Psi = rng.standard_normal((HALF, ORDER)), root @ root.T
    truth = sid.PCCA(F1=F, F2=F[::-1], Psi1=Psi, Psi2=2 * Psi, horizon=HORIZON)
    draws = truth.sample(jax.random.key(1), 40_000)
    trials = list(np.concatenate([draws.past, draws.future], 1)[:4000])
    wrong = np.eye(HALF) + 0.5
    start = sid.PCCA(F1=F, F2=F[::-1], Psi1=wrong, Psi2=wrong, horizon=HORIZON)
    found = sid.refine_pcca(start, trials, noise=noise).model
    assert_array_equal(found.F1, F)
    assert_array_equal(found.Psi1[~allowed], 0)
    assert_allclose(found.Psi1, Psi, atol=0.2)
    assert_allclose(found.Psi2, 2 * Psi, atol=0.4)


def test_everything_adapts_to_a_new_record(model):
    new = 1.5 * measure(3, random_system(ORDER, OUTPUTS, noise=1.0, seed=1))
    best = fit(new).model.log_likelihood(new)
    adapted = sid.refine_pcca(model, new, free=("F1", "F2", "Psi1", "Psi2", "mean"), prior=0).model
    assert best - 0.01 * LONG < adapted.log_likelihood(new) < best + 1e-6
    assert model.log_likelihood(new) < best - 10 * LONG


def test_any_optimiser_works_and_a_diverging_one_returns_its_best(y):
    start = fit(y[:80]).model
    best = sid.refine_pcca(start, y[:80]).losses
    adam = sid.refine_pcca(start, y[:80], optimizer=optax.adam(1e-2))
    assert adam.losses[-1] == pytest.approx(best[-1], abs=0.02 * (best[0] - best[-1]))
    wild = sid.refine_pcca(start, y[:80], optimizer=optax.sgd(1e6))
    assert wild.status == sid.Status.DIVERGED and wild.ok
    assert_allclose(wild.model.Psi1, start.Psi1, rtol=1e-9)


def test_a_float32_batch_agrees_with_direct_calls_and_fails_member_by_member(y):
    start = fit(y[:80]).model
    batch = jax.vmap(lambda prior: sid.refine_pcca(start, y[:80], prior=prior))(
        jnp.array([9.0, -1])
    )
    assert batch.ok.tolist() == [True, False]
    assert batch.model.Psi1.dtype == jnp.float32 and np.isnan(batch.model.Psi1[1]).all()
    direct = sid.refine_pcca(start, y[:80], prior=9).model
    assert_allclose(standardised(batch.model.Psi1[0]), standardised(direct.Psi1), atol=0.05)
