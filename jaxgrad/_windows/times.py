"""Reads a column of times, or one cut, in whatever form it comes.

Text is not left to the caller's library, which may settle on one way to read 01/02/2024. Every
spelling that fits is tried, and a column with two readings is refused.
"""

import contextlib
import datetime
import functools
import numbers
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad._base.types import External
from jaxgrad._data.columns import Column, library_of, plain_value, plain_zone
from jaxgrad._windows.calendar import TimeType, microseconds

_ParsedDates = list[datetime.datetime | None]
"""What one spelling makes of some texts. None stands for a text that does not fit it."""
_CURE = (
    "Write dates as 2024-03-05, or convert them first with pandas.to_datetime(..., format=) or "
    "Polars' str.to_datetime."
)
_DATES = (
    *(sign.join(["%Y", "%m", "%d"]) for sign in "-/."),
    *(sign.join(["%d", "%m", "%Y"]) for sign in "-/."),
    *(sign.join(["%m", "%d", "%Y"]) for sign in "-/."),
    *("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y"),
    *(
        spelling.replace("%b", month)
        for spelling in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%b %Y", "%b-%Y")
        for month in ("%b", "%B")
    ),
)
_SHORT_DATES = tuple(each.replace("%Y", "%y") for each in _DATES if "%d" in each)
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
_DATE_AND_CLOCK = re.compile(r"(.*?)(?:,?[ T]+(\d{1,2}:\d\d.*))?", re.DOTALL)
_BEYOND_MICROSECONDS = re.compile(r"[.,]\d{6}0*[1-9]")


class Times(NamedTuple):
    """One reading of a column. Where a time is missing, its moment means nothing."""

    moments: np.ndarray
    is_missing: np.ndarray
    type: TimeType


def read_times(column: Column) -> Times:
    """The column's one reading."""
    first, *others = readings_of(column)
    if others:
        row = int(np.argmax((first.moments != others[0].moments) & ~first.is_missing))
        one, other = (each.type.show(each.moments[row]) for each in (first, others[0]))
        raise ValueError(
            f"{_place(column, row)}, which can be read in two ways: as {one} or as {other}. {_CURE}"
        )
    return first


def readings_of(column: Column) -> list[Times]:
    """Every way to read the whole column as times. There is at least one, or an error."""
    codes = None
    try:
        if (times := _from_typed(column)) is not None:
            return [times]
        # Text and objects are read in Python, so each distinct one is read only once.
        try:
            codes, distinct = column.factorize()
        except TypeError:
            raise ValueError(f"{column.name!r} holds times of mixed types. {_CURE}") from None
        typed = _from_typed(Column(column.name, distinct))
        readings = _from_objects(distinct.tolist()) if typed is None else [typed]
    except _Unreadable as error:
        row = error.place if codes is None else int(np.argmax(codes == error.place))
        raise ValueError(f"{_place(column, row)}, {error.why}") from None
    # The code of a missing value, -1, picks what is appended.
    return [
        Times(np.append(each.moments, 0)[codes], np.append(each.is_missing, True)[codes], each.type)
        for each in readings
    ]


def read_moment(cut: object, wanted: TimeType) -> int:
    """A cut, on the scale of the series' times. One without a zone is in theirs."""
    cut = plain_value(cut)
    if isinstance(cut, float):
        raise TypeError(f"Cuts must be all times or all fractions, but one is {cut}.")
    values = np.array([cut], None if isinstance(cut, np.generic) else object)
    if wanted.kind == "date" and isinstance(cut, str) and len(cut) == 4 and cut.isdigit():
        # A year, which would otherwise be read as a whole number.
        values[0] = f"{cut}-01-01"
    moments, is_missing, found = read_times(Column(None, values))
    if is_missing[0] or found.kind != wanted.kind:
        raise TypeError(f"The cut {cut!r} is not a {wanted.kind}, as the series' times are.")
    if found.zone is not None and wanted.zone is None:
        raise ValueError(f"The cut {cut} has a time zone, but the series' times have none.")
    if found.zone is None and not wanted.is_zone_known:
        raise ValueError(
            f"The series' times have several offsets from UTC, so the cut {cut} needs one too, "
            "as in 2024-03-05T00:00+01:00. Or convert the column to its time zone."
        )
    if found.unit != wanted.unit:
        # Rounded up, since a cut is the first moment of the later part.
        moments = -(-moments // found.microsecond) * wanted.microsecond
    if wanted.unit == "ns":  # Those of a pandas Timestamp or Timedelta are not read above.
        moments = moments + getattr(cut, "nanosecond", getattr(cut, "nanoseconds", 0))
    return int((wanted.from_wall(moments) if found.zone is None else moments)[0])


class _Unreadable(Exception):
    """The value at this place is no time."""

    def __init__(self, place: int, why: str) -> None:
        self.place, self.why = place, why


def _place(column: Column, row: int) -> str:
    value = column.item(row)
    if column.name is None:
        return f"A cut is {value!r}"
    return f"The time {column.name!r} has {value!r} at row {row}"


def _from_typed(column: Column) -> Times | None:
    """None where the values are text or Python objects."""
    if not column.is_typed:
        return None
    array = column.numpy()
    if array.dtype.kind in "iuf":
        return _from_numbers(array)
    if array.dtype.kind not in "Mm":
        return None
    is_missing, is_date = np.isnat(array), array.dtype.kind == "M"
    coarse = array.astype("M8[us]" if is_date else "m8[us]", copy=False)
    # Nanoseconds span only the years 1678 to 2262, so they are kept only where they are needed.
    is_fine = np.datetime_data(array.dtype)[0] == "ns" and np.any((coarse != array) & ~is_missing)
    time_type = TimeType(
        kind="date" if is_date else "duration",
        unit="ns" if is_fine else "us",
        zone=column.zone,
        dtype=column.values.dtype if library_of(column.values) in ("pandas", "polars") else None,
    )
    return Times((array if is_fine else coarse).view(np.int64), is_missing, time_type)


def _from_numbers(array: np.ndarray) -> Times:
    is_missing = np.isnan(array)
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64, copy=False)
    is_bad = (whole != array) & ~is_missing
    if is_bad.any():
        why = "which is not a whole number. Count in a smaller unit, or convert it to dates."
        raise _Unreadable(int(is_bad.argmax()), why)
    return Times(whole, is_missing, TimeType("number"))


def _from_objects(items: list[External]) -> list[Times]:
    """Blank text is a missing time."""
    items = [item.strip() if isinstance(item, str) else item for item in items]
    places = [i for i, item in enumerate(items) if not isinstance(item, str) or item]
    try:
        readings = _from_present([items[i] for i in places])
    except _Unreadable as error:
        raise _Unreadable(places[error.place], error.why) from None
    is_blank = np.ones(len(items), bool)
    is_blank[places] = False
    found = []
    for each in readings:
        moments = np.zeros(len(items), np.int64)
        moments[places] = each.moments
        found.append(Times(moments, is_blank, each.type))
    return found


def _from_present(items: list[External]) -> list[Times]:
    if all(isinstance(item, numbers.Real) and not isinstance(item, bool) for item in items):
        return [_from_numbers(np.array(items))]
    if all(isinstance(item, datetime.timedelta) for item in items):
        moments = np.array(items, "m8[us]").view(np.int64)
        return [Times(moments, np.zeros(len(items), bool), TimeType("duration"))]
    if not all(isinstance(item, str) for item in items):
        return [_from_datetimes([_as_datetime(item) for item in items])]
    # Eighteen digits always fit in an int64. Eight may be a date, as in 20240305.
    if all(item.removeprefix("-").isdecimal() and len(item) < 19 for item in items):
        are_dates = all(len(item) == 8 for item in items) and None not in _best_readings(items)[0]
        if not are_dates:
            return [_from_numbers(np.array(items).astype(np.int64))]
    return [_from_datetimes(reading) for reading in _best_readings(items)]


def _as_datetime(item: External) -> datetime.datetime | None:
    if type(item).__name__ == "Period":
        item = item.start_time
    if hasattr(item, "to_pydatetime"):
        return item.to_pydatetime(warn=False)
    if isinstance(item, np.datetime64):
        return item.astype("M8[us]").item()
    if isinstance(item, datetime.datetime):
        return item
    if isinstance(item, datetime.date):
        return datetime.datetime.combine(item, datetime.time())
    return None


def _from_datetimes(found: Sequence[datetime.datetime | None]) -> Times:
    if None in found:
        like = " like the rest" if any(found) else ""
        raise _Unreadable(found.index(None), f"which cannot be read as a date{like}. {_CURE}")
    items = list(filter(None, found))
    is_aware = [item.tzinfo is not None for item in items]
    if any(is_aware) and not all(is_aware):
        why = "but some times have a zone and some have none. Give one to all, or to none."
        raise _Unreadable(is_aware.index(not is_aware[0]), why)
    zone = plain_zone(items[0].tzinfo)
    if all(plain_zone(item.tzinfo) == zone for item in items):
        kind = TimeType("date", zone=zone)
    elif len({item.time() for item in items}) == 1:  # Local days, saved across a clock change.
        items, kind = [item.replace(tzinfo=None) for item in items], TimeType("date")
    else:
        kind = TimeType("date", zone=datetime.UTC, is_zone_known=False)
    return Times(np.array([microseconds(item) for item in items]), np.zeros(len(items), bool), kind)


def _best_readings(texts: Sequence[str]) -> list[_ParsedDates]:
    """The distinct readings that fit the most texts. There are several if a date is ambiguous."""
    iso = [_from_iso(text) for text in texts]
    if None not in iso:
        return [iso]
    # A long column has few distinct days and clock times, and `strptime` is slow.
    parse = functools.cache(_parse)
    clock_of = functools.cache(_clock)
    parts = [_date_and_clock(text) for text in texts]
    # Only a spelling that fits a date at either end is tried on the whole column.
    probes = {date for date, _ in (*parts[:5], *parts[-5:])}
    readings = [iso]
    for spelling in (*_DATES, *_SHORT_DATES):
        if not any(parse(date, spelling) for date in probes):
            continue
        reading = [_join(parse(date, spelling), clock_of(clock)) for date, clock in parts]
        if reading in readings:
            continue
        readings.append(reading)
        if spelling in _SHORT_DATES:  # Two digits leave the century open.
            readings.append([_a_century_before(each) for each in reading])
    fewest = min(reading.count(None) for reading in readings)
    return [reading for reading in readings if reading.count(None) == fewest]


def _from_iso(text: str) -> datetime.datetime | None:
    if not _BEYOND_MICROSECONDS.search(text):  # Python would drop those digits.
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(text.replace(" UTC", "Z"))
    return None


def _a_century_before(moment: datetime.datetime | None) -> datetime.datetime | None:
    with contextlib.suppress(ValueError):  # 1900 had no 29 February.
        return moment and moment.replace(year=moment.year - 100)
    return None


def _date_and_clock(text: str) -> tuple[str, str]:
    match = _DATE_AND_CLOCK.fullmatch(text)
    assert match is not None
    return match[1], match[2] or "0:00"


def _parse(text: str, spelling: str) -> datetime.datetime | None:
    with contextlib.suppress(ValueError):
        return datetime.datetime.strptime(text, spelling)
    return None


def _clock(text: str) -> datetime.datetime | None:
    return next(filter(None, (_parse(text, spelling) for spelling in _CLOCKS)), None)


def _join(
    date: datetime.datetime | None, clock: datetime.datetime | None
) -> datetime.datetime | None:
    return datetime.datetime.combine(date, clock.time()) if date and clock else None
