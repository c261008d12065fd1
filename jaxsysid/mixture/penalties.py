"""The walk over penalties, one descent at a time, judged on the blocks that each one left out.

It begins at the strongest penalty that would not flatten the start, and goes on to weaker ones,
each from the solution before. If none of those helps, it tries stronger ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..core.calls import replace
from ..core.routes import select
from .blend import Blend
from .lanes import follow
from .objective import BlendLoss

STRENGTHS = 1e6 * 0.25 ** np.arange(14)  # A penalty is one of these over the number of samples.
_GAIN = 0.01  # The least fall in the held-out error that counts.
_PATIENCE = 2
_FLAT = 1.0  # Above this penalty a model may still be held linear, so that no gain says nothing.


class Verdict(NamedTuple):
    """What a run along the record says of a blend."""

    loss: Float[Array, ""]  # With the penalties, and outside the fold that is held out.
    held_out: Float[Array, ""]  # The size of the errors in that fold.
    diverges: Bool[Array, ""]  # In a simulation.


def judge(loss: BlendLoss, blend: Blend) -> Verdict:
    """Run a blend as the loss does, and freely."""

    def measure(steps: Array) -> Verdict:
        run = follow(blend, loss.lanes, steps, loss.ahead)
        masks = jnp.stack([loss.counted, loss.lanes.scored & ~loss.counted])
        own, held_out = lax.map(lambda mask: loss.measure(run.errors, mask)[0], masks)
        return Verdict(own + loss.prior(blend), jnp.exp(held_out), run.diverges(loss.lanes))

    own, held_out, diverges = lax.map(measure, jnp.stack([loss.steps, 0 * loss.steps]))
    return Verdict(own[0], held_out[0], diverges.any())


class Walk(NamedTuple):
    """Where the walk stands. Its blends have one row for each fold."""

    penalties: Float[Array, " strengths"]
    squares: Float[Array, " strengths"]  # Of the held-out errors, as a mean over the folds so far.
    blends: Blend
    best_blends: Blend
    first: Int[Array, ""]
    best: Int[Array, ""]
    place: Int[Array, ""]
    fold: Int[Array, ""]
    idle: Int[Array, ""]
    done: Bool[Array, ""]

    @staticmethod
    def begin(loss: BlendLoss, folds: int) -> "Walk":
        samples = jnp.maximum(loss.lanes.settled.sum(), 1)
        penalties = jnp.asarray(STRENGTHS, loss.penalty.dtype) / samples
        flattens = penalties * replace(loss, penalty=1).prior(loss.anchor) > 1
        first = jnp.sum(flattens[:-1], dtype=jnp.int32)
        blends = jax.tree.map(lambda x: jnp.stack([x] * folds), loss.anchor)
        zero = jnp.int32(0)
        return Walk(
            penalties, 0 * penalties, blends, blends, first, first, first, zero, zero, zero > 0
        )

    @property
    def errors(self) -> Float[Array, " strengths"]:
        """NaN for a penalty that was not tried."""
        return jnp.where(self.squares > 0, jnp.sqrt(self.squares), jnp.nan)

    def after(self, blend: Blend, verdict: Verdict) -> "Walk":
        """Note the outcome of the descent at this place and fold, and move on."""
        folds = len(self.blends.maps)
        square = jnp.where(verdict.diverges, jnp.inf, verdict.held_out**2) / folds
        walk = self._replace(
            squares=self.squares.at[self.place].add(square),
            blends=jax.tree.map(lambda x, new: x.at[self.fold].set(new), self.blends, blend),
            fold=(self.fold + 1) % folds,
        )
        return select(walk.fold == 0, walk._next_penalty(), walk)

    def _next_penalty(self) -> "Walk":
        place, first, errors = self.place, self.first, self.errors
        weakening = place >= first
        # A tie goes to the stronger penalty.
        gained = (place == first) | (errors[place] < (1 - _GAIN * weakening) * errors[self.best])
        best = jnp.where(gained, place, self.best)
        best_blends = select(gained, self.blends, self.best_blends)
        telling = (
            (self.penalties[place] < _FLAT) | (errors[place] > 1.25 * errors[best]) | ~weakening
        )
        idle = jnp.where(gained, 0, self.idle + telling)
        ends = (idle >= _PATIENCE) | (place == len(errors) - 1)
        turns = ends & weakening & (best == first)
        place = jnp.where(turns, first - 1, jnp.where(weakening, place + 1, place - 1))
        return self._replace(
            blends=select(turns, best_blends, self.blends),
            best_blends=best_blends,
            best=best,
            place=place,
            idle=jnp.where(turns, 0, idle),
            done=ends & ~turns | (place < 0),
        )
