"""Printouts are short whatever they hold, and users' text stays text."""

import jax
import numpy as np
import pytest

import jaxsysid as sid
from jaxsysid.core.result import Result

NAMES = ["<b>x</b>", "$a_{$", "two\nlines"]
MODEL = sid.StateSpace(A=np.diag([0.5, 0.9]), C=np.ones((3, 2)), output_names=NAMES, dt=0.1)
WIDE = sid.StateSpace(A=0.5, C=np.ones((90_000, 1)), output_names=map(str, range(90_000)))
FAILED = Result(jax.tree.map(lambda x: x * np.nan, MODEL), np.array(sid.Status.WEAK_INPUT))
FINE = Result(MODEL, np.array(0))
THINGS = {
    "model": MODEL,
    "wide model": WIDE,
    "continuous": sid.to_continuous(MODEL),
    "result": FINE,
    "failed": FAILED,
    "data": sid.Data(np.ones((10_000, 3)), np.ones(10_000), output_names=NAMES),
    "trials": sid.Data([np.ones((5, 2))] * 300),
    "modes": sid.modes(sid.datasets.oscillators(np.linspace(0.01, 0.4, 100))),
    "forecast": sid.Forecast(np.ones((500, 900)), np.ones((500, 900))),
}


def assert_short(thing):
    text, page = repr(thing), thing._repr_html_()
    assert text.startswith(type(thing).__name__) and str(thing) == text
    assert len(text.splitlines()) <= 26 and len(text) < 1200 and len(page) < 5000


@pytest.mark.parametrize("name", THINGS)
def test_a_printout_is_short_also_when_batched_traced_or_hollow(name):
    thing = THINGS[name]
    assert_short(thing)
    assert_short(jax.tree.map(lambda x: np.stack([x, x]), thing))
    assert_short(jax.tree.map(lambda x: None, thing))
    assert_short(jax.eval_shape(lambda x: assert_short(x) or x, thing))


def test_a_printout_says_what_matters():
    lines = {" ".join(line.split()) for line in repr(FINE).splitlines()}
    assert {"status ok", "order 2", "dt 0.1", "radius 0.9 (stable)"} <= lines
    assert "failed: weak input" in repr(FAILED) and "NaN" in repr(FAILED)
    assert "2 ok, 1 weak input" in repr(jax.tree.map(lambda *x: np.stack(x), FINE, FAILED, FINE))
    assert "90,000: 0, 1, 2, 3, 4, 5, ..." in repr(WIDE)
    assert "1 of 4 values" in repr(sid.Data([1, 2, np.nan, 4]))


@pytest.mark.parametrize("name", ["model", "result", "data"])
def test_names_are_shown_as_text(name):
    page = THINGS[name]._repr_html_()
    assert "&lt;b&gt;x&lt;/b&gt;, $a_{$" in page and "<b>" not in page and "mathjax_ignore" in page
    assert r"<b>x</b>, $a_{$, two\nlines" in repr(THINGS[name])
