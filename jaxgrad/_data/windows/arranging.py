"""Decides where each row is stored: series after series, in time order, with room for holes."""

import dataclasses

import numpy as np

from jaxgrad._data.fields import any_in_row
from jaxgrad._data.series import Provenance
from jaxgrad._data.tables import library_of
from jaxgrad._data.windows.frequency import Frequency, find_calendar
from jaxgrad._data.windows.groups import number_series
from jaxgrad._data.windows.labels import Labels
from jaxgrad._data.windows.roles import Roles
from jaxgrad._data.windows.sorted_times import SortedTimes
from jaxgrad._data.windows.timeline import EvenTimeline
from jaxgrad._data.windows.times import Times, read_times
from jaxgrad._data.windows.undated import inspect_undated


def arrange(roles: Roles, freq: Frequency) -> tuple[Provenance, Labels]:
    columns = [*roles.groups, *([roles.time] if roles.time else [])]
    libraries = [roles.frame.library, *(library_of(column.values) for column in columns)]
    library = next((each for each in libraries if each in ("pandas", "polars")), None)
    labels = Labels(library, [], roles.target_names)
    if roles.time is not None:
        labels = dataclasses.replace(labels, time_name=roles.time.name)
        if freq is None and not roles.groups:
            freq = roles.frame.business_days(roles.time.name)
        return _by_time(roles, read_times(roles.time), freq, labels)
    if freq is not None:
        raise ValueError("freq is the step between times, so it needs time= to name them.")

    total = len(roles.targets)
    layout = Provenance(np.array([0, total]), np.array([total]))
    if roles.groups and total:
        series, ids = number_series(roles.groups, slice(None), total, is_strict=False)
        edges = _edges(np.bincount(series))
        is_together = np.all(series[1:] >= series[:-1])
        layout = Provenance(edges, edges[1:], None if is_together else _by_series(series))
        labels = dataclasses.replace(labels, ids=ids)
    return layout, inspect_undated(roles, layout, labels)


def describe_hole(row: int, layout: Provenance, labels: Labels) -> str:
    """The error for a window that reads an absent step, given its stored row."""
    timeline, series = labels.timeline, layout.series_of(np.array([row]))
    assert isinstance(timeline, EvenTimeline)
    moment = timeline.times.show(timeline.moments(series, row - layout.edges[series])[0])
    is_daily = timeline.calendar.unit in ("day", "business day") and timeline.calendar.step == 1
    days_off = " For days off, freq takes a pandas CustomBusinessDay(holidays=, weekmask=)."
    return (
        f"There is no row for {moment} in {labels.listing(series)}, after row "
        f"{layout.given(np.array([row]))[0]}, and the step is {timeline.calendar.describe_step()}. "
        'Pass on_nan="skip" to leave out the windows that span a hole, "ffill" to fill their '
        f"inputs, or freq= if the step is another.{days_off if is_daily else ''} To count only "
        "the rows that there are, as for trading hours, sort them and leave out time=."
    )


def _by_time(
    roles: Roles, times: Times, freq: Frequency, labels: Labels
) -> tuple[Provenance, Labels]:
    total = len(roles.targets)
    kept = _dated_rows(roles, times.is_missing)
    series, ids = number_series(roles.groups, kept, total, is_strict=True)
    labels = dataclasses.replace(labels, ids=ids)
    moments = times.moments[kept]
    order = _by_series_and_time(series, moments)
    given = np.arange(total, dtype=np.int32)[kept][order]
    rows = SortedTimes(moments[order], times.type, _edges(np.bincount(series)), given, labels)
    del series, moments, order

    rows.refuse_repeats()
    if freq is None:
        rows.refuse_dates_as_numbers()
    calendar = find_calendar(rows.moments, rows.follows, times.type, freq)
    steps = rows.steps_on(calendar)
    timeline = EvenTimeline(calendar, calendar.counts(rows.moments[rows.edges[:-1]]))
    labels = dataclasses.replace(labels, timeline=timeline)
    if steps.max() == 1:
        is_as_given = len(given) == total and np.all(given[1:] > given[:-1])
        return Provenance(rows.edges, rows.edges[1:], None if is_as_given else given), labels

    row_bytes = 4 * sum(table.row_size for table in (*roles.inputs.values(), roles.targets))
    rows.refuse_vast_holes(steps, calendar, row_bytes)
    places = _edges(steps)
    absent = np.ones(places[-1], bool)
    absent[places[:-1]] = False
    edges = places[rows.edges]
    return Provenance(edges, edges[1:], np.repeat(given, steps), absent), labels


def _dated_rows(roles: Roles, is_undated: np.ndarray) -> np.ndarray | slice:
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
    is_in_order = sorted_moments[1:] >= sorted_moments[:-1]
    if np.all(is_in_order | (sorted_series[1:] != sorted_series[:-1])):
        return order
    by_time = np.argsort(moments)
    return by_time[_by_series(series[by_time])]


def _by_series(series: np.ndarray) -> np.ndarray:
    # NumPy sorts 16-bit keys by radix, in linear time.
    return np.argsort(series.astype(np.min_scalar_type(series.max())), kind="stable")


def _edges(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])
