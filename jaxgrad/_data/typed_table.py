"""Reading rows on the host: cast to the form that a program takes, and checked."""

import math
from typing import NamedTuple

import numpy as np

from jaxgrad._data.fields import Field
from jaxgrad._data.indices import spread_over
from jaxgrad._data.tables import Table

# What a cast to floats loses of the user's numbers, as the text of a warning.

_CURE = "or enable float64 in JAX and give the model float64 weights."


def largest_exact_integer(dtype: np.dtype) -> int:
    return 2 ** (np.finfo(dtype).nmant + 1)


def rounded_integer(
    table: Table, positions: np.ndarray | slice, raw: np.ndarray, field: Field
) -> str | None:
    """Names the first whole number among `raw`, the rows at `positions`, that the cast changes.

    Floats count as whole numbers in a DataFrame's integer columns, and where they serve as ids.
    """
    if raw.dtype.itemsize < 4 or raw.dtype == field.dtype or raw.size == 0:
        return None
    is_integer = table.is_integer or field.holds_ids or table.integer_columns
    limit = largest_exact_integer(field.dtype)
    if (
        not np.any(is_integer)
        or -limit <= np.fmin.reduce(raw, None) <= np.fmax.reduce(raw, None) <= limit
    ):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = raw.astype(field.dtype)
        is_lost = (rounded.astype(raw.dtype) != raw) & (raw % 1 == 0) & np.asarray(is_integer)
    if not is_lost.any():
        return None
    return (
        f"{table.describe_first(positions, is_lost)}, which the cast to {field.dtype} rounds to "
        f"{rounded.flat[is_lost.argmax()]:.0f}. Give ids to the model as integers, with nothing "
        f"else in x, or number them from 0. From other values subtract an offset, {_CURE}"
    )


def flattened_column(table: Table, positions: np.ndarray, dtype: np.dtype) -> str | None:
    """Names a column whose variation over the rows at `positions` the cast hides."""
    if not _can_lose(table, dtype) or len(positions) < 2:
        return None
    exact = _exact(table, positions)
    with np.errstate(all="ignore"):
        spread = np.fmax.reduce(exact) - np.fmin.reduce(exact)
        error = np.fmax.reduce(np.abs(_as_computed(exact, dtype) - exact))
        # A column that varies only by float64's own rounding is a constant one.
        is_lost = (error > 0.01 * spread) & (spread > 1e-6 * error) & np.isfinite(error)
    if not is_lost.any():
        return None
    column = int(is_lost.argmax())
    return (
        f"Column {table.column_name(column)} of {table.name} varies by {spread[column]:.3g}, and "
        f"the cast to {dtype} rounds it by {error[column]:.3g}. Subtract its offset (for "
        f"timestamps, the first one) or rescale it, {_CURE}"
    )


def merged_neighbours(table: Table, dtype: np.dtype) -> str | None:
    """Names a column of a series in which the cast makes most neighbouring rows equal."""
    if not _can_lose(table, dtype) or len(table) < 2:
        return None
    positions = spread_over(len(table) - 1)
    first, second = _exact(table, positions), _exact(table, positions + 1)
    with np.errstate(all="ignore"):
        differs = np.abs(second - first) > 1e-13 * np.abs(first)  # By more than float64's rounding.
        merges = differs & (_as_computed(first, dtype) == _as_computed(second, dtype))
    is_lost = 2 * merges.sum(axis=0) > differs.sum(axis=0)
    if not is_lost.any():
        return None
    return (
        f"Column {table.column_name(int(is_lost.argmax()))} of {table.name} changes so little "
        f"from row to row that the cast to {dtype} makes neighbours equal. Subtract its offset "
        f"(for timestamps, the first one), {_CURE}"
    )


def _can_lose(table: Table, dtype: np.dtype) -> bool:
    return dtype.itemsize < 8 and table.values.dtype.itemsize >= 4 and table.values.dtype != dtype


def _exact(table: Table, positions: np.ndarray) -> np.ndarray:
    return table.take(positions).reshape(len(positions), -1).astype(np.float64)


def _as_computed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """XLA takes the numbers below the normal range for zero."""
    return np.where(np.abs(values) < np.finfo(dtype).tiny, 0, values).astype(dtype)


# Reading rows on the host: cast to the form that a program takes, and checked.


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
