"""Brings rows to a program, in blocks of one shape, from wherever they are.

A `Feed` makes the blocks. Training reads its rows again and again, so it first checks them all,
and has a `Residence` copy them to the accelerator once.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxgrad._base.cache import Cache
from jaxgrad._base.machine import aligned_zeros
from jaxgrad._base.threads import ordered_map
from jaxgrad._base.types import Array, PyTree
from jaxgrad._data.fields import Field
from jaxgrad._data.indices import power_of_two_above, slabs, spans
from jaxgrad._data.resident import ResidentTable, cast_and_check
from jaxgrad._data.rows import Payload, Rows
from jaxgrad._data.tables import TypedTable
from jaxgrad._engine.keys import raw_bytes
from jaxgrad._engine.placement import Placement


class FedBlock(NamedTuple):
    payload: Payload
    first_bad: tuple[jax.Array | None, ...]
    """For each table that a device has checked, the number of its first bad row here, or -1."""


@dataclasses.dataclass(frozen=True)
class Feed:
    """Makes blocks of shape (chunks, rows of a chunk, ...) and never waits for a device.

    Rows on the host are read there and sent. Resident rows are gathered on their device, and
    only their indices are sent. A program cannot tell the two apart, so their results are equal.
    """

    rows: Rows
    shape: tuple[int, int]
    placement: Placement

    @property
    def streams(self) -> bool:
        """Whether the host has any reading to do."""
        return not all(isinstance(each.table, ResidentTable) for each in self.rows.tables)

    def span(self, part: slice, *, check: bool = True) -> FedBlock:
        """The rows numbered `part`, with copies of the last one to fill its chunk.

        The host raises at once for a bad row. What a device finds is for `require_good`.
        """
        positions = self.rows.slice_or_positions(part)
        arrays, first_bad = zip(
            *(self._read(typed, positions, check) for typed in self.rows.tables), strict=True
        )
        return FedBlock(self.placement.scatter(arrays), first_bad)

    def require_good(self, part: slice, first_bad: tuple[Array | None, ...]) -> None:
        """Raises for the row that a device found bad in `span(part)`, as the host would have."""
        for typed, number in zip(self.rows.tables, first_bad, strict=True):
            # A number past the end is that of the padding, which no program reads.
            if number is not None and 0 <= number < part.stop - part.start:
                typed.read(self.rows.positions(np.array([part.start + int(number)])))

    def batches(self, at: np.ndarray) -> Payload:
        """The rows numbered `at`, which has a row for each step. Arrays were checked before."""
        positions, index = self.rows.positions(at), None
        arrays: list[Array] = []
        for typed in self.rows.tables:
            if isinstance(typed.table, ResidentTable):
                if index is None:  # One copy serves x and y.
                    index = jax.device_put(self.padded(positions.astype(np.int32)))
                arrays.append(typed.table.gather(index, typed.field, check=False)[0])
            else:
                # Only a lazy table's rows were left out by `check_every_row`.
                values = typed.read(positions.reshape(-1), check=typed.table.is_lazy)
                arrays.append(self.padded(values.reshape(*at.shape, *typed.field.shape)))
        return self.placement.scatter(tuple(arrays))

    def padded(self, array: np.ndarray) -> np.ndarray:
        """An array of shape (steps, rows, ...), filled up with zeros to the shape of a block."""
        steps, rows, *rest = array.shape
        if (steps, rows) == self.shape:
            return array
        block = aligned_zeros((*self.shape, *rest), array.dtype)
        block[:steps, :rows] = array
        return block

    def _read(
        self, typed: TypedTable, positions: np.ndarray | slice, check: bool
    ) -> tuple[Array, jax.Array | None]:
        table, field = typed
        if isinstance(table, ResidentTable):
            if isinstance(positions, slice):
                return table.gather_range(positions, self.shape, field, check=check)
            index = self._filled(positions.astype(np.int32))
            return table.gather(jax.device_put(index), field, check=check)

        # An accelerator checks a block far faster than the host, which then only sends it.
        is_plain = table.values.dtype == field.dtype and not table.is_lazy
        on_device = check and self.placement.keeps_rows and is_plain
        values = typed.read(positions, check=check and not on_device)
        if not on_device:
            return self._filled(values), None
        block = self.placement.scatter(self._filled(values))
        return block, _first_bad(block, field)

    def _filled(self, values: np.ndarray) -> np.ndarray:
        """Rows as a block. The last one is repeated to the end of its chunk, and zeros follow."""
        count, *rest = values.shape
        size = self.shape[1]
        if count < math.prod(self.shape):
            block = aligned_zeros((math.prod(self.shape), *rest), values.dtype)
            block[:count] = values
            # The model runs on the whole of the last chunk, and zeros may be no valid input.
            block[count : -(-count // size) * size] = values[-1]
            values = block
        return values.reshape(*self.shape, *rest)


@functools.partial(jax.jit, static_argnames="field")
def _first_bad(block: jax.Array, field: Field) -> jax.Array:
    chunks, size, *rest = block.shape
    return cast_and_check(block.reshape(chunks * size, *rest), field)[1]


# Rows that are read again and again, as in training: checked once, and placed once.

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
        # `Feed.batches` checks a lazy table's rows as it reads them.
        if typed.table.is_lazy or typed.table.is_checked:
            continue
        if isinstance(typed.table, ResidentTable):
            feed = _pages(rows, typed, _FEWEST_PAGES * _page_rows(typed))
            parts = spans(len(rows), math.prod(feed.shape))
            # Every check is queued before the one wait.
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
        moving = list(rows.tables)
        if is_whole:  # A resident table is then used as it is. A subset is always copied.
            moving = [each for each in moving if not isinstance(each.table, ResidentTable)]
        needed = sum(_room(rows, each) * _page_rows(each) * each.row_bytes for each in moving)
        free = placement.free_bytes() / placement.size
        if needed > _SHARE_OF_FREE_MEMORY * free or math.isinf(free):  # Streaming always fits.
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
                # A JAX array cannot be edited, and a streamed table is never placed.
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
        if number == 0:
            whole = _extended(block, room, sharding)
        else:
            whole = _write(whole, block, number)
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
