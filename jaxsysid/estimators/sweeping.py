"""What the sweeps over ridges share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from ..core.data import Data, as_data, refuse_empty_channels, refuse_infinities
from ..core.devices import chunk_values

_BATCH_VALUES = 2**20
_REDO_VALUES = 2**14


def validation_data(valid: Any, data: Data) -> Data:
    """Convert held-out data, and check that it has the channels of `data`."""
    valid = as_data(valid, "valid", like=data.labels)
    if (valid.n_outputs, valid.n_inputs) != (data.n_outputs, data.n_inputs):
        raise ValueError(
            f"valid has {valid.n_outputs} outputs and {valid.n_inputs} inputs, but data has "
            f"{data.n_outputs} and {data.n_inputs}. Give both the same channels."
        )
    refuse_infinities(valid)
    refuse_empty_channels(valid)
    return valid


def each_ridge(function: Callable[[Array], PyTree], ridges: Array, values: int) -> PyTree:
    """`vmap` over the ridges, in batches that bound the memory if each holds `values` values."""
    batches = -(-len(ridges) // max(chunk_values(_BATCH_VALUES) // values, 1))
    index = jnp.minimum(jnp.arange(len(ridges) + -len(ridges) % batches), len(ridges) - 1)
    results = lax.map(jax.vmap(function), ridges[index.reshape(batches, -1)])
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(ridges)], results)


def redo_ridges(
    function: Callable[[Array], PyTree],
    ridges: Array,
    values: int,
    wanted: Bool[Array, " ridges"],
    results: PyTree,
) -> PyTree:
    """Replace the `wanted` results by those of `function`, at no cost for the other ridges."""
    batch = min(max(chunk_values(_REDO_VALUES) // values, 1), len(ridges))
    (queue,) = jnp.nonzero(wanted, size=len(ridges) + batch, fill_value=len(ridges))

    def redo(step: Array, results: PyTree) -> PyTree:
        index = lax.dynamic_slice_in_dim(queue, step * batch, batch)
        redone = jax.vmap(function)(ridges.at[index].get(mode="clip"))
        return jax.tree.map(lambda x, new: x.at[index].set(new, mode="drop"), results, redone)

    return lax.fori_loop(0, -(-wanted.sum() // batch), redo, results)
