"""Rows: a length and a gather, whether the data are arrays or windows.

Reading takes two steps. On the host, `read` turns positions into payload. Inside a program,
`source.gather` turns payload into `x` and `y`. For arrays the payload are the rows themselves, so
only a block of them is ever on the device. For windows they are starts in the resident series.
"""

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxgrad._data.geometry import rows_read
from jaxgrad._data.indices import as_positions, spread_over
from jaxgrad._data.series import slabs
from jaxgrad._data.tables import Table, as_table
from jaxgrad._data.windows import Windows
from jaxgrad._types import ArrayData, PyTree, Subset

Inputs = ArrayData | Windows
"""What users pass as `x`. A `Windows` holds its targets too."""


@dataclasses.dataclass(frozen=True)
class Field:
    """The form in which a program takes one row of `x` or `y`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_invalid: Callable[[np.ndarray], np.ndarray] | None = dataclasses.field(
        default=None, compare=False
    )
    """Marks the values, or whole rows, that are finite and yet not allowed."""
    expected: str = dataclasses.field(default="", compare=False)

    def conform(self, batch: jax.Array) -> jax.Array:
        return batch.reshape(len(batch), *self.shape).astype(self.dtype)


class Rows(abc.ABC):
    """Examples to work on: all of the data, or a subset in its order."""

    total: int
    """The rows in the whole of the data. Every position counts among these."""
    x_shape: tuple[int, ...]
    y_shape: tuple[int, ...] | None
    x_is_integer: bool
    y_is_integer: bool
    columns: tuple[str, ...] | None
    source: Any
    """A pytree whose `gather(payload)` gives a batch of `x` and of `y`."""
    subset: np.ndarray | None = None
    x_field: Field
    y_field: Field | None

    def __len__(self) -> int:
        return self.total if self.subset is None else len(self.subset)

    def positions(self, at: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Where the rows numbered `at` lie in the whole of the data."""
        if self.subset is not None:
            return self.subset[at]
        return np.arange(*at.indices(self.total)) if isinstance(at, slice) else at

    def at(self, positions: np.ndarray | None) -> Self:
        """The same data with another subset."""
        rows = copy.copy(self)
        rows.subset = positions
        return rows

    def typed(self, x: Field, y: Field | None = None) -> Self:
        """The rows ready to be read in this form. Without `y`, targets are not read."""
        rows = copy.copy(self)
        rows.x_field, rows.y_field = x, y
        rows._check_up_front()
        return rows

    @abc.abstractmethod
    def contents(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Pairs of slabs that together determine `x` and `y`. Reading them checks every row."""

    @abc.abstractmethod
    def read(self, positions: np.ndarray) -> Any:
        """The payload for these rows: a pytree of NumPy arrays with a row for each."""

    @abc.abstractmethod
    def channels(self, *, targets: bool) -> Iterator[np.ndarray]:
        """The values behind `x` or `y`, each once, in slabs of shape (values, channels)."""

    @abc.abstractmethod
    def _check_up_front(self) -> None: ...


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _NoSource:
    def gather(self, payload: PyTree) -> Any:
        return payload


class ArrayRows(Rows):
    def __init__(self, x: Table, y: Table | None = None) -> None:
        if y is not None and len(x) != len(y):
            raise ValueError(f"{x.name} has {len(x)} rows, but {y.name} has {len(y)}.")
        self._x, self._y = x, y
        self.total, self.columns, self.source = len(x), x.columns, _NoSource()
        self.x_shape, self.x_is_integer = x.values.shape[1:], x.is_integer
        self.y_shape = None if y is None else y.values.shape[1:]
        self.y_is_integer = y is not None and y.is_integer

    def read(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        x = _read(self._x, positions, self.x_field)
        if self._y is None or self.y_field is None:
            return x, None
        return x, _read(self._y, positions, self.y_field)

    def contents(self) -> Iterator[Any]:
        for part in slabs(len(self), self._x.values[:1].size):
            yield self.read(self.positions(part))

    def channels(self, *, targets: bool) -> Iterator[np.ndarray]:
        table = self._y if targets else self._x
        assert table is not None
        field = Field(table.values.shape[1:], np.dtype(np.float64))
        for part in slabs(len(self), table.values[:1].size):
            yield _by_channel(_read(table, self.positions(part), field))

    def _check_up_front(self) -> None:
        for table, field in ((self._x, self.x_field), (self._y, self.y_field)):
            if table is not None and field is not None and field.dtype.kind == "f":
                sample = spread_over(len(self), min(512, 2 + 2**15 // (1 + table.values[:1].size)))
                table.warn_if_flattened(self.positions(sample), field.dtype)


class WindowRows(Rows):
    def __init__(self, windows: Windows) -> None:
        windows._require_some()
        self._windows, self._starts = windows, windows._stored_starts()
        self.total, self.columns, self.source = len(windows), windows._columns, windows._source
        self.x_shape, self.y_shape = windows.input_shape, windows.target_shape
        self.x_is_integer = self.source.series.dtype.kind == "i"
        self.y_is_integer = self.source.targets.dtype.kind == "i"

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self._starts[positions]

    def contents(self) -> Iterator[Any]:
        yield np.array(dataclasses.astuple(self.source.geometry)), self._starts[:0]
        for part in slabs(len(self), 1):
            yield self._starts[:0], self.read(self.positions(part))
        stored = self._windows._layout.edges[-1]
        yield np.asarray(self.source.series)[:stored], np.asarray(self.source.targets)[:stored]

    def channels(self, *, targets: bool) -> Iterator[np.ndarray]:
        if self.subset is None:
            used = np.zeros(self._windows._layout.edges[-1], bool)
            for low, high in self._windows._own.T:
                used[low:high] = True
        else:
            used = self._rows_read(targets)
        return (_by_channel(values) for _, values in self._stored(used, targets))

    def _check_up_front(self) -> None:
        field = self.y_field
        if field is None or field.is_invalid is None:
            return
        for rows, values in self._stored(self._rows_read(True), True):
            bad = field.is_invalid(values).reshape(len(rows), -1).any(axis=1)
            if bad.any():
                row = self._windows._layout.given(rows[bad])[0]
                raise ValueError(f"targets has {values[bad][0]} at row {row}. {field.expected}")

    def _rows_read(self, targets: bool) -> np.ndarray:
        geometry = self.source.geometry
        starts = self._starts if self.subset is None else self._starts[self.subset]
        offsets = geometry.target_offsets if targets else geometry.input_offsets
        return rows_read(self._windows._layout.edges[-1], starts, offsets)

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
        targets = None if y is None else as_table(name.removesuffix("x") + "y", y)
        rows = ArrayRows(as_table(name, x), targets)
    return rows if subset is None else rows.at(as_positions("subset", subset, rows.total))


def _read(table: Table, positions: np.ndarray, field: Field) -> np.ndarray:
    raw = table.take(positions)
    with np.errstate(over="ignore", invalid="ignore"):
        values = raw.astype(field.dtype, copy=False)
    finite = np.isfinite(raw if field.dtype.kind == "i" else values)
    if not finite.all():
        advice = "Fill it in, or leave the row out with subset=."
        table.refuse(positions, ~finite, f"Values must be finite in {field.dtype}. {advice}")
    if field.is_invalid is not None and len(positions):
        table.refuse(positions, field.is_invalid(raw), field.expected)
    if field.dtype.kind == "i" and not np.can_cast(raw.dtype, field.dtype):
        table.refuse(positions, values != raw, f"Values must be whole and fit in {field.dtype}.")
    return values.reshape(len(positions), *field.shape)


def _by_channel(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
