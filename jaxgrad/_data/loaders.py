"""A DataLoader as a Dataset: the rows that it would hand out, in the order of its data set.

Its own iterator is never made, so its generator, its sampler and torch's random state stay as
they are.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxgrad._base.machine import free_bytes
from jaxgrad._base.threads import stop_if_abandoned
from jaxgrad._base.types import External
from jaxgrad._data.collation import (
    Collate,
    Collation,
    alone,
    arrays_in,
    collated_alone,
    collation_of,
    leading_sizes,
    numpy_copy,
    row_of,
)
from jaxgrad._data.indices import spans, spread_over
from jaxgrad._data.padded import Padded, padded_like
from jaxgrad._data.torch_data import (
    behind_subsets,
    collates_by_default,
    has_own_iterator,
    imported_torch,
    indexes_by_batch,
    is_loader,
    is_stream,
    is_torch,
)

_BYTES_OF_AN_ITEM = 1024
"""What Python's objects take, besides the numbers."""
_MOST_BYTES = 2**31
"""Of a stream, which may have no end."""
_NOTHING_SEEN = Collation({}, set())


def dataset_of(name: str, loader: External, subset: np.ndarray | None = None) -> External:
    """Its items are what the loader makes of each of its own. Only `subset` is looked at."""
    if is_stream(loader):
        return _read_through(name, loader)
    if collates_by_default(loader) and is_torch(behind_subsets(loader.dataset), "TensorDataset"):
        return loader.dataset
    return LoadedItems(name, loader, subset)


def padded_behind(data: External) -> Padded | None:
    """The one whose items it hands out as they are, as a `Subset` or a plain loader does."""
    if is_loader(data):
        return padded_behind(data.dataset) if collates_by_default(data) else None
    if isinstance(data, LoadedItems):
        return padded_behind(data.loader)
    if is_torch(data, "Subset"):
        return padded_behind(data.dataset)
    return data if isinstance(data, Padded) else None


def padded_if_ragged(items: External) -> External:
    """Rows differ in length if they are a part of a `Padded`, or if a `collate_fn` pads them."""
    if (whole := padded_behind(items)) is not None:
        return whole if items is whole else padded_like(whole, items)
    if not isinstance(items, LoadedItems | ReadItems):
        return items
    fills = items.collation.fills
    if isinstance(items, ReadItems):  # They are all at hand, so their shapes tell.
        if len({tuple(part.shape for part in arrays_in(item)) for item in items}) <= 1:
            return items
    elif not fills:
        return items
    elif _bytes_of([items[0]]) * len(items) < _MOST_BYTES / 8:
        # `Padded` reads one item at a time, and each twice, which would keep workers idle.
        items = items.__getitems__(list(range(len(items))))
    # `Padded` knows a part by its key or its position, and a row without parts as "x".
    named = (path for path in fills if len(path) < 2 or isinstance(path[-1], str))
    return Padded(items, fill={path[-1] if path else "x": fills[path] for path in named})


class ReadItems(list[External]):
    """All the items of a stream."""

    collation = _NOTHING_SEEN


class LoadedItems:
    """Each item is collated alone, since a `collate_fn` may sort or pad those of a batch."""

    def __init__(self, name: str, loader: External, subset: np.ndarray | None) -> None:
        self.loader, self.dataset = loader, loader.dataset
        self._tasks: list[_Task] = []
        """What the workers do next."""
        self._workers: External = None
        collate = None if collates_by_default(loader) else loader.collate_fn
        self._fetch = _Fetch(name, loader.dataset, collate, indexes_by_batch(loader))
        self.collation = _NOTHING_SEEN
        if collate and len(self) > 1:
            known = np.arange(len(self)) if subset is None else subset
            sample = known[spread_over(len(known), 16)].tolist()
            (self.collation,) = self._run([_Task(sample, compares=True)])

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> External:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[External]:
        share = -(-len(indices) // max(1, self.loader.num_workers))
        size = min(self.loader.batch_size or 32, share)
        items = self._run([_Task(indices[part]) for part in spans(len(indices), size)])
        return [self.collation.marked(item) for item in items]

    def _run(self, tasks: list["_Task"]) -> list[External]:
        if self.loader.num_workers == 0:
            return _joined(map(self._fetch.__getitem__, tasks))
        if self._workers is None:
            # They last as long as these rows. So they are forked once, by the caller's thread.
            options = {"batch_size": None, "collate_fn": _as_it_is, "persistent_workers": True}
            self._workers = _like(self.loader, self._fetch, sampler=self._tasks, **options)
        self._tasks[:] = tasks
        return _joined(self._workers)


class _Task(NamedTuple):
    indices: list[int]
    compares: bool = False
    """Whether to give their `Collation`, and not the items."""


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
    collate: Collate | None
    indexes_by_batch: bool

    def __getitem__(self, task: _Task) -> list[External]:
        if task.compares:
            return [self._collation(task.indices)]
        items = []
        for index in task.indices:
            stop_if_abandoned()
            try:
                items.append(self._one(index))
            except Exception as error:
                raise RuntimeError(
                    f"Item {index} of the DataLoader {self.name} raised {error!r}."
                ) from error
        return items

    def _fetched(self, indices: list[int]) -> External:
        if self.indexes_by_batch:
            return self.dataset[indices]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    def _one(self, index: int) -> External:
        if self.collate is None and not self.indexes_by_batch:
            return numpy_copy(self._fetched([index])[0])
        collate = self.collate or _as_it_is
        return alone(lambda copies: collate(self._fetched([index] * copies)))

    def _collation(self, indices: list[int]) -> Collation:
        assert self.collate is not None
        try:
            items = self._fetched(indices)
            if isinstance(items, list) and len(items) == len(indices) and not self.indexes_by_batch:
                return collation_of(self.collate, items)
        except Exception:  # A bad item is reported when it is used.
            pass
        return _NOTHING_SEEN


def _read_through(name: str, loader: External) -> ReadItems:
    """Results are by position, so the rows of a stream must be held."""
    if has_own_iterator(loader):
        raise TypeError(
            f"{name} is a {type(loader).__name__}, which makes its batches in a way of its own, so "
            "their rows cannot be traced to its data set. Pass a plain DataLoader."
        )
    collate = None if collates_by_default(loader) else loader.collate_fn
    rows_of = _RowsOf(name, collate, are_batches=loader.batch_sampler is None)
    stream = _like(loader, loader.dataset, batch_size=loader.batch_size, collate_fn=rows_of)
    items, room = ReadItems(), min(_MOST_BYTES, free_bytes() / 2)
    for batch, collation in stream:
        items += batch
        items.collation = collation or items.collation
        room -= _bytes_of(batch)
        if room < 0:
            raise MemoryError(
                f"{name} cannot be indexed, so its rows are read into memory, and after "
                f"{len(items):,} it has not ended. Pass it in parts, or give the loader a Dataset "
                "with __len__ and __getitem__, which may be of any size."
            )
    return items


def _bytes_of(items: list[External]) -> int:
    return sum(part.nbytes for part in arrays_in(items)) + len(items) * _BYTES_OF_AN_ITEM


@dataclasses.dataclass
class _RowsOf:
    """The `collate_fn` that a stream is read with."""

    name: str
    collate: Collate | None
    are_batches: bool
    collation: Collation | None = None

    def __call__(self, fetched: External) -> tuple[list[External], Collation | None]:
        return self._rows(fetched), self.collation

    def _rows(self, fetched: External) -> list[External]:
        collate = self.collate
        if not self.are_batches:
            if collate is None:
                return [numpy_copy(item) for item in fetched]
            self.collation = self.collation or collation_of(collate, fetched[:16])
            rows = (collated_alone(collate, item) for item in fetched)
            return [self.collation.marked(row) for row in rows]
        batch = numpy_copy(collate(fetched) if collate else fetched)
        sizes = set(leading_sizes(batch))
        if len(sizes) != 1 or None in sizes:
            raise ValueError(
                f"{self.name} has batch_size=None, so each item must be a batch, but the parts of "
                "one do not have the same number of rows. Give the loader a batch_size."
            )
        count = sizes.pop() or 0
        return [row_of(batch, row, count) for row in range(count)]


def _like(loader: External, dataset: External, **options: External) -> External:
    """A loader with the same workers, and a generator of its own."""
    torch = imported_torch()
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
        info = imported_torch().utils.data.get_worker_info()
        if isinstance(info.dataset, _Fetch):
            object.__setattr__(info, "dataset", info.dataset.dataset)  # The worker is ours.
        if self.function is not None:
            self.function(worker)


def _as_it_is(items: External) -> External:
    return items
