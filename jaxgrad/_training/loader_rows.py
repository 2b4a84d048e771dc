"""The rows that a DataLoader trains on: all at once if they lie in memory, or else by the batch."""

import contextlib
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External, PyTree
from jaxgrad._data import loaders, sampling
from jaxgrad._data.datasets import dataset_tables
from jaxgrad._data.fields import row_count
from jaxgrad._data.resident import as_table_in_place
from jaxgrad._data.roles import Roles, Signature, TargetName, find_roles, has_parts
from jaxgrad._data.rows import ArrayRows, Rows
from jaxgrad._data.tables import as_table
from jaxgrad._data.torch_data import (
    behind_subsets,
    collates_by_default,
    imported_torch,
    is_stream,
    is_torch,
    positions_behind,
)
from jaxgrad._engine.keys import digest
from jaxgrad._engine.watch import reach_of
from jaxgrad._windows.rows import rows_behind

_MANY_SHAPES = 5
"""One more than a `Padded` has."""


def length_of(sized: External) -> int | None:
    """Of a loader or a sampler, if it has one."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


# Rows that are in memory.


class InMemory:
    """The rows of the items that a loader can draw."""

    def __init__(self, loader: External, rows: Rows, roles: Roles, *, may_change: bool) -> None:
        self._loader, self.roles = loader, roles
        positions, reachable = positions_behind(loader.dataset), sampling.reachable(loader)
        self._total, self._lookup = len(loader.dataset), None
        # No other row is checked, since it may well have no label yet.
        if reachable is not None:
            reachable = np.unique(reachable)
            self._require_in_range(reachable)
            self._lookup = np.zeros(self._total, np.int64)
            self._lookup[reachable] = np.arange(len(reachable))
            positions = reachable if positions is None else positions[reachable]
        self.rows = rows.at(positions)
        self._seen = self._reading() if may_change else None

    def places(self, indices: np.ndarray) -> np.ndarray:
        """Where a sampler's indices lie among `rows`. Negative ones count from the end."""
        if len(indices) and not 0 <= indices.min() <= indices.max() < self._total:
            self._require_in_range(indices)
            indices = indices % self._total
        return indices if self._lookup is None else self._lookup[indices]

    def is_outdated(self) -> bool:
        return self._reading() != self._seen

    def _reading(self) -> Hashable:
        """What `on_epoch` may replace. Edits in place reach the rows by themselves."""
        dataset = self._loader.dataset
        choices = positions_behind(dataset), sampling.reachable(self._loader)
        chosen = [each for each in choices if each is not None]
        held = getattr(behind_subsets(dataset), "tensors", ())
        tensors = [(id(each), each.data_ptr()) for each in held]
        return *tensors, len(chosen), digest(*chosen), self._loader.collate_fn

    def _require_in_range(self, indices: np.ndarray) -> None:
        if len(outside := indices[(indices < -self._total) | (indices >= self._total)]):
            raise IndexError(
                f"The DataLoader's sampler gave the index {outside[0]}, but its data set has "
                f"{self._total} items."
            )


def in_memory(
    loader: External, y: TargetName | None, signature: Signature, may_change: bool
) -> InMemory | None:
    """None unless each batch is sure to be the rows at its indices, and nothing else is drawn."""
    if is_stream(loader) or not collates_by_default(loader):
        return None
    # Workers ask the sampler ahead of time, and their start may change the data set.
    is_plain = is_torch(loader.batch_sampler, "BatchSampler") and not loader.worker_init_fn
    if loader.num_workers and (loader.persistent_workers or not is_plain):
        return None
    root = behind_subsets(loader.dataset)
    if y is None and (windows := rows_behind(root)) is not None:
        roles = dataset_tables("x", loader.dataset, None, y, signature).roles
        return InMemory(loader, windows, roles, may_change=may_change)
    if is_torch(root, "TensorDataset"):
        whole = root.tensors
    elif type(root) is list and root and not may_change:  # Its copy would miss an edit.
        try:
            whole = imported_torch().utils.data.default_collate(root)
        except (RuntimeError, TypeError, KeyError):  # Its items may still be alike within a batch.
            return None
    else:
        return None
    roles = dataset_tables("x", loader.dataset, None, y, signature).roles
    x, targets = roles.split(whole)
    if has_parts(targets):
        roles.require_one_target()
    x = {name: _stacked(x[name]) for name in x} if isinstance(x, dict) else _stacked(x)
    rows = as_array_rows((x, _stacked(targets)), roles, y, "the DataLoader's data")
    return InMemory(loader, rows, roles, may_change=may_change)


# Batches that the loader has collated.


def undoing_draws(loader: External) -> contextlib.AbstractContextManager[None]:
    """With those of any generator that its data set, sampler or functions hold or name."""
    roots = loader.dataset, loader.collate_fn, sampling.sampler_of(loader), type(loader).__iter__
    return sampling.undoing_draws(loader, reach_of(*roots).holders)


def shapes_of(arrays: PyTree) -> Hashable:
    return tuple((each.shape[1:], each.dtype) for each in jax.tree.leaves(arrays))


def joined(batches: list[PyTree]) -> tuple[PyTree, np.ndarray]:
    """Batches of one shape as one, with their sizes."""
    sizes = np.array([row_count(each) for each in batches])
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches), sizes


def warn_of_many_shapes(name: str, before: int, now: int) -> None:
    if before < _MANY_SHAPES <= now:
        checks.warn(
            f"The batches of {name} have come in {now} shapes so far, and each compiles a program "
            "of its own. Pad them to a few lengths, such as multiples of 32."
        )


def roles_of(
    loader: External, batch: External, y: TargetName | None, signature: Signature
) -> Roles:
    if is_stream(loader) or not isinstance(batch, tuple | list) or len(batch) <= 2:
        return find_roles("x", [batch], y, signature)
    # A shuffled batch does not show which of its parts is an index. Some single items do.
    with undoing_draws(loader):
        items = loaders.dataset_of("x", loader)
        return dataset_tables("x", items, sampling.reachable(loader), y, signature).roles


def arrays_of(loader: External, roles: Roles, batch: External) -> PyTree:
    """A batch's `x` and `y` as copies, since a loader may fill one buffer again and again."""

    def copied(part: External) -> np.ndarray:
        whole = _stacked(part) if collates_by_default(loader) else part
        return np.array(as_table("A part of the DataLoader's batch", whole).values)

    try:
        x, y = roles.split(batch)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The DataLoader gave a {type(batch).__name__}, without a part of its first "
            f"batch ({error!r}). All batches must have the same parts, and none can be skipped."
        ) from error
    # Only the default collation's list is known to have an entry for each column.
    if has_parts(y) or (roles.has_several_targets and not collates_by_default(loader)):
        roles.require_one_target()
    x = {name: copied(x[name]) for name in x} if isinstance(x, dict) else copied(x)
    arrays = x, None if y is None else copied(y)
    if len({len(each) for each in jax.tree.leaves(arrays)}) > 1:
        shapes = checks.listing(each.shape for each in jax.tree.leaves(arrays))
        raise ValueError(
            f"The parts of a batch of the DataLoader have the shapes {shapes}, but each must "
            "have the rows on its first axis. For pad_sequence, pass batch_first=True."
        )
    return arrays


def _stacked(part: External) -> External:
    """The default collation makes a list of columns of a list of numbers in each item."""
    if isinstance(part, list | tuple) and part and not isinstance(part[0], str | bytes):
        return np.stack([as_table("x", _stacked(each)).values for each in part], axis=1)
    return part


def as_array_rows(arrays: PyTree, roles: Roles, target: TargetName | None, source: str) -> Rows:
    x, y = arrays
    inputs = (
        {name: as_table_in_place(f"x[{name!r}] in {source}", x[name]) for name in x}
        if isinstance(x, Mapping)
        else as_table_in_place(f"x in {source}", x)
    )
    targets = None if y is None else as_table_in_place(f"y in {source}", y)
    return ArrayRows(inputs, targets, roles.hint, roles=roles, target_name=target)
