"""Numbers the moments at which a series can have a row.

A moment is an int64, whose meaning a `TimeType` gives. A `Calendar` counts moments in days, months
or another unit, and `find_calendar` picks the one that some moments keep to. A `Timeline` then
tells when each row of each series is.
"""

import dataclasses
import datetime
import re
from collections.abc import Callable, Iterator
from typing import Literal, Protocol

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.indices import in_ranges

Frequency = str | int | datetime.timedelta | np.timedelta64 | External
"""The step between rows. The last kind is an offset of pandas."""

_EPOCH = datetime.datetime(1970, 1, 1)
_PYTHONS_RANGE = np.array(["0002", "9999"], "M8[us]")
"""What `datetime` can hold, with room to add the offset of a zone."""
_MICROSECOND = datetime.timedelta(microseconds=1)
_A_MONDAY = np.datetime64("1970-01-05")
_UNITS = {"day": 86_400e6, "hour": 3600e6, "minute": 60e6, "second": 1e6, "microsecond": 1.0}
_SAMPLE = 20_000
_HOLES_PER_STRAY = 4
"""A calendar that leaves out a row must close this many holes to be the likelier one."""
_FREQ = re.compile(r"([1-9]\d*)? ?([A-Za-z]+)(-[A-Z]{3})?")
"""A count, a unit, and an anchor such as the "-TUE" of "W-TUE", which is not used."""
_SECOND = 10**9
_NANOSECONDS = {
    "ns N": 1,
    "us U": 10**3,
    "ms L": 10**6,
    "s S": _SECOND,
    "min T m": 60 * _SECOND,
    "h H": 3600 * _SECOND,
    "D d": 86_400 * _SECOND,
    "W w": 7 * 86_400 * _SECOND,
}
"""The length of each unit of `freq`, by its names in pandas, Polars and NumPy."""
_MONTHS = {r"B?M[SE]?|mo": 1, r"B?Q[SE]?|q": 3, r"B?[YA][SE]?|y": 12}
"""The same in months, by a pattern for the names."""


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
    unit: Literal["elapsed", "wall", "day", "business day", "month"]
    step: int = 1
    time_of_day: int = 0
    day_of_month: int = 1
    """In a month that is too short for it, the last day."""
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
        return (days.astype("M8[M]") if self.unit == "month" else days).astype(np.int64)

    def _moments(self, counts: np.ndarray) -> np.ndarray:
        if self.unit == "wall":
            return self.times.from_wall(counts)
        if self.unit == "business day":
            days = np.busday_offset(self._origin(), counts, busdaycal=self._business_days())
        elif self.unit == "month":
            first = counts.astype("M8[M]").astype("M8[D]")
            after = (counts + 1).astype("M8[M]").astype("M8[D]")
            one = np.timedelta64(1, "D")
            days = np.minimum(first + (self.day_of_month - 1) * one, after - one)
            if self.roll:
                days = np.busday_offset(days, 0, self.roll)
        else:
            days = counts
        return self.times.from_wall(days.astype(np.int64) * self.times.day + self.time_of_day)

    def _business_days(self) -> np.busdaycalendar:
        return np.busdaycalendar(self.weekmask, list(self.holidays))

    def _origin(self) -> np.datetime64:
        return np.busday_offset(_A_MONDAY, 0, "forward", busdaycal=self._business_days())


def _by_distinct(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """An elementwise function, computed once for each value. Series share most of their times."""
    distinct = np.unique(values)
    return function(distinct)[np.searchsorted(distinct, values)]


def find_calendar(
    moments: np.ndarray, follows: np.ndarray, times: TimeType, freq: Frequency
) -> Calendar:
    """The calendar with the fewest stray rows and holes.

    `moments` rise within each series, and follows[i] says that rows i and i + 1 are of one series.
    The choice rests on a sample, so the caller checks every row against it.
    """
    at = np.flatnonzero(follows)
    if len(at) > _SAMPLE:  # At random, since an even stride could skip every weekend.
        at = at[np.random.default_rng(0).integers(len(at), size=_SAMPLE)]
    pairs = np.stack([moments[at], moments[at + 1]])
    if freq is not None:
        candidates = _named(freq, times, pairs.ravel() if len(at) else moments[:_SAMPLE])
    elif len(at):
        candidates = _plausible(times, pairs)
    else:
        raise ValueError("No series has two rows to infer the step between rows from. Pass freq=.")
    fits = [_fit(each, pairs, infer_step=freq is None) for each in candidates]
    # Of equal fits, `min` takes the first, which is the preferred one.
    return min(fits, key=lambda fit: fit[0])[1]


def _plausible(times: TimeType, pairs: np.ndarray) -> Iterator[Calendar]:
    """In order of preference."""
    # The usual gap rules out longer units. The bounds leave room for short months and for the hour
    # that a clock change takes.
    days = np.median(pairs[1] - pairs[0]) / times.day if times.kind == "date" else 0
    if days > 25:
        yield from _monthly(times, pairs.ravel(), 1)
    if days > 0.9:
        yield Calendar(times, "day", 1, _time_of_day(times, pairs))
    yield Calendar(times, "elapsed")
    if days > 0.08 and times.zone is not None:
        yield Calendar(times, "wall")
    if days > 0.9:
        yield Calendar(times, "business day", 1, _time_of_day(times, pairs))


def _named(freq: External, times: TimeType, moments: np.ndarray) -> Iterator[Calendar]:
    """The calendars that `freq` can mean. The day on which weeks or months fall is the data's."""
    if times.kind == "number":
        name = "The times are whole numbers, not dates, so freq"
        yield Calendar(times, "elapsed", checks.integer(name, freq))
        return
    if isinstance(freq, datetime.timedelta | np.timedelta64):
        freq = _as_text(freq)
    text = getattr(freq, "freqstr", freq)
    match = _FREQ.fullmatch(text) if isinstance(text, str) else None
    count, unit = (int(match[1] or 1), match[2]) if match else (0, "")
    months = [size for names, size in _MONTHS.items() if re.fullmatch(names, unit)]
    # A bare "m" is refused below, since it could mean minutes or months.
    lengths = [size for names, size in _NANOSECONDS.items() if unit in names.split()]
    if months and times.kind == "date":
        yield from _monthly(times, moments, count * months[0])
    elif unit in ("B", "C") and times.kind == "date":
        calendar = Calendar(times, "business day", count, _time_of_day(times, moments))
        if unit == "C" and hasattr(freq, "holidays"):
            calendar = dataclasses.replace(calendar, weekmask=freq.weekmask, holidays=freq.holidays)
        yield calendar
    elif lengths and text != "m" and count * lengths[0] * times.microsecond % 1000 == 0:
        step = count * lengths[0] * times.microsecond // 1000
        if step % times.day == 0 and times.kind == "date":
            yield Calendar(times, "day", step // times.day, _time_of_day(times, moments))
        yield Calendar(times, "elapsed", step)
        if times.zone is not None:
            yield Calendar(times, "wall", step)
    else:
        raise ValueError(
            f"freq={freq!r} is not a step between these times. Pass a timedelta, or text such as "
            '"15min", "h", "D", "B" (business days), "W", "MS" (months), "QS" or "YS".'
        )


def _as_text(length: datetime.timedelta | np.timedelta64) -> str:
    # `asm8` keeps the nanoseconds of a pandas Timedelta.
    exact = np.timedelta64(getattr(length, "asm8", length))
    unit, multiple = np.datetime_data(exact.dtype)
    return f"{exact.astype(np.int64) * multiple}{unit}"


def _monthly(times: TimeType, moments: np.ndarray, step: int) -> Iterator[Calendar]:
    dates = (times.to_wall(moments) // times.day).astype("M8[D]")
    days = (dates - dates.astype("M8[M]")).astype(np.int64) + 1
    monthly = Calendar(times, "month", step, _time_of_day(times, moments))
    # Short months cut a late day short, so the latest day seen is a candidate too.
    for day in (31, _commonest(days), int(days.max())):
        yield dataclasses.replace(monthly, day_of_month=day)
    yield dataclasses.replace(monthly, day_of_month=1, roll="forward")
    yield dataclasses.replace(monthly, day_of_month=31, roll="backward")


def _fit(
    calendar: Calendar, pairs: np.ndarray, *, infer_step: bool
) -> tuple[tuple[int, float], Calendar]:
    """How badly pairs of neighbours fit, then how many steps they span, and the calendar."""
    counts = calendar.counts(pairs)
    is_on = (calendar.moments(counts) == pairs).all(axis=0)
    gaps = (counts[1] - counts[0])[is_on]
    if infer_step and len(gaps):
        # A few short gaps are stray rows. Many are the step, and the longer ones holes.
        lengths, seen = np.unique(gaps, return_counts=True)
        divides = lengths[seen.argmax()] % lengths == 0
        step = lengths[divides & (_HOLES_PER_STRAY * seen >= seen.max())][0]
        calendar = dataclasses.replace(calendar, step=int(step))
    fitting = gaps[gaps % calendar.step == 0]
    strays, holes = pairs.shape[1] - len(fitting), int(np.sum(fitting > calendar.step))
    return (_HOLES_PER_STRAY * strays + holes, np.sum(fitting / calendar.step)), calendar


def _time_of_day(times: TimeType, moments: np.ndarray) -> int:
    return _commonest(times.to_wall(moments) % times.day)


def _commonest(values: np.ndarray) -> int:
    distinct, seen = np.unique(values, return_counts=True)
    return int(distinct[seen.argmax()])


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
