"""What `refine` minimises for a `Mixture`: the log of an error, and penalties."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from ..core.linalg import cholesky, epsilon, inverse_factor
from ..training.objective import Curved
from .blend import Blend
from .lanes import Lanes, follow, normal_equations

_GATES = 3e-4  # Their share of the penalty: gates are far larger than differences between maps.
_TETHER = 1e-4  # It keeps the mean gain in place where the loss hardly feels it.


class BlendLoss(Curved):
    """The error along a record, outside one fold. All but `ahead` can change without compiling."""

    lanes: Lanes
    anchor: Blend  # Where the refinement started.
    steps: Int[Array, ""]  # As for `follow`.
    by_likelihood: Bool[Array, ""]
    penalty: Float[Array, ""]
    held_out: Int[Array, ""]  # The fold to leave out, or -1.
    gains_only: Bool[Array, ""]
    ahead: bool = eqx.field(static=True)

    @property
    def counted(self) -> Bool[Array, "time lanes outputs"]:
        return self.lanes.scored & (self.lanes.fold != self.held_out)[..., None]

    def measure(self, errors: Array, counted: Array) -> tuple[Array, Float[Array, "p p"]]:
        """The log of the errors' size, and the scales that make it half a sum of squares nearby.

        That size is the mean of the outputs' root mean squares, or for a likelihood the geometric
        mean of the principal ones.
        """
        scale = lax.rsqrt(jnp.maximum(counted.sum((0, 1)), 1).astype(errors.dtype))
        scaled = (jnp.where(counted, errors, 0) * scale).reshape(-1, len(scale))
        cov, eps, p = scaled.T @ scaled, epsilon(errors), len(scale)
        cov += jnp.diag(eps**0.6 * jnp.diag(cov) + eps**1.5)
        root, sizes = cholesky(cov), jnp.sqrt(jnp.diag(cov))
        value = jnp.where(self.by_likelihood, jnp.log(jnp.diag(root)).mean(), jnp.log(sizes.mean()))
        joint, apart = inverse_factor(root) / p**0.5, lax.rsqrt(sizes * sizes.sum())
        return value, jnp.where(self.by_likelihood, joint, jnp.diag(apart)) * scale

    def prior(self, blend: Blend) -> Float[Array, ""]:
        """Holds the components together, and the gates near their start.

        Drawn to zero instead, the gates would end where no gradient can tell components apart.
        """
        apart = sum(jnp.sum((x - x.mean(0)) ** 2) for x in (blend.maps, blend.gains))
        moved = jnp.sum((blend.gates - self.anchor.gates) ** 2)
        drifted = jnp.sum((blend.gains - self.anchor.gains).mean(0) ** 2)
        return (self.penalty * (apart + _GATES * moved) + _TETHER * drifted) / 2

    def _free(self, blend: Blend) -> Blend:
        """Which entries may move."""
        free = jax.tree.map(lambda x: jnp.full(x.shape, ~self.gains_only), blend)
        return free._replace(gains=jnp.ones(blend.gains.shape, bool))

    def loss(self, parameters: Blend) -> Float[Array, ""]:
        blend = jax.tree.map(
            lambda free, x: jnp.where(free, x, lax.stop_gradient(x)),
            self._free(parameters),
            parameters,
        )
        errors = follow(blend, self.lanes, self.steps, self.ahead).errors
        return self.measure(errors, self.counted)[0] + self.prior(blend)

    def quadratic(self, parameters: Blend) -> tuple[Array, Array, Array]:
        run, counted = follow(parameters, self.lanes, self.steps, self.ahead), self.counted
        value, whitener = self.measure(run.errors, counted)
        gradient, curvature = normal_equations(
            parameters, self.lanes, self.steps, run, counted, whitener
        )
        flat, unravel = ravel_pytree(parameters)
        slope = jax.grad(lambda x: self.prior(unravel(x)))
        free = ravel_pytree(self._free(parameters))[0]
        curvature = jnp.where(free & free[:, None], curvature + jax.jacfwd(slope)(flat), 0)
        return value + self.prior(parameters), jnp.where(free, gradient + slope(flat), 0), curvature
