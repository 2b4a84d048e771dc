"""Moments as int64, and what those integers mean."""

import dataclasses
import datetime
from collections.abc import Callable
from typing import Literal

import numpy as np

from jaxgrad._types import External

_EPOCH = datetime.datetime(1970, 1, 1)
_PYTHONS_RANGE = np.array(["0002", "9999"], "M8[us]")
_MICROSECOND = datetime.timedelta(microseconds=1)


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

        def offsets(distinct: np.ndarray) -> np.ndarray:
            naive = (distinct // self.microsecond).astype("M8[us]").clip(*_PYTHONS_RANGE).tolist()
            return np.array([offset_at(each) for each in naive], "m8[us]").astype(np.int64)

        return by_distinct(offsets, values) * self.microsecond


def by_distinct(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """An elementwise function, computed once for each value. Series share most of their times."""
    distinct = np.unique(values)
    return function(distinct)[np.searchsorted(distinct, values)]


def microseconds(moment: datetime.datetime) -> int:
    """Since 1970, in UTC if it has a zone."""
    offset = moment.utcoffset() or datetime.timedelta()
    return (moment.replace(tzinfo=None) - _EPOCH - offset) // _MICROSECOND
