"""Finds the calendar of some times, from `freq` or from the times themselves."""

import dataclasses
import datetime
import re
from collections.abc import Iterator

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.windows.calendar import Calendar
from jaxgrad._data.windows.moments import TimeType
from jaxgrad._types import External

Frequency = str | int | datetime.timedelta | np.timedelta64 | External
"""The step between rows. The last kind is an offset of pandas."""

_SAMPLE = 20_000
_HOLES_PER_STRAY = 4
"""A calendar that leaves out a row must close this many holes to be the likelier one."""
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
_MONTHS = {r"B?M[SE]?|mo": 1, r"B?Q[SE]?|q": 3, r"B?[YA][SE]?|y": 12}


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
    return min(fits, key=lambda fit: fit[0])[1]


def _plausible(times: TimeType, pairs: np.ndarray) -> Iterator[Calendar]:
    """In order of preference."""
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
    match = (
        re.fullmatch(r"([1-9]\d*)? ?([A-Za-z]+)(-[A-Z]{3})?", text)
        if isinstance(text, str)
        else None
    )
    count, unit = (int(match[1] or 1), match[2]) if match else (0, "")
    months = [size for names, size in _MONTHS.items() if re.fullmatch(names, unit)]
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
    exact = np.timedelta64(getattr(length, "asm8", length))
    unit, multiple = np.datetime_data(exact.dtype)
    return f"{exact.astype(np.int64) * multiple}{unit}"


def _monthly(times: TimeType, moments: np.ndarray, step: int) -> Iterator[Calendar]:
    dates = (times.to_wall(moments) // times.day).astype("M8[D]")
    days = (dates - dates.astype("M8[M]")).astype(np.int64) + 1
    monthly = Calendar(times, "month", step, _time_of_day(times, moments))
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
