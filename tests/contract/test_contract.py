"""What `jit`, `vmap` and `grad` may expect of everything in `entries.py`. Run `make contract`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsysid as sid

from .entries import ENTRIES, RECORDS

T = 0.1
BAD = np.full_like(RECORDS["clean"], np.nan)
DIRECTION = np.random.default_rng(1).standard_normal(BAD.shape)


def entries(wanted=lambda entry: True):
    chosen = {name: entry for name, entry in ENTRIES.items() if wanted(entry)}
    return pytest.mark.parametrize("entry", chosen.values(), ids=chosen)


@pytest.fixture
def double():
    with jax.enable_x64(True):
        yield


def invariants(result):
    """The parts of a result that no change of the state's basis moves."""
    if hasattr(result, "model"):
        return [invariants(result.model), getattr(result, "error", None)]
    if isinstance(result, sid.Mixture):
        return sid.simulate(result, np.ones(4))
    if isinstance(result, sid.StateSpace):
        A, C = result.A, result.C
        noise = [C @ result.Q @ C.T, result.R, C @ A @ result.S]
        return [C @ A @ result.B, result.D, noise, result.y_offset]
    return result


def measure(entry, z, t):
    """One number that every part of the result moves, and whether the call succeeded."""
    result = entry.call(z, t)
    leaves = jax.tree.leaves(invariants(result))
    value = sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in leaves)
    return value, getattr(result, "ok", jnp.isfinite(value))


def slope(f, step=1e-4):
    return (8 * (f(step) - f(-step)) - f(2 * step) + f(-2 * step)) / (12 * step)


def directly(entry, z, dz=0, dt=0):
    return lambda h: measure(entry, z + h * dz, T + h * dt)[0]


def batch(entry):
    return np.stack([*(RECORDS[name] for name in entry.records), BAD])


@entries()
def test_jit_and_vmap_agree_with_the_direct_call_and_isolate_a_bad_member(entry, double):
    records = batch(entry)
    values, ok = jax.jit(jax.vmap(partial(measure, entry), (0, None)))(records, T)
    assert_allclose(values[:-1], [measure(entry, z, T)[0] for z in records[:-1]], 1e-7)
    assert ok[:-1].all()
    if hasattr(entry.call(records[0], T), "ok"):
        assert not ok[-1]
        assert np.isnan(values[-1])


@entries(lambda entry: entry.differentiable)
def test_gradients_agree_with_finite_differences(entry, double):
    records = batch(entry)
    gradient = jax.grad(partial(measure, entry), (0, 1), has_aux=True)
    (by_data, by_t), _ = jax.jit(jax.vmap(gradient, (0, None)))(records, T)
    for z, dz, dt in zip(records[:-1], by_data, by_t, strict=False):
        assert_allclose(np.sum(dz * DIRECTION), slope(directly(entry, z, dz=DIRECTION)), 1e-5, 1e-8)
        assert_allclose(dt, slope(directly(entry, z, dt=1)), 1e-5, 1e-8)


@entries(lambda entry: entry.differentiable)
def test_a_bad_member_leaves_the_gradient_of_a_batch_right(entry, double):
    records = batch(entry)

    def total(t):
        return jax.vmap(partial(measure, entry), (0, None))(records, t)[0][:-1].sum()

    expected = sum(slope(directly(entry, z, dt=1)) for z in records[:-1])
    assert_allclose(jax.grad(total)(T), expected, 1e-5, 1e-8)


@entries(lambda entry: entry.closed_form)
def test_forward_mode_and_second_derivatives(entry, double):
    z = RECORDS["clean"]
    along = directly(entry, z, DIRECTION, 1)
    both = jax.jit(lambda h: jax.jvp(jax.value_and_grad(along), (h,), (1.0,))[1])
    first, second = both(0.0)
    assert_allclose(first, slope(along), 1e-5)
    assert_allclose(second, slope(lambda h: slope(lambda k: along(h + k), 1e-3), 1e-3), 1e-4)


@entries()
def test_new_values_do_not_recompile(entry, caplog):
    entry.call(RECORDS["clean"], T)
    with jax.log_compiles():
        entry.call(1.01 * RECORDS["clean"], 1.5 * T)
    assert "Compiling" not in caplog.text


@entries()
def test_it_lowers_for_accelerators_at_full_precision(entry):
    def function(z, t):
        with jax.default_matmul_precision("bfloat16"):  # Whatever the caller has set.
            result = entry.call(z, t)
        floats = [x for x in jax.tree.leaves(result) if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum(jnp.sum(x) for x in floats)

    target = jax.value_and_grad(function, (0, 1)) if entry.differentiable else function
    traced = jax.jit(target).trace(RECORDS["clean"].astype(np.float32), np.float32(T))
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "callback" not in text
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert [line for line in products if "HIGHEST" not in line] == []
