"""`backward_model`: the model of a record that is read from its end."""

import jax
import jax.numpy as jnp
import numpy as np

from ..core import checks
from ..core.calls import is_traced, replace, run
from ..core.doubling import decays, lyapunov, radius_tolerance
from ..core.linalg import epsilon, identity, inverse_factor, psd_factor
from ..core.model import StateSpace, as_model, unlabelled
from ..core.noise import full, regular
from .modes import spectral_radius


def backward_model(model: StateSpace) -> StateSpace:
    """The `StateSpace` under which `y[::-1]` has the likelihood that `y` has under `model`.

    With `P` the stationary covariance, its state is `P^-1 x`, its state matrix `A'`, and its
    output matrix `(A P C' + S)'`. Where the noise leaves `P` singular, the state is `x` whitened
    instead. The cost is `O((order + outputs)^3)`.

    Example:
        >>> import jaxsysid as sid
        >>> model = sid.StateSpace(A=[[0.5, 1], [0, 0.2]], C=[[1, 0]], Q=[[1, 0], [0, 1]], R=[1])
        >>> sid.backward_model(model).A.round(9) + 0
        array([[0.5, 0. ],
               [1. , 0.2]])
    """
    model = as_model(model)
    if model.n_inputs:
        raise ValueError(
            f"The model has {model.n_inputs} inputs, and a cause cannot be read backwards. Pass a "
            "model of outputs alone, such as StateSpace(A=A, C=C, Q=Q, R=R, S=S) for the noise."
        )
    checks.limit_side(model.n_outputs, "The backward noise", "Keep fewer outputs.")
    backward = run(_backward, unlabelled(model))
    if not is_traced(backward.A) and np.isnan(np.asarray(backward.A)).any():
        raise ValueError(
            f"The model is not stable (its spectral radius is {spectral_radius(model):.6g}), so it "
            "has no stationary record to reverse. Fit with stable=True, or detrend the data."
        )
    return replace(backward, labels=model.labels)


def _backward(original: StateSpace) -> StateSpace:
    stable = decays(original.A, 1 - radius_tolerance(original.A))
    model, unit = regular(replace(original, A=jnp.where(stable, original.A, 0)))
    n, R = model.order, full(model.R)
    P = lyapunov(model.A, model.Q)
    root = psd_factor(P)

    # The next state, the whitened state and the output, as maps of independent unit noises.
    noise = psd_factor(jnp.block([[model.Q, model.S], [model.S.T, R]]))
    step = jnp.concatenate([jnp.concatenate([model.A, model.C]) @ root, noise], axis=1)
    present = jnp.concatenate([jnp.eye(n, step.shape[1], dtype=R.dtype), step[n:]])
    basis, triangle = jnp.linalg.qr(step[:n].T)
    basis = jnp.where(jnp.diag(triangle) < 0, -basis, basis)
    regression = present @ basis
    residual = present - regression @ basis.T

    invertible = jnp.min(jnp.diag(root) ** 2 / jnp.diag(P)) > epsilon(P) ** 0.4
    back = jnp.where(invertible, unit[:, None] * root, identity(P))
    forth = inverse_factor(back).T
    w, v = forth @ residual[:n], residual[n:]
    backward = replace(
        original,
        A=forth @ regression[:n] @ back.T,
        C=regression[n:] @ back.T,
        Q=w @ w.T,
        R=v @ v.T,
        S=w @ v.T,
        P0=None,
    )
    return jax.tree.map(lambda x: jnp.where(stable, x, jnp.nan), backward)
