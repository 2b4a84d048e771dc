"""What kind of loader, sampler or Dataset of `torch.utils.data` an object is.

torch is never imported here: whoever holds such an object has done that.
"""

import sys
from typing import Protocol

import numpy as np

from jaxgrad._base.types import External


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
    if is_torch(loader.dataset, "IterableDataset", exactly=False) or has_own_iterator(loader):
        return True
    return loader.batch_sampler is None and not indexes_by_batch(loader)


def has_own_iterator(loader: External) -> bool:
    return type(loader).__iter__ is not imported_torch().utils.data.DataLoader.__iter__


def indexes_by_batch(loader: External) -> bool:
    """Whether its data set is given a list of positions, and gives a batch."""
    return loader.batch_sampler is None and is_torch(loader.sampler, "BatchSampler", exactly=False)


def collates_by_default(loader: External) -> bool:
    data = imported_torch().utils.data
    return loader.collate_fn in (data.default_collate, data.default_convert)


def behind_subsets(dataset: External) -> External:
    while is_torch(dataset, "Subset"):
        dataset = dataset.dataset
    return dataset


def positions_behind(dataset: External) -> np.ndarray | None:
    """Where its items lie in `behind_subsets(dataset)`, or None if it is no `Subset`."""
    if not is_torch(dataset, "Subset"):
        return None
    inner = positions_behind(dataset.dataset)
    if inner is None:
        inner = np.arange(len(dataset.dataset))
    return inner[np.asarray(dataset.indices, np.int64)]


def imported_torch() -> External:
    return sys.modules["torch"]
