"""Decides where each row is stored: series after series, in time order, with room for holes.

`arrange` numbers the series by their ids. With `time`, it sorts the rows and holds them to a
calendar. Without, it keeps their order, and warns where the frame shows that to be a mistake.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.machine import require_room
from jaxgrad._base.types import External
from jaxgrad._data.columns import Column, library_of
from jaxgrad._data.fields import any_in_row
from jaxgrad._data.frames import Frame
from jaxgrad._data.indices import spread_over
from jaxgrad._data.questions import Categories, Category
from jaxgrad._windows.calendar import Calendar, EvenTimeline, Timeline, TimeType, UnevenTimeline
from jaxgrad._windows.frequency import Frequency, find_calendar
from jaxgrad._windows.ids import number_series
from jaxgrad._windows.lazy import HostArray, LazyArray, index_dtype, rows_at
from jaxgrad._windows.roles import ColumnRoles
from jaxgrad._windows.starts import Starts
from jaxgrad._windows.times import Times, read_times, readings_of

_LONG_HOLE = 100
"""No hole of fewer steps makes a stray date."""
_MOST_STEPS_PER_ROW = 20
_FEW_STEPS = 2**22
"""So many steps cost little, however few of them have a row."""
_FIRST_YEAR, _LAST_YEAR = 1500, 2200
_TIME_NAME = re.compile(r"(?i)year|yr|(.*[ _])?(date|timestamp)|(date)?time|period|step|t")
"""Not "month" or "hour", which fall whenever they start again."""
_TO_ZONE = (
    "convert it to its time zone, with pandas' dt.tz_convert or Polars' dt.convert_time_zone."
)
_AS_THEY_ARE = "To take the rows as they are, pass frame.reset_index(drop=True)."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SeriesLayout:
    """Where the stored rows came from."""

    edges: np.ndarray
    """Series i is stored in rows edges[i] to edges[i + 1]."""
    ends: np.ndarray
    """From ends[i] on, the targets of series i are not known yet."""
    order: HostArray | None = None
    """The given position of each stored row, or None if that is its own."""
    absent: HostArray | None = None
    """A mask of the steps that had no row. In `order` they stand for the last row before them."""
    origins: np.ndarray | None = None
    """See `firsts`."""
    lasts: np.ndarray | None = None
    """See `known_ends`."""
    spoiled: dict[str, Starts] | None = None
    """The starts of the windows that were left out, by cause."""

    @property
    def firsts(self) -> np.ndarray:
        """Where each series has its first row, from which places count. Padding comes before it."""
        return self.edges[:-1] if self.origins is None else self.origins

    @property
    def known_ends(self) -> np.ndarray:
        """Each series' own end. With masks, `ends` is one moment for all, and may be later."""
        return self.ends if self.lasts is None else self.lasts

    def given(self, stored: np.ndarray) -> np.ndarray:
        """The positions of some stored rows in the caller's data."""
        return (stored if self.order is None else self.order[stored]).astype(np.int64)

    def is_absent(self, stored: np.ndarray) -> np.ndarray:
        return np.zeros(stored.shape, bool) if self.absent is None else self.absent[stored]

    def series_of(self, stored: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, stored, side="right") - 1

    def spanning(self, low: np.ndarray, high: np.ndarray) -> tuple["SeriesLayout", LazyArray]:
        """The layout of rows low[i] to high[i] of each series i, and each row's place in this one.

        A row that lies outside its series is absent, and stands for the nearest one inside.
        """
        edges = _edges(high - low)
        span, shape = _Span(self, edges, edges[:-1] - low), (int(edges[-1]),)
        dtype = index_dtype(self.edges[-1]) if self.order is None else self.order.dtype
        order = LazyArray(shape, dtype, functools.partial(span.given, dtype))
        absent = LazyArray(shape, np.dtype(bool), span.absent)
        ends, firsts = self.ends + span.shift, self.firsts + span.shift
        layout = SeriesLayout(edges, ends, order, absent, origins=firsts)
        return layout, LazyArray(shape, np.dtype(np.int64), span.rows)

    def written_out(self) -> "SeriesLayout":
        order, absent = (None if each is None else each[:] for each in (self.order, self.absent))
        return dataclasses.replace(self, order=order, absent=absent)


class _Span(NamedTuple):
    """Reads the windows of a layout from `spanning`, out of the `inner` one."""

    inner: SeriesLayout
    edges: np.ndarray
    shift: np.ndarray
    """By how many rows each series has moved."""

    def rows(self, starts: np.ndarray, offsets: range) -> np.ndarray:
        return np.clip(*self._wanted(starts, offsets))

    def given(self, dtype: np.dtype, starts: np.ndarray, offsets: range) -> np.ndarray:
        return self.inner.given(self.rows(starts, offsets)).astype(dtype, copy=False)

    def absent(self, starts: np.ndarray, offsets: range) -> np.ndarray:
        rows, first, last = self._wanted(starts, offsets)
        is_outside = (rows < first) | (rows > last)
        if self.inner.absent is None:
            return is_outside
        return is_outside | self.inner.absent[rows.clip(first, last)]

    def _wanted(self, starts: np.ndarray, offsets: range) -> tuple[np.ndarray, ...]:
        """The inner rows, and the first and last of their series."""
        series, edges = np.searchsorted(self.edges, starts, side="right") - 1, self.inner.edges
        rows = rows_at(starts - self.shift[series], offsets)
        return rows, edges[series, None], edges[series + 1, None] - 1


@dataclasses.dataclass
class Usage:
    """What some windows have been used for, which arrays cannot tell. A split's parts share it."""

    levels: set[tuple[float, ...]] = dataclasses.field(default_factory=set)
    """Those of each quantile model that has been given the windows."""
    logs: set[int] = dataclasses.field(default_factory=set)
    """A hash of the first row of each array of predictions that holds logs of means."""
    handed_out: set[str] = dataclasses.field(default_factory=set)
    """The columns whose codes a user has taken in batches, as to train a model in their loop."""
    classes: list[tuple[Category, ...]] = dataclasses.field(default_factory=list)
    """What the outputs stand for in each classifier that was given the windows, the latest last."""


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """The ids, times and names of the series, for messages, cuts and tables of forecasts.

    They stay on the host, in the static part of the pytree. No program reads them, so all compare
    equal and none makes `jax.jit` compile again. A cached program may therefore return a `Windows`
    with another's labels. `token` also travels as a leaf, which shows when that has happened.
    """

    library: str | None
    ids: list[Column]
    """The group columns, with a row for each series."""
    target_names: tuple[str, ...]
    time_name: Hashable = "time"
    timeline: Timeline | None = None
    values: Categories = dataclasses.field(default_factory=dict)
    """All of each column of categories, by their places."""
    usage: Usage = dataclasses.field(default_factory=Usage)
    """The only part that changes."""
    parts: int = 0
    """How many windows `concat` has joined. If any, the first of `ids` numbers them."""

    @functools.cached_property
    def token(self) -> np.ndarray:
        """Equal for two labels only if one can stand for the other."""
        if self.ids or self.values or self.timeline is not None:
            return np.frombuffer(os.urandom(8), np.uint32)
        names = repr((self.library, self.target_names)).encode()
        return np.frombuffer(hashlib.sha256(names).digest()[:8], np.uint32)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels)

    def __hash__(self) -> int:
        return 0

    def id_of(self, series: int) -> object:
        values = tuple(column.item(series) for column in self.ids)
        return values[0] if len(values) == 1 else values

    def listing(self, series: np.ndarray) -> str:
        """Some series for a message."""
        if not self.ids:
            return "the series"
        rest = f" and {len(series) - 10:,} more" if len(series) > 10 else ""
        return f"series {checks.listing(map(self.id_of, series[:10]))}{rest}"


def arrange(roles: ColumnRoles, freq: Frequency) -> tuple[SeriesLayout, Labels]:
    # `to_frame` answers in the library of the series, or else of its ids or times.
    columns = [*roles.groups, *([roles.time] if roles.time else [])]
    libraries = [roles.frame.library, *(library_of(column.values) for column in columns)]
    library = next((each for each in libraries if each in ("pandas", "polars")), None)
    values = {name: column.values for name, column in roles.categories.items()}
    labels = Labels(library, [], roles.target_names, values=values)
    if roles.time is not None:
        labels = dataclasses.replace(labels, time_name=roles.time.name)
        if freq is None and not roles.groups:
            freq = _freq_of_index(roles.frame, roles.time.name)
        return _by_time(roles, read_times(roles.time), freq, labels)
    if freq is not None:
        raise ValueError("freq is the step between times, so it needs time= to name them.")

    total = len(roles.targets)
    layout = SeriesLayout(np.array([0, total]), np.array([total]))
    if roles.groups and total:
        series, ids = number_series(roles.groups, slice(None), total, is_strict=False)
        edges = _edges(np.bincount(series))
        is_together = np.all(series[1:] >= series[:-1])
        layout = SeriesLayout(edges, edges[1:], None if is_together else _by_series(series))
        labels = dataclasses.replace(labels, ids=ids)
    return layout, _inspect_undated(roles, layout, labels)


def _freq_of_index(frame: Frame, name: Hashable) -> Frequency:
    """The `freq` of the index of dates with this name, if any. It may know of holidays."""
    if frame.levels != [name] or name in frame.columns:
        return None
    index = frame.data.index
    # The `freq` of periods is their length, and they may lie further apart.
    if type(index).__name__ != "DatetimeIndex" or index.freq is None:
        return None
    return index.freq if index.freq.n > 0 else -index.freq


def describe_hole(row: int, layout: SeriesLayout, labels: Labels) -> str:
    """The error for a window that reads an absent step, given its stored row."""
    timeline, series = labels.timeline, layout.series_of(np.array([row]))
    assert isinstance(timeline, EvenTimeline)
    moment = timeline.times.show(timeline.moments(series, row - layout.firsts[series])[0])
    is_daily = timeline.calendar.unit in ("day", "business day") and timeline.calendar.step == 1
    closed = ""
    if is_daily:
        closed = " For days off, freq takes a pandas CustomBusinessDay(holidays=, weekmask=)."
    elif timeline.calendar.describe_step() == "1 hour":
        closed = " For opening hours, freq takes a pandas CustomBusinessHour(start=, end=)."
    return (
        f"There is no row for {moment} in {labels.listing(series)}, after row "
        f"{layout.given(np.array([row]))[0]}, and the step is {timeline.calendar.describe_step()}. "
        'Pass on_nan="skip" to leave out the windows that span a hole, "ffill" to fill their '
        f'inputs, "mask" to keep all that is known, or freq= if the step is another.{closed} To '
        "count only the rows that there are, sort them and leave out time=."
    )


def _by_time(
    roles: ColumnRoles, times: Times, freq: Frequency, labels: Labels
) -> tuple[SeriesLayout, Labels]:
    total = len(roles.targets)
    kept = _dated_rows(roles, times.is_missing)
    series, ids = number_series(roles.groups, kept, total, is_strict=True)
    labels = dataclasses.replace(labels, ids=ids)
    moments = times.moments[kept]
    order = _by_series_and_time(series, moments)
    given = np.arange(total, dtype=np.int32)[kept][order]
    rows = _SortedTimes(moments[order], times.type, _edges(np.bincount(series)), given, labels)
    del series, moments, order  # Each is as long as the frame.

    rows.refuse_repeats()
    if freq is None:
        rows.refuse_dates_as_numbers()
    calendar = find_calendar(rows.moments, rows.follows, times.type, freq)
    steps = rows.steps_on(calendar)
    timeline = EvenTimeline(calendar, calendar.counts(rows.moments[rows.edges[:-1]]))
    labels = dataclasses.replace(labels, timeline=timeline)
    if steps.max() == 1:
        is_as_given = len(given) == total and np.all(given[1:] > given[:-1])
        return SeriesLayout(rows.edges, rows.edges[1:], None if is_as_given else given), labels

    # Some steps have no row. Each gets a place, so that a window is still one slice.
    row_bytes = 4 * sum(table.row_size for table in (*roles.inputs.values(), roles.targets))
    rows.refuse_vast_holes(steps, calendar, row_bytes)
    places = _edges(steps)
    absent = np.ones(places[-1], bool)
    absent[places[:-1]] = False
    edges = places[rows.edges]
    return SeriesLayout(edges, edges[1:], np.repeat(given, steps), absent), labels


def _dated_rows(roles: ColumnRoles, is_undated: np.ndarray) -> np.ndarray | slice:
    """All rows but the empty ones, which files often have."""
    assert roles.time is not None
    undated = np.flatnonzero(is_undated)
    for table in (roles.targets, *roles.inputs.values()):
        has_values = any_in_row(~np.isnan(table.take(undated)))
        if has_values.any():
            raise ValueError(
                f"The time {roles.time.name!r} is missing at row {undated[has_values.argmax()]}, "
                "which has values. Give the row a time, or drop it."
            )
    if is_undated.all():
        raise ValueError(f"The series has no rows with a time in {roles.time.name!r}.")
    return np.flatnonzero(~is_undated) if len(undated) else slice(None)


def _by_series_and_time(series: np.ndarray, moments: np.ndarray) -> np.ndarray:
    order = _by_series(series)
    sorted_series, sorted_moments = series[order], moments[order]
    # Most frames are in time order within each series, which saves the slow sort.
    is_in_order = sorted_moments[1:] >= sorted_moments[:-1]
    if np.all(is_in_order | (sorted_series[1:] != sorted_series[:-1])):
        return order
    # The sort by series is stable, so it keeps the order of the times.
    by_time = np.argsort(moments)
    return by_time[_by_series(series[by_time])]


def _by_series(series: np.ndarray) -> np.ndarray:
    # NumPy sorts 16-bit keys by radix, in linear time.
    return np.argsort(series.astype(np.min_scalar_type(series.max())), kind="stable")


def _edges(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])


def _within_series(edges: np.ndarray) -> np.ndarray:
    """For each stored row but the last, whether the next one is of the same series."""
    follows = np.ones(edges[-1] - 1, bool)
    follows[edges[1:-1] - 1] = False
    return follows


@dataclasses.dataclass(frozen=True)
class _SortedTimes:
    """The times of the rows in stored order, with the checks that they must pass."""

    moments: np.ndarray
    times: TimeType
    edges: np.ndarray
    given: np.ndarray
    """Each row's position in the caller's frame."""
    labels: Labels

    @functools.cached_property
    def follows(self) -> np.ndarray:
        """Whether rows i and i + 1 are of one series."""
        return _within_series(self.edges)

    def place(self, i: int) -> str:
        return f"{self.times.show(self.moments[i])} at row {self.given[i]}"

    def series_at(self, i: int) -> str:
        return self.labels.listing(np.searchsorted(self.edges, [i], side="right") - 1)

    def refuse_repeats(self) -> None:
        repeats = self.follows & (self.moments[1:] == self.moments[:-1])
        if repeats.any():
            i = int(repeats.argmax())
            one, other = np.sort(self.given[i : i + 2])
            is_local = self.times.kind == "date" and self.times.zone is None
            raise ValueError(
                f"The time {self.times.show(self.moments[i])} is repeated in {self.series_at(i)}, "
                f"at rows {one} and {other}. If the rows are of different series, name every "
                "column that tells them apart in groups=. Otherwise drop or merge the repeats"
                + (", or if clocks went back, give the times their zone." if is_local else ".")
            )

    def refuse_dates_as_numbers(self) -> None:
        """From 20240131 to 20240201 is a day, but as numbers it would be a hole of 69 steps."""
        if self.times.kind != "number":
            return
        low, high = self.moments.min(), self.moments.max()
        for spelling, scale in (("%Y%m", 1), ("%Y%m%d", 100), ("%Y%m%d%H", 10_000)):
            if not 190001 * scale <= low <= high < 220000 * scale:
                continue
            last_two = self.moments % 100
            months = self.moments // scale % 100
            # Until their last two digits turn over, such numbers step as the dates would.
            turns_over = low // 100 != high // 100
            if turns_over and months.min() >= 1 and months.max() <= 12 and last_two.max() <= 31:
                raise ValueError(
                    f"The time {self.labels.time_name!r} holds numbers that look like dates, such "
                    f"as {self.place(0)}. Convert them, as with pandas.to_datetime(..., format="
                    f'"{spelling}"), or pass freq=1 if they are counts.'
                )

    def steps_on(self, calendar: Calendar) -> np.ndarray:
        """The steps from each row to the next of its series, and 1 for the last of a series."""
        counts = calendar.counts(self.moments)
        is_off = calendar.moments(counts) != self.moments
        steps = np.full(len(counts), calendar.step)
        np.subtract(counts[1:], counts[:-1], out=steps[:-1], where=self.follows)
        if not is_off.any():
            is_off[1:] = (steps[:-1] % calendar.step != 0) | (steps[:-1] <= 0)
        if is_off.any():
            i = int(is_off.argmax())
            before = f", after {self.place(i - 1)}" if i and self.follows[i - 1] else ""
            cure = "Correct or round the times, resample the series, or pass freq= if the step is "
            cure += "another."
            if self.times.is_in_utc:
                cure += f" The column is in UTC. If its steps follow a local clock, {_TO_ZONE}"
            raise ValueError(
                f"The times of {self.series_at(i)} do not keep to steps of "
                f"{calendar.describe_step()}: it has {self.place(i)}{before}. "
                + (self.clock_change() or cure)
            )
        steps //= calendar.step
        return steps

    def clock_change(self) -> str | None:
        """Advice for times that are uneven only as local ones are when they are shown in UTC."""
        at = np.flatnonzero(self.follows)
        is_local = self.times.zone is not None and not self.times.is_in_utc
        if self.times.kind != "date" or is_local or not len(at):
            return None
        gaps, day = self.moments[at + 1] - self.moments[at], self.times.day
        usual, hour = int(np.median(gaps)), day // 24
        # Steps of a day or more keep their time of day, whatever their length.
        period = day if usual >= day - hour else usual
        slips = gaps % period
        moved, slips = at[slips != 0], slips[slips != 0]
        if period <= hour or not len(moved) or not np.isin(slips, (hour, period - hour)).all():
            return None
        # A stray row slips by an hour and straight back, but clocks stay changed for months.
        # Only rows a quarter or more apart can have a change on each side.
        series = np.searchsorted(self.edges, moved, side="right")
        if np.any((np.diff(moved) == 1) & (np.diff(series) == 0)) and usual < 80 * day:
            return None
        mark = "mark it as UTC and " if self.times.zone is None else ""
        return (
            f"The times move by an hour after {self.place(moved[0])}, as when clocks change, so "
            f"the column may hold local times that were stored in UTC. If so, {mark}{_TO_ZONE}"
        )

    def refuse_vast_holes(self, steps: np.ndarray, calendar: Calendar, row_bytes: int) -> None:
        """Every absent step is stored, so one mistyped year could fill memory."""
        i = int(steps.argmax())
        # The bulk of the times, less a hundredth at each end, where a stray one would be.
        sample = np.sort(self.moments[spread_over(len(steps), 10_000)])
        ends = max(1, len(sample) // 100) if len(sample) > 3 else 0
        low, high = int(sample[ends]), int(sample[-1 - ends])
        before, after = int(self.moments[i]), int(self.moments[i + 1])
        hole = (
            f"{self.series_at(i)} has {self.place(i)} and then {self.place(i + 1)}, "
            f"{steps[i]:,} steps of {calendar.describe_step()} later"
        )
        if steps[i] > _LONG_HOLE and after - before > high - low:
            stray = i + 1 if after - high > low - before else i
            raise ValueError(
                f"The time {self.place(stray)} is far from all the rest: {hole}. Correct or drop "
                "it, or give the rows on each side of the hole their own id in groups=."
            )
        # In floats, which cannot overflow.
        total = int(steps.sum(dtype=np.float64))
        cure = (
            f"At the longest hole, {hole}. Correct stray times, pass a longer freq=, or give the "
            "rows on each side of a hole their own id in groups=."
        )
        most = max(_FEW_STEPS, _MOST_STEPS_PER_ROW * len(steps))
        if total > min(most, np.iinfo(np.int32).max):  # A window's start is an int32.
            raise ValueError(f"There are {len(steps):,} rows for {total:,} steps. {cure}")
        require_room(total * (row_bytes + 12), f"The series' {total:,} steps", cure)


def _inspect_undated(roles: ColumnRoles, layout: SeriesLayout, labels: Labels) -> Labels:
    """Warns of what the index or an unused column shows, and adds its times to the labels."""
    frame = roles.frame
    if len(roles.targets) < 2:
        return labels
    levels = []
    if frame.library == "pandas":
        _require_rising_dates(frame, layout)
        levels = _varying_levels(frame.data.index, layout)
    dates_first = sorted(_candidates(roles, levels), key=lambda each: each.is_numeric)
    if all(each.is_numeric for each in dates_first):
        _warn_of_falling_numbers(roles, layout, [each.column.name for each in dates_first])
    for column, readings in dates_first:
        labelled = dataclasses.replace(labels, time_name=column.name)
        freq = None if roles.groups else _freq_of_index(frame, column.name)
        findings = [_inspect(each, layout, labelled, freq) for each in readings]
        # Text may have several readings, and one that is in order clears the column.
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


def _require_rising_dates(frame: Frame, layout: SeriesLayout) -> None:
    """Dates in the index are surely the time, so their disorder is an error and no warning."""
    for level, name in enumerate(frame.levels):
        index = frame.data.index.get_level_values(level)
        if not type(index).__name__.startswith(("Datetime", "Period", "Timedelta")):
            continue
        times = _in_stored_order(index.asi8, layout)
        stalls = np.flatnonzero((times[1:] <= times[:-1]) & _within_series(layout.edges))
        if len(stalls):
            before, row = layout.given(stalls[0] + np.arange(2))
            raise ValueError(
                f"The time index does not rise at row {row}: {index[row]} follows {index[before]}. "
                f"Pass time={name!r} to have it sorted, and groups= if there are several series."
            )


def _varying_levels(index: External, layout: SeriesLayout) -> list[int]:
    """The levels of the index that change within a series."""
    if type(index).__name__ == "RangeIndex":
        return [] if index.name is None else [0]
    if index.nlevels == 1 and index.is_unique:
        return [0]
    follows = _within_series(layout.edges)
    by_level = index.codes if type(index).__name__ == "MultiIndex" else [index.factorize()[0]]
    stored = (_in_stored_order(np.asarray(codes), layout) for codes in by_level)
    return [i for i, codes in enumerate(stored) if np.any((codes[1:] != codes[:-1]) & follows)]


class _TimeColumn(NamedTuple):
    """A column that may be the series' time."""

    column: Column
    readings: list[Times]

    @property
    def is_numeric(self) -> bool:
        return self.readings[0].type.kind == "number"


def _candidates(roles: ColumnRoles, levels: list[int]) -> Iterator[_TimeColumn]:
    """The index levels and the unused columns that hold times, with their readings."""
    frame = roles.frame
    columns = []
    for level in reversed(levels):
        # Plain row numbers are shuffled by any sort and thinned by any filter.
        is_named = frame.data.index.names[level] is not None or len(frame.levels) > 1
        columns.append((frame.level(level), is_named))
    for name in roles.unused:
        with contextlib.suppress(TypeError, ValueError):  # Nothing else has to read it.
            column = frame.column(name)
            if not isinstance(column.item(0), int | float):  # Those are no dates.
                columns.append((column, False))
    for column, may_be_numbers in columns:
        with contextlib.suppress(ValueError):
            readings_of(column.take(np.arange(2)))  # A column of other text fails fast.
            readings = readings_of(column)
            is_time = may_be_numbers or readings[0].type.kind != "number"
            if is_time and not readings[0].is_missing.any():
                yield _TimeColumn(column, readings)


def _inspect(
    times: Times, layout: SeriesLayout, labels: Labels, freq: Frequency
) -> tuple[Timeline | None, str | None]:
    """The timeline if the times rise, and a warning unless they are evenly spaced too."""
    moments, name = _in_stored_order(times.moments, layout), labels.time_name
    given = np.arange(len(moments), dtype=np.int32) if layout.order is None else layout.order[:]
    rows = _SortedTimes(moments, times.type, layout.edges, given, labels)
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
    cure = rows.clock_change() or f"Pass time={name!r}, so that absent steps count as missing rows."
    return uneven, (
        f"Windows count rows, but {name!r} is not evenly spaced: {rows.place(i + 1)} follows "
        f"{rows.place(i)}, where the usual step is {calendar.describe_step()}. {cure}"
    )


def _warn_of_falling_numbers(
    roles: ColumnRoles, layout: SeriesLayout, inspected: list[Hashable]
) -> None:
    """Numbers may be anything, so they count as times only by their name or by being years."""
    frame, past = roles.frame, roles.inputs["past"]
    if past.is_streamed and len(past) > _FEW_STEPS:  # Whole columns would be read into memory.
        return
    names = list(roles.unused)
    if len(frame.levels) == 1 and not frame.data.index.is_monotonic_increasing:
        names += frame.levels
    if past.values.ndim == 2:
        targets = () if roles.targets is past else roles.target_names
        firsts = zip(roles.input_names, past.take(slice(1))[0].tolist(), strict=True)
        names += [
            name for name, at in firsts if _may_be_time(name, at) and str(name) not in targets
        ]
    for name in (name for name in names if name not in inspected):
        try:
            column = frame.column(name)
            if not _may_be_time(name, column.item(0)):
                continue
            values = _in_stored_order(column.numpy().astype(float, copy=False), layout)
        except (TypeError, ValueError):
            continue
        if (i := _first_fall(str(name), values, layout.edges)) is not None:
            before, row = layout.given(i + np.arange(2))
            checks.warn(
                f"Rows are taken to be in time order, but in {name!r}, {column.item(row)} at row "
                f"{row} follows {column.item(before)} at row {before}. If that is the time, sort "
                f"the rows or pass time={name!r}, and groups= if they hold several series."
            )
            return


def _may_be_time(name: Hashable, first: External) -> bool:
    """A column's first value rules out most of a wide frame."""
    return bool(_TIME_NAME.fullmatch(str(name))) or _FIRST_YEAR <= float(first) <= _LAST_YEAR


def _first_fall(name: str, values: np.ndarray, edges: np.ndarray) -> int | None:
    """The stored row after which these numbers first go back, if they seem to be times."""
    named = _TIME_NAME.fullmatch(name)
    are_years = not np.any((values < _FIRST_YEAR) | (values > _LAST_YEAR))
    if not named and not are_years:
        return None
    with np.errstate(invalid="ignore"):
        changes = np.where(_within_series(edges), np.diff(values), 0)
    falls = changes[changes < 0]
    if not len(falls):
        return None
    # With one sign of the two, they must never rise. Unnamed years must fall by a steady count too,
    # unlike an amount that dwindles.
    is_steady = np.median(falls) == falls.max() and falls.max() % 1 == 0
    is_backwards = not np.any(changes > 0) and (named or is_steady)
    return int(np.argmax(changes < 0)) if is_backwards or (named and are_years) else None


def _warn_of_several_levels(frame: Frame, levels: list[int]) -> None:
    if len(levels) > 1:
        *ids, time = (frame.levels[level] for level in levels)
        checks.warn(
            f"The index has the levels {checks.listing([*ids, time])}, which all change within "
            "what is taken as one series, so windows may cross from one series into the next. "
            f"Name the ids and the time, as in groups={ids!r}, time={time!r}. {_AS_THEY_ARE}"
        )


def _warn_of_repeats(frame: Frame, level: int, layout: SeriesLayout) -> None:
    """An index that starts again, or that holds ids, is a sign of several series."""
    if frame.data.index.is_unique:
        return
    column = frame.level(level)
    codes, distinct = column.factorize()
    series = layout.series_of(np.arange(len(codes)))
    # One more than the distinct values, since a missing one has the code -1.
    keys = series * (len(distinct) + 1) + _in_stored_order(codes, layout)
    order = np.argsort(keys, kind="stable")
    repeats = order[1:][np.diff(keys[order]) == 0]
    if len(repeats):
        row = layout.given(repeats).min()
        checks.warn(
            f"The index repeats {column.item(row)!r} at row {row}, so the rows may hold several "
            f"series, and windows would cross them. Pass groups= to tell them apart. {_AS_THEY_ARE}"
        )


def _in_stored_order(values: np.ndarray, layout: SeriesLayout) -> np.ndarray:
    return values if layout.order is None else values[layout.order[:]]
