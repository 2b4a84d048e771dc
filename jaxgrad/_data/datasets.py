"""A map-style Dataset as tables, read a chunk at a time. torch is never imported."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.threads import stop_if_abandoned
from jaxgrad._base.types import External, Shape
from jaxgrad._data import resident
from jaxgrad._data.columns import library_of, to_numpy
from jaxgrad._data.indices import spread_over
from jaxgrad._data.tables import Table, as_table


class Dataset(Protocol):
    """Items are `x` or `(x, y)`, where `x` is one row or a dict of them."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


_Key: TypeAlias = tuple[str, str | None]
"""A part of an item: "x" or "y", and the name of the input if there are several."""

_X, _Y = ("x", None), ("y", None)


def is_dataset(data: External) -> bool:
    """Whether it is to be read item by item, and not as one array."""
    if hasattr(data, "__array__") or not hasattr(data, "__getitem__"):
        return False
    if library_of(data) == "torch":
        return True
    if isinstance(data, list):  # Such as `list(zip(x, y))`.
        return bool(data) and _is_pair(data[0])
    # A DataLoader takes any class with these two methods. One whose items are plain rows is
    # read as the array that it also is.
    is_plain = isinstance(data, Sequence | Mapping) or library_of(data) or hasattr(data, "toarray")
    if is_plain or not hasattr(data, "__len__") or len(data) == 0:
        return False
    first = _item("x", data, 0)
    if isinstance(first, Mapping) or _is_pair(first):
        return True
    return isinstance(first, tuple) and _holds_arrays(first)


def dataset_tables(
    name: str, dataset: External, subset: np.ndarray | None = None
) -> tuple[Table | dict[str, Table], Table | None]:
    """The inputs, and the targets if the items have any. Only items of `subset` are looked at."""
    if _is_torch(dataset, "IterableDataset", exactly=False) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{name} is a {type(dataset).__name__}, which has no length or cannot be indexed. Pass "
            "a map-style Dataset, with __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise ValueError(f"{name} is an empty Dataset, so the shape of its rows is not known.")
    tables: dict[_Key, Table]
    if tensors := _tensors_in_place(dataset):
        pairs = zip((_X, _Y), tensors, strict=False)
        tables = {key: resident.as_table_in_place(_label(key), tensor) for key, tensor in pairs}
    else:
        sample = spread_over(len(dataset), 16)
        if subset is not None and len(subset):
            sample = subset[spread_over(len(subset), 16)]
        tables = _ItemReader(name, dataset, int(sample[0])).tables(sample[1:])
    targets = tables.pop(_Y, None)
    if _X in tables:
        return tables[_X], targets
    return {str(input_name): table for (_, input_name), table in tables.items()}, targets


def is_random(table: Table) -> bool:
    """Whether a few rows already read differently a second time, as with heavy augmentation."""
    if not isinstance(table, _DatasetTable):
        return False
    sample = spread_over(len(table), 16)
    first = table.take(sample)
    table.reader.forget()
    return first.tobytes() != table.take(sample).tobytes()


def runs_users_code(table: Table) -> bool:
    """Whether a read may fail though the same rows were read before."""
    if not isinstance(table, _DatasetTable):
        return False
    dataset = table.reader.dataset
    while _is_torch(dataset, "Subset"):
        dataset = dataset.dataset
    return not (type(dataset) is list or _is_torch(dataset, "TensorDataset"))


def is_resized(table: Table) -> bool:
    """Whether it is of a Dataset whose length has changed since."""
    return isinstance(table, _DatasetTable) and len(table.reader.dataset) != len(table)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DatasetTable(Table):
    """One part of every item. `values` has only the shape and dtype of the whole."""

    reader: "_ItemReader"
    key: _Key

    @property
    def is_streamed(self) -> bool:
        return True

    @property
    def is_lazy(self) -> bool:
        return True

    def take(self, positions: np.ndarray | slice) -> np.ndarray:
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(len(self)))
        if len(positions) == 0:
            return np.asarray(self.values[:0])
        return self.reader.read(self.key, positions, self.values.shape[1:])


class _ItemReader:
    """Reads each item once for all its parts, so that a random transform keeps x and y together."""

    def __init__(self, name: str, dataset: External, first_index: int) -> None:
        self._name, self.dataset = name, dataset
        self._lock = threading.Lock()  # A Dataset may seek in an open file.
        self._latest = threading.local()  # Each worker reads a chunk of its own.
        self._first_index, self._first = first_index, self._parts(first_index)

    def tables(self, sample: np.ndarray) -> dict[_Key, Table]:
        """The first item gives their shapes. The items at `sample` may widen their dtypes."""
        rows = {key: self._first_row(key) for key in self._first}
        dtypes = {key: row.dtype for key, row in rows.items()}
        # Among floats, Python and JSON write 5000.0 as an integer, which would pass for a label.
        if whole := [key for key in dtypes if dtypes[key].kind in "iub"]:
            for index in sample:
                with contextlib.suppress(Exception):  # A bad item is reported when it is used.
                    item = self._copied(int(index))
                    for key in whole:
                        if np.isfinite(item[key]).all():  # NaN stands for a missing label too.
                            dtypes[key] = np.promote_types(dtypes[key], item[key].dtype)

        def table(key: _Key) -> Table:
            # One zero, broadcast, has the shape and dtype of the whole and takes no memory.
            shape = len(self.dataset), *rows[key].shape
            outline = np.broadcast_to(np.zeros((), dtypes[key]), shape)
            return _DatasetTable(_label(key), outline, reader=self, key=key)

        return {key: table(key) for key in rows}

    def read(self, key: _Key, positions: np.ndarray, shape: Shape) -> np.ndarray:
        if held := _held_tensors(self.dataset, positions):
            tensors, at = held
            return as_table(_label(key), tensors[1 if key == _Y else 0][at]).take(slice(None))
        rows = self._rows(key, positions)
        for position, row in zip(positions, rows, strict=True):
            if row.shape != shape:
                raise ValueError(
                    f"In item {position}, {_label(key)} has shape {row.shape}, but in item "
                    f"{self._first_index} {shape}. Pad or resize all items to one shape."
                )
        return as_table(_label(key), np.stack(rows)).take(slice(None))

    def forget(self) -> None:
        vars(self._latest).clear()

    def _first_row(self, key: _Key) -> np.ndarray:
        try:
            row = _array(key, self._first[key], self._first_index)
            return np.asarray(as_table(_label(key), [row]).values[0])
        except TypeError:
            if key != _Y:
                raise
            return np.zeros(np.shape(self._first[key]))  # It is refused only if it is read.

    def _rows(self, key: _Key, positions: np.ndarray) -> list[np.ndarray]:
        """Each part is handed out once, so a later epoch reads its items anew."""
        latest = self._latest
        if key not in getattr(latest, "parts", ()) or not np.array_equal(latest.at, positions):
            self.forget()
            with self._lock:
                items = [self._copied(int(position)) for position in positions]
            latest.at = positions.copy()
            latest.parts = {each: [item[each] for item in items] for each in self._first}
        return latest.parts.pop(key)

    def _copied(self, index: int) -> dict[_Key, np.ndarray]:
        """Copies, because a Dataset may fill one buffer again and again."""
        parts = self._parts(index)
        if parts.keys() != self._first.keys():
            ours, first = (checks.listing(map(_label, each)) for each in (parts, self._first))
            raise ValueError(
                f"Item {index} holds {ours}, but item {self._first_index} holds {first}."
            )
        return {key: _array(key, part, index).copy() for key, part in parts.items()}

    def _parts(self, index: int) -> dict[_Key, External]:
        x = _item(self._name, self.dataset, index)
        parts: dict[_Key, External] = {}
        # A list may be the parts of an item, or one row of numbers.
        if isinstance(x, tuple) or (isinstance(x, list) and (_holds_arrays(x) or _is_pair(x))):
            if len(x) not in (1, 2):
                raise ValueError(
                    f"Item {index} of {self._name} has {len(x)} parts. An item is x or (x, y), "
                    'and several inputs are a dict, as in ({"ids": ids, "mask": mask}, y).'
                )
            if len(x) == 2:
                parts[_Y] = x[1]
            x = x[0]
        if not isinstance(x, Mapping):
            return {_X: x, **parts}
        checks.input_names(f"item {index} of {self._name}", x)
        return {**{("x", name): x[name] for name in x}, **parts}


def _label(key: _Key) -> str:
    side, name = key
    return f"the Dataset's {side}" + ("" if name is None else f"[{name!r}]")


def _array(key: _Key, part: External, index: int) -> np.ndarray:
    return to_numpy(f"{_label(key)} in item {index}", part)


def _item(name: str, dataset: External, index: int) -> External:
    stop_if_abandoned()  # A block of slow items can take minutes.
    try:
        return dataset[index]
    except Exception as error:
        raise RuntimeError(f"Item {index} of the Dataset {name} raised {error!r}.") from error


def _holds_arrays(item: Sequence[object]) -> bool:
    return bool(item) and (isinstance(item[0], Mapping) or bool(getattr(item[0], "shape", ())))


def _is_pair(item: object) -> bool:
    """Whether it is `(x, y)`, with parts so unlike that they cannot be one row of an array."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    x, y = map(_outline, item)
    return isinstance(item[0], Mapping) or (bool(x) and x != y and not _are_lists(item))


def _outline(part: object) -> Shape:
    return (len(part),) if isinstance(part, tuple | list) else tuple(getattr(part, "shape", ()))


def _are_lists(item: Sequence[object]) -> bool:
    """Two lists of unequal length are more likely a ragged row."""
    return all(isinstance(part, tuple | list) for part in item)


def _tensors_in_place(dataset: External) -> Sequence[External]:
    """The tensors that can stand for a Dataset, so that they stay on their device. Or none."""
    held = _held_tensors(dataset, np.array([0]))
    if held is None or len(held[0]) > 2:
        return ()
    if _is_torch(dataset, "TensorDataset"):
        return dataset.tensors
    # A part of one is gathered into a copy, which pays only where it saves a trip to the host.
    if held[0][0].device.type in resident.HOST_PLATFORMS:
        return ()
    held = _held_tensors(dataset, np.arange(len(dataset)))
    return [tensor[held[1]] for tensor in held[0]] if held else ()


def _held_tensors(
    dataset: External, positions: np.ndarray
) -> tuple[Sequence[External], np.ndarray] | None:
    """The tensors of a TensorDataset, or behind a part of one, and where `positions` lie there."""
    if _is_torch(dataset, "TensorDataset"):
        return dataset.tensors, positions
    if _is_torch(dataset, "Subset"):
        inner = np.array([int(dataset.indices[int(position)]) for position in positions])
        # Other indices are read item by item, which wraps a negative one and names one that fails.
        if inner.min() >= 0 and inner.max() < len(dataset.dataset):
            return _held_tensors(dataset.dataset, inner)
    return None


def _is_torch(dataset: External, kind: str, *, exactly: bool = True) -> bool:
    """A subclass may transform its items, so most uses ask for exactly that class."""
    cls = getattr(sys.modules.get("torch.utils.data"), kind, None)
    return cls is not None and (type(dataset) is cls if exactly else isinstance(dataset, cls))
