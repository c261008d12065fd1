"""Many fits at once, and their gradients."""

import logging
import os

os.environ["TQDM_DISABLE"] = "1"  # pyOMA2 would draw a progress bar in every call.

import jax
import numpy as np
from fits import pydmd, pyoma
from harness import Job, Peer, compare

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample


def records(plant, count, samples):
    return sample(plant, count * samples).y.reshape(count, samples, -1)


def many_dmds():
    xs = records(random_system(8, 8, noise=1), 1000, 500)

    def formula():
        return [np.linalg.solve(x[:-1].T @ x[:-1], x[:-1].T @ x[1:]).T for x in xs]

    def agree(fits, theirs):
        return np.allclose(np.trace(fits.model.A, axis1=1, axis2=2), [A.trace() for A in theirs])

    peers = [
        Peer("PyDMD", lambda: [pydmd(x, svd_rank=-1) for x in xs], 10, "pydmd"),
        Peer("a NumPy loop over the formula", formula, 1),
    ]
    return Job("1,000 DMD fits of 500 x 8", (xs,), jax.jit(jax.vmap(sid.fit_dmd)), peers, agree)


def many_subspace_fits():
    plant = random_system(6, 2)
    ys = records(plant, 200, 2000)

    def error(As):
        distances = np.abs(np.linalg.eigvals(As)[..., None] - np.linalg.eigvals(plant.A))
        return np.median(distances.min(1).max(1))

    return Job(
        "200 subspace fits of 2,000 x 2, horizon 12, order 6",
        (ys,),
        jax.jit(jax.vmap(lambda y: sid.fit_subspace(y, order=6, horizon=12))),
        [Peer("pyOMA2", lambda: [pyoma(y, 12, 6, "cov_R") for y in ys], 2, "pyoma2")],
        lambda fits, theirs: error(fits.model.A) < 1.5 * error(np.array(theirs)),
    )


def with_gradient(name, y, fit):
    def loss(y):
        model = fit(y).model
        return np.sum((model.C @ model.A @ model.S) ** 2)

    alone, on_device = jax.jit(fit), jax.device_put(y)
    return Job(
        f"value and gradient of {name}",
        (y,),
        jax.jit(jax.value_and_grad(loss)),
        [Peer("the fit alone", lambda: alone(on_device), 1 / 4)],
        lambda both, _: np.isclose(both[0], loss(on_device)),
    )


def dmd_gradient():
    y = sample(random_system(100, 100, noise=1), 10_000).y
    return with_gradient("DMD, 10,000 x 100", y, lambda y: sid.fit_dmd(y, ridge=1e-3))


def subspace_gradient():
    y = sample(random_system(10, 6), 20_000).y
    name = "a subspace fit, 20,000 x 6"
    return with_gradient(name, y, lambda y: sid.fit_subspace(y, order=10, horizon=20))


def whitening_ridges():
    y, ridges = sample(random_system(16, 8), 200_000).y, np.logspace(-6, 1, 32)
    on_device, shape = jax.device_put(y), {"order": 16, "horizon": 30}

    def separately():
        return [sid.fit_subspace(on_device, ridge=ridge, **shape) for ridge in ridges]

    return Job(
        "32 whitening ridges, 200,000 x 8",
        (y,),
        lambda y: sid.sweep_subspace(y, ridges=ridges, **shape),
        [Peer("32 separate fits", separately, 3)],
        lambda sweep, fits: np.allclose(sweep.model.A, fits[sweep.error.argmin()].model.A, 1e-5),
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    logging.disable(logging.INFO)
    compare([many_dmds, many_subspace_fits, dmd_gradient, subspace_gradient, whitening_ridges])
