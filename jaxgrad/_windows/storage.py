"""Puts the tables on the device, and finds the windows that can be read from them.

Each table is stored once, series after series, in one padded array. A window is only the number of
its first stored row, from which `WindowSource.gather` cuts it inside a program.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxgrad._base import checks
from jaxgrad._base.machine import aligned_zeros
from jaxgrad._base.types import ModelInput, Shape
from jaxgrad._data.fields import Field, any_in_row
from jaxgrad._data.indices import power_of_two_above, slabs, spread_over
from jaxgrad._data.rows import Columns
from jaxgrad._data.tables import Table, flattened_column, merged_neighbours, rounded_integer
from jaxgrad._windows.layout import Labels, SeriesLayout, describe_hole
from jaxgrad._windows.roles import Roles

_SMALLEST_CAPACITY = 4096


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The shape of a window. Offsets count from its first row."""

    length: int
    horizon: int
    gap: int
    dilation: int

    @property
    def input_offsets(self) -> range:
        return range(0, (self.length - 1) * self.dilation + 1, self.dilation)

    @property
    def target_offsets(self) -> range:
        last = self.input_offsets[-1]
        if self.horizon == 0:
            return range(last, last + 1)
        return range(last + 1 + self.gap, last + 1 + self.gap + self.horizon)

    @property
    def target_steps(self) -> Shape:
        """The axis of steps in a window's targets. A label has none."""
        return (self.horizon,) if self.horizon else ()

    @property
    def span(self) -> int:
        """The rows that one window and its targets need."""
        return self.target_offsets[-1] + 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WindowSource:
    """The series on the device. Its shapes do not tell how many windows there are."""

    series: jax.Array
    targets: jax.Array
    geometry: Geometry = dataclasses.field(metadata={"static": True})
    future: jax.Array | None = None
    static: jax.Array | None = None
    """A row for each series."""
    edges: jax.Array | None = None
    """The first row of each series, by which a window finds its row of `static`."""

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """One window's "past", and its "future" and "static" if it has them."""
        shapes = {"past": (self.geometry.length, *self.series.shape[1:])}
        if self.future is not None:
            shapes["future"] = (*self.geometry.target_steps, *self.future.shape[1:])
        if self.static is not None:
            shapes["static"] = self.static.shape[1:]
        return shapes

    def array(self, name: str) -> jax.Array:
        """What is stored of one of the inputs, or of "targets"."""
        return self.series if name == "past" else getattr(self, name)

    def gather(self, starts: jax.Array) -> tuple[ModelInput, jax.Array]:
        """The inputs and the targets of the windows that start at these stored rows."""
        x = {"past": _slices(self.series, starts, self.geometry.input_offsets)}
        if self.future is not None:
            x["future"] = self._at_targets(self.future, starts)
        if self.static is not None and self.edges is not None:
            # Unrolled, so that the search puts no loop into the program.
            after = jnp.searchsorted(self.edges, starts, side="right", method="scan_unrolled")
            x["static"] = self.static[after - 1]
        return x if len(x) > 1 else x["past"], self._at_targets(self.targets, starts)

    def inputs_on_host(self, starts: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
        """The inputs that `gather` gives, with nothing compiled."""
        x = {}
        for name, shape in self.input_shapes.items():
            if name == "static":
                rows = np.searchsorted(np.asarray(self.edges), starts, side="right") - 1
            elif name == "future":
                rows = starts[:, None] + self.geometry.target_offsets
            else:
                rows = starts[:, None] + self.geometry.input_offsets
            x[name] = np.asarray(self.array(name))[rows].reshape(len(starts), *shape)
        return x if len(x) > 1 else x["past"]

    def _at_targets(self, array: jax.Array, starts: jax.Array) -> jax.Array:
        rows = _slices(array, starts, self.geometry.target_offsets)
        return rows if self.geometry.horizon else rows[:, 0]


def _slices(array: jax.Array, starts: jax.Array, offsets: range) -> jax.Array:
    # One contiguous copy a window is many times faster than indexing row by row.
    def window(start: jax.Array) -> jax.Array:
        size = offsets[-1] - offsets[0] + 1
        rows = jax.lax.dynamic_slice_in_dim(array, start + offsets[0], size)
        return jax.lax.slice_in_dim(rows, 0, size, offsets.step)

    return jax.vmap(window)(starts)


@dataclasses.dataclass(frozen=True)
class TableNotes:
    """What is known of a stored series from the table that it came from."""

    columns: Columns
    lost_in_float32: str | None
    """A warning for whoever casts it to float32. Integers and float64 are stored exactly."""


@dataclasses.dataclass(frozen=True)
class WindowFacts:
    """What is known of some windows besides their arrays. It is static under `jax.jit`."""

    input_notes: tuple[tuple[str, TableNotes], ...]
    target_notes: TableNotes
    target_channels: tuple[int, ...] | None
    on_nan: str
    stride: int
    has_time: bool
    has_targets: bool = True


class StoredWindows(NamedTuple):
    """What the rest of the library reads of a `Windows`."""

    source: WindowSource
    starts: np.ndarray
    """Each window's first row in the stored series."""
    layout: SeriesLayout
    own_rows: np.ndarray
    """Of series i, rows own_rows[0, i] to own_rows[1, i] belong to this part of a split."""
    facts: WindowFacts

    def is_missing(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Which of these stored rows lack a value of "past", "future" or "targets"."""
        values = np.asarray(self.source.array(name))[rows.ravel()]
        return any_in_row(np.isnan(values)).reshape(rows.shape) | self.is_blank(name, rows)

    def is_blank(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Which rows are absent steps that were not filled. Integers have no NaN to show it."""
        layout = self.layout
        if layout.absent is None:
            return np.zeros(rows.shape, bool)
        if name == "targets" or self.facts.on_nan != "ffill":
            return layout.absent[rows]
        return layout.absent[rows] & (rows >= layout.ends[layout.series_of(rows)])


def store_windows(
    roles: Roles,
    layout: SeriesLayout,
    labels: Labels,
    geometry: Geometry,
    *,
    stride: int,
    on_nan: str,
) -> StoredWindows:
    """Stores the tables, and lists the windows that fit in a series and lack no value."""
    x, y, future = roles.inputs["past"], roles.targets, roles.inputs.get("future")
    past, x_missing = _store(x, layout)
    is_shared = y is x and not (on_nan == "ffill" and x_missing.any())  # Targets are not filled.
    targets, y_missing = (past, x_missing) if is_shared else _store(y, layout)
    # With `time`, `future` or `static`, last rows that lack their targets are steps still to come.
    # Without, a NaN at the end of a series is as missing as any other.
    may_look_ahead = roles.time is not None or len(roles.inputs) > 1
    if may_look_ahead and geometry.horizon:
        layout = dataclasses.replace(layout, ends=_known_ends(targets, y_missing, layout))

    arrays = {"past": past}
    reads = [(x, x_missing, geometry.input_offsets), (y, y_missing, geometry.target_offsets)]
    if on_nan == "ffill":
        _fill_forward(past, x_missing, layout)
    if future is not None:
        arrays["future"], future_missing = _store(future, layout)
        reads.append((future, future_missing, geometry.target_offsets))
        if on_nan == "ffill":
            _fill_forward(arrays["future"], future_missing, layout)

    firsts, stops = layout.edges[:-1], layout.ends - geometry.span + 1
    if "static" in roles.inputs:
        arrays["static"], is_unknown = _store_static(roles.inputs["static"], layout, on_nan)
        arrays["edges"] = padded(len(layout.edges), (), np.int32)
        # The padding must sort after every start, for the search in `gather`.
        arrays["edges"][:] = np.iinfo(np.int32).max
        arrays["edges"][: len(firsts)] = firsts
        stops = np.where(is_unknown, firsts, stops)
    starts = _stepping_through(firsts, stops, stride)
    for table, missing, offsets in reads:
        spoiled = _touches(missing, starts, offsets)
        if spoiled.any():
            if on_nan == "raise":
                _refuse_window(table, starts[spoiled.argmax()] + np.array(offsets), layout, labels)
            starts = starts[~spoiled]

    placed = jax.device_put(arrays)
    targets_placed = placed["past"] if is_shared else jax.device_put(targets)
    source = WindowSource(placed.pop("past"), targets_placed, geometry, **placed)
    notes = {name: _take_notes(table) for name, table in roles.inputs.items()}
    target_notes = notes["past"] if y is x else _take_notes(y)
    facts = WindowFacts(
        tuple(sorted(notes.items())),
        target_notes,
        roles.target_channels,
        on_nan,
        stride,
        has_time=roles.time is not None,
    )
    return StoredWindows(source, starts, layout, np.stack([firsts, layout.ends]), facts)


def _refuse_window(table: Table, rows: np.ndarray, layout: SeriesLayout, labels: Labels) -> None:
    """Names the first absent step among these stored rows, or else the first NaN."""
    if layout.absent is not None and layout.absent[rows].any():
        raise ValueError(describe_hole(rows[layout.absent[rows].argmax()], layout, labels))
    given = layout.given(rows)
    advice = 'Pass on_nan="skip" to leave such windows out, or "ffill" to fill inputs.'
    table.refuse(given, np.isnan(table.take(given)), advice)


def _store(table: Table, layout: SeriesLayout) -> tuple[np.ndarray, np.ndarray]:
    """The rows in stored order and JAX's dtype, and a mask of those that are absent or hold NaN."""
    dtype = _stored_dtype(table)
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


def _store_static(table: Table, layout: SeriesLayout, on_nan: str) -> tuple[np.ndarray, np.ndarray]:
    """One row for each series, and a mask of the series that have no value in some column."""
    firsts, total = layout.edges[:-1], layout.edges[-1]
    stored = padded(len(firsts), table.values.shape[1:], _stored_dtype(table))
    rows = layout.given(np.arange(total))
    for number in range(table.row_size if total else 0):
        column = np.asarray(table.values)[rows, number]
        # `fmin` passes over NaN, so it is enough for one row of a series to have the value.
        lowest = np.fmin.reduceat(column, firsts)
        varies = lowest < np.fmax.reduceat(column, firsts)
        if varies.any():
            series = varies.argmax()
            own = slice(layout.edges[series], layout.edges[series + 1])
            at = own.start + np.sort([np.nanargmin(column[own]), np.nanargmax(column[own])])
            raise ValueError(
                f"Column {table.column_name(number)} of static changes within a series: it has "
                f"{column[at[0]]} at row {rows[at[0]]} and {column[at[1]]} at row {rows[at[1]]}. "
                "Pass it in inputs= or future=, or check that groups tells the series apart."
            )
        with np.errstate(over="ignore"):
            stored[: len(firsts), number] = lowest
    values = stored[: len(firsts)]
    if np.isinf(values).any():
        table.refuse(rows[firsts], np.isinf(values), f"Values must be finite in {values.dtype}.")
    if on_nan == "raise" and np.isnan(values).any():
        advice = 'Its series has no value there. Fill it in, or pass on_nan="skip" to leave it out.'
        table.refuse(rows[firsts], np.isnan(values), advice)
    return stored, any_in_row(np.isnan(values))


def _stored_dtype(table: Table) -> np.dtype:
    """Integers stay integers where they fit, because they may be labels or tokens."""
    whole = jax.dtypes.canonicalize_dtype(int)
    if table.is_integer:
        low, high = int(table.values.min(initial=0)), int(table.values.max(initial=0))
        if np.iinfo(whole).min <= low and high <= np.iinfo(whole).max:
            return whole
    return jax.dtypes.canonicalize_dtype(float)


def padded(length: int, row_shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Room for `length` rows, rounded up to a power of two so that programs are shared."""
    capacity = max(_SMALLEST_CAPACITY, power_of_two_above(length))
    return aligned_zeros((capacity, *row_shape), dtype)


def _known_ends(targets: np.ndarray, missing: np.ndarray, layout: SeriesLayout) -> np.ndarray:
    """Where each series ends if the trailing rows that have no target at all are left off."""
    is_known = ~missing
    if targets.dtype.kind == "f":
        is_known[missing] = any_in_row(~np.isnan(targets[: len(missing)][missing]))
    # The last known row of a series ends a run of known rows, or else the series itself.
    is_last = is_known.copy()
    is_last[:-1] &= ~is_known[1:]
    finals = layout.edges[1:][layout.edges[1:] > 0] - 1
    is_last[finals] = is_known[finals]
    stops = np.concatenate([[0], np.flatnonzero(is_last) + 1])
    ends = stops[np.searchsorted(stops, layout.edges[1:], side="right") - 1]
    return np.maximum(ends, layout.edges[:-1])


def _fill_forward(stored: np.ndarray, missing: np.ndarray, layout: SeriesLayout) -> None:
    """Fills each NaN from the last value in its column and series, and updates `missing`.

    Absent rows of integers hold that value already. Rows past a series' known end are not filled.
    """
    candidates = np.flatnonzero(missing)
    candidates = candidates[candidates < layout.ends[layout.series_of(candidates)]]
    missing[candidates] = False
    for column in stored.reshape(len(stored), -1).T:
        gaps = candidates[np.isnan(column[candidates])]
        # Every NaN in a run of them takes the value from the row before the run.
        opens_run = np.diff(gaps, prepend=-2) != 1
        before = np.maximum.accumulate(np.where(opens_run, gaps, 0)) - 1
        has_past = before >= layout.edges[layout.series_of(gaps)]
        column[gaps[has_past]] = column[before[has_past]]
        missing[gaps[~has_past]] = True


def _stepping_through(starts: np.ndarray, stops: np.ndarray, step: int) -> np.ndarray:
    """range(start, stop, step) for each start and stop, joined, as int32."""
    step = min(step, np.iinfo(np.int32).max)
    starts, stops = starts[starts < stops], stops[starts < stops]
    counts = (stops - starts + step - 1) // step
    lasts = starts + (counts - 1) * step
    # A running sum of moves, which jump at the start of each range, needs no array but the result.
    moves = np.full(counts.sum(), step, np.int32)
    moves[np.cumsum(counts) - counts] = starts - np.concatenate([[0], lasts])[:-1]
    return np.cumsum(moves, out=moves)


def _touches(marked: np.ndarray, starts: np.ndarray, offsets: range) -> np.ndarray:
    """For each start, whether it has a marked row at one of `offsets`."""
    if not marked.any():
        return np.zeros(len(starts), bool)
    return _window_any(marked, offsets)[offsets[0] :][starts]


def rows_read(total: int, starts: np.ndarray, offsets: range) -> np.ndarray:
    """A mask of the rows that lie at one of `offsets` from one of `starts`."""
    firsts = np.zeros(total, bool)
    firsts[offsets[0] :][starts] = True
    # Backwards, "a start lies so far behind this row" is the question that `_window_any` answers.
    return _window_any(firsts[::-1], offsets)[::-1]


def _window_any(marked: np.ndarray, offsets: range) -> np.ndarray:
    """Whether any of marked[i], marked[i + step], ... is set, in log(len(offsets)) passes."""
    found, covered = marked.copy(), 1
    while covered < len(offsets):
        more = min(covered, len(offsets) - covered)
        shift = more * offsets.step
        found[:-shift] |= found[shift:]
        covered += more
    return found


def _take_notes(table: Table) -> TableNotes:
    """Warns at once of what storing the table loses."""
    stored = _stored_dtype(table)
    lost = _lost_in(table, stored) if stored.kind == "f" else None
    if lost:
        checks.warn(lost)
    later = None if lost or stored == np.float32 else _lost_in(table, np.dtype(np.float32))
    return TableNotes(table.columns, later)


def _lost_in(table: Table, dtype: np.dtype) -> str | None:
    lost = flattened_column(table, spread_over(len(table)), dtype)
    lost = lost or merged_neighbours(table, dtype)
    field = Field(table.values.shape[1:], dtype)
    for part in slabs(len(table), table.row_size):
        lost = lost or rounded_integer(table, part, table.take(part), field)
    return lost
