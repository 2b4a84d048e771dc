"""Random series with holes, as arrays and as memmaps, and their windows by plain slicing."""

import itertools

import jax
import numpy as np
import pandas as pd

_NUMBERS = itertools.count()


def mapped(folder, array):
    path = folder / f"{next(_NUMBERS)}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def options_for(rng, on_nan):
    length = int(rng.integers(2, 7))
    return {
        "length": length,
        "horizon": int(rng.integers(1, 4)),
        "gap": int(rng.integers(0, 2)),
        "stride": int(rng.integers(1, 3)),
        "dilation": int(rng.integers(1, 3)),
        "on_nan": on_nan,
        "min_length": int(rng.integers(1, length)) if rng.random() < 0.5 else None,
    }


def recording(rng, on_nan):
    """Three columns, with single holes, a late start and an outage."""
    series = rng.integers(1, 99, (rng.integers(90, 120), 3)).astype(np.float32)
    if on_nan != "raise":
        series[:-25][rng.random((len(series) - 25, 3)) < 0.04] = np.nan
        series[: rng.integers(0, 9), rng.integers(3)] = np.nan
        series[40 : rng.integers(40, 60), rng.integers(3) :] = np.nan
    return series


def sliced(series, *, length, horizon, gap, stride, dilation, on_nan, min_length):
    """The windows of one series that forecast its first column, with the rows of their targets."""
    frame, reach = pd.DataFrame(series), (length - 1) * dilation
    found = []
    for last in range(reach % stride, len(series) - gap - horizon, stride):
        rows, ahead = (
            np.arange(last - reach, last + 1, dilation),
            last + 1 + gap + np.arange(horizon),
        )
        seen, y, inside = frame.loc[:last], series[ahead, 0], rows[rows >= 0]
        observed = seen.reindex(rows).notna().to_numpy()
        if on_nan == "mask":
            is_kept = observed.any() and not np.isnan(y).all()
        else:
            usable = (seen.ffill() if on_nan == "ffill" else seen).loc[inside]
            is_kept = usable.notna().all(axis=None) and not np.isnan(y).any()
        if is_kept and len(inside) >= (min_length or length):
            x = seen.ffill().bfill().fillna(0).loc[rows.clip(0)].to_numpy()
            has_marks = on_nan == "mask" or min_length
            found.append(({"past": x, "observed": observed} if has_marks else x, y, ahead))
    return found


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_holds(windows, expected):
    assert len(windows) == len(expected)
    if expected:
        x, y, rows = jax.tree.map(lambda *each: np.stack(each), *expected)
        assert_same(windows[np.arange(len(windows))], (x, y))
        np.testing.assert_array_equal(windows.target_rows, rows)
