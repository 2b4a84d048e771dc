"""The inputs that `standardized` is given, and the channels of them that `skip` names."""

import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from jaxgrad._base import checks
from jaxgrad._data.fields import Field
from jaxgrad._data.rows import Rows
from jaxgrad._data.window_rows import WindowRows
from jaxgrad._models.scaling_plan import InputName, by_input
from jaxgrad._models.window_units import PAST

Skip: TypeAlias = str | int | Iterable[str | int]


class ScaledInput(NamedTuple):
    name: InputName
    label: str
    """What `skip` and errors call it."""
    field: Field
    columns: tuple[str, ...]
    """A name for each channel: its column's, or else its position."""


def given_inputs(rows: Rows) -> list[ScaledInput]:
    is_windows = isinstance(rows, WindowRows)

    def describe(name: InputName, field: Field) -> ScaledInput:
        label = name if name is not None else PAST if is_windows else "x"
        prefix = "" if name is None else f"{name}."
        columns = [
            each.removeprefix(prefix) for each in rows.columns or () if each.startswith(prefix)
        ]
        is_series = is_windows and label == PAST and len(field.shape) == 1
        count = 1 if is_series or not field.shape else field.shape[-1]
        names = columns if len(columns) == count else map(str, range(count))
        return ScaledInput(name, label, field, tuple(names))

    return [describe(name, field) for name, field in by_input(rows.x_given).items()]


def skipped_channels(skip: Skip | None, inputs: Sequence[ScaledInput]) -> dict[InputName, set[int]]:
    """A name may be an input's, a column's in whichever inputs have it, or "input.column"."""
    skipped: dict[InputName, set[int]] = {each.name: set() for each in inputs}
    for item in _items(skip):
        found = {each.name: _matches(item, each) for each in inputs}
        if not any(found.values()):
            columns = (f"{each.label}.{column}" for each in inputs for column in each.columns)
            raise ValueError(
                f"skip has {item!r}, which is no input or column. The inputs are "
                f"{checks.listing(each.label for each in inputs)}, and their columns "
                f"{checks.listing(columns)}."
            )
        if not isinstance(item, str) and len(inputs) > 1:
            raise ValueError(
                f"skip has the position {item}, but there are several inputs. Say which, as in "
                f"'{inputs[0].label}.{item}'."
            )
        for name, channels in found.items():
            skipped[name] |= channels
    return skipped


def _items(skip: Skip | None) -> list[str | int]:
    if skip is None:
        return []
    items = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | numbers.Integral):
            raise TypeError(f"skip takes names of columns or inputs, or positions, not {item!r}.")
    return items


def _matches(item: str | int, given: ScaledInput) -> set[int]:
    by_name = {
        channel
        for channel, column in enumerate(given.columns)
        if str(item) in (column, f"{given.label}.{column}")
    }
    everything = set(range(len(given.columns)))
    # A frame's own labels come first: they may be numbers, and a column may be called "x".
    if by_name and (given.name is None or item != given.label):
        return by_name
    return everything if item == given.label else everything & {item}
