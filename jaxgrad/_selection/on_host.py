"""The greedy loop for a CPU: compiled passes over the factors, and each choice in NumPy.

A pass is bound by memory, so it costs about the same for a few centres as for one. Each pass
therefore also measures the rows that are likely to be picked next, and a pick that was foreseen
needs no pass. The picks themselves do not change.
"""

import numpy as np

from jaxgrad._data.rows import Rows
from jaxgrad._engine.progress import Bar
from jaxgrad._gradients.stored import Embedded, Embedding, Pool
from jaxgrad._selection.rules import GROUP, Clusters, Rule, nearest_in_group


class HostLoop:
    """A `GreedyLoop` whose distances are NumPy arrays."""

    def __init__(self, embedding: Embedding, rows: Rows, rule: Rule, bar: Bar) -> None:
        self._embedding, self._rows, self._rule = embedding, rows, rule
        self._pool = Pool(embedding, rows, bar)
        self._distance = np.full(len(rows), np.inf, embedding.dtype)
        self._nearest = np.zeros(len(rows), np.intp)
        self._centres = 0
        self._foreseen: dict[int, np.ndarray] = {}
        self._columns = np.empty((embedding.group_size(rule.lookahead), len(rows)), embedding.dtype)

    def pick(self, labeled: Rows, draws: np.ndarray, bar: Bar) -> np.ndarray:
        for part, group in self._embedding.groups(labeled, self._embedding.group_size(GROUP)):
            count = part.stop - part.start
            for block, (distance, index) in self._pool.map(nearest_in_group, group):
                self._update(block, distance, self._centres + index % count)
            self._centres += count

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

    def _add(self, row: int) -> None:
        """Makes a row of the pool a centre."""
        if row not in self._foreseen:
            self._measure_ahead(row)
        self._update(slice(None), self._foreseen[row], self._centres)
        self._distance[row] = 0  # Rounding may have left it a little above.
        self._centres += 1

    def _measure_ahead(self, row: int) -> None:
        width = len(self._columns)
        others = self._rule.likely_next(self._clusters())
        numbers = np.append(row, others[others != row])[:width]
        rows = self._rows.at(self._rows.positions(numbers))
        for part, group in self._embedding.groups(rows, width):
            for block, distances in self._pool.map(Embedded.squared_distances, group):
                self._columns[part, block] = distances.T[: part.stop - part.start]
        self._foreseen = dict(zip(numbers.tolist(), self._columns, strict=False))

    def _update(self, part: slice, distance: np.ndarray, centre: np.ndarray | int) -> None:
        is_closer = distance < self._distance[part]
        np.copyto(self._nearest[part], centre, where=is_closer)
        np.copyto(self._distance[part], distance, where=is_closer)
