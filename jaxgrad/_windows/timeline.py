"""When each stored row is. A row is named by its series and its place within that series."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Hashable
from typing import Protocol

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.indices import in_ranges
from jaxgrad._windows.calendar import Calendar, TimeType
from jaxgrad._windows.frames import Column

# When each stored row is. A row is named by its series and its place within that series.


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


# What the caller calls the series, the rows and the targets.


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """These stay on the host, in the static part of the pytree.

    No program reads them, so all compare equal and none makes `jax.jit` compile again. A cached
    program may therefore return a `Windows` with another's labels. `token` also travels as a leaf,
    which shows when that has happened.
    """

    library: str | None
    ids: list[Column]
    """The group columns, with a row for each series."""
    target_names: tuple[str, ...]
    time_name: Hashable = "time"
    timeline: Timeline | None = None

    @functools.cached_property
    def token(self) -> np.ndarray:
        """Equal for two labels only if one can stand for the other."""
        if self.ids or self.timeline is not None:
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
