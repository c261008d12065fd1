"""The default device beside this machine's CPU, and beside a plain `vmap` of the textbook formula.

It needs only the library's own dependencies. Everything is float32, as on an accelerator.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import milliseconds, once, warm

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

STEPS = 10
DEVICE, CPU = jax.devices()[0], jax.devices("cpu")[0]


def textbook_dmd(x, ridge):
    return jnp.linalg.solve(x[:-1].T @ x[:-1] + ridge * jnp.eye(x.shape[1]), x[:-1].T @ x[1:]).T


def textbook_error_and_radius(x, valid, ridge):
    A = textbook_dmd(x, ridge)
    state, squares = valid[:-1:STEPS], 0
    for step in range(1, STEPS + 1):
        state = state @ A.T
        squares += jnp.sum((state - valid[step::STEPS]) ** 2)
    log_radius = 0
    for squarings in range(20):
        size = jnp.linalg.norm(A)
        A, log_radius = A @ A / size**2, log_radius + jnp.log(size) / 2**squarings
    return jnp.sqrt(squares / jnp.sum((valid[1:] - x.mean(0)) ** 2)), jnp.exp(log_radius)


def ridge_sweep():
    # A CPU would take minutes over the full size.
    count, channels = (256, 100) if DEVICE == CPU else (4096, 500)
    x = sample(random_system(channels, channels, noise=1), 5501).y

    def ours(x, valid, ridges):
        sweep = sid.sweep_dmd(x, valid=valid, ridges=ridges, steps=STEPS)
        return sweep.error, sweep.radius

    def plain(x, valid, ridges):
        return jax.lax.map(partial(textbook_error_and_radius, x, valid), ridges, batch_size=1024)

    arrays = x[:5000], x[5000:], np.logspace(0, 6, count)
    return f"{count:,} ridges at {channels} channels", arrays, ours, plain


def many_records():
    xs = sample(random_system(8, 8, noise=1), 4096 * 500).y.reshape(4096, 500, 8)
    ours = jax.vmap(lambda x: sid.fit_dmd(x, ridge=0.1).model.A)
    return "4,096 DMD fits of 500 x 8", (xs,), ours, jax.vmap(partial(textbook_dmd, ridge=0.1))


def long_record():
    def ours(y):
        return sid.fit_subspace(y, order=16, horizon=30).correlations[:16]

    def plain(y):
        hankel = jnp.concatenate([y[i : len(y) - 59 + i] for i in range(60)], axis=1)
        cov = jnp.cov(hankel.T)
        past, future = (jnp.linalg.cholesky(c) for c in (cov[:240, :240], cov[240:, 240:]))
        coupling = jnp.linalg.solve(past, jnp.linalg.solve(future, cov[240:, :240]).T)
        return jnp.linalg.svd(coupling)[1][:16]

    return "subspace, 200,000 x 8", (sample(random_system(16, 8, noise=1), 200_000).y,), ours, plain


def likelihood():
    model = random_system(10, 6, noise=0.5)

    def plain(y):
        A, C, Q, R = (jnp.asarray(x) for x in (model.A, model.C, model.Q, np.diag(model.R)))

        def step(state, y):
            x, P = state
            V = C @ P @ C.T + R
            gain = jnp.linalg.solve(V, C @ P).T
            density = jax.scipy.stats.multivariate_normal.logpdf(y, C @ x, V)
            return (A @ (x + gain @ (y - C @ x)), A @ (P - gain @ C @ P) @ A.T + Q), density

        P0 = jax.lax.fori_loop(0, 300, lambda _, P: A @ P @ A.T + Q, Q)
        return jax.lax.scan(step, (jnp.zeros(10), P0), y)[1].sum()

    ours = partial(sid.log_likelihood, model)
    return "likelihood, 20,000 x 6", (sample(model, 20_000).y,), ours, plain


def timed(function, arrays, device):
    call = partial(jax.jit(function), *jax.device_put([np.float32(x) for x in arrays], device))
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        _, result = once(call)
        return warm(call), result


if __name__ == "__main__":
    print(f"Device: {DEVICE.device_kind} ({DEVICE.platform}), JAX {jax.__version__}\n")
    print("| job | device, ms | CPU, ms | plain formula on the device, ms | ratio |")
    print("|---|---|---|---|---|")
    for make in (ridge_sweep, many_records, long_record, likelihood):
        name, arrays, ours, plain = make()
        (seconds, result), (theirs, expected) = (timed(f, arrays, DEVICE) for f in (ours, plain))
        np.testing.assert_allclose(result, expected, rtol=5e-3, atol=5e-3, err_msg=name)
        on_cpu = seconds if DEVICE == CPU else timed(ours, arrays, CPU)[0]
        times = " | ".join(map(milliseconds, (seconds, on_cpu, theirs)))
        print(f"| {name} | {times} | {theirs / seconds:.1f}x |", flush=True)
