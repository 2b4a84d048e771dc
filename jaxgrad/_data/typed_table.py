"""Reading rows on the host: cast to the form that a program takes, and checked."""

import math
from typing import NamedTuple

import numpy as np

from jaxgrad._data.fields import Field
from jaxgrad._data.rounding import rounded_integer
from jaxgrad._data.tables import Table


class TypedTable(NamedTuple):
    """A table, and the form in which its rows are read."""

    table: Table
    field: Field

    @property
    def row_bytes(self) -> int:
        return math.prod(self.field.shape) * self.field.dtype.itemsize

    def read(self, positions: np.ndarray | slice, *, check: bool = True) -> np.ndarray:
        """Some rows, on the host. The result may be a view of the caller's data."""
        raw = self.table.take(positions)
        with np.errstate(over="ignore", invalid="ignore"):
            values = raw.astype(self.field.dtype, copy=False)
        if check and len(raw):
            self._check(positions, raw, values)
        return values.reshape(len(raw), *self.field.shape)

    def _check(self, positions: np.ndarray | slice, raw: np.ndarray, values: np.ndarray) -> None:
        table, dtype, constraint = self.table, self.field.dtype, self.field.constraint
        if raw.dtype.kind == "f":
            is_finite = np.isfinite(raw if dtype.kind in "iu" else values)
            if not is_finite.all():
                advice = "Fill it in, or leave the row out with subset=."
                table.refuse(positions, ~is_finite, f"Values must be finite in {dtype}. {advice}")
        if constraint is not None:
            table.refuse(positions, constraint.violations(raw), constraint.message)
        if dtype.kind in "iu" and not np.can_cast(raw.dtype, dtype):
            table.refuse(positions, values != raw, f"Values must be whole and fit in {dtype}.")
        if dtype.kind == "f":
            table.warn_once("cast", rounded_integer(table, positions, raw, self.field))
