"""Says why there is no window."""

import numpy as np

from jaxgrad._data.windows.storing import StoredWindows


def why_empty(windows: StoredWindows) -> str:
    """The rest of a sentence that gives the rows which one window needs."""
    geometry, layout = windows.source.geometry, windows.layout
    longest = np.diff(layout.edges).max()
    message = f", and the longest has {longest}."
    if longest < geometry.span:
        return message
    if column := _empty_column(windows):
        return f"{message} But {column} has no value in any row. Fill it in, or leave it out."
    message += (
        f" Those rows must hold no NaN, and the {len(geometry.target_offsets)} with its targets "
        f"must lie in this part, which has {np.ptp(windows.own_rows, 0).max()}."
    )
    if layout.absent is not None:
        message += (
            f" {layout.absent.sum():,} of the {len(layout.absent):,} steps have no row, and count "
            "as NaN. If no row is due then, as on days off, pass a freq= that says so."
        )
    return message


def _empty_column(windows: StoredWindows) -> str | None:
    layout, facts = windows.layout, windows.facts
    for name, notes in (("targets", facts.target_notes), *facts.input_notes):
        count = len(layout.ends) if name == "static" else layout.edges[-1]
        values = np.asarray(windows.source.array(name))[:count].reshape(count, -1)
        is_empty = np.isnan(np.fmax.reduce(values))
        if is_empty.any():
            i = int(is_empty.argmax())
            table = "series" if name == "past" else name
            return f"column {notes.columns[i] if notes.columns else i!r} of {table}"
    return None
