"""`save` and `load`: a model in one `.npz` file, without pickle and without a template."""

import dataclasses
import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from .core.calls import is_traced, replace
from .core.labels import Labels
from .core.model import StateSpace
from .estimators.pcca.model import PCCA
from .interop import ContinuousStateSpace
from .mixture.blend import Blend
from .mixture.em import Regimes
from .mixture.model import Mixture
from .windows.accumulation import Totals
from .windows.moments import Moments
from .windows.scatter import Running, Scatter

FORMAT_VERSION = 1

# All that a file can make `load` build. Files hold these names and those of the fields, so
# renaming either takes a new format version.
_KINDS = StateSpace, ContinuousStateSpace, PCCA, Mixture, Moments
_MODELS: dict[str, Any] = {kind.__name__: kind for kind in _KINDS}
_TYPES: dict[str, Any] = _MODELS | {
    kind.__name__: kind for kind in (Labels, Blend, Regimes, Totals, Scatter, Running)
}

# What a damaged archive, array or description can raise on its way through the libraries.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_DAMAGE += (ValueError, TypeError, KeyError, AttributeError)  # type: ignore[assignment]


def save(path: str | os.PathLike, model: Any) -> None:
    """Write a model, or a batch of them, to exactly `path`. Its usual suffix is `.npz`.

    Names, offsets, `dt` and precision are kept. The write is atomic: whatever goes wrong, `path`
    holds either its old contents or the whole model.

    Example:
        >>> import tempfile, jaxsysid as sid
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sid.save(f"{folder}/plant.npz", sid.StateSpace(A=0.5, C=1, dt=0.1))
        ...     sid.load(f"{folder}/plant.npz").dt
        0.1
    """
    target = _as_path(path).resolve()
    if type(model) not in _MODELS.values():
        remedy = "Pass the fit's .model" if hasattr(model, "model") else "Pass one of them"
        raise ValueError(
            f"model is a {type(model).__name__}, but a file holds one of {', '.join(_MODELS)}. "
            f"{remedy}."
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot save to {path}, which is not a file. Pass the name of one.")
    arrays: dict[str, Any] = {}
    description = json.dumps(_describe(model, "", arrays))

    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, format_version=FORMAT_VERSION, jaxsysid=description, **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike) -> Any:
    """Read what `save` wrote. No code in the file is run.

    NumPy arrays come back as such, and JAX arrays on the default device, so the model computes as
    it did before. A truncated, damaged, foreign or newer file raises `ValueError`.
    """
    with _as_path(path).open("rb") as file:
        try:
            return _read(file)
        except _Refusal as refusal:
            raise ValueError(f"{path} {refusal}") from None
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is truncated or damaged ({type(error).__name__}: {error!s:.100}). Copy "
                "it again, or save the model anew."
            ) from error


class _Refusal(Exception):
    """The file is whole, but not for this reader."""


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path is a {type(path).__name__}. Pass the file's name first.")
    return Path(path).expanduser()


def _describe(value: Any, place: str, arrays: dict[str, Any]) -> Any:
    """The value as JSON, with its arrays moved into `arrays`."""
    if is_traced(value):
        raise ValueError("save cannot run under jit, vmap or grad. Call it on the finished model.")
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        # NumPy's format knows no bfloat16, which float32 holds exactly.
        arrays[place] = np.asarray(value, np.float32 if value.dtype == jnp.bfloat16 else None)
        on_device = isinstance(value, jax.Array)
        return {"array": place, "shape": value.shape, "dtype": value.dtype.name, "jax": on_device}
    prefix = place and f"{place}."
    if type(value) in _TYPES.values():
        fields = {k: _describe(getattr(value, k), prefix + k, arrays) for k in _fields(type(value))}
        return {"type": type(value).__name__, "fields": fields}
    if type(value) is tuple:
        return [_describe(x, f"{prefix}{i}", arrays) for i, x in enumerate(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"model.{place} is a {type(value).__name__}, which a file cannot hold.")


def _fields(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind._fields)


def _read(file: BinaryIO) -> Any:
    foreign = _Refusal("is not a jaxsysid model file. Pass one that jaxsysid.save wrote.")
    if not b"PK".startswith(file.read(2)):
        raise foreign
    with zipfile.ZipFile(file) as archive:
        if "jaxsysid.npy" not in archive.namelist():
            raise foreign
        version = _read_array(archive, "format_version").item()
        if version > FORMAT_VERSION:
            raise _Refusal(
                f"has format version {version}, which is newer than version {FORMAT_VERSION} that "
                "this jaxsysid reads. Upgrade jaxsysid."
            )
        description = json.loads(_read_array(archive, "jaxsysid").item())
        if version < 1 or description["type"] == Labels.__name__:
            raise ValueError("it describes no model")
        return _build(description, archive)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading it whole checks its CRC before its header is believed.
    return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)


def _build(description: Any, archive: zipfile.ZipFile) -> Any:
    """Undo `_describe`."""
    if isinstance(description, list):
        return tuple(_build(x, archive) for x in description)
    if not isinstance(description, dict):
        return description
    if "array" in description:
        return _build_array(description, archive)
    if (kind := _TYPES.get(description["type"])) is None:
        raise _Refusal(
            f"holds a {description['type']!r:.40}, which this jaxsysid does not know. If a newer "
            "one wrote it, upgrade."
        )
    if differing := set(description["fields"]) ^ set(_fields(kind)):
        raise ValueError(f"the fields of its {kind.__name__} differ in {sorted(differing)}")
    fields = {name: _build(x, archive) for name, x in description["fields"].items()}
    if issubclass(kind, tuple):
        return kind(**fields)
    # Constructors would convert the arrays, and refuse a batch.
    return replace(object.__new__(kind), **fields)


def _build_array(description: dict[str, Any], archive: zipfile.ZipFile) -> Any:
    name, dtype = description["array"], jnp.dtype(description["dtype"])
    array = _read_array(archive, name)
    if list(array.shape) != description["shape"] or array.dtype.kind not in "fiub":
        raise ValueError(
            f"{name} is {array.dtype} {array.shape}, not {dtype} {description['shape']}"
        )
    # Without JAX's 64-bit mode, only NumPy keeps all the digits.
    if description["jax"] and jax.dtypes.canonicalize_dtype(dtype) == dtype:
        return jnp.asarray(array, dtype)
    return array.astype(dtype, copy=False)
