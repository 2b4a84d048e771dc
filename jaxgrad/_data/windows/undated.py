"""Without `time`, windows count rows. The frame may still show that this is a mistake."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.series import Provenance
from jaxgrad._data.windows.frames import Column, Frame
from jaxgrad._data.windows.frequency import Frequency, find_calendar
from jaxgrad._data.windows.labels import Labels
from jaxgrad._data.windows.roles import Roles
from jaxgrad._data.windows.sorted_times import SortedTimes, within_series
from jaxgrad._data.windows.timeline import EvenTimeline, Timeline, UnevenTimeline
from jaxgrad._data.windows.times import Times, readings_of
from jaxgrad._types import External

_AS_THEY_ARE = "To take the rows as they are, pass frame.reset_index(drop=True)."


class _TimeColumn(NamedTuple):
    """A column that may be the series' time."""

    column: Column
    readings: list[Times]

    @property
    def is_numeric(self) -> bool:
        return self.readings[0].type.kind == "number"


def inspect_undated(roles: Roles, layout: Provenance, labels: Labels) -> Labels:
    """Warns of what the index or an unused column shows, and adds its times to the labels."""
    frame = roles.frame
    if len(roles.targets) < 2:
        return labels
    levels = []
    if frame.library == "pandas":
        _require_rising_dates(frame, layout)
        levels = _varying_levels(frame.data.index, layout)
    dates_first = sorted(_candidates(roles, levels), key=lambda each: each.is_numeric)
    for column, readings in dates_first:
        labelled = dataclasses.replace(labels, time_name=column.name)
        freq = None if roles.groups else frame.business_days(column.name)
        findings = [_inspect(each, layout, labelled, freq) for each in readings]
        troubles = [trouble for _, trouble in findings]
        if len(levels) > 1 and all(troubles):
            continue  # This level may be an id.
        if all(troubles):
            is_level = column.name not in frame.columns
            checks.warn(f"{troubles[0]} {_AS_THEY_ARE if is_level else 'Or drop the column.'}")
        _warn_of_several_levels(frame, levels)
        timeline = findings[0][0] if len(findings) == 1 else None
        return dataclasses.replace(labelled, timeline=timeline) if timeline else labels
    _warn_of_several_levels(frame, levels)
    if len(levels) == 1:
        _warn_of_repeats(frame, levels[0], layout)
    return labels


def _require_rising_dates(frame: Frame, layout: Provenance) -> None:
    for level, name in enumerate(frame.levels):
        index = frame.data.index.get_level_values(level)
        if not type(index).__name__.startswith(("Datetime", "Period", "Timedelta")):
            continue
        times = _in_stored_order(index.asi8, layout)
        stalls = np.flatnonzero((times[1:] <= times[:-1]) & within_series(layout.edges))
        if len(stalls):
            before, row = layout.given(stalls[0] + np.arange(2))
            raise ValueError(
                f"The time index does not rise at row {row}: {index[row]} follows {index[before]}. "
                f"Pass time={name!r} to have it sorted, and groups= if there are several series."
            )


def _varying_levels(index: External, layout: Provenance) -> list[int]:
    """The levels of the index that change within a series."""
    if type(index).__name__ == "RangeIndex":
        return [] if index.name is None else [0]
    if index.nlevels == 1 and index.is_unique:
        return [0]
    follows = within_series(layout.edges)
    by_level = index.codes if type(index).__name__ == "MultiIndex" else [index.factorize()[0]]
    stored = (_in_stored_order(np.asarray(codes), layout) for codes in by_level)
    return [i for i, codes in enumerate(stored) if np.any((codes[1:] != codes[:-1]) & follows)]


def _candidates(roles: Roles, levels: list[int]) -> Iterator[_TimeColumn]:
    """The index levels and the unused columns that hold times, with their readings."""
    frame = roles.frame
    columns = []
    for level in reversed(levels):
        # Plain row numbers are shuffled by any sort and thinned by any filter.
        is_named = frame.data.index.names[level] is not None or len(frame.levels) > 1
        columns.append((frame.level(level), is_named))
    columns += [
        (frame.column(name), False) for name in roles.unused if frame.columns.count(name) == 1
    ]
    for column, may_be_numbers in columns:
        with contextlib.suppress(ValueError):
            readings_of(column.take(np.arange(2)))  # A column of other text fails fast.
            readings = readings_of(column)
            is_time = may_be_numbers or readings[0].type.kind != "number"
            if is_time and not readings[0].is_missing.any():
                yield _TimeColumn(column, readings)


def _inspect(
    times: Times, layout: Provenance, labels: Labels, freq: Frequency
) -> tuple[Timeline | None, str | None]:
    """The timeline if the times rise, and a warning unless they are evenly spaced too."""
    moments, name = _in_stored_order(times.moments, layout), labels.time_name
    given = np.arange(len(moments), dtype=np.int32) if layout.order is None else layout.order
    rows = SortedTimes(moments, times.type, layout.edges, given, labels)
    stalls = rows.follows & (moments[1:] <= moments[:-1])
    if stalls.any():
        i = int(stalls.argmax())
        return None, (
            f"Rows are taken to be in time order, but in {name!r}, {rows.place(i + 1)} follows "
            f"{rows.place(i)}. Pass time={name!r} to have them sorted, and groups= if they hold "
            "several series."
        )
    uneven = UnevenTimeline(times.type, moments, layout.edges)
    if not rows.follows.any():
        return uneven, None
    calendar = find_calendar(moments, rows.follows, times.type, freq)
    counts = calendar.counts(moments)
    jumps = rows.follows & (np.diff(counts) != calendar.step)
    jumps |= rows.follows & (calendar.moments(counts) != moments)[1:]
    if not jumps.any():
        return EvenTimeline(calendar, counts[layout.edges[:-1]]), None
    i = int(jumps.argmax())
    return uneven, (
        f"Windows count rows, but {name!r} is not evenly spaced: {rows.place(i + 1)} follows "
        f"{rows.place(i)}, where the usual step is {calendar.describe_step()}. Pass time={name!r}, "
        "so that absent steps count as missing rows."
    )


def _warn_of_several_levels(frame: Frame, levels: list[int]) -> None:
    if len(levels) > 1:
        *ids, time = (frame.levels[level] for level in levels)
        checks.warn(
            f"The index has the levels {checks.listing([*ids, time])}, which all change within "
            "what is taken as one series, so windows may cross from one series into the next. "
            f"Name the ids and the time, as in groups={ids!r}, time={time!r}. {_AS_THEY_ARE}"
        )


def _warn_of_repeats(frame: Frame, level: int, layout: Provenance) -> None:
    """An index that starts again, or that holds ids, is a sign of several series."""
    if frame.data.index.is_unique:
        return
    column = frame.level(level)
    codes, distinct = column.factorize()
    series = layout.series_of(np.arange(len(codes)))
    keys = series * (len(distinct) + 1) + _in_stored_order(codes, layout)
    order = np.argsort(keys, kind="stable")
    repeats = order[1:][np.diff(keys[order]) == 0]
    if len(repeats):
        row = layout.given(repeats).min()
        checks.warn(
            f"The index repeats {column.item(row)!r} at row {row}, so the rows may hold several "
            f"series, and windows would cross them. Pass groups= to tell them apart. {_AS_THEY_ARE}"
        )


def _in_stored_order(values: np.ndarray, layout: Provenance) -> np.ndarray:
    return values if layout.order is None else values[layout.order]
