"""Puts the tables on the device, and finds the windows that can be read from them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import ModelInput, Shape
from jaxgrad._data import series as storage
from jaxgrad._data.fields import any_in_row
from jaxgrad._data.indices import stepping_through
from jaxgrad._data.series import Notes, Provenance
from jaxgrad._data.tables import Table
from jaxgrad._windows.arranging import describe_hole
from jaxgrad._windows.roles import Roles
from jaxgrad._windows.timeline import Labels

# Which rows a window reads, and the gather that reads them on the device.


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


def touches(marked: np.ndarray, starts: np.ndarray, offsets: range) -> np.ndarray:
    """For each start, whether it has a marked row at one of `offsets`."""
    if not marked.any():
        return np.zeros(len(starts), bool)
    return _window_any(marked, offsets)[offsets[0] :][starts]


def rows_read(total: int, starts: np.ndarray, offsets: range) -> np.ndarray:
    """A mask of the rows that lie at one of `offsets` from one of `starts`."""
    firsts = np.zeros(total, bool)
    firsts[offsets[0] :][starts] = True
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


def _slices(array: jax.Array, starts: jax.Array, offsets: range) -> jax.Array:
    # One contiguous copy a window is many times faster than indexing row by row.
    def window(start: jax.Array) -> jax.Array:
        size = offsets[-1] - offsets[0] + 1
        rows = jax.lax.dynamic_slice_in_dim(array, start + offsets[0], size)
        return jax.lax.slice_in_dim(rows, 0, size, offsets.step)

    return jax.vmap(window)(starts)


# Puts the tables on the device, and finds the windows that can be read from them.

_NAN_ADVICE = 'Pass on_nan="skip" to leave such windows out, or "ffill" to fill inputs.'


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of some windows besides their arrays. It is static under `jax.jit`."""

    input_notes: tuple[tuple[str, Notes], ...]
    target_notes: Notes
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
    layout: Provenance
    own_rows: np.ndarray
    """Of series i, rows own_rows[0, i] to own_rows[1, i] belong to this part of a split."""
    facts: Facts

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
    layout: Provenance,
    labels: Labels,
    geometry: Geometry,
    *,
    stride: int,
    on_nan: str,
) -> StoredWindows:
    x, y, future = roles.inputs["past"], roles.targets, roles.inputs.get("future")
    past, x_missing = storage.store(x, layout)
    is_shared = y is x and not (on_nan == "ffill" and x_missing.any())  # Targets are not filled.
    targets, y_missing = (past, x_missing) if is_shared else storage.store(y, layout)
    # Without these, a NaN at the end of a series is as missing as any other.
    may_look_ahead = roles.time is not None or len(roles.inputs) > 1
    if may_look_ahead and geometry.horizon:
        layout = dataclasses.replace(layout, ends=_known_ends(targets, y_missing, layout))

    arrays = {"past": past}
    reads = [(x, x_missing, geometry.input_offsets), (y, y_missing, geometry.target_offsets)]
    if on_nan == "ffill":
        storage.fill_forward(past, x_missing, layout)
    if future is not None:
        arrays["future"], future_missing = storage.store(future, layout)
        reads.append((future, future_missing, geometry.target_offsets))
        if on_nan == "ffill":
            storage.fill_forward(arrays["future"], future_missing, layout)

    firsts, stops = layout.edges[:-1], layout.ends - geometry.span + 1
    if "static" in roles.inputs:
        arrays["static"], is_unknown = _store_static(roles.inputs["static"], layout, on_nan)
        arrays["edges"] = storage.padded(len(layout.edges), (), np.int32)
        arrays["edges"][:] = np.iinfo(np.int32).max
        arrays["edges"][: len(firsts)] = firsts
        stops = np.where(is_unknown, firsts, stops)
    starts = stepping_through(firsts, stops, stride)
    for table, missing, offsets in reads:
        spoiled = touches(missing, starts, offsets)
        if spoiled.any() and on_nan == "raise":
            rows = starts[spoiled.argmax()] + np.array(offsets)
            if layout.absent is not None and layout.absent[rows].any():
                raise ValueError(describe_hole(rows[layout.absent[rows].argmax()], layout, labels))
            table.refuse(layout.given(rows), np.isnan(table.take(layout.given(rows))), _NAN_ADVICE)
        starts = starts[~spoiled] if spoiled.any() else starts

    placed = jax.device_put(arrays)
    targets_placed = placed["past"] if is_shared else jax.device_put(targets)
    source = WindowSource(placed.pop("past"), targets_placed, geometry, **placed)
    notes = {name: storage.take_notes(table) for name, table in roles.inputs.items()}
    target_notes = notes["past"] if y is x else storage.take_notes(y)
    facts = Facts(
        tuple(sorted(notes.items())),
        target_notes,
        roles.target_channels,
        on_nan,
        stride,
        has_time=roles.time is not None,
    )
    return StoredWindows(source, starts, layout, np.stack([firsts, layout.ends]), facts)


def _known_ends(targets: np.ndarray, missing: np.ndarray, layout: Provenance) -> np.ndarray:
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


def _store_static(table: Table, layout: Provenance, on_nan: str) -> tuple[np.ndarray, np.ndarray]:
    """One row for each series, and a mask of the series that have no value in some column."""
    firsts, total = layout.edges[:-1], layout.edges[-1]
    stored = storage.padded(len(firsts), table.values.shape[1:], storage.stored_dtype(table))
    rows = layout.given(np.arange(total))
    for number in range(table.row_size if total else 0):
        column = np.asarray(table.values)[rows, number]
        lowest = np.fmin.reduceat(column, firsts)
        varies = lowest < np.fmax.reduceat(column, firsts)
        if varies.any():
            own = slice(*layout.edges[varies.argmax() :][:2])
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
