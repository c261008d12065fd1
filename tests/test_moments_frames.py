"""Chunks as users hold them give the moments of the whole record, or a clear error."""

import functools
import io

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsysid as sid
from jaxsysid.datasets import random_system, sample

from . import reference

pytestmark = pytest.mark.slow

pd = pytest.importorskip("pandas")

Z = sample(random_system(2, 2), 200).y
TABLE = pd.DataFrame(Z, columns=["a", "b"])
TABLE["when"] = pd.date_range("2024-03-01", periods=200, freq="10min")
HOLED = TABLE.drop([2, 30, 59, 61, 62, *range(100, 140)])
moments = functools.partial(sid.moments, horizon=4)


def updated(chunks, **settings):
    first, *rest = chunks
    return functools.reduce(sid.Moments.update, rest, moments(first, **settings))


def cut(frame, size):
    return [frame[i : i + size] for i in range(0, len(frame), size)]


def assert_same(ours, whole, **settings):
    expected = moments(sid.Data(whole), **settings)
    assert ours.labels == expected.labels
    assert_allclose(ours.count, expected.count)
    assert_allclose(sid.fit_dmd(ours).A, sid.fit_dmd(expected).A, atol=1e-9)


@pytest.mark.parametrize("size", [1, 3, 10, 95])
def test_any_chunking_of_a_timed_frame_gives_the_whole(size):
    assert_same(updated(cut(HOLED, size)), HOLED)
    assert_same(updated(map(sid.Data, cut(HOLED, size))), HOLED)
    sparse = HOLED.drop([1, 4])  # Its first rows do not show the step.
    text = io.StringIO(sparse.to_csv(index=False))
    assert_same(moments(pd.read_csv(text, chunksize=size)), sparse)


def test_calendars_jitter_and_numeric_times_are_followed(rng):
    for times in (
        pd.date_range("2001-01-01", periods=200, freq="MS"),
        pd.date_range("2024-03-01", periods=200, freq="D", tz="Europe/Paris"),
        pd.Index(np.arange(200) / 4, name="t"),
    ):
        frame = TABLE[["a", "b"]].set_index(times).iloc[HOLED.index].reset_index(names="t")
        assert_same(updated([frame[:2], *cut(frame[2:], 1)]), frame)
    jittered = HOLED.assign(when=HOLED.when + pd.to_timedelta(rng.integers(-9, 9, 155), "s"))
    assert_same(updated(cut(jittered, 3)), jittered)


def test_an_outage_is_a_gap_that_costs_no_memory_and_fades_the_past():
    late = TABLE[100:].assign(when=TABLE.when[100:] + pd.Timedelta(days=60_000))
    assert_allclose(sid.fit_dmd(updated([TABLE[:100], late])).A, reference.dmd(cut(Z, 100))[0])
    assert_same(updated(cut(HOLED, 19), forgetting=0.99), HOLED, forgetting=0.99)


def test_a_gap_near_the_end_counts_no_pair_twice():
    y = np.r_[Z, [[np.nan, 0]], Z[:2]]
    assert_allclose(sid.fit_dmd(moments(y)).A, reference.dmd([Z, Z[:2]])[0])


def test_row_numbers_continue_row_by_row():
    chunks = [part.reset_index(drop=True) for part in cut(TABLE[["a", "b"]], 10)]
    assert_same(moments(iter(chunks)), TABLE[["a", "b"]])


def test_single_rows_are_matched_by_name_or_else_by_position():
    rows = [row for _, row in HOLED[50:70][["b", "when", "a"]].iterrows()]
    assert_same(updated([HOLED[:50], *rows]), HOLED[:70])
    assert_same(updated([Z[:198], list(Z[198]), Z[199]]), Z)
    assert_same(updated([TABLE[:50], Z[50:60], TABLE[70:]]), TABLE.drop(range(60, 70)))
    assert moments(iter(cut(Z[:, 0], 100))).count == 193


def test_times_survive_a_file_and_jit_without_recompiling(tmp_path):
    sid.save(tmp_path / "pass.npz", moments(HOLED[:95]))
    assert_same(sid.load(tmp_path / "pass.npz").update(HOLED[95:]), HOLED)

    traces = []
    through = jax.jit(lambda running: traces.append(1) or running)
    for stop in (50, 100):
        with pytest.raises(ValueError, match="already reached"):
            through(moments(TABLE[:stop])).update(TABLE[stop - 1 :])
    assert len(traces) == 1

    def step(running, chunk):
        return running.update(chunk), None

    carry = jax.eval_shape(lambda m: jax.lax.scan(step, m, Z[None])[0], moments(TABLE))
    assert carry.dt == 600


def test_merge_keeps_names_step_and_the_later_times():
    merged = moments(Z).merge(moments(TABLE[:100]))
    assert (merged.dt, merged.output_names) == (600, ("a", "b"))
    assert merged.update(TABLE[150:]).count == 193 + 93 + 43


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: moments(iter(Z)), r"row\[None\].*x\[:, None\]"),
        (lambda: moments(Z[0]), r"row\[None\]"),
        (lambda: moments(iter([(Z, Z)])), r"Data\(y, u\).*list"),
        (lambda: moments(TABLE).update(pd.Series({"a": 1.0, "c": 2.0})), "missing the channel 'b'"),
        (lambda: updated([TABLE[100:], TABLE[:100]]), "already reached"),
        (lambda: updated([TABLE[:100], TABLE[100::2]]), "one sampling rate"),
        (lambda: updated([TABLE[:5:2], TABLE[5:]]), "long enough"),
        (lambda: moments(sid.Data(Z, dt=2.0)).merge(moments(sid.Data(Z, dt=0.01))), "dt=0.01"),
        (lambda: moments(Z).merge(moments(Z, forgetting=0.99)), "same factor"),
    ],
)
def test_ambiguous_chunks_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_empty_file_is_refused(tmp_path):
    np.save(tmp_path / "z.npy", Z)
    with pytest.raises(ValueError, match="empty"):
        moments(np.load(tmp_path / "z.npy", mmap_mode="r")[:0])
