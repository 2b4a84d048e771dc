"""The rows at which windows start, held as runs, and the rows that those windows read."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Array
from jaxgrad._data.indices import in_ranges, slabs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Starts:
    """Rising rows, which are indexed and searched like an array of them.

    Such an array would be as large as a series of one column. A series without holes is one run.
    """

    firsts: np.ndarray
    """Run i is firsts[i], firsts[i] + stride, and so on. No run is empty."""
    edges: np.ndarray
    """It has the starts numbered edges[i] to edges[i + 1]."""
    stride: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of_runs(cls, firsts: np.ndarray, counts: np.ndarray, stride: int) -> Self:
        edges = np.concatenate([[0], np.cumsum(counts[counts > 0], dtype=np.int64)])
        return cls(firsts[counts > 0].astype(np.int64), edges, stride)

    @classmethod
    def stepping(cls, firsts: np.ndarray, stops: np.ndarray, stride: int) -> Self:
        """range(first, stop, stride) for each first and stop."""
        return cls.of_runs(firsts, -((firsts - stops) // stride), stride)

    @classmethod
    def of(cls, rows: np.ndarray, stride: int) -> Self:
        opening = np.flatnonzero(np.diff(rows, prepend=rows[:1]) != stride)
        return cls.of_runs(rows[opening], np.diff(opening, append=len(rows)), stride)

    @classmethod
    def joined(cls, parts: Sequence["Starts"]) -> Self:
        firsts = np.concatenate([part.firsts for part in parts])
        counts = np.concatenate([np.diff(part.edges) for part in parts])
        return cls.of_runs(firsts, counts, parts[0].stride)

    def shifted(self, rows: int) -> Self:
        return dataclasses.replace(self, firsts=self.firsts + rows)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, numbers: np.ndarray | slice) -> np.ndarray:
        if not isinstance(numbers, slice):
            run = np.searchsorted(self.edges, numbers, side="right") - 1
            return self.firsts[run] + (numbers - self.edges[run]) * self.stride
        start, stop, _ = numbers.indices(len(self))
        low, high = np.searchsorted(self.edges[1:], start), np.searchsorted(self.edges, stop)
        counts = np.diff(self.edges[low : high + 1].clip(start, stop))
        origins = self.firsts[low:high] - self.edges[low:high] * self.stride
        return np.repeat(origins, counts) + np.arange(start, stop) * self.stride

    @functools.cached_property
    def listed(self) -> np.ndarray:
        """The array itself, for a series that is in memory anyway. It is quicker to index."""
        listed = np.empty(len(self), np.int32)
        for part in slabs(len(self), 1):
            listed[part] = self[part]
        return listed

    def traced(self, numbers: Array) -> jax.Array:
        """Indexing, inside a program."""
        firsts, edges = jnp.asarray(self.firsts), jnp.asarray(self.edges)
        run = jnp.searchsorted(edges, numbers, side="right", method="scan_unrolled") - 1
        return firsts[run] + (numbers - edges[run]) * self.stride

    def searchsorted(self, rows: np.ndarray) -> np.ndarray:
        """How many starts lie before each row."""
        if not len(self):
            return np.zeros(rows.shape, np.int64)
        run = np.maximum(np.searchsorted(self.firsts, rows) - 1, 0)
        steps = -((self.firsts[run] - rows) // self.stride)
        return np.clip(self.edges[run] + steps, self.edges[run], self.edges[run + 1])

    def within(self, low: np.ndarray, high: np.ndarray) -> Self:
        """Those from low[i] up to high[i], for some ranges that rise and do not overlap."""
        first, stop = self.searchsorted(low), self.searchsorted(np.maximum(low, high))
        # The runs are cut wherever a range begins or ends, and each piece is then in or out.
        cuts = np.sort(np.concatenate([self.edges, first, stop]))
        counts = np.diff(cuts)
        is_in = in_ranges(len(counts), *np.searchsorted(cuts, [first, stop])) & (counts > 0)
        return self.of_runs(self[cuts[:-1][is_in]], counts[is_in], self.stride)


def rows_read(
    starts: Starts | np.ndarray, offsets: Sequence[range], parts: Sequence[slice]
) -> Iterator[np.ndarray]:
    """For each part, a mask of its rows that lie at any of `offsets` from one of the `starts`."""
    reach = max(each[-1] for each in offsets)
    bounds = np.array([(part.start - reach, part.stop) for part in parts]).reshape(-1, 2)
    for part, (first, stop) in zip(parts, starts.searchsorted(bounds).tolist(), strict=True):
        is_read = np.zeros(part.stop - part.start, bool)
        if first < stop:
            is_start = np.zeros(reach + len(is_read), bool)
            is_start[starts[first:stop] - (part.start - reach)] = True
            for each in offsets:
                is_read |= any_ahead(is_start, each)[reach - each[-1] :][: len(is_read)]
        yield is_read


def any_ahead(marked: np.ndarray, offsets: range) -> np.ndarray:
    """Whether any of marked[i], marked[i + step], ... is set, in log(len(offsets)) passes."""
    found, covered = marked.copy(), 1
    while covered < len(offsets):
        more = min(covered, len(offsets) - covered)
        shift = more * offsets.step
        found[:-shift] |= found[shift:]
        covered += more
    return found
