"""Data as users hold it, and the errors for what cannot work."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import jaxsysid as sid

RNG = np.random.default_rng(0)
Y, U, TIME = RNG.standard_normal((400, 2)), RNG.standard_normal((400, 1)), np.arange(400.0)
DRIVEN = sid.datasets.random_system(2, 2, 1)


def subspace(data, **settings):
    return sid.fit_subspace(data, **{"order": 2, "horizon": 5} | settings)


def spoiled(value, where=(7, 1)):
    y = Y.astype(type(value) if isinstance(value, float | complex) else object)
    y[where] = value
    return y


BAD_RECORDS = {
    "infinite": (spoiled(np.inf), "infinite at sample 7 of channel 1.*NaN"),
    "only gaps": (Y * np.nan, "nothing but gaps"),
    "empty channel": (spoiled(np.nan, (slice(None), 1)), "Channel 1 of y.*Drop"),
    "text": (Y.astype(str), "text.*Convert"),
    "one word": (spoiled("n/a"), "text.*n/a"),
    "complex": (spoiled(1j), "complex.*separate channels"),
    "trials": ([Y, Y[:, :1]], "different channels: 2 in trial 0 and 1 in trial 1"),
    "ragged": ([[1, 2], [3]], "different lengths"),
    "three axes": (Y.reshape(4, 100, 2), r"list\(y\)"),
    "empty": ([], "empty"),
    "one sample": (Y[:1], "needs at least"),
    "rows or trials": (list(np.zeros((50, 20))), "samples or trials"),
}


@pytest.mark.parametrize("name", BAD_RECORDS)
@pytest.mark.parametrize("estimator", [sid.fit_dmd, subspace])
def test_a_bad_record_is_refused_and_left_as_it_was(estimator, name):
    y, message = BAD_RECORDS[name]
    before = copy.deepcopy(y)
    with pytest.raises(ValueError, match=message):
        estimator(y)
    assert_equal(y, before)


BAD_CALLS = {
    r"horizon=5 needs at least 10.*y\.T": lambda: subspace(Y.T),
    "400 samples and u has 399": lambda: sid.Data(Y, U[1:]),
    "2 trials and u has 1": lambda: sid.Data([Y, Y], U),
    "too few samples for horizon=5": lambda: subspace(Y[:20]),
    "order=9 is too large.*at least 6": lambda: subspace(Y, order=9),
    "order=2.5 must be a whole": lambda: subspace(Y, order=2.5),
    "ridge is negative": lambda: subspace(Y, ridge=-1),
    "ridge is not finite": lambda: sid.fit_dmd(Y, ridge=np.nan),
    "ridges is negative": lambda: sid.sweep_dmd(Y, ridges=[1, -1]),
    "infinite at sample 7": lambda: sid.sweep_dmd(spoiled(np.inf)),
    "valid has 1 outputs": lambda: sid.sweep_dmd(Y, valid=U),
    "excites.*one sine": lambda: subspace(sid.Data(Y, np.sin(0.3 * TIME) + 2)),
    "excites.*constant": lambda: subspace(sid.Data(Y, np.full(400, 0.1))),
    "excites.*few": lambda: subspace(sid.Data(Y, np.sin(TIME) + np.sin(2.1 * TIME))),
    "method='n4sid'": lambda: subspace(Y, method="n4sid"),
    "coming inputs as u": lambda: sid.forecast(DRIVEN, sid.Data(Y, U), 5),
    r"history=Data\(y, u\)": lambda: sid.forecast(DRIVEN, Y, 5, u=U[:5]),
    "each of the 5 steps": lambda: sid.forecast(DRIVEN, sid.Data(Y, U), 5, u=U[:4]),
    "u holds NaN": lambda: sid.simulate(DRIVEN, U * np.nan),
    r"\.model": lambda: sid.score(sid.fit_dmd(Y), Y),
    "memory.*shorter horizon": lambda: subspace(np.zeros((10**5, 8)), horizon=5000),
    "memory.*fewer delays": lambda: sid.fit_dmd(np.broadcast_to(0.0, (10**6, 10**5))),
    "memory.*fewer steps": lambda: sid.forecast(sid.fit_dmd(Y).model, Y, 10**10),
    "dt=0": lambda: sid.Data(Y, dt=0),
    "fraction=2": lambda: sid.Data(Y).split(2),
    r"B has shape \(3, 1\).*needs \(2, 1\)": lambda: sid.StateSpace(A=Y[:2], C=Y[:1], B=U[:3]),
    "Q is not.*semidefinite": lambda: sid.StateSpace(A=Y[:2], C=Y[:1], Q=[[1, 2], [2, 1]]),
    "S is too large": lambda: sid.StateSpace(A=0.5, C=1, Q=1, R=1, S=2),
    "order is a traced.*static": lambda: jax.jit(lambda order: subspace(Y, order=order))(2),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message]()


def test_integers_lists_and_masks_give_the_result_of_a_float_array():
    whole = np.round(100 * Y)
    for form in (
        whole.astype(np.int16),
        whole.tolist(),
        list(whole),
        [whole],
        np.asfortranarray(whole),
    ):
        assert_allclose(sid.fit_dmd(form).A, sid.fit_dmd(whole).A, atol=1e-12)
    gappy = spoiled(np.nan)
    for form in (np.ma.masked_equal(spoiled(9.0), 9), spoiled(None)):
        assert_allclose(sid.fit_dmd(form).A, sid.fit_dmd(gappy).A, atol=1e-12)


def test_one_channel_may_be_a_vector():
    assert_allclose(subspace(Y[:, 0]).model.A, subspace(Y[:, :1]).model.A)


def test_jax_arrays_keep_their_precision_and_models_keep_dt():
    model = sid.fit_dmd(sid.Data(jnp.asarray(Y), dt=0.25)).model
    assert isinstance(model.A, jax.Array)
    assert (model.A.dtype, model.dt) == (np.float32, 0.25)
    assert_allclose(model.A, sid.fit_dmd(Y).A, atol=1e-5)


def test_split_cuts_every_trial_in_time():
    first, second = sid.Data([Y, Y[:100]], [U, U[:100]], dt=2).split(0.29)
    assert (first.lengths, second.lengths, second.dt) == ([116, 29], [284, 71], 2)
    assert_equal(second.u[1], U[29:100])
