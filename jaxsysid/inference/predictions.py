"""The prediction of each sample from those before it, at one lead or several."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core.linalg import cholesky, epsilon, identity, whiten
from ..core.recursion import in_blocks, observability
from ..core.routes import rarely
from .filtering import by_route, from_blocks, report_complete, report_with_gaps, start_matters
from .start import Evidence, Gaussian, Start, default_start, plausible_start
from .steps import Filter, Step, absorb, innovation_whitener, steady_steps
from .trials import Trial

_BLOCK_VALUES, _BLOCKS_A_CHECK = 96, 4
# Under either, a step for each sample costs no more than blocks do.
_LONG_TRIAL, _LEAST_STATES = 512, 128


def forecast_error(filter: Filter, trial: Trial, steps: int) -> Float[Array, "time outputs"]:
    """Each output less its prediction from the outputs up to `steps` before it."""
    return forecast_errors(filter, trial, (steps,))[0]


def forecast_errors(
    filter: Filter, trial: Trial, leads: tuple[int, ...]
) -> list[Float[Array, "time outputs"]]:
    """The same at several ascending leads, from one pass of the filter."""
    model = filter.model
    x = predicted_states(filter, plausible_start(model, default_start(model), trial), trial)

    def one_further(state: tuple[Array, Array, Array], _: None) -> tuple[tuple, None]:
        rows, u, unforced = state
        u = _delayed(u, 1)
        return (rows @ model.A, u, unforced - u @ (rows @ model.B).T), None

    state, errors = (model.C, trial.u, trial.y - trial.u @ model.D.T), []
    for reached, lead in pairwise((1, *leads)):
        rows, _, unforced = state = lax.scan(one_further, state, length=lead - reached)[0]
        errors.append(unforced - _delayed(x @ rows.T, lead - 1))
    return errors


def _delayed(x: Float[Array, "time k"], samples: int) -> Float[Array, "time k"]:
    return jnp.pad(x, ((samples, 0), (0, 0)))[: len(x)]


def predicted_states(filter: Filter, start: Start, trial: Trial) -> Float[Array, "time n"]:
    """The mean of each state of one trial, given the samples before it."""
    p, n = filter.model.C.shape
    block = _BLOCK_VALUES // max(p, 3)

    def complete(start: Start, trial: Trial) -> Array:
        by_samples = partial(report_complete, filter, _prediction, start, trial)
        if len(trial.y) < _LONG_TRIAL or block * n < _LEAST_STATES:
            return by_samples()
        # From a start that is surer than the steady filter, a block's covariance would cancel.
        margin = lax.stop_gradient(start.cov - filter.steady.P / 2) + 1e-4 * identity(start.cov)
        too_sure = jnp.isnan(cholesky(margin)).any()
        return rarely(
            "sure start", too_sure, by_samples, partial(_by_blocks, filter, block, start, trial)
        )

    starts, trials = jax.tree.map(lambda x: x[None], (start, trial))
    return by_route(partial(report_with_gaps, filter, _prediction), complete, trials, starts)[0]


def _prediction(step: Step, before: Evidence | None, shift: Gaussian) -> Array:
    if before is None:
        return step.x
    # The posterior mean alone takes one solve, where its covariance would take one for each state.
    reach, information, score = before
    coupling = identity(reach) + shift.cov @ information
    return step.x + reach @ jnp.linalg.solve(coupling, shift.mean + shift.cov @ score)


def _by_blocks(filter: Filter, block: int, start: Start, trial: Trial) -> Float[Array, "time n"]:
    """The steady filter, and the correction for its start with one factorisation a block.

    The filter of a lightly damped plant remembers its start for thousands of samples.
    """
    model, _, sensor, (P, F, *_) = filter
    steady = steady_steps(filter, start.mean, trial.y, trial.u)[1]
    G, powers = innovation_whitener(filter), observability(F, identity(F), block + 1)
    O = (G @ sensor.C @ powers[:-1]).reshape(-1, len(F))
    errors = trial.y - trial.u @ model.D.T - steady.x @ model.C.T
    whitener = G @ sensor.whiten(identity(G))
    whole_block = steady._replace(F=powers[-1], J=O.T @ O)

    def correct(evidence: Evidence, errors: Array) -> tuple[Evidence, Array]:
        reach, (mean, cov) = evidence.reach, evidence.posterior(start.cov - P)
        shifts = _running_means(Gaussian(reach @ mean, reach @ cov @ reach.T), O, errors)
        later = absorb(evidence, whole_block._replace(h=errors.ravel() @ O))[0]
        return later, jnp.matvec(powers[:-1], shifts)

    def remembering(evidence: Evidence, errors: Array) -> tuple[Evidence, Array]:
        return lax.scan(correct, evidence, errors @ whitener.T)

    def forgotten(evidence: Evidence, errors: Array) -> tuple[Evidence, Array]:
        return evidence, jnp.zeros((*errors.shape[:-1], len(F)), F.dtype)

    @jax.checkpoint
    def advance(evidence: Evidence, errors: Array) -> tuple[Evidence, Array]:
        return lax.cond(start_matters(evidence.reach), remembering, forgotten, evidence, errors)

    groups = in_blocks(in_blocks(errors, block), _BLOCKS_A_CHECK)
    corrections = lax.scan(advance, Evidence.none(F), groups)[1]
    return steady.x + from_blocks(corrections, len(errors), levels=2)


def _running_means(
    prior: Gaussian, O: Float[Array, "block*outputs n"], seen: Float[Array, "block outputs"]
) -> Float[Array, "block n"]:
    """The mean of `x` before each sample of `seen = O x + white noise`."""
    spread = O @ prior.cov
    # A diffuse prior would otherwise round the sum to an indefinite one.
    rounding = 16 * epsilon(O) * O**2 @ jnp.abs(jnp.diag(prior.cov))
    lower = cholesky(spread @ O.T + jnp.diag(1 + rounding))
    white = whiten(lower, jnp.column_stack([spread, seen.ravel() - O @ prior.mean]))
    earlier = jnp.arange(len(O)) < seen.shape[1] * jnp.arange(len(seen))[:, None]
    return prior.mean + jnp.where(earlier, white[:, -1], 0) @ white[:, :-1]
