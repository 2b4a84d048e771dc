"""Dates as people write them in files."""

import contextlib
import datetime
import functools
import re
from collections.abc import Sequence

ParsedDates = list[datetime.datetime | None]
"""What one spelling makes of some texts. None stands for a text that does not fit it."""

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


def best_readings(texts: Sequence[str]) -> list[ParsedDates]:
    """The distinct readings that fit the most texts. There are several if a date is ambiguous."""
    iso = [_from_iso(text) for text in texts]
    if None not in iso:
        return [iso]
    # A long column has few distinct days and clock times, and `strptime` is slow.
    parse = functools.cache(_parse)
    clock_of = functools.cache(_clock)
    parts = [_date_and_clock(text) for text in texts]
    probes = {date for date, _ in (*parts[:5], *parts[-5:])}
    readings = [iso]
    for spelling in (*_DATES, *_SHORT_DATES):
        if any(parse(date, spelling) for date in probes):
            reading = [_join(parse(date, spelling), clock_of(clock)) for date, clock in parts]
            if reading not in readings:
                readings.append(reading)
                if spelling in _SHORT_DATES:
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
