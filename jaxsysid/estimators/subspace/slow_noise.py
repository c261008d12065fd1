"""Noticing that a simulation error is slow noise, to which least squares has bent `B` and `D`.

Noise that a plant integrates counts as only a few samples, however long the record. Where the
order suffices, the regressions do not suffer from that, and predict significantly better.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...core.linalg import positive_or_one
from ...windows.covariance import Covariance
from ...windows.layout import Layout
from .realisation import Equations, covariance_of, residual_map
from .states import States

_SLOW = 4  # The simulation error's variance, over the innovation's.


def follows_noise(
    simulated: Equations,
    regressed: Equations,
    error: Float[Array, "outputs outputs"],
    states: States,
    moments: Covariance,
    layout: Layout,
) -> Bool[Array, ""]:
    """Whether `regressed` deserves the place of `simulated`, whose simulation has this `error`."""
    n, O, first = len(simulated.A), states.O, layout.past.stop

    def one_step(equations: Equations) -> tuple[Array, Array]:
        noise = covariance_of(residual_map(equations, states.map, layout), moments)
        return jnp.sum(O.T @ O * noise[:n, :n]) + jnp.trace(noise[n:, n:]), jnp.diag(noise)[n:]

    (bent, _), (unbent, innovation) = one_step(simulated), one_step(regressed)
    slow = jnp.any(jnp.diag(error) > _SLOW * innovation)
    worse = moments.count * (bent - unbent) > _by_chance(simulated.B.size) * unbent
    # With too few states the error is the model's own, and a simulation spreads that best.
    least = jnp.sum(moments.lower[first : first + layout.outputs, first:] ** 2, axis=1)
    lacking = (moments.count - first) * jnp.sum(innovation / positive_or_one(least) - 1)
    return slow & worse & (lacking < _by_chance(layout.outputs * first))


def _by_chance(degrees: int) -> int:
    """A value that a chi-squared variable passes less than once in a million."""
    return 2 * degrees + 25
