import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, assert_same_model, compiles, mlp, slow_except


def sliced(series, targets, groups, *, length, horizon, gap, stride, dilation, on_nan):
    """The definition, in plain slices. `at` is the targets' place within their series."""
    found = []
    for group in dict.fromkeys(groups):
        rows = np.flatnonzero(groups == group)
        own = pd.DataFrame(series[rows]).ffill().to_numpy() if on_nan == "ffill" else series[rows]
        for s in range(0, len(rows), stride):
            last = s + (length - 1) * dilation
            at = np.arange(len(rows))[last + 1 + gap :][:horizon] if horizon else np.array([last])
            if last >= len(rows) or len(at) < horizon:
                continue
            target_rows = rows[at] if horizon else rows[last]
            x, y = own[s : last + 1 : dilation], targets[target_rows]
            if not (np.isnan(x).any() or np.isnan(y).any()):
                found.append(
                    {
                        "x": x,
                        "y": y,
                        "start": rows[s],
                        "rows": target_rows,
                        "at": at,
                        "of": len(rows),
                    }
                )
    return found


def assert_holds(windows, expected):
    assert len(windows) == len(expected)
    assert windows.starts.tolist() == [each["start"] for each in expected]
    assert windows.target_rows.tolist() == [each["rows"].tolist() for each in expected]
    if expected:
        x, y = windows.batch(np.resize(np.arange(len(windows)), 128))
        np.testing.assert_array_equal(x[: len(expected)], [each["x"] for each in expected])
        np.testing.assert_array_equal(y[: len(expected)], [each["y"] for each in expected])


@pytest.mark.parametrize("seed", slow_except(range(6), range(60)))
def test_windows_and_splits_equal_plain_slicing(seed):
    rng = np.random.default_rng(seed)
    n, horizon = int(rng.integers(30, 120)), int(rng.integers(0, 4))
    options = {
        "length": int(rng.integers(1, 6)),
        "horizon": horizon,
        "gap": int(rng.integers(0, 3)) if horizon else 0,
        "stride": int(rng.integers(1, 4)),
        "dilation": int(rng.integers(1, 4)),
        "on_nan": ["raise", "skip", "ffill"][seed % 3],
    }
    series = rng.normal(size=(n, 2)).astype(np.float32)
    own_targets = horizon == 0 or seed % 2
    targets = rng.normal(size=n).astype(np.float32) if own_targets else series
    if options["on_nan"] != "raise":
        series[rng.random(series.shape) < 0.08] = np.nan
        targets[rng.random(targets.shape) < 0.03] = np.nan
    groups = rng.choice(["b", "c", "a"][: rng.integers(1, 4)], n)
    groups = np.sort(groups) if seed % 4 == 0 else groups
    original = series.copy()

    windows = jg.Windows(series, targets if own_targets else None, groups=groups, **options)
    expected = sliced(series, targets, groups, **options)
    assert_holds(windows, expected)
    np.testing.assert_array_equal(series, original)

    def part_of(each, cuts):
        rows = [cut if cut > 1 else int(cut * each["of"]) for cut in cuts]
        first, last = np.searchsorted(rows, each["at"][[0, -1]], side="right")
        return first if first == last else None

    for cuts in ((4, 9), (0.5, 0.75)):
        for i, part in enumerate(windows.split(*cuts)):
            assert_holds(part, [each for each in expected if part_of(each, cuts) == i])


@pytest.mark.parametrize(
    ("rows", "options", "count"),
    [
        (10, {"length": 3, "horizon": 2}, 6),
        (99, {"length": 50, "dilation": 2, "horizon": 0}, 1),
        (100, {"length": 9, "stride": 3, "horizon": 0}, 31),
    ],
)
def test_known_counts(rows, options, count):
    assert len(jg.Windows(np.zeros(rows), np.zeros(rows), **options)) == count


def test_the_published_split_has_its_counts():
    parts = jg.Windows(np.zeros(17420), length=336, horizon=96).split(8640, 11520, 14400)
    assert [len(part) for part in parts[:3]] == [8209, 2785, 2785]


def test_fractions_are_not_rounded_down_by_floating_point():
    first, _ = jg.Windows(np.zeros(100), length=1, horizon=1).split(0.29)
    assert first.target_rows.max() == 28


def test_batch_under_jit_and_out_of_range():
    windows = jg.Windows(np.arange(10.0), length=3, horizon=2)
    x, y = jax.jit(lambda w, i: w.batch(i % 100 + len(w) - 6))(windows, jnp.array([5, 6, -1]))
    assert x[0].tolist() == [5, 6, 7] and y[0].tolist() == [8, 9]
    assert np.isnan(x[1:]).all() and np.isnan(y[1:]).all()
    assert np.isnan(jax.jit(windows.batch)(-1)[0]).all()
    assert jax.jit(lambda i: windows.batch([i, i + 1]))(2)[0][:, 0].tolist() == [2, 3]
    for index in (6, -1):
        with pytest.raises(ValueError, match=f"index {index}, but there are 6"):
            windows.batch([index])


def test_latest_ends_at_each_final_row():
    frame = pd.DataFrame({"id": list("babababa"), "v": np.arange(8.0)})
    windows = jg.Windows(frame, length=2, dilation=2, horizon=9, stride=5, groups="id")
    assert len(windows) == 0
    assert windows.latest()[..., 0].tolist() == [[2, 6], [3, 7]]
    with pytest.raises(ValueError, match="needs 5 rows, but series 0 has 4"):
        jg.Windows(frame, length=5, horizon=1, groups="id").latest()
    series = [1, 2, 3, np.nan]
    assert jg.Windows(series, length=2, horizon=1, on_nan="ffill").latest().tolist() == [[3, 3]]
    with pytest.raises(ValueError, match="NaN at row 3"):
        jg.Windows(series, length=2, horizon=1, on_nan="skip").latest()


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_targets_may_name_columns(library):
    frame = pytest.importorskip(library).DataFrame({"a": np.arange(6.0), "b": -np.arange(6.0)})
    assert jg.Windows(frame, "b", length=2, horizon=1).batch([1])[1].tolist() == [[-3]]
    with pytest.warns(UserWarning, match="column 'b' of the inputs is that label"):
        labelled = jg.Windows(frame, ["b", "a"], length=2, horizon=0)
    assert labelled.batch([1])[1].tolist() == [[-2, 2]]
    with pytest.raises(ValueError, match="'c', but the series has the columns 'a', 'b'"):
        jg.Windows(frame, "c", length=2, horizon=1)


def test_a_time_index_must_rise_within_each_series():
    frame = pd.DataFrame({"v": np.arange(4.0)}, pd.to_datetime(["2020-01-01", "2020-01-02"] * 2))
    with pytest.raises(ValueError, match="does not rise at row 2"):
        jg.Windows(frame, length=1, horizon=1)
    assert len(jg.Windows(frame, length=1, horizon=1, groups=[0, 0, 1, 1])) == 2


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        ([[0, 1], [0, np.nan], [0, 1]], {}, "NaN at row 1, column 1.*on_nan"),
        ([0, np.inf, 0], {"on_nan": "skip"}, "infinity at row 1"),
        ([0, 1, 2], {"horizon": 0}, "needs targets"),
        ([0, 1, 2], {"horizon": 0, "targets": [0, 1, 2], "gap": 1}, "no gap"),
        ([0, 1, 2], {"targets": [0, 1]}, "3 rows, but targets has 2"),
        ([0, 1, 2], {"length": 0}, "length must be at least 1"),
        ([0, 1, 2], {"groups": [0, np.nan, 1]}, "missing ids"),
        ([0, 1, 2], {"on_nan": "drop"}, "on_nan must be one of"),
    ],
)
def test_bad_windows(series, options, message):
    with pytest.raises(ValueError, match=message):
        jg.Windows(series, **{"length": 2, "horizon": 1} | options)


@pytest.mark.parametrize("cuts", [(), (0.6, 0.2), (0.5, 8), (11,), (1.5,), (-1,)])
def test_bad_cuts(cuts):
    with pytest.raises(ValueError, match=r"[Cc]ut"):
        jg.Windows(np.zeros(10), length=2, horizon=1).split(*cuts)


def test_using_no_windows_says_how_many_rows_are_needed():
    windows = jg.Windows(np.zeros(10), length=8, horizon=3, gap=1)
    for use in (
        lambda: jg.predict(mlp(8, 3), windows),
        lambda: jg.fit(mlp(8, 3), windows, epochs=1),
    ):
        with pytest.raises(ValueError, match="needs 12 rows in a series, and the longest has 10"):
            use()


def test_every_function_takes_windows_as_it_takes_their_arrays():
    windows = jg.Windows(np.random.default_rng(0).normal(size=(90, 2)), length=4, horizon=2)
    x, y = windows.batch(np.arange(len(windows)))
    a, b = (mlp(windows.input_shape, windows.target_shape, batch_norm=False) for _ in "ab")
    jg.fit(a, windows, epochs=2, batch_size=16, subset=np.arange(50))
    jg.fit(b, x, y, epochs=2, batch_size=16, subset=np.arange(50))
    assert_same_model(a, b, atol=1e-6)
    assert_close(jg.predict(a, windows), jg.predict(a, x))
    assert_close(jg.grad_norms(a, windows).norm, jg.grad_norms(a, x, y).norm)
    assert_close(jg.grads(a, windows)["head.kernel"], jg.grads(a, x, y)["head.kernel"])
    assert jg.select(a, windows, 5).tolist() == jg.select(a, x, 5).tolist()
    for chunk_size in (None, 7):
        assert_close(jg.losses(a, windows, chunk_size=chunk_size), jg.losses(a, x, y))

    with compiles() as seen:
        longer = jg.Windows(np.zeros((999, 2)), length=4, horizon=2)
        jg.fit(a, longer.split(0.5)[1], epochs=1, batch_size=16)
    assert not seen


def test_labels_of_windows_are_checked_where_they_are_read():
    labels = np.array([np.nan, np.nan, 0, 1, 2, 1])
    windows = jg.Windows(np.arange(6), labels, length=3, horizon=0)
    assert jg.losses(mlp(3, 3), windows, loss="cross_entropy").shape == (4,)
    with pytest.raises(ValueError, match=r"targets has 2\.0 at row 4"):
        jg.losses(mlp(3, 2), windows, loss="cross_entropy")
    with pytest.raises(TypeError, match="leave y out"):
        jg.losses(mlp(3, 3), windows, labels)
