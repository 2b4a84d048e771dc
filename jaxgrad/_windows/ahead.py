"""The last window of each series, to forecast from."""

import dataclasses
import numbers
from typing import NamedTuple

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.fields import any_in_row
from jaxgrad._windows.calendar import EvenTimeline
from jaxgrad._windows.layout import Labels
from jaxgrad._windows.lazy import rows_at
from jaxgrad._windows.starts import Starts
from jaxgrad._windows.storage import ending_at
from jaxgrad._windows.stored import StoredWindows
from jaxgrad._windows.times import read_moment

_USE_AHEAD = "ahead() leaves such series out, and its to_frame says which forecast is whose."


def ahead(whole: StoredWindows, labels: Labels, cutoff: object) -> StoredWindows:
    """The last window of each series that has one, with a warning of those that have none."""
    if cutoff is not None:
        whole = ending_at(whole, whole.layout.firsts + _rows_up_to(cutoff, labels))
    starts, lacks = _last_starts(whole, labels, has_cutoff=cutoff is not None)
    reasons = " ".join(f"In {labels.listing(lack.series)}, {lack.reason}" for lack in lacks)
    if not len(starts):
        raise ValueError(f"There is no window to forecast from. {reasons}")
    if lacks:
        total = len(whole.layout.ends)
        checks.warn(f"ahead() leaves out {total - len(starts):,} of {total:,} series. {reasons}")
    if cutoff is None:
        _warn_of_early_ends(whole, labels, starts)
    dropped = tuple((lack.cause, len(lack.series)) for lack in lacks)
    facts = dataclasses.replace(whole.facts, has_targets=False, dropped=dropped)
    return whole._replace(starts=Starts.of(starts, whole.starts.stride), facts=facts)


def latest(whole: StoredWindows, labels: Labels) -> np.ndarray | dict[str, np.ndarray]:
    """The inputs of those windows. Arrays carry no ids, so no series may be left out."""
    if not whole.facts.has_targets:
        return whole.source.inputs(whole.starts[:])
    starts, lacks = _last_starts(whole, labels)
    if lacks:
        raise ValueError(f"{lacks[0].about_first} {_USE_AHEAD if len(starts) else ''}".strip())
    _warn_of_early_ends(whole, labels, starts)
    return whole.source.inputs(starts)


def _rows_up_to(cutoff: object, labels: Labels) -> np.ndarray | int:
    """How many steps each series has up to and including a cutoff, as `to_frame` would show it."""
    timeline = labels.timeline
    if timeline is None:
        if not isinstance(cutoff, numbers.Integral):
            raise TypeError(
                f"cutoff must be a row's position, since these windows have no times, but got "
                f"{cutoff!r}. To forecast from a date, pass time= to Windows."
            )
        return checks.integer("cutoff", cutoff, minimum=0) + 1
    if isinstance(cutoff, float):
        raise TypeError(f"cutoff must be a time, as the series' own are, but got {cutoff}.")
    moment = read_moment(cutoff, timeline.times)
    counts = timeline.rows_before(moment + 1)
    if isinstance(timeline, EvenTimeline):  # An offset of pandas is only listed as far as the data.
        following = timeline.moments(np.arange(len(counts)), counts.clip(0))
        if following.min() <= moment:
            raise ValueError(f"The cutoff {cutoff} is past the data. Add rows for the steps to it.")
    return counts


def _warn_of_early_ends(whole: StoredWindows, labels: Labels, starts: np.ndarray) -> None:
    timeline, series = labels.timeline, whole.layout.series_of(starts)
    if timeline is None:
        return
    places = starts + whole.source.geometry.input_offsets[-1] - whole.layout.firsts[series]
    moments = timeline.moments(series, places)
    early = series[moments < moments.max()]
    if len(early):
        first, last = map(timeline.times.show, (moments.min(), moments.max()))
        cutoff = last if timeline.times.kind == "number" else repr(last)
        checks.warn(
            f"{len(early):,} of {len(series):,} series end before {last}, as early as {first}, so "
            f"their forecasts start in the past: {labels.listing(early)}. To forecast all from one "
            f"moment, use ahead(cutoff={cutoff})."
        )


class _Lack(NamedTuple):
    """Some series that have no last window, for one reason."""

    series: np.ndarray
    cause: str
    """Its key in `dropped`."""
    reason: str
    """It follows the series' names."""
    about_first: str
    """The same as an error about the first of them."""


def _last_starts(
    whole: StoredWindows, labels: Labels, *, has_cutoff: bool = False
) -> tuple[np.ndarray, list[_Lack]]:
    """The starts of the series that have a last window, and why the others have none."""
    source, layout, geometry = whole.source, whole.layout, whole.source.geometry
    stops = np.minimum(whole.own_rows[1], layout.known_ends)
    starts = stops - geometry.input_offsets[-1] - 1
    needed = geometry.input_offsets[-1] + 1 - geometry.padding(whole.facts.spec.min_length)
    series, lacks = np.arange(len(starts)), []

    def name(i: int) -> str:
        return labels.listing(np.array([i]))

    is_short = stops - layout.firsts < needed
    if is_short.any():
        i = int(is_short.argmax())
        error = (
            f"An input window needs {needed} rows, but series {i} has "
            f"{stops[i] - layout.firsts[i]}"
            + (f" (its id is {labels.id_of(i)!r})." if labels.ids else ".")
        )
        reason = f"there are fewer than the {needed} rows that an input window needs."
        if not has_cutoff and np.any(is_short & (layout.known_ends < layout.edges[1:])):
            uncounted = " Rows after the last known target do not count."
            reason, error = reason + uncounted, error + uncounted
        if whole.facts.spec.min_length is None:
            reason += " Pass min_length= to Windows to pad them."
        lacks.append(_Lack(series[is_short], "short history", reason, error))
        series = series[~is_short]

    rows = rows_at(starts[series], geometry.input_offsets)
    is_missing = whole.is_missing("past", rows)
    is_spoiled = is_missing.any(axis=1)
    if is_spoiled.any():
        row = rows[is_missing][:1]
        where = "an absent step after" if whole.is_blank("past", row)[0] else "NaN at"
        cure = 'Fill it in, or pass on_nan="mask", or "ffill" if it has a past to be filled from.'
        error = (
            f"The latest window has {where} row {layout.given(row)[0]}, in "
            f"{name(series[is_spoiled][0])}. {cure}"
        )
        reason = f"the last window lacks a value. {cure}"
        lacks.append(_Lack(series[is_spoiled], "missing input", reason, error))
        series = series[~is_spoiled]

    def leave_out(is_lacking: np.ndarray, cause: str, reason: str) -> np.ndarray:
        if len(lacking := series[is_lacking]):
            lacks.append(_Lack(lacking, cause, reason, f"In {name(lacking[0])}, {reason}"))
        return series[~is_lacking]

    if source.observed is not None:
        is_blind = ~any_in_row(source.is_real(rows_at(starts[series], geometry.input_offsets)))
        series = leave_out(is_blind, "missing input", "the last window has no known value.")
    if source.has("future"):
        rows = rows_at(starts[series], geometry.target_offsets)
        is_beyond = rows >= layout.edges[series + 1, None]
        # Row 0 stands in for those beyond a series, which may lie outside the array.
        is_missing = is_beyond | whole.is_missing("future", np.where(is_beyond, 0, rows))
        reason = (
            f"the future columns are not known for all {rows.shape[1]} steps to forecast. Add a "
            "row for each step, with its future values and NaN for the targets."
        )
        series = leave_out(is_missing.any(axis=1), "missing future", reason)
    if source.has("static"):
        reason = "a static column has no value. Fill it in."
        series = leave_out(whole.is_missing("static", starts[series]), "missing static", reason)
    return starts[series], lacks
