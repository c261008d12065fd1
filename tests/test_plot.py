"""Figures hold the right numbers, under the right names, on the axes that they were given."""

import sys
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

import jaxsysid as sid
from jaxsysid import plot
from jaxsysid.core.labels import Labels

plt.switch_backend("agg")

NAMES = ["<b>x</b>", "$a_{$"]
RNG = np.random.default_rng(0)
HOURS = pd.date_range("2024-03-20", periods=400, freq="h")
TABLE = pd.DataFrame(RNG.standard_normal((400, 3)), HOURS, [*NAMES, "_valve"])
DATA = sid.Data(TABLE, input_names="_valve")
SWEEP = SimpleNamespace(
    ridges=np.array([0, 10, 1.0]), error=np.array([1e9, 0.8, 0.5]), radius=np.ones(3), ridge=1.0
)
DIAGRAM = SimpleNamespace(
    order=np.array([2, 4, 4]), frequency=np.array([1, 1, 3.0]), stable=np.array([0, 1, 0], bool)
)
FOUND = SimpleNamespace(diagram=DIAGRAM, frequency=np.ones(1), labels=Labels(0.1, time_unit="s"))


@pytest.fixture(scope="module")
def fit():
    return sid.fit_dmd(DATA)


@pytest.fixture(autouse=True)
def no_windows(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("A plot called show."))
    plt.close("all")  # Examples in docstrings leave theirs open.
    yield
    plt.close("all")


def ahead(fit):
    return sid.forecast(fit.model, TABLE[:100], 9, u=TABLE)


NAMED = {
    "operator": lambda fit, **ax: plot.operator(fit, **ax),
    "forecast": lambda fit, **ax: plot.forecast(ahead(fit), TABLE, **ax),
    "bode": lambda fit, **ax: plot.bode(fit.model, **ax),
    "step": lambda fit, **ax: plot.step(fit.model, 20, **ax),
    "impulse": lambda fit, **ax: plot.impulse(fit.model, 20, **ax),
    "residuals": lambda fit, **ax: plot.residuals(fit.model, DATA, **ax),
    "mode shapes": lambda fit, **ax: plot.mode_shapes(fit.model, **ax),
}
UNNAMED = {
    "eigenvalues": lambda fit, **ax: plot.eigenvalues(fit, **ax),
    "sweep": lambda _, **ax: plot.sweep(SWEEP, **ax),
    "stabilisation": lambda _, **ax: plot.stabilisation(FOUND, **ax),
    "losses": lambda _, **ax: plot.losses(SimpleNamespace(losses=[3, 1, np.nan]), **ax),
    "correlations": lambda _, **ax: plot.correlations(SimpleNamespace(correlations=[1, 0]), **ax),
}


@pytest.mark.parametrize("name", NAMED | UNNAMED)
def test_a_plot_draws_on_the_given_axes_and_labels_them(fit, name):
    ax = plt.subplots()[1]
    assert (NAMED | UNNAMED)[name](fit, ax=ax) is ax
    assert ax.has_data() and ax.get_xlabel() and ax.get_ylabel() and len(plt.get_fignums()) == 1


@pytest.mark.parametrize("name", NAMED)
def test_names_show_as_they_are(fit, name, tmp_path):
    figure = np.ravel(NAMED[name](fit))[0].figure
    figure.set_layout_engine("none")
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "figure.svg")
    drawn = (tmp_path / "figure.svg").read_text()
    assert ">&lt;b&gt;x&lt;/b&gt;</text>" in drawn and ">$a_{$</text>" in drawn


def test_a_forecast_is_drawn_beside_the_truth_of_its_own_times(fit):
    found = ahead(fit)
    ax = plot.forecast(found, TABLE[TABLE.columns[::-1]], history=TABLE[:100], outputs=NAMES[1])
    mean, measured = ax.lines
    assert_equal(mean.get_data(), (HOURS[100:109].to_numpy(), found.mean[:, 1]))
    assert_equal(measured.get_data(), (HOURS[80:109].to_numpy(), DATA.y[80:109, 1]))
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert_allclose(top, (found.mean + 1.96 * found.std)[:, 1].max(), rtol=1e-4)


def test_bode_is_in_hertz_decibels_and_degrees():
    magnitude, phase = plot.bode(sid.StateSpace(A=0.5, B=1, C=1, dt=0.1, time_unit="s"))
    hertz, decibels = magnitude.lines[0].get_data()
    gain = 1 / (np.exp(0.2j * np.pi * hertz) - 0.5)
    assert_allclose(decibels, 20 * np.log10(abs(gain)))
    assert_allclose(phase.lines[0].get_ydata(), np.angle(gain, deg=True))
    assert (phase.get_xlabel(), hertz[-1]) == ("Frequency (Hz)", 5)


def test_a_sweep_is_sorted_and_marks_its_choice():
    error, _ = plot.sweep(SWEEP)
    assert_equal(error.lines[0].get_data(), ([0, 1, 10], [1e9, 0.5, 0.8]))
    assert_equal(error.lines[2].get_data(), ([1], [0.5]))
    assert error.get_ylim()[1] < 4


def test_ridges_side_by_side_show_their_own_operators(fit):
    axes = plot.compare_ridges(DATA, [0, 1000])
    assert_equal(axes[0, 0].images[0].get_array().data, fit.A)
    poles = np.linalg.eigvals(sid.fit_dmd(DATA, ridge=1000).A)
    assert_allclose(np.sort(axes[1, 1].lines[1].get_xdata()), np.sort(poles.real))


def test_of_many_channels_a_few_are_drawn_and_the_figure_says_so():
    axes = plot.step(sid.StateSpace(A=0.5, B=1, C=np.ones((90_000, 1))), 20)
    assert len(axes) == 6 and "6 of 90,000 outputs" in axes[0].figure.get_suptitle()


def test_a_bad_call_names_its_cause(fit):
    with pytest.raises(ValueError, match=r"3 axes.*plt.subplots\(2, 1\)"):
        plot.step(fit.model, 20, ax=plt.subplots(3)[1])
    with pytest.raises(ValueError, match="outputs has 'depth'"):
        plot.step(fit.model, outputs="depth")
    with pytest.raises(ValueError, match=r"no \.losses"):
        plot.losses(fit)
    with pytest.raises(ValueError, match="nothing at the forecast's times"):
        plot.forecast(ahead(fit), TABLE[200:])


def test_without_matplotlib_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"jaxsysid\[plot\]"):
        plot.eigenvalues([[0.5]])
