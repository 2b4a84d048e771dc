"""The greedy loop for an accelerator: the distances stay there, and so does each choice.

Memory is fast enough there for a pass over the factors at every pick. One call makes a fixed
number of picks, because a GPU reads a loop's traced count back to the host at every turn.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.progress import Bar
from jaxgrad._data.powers import power_of_two_above
from jaxgrad._data.rows import Rows
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.programs import call_compiled
from jaxgrad._engine.residence import joined
from jaxgrad._engine.threads import run_ahead
from jaxgrad._gradients.stored import Embedded, Embedding
from jaxgrad._selection.rules import GROUP, Clusters, GreedyRule, room_for

_PICKS_PER_CALL = 32
_CALLS_AHEAD = 16
_FEWEST_CLUSTERS = 4096


class _Distances(NamedTuple):
    """The arrays have the shape of the pool: (chunks, rows of a chunk)."""

    distance: jax.Array
    """To the nearest centre. It is 0 for a row that was picked, and for the padding."""
    nearest: jax.Array
    is_free: jax.Array
    centres: jax.Array
    """How many there are."""


class DeviceLoop:
    """A `GreedyLoop` that keeps the whole pool in one set of arrays."""

    def __init__(self, embedding: Embedding, rows: Rows, rule: GreedyRule, bar: Bar) -> None:
        self._embedding, self._rule, self._count = embedding, rule, len(rows)
        room = room_for(embedding, len(rows))
        embedding.require_room(len(rows), room * embedding.block_rows)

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
        for part, group in self._embedding.groups(labeled, self._embedding.group_size(GROUP)):
            count = np.int32(part.stop - part.start)
            state = call_compiled(_add_group, state, self._pool, group, count, out=layout)

        most_clusters = max(_FEWEST_CLUSTERS, power_of_two_above(len(labeled) + len(draws) + 1))
        picker = _Picker(self._rule, most_clusters, placement)

        def calls(state: _Distances) -> Iterator[jax.Array]:
            for start in range(0, len(draws), _PICKS_PER_CALL):
                some = np.resize(draws[start:], _PICKS_PER_CALL)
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
        largest = jnp.where(state.is_free, pool.squared_norms, -1).argmax()
        first_free = state.is_free.argmax()  # For when every row left is a copy of a centre.
        chosen = jnp.where(state.distance.any(), self.rule.choose(clusters, draw), first_free)
        row = jnp.where(state.centres == 0, largest, chosen).astype(jnp.int32)

        distance = pool.squared_distances(pool.take(row[None]))[..., 0]
        is_row = jnp.arange(distance.size, dtype=jnp.int32).reshape(distance.shape) == row
        state = _closer(state, jnp.where(is_row, 0, distance), state.centres)
        return state._replace(is_free=state.is_free & ~is_row, centres=state.centres + 1), row


def _closer(state: _Distances, distance: jax.Array, centre: jax.Array) -> _Distances:
    is_closer = distance < state.distance
    return state._replace(
        distance=jnp.where(is_closer, distance, state.distance),
        nearest=jnp.where(is_closer, centre, state.nearest),
    )
