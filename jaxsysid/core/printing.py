"""Short summaries of models, results and records, as text and as HTML."""

import dataclasses
import html
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from .calls import is_traced
from .labels import Labels, Names

_TABLE_ROWS = 20
_CELL_WIDTH = 100


class Printable(eqx.Module):
    """A pytree that prints as a few facts, and perhaps a table, in a terminal and in a notebook.

    A subclass extends `_facts` or defines `_table`. Their values may be text, numbers or arrays,
    batched and traced ones too: formatting, shortening and escaping all happen here.
    """

    # Equinox's lookup, which makes methods pytrees, would be a third of a small call's overhead.
    __getattribute__ = object.__getattribute__

    def _facts(self) -> dict[str, Any]:
        """One line each. By default, the public fields."""
        return public_fields(self)

    def _table(self) -> Mapping[str, Any]:
        """Columns of equal length, by heading. They are left out when batched or traced."""
        return {}

    def __repr__(self) -> str:
        facts, rows = self._cells()
        width = max(map(len, facts), default=0)
        lines = [type(self).__name__, *(f"  {k:<{width}}  {v}" for k, v in facts.items())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + [""] * bool(facts and table) + table)

    def _repr_html_(self) -> str:
        facts, rows = self._cells()
        listed = [_html("th", [key]) + _html("td", [value]) for key, value in facts.items()]
        table = [_html("td" if i else "th", row) for i, row in enumerate(rows)]
        tables = "".join(
            "<table>" + "".join(f"<tr>{row}</tr>" for row in part) + "</table>"
            for part in (listed, table)
            if part
        )
        # The classes keep MathJax, old and new, from reading a name's dollar signs.
        title = f"<strong>{type(self).__name__}</strong>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{tables}</div>'

    def _cells(self) -> tuple[dict[str, str], list[list[str]]]:
        try:
            facts, table = self._facts(), self._table()
        except (AttributeError, IndexError, TypeError, ValueError):
            # JAX and Equinox also build these trees with None, axes or shapes for leaves.
            facts, table = public_fields(self), {}
        rows = _table_rows(table)
        if table and not rows:
            facts = {**facts, **table}
        return {key: describe(value) for key, value in facts.items()}, rows


def public_fields(module: Any) -> dict[str, Any]:
    """The fields of a module that are meant to be read, and hold something."""
    values = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
    return {
        name: value
        for name, value in values.items()
        if not name.startswith("_") and value is not None and not isinstance(value, Labels)
    }


def describe(value: Any) -> str:
    """Any value, in one short line."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        text = _describe_array(value)
    elif type(value) is int:
        text = f"{value:,}"
    elif isinstance(value, float | complex):
        text = f"{value:.4g}"
    elif isinstance(value, list | tuple):
        text = _some([describe(x) for x in value[:6]], len(value))
    elif isinstance(value, eqx.Module):
        text = type(value).__name__
    else:
        text = str(value)
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: _CELL_WIDTH + 1])
    return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..."


def is_concrete(array: Any) -> bool:
    """Whether this is an array whose values can be read."""
    return hasattr(array, "__array__") and not is_traced(array)


def channels_and_dt(owner: Any) -> dict[str, str]:
    """The lines that records and models share."""

    def channels(count: int, names: Names | None) -> str:
        first = _some([str(name) for name in names[:6]], count) if names else ""
        return f"{count:,}: {first}" if names else f"{count:,}"

    labels = owner.labels
    return {
        "outputs": channels(owner.n_outputs, labels.outputs),
        "inputs": channels(owner.n_inputs, labels.inputs),
        "dt": f"{labels.dt:.7g} {labels.time_unit or ''}".rstrip(),
    }


def _some(first: list[str], count: int) -> str:
    return ", ".join(first + ["..."] * (count > len(first)))


def _describe_array(array: Any) -> str:
    shape = " x ".join(f"{n:,}" for n in array.shape) or "scalar"
    if not is_concrete(array) or array.ndim > 1 or array.size == 0:
        return f"{'traced ' * is_traced(array)}{shape} {array.dtype}"
    if array.ndim == 0:
        return describe(np.asarray(array).item())
    values = np.asarray(array)
    if len(values) <= 6:
        return describe(values.tolist())
    return f"{describe(values[:3].tolist())}, ..., {describe(values[-1])} ({shape} values)"


def _table_rows(table: Mapping[str, Any]) -> list[list[str]]:
    """The headings, and the first and last rows. Nothing, unless every column can be read."""
    columns = list(table.values())
    if not columns or not all(
        isinstance(c, Sequence) or (is_concrete(c) and c.ndim == 1) for c in columns
    ):
        return []
    columns = [c if isinstance(c, Sequence) else np.asarray(c) for c in columns]
    count = len(columns[0])

    def rows(*span: int) -> list[list[str]]:
        return [[describe(column[i]) for column in columns] for i in range(*span)]

    headings = [describe(heading) for heading in table]
    if count <= _TABLE_ROWS:
        return [headings, *rows(count)]
    skipped = [f"({count - _TABLE_ROWS + 1:,} more)"] + ["..."] * (len(columns) - 1)
    return [headings, *rows(_TABLE_ROWS - 4), skipped, *rows(count - 3, count)]


def _html(tag: str, cells: list[str]) -> str:
    return "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
