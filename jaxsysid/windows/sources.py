"""Where a record lies, and reading it from there in chunks of a few fixed sizes."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

from ..core.calls import is_traced
from ..core.data import Data
from ..core.devices import on_cpu
from ..core.progress import progress as progress_bar
from ..core.record import Record, aligned

CHUNK_VALUES = 2**22  # 32 MiB in float64.
LOADED_VALUES = 2**25  # A stored array up to this size is simply read.


def is_stored(x: Any) -> bool:
    """Whether this is an array in a file: a memmap, or one of HDF5, Zarr and their like."""
    if isinstance(x, np.ndarray):
        return isinstance(x, np.memmap) or isinstance(x.base, np.memmap)
    foreign = type(x).__module__.partition(".")[0] in ("pandas", "polars", "pyarrow")
    sliceable = hasattr(x, "shape") and hasattr(x, "__getitem__")
    return sliceable and not (foreign or isinstance(x, jax.Array) or hasattr(x, "columns"))


def is_too_large_to_load(x: Any) -> bool:
    return is_stored(x) and math.prod(x.shape) > LOADED_VALUES


def progress(chunks: Any, label: str) -> Iterator:
    """The chunks, with a progress bar if they take a while."""
    return iter(progress_bar(chunks, desc=label, unit="chunk"))


def sharded_axes(x: Any, dimension: int, *, guess: bool = False) -> tuple[Any, tuple]:
    """The mesh of `x`, and those of its axes that split this dimension.

    Under `jit`, only explicit axes say what they split. With `guess`, the others split this.
    """
    sharding = None
    if isinstance(x, jax.Array):
        sharding = jax.typeof(x).sharding if is_traced(x) else x.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size <= 1:
        return None, ()
    mesh, named = sharding.mesh, (*sharding.spec, None, None)[dimension]
    axes = () if named is None else named if isinstance(named, tuple) else (named,)
    if guess and is_traced(x) and set(mesh.axis_types) == {AxisType.Auto}:
        axes = mesh.axis_names
    devices = math.prod(mesh.shape[axis] for axis in axes)
    return (mesh, axes) if devices > 1 and x.shape[dimension] % devices == 0 else (None, ())


def one_stretch(data: Data) -> tuple[Any, Any]:
    """The outputs and inputs of all the trials, with a gap between each and the next."""

    def join(parts: tuple) -> Any:
        library = jnp if any(isinstance(x, jax.Array) for x in parts) else np
        gap = np.full((1, parts[0].shape[1]), np.nan, np.float32)
        return library.concatenate([x for part in parts for x in (gap, part)][1:])

    trials = data.trials
    y, u = trials[0] if len(trials) == 1 else map(join, zip(*trials, strict=True))
    return y, u


def padded_chunks(y: Any, u: Any) -> Iterator[Record]:
    """A concrete record in chunks of at most eight sizes, so that few programs are compiled."""
    channels = y.shape[1] + u.shape[1]
    sizes = [32] + [max((CHUNK_VALUES >> k) // channels, 64) for k in (10, 7, 4, 3, 2, 1, 0)]
    for first in range(0, len(y), sizes[-1]):
        rows = min(len(y) - first, sizes[-1])
        size = next(size for size in sizes if size >= rows)
        ends: Any = np.array([rows], np.int32)
        yield Record(_padded(y, first, rows, size), _padded(u, first, rows, size), ends, size, True)


def _padded(x: Any, first: int, rows: int, size: int) -> Any:
    if isinstance(x, jax.Array) and not on_cpu():
        return jnp.pad(x[first : first + rows], ((0, size - rows), (0, 0)))
    padded = aligned([np.asarray(x)[first : first + rows]], size)
    if not isinstance(x, jax.Array):
        return padded
    with jax.enable_x64(x.dtype == np.float64):
        return jax.device_put(padded)
