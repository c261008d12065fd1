"""Run by `test_sharding.py`, in a process that has four devices."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

from .. import reference


def spread(x, kind, *spec):
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(kind,))
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def compiled_without_gather(function, x):
    compiled = jax.jit(function).lower(x).compile()
    assert "all-gather" not in compiled.as_text()
    return compiled(x)


def over_time(kind):
    y = sample(random_system(2, 2), 2000).y
    y[[499, 1203], 0] = np.nan
    A = compiled_without_gather(lambda y: sid.fit_dmd(y).A, spread(y, kind, "devices"))
    assert_allclose(A, reference.dmd([y])[0], atol=1e-10)


def over_channels(kind):
    y = sample(random_system(4, 200), 20).y
    model = compiled_without_gather(
        lambda y: sid.fit_dmd(y, rank=4).model, spread(y, kind, None, "devices")
    )
    assert not model.C.is_fully_replicated
    poles = np.linalg.eigvals(reference.dmd([y], rank=4)[0])
    assert reference.pole_error(model.A, np.diag(poles[np.argsort(-abs(poles))[:4]])) < 1e-9


def over_ridges(kind):
    y, ridges = sample(random_system(2, 2), 100).y, np.logspace(0, 3, 8)
    sweep = sid.sweep_dmd(y, ridges=spread(ridges, kind, "devices"))
    assert_allclose(sweep.norm, [np.linalg.norm(reference.dmd([y], ridge=r)[0]) for r in ridges])


def over_records(kind):
    ys = sample(random_system(2, 2), 800).y.reshape(8, 100, 2)
    sharded = spread(ys, kind, "devices")
    fit = jax.vmap(lambda y: sid.fit_dmd(y).A)
    if kind == AxisType.Explicit:
        mesh, spec = sharded.sharding.mesh, PartitionSpec("devices")
        fit = jax.shard_map(fit, mesh=mesh, out_specs=spec, check_vma=False)
    A = compiled_without_gather(fit, sharded)
    assert_allclose(A, [reference.dmd([y])[0] for y in ys], atol=1e-10)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    globals()[sys.argv[1]](AxisType[sys.argv[2]])
