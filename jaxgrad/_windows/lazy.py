"""Arrays whose rows are made when they are read, so that a memmap is never copied.

Each step of storing a series (sorting, casting, filling, joining) is a `LazyArray` over the step
before. For data in memory it is then written out, once. Over a memmap it stays as it is.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxgrad._base.types import Shape
from jaxgrad._data.frames import Frame
from jaxgrad._data.tables import Table, VirtualTable, as_table, placeholder


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    shape: Shape
    dtype: np.dtype
    read: Callable[[np.ndarray, range], np.ndarray]
    """See `windows_in`. It reads windows, since a run of rows is far quicker than as many rows."""

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.shape[0]))
        return self.read(rows.ravel(), range(1)).reshape(rows.shape + self.shape[1:])


HostArray: TypeAlias = np.ndarray | LazyArray
StoredArray: TypeAlias = jax.Array | HostArray


def on_host(array: StoredArray) -> HostArray:
    return array if isinstance(array, LazyArray) else np.asarray(array)


def index_dtype(rows: int) -> np.dtype:
    return np.dtype(np.int32 if rows < 2**31 else np.int64)


def rows_at(starts: np.ndarray, offsets: range) -> np.ndarray:
    return starts[:, None] + np.arange(offsets.start, offsets.stop, offsets.step)


def windows_in(array: StoredArray, starts: np.ndarray, offsets: range) -> np.ndarray:
    """A copy of the rows at `offsets` from each start, which must all be of that start's series."""
    if isinstance(array, LazyArray):
        return array.read(starts, offsets)
    values = np.asarray(array)[offsets[0] :]
    count = max(len(values) - (offsets[-1] - offsets[0]), 0)
    row, *within = values.strides
    shape, strides = (count, len(offsets), *values.shape[1:]), (row, row * offsets.step, *within)
    view = as_strided(values, shape, strides, writeable=False)
    # `take` is several times as quick for single rows, but would first copy any other view.
    is_plain = view.flags.c_contiguous and view.flags.aligned
    return view.take(starts, axis=0) if is_plain else view[starts]


def joined(parts: Sequence[StoredArray], edges: np.ndarray, dtype: np.dtype) -> LazyArray:
    """Rows edges[i] to edges[i + 1] are the first rows of parts[i]."""
    read = functools.partial(_read_joined, list(map(on_host, parts)), edges, dtype)
    return LazyArray((int(edges[-1]), *parts[0].shape[1:]), dtype, read)


def _read_joined(
    parts: list[HostArray], edges: np.ndarray, dtype: np.dtype, starts: np.ndarray, offsets: range
) -> np.ndarray:
    windows = np.empty((len(starts), len(offsets), *parts[0].shape[1:]), dtype)
    order = np.argsort(starts, kind="stable")
    bounds = np.searchsorted(starts[order], edges)
    for i in np.flatnonzero(np.diff(bounds)):
        own = order[bounds[i] : bounds[i + 1]]
        windows[own] = windows_in(parts[i], starts[own] - edges[i], offsets)
    return windows


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MappedColumns(VirtualTable):
    """Some columns of a memmap, which NumPy would copy."""

    whole: Table
    names: Sequence[Hashable]

    def take(self, positions: np.ndarray | slice) -> np.ndarray:
        return self.picked(self.whole.take(positions))

    def picked(self, rows: np.ndarray) -> np.ndarray:
        if rows.dtype.names is None:
            return rows.take(np.array(self.names), axis=-1)
        return np.stack([rows[str(name)] for name in self.names], axis=rows.ndim)


def columns_table(name: str, frame: Frame, names: Sequence[Hashable]) -> Table:
    """`as_table` of some columns of a frame. Those of a memmap stay in their file."""
    whole = Table(name, frame.data)
    is_all = not frame.has_names and list(names) == frame.columns
    if is_all or not whole.is_streamed or np.ma.isMaskedArray(frame.data):
        return as_table(name, frame.select(names))
    first = as_table(name, Frame(name, frame.data[:1]).select(names))
    values = placeholder(len(frame), first.values.shape[1:], first.values.dtype)
    return _MappedColumns(
        name, values, first.columns, first.integer_columns, whole=whole, names=names
    )


def windows_of(table: Table, starts: np.ndarray, offsets: range) -> np.ndarray:
    """`windows_in` a table's rows as they were given."""
    if isinstance(table, _MappedColumns):
        return table.picked(windows_of(table.whole, starts, offsets))
    return windows_in(table.values, starts, offsets)
