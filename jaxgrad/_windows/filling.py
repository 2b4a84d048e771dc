"""Fills in unknown inputs, and marks which values are real.

No window may hold a value from after its last input. So a hole takes the value before it. Where
there is none, it takes its column's first, which `without_unseen` hides from windows that end
earlier.
"""

import functools
import math

import numpy as np

from jaxgrad._base.types import Batch
from jaxgrad._data.fields import any_in_row
from jaxgrad._data.indices import slabs
from jaxgrad._windows.layout import SeriesLayout
from jaxgrad._windows.lazy import HostArray, LazyArray, windows_in

FILLING = ("ffill", "mask")
"""The kinds of `on_nan` that fill inputs from the past."""
UNFILLED, FILLED, PADDING, REAL = range(4)
"""A value's mark: unknown with no past, unknown with one, before its series' first row, known."""
LEAST_MARK = {"mask": UNFILLED, "ffill": FILLED, "skip": PADDING, "raise": PADDING}
"""What a window may read, by `on_nan`."""

_SHORT_HOLE = 4
"""So many rows are looked back over. A note of every hole could be as large as the series."""


class Holes:
    """What it takes to fill any rows of a stored array, without reading all that come before.

    Absent rows of integers hold the value before them already.
    """

    def __init__(self, stored: HostArray, layout: SeriesLayout, *, has_nan: bool = True) -> None:
        """Without `has_nan`, only padding is unknown, and the array need not be read through."""
        self._stored, self._layout = stored, layout
        self._has_nan = has_nan and stored.dtype.kind == "f"
        self._total, self._width = int(layout.edges[-1]), math.prod(stored.shape[1:])
        shape = len(layout.ends), self._width
        # Of each series and column: the first known value, or 0, and its row.
        self._first_values = np.zeros(shape, stored.dtype)
        self._first_rows = np.full(shape, self._total)
        # The values that come before longer holes, in the order of their keys.
        keys, values = [np.array([-1])], [np.zeros(1, stored.dtype)]
        if self._has_nan:
            for part in slabs(self._total, self._width):
                slab = self._flat(stored[part.start : min(part.stop + _SHORT_HOLE, self._total)])
                is_nan = np.isnan(slab)
                self._note_firsts(part, slab, is_nan)
                is_last = ~is_nan[:-_SHORT_HOLE]
                for ahead in range(1, _SHORT_HOLE + 1):
                    is_last &= is_nan[ahead:][: len(is_last)]
                rows, columns = np.divmod(np.flatnonzero(is_last), self._width)
                keys.append(self._key(part.start + rows, columns))
                values.append(slab[rows, columns])
        else:
            self._first_values[:] = self._flat(stored[layout.firsts])
            self._first_rows[:] = layout.firsts[:, None]
        order = np.argsort(np.concatenate(keys))
        self._keys, self._values = np.concatenate(keys)[order], np.concatenate(values)[order]

    def filled_forward(self) -> LazyArray:
        """A NaN stays if it has no past, or lies past its series' known end."""
        read = functools.partial(self._fill, is_marked=False)
        return LazyArray((self._total, *self._stored.shape[1:]), self._stored.dtype, read)

    def filled_and_marked(self) -> tuple[LazyArray, LazyArray]:
        """The values with no NaN left, and a mark for each."""
        shape = self._total, *self._stored.shape[1:]
        filled = LazyArray(shape, self._stored.dtype, functools.partial(self._fill, is_marked=True))
        return filled, LazyArray(shape, np.dtype(np.int8), self._mark)

    def _fill(self, starts: np.ndarray, offsets: range, *, is_marked: bool) -> np.ndarray:
        windows, layout = windows_in(self._stored, starts, offsets), self._layout
        values = self._flat(windows)
        at = np.flatnonzero(np.isnan(values)) // self._width  # Far quicker than `any` by row.
        at = at[np.diff(at, prepend=-1) > 0]
        rows, series = self._located(at, starts, offsets)
        holes = np.stack([at, rows, series])
        if not is_marked:
            holes = holes[:, rows < layout.ends[series]]
        for back in range(1, _SHORT_HOLE + 1):
            at, rows, series = holes
            earlier = self._flat(self._stored[np.maximum(rows - back, layout.edges[series])])
            values[at] = found = np.where(np.isnan(values[at]), earlier, values[at])
            holes = holes[:, any_in_row(np.isnan(found))]

        hole, columns = np.nonzero(np.isnan(values[holes[0]]))
        at, rows, series = holes[:, hole]
        last = self._values[np.searchsorted(self._keys, self._key(rows, columns)) - 1]
        first = self._first_values[series, columns] if is_marked else np.nan
        values[at, columns] = np.where(rows > self._first_rows[series, columns], last, first)
        return values.reshape(windows.shape)

    def _mark(self, starts: np.ndarray, offsets: range) -> np.ndarray:
        layout, shape = self._layout, (len(starts), len(offsets), *self._stored.shape[1:])
        is_unknown = np.zeros((len(starts) * len(offsets), self._width), bool)
        if self._has_nan:
            is_unknown = np.isnan(self._flat(windows_in(self._stored, starts, offsets)))
        elif layout.absent is not None:
            is_unknown[windows_in(layout.absent, starts, offsets).ravel()] = True
        at, columns = np.divmod(np.flatnonzero(is_unknown), self._width)
        rows, series = self._located(at, starts, offsets)
        kinds = [rows > self._first_rows[series, columns], rows < layout.firsts[series]]
        marks = np.full(is_unknown.shape, REAL, np.int8)
        marks[at, columns] = np.select(kinds, [FILLED, PADDING], UNFILLED)
        return marks.reshape(shape)

    def _located(
        self, at: np.ndarray, starts: np.ndarray, offsets: range
    ) -> tuple[np.ndarray, np.ndarray]:
        """The stored rows and the series of some steps, which count through all the windows."""
        window, step = np.divmod(at, len(offsets))
        rows = starts[window] + offsets.start + step * offsets.step
        return rows, self._layout.series_of(starts[window])

    def _note_firsts(self, part: slice, slab: np.ndarray, is_nan: np.ndarray) -> None:
        low, last = self._layout.series_of(np.array([part.start, part.stop - 1]))
        rows, values = self._first_rows[low : last + 1], self._first_values[low : last + 1]
        if np.all(rows < self._total):
            return
        count = part.stop - part.start
        places = np.where(is_nan[:count], count, np.arange(count, dtype=np.int32)[:, None])
        openings = np.maximum(self._layout.edges[low : last + 1] - part.start, 0)
        first = np.minimum.reduceat(places, openings)
        is_new = (rows == self._total) & (first < count)
        rows[is_new] = part.start + first[is_new].astype(np.int64)
        values[is_new] = slab[first[is_new], np.nonzero(is_new)[1]]

    def _key(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return columns * self._total + rows

    def _flat(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, self._width)


def without_unseen(past: Batch, last_marks: Batch) -> Batch:
    """Some windows, with 0 in a column that has had no value by their last row."""
    return past.__array_namespace__().where(last_marks == UNFILLED, 0, past)


def has_value(stored: HostArray, layout: SeriesLayout, rows: np.ndarray) -> np.ndarray:
    """Whether any column is known in each of these rows of an array that has not been filled."""
    return any_in_row(~np.isnan(stored[rows])) & ~layout.is_absent(rows)
