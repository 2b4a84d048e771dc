"""The greedy rules. Each names the next row of the pool, and guesses at the ones after it."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxgrad._engine.progress import Bar
from jaxgrad._selection.centres import Centres


@dataclasses.dataclass(frozen=True)
class Rule:
    width: int
    """The rows to measure in each pass over the pool."""
    pick: Callable[[Centres, np.random.Generator], int]
    likely_next: Callable[[Centres], np.ndarray]


def greedy(rule: Rule, centres: Centres, k: int, rng: np.random.Generator, bar: Bar) -> np.ndarray:
    picks: list[int] = []
    for _ in range(k):
        if picks:
            centres.add(picks[-1], lambda: rule.likely_next(centres))
        if centres.count == 0:
            picks.append(int(centres.squared_norms.argmax()))
        elif centres.distance.any():
            picks.append(rule.pick(centres, rng))
        else:  # Every row that is left is a copy of a centre.
            rest = np.flatnonzero(centres.is_free)[: k - len(picks)]
            bar.advance(len(rest))
            return np.append(picks, rest).astype(np.intp)
        bar.advance(1)
    return np.array(picks, np.intp)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values, largest first, and ties in their order."""
    if count == 0:
        return np.arange(0)
    threshold = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


def _cluster_sizes(centres: Centres) -> np.ndarray:
    return np.bincount(centres.nearest, centres.distance)


def _farthest_in(centres: Centres, cluster: int) -> int:
    members = np.flatnonzero(centres.nearest == cluster)
    return int(members[centres.distance[members].argmax()])


def _lcmd(centres: Centres, rng: np.random.Generator) -> int:
    return _farthest_in(centres, int(_cluster_sizes(centres).argmax()))


def _lcmd_next(centres: Centres) -> np.ndarray:
    sizes = _cluster_sizes(centres)
    clusters = largest(sizes, centres.width)
    return np.array([_farthest_in(centres, c) for c in clusters if sizes[c] > 0], np.intp)


def _coreset(centres: Centres, rng: np.random.Generator) -> int:
    return int(centres.distance.argmax())


def _kmeans_pp(centres: Centres, rng: np.random.Generator) -> int:
    cumulative = np.cumsum(centres.distance, dtype=np.float64)
    return int(np.searchsorted(cumulative, (1 - rng.random()) * cumulative[-1]))


RULES = {
    "lcmd": Rule(32, _lcmd, _lcmd_next),
    "coreset": Rule(32, _coreset, lambda centres: largest(centres.distance, centres.width)),
    "badge": Rule(1, _kmeans_pp, lambda centres: np.arange(0)),
}
