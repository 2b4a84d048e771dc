"""When each stored row is. A row is named by its series and its place within that series."""

import dataclasses
from typing import Protocol

import numpy as np

from jaxgrad._data.indices import in_ranges
from jaxgrad._data.windows.calendar import Calendar
from jaxgrad._data.windows.moments import TimeType


class Timeline(Protocol):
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
        return -((self.firsts - count) // self.calendar.step)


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
