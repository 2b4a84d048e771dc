"""From a collated batch back to its rows, and what a `collate_fn` does to a row among others.

Items and batches are nests of tuples, lists, dicts and records.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from jaxgrad._base.types import External
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.roles import Path, entries_of

Collate = Callable[[list[External]], External]

_TRIALS = 3
"""To tell a `collate_fn` that mixes rows from one that draws random numbers."""


@dataclasses.dataclass(frozen=True)
class Unusable:
    """Stands for a part of a row that does not exist. It does no harm if it is left out."""

    reason: str

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(self.reason)


class Collation(NamedTuple):
    fills: dict[Path, float]
    """The parts that it was seen to pad, and with what."""
    mixed: set[Path]
    """The parts whose values depend on the other rows of the batch."""

    def marked(self, item: External) -> External:
        def part_of(path: Path, part: External) -> External:
            if path not in self.mixed:
                return part
            return Unusable(
                f"The loader's collate_fn makes {_shown(path)} of a row depend on the other rows "
                "of its batch, so the row has no result of its own. Do that step in the Dataset, "
                "with constants that all rows share."
            )

        return _mapped(part_of, item) if self.mixed else item


def collation_of(collate: Collate, items: list[External]) -> Collation:
    """Compares some items, each collated alone, with their batch, which may be in any order."""

    def apart() -> list[dict[Path, np.ndarray]]:
        return [_by_path(collated_alone(collate, item)) for item in items]

    def together() -> list[dict[Path, np.ndarray]]:
        batch = numpy_copy(collate(copy.deepcopy(items)))
        return [_by_path(row_of(batch, row, len(items))) for row in range(len(items))]

    rows, batch = apart(), together()
    fills, mixed = {}, set()
    for path in rows[0]:
        wholes = [row[path] for row in batch if path in row]
        own = [row[path] for row in rows if path in row]
        margins = [_margins(row, wholes) for row in own]
        if not all(margins):
            mixed.add(path)
        elif (fill := _fill(own, margins)) is not None:
            fills[path] = fill
    for _ in range(_TRIALS if mixed else 0):
        pairs = list(zip([*rows, *batch], [*apart(), *together()], strict=True))
        mixed = {p for p in mixed if all(np.array_equal(a.get(p), b.get(p)) for a, b in pairs)}  # type: ignore[arg-type]
    return Collation(fills, mixed)


def _fill(rows: list[np.ndarray], margins: list[list[np.ndarray]]) -> float | None:
    """A row may also begin a longer one, so the fill is the value that can follow the most rows.

    If that is wrong, the check of `Padded` says so.
    """
    votes: collections.Counter[float] = collections.Counter()
    for candidates in margins:
        votes.update({each[0].item() for each in candidates if len(np.unique(each)) == 1})
    if not votes:  # Padding of several values is still padding.
        return 0 if any(len(each[0]) for each in margins) else None
    # A mask's ones follow a row as often as its zeros do, but only they are found in the rows.
    return max(votes, key=lambda value: (votes[value], -sum((row == value).sum() for row in rows)))


def _margins(row: np.ndarray, wholes: list[np.ndarray]) -> list[np.ndarray]:
    """The rest of each of `wholes` that starts or ends with `row`."""
    found = []
    for whole in wholes:
        if whole.ndim != row.ndim or np.less(whole.shape, row.shape).any():
            continue
        start = tuple(slice(size) for size in row.shape)
        end = tuple(slice(a - b, a) for a, b in zip(whole.shape, row.shape, strict=True))
        for part in (start, end):
            if np.allclose(whole[part], row, rtol=1e-4, atol=1e-6, equal_nan=True):
                is_margin = np.ones(whole.shape, bool)
                is_margin[part] = False
                found.append(whole[is_margin])
    return found


def collated_alone(collate: Collate, item: External) -> External:
    # It gets copies, since it may change what it is given.
    return alone(lambda copies: collate([copy.deepcopy(item) for _ in range(copies)]))


def alone(collated: Callable[[int], External]) -> External:
    """The row in a batch of one item. If `squeeze()` has taken that axis, in one of two copies."""
    batch = numpy_copy(collated(1))
    if any(size != 1 for size in leading_sizes(batch)):
        return row_of(numpy_copy(collated(2)), 0, 2)
    return row_of(batch, 0, 1)


def numpy_copy(nest: External) -> External:
    """A Dataset may fill one buffer again and again."""

    def copied(_: Path, part: External) -> External:
        is_array = isinstance(part, np.ndarray) or hasattr(part, "detach")
        return to_numpy("an item", part).copy() if is_array else part

    return _mapped(copied, nest)


def row_of(batch: External, row: int, count: int) -> External:
    """An item of a batch of `count`."""

    def taken(path: Path, part: External) -> External:
        if part is None or isinstance(part, str):
            return part
        if (isinstance(part, tuple | list) or getattr(part, "ndim", 0) > 0) and len(part) == count:
            return part[row]
        found = (
            f"has shape {part.shape}" if hasattr(part, "shape") else f"is a {type(part).__name__}"
        )
        return Unusable(
            f"In the loader's batch of {count} rows, {_shown(path)} {found}. Its collate_fn must "
            "give tensors with the rows first, as pad_sequence does with batch_first=True, in a "
            "tuple or a dict."
        )

    return _mapped(taken, batch, count)


def arrays_in(nest: External) -> Iterator[np.ndarray]:
    if isinstance(nest, np.ndarray):
        yield nest
    elif isinstance(nest, Mapping | tuple | list):
        for part in nest.values() if isinstance(nest, Mapping) else nest:
            yield from arrays_in(part)


def leading_sizes(batch: External) -> list[int | None]:
    return [len(part) if part.ndim else None for part in arrays_in(batch)]


def _mapped(
    function: Callable[[Path, External], External], nest: External, count: int = -1, path: Path = ()
) -> External:
    """A list of `count` things that are no arrays is one part, such as a batch of file names."""
    if (entries := entries_of(nest)) is not None:
        return {key: _mapped(function, part, count, (*path, key)) for key, part in entries.items()}
    if not isinstance(nest, tuple | list):
        return function(path, nest)
    if len(nest) == count and next(arrays_in(nest), None) is None:
        return function(path, nest)
    if count < 0 and isinstance(nest, list) and all(type(each) in (int, float) for each in nest):
        return function(path, list(nest))  # A row of numbers.
    parts = [_mapped(function, part, count, (*path, i)) for i, part in enumerate(nest)]
    return nest._make(parts) if hasattr(nest, "_make") else type(nest)(parts)


def _by_path(item: External) -> dict[Path, np.ndarray]:
    """The parts that are numbers."""
    found = {}

    def note(path: Path, part: External) -> None:
        if isinstance(part, np.ndarray | np.generic | int | float):
            if np.asarray(part).dtype.kind in "iufb":
                found[path] = np.asarray(part)

    _mapped(note, item)
    return found


def _shown(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)
