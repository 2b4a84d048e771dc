"""Stores the caller's tables in the order of a layout: checked, cast and with holes filled."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.fields import Field
from jaxgrad._data.indices import slabs, spread_over
from jaxgrad._data.questions import WindowSpec
from jaxgrad._data.tables import Table, flattened_column, merged_neighbours, rounded_integer
from jaxgrad._models.layers import default_float
from jaxgrad._windows import filling
from jaxgrad._windows.calendar import Timeline
from jaxgrad._windows.codes import NOT_STATIC, CodedColumn, code_table, stored_places, with_holes
from jaxgrad._windows.dropping import without_spoiled
from jaxgrad._windows.layout import Labels, SeriesLayout
from jaxgrad._windows.lazy import HostArray, LazyArray, on_host, windows_in, windows_of
from jaxgrad._windows.roles import ColumnRoles
from jaxgrad._windows.source import Geometry, WindowSource, room_for, searchable, written_out
from jaxgrad._windows.starts import Starts
from jaxgrad._windows.stored import StoredWindows, TableNotes, WindowFacts, keeps_unknown_targets

_NO_STATIC = 'Its series has no value there. Fill it in, or pass on_nan="skip" to leave it out.'


def store_windows(
    roles: ColumnRoles, layout: SeriesLayout, labels: Labels, geometry: Geometry, spec: WindowSpec
) -> StoredWindows:
    """Stores the tables, and lists the windows that fit in a series and that `on_nan` keeps."""
    x, y, on_nan, stride = roles.inputs["past"], roles.targets, spec.on_nan, spec.stride
    tables = {"past": x, "targets": y}
    if "future" in roles.inputs:
        tables["future"] = roles.inputs["future"]
    is_masked, padding = on_nan == "mask", geometry.padding(spec.min_length)
    has_marks = is_masked or spec.min_length is not None
    # With masks, a series that stops early has unknown targets while the others go on.
    timeline = labels.timeline if is_masked and roles.time is not None else None
    has_holes = layout.absent is not None or timeline is not None
    layout = _with_margins(layout, padding, max(geometry.horizon - 1, 0), timeline)
    if not any(table.is_streamed for table in tables.values()):
        layout = layout.written_out()

    arrays: dict[str, HostArray] = {}
    incomplete = set()
    for role, table in tables.items():
        # Targets are not filled, so they are the inputs' own array only if those are not either.
        is_filled = has_marks or (on_nan == "ffill" and "past" in incomplete)
        if role == "targets" and y is x and not is_filled:
            arrays[role], has_nan = arrays["past"], "past" in incomplete
        else:
            as_floats = role == "targets" and keeps_unknown_targets(on_nan, geometry, y.row_size)
            dtype = default_float() if as_floats else _stored_dtype(table)
            has_nan = _check_finite(table, dtype)
            arrays[role] = _kept(_arranged(table, layout, dtype), table)
        if has_nan or has_holes:
            incomplete.add(role)
    # With `time`, `future` or `static`, last rows that lack their targets are steps still to come.
    # Without, a NaN at the end of a series is as missing as any other.
    may_look_ahead = roles.time is not None or spec.future or spec.static
    if may_look_ahead and geometry.horizon and "targets" in incomplete:
        layout = _with_ends(layout, arrays["targets"], timeline)

    for role in ("past", "future"):
        if role == "past" and has_marks:
            holes = filling.Holes(arrays[role], layout, has_nan=role in incomplete)
            arrays[role], arrays["observed"] = (_kept(a, x) for a in holes.filled_and_marked())
        elif role in incomplete and on_nan in filling.FILLING:
            arrays[role] = _kept(filling.Holes(arrays[role], layout).filled_forward(), tables[role])
    coded = _store_categories(roles, layout, on_nan)
    incomplete.update(role for column in coded.values() for role in column.roles)
    if "static" in roles.inputs:
        arrays["static"] = _store_static(roles.inputs["static"], layout, on_nan)
        arrays["edges"] = searchable(layout.edges)
        if np.isnan(arrays["static"][: len(layout.ends)]).any():
            incomplete.add("static")
    source = WindowSource(arrays.pop("past"), geometry=geometry, coded=coded, **arrays)

    # Padded windows keep in step with those that start at the series' first row.
    firsts = layout.firsts - padding // stride * stride
    stops = (layout.edges[1:] if is_masked else layout.ends) - geometry.span + 1
    starts = Starts.stepping(firsts, stops, min(stride, np.iinfo(np.int32).max))
    notes = {name: _take_notes(table) for name, table in roles.inputs.items()}
    facts = WindowFacts(
        tuple(sorted(notes.items())),
        notes["past"] if y is x else _take_notes(y),
        roles.target_channels,
        spec,
        has_time=roles.time is not None,
        given_rows=len(y),
    )
    every = StoredWindows(source, starts, layout, np.stack([layout.firsts, layout.ends]), facts)
    return without_spoiled(every, incomplete, roles, labels)._replace(source=source.placed())


def ending_at(whole: StoredWindows, stops: np.ndarray) -> StoredWindows:
    """A copy of the rows of one window for each series i, whose inputs end before stops[i].

    That may be past the series' end. The steps up to there are then missing, as holes are.
    """
    source, needed = whole.source, whole.source.geometry.input_offsets[-1] + 1
    layout, places = whole.layout.spanning(stops - needed, stops - needed + source.geometry.span)
    layout, rows = layout.written_out(), places[:]
    stops = layout.edges[:-1] + needed
    # A series that ended before its window began is not filled.
    ends = np.where(layout.ends > layout.edges[:-1], np.maximum(layout.ends, stops), layout.ends)
    layout = dataclasses.replace(layout, ends=ends, lasts=stops)
    assert layout.absent is not None

    arrays: dict[str, Any] = {} if source.edges is None else {"edges": searchable(layout.edges)}
    for name in ("series", "targets", "future", "observed"):
        if (array := getattr(source, name)) is not None:
            arrays[name] = written_out(on_host(array)[rows])
    if "observed" in arrays:
        marks, is_later = arrays["observed"], np.flatnonzero(layout.absent[:])
        marks[is_later] = np.where(marks[is_later] == filling.REAL, filling.FILLED, marks[is_later])
    elif whole.facts.spec.on_nan == "ffill":
        arrays["series"] = written_out(filling.Holes(arrays["series"], layout).filled_forward())
    coded = {}
    for name, column in source.coded.items():
        own = np.asarray(column.places)[rows]
        if "static" not in column.roles:
            own = with_holes(own, layout, whole.facts.spec.on_nan)
        coded[name] = dataclasses.replace(column, places=written_out(own))
    source = dataclasses.replace(source, coded=coded, **arrays).placed()
    own_rows = np.stack([layout.firsts.clip(layout.edges[:-1], stops), stops])
    return whole._replace(source=source, layout=layout, own_rows=own_rows)


def _with_margins(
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


def _with_ends(layout: SeriesLayout, targets: HostArray, timeline: Timeline | None) -> SeriesLayout:
    """Each series ends with its last known target, or with a timeline with the last of any."""
    ends = layout.firsts.copy()
    for part in slabs(layout.edges[-1], math.prod(targets.shape[1:])):
        rows = np.arange(part.start, part.stop)
        if len(known := rows[filling.has_value(targets, layout, rows)]):
            low, last = layout.series_of(known[[0, -1]])
            # For a series with no known row here, this finds one that comes before its first.
            lasts = known[np.searchsorted(known, layout.edges[low + 1 : last + 2]) - 1]
            ends[low : last + 1] = np.maximum(ends[low : last + 1], lasts + 1)
    if timeline is None or np.array_equal(ends, layout.firsts):
        return dataclasses.replace(layout, ends=ends)
    shared = _latest(layout, ends, timeline).clip(ends, layout.edges[1:])
    return dataclasses.replace(layout, ends=shared, lasts=ends)


def _kept(array: LazyArray, table: Table) -> HostArray:
    """An array that is made from a table, in memory unless that is a memmap."""
    return array if table.is_streamed and len(table) else written_out(array)


def _arranged(table: Table, layout: SeriesLayout, dtype: np.dtype) -> LazyArray:
    """The rows in stored order. Among floats, an absent step is NaN."""
    shape = int(layout.edges[-1]), *table.values.shape[1:]
    return LazyArray(shape, dtype, functools.partial(_read_arranged, table, layout, dtype))


def _read_arranged(
    table: Table, layout: SeriesLayout, dtype: np.dtype, starts: np.ndarray, offsets: range
) -> np.ndarray:
    if layout.order is None:
        values = windows_of(table, starts, offsets)
    else:
        values = table.take(windows_in(layout.order, starts, offsets))
    values = values.astype(dtype, copy=False)
    if layout.absent is not None and dtype.kind == "f":
        values[windows_in(layout.absent, starts, offsets)] = np.nan
    return values


def _check_finite(table: Table, dtype: np.dtype) -> bool:
    """Refuses an infinity, and tells whether there is a NaN."""
    has_nan = False
    for part in () if table.is_integer else slabs(len(table), table.row_size):
        with np.errstate(over="ignore"):
            values = table.take(part).astype(dtype, copy=False)
        if not np.isfinite(values).all():
            expected = f"Values must be finite in {dtype}; mark missing ones with NaN."
            table.refuse(part, np.isinf(values), expected)
            has_nan = True
    return has_nan


def _store_categories(
    roles: ColumnRoles, layout: SeriesLayout, on_nan: str
) -> dict[str, CodedColumn]:
    coded = {}
    for name, column in roles.categories.items():
        places = stored_places(name, column, layout, on_nan)
        if "static" in column.roles and on_nan == "raise" and not places.all():
            rows = layout.given(np.flatnonzero(places == 0))
            column.as_table("static", name).refuse(rows, np.array([[True]]), _NO_STATIC)
        coded[name] = CodedColumn(written_out(places), code_table(column.values, ()), column.roles)
    return coded


def _store_static(table: Table, layout: SeriesLayout, on_nan: str) -> np.ndarray:
    """One row for each series."""
    firsts, total = layout.edges[:-1], layout.edges[-1]
    stored = room_for(len(firsts), table.values.shape[1:], _stored_dtype(table))
    rows, values = layout.given(np.arange(total)), table.take(slice(None))
    for number in range(table.row_size if total else 0):
        column = values[rows, number]
        # `fmin` passes over NaN, so it is enough for one row of a series to have the value.
        lowest = np.fmin.reduceat(column, firsts)
        varies = lowest < np.fmax.reduceat(column, firsts)
        if varies.any():
            series = varies.argmax()
            own = slice(layout.edges[series], layout.edges[series + 1])
            at = own.start + np.sort([np.nanargmin(column[own]), np.nanargmax(column[own])])
            cells = (f"{column[i]} at row {rows[i]}" for i in at)
            raise ValueError(NOT_STATIC.format(table.column_name(number), *cells))
        with np.errstate(over="ignore"):
            stored[: len(firsts), number] = lowest
    values = stored[: len(firsts)]
    if np.isinf(values).any():
        table.refuse(rows[firsts], np.isinf(values), f"Values must be finite in {values.dtype}.")
    if on_nan == "raise" and np.isnan(values).any():
        table.refuse(rows[firsts], np.isnan(values), _NO_STATIC)
    return stored


def _stored_dtype(table: Table) -> np.dtype:
    """Integers stay integers where they fit, because they may be labels or tokens."""
    whole = jax.dtypes.canonicalize_dtype(int)
    if np.can_cast(table.values.dtype, whole):
        return whole
    limits, parts = np.iinfo(whole), map(table.take, slabs(len(table), table.row_size))
    fits = (
        limits.min <= int(a.min(initial=0)) and int(a.max(initial=0)) <= limits.max for a in parts
    )
    return whole if table.is_integer and all(fits) else default_float()


def _take_notes(table: Table) -> TableNotes:
    """Warns at once of what storing the table loses."""
    stored = _stored_dtype(table)
    lost = _lost_in(table, stored) if stored.kind == "f" else None
    if lost:
        checks.warn(lost)
    later = None if lost or stored == np.float32 else _lost_in(table, np.dtype(np.float32))
    return TableNotes(table.columns, later)


def _lost_in(table: Table, dtype: np.dtype) -> str | None:
    if table.values.dtype == dtype or table.values.dtype.itemsize < 4:
        return None
    lost = flattened_column(table, spread_over(len(table)), dtype)
    lost = lost or merged_neighbours(table, dtype)
    field = Field(table.values.shape[1:], dtype)
    has_integers = table.is_integer or any(table.integer_columns)
    for part in slabs(len(table), table.row_size) if has_integers else ():
        lost = lost or rounded_integer(table, part, table.take(part), field)
    return lost
