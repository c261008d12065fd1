"""The backward pass of the smoother, by the adjoint recursion, which inverts no covariance."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.doubling import finite_gramian
from ..core.linalg import symmetric, transposed
from ..core.recursion import linear_recursion, observability
from .filtering import (
    STEADY_BLOCK,
    Run,
    cut,
    from_blocks,
    link,
    run_pieces,
    start_matters,
)
from .start import Evidence, Gaussian, Start
from .steps import Filter, Step, Summary, absorb, leap, steady_steps, steady_summary
from .trials import Trial


class Adjoint(NamedTuple):
    """What the samples from some time on say about the error of the state predicted for it."""

    score: Float[Array, "*time n"]
    information: Float[Array, "*time n n"]


class Smoothed(NamedTuple):
    state: Gaussian
    later: Float[Array, "time n"]  # The score of the samples after each.


def conditioned(step: Step, adjoint: Adjoint, reach: Array | None, shift: Gaussian) -> Gaussian:
    """A predicted state given an adjoint, and the shift of the first state if it reaches here."""
    learned = step.P @ adjoint.information
    mean, cov = step.x + step.P @ adjoint.score, step.P - learned @ step.P
    if reach is not None:
        effect = reach - learned @ reach
        mean, cov = mean + effect @ shift.mean, cov + effect @ shift.cov @ transposed(effect)
    return Gaussian(mean, symmetric(cov))


def _earlier(later: Adjoint, step: Step) -> tuple[Adjoint, Adjoint]:
    back = transposed(step.F)
    adjoint = Adjoint(step.h + back @ later.score, step.J + back @ later.information @ step.F)
    return adjoint, adjoint


def _reaches(first: Array, F: Float[Array, "time n n"]) -> Float[Array, "time n n"]:
    return lax.scan(lambda reach, F: (F @ reach, reach), first, F)[1]


def smooth_complete(filter: Filter, start: Start, trial: Trial) -> Smoothed:
    """Without gaps the means are linear recursions, and the covariance varies only at the ends."""
    size, block = len(trial.y), min(STEADY_BLOCK, len(trial.y))
    evidence = steady_summary(filter, start.mean, trial).evidence
    shift = evidence.posterior(start.cov - filter.steady.P)
    step = steady_steps(filter, start.mean + shift.mean, trial.y, trial.u)[1]
    h = jnp.where(trial.is_real[:, None], step.h, 0)
    score = linear_recursion(step.F.T, h[::-1], jnp.zeros_like(start.mean))[::-1]

    def cov_of(information: Array, reach: Array | None) -> Array:
        origin = step._replace(x=start.mean)
        return conditioned(origin, Adjoint(score[0], information), reach, shift).cov

    powers = observability(step.F, jnp.eye(len(step.F), dtype=h.dtype), block + 1)
    usual = jnp.broadcast_to(cov_of(evidence.information, None), (block, *step.P.shape))

    def near_an_end(first: Array, reach: Array) -> Array:
        def earlier(later: Array, real: Array) -> tuple[Array, Array]:
            return (jnp.where(real, step.J + step.F.T @ later @ step.F, 0),) * 2

        rest = finite_gramian(step.F.T, step.J, jnp.maximum(trial.length - first - block, 0), size)
        real = first + jnp.arange(block) < trial.length
        information = lax.scan(earlier, rest[0], real, reverse=True)[1]
        return jax.vmap(cov_of)(information, powers[:-1] @ reach)

    firsts = jnp.arange(0, size, block)
    reaches = observability(powers[-1], powers[0], len(firsts))

    def of_block(first: Array) -> Array:
        to_end = jnp.maximum(trial.length - first - block, 0) // block
        nearest = reaches[jnp.minimum(first // block, to_end)] * (first < trial.length)
        reach = reaches[first // block]
        return lax.cond(start_matters(nearest), near_an_end, lambda *_: usual, first, reach)

    cov = from_blocks(lax.map(jax.checkpoint(of_block), firsts), size)
    return Smoothed(Gaussian(step.x + score[:-1] @ step.P, cov), score[1:])


def smooth_with_gaps(filter: Filter, start: Start, trial: Trial) -> Smoothed:
    """Smooth the pieces side by side, once each knows what those before and after it say."""
    pieces = cut(trial)
    run = run_pieces(filter, start.mean, pieces)
    prior = link(filter, Gaussian(start.mean, start.cov), start.mean, run.summary)[1]

    def earlier_piece(later: Evidence, own: Summary) -> tuple[Evidence, tuple[Evidence, Adjoint]]:
        end = Gaussian(own.x - start.mean, own.P - filter.steady.P)
        rest = leap(own._replace(evidence=later), end)[1]
        total = absorb(own.evidence, rest)[0]._replace(reach=later.reach)
        return total, (total, Adjoint(rest.h, rest.J))

    nothing = Evidence.none(start.cov)
    evidence, ends = lax.scan(earlier_piece, nothing, run.summary, reverse=True)[1]
    shifts = jax.vmap(Evidence.posterior)(evidence, prior.cov, prior.mean)
    smoothed = jax.vmap(_smooth_piece)(run, ends, shifts, pieces.length)
    state, score = from_blocks(smoothed, len(trial.y), levels=2)
    return Smoothed(state, jnp.pad(score[1:], ((0, 1), (0, 0))))


def _smooth_piece(run: Run, end: Adjoint, shift: Gaussian, length: Array) -> tuple[Gaussian, Array]:
    def remembering(steps: Step, adjoints: Adjoint, first: Array) -> tuple[Gaussian, Array]:
        reach = _reaches(first, steps.F)
        states = jax.vmap(partial(conditioned, shift=shift))(steps, adjoints, reach)
        return states, adjoints.score - jnp.matvec(adjoints.information, reach @ shift.mean)

    def forgotten(steps: Step, adjoints: Adjoint, _: Array) -> tuple[Gaussian, Array]:
        states = jax.vmap(partial(conditioned, reach=None, shift=shift))(steps, adjoints)
        return states, adjoints.score

    @jax.checkpoint
    def earlier_block(later: Adjoint, block: tuple) -> tuple[Adjoint, tuple[Gaussian, Array]]:
        steps, reach, first = block
        later, adjoints = lax.scan(_earlier, later, steps, reverse=True)
        matters = start_matters(reach * (first < length))
        return later, lax.cond(matters, remembering, forgotten, steps, adjoints, reach)

    firsts = jnp.arange(len(run.reach)) * run.steps.x.shape[1]
    return lax.scan(earlier_block, end, (run.steps, run.reach, firsts), reverse=True)[1]
