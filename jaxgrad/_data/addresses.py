"""Which rows are one and the same, however they are reached. No row is read."""

import numpy as np

from jaxgrad._base.types import External
from jaxgrad._data.columns import library_of
from jaxgrad._data.loaders import LoadedItems
from jaxgrad._data.padded import Padded, PaddedItems
from jaxgrad._data.rows import Rows
from jaxgrad._data.torch_data import is_torch


def addresses(rows: Rows) -> np.ndarray:
    """A number for each of the typed `rows`. A copy of a row has another, and a view the same."""
    table = rows.tables[0].table
    data = table.values if table.dataset is None else table.dataset
    return _addresses(data, rows.positions().astype(np.int64))


def _addresses(data: External, at: np.ndarray) -> np.ndarray:
    if isinstance(data, LoadedItems):
        return _addresses(data.dataset, at)
    if isinstance(data, PaddedItems):
        return _addresses(data.sides[0], at)
    if isinstance(data, Padded):
        return _addresses(data._items, at)
    if is_torch(data, "TensorDataset"):
        return _addresses(data.tensors[0], at)
    if is_torch(data, "Subset"):
        inner = np.array([int(data.indices[i]) for i in at.tolist()], np.int64)
        return _addresses(data.dataset, np.where(inner < 0, inner + len(data.dataset), inner))
    if is_torch(data, "ConcatDataset"):
        found, starts = np.empty_like(at), [0, *data.cumulative_sizes]
        parts = np.searchsorted(starts, at, side="right") - 1
        for part in np.unique(parts):
            found[parts == part] = _addresses(data.datasets[part], at[parts == part] - starts[part])
        return found
    if type(data) is list:
        return np.array([id(data[i]) for i in at.tolist()], np.int64)
    # An array's rows go by their addresses, unless it is broadcast.
    if isinstance(data, np.ndarray) and data.strides[0]:
        return data.ctypes.data + at * data.strides[0]
    if library_of(data) == "torch" and hasattr(data, "data_ptr") and data.stride(0):
        return data.data_ptr() + at * data.stride(0) * data.element_size()
    # Any other object gets a range of its own, far from those of its neighbours in memory.
    return id(data) * 0x9E3779B97F4A7C15 % 2**62 + at
