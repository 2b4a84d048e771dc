"""The greedy loop for a CPU: compiled passes over the factors, and each choice in NumPy.

A pass is bound by memory, so it costs about the same for a few centres as for one. Each pass
therefore also measures the rows that are likely to be picked soon, and a pick that was foreseen
needs no pass. The picks themselves do not change.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._base.progress import Bar
from jaxgrad._data.rows import Rows
from jaxgrad._gradients.stored import Embedded, Embedding, Pool
from jaxgrad._selection.rules import GROUP, Clusters, GreedyRule

_MOST_KEPT_GUESSES = 256
_MOST_KEPT_POOLS = 4
"""The guesses from earlier passes may together hold this many times the pool's rows."""


class _Captured(NamedTuple):
    """The rows that a new centre would take from their present ones, and its distance to each.

    Distances only fall, so no other row can be nearest to it later.
    """

    rows: np.ndarray
    distances: np.ndarray


class HostLoop:
    """A `GreedyLoop` whose distances are NumPy arrays."""

    def __init__(self, embedding: Embedding, rows: Rows, rule: GreedyRule, bar: Bar) -> None:
        self._embedding, self._rows, self._rule = embedding, rows, rule
        self._pool = Pool(embedding, rows, bar)
        self._distance = np.full(len(rows), np.inf, embedding.dtype)
        self._nearest = np.zeros(len(rows), np.intp)
        self._centres = 0
        self._foreseen: dict[int, _Captured] = {}

    def pick(self, labeled: Rows, draws: np.ndarray, bar: Bar) -> np.ndarray:
        for part, group in self._embedding.groups(labeled, self._embedding.group_size(GROUP)):
            self._add_group(group, part.stop - part.start)

        picks: list[int] = []
        for draw in draws:
            if picks:
                self._add(picks[-1])
            if self._centres == 0:
                picks.append(int(self._pool.squared_norms.argmax()))
            elif self._distance.any():
                picks.append(int(self._rule.choose(self._clusters(), draw)))
            else:  # Every row that is left is a copy of a centre.
                rest = np.delete(np.arange(len(self._rows)), picks)[: len(draws) - len(picks)]
                bar.advance(len(rest))
                return np.append(picks, rest).astype(np.intp)
            bar.advance(1)
        return np.array(picks, np.intp)

    def _clusters(self) -> Clusters[np.ndarray]:
        return Clusters(self._distance, self._nearest, self._centres)

    def _add_group(self, group: Embedded, count: int) -> None:
        """Makes centres of the first `count` rows of `group`."""
        for rows, distances in self._within_reach(group, count):
            self._nearest[rows] = self._centres + distances.argmin(axis=1)
            self._distance[rows] = distances.min(axis=1)
        self._centres += count

    def _add(self, row: int) -> None:
        """Makes a row of the pool a centre."""
        if row not in self._foreseen:
            self._measure_ahead(row)
        rows, distances = self._foreseen.pop(row)
        is_closer = distances < self._distance[rows]
        self._nearest[rows[is_closer]] = self._centres
        self._distance[rows[is_closer]] = distances[is_closer]
        self._distance[row] = 0  # Rounding may have left it a little above.
        self._centres += 1

    def _measure_ahead(self, row: int) -> None:
        self._forget_oldest()
        width = self._embedding.group_size(self._rule.lookahead)
        numbers = [row]
        if self._centres:  # Before the first, all distances are infinite and tell nothing.
            likely = self._rule.likely_next(self._clusters(), width + len(self._foreseen)).tolist()
            fresh = [each for each in likely if each != row and each not in self._foreseen]
            numbers += fresh[: width - 1]
        rows = self._rows.at(self._rows.positions(np.array(numbers)))
        for part, group in self._embedding.groups(rows, width):
            captured = self._captured_by(group, part.stop - part.start)
            self._foreseen.update(zip(numbers[part], captured, strict=True))

    def _forget_oldest(self) -> None:
        held = sum(len(each.rows) for each in self._foreseen.values())
        while len(self._foreseen) > _MOST_KEPT_GUESSES or held > _MOST_KEPT_POOLS * len(self._rows):
            held -= len(self._foreseen.pop(next(iter(self._foreseen))).rows)

    def _captured_by(self, group: Embedded, count: int) -> list[_Captured]:
        """For each of the first `count` rows of `group`."""
        pieces: list[list[_Captured]] = [[] for _ in range(count)]
        for rows, distances in self._within_reach(group, count):
            centres, at = np.nonzero(distances.T < self._distance[rows])
            found = _Captured(rows[at], distances[at, centres])
            edges = np.searchsorted(centres, np.arange(count + 1)).tolist()
            for own, start, stop in zip(pieces, edges, edges[1:], strict=False):
                own.append(_Captured(found.rows[start:stop], found.distances[start:stop]))
        return [_Captured(*map(np.concatenate, zip(*own, strict=True))) for own in pieces]

    def _within_reach(self, group: Embedded, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, by block, the rows nearer to `group` than to any centre, and their distances.

        Past its first `count` rows, a group repeats them.
        """
        index_type = np.min_scalar_type(len(self._rows))
        for block, (distances, least) in self._pool.map(_distances, group):
            at = np.flatnonzero(least < self._distance[block])
            yield (block.start + at).astype(index_type), distances[at, :count]


def _distances(block: Embedded, group: Embedded) -> tuple[jax.Array, jax.Array]:
    """Each row's distances to the rows of `group`, and the least of them."""

    def measure(chunk: Embedded) -> tuple[jax.Array, jax.Array]:
        # Fused with the minimum, the distances would be computed without vector instructions.
        distances = jax.lax.optimization_barrier(chunk.squared_distances(group))
        return distances, distances.min(axis=-1)

    # A chunk at a time, so that each layer's products are still in cache when they are combined.
    return jax.lax.map(measure, block)
