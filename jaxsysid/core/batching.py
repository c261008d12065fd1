"""Running a caller's `vmap` on a CPU in groups that stay in the cache.

A plain `vmap` makes each step a pass over the whole batch, through freshly mapped memory. For a
thousand small records that takes several times as long as the arithmetic.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from .devices import on_cpu

_GROUP_VALUES = 2**16


def in_groups(function: Callable) -> Callable:
    """`function`, with that rule for `vmap`. The result must not be differentiated."""
    if not on_cpu() or jax.device_count() > 1:  # A loop would undo the sharding of a batch.
        return function

    def grouped(*args: PyTree) -> PyTree:
        # Traced here once, so that the rule keeps the settings of this context.
        traced, constants = jax.closure_convert(function, *args)
        wrapped = custom_vmap(traced)
        wrapped.def_vmap(lambda size, batched, *args: _map(traced, size, tuple(batched), args))
        return wrapped(*args, *constants)

    return grouped


def _map(function: Callable, size: int, batched: PyTree, args: PyTree) -> tuple[PyTree, PyTree]:
    """The results of the whole batch, and which of them differ between its members."""
    varying, shared = eqx.partition(args, batched)
    differs = []

    @custom_vmap
    def observe(result: PyTree) -> PyTree:
        return result

    @observe.def_vmap
    def _(_size: int, batched: list, result: PyTree) -> tuple[PyTree, PyTree]:
        differs.append(batched[0])
        return result, batched[0]

    together = jax.vmap(lambda member: observe(function(*eqx.combine(member, shared))))
    values = sum(x.size for x in jax.tree.leaves(varying))
    if (groups := min(values // _GROUP_VALUES, size)) < 4:
        results = together(varying)
    else:
        results = _by_groups(together, varying, size, -(-size // groups))
    flags = differs[0] if differs else jax.tree.map(lambda _: False, results)
    return jax.tree.map(lambda x, own: x if own else x[0], results, flags), flags


def _by_groups(together: Callable, batch: PyTree, size: int, group: int) -> PyTree:
    """The last group overlaps the one before, so that all have one shape."""

    def part(start: Array) -> PyTree:
        return together(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, group), batch))

    starts = np.minimum(np.arange(0, size, group), size - group)
    parts = lax.map(part, jnp.asarray(starts))
    overlap = len(starts) * group - size
    return jax.tree.map(
        lambda x: jnp.concatenate(
            [x[:-1].reshape((len(x) - 1) * group, *x.shape[2:]), x[-1, overlap:]]
        ),
        parts,
    )
