"""A DataLoader as a Dataset: the rows that it would hand out, in the order of its data set.

Its own iterator is never made, so its generator, its sampler and torch's random state stay as
they are. torch is never imported here: whoever holds a loader has done that.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from jaxgrad._base.machine import free_bytes
from jaxgrad._base.threads import stop_if_abandoned
from jaxgrad._base.types import External
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.indices import spans
from jaxgrad._data.roles import entries_of

_BYTES_OF_AN_ITEM = 1024
"""What Python's objects take, besides the numbers."""
_MOST_BYTES = 2**31
"""Of a stream, which may have no end."""


class Loader(Protocol):
    """A `torch.utils.data.DataLoader`."""

    dataset: External
    collate_fn: External


def is_loader(data: object) -> bool:
    return is_torch(data, "DataLoader", exactly=False)


def is_torch(data: object, kind: str, *, exactly: bool = True) -> bool:
    """A subclass may transform its items, so most uses ask for exactly that class."""
    cls = getattr(sys.modules.get("torch.utils.data"), kind, None)
    return cls is not None and (type(data) is cls if exactly else isinstance(data, cls))


def is_stream(loader: External) -> bool:
    """Whether its rows can be reached only by going through them all."""
    if is_torch(loader.dataset, "IterableDataset", exactly=False):
        return True
    if type(loader).__iter__ is not _torch().utils.data.DataLoader.__iter__:
        return True
    return loader.batch_sampler is None and not _samples_batches(loader)


def collates_by_default(loader: External) -> bool:
    data = _torch().utils.data
    return loader.collate_fn in (data.default_collate, data.default_convert)


def dataset_of(name: str, loader: External) -> External:
    """Its items are what the loader makes of each of its own."""
    if is_stream(loader):
        return _read_through(name, loader)
    if collates_by_default(loader) and _holds_tensors(loader.dataset):
        return loader.dataset
    return LoadedItems(name, loader)


def sampled(loader: External, *, draw: bool = False) -> np.ndarray | None:
    """The positions that it can hand out, in rising order, or None if that is all of them.

    A sampler of the user's own shows them only if it is run, which `draw` allows.
    """
    if is_stream(loader):
        return None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while is_torch(sampler, "BatchSampler"):
        sampler = sampler.sampler
    if is_torch(sampler, "SequentialSampler") or is_torch(sampler, "RandomSampler"):
        positions = np.arange(len(sampler.data_source))
    elif is_torch(sampler, "WeightedRandomSampler"):
        positions = np.flatnonzero(to_numpy("weights", sampler.weights))
    elif is_torch(sampler, "SubsetRandomSampler"):
        positions = _flat(sampler.indices)
    elif is_torch(sampler, "DistributedSampler"):  # A mesh gives each process its share.
        return None
    elif draw or isinstance(sampler, Sequence) or hasattr(sampler, "__array__"):
        positions = _flat(sampler)
    else:
        return None
    total = len(loader.dataset)
    positions = np.sort(np.where(positions < 0, positions + total, positions))
    return None if np.array_equal(positions, np.arange(total)) else positions


class LoadedItems:
    """Each item is collated alone, since a `collate_fn` may sort, drop or mix those of a batch."""

    def __init__(self, name: str, loader: External) -> None:
        self.name, self.loader, self.dataset = name, loader, loader.dataset
        self._batches: list[list[int]] = []
        """What the workers fetch next."""
        self._workers: External = None
        collate = None if collates_by_default(loader) else loader.collate_fn
        self._fetch = _Fetch(name, loader.dataset, collate, _samples_batches(loader))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> External:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[External]:
        loader = self.loader
        if loader.num_workers == 0:
            parts = (indices[part] for part in spans(len(indices), 32))
            return _joined(map(self._fetch.__getitem__, parts))
        if self._workers is None:
            self._workers = _like(
                loader,
                _Remote(self._fetch),
                sampler=self._batches,
                batch_size=None,
                collate_fn=_as_it_is,
                persistent_workers=True,
            )
        size = min(loader.batch_size or 32, -(-len(indices) // loader.num_workers))
        self._batches[:] = [indices[part] for part in spans(len(indices), size)]
        return _joined(self._workers)


def _joined(batches: Iterable[list[External]]) -> list[External]:
    items = []
    for batch in batches:
        stop_if_abandoned()
        items += batch
    return items


@dataclasses.dataclass
class _Fetch:
    """From some positions to their items. It runs in the workers, if there are any."""

    name: str
    dataset: External
    collate: Callable[[External], External] | None
    takes_lists: bool
    """Whether the data set is indexed by a batch of positions, and gives a batch."""

    def __getitem__(self, indices: list[int]) -> list[External]:
        items = []
        for index in indices:
            stop_if_abandoned()
            try:
                items.append(self._one(index))
            except Exception as error:
                raise RuntimeError(
                    f"Item {index} of the DataLoader {self.name} raised {error!r}."
                ) from error
        return items

    def together(self, indices: list[int]) -> External:
        if self.takes_lists:
            found = self.dataset[indices]
        elif getattr(self.dataset, "__getitems__", None):
            found = self.dataset.__getitems__(indices)
        else:
            found = [self.dataset[index] for index in indices]
        return self.collate(found) if self.collate else found

    def _one(self, index: int) -> External:
        if self.collate is None and not self.takes_lists:
            return on_host(self.together([index])[0])
        return _alone(lambda copies: self.together([index] * copies))


class _Remote:
    """In a worker, `get_worker_info().dataset` is this, and `worker_init_fn` sets it up."""

    def __init__(self, fetch: _Fetch) -> None:
        self.fetch = fetch

    def __getitem__(self, indices: list[int]) -> list[External]:
        return self.fetch[indices]


def _alone(collated: Callable[[int], External]) -> External:
    """The row in a batch of one item. If `squeeze()` has taken that axis, in one of two copies."""
    batch = on_host(collated(1))
    if any(size != 1 for size in _leading_sizes(batch)):
        return row_of(on_host(collated(2)), 0, 2)
    return row_of(batch, 0, 1)


def _read_through(name: str, loader: External) -> list[External]:
    if type(loader).__iter__ is not _torch().utils.data.DataLoader.__iter__:
        raise TypeError(
            f"{name} is a {type(loader).__name__}, which makes its batches in a way of its own, so "
            "their rows cannot be traced to its data set. Pass a plain DataLoader."
        )
    collate = None if collates_by_default(loader) else loader.collate_fn
    rows_of = _RowsOf(name, collate, are_batches=loader.batch_sampler is None)
    stream = _like(loader, loader.dataset, batch_size=loader.batch_size, collate_fn=rows_of)
    items, room = [], min(_MOST_BYTES, free_bytes() / 2)
    for batch in stream:
        items += batch
        room -= sum(part.nbytes for part in _arrays_in(batch)) + len(batch) * _BYTES_OF_AN_ITEM
        if room < 0:
            raise MemoryError(
                f"{name} cannot be indexed, so its rows are read into memory, and after "
                f"{len(items):,} it has not ended. Pass it in parts, or give the loader a Dataset "
                "with __len__ and __getitem__, which may be of any size."
            )
    return items


@dataclasses.dataclass
class _RowsOf:
    """The `collate_fn` that a stream is read with."""

    name: str
    collate: Callable[[External], External] | None
    are_batches: bool

    def __call__(self, fetched: External) -> list[External]:
        collate = self.collate
        if not self.are_batches:
            if collate is None:
                return [on_host(item) for item in fetched]
            return [_alone(lambda copies, item=item: collate([item] * copies)) for item in fetched]  # type: ignore[misc]
        batch = on_host(collate(fetched) if collate else fetched)
        sizes = set(_leading_sizes(batch))
        if len(sizes) != 1 or None in sizes:
            raise ValueError(
                f"{self.name} has batch_size=None, so each item must be a batch, but the parts of "
                "one do not have the same number of rows. Give the loader a batch_size."
            )
        count = sizes.pop() or 0
        return [row_of(batch, row, count) for row in range(count)]


def _like(loader: External, dataset: External, **options: External) -> External:
    """A loader with the same workers, and a generator of its own."""
    torch = _torch()
    seed = torch.initial_seed() if loader.generator is None else loader.generator.initial_seed()
    return torch.utils.data.DataLoader(
        dataset,
        num_workers=loader.num_workers,
        worker_init_fn=_Start(loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        generator=torch.Generator().manual_seed(seed),
        **options,
    )


@dataclasses.dataclass
class _Start:
    """Runs the user's `worker_init_fn`, which expects to find their own data set."""

    function: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        info = _torch().utils.data.get_worker_info()
        if isinstance(info.dataset, _Remote):
            vars(info)["dataset"] = info.dataset.fetch.dataset
        if self.function is not None:
            self.function(worker)


def _as_it_is(items: External) -> External:
    return items


# Items and batches are nests of tuples, lists, dicts and records.


def on_host(nest: External) -> External:
    """With copies in NumPy, since a Dataset may fill one buffer again and again."""

    def copied(part: External) -> External:
        is_array = isinstance(part, np.ndarray) or hasattr(part, "detach")
        return to_numpy("an item", part).copy() if is_array else part

    return _mapped(copied, nest)


def row_of(batch: External, row: int, count: int) -> External:
    """An item of a batch of `count`."""

    def taken(part: External) -> External:
        if part is None or isinstance(part, str):
            return part
        if isinstance(part, tuple | list) or getattr(part, "ndim", 0):
            if len(part) == count:
                return part[row]
        return f"not a batch, but of shape {np.shape(part)} for {count} rows"

    return _mapped(taken, batch, count)


def _mapped(function: Callable[[External], External], nest: External, count: int = -1) -> External:
    """A list of `count` things that are no arrays is one part, such as a batch of file names."""
    if (entries := entries_of(nest)) is not None:
        return {key: _mapped(function, part, count) for key, part in entries.items()}
    if not isinstance(nest, tuple | list):
        return function(nest)
    if len(nest) == count and not any(True for _ in _arrays_in(nest)):
        return function(nest)
    if nest and isinstance(nest, list) and isinstance(nest[0], int | float) and count < 0:
        return list(nest)  # A row of numbers, which may be long.
    parts = [_mapped(function, part, count) for part in nest]
    return nest._make(parts) if hasattr(nest, "_make") else type(nest)(parts)


def _arrays_in(nest: External) -> Iterator[np.ndarray]:
    if isinstance(nest, np.ndarray):
        yield nest
    elif isinstance(nest, Mapping | tuple | list):
        for part in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _arrays_in(part)


def _leading_sizes(batch: External) -> list[int | None]:
    return [len(part) if part.ndim else None for part in _arrays_in(batch)]


def _flat(indices: Iterable[External]) -> np.ndarray:
    """Of a sampler, or of a sampler of batches."""
    if hasattr(indices, "__array__"):
        return to_numpy("sampler", indices).ravel().astype(np.int64)
    parts = [np.ravel(to_numpy("sampler", each)) for each in indices]
    return np.concatenate([np.empty(0, np.int64), *parts]).astype(np.int64)


def _samples_batches(loader: External) -> bool:
    return loader.batch_sampler is None and is_torch(loader.sampler, "BatchSampler", exactly=False)


def _holds_tensors(dataset: External) -> bool:
    while is_torch(dataset, "Subset"):
        dataset = dataset.dataset
    return is_torch(dataset, "TensorDataset")


def _torch() -> External:
    return sys.modules["torch"]
