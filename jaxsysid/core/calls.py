"""The one door from a public function to its compiled kernel, and the precision rule."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, PyTree

from .batching import in_groups
from .programs import make_room
from .routes import likely_routes, only_routes, routes_to_add, without_routes
from .threads import quiet_blas

_SINGLE, _DOUBLE = np.dtype("float32"), np.dtype("float64")

# The rare routes that each compiled program has turned out to need.
_routes: dict[Hashable, frozenset[str]] = {}


def run[T](
    kernel: Callable[..., T],
    *args: PyTree,
    side: int = 0,
    gaps_in: PyTree = None,
    copy: bool = True,
    **static: Hashable,
) -> T:
    """Call `kernel(*args, **static)`, compiled, in the precision that the arguments ask for.

    NumPy arguments alone are computed in float64 and give NumPy results, whatever JAX's 64-bit
    mode. JAX arrays keep their dtype and device. `side` is that of the largest matrix that the
    kernel factorises, where that can be large. `gaps_in` is the data, if the kernel makes no gaps
    of its own: a program then has the code for gaps from the start, or not at all.
    Without `copy`, NumPy results are read-only views, which the next call takes as they are.
    """
    leaves, structure = jax.tree.flatten(args)
    settings = tuple(static.items())
    in_jax = [x for x in leaves if type(x) is not np.ndarray and isinstance(x, jax.Array)]
    # A scalar such as a ridge does not decide the precision of the data.
    dtypes = {x.dtype for x in in_jax if x.ndim and _is_float(x)}
    traced = any(map(is_traced, in_jax))
    signature = (kernel, settings, traced, *dtypes, *[getattr(x, "shape", ()) for x in leaves])
    if (routes := _routes.get(signature)) is None:
        make_room()
        routes = _routes[signature] = (
            frozenset() if traced else likely_routes(args if gaps_in is None else gaps_in)
        )
    if traced:
        dtype = jnp.result_type(jnp.float32, *dtypes) if dtypes else jnp.result_type(float)
        ruled_out = ("gaps",) if gaps_in is not None and known_complete(gaps_in) else ()
        return _whole_program(kernel, settings, dtype, ruled_out, args)

    dtype = _DOUBLE if not dtypes or _DOUBLE in dtypes else _SINGLE
    # JAX remembers by identity how it converted an array, perhaps to float32 in a caller's `jit`.
    leaves = [x.view() if isinstance(x, np.ndarray) else x for x in leaves]
    # The evaluation context keeps constants concrete inside a caller's `jit`.
    with jax.enable_x64(dtype is _DOUBLE), jax.core.eval_context(), quiet_blas(side):
        while True:
            result, missed = _lean_program(kernel, settings, dtype, routes, structure, leaves)
            if not (needed := routes_to_add(missed)):
                break
            routes = _routes[signature] = routes | needed
        if dtypes:
            return result
        arrays, layout = jax.tree.flatten(result)
        return jax.tree.unflatten(layout, [np.array(x, copy=copy or None) for x in arrays])


def is_traced(x: object) -> bool:
    """Whether `x` stands for a value under `jit`, `vmap` or `grad`."""
    return isinstance(x, jax.core.Tracer)


def known_complete(data: PyTree) -> bool:
    """Whether every value is concrete and finite."""
    return all(not is_traced(x) and np.isfinite(x).all() for x in jax.tree.leaves(data))


def replace[T](module: T, **changes: Any) -> T:
    """Copy a module with some fields changed, without the checks of its constructor."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy


def shielded[T](
    function: Callable[..., T],
    succeeded: Callable[[T], Bool[Array, ""]],
    undifferentiated: Callable[[Callable], Callable] = lambda function: function,
) -> Callable:
    """Wrap `function` so that its derivatives are zero, not NaN, where it did not succeed.

    Masking the result would be too late: zero times the NaN inside is NaN, and that reaches
    whatever the members of a batch share. So the tangents are masked on their way in.
    `undifferentiated` wraps the calls of which no derivative is asked.
    """

    def tied(*args: PyTree) -> T:
        # Under `vmap` the mask batches every tangent, and JAX needs the values batched alike.
        result = function(*args)
        ok = succeeded(result)
        return jax.tree.map(lambda x: jnp.where(ok, x, x) if _is_float(x) else x, result)

    @jax.custom_jvp
    def wrapped(*args: PyTree) -> T:
        with jax.default_matmul_precision("highest"):
            return undifferentiated(tied)(*args)

    @partial(wrapped.defjvp, symbolic_zeros=True)
    def _derivative(args: PyTree, tangents: PyTree) -> tuple[T, T]:
        moves = jax.tree.map(
            lambda x, dx: _is_float(x) and not isinstance(dx, SymbolicZero), args, tangents
        )
        moving, fixed = eqx.partition(args, moves)
        # Derivative rules that name no precision, such as that of QR, read it from here.
        with jax.default_matmul_precision("highest"):
            result, linear = jax.linearize(lambda x: tied(*eqx.combine(x, fixed)), moving)
            ok = succeeded(result)
            masked = jax.tree.map(lambda dx: jnp.where(ok, dx, 0), eqx.filter(tangents, moves))
            return result, linear(masked)

    return wrapped


def _is_float(x: Any) -> bool:
    return isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating))


def _cast(args: PyTree, dtype: np.dtype) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if _is_float(x) else x, args)


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _lean_program(
    kernel: Callable,
    settings: tuple,
    dtype: np.dtype,
    routes: frozenset[str],
    structure: Any,
    leaves: list,
) -> tuple[Any, dict[tuple[str, ...], Array]]:
    args = jax.tree.unflatten(structure, leaves)
    with jax.default_matmul_precision("highest"), only_routes(routes) as missed:
        result = kernel(*_cast(args, dtype), **dict(settings))
    # In one array, since each would take its own trip to the host.
    return result, {tuple(missed): jnp.stack([*missed.values()])} if missed else {}


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _whole_program(
    kernel: Callable, settings: tuple, dtype: np.dtype, ruled_out: tuple[str, ...], args: PyTree
) -> Any:
    def function(*args: PyTree) -> Any:
        with without_routes(*ruled_out):
            return kernel(*args, **dict(settings))

    return shielded(function, _succeeded, in_groups)(*_cast(args, dtype))


def _succeeded(result: Any) -> Bool[Array, ""]:
    """A fit says so itself; any other result has succeeded if it holds no NaN."""
    if hasattr(result, "ok"):
        return result.ok
    return ~jnp.any(jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(result)]))
