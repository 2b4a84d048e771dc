"""The greedy rules. Each names the next row of the pool, in NumPy and inside a program alike."""

import dataclasses
from collections.abc import Callable
from typing import Generic, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Array, Batch
from jaxgrad._data.indices import power_of_two_within
from jaxgrad._data.rows import Rows
from jaxgrad._gradients.kernel import Embedding

Index = np.integer | jax.Array
"""The number of a row or of a cluster."""

GROUP = 256
"""The centres that one pass over the pool takes, where they are all known."""

_MOST_SPARE_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Clusters(Generic[Batch]):
    """The rows of the pool, each with its nearest centre."""

    distance: Batch
    """Squared: d(a, b) = K(a, a) + K(b, b) - 2 K(a, b). It is 0 for a row that was picked."""
    nearest: Batch
    count: int
    """At least the number of centres."""

    def sizes(self) -> Array:
        """Each cluster's sum of distances. In float64, the order of the sum does not show."""
        if isinstance(self.distance, np.ndarray):
            return np.bincount(self.nearest, self.distance)
        return jax.ops.segment_sum(self.distance.astype(jnp.float64), self.nearest, self.count)

    def farthest_in(self, cluster: Index) -> Index:
        return (self.distance * (self.nearest == cluster)).argmax()


class Choose(Protocol):
    """The next pick, when some distance is above 0. `draw` is uniform in (0, 1]."""

    def __call__(self, clusters: Clusters[Batch], draw: float | jax.Array) -> Index: ...


@dataclasses.dataclass(frozen=True)
class GreedyRule:
    choose: Choose
    lookahead: int
    """On a CPU, the rows to measure in each pass over the pool."""
    likely_next: Callable[[Clusters[np.ndarray], int], np.ndarray]
    """Up to a given number of guesses at the picks to come, likeliest first."""


class GreedyLoop(Protocol):
    """A pool's gradients, ready for one run of a rule."""

    def pick(self, labeled: Rows, draws: np.ndarray, bar: Bar) -> np.ndarray:
        """The number in the pool of a row for each draw. `labeled` are the first centres.

        With no centre yet, the pick is the largest gradient. Once every row that is left is a
        copy of a centre, the picks are those rows in their order.
        """


def room_for(embedding: Embedding, rows: int) -> int:
    """The blocks to allocate. Some are spare, so that a shrinking pool seldom compiles again."""
    blocks = -(-rows // embedding.block_rows)
    most_spare = _MOST_SPARE_BYTES // (embedding.block_rows * embedding.row_bytes)
    step = max(1, min(power_of_two_within(blocks // 4), most_spare))
    return -(-blocks // step) * step


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values, largest first, and ties in their order."""
    if count == 0:
        return np.arange(0)
    threshold = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


_LOOKAHEAD = 32


def _lcmd(clusters: Clusters[Batch], draw: float | jax.Array) -> Index:
    return clusters.farthest_in(clusters.sizes().argmax())


def _lcmd_next(clusters: Clusters[np.ndarray], count: int) -> np.ndarray:
    """A cluster gives up its rows from the farthest on, and loses at least their distances.

    So a row is ranked by the largest size that its cluster can have when its turn comes.
    """
    sizes = np.asarray(clusters.sizes())
    is_large = np.zeros(len(sizes), bool)
    is_large[largest(sizes, count)] = True
    rows = np.flatnonzero(is_large[clusters.nearest] & (clusters.distance > 0))
    rows = rows[np.lexsort((-clusters.distance[rows], clusters.nearest[rows]))]
    cluster, distance = clusters.nearest[rows], clusters.distance[rows]
    before = distance.cumsum(dtype=np.float64) - distance
    farther = before - before[np.searchsorted(cluster, cluster)]  # Within its own cluster.
    return rows[largest(sizes[cluster] - farther, count)]


def _coreset(clusters: Clusters[Batch], draw: float | jax.Array) -> Index:
    return clusters.distance.argmax()


def _kmeans_pp(clusters: Clusters[Batch], draw: float | jax.Array) -> Index:
    # A GPU adds in a tree, so its running sum can rise a little at a row of distance 0.
    cumulative = clusters.distance.cumsum(dtype=np.float64) * (clusters.distance > 0)
    return (cumulative >= draw * cumulative.max()).argmax()


RULES = {
    "lcmd": GreedyRule(_lcmd, _LOOKAHEAD, _lcmd_next),
    "coreset": GreedyRule(_coreset, _LOOKAHEAD, lambda clusters, n: largest(clusters.distance, n)),
    "badge": GreedyRule(_kmeans_pp, 1, lambda clusters, n: np.arange(0)),
}
