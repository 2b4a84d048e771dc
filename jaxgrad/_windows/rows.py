"""Rows whose payload is their starts in a resident series."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.fields import Field, Fields, any_in_row, fields_of
from jaxgrad._data.indices import in_ranges, slabs
from jaxgrad._data.rows import Rows, by_channel, joined_columns
from jaxgrad._data.tables import Table, TypedTable
from jaxgrad._windows.storage import WindowSource, rows_read
from jaxgrad._windows.windows import Windows, stored_windows


class WindowRows(Rows):
    source: WindowSource
    target_channels: tuple[int, ...] | None
    """The channel of `x`, or of `x["past"]`, that holds each target column, if all are there."""

    def __init__(self, windows: Windows) -> None:
        self._windows = stored = stored_windows(windows)
        self._starts, facts = stored.starts, stored.facts
        self.total, self.source = len(windows), stored.source
        fields = {
            name: Field(shape, self.source.array(name).dtype)
            for name, shape in self.source.input_shapes.items()
        }
        columns = {name: notes.columns for name, notes in facts.input_notes}
        if len(fields) == 1:
            self.x_given, self.columns = fields["past"], columns["past"]
        else:
            self.x_given, self.columns = Fields.of(fields), joined_columns(columns)
        self.target_columns = facts.target_notes.columns
        self.target_channels = facts.target_channels
        self.y_shape = windows.target_shape if facts.has_targets else None
        self.y_is_integer = facts.has_targets and self.source.targets.dtype.kind == "i"

    def example(self, count: int) -> np.ndarray | dict[str, np.ndarray]:
        return self.source.inputs_on_host(self._starts[self.positions(slice(count))])

    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        yield np.array(dataclasses.astuple(self.source.geometry)), self._starts[:0]
        for part in slabs(len(self), 1):
            yield self._starts[:0], self._starts[self.positions(part)]
        source, stored = self.source, self._windows.layout.edges[-1]
        by_row = jax.tree.leaves((source.series, source.targets, source.future))
        by_series = jax.tree.leaves((source.static, source.edges))
        yield *(np.asarray(each)[:stored] for each in by_row), *map(np.asarray, by_series)

    def channels(self, *, targets: bool, name: str | None = None) -> Iterator[np.ndarray]:
        name = "targets" if targets else name or "past"
        low, high = self._windows.own_rows
        if self.subset is not None:
            used = self._rows_read(name)
        elif name == "static":
            used = low < high
        else:
            used = in_ranges(self._windows.layout.edges[-1], low, high)
        return (by_channel(values) for _, values in self._stored(used, name))

    def past_by_series(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In slabs, the rows that the windows hold, each with the rising number of its series."""
        for rows, values in self._stored(self._rows_read("past"), "past"):
            flat, series = by_channel(values), self._windows.layout.series_of(rows)
            yield np.repeat(series, len(flat) // len(rows)), flat

    @property
    def series_count(self) -> int:
        return len(self._windows.layout.ends)

    def _typed_tables(self) -> tuple[TypedTable, ...]:
        return (TypedTable(Table("starts", self._starts), Field((), self._starts.dtype)),)

    def _check_up_front(self) -> None:
        facts = self._windows.facts
        notes = dict(facts.input_notes) | {"targets": facts.target_notes}
        fields = dict(zip(notes, fields_of(self.x_field), strict=False))
        if self.y_field is not None:
            fields["targets"] = self.y_field
        for name, field in fields.items():
            lost = notes[name].lost_in_float32
            if field.dtype == np.float32 and lost:
                checks.warn(lost)
                break  # A series that is its own target would say the same again.
        for name, field in fields.items():
            self._check_values(name, field)

    def _check_values(self, name: str, field: Field) -> None:
        is_truncated = field.is_integer and self.source.array(name).dtype.kind == "f"
        if field.constraint is None and not is_truncated:
            return
        for rows, values in self._stored(self._rows_read(name), name):
            if field.constraint is not None:
                bad = field.constraint.violations(values)
                self._refuse(name, rows, values, bad, field.constraint.message)
            if is_truncated:
                self._refuse(name, rows, values, values % 1 != 0, "Values must be whole.")

    def _refuse(
        self, name: str, rows: np.ndarray, values: np.ndarray, bad: np.ndarray, expected: str
    ) -> None:
        layout, bad = self._windows.layout, any_in_row(bad)
        if bad.any():
            row = layout.given(layout.edges[rows[bad]] if name == "static" else rows[bad])[0]
            subject = "series" if name == "past" else name
            raise ValueError(f"{subject} has {values[bad][0]} at row {row}. {expected}")

    def _rows_read(self, name: str) -> np.ndarray:
        """A mask over the stored rows, or for "static" over the series."""
        geometry, layout = self.source.geometry, self._windows.layout
        starts = self._starts if self.subset is None else self._starts[self.subset]
        if name == "static":
            return np.bincount(layout.series_of(starts), minlength=len(layout.ends)) > 0
        offsets = geometry.input_offsets if name == "past" else geometry.target_offsets
        return rows_read(layout.edges[-1], starts, offsets)

    def _stored(self, used: np.ndarray, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        stored = np.asarray(self.source.array(name))
        for part in slabs(len(used), stored[0].size):
            rows = part.start + np.flatnonzero(used[part])
            if name != "static" and stored.dtype.kind != "f":
                rows = rows[~self._windows.is_blank(name, rows)]
            if len(rows):
                yield rows, stored[rows]
