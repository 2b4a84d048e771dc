"""What a suite returns, and how the results of several processes become one."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Timing:
    """A contender at its best setting."""

    name: str
    setting: str
    units: int
    first: float
    """The seconds of its first call."""
    memory: int | None
    seconds: list[float]
    """Those of each warm round. Once processes are merged, the median of each process."""

    @property
    def warm(self) -> float:
        return statistics.median(self.seconds)

    @property
    def per_unit(self) -> float:
        return self.warm / self.units


@dataclasses.dataclass(frozen=True)
class Comparison:
    title: str
    unit: str
    ours: Timing
    others: list[Timing]

    @property
    def fastest_first(self) -> list[Timing]:
        return sorted(self.others, key=self.ratio)

    def ratios(self, other: Timing) -> list[float]:
        """How many times as long as ours the other took per unit, for each of their `seconds`."""
        pairs = zip(other.seconds, self.ours.seconds, strict=True)
        return [theirs / other.units * self.ours.units / ours for theirs, ours in pairs]

    def ratio(self, other: Timing) -> float:
        return statistics.median(self.ratios(other))

    def break_even(self, other: Timing) -> float | None:
        """The units after which our first call has paid for itself. The other's counts as free."""
        saved = self.ours.per_unit * (self.ratio(other) - 1)
        return max(self.ours.first - self.ours.warm, 0) / saved if saved > 0 else None


@dataclasses.dataclass(frozen=True)
class Measured:
    """A cell of a `Table` that varies between processes. It has a value from each."""

    values: list[float]
    show: Callable[[float], str]


@dataclasses.dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Any]]
    plot: Callable[["Table"], None] | None = None


Result = Comparison | Table | str
"""A string is Markdown that is ready to publish."""


def merged(runs: Sequence[Any]) -> Any:
    """One result from that of each process. What is not measured must be the same in all."""
    first = runs[0]
    if isinstance(first, Measured):
        return Measured([value for each in runs for value in each.values], first.show)
    if isinstance(first, Timing):
        seconds = statistics.median(each.first for each in runs)
        return dataclasses.replace(first, first=seconds, seconds=[each.warm for each in runs])
    if isinstance(first, Comparison | Table):
        return type(first)(*merged([list(vars(each).values()) for each in runs]))
    if isinstance(first, list):
        return [merged(parts) for parts in zip(*runs, strict=True)]
    if any(each != first for each in runs):
        raise ValueError(f"The processes differ in {runs}. A figure must be a `Measured`.")
    return first
