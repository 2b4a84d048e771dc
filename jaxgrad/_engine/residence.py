"""Rows that are read again and again, as in training: checked once, and placed once."""

import functools
import math
import zlib
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxgrad._base.cache import Cache
from jaxgrad._data.indices import spans
from jaxgrad._data.powers import power_of_two_above
from jaxgrad._data.resident import ResidentTable
from jaxgrad._data.rows import Rows
from jaxgrad._data.series import slabs
from jaxgrad._data.typed_table import TypedTable
from jaxgrad._engine.feed import Feed
from jaxgrad._engine.fingerprint import raw_bytes
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.threads import ordered_map
from jaxgrad._types import Array, PyTree

_PAGE_BYTES = 2**22
"""Rows are copied to a device in pages of about this size, so that no copy is large."""
_MOST_PAGE_ROWS = 2**16
_FEWEST_PAGES = 16
"""All small tables get the same room, and so share the programs that gather from them."""
_SHARE_OF_FREE_MEMORY = 0.4
"""The rest is left for the model, and for a second run beside this one."""


def check_every_row(rows: Rows) -> None:
    """Raises for the first bad row of each table in turn. Each is checked where it is."""
    for typed in rows.tables:
        if typed.table.is_lazy:
            continue
        if isinstance(typed.table, ResidentTable):
            feed = _pages(rows, typed, _FEWEST_PAGES * _page_rows(typed))
            parts = spans(len(rows), math.prod(feed.shape))
            found = feed.placement.fetch([feed.span(part).first_bad for part in parts])
            for part, first_bad in zip(parts, found, strict=True):
                feed.require_good(part, first_bad)
        else:
            for part in slabs(len(rows), typed.table.row_size):
                typed.read(rows.slice_or_positions(part))


class Residence:
    """Places checked rows on the device. Runs that share one place a whole table only once."""

    def __init__(self) -> None:
        self._copies = Cache(4)  # x and y, for training and for validation.

    def place(self, rows: Rows, placement: Placement) -> Rows:
        """The same rows in the same order, resident if they fit. Positions then count anew."""
        if not placement.keeps_rows or any(each.table.is_streamed for each in rows.tables):
            return rows
        is_whole = rows.subset is None
        moving = [
            each for each in rows.tables if not (is_whole and isinstance(each.table, ResidentTable))
        ]
        needed = sum(_room(rows, each) * _page_rows(each) * each.row_bytes for each in moving)
        if needed > _SHARE_OF_FREE_MEMORY * placement.free_bytes() / placement.size:
            return rows

        def resident(typed: TypedTable) -> TypedTable:
            if not is_whole:
                return _copy(rows, typed)
            if isinstance(typed.table, ResidentTable):
                return typed
            # The entry holds the host's array too, so that no other can take its id.
            key = id(typed.table.values), typed.field
            return self._copies.get(key, lambda: (_copy(rows, typed), typed))[0]

        return rows.with_tables([resident(each) for each in rows.tables])


class EditWatch:
    """Tells whether the caller has since edited, in place, arrays that may have been placed."""

    def __init__(self, watched: Sequence[Rows]) -> None:
        self._watched = watched
        self._checksum = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._checksum

    def _read(self) -> int:
        checksum = 0
        for rows in self._watched:
            for table, _ in rows.tables:
                values = table.values
                if not isinstance(values, np.ndarray) or table.is_streamed:
                    continue
                for part in slabs(len(rows), table.row_size):
                    slab = table.take(rows.slice_or_positions(part))
                    checksum = zlib.crc32(raw_bytes(slab), checksum)
        return checksum


def joined(blocks: Iterable[PyTree], room: int, sharding: Sharding | None = None) -> PyTree:
    """Blocks of one shape along their first axis, in arrays with room for `room` of them.

    Each is written in place as it comes, so the blocks need never be in memory together.
    """
    whole = None
    for number, block in enumerate(blocks):
        whole = _extended(block, room, sharding) if number == 0 else _write(whole, block, number)
    return whole


def _copy(rows: Rows, typed: TypedTable) -> TypedTable:
    feed = _pages(rows, typed, _page_rows(typed))

    def page(part: slice) -> Array:
        return feed.span(part, check=False).payload[0]

    parts = spans(len(rows), math.prod(feed.shape))
    pages = ordered_map(page, parts, feed.placement.workers)
    values = joined(map(_as_rows, pages), _room(rows, typed))
    return TypedTable(ResidentTable(typed.table.name, values, length=len(rows)), typed.field)


def _pages(rows: Rows, typed: TypedTable, page_rows: int) -> Feed:
    """A feed of one table to the default device."""
    alone = rows.with_tables([typed], keep_positions=True)
    return Feed(alone, (1, page_rows), Placement())


def _page_rows(typed: TypedTable) -> int:
    return min(max(_PAGE_BYTES // max(typed.row_bytes, 1), 1), _MOST_PAGE_ROWS)


def _room(rows: Rows, typed: TypedTable) -> int:
    """The pages to allocate: a power of two, so that few sizes occur."""
    pages = -(-len(rows) // _page_rows(typed))
    return max(_FEWEST_PAGES, power_of_two_above(pages))


@jax.jit
def _as_rows(page: jax.Array) -> jax.Array:
    return page[0]


@functools.partial(jax.jit, static_argnames=("room", "sharding"))
def _extended(block: PyTree, room: int, sharding: Sharding | None) -> PyTree:
    def extend(part: jax.Array) -> jax.Array:
        whole = jnp.pad(part, [(0, (room - 1) * len(part))] + [(0, 0)] * (part.ndim - 1))
        return whole if sharding is None else jax.lax.with_sharding_constraint(whole, sharding)

    return jax.tree.map(extend, block)


@functools.partial(jax.jit, donate_argnums=0)
def _write(whole: PyTree, block: PyTree, number: jax.Array) -> PyTree:
    def write(array: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, part, number * len(part), 0)

    return jax.tree.map(write, whole, block)
