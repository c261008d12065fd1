"""Saved models come back exactly, and any other file gets a clear error."""

import json
import os
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy.signal import lfilter

import jaxsysid as sid

from . import reference

GENERAL = reference.general_model(np.random.default_rng(0))
MODEL = sid.StateSpace(
    **{name: getattr(GENERAL, name) for name in (*"ABCDQRS", "y_offset", "u_offset")},
    P0=np.eye(3),
    dt=1 / 3,
    output_names=['höhe "1"\n', 10.5],
    input_names=[7],
    time_unit="s",
)
F = np.array([[1.0], [0.5]])
MODELS = {
    "float64": MODEL,
    "float32": jax.tree.map(jnp.asarray, MODEL),
    "bfloat16": jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), MODEL),
    "bare": sid.StateSpace(A=0.5, C=1),
    "batch": jax.tree.map(lambda x: np.stack([x, 2 * x]), MODEL),
    "continuous": sid.to_continuous(sid.StateSpace(A=0.5, B=1, C=1)),
    "pcca": sid.PCCA(F1=F, F2=-F, Psi1=np.eye(2), Psi2=2 * np.eye(2), horizon=2, mean=3.0),
}


@pytest.fixture
def path(tmp_path):
    sid.save(tmp_path / "model.npz", MODEL)
    return tmp_path / "model.npz"


@pytest.mark.parametrize("name", MODELS)
def test_a_model_comes_back_exactly(tmp_path, name):
    sid.save(str(tmp_path / "plant.v2"), MODELS[name])
    assert os.listdir(tmp_path) == ["plant.v2"]
    assert eqx.tree_equal(sid.load(tmp_path / "plant.v2"), MODELS[name], typematch=True)


def test_a_reloaded_model_gives_identical_forecasts(path, rng):
    history = sid.Data(rng.standard_normal((20, 2)), rng.standard_normal(20))
    before, after = (sid.forecast(m, history, 5, u=np.ones(5)) for m in (MODEL, sid.load(path)))
    assert_equal((after.mean, after.std), (before.mean, before.std))


def test_a_file_of_format_1_stays_readable():
    expected = sid.StateSpace(
        A=[[0.5, 0.25], [0, -0.75]],
        B=[1, 2],
        C=[3, 4],
        Q=np.eye(2),
        R=0.125,
        y_offset=20,
        dt=0.1,
        output_names=["level"],
        input_names=["valve"],
        time_unit="s",
    )
    assert eqx.tree_equal(sid.load(Path(__file__).parent / "files" / "format-1.npz"), expected)


def test_the_other_kinds_of_format_1_stay_readable():
    """The last two were made from the first 300 samples of this record."""
    kinds = "pcca", "continuous", "mixture", "moments"
    files = (Path(__file__).parent / "files" / f"format-1-{kind}.npz" for kind in kinds)
    pcca, continuous, mixture, moments = map(sid.load, files)
    assert eqx.tree_equal(pcca, MODELS["pcca"])
    assert eqx.tree_equal(continuous, MODELS["continuous"], rtol=1e-12)
    u = np.sin(np.arange(400) ** 2 / 50)
    y = np.tanh(2 * lfilter([0, 1], [1, -0.7], u))
    assert sid.score(mixture, sid.Data(y, u)) > 90
    resumed = moments.update(sid.Data(y[300:], u[300:]))
    assert_allclose(sid.fit_dmd(resumed).A, sid.fit_dmd(sid.Data(y, u)).A, 1e-9)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(file, **_):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        sid.save(path, MODELS["bare"])
    assert os.listdir(path.parent) == [path.name]
    assert eqx.tree_equal(sid.load(path), MODEL)


def test_every_truncation_is_refused(path):
    whole = path.read_bytes()
    for length in [0, 1, *range(2, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            sid.load(path)


def test_a_damaged_byte_is_refused_or_harmless(path, rng):
    whole, refused = path.read_bytes(), 0
    for place in rng.choice(len(whole), 400, replace=False):
        damaged = bytearray(whole)
        damaged[place] ^= rng.integers(1, 256)
        path.write_bytes(damaged)
        try:
            assert eqx.tree_equal(sid.load(path), MODEL)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 300


def rewritten(path, **changes):
    with np.load(path) as file:
        entries = dict(file) | changes
    np.savez(path, **{name: x for name, x in entries.items() if x is not None})


OTHER_FILES = {
    "version 2, which is newer.*Upgrade": lambda path: rewritten(path, format_version=2),
    "damaged.*'B.npy'": lambda path: rewritten(path, B=None),
    r"damaged.*A is float64 \(2, 2\)": lambda path: rewritten(path, A=np.eye(2)),
    "damaged.*allow_pickle=False": lambda path: rewritten(path, A=np.array([print], object)),
    "'Path', which this jaxsysid does not know": lambda path: rewritten(
        path, jaxsysid=json.dumps({"type": "Path", "fields": {}})
    ),
    "not a jaxsysid model": lambda path: np.savez(path, A=np.eye(2)),
    "not a jaxsysid model file": lambda path: path.write_bytes(pickle.dumps([1, 2])),
}


@pytest.mark.parametrize("message", OTHER_FILES)
def test_another_file_is_refused(path, message):
    OTHER_FILES[message](path)
    with pytest.raises(ValueError, match=message):
        sid.load(path)


def test_a_bad_call_names_its_cause(path):
    with pytest.raises(ValueError, match="name first"):
        sid.save(MODEL, path)
    with pytest.raises(ValueError, match="model is a ndarray"):
        sid.save(path, MODEL.A)
    with pytest.raises(ValueError, match="under jit"):
        jax.eval_shape(lambda model: sid.save(path, model), MODEL)
    with pytest.raises(FileNotFoundError, match="folder"):
        sid.save(path.parent / "absent" / "model.npz", MODEL)
    with pytest.raises(FileNotFoundError):
        sid.load(path.parent / "absent.npz")
