"""Series as they are stored for windowing: one after another, in one padded array."""

import dataclasses

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxgrad._base import checks
from jaxgrad._base.machine import aligned_zeros
from jaxgrad._data.fields import Field
from jaxgrad._data.indices import power_of_two_above, spans, spread_over
from jaxgrad._data.rows import Columns
from jaxgrad._data.tables import Table
from jaxgrad._data.typed_table import flattened_column, merged_neighbours, rounded_integer

_SMALLEST_CAPACITY = 4096
_SLAB_VALUES = 2**18


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Provenance:
    """Where the stored rows came from."""

    edges: np.ndarray
    """Series i is stored in rows edges[i] to edges[i + 1]."""
    ends: np.ndarray
    """From ends[i] on, the targets of series i are not known yet."""
    order: np.ndarray | None = None
    """The given position of each stored row, or None if that is its own."""
    absent: np.ndarray | None = None
    """A mask of the steps that had no row. In `order` they stand for the last row before them."""

    def given(self, stored: np.ndarray) -> np.ndarray:
        return (stored if self.order is None else self.order[stored]).astype(np.int64)

    def series_of(self, stored: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, stored, side="right") - 1


def padded(length: int, row_shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Room for `length` rows, rounded up to a power of two so that programs are shared."""
    capacity = max(_SMALLEST_CAPACITY, power_of_two_above(length))
    return aligned_zeros((capacity, *row_shape), dtype)


@dataclasses.dataclass(frozen=True)
class Notes:
    """What is known of a stored series from the table that it came from."""

    columns: Columns
    lost_in_float32: str | None
    """A warning for whoever casts it to float32. Integers and float64 are stored exactly."""


def take_notes(table: Table) -> Notes:
    """Warns at once of what storing the table loses."""
    stored = stored_dtype(table)
    lost = _lost_in(table, stored) if stored.kind == "f" else None
    if lost:
        checks.warn(lost)
    later = None if lost or stored == np.float32 else _lost_in(table, np.dtype(np.float32))
    return Notes(table.columns, later)


def _lost_in(table: Table, dtype: np.dtype) -> str | None:
    lost = flattened_column(table, spread_over(len(table)), dtype) or merged_neighbours(
        table, dtype
    )
    field = Field(table.values.shape[1:], dtype)
    for part in slabs(len(table), table.row_size):
        lost = lost or rounded_integer(table, part, table.take(part), field)
    return lost


def store(table: Table, layout: Provenance) -> tuple[np.ndarray, np.ndarray]:
    """The rows in stored order and JAX's dtype, and a mask of those that are absent or hold NaN."""
    dtype = stored_dtype(table)
    total = int(layout.edges[-1])
    stored = padded(total, table.values.shape[1:], dtype)
    missing = np.zeros(total, bool)
    for rows in slabs(total, table.row_size):
        positions = layout.given(np.arange(rows.start, rows.stop))
        with np.errstate(over="ignore"):
            stored[rows] = table.take(positions)
        if not np.isfinite(stored[rows]).all():
            expected = f"Values must be finite in {dtype}; mark missing ones with NaN."
            table.refuse(positions, np.isinf(stored[rows]), expected)
            missing[rows] = np.isnan(stored[rows]).reshape(len(positions), -1).any(axis=1)
    if layout.absent is not None:
        missing |= layout.absent
        if dtype.kind == "f":
            stored[:total][layout.absent] = np.nan
    return stored, missing


def fill_forward(stored: np.ndarray, missing: np.ndarray, layout: Provenance) -> None:
    """Fills each NaN from the last value in its column and series, and updates `missing`.

    Absent rows of integers hold that value already. Rows past a series' known end are not filled.
    """
    candidates = np.flatnonzero(missing)
    candidates = candidates[candidates < layout.ends[layout.series_of(candidates)]]
    missing[candidates] = False
    for column in stored.reshape(len(stored), -1).T:
        gaps = candidates[np.isnan(column[candidates])]
        opens_run = np.diff(gaps, prepend=-2) != 1
        before = np.maximum.accumulate(np.where(opens_run, gaps, 0)) - 1
        has_past = before >= layout.edges[layout.series_of(gaps)]
        column[gaps[has_past]] = column[before[has_past]]
        missing[gaps[~has_past]] = True


def slabs(total: int, row_size: int) -> list[slice]:
    """Cuts `total` rows into slices small enough for temporary copies not to matter."""
    return spans(total, max(1, _SLAB_VALUES // max(row_size, 1)))


def stored_dtype(table: Table) -> np.dtype:
    """Integers stay integers where they fit, because they may be labels or tokens."""
    whole = jax.dtypes.canonicalize_dtype(int)
    if table.is_integer:
        low, high = int(table.values.min(initial=0)), int(table.values.max(initial=0))
        if np.iinfo(whole).min <= low and high <= np.iinfo(whole).max:
            return whole
    return jax.dtypes.canonicalize_dtype(float)
