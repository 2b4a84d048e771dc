"""The formulas of the methods: which row a greedy rule takes next, and how unsure a model is.

A greedy rule is written once, for NumPy and for the inside of a program alike, so both loops can
run it. `_METHODS` in select.py gives each formula its name.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Generic, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Array, Batch
from jaxgrad._gradients.labels import top_two

_Index = np.integer | jax.Array
"""The number of a row or of a cluster."""

_LOOKAHEAD = 32
_LOG_OF_NEGLIGIBLE = -40.0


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

    def farthest_in(self, cluster: _Index) -> _Index:
        return (self.distance * (self.nearest == cluster)).argmax()


class _Choose(Protocol):
    """The next pick, when some distance is above 0. `draw` is uniform in (0, 1]."""

    def __call__(self, clusters: Clusters[Batch], draw: float | jax.Array) -> _Index: ...


@dataclasses.dataclass(frozen=True)
class GreedyRule:
    """Each pick becomes a centre, and takes the rows that are nearer to it than to any other."""

    choose: _Choose
    lookahead: int
    """On a CPU, the rows to measure in each pass over the pool."""
    likely_next: Callable[[Clusters[np.ndarray], int], np.ndarray]
    """Up to a given number of guesses at the picks to come, likeliest first."""


def _lcmd(clusters: Clusters[Batch], draw: float | jax.Array) -> _Index:
    return clusters.farthest_in(clusters.sizes().argmax())


def _lcmd_next(clusters: Clusters[np.ndarray], count: int) -> np.ndarray:
    """A cluster gives up its rows from the farthest on, and loses at least their distances.

    So a row is ranked by the largest size that its cluster can have when its turn comes.
    """
    sizes = np.asarray(clusters.sizes())
    is_large = np.zeros(len(sizes), bool)
    is_large[largest(sizes, count)] = True
    rows = np.flatnonzero(is_large[clusters.nearest] & (clusters.distance > 0))
    # By cluster, and within each from the farthest row on.
    rows = rows[np.lexsort((-clusters.distance[rows], clusters.nearest[rows]))]
    cluster, distance = clusters.nearest[rows], clusters.distance[rows]
    before = distance.cumsum(dtype=np.float64) - distance
    farther = before - before[np.searchsorted(cluster, cluster)]  # Within its own cluster.
    return rows[largest(sizes[cluster] - farther, count)]


def _coreset(clusters: Clusters[Batch], draw: float | jax.Array) -> _Index:
    return clusters.distance.argmax()


def _kmeans_pp(clusters: Clusters[Batch], draw: float | jax.Array) -> _Index:
    # A GPU adds in a tree, so its running sum can rise a little at a row of distance 0.
    cumulative = clusters.distance.cumsum(dtype=np.float64) * (clusters.distance > 0)
    return (cumulative >= draw * cumulative.max()).argmax()


LCMD = GreedyRule(_lcmd, _LOOKAHEAD, _lcmd_next)
CORESET = GreedyRule(_coreset, _LOOKAHEAD, lambda clusters, n: largest(clusters.distance, n))
# Its picks are drawn at random, so there is nothing to guess.
KMEANS_PP = GreedyRule(_kmeans_pp, 1, lambda clusters, n: np.arange(0))

# How unsure the model is of one row, from the log probabilities of its (labels, classes). The
# scores are logarithms too, since float32 holds no probability under 1e-38.


def margin(logs: jax.Array) -> jax.Array:
    """Of 1 - (p1 - p2) for the least sure label. As a sum, it still orders rows with p1 near 1."""
    is_first, is_second = top_two(logs)
    return jnp.max(jax.nn.logsumexp(logs + is_second * math.log(2), axis=1, where=~is_first))


def entropy(logs: jax.Array) -> jax.Array:
    """Of the entropy of all the labels together, which is the sum of their own."""
    is_first, _ = top_two(logs)
    # log p1 rounds to 0, so -log p1 is found as log(1 + the odds against that class).
    odds = jax.nn.logsumexp(logs, axis=1, where=~is_first) - logs.max(axis=1)
    of_first = jnp.where(odds < _LOG_OF_NEGLIGIBLE, odds, jnp.log(jax.nn.softplus(odds)))
    return jax.nn.logsumexp(logs + jnp.where(is_first, of_first[:, None], jnp.log(-logs)))


def mutual_information(logs: jax.Array) -> jax.Array:
    """H(mean p) - mean H(p), from the log probabilities of (samples, labels, classes).

    With r = log(p / mean p), it is the mean of the sums of p r - p + mean p. No such term is
    negative, so a row that every sample is sure of does not cancel to noise.
    """
    mean = jax.nn.logsumexp(logs, axis=0) - math.log(len(logs))
    r = logs - mean
    return jnp.sum(jnp.exp(mean) * (r * jnp.exp(r) - jnp.expm1(r))) / len(logs)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values, largest first, and ties in their order."""
    if count == 0:
        return np.arange(0)
    # A partition takes linear time, and leaves only the few largest to sort.
    threshold = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]
