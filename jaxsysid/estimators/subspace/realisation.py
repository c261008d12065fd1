"""From the canonical pairs of past and future windows to a `StateSpace`."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ...core.linalg import epsilon, identity, least_squares, positive_or_one, symmetric, whiten
from ...core.model import StateSpace
from ...core.routes import rarely
from ...windows.covariance import Covariance
from ...windows.layout import Layout
from ...windows.survey import Channels


def shift_invariance(O: Float[Array, "future n"], outputs: int) -> Float[Array, "n n"]:
    """The `A` that best takes each block row of `O = [C; C A; ...]` to the next."""
    # The damping sends the poles of states that the data does not have to zero.
    return least_squares(O[:-outputs], O[outputs:], epsilon(O) ** 0.7 * _size(O))


def _size(O: Array) -> Float[Array, ""]:
    """The Frobenius norm, or 1 if every state is switched off."""
    return jnp.sqrt(positive_or_one(jnp.sum(O**2)))


class Equations(NamedTuple):
    """`x[t+1] = A x + B u + drift` and `y = C x + D u + level`, in standardised units."""

    A: Float[Array, "n n"]
    B: Float[Array, "n inputs"]
    C: Float[Array, "outputs n"]
    D: Float[Array, "outputs inputs"]
    drift: Float[Array, " n"]
    level: Float[Array, " outputs"]


def residual_map(
    equations: Equations, state_map: Float[Array, "n past"], layout: Layout
) -> Float[Array, "n+outputs width"]:
    """The errors of both equations as a linear map of a window, with `x = state_map past`."""
    A, B, C, D, *_ = equations
    k, p, m = layout
    n, c = len(A), p + m

    def at(sample: int, block: Array) -> Array:
        return jnp.pad(block, ((0, 0), (sample * c, (2 * k - sample) * c - block.shape[1])))

    now = jnp.block([[jnp.zeros((n, p), A.dtype), -B], [identity(C.T), -D]])
    following = jnp.pad(at(1, state_map), ((0, p), (0, 0)))
    errors = following - at(0, jnp.concatenate([A, C]) @ state_map) + at(k, now)
    return errors[:, layout.columns] if m else errors


def centred(
    A: Array, B: Array, C: Array, D: Array, state_map: Array, moments: Covariance, layout: Layout
) -> Equations:
    """The equations with the constants that leave their errors no mean."""
    equations = Equations(A, B, C, D, A[0], C[:, 0])
    constants = residual_map(equations, state_map, layout) @ moments.mean
    return equations._replace(drift=constants[: len(A)], level=constants[len(A) :])


def covariance_of(rows: Float[Array, "k width"], moments: Covariance) -> Float[Array, "k k"]:
    """The covariance of a linear map of the windows, less the ridge; positive semidefinite."""
    root = rows @ moments.lower
    total = root @ root.T
    rounding = 16 * epsilon(rows) * jnp.diag(jnp.diag(total))
    return symmetric(total - (rows * moments.ridge) @ rows.T) + rounding


def _equilibrium(equations: Equations) -> tuple[Array, Array, Array]:
    """`A`, and the output and input offsets about which the equations have no constants."""
    A, B, C, D, drift, level = equations
    eps = epsilon(A)
    lever = 1e-3  # The input offset moves only for a pole at 1, where the state's cannot help.

    def rest(A: Array) -> Array:
        balance = jnp.concatenate([identity(A) - A, -lever * B], axis=1)
        # The shortest solution. Factored from the wide side, its derivative would be all rounding.
        q, r = jnp.linalg.qr(jnp.concatenate([balance.T, eps**0.8 * identity(A)]))
        return q[: -len(A)] @ whiten(r.T, drift[:, None])[:, 0]

    def leaking() -> tuple[Array, Array]:
        slower = jnp.where(unbalanced, (1 - eps**0.55) * A, A)
        return slower, rest(slower)

    # A steady ramp has no equilibrium. It is the start of a very slow approach to a far one.
    point = rest(A)
    missed = point[: len(A)] - A @ point[: len(A)] - lever * B @ point[len(A) :] - drift
    unbalanced = (jnp.linalg.norm(missed) > eps**0.55) | (jnp.linalg.norm(point) > eps**-0.5)
    A, point = rarely("ramp", unbalanced, leaking, lambda: (A, point))
    x, u = point[: len(A)], lever * point[len(A) :]
    return A, C @ x + D @ u + level, u


def assemble(
    equations: Equations,
    O: Float[Array, "future n"],
    state_map: Float[Array, "n past"],
    moments: Covariance,
    channels: Channels,
    layout: Layout,
    noise: Float[Array, "n+outputs n+outputs"] | None = None,
) -> StateSpace:
    """Add the offsets and the noise, by default that of the residuals, in the data's units."""
    _, B, C, D, *_ = equations
    k, p, m = layout
    n = len(equations.A)
    if noise is None:
        noise = covariance_of(residual_map(equations, state_map, layout), moments)
    A, y_offset, u_offset = _equilibrium(equations)
    P0 = None
    if m:
        state = jnp.pad(state_map, ((0, 0), (k * m, k * p)))
        away = moments.mean[-k * p :] - jnp.tile(y_offset, k)
        centre = least_squares(O, away[:, None], epsilon(O) ** 0.4 * _size(O))
        P0 = covariance_of(state, moments) + centre @ centre.T
    y_unit, u_unit = channels.std[:p], channels.inverse_scale[p:]
    return StateSpace(
        A=A,
        B=B * u_unit,
        C=y_unit[:, None] * C,
        D=y_unit[:, None] * D * u_unit,
        Q=noise[:n, :n],
        R=noise[n:, n:] * jnp.outer(y_unit, y_unit),
        S=noise[:n, n:] * y_unit,
        y_offset=channels.mean[:p] + y_unit * y_offset,
        u_offset=channels.mean[p:] + channels.std[p:] * u_offset,
        P0=P0,
    )
