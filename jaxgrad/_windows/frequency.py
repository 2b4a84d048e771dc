"""Finds the calendar that some moments keep to, from `freq` or from the moments alone."""

import contextlib
import dataclasses
import datetime
import importlib
import re
from collections.abc import Iterator

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._windows.calendar import Calendar, ListedCalendar, TimeType, day_of_month

Frequency = str | int | datetime.timedelta | np.timedelta64 | External
"""The step between rows. The last kind is an offset of pandas."""

_SAMPLE = 20_000
_HOLES_PER_STRAY = 4
"""A calendar that leaves out a row must close this many holes to be the likelier one."""
_FREQ = re.compile(r"([1-9]\d*)? ?([A-Za-z]+)(-[A-Z]{3}|-\d\d?)?")
"""A count, a unit, and an anchor such as the "-TUE" of "W-TUE", which is not used."""
_SECOND = 10**9
_NANOSECONDS = {
    "ns N nanoseconds": 1,
    "us U microseconds": 10**3,
    "ms L milliseconds": 10**6,
    "s S seconds": _SECOND,
    "min T m minutes": 60 * _SECOND,
    "h H hours": 3600 * _SECOND,
    "D d days": 86_400 * _SECOND,
    "W w weeks": 7 * 86_400 * _SECOND,
}
"""The length of each unit of `freq`, by its names in pandas, Polars and NumPy."""
_MONTHS = {r"B?M[SE]?|mo|months": 1, r"B?Q[SE]?|q": 3, r"B?[YA][SE]?|y|years": 12}
"""The same in months, by a pattern for the names."""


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
        if not len(at):  # Rows without neighbours still show the day on which months fall.
            pairs = np.stack([moments[:_SAMPLE]] * 2)
        candidates = _named(freq, times, moments, pairs.ravel())
    elif len(at):
        candidates = list(_plausible(times, pairs))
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
    if 12 < days < 19:
        for days_of_month in ((1, 15), (1, 16), (15, 31)):
            yield _twice_a_month(times, pairs, 1, *days_of_month)


def _named(
    freq: External, times: TimeType, moments: np.ndarray, sample: np.ndarray
) -> list[Calendar]:
    """The calendars that `freq` can mean, in order of preference."""
    if times.kind == "number":
        name = "The times are whole numbers, not dates, so freq"
        return [Calendar(times, "elapsed", checks.integer(name, freq))]
    calendars = list(_of_one_unit(freq, times, sample))
    # A bare "m" stays refused, since it could mean minutes or months.
    if not calendars and isinstance(freq, str) and freq != "m":
        with contextlib.suppress(ImportError, ValueError):  # Such as "1h30min" or "bh".
            freq = importlib.import_module("pandas.tseries.frequencies").to_offset(freq)
            calendars = list(_of_one_unit(freq, times, sample))
    # pandas adds each month to the date before, so a 31st drifts to the 28th and stays there.
    may_drift = _is_relative(freq) and any(each.unit == "month" for each in calendars)
    can_list = hasattr(freq, "rollforward") and freq.n > 0 and times.kind == "date"
    if can_list and (may_drift or not calendars):
        # Single steps are listed, since the series may start out of phase with each other. But a
        # month added to 31 January twice is not two months added at once.
        offset, step = (freq, 1) if _is_relative(freq) else (freq.base, freq.n)
        calendars.append(ListedCalendar.covering(moments, times, offset, step))
    if not calendars:
        raise ValueError(
            f"freq={freq!r} is not a step between these times. Pass a timedelta, an offset of "
            'pandas, or text such as "15min", "h", "D", "B" (business days), "W", "MS" (months), '
            '"QS" or "YS".'
        )
    return calendars


def _of_one_unit(freq: External, times: TimeType, sample: np.ndarray) -> Iterator[Calendar]:
    """The day on which weeks or months fall is the data's."""
    count, unit = _count_and_unit(freq)
    months, length = _months_in(unit), _nanoseconds_in(unit)
    if count <= 0 or (times.kind != "date" and not length):
        return
    if months:
        yield from _monthly(times, sample, count * months)
    elif unit in ("SM", "SMS", "SME"):
        days = _days_of_month(times, sample)
        inner = days[(days > 1) & (days < 28)]
        middle = _commonest(inner) if len(inner) else 15
        yield _twice_a_month(times, sample, count, 1, middle)
        yield _twice_a_month(times, sample, count, middle, 31)
    elif unit in ("B", "C"):
        calendar = Calendar(times, "business day", count, _time_of_day(times, sample))
        # Not the offset's own `weekmask` and `holidays`, which ignore its `calendar=`.
        if (own := getattr(freq, "calendar", None)) is not None:
            weekmask = "".join(str(int(is_open)) for is_open in own.weekmask)
            calendar = dataclasses.replace(calendar, weekmask=weekmask, holidays=(*own.holidays,))
        yield calendar
    elif length and count * length * times.microsecond % 1000 == 0:
        step = count * length * times.microsecond // 1000
        if step % times.day == 0 and times.kind == "date":
            yield Calendar(times, "day", step // times.day, _time_of_day(times, sample))
        yield Calendar(times, "elapsed", step)
        if times.zone is not None:
            yield Calendar(times, "wall", step)


def _count_and_unit(freq: External) -> tuple[int, str]:
    """The count is 0 for what is no multiple of one unit."""
    if isinstance(freq, datetime.timedelta | np.timedelta64):
        # `asm8` keeps the nanoseconds of a pandas Timedelta.
        exact = np.timedelta64(getattr(freq, "asm8", freq))
        unit, multiple = np.datetime_data(exact.dtype)
        return int(exact.astype(np.int64)) * multiple, unit
    if _is_relative(freq):
        parts = freq.kwds or {"days": 1}
        for size_of, unit in ((_months_in, "months"), (_nanoseconds_in, "ns")):
            if all(map(size_of, parts)):
                return round(freq.n * sum(size_of(name) * parts[name] for name in parts)), unit
    text = getattr(freq, "freqstr", freq)
    match = _FREQ.fullmatch(text) if isinstance(text, str) and text != "m" else None
    return (int(match[1] or 1), match[2]) if match else (0, "")


def _is_relative(freq: External) -> bool:
    """Whether it is a plain `DateOffset`, as in `DateOffset(months=1)`."""
    return type(freq).__name__ == "DateOffset"


def _months_in(unit: str) -> int:
    return next((size for names, size in _MONTHS.items() if re.fullmatch(names, unit)), 0)


def _nanoseconds_in(unit: str) -> int:
    return next((size for names, size in _NANOSECONDS.items() if unit in names.split()), 0)


def _days_of_month(times: TimeType, moments: np.ndarray) -> np.ndarray:
    return day_of_month((times.to_wall(moments) // times.day).astype("M8[D]"))


def _twice_a_month(
    times: TimeType, moments: np.ndarray, step: int, earlier: int, later: int
) -> Calendar:
    return Calendar(times, "half month", step, _time_of_day(times, moments), later, earlier)


def _monthly(times: TimeType, moments: np.ndarray, step: int) -> Iterator[Calendar]:
    days = _days_of_month(times, moments)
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
