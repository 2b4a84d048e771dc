"""Checks on the times of rows that are sorted by series and time."""

import dataclasses
import functools

import numpy as np

from jaxgrad._data.indices import spread_over
from jaxgrad._data.memory import require_room
from jaxgrad._data.windows.calendar import Calendar
from jaxgrad._data.windows.labels import Labels
from jaxgrad._data.windows.moments import TimeType

_LONG_HOLE = 100
"""No hole of fewer steps makes a stray date."""
_MOST_STEPS_PER_ROW = 20
_FEW_STEPS = 2**22
"""So many steps cost little, however few of them have a row."""


@dataclasses.dataclass(frozen=True)
class SortedTimes:
    moments: np.ndarray
    times: TimeType
    edges: np.ndarray
    given: np.ndarray
    """Each row's position in the caller's frame."""
    labels: Labels

    @functools.cached_property
    def follows(self) -> np.ndarray:
        """Whether rows i and i + 1 are of one series."""
        return within_series(self.edges)

    def place(self, i: int) -> str:
        return f"{self.times.show(self.moments[i])} at row {self.given[i]}"

    def series_at(self, i: int) -> str:
        return self.labels.listing(np.searchsorted(self.edges, [i], side="right") - 1)

    def refuse_repeats(self) -> None:
        repeats = self.follows & (self.moments[1:] == self.moments[:-1])
        if repeats.any():
            i = int(repeats.argmax())
            one, other = np.sort(self.given[i : i + 2])
            is_local = self.times.kind == "date" and self.times.zone is None
            raise ValueError(
                f"The time {self.times.show(self.moments[i])} is repeated in {self.series_at(i)}, "
                f"at rows {one} and {other}. If the rows are of different series, name every "
                "column that tells them apart in groups=. Otherwise drop or merge the repeats"
                + (", or if clocks went back, give the times their zone." if is_local else ".")
            )

    def refuse_dates_as_numbers(self) -> None:
        """From 20240131 to 20240201 is a day, but as numbers it would be a hole of 69 steps."""
        if self.times.kind != "number":
            return
        low, high = self.moments.min(), self.moments.max()
        for spelling, scale in (("%Y%m", 1), ("%Y%m%d", 100), ("%Y%m%d%H", 10_000)):
            if not 190001 * scale <= low <= high < 220000 * scale:
                continue
            last_two = self.moments % 100
            months = self.moments // scale % 100
            turns_over = low // 100 != high // 100
            if turns_over and months.min() >= 1 and months.max() <= 12 and last_two.max() <= 31:
                raise ValueError(
                    f"The time {self.labels.time_name!r} holds numbers that look like dates, such "
                    f"as {self.place(0)}. Convert them, as with pandas.to_datetime(..., format="
                    f'"{spelling}"), or pass freq=1 if they are counts.'
                )

    def steps_on(self, calendar: Calendar) -> np.ndarray:
        """The steps from each row to the next of its series, and 1 for the last of a series."""
        counts = calendar.counts(self.moments)
        is_off = calendar.moments(counts) != self.moments
        steps = np.full(len(counts), calendar.step)
        np.subtract(counts[1:], counts[:-1], out=steps[:-1], where=self.follows)
        if not is_off.any():
            is_off[1:] = (steps[:-1] % calendar.step != 0) | (steps[:-1] <= 0)
        if is_off.any():
            i = int(is_off.argmax())
            before = f", after {self.place(i - 1)}" if i and self.follows[i - 1] else ""
            in_utc = (
                " These are in UTC, since the column has several offsets and no zone. If its steps "
                "follow the local clock, convert it to its time zone."
            )
            raise ValueError(
                f"The times of {self.series_at(i)} do not keep to steps of "
                f"{calendar.describe_step()}: it has {self.place(i)}{before}. Correct or round "
                "the times, resample the series, or pass freq= if the step is another."
                + ("" if self.times.is_zone_known else in_utc)
            )
        steps //= calendar.step
        return steps

    def refuse_vast_holes(self, steps: np.ndarray, calendar: Calendar, row_bytes: int) -> None:
        """Every absent step is stored, so one mistyped year could fill memory."""
        i = int(steps.argmax())
        sample = np.sort(self.moments[spread_over(len(steps), 10_000)])
        ends = max(1, len(sample) // 100) if len(sample) > 3 else 0
        low, high = int(sample[ends]), int(sample[-1 - ends])
        before, after = int(self.moments[i]), int(self.moments[i + 1])
        hole = (
            f"{self.series_at(i)} has {self.place(i)} and then {self.place(i + 1)}, "
            f"{steps[i]:,} steps of {calendar.describe_step()} later"
        )
        if steps[i] > _LONG_HOLE and after - before > high - low:
            stray = i + 1 if after - high > low - before else i
            raise ValueError(
                f"The time {self.place(stray)} is far from all the rest: {hole}. Correct or drop "
                "it, or give the rows on each side of the hole their own id in groups=."
            )
        total = int(steps.sum(dtype=np.float64))
        cure = (
            f"At the longest hole, {hole}. Correct stray times, pass a longer freq=, or give the "
            "rows on each side of a hole their own id in groups=."
        )
        if total > min(max(_FEW_STEPS, _MOST_STEPS_PER_ROW * len(steps)), np.iinfo(np.int32).max):
            raise ValueError(f"There are {len(steps):,} rows for {total:,} steps. {cure}")
        require_room(total * (row_bytes + 12), f"The series' {total:,} steps", cure)


def within_series(edges: np.ndarray) -> np.ndarray:
    """For each stored row but the last, whether the next one is of the same series."""
    follows = np.ones(edges[-1] - 1, bool)
    follows[edges[1:-1] - 1] = False
    return follows
