"""Residual checks, against direct sums and against records whose truth is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import jaxsysid as sid

N = 500
PLANT = sid.StateSpace(A=0.8, B=1.0, C=1.0, Q=0.16, R=1.0, S=0.4)  # Its K is 0.4.


def record(rng, colour=0.95, gain=1.0, feedback=False, noise_colour=0.0):
    white, e = rng.standard_normal((2, N + 100))
    v = signal.lfilter([1, -0.4], np.poly([0.8, noise_colour]), e)
    u = signal.lfilter([(1 - colour) ** 1.5], np.poly([colour, colour]), white)
    if feedback:  # u = white - y / 2
        u = signal.lfilter([1, -0.8], [1, -0.3], white - v / 2)
    y = gain * signal.lfilter([0, 1], [1, -0.8], u) + v
    return sid.Data(y[100:], u[100:])


def test_correlations_and_p_values_match_direct_sums(rng):
    # A model of white noise leaves the outputs themselves as its errors.
    y, u = rng.standard_normal((2, N))
    found = sid.check_residuals(sid.StateSpace(A=0, B=0, C=1, R=1), sid.Data(y, u))
    e = np.r_[0, y[1:]]
    products = [e[k:] * e[:-k] for k in range(1, 21)]
    assert_allclose(found.autocorrelation[:, 0], [x.sum() / (e @ e) for x in products], atol=1e-9)
    portmanteau = sum(x.sum() ** 2 / (x @ x) for x in products)
    assert_allclose(found.whiteness_p, stats.chi2.sf(portmanteau, 20), rtol=1e-6)

    e, u = np.r_[0, y[1:] - y[1:].mean()], u - u.mean()
    cross = np.correlate(e, u, "full")[N - 21 : N + 20] / np.sqrt((e @ e) * (u @ u))
    assert_allclose(found.cross_correlation.ravel(), cross, atol=1e-9)
    past = np.stack([x[21 - k : N - k] for x in (e, u) for k in range(1, 21)], axis=1)
    before, after = (np.linalg.lstsq(x, e[21:])[1][0] for x in (past[:, :20], past))
    left = len(past) - 41
    F = (before - after) / 20 / (after / left)
    assert_allclose(found.independence_p, stats.f.sf(F, 20, left), rtol=1e-6)


@pytest.mark.parametrize("case", [{"colour": 0}, {}, {"feedback": True}, {"noise_colour": 0.9}])
def test_a_right_plant_is_rejected_one_time_in_twenty(rng, case):
    found = [sid.check_residuals(PLANT, record(rng, **case)) for _ in range(300)]
    assert 0.015 < np.mean([~r.independent for r in found]) < 0.09
    outside = [abs(r.cross_correlation[21:]) > r.cross_correlation_limit for r in found]
    assert 0.02 < np.mean(outside) < 0.08
    not_white = np.mean([~r.white for r in found])
    assert not_white == 1 if "noise_colour" in case else 0.015 < not_white < 0.09


def test_a_wrong_gain_is_found(rng):
    assert sid.check_residuals(PLANT, record(rng, colour=0, gain=1.4)).independence_p < 1e-4


def test_exact_records_pass_and_units_do_not_matter(rng):
    data = record(rng)
    exact = sid.check_residuals(PLANT, sid.Data(sid.simulate(PLANT, data.u), data.u))
    assert exact.white.all() and exact.independent.all()
    tiny = sid.StateSpace(A=0.8, B=1e-6, C=1e-6, Q=0.16, R=1e-12, S=0.4e-6, u_offset=1e9)
    scaled = sid.check_residuals(tiny, sid.Data(data.y * 1e-6, data.u * 1e6 + 1e9))
    assert_allclose(scaled.independence_p, sid.check_residuals(PLANT, data).independence_p, 1e-4)


def test_no_lag_reaches_across_trials_or_gaps():
    # Each trial ends on the value with which the next one's errors start.
    trial = np.r_[0.0, 1, np.zeros(30), np.nan, np.zeros(30), 1][:, None]
    found = sid.check_residuals(sid.StateSpace(A=0, C=1, R=1), [trial] * 3)
    assert_allclose(found.autocorrelation, 0, atol=1e-9)


def test_float32_under_jit_agrees(rng):
    data = record(rng, colour=0)
    found = jax.jit(sid.check_residuals)(PLANT, jax.tree.map(jnp.asarray, data))
    expected = sid.check_residuals(PLANT, data)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_allclose(ours, theirs, atol=2e-3)


def test_impossible_settings_are_refused(rng):
    with pytest.raises(ValueError, match=r"lags=200 is too many.*longer record"):
        sid.check_residuals(PLANT, record(rng), lags=200)
    with pytest.raises(ValueError, match="level=95"):
        sid.check_residuals(PLANT, record(rng), level=95)
