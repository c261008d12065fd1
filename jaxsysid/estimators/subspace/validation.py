"""The multi-step error of a subspace model, from the moments of held-out windows."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...core.calls import replace
from ...core.linalg import epsilon, identity, least_squares, symmetric
from ...core.model import StateSpace
from ...core.record import Record
from ...core.recursion import observability
from ...windows.covariance import window_covariance
from ...windows.gram import Windows
from ...windows.survey import Channels


class HeldOut(NamedTuple):
    """A few made-up windows whose sums of products are those of all the held-out windows.

    Any linear forecast errs as much on them, so its error costs the same on any length of record.
    They are standardised, and the last is the mean window.
    """

    windows: Float[Array, "time channels stand_ins"]
    count: Float[Array, ""]  # type: ignore[assignment]

    @staticmethod
    def of(windows: Windows, channels: Channels) -> "HeldOut":
        moments = window_covariance(windows, channels, np.arange(windows.width))
        rows = jnp.concatenate([moments.lower, moments.mean[:, None]], axis=1)
        rows = rows.reshape(windows.length, len(channels.mean), -1)
        return HeldOut(rows * (channels.std > 0)[:, None], moments.count)

    def reference(self, history: int, outputs: int) -> Float[Array, ""]:
        """The squared error of forecasting the training mean."""
        return self.count * jnp.sum(self.windows[history:, :outputs] ** 2)

    def squares(self, model: StateSpace, channels: Channels, history: int) -> Float[Array, ""]:
        """The squared error of Kalman forecasts from the first `history` samples of each window."""
        p, eps = model.n_outputs, epsilon(model.A)
        y_unit, u_unit = channels.inverse_scale[:p, None], channels.std[p:]
        A, B, C, D = model.A, model.B * u_unit, y_unit * model.C, y_unit * model.D * u_unit
        S, R = model.S * y_unit.T, y_unit * model.R * y_unit.T
        R += eps**0.75 * identity(R)
        away = channels.mean - jnp.concatenate([model.y_offset, model.u_offset])
        away *= channels.inverse_scale
        z = self.windows.at[:, :, -1].add(away)

        def observe(state: tuple[Array, Array], z: Array) -> tuple[tuple[Array, Array], None]:
            x, P = state
            cross = A @ P @ C.T + S
            gain = jnp.linalg.solve(C @ P @ C.T + R, cross.T).T
            x = A @ x + B @ z[p:] + gain @ (z[:p] - C @ x - D @ z[p:])
            return (x, symmetric(A @ P @ A.T + model.Q - gain @ cross.T)), None

        def predict(x: Array, z: Array) -> tuple[Array, Array]:
            return A @ x + B @ z[p:], jnp.sum((z[:p] - C @ x - D @ z[p:]) ** 2)

        # The filter starts from the record's mean, and no canonical state varies by over 1.
        O = observability(A, C, history).reshape(-1, model.order)
        centre = least_squares(O, jnp.tile(away[:p], history)[:, None], eps**0.4)
        start = jnp.pad(centre, ((0, 0), (z.shape[2] - 1, 0))), identity(A)
        (x, _), _ = lax.scan(observe, start, z[:history])
        return self.count * lax.scan(predict, x, z[history:])[1].sum()


def cut(record: Record, start: Array | int, length: int) -> Record:
    """These rows of a record that has no padding. From a traced `start` they may wrap around."""
    y, u = (jnp.roll(x, -start, axis=0)[:length] for x in (record.y, record.u))
    start %= record.size
    ends = jnp.sort((record.ends - start - 1) % record.size + 1)
    if not isinstance(start, int):
        ends = jnp.append(ends, length)
    ends = jnp.minimum(ends, length).astype(jnp.int32)
    return replace(record, y=y, u=u, ends=ends, longest=min(record.longest, length))
