"""Checks on arguments, and the size limits. Each error names the cause and the remedy."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .calls import is_traced
from .frames.libraries import library_of
from .frames.reading import read_frame
from .labels import as_names

MAX_SIDE = 16_384  # Of a square matrix that a fit factorises: 2 GiB in float64.
MAX_ELEMENTS = 2**30  # Of one array in a result: 8 GiB in float64.


def real_array(name: str, value: Any) -> Any:
    """Convert to floats. JAX arrays stay in JAX; everything else becomes NumPy float64."""
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    if library := library_of(value):
        frame = library(value)
        values = read_frame(library, value, name, as_names(name, frame.names), time=False).values
        return values[:, 0] if frame.is_series else values
    if isinstance(value, list | tuple) and isinstance(_first_entry(value), jax.Array):
        value = jnp.asarray(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, real_array(name, value.data))
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(
                f"{name} has rows of different lengths. Give every row the same number of "
                "entries, with NaN for a gap."
            ) from error
    if value.dtype.kind == "O":
        return _objects_as_floats(name, value)
    if value.dtype.kind == "c":
        raise ValueError(
            f"{name} holds complex values, but models are real. "
            "Pass the real and imaginary parts as separate channels."
        )
    if value.dtype.kind in "USTMm":
        kind = "dates or durations" if value.dtype.kind in "Mm" else "text"
        raise ValueError(f"{name} holds {kind}. Convert it to numbers, with NaN for a gap.")
    if isinstance(value, jax.Array):
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)
    return value.astype(np.float64, copy=False)


def _first_entry(value: Any) -> Any:
    return _first_entry(value[0]) if isinstance(value, list | tuple) and value else value


def _objects_as_floats(name: str, value: np.ndarray) -> np.ndarray:
    for entry in value.flat:
        if entry is not None and not isinstance(entry, numbers.Real):
            kind = "text" if isinstance(entry, str | bytes) else "a value that is not a real number"
            raise ValueError(
                f"{name} holds {kind} ({entry!r:.40}). Convert it to numbers, with NaN for a gap."
            )
    return value.astype(np.float64)


def finite_array(name: str, value: Any) -> Any:
    """Convert as `real_array` does, and refuse NaN and infinities."""
    value = real_array(name, value)
    if not is_traced(value) and not np.isfinite(value).all():
        raise ValueError(f"{name} holds NaN or infinite values. Every entry must be finite.")
    return value


def count(name: str, value: Any, minimum: int = 1) -> int:
    """Check a whole number that fixes a shape."""
    if type(value) is int and value >= minimum:
        return value
    if is_traced(value):
        raise ValueError(
            f"{name} is a traced value, but it fixes the shape of the result. Make it static: "
            f"pass a Python int, or use jax.jit(..., static_argnames={name!r})."
        )
    whole = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"
    if not whole or value < minimum:
        raise ValueError(f"{name}={value!r} must be a whole number of at least {minimum}.")
    return int(value)


def fraction(name: str, value: Any, example: str, *, or_one: bool = False) -> float:
    """Check a constant between 0 and 1."""
    number = (
        not is_traced(value)
        and np.ndim(value) == 0
        and isinstance(np.asarray(value).item(), numbers.Real)
    )
    if not number or not (0 < value < 1 or (or_one and value == 1)):
        raise ValueError(f"{name}={value!r} must be a number between 0 and 1, such as {example}.")
    return float(value)


def square_matrix(name: str, value: Any) -> Any:
    """Check one finite square matrix."""
    value = finite_array(name, value)
    if value.ndim != 2 or not 0 < value.shape[0] == value.shape[1]:
        raise ValueError(
            f"{name} has shape {value.shape}. Pass one fit, one model or one square matrix."
        )
    return value


def penalty(name: str, value: Any, ndim: int = 0) -> Any:
    """Check a ridge, or with `ndim=1` several. Traced ones are checked by the kernel."""
    if type(value) is float and not ndim and 0 <= value < math.inf:
        return np.array(value)
    value = real_array(name, value)
    if value.ndim != ndim or value.size == 0:
        wanted = "a non-empty 1-D list of numbers" if ndim else "one number (use vmap for several)"
        raise ValueError(f"{name} has shape {value.shape}, but it must be {wanted}.")
    if is_traced(value):
        return value
    value = np.asarray(value, np.float64)
    bad = value[~(np.isfinite(value) & (value >= 0))]
    if bad.size:
        raise ValueError(
            f"{name} is {'negative' if bad[0] < 0 else 'not finite'} ({bad[0]:g}). "
            "Pass zero for no penalty, or a positive number."
        )
    return value


def choice(name: str, value: Any, options: tuple) -> Any:
    """Check that a setting is one of `options`."""
    plain = value is None or type(value) in (str, bool)
    if (not plain and (is_traced(value) or np.ndim(value))) or value not in options:
        raise ValueError(f"{name}={value!r} is not known. Pass one of {options}, as a constant.")
    return options[options.index(value)]


def key(value: Any) -> Any:
    """Check a JAX random key, typed or raw."""
    typed = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    raw = isinstance(value, jax.Array) and value.dtype == jnp.uint32
    if not (typed or raw) or value.ndim != raw:
        raise ValueError(f"key={value!r:.40} is not one JAX random key. Pass jax.random.key(0).")
    return value


def free_names(free: Any, known: tuple[str, ...]) -> tuple[str, ...]:
    """Check one name or several of what may move, and put them in the order of `known`."""
    given = list(free) if isinstance(free, list | tuple | set | frozenset) else [free]
    if not given:
        raise ValueError(f"free is empty, which leaves nothing to move. Name some of {known}.")
    names = {choice("free", name, known) for name in given}
    return tuple(name for name in known if name in names)


def limit_side(side: int, cause: str, remedy: str) -> None:
    """Refuse a fit that would factorise a matrix too large for memory."""
    if side > MAX_SIDE:
        raise ValueError(
            f"{cause} needs a {side:,} x {side:,} matrix ({side**2 / 2**27:,.0f} GiB of memory), "
            f"and the limit is {MAX_SIDE:,} on a side. {remedy}"
        )


def limit_elements(shape: tuple[int, ...], cause: str, remedy: str) -> None:
    """Refuse a result too large for memory."""
    size = math.prod(shape)
    if size > MAX_ELEMENTS:
        raise ValueError(
            f"{cause} needs an array of shape {shape} ({size / 2**27:,.0f} GiB of memory), "
            f"and the limit is {MAX_ELEMENTS:,} elements. {remedy}"
        )
