"""Series as they are stored for windowing: one after another, in one padded array."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxgrad._data import checks
from jaxgrad._data.columns import Columns
from jaxgrad._data.fields import Field
from jaxgrad._data.indices import spans, spread_over
from jaxgrad._data.memory import aligned_zeros
from jaxgrad._data.rounding import flattened_column, merged_neighbours, rounded_integer
from jaxgrad._data.tables import Table, library_of, require_loaded, to_numpy
from jaxgrad._types import External

_SMALLEST_CAPACITY = 4096
_SLAB_VALUES = 2**18


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the stored rows came from."""

    edges: np.ndarray
    """Series i is stored in rows edges[i] to edges[i + 1]."""
    order: np.ndarray | None
    """The given position of each stored row, or None if that is its own."""

    def given(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.int64) if self.order is None else self.order[stored]

    def series_of(self, stored: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, stored, side="right") - 1


def layout_of(groups: External, total: int) -> Layout:
    """Puts each series' rows together, the series in order of first appearance."""
    if groups is None or total == 0:
        return Layout(np.array([0, total]), None)
    ids = to_numpy("groups", groups)
    if ids.shape != (total,):
        raise ValueError(
            f"groups must give a series id for each of the {total} rows, but has shape {ids.shape}."
        )
    try:
        _, first, codes = np.unique(ids, return_index=True, return_inverse=True)
        complete = not np.any(ids != ids)
    except TypeError:
        complete = False
    if not complete:
        raise ValueError("groups has missing ids, or ids of mixed types. Give every row an id.")
    codes = np.argsort(np.argsort(first))[codes]
    edges = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    together = np.all(codes[1:] >= codes[:-1])
    return Layout(edges, None if together else np.argsort(codes, kind="stable"))


def check_time_index(series: External, layout: Layout) -> None:
    """Refuses a pandas time index that does not rise within each series."""
    if library_of(series) != "pandas":
        return
    for level in range(series.index.nlevels):
        index = series.index.get_level_values(level)
        if not type(index).__name__.startswith(("Datetime", "Period", "Timedelta")):
            continue
        times = index.asi8 if layout.order is None else index.asi8[layout.order]
        stalls = np.setdiff1d(np.flatnonzero(times[1:] <= times[:-1]) + 1, layout.edges)
        if len(stalls):
            before, row = layout.given(np.array([stalls[0] - 1, stalls[0]]))
            raise ValueError(
                f"The time index does not rise at row {row}: {index[row]} follows {index[before]}. "
                "Sort it and drop repeats, or pass groups= if the rows hold several series."
            )


def split_columns(
    series: External, targets: External, groups: External
) -> tuple[External, External, External]:
    """Looks up `targets` and `groups` where they name columns. The ids are not an input."""
    require_loaded("series", series)
    names = [targets] if isinstance(targets, str) else targets
    by_name = isinstance(names, list | tuple) and names and isinstance(names[0], str)
    if isinstance(groups, str):
        _require_columns("groups", [groups], series)
        series, groups = series[[c for c in series.columns if c != groups]], series[groups]
    if by_name and (isinstance(targets, str) or len(names) != len(series) or _has(series, names)):
        _require_columns("targets", names, series)
        targets = series[targets if isinstance(targets, str) else list(targets)]
    return series, targets, groups


def padded(length: int, row_shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Room for `length` rows, rounded up to a power of two so that programs are shared."""
    capacity = max(_SMALLEST_CAPACITY, 1 << max(length - 1, 0).bit_length())
    return aligned_zeros((capacity, *row_shape), dtype)


@dataclasses.dataclass(frozen=True)
class Notes:
    """What is known of a stored series from the table that it came from."""

    columns: Columns
    lost_in_float32: str | None
    """A warning for whoever casts it to float32. Integers and float64 are stored exactly."""


def take_notes(table: Table) -> Notes:
    """Warns at once of what storing the table loses."""
    stored = _stored_dtype(table)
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


def store(table: Table, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The rows in stored order and JAX's dtype, and a mask of those that hold a NaN."""
    dtype = _stored_dtype(table)
    stored = padded(len(table), table.values.shape[1:], dtype)
    missing = np.zeros(len(table), bool)
    for rows in slabs(len(table), table.row_size):
        positions = layout.given(np.arange(rows.start, rows.stop))
        with np.errstate(over="ignore"):
            stored[rows] = table.take(positions)
        if not np.isfinite(stored[rows]).all():
            expected = f"Values must be finite in {dtype}; mark missing ones with NaN."
            table.refuse(positions, np.isinf(stored[rows]), expected)
            missing[rows] = np.isnan(stored[rows]).reshape(len(positions), -1).any(axis=1)
    return stored, missing


def fill_forward(stored: np.ndarray, missing: np.ndarray, layout: Layout) -> None:
    """Fills each NaN from the last value in its column and series, and updates `missing`."""
    candidates = np.flatnonzero(missing)
    missing[:] = False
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


def _stored_dtype(table: Table) -> np.dtype:
    """Integers stay integers where they fit, because they may be labels or tokens."""
    whole = jax.dtypes.canonicalize_dtype(int)
    if table.is_integer:
        low, high = int(table.values.min(initial=0)), int(table.values.max(initial=0))
        if np.iinfo(whole).min <= low and high <= np.iinfo(whole).max:
            return whole
    return jax.dtypes.canonicalize_dtype(float)


def _has(series: External, names: Sequence[str]) -> bool:
    return set(names) <= set(getattr(series, "columns", ()))


def _require_columns(option: str, names: Sequence[str], series: External) -> None:
    if not hasattr(series, "columns"):
        raise TypeError(f"{option} names a column, but the series is not a DataFrame.")
    if not _has(series, names):
        raise ValueError(
            f"{option} names {checks.listing(names)}, but the series has the columns "
            f"{checks.listing(series.columns)}."
        )
