"""The question that a model was trained to answer, as plain values that a file can hold."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from jaxgrad._base import checks

Category: TypeAlias = str | bool | int | float
Categories: TypeAlias = Mapping[str, tuple[Category, ...]]
"""For each column, the values whose codes are 1, 2 and so on."""

_COLUMNS = {"inputs": "input", "future": "future", "static": "static"}
_GEOMETRY = ("length", "horizon", "gap", "dilation")


@dataclasses.dataclass(frozen=True)
class WindowSpec:
    """The call that made some windows, with its defaults settled, and columns named in text."""

    length: int
    horizon: int
    gap: int
    stride: int
    dilation: int
    on_nan: str
    min_length: int | None = None
    targets: str | tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    future: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    by_value: tuple[str, ...] = ()
    """The arguments that were given values, and not names."""
    target_names: tuple[str, ...] = ()
    """Also of targets that were given by value, if they have names."""
    step: str | None = None
    """The step between rows in words, if it is known."""
    freq: str | int | None = None
    """The same as `freq=`, if a plain value can say it."""

    def differences(self, other: "WindowSpec") -> Iterator[tuple[str, str]]:
        """In words, each thing that the two ask differently. What either lacks proves nothing."""
        ours, theirs = self.target_names, other.target_names
        if ours and theirs and set(ours) != set(theirs):
            yield f"the target {checks.listing(ours, 5)}", checks.listing(theirs, 5)
        for option, role in _COLUMNS.items():
            ours, theirs = getattr(self, option), getattr(other, option)
            if ours and theirs and set(ours) != set(theirs):  # Another order has its own warning.
                yield f"the {role} columns {checks.listing(ours, 8)}", checks.listing(theirs, 8)
        if self.step and other.step and self.step != other.step:
            yield f"a step of {self.step}", other.step
        for option in _GEOMETRY:
            if getattr(self, option) != getattr(other, option):
                yield f"{option}={getattr(self, option)}", str(getattr(other, option))


@dataclasses.dataclass(frozen=True)
class Question:
    """What some data and a loss ask of a model. The defaults say that nothing is known."""

    windows: WindowSpec | None = None
    categories: Categories = dataclasses.field(default_factory=dict)
    levels: tuple[float, ...] | None = None
    """Those of a `Quantiles` loss."""
    gives_logs: bool = False
    """Whether a prediction is the log of its target's mean."""

    def differences(self, other: "Question") -> list[str]:
        """Each as a phrase: what this one has, and not the other."""
        pairs: list[tuple[str, str]] = []
        if self.windows and other.windows:
            pairs += self.windows.differences(other.windows)
        if self.levels and other.levels and not same_levels(self.levels, other.levels):
            pairs.append((f"the quantile levels {list(self.levels)}", str(list(other.levels))))
        return [f"{ours} (not {theirs})" for ours, theirs in pairs]


def same_levels(ours: tuple[float, ...], theirs: tuple[float, ...]) -> bool:
    """Up to rounding, as by float32 or in 1 - 0.9."""
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(abs(a - b) < 1e-6 for a, b in pairs)


def codes_differ(ours: tuple[Category, ...], theirs: tuple[Category, ...]) -> bool:
    """Whether a code stands for another value. Fewer codes are no other codes."""
    return ours[: len(theirs)] != theirs[: len(ours)]


def warn_if_codes_differ(every: Sequence[Categories]) -> None:
    for name in dict.fromkeys(name for each in every for name in each):
        *others, longest = sorted((each.get(name, ()) for each in every), key=len)
        if any(codes_differ(other, longest) for other in others):
            checks.warn(
                f"These windows have other codes for {name!r} than the model or one another, and "
                "keep them behind a collate_fn or a ConcatDataset. Make them with Windows.like, or "
                "join them with Windows.concat and pass that."
            )
