"""A map-style Dataset as tables, read a chunk at a time. torch is never imported."""

import bisect
import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.threads import stop_if_abandoned
from jaxgrad._base.types import External, Shape, Subset
from jaxgrad._data import resident
from jaxgrad._data.collation import Unusable
from jaxgrad._data.columns import library_of, to_numpy
from jaxgrad._data.indices import spread_over
from jaxgrad._data.loaders import LoadedItems, ReadItems
from jaxgrad._data.padded import Padded
from jaxgrad._data.roles import (
    SEVERAL_TARGETS,
    Path,
    Roles,
    Signature,
    TargetName,
    entries_of,
    find_roles,
    has_parts,
    holds_arrays,
    is_numbers,
    part_at,
)
from jaxgrad._data.rows import as_positions
from jaxgrad._data.tables import Table, VirtualTable, as_table, placeholder
from jaxgrad._data.torch_data import behind_subsets, is_torch


class Dataset(Protocol):
    """Each item is one row, or a tuple or a dict that holds a row of each input and the target."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


_Key: TypeAlias = tuple[str, str | None]
"""A part of an item: "x" or "y", and the name of the input if there are several."""

_X, _Y = ("x", None), ("y", None)


class DatasetTables(NamedTuple):
    x: Table | dict[str, Table]
    y: Table | None
    roles: Roles


def is_dataset(data: External, subset: Subset | None = None, *, of_parts: bool = False) -> bool:
    """Whether it is to be read item by item, and not as one array.

    `of_parts` says that a row of numbers would be of no use, as to a model of several inputs. An
    item is looked at only if it is in `subset`.
    """
    if hasattr(data, "__array__") or not hasattr(data, "__getitem__"):
        return False
    if library_of(data) == "torch" or isinstance(data, Padded):
        return True
    if isinstance(data, list):  # Such as `list(zip(x, y))`. But `[{"a": a}, y]` is a pair.
        ends = data[:1] + data[-1:]
        if of_parts and ends and isinstance(ends[0], tuple | list):
            return True
        is_pair = len(data) <= 3 and len({entries_of(each) is None for each in ends}) > 1
        return bool(ends) and has_parts(ends[0]) and not is_pair
    # A DataLoader takes any class with these two methods. One whose items are plain rows is
    # read as the array that it also is.
    is_plain = isinstance(data, Sequence | Mapping) or library_of(data) or hasattr(data, "toarray")
    if is_plain or not hasattr(data, "__len__") or len(data) == 0:
        return False
    used = np.arange(1) if subset is None else as_positions("subset", subset, len(data))
    first = _item("x", data, int(used[0]) if len(used) else 0)
    if has_parts(first) or (of_parts and isinstance(first, tuple | list)):
        return True
    return isinstance(first, tuple) and holds_arrays(first)


def dataset_tables(
    name: str,
    dataset: External,
    subset: np.ndarray | None = None,
    y: TargetName | None = None,
    signature: Signature = Signature(),  # noqa: B008 (It is frozen.)
    roles: Roles | None = None,
) -> DatasetTables:
    """The inputs, and the targets if the items have any. Only items of `subset` are looked at."""
    if is_torch(dataset, "IterableDataset", exactly=False) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{name} is a {type(dataset).__name__}, which has no length or cannot be indexed. Pass "
            "a map-style Dataset, with __len__ and __getitem__, or a DataLoader."
        )
    if len(dataset) == 0:
        raise ValueError(f"{name} is an empty Dataset, so the shape of its rows is not known.")
    at = spread_over(len(dataset), 16)
    if subset is not None and len(subset):
        at = subset[spread_over(len(subset), 16)]
    sample = _LazyItems(name, dataset, at)
    if type(dataset) is list and _is_batch(sample[0]):
        checks.warn(
            f"The items of {name} look like a DataLoader's batches, but each is read as one row. "
            f"If they are batches, pass DataLoader({name}, batch_size=None). If not, make each a "
            "tuple."
        )
    roles = roles or find_roles(name, sample, y, signature, _numberings(dataset, at))
    paths = _paths(roles)
    tables: dict[_Key, Table]
    if all(len(path) == 1 for path in paths.values()) and (held := _tensors_in_place(dataset)):
        tables = {
            key: resident.as_table_in_place(_label(key), held[int(path[0])])
            for key, path in paths.items()
        }
    else:
        tables = _ItemReader(name, dataset, roles, sample).tables(sample)
    tables = {key: dataclasses.replace(table, dataset=dataset) for key, table in tables.items()}
    targets = tables.pop(_Y, None)
    inputs = {str(input_name): table for (_, input_name), table in tables.items()}
    return DatasetTables(tables.get(_X, inputs), targets, roles)


def _is_batch(item: External) -> bool:
    """Collation makes a list of tensors with one number of rows. Users' own items are tuples."""
    if type(item) is not list or not all(library_of(part) == "torch" for part in item):
        return False
    sizes = {tuple(getattr(part, "shape", ())[:1]) for part in item}
    return len(sizes) == 1 and sizes != {()}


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
    dataset = behind_subsets(table.dataset)
    return not (type(dataset) in (list, ReadItems) or is_torch(dataset, "TensorDataset"))


def is_resized(table: Table) -> bool:
    """Whether it is of a Dataset whose length has changed since."""
    return isinstance(table, _DatasetTable) and len(table.dataset) != len(table)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DatasetTable(VirtualTable):
    """One part of every item."""

    is_lazy = True
    reader: "_ItemReader"
    key: _Key

    def take(self, positions: np.ndarray | slice) -> np.ndarray:
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(len(self)))
        if len(positions) == 0:
            return np.asarray(self.values[:0])
        return self.reader.read(self.key, positions, self.values.shape[1:])


class _LazyItems(Sequence[External]):
    """A few items. Each is read when it is first needed, since it may take long to decode."""

    def __init__(self, name: str, dataset: External, positions: np.ndarray) -> None:
        self._name, self._dataset, self.positions = name, dataset, positions.tolist()
        self._read: dict[int, External] = {}

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, number: External) -> External:
        if number not in self._read:
            self._read[number] = _item(self._name, self._dataset, self.positions[number])
        return self._read[number]


class _ItemReader:
    """Reads each item once for all its parts, so that a random transform keeps x and y together."""

    def __init__(self, name: str, dataset: External, roles: Roles, sample: _LazyItems) -> None:
        self._name, self.dataset, self._roles, self._paths = name, dataset, roles, _paths(roles)
        self._lock = threading.Lock()  # A Dataset may seek in an open file.
        self._latest = threading.local()  # Each worker reads a chunk of its own.
        # What holds the inputs: the item, and any dict or tuple inside it.
        self._holders = sorted({(), *(path[:-1] for path in roles.inputs.values())}, key=len)
        self._first_index, self._layout = sample.positions[0], self._layout_of(sample[0])
        self._first = self._parts(self._first_index, sample[0])

    def tables(self, sample: _LazyItems) -> dict[_Key, Table]:
        """The first item gives their shapes. The rest of the sample may widen their dtypes."""
        rows = {key: self._first_row(key) for key in self._first}
        dtypes = {key: row.dtype for key, row in rows.items()}
        # Among floats, Python and JSON write 5000.0 as an integer, which would pass for a label.
        if whole := [key for key in dtypes if dtypes[key].kind in "iub"]:
            for number, index in enumerate(sample.positions):
                with contextlib.suppress(Exception):  # A bad item is reported when it is used.
                    item = self._copied(index, sample[number])
                    for key in whole:
                        if np.isfinite(item[key]).all():  # NaN stands for a missing label too.
                            dtypes[key] = np.promote_types(dtypes[key], item[key].dtype)

        def table(key: _Key) -> Table:
            values = placeholder(len(self.dataset), rows[key].shape, dtypes[key])
            return _DatasetTable(_label(key), values, reader=self, key=key)

        return {key: table(key) for key in rows}

    def read(self, key: _Key, positions: np.ndarray, shape: Shape) -> np.ndarray:
        if held := _held_tensors(self.dataset, positions):
            tensors, at = held
            return as_table(_label(key), tensors[int(self._paths[key][0])][at]).take(slice(None))
        rows = [np.asarray(row) for row in self._rows(key, positions)]  # An `Unusable` raises here.
        for position, row in zip(positions, rows, strict=True):
            if row.shape != shape:
                raise ValueError(
                    f"In item {position}, {_label(key)} has shape {row.shape}, but in item "
                    f"{self._first_index} {shape}. Resize all items to one shape. For rows of "
                    "different lengths, pass jg.Padded(dataset)."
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
            part = self._first[key]  # It is refused only if it is read.
            return np.zeros(() if isinstance(part, Unusable) else np.shape(part))

    def _rows(self, key: _Key, positions: np.ndarray) -> list[np.ndarray]:
        """Each part is handed out once, so a later epoch reads its items anew."""
        latest = self._latest
        if key not in getattr(latest, "parts", ()) or not np.array_equal(latest.at, positions):
            self.forget()
            with self._lock:
                indices = positions.tolist()
                items = list(map(self._copied, indices, _items(self._name, self.dataset, indices)))
            latest.at = positions.copy()
            latest.parts = {each: [item[each] for item in items] for each in self._first}
        return latest.parts.pop(key)

    def _copied(self, index: int, item: External) -> dict[_Key, External]:
        """Copies, because a Dataset may fill one buffer again and again."""
        return {
            key: part if isinstance(part, Unusable) else _array(key, part, index).copy()
            for key, part in self._parts(index, item).items()
        }

    def _parts(self, index: int, item: External) -> dict[_Key, External]:
        if (layout := self._layout_of(item)) != self._layout:
            ours, first = map(_described, (layout, self._layout))
            raise ValueError(
                f"Item {index} of {self._name} has {ours}, but item {self._first_index} has "
                f"{first}."
            )
        parts = {key: part_at(item, path) for key, path in self._paths.items()}
        if self._roles.has_several_targets and has_parts(parts[_Y]):
            parts[_Y] = Unusable(SEVERAL_TARGETS)
        mixed = [key for key, part in parts.items() if part is None and key != _Y]
        if mixed or any(part_at(item, path) is not None for path in self._roles.nones):
            raise ValueError(
                f"An input is None in only one of the items {self._first_index} and {index} of "
                f"{self._name}. Fill it in for all, as with a mask of ones, or for none."
            )
        return parts

    def _layout_of(self, item: External) -> list[int | frozenset[str]]:
        """For each holder, its length or its keys. A row has no parts. Text may come and go."""
        layout: list[int | frozenset[str]] = []
        is_row = self._paths.get(_X) == ()
        for path in self._holders:
            holder = part_at(item, path)
            if (entries := entries_of(holder)) is not None:
                used = {each[-1] for each in self._paths.values() if each}
                keys = (key for key in entries if key in used or is_numbers(entries[key]))
                layout.append(frozenset(keys))
            elif isinstance(holder, tuple) or (isinstance(holder, list) and not is_row):
                layout.append(len(holder))
            else:
                layout.append(0)
            first = getattr(self, "_layout", layout)  # The first item has only itself to match.
            if layout != first[: len(layout)]:
                break  # The next holder may not be there.
        return layout


def _described(layout: list[int | frozenset[str]]) -> str:
    return " with ".join(
        f"{each or 'no'} parts" if isinstance(each, int) else checks.listing(sorted(each))
        for each in layout
    )


def _paths(roles: Roles) -> dict[_Key, Path]:
    paths: dict[_Key, Path] = {("x", name): path for name, path in roles.inputs.items()}
    return paths if roles.target is None else {**paths, _Y: roles.target}


def _numberings(dataset: External, positions: np.ndarray) -> list[np.ndarray]:
    """Where some items lie in a Dataset, and in the innermost ones that it is made of."""

    def innermost(dataset: External, position: int) -> int:
        if isinstance(dataset, LoadedItems):
            return innermost(dataset.dataset, position)
        if is_torch(dataset, "Subset"):
            return innermost(dataset.dataset, int(dataset.indices[position]))
        if is_torch(dataset, "ConcatDataset"):
            part = bisect.bisect_right(dataset.cumulative_sizes, position)
            start = dataset.cumulative_sizes[part - 1] if part else 0
            return innermost(dataset.datasets[part], position - start)
        return position

    with contextlib.suppress(IndexError):  # A bad item is reported when it is used.
        return [positions, np.array([innermost(dataset, at) for at in positions.tolist()])]
    return [positions]


def _label(key: _Key) -> str:
    side, name = key
    return f"the Dataset's {side}" + ("" if name is None else f"[{name!r}]")


def _array(key: _Key, part: External, index: int) -> np.ndarray:
    return to_numpy(f"{_label(key)} in item {index}", part)


def _items(name: str, dataset: External, indices: list[int]) -> Iterator[External]:
    if isinstance(dataset, LoadedItems):  # Its workers fetch them side by side.
        return iter(dataset.__getitems__(indices))
    return (_item(name, dataset, index) for index in indices)


def _item(name: str, dataset: External, index: int) -> External:
    stop_if_abandoned()  # A block of slow items can take minutes.
    try:
        return dataset[index]
    except Exception as error:
        if isinstance(dataset, LoadedItems):  # It has named the item itself.
            raise
        raise RuntimeError(f"Item {index} of the Dataset {name} raised {error!r}.") from error


def _tensors_in_place(dataset: External) -> Sequence[External]:
    """The tensors that can stand for a Dataset, so that they stay on their device. Or none."""
    held = _held_tensors(dataset, np.array([0]))
    if held is None:
        return ()
    if is_torch(dataset, "TensorDataset"):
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
    if is_torch(dataset, "TensorDataset"):
        return dataset.tensors, positions
    if is_torch(dataset, "Subset"):
        inner = np.array([int(dataset.indices[int(position)]) for position in positions])
        # Other indices are read item by item, which wraps a negative one and names one that fails.
        if inner.min() >= 0 and inner.max() < len(dataset.dataset):
            return _held_tensors(dataset.dataset, inner)
    return None
