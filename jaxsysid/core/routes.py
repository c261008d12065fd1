"""Branches that cost nothing until some data needs them.

Most records are complete, well conditioned and stable, and the code for the others takes longer
to compile than the rest of a fit. So a direct call first runs a program with those routes left
out, which reports the ones that it missed. Under a caller's transformation nothing can be run
twice, so every route is compiled in.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, PyTree


class _Plan(NamedTuple):
    compiled: frozenset[str]
    missed: dict[str, Array]
    trace: Any


_plan: ContextVar[_Plan | None] = ContextVar("plan", default=None)
_ruled_out: ContextVar[frozenset[str]] = ContextVar("ruled_out", default=frozenset())
_met: ContextVar[set[str] | None] = ContextVar("met", default=None)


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


@contextmanager
def on_one_record() -> Iterator[None]:
    """Give each new program in this block the routes that the earlier ones turned out to need."""
    token = _met.set(set(_met.get() or ()))
    try:
        yield
    finally:
        _met.reset(token)


def likely_routes(data: PyTree) -> frozenset[str]:
    """The routes without which a new program would probably be compiled in vain."""
    arrays = (x for x in jax.tree.leaves(data) if np.ndim(x) > 1 and not _is_spread(x))
    has_gaps = any(np.isnan(x).any() for x in arrays)
    return _meet({"gaps"} if has_gaps else set()).union(_met.get() or ())


def _is_spread(x: Any) -> bool:
    return isinstance(x, jax.Array) and len(x.sharding.device_set) > 1


def routes_to_add(missed: dict[tuple[str, ...], Array]) -> frozenset[str]:
    """Those that a run has missed."""
    needed = {r for names, flags in missed.items() for r in compress(names, np.array(flags))}
    for route in ("gaps", "mostly gaps"):
        if route in needed:  # The values that went past it say nothing of the other routes.
            return _meet({route})
    return _meet(needed)


def _meet(routes: set[str]) -> frozenset[str]:
    if (met := _met.get()) is not None:
        met |= routes
    return frozenset(routes)


def is_compiled(route: str) -> bool:
    """Whether the program that is being traced has this route."""
    plan = _plan.get()
    return route not in _ruled_out.get() and (plan is None or route in plan.compiled)


def require(route: str, needed: Bool[Array, ""]) -> None:
    """Ask for a route on behalf of code that looks at `is_compiled`."""
    rarely(route, needed, tuple, tuple)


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
