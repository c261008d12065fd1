"""Keeping batched factorisations from hanging JAX before 0.11.2, on a CPU with few cores.

Those versions split a large batch over the thread pool from inside that pool, and wait. When every
thread does so at once, as two factorisations in one `vmap` can on two cores, none is left to work.
A small batch is not split. So a large one compiles as a loop over small ones.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

_FEW_CORES = 8
_UNSPLIT_WORK = 200_000 // 12  # jaxlib's threshold, over its largest factor on the cube of a side.


@functools.cache
def prevent_deadlock() -> None:
    """Change how factorisations compile for the CPU, where they could hang."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if jax.__version_info__ >= (0, 11, 2) or not 1 < (cores or 1) <= _FEW_CORES:
        return
    # Private, but only versions that no longer change get this far.
    from jax._src.interpreters.mlir import _lowerings, _platform_specific_lowerings

    for name in ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"):
        primitive = getattr(lax.linalg, f"{name}_p")
        usual = _platform_specific_lowerings["cpu"].get(primitive) or _lowerings[primitive]
        rule = functools.partial(_in_groups, primitive, usual.rule)
        mlir.register_lowering(primitive, rule, platform="cpu")


def _in_groups(
    primitive: Primitive, usual: Callable, context: Any, *args: Any, **params: Any
) -> Any:
    arrays = context.avals_in
    if any(any(x.sharding.spec) or any(type(n) is not int for n in x.shape) for x in arrays):
        return usual(context, *args, **params)  # A loop cannot run over a mesh or a symbol.
    *batch, rows, columns = arrays[0].shape
    work = max(rows, columns) * max(math.prod(x.shape[-2:]) for x in arrays)
    group = max(_UNSPLIT_WORK // max(work, 1), 1)
    if math.prod(batch) <= group or not work:
        return usual(context, *args, **params)

    def looped(*operands: jax.Array) -> Any:
        flat = [x.reshape(math.prod(batch), *x.shape[-2:]) for x in operands]
        results = lax.map(lambda each: primitive.bind(*each, **params), flat, batch_size=group)
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)

    return mlir.lower_fun(looped, multiple_results=primitive.multiple_results)(context, *args)
