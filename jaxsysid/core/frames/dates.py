"""Dates that `read_csv` left as text."""

import re

import numpy as np

from .libraries import Column, Library

_CLOCK = re.compile(r"(\d+ days? )?\d{1,2}:\d\d:\d\d(\.\d+)?")
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?")
_ZONED = re.compile(r".*:\d\d(\.\d+)? ?(Z|[+-]\d\d(:?\d\d)?)")
_TIME_OF_DAY = re.compile(r"(.*?)(?:(,? +|T)\d{1,2}:\d\d(:\d\d)?(\.\d+)?( ?[AaPp][Mm])?)?")
# What a date looks like, and the layouts that it may be in. `\1` is its separator.
_LAYOUTS = {
    r"\d{4}([-/])\d\d": [r"%Y\1%m"],
    r"\d{4}([-/.])\d\d?\1\d\d?": [r"%Y\1%m\1%d"],
    r"\d\d?([-/.])\d\d?\1\d{4}": [r"%d\1%m\1%Y", r"%m\1%d\1%Y"],
    r"\d\d?([-/.])\d\d?\1\d\d": [r"%d\1%m\1%y", r"%m\1%d\1%y"],
    r"\d\d?([- ])[A-Z][a-z]{2}\1\d{4}": [r"%d\1%b\1%Y"],
    r"\d\d?([- ])[A-Z][a-z]{2}\1\d\d": [r"%d\1%b\1%y"],
    r"[A-Z][a-z]{2} \d\d?(,?) \d{4}": [r"%b %d\1 %Y"],
    r"[A-Z][a-z]{2}([- ])\d{4}": [r"%b\1%Y"],
    r"\d\d?:\d\d": ["%H:%M"],
}


def layouts_of(text: np.ndarray) -> list[str]:
    """The layouts that the first entry could be in. None fits text that is not a date."""
    first = next((entry for entry in text if entry is not None), None)
    if not isinstance(first, str):
        return []
    first = first.strip()
    if _ISO.fullmatch(first):
        return ["iso"]
    if _CLOCK.fullmatch(first):
        return ["clock"]
    if not (parts := _TIME_OF_DAY.fullmatch(first)):
        return []
    date, space, seconds, fraction, half = parts.groups()
    clock = f"{space}{'%I' if half else '%H'}:%M" if space else ""
    clock += ":%S" * bool(seconds) + ".%f" * bool(fraction) + (f"{half[:-2]}%p" if half else "")
    for pattern, layouts in _LAYOUTS.items():
        if found := re.fullmatch(pattern, date):
            return [found.expand(layout) + clock for layout in layouts]
    return []


def parse_dates(library: Library, text: np.ndarray, layouts: list[str], where: str) -> Column:
    """Read text in whichever layout fits every row, and gives even steps."""
    present = np.array([bool(entry and str(entry).strip()) for entry in text])
    zoned = bool(_ZONED.fullmatch(str(text[present.argmax()]).strip()))
    readings = [library.parse(text, layout, zoned) for layout in layouts]
    failures = [np.isnat(reading.values) & present for reading in readings]
    fitting = [r for r, failed in zip(readings, failures, strict=True) if not failed.any()]
    if not fitting:
        row = min(failures, key=np.sum).argmax()
        raise ValueError(
            f"{where} holds dates as text, but row {row} ({text[row]!r:.40}) is not a date like "
            "the others. Mend it, or convert the column to dates yourself."
        )
    if len(fitting) == 1 or np.array_equal(fitting[0].values[present], fitting[1].values[present]):
        return fitting[0]
    # Day and month can be swapped in every row. The wrong reading leaps where the right one steps.
    first, second = (_unevenness(reading.values[present]) for reading in fitting)
    if max(first, second) < 4 * min(first, second) or first == second:
        raise ValueError(
            f"{where} holds dates such as {text[present.argmax()]!r}, which could have the day or "
            "the month first. Convert the column to dates yourself, giving the format."
        )
    return fitting[0] if first < second else fitting[1]


def _unevenness(dates: np.ndarray) -> float:
    steps = np.diff(dates.view(np.int64))
    return steps.max() / steps.min() if steps.size and steps.min() > 0 else np.inf
