import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample
from jaxsysid.windows import sources

from . import reference

pytestmark = pytest.mark.slow

PLANT = random_system(4, 2, noise=0.5)
Y = sample(PLANT, 3000).y
HORIZON = 4


def streamed(y, cuts, **settings):
    first, *rest = np.split(y, sorted(cuts))
    start = sid.moments(first, horizon=HORIZON, **settings)
    return functools.reduce(sid.Moments.update, rest, start)


def poles(source, fit=sid.fit_subspace, **settings):
    return fit(source, **{"order": 4, "horizon": HORIZON} | settings).model.A


@given(st.lists(st.integers(1, 60) | st.integers(1, 2999), max_size=6), st.sampled_from([0, 0.02]))
def test_any_chunking_gives_the_dense_dmd(cuts, gaps):
    y = Y + 1e5
    y[20 :: int(1 / gaps) if gaps else 9999, 1] = np.nan if gaps else y[20, 1]
    moments = streamed(y, cuts)
    assert moments.count == len(reference.windows([y], 2 * HORIZON))
    expected = reference.dmd([y], delays=2, center=True, ridge=3.0)[0]
    assert_allclose(sid.fit_dmd(moments, delays=2, center=True, ridge=3.0).A[:2], expected, 0, 1e-9)


def test_subspace_and_probabilistic_fits_equal_those_of_the_record():
    moments = streamed(Y, [1, 2, 700])
    assert reference.pole_error(poles(moments, horizon=None), poles(Y)) < 1e-9
    assert sid.fit_subspace(moments).order == sid.fit_subspace(Y, horizon=HORIZON).order
    whole, ours = (sid.fit_pcca(x, order=4, horizon=HORIZON).model for x in (Y, moments))
    assert_allclose(ours.Psi1, whole.Psi1, atol=1e-9)
    whole, ours = (sid.refine_pcca(whole, x, noise="diagonal").model for x in (Y, moments))
    assert_allclose(ours.Psi1, whole.Psi1, atol=1e-5)


def test_merge_pools_trials():
    trials = [Y[:500], Y[900:1000] + 3, Y[2000:]]
    merged = functools.reduce(sid.Moments.merge, [streamed(y, []) for y in trials])
    assert_allclose(sid.fit_dmd(merged).A, reference.dmd(trials)[0], atol=1e-10)
    listed = sid.moments(trials, horizon=HORIZON)
    expected = reference.correlations(*reference.past_and_future(trials, HORIZON))
    for moments in (merged, listed):
        assert_allclose(sid.fit_subspace(moments, order=4).correlations, expected, atol=1e-10)


def test_a_plant_with_inputs_converges_without_its_record():
    plant = random_system(2, 1, 1, noise=0.3)
    data = sample(plant, 60_000)
    chunks = (sid.Data(data.y[i : i + 9000], data.u[i : i + 9000]) for i in range(0, 60_000, 9000))
    moments = sid.moments(chunks, horizon=8)
    model = sid.fit_subspace(moments, order=2).model
    responses = [reference.impulse_response(x) for x in (model, plant)]
    assert_allclose(*responses, atol=0.02 * np.abs(responses[1]).max())
    assert_allclose(sid.fit_dmd(moments).B, reference.dmd([data.y], [data.u])[1], atol=1e-10)


def test_an_ill_conditioned_record_keeps_its_digits(rng):
    y = signal.sosfilt(signal.butter(8, 0.02, output="sos"), rng.standard_normal((3000, 2)), 0)
    past, future = reference.past_and_future([y], HORIZON)
    assert np.linalg.cond(np.c_[past, future]) > 1e9
    fit = sid.fit_subspace(streamed(y, [5, 1000, 1001]), order=4)
    assert_allclose(fit.correlations, reference.correlations(past, future), atol=1e-5)


def test_it_is_the_carry_of_a_scan_and_float32_does_not_drift():
    y = np.tile(Y + 100, (100, 1))

    def step(moments, chunk):
        return moments.update(chunk), None

    moments = jax.lax.scan(step, sid.moments(y[:6], horizon=1), y[6:].reshape(-1, 3, 2))[0]
    assert moments.count == len(y) - 1
    assert_allclose(sid.fit_dmd(moments, center=True).A, sid.fit_dmd(y, center=True).A, atol=2e-5)


def test_forgetting_is_a_weighted_fit_that_follows_a_change():
    other = random_system(4, 2, noise=0.5, seed=3)
    y = np.r_[sample(PLANT, 20_000).y, sample(other, 20_000).y]
    moments = streamed(y, [3, 19_000, 39_000], forgetting=0.9997)
    weights = np.sqrt(0.9997 ** np.arange(len(y) - 8, -1, -1))[:, None]
    z = reference.windows([y], 8) * weights[..., None]
    expected = np.linalg.lstsq(z[:, -2::-1].reshape(len(z), -1), z[:, -1])[0].T
    assert_allclose(sid.fit_dmd(moments, delays=7).A[:2], expected, atol=1e-9)
    assert (
        reference.pole_error(poles(moments), other.A)
        < 0.05
        < reference.pole_error(poles(y), other.A)
    )


def test_a_saved_pass_resumes(tmp_path):
    sid.save(tmp_path / "pass.npz", streamed(Y[:700], []))
    resumed = sid.load(tmp_path / "pass.npz").update(Y[700:])
    assert_allclose(sid.fit_dmd(resumed).A, reference.dmd([Y])[0], atol=1e-10)


class Dataset:
    """Like one of HDF5 or Zarr, but it cannot be read whole."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def __getitem__(self, index):
        assert self.values[index].size < self.values.size
        return self.values[index]


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_VALUES", 2**11)
    monkeypatch.setattr(sources, "LOADED_VALUES", 2**12)


def test_a_long_file_is_read_in_chunks(small_memory, tmp_path):
    np.save(tmp_path / "y.npy", Y)
    for stored in (np.load(tmp_path / "y.npy", mmap_mode="r"), Dataset(Y)):
        assert_allclose(sid.fit_dmd(stored).A, reference.dmd([Y])[0], atol=1e-10)


def test_a_wide_file_is_read_in_slabs(small_memory):
    y = sample(random_system(4, 300), 20).y + 5
    y[7, 250] = np.nan
    settings = {"rank": 5, "ridge": 0.5, "delays": 2, "center": True}
    stored, loaded = (sid.fit_dmd(x, **settings) for x in (Dataset(y), y))
    assert_allclose(stored.A[:300], reference.dmd([y], **settings)[0], atol=1e-9)
    for ours, theirs in zip(jax.tree.leaves(stored), jax.tree.leaves(loaded), strict=True):
        assert_allclose(ours, theirs, atol=1e-8)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m: m.update(np.ones((9, 3))), "3 outputs.*have 2"),
        (lambda m: m.update(np.array([[1, np.inf]])), "infinite at sample 0"),
        (lambda m: m.merge(sid.moments(Y[:9], horizon=1)), "horizon=4 and horizon=1"),
        (lambda m: sid.fit_dmd(m, delays=8), "horizon=5"),
        (lambda m: sid.fit_subspace(m, order=2, horizon=5), "horizon=4"),
        (lambda m: sid.sweep_dmd(m), "record itself"),
        (lambda m: sid.moments(Y, horizon=2, forgetting=2), "forgetting"),
        (lambda m: sid.moments(iter([]), horizon=2), "empty"),
    ],
)
def test_bad_input_is_refused_and_spoils_nothing(call, message):
    moments = streamed(Y, [])
    with pytest.raises(ValueError, match=message):
        call(moments)
    assert_allclose(sid.fit_dmd(moments).A, reference.dmd([Y])[0], atol=1e-10)
