"""Running a blend along a record, with its derivatives by the parameters.

A recursion costs much the same for one state as for a few dozen side by side, so a long record is
cut into lanes. Wherever a lane or a trial begins, the state starts from its mean, and the first
outputs only serve to set it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from ..core.bridge import bridge
from ..core.linalg import transposed
from ..core.record import Record
from ..core.routes import rarely
from .blend import Blend

FOLDS = 4
_BLOCKS = 4 * FOLDS
_SHORTEST_LANE = 2048
_MOST_LANES = 32
_CHUNK_VALUES = 2**17
_RUNAWAY = 5  # A simulation has diverged at this multiple of the record's largest value.


class Lanes(NamedTuple):
    """A standardised record. Its inputs have no gaps."""

    y: Float[Array, "time lanes outputs"]
    u: Float[Array, "time lanes inputs"]
    seen: Bool[Array, "time lanes outputs"]
    settled: Bool[Array, "time lanes"]  # The outputs before this one have set the state.
    last: Bool[Array, "time lanes"]  # Of a trial or a lane.
    fold: Int[Array, "time lanes"]  # The record's blocks take turns in being held out.
    time: Int[Array, "time lanes"]

    @property
    def scored(self) -> Bool[Array, "time lanes outputs"]:
        return self.seen & self.settled[..., None]


def lay_out(record: Record, mean: Array, scale: Array, horizon: int) -> Lanes:
    """Standardise `[y, u]`, and cut the record into lanes."""
    lanes = min(max(record.size // _SHORTEST_LANE, 1), _MOST_LANES)
    length = -(-record.size // (64 * lanes)) * 64
    row, total = jnp.arange(lanes * length, dtype=jnp.int32), record.ends[-1]
    real = row < total
    y, u = jnp.split(record.rows(row, mean) / scale, [record.n_outputs], axis=1)
    if record.n_inputs:
        u = rarely("gaps", (jnp.isnan(u) & real[:, None]).any(), lambda: bridge(u), lambda: u)
    seen = jnp.isfinite(y)

    trial = jnp.minimum(jnp.searchsorted(record.ends, row, side="right"), len(record.ends) - 1)
    first, end = record.starts[trial], record.ends[trial]
    measured = jnp.cumsum(seen.any(1)) - seen.any(1)
    behind = measured - measured[jnp.maximum(first, row - row % length)]
    enough = jnp.clip((end - first) // 5, horizon, max(4 * horizon, 32))
    fields = (
        jnp.where(seen, y, 0),
        jnp.where(real[:, None], u, 0),
        seen,
        real & (behind >= enough),
        (row + 1 >= end) | ((row + 1) % length == 0),
        row // -(-total // _BLOCKS) % FOLDS,
        row,
    )
    return Lanes(*(x.reshape(lanes, length, *x.shape[1:]).swapaxes(0, 1) for x in fields))


def in_rows(values: Array) -> Array:
    """Undo the cut: `(time, lanes, ...)` becomes the rows of the record."""
    return values.swapaxes(0, 1).reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def _advance(
    blend: Blend, steps: Int[Array, ""], state: Float[Array, "k n"], sample: Lanes
) -> tuple[Float[Array, "k n"], Float[Array, " outputs"]]:
    """The next state, and the error of its last row.

    The first row is corrected by every output, or if `steps` is zero only until it has settled. A
    second row runs free, and takes the first one's value after every so many `steps`.
    """
    step = blend.step(state[0], sample.u)
    error = jnp.where(sample.seen, sample.y - step.y, 0)
    rows = [step.corrected(jnp.where(~sample.settled | (steps > 0), error, 0))]
    if len(state) == 2:
        step = blend.step(state[1], sample.u)
        error = jnp.where(sample.seen, sample.y - step.y, 0)
        follows = ~sample.settled | (sample.time % jnp.maximum(steps, 1) == 0)
        rows.append(jnp.where(follows, rows[0], step.x))
    return jnp.where(sample.last, 0, jnp.stack(rows)), error


class Run(NamedTuple):
    """A blend along a record."""

    states: Float[Array, "time lanes k n"]
    errors: Float[Array, "time lanes outputs"]  # Zero in gaps.

    def diverges(self, lanes: Lanes) -> Bool[Array, ""]:
        """Whether it strays far beyond anything in the record."""
        near = jnp.abs(self.errors) <= _RUNAWAY * jnp.maximum(jnp.abs(lanes.y).max(), 1)
        return jnp.any(lanes.scored & ~near)


def follow(blend: Blend, lanes: Lanes, steps: Int[Array, ""], ahead: bool = False) -> Run:
    """Simulate if `steps` is zero, and else predict the next sample, or up to `steps` `ahead`."""

    def advance(state: Array, samples: Lanes) -> tuple[Array, Run]:
        new, errors = jax.vmap(_advance, (None, None, 0, 0))(blend, steps, state, samples)
        return new, Run(state, errors)

    start = jnp.zeros((lanes.y.shape[1], 1 + ahead, blend.order), lanes.y.dtype)
    return lax.scan(advance, start, lanes)[1]


def normal_equations(
    blend: Blend,
    lanes: Lanes,
    steps: Int[Array, ""],
    run: Run,
    counted: Bool[Array, "time lanes outputs"],
    whitener: Float[Array, "outputs outputs"],
) -> tuple[Float[Array, " size"], Float[Array, "size size"]]:
    """`J' e` and `J' J` for the whitened errors of a run, in the order of `ravel_pytree(blend)`.

    The derivatives of single steps are taken side by side, and only their chain is a recursion.
    """
    flat, unravel = ravel_pytree(blend)
    time, width, k, n = run.states.shape
    size, outputs = len(flat), len(whitener)

    def slopes(state: Array, sample: Lanes, counted: Array) -> tuple[Array, Array]:
        def step(flat: Array, state: Array) -> Array:
            new, error = _advance(unravel(flat), steps, state.reshape(k, n), sample)
            return jnp.concatenate([new.ravel(), whitener @ jnp.where(counted, error, 0)])

        return jax.jacrev(step, (0, 1))(flat, state.ravel())

    def chain(moved: Array, slope: tuple[Array, Array]) -> tuple[Array, Array]:
        direct, through = slope
        both = direct + sum(through[..., i, None] * moved[:, None, i] for i in range(k * n))
        return both[:, : k * n], both[:, k * n :]

    def add(carry: tuple, chunk: tuple[Run, Lanes, Array]) -> tuple[tuple, None]:
        (moved, gradient, curvature), (run, samples, counted) = carry, chunk
        slope = jax.vmap(jax.vmap(slopes))(run.states, samples, counted)
        moved, jacobian = lax.scan(chain, moved, slope)
        jacobian = jacobian.reshape(-1, size)
        errors = (jnp.where(counted, run.errors, 0) @ whitener.T).ravel()
        columns = transposed(jacobian)
        return (moved, gradient + columns @ errors, curvature + columns @ jacobian), None

    fitting = max(_CHUNK_VALUES // (width * (k * n + outputs) * size), 4)
    rows = min(1 << fitting.bit_length() - 1, 64)
    chunks = jax.tree.map(
        lambda x: x.reshape(time // rows, rows, *x.shape[1:]), (run, lanes, counted)
    )
    shapes = (width, k * n, size), (size,), (size, size)
    nothing = tuple(jnp.zeros(shape, flat.dtype) for shape in shapes)
    _, gradient, curvature = lax.scan(add, nothing, chunks)[0]
    return gradient, curvature
