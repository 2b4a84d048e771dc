"""The one door for frames: their names, and each column as a `Column`, whatever their library."""

import functools
import itertools
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from jaxgrad._base.types import External, Shape
from jaxgrad._data.arrow import is_arrow, read_arrow
from jaxgrad._data.columns import Column, library_of, to_numpy

FOR_A_DICT = "Stack its entries into one array, or if it is the target, name one of them as y."


class Frame:
    """The caller's data, read once. An array with two axes has its columns named by position.

    `data` is a frame or a Series, an Arrow `Table` or `ChunkedArray`, or a NumPy array, which may
    be a structured one. `name` is what errors call it.
    """

    def __init__(self, name: str, data: External) -> None:
        _require_loaded(name, data)
        self.name, self.data = name, _opened(name, data)
        self.library = library_of(self.data)
        self.has_names = _column_names(self.data) is not None

    def __len__(self) -> int:
        return len(self.data)

    @property
    def shape(self) -> Shape:
        if self.has_names:
            return len(self), len(self.columns)
        return (len(self),) if self.library == "pyarrow" else self.data.shape

    @functools.cached_property
    def columns(self) -> list[Hashable]:
        if (names := _column_names(self.data)) is not None:
            return list(names)
        return list(range(self.shape[1])) if len(self.shape) == 2 else []

    @functools.cached_property
    def levels(self) -> list[Hashable]:
        """Of a pandas index. One without a name goes by the one that `reset_index` would give."""
        if self.library != "pandas":
            return []
        names = self.data.index.names
        if len(names) == 1:
            return ["index" if names[0] is None else names[0]]
        return [f"level_{i}" if name is None else name for i, name in enumerate(names)]

    def has(self, name: object) -> bool:
        return isinstance(name, Hashable) and (name in self.columns or name in self.levels)

    def column(self, name: Hashable) -> Column:
        """A column, or else a level of the index."""
        if name not in self.columns:
            return self.level(self.levels.index(name))
        if self.columns.count(name) > 1:
            raise ValueError(f"{self.name} has several columns named {name!r}. Rename or drop one.")
        return self._column_at(self.columns.index(name))

    def _column_at(self, position: int) -> Column:
        name = self.columns[position]
        if not self.has_names:
            return Column.of(name, self.data[:, position])
        values = self.data[position if self.library == "pyarrow" else name]
        if isinstance(values, np.ndarray) and values.dtype.kind == "S":  # Text in a record.
            values = np.char.decode(to_numpy(self.name, values), errors="backslashreplace")
        return Column.of(name, values)

    def each_column(self) -> Iterator[Column]:
        if self.library == "pandas":  # Quicker, and it tells columns of one name apart.
            return itertools.starmap(Column.of, self.data.items())
        return map(self._column_at, range(len(self.columns)))

    def level(self, number: int) -> Column:
        return Column.of(self.levels[number], self.data.index.get_level_values(number))

    def select(self, names: Sequence[Hashable]) -> External:
        """Some columns or index levels, as data of the same kind."""
        names = list(names)
        if names == self.columns:
            return self.data
        if not set(names) <= set(self.columns):
            # Some are levels, so this is pandas. Bare arrays keep it from aligning them by label.
            columns = {name: self.column(name).values.array for name in names}
            return sys.modules["pandas"].DataFrame(columns)
        if self.library == "pyarrow":
            return self.data.select(names)
        return self.data[names] if self.has_names else self.data[:, names]


def _opened(name: str, data: External) -> External:
    library = library_of(data)
    if library == "pandas" and not hasattr(data, "iloc"):  # An Index or an extension array.
        flat = data.to_flat_index() if hasattr(data, "to_flat_index") else data
        return sys.modules["pandas"].Series(flat)
    if library == "polars" and str(getattr(data, "dtype", "")).startswith("Struct"):
        return data.struct.unnest()
    if library in ("pandas", "polars") or _is_like_a_frame(data):
        return data
    if is_arrow(data):
        return read_arrow(name, data)
    # A structured array keeps its mask until a column is taken.
    return data if _is_structured(data) else to_numpy(name, data)


def _column_names(data: External) -> Sequence[Hashable] | None:
    if isinstance(data, np.ndarray):
        return data.dtype.names if _is_structured(data) else None
    # The `columns` of an Arrow table are its arrays.
    return getattr(data, "column_names" if library_of(data) == "pyarrow" else "columns", None)


def _is_structured(data: External) -> bool:
    return isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.names is not None


def _is_like_a_frame(data: External) -> bool:
    """Whether it has pandas' manners, as the frames of Modin, Dask and narwhals do."""
    kind = type(data)
    has_names = hasattr(kind, "columns") and not hasattr(kind, "column_names")
    return has_names and hasattr(kind, "__array__") and hasattr(kind, "__getitem__")


def _require_loaded(name: str, data: External) -> None:
    """Refuses what stands for data but is not one array, which NumPy would misread."""
    kind, library = type(data).__name__, library_of(data)
    if library == "polars" and kind == "LazyFrame":
        raise TypeError(f"{name} is a LazyFrame. Pass {name}.collect().")
    if library == "pyarrow" and hasattr(data, "to_table"):
        raise TypeError(f"{name} is a {kind}. Pass {name}.to_table().")
    if library == "torch" and not hasattr(data, "detach"):
        if hasattr(data, "batch_sampler"):
            raise TypeError(f"{name} is a {kind}. Pass loader.dataset: batches are made for you.")
        raise TypeError(f"{name} must be an array or a tensor here, but is a {kind}.")
    if isinstance(data, Mapping):
        raise TypeError(f"{name} must be one array here, but is a {kind}. {FOR_A_DICT}")
