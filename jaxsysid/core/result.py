"""What every estimator returns, and how a failure shows."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from .calls import is_traced, replace
from .data import Data, refuse_empty_channels, refuse_infinities
from .labels import Labelled
from .printing import Printable, is_concrete, public_fields


class Status(enum.IntEnum):
    """How a fit ended.

    Positive codes are failures: a direct call raises, and under a transformation the model is NaN.
    Negative codes are remarks on a model that is fit for use.
    """

    COMPONENT_DROPPED = -2
    DIVERGED = -1  # A refinement met NaN or ran away, and returned its best iterate.
    OK = 0
    BAD_DATA = 1
    NEGATIVE_RIDGE = 2
    TOO_FEW_SAMPLES = 3
    WEAK_INPUT = 4
    RECORD_GROWS = 5
    NO_STABLE_MODEL = 6
    IMPRECISE = 7
    NOT_FINITE = 8

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


_MESSAGES = {
    Status.BAD_DATA: "The record holds an infinity, or a channel with nothing but gaps (NaN). "
    "Replace infinities with NaN, and drop empty channels.",
    Status.IMPRECISE: "float32 cannot hold this fit: the data is too ill-conditioned, or its "
    "offset too large for its variation. Pass NumPy arrays, which are computed in float64, or "
    "subtract the offset, or raise the ridge.",
    Status.NOT_FINITE: "The fit overflowed: the data is too large or too small to square in this "
    "precision. Rescale it towards unit size.",
}


class Result(Printable):
    """The part that all fits share."""

    model: Any
    code: Int[Array, ""]

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether the fit succeeded. If not, its model is NaN."""
        return self.code <= Status.OK.value

    @property
    def status(self) -> Status | Int[Array, "*batch"]:
        """The `Status`, or for a batched or traced fit its integer codes."""
        return self.code if is_traced(self.code) or self.code.ndim else Status(int(self.code))

    def _facts(self) -> dict[str, Any]:
        diagnostics = {k: v for k, v in public_fields(self).items() if k not in ("model", "code")}
        model = self.model._facts() if isinstance(self.model, Printable) else {}
        facts = {"status": _outcome(self.code), "model": self.model, **model}
        return facts | {f".{k}" if k in facts else k: v for k, v in diagnostics.items()}


def _outcome(code: Int[Array, "*batch"]) -> Any:
    """A status in words, or how often each occurs in a batch."""
    if not is_concrete(code):
        return code
    if not code.ndim:
        return f"{'failed: ' * bool(code > 0)}{Status(int(code))!s}"
    codes, counts = np.unique(code, return_counts=True)
    return ", ".join(f"{n:,} {Status(int(c))!s}" for c, n in zip(codes, counts, strict=True))


def first_failure(failures: Mapping[Status, Bool[Array, ""] | bool]) -> Int[Array, ""]:
    """The code of the first condition that holds."""
    code = jnp.int32(Status.OK.value)
    for status, failed in reversed(list(failures.items())):
        code = jnp.where(failed, jnp.int32(status.value), code)
    return code


def seal[R: Result](result: R) -> R:
    """End a kernel: a model that is not finite has failed, and a failed model is NaN."""
    finite = jnp.isfinite(sum(jnp.sum(x) for x in jax.tree.leaves(result.model)))
    code = jnp.where(result.ok & ~finite, jnp.int32(Status.NOT_FINITE.value), result.code)
    model = jax.tree.map(lambda x: jnp.where(code <= Status.OK.value, x, jnp.nan), result.model)
    return replace(result, model=model, code=code)


def deliver[R: Result](result: R, data: Labelled, explain: Callable[[Status], str | None]) -> R:
    """End a public call: raise if the fit failed, and give its model the data's labels."""
    if not is_traced(result.code) and (status := Status(np.asarray(result.code).item())) > 0:
        if isinstance(data, Data):
            refuse_infinities(data)
            refuse_empty_channels(data)
        raise ValueError(explain(status) or _MESSAGES.get(status, f"The fit failed: {status!s}."))
    return replace(result, model=replace(result.model, labels=data.labels))
