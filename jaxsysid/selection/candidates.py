"""What `identify` tried."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx

from ..core.printing import Printable


class Candidate(NamedTuple):
    """One way to fit the record, and how it did.

    Attributes:
        method: `"cca"`, `"ssarx"`, `"dmd"`, `"mixture"`, or `"levels"` for wandering levels alone.
        order: The number of states.
        horizon: The length of the windows, or for `"dmd"` the number of delays.
        ridge: For each sample, on standardised channels.
        growing: Whether it kept a pole outside the unit circle.
        refined: The objective that it was refined on, if any.
        drifts: Whether the last states are a wandering level for each output.
        components: The number of local models, which is 1 but for a mixture.
        score: The mean `score` on the held-out samples, or NaN if it failed.
        failure: The reason, if it failed.
    """

    method: str
    order: int
    horizon: int
    ridge: float = 0.0
    growing: bool = False
    refined: str | None = None
    drifts: bool = False
    components: int = 1
    score: float = float("nan")
    failure: str | None = None


class Candidates(Printable):
    """A sequence of `Candidate`: the chosen one, the others by score, and the failures."""

    _rows: tuple[Candidate, ...] = eqx.field(static=True)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return Candidates(rows) if isinstance(index, slice) else rows

    def _facts(self) -> dict[str, Any]:
        return {"tried": len(self), "failed": sum(row.failure is not None for row in self)}

    def _table(self) -> dict[str, Any]:
        return {
            "method": [
                f"mixture of {c.components}" if c.components > 1 else c.method for c in self
            ],
            "order": [c.order for c in self],
            "horizon": [c.horizon for c in self],
            "ridge": [c.ridge for c in self],
            "poles": ["" if c.failure else "growing" if c.growing else "stable" for c in self],
            "refined": [c.refined or "" for c in self],
            "drift": ["yes" * c.drifts for c in self],
            "score": [f"failed: {c.failure}" if c.failure else f"{c.score:.2f}" for c in self],
        }
