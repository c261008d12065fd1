"""Frames as they really come give the record of a clean array, or a message that points."""

import io
import subprocess
import sys
from datetime import datetime, timedelta

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

import jaxsysid as sid

RNG = np.random.default_rng(0)
N = 400
Y, U = RNG.standard_normal((N, 2)).round(6), RNG.standard_normal((N, 1)).round(6)
HOURS = pd.date_range("2024-03-20", periods=N, freq="h", name="when")
PLANT = pd.DataFrame(np.hstack([Y, U]), HOURS, ["level", "flow", "valve"])
OUTPUTS = PLANT[["level", "flow"]]
ROWS = OUTPUTS.reset_index(drop=True)
MONTH = 365.2425 * 86400 / 12
READERS = pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])


def dates(freq, start="2024-01-01", **options):
    return pd.date_range(start, periods=N, freq=freq, **options)


def csv(times, name="when"):
    return ROWS.assign(**{name: times})[[name, "level", "flow"]].to_csv(index=False)


def jittered(step, share):
    return step * (np.arange(N) + np.random.default_rng(1).uniform(-share, share, N))


def fitted(data):
    return sid.fit_dmd(data).model


INDEXES = {
    "hours": (HOURS, 3600),
    "hours across daylight saving": (dates("h", "2024-10-20", tz="Europe/Berlin"), 3600),
    "local midnights": (dates("D", tz="America/New_York"), 86400),
    "every six local hours": (dates("6h", "2024-03-20").tz_localize("Europe/Berlin"), 21600),
    "universal midnights": (dates("D", tz="UTC").tz_convert("Europe/Berlin"), 86400),
    "weeks": (dates("W"), 604800),
    "four weeks": (dates("28D"), 28 * 86400),
    "month starts": (dates("MS"), MONTH),
    "month ends": (dates("ME", tz="Europe/Paris"), MONTH),
    "quarters": (dates("QS"), 3 * MONTH),
    "years": (dates("YS", "1700-01-01"), 12 * MONTH),
    "periods": (pd.period_range("1990-01", periods=N, freq="M"), MONTH),
    "durations": (pd.to_timedelta(np.arange(N) * 20, "ms"), 0.02),
    "floats": (pd.Index(5 + np.arange(N) * 0.01), 0.01),
    "integers": (pd.Index(np.arange(N) * 5), 5),
    "rows": (pd.RangeIndex(N), 1),
}


@pytest.mark.parametrize("name", INDEXES)
def test_an_index_gives_dt_and_gaps_and_a_forecast_continues_it(name):
    index, dt = INDEXES[name]
    dropped = [3, 70, 71, 72, 200]
    frame = OUTPUTS.set_axis(index)
    data = sid.Data(frame[:-20].drop(index[dropped]))
    assert data.dt == dt
    assert_equal(data.y, np.where(np.isin(np.arange(N), dropped)[:, None], np.nan, Y)[:-20])

    model = sid.StateSpace(A=np.eye(2) / 2, C=np.eye(2), Q=np.eye(2))
    coming = sid.forecast(model, frame[:100], N - 100).to_frame()
    assert list(coming.columns) == ["level", "flow"]
    for found, expected in ((coming, index[100:]), (sid.to_frame(data.y, data), index[:-20])):
        assert found.index.dtype == expected.dtype
        if name == "floats":
            assert_allclose(found.index, expected)
        else:
            assert found.index.equals(expected)


TEXTS = {
    "ISO": (csv(HOURS), 3600),
    "offsets": (csv(dates("h", "2024-03-20", tz="Europe/Berlin")), 3600),
    "daily offsets": (csv(dates("D", tz="Europe/Berlin")), 86400),
    "Zulu": (csv(HOURS.strftime("%Y-%m-%dT%H:%M:%SZ")), 3600),
    "milliseconds": (csv(dates("250ms")), 0.25),
    "day first": (csv(dates("D").strftime("%d/%m/%Y")), 86400),
    "month first": (csv(dates("h").strftime("%m/%d/%Y %I:%M %p")), 3600),
    "months, day first": (csv(dates("MS").strftime("%d.%m.%Y")), MONTH),
    "months, month first": (csv(dates("MS").strftime("%m/%d/%Y")), MONTH),
    "months alone": (csv(dates("MS").strftime("%Y-%m")), MONTH),
    "month names": (csv(dates("D").strftime("%d-%b-%Y")), 86400),
    "digits": (csv(dates("D").strftime("%Y%m%d"), "date"), 86400),
    "time of day": (csv(dates("2s").strftime("%H:%M:%S")), 2),
    "jittered dates": (csv(HOURS[0] + pd.to_timedelta(jittered(60, 0.05), "s").round("ms")), 60),
    "jittered seconds": (csv(jittered(0.1, 0.1), "time"), 0.1),
    "rounded seconds": (csv((np.arange(N) / 256).round(3), "Time (s)"), 1 / 256),
    "epoch": (csv(1.7e9 + np.arange(N) * 0.01, "timestamp"), 0.01),
    "saved row numbers": (ROWS.to_csv(), 1),
    "saved dates": (OUTPUTS.rename_axis(None).to_csv(), 3600),
    "empty rows": (csv(HOURS).replace("\n2024-03-21 00", "\n,,\n2024-03-21 00") + ",,\n,,\n", 3600),
    "trailing commas": (csv(HOURS).replace("\n", ",\n"), 3600),
}


@READERS
@pytest.mark.parametrize("name", TEXTS)
def test_what_read_csv_returns_is_the_clean_record(read_csv, name):
    text, dt = TEXTS[name]
    data = sid.Data(read_csv(io.StringIO(text)))
    assert (data.dt, data.output_names) == (dt, ("level", "flow"))
    assert_allclose(data.y, Y, rtol=1e-14)


def test_dates_may_be_text_or_objects_in_the_index():
    for index in (HOURS.astype(str), pd.Index(HOURS.to_pydatetime(), dtype=object)):
        assert sid.Data(OUTPUTS.set_axis(index)).dt == 3600
    assert sid.Data(OUTPUTS.set_axis(dates("D").date)).dt == 86400


def test_nullable_integer_and_boolean_columns_are_numbers():
    columns = {"a": [1, None, 3], "b": [True, False, None], "c": [0.5, 1.5, None], "d": [1, 2, 3]}
    expected = [[1, 1, 0.5, 1], [np.nan, 0, 1.5, 2], [3, np.nan, np.nan, 3]]
    plain = pd.DataFrame(columns)
    text = pl.DataFrame(columns).with_columns(pl.col("c").cast(pl.String))
    for frame in (plain.convert_dtypes(), plain.astype(object), text, text.lazy()):
        assert_equal(sid.Data(frame).y, expected)


@READERS
def test_empty_last_rows_without_times_change_no_model(read_csv):
    frame = read_csv(io.StringIO(ROWS.to_csv(index=False) + ",\n,\n"))
    assert_allclose(fitted(frame).A, fitted(Y).A, atol=1e-12)


@given(st.integers(0, 10**6), st.floats(0, 0.6), st.floats(0, 0.1), st.sampled_from([0.002, 7.5]))
def test_dropped_rows_are_found_through_jitter(seed, share, jitter, step):
    kept = np.random.default_rng(seed).random(N) >= share
    kept[[0, -1]] = True
    data = sid.Data(OUTPUTS.set_axis(jittered(step, jitter))[kept])
    assert data.dt == step
    assert_equal(data.y, np.where(kept[:, None], Y, np.nan))


def test_inputs_are_aligned_with_outputs_on_time():
    data = sid.Data(OUTPUTS[10:].drop(HOURS[20]), PLANT["valve"][:-5].drop(HOURS[30]))
    y, u = Y.copy(), U.copy()
    y[20], u[30] = np.nan, np.nan
    assert_equal((data.y, data.u), (y[10:-5], u[10:-5]))
    elsewhere = PLANT["valve"].tz_localize("UTC").tz_convert("Asia/Tokyo")[3:]
    assert_equal(sid.Data(OUTPUTS.tz_localize("UTC"), elsewhere).y, Y[3:])


def test_inputs_without_times_follow_the_rows_of_the_outputs():
    table = PLANT.drop(HOURS[5]).reset_index()
    expected = np.where(np.arange(N)[:, None] == 5, np.nan, U)
    for u in (table[["valve"]], table["valve"].to_numpy(), pl.Series(table["valve"].to_numpy())):
        assert_equal(sid.Data(table[["when", "level"]], u).u, expected)


def test_later_data_is_matched_by_name():
    model = fitted(sid.Data(PLANT, input_names="valve"))
    assert (model.output_names, model.input_names) == (("level", "flow"), ("valve",))
    bare = fitted(sid.Data(Y, U))
    assert_allclose(model.A, bare.A, atol=1e-12)

    expected = sid.forecast(bare, sid.Data(Y[:100], U[:100]), 9, u=U[100:]).mean
    shuffled = PLANT[["valve", "flow", "level"]].assign(operator="Ada")
    named = sid.Data(Y[:100, ::-1], U[:100], output_names=["flow", "level"])
    for history in (shuffled[:100], sid.Data(PLANT[:100]), named):
        for u in (shuffled[100:], PLANT["valve"][100:], U[100:]):
            assert_allclose(sid.forecast(model, history, 9, u=u).mean, expected, atol=1e-12)
    # Inputs that start too early are read from where the history ends.
    assert_allclose(sid.forecast(model, PLANT[:100], 9, u=PLANT).mean, expected, atol=1e-12)
    assert_allclose(sid.simulate(model, shuffled), sid.simulate(bare, U), atol=1e-12)


def test_trials_are_matched_by_name_and_keep_their_own_times():
    data = sid.Data([OUTPUTS[:100], OUTPUTS[["flow", "level"]][200:]])
    assert_equal(data.y, [Y[:100], Y[200:]])
    train, test = data.split(0.5)
    model = sid.StateSpace(A=np.eye(2) / 2, C=np.eye(2), Q=np.eye(2))
    for coming, truth in zip(
        sid.forecast(model, train, 50).to_frame(), sid.to_frame(test.y, test), strict=True
    ):
        assert coming.index.equals(truth.index[:50])


def test_a_polars_forecast_is_a_polars_frame_on_local_days():
    first = datetime(2024, 1, 1)
    days = pl.datetime_range(first, first + timedelta(N - 1), "1d", time_zone="CET", eager=True)
    frame = pl.DataFrame({"day": days, "level": Y[:, 0], "flow": Y[:, 1]})
    ahead = sid.forecast(fitted(frame), frame[:80], 20)
    assert ahead.to_frame()["day"].to_list() == days[80:100].to_list()
    assert_equal(ahead.to_frame("std").drop("day").to_numpy(), ahead.std)


def test_one_row_of_history_takes_the_step_of_the_model():
    monthly = OUTPUTS.set_axis(dates("ME"))
    coming = sid.forecast(fitted(monthly), monthly[3:4], 9).to_frame()
    assert coming.index.equals(monthly.index[4:13])


def test_an_explicit_dt_chooses_the_unit_of_time():
    model = fitted(sid.Data(OUTPUTS, dt=1.0, time_unit="h"))
    assert (model.dt, model.labels.frequency_unit) == (1, "cycles per h")
    assert sid.forecast(model, OUTPUTS[:100], 9).to_frame().index.equals(HOURS[100:109])


def test_the_time_may_be_named_or_ignored():
    table = ROWS.assign(depth=np.arange(N) * 0.5, T=np.arange(N), t=Y[:, 0])
    data = sid.Data(table, time="depth")
    assert (data.dt, data.output_names) == (0.5, ("level", "flow", "T", "t"))
    assert_equal(sid.Data(OUTPUTS[::-1], time=False).y, Y[::-1])


def test_a_new_start_time_neither_recompiles_nor_spoils_a_batch():
    traces = []

    @jax.jit
    def passed_through(data):
        traces.append(None)
        return data

    halves = sid.Data(OUTPUTS).split(0.5)
    # A stale start time would be worse than none.
    assert [passed_through(half).timelines for half in halves] == [[None], [None]]
    assert len(traces) == 1
    models = jax.tree.map(lambda *x: np.stack(x), *map(fitted, halves))
    assert models.output_names == ("level", "flow")


def with_time(row, time):
    return OUTPUTS.set_axis(HOURS.delete(row).insert(row, time))


NAMED = sid.StateSpace(
    A=0.5, B=1, C=[[1], [2]], dt=3600, output_names=["level", "flow"], input_names=["valve"]
)
AUTUMN = dates("h", "2024-10-20", tz="Europe/Berlin").tz_localize(None)
TWO_RATES = np.cumsum(np.where(np.arange(N) < 200, 1.0, 1.2))
BAD = {
    r"'when'.*not sorted: row 8 \(2024-03-20 08:00\)": lambda: sid.Data(with_time(7, HOURS[-1])),
    "duplicate: row 7 .* repeats row 6": lambda: sid.Data(with_time(7, HOURS[6])),
    "duplicate.*daylight saving": lambda: sid.Data(OUTPUTS.set_axis(AUTUMN)),
    "irregular: row 7 ": lambda: sid.Data(with_time(7, HOURS[7] - pd.Timedelta("30min"))),
    "irregular.*resample": lambda: sid.Data(OUTPUTS.set_axis(RNG.exponential(size=N).cumsum())),
    "irregular.*1 to 1.2": lambda: sid.Data(OUTPUTS.set_axis(TWO_RATES)),
    "skips .* row 399.*trials": lambda: sid.Data(with_time(399, pd.Timestamp("2204-01-01"))),
    "Row 7 of y has no time": lambda: sid.Data(with_time(7, pd.NaT)),
    "Column 'site' of y holds text: 'north' in row 0": lambda: sid.Data(PLANT.assign(site="north")),
    "'b'.*'1,5' in row 1": lambda: sid.Data(pl.DataFrame({"a": [1, 2], "b": ["1", "1,5"]})),
    "'z'.*complex": lambda: sid.Data(PLANT.assign(z=1j)),
    r"row 1 \('Total'\)": lambda: sid.Data(pd.DataFrame({"d": ["2024-01-01", "Total"], "a": 1})),
    "day or the month": lambda: sid.Data(pd.Series(1, ["01/02/2024", "01/03/2024", "01/04/2024"])),
    "index and the columns 'end'": lambda: sid.Data(OUTPUTS.assign(end=HOURS)),
    "index of y holds 'Q1', which cannot": lambda: sid.Data(pd.Series(1, ["Q1", "Q2"])),
    "several levels": lambda: sid.Data(pd.concat([OUTPUTS, OUTPUTS], keys=[0, 1])),
    "'level' more than once": lambda: sid.Data(PLANT[["level", "level"]]),
    "Channel 'dead' of y": lambda: fitted(OUTPUTS.assign(dead=np.nan)),
    "sample 0 of channel 'hot'": lambda: sid.Data(OUTPUTS.assign(hot=np.inf)),
    r"y\[1\] is missing the channel 'valve'": lambda: sid.Data([PLANT, OUTPUTS]),
    "step of 3600.*7200": lambda: sid.Data([PLANT, PLANT[::2]]),
    "step of 3600 and u one of 7200": lambda: sid.Data(OUTPUTS, PLANT["valve"][::2]),
    "do not fall at the same times": lambda: sid.Data(OUTPUTS, PLANT["valve"].shift(freq="30min")),
    "with a time zone": lambda: sid.Data(OUTPUTS, PLANT["valve"].tz_localize("UTC")),
    "400 samples and u has 399": lambda: sid.Data(ROWS, pd.Series(U[1:, 0])),
    "time='clock' is not a column": lambda: sid.Data(ROWS, time="clock"),
    "1 names for 2 channels": lambda: sid.Data(Y, output_names=["level"]),
    "data is missing the channel 'flow'": lambda: sid.score(NAMED, PLANT.drop(columns="flow")),
    "u is missing the channel 'valve'": lambda: sid.simulate(NAMED, OUTPUTS),
    "sampled at dt=7200, but dt=3600": lambda: sid.score(NAMED, PLANT[::2]),
    "forecast starts at 2024-03-20 09": lambda: sid.forecast(NAMED, PLANT[:9], 3, u=PLANT[10:]),
    "step 2 of channel 'valve'": lambda: sid.simulate(NAMED, PLANT.drop(HOURS[2])),
    "data has 400 samples, gaps": lambda: sid.to_frame(Y[1:], OUTPUTS.drop(HOURS[2])),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_frame_names_the_column_or_the_row(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


def test_importing_loads_no_optional_library():
    optional = {"pandas", "polars", "matplotlib", "control"}
    code = f"import sys, jaxsysid; print({optional} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "set()"


@pytest.mark.parametrize("library", [pd, pl])
def test_coming_inputs_follow_the_history_in_a_table_without_times(library):
    model = sid.StateSpace(A=0.5, B=1, C=1, R=1, output_names="y", input_names="u")
    table = library.DataFrame({"y": Y[:, 0], "u": U[:, 0]})
    expected = sid.forecast(model, sid.Data(Y[:80, 0], U[:80]), 5, u=U[80:85]).mean
    for coming in (table, table[80:], library.DataFrame({"u": U[80:, 0]})):
        assert_allclose(sid.forecast(model, table[:80], 5, u=coming).mean, expected)


def test_a_history_that_has_lost_its_times_cannot_be_placed_among_the_inputs():
    model = sid.StateSpace(A=0.5, B=1, C=1, R=1, output_names="y", input_names="u")
    table = pd.DataFrame({"y": Y[:, 0], "u": U[:, 0]}, HOURS)
    history = jax.tree.map(np.copy, sid.Data(table[:80], input_names="u"))
    with pytest.raises(ValueError, match="lost its times"):
        sid.forecast(model, history, 5, u=table)
    expected = sid.forecast(model, table[:80], 5, u=table).mean
    assert_allclose(sid.forecast(model, history, 5, u=table[80:85]).mean, expected)


@pytest.mark.parametrize("library", [pd, pl])
def test_cca_takes_every_column_and_pairs_the_rows_as_they_stand(library):
    table = library.DataFrame({"a": Y[:, 0], "year": np.arange(N) + 1600.0})
    values = np.asarray(table)
    expected = sid.cca(values[:-1], values[1:], rank=2).correlations
    assert_allclose(sid.cca(table[:-1], table[1:], rank=2).correlations, expected)


def test_a_sampled_record_has_the_labels_of_its_model():
    model = sid.StateSpace(A=0.5, B=1, C=1, dt=0.1, output_names="level", time_unit="s")
    record = sid.datasets.sample(model, 50, u=sid.Data(Y, U))
    assert record.labels == model.labels
    assert_equal(record.u, U[:50])
