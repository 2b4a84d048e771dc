"""Each pool row's nearest centre, kept up to date as centres are added."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data.rows import Rows
from jaxgrad._engine.progress import Bar
from jaxgrad._gradients.stored import Embedded, Embedding, Pool

_GROUP = 256
"""The centres that one pass takes, where they are all known."""


class Centres:
    """Distances are squared: d(a, b) = K(a, a) + K(b, b) - 2 K(a, b).

    A pass over the pool's factors is bound by memory, so it costs about the same for `width`
    centres as for one. Each pass therefore also measures the rows that are likely to be picked
    next, and a pick that was foreseen needs no pass. The picks themselves do not change.
    """

    def __init__(self, embedding: Embedding, rows: Rows, width: int, bar: Bar) -> None:
        self._embedding, self._rows, self.width = embedding, rows, width
        self._pool = Pool(embedding, rows, bar)
        self.squared_norms = self._pool.squared_norms
        self.count = 0
        self.distance = np.full_like(self.squared_norms, np.inf)
        """To the nearest centre. It is 0 for a row that was picked."""
        self.nearest = np.zeros(len(rows), np.intp)
        self.is_free = np.ones(len(rows), bool)
        self._foreseen: dict[int, np.ndarray] = {}
        self._columns = np.empty((width, len(rows)), self.distance.dtype)

    def add_outside(self, positions: np.ndarray) -> None:
        """Adds rows of the data that are not in the pool."""
        for start in range(0, len(positions), _GROUP):
            group = positions[start : start + _GROUP]
            few = self._embedding.few(group, _GROUP)
            for part, (distance, index) in self._pool.against(_nearest, few):
                self._update(part, distance, self.count + index % len(group))
            self.count += len(group)

    def add(self, row: int, likely_next: Callable[[], np.ndarray]) -> None:
        """Adds a row of the pool."""
        if row not in self._foreseen:
            others = likely_next()
            rows = np.append(row, others[others != row])[: self.width]
            few = self._embedding.few(self._rows.positions(rows), self.width)
            for part, distances in self._pool.against(_distances, few):
                self._columns[:, part] = distances.T
            self._foreseen = dict(zip(rows.tolist(), self._columns, strict=False))
        self._update(slice(None), self._foreseen[row], self.count)
        self.distance[row], self.is_free[row] = 0, False
        self.count += 1

    def _update(self, part: slice, distance: np.ndarray, centre: np.ndarray | int) -> None:
        closer = distance < self.distance[part]
        np.copyto(self.nearest[part], centre, where=closer)
        np.copyto(self.distance[part], distance, where=closer)


def _distances(block: Embedded, few: Embedded) -> jax.Array:
    return jnp.maximum(block[1][..., None] + few[1] - 2 * block[0].inner(few[0]), 0)


def _nearest(block: Embedded, few: Embedded) -> tuple[jax.Array, jax.Array]:
    distances = _distances(block, few)
    return distances.min(axis=-1), distances.argmin(axis=-1)
