"""Columns by name, in whichever library the caller's frame is from.

pandas and Polars are never imported here. Whoever holds one of their objects has done that.
"""

import sys
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.tables import library_of, to_numpy


class Column(NamedTuple):
    """One column, as a Series of its library or as a NumPy array."""

    name: Hashable
    values: External

    def take(self, rows: np.ndarray) -> "Column":
        if library_of(self.values) == "pandas":
            return Column(self.name, self.values.iloc[rows].reset_index(drop=True))
        return Column(self.name, self.values[rows])

    def item(self, row: int) -> object:
        """One value, as a plain Python object where there is one."""
        is_pandas = library_of(self.values) == "pandas"
        value = self.values.iloc[row] if is_pandas else self.values[int(row)]
        return value.item() if isinstance(value, np.number | np.str_ | np.bool_) else value

    def factorize(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place among the distinct values, or -1 if it has none, and those values.

        They come in order of first appearance.
        """
        values, library = self.values, library_of(self.values)
        if library == "pandas":
            codes, distinct = values.factorize()
            return codes, np.asarray(distinct)
        if library == "polars" and str(values.dtype) != "Object":
            return _factorize_polars(values)
        return _factorize_array(to_numpy(str(self.name), values))


class Frame:
    """The caller's series. An array with two axes has its columns named by position."""

    def __init__(self, data: External) -> None:
        self.library = library_of(data)
        # An Index or an extension array has no index of its own.
        if self.library == "pandas" and not hasattr(data, "iloc"):
            data = sys.modules["pandas"].Series(data)
        # The `columns` of an Arrow table are its arrays, not their names.
        self.has_names = hasattr(data, "columns") and not hasattr(data, "column_names")
        self.data: External = data
        if self.library not in ("pandas", "polars") and not self.has_names:
            self.data = to_numpy("series", data)
        self.columns: list[Hashable] = []
        if self.has_names:
            self.columns = list(data.columns)
        elif len(self.data.shape) == 2:
            self.columns = list(range(self.data.shape[1]))
        self.levels = _level_names(data.index) if self.library == "pandas" else []

    def has(self, name: object) -> bool:
        return isinstance(name, Hashable) and (name in self.columns or name in self.levels)

    def is_named_by(self, given: External) -> bool:
        """Whether an option names columns or levels, and does not hold a value for each row."""
        if isinstance(given, str | int | np.integer):
            return True
        is_index = library_of(given) == "pandas" and hasattr(given, "nlevels")
        if not (is_index or isinstance(given, list | tuple)) or not len(given):
            return False
        is_one_per_row = len(given) == len(self.data)
        if isinstance(given[0], str) and not is_index:
            # Text of another length can only be names, so a misspelt one is reported as such.
            return not is_one_per_row or all(map(self.has, given))
        return self.has_names and not is_one_per_row and all(map(self.has, given))

    def names(self, option: str, given: External) -> list[Hashable]:
        """The one or more columns or index levels that an option names."""
        if isinstance(given, set | frozenset):
            raise TypeError(f"{option} needs its columns in an order. Pass a list, not a set.")
        # Under a MultiIndex of columns, one name is a tuple.
        is_one = np.isscalar(given) or (isinstance(given, tuple) and self.has(given))
        names: list[External] = [given] if is_one else list(given)
        unknown = [name for name in names if not self.has(name)]
        if not unknown:
            return names
        index = f" Its index has {checks.listing(self.levels)}." if self.levels else ""
        if not self.has_names and isinstance(unknown[0], str):
            raise TypeError(f"{option} names a column, but the series is not a DataFrame.{index}")
        raise ValueError(
            f"{option} names {checks.listing(unknown, 8)}, but the series has the columns "
            f"{checks.listing(self.columns)}.{index}"
        )

    def column(self, name: Hashable) -> Column:
        if name not in self.columns:
            return self.level(self.levels.index(name))
        if self.columns.count(name) > 1:
            raise ValueError(f"The series has several columns named {name!r}. Rename or drop one.")
        return Column(name, self.data[name] if self.has_names else self.data[:, name])

    def level(self, number: int) -> Column:
        values = self.data.index.get_level_values(number)
        return Column(self.levels[number], sys.modules["pandas"].Series(values))

    def business_days(self, name: Hashable) -> External:
        """The `CustomBusinessDay` of the index with this name, which knows its holidays, if any."""
        if self.levels != [name] or name in self.columns:
            return None
        index = self.data.index
        return index.freq if getattr(index, "freqstr", None) == "C" else None

    def select(self, names: Sequence[Hashable]) -> External:
        """Some columns or index levels, as a table of the same kind."""
        if list(names) == self.columns:
            return self.data
        if set(names) <= set(self.columns):
            return self.data[list(names)] if self.has_names else self.data[:, list(names)]
        # Some are levels, so this is pandas. Bare arrays keep it from aligning them by label.
        columns = {name: self.column(name).values.array for name in names}
        return sys.modules["pandas"].DataFrame(columns)


def _level_names(index: External) -> list[Hashable]:
    """A level without a name goes by the one that `reset_index` would give it."""
    if index.nlevels == 1:
        return ["index" if index.name is None else index.name]
    return [f"level_{i}" if name is None else name for i, name in enumerate(index.names)]


def as_column(option: str, values: External, total: int, default_name: str) -> Column:
    """Values that were passed beside the series, one for each of its rows."""
    name = getattr(values, "name", None)
    if library_of(values) == "pandas" and values.ndim == 1:
        flat = values.to_flat_index() if hasattr(values, "to_flat_index") else values
        values = sys.modules["pandas"].Series(flat)  # It may be an Index or a Categorical.
    elif library_of(values) != "polars":
        values = to_numpy(option, values)
    if values.shape != (total,):
        what = "a series id" if option == "groups" else "a time"
        raise ValueError(
            f"{option} must give {what} for each of the {total} rows, but has shape {values.shape}."
        )
    return Column(name or default_name, values)


def _factorize_polars(values: External) -> tuple[np.ndarray, np.ndarray]:
    """Polars has no `factorize`, and its own hashing is far faster than sorting text in NumPy."""
    polars = sys.modules["polars"]
    if values.dtype in (polars.Categorical, polars.Enum):
        values = values.cast(polars.String)
    elif values.dtype.is_float():
        # To Polars a NaN is a value like any other.
        values = values.fill_nan(None)
    distinct = values.drop_nulls().unique(maintain_order=True)
    if len(distinct) == 0:
        return np.full(len(values), -1), np.empty(0, object)
    places = polars.Series(np.arange(len(distinct), dtype=np.int32))
    codes = values.replace_strict(distinct, places, default=-1, return_dtype=polars.Int32)
    return codes.to_numpy(), distinct.to_numpy()


def _factorize_array(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_there = values == values  # False for NaN and NaT.
    if values.dtype == object:
        is_there &= np.not_equal(values, np.array(None))
    present = values[is_there]
    _, first, by_value = np.unique(present, return_index=True, return_inverse=True)
    codes = np.full(len(values), -1)
    # `np.unique` numbers by value. The rank of each first place numbers by appearance.
    codes[is_there] = np.argsort(np.argsort(first))[by_value]
    return codes, present[np.sort(first)]
