"""Which windows `on_nan` keeps, and why there may be none. Rows are read a slab at a time."""

import dataclasses
import math
from collections.abc import Collection

import numpy as np

from jaxgrad._data.fields import any_in_row
from jaxgrad._data.indices import slabs, spans
from jaxgrad._windows.filling import has_value
from jaxgrad._windows.layout import Labels, describe_hole
from jaxgrad._windows.lazy import on_host
from jaxgrad._windows.roles import ColumnRoles
from jaxgrad._windows.starts import Starts, any_ahead
from jaxgrad._windows.stored import StoredWindows

_CAUSES = {
    "static": "missing static",
    "past": "missing input",
    "targets": "missing target",
    "future": "missing future",
}
"""A window counts under the first that applies."""


def without_spoiled(
    windows: StoredWindows, incomplete: Collection[str], roles: ColumnRoles, labels: Labels
) -> StoredWindows:
    """Of all the windows that fit. Only the roles that are `incomplete` may lack a value."""
    starts, spoiled = windows.starts, {}
    for role, cause in _CAUSES.items():
        if role not in incomplete or not len(starts):
            continue
        kept, lost = [], []
        for part in _slabs(windows, role):
            first, stop = starts.searchsorted(np.array([part.start, part.stop]))
            if first == stop:
                continue
            own = starts[first:stop]
            is_spoiled = _are_spoiled(windows, role, own)
            if windows.facts.spec.on_nan == "raise" and is_spoiled.any():
                _refuse(windows, role, own[is_spoiled.argmax()], roles, labels)
            kept.append(Starts.of(own[~is_spoiled], starts.stride))
            lost.append(Starts.of(own[is_spoiled], starts.stride))
        if any(map(len, lost)):
            starts, spoiled[cause] = Starts.joined(kept), Starts.joined(lost)
    layout = dataclasses.replace(windows.layout, spoiled=spoiled)
    # `between` counts what was dropped. With masks, it would also take the last windows away.
    return windows._replace(layout=layout).between(*windows.own_rows)._replace(starts=starts)


def _slabs(windows: StoredWindows, role: str) -> list[slice]:
    """None is shorter than a window, whose last rows are read with the next slab too."""
    source, total = windows.source, int(windows.layout.edges[-1])
    array = source.series if source.array(role) is None else source.array(role)
    usual = slabs(total, math.prod(array.shape[1:]))[0].stop
    return spans(total, max(usual, source.geometry.span))


def _are_spoiled(windows: StoredWindows, role: str, starts: np.ndarray) -> np.ndarray:
    source, offsets = windows.source, windows.source.geometry.offsets(role)
    rows = np.arange(starts[0] + offsets[0], starts[-1] + offsets[-1] + 1)
    # Nothing would tell a model that its future or a static value is unknown.
    if windows.facts.spec.on_nan != "mask" or role in ("future", "static"):
        return any_ahead(windows.is_missing(role, rows), offsets)[starts - starts[0]]
    if role == "past":
        is_known = any_in_row(source.is_real(rows))
    else:
        is_known = has_value(on_host(source.targets), windows.layout, rows)
    return ~any_ahead(is_known, offsets)[starts - starts[0]]


def _refuse(
    windows: StoredWindows, role: str, start: int, roles: ColumnRoles, labels: Labels
) -> None:
    """Names the first absent step that a window reads in this role, or else the first NaN."""
    layout = windows.layout
    rows = start + np.array(windows.source.geometry.offsets(role))
    rows = rows[rows >= layout.firsts[layout.series_of(rows)]]  # Padding is not missing.
    if (is_absent := layout.is_absent(rows)).any():
        raise ValueError(describe_hole(rows[is_absent.argmax()], layout, labels))
    tables = [roles.targets if role == "targets" else roles.inputs.get(role)]
    for name, column in roles.categories.items():
        if role in column.roles:
            tables.append(column.as_table("series" if role == "past" else role, name))
    advice = 'Pass on_nan="skip" to leave such windows out, "ffill" to fill inputs, or "mask" to '
    advice += "keep all that is known."
    given = layout.given(rows)
    for table in (each for each in tables if each is not None):
        table.refuse(given, np.isnan(table.take(given)), advice)


def why_empty(windows: StoredWindows) -> str:
    """The rest of a sentence that gives the rows which one window needs."""
    geometry, layout = windows.source.geometry, windows.layout
    longest = (layout.edges[1:] - layout.firsts).max()
    message = f", and the longest has {longest}."
    if longest < geometry.span - geometry.padding(windows.facts.spec.min_length):
        return message
    if column := _empty_column(windows):
        return f"{message} But {column} has no value in any row. Fill it in, or leave it out."
    need = "a known input and target" if windows.facts.spec.on_nan == "mask" else "no NaN"
    message += (
        f" Those rows must hold {need}, and the {len(geometry.target_offsets)} with its targets "
        f"must lie in this part, which has {np.ptp(windows.own_rows, 0).max()}."
    )
    if layout.absent is not None and layout.origins is None:  # Padding is absent too.
        absent = layout.absent[:]
        message += (
            f" {absent.sum():,} of the {len(absent):,} steps have no row, and count "
            "as NaN. If no row is due then, as on days off, pass a freq= that says so."
        )
    return message


def _empty_column(windows: StoredWindows) -> str | None:
    layout, facts = windows.layout, windows.facts
    for name, notes in (("targets", facts.target_notes), *facts.input_notes):
        count = len(layout.ends) if name == "static" else layout.edges[-1]
        stored = on_host(windows.source.array(name))
        width = math.prod(stored.shape[1:])
        highest = [np.fmax.reduce(stored[part].reshape(-1, width)) for part in slabs(count, width)]
        is_empty = np.isnan(np.fmax.reduce(highest))
        if is_empty.any():
            i = int(is_empty.argmax())
            table = "series" if name == "past" else name
            return f"column {notes.columns[i] if notes.columns else i!r} of {table}"
    return None
