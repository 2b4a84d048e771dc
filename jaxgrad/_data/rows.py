"""Rows: a length and a gather, whether the data are arrays or windows.

Reading takes two steps. First, positions are looked up in the rows' tables, which gives a
payload. Then, inside a program, `source.gather` turns the payload into `x` and `y`. For arrays
the payload is the rows themselves. For windows it is their starts in the resident series.
"""

import abc
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Array, ModelInput, Shape, Subset
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.fields import Field, Fields, InputForm, fields_of
from jaxgrad._data.indices import slabs, spread_over
from jaxgrad._data.lengths import Lengths
from jaxgrad._data.questions import Categories, Question, warn_if_codes_differ
from jaxgrad._data.roles import USUAL_TARGETS, Roles, TargetName
from jaxgrad._data.tables import Table, TypedTable, as_table, flattened_column

_SAMPLE_VALUES = 2**15

Columns = tuple[str, ...] | None
"""A DataFrame's column names, or None for data that has none."""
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
    lengths: Lengths | None = None
    """For a `Padded`, whose rows these are at the longest."""
    hint: str = ""
    """Another way to read what the user passed, for errors about its shape."""
    roles: Roles | None = None
    """Of the parts of an item, if the data have any."""
    target_name: TargetName | list[TargetName] | None = None
    """The `y` that said where the data hold their targets."""
    question: Question = Question()
    """Only windows ask one by themselves."""
    item_codes: Sequence[Categories] = ()
    """Of each `Windows` that is read item by item, so that its codes cannot be changed."""
    has_unknown_targets: bool = False
    """Whether a NaN in `y` is a target that counts for nothing, and no mistake."""
    is_for_own_loss: bool = False
    """Whether they come from `for_own_loss`, so that `y` is not for the model."""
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

    def for_model(self, trained_on: Question, *, learns: bool = False) -> Self:
        """With a model's own codes for any categories. If it `learns`, new values get codes too."""
        warn_if_codes_differ([trained_on.categories, *self.item_codes])
        return self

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

    def for_own_loss(self, names: tuple[str, str] | None, *, keep_targets: bool) -> Self:
        """For a model that computes its loss. `names` are its arguments for `x` and for `y`.

        With `keep_targets`, the rows still have the labels as `y`, for a metric.
        """
        if names is not None:
            raise TypeError(
                f'With loss="model", the model would need the targets as its {names[1]!r}, and a '
                "Windows cannot hand them over. Pass the loss itself."
            )
        return self

    def example_targets(self, count: int) -> np.ndarray:
        """Likewise of `y`. Where those are not read by row, just their shape and kind."""
        return np.empty((0, *(self.y_shape or ())), int if self.y_is_integer else float)

    @abc.abstractmethod
    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Streams of slabs that together determine `x` and `y`. Checkpoints hold their digest."""

    @abc.abstractmethod
    def channels(self, *, targets: bool, name: str | None = None) -> Iterator[np.ndarray]:
        """The values behind `y`, `x` or `x[name]`, each once, in slabs of (values, channels)."""

    @abc.abstractmethod
    def _typed_tables(self) -> tuple[TypedTable, ...]:
        """The tables of the payload, for `x_field` and `y_field`."""

    @abc.abstractmethod
    def _check_up_front(self) -> None:
        """The checks that reading the payload does not make."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ArraySource:
    """It holds no arrays: the payload is the inputs, and then the targets if there are any."""

    names: tuple[str, ...] | None = None
    """Of the inputs, if there are several."""

    def gather(self, *payload: jax.Array) -> tuple[ModelInput, jax.Array | None]:
        x: ModelInput
        if self.names is None:
            x, rest = payload[0], payload[1:]
        else:
            x, rest = dict(zip(self.names, payload, strict=False)), payload[len(self.names) :]
        return x, rest[0] if rest else None


class ArrayRows(Rows):
    """Rows of arrays, DataFrames and Datasets."""

    def __init__(
        self,
        x: Table | Mapping[str, Table],
        y: Table | None = None,
        hint: str = "",
        *,
        roles: Roles | None = None,
        target_name: TargetName | list[TargetName] | None = None,
    ) -> None:
        self.roles, self.target_name = roles, target_name
        if isinstance(x, Table):
            self._x, self._names = [x], None
            self.x_given, self.columns = x.field, x.columns
        else:
            # In the order of the names, which is that of `Fields`.
            self._x, self._names = [x[name] for name in sorted(x)], tuple(sorted(x))
            self.x_given = Fields.of({name: table.field for name, table in x.items()})
            self.columns = joined_columns({name: table.columns for name, table in x.items()})
        first, *others = self._x if y is None else [*self._x, y]
        for other in others:
            if len(other) != len(first):
                raise ValueError(
                    f"{first.name} has {len(first)} rows, but {other.name} has {len(other)}.{hint}"
                )
        self._y, self.hint = y, hint
        self.total, self.source = len(first), ArraySource(self._names)
        self.y_shape = None if y is None else y.values.shape[1:]
        self.target_columns = None if y is None else y.columns
        self.y_is_integer = y is not None and y.is_integer

    def example(self, count: int) -> np.ndarray | dict[str, np.ndarray]:
        positions = self.positions(slice(count))
        arrays = [table.take(positions) for table in self._x]
        return arrays[0] if self._names is None else dict(zip(self._names, arrays, strict=True))

    def for_own_loss(self, names: tuple[str, str] | None, *, keep_targets: bool) -> Self:
        x, y = dict(zip(self._names or (), self._x, strict=False)), self._y
        if names is not None and y is not None:
            x = (x or {names[0]: self._x[0]}) | {names[1]: y}
        if not keep_targets:  # Programs take one for each row, so they get the least there is.
            y = as_table("y", np.zeros(self.total, np.uint8))
        elif y is None:
            y = next((x[name] for name in USUAL_TARGETS if name in x), None)
        rows = type(self)(x or self._x[0], y, self.hint, roles=self.roles)
        rows.subset, rows.lengths, rows.columns = self.subset, self.lengths, self.columns
        rows.target_name, rows.is_for_own_loss = self.target_name, True
        return rows

    def example_targets(self, count: int) -> np.ndarray:
        assert self._y is not None
        if self.roles:  # A loss in torch would index the rows, where it means the parts.
            self.roles.require_one_target()
        targets = self._y.take(self.positions(slice(count)))
        return np.nan_to_num(targets) if self.has_unknown_targets else targets

    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        for part in slabs(len(self), sum(table.row_size for table in self._x)):
            positions = self.positions(part)
            yield tuple(each.read(positions, check=False) for each in self.tables)

    def channels(self, *, targets: bool, name: str | None = None) -> Iterator[np.ndarray]:
        index = 0 if self._names is None or name is None else self._names.index(name)
        table = self._y if targets else self._x[index]
        assert table is not None
        # Only the loss can tell whether a target may be NaN. Statistics pass over it.
        field = Field(table.values.shape[1:], np.dtype(np.float64), allows_nan=targets)
        exact = TypedTable(table, field)
        row_size = table.row_size
        if table.is_lazy:
            # A Dataset reads whole items, so the inputs too count towards the size of a slab.
            row_size += sum(each.row_size for each in self._x)
        for part in slabs(len(self), row_size):
            yield by_channel(exact.read(self.positions(part)))

    def _typed_tables(self) -> tuple[TypedTable, ...]:
        x = tuple(map(TypedTable, self._x, fields_of(self.x_field)))
        if self._y is None or self.y_field is None:
            return x
        return *x, TypedTable(self._y, self.y_field)

    def _check_up_front(self) -> None:
        for table, field in self.tables:
            if field.dtype.kind != "f":
                continue
            # Every call pays for this sample, and each row of a Dataset runs the user's code.
            most = 16 if table.is_lazy else 512
            count = min(most, 2 + _SAMPLE_VALUES // (1 + table.row_size))
            sample = self.positions(spread_over(len(self), count))
            table.warn_once("cast", flattened_column(table, sample, field.dtype))


def by_channel(values: np.ndarray) -> np.ndarray:
    """As (values, channels). The channels are the last axis, and a flat array has one."""
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


def as_positions(name: str, picked: Subset, total: int) -> np.ndarray:
    """The positions that `picked` names among `total` rows, in its order."""
    if isinstance(picked, slice):
        return np.arange(*picked.indices(total))
    values = to_numpy(name, sorted(picked) if isinstance(picked, set | frozenset) else picked)
    if values.ndim != 1:
        raise ValueError(
            f"{name} must be a list of row positions or a boolean mask, with one axis, but has "
            f"shape {values.shape}."
        )
    if values.dtype == bool:
        if len(values) != total:
            raise ValueError(f"{name} is a mask of {len(values)} rows, but there are {total}.")
        return np.flatnonzero(values)
    positions = in_range(name, values, total)
    # With one or two rows, [0] and [0, 1] are the only ways to name them all.
    names_all = total <= 2 and len(set(positions.tolist())) == total
    if len(positions) == total and not names_all and positions.max() <= 1:
        raise ValueError(
            f"{name} is as long as the data and holds only 0 and 1, so it could be a mask or "
            f"indices. For a mask, pass {name}.astype(bool)."
        )
    return positions


def in_range(name: str, indices: np.ndarray, total: int) -> np.ndarray:
    """Checks indices on the host, because JAX clamps those that are out of range."""
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer positions, but its dtype is {indices.dtype}.")
    outside = (indices < 0) | (indices >= total)
    if outside.any():
        raise ValueError(
            f"{name} has the index {indices[outside][0]}, but there are {total} rows. Indices are "
            "positions from 0, not pandas labels, and are never negative."
        )
    return indices.astype(np.int64)


def joined_columns(by_input: Mapping[str, Columns]) -> Columns:
    """The columns of several inputs as one list, each as "input.column"."""
    names = (f"{name}.{column}" for name in sorted(by_input) for column in by_input[name] or ())
    return tuple(names) or None


def are_misplaced(expected: Sequence[str] | None, found: Sequence[str] | None) -> bool:
    """Whether the names that both have come in another order. New names prove nothing."""
    if expected is None or found is None or expected == found:
        return False
    shared = set(expected) & set(found)

    def order(names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(name for name in names if name in shared))

    return order(expected) != order(found)


def require_same_order(first: str, expected: Columns, second: str, found: Columns) -> None:
    """`first` and `second` are what the error calls the two tables."""
    if expected and found and are_misplaced(expected, found):
        raise ValueError(
            f"The columns of {first} are {checks.listing(expected)}, but {second} has them in "
            f"another order: {checks.listing(found)}. Columns are matched by position, so "
            f"select them in the same order, as in frame[[{checks.listing(expected, 3)}]]."
        )
