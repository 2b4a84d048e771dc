"""Rows whose payload is their starts in a resident series."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxgrad._data import checks
from jaxgrad._data.fields import Field, any_in_row, fields_of
from jaxgrad._data.geometry import WindowSource, rows_read
from jaxgrad._data.rows import Rows, by_channel
from jaxgrad._data.series import slabs
from jaxgrad._data.tables import Table
from jaxgrad._data.typed_table import TypedTable
from jaxgrad._data.windows import Windows, stored_windows


class WindowRows(Rows):
    source: WindowSource

    def __init__(self, windows: Windows) -> None:
        self._windows = stored = stored_windows(windows)
        self._starts = stored.starts
        self.total, self.source = len(windows), stored.source
        self.columns, self.target_columns = (each.columns for each in stored.notes)
        self.x_given = Field(windows.input_shape, self.source.series.dtype)
        self.y_shape = windows.target_shape
        self.y_is_integer = self.source.targets.dtype.kind == "i"

    def example(self, count: int) -> np.ndarray:
        rows = self._starts[self.positions(slice(count)), None] + self.source.geometry.input_offsets
        return np.asarray(self.source.series)[rows]

    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        yield np.array(dataclasses.astuple(self.source.geometry)), self._starts[:0]
        for part in slabs(len(self), 1):
            yield self._starts[:0], self._starts[self.positions(part)]
        stored = self._windows.layout.edges[-1]
        yield np.asarray(self.source.series)[:stored], np.asarray(self.source.targets)[:stored]

    def channels(self, *, targets: bool, name: str | None = None) -> Iterator[np.ndarray]:
        if self.subset is None:
            used = np.zeros(self._windows.layout.edges[-1], bool)
            for low, high in self._windows.own_rows.T:
                used[low:high] = True
        else:
            used = self._rows_read(targets)
        return (by_channel(values) for _, values in self._stored(used, targets))

    def _typed_tables(self) -> tuple[TypedTable, ...]:
        return (TypedTable(Table("starts", self._starts), Field((), self._starts.dtype)),)

    def _check_up_front(self) -> None:
        fields = *fields_of(self.x_field), self.y_field
        for notes, field in zip(self._windows.notes, fields, strict=True):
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
