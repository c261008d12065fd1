"""Branches that cost nothing until some data needs them.

Most records are complete, well conditioned and stable, and the code for the others takes longer
to compile than the rest of a fit. So a direct call first runs a program with those routes left
out, which reports the ones that it missed. Under a caller's transformation nothing can be run
twice, so every route is compiled in.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, PyTree


class _Plan(NamedTuple):
    compiled: frozenset[str]
    missed: dict[str, Array]
    trace: Any


_plan: ContextVar[_Plan | None] = ContextVar("plan", default=None)
_ruled_out: ContextVar[frozenset[str]] = ContextVar("ruled_out", default=frozenset())


@contextmanager
def without_routes(*routes: str) -> Iterator[None]:
    """Trace as if these routes were never needed, because the caller knows that they are not.

    Enter it inside the compiled function, on a static argument, so that the cache tells them apart.
    """
    token = _ruled_out.set(_ruled_out.get() | set(routes))
    try:
        yield
    finally:
        _ruled_out.reset(token)


@contextmanager
def only_routes(compiled: frozenset[str]) -> Iterator[dict[str, Array]]:
    """Trace with only these rare routes, and collect whether each of the others was needed."""
    plan = _Plan(compiled, {}, get_opaque_trace_state())
    token = _plan.set(plan)
    try:
        yield plan.missed
    finally:
        _plan.reset(token)


def is_compiled(route: str) -> bool:
    """Whether the program that is being traced has this route."""
    plan = _plan.get()
    return route not in _ruled_out.get() and (plan is None or route in plan.compiled)


def rarely[T](
    route: str, needed: Bool[Array, ""], rare: Callable[[], T], usual: Callable[[], T]
) -> T:
    """Return `rare()` if it is needed, and `usual()` otherwise.

    `rare` must also be right where it is not needed, since a whole batch takes it together.
    """
    if route in _ruled_out.get():
        return usual()
    plan = _plan.get()
    # A flag cannot leave a loop or a branch, so inside those the route is always compiled.
    if plan and route not in plan.compiled and plan.trace == get_opaque_trace_state():
        # Once a route has been missed, the values that follow it say nothing.
        for earlier in plan.missed.values():
            needed &= ~earlier
        plan.missed[route] = plan.missed.get(route, False) | needed
        return usual()
    # Without the checkpoint, a gradient would store residuals for the route not taken.
    return jax.lax.cond(any_in_batch(needed), jax.checkpoint(lambda: rare()), usual)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Reduce a flag over every enclosing `vmap`, so that a `cond` on it stays a real branch."""
    return flag


@any_in_batch.def_vmap
def _reduce_over_batch(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(jnp.any(flag)), False


def select(condition: Bool[Array, ""], chosen: PyTree, other: PyTree) -> PyTree:
    """`where`, on every leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def scan_until[S](
    step: Callable[[S], S],
    done: Callable[[S], Bool[Array, ""]],
    start: S,
    most: int,
    report: Callable[[S], PyTree] = lambda _: None,
) -> tuple[S, PyTree]:
    """A `while` loop that has a gradient, and each step's `report`.

    Of its `most` steps, those after the whole batch is `done` are skipped.
    """

    def advance(state: S) -> S:
        return select(done(state), state, step(state))

    def advance_or_skip(state: S, _: None) -> tuple[S, PyTree]:
        state = jax.lax.cond(any_in_batch(~done(state)), advance, lambda same: same, state)
        return state, report(state)

    return jax.lax.scan(advance_or_skip, start, length=most)
