"""Simulated systems whose truth is known, and records drawn from them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from scipy.linalg import block_diag, solve_discrete_lyapunov

from .core import checks
from .core.calls import replace
from .core.data import Data
from .core.doubling import radius_tolerance
from .core.model import StateSpace, as_model
from .inference.simulate import coming_inputs, simulate


def random_system(
    order: int = 4,
    outputs: int = 2,
    inputs: int = 0,
    *,
    radius: float = 0.95,
    noise: float = 0.1,
    dt: float = 1.0,
    seed: int = 0,
) -> StateSpace:
    """A random plant with well-separated poles, the largest of modulus `radius`.

    `noise` is the standard deviation of both the state noise and the output noise.

    Example:
        >>> import jaxsysid as sid
        >>> print(sid.spectral_radius(sid.datasets.random_system(5, radius=0.8)).round(9))
        0.8
    """
    order, outputs = checks.count("order", order), checks.count("outputs", outputs)
    inputs = checks.count("inputs", inputs, minimum=0)
    rng = np.random.default_rng(seed)
    pairs = order // 2
    moduli = radius * np.r_[1, rng.uniform(0.8, 1, pairs)]
    angles = 2.0 * (np.arange(pairs) + rng.uniform(0.2, 0.8, pairs)) / max(pairs, 1)
    blocks = [_rotation(pole) for pole in moduli[:pairs] * np.exp(1j * angles)]
    basis = np.linalg.qr(rng.standard_normal((order, order)))[0]
    return StateSpace(
        A=basis @ block_diag(*blocks, *moduli[pairs : order - pairs]) @ basis.T,
        B=rng.standard_normal((order, inputs)),
        C=rng.standard_normal((outputs, order)),
        D=rng.standard_normal((outputs, inputs)) / 2,
        Q=noise**2 * np.eye(order),
        R=np.full(outputs, noise**2),
        dt=dt,
    )


def oscillators(
    frequencies: Sequence[float],
    *,
    damping: float | Sequence[float] = 0.02,
    outputs: int = 3,
    noise: float = 0.1,
    dt: float = 1.0,
    seed: int = 0,
) -> StateSpace:
    """A structure in ambient vibration: these modes, each driven by noise to unit variance.

    `noise` is the standard deviation of the sensors' noise, and `frequencies` are undamped, in
    cycles for each unit of `dt`.
    """
    speed = 2 * np.pi * dt * checks.finite_array("frequencies", frequencies).reshape(-1)
    ratio = checks.finite_array("damping", damping)
    if not np.all((speed > 0) & (speed < np.pi) & (ratio >= 0) & (ratio < 1)):
        raise ValueError(
            f"frequencies must lie between 0 and 1 / (2 dt) = {0.5 / dt:g}, and damping in [0, 1). "
            "Pass a smaller dt for faster modes."
        )
    poles = np.exp(speed * (-ratio + 1j * np.sqrt(1 - ratio**2)))
    shapes = np.random.default_rng(seed).standard_normal((outputs, len(poles)))
    return StateSpace(
        A=block_diag(*map(_rotation, poles)),
        C=np.kron(shapes, [1.0, 0.0]),
        Q=np.diag(np.repeat(-np.expm1(-2 * speed * ratio), 2)),
        R=np.full(outputs, noise**2),
        dt=dt,
    )


def sample(model: StateSpace, samples: int, *, u: Any = None, seed: int = 0) -> Data:
    """A noisy record of `model`, driven by `u` or else by white noise of unit variance.

    A stable model starts in its stationary distribution, and any other from a standard normal.

    Example:
        >>> import jaxsysid as sid
        >>> data = sid.datasets.sample(sid.datasets.random_system(4, 3, 1), 500)
        >>> data.y.shape, data.u.shape
        ((500, 3), (500, 1))
    """
    model, samples = as_model(model), checks.count("samples", samples)
    rng = np.random.default_rng(seed)
    if u is None and model.n_inputs:
        u = rng.standard_normal((samples, model.n_inputs)) + model.u_offset
    u = coming_inputs(model, u, samples)
    cov = np.eye(model.order)
    if np.abs(np.linalg.eigvals(model.A)).max() < 1 - radius_tolerance(model.A):
        cov = solve_discrete_lyapunov(model.A, model.Q + model.B @ model.B.T)
    x0 = rng.multivariate_normal(np.zeros(model.order), cov, check_valid="ignore")
    y = simulate(model, u, steps=samples, x0=x0, key=jax.random.key(seed))
    return replace(Data(y, u if model.n_inputs else None), labels=model.labels)


def _rotation(pole: complex) -> Float[np.ndarray, "2 2"]:
    return np.array([[pole.real, pole.imag], [-pole.imag, pole.real]])
