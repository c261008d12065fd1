"""What a ridge sweep saves, and what the test for feedback costs, against plain subspace fits."""

import jax
import numpy as np
from harness import Job, Peer, compare

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample


def whitening_ridges():
    y, ridges = sample(random_system(16, 8), 200_000).y, np.logspace(-6, 1, 32)
    on_device, shape = jax.device_put(y), {"order": 16, "horizon": 30}

    def separate_fits():
        return [sid.fit_subspace(on_device, ridge=ridge, **shape) for ridge in ridges]

    return Job(
        "32 whitening ridges, 200,000 x 8, horizon 30, order 16",
        (y,),
        lambda y: sid.sweep_subspace(y, ridges=ridges, **shape),
        [Peer("32 separate fits, without validation", separate_fits, 3)],
        lambda sweep, fits: np.allclose(sweep.model.A, fits[sweep.error.argmin()].model.A),
    )


def feedback_test():
    data, shape = sample(random_system(10, 4, 3), 10_000), {"order": 10, "horizon": 20}
    on_device = sid.Data(*jax.device_put((data.y, data.u)))
    return Job(
        'method="auto", 10,000 x (4 out, 3 in), horizon 20, order 10',
        (data.y, data.u),
        lambda y, u: sid.fit_subspace(sid.Data(y, u), **shape),
        [Peer('method="cca"', lambda: sid.fit_subspace(on_device, method="cca", **shape))],
        lambda auto, told: np.allclose(auto.model.A, told.model.A),
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    compare([whitening_ridges, feedback_test])
