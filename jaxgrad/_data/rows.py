"""Rows: a length and a gather, whether the data are arrays or windows.

Reading takes two steps. First, positions are looked up in the rows' tables, which gives a
payload. Then, inside a program, `source.gather` turns the payload into `x` and `y`. For arrays
the payload is the rows themselves. For windows it is their starts in the resident series.
"""

import abc
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

import jax
import numpy as np

from jaxgrad._data import checks
from jaxgrad._data.columns import Columns
from jaxgrad._data.fields import Field, any_in_row
from jaxgrad._data.geometry import WindowSource, rows_read
from jaxgrad._data.indices import as_positions, spread_over
from jaxgrad._data.resident import as_table_in_place
from jaxgrad._data.rounding import flattened_column
from jaxgrad._data.series import slabs
from jaxgrad._data.tables import Table
from jaxgrad._data.typed_table import TypedTable
from jaxgrad._data.windows import Windows, stored_windows
from jaxgrad._types import Array, ArrayData, Subset

Inputs = ArrayData | Windows
"""What users pass as `x`. A `Windows` holds its targets too."""

Payload = tuple[Array, ...]
"""An array from each of the rows' tables, with the same leading axes."""


class Source(Protocol):
    """What a program holds besides the payload. It is a pytree."""

    def gather(self, *payload: Any) -> tuple[jax.Array, jax.Array | None]:
        """A batch of `x` and of `y`."""


class Rows(abc.ABC):
    """Examples to work on: all of the data, or a subset in its order."""

    total: int
    """The rows in the whole of the data. Every position counts among these."""
    x_shape: tuple[int, ...]
    y_shape: tuple[int, ...] | None
    x_is_integer: bool
    y_is_integer: bool
    columns: Columns
    target_columns: Columns
    source: Source
    subset: np.ndarray | None = None
    x_field: Field
    y_field: Field | None
    tables: tuple[TypedTable, ...]
    """What the payload is read from. The last three are set by `typed`."""

    def __len__(self) -> int:
        return self.total if self.subset is None else len(self.subset)

    def positions(self, at: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Where the rows numbered `at` lie in the whole of the data."""
        if self.subset is not None:
            return self.subset[at]
        return np.arange(*at.indices(self.total)) if isinstance(at, slice) else at

    def slice_or_positions(self, part: slice) -> np.ndarray | slice:
        """`positions`, but still a slice without a subset, so that tables need not be gathered."""
        return part if self.subset is None else self.subset[part]

    def at(self, positions: np.ndarray | None) -> Self:
        """The same data with another subset."""
        rows = copy.copy(self)
        rows.subset = positions
        return rows

    def typed(self, x: Field, y: Field | None = None) -> Self:
        """The rows ready to be read in this form. Without `y`, targets are not read."""
        rows = copy.copy(self)
        rows.x_field, rows.y_field = x, y
        rows.tables = rows._typed_tables()
        rows._check_up_front()
        return rows

    def with_tables(self, tables: Sequence[TypedTable], *, keep_positions: bool = False) -> Self:
        """Rows whose payload comes from other tables, which by default hold just these rows."""
        rows = copy.copy(self)
        rows.tables = tuple(tables)
        if not keep_positions:
            rows.total, rows.subset = len(self), None
        return rows

    def read(self, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """The payload of some rows, checked and on the host."""
        return tuple(each.read(positions) for each in self.tables)

    @abc.abstractmethod
    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Pairs of slabs that together determine `x` and `y`. Checkpoints hold their digest."""

    @abc.abstractmethod
    def channels(self, *, targets: bool) -> Iterator[np.ndarray]:
        """The values behind `x` or `y`, each once, in slabs of shape (values, channels)."""

    @abc.abstractmethod
    def _typed_tables(self) -> tuple[TypedTable, ...]: ...

    @abc.abstractmethod
    def _check_up_front(self) -> None: ...


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _NoSource:
    def gather(
        self, x: jax.Array, y: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        return x, y


class ArrayRows(Rows):
    def __init__(self, x: Table, y: Table | None = None) -> None:
        if y is not None and len(x) != len(y):
            raise ValueError(f"{x.name} has {len(x)} rows, but {y.name} has {len(y)}.")
        self._x, self._y = x, y
        self.total, self.columns, self.source = len(x), x.columns, _NoSource()
        self.x_shape, self.x_is_integer = x.values.shape[1:], x.is_integer
        self.y_shape = None if y is None else y.values.shape[1:]
        self.target_columns = None if y is None else y.columns
        self.y_is_integer = y is not None and y.is_integer

    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        for part in slabs(len(self), self._x.row_size):
            yield tuple(each.read(self.positions(part), check=False) for each in self.tables)

    def channels(self, *, targets: bool) -> Iterator[np.ndarray]:
        table = self._y if targets else self._x
        assert table is not None
        exact = TypedTable(table, Field(table.values.shape[1:], np.dtype(np.float64)))
        for part in slabs(len(self), table.row_size):
            yield _by_channel(exact.read(self.positions(part)))

    def _typed_tables(self) -> tuple[TypedTable, ...]:
        x = TypedTable(self._x, self.x_field)
        if self._y is None or self.y_field is None:
            return (x,)
        return x, TypedTable(self._y, self.y_field)

    def _check_up_front(self) -> None:
        for table, field in self.tables:
            if field.dtype.kind == "f":
                sample = spread_over(len(self), min(512, 2 + 2**15 // (1 + table.row_size)))
                table.warn_once(
                    "cast", flattened_column(table, self.positions(sample), field.dtype)
                )


class WindowRows(Rows):
    source: WindowSource

    def __init__(self, windows: Windows) -> None:
        self._windows = stored = stored_windows(windows)
        self._starts = stored.starts
        self.total, self.source = len(windows), stored.source
        self.columns, self.target_columns = (each.columns for each in stored.notes)
        self.x_shape, self.y_shape = windows.input_shape, windows.target_shape
        self.x_is_integer = self.source.series.dtype.kind == "i"
        self.y_is_integer = self.source.targets.dtype.kind == "i"

    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        yield np.array(dataclasses.astuple(self.source.geometry)), self._starts[:0]
        for part in slabs(len(self), 1):
            yield self._starts[:0], self._starts[self.positions(part)]
        stored = self._windows.layout.edges[-1]
        yield np.asarray(self.source.series)[:stored], np.asarray(self.source.targets)[:stored]

    def channels(self, *, targets: bool) -> Iterator[np.ndarray]:
        if self.subset is None:
            used = np.zeros(self._windows.layout.edges[-1], bool)
            for low, high in self._windows.own_rows.T:
                used[low:high] = True
        else:
            used = self._rows_read(targets)
        return (_by_channel(values) for _, values in self._stored(used, targets))

    def _typed_tables(self) -> tuple[TypedTable, ...]:
        return (TypedTable(Table("starts", self._starts), Field((), self._starts.dtype)),)

    def _check_up_front(self) -> None:
        for notes, field in zip(self._windows.notes, (self.x_field, self.y_field), strict=True):
            if field is not None and field.dtype == np.float32 and notes.lost_in_float32:
                checks.warn(notes.lost_in_float32)
                break  # A series that is its own target would say the same again.
        constraint = self.y_field.constraint if self.y_field else None
        if constraint is None:
            return
        for rows, values in self._stored(self._rows_read(True), True):
            bad = any_in_row(constraint.violations(values))
            if bad.any():
                row = self._windows.layout.given(rows[bad])[0]
                raise ValueError(f"targets has {values[bad][0]} at row {row}. {constraint.message}")

    def _rows_read(self, targets: bool) -> np.ndarray:
        geometry = self.source.geometry
        starts = self._starts if self.subset is None else self._starts[self.subset]
        offsets = geometry.target_offsets if targets else geometry.input_offsets
        return rows_read(self._windows.layout.edges[-1], starts, offsets)

    def _stored(self, used: np.ndarray, targets: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        stored = np.asarray(self.source.targets if targets else self.source.series)
        for part in slabs(len(used), stored[0].size):
            rows = part.start + np.flatnonzero(used[part])
            if len(rows):
                yield rows, stored[rows]


def as_rows(
    x: Inputs | Rows, y: ArrayData | None = None, subset: Subset | None = None, *, name: str = "x"
) -> Rows:
    """The one way in for data. `name` is what the caller's errors call `x`."""
    rows: Rows
    if isinstance(x, Rows):
        rows = x
    elif isinstance(x, Windows):
        if y is not None:
            raise TypeError("A Windows holds its own targets, so leave y out, or pass validation=.")
        rows = WindowRows(x)
    else:
        targets = None if y is None else as_table_in_place(name.removesuffix("x") + "y", y)
        rows = ArrayRows(as_table_in_place(name, x), targets)
    return rows if subset is None else rows.at(as_positions("subset", subset, rows.total))


def _by_channel(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
