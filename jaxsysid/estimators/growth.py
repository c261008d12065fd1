"""Whether a plant is really unstable, as opposed to drifting or being fitted badly."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.doubling import decays, mirror_poles, radius_tolerance
from ..core.linalg import epsilon, positive_or_one
from ..core.record import Record
from ..core.routes import rarely
from ..windows.survey import Channels
from .subspace.input_response import fit_response, longest_run


def swell(record: Record) -> Float[Array, ""]:
    """How many times wider the outputs vary in the last quarter of the trials than in the first.

    Each quarter is taken about its own mean, so a steady drift gives 1. The result is that of the
    channel that swells most.
    """
    y, trials = lax.stop_gradient(record.y), len(record.ends)
    trial = jnp.minimum(record.trial_of_rows(), trials - 1)
    length = (record.ends - record.starts)[trial]
    quarter = (jnp.arange(record.size) - record.starts[trial]) * 4 // length

    def variance(which: int) -> Array:
        seen = (quarter == which)[:, None] & jnp.isfinite(y)

        def total(x: Array) -> Array:
            return jnp.zeros((trials, y.shape[1]), y.dtype).at[trial].add(jnp.where(seen, x, 0))

        count = total(jnp.ones_like(y))
        mean = total(y) / positive_or_one(count)
        return total((y - mean[trial]) ** 2).sum(0) / positive_or_one(count.sum(0))

    early = variance(0)
    return jnp.sqrt(jnp.max(jnp.where(early > 0, variance(3) / positive_or_one(early), 0)))


def stability_costs_too_much(error_ratio: Float[Array, ""], record: Record) -> Array:
    """Whether the record swells, and a stable model errs `error_ratio` times more because of it."""
    # A lightly damped plant swells threefold by chance, so the less swell, the more error it takes.
    errors, swells = jnp.array([(1.3, 10), (2, 4), (5, 2), (30, 1.2)]).T
    return jnp.any((error_ratio > errors) & (swell(record) > swells))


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
    outside = ~decays(A, 1 + radius_tolerance(A)) & jnp.isfinite(A).all()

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
    fit = jax.vmap(lambda either: fit_response(either, C, record, channels, run_length, True))
    growing, stable = jnp.abs(jnp.trace(fit(jnp.stack([A, mirrored])).error, axis1=1, axis2=2))
    ratio = jnp.sqrt(stable / (growing + 64 * epsilon(A)))
    # Growth too fast to be drift, held down by feedback too quiet for the test to notice.
    held = (ratio > 2) & (2 * run_length < record.longest) & (record.n_inputs > 0)
    # Where no reference reaches, usually at high frequencies, a loop shows its controller's
    # inverse. So a fast unstable pole must also simulate about as well as its mirror image.
    credible = (jnp.trace(A - mirrored) > 0) | (ratio > 0.75)
    return (ratio > 10) | held | (rejected & credible) | stability_costs_too_much(ratio, record)
