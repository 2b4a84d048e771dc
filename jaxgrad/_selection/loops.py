"""The two loops that run a greedy rule over a pool. Their picks are the same.

`_HostLoop` suits a CPU, where a pass over the pool's factors is bound by memory and is worth
avoiding. `_DeviceLoop` suits an accelerator, where a wait for the host costs more than a pass.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.progress import Bar
from jaxgrad._base.threads import run_ahead
from jaxgrad._data.indices import power_of_two_above, power_of_two_within
from jaxgrad._data.rows import Rows
from jaxgrad._engine.feed import joined
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.programs import call_compiled
from jaxgrad._gradients.kernel import GROUP_ROWS, Embedded, Embedding, Pool
from jaxgrad._selection.rules import Clusters, GreedyRule

_MOST_KEPT_GUESSES = 256
_MOST_KEPT_POOLS = 4
"""The guesses from earlier passes may together hold this many times the pool's rows."""
_MOST_SPARE_BYTES = 2**27
_CALLS_AHEAD = 16
_FEWEST_CLUSTERS = 4096


class GreedyLoop(Protocol):
    """A pool's gradients, ready for one run of a rule."""

    def pick(self, labeled: Rows, draws: np.ndarray, bar: Bar) -> np.ndarray:
        """The number in the pool of a row for each draw. `labeled` are the first centres.

        With no centre yet, the pick is the largest gradient. Once every row that is left is a
        copy of a centre, the picks are those rows in their order.
        """


def greedy_loop(rule: GreedyRule, embedding: Embedding, rows: Rows, bar: Bar) -> GreedyLoop:
    """Embeds the pool `rows`, for the loop that suits its devices."""
    kind = _DeviceLoop if embedding.placement.limits.picks_per_call else _HostLoop
    return kind(embedding, rows, rule, bar)


def room_for(embedding: Embedding, rows: int) -> int:
    """The blocks to allocate. Some are spare, so that a shrinking pool seldom compiles again."""
    blocks = -(-rows // embedding.block_rows)
    most_spare = _MOST_SPARE_BYTES // (embedding.block_rows * embedding.row_bytes)
    step = max(1, min(power_of_two_within(blocks // 4), most_spare))
    return -(-blocks // step) * step


class _Captured(NamedTuple):
    """The rows that a new centre would take from their present ones, and its distance to each.

    Distances only fall, so no other row can be nearest to it later.
    """

    rows: np.ndarray
    distances: np.ndarray


class _HostLoop:
    """A `GreedyLoop` of compiled passes over the factors, with each choice made in NumPy.

    A pass costs about the same for a few centres as for one. Each pass therefore also measures the
    rows that are likely to be picked soon, and a pick that was foreseen needs no pass.
    """

    def __init__(self, embedding: Embedding, rows: Rows, rule: GreedyRule, bar: Bar) -> None:
        self._embedding, self._rows, self._rule = embedding, rows, rule
        self._pool = Pool(embedding, rows, bar)
        self._distance = np.full(len(rows), np.inf, embedding.dtype)
        self._nearest = np.zeros(len(rows), np.intp)
        self._centres = 0
        self._foreseen: dict[int, _Captured] = {}

    def pick(self, labeled: Rows, draws: np.ndarray, bar: Bar) -> np.ndarray:
        for part, group in self._embedding.groups(labeled, self._embedding.group_size(GROUP_ROWS)):
            self._add_group(group, part.stop - part.start)

        picks: list[int] = []
        for draw in draws:
            if picks:  # Only now, so that the last pick costs no pass.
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
            # Transposed, so that each centre's rows come out together.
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
        index_type = np.min_scalar_type(len(self._rows))  # Many guesses' rows are kept.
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


class _Distances(NamedTuple):
    """The arrays have the shape of the pool: (chunks, rows of a chunk)."""

    distance: jax.Array
    """To the nearest centre. It is 0 for a row that was picked, and for the padding."""
    nearest: jax.Array
    is_free: jax.Array
    centres: jax.Array
    """How many there are."""


class _DeviceLoop:
    """A `GreedyLoop` whose pool, distances and choices all stay on the devices.

    One call makes a fixed number of picks, because a GPU reads a loop's traced count back to the
    host at every turn.
    """

    def __init__(self, embedding: Embedding, rows: Rows, rule: GreedyRule, bar: Bar) -> None:
        self._embedding, self._rule, self._count = embedding, rule, len(rows)
        room = room_for(embedding, len(rows))
        # On a mesh, XLA copies each device's share of the pool into another layout for the picks.
        copies = 1 if embedding.placement.size == 1 else 2
        embedding.require_room(len(rows), copies * room * embedding.block_rows)

        def blocks() -> Iterator[Embedded]:
            for part, block, _ in embedding.blocks(rows):
                bar.advance(part.stop - part.start)
                yield block

        self._pool: Embedded = joined(blocks(), room, embedding.placement.by_rows)

    def pick(self, labeled: Rows, draws: np.ndarray, bar: Bar) -> np.ndarray:
        placement = self._embedding.placement
        by_rows = placement.by_rows
        layout = _Distances(by_rows, by_rows, by_rows, placement.whole)  # type: ignore[arg-type]
        state = call_compiled(_start, self._pool.squared_norms, np.int32(self._count), out=layout)
        for part, group in self._embedding.groups(labeled, self._embedding.group_size(GROUP_ROWS)):
            count = np.int32(part.stop - part.start)
            state = call_compiled(_add_group, state, self._pool, group, count, out=layout)

        # Rounded up, so that later rounds with more labelled rows compile nothing.
        most_clusters = max(_FEWEST_CLUSTERS, power_of_two_above(len(labeled) + len(draws) + 1))
        picker = _Picker(self._rule, most_clusters, placement)
        per_call = placement.limits.picks_per_call

        def calls(state: _Distances) -> Iterator[jax.Array]:
            for start in range(0, len(draws), per_call):
                some = np.resize(draws[start:], per_call)  # The surplus picks are dropped below.
                with jax.enable_x64(True):  # The rules add distances up in float64.
                    out = layout, placement.whole
                    state, picks = call_compiled(picker, state, self._pool, some, out=out)
                yield picks

        picks: list[int] = []
        for queued in run_ahead(calls(state), _CALLS_AHEAD):
            wanted = placement.fetch(queued)[: len(draws) - len(picks)]
            picks += wanted.tolist()
            bar.advance(len(wanted))
        return np.array(picks, np.intp)


def _start(squared_norms: jax.Array, count: jax.Array) -> _Distances:
    is_real = jnp.arange(squared_norms.size).reshape(squared_norms.shape) < count
    distance = jnp.where(is_real, jnp.finfo(squared_norms.dtype).max, 0).astype(squared_norms.dtype)
    # The padding is in no cluster, so a GPU's threads do not queue up to add its zeros to one.
    return _Distances(distance, jnp.where(is_real, 0, -1).astype(jnp.int32), is_real, jnp.int32(0))


def _add_group(state: _Distances, pool: Embedded, group: Embedded, count: jax.Array) -> _Distances:
    """Makes centres of the first `count` rows of `group`."""

    def nearest(chunk: Embedded) -> tuple[jax.Array, jax.Array]:
        distances = chunk.squared_distances(group)
        return distances.min(axis=-1), distances.argmin(axis=-1)

    # A chunk at a time, because all the distances at once could be larger than the pool.
    distance, index = jax.lax.map(nearest, pool)
    # A short group repeats its rows, and a copy stands for the centre that it repeats.
    state = _closer(state, distance, state.centres + (index % count).astype(jnp.int32))
    return state._replace(centres=state.centres + count)


@dataclasses.dataclass(frozen=True)
class _Picker:
    """Makes one pick for each draw. Equal pickers share a program."""

    rule: GreedyRule
    most_clusters: int
    placement: Placement

    def __call__(
        self, state: _Distances, pool: Embedded, draws: jax.Array
    ) -> tuple[_Distances, jax.Array]:
        return jax.lax.scan(functools.partial(self._pick, pool), state, draws)

    def _pick(
        self, pool: Embedded, state: _Distances, draw: jax.Array
    ) -> tuple[_Distances, jax.Array]:
        # Every device takes all the distances, since a running sum across devices is very slow.
        distance, nearest = self.placement.unsplit((state.distance, state.nearest))
        clusters = Clusters(distance.ravel(), nearest.ravel(), self.most_clusters)
        # The three cases of `GreedyLoop.pick` are all worked out, and `where` takes one.
        largest = jnp.where(state.is_free, pool.squared_norms, -1).argmax()
        first_free = state.is_free.argmax()  # For when every row left is a copy of a centre.
        chosen = jnp.where(state.distance.any(), self.rule.choose(clusters, draw), first_free)
        row = jnp.where(state.centres == 0, largest, chosen).astype(jnp.int32)

        distance = pool.squared_distances(pool.take(row[None]))[..., 0]
        is_row = jnp.arange(distance.size, dtype=jnp.int32).reshape(distance.shape) == row
        # Rounding may leave the row's distance to itself a little above 0.
        state = _closer(state, jnp.where(is_row, 0, distance), state.centres)
        return state._replace(is_free=state.is_free & ~is_row, centres=state.centres + 1), row


def _closer(state: _Distances, distance: jax.Array, centre: jax.Array) -> _Distances:
    is_closer = distance < state.distance
    return state._replace(
        distance=jnp.where(is_closer, distance, state.distance),
        nearest=jnp.where(is_closer, centre, state.nearest),
    )
