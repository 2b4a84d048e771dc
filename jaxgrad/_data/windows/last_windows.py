"""Each series' last input window, to forecast from."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.fields import any_in_row
from jaxgrad._data.windows.labels import Labels
from jaxgrad._data.windows.storing import StoredWindows

_USE_AHEAD = "ahead() leaves such series out, and its to_frame says which forecast is whose."


class _Lack(NamedTuple):
    """Some series that have no last window, for one reason."""

    series: np.ndarray
    reason: str
    """It follows the series' names."""
    about_first: str
    """The same as an error about the first of them."""


def latest(whole: StoredWindows, labels: Labels) -> np.ndarray | dict[str, np.ndarray]:
    if not whole.facts.has_targets:
        return whole.source.inputs_on_host(whole.starts)
    starts, lacks = _last_starts(whole, labels)
    if lacks:
        raise ValueError(f"{lacks[0].about_first} {_USE_AHEAD if len(starts) else ''}".strip())
    return whole.source.inputs_on_host(starts)


def ahead(whole: StoredWindows, labels: Labels) -> StoredWindows:
    starts, lacks = _last_starts(whole, labels)
    reasons = " ".join(f"In {labels.listing(lack.series)}, {lack.reason}" for lack in lacks)
    if not len(starts):
        raise ValueError(f"There is no window to forecast from. {reasons}")
    if lacks:
        total = len(whole.layout.ends)
        checks.warn(f"ahead() leaves out {total - len(starts):,} of {total:,} series. {reasons}")
    return whole._replace(starts=starts, facts=dataclasses.replace(whole.facts, has_targets=False))


def _last_starts(whole: StoredWindows, labels: Labels) -> tuple[np.ndarray, list[_Lack]]:
    """The starts of the series that have a last window, and why the others have none."""
    source, layout, geometry = whole.source, whole.layout, whole.source.geometry
    needed = geometry.input_offsets[-1] + 1
    starts = whole.own_rows[1] - needed
    series, lacks = np.arange(len(starts)), []

    def name(i: int) -> str:
        return labels.listing(np.array([i]))

    is_short = starts < layout.edges[:-1]
    if is_short.any():
        i = int(is_short.argmax())
        error = (
            f"An input window needs {needed} rows, but series {i} has "
            f"{whole.own_rows[1, i] - layout.edges[i]}"
            + (f" (its id is {labels.id_of(i)!r})." if labels.ids else ".")
        )
        reason = f"there are fewer than the {needed} rows that an input window needs."
        if np.any(is_short & (layout.ends < layout.edges[1:])):
            uncounted = " Rows after the last known target do not count."
            reason, error = reason + uncounted, error + uncounted
        lacks.append(_Lack(series[is_short], reason, error))
        series = series[~is_short]

    rows = starts[series, None] + geometry.input_offsets
    is_missing = whole.is_missing("past", rows)
    is_spoiled = is_missing.any(axis=1)
    if is_spoiled.any():
        row = rows[is_missing][:1]
        where = "an absent step after" if whole.is_blank("past", row)[0] else "NaN at"
        cure = 'Fill it in, or pass on_nan="ffill" if it has a past to be filled from.'
        error = (
            f"The latest window has {where} row {layout.given(row)[0]}, in "
            f"{name(series[is_spoiled][0])}. {cure}"
        )
        lacks.append(_Lack(series[is_spoiled], f"the last window lacks a value. {cure}", error))
        series = series[~is_spoiled]

    unknown = {}
    if source.future is not None:
        rows = starts[series, None] + geometry.target_offsets
        is_beyond = rows >= layout.edges[series + 1, None]
        is_missing = is_beyond | whole.is_missing("future", np.where(is_beyond, 0, rows))
        reason = (
            f"the future columns are not known for all {rows.shape[1]} steps to forecast. Add a "
            "row for each step, with its future values and NaN for the targets."
        )
        unknown[reason] = series[is_missing.any(axis=1)]
    if source.static is not None:
        is_unknown = any_in_row(np.isnan(np.asarray(source.static)[series]))
        unknown["a static column has no value. Fill it in."] = series[is_unknown]
    for reason, lacking in unknown.items():
        if len(lacking):
            lacks.append(_Lack(lacking, reason, f"In {name(lacking[0])}, {reason}"))
            series = np.setdiff1d(series, lacking)
    return starts[series].astype(np.int32), lacks
