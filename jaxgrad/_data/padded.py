"""Rows of different lengths, and the Dataset that they make when padded to one size."""

import collections
import contextlib
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.threads import stop_if_abandoned
from jaxgrad._base.types import External, Shape
from jaxgrad._data import roles
from jaxgrad._data.columns import library_of, to_numpy
from jaxgrad._data.frames import Frame

EntryPath: TypeAlias = tuple[Hashable, ...]
"""Of an array in an item: its position there, where 0 is x and 1 is y, and then any keys."""

_SIDES = {0: "x", 1: "y"}
_SAMPLE = 16


class Padded:
    """Rows of different lengths, such as texts. It goes wherever a `Dataset` does.

    Each array is padded at its end, along the axes that differ between rows, to one of at most four
    lengths. Results keep the rows' order. Each call first compares some padded rows with unpadded
    ones, and is refused if they differ. An output for each position is 0 past its row's end.

    The lengths are the longest row's, and those of 8, 12, 16, 24, 32, 48 and so on that save the
    most work. They are chosen from all the rows, so another `subset` has the same ones. Similar
    data mostly differ only in the longest, which truncating the rows avoids.

    Args:
        dataset: A `Dataset` or a list, whose items are arrays, pairs `(x, y)` or dicts. Or a dict
            of such lists, as a tokenizer returns. Each item is read once now, for its lengths,
            which must not change.
        fill: What to pad with: one number, or a dict by the entries' names. The parts of a pair are
            "x" and "y". Entries that it does not name get 0.

    Examples:
        >>> class Bag(nnx.Module):
        ...     def __call__(self, x):
        ...         return x.sum(axis=1)
        >>> jg.predict(Bag(), jg.Padded([[1, 2, 3], [4], [5, 6]]))
        array([ 6.,  4., 11.], dtype=float32)
    """

    def __init__(self, dataset: External, *, fill: float | Mapping[str | int, float] = 0) -> None:
        self._fill = _checked_fill(fill)
        self._items = _indexable(dataset)
        self._measure()

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> External:
        """As it was given, so that no padding reaches a model unchecked."""
        return self._items[index]

    def __repr__(self) -> str:
        ragged = [
            each.shapes[:, np.ptp(each.shapes, axis=0) > 0] for each in self._entries.values()
        ]
        lengths = np.hstack([np.empty((self._count, 0), int), *ragged])
        extent = f"lengths {lengths.min()} to {lengths.max()}" if lengths.size else "one shape"
        return f"Padded({self._count:,} rows of {extent})"

    def _measure(self) -> None:
        count = len(self._items)
        if count == 0:
            raise ValueError("Padded has no rows, so their shape is not known.")
        shapes: dict[EntryPath, list[Shape]] = collections.defaultdict(list)
        dtypes: dict[EntryPath, set[np.dtype]] = collections.defaultdict(set)

        def note(path: EntryPath, part: External) -> None:
            with contextlib.suppress(TypeError, ValueError):
                array = to_numpy("", part)
                if array.ndim and array.dtype.kind in "iufb":
                    shapes[path].append(array.shape)
                    if array.size:  # NumPy makes floats of an empty list.
                        dtypes[path].add(array.dtype)

        def read(index: int) -> External:
            stop_if_abandoned()
            try:
                return self._items[index]
            except Exception as error:
                raise RuntimeError(f"Item {index} of the Dataset raised {error!r}.") from error

        items = map(read, range(count))
        first = list(itertools.islice(items, _SAMPLE))
        self._has_parts = _have_parts(first)
        for item in itertools.chain(first, items):
            _mapped(note, item, self._has_parts)
        # Other parts, such as text, stay as they are, and are refused only if they are used.
        paths = [path for path in dtypes if len(shapes[path]) == count]
        fills = _fills(self._fill, paths)
        self._entries = {
            path: Entry(_stacked(path, shapes[path]), _fill_as(fills[path], dtypes[path]))
            for path in paths
        }
        self._count = count


class Entry(NamedTuple):
    """One array of every item."""

    shapes: np.ndarray
    """(items, axes)"""
    fill: np.ndarray
    """It has the dtype of the padded arrays."""


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedItems:
    """A Dataset whose arrays have the shapes `target`. Only items that fit those can be read."""

    sides: tuple[Padded, ...]
    """The user's `x`, and `y` if that is given apart."""
    entries: dict[EntryPath, Entry]
    target: dict[EntryPath, Shape]

    @classmethod
    def of(cls, x: External, y: Padded | None = None) -> "PaddedItems":
        """At the longest of each axis."""
        sides = (x if isinstance(x, Padded) else Padded(x), *([] if y is None else [y]))
        entries = {}
        for side, padded in enumerate(sides):
            if len(padded) != padded._count:  # A pool of labelled rows grows.
                padded._measure()
            if len(padded) != len(sides[0]):
                raise ValueError(f"x has {len(sides[0])} rows, but y has {len(padded)}.")
            if y is not None and padded._has_parts:
                raise TypeError("The items hold their own targets, so leave y out.")
            for (position, *keys), entry in padded._entries.items():
                entries[side or position, *keys] = entry
        longest = {path: tuple(each.shapes.max(axis=0).tolist()) for path, each in entries.items()}
        return cls(sides, entries, longest)

    def __len__(self) -> int:
        return len(self.sides[0])

    def __getitem__(self, index: int) -> External:
        def padded(path: EntryPath, part: External) -> External:
            if path not in self.entries:
                return part
            name, (shapes, fill) = repr(entry_name(path)), self.entries[path]
            array = to_numpy(name, part)
            if array.size and array.shape != tuple(shapes[index].tolist()):
                raise ValueError(
                    f"{name} now has shape {array.shape}, unlike when Padded read it. Lengths must "
                    "not change from read to read. After an edit, make a new Padded."
                )
            whole = np.full(self.target[path], fill)
            if array.size:
                whole[tuple(map(slice, array.shape))] = array
            return whole

        parts = tuple(each[index] for each in self.sides)
        if len(parts) == 1:
            return _mapped(padded, parts[0], self.sides[0]._has_parts)
        return _mapped(padded, parts, has_parts=True)


def padded_like(whole: Padded, items: External) -> Padded:
    return Padded(items, fill=whole._fill)


def entry_name(path: EntryPath) -> Hashable:
    """What `fill` calls it."""
    return path[-1] if len(path) > 1 else _SIDES.get(path[0], path[0])  # type: ignore[call-overload]


def _mapped(
    function: Callable[[EntryPath, External], External], item: External, has_parts: bool
) -> External:
    """The item with `function(path, part)` in the place of each part."""

    def of_part(path: EntryPath, part: External) -> External:
        if (entries := roles.entries_of(part)) is not None:
            return {key: of_part((*path, key), entries[key]) for key in entries}
        return function(path, part)

    if not (has_parts and isinstance(item, tuple | list)):
        return of_part((0,), item)
    parts = (of_part((position,), part) for position, part in enumerate(item))
    return getattr(item, "_make", tuple)(parts)  # A named tuple keeps its names.


def _have_parts(items: list[External]) -> bool:
    """Whether they are such as `(x, y)`, and not rows. A list of lists is a row if it can be."""
    if not all(isinstance(item, tuple | list) for item in items) or len(set(map(len, items))) > 1:
        return False
    if any(map(roles.has_parts, items)) or roles.holds_arrays(items[0]):
        return True
    if not all(isinstance(part, tuple | list) for item in items for part in item):
        return False
    return isinstance(items[0], tuple) or any(len(set(map(len, item))) > 1 for item in items)


@dataclasses.dataclass(frozen=True)
class _Columns:
    """A dict of lists as a list of dicts."""

    by_name: dict[Hashable, External]

    def __len__(self) -> int:
        return len(next(iter(self.by_name.values()), ()))

    def __getitem__(self, index: int) -> dict[Hashable, External]:
        return {name: column[index] for name, column in self.by_name.items()}


def _indexable(data: External) -> External:
    """With its rows by position."""
    if isinstance(data, Mapping):
        columns = {name: _indexable(data[name]) for name in data if data[name] is not None}
        if len(set(map(len, columns.values()))) > 1:
            counts = {name: len(column) for name, column in columns.items()}
            raise ValueError(f"The entries must have one number of rows, but have {counts}.")
        return _Columns(columns)
    if library_of(data) in ("pandas", "polars", "pyarrow"):
        frame = Frame("dataset", data)
        if frame.has_names:
            return _Columns({column.name: column.numpy() for column in frame.each_column()})
        return to_numpy("dataset", frame.data)
    # By its name, since Hugging Face's class of that name is not always PyTorch's.
    is_stream = any(each.__name__ == "IterableDataset" for each in type(data).__mro__)
    if is_stream or isinstance(data, str) or not {"__len__", "__getitem__"} <= set(dir(data)):
        cure = "Pass loader.dataset." if hasattr(data, "batch_sampler") else "Pass list(dataset)."
        raise TypeError(
            f"Padded takes a list, a dict of lists or a map-style Dataset, but got a "
            f"{type(data).__name__}. {cure}"
        )
    return data


def _checked_fill(fill: External) -> External:
    for value in fill.values() if isinstance(fill, Mapping) else [fill]:
        if not isinstance(value, numbers.Real | np.bool_):
            raise TypeError(f"fill must be a number, or a dict of them by name, but got {fill!r}.")
        if not math.isfinite(value):
            raise ValueError(f"fill must be finite, as all data must, but got {fill!r}.")
    return dict(fill) if isinstance(fill, Mapping) else fill


def _fills(fill: External, paths: list[EntryPath]) -> dict[EntryPath, External]:
    if not isinstance(fill, Mapping):
        return dict.fromkeys(paths, fill)
    # The most exact name comes first: an entry's own, and then that of its part of the item.
    names = {path: (entry_name(path), entry_name(path[:1]), path[0]) for path in paths}
    if unknown := [key for key in fill if not any(key in each for each in names.values())]:
        raise ValueError(
            f"fill names {unknown[0]!r}, but the arrays of an item are "
            f"{checks.listing(map(entry_name, paths)) or 'none'}."
        )
    return {path: next((fill[n] for n in names[path] if n in fill), 0) for path in paths}


def _fill_as(fill: float, dtypes: set[np.dtype]) -> np.ndarray:
    """In the rows' own dtype, unless that cannot hold it, as uint8 cannot hold -100."""
    given, dtype = np.asarray(fill), np.result_type(*dtypes)
    if dtype.kind == "f" or given.astype(dtype) == given:
        return given.astype(dtype)
    return given.astype(np.promote_types(dtype, given.dtype))


def _stacked(path: EntryPath, shapes: list[Shape]) -> np.ndarray:
    fullest = max(shapes, key=len)
    empty = (0, *fullest[1:])  # An empty list does not show its other axes.
    shapes = [empty if shape == (0,) else shape for shape in shapes]
    for index, shape in enumerate(shapes):
        if len(shape) != len(fullest):
            raise ValueError(
                f"In item {index}, {entry_name(path)!r} has shape {shape}, but in item "
                f"{shapes.index(fullest)} {fullest}. Padding cannot add an axis."
            )
    return np.array(shapes, np.int32)
