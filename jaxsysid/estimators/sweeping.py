"""What the sweeps over ridges share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from ..core.data import Data, as_data, refuse_empty_channels, refuse_infinities
from ..core.devices import chunk_values

_BATCH_VALUES = 2**20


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
    padded = jnp.pad(ridges, (0, -len(ridges) % batches), mode="edge").reshape(batches, -1)
    results = lax.map(jax.vmap(function), padded)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(ridges)], results)
