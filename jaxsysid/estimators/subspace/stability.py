"""Whether a subspace fit keeps its poles outside the unit circle, or mirrors them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...core.doubling import has_growing_pole, mirror_poles
from ...core.linalg import epsilon
from ...core.record import Record
from ...core.routes import rarely
from ...windows.survey import Channels
from ..growth import stability_costs_too_much
from .input_response import PIECE, fit_response, longest_run

_ENOUGH = 2**14  # Samples, to tell which of two simulations is the better by far.
_MOST_WORK = 2**28  # Each piece of a simulation takes the outputs times the cube of the order.


def stabilise(
    A: Float[Array, "n n"],
    C: Float[Array, "outputs n"],
    record: Record | None,
    channels: Channels,
    stable: bool | str,
    rejected: Callable[[Array], Bool[Array, ""] | bool],
) -> tuple[Float[Array, "n n"], Int[Any, ""]]:
    """Move poles inside the unit circle as `stable` asks. Also gives `longest_run` of the result.

    `"auto"` leaves them if the record needs them, or if other evidence has `rejected` the mirrored
    matrix.
    """
    if stable is False:
        return A, longest_run(A)
    outside = has_growing_pole(A)

    def decide() -> tuple[Array, Any]:
        inside, keep = mirror_poles(A), ~outside
        if stable == "auto":
            keep |= _is_unstable(
                *lax.stop_gradient((A, inside, C, record, channels)), rejected(inside)
            )
        chosen = jnp.where(keep, A, inside)
        return chosen, longest_run(chosen)

    return rarely("unstable", outside, decide, lambda: (A, np.int32(2**20)))


def _is_unstable(
    A: Array, mirrored: Array, C: Array, record: Record | None, channels: Channels, rejected: Any
) -> Bool[Array, ""]:
    if record is None:
        return rejected
    run_length = longest_run(A)
    most = min(_ENOUGH, min(record.longest, PIECE) * (_MOST_WORK // (C.size * A.size)))

    def error(A: Array) -> Array:
        return jnp.abs(
            jnp.trace(fit_response(A, C, record, channels, run_length, True, most).error)
        )

    growing, stable = lax.map(error, jnp.stack([A, mirrored]))
    ratio = jnp.sqrt(stable / (growing + 64 * epsilon(A)))
    # Growth too fast to be drift, held down by feedback too quiet for the test to notice.
    held = (ratio > 2) & (2 * run_length < record.longest) & (record.n_inputs > 0)
    # Where no reference reaches, usually at high frequencies, a loop shows its controller's
    # inverse. So a fast unstable pole must also simulate about as well as its mirror image.
    credible = (jnp.trace(A - mirrored) > 0) | (ratio > 0.75)
    return (ratio > 10) | held | (rejected & credible) | stability_costs_too_much(ratio, record)
