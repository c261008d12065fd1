"""The one optimiser loop, which every refiner shares.

A refiner subclasses one of the classes in `objective.py`, with its data as fields, and calls
`minimise` from its public function, between two calls of `run`:

    objective, start = run(prepare, unlabelled(model), stack(data))
    descent = minimise(objective, start, optimizer=optimizer, max_steps=max_steps)
    fit = run(conclude, objective, descent.parameters)

`minimise` follows the precision rule of `run`. A direct call runs compiled stretches of steps from
Python, which is how it shows progress and can be interrupted. Under a transformation it is one
program of `max_steps` steps, which are skipped once every member of the batch has stopped. So it
can also be called inside a kernel, for instance under a `vmap` over penalties.
"""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import checks
from ..core.calls import is_traced, run
from ..core.linalg import epsilon
from ..core.progress import progress
from ..core.result import Status
from ..core.routes import scan_until, select
from .objective import Curved, Objective
from .optimisers import LBFGS, LevenbergMarquardt, Optax, Optimiser

_STRETCH = 256  # The most steps between two returns to Python.
_STRETCH_SECONDS = 0.25
_RUNAWAY = 0.5  # An optimiser that ends this far above its start has diverged.


class Descent(NamedTuple):
    """Where `minimise` ended."""

    parameters: PyTree  # The best iterate, whose loss is never above that of the start.
    losses: Float[Array, " steps+1"]  # Of the best iterate so far, from the start on.
    code: Int[Array, ""]  # Status.OK or Status.DIVERGED.
    steps: Int[Array, ""]  # Under a transformation, `losses` repeats its last entry after these.


class _Best(NamedTuple):
    parameters: PyTree
    loss: Float[Array, ""]


class _State(NamedTuple):
    point: PyTree
    memory: PyTree
    best: _Best
    first_loss: Float[Array, ""]
    milestone: Float[Array, ""]  # The loss at the last gain that counted.
    idle: Int[Array, ""]  # Steps since then.
    evaluations: Int[Array, ""]
    stopped: Bool[Array, ""]
    code: Int[Array, ""]


def minimise(
    objective: Objective,
    start: PyTree,
    *,
    optimizer: Any = None,
    max_steps: int,
    tolerance: Any = 1e-6,
    label: str = "refining",
) -> Descent:
    """Lower `objective.loss` from `start`, and keep the best iterate.

    Args:
        objective: The loss.
        start: A pytree of float arrays.
        optimizer: Any Optax optimiser, a `LevenbergMarquardt` or an `LBFGS`. `None` is the second
            for a `Curved` objective, and the third for any other. One with a line search, such as
            `optax.lbfgs`, does not work under `grad`.
        max_steps: The most steps. A trial that the optimiser turns down counts as one.
        tolerance: A fall in the loss that is too small to matter.
        label: The text beside the progress bar, which a direct call shows after two seconds.

    Example:
        >>> import numpy as np
        >>> class Root(Objective):
        ...     square: np.ndarray
        ...     def loss(self, x):
        ...         return jnp.sum((x**2 - self.square) ** 2)
        >>> minimise(Root(np.array([4.0, 9.0])), np.ones(2), max_steps=50).parameters.round(2)
        array([2., 3.])
    """
    max_steps = checks.count("max_steps", max_steps, minimum=0)
    if optimizer is None:
        optimizer = LevenbergMarquardt() if isinstance(objective, Curved) else LBFGS()
    own = isinstance(optimizer, LevenbergMarquardt | LBFGS)
    rule: Optimiser = optimizer if own else Optax.of(optimizer)
    if any(map(is_traced, jax.tree.leaves((objective, start, tolerance)))):
        return run(_descend, objective, start, tolerance, rule=rule, max_steps=max_steps)
    return _descend_in_stretches(objective, start, tolerance, rule, max_steps, label)


def _begin(start: PyTree, *, rule: Optimiser) -> _State:
    unknown = jnp.array(jnp.inf, jax.tree.leaves(start)[0].dtype)
    best, zero = _Best(start, unknown), jnp.int32(0)
    return _State(start, rule.begin(start), best, unknown, unknown, zero, zero, zero > 0, zero)


def _step(objective: Objective, state: _State, tolerance: Any, rule: Optimiser) -> _State:
    tolerance = jnp.maximum(tolerance, 4 * epsilon(state.first_loss))
    loss, proposal, memory, finished = rule.step(objective, state.point, state.memory, tolerance)

    first = state.evaluations == 0
    first_loss = jnp.where(first, loss, state.first_loss)
    finite = jnp.isfinite(loss)
    better = finite & ~(loss >= state.best.loss)
    best = select(first | better, _Best(state.point, loss), state.best)
    gained = better & (loss < state.milestone - tolerance)
    idle = jnp.where(gained, 0, state.idle + 1)
    if isinstance(rule, Optax):
        lost = ~finite | (loss > first_loss + _RUNAWAY)
    else:  # These turn a bad trial down, so they are lost only where no trial is any good.
        lost = jnp.isnan(loss) & (idle >= rule.patience) | ~jnp.isfinite(first_loss)
    return _State(
        proposal,
        memory,
        best,
        first_loss,
        jnp.where(gained, loss, state.milestone),
        idle,
        state.evaluations + 1,
        finished | (idle >= rule.patience) | ~jnp.isfinite(first_loss),
        jnp.where(lost, jnp.int32(Status.DIVERGED.value), jnp.int32(Status.OK.value)),
    )


def _descend(
    objective: Objective, start: PyTree, tolerance: Any, *, rule: Optimiser, max_steps: int
) -> Descent:
    state, losses = scan_until(
        jax.checkpoint(lambda state: _step(objective, state, tolerance, rule)),
        lambda state: state.stopped,
        _begin(start, rule=rule),
        max_steps + 1,
        lambda state: state.best.loss,
    )
    return Descent(state.best.parameters, losses, state.code, state.evaluations - 1)


def _stretch(
    objective: Objective, state: _State, tolerance: Any, length: Array, *, rule: Optimiser
) -> tuple[_State, Float[Array, " stretch"]]:
    def advance(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        new = _step(objective, carry[0], tolerance, rule)
        return new, carry[1].at[carry[0].evaluations - state.evaluations].set(new.best.loss)

    return lax.while_loop(
        lambda carry: ~carry[0].stopped & (carry[0].evaluations < state.evaluations + length),
        advance,
        (state, jnp.zeros(_STRETCH, state.first_loss.dtype)),
    )


def _descend_in_stretches(
    objective: Objective, start: PyTree, tolerance: Any, rule: Optimiser, max_steps: int, label: str
) -> Descent:
    state, losses, done, length = run(_begin, start, rule=rule), [], 0, 1
    with progress(desc=label, unit="step", total=max_steps + 1) as bar:
        while done <= max_steps and not np.asarray(state.stopped):
            length, began = min(length, max_steps + 1 - done), time.perf_counter()
            state, part = run(_stretch, objective, state, tolerance, np.int32(length), rule=rule)
            taken = int(np.asarray(state.evaluations)) - done
            losses.append(np.asarray(part)[:taken])
            length = int(
                np.clip(length * _STRETCH_SECONDS / (time.perf_counter() - began), 1, _STRETCH)
            )
            bar.set_postfix(loss=f"{losses[-1][-1]:.6g}", refresh=False)
            bar.update(taken)
            done += taken
    history: Any = np.concatenate(losses)
    return Descent(state.best.parameters, history, state.code, state.evaluations - 1)
