"""Brings rows to a program, in blocks of one shape, from wherever they are."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._data.fields import Field
from jaxgrad._data.memory import aligned_zeros
from jaxgrad._data.resident import ResidentTable, cast_and_check
from jaxgrad._data.rows import Payload, Rows
from jaxgrad._data.typed_table import TypedTable
from jaxgrad._engine.placement import Placement
from jaxgrad._types import Array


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
            block[count : -(-count // size) * size] = values[-1]
            values = block
        return values.reshape(*self.shape, *rest)


@functools.partial(jax.jit, static_argnames="field")
def _first_bad(block: jax.Array, field: Field) -> jax.Array:
    chunks, size, *rest = block.shape
    return cast_and_check(block.reshape(chunks * size, *rest), field)[1]
