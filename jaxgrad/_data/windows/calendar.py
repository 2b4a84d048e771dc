"""Numbers the moments at which a series can have a row."""

import dataclasses
from typing import Literal

import numpy as np

from jaxgrad._data.windows.moments import TimeType, by_distinct

_A_MONDAY = np.datetime64("1970-01-05")
_UNITS = {"day": 86_400e6, "hour": 3600e6, "minute": 60e6, "second": 1e6, "microsecond": 1.0}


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
        return moments if self.unit == "elapsed" else by_distinct(self._counts, moments)

    def moments(self, counts: np.ndarray) -> np.ndarray:
        return counts if self.unit == "elapsed" else by_distinct(self._moments, counts)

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
            unit = next(
                (name for name, size in _UNITS.items() if length % size == 0), "microsecond"
            )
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
            first, after = ((counts + i).astype("M8[M]").astype("M8[D]") for i in (0, 1))
            one = np.timedelta64(1, "D")
            days = np.minimum(first + (self.day_of_month - 1) * one, after - one)
            days = np.busday_offset(days, 0, self.roll) if self.roll else days
        else:
            days = counts
        return self.times.from_wall(days.astype(np.int64) * self.times.day + self.time_of_day)

    def _business_days(self) -> np.busdaycalendar:
        return np.busdaycalendar(self.weekmask, list(self.holidays))

    def _origin(self) -> np.datetime64:
        return np.busday_offset(_A_MONDAY, 0, "forward", busdaycal=self._business_days())
