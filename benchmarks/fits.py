"""The closed-form fits beside their peers. Run `make bench`, or name jobs: `fits.py dmd`."""

import logging
import os
from functools import partial

os.environ["TQDM_DISABLE"] = "1"  # pyOMA2 would draw a progress bar in every call.

import jax
import numpy as np
from harness import Job, Peer, compare

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample


def same_poles(tolerance):
    def check(fit, A):
        ours, theirs = np.linalg.eigvals(fit.model.A), np.linalg.eigvals(A)
        return np.abs(ours[:, None] - theirs).min(1).max() < tolerance

    return check


def as_near_the_truth(plant):
    """Two subspace methods differ by their noise, so each is compared with the true poles."""

    def error(A):
        return np.abs(np.linalg.eigvals(plant.A)[:, None] - np.linalg.eigvals(A)).min(1).max()

    return lambda fit, A: error(fit.model.A) < max(1.5 * error(A), 0.02)


def pydmd(x, **settings):
    from pydmd import DMD

    return DMD(**settings).fit(x.T).operator.as_numpy_array


def pyoma(y, horizon, order, method):
    from pyoma2.functions import ssi

    hankel = ssi.build_hank(y.T, y.T, horizon, method)[0]
    return ssi.SSI_fast(hankel, horizon, order, step=order)[1][-1]


def dmd_tall():
    x = sample(random_system(100, 100, noise=1), 10_000).y
    ridge = 1e-3

    def formula():
        return np.linalg.solve(x[:-1].T @ x[:-1] + ridge * np.eye(100), x[:-1].T @ x[1:]).T

    def scikit_learn():
        from sklearn.linear_model import Ridge

        return Ridge(ridge, fit_intercept=False).fit(x[:-1], x[1:]).coef_

    relative = ridge / np.linalg.norm(x[:-1])
    peers = [
        Peer("PyDMD", lambda: pydmd(x, svd_rank=-1, tikhonov_regularization=relative), 10, "pydmd"),
        Peer("scikit-learn", scikit_learn, 2, "sklearn"),
        Peer("the bare formula in NumPy", formula, 1 / 1.5),
    ]
    return Job(
        "DMD, 10,000 x 100", (x,), lambda x: sid.fit_dmd(x, ridge=ridge), peers, same_poles(1e-6)
    )


def dmd_wide():
    x = sample(random_system(21, 90_000, radius=0.99), 150).y
    peers = [Peer("PyDMD", lambda: pydmd(x, svd_rank=21), 15, "pydmd")]
    name = "DMD, 150 x 90,000, rank 21"
    return Job(name, (x,), lambda x: sid.fit_dmd(x, rank=21), peers, same_poles(1e-6))


def dmd_sweep():
    x = sample(random_system(100, 100, noise=1), 12_001).y
    x, valid, ridges, steps = x[:10_000], x[10_000:], np.logspace(-2, 6, 64), 20

    def loop():
        gram, cross = x[:-1].T @ x[:-1], x[:-1].T @ x[1:]
        errors, radii = [], []
        for ridge in ridges:
            transposed = np.linalg.solve(gram + ridge * np.eye(100), cross)
            state, squares = valid[:-1:steps], 0
            for step in range(1, steps + 1):
                state = state @ transposed
                squares += np.sum((state - valid[step::steps]) ** 2)
            errors.append(squares)
            radii.append(np.abs(np.linalg.eigvals(transposed)).max())
        return np.sqrt(np.array(errors) / np.sum((valid[1:] - x.mean(0)) ** 2)), radii

    return Job(
        "64 ridges, 10,000 x 100, 20-step error and radius",
        (x, valid),
        lambda x, valid: sid.sweep_dmd(x, valid=valid, ridges=ridges, steps=steps),
        [Peer("a NumPy loop on one Gram matrix", loop, 4)],
        lambda sweep, theirs: np.allclose([sweep.error, sweep.radius], theirs, rtol=1e-4),
    )


def outputs_only(samples, outputs, horizon, order, target):
    plant = random_system(order, outputs)
    y = sample(plant, samples).y

    peers = [
        Peer(f"pyOMA2 {method}", partial(pyoma, y, horizon, order, method), target, "pyoma2")
        for method in ("cov_R", "cov")
    ]
    return Job(
        f"subspace, {samples:,} x {outputs}, horizon {horizon}, order {order}",
        (y,),
        lambda y: sid.fit_subspace(y, order=order, horizon=horizon),
        peers,
        as_near_the_truth(plant),
    )


def with_inputs(samples, outputs, inputs, horizon, order):
    plant = random_system(order, outputs, inputs)
    data = sample(plant, samples)

    def sippy():
        from sippy_unipi import system_identification

        y, u = data.y.T.copy(), data.u.T.copy()
        settings = {"SS_f": horizon, "SS_fixed_order": order, "SS_D_required": True}
        return system_identification(y, u, "CVA", **settings).A

    def psid():
        from PSID import IPSID

        return IPSID(data.y, None, data.u, order, 0, horizon).A

    return Job(
        f"subspace, {samples:,} x ({outputs} out, {inputs} in), horizon {horizon}, order {order}",
        (data.y, data.u),
        lambda y, u: sid.fit_subspace(sid.Data(y, u), order=order, horizon=horizon),
        [Peer("SIPPY", sippy, 30, "sippy_unipi"), Peer("PSID", psid, 30, "PSID")],
        as_near_the_truth(plant),
    )


def subspace_small():
    return outputs_only(2_000, 2, 12, 6, None)


def subspace_medium():
    return outputs_only(20_000, 6, 20, 10, 2)


def subspace_long():
    return outputs_only(200_000, 8, 30, 16, 4)


def subspace_inputs():
    return with_inputs(10_000, 4, 3, 20, 10)


def subspace_inputs_long():
    return with_inputs(100_000, 6, 3, 20, 12)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    logging.disable(logging.INFO)
    compare(
        [
            dmd_tall,
            dmd_wide,
            dmd_sweep,
            subspace_small,
            subspace_medium,
            subspace_long,
            subspace_inputs,
            subspace_inputs_long,
        ]
    )
