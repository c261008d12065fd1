"""The quick part of the contract in `tests/contract`, and float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsysid as sid

from . import reference


def conditioned(rng, condition):
    """A record of 8 channels whose singular values span this factor."""
    white = sid.datasets.sample(sid.datasets.random_system(8, 8, noise=1), 500).y
    basis = np.linalg.qr(rng.standard_normal((8, 8)))[0]
    return np.linalg.qr(white)[0] * np.geomspace(1, 1 / condition, 8) @ basis


def relative_error(A, exact):
    return np.linalg.norm(A - exact) / np.linalg.norm(exact)


def test_float32_dmd_is_accurate_or_says_that_it_is_not(rng):
    conditions = [1e1, 1e2, 1e3, 1e4, 3e4, 1e5, 1e6]
    records = np.stack([conditioned(rng, c) for c in conditions]).astype(np.float32)
    fits = jax.vmap(sid.fit_dmd)(records)
    assert fits.model.A.dtype == jnp.float32
    assert fits.ok[:4].all()
    for x, A, ok, condition in zip(records, fits.A, fits.ok, conditions, strict=True):
        error = relative_error(A, reference.dmd([x.astype(float)])[0])
        assert error < (1e-3 if condition <= 1e4 else 1e-2) if ok else np.isnan(A).all()


def test_a_vmap_over_records_and_ridges_marks_only_its_bad_members(rng):
    records, ridges = np.stack([conditioned(rng, 10)] * 2), np.array([0.1, -1])
    records[1] = np.nan
    fit = jax.vmap(jax.vmap(lambda x, r: sid.fit_dmd(x, ridge=r), (None, 0)), (0, None))
    fits = fit(records, ridges)
    assert fits.ok.tolist() == [[True, False], [False, False]]
    assert fits.status[0, 1] == sid.Status.NEGATIVE_RIDGE
    assert_allclose(fits.A[0, 0], reference.dmd([records[0]], ridge=0.1)[0], atol=1e-5)


@pytest.mark.slow
def test_a_large_batch_gives_each_member_its_own_fit_and_gradient(rng):
    records = rng.standard_normal((131, 500, 8))
    records[70] = np.nan
    fit = jax.jit(jax.vmap(lambda x, ridge: sid.fit_dmd(x, ridge=ridge), (0, None)))
    good = np.delete(records, 70, axis=0)

    def dense(ridge):
        return np.array([reference.dmd([x], ridge=ridge)[0] for x in good])

    fits = fit(records, 50.0)
    assert np.flatnonzero(~fits.ok).tolist() == [70]
    assert_allclose(np.delete(fits.A, 70, axis=0), dense(50), atol=1e-5)
    slope = jax.grad(lambda ridge: jnp.sum(fit(records, ridge).model.A[:70] ** 2))(50.0)
    assert_allclose(slope, np.sum(dense(51)[:70] ** 2 - dense(49)[:70] ** 2) / 2, rtol=1e-3)


@pytest.mark.slow
def test_a_ridge_is_tuned_by_the_gradient_of_its_validation_error():
    y = sid.datasets.sample(sid.datasets.random_system(4, 20, noise=1), 240).y
    train, valid = y[:40], y[40:]

    def error(log_ridge):
        ridges = jnp.exp(log_ridge)[None]
        return sid.sweep_dmd(train, valid=valid, ridges=ridges, steps=3, max_radius=np.inf).error[0]

    gradient, log_ridge = jax.jit(jax.grad(error)), jnp.float32(2)
    for _ in range(60):
        log_ridge -= 10 * gradient(log_ridge)
    grid = sid.sweep_dmd(train, valid=valid, ridges=np.logspace(-1, 5, 200), steps=3)
    assert abs(log_ridge - np.log(grid.ridge)) < 0.1


@pytest.mark.parametrize(
    "call",
    [
        lambda y, n: sid.fit_dmd(y, rank=n),
        lambda y, n: sid.fit_dmd(y, delays=n),
        lambda y, n: sid.fit_subspace(y, order=n, horizon=5),
        lambda y, n: sid.fit_pcca(y, order=2, horizon=n),
        lambda y, n: sid.forecast(sid.datasets.random_system(2, 3), y, n),
    ],
)
def test_a_traced_shape_is_told_to_be_static(rng, call):
    with pytest.raises(ValueError, match="Make it static"):
        jax.jit(call)(rng.standard_normal((100, 3)), 2)
