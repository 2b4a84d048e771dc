"""Fills in unknown inputs, and marks which values are real.

No window may hold a value from after its last input. So a hole takes the value before it. Where
there is none, it takes its column's first, which `observed_in` hides from windows that end earlier.
"""

import numpy as np

from jaxgrad._base.types import Batch
from jaxgrad._windows.layout import SeriesLayout

UNFILLED, FILLED, PADDING, REAL = range(4)
"""A value's mark: unknown with no past, unknown with one, before its series' first row, known."""
LEAST_MARK = {"mask": UNFILLED, "ffill": FILLED, "skip": PADDING, "raise": PADDING}
"""What a window may read, by `on_nan`."""


def fill_forward(stored: np.ndarray, missing: np.ndarray, layout: SeriesLayout) -> None:
    """Fills each NaN from the last value in its column and series, and updates `missing`.

    Absent rows of integers hold that value already. Rows past a series' known end are not filled.
    """
    candidates = np.flatnonzero(missing)
    candidates = candidates[candidates < layout.ends[layout.series_of(candidates)]]
    missing[candidates] = False
    for column in _columns(stored):
        gaps = candidates[np.isnan(column[candidates])]
        before = _before_runs(gaps)
        has_past = before >= layout.edges[layout.series_of(gaps)]
        column[gaps[has_past]] = column[before[has_past]]
        missing[gaps[~has_past]] = True


def fill_and_mark(
    stored: np.ndarray, marks: np.ndarray, missing: np.ndarray, layout: SeriesLayout
) -> None:
    """Leaves no NaN in `stored`, and says in `marks`, of the same shape, what each value is."""
    marks[: len(missing)] = REAL
    rows = np.flatnonzero(missing)
    is_absent = False if layout.absent is None else layout.absent[rows]
    for column, mark in zip(_columns(stored), _columns(marks), strict=True):
        gaps = rows[np.isnan(column[rows]) | is_absent]
        series = layout.series_of(gaps)
        before, after = _before_runs(gaps), -_before_runs(-gaps[::-1])[::-1]
        has_past = before >= layout.edges[series]
        first = np.where(after < layout.edges[series + 1], column.take(after, mode="clip"), 0)
        column[gaps] = np.where(has_past, column[before], first)
        mark[gaps] = np.select(
            [has_past, gaps < layout.firsts[series]], [FILLED, PADDING], UNFILLED
        )


def observed_in(past: Batch, marks: Batch) -> dict[str, Batch]:
    """The entries of `x` for some windows. A column that has had no value yet is 0."""
    xp = past.__array_namespace__()
    return {"past": xp.where(marks[:, -1:] == UNFILLED, 0, past), "observed": marks == REAL}


def _columns(stored: np.ndarray) -> np.ndarray:
    """Views, to write to."""
    return stored.reshape(len(stored), -1).T


def _before_runs(rows: np.ndarray) -> np.ndarray:
    """For each of some rising rows, the nearest earlier row that is not among them."""
    opens_run = np.diff(rows, prepend=rows[:1] - 2) != 1
    return np.maximum.accumulate(np.where(opens_run, rows, rows[:1])) - 1
