"""How near the main kernels come to this machine's rates for matrix products and for memory."""

from functools import partial

import jax
import numpy as np
from harness import warm

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample


def seconds(function, x):
    return warm(partial(function, jax.device_put(x)), 2)


def kernels():
    """Each with its data, and the operations of the products that read that data."""
    tall = sample(random_system(100, 100, noise=1), 10_000).y
    yield "DMD, 10,000 x 100", sid.fit_dmd, tall, 4 * 100 * tall.size
    wide = sample(random_system(21, 90_000, radius=0.99), 150).y
    operations = (1.5 * 150 + 4 * 21) * wide.size
    yield "DMD, 150 x 90,000, rank 21", partial(sid.fit_dmd, rank=21), wide, operations
    long = sample(random_system(16, 8), 200_000).y
    fit = partial(sid.fit_subspace, order=16, horizon=30)
    yield "subspace, 200,000 x 8", fit, long, (8 * 8 + 8 * 30) * long.size


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    products = 2e9 / seconds(jax.jit(lambda a: a @ a), np.ones((1000, 1000)))
    memory = 8 * 2**25 / seconds(jax.jit(lambda a: a.sum()), np.ones(2**25))
    print(
        f"Products run at {products / 1e9:.0f} GFLOP/s, and reading at {memory / 1e9:.0f} GB/s.\n"
    )
    print("| job | share of the rate of products | time over that of one reading |\n|---|---|---|")
    for name, fit, x, operations in kernels():
        taken = seconds(fit, x)
        print(
            f"| {name} | {operations / taken / products:.0%} | {taken * memory / x.nbytes:.0f}x |"
        )
