"""Running the Kalman predictor over a trial: steady where it is complete, varying around gaps.

A step for each sample would be slow on every device. So a trial with gaps is cut into pieces that
are filtered side by side, each from the steady covariance, as if it were a trial of its own. Then
the pieces are linked, one step each, by the exact correction that `start.py` describes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from ..core.linalg import epsilon
from ..core.recursion import in_blocks
from ..core.routes import any_in_batch, rarely
from .start import Evidence, Gaussian, Start
from .steps import Filter, Step, Summary, absorb, leap, steady_steps, steady_summary, varying_step
from .trials import Trial, each_trial

BLOCK = 16
STEADY_BLOCK = 64


def from_blocks(blocks: PyTree, size: int, levels: int = 1) -> PyTree:
    """Undo `in_blocks`, applied this many times."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[levels + 1 :])[:size], blocks)


def start_matters(reach: Float[Array, "n n"]) -> Bool[Array, ""]:
    """Whether the filter still remembers its first state."""
    return any_in_batch(jnp.max(jnp.abs(reach)) > epsilon(reach))


def has_gaps(y: Array, doubt: Array | None) -> Bool[Array, ""]:
    """Whether an output is missing, or an input is a guess."""
    return jnp.isnan(y).any() | (doubt is not None and doubt.any())


def cut(trial: Trial) -> Trial:
    """A trial as a stack of pieces."""
    size = len(trial.y)
    length = BLOCK * -(-size // (BLOCK * max(math.isqrt(size) // 4, 1)))
    lengths = jnp.clip(trial.length - jnp.arange(0, size, length), 0, length)
    y, u, doubt = jax.tree.map(partial(in_blocks, block=length), (trial.y, trial.u, trial.doubt))
    return Trial(y, u, lengths, doubt)


class Run(NamedTuple):
    """The filter over one piece."""

    summary: Summary
    steps: Step  # As (blocks, BLOCK, ...).
    reach: Float[Array, "blocks n n"]  # Of the first state, at the start of each block.


def run_filter(filter: Filter, x0: Array, piece: Trial) -> Run:
    """Filter block by block. Whatever the caller leaves unread is not stored."""
    P_steady = filter.steady.P
    settled = 512 * epsilon(x0) * jnp.maximum(jnp.maximum(P_steady, filter.model.Q).max(), 1)

    def constant(
        state: Gaussian, y: Array, u: Array, real: Array, _: Array | None
    ) -> tuple[Gaussian, Step]:
        states, step = steady_steps(filter, state.mean, y, u)
        P, J, F = (jnp.broadcast_to(M, (BLOCK, *M.shape)) for M in (step.P, step.J, step.F))
        live = real[0]
        h, J, energy = (jnp.where(live, x, 0) for x in (step.h, J, step.energy))
        F = jnp.where(live, F, jnp.eye(len(x0), dtype=F.dtype))
        following = Gaussian(jnp.where(live, states[-1], state.mean), state.cov)
        return following, Step(step.x, P, h, J, F, energy)

    def varying(state: Gaussian, *samples: Array) -> tuple[Gaussian, Step]:
        return lax.scan(partial(varying_step, filter.model), state, samples)

    def remember(evidence: Evidence, steps: Step) -> Evidence:
        return lax.scan(absorb, evidence, steps)[0]

    @jax.checkpoint
    def advance(summary: Summary, samples: tuple) -> tuple[Summary, tuple[Step, Array]]:
        x, P, before, energy = summary
        y, _, real, doubt = samples
        unsettled = jnp.max(jnp.abs(P - P_steady)) > settled
        irregular = any_in_batch(real[0] & (unsettled | has_gaps(y, doubt) | ~real[-1]))
        state, steps = lax.cond(irregular, varying, constant, Gaussian(x, P), *samples)
        matters = start_matters(before.reach * real[0])
        evidence = lax.cond(matters, remember, lambda same, _: same, before, steps)
        return Summary(state.mean, state.cov, evidence, energy + steps.energy.sum()), (
            steps,
            before.reach,
        )

    first = Summary(x0, P_steady, Evidence.none(P_steady), jnp.zeros((), x0.dtype))
    blocks = jax.tree.map(
        partial(in_blocks, block=BLOCK), (piece.y, piece.u, piece.is_real, piece.doubt)
    )
    summary, (steps, reach) = lax.scan(advance, first, blocks)
    return Run(summary, steps, reach)


def run_pieces(filter: Filter, anchors: Float[Array, "#pieces n"], pieces: Trial) -> Run:
    """Filter each piece from its anchor, which may be any state."""
    anchors = jnp.broadcast_to(anchors, (len(pieces.y), anchors.shape[-1]))
    return jax.vmap(partial(run_filter, filter))(anchors, pieces)


def link(
    filter: Filter, start: Gaussian, anchors: Float[Array, "#pieces n"], pieces: Summary
) -> tuple[Summary, Gaussian]:
    """Filter on from `start`, a piece a step. Also gives the shift of each piece's start."""

    def advance(summary: Summary, piece: tuple[Array, Summary]) -> tuple[Summary, Gaussian]:
        shift = Gaussian(summary.x - piece[0], summary.P - filter.steady.P)
        state, step = leap(piece[1], shift)
        evidence, _ = absorb(summary.evidence, step)
        return Summary(*state, evidence, summary.energy + step.energy), shift

    first = Summary(*start, Evidence.none(start.cov), jnp.zeros((), start.cov.dtype))
    return lax.scan(advance, first, (jnp.broadcast_to(anchors, pieces.x.shape), pieces))


def by_route(with_gaps: Callable, complete: Callable, trials: Trial, *stacks: PyTree) -> PyTree:
    """Call the function that the data needs on each trial, and its entry of each stack."""
    return rarely(
        "gaps",
        has_gaps(trials.y, trials.doubt),
        lambda: each_trial(with_gaps, *stacks, trials),
        lambda: each_trial(complete, *stacks, trials),
    )


def summarise(filter: Filter, x0: Float[Array, "stack n"], trials: Trial) -> Summary:
    """Filter a stack of trials to their ends, from `x0` and the steady covariance."""

    def with_gaps(x0: Array, trial: Trial) -> Summary:
        pieces = run_pieces(filter, x0, cut(trial)).summary
        return link(filter, Gaussian(x0, filter.steady.P), x0, pieces)[0]

    return by_route(with_gaps, partial(steady_summary, filter), trials, x0)


Report = Callable[[Step, Evidence | None, Gaussian], PyTree]


def each_sample(filter: Filter, starts: Start, trials: Trial, report: Report) -> PyTree:
    """`report(step, evidence before it, shift)` at each sample of a stack of trials.

    Once the filter has forgotten its start, there is no evidence to pass.
    """
    routes = partial(report_with_gaps, filter, report), partial(report_complete, filter, report)
    return by_route(*routes, trials, starts)


def report_with_gaps(filter: Filter, report: Report, start: Start, trial: Trial) -> PyTree:
    """`each_sample` on any one trial."""
    pieces = cut(trial)
    run = run_pieces(filter, start.mean, pieces)
    _, shifts = link(filter, Gaussian(start.mean, start.cov), start.mean, run.summary)
    reports = jax.vmap(partial(_report_blocks, report))(run.steps, shifts, pieces.length)
    return from_blocks(reports, len(trial.y), levels=2)


def report_complete(filter: Filter, report: Report, start: Start, trial: Trial) -> PyTree:
    """`each_sample` on one trial without gaps."""
    step = steady_steps(filter, start.mean, trial.y, trial.u)[1]
    series = step._replace(P=step.energy, J=step.energy, F=step.energy)  # Placeholders.
    blocks = jax.tree.map(partial(in_blocks, block=STEADY_BLOCK), series)
    shift = Gaussian(jnp.zeros_like(start.mean), start.cov - step.P)
    return from_blocks(_report_blocks(report, blocks, shift, trial.length, step), len(trial.y))


def _report_blocks(
    report: Report, blocks: Step, shift: Gaussian, length: Array, steady: Step | None = None
) -> PyTree:
    """With `steady`, its matrices serve every sample."""

    def whole(step: Step) -> Step:
        return step if steady is None else step._replace(P=steady.P, J=steady.J, F=steady.F)

    def remembering(evidence: Evidence, steps: Step) -> tuple[Evidence, PyTree]:
        evidence, before = lax.scan(lambda e, step: absorb(e, whole(step)), evidence, steps)
        return evidence, jax.vmap(lambda step, e: report(whole(step), e, shift))(steps, before)

    def forgotten(evidence: Evidence, steps: Step) -> tuple[Evidence, PyTree]:
        return evidence, jax.vmap(lambda step: report(whole(step), None, shift))(steps)

    @jax.checkpoint
    def advance(evidence: Evidence, block: tuple[Step, Array]) -> tuple[Evidence, PyTree]:
        matters = start_matters(evidence.reach * (block[1] < length))
        return lax.cond(matters, remembering, forgotten, evidence, block[0])

    firsts = jnp.arange(len(blocks.x)) * blocks.x.shape[1]
    return lax.scan(advance, Evidence.none(shift.cov), (blocks, firsts))[1]
