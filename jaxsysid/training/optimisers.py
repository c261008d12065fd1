"""The ways to take a step: Levenberg-Marquardt, L-BFGS, and any Optax optimiser.

Each step evaluates the objective at one point and proposes the next. A trial that is turned down
is a step like any other, so there is no inner search, and the loss is compiled only once.
"""

import functools
import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, PyTree

from ..core.linalg import cholesky, epsilon, positive_or_one
from ..core.routes import select
from .objective import Curved, Objective


class Move(NamedTuple):
    """The outcome of evaluating one point."""

    loss: Float[Array, ""]
    proposal: PyTree
    memory: PyTree
    finished: Bool[Array, ""]  # Nothing is left to gain, or there is no way on.


class Optimiser(Protocol):
    """A rule for steps. It is hashable, since it is part of the compiled program."""

    def __hash__(self) -> int: ...

    @property
    def patience(self) -> int:
        """How many steps may pass without a gain."""

    def begin(self, start: PyTree) -> PyTree:
        """The memory before the first step."""

    def step(self, objective: Any, point: PyTree, memory: Any, tolerance: Array) -> Move:
        """Evaluate `point`, and propose the next one."""


class _Base(NamedTuple):
    """The last point that was accepted."""

    x: Float[Array, " size"]
    loss: Float[Array, ""]
    gradient: Float[Array, " size"]

    @staticmethod
    def none(x: Array) -> "_Base":
        return _Base(x, jnp.array(jnp.inf, x.dtype), jnp.zeros_like(x))


@dataclass(frozen=True)
class LevenbergMarquardt:
    """Newton steps on the objective's curvature, damped by as much as its predictions miss."""

    damping: float = 0.03  # Of the first step, relative to the curvature's diagonal.
    patience: int = 12

    def begin(self, start: PyTree) -> PyTree:
        x = ravel_pytree(start)[0]
        zero = jnp.zeros((), x.dtype)
        return _Base.none(x), jnp.zeros(2 * x.shape, x.dtype), zero + self.damping, zero + 1

    def step(self, objective: Curved, point: PyTree, memory: Any, tolerance: Array) -> Move:
        base, known, damping, promised = memory
        x, unravel = ravel_pytree(point)
        loss, gradient, curvature = objective.quadratic(point)
        gain = base.loss - loss
        accepted = (gain > 0) & jnp.isfinite(loss + gradient.sum() + jnp.trace(curvature))
        base, curvature = select(accepted, (_Base(x, loss, gradient), curvature), (base, known))

        kept = jnp.minimum(lax.stop_gradient(gain / positive_or_one(promised)), 1)
        damping *= jnp.where(accepted, jnp.maximum(1 - (2 * kept - 1) ** 3, 1 / 4), 6)
        damping = jnp.maximum(damping, 4 * len(x) * epsilon(x))
        scale = jnp.diag(curvature)
        # The gradient's term bounds the step where the curvature is about zero.
        scale += epsilon(x) ** 0.5 * scale.mean() + jnp.abs(base.gradient) / (1 + jnp.abs(base.x))
        scale = positive_or_one(scale)
        lower = cholesky(curvature + jnp.diag(damping * scale))
        change = -cho_solve((lower, True), base.gradient)
        promised = change @ (damping * scale * change - base.gradient) / 2
        # Heavy damping also makes a promise small, so a last step must have been small too.
        finished = (promised < tolerance / 10) & (jnp.abs(gain) < tolerance)
        return Move(loss, unravel(base.x + change), (base, curvature, damping, promised), finished)


@dataclass(frozen=True)
class LBFGS:
    """Quasi-Newton steps from the last few changes of the gradient, shortened until they gain."""

    patience: int = 25
    history: int = 12

    def begin(self, start: PyTree) -> PyTree:
        x = ravel_pytree(start)[0]
        return _Base.none(x), jnp.zeros((self.history, 2, len(x)), x.dtype), jnp.ones((), x.dtype)

    def step(self, objective: Objective, point: PyTree, memory: Any, tolerance: Array) -> Move:
        base, pairs, reach = memory
        x, unravel = ravel_pytree(point)
        loss, gradient = jax.value_and_grad(lambda x: objective.loss(unravel(x)))(x)
        moved, turned = x - base.x, gradient - base.gradient
        slope, gain = moved @ base.gradient, base.loss - loss
        accepted = (gain > -1e-4 * slope) & jnp.isfinite(loss + gradient.sum())
        convex = moved @ turned > -1e-6 * slope
        newest = jnp.stack([moved, turned])[None]
        pairs = jnp.where(accepted & convex, jnp.concatenate([pairs[1:], newest]), pairs)
        base = select(accepted, _Base(x, loss, gradient), base)

        # After a miss, aim for the bottom of the parabola through what is known.
        shorter = jnp.clip(jnp.nan_to_num(slope / (slope + gain) / 2), 0.1, 0.5)
        reach = jnp.where(accepted, jnp.where(convex | (slope == 0), 1, 3 * reach), shorter * reach)
        change = -lax.stop_gradient(reach) * _inverse_hessian_times(base.gradient, pairs)
        finished = (-change @ base.gradient < tolerance / 100) & (jnp.abs(gain) < tolerance / 100)
        return Move(loss, unravel(base.x + change), (base, pairs, reach), finished)


def _inverse_hessian_times(gradient: Array, pairs: Float[Array, "history 2 size"]) -> Array:
    """The two-loop recursion, as two triangular solves. Pairs of zeros have no effect."""
    moved, turned = pairs[:, 0], pairs[:, 1]
    products = moved @ turned.T
    own = jnp.diag(products)
    upper = jnp.triu(products, 1) + jnp.diag(positive_or_one(own))
    first_step = 0.1 * lax.rsqrt(jnp.maximum(gradient @ gradient, 0.01))
    scale = jnp.where(own[-1] > 0, own[-1] / positive_or_one(turned[-1] @ turned[-1]), first_step)
    solve = functools.partial(jax.scipy.linalg.solve_triangular, upper)
    backward = solve(moved @ gradient)
    scaled = scale * (gradient - backward @ turned)
    return scaled + solve(own * backward - turned @ scaled, trans=1) @ moved


@dataclass(frozen=True)
class Optax:
    """An Optax optimiser. Two that were built by the same calls are equal, and share a program."""

    transformation: Any = field(compare=False)
    recipe: Hashable
    patience: int = 200

    @staticmethod
    def of(optimizer: Any) -> "Optax":
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise ValueError(
                f"optimizer={optimizer!r:.60} is not an Optax optimiser. Pass one that is already "
                "built, such as optax.adam(1e-2), or None for the default."
            )
        import optax

        return Optax(optax.with_extra_args_support(optimizer), _recipe(optimizer))

    def begin(self, start: PyTree) -> PyTree:
        previous = jnp.array(jnp.inf, jax.tree.leaves(start)[0].dtype)
        return self.transformation.init(start), previous, jnp.int32(0)

    def step(self, objective: Objective, point: PyTree, memory: Any, tolerance: Array) -> Move:
        state, previous, calm = memory
        loss, gradient = jax.value_and_grad(objective.loss)(point)
        updates, state = self.transformation.update(
            gradient, state, point, value=loss, grad=gradient, value_fn=objective.loss
        )
        proposal = jax.tree.map(lambda x, dx: (x + dx).astype(x.dtype), point, updates)
        calm = jnp.where(jnp.abs(loss - previous) < tolerance / self.patience, calm + 1, 0)
        return Move(loss, proposal, (state, loss, calm), (calm >= 10) | ~jnp.isfinite(loss))


def _recipe(part: Any, depth: int = 0) -> Hashable:
    """The code and constants of Optax's closures. Anything else is only equal to itself."""
    if isinstance(part, bool | int | float | str | None):
        return repr(part)
    if depth < 32 and isinstance(part, tuple | list):
        return type(part), *(_recipe(item, depth + 1) for item in part)
    # A user's function may read a global that has changed since.
    if depth < 32 and isinstance(part, types.FunctionType) and _is_from_optax(part):
        held = [cell.cell_contents for cell in part.__closure__ or ()]
        return part.__code__, _recipe([held, part.__defaults__], depth + 1)
    return id(part)  # The optimiser keeps it alive for as long as this key.


def _is_from_optax(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").startswith("optax.")
