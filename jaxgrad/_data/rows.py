"""Rows: a length and a gather, whether the data are arrays or windows.

Reading takes two steps. First, positions are looked up in the rows' tables, which gives a
payload. Then, inside a program, `source.gather` turns the payload into `x` and `y`. For arrays
the payload is the rows themselves. For windows it is their starts in the resident series.
"""

import abc
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Array, ModelInput, Shape
from jaxgrad._data.fields import Field, InputForm
from jaxgrad._data.typed_table import TypedTable

# Checks that two tables whose columns have names hold them in the same order.

Columns = tuple[str, ...] | None
"""A DataFrame's column names, or None for data that has none."""


def joined_columns(by_input: Mapping[str, Columns]) -> Columns:
    """The columns of several inputs as one list, each as "input.column"."""
    names = (f"{name}.{column}" for name in sorted(by_input) for column in by_input[name] or ())
    return tuple(names) or None


def are_misplaced(expected: Sequence[str] | None, found: Sequence[str] | None) -> bool:
    """Whether the names that both have come in another order. New names prove nothing."""
    if expected is None or found is None or expected == found:
        return False
    shared = set(expected) & set(found)
    first, second = (
        list(dict.fromkeys(n for n in each if n in shared)) for each in (expected, found)
    )
    return first != second


def require_same_order(first: str, expected: Columns, second: str, found: Columns) -> None:
    """`first` and `second` are what the error calls the two tables."""
    if expected and found and are_misplaced(expected, found):
        raise ValueError(
            f"The columns of {first} are {checks.listing(expected)}, but {second} has them in "
            f"another order: {checks.listing(found)}. Columns are matched by position, so "
            f"select them in the same order, as in frame[[{checks.listing(expected, 3)}]]."
        )


# Rows: a length and a gather, whether the data are arrays or windows.

Payload = tuple[Array, ...]
"""An array from each of the rows' tables, with the same leading axes."""


class Source(Protocol):
    """What a program holds besides the payload. It is a pytree."""

    def gather(self, *payload: Any) -> tuple[ModelInput, jax.Array | None]:
        """A batch of `x` and of `y`."""


class Rows(abc.ABC):
    """Examples to work on: all of the data, or a subset in its order."""

    total: int
    """The rows in the whole of the data. Every position counts among these."""
    x_given: InputForm
    """A row of `x` before it is cast."""
    y_shape: Shape | None
    y_is_integer: bool
    columns: Columns
    target_columns: Columns
    source: Source
    subset: np.ndarray | None = None
    hint: str = ""
    """Another way to read what the user passed, for errors about its shape."""
    x_field: InputForm
    y_field: Field | None
    tables: tuple[TypedTable, ...]
    """What the payload is read from. The last three are set by `typed`."""

    def __len__(self) -> int:
        return self.total if self.subset is None else len(self.subset)

    def positions(self, at: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Where the rows numbered `at` lie in the whole of the data."""
        if self.subset is not None:
            return self.subset[at]
        return np.arange(*at.indices(self.total)) if isinstance(at, slice) else at

    def slice_or_positions(self, part: slice) -> np.ndarray | slice:
        """`positions`, but still a slice without a subset, so that tables need not be gathered."""
        return part if self.subset is None else self.subset[part]

    def at(self, positions: np.ndarray | None) -> Self:
        """The same data with another subset."""
        rows = copy.copy(self)
        rows.subset = positions
        return rows

    def typed(self, x: InputForm, y: Field | None = None) -> Self:
        """The rows ready to be read in this form. Without `y`, targets are not read."""
        rows = copy.copy(self)
        rows.x_field, rows.y_field = x, y
        rows.tables = rows._typed_tables()
        rows._check_up_front()
        return rows

    def with_tables(self, tables: Sequence[TypedTable], *, keep_positions: bool = False) -> Self:
        """Rows whose payload comes from other tables, which by default hold just these rows."""
        rows = copy.copy(self)
        rows.tables = tuple(tables)
        if not keep_positions:
            rows.total, rows.subset = len(self), None
        return rows

    def read(self, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """The payload of some rows, checked and on the host."""
        return tuple(each.read(positions) for each in self.tables)

    @abc.abstractmethod
    def example(self, count: int) -> np.ndarray | dict[str, np.ndarray]:
        """Up to `count` of the first rows of `x`, as they were given and not yet checked."""

    @abc.abstractmethod
    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Streams of slabs that together determine `x` and `y`. Checkpoints hold their digest."""

    @abc.abstractmethod
    def channels(self, *, targets: bool, name: str | None = None) -> Iterator[np.ndarray]:
        """The values behind `y`, `x` or `x[name]`, each once, in slabs of (values, channels)."""

    @abc.abstractmethod
    def _typed_tables(self) -> tuple[TypedTable, ...]: ...

    @abc.abstractmethod
    def _check_up_front(self) -> None: ...


def by_channel(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
