"""The sizes that the rows of a `Padded` are brought to, and the rows that show it harmless."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxgrad._base.types import Shape
from jaxgrad._data.padded import EntryPath, PaddedItems

if TYPE_CHECKING:
    from jaxgrad._data.rows import Rows

Size: TypeAlias = tuple[int, ...]
"""The shapes of all the arrays of an item, one after the other."""

_MOST_SIZES = 4
_RUNGS = np.array([base << power for power in range(2, 29) for base in (2, 3)])
"""8, 12, 16, 24, 32, 48 and so on. They are few, so that similar data choose the same."""
_LEAST_SAVING = 0.04
"""Of the work. Each size costs a compile, and a last chunk that is only partly filled."""
_LEAST_SAVED_POSITIONS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Lengths:
    """Of all the rows, so that no subset changes a choice, or compiles anything."""

    items: PaddedItems
    """At the longest."""
    read: Callable[[PaddedItems, np.ndarray | None], "Rows"]
    """Makes rows of such items, as the user's call does, with a subset."""

    @property
    def longest(self) -> Size:
        return tuple(itertools.chain(*self.items.target.values()))

    @functools.cached_property
    def own(self) -> np.ndarray:
        """Each row's size."""
        shapes = [entry.shapes for entry in self.items.entries.values()]
        return np.hstack([np.empty((len(self.items), 0), np.int32), *shapes])

    @functools.cached_property
    def is_ragged(self) -> np.ndarray:
        """For each axis of a size, whether any row is padded along it."""
        return (self.own != self.longest).any(axis=0)

    @functools.cached_property
    def sizes(self) -> list[Size]:
        """Those that waste the least work. Each holds the one before, and the last all rows.

        That one is not rounded up, since a model may have no embedding for one position more.
        """
        reach = self.own[:, self.is_ragged].max(axis=1, initial=0)
        smaller = [self._holding(self.own[reach <= rung]) for rung in _best_rungs(reach)]
        return list(dict.fromkeys([*smaller, self.longest]))

    def shapes(self, size: Size) -> dict[EntryPath, Shape]:
        rest = iter(size)
        return {p: tuple(itertools.islice(rest, len(s))) for p, s in self.items.target.items()}

    def rows(self, size: Size, positions: np.ndarray) -> "Rows":
        """Plain rows of this size, of which only those that fit may be read."""
        return self.read(dataclasses.replace(self.items, target=self.shapes(size)), positions)

    def fit_in(self, size: Size, positions: np.ndarray) -> np.ndarray:
        return (self.own[positions] <= size).all(axis=1)

    def split(self, positions: np.ndarray) -> dict[Size, np.ndarray]:
        """The numbers of the `positions` that each size takes, if it takes any."""
        is_left, numbers = np.ones(len(positions), bool), {}
        for size in self.sizes:
            is_taken = is_left & self.fit_in(size, positions)
            is_left &= ~is_taken
            if is_taken.any():
                numbers[size] = np.flatnonzero(is_taken)
        return numbers

    def unpadded(self) -> Iterator[tuple[Size, np.ndarray]]:
        """Sizes below the longest with the rows that have just those, the best to check on first.

        One that is padded along every axis shows the most. One of `sizes` needs no new program.
        """
        distinct, kinds, counts = self._distinct
        padded_axes = (distinct != self.longest).sum(axis=1)
        is_compiled = (distinct[:, None] == np.array(self.sizes)).all(axis=2).any(axis=1)
        # A model may not take a very short row, or may squeeze an axis of 1 away.
        shortest = distinct[:, self.is_ragged].min(axis=1, initial=_RUNGS[0])
        merits = counts, shortest, is_compiled, padded_axes, shortest > 1
        for kind in np.lexsort(merits)[::-1]:
            if padded_axes[kind] and shortest[kind]:
                yield tuple(distinct[kind].tolist()), np.flatnonzero(kinds == kind)

    @functools.cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        distinct, kinds, counts = np.unique(
            self.own, axis=0, return_inverse=True, return_counts=True
        )
        return distinct, kinds.ravel(), counts

    def _holding(self, sizes: np.ndarray) -> Size:
        size = sizes.max(axis=0)
        if not self._are_tied:
            size = np.minimum(_RUNGS[np.searchsorted(_RUNGS, size)], self.longest)
        return tuple(size.tolist())

    @functools.cached_property
    def _are_tied(self) -> bool:
        """Whether one length follows from another, as T - 1 labels do from T tokens.

        Rounding each up by itself would break that.
        """
        axes = np.unique(self._distinct[0][:, self.is_ragged].T, axis=0)
        pairs = itertools.permutations(axes.tolist(), 2)
        return any(len(set(a)) == len(set(zip(a, b, strict=True))) for a, b in pairs)


def at_same_lengths(rows: "Rows", other: "Rows | None") -> "Rows":
    """If both are padded, `rows` with each array as long as the longest in either."""
    if rows.lengths is None or other is None or other.lengths is None:
        return rows
    items, read = rows.lengths.items, rows.lengths.read
    target = dict(items.target)
    for path, shape in other.lengths.items.target.items():
        if len(target.get(path, ())) == len(shape):
            target[path] = tuple(map(max, target[path], shape))
    if target == items.target:
        return rows
    items = dataclasses.replace(items, target=target)
    rows = read(items, rows.subset)
    rows.lengths = Lengths(items, read)
    return rows


def _best_rungs(lengths: np.ndarray) -> tuple[int, ...]:
    """Those to pad to besides the longest length. Work is taken to grow as the length does."""
    longest = int(lengths.max())
    rungs = _RUNGS[(lengths.min() <= _RUNGS) & (longest > _RUNGS)].tolist()
    within = {rung: int((lengths <= rung).sum()) for rung in (*rungs, longest)} | {-1: 0}
    price = max(_LEAST_SAVING * lengths.sum(), _LEAST_SAVED_POSITIONS)

    def cost(chosen: tuple[int, ...]) -> float:
        steps = itertools.pairwise((-1, *chosen, longest))
        return sum((within[b] - within[a]) * b for a, b in steps) + price * len(chosen)

    choices = (itertools.combinations(rungs, count) for count in range(_MOST_SIZES))
    return min(itertools.chain(*choices), key=cost)
