"""Numbers the moments at which a series can have a row.

A moment is an int64, whose meaning a `TimeType` gives. A `Calendar` counts moments in days, months
or another unit. A `Timeline` then tells when each row of each series is.
"""

import dataclasses
import datetime
from collections.abc import Callable
from typing import Literal, Protocol, Self

import numpy as np

from jaxgrad._base.types import External
from jaxgrad._data.indices import in_ranges

_EPOCH = datetime.datetime(1970, 1, 1)
_PYTHONS_RANGE = np.array(["0002", "9999"], "M8[us]")
"""What `datetime` can hold, with room to add the offset of a zone."""
_MICROSECOND = datetime.timedelta(microseconds=1)
_A_MONDAY = np.datetime64("1970-01-05")
_UNITS = {"day": 86_400e6, "hour": 3600e6, "minute": 60e6, "second": 1e6, "microsecond": 1.0}
_MOST_LISTED = 500_000
"""Listing an offset's steps takes Python some microseconds for each."""


@dataclasses.dataclass(frozen=True)
class TimeType:
    """A date counts units from 1970, in UTC if it has a zone. A number counts itself."""

    kind: Literal["number", "date", "duration"]
    unit: Literal["us", "ns"] = "us"
    zone: datetime.tzinfo | None = None
    is_zone_known: bool = True
    """False for dates that came with several offsets from UTC, and no name for their zone."""
    dtype: External = None
    """The dtype of the caller's column, if times can be given back in it."""

    @property
    def microsecond(self) -> int:
        return 1000 if self.unit == "ns" else 1

    @property
    def day(self) -> int:
        return 86_400_000_000 * self.microsecond

    @property
    def is_in_utc(self) -> bool:
        return self.zone is not None and self.zone.utcoffset(None) == datetime.timedelta()

    def to_wall(self, moments: np.ndarray) -> np.ndarray:
        """What the local clock shows at these moments."""

        def offset(naive: datetime.datetime) -> datetime.timedelta | None:
            return naive.replace(tzinfo=datetime.UTC).astimezone(self.zone).utcoffset()

        return moments + self._offsets(moments, offset)

    def from_wall(self, walls: np.ndarray) -> np.ndarray:
        """When the local clock first shows these times. A skipped hour maps to the next one."""
        return walls - self._offsets(walls, lambda wall: wall.replace(tzinfo=self.zone).utcoffset())

    def as_numpy(self, moments: np.ndarray) -> np.ndarray:
        if self.kind == "number":
            return moments
        return moments.astype(f"{'M' if self.kind == 'date' else 'm'}8[{self.unit}]")

    def show(self, moment: int) -> str:
        if self.kind == "number":
            return str(moment)
        if self.kind == "duration":
            return str(int(moment) // self.microsecond * _MICROSECOND)
        wall = self.as_numpy(self.to_wall(np.array([moment])))[0]
        return str(np.datetime_as_string(wall, unit="auto")).replace("T", " ")

    def _offsets(
        self,
        values: np.ndarray,
        offset_at: Callable[[datetime.datetime], datetime.timedelta | None],
    ) -> np.ndarray | int:
        if self.zone is None:
            return 0
        if (fixed := self.zone.utcoffset(None)) is not None:
            return fixed // _MICROSECOND * self.microsecond

        # NumPy knows no zones, so Python is asked for each time.
        def offsets(distinct: np.ndarray) -> np.ndarray:
            naive = (distinct // self.microsecond).astype("M8[us]").clip(*_PYTHONS_RANGE).tolist()
            return np.array([offset_at(each) for each in naive], "m8[us]").astype(np.int64)

        return _by_distinct(offsets, values) * self.microsecond


def microseconds(moment: datetime.datetime) -> int:
    """Since 1970, in UTC if it has a zone."""
    offset = moment.utcoffset() or datetime.timedelta()
    return (moment.replace(tzinfo=None) - _EPOCH - offset) // _MICROSECOND


@dataclasses.dataclass(frozen=True)
class Calendar:
    """Maps moments to whole counts of a unit, and back. Rows lie `step` counts apart.

    The unit "elapsed" is the moments' own. "wall" is the same on the local clock, so that a step
    may be an hour shorter or longer when clocks change.
    """

    times: TimeType
    unit: Literal["elapsed", "wall", "day", "business day", "half month", "month", "offset"]
    step: int = 1
    time_of_day: int = 0
    day_of_month: int = 1
    """In a month that is too short for it, the last day."""
    earlier_day: int = 1
    """The other day of the month, if the unit is half a month."""
    roll: Literal["forward", "backward"] | None = None
    """Which way the day of the month moves if it is no business day."""
    weekmask: str = "1111100"
    holidays: tuple[np.datetime64, ...] = ()

    def counts(self, moments: np.ndarray) -> np.ndarray:
        """The count of each moment. `moments` of it tells whether it is on the calendar."""
        return moments if self.unit == "elapsed" else _by_distinct(self._counts, moments)

    def moments(self, counts: np.ndarray) -> np.ndarray:
        return counts if self.unit == "elapsed" else _by_distinct(self._moments, counts)

    def first_count_from(self, moment: int) -> int:
        """The first count whose moment is not before this one."""
        count = self.counts(np.array([moment]))
        return int(count[0] + (self.moments(count)[0] < moment))

    def describe_step(self) -> str:
        if self.times.kind == "number":
            return str(self.step)
        count, unit = float(self.step), str(self.unit)
        if self.unit in ("elapsed", "wall"):
            length = self.step / self.times.microsecond
            whole_units = [name for name, size in _UNITS.items() if length % size == 0]
            unit = whole_units[0] if whole_units else "microsecond"
            count = length / _UNITS[unit]
        return f"{count:.12g} {unit}{'' if count == 1 else 's'}"

    def _counts(self, moments: np.ndarray) -> np.ndarray:
        walls = self.times.to_wall(moments)
        if self.unit == "wall":
            return walls
        days = (walls // self.times.day).astype("M8[D]")
        if self.unit == "business day":
            # Counting backwards from a day off, NumPy would give the business day before it.
            days = np.busday_offset(days, 0, "forward", busdaycal=self._business_days())
            return np.busday_count(self._origin(), days, busdaycal=self._business_days())
        if self.unit == "half month":
            is_later = day_of_month(days) > self.earlier_day
            return 2 * days.astype("M8[M]").astype(np.int64) + is_later
        return (days.astype("M8[M]") if self.unit == "month" else days).astype(np.int64)

    def _moments(self, counts: np.ndarray) -> np.ndarray:
        if self.unit == "wall":
            return self.times.from_wall(counts)
        if self.unit == "business day":
            days = np.busday_offset(self._origin(), counts, busdaycal=self._business_days())
        elif self.unit == "half month":
            day = np.where(counts % 2, self.day_of_month, self.earlier_day)
            days = _date_in(counts // 2, day)
        elif self.unit == "month":
            days = _date_in(counts, self.day_of_month)
            if self.roll:
                days = np.busday_offset(days, 0, self.roll)
        else:
            days = counts
        return self.times.from_wall(days.astype(np.int64) * self.times.day + self.time_of_day)

    def _business_days(self) -> np.busdaycalendar:
        return np.busdaycalendar(self.weekmask, list(self.holidays))

    def _origin(self) -> np.datetime64:
        return np.busday_offset(_A_MONDAY, 0, "forward", busdaycal=self._business_days())


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListedCalendar(Calendar):
    """The steps of any offset of pandas, such as business hours, found by adding it repeatedly."""

    offset: External
    walls: np.ndarray
    """The local time of each count, from the first of the data to past the last."""

    @classmethod
    def covering(cls, moments: np.ndarray, times: TimeType, offset: External, step: int) -> Self:
        ends = np.array([moments.min(), moments.max()])
        first, last = (times.to_wall(ends) // times.microsecond).astype("M8[us]").tolist()
        listed = [offset.rollforward(first)]
        while listed[-1] <= last:
            listed.append(listed[-1] + offset)
            if listed[-1] <= listed[-2]:
                raise ValueError(f"freq={offset!r} does not move {listed[-2]} forward.")
            if len(listed) > max(_MOST_LISTED, 2 * step * len(moments)):
                raise ValueError(
                    f"The times run from {first} to {last}, which is far more steps of "
                    f"{offset.freqstr} than there are rows. Correct or drop stray times."
                )
        walls = np.array(listed, "M8[us]").astype(np.int64) * times.microsecond
        return cls(times, "offset", step, offset=offset, walls=walls)

    def describe_step(self) -> str:
        return (self.step * self.offset).freqstr

    def _counts(self, moments: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.walls, self.times.to_wall(moments))

    def _moments(self, counts: np.ndarray) -> np.ndarray:
        return self.times.from_wall(self._through(counts.max(initial=0))[counts])

    def _through(self, count: int) -> np.ndarray:
        """`walls`, and as many more as reach this count, for a forecast past the data."""
        more = [np.datetime64(int(self.walls[-1]) // self.times.microsecond, "us").item()]
        for _ in range(len(self.walls), count + 1):
            more.append(more[-1] + self.offset)
        beyond = np.array(more[1:], "M8[us]").astype(np.int64) * self.times.microsecond
        return np.concatenate([self.walls, beyond])


def day_of_month(dates: np.ndarray) -> np.ndarray:
    return (dates - dates.astype("M8[M]")).astype(np.int64) + 1


def _date_in(months: np.ndarray, day: np.ndarray | int) -> np.ndarray:
    """This day of each month, or its last if it has too few."""
    first, after = (each.astype("M8[M]").astype("M8[D]") for each in (months, months + 1))
    one = np.timedelta64(1, "D")
    return np.minimum(first + (day - 1) * one, after - one)


def _by_distinct(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """An elementwise function, computed once for each value. Series share most of their times."""
    distinct = np.unique(values)
    return function(distinct)[np.searchsorted(distinct, values)]


class Timeline(Protocol):
    """When the rows of each series are. A place counts rows from the start of its series."""

    @property
    def times(self) -> TimeType: ...

    def moments(self, series: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The times of some rows."""

    def rows_before(self, moment: int) -> np.ndarray:
        """Where a moment falls in each series. It may be before its start or past its end."""

    def rows_before_last(self, steps: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The same for the start of the last `steps` steps that any series has in low:high."""


@dataclasses.dataclass(frozen=True)
class EvenTimeline:
    """A row at every step of a calendar, which goes on past each series' end."""

    calendar: Calendar
    firsts: np.ndarray
    """The calendar's count at each series' first row."""

    @property
    def times(self) -> TimeType:
        return self.calendar.times

    def moments(self, series: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.calendar.moments(self.firsts[series] + places * self.calendar.step)

    def rows_before(self, moment: int) -> np.ndarray:
        return self._rows_before(self.calendar.first_count_from(moment))

    def rows_before_last(self, steps: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        last = (self.firsts + (high - 1) * self.calendar.step)[low < high].max()
        return self._rows_before(last - steps * self.calendar.step + 1)

    def _rows_before(self, count: int) -> np.ndarray:
        return -((self.firsts - count) // self.calendar.step)  # Rounded up.


@dataclasses.dataclass(frozen=True)
class UnevenTimeline:
    """Rising times that follow no calendar, from the index of a call without `time`."""

    times: TimeType
    stored: np.ndarray
    """The moment of each stored row."""
    edges: np.ndarray

    def moments(self, series: np.ndarray, places: np.ndarray) -> np.ndarray:
        rows = self.edges[series] + places
        if np.any(rows >= self.edges[series + 1]):
            raise ValueError(
                "The series' times are not evenly spaced, so those past its end are not known. "
                "Pass time= to Windows."
            )
        return self.stored[rows]

    def rows_before(self, moment: int) -> np.ndarray:
        return np.add.reduceat(self.stored < moment, self.edges[:-1], dtype=np.int64)

    def rows_before_last(self, steps: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        is_own = in_ranges(len(self.stored), self.edges[:-1] + low, self.edges[:-1] + high)
        return self.rows_before(np.unique(self.stored[is_own])[-steps:][0])
