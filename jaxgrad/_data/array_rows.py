"""Rows whose payload is the rows themselves: arrays, DataFrames and Datasets."""

import dataclasses
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from jaxgrad._base.types import ModelInput
from jaxgrad._data.datasets import is_random
from jaxgrad._data.fields import Field, Fields, fields_of
from jaxgrad._data.indices import spread_over
from jaxgrad._data.rows import Rows, by_channel, joined_columns
from jaxgrad._data.series import slabs
from jaxgrad._data.tables import Table
from jaxgrad._data.typed_table import TypedTable, flattened_column


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _NoSource:
    names: tuple[str, ...] | None = None
    """Of the inputs, if there are several."""

    def gather(self, *payload: jax.Array) -> tuple[ModelInput, jax.Array | None]:
        count = 1 if self.names is None else len(self.names)
        x = payload[0] if self.names is None else dict(zip(self.names, payload, strict=False))
        return x, payload[count] if len(payload) > count else None


class ArrayRows(Rows):
    def __init__(
        self, x: Table | Mapping[str, Table], y: Table | None = None, hint: str = ""
    ) -> None:
        if isinstance(x, Table):
            self._x, self._names = [x], None
            self.x_given, self.columns = x.field, x.columns
        else:
            self._x, self._names = [x[name] for name in sorted(x)], tuple(sorted(x))
            self.x_given = Fields.of({name: table.field for name, table in x.items()})
            self.columns = joined_columns({name: table.columns for name, table in x.items()})
        first, *others = self._x if y is None else [*self._x, y]
        for other in others:
            if len(other) != len(first):
                raise ValueError(
                    f"{first.name} has {len(first)} rows, but {other.name} has {len(other)}.{hint}"
                )
        self._y, self.hint = y, hint
        self.total, self.source = len(first), _NoSource(self._names)
        self.y_shape = None if y is None else y.values.shape[1:]
        self.target_columns = None if y is None else y.columns
        self.y_is_integer = y is not None and y.is_integer

    def example(self, count: int) -> np.ndarray | dict[str, np.ndarray]:
        positions = self.positions(slice(count))
        arrays = [table.take(positions) for table in self._x]
        return arrays[0] if self._names is None else dict(zip(self._names, arrays, strict=True))

    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        if any(is_random(table) for table, _ in self.tables):
            yield (self.positions(),)  # Augmented rows are never the same twice.
            return
        for part in slabs(len(self), sum(table.row_size for table in self._x)):
            positions = self.positions(part)
            yield tuple(each.read(positions, check=False) for each in self.tables)

    def channels(self, *, targets: bool, name: str | None = None) -> Iterator[np.ndarray]:
        index = 0 if self._names is None or name is None else self._names.index(name)
        table = self._y if targets else self._x[index]
        assert table is not None
        exact = TypedTable(table, Field(table.values.shape[1:], np.dtype(np.float64)))
        # A Dataset reads whole items, so the largest part of one sets the size of a slab.
        row_size = table.row_size + table.is_lazy * sum(each.row_size for each in self._x)
        for part in slabs(len(self), row_size):
            yield by_channel(exact.read(self.positions(part)))

    def _typed_tables(self) -> tuple[TypedTable, ...]:
        x = tuple(map(TypedTable, self._x, fields_of(self.x_field)))
        if self._y is None or self.y_field is None:
            return x
        return *x, TypedTable(self._y, self.y_field)

    def _check_up_front(self) -> None:
        for table, field in self.tables:
            if field.dtype.kind == "f":
                most = 16 if table.is_lazy else 512
                sample = spread_over(len(self), min(most, 2 + 2**15 // (1 + table.row_size)))
                table.warn_once(
                    "cast", flattened_column(table, self.positions(sample), field.dtype)
                )
