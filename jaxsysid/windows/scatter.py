"""Running means and scatter matrices, which stay accurate however much is added to them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core.linalg import checked_cholesky, epsilon, positive_or_one, safe_sqrt, transposed
from ..core.routes import any_in_batch, rarely
from .gram import Sums, Windows


class Running(NamedTuple):
    """A weight, a mean, and the squares about it: one a column, or their whole matrix."""

    weight: Float[Array, "#columns"]
    mean: Float[Array, " columns"]
    squares: Float[Array, "columns *columns"]
    lost: tuple[Array, Array, Array]  # What rounding took from each, to be put back next time.

    @staticmethod
    def of(weight: Array, mean: Array, squares: Array) -> "Running":
        zeros = jax.tree.map(jnp.zeros_like, (weight, mean, squares))
        return Running(weight, mean, squares, zeros)

    def step_to(self, weight: Array, mean: Array) -> Float[Array, " columns"]:
        """The vector whose square is what pooling with that mean adds to the squares."""
        return safe_sqrt(self.weight * weight / positive_or_one(self.weight + weight)) * (
            mean - self.mean
        )

    def add(
        self, weight: Array, mean: Array, squares: Array, between: Array | float = 1
    ) -> "Running":
        """Pool. `between` scales the part of the squares that the two means' distance makes."""
        step = between * self.step_to(weight, mean)
        move = weight / positive_or_one(self.weight + weight) * (mean - self.mean)
        gain = squares + (jnp.outer(step, step) if squares.ndim == 2 else step**2)
        old = self.weight, self.mean, self.squares
        owed = jax.tree.map(jnp.add, (weight, move, gain), self.lost)
        new = jax.tree.map(jnp.add, old, owed)
        lost = jax.tree.map(lambda a, b, c: lax.stop_gradient(c - (b - a)), old, new, owed)
        return Running(new[0], new[1], new[2], lost)

    def faded(self, factor: Array) -> "Running":
        lost = factor * self.lost[0], self.lost[1], factor * self.lost[2]
        return Running(factor * self.weight, self.mean, factor * self.squares, lost)


class Rows(NamedTuple):
    """At most `most` weighted windows, to be read one by one. The others have weight zero."""

    windows: Windows
    weights: Float[Array, " time"]
    most: int

    def fold[T](self, step: Callable[[T, Array, Array], T], start: T) -> T:
        """Pass `step` the windows and their weights, in groups."""
        group = min(self.most, max(2 * self.windows.width, 512))
        size = -(-self.most // group) * group
        firsts = jnp.flatnonzero(self.weights, size=size, fill_value=len(self.weights))

        @jax.checkpoint
        def take(state: T, index: Array) -> T:
            weights = jnp.take(self.weights, index, mode="fill", fill_value=0)
            return step(state, self.windows.starting_at(index), weights)

        def maybe(state: T, index: Array) -> tuple[T, None]:
            some = any_in_batch(index[0] < len(self.weights))
            return lax.cond(some, take, lambda same, _: same, state, index), None

        if size == group:
            return take(start, firsts)
        return lax.scan(maybe, start, firsts.reshape(-1, group))[0]

    def sums(self) -> Sums:
        def add(sums: Sums, z: Array, weights: Array) -> Sums:
            weighted = transposed(weights[:, None] * z)
            return Sums(sums[0] + weighted @ z, sums[1] + weighted.sum(1), sums[2] + weights.sum())

        width, dtype = self.windows.width, self.weights.dtype
        shapes = (width, width), (width,), ()
        return self.fold(add, Sums(*(jnp.zeros(shape, dtype) for shape in shapes)))

    def onto(self, root: Array, centre: Array) -> Float[Array, "width width"]:
        """Add the squares of the windows, less `centre`, to those of a triangular factor."""
        return self.fold(lambda r, z, w: joined(r, jnp.sqrt(w)[:, None] * (z - centre)), root)


def joined(*blocks: Float[Array, "rows width"]) -> Float[Array, "width width"]:
    """A triangular matrix with the Gram matrix of all these rows. It passes no derivative on."""
    return jnp.linalg.qr(lax.stop_gradient(jnp.concatenate(blocks)), mode="r")


class Scatter(NamedTuple):
    """The scatter matrix of some windows about their mean: `running.squares + root' root`.

    Squares lose half the digits. So while the windows are ill-conditioned, they go into `root`.
    """

    running: Running
    root: Float[Array, "width width"]
    room: Float[Array, " width"]  # What may be added to the diagonal before the next check.

    @staticmethod
    def empty(width: int, dtype: jnp.dtype) -> "Scatter":
        vector, matrix = jnp.zeros(width, dtype), jnp.zeros((width, width), dtype)
        return Scatter(Running.of(jnp.zeros((), dtype), vector, matrix), matrix, vector)

    def faded(self, factor: Array) -> "Scatter":
        return Scatter(
            self.running.faded(factor), safe_sqrt(factor) * self.root, factor * self.room
        )

    def add(
        self,
        sums: Sums,
        shift: Float[Array, " width"],
        varies: Bool[Array, " width"],
        root_of: Callable[[Array], Array],
    ) -> "Scatter":
        """Add windows, less `shift`. `root_of(centre)` gives rows with their squares about it."""
        centre = sums.total / positive_or_one(sums.count)
        squares = sums.gram - jnp.outer(sums.total, centre)
        step = self.running.step_to(sums.count, shift + centre)

        def check(own: "Scatter", squares: Array, step: Array) -> tuple[Array, Array]:
            total = own.running.squares + transposed(own.root) @ own.root + squares
            total += jnp.outer(step, step)
            scale = jnp.where(varies, lax.rsqrt(positive_or_one(jnp.diag(total))), 0)
            unit = total * jnp.outer(scale, scale) + jnp.diag(~varies)
            eps = epsilon(unit)
            _, ill = checked_cholesky(unit, min(max(1e-9, 1e3 * eps) * len(unit) / 2, eps**0.4))
            return jnp.where(ill, 0, jnp.diag(total)), ill

        room = lax.stop_gradient(self.room - jnp.where(varies, jnp.diag(squares) + step**2, 0))
        room, ill = lax.cond(
            any_in_batch((room < 0).any()),
            check,
            lambda *_: (room, jnp.array(False)),
            *lax.stop_gradient((self, squares, step)),
        )
        ill &= sums.count > 0

        def carefully() -> tuple[Running, Array]:
            # The values go into the root, and the derivatives into the squares.
            whole = squares + jnp.outer(step, step)
            running = self.running.add(
                sums.count, shift + centre, whole - lax.stop_gradient(whole), 0
            )
            return running, joined(self.root, root_of(lax.stop_gradient(centre)), step[None])

        def plainly() -> tuple[Running, Array]:
            return self.running.add(sums.count, shift + centre, squares), self.root

        running, root = rarely("ill-conditioned", ill, carefully, plainly)
        return Scatter(running, root, room)

    def merge(self, other: "Scatter") -> "Scatter":
        weight, mean, squares, _ = other.running
        step = self.running.step_to(weight, mean)
        between = jnp.outer(step, step)
        running = self.running.add(
            weight, mean, squares + (between - lax.stop_gradient(between)), 0
        )
        return Scatter(
            running, joined(self.root, other.root, step[None]), jnp.zeros_like(self.room)
        )
