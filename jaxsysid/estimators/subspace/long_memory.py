"""The noise of a plant that remembers more than one horizon, such as a lightly damped one.

The state of a fit is that of a Kalman filter that has seen only `horizon` samples. Its residuals
hold that filter's gain, which is too high, and the jolt of forgetting the oldest sample at each
step. Taken for noise, they can double the model's variance. Both follow from what that sample adds
to the state, so they can be taken out, and a Riccati equation then gives the steady filter.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ...core.calls import shielded
from ...core.doubling import decays, lyapunov, riccati
from ...core.linalg import cholesky, epsilon, identity, symmetric, unwhiten_map, whiten
from ...core.routes import rarely
from ...windows.covariance import Covariance
from ...windows.layout import Layout
from .realisation import Equations, covariance_of, residual_map
from .states import States

Noise = Float[Array, "n+outputs n+outputs"]


def steady_noise(
    equations: Equations, states: States, moments: Covariance, ridge: Array, layout: Layout
) -> Noise:
    """`[[Q, S], [S', R]]` for a fit without inputs.

    It is the covariance of the residuals where the horizon is long enough, and also where no
    noise at all explains the data's spectrum with these `A` and `C`.
    """
    A, C, past = equations.A, equations.C, states.pairs.past
    n, p = len(A), layout.outputs
    errors = residual_map(equations, states.map, layout)
    plain = covariance_of(errors, moments)

    # What the oldest sample holds that the newer ones do not, in whitened coordinates.
    oldest = jnp.linalg.qr(whiten(past, identity(past)[:, :p]))[0]
    jolt = states.map @ (past @ oldest)
    seen = states.O.T @ states.O
    share = jnp.sum(seen * (jolt @ jolt.T))
    needed = share > (0.01 + 4 * p / moments.count) * jnp.sum(seen * plain[:n, :n])

    def corrected() -> Array:
        forgotten = jnp.concatenate([A, C]) @ jolt @ unwhiten_map(oldest.T, past)
        rows = errors + jnp.pad(forgotten, ((0, 0), (0, len(past))))
        # The ridge acts as more noise on every sample, which then has to leave R again.
        noise = covariance_of(rows, moments) + ridge * rows @ rows.T
        variances = jnp.diag(moments.cov)[-p:]
        noise = noise.at[:n, :n].add(-jolt @ jolt.T)
        noise = noise.at[n:, n:].add(jnp.diag((variances == 0) - ridge))
        # A trace of it stays, so that the fit is smooth in the data at duplicated channels too.
        floor = epsilon(A) ** 0.5 + 0.01 * ridge / (1 + ridge)
        noise = noise.at[n:, n:].multiply(1 + floor * identity(variances))
        steady, solved = shielded(_innovation_form, lambda result: result[1])(A, C, noise)
        steady = jnp.where(solved, steady, plain)
        miss, plain_miss = (
            _miss(*lax.stop_gradient((A, C, x, variances))) for x in (steady, plain)
        )
        return jnp.where(needed & (miss < plain_miss + 0.1), steady, plain)

    return rarely("long memory", needed, corrected, lambda: plain)


def _innovation_form(A: Array, C: Array, noise: Noise) -> tuple[Noise, Bool[Array, ""]]:
    """A semidefinite noise with the spectrum of this indefinite one, and whether there is any."""
    n = len(A)
    Q, S, R = noise[:n, :n], noise[:n, n:], noise[n:, n:]
    H, G = jnp.split(whiten(cholesky(R), jnp.concatenate([C, S.T], axis=1)), 2, axis=1)
    P = riccati(A - G.T @ H, H.T @ H, symmetric(Q - G.T @ G))
    root = cholesky(symmetric(C @ P @ C.T + R))
    gain = whiten(root, C @ P @ A.T + S.T).T
    balance = A @ P @ A.T + Q - gain @ gain.T - P
    solved = jnp.linalg.norm(balance) < epsilon(A) ** 0.3 * jnp.linalg.norm(Q)
    both = jnp.concatenate([gain, root])
    steady = both @ both.T
    rounding = 16 * epsilon(A) * jnp.diag(jnp.diag(steady))
    return steady + rounding, solved & decays(A - unwhiten_map(gain, root) @ C)


def _miss(A: Array, C: Array, noise: Noise, variances: Float[Array, " outputs"]) -> Array:
    """How far the model's variance is from the data's, as a logarithm. NaN if it has none."""
    n = len(A)
    own = jnp.diag(C @ lyapunov(A, noise[:n, :n]) @ C.T + noise[n:, n:])
    return jnp.abs(jnp.log(jnp.sum(own * (variances > 0)) / variances.sum()))
