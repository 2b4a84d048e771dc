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
from jaxgrad._base.types import Batch, ModelInput, Shape
from jaxgrad._data.fields import Codes, Field, any_in_row
from jaxgrad._data.indices import in_ranges, power_of_two_above, slabs, spread_over
from jaxgrad._data.questions import Categories, WindowSpec
from jaxgrad._data.rows import Columns
from jaxgrad._data.tables import Table, flattened_column, merged_neighbours, rounded_integer
from jaxgrad._windows import filling
from jaxgrad._windows.calendar import Timeline
from jaxgrad._windows.codes import CodedColumn, code_table, lacks_value, stored_places, with_holes
from jaxgrad._windows.layout import Labels, SeriesLayout, describe_hole
from jaxgrad._windows.roles import Roles

_SMALLEST_CAPACITY = 4096
_FILLING = ("ffill", "mask")
"""The kinds of `on_nan` that fill inputs from the past."""
_NO_STATIC = 'Its series has no value there. Fill it in, or pass on_nan="skip" to leave it out.'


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

    def offsets(self, role: str) -> range:
        """The rows that a window reads of an input or of "targets". Any will do for "static"."""
        if role == "static":
            return range(1)
        return self.input_offsets if role in ("past", "observed") else self.target_offsets

    @property
    def target_steps(self) -> Shape:
        """The axis of steps in a window's targets. A label has none."""
        return (self.horizon,) if self.horizon else ()

    @property
    def span(self) -> int:
        """The rows that one window and its targets need."""
        return self.target_offsets[-1] + 1

    def padding(self, min_length: int | None) -> int:
        """The rows by which a window may reach back before its series' first."""
        return (self.length - (min_length or self.length)) * self.dilation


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
    observed: jax.Array | None = None
    """A mark for each value of `series`: see `filling`."""
    coded: dict[str, CodedColumn] = dataclasses.field(default_factory=dict)
    """The columns of categories. If one is the label, `targets` holds its places."""

    @property
    def label(self) -> str | None:
        return next((name for name, each in self.coded.items() if "targets" in each.roles), None)

    @property
    def coded_inputs(self) -> dict[str, list[range]]:
        """For each category in `x`, the rows that a window reads, in the order of its steps."""
        offsets = {
            name: [self.geometry.offsets(role) for role in each.roles if role != "targets"]
            for name, each in self.coded.items()
        }
        return {name: each for name, each in offsets.items() if each}

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """One window's "past", and its "observed", "future", "static" and categories."""
        shapes = {"past": (self.geometry.length, *self.series.shape[1:])}
        if self.observed is not None:
            shapes["observed"] = shapes["past"]
        if self.future is not None:
            shapes["future"] = (*self.geometry.target_steps, *self.future.shape[1:])
        if self.static is not None:
            shapes["static"] = self.static.shape[1:]
        for name, offsets in self.coded_inputs.items():
            roles, limit = self.coded[name].roles, len(self.coded[name].codes)
            has_steps = "past" in roles or ("future" in roles and self.geometry.horizon)
            shapes[name] = Codes.of((sum(map(len, offsets)),) if has_steps else (), limit)
        return shapes

    def array(self, name: str) -> jax.Array:
        """What is stored of one of the inputs, or of "targets"."""
        if name in self.coded_inputs:
            return self.coded[name].places
        return self.series if name == "past" else getattr(self, name)

    def has(self, role: str) -> bool:
        """Whether any column, of numbers or of categories, is "future" or "static"."""
        return getattr(self, role) is not None or any(role in c.roles for c in self.coded.values())

    def as_read(self, name: str, stored: Batch) -> Batch:
        """Some values of `array(name)` as a model gets them: for categories, their codes."""
        column = self.label if name == "targets" else name if name in self.coded_inputs else None
        if column is None:
            return stored
        xp = stored.__array_namespace__()
        places = xp.nan_to_num(stored).astype(np.int32) if name == "targets" else stored
        return xp.asarray(self.coded[column].codes)[places]

    def gather(self, starts: jax.Array) -> tuple[ModelInput, jax.Array]:
        """The inputs and the targets of the windows that start at these stored rows."""
        x = {"past": _slices(self.series, starts, self.geometry.input_offsets)}
        if self.observed is not None:
            marks = _slices(self.observed, starts, self.geometry.input_offsets)
            x = filling.observed_in(x["past"], marks)
        if self.future is not None:
            x["future"] = self._at_targets(self.future, starts)
        if self.static is not None and self.edges is not None:
            # Unrolled, so that the search puts no loop into the program.
            after = jnp.searchsorted(self.edges, starts, side="right", method="scan_unrolled")
            x["static"] = self.static[after - 1]
        for name, offsets in self.coded_inputs.items():
            places = jnp.concatenate([_slices(self.array(name), starts, o) for o in offsets], 1)
            x[name] = self.as_read(name, places).reshape(len(starts), *self.input_shapes[name])
        y = self.as_read("targets", self._at_targets(self.targets, starts))
        return x if len(x) > 1 else x["past"], y

    def inputs_on_host(self, starts: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
        """The inputs that `gather` gives, with nothing compiled."""
        x = {}
        for name, shape in self.input_shapes.items():
            if name == "static":
                rows = np.searchsorted(np.asarray(self.edges), starts, side="right") - 1
            else:
                offsets = self.coded_inputs.get(name, [self.geometry.offsets(name)])
                rows = starts[:, None] + np.concatenate(offsets)
            values = self.as_read(name, np.asarray(self.array(name))[rows])
            x[name] = values.reshape(len(starts), *shape)
        if self.observed is not None:
            x |= filling.observed_in(x["past"], x["observed"])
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
    min_length: int | None = None
    dropped: tuple[tuple[str, int], ...] = ()
    """The number of windows that were left out, for each cause that there was."""
    spec: WindowSpec | None = None
    keeps_codes: bool = False
    """Whether the codes are a model's, so that neither a split nor training changes them."""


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
        """Which of these stored rows lack a value of "past", "future", "static" or "targets"."""
        is_missing = np.zeros(rows.shape, bool)
        for column in self.source.coded.values():
            if name in column.roles and name != "targets":
                places = np.asarray(column.places)
                is_missing |= lacks_value(name, places, rows, self.layout, self.facts.on_nan)
        has_numbers = self.source.array(name) is not None
        return is_missing | self._lacks_number(name, rows) if has_numbers else is_missing

    def _lacks_number(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name == "static":
            series = self.layout.series_of(rows)
            return any_in_row(np.isnan(np.asarray(self.source.static)[series]))
        if name == "past" and self.source.observed is not None:
            marks = np.asarray(self.source.observed)[rows.ravel()]
            return any_in_row(marks < filling.LEAST_MARK[self.facts.on_nan]).reshape(rows.shape)
        values = np.asarray(self.source.array(name))[rows.ravel()]
        return any_in_row(np.isnan(values)).reshape(rows.shape) | self.is_blank(name, rows)

    def is_blank(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Which rows are absent steps that were not filled. Integers have no NaN to show it."""
        layout = self.layout
        if layout.absent is None:
            return np.zeros(rows.shape, bool)
        if name == "targets" or self.facts.on_nan not in _FILLING:
            return layout.absent[rows]
        return layout.absent[rows] & (rows >= layout.ends[layout.series_of(rows)])

    def between(self, low: np.ndarray, high: np.ndarray) -> "StoredWindows":
        """As the owner of rows low[i] to high[i] of each series i, with what it dropped there."""
        dropped = {
            cause: int(self.targets_in(starts, low, high).sum())
            for cause, starts in sorted((self.layout.spoiled or {}).items())
        }
        counts = tuple((cause, count) for cause, count in dropped.items() if count)
        facts = dataclasses.replace(self.facts, dropped=counts)
        return self._replace(own_rows=np.stack([low, high]), facts=facts)

    def targets_in(self, starts: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Which of some windows have all their targets in rows low[i] to high[i] of a series i."""
        offsets = self.source.geometry.target_offsets
        # In the dtype of the starts, or NumPy would make a wider copy of them all.
        first = np.searchsorted(starts, (low - offsets[0]).astype(starts.dtype))
        stop = np.searchsorted(starts, (high - offsets[-1]).astype(starts.dtype))
        return in_ranges(len(starts), first, stop)


def store_windows(
    roles: Roles,
    layout: SeriesLayout,
    labels: Labels,
    geometry: Geometry,
    *,
    stride: int,
    on_nan: str,
    min_length: int | None,
) -> StoredWindows:
    """Stores the tables, and lists the windows that fit in a series and that `on_nan` keeps."""
    x, y, future = roles.inputs["past"], roles.targets, roles.inputs.get("future")
    is_masked, padding = on_nan == "mask", geometry.padding(min_length)
    has_marks = is_masked or min_length is not None
    # With masks, a series that stops early has unknown targets while the others go on.
    timeline = labels.timeline if is_masked and roles.time is not None else None
    layout = _with_room(layout, padding, max(geometry.horizon - 1, 0), timeline)

    past, x_missing = _store(x, layout)
    is_filled = has_marks or (on_nan == "ffill" and x_missing.any())
    is_shared = y is x and not is_filled  # Targets are not filled.
    as_floats = keeps_unknown_targets(on_nan, geometry, y.row_size)
    targets, y_missing = (past, x_missing) if is_shared else _store(y, layout, as_floats=as_floats)
    # With `time`, `future` or `static`, last rows that lack their targets are steps still to come.
    # Without, a NaN at the end of a series is as missing as any other.
    may_look_ahead = roles.time is not None or roles.named["future"] or roles.named["static"]
    if may_look_ahead and geometry.horizon:
        layout = _with_ends(layout, _has_value(targets, y_missing), timeline)

    arrays = {"past": past}
    if has_marks:
        arrays["observed"] = padded(len(x_missing), past.shape[1:], np.int8)
        filling.fill_and_mark(past, arrays["observed"], x_missing, layout)
        marks = arrays["observed"][: len(x_missing)]
        if is_masked:  # A row is then missing only if all its values are.
            x_missing = ~any_in_row(marks == filling.REAL)
            y_missing = ~_has_value(targets, y_missing)
        else:
            x_missing = any_in_row(marks < filling.LEAST_MARK[on_nan])
    elif on_nan == "ffill":
        filling.fill_forward(past, x_missing, layout)
    reads = [
        ("input", x, x_missing, geometry.input_offsets),
        ("target", y, y_missing, geometry.target_offsets),
    ]
    if future is not None:
        arrays["future"], future_missing = _store(future, layout)
        reads.append(("future", future, future_missing, geometry.target_offsets))
        if on_nan in _FILLING:
            filling.fill_forward(arrays["future"], future_missing, layout)
    coded = {}
    for name, column in roles.categories.items():
        places = stored_places(name, column, layout, on_nan)
        coded[name] = CodedColumn(_placed(places), code_table(column.values, ()), column.roles)
        for role in (role for role in column.roles if role != "targets"):
            missing = lacks_value(role, places, np.arange(len(places)), layout, on_nan)
            if not missing.any():
                continue
            what, option = ("input", "series") if role == "past" else (role, role)
            table = column.as_table(option, name)
            if role == "static" and on_nan == "raise":
                table.refuse(layout.given(np.flatnonzero(missing)), np.array([[True]]), _NO_STATIC)
            reads.append((what, table, missing, geometry.offsets(role)))

    # Padded windows keep in step with those that start at the series' first row.
    firsts = layout.firsts - padding // stride * stride
    stops = layout.edges[1:] if is_masked else layout.ends
    starts, spoiled = _stepping_through(firsts, stops - geometry.span + 1, stride), {}
    if "static" in roles.inputs:
        arrays["static"], is_unknown = _store_static(roles.inputs["static"], layout, on_nan)
        arrays["edges"] = _searchable(layout.edges)
        if is_unknown.any():
            is_spoiled = is_unknown[layout.series_of(starts)]
            starts, spoiled["missing static"] = starts[~is_spoiled], starts[is_spoiled]
    for what, table, missing, offsets in reads:
        if is_masked and what != "future":  # Nothing would tell a model that its future is unknown.
            is_spoiled = ~_touches(~missing, starts, offsets)
        else:
            is_spoiled = _touches(missing, starts, offsets)
        if is_spoiled.any():
            if on_nan == "raise":
                _refuse_window(
                    table, starts[is_spoiled.argmax()] + np.array(offsets), layout, labels
                )
            cause = f"missing {what}"
            lost = np.sort(np.concatenate([spoiled.get(cause, starts[:0]), starts[is_spoiled]]))
            starts, spoiled[cause] = starts[~is_spoiled], lost
    layout = dataclasses.replace(layout, spoiled=spoiled)

    placed = jax.device_put(arrays)
    targets_placed = placed["past"] if is_shared else jax.device_put(targets)
    source = WindowSource(placed.pop("past"), targets_placed, geometry, coded=coded, **placed)
    notes = {name: _take_notes(table) for name, table in roles.inputs.items()}
    target_notes = notes["past"] if y is x else _take_notes(y)
    facts = WindowFacts(
        tuple(sorted(notes.items())),
        target_notes,
        roles.target_channels,
        on_nan,
        stride,
        has_time=roles.time is not None,
        min_length=min_length,
    )
    own_rows = np.stack([layout.firsts, layout.ends])
    return StoredWindows(source, starts, layout, own_rows, facts).between(*own_rows)


def ending_at(whole: StoredWindows, stops: np.ndarray) -> StoredWindows:
    """A copy of the rows of one window for each series i, whose inputs end before stops[i].

    That may be past the series' end. The steps up to there are then missing, as holes are.
    """
    source, needed = whole.source, whole.source.geometry.input_offsets[-1] + 1
    layout, rows = whole.layout.spanning(stops - needed, stops - needed + source.geometry.span)
    stops = layout.edges[:-1] + needed
    # A series that ended before its window began is not filled.
    ends = np.where(layout.ends > layout.edges[:-1], np.maximum(layout.ends, stops), layout.ends)
    layout = dataclasses.replace(layout, ends=ends, lasts=stops)
    assert layout.absent is not None

    arrays = {} if source.edges is None else {"edges": _searchable(layout.edges)}
    for name in ("series", "targets", "future", "observed"):
        if (array := getattr(source, name)) is not None:
            arrays[name] = padded(len(rows), array.shape[1:], array.dtype)
            arrays[name][: len(rows)] = np.asarray(array)[rows]
    if "observed" in arrays:
        marks, is_later = arrays["observed"], np.flatnonzero(layout.absent)
        marks[is_later] = np.where(marks[is_later] == filling.REAL, filling.FILLED, marks[is_later])
    elif whole.facts.on_nan == "ffill":
        filling.fill_forward(arrays["series"], np.ones(len(rows), bool), layout)
    coded = {}
    for name, column in source.coded.items():
        places = np.asarray(column.places)[rows]
        if "static" not in column.roles:
            places = with_holes(places, layout, whole.facts.on_nan)
        coded[name] = dataclasses.replace(column, places=_placed(places))
    source = dataclasses.replace(source, coded=coded, **jax.device_put(arrays))
    own_rows = np.stack([layout.firsts.clip(layout.edges[:-1], stops), stops])
    return whole._replace(source=source, layout=layout, own_rows=own_rows)


def keeps_unknown_targets(on_nan: str, geometry: Geometry, row_size: int) -> bool:
    """Whether a window's `y` may hold NaN. If it is one value, that is known or it is dropped."""
    return on_nan == "mask" and len(geometry.target_offsets) * row_size > 1


def _with_room(
    layout: SeriesLayout, before: int, after: int, timeline: Timeline | None
) -> SeriesLayout:
    """With absent rows before each series, and with a timeline after it, up to the last time."""
    low, high = layout.edges[:-1] - before, layout.edges[1:]
    if timeline is not None:
        high = np.minimum(high + after, _latest(layout, high, timeline))
    is_same = not before and np.array_equal(high, layout.edges[1:])
    return layout if is_same or not layout.edges[-1] else layout.spanning(low, high)[0]


def _latest(layout: SeriesLayout, stops: np.ndarray, timeline: Timeline) -> np.ndarray:
    """Where the latest of the series' `stops` falls in each of them."""
    places = stops - layout.firsts
    return layout.firsts + timeline.rows_before_last(0, np.zeros_like(places), places)


def _refuse_window(table: Table, rows: np.ndarray, layout: SeriesLayout, labels: Labels) -> None:
    """Names the first absent step among these stored rows, or else the first NaN."""
    rows = rows[rows >= layout.firsts[layout.series_of(rows)]]  # Padding is not missing.
    if layout.absent is not None and layout.absent[rows].any():
        raise ValueError(describe_hole(rows[layout.absent[rows].argmax()], layout, labels))
    given = layout.given(rows)
    advice = 'Pass on_nan="skip" to leave such windows out, "ffill" to fill inputs, or "mask" to '
    advice += "keep all that is known."
    table.refuse(given, np.isnan(table.take(given)), advice)


def _store(
    table: Table, layout: SeriesLayout, *, as_floats: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The rows in stored order and JAX's dtype, and a mask of those that are absent or hold NaN."""
    dtype = jax.dtypes.canonicalize_dtype(float) if as_floats else _stored_dtype(table)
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
        table.refuse(rows[firsts], np.isnan(values), _NO_STATIC)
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


def _placed(places: np.ndarray) -> jax.Array:
    room = padded(len(places), (), np.int32)
    room[: len(places)] = places
    return jax.device_put(room)


def with_codes(source: WindowSource, labels: Labels, known: Categories) -> WindowSource:
    """These values have the codes 1, 2 and so on, and all others 0."""
    coded = {
        name: dataclasses.replace(column, codes=code_table(labels.values[name], known[name]))
        for name, column in source.coded.items()
    }
    return dataclasses.replace(source, coded=coded) if coded else source


def _searchable(edges: np.ndarray) -> np.ndarray:
    """The padding must sort after every start, for the search in `gather`."""
    room = padded(len(edges), (), np.int32)
    room[:] = np.iinfo(np.int32).max
    room[: len(edges) - 1] = edges[:-1]
    return room


def _has_value(stored: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """A mask of the rows in which any column is known."""
    has_value = ~missing
    if stored.dtype.kind == "f":
        has_value[missing] = any_in_row(~np.isnan(stored[: len(missing)][missing]))
    return has_value


def _with_ends(
    layout: SeriesLayout, is_known: np.ndarray, timeline: Timeline | None
) -> SeriesLayout:
    """Each series ends with its last known target, or with a timeline with the last of any."""
    # The last known row of a series ends a run of known rows, or else the series itself.
    is_last = is_known.copy()
    is_last[:-1] &= ~is_known[1:]
    finals = layout.edges[1:][layout.edges[1:] > 0] - 1
    is_last[finals] = is_known[finals]
    stops = np.concatenate([[0], np.flatnonzero(is_last) + 1])
    ends = stops[np.searchsorted(stops, layout.edges[1:], side="right") - 1]
    ends = np.maximum(ends, layout.firsts)
    if timeline is None or not is_known.any():
        return dataclasses.replace(layout, ends=ends)
    shared = _latest(layout, ends, timeline).clip(ends, layout.edges[1:])
    return dataclasses.replace(layout, ends=shared, lasts=ends)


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
