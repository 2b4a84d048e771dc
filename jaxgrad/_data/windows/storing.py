"""Puts the tables on the device, and finds the windows that can be read from them."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._data import series as storage
from jaxgrad._data.fields import any_in_row
from jaxgrad._data.geometry import Geometry, WindowSource, touches
from jaxgrad._data.indices import stepping_through
from jaxgrad._data.series import Notes, Provenance
from jaxgrad._data.tables import Table
from jaxgrad._data.windows.arranging import describe_hole
from jaxgrad._data.windows.labels import Labels
from jaxgrad._data.windows.roles import Roles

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
