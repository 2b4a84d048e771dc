"""The stored arrays of some windows, and how a batch is cut from them.

Each table is stored series after series, so a window is only the number of its first stored row.
Data in memory lie on the device, and a program cuts its batches. Those of a memmap are cut by the
host, with the same code.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxgrad._base.machine import aligned_zeros
from jaxgrad._base.types import Batch, ModelInput, Shape
from jaxgrad._data.fields import Field, codes_below
from jaxgrad._data.indices import power_of_two_above, slabs
from jaxgrad._data.questions import Categories
from jaxgrad._windows import filling
from jaxgrad._windows.codes import CodedColumn, code_table
from jaxgrad._windows.layout import Labels
from jaxgrad._windows.lazy import (
    HostArray,
    LazyArray,
    StoredArray,
    index_dtype,
    on_host,
    windows_in,
)

_SMALLEST_CAPACITY = 4096


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The shape of a window. Offsets count from its first row."""

    length: int
    horizon: int
    gap: int
    dilation: int

    @property
    def input_offsets(self) -> range:
        return range(0, (self.length - 1) * self.dilation + 1, self.dilation)

    @property
    def target_offsets(self) -> range:
        last = self.input_offsets[-1]
        if self.horizon == 0:
            return range(last, last + 1)
        return range(last + 1 + self.gap, last + 1 + self.gap + self.horizon)

    def offsets(self, role: str) -> range:
        """The rows that a window reads of an input or of "targets". Any will do for "static"."""
        if role == "static":
            return range(1)
        return self.input_offsets if role in ("past", "observed") else self.target_offsets

    @property
    def target_steps(self) -> Shape:
        """The axis of steps in a window's targets. A label has none."""
        return (self.horizon,) if self.horizon else ()

    @property
    def span(self) -> int:
        """The rows that one window and its targets need."""
        return self.target_offsets[-1] + 1

    def padding(self, min_length: int | None) -> int:
        """The rows by which a window may reach back before its series' first."""
        return (self.length - (min_length or self.length)) * self.dilation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WindowSource:
    """Its shapes do not tell how many windows there are."""

    series: StoredArray
    targets: StoredArray
    geometry: Geometry = dataclasses.field(metadata={"static": True})
    future: StoredArray | None = None
    static: StoredArray | None = None
    """A row for each series."""
    edges: StoredArray | None = None
    """The first row of each series, by which a window finds its row of `static`."""
    observed: StoredArray | None = None
    """A mark for each value of `series`: see `filling`."""
    coded: dict[str, CodedColumn] = dataclasses.field(default_factory=dict)
    """The columns of categories. If one is the label, `targets` holds its places."""

    @property
    def is_streamed(self) -> bool:
        """Whether it reads a memmap. No program can then be given it."""
        return any(isinstance(each, LazyArray) for each in (self.series, self.targets, self.future))

    @property
    def label(self) -> str | None:
        return next((name for name, each in self.coded.items() if "targets" in each.roles), None)

    @property
    def coded_inputs(self) -> dict[str, list[range]]:
        """For each category in `x`, the rows that a window reads, in the order of its steps."""
        offsets = {
            name: [self.geometry.offsets(role) for role in each.roles if role != "targets"]
            for name, each in self.coded.items()
        }
        return {name: each for name, each in offsets.items() if each}

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """One window's "past", and its "observed", "future", "static" and categories."""
        shapes = {"past": (self.geometry.length, *self.series.shape[1:])}
        if self.observed is not None:
            shapes["observed"] = shapes["past"]
        if self.future is not None:
            shapes["future"] = (*self.geometry.target_steps, *self.future.shape[1:])
        if self.static is not None:
            shapes["static"] = self.static.shape[1:]
        for name, offsets in self.coded_inputs.items():
            roles, limit = self.coded[name].roles, len(self.coded[name].codes)
            has_steps = "past" in roles or ("future" in roles and self.geometry.horizon)
            shapes[name] = codes_below(limit, (sum(map(len, offsets)),) if has_steps else ())
        return shapes

    @property
    def target_shape(self) -> Shape:
        return (*self.geometry.target_steps, *self.targets.shape[1:])

    def field(self, name: str) -> Field:
        """One window's `entry`."""
        dtype = self.array(name).dtype
        if name == "targets":
            return Field(self.target_shape, dtype if self.label is None else np.dtype(np.int32))
        shape = tuple(self.input_shapes[name])
        return Field(shape, np.dtype(bool) if name == "observed" else dtype)

    def array(self, name: str) -> StoredArray:
        """What is stored of one of the inputs, or of "targets"."""
        if name in self.coded_inputs:
            return self.coded[name].places
        return self.series if name == "past" else getattr(self, name)

    def has(self, role: str) -> bool:
        """Whether any column, of numbers or of categories, is "future" or "static"."""
        return getattr(self, role) is not None or any(role in c.roles for c in self.coded.values())

    def is_real(self, rows: np.ndarray) -> np.ndarray:
        """Which values of `series` in these stored rows were given, and not filled in."""
        return on_host(self.array("observed"))[rows] == filling.REAL

    def as_read(self, name: str, stored: Batch) -> Batch:
        """Some values of `array(name)` as a model gets them: for categories, their codes."""
        xp = stored.__array_namespace__()
        if name == "targets" and self.label is not None:
            places = xp.nan_to_num(stored).astype(np.int32)
            return xp.asarray(self.coded[self.label].codes)[places]
        return xp.asarray(self.coded[name].codes)[stored] if name in self.coded_inputs else stored

    def entry(self, name: str, starts: Batch) -> Batch:
        """One of the inputs, or "targets", of the windows that start at these stored rows.

        Starts in NumPy give NumPy, with nothing compiled.
        """
        xp, array, offsets = starts.__array_namespace__(), self.array(name), self.geometry.offsets
        if name == "static":
            # Unrolled, so that the search puts no loop into a program.
            options = {} if xp is np else {"method": "scan_unrolled"}
            after = xp.searchsorted(xp.asarray(self.edges), starts, side="right", **options)
            return xp.asarray(array)[after - 1]
        parts = [_cut(array, starts, each) for each in self.coded_inputs.get(name, [offsets(name)])]
        values = parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=1)
        if name == "observed":
            return values == filling.REAL
        if name == "past" and self.observed is not None:
            return filling.without_unseen(values, _cut(self.observed, starts, offsets(name)[-1:]))
        return self.as_read(name, values).reshape(len(starts), *self.field(name).shape)

    def inputs(self, starts: Batch) -> Batch | dict[str, Batch]:
        x = {name: self.entry(name, starts) for name in self.input_shapes}
        return x if len(x) > 1 else x["past"]

    def gather(self, starts: jax.Array) -> tuple[ModelInput, jax.Array]:
        return self.inputs(starts), self.entry("targets", starts)

    def placed(self) -> Self:
        """On the device, unless it is streamed. A series that is its own target is sent once."""
        if self.is_streamed:
            return self
        sent = jax.device_put({id(leaf): leaf for leaf in jax.tree.leaves(self)})
        return jax.tree.map(lambda leaf: sent[id(leaf)], self)

    def with_codes(self, labels: Labels, known: Categories) -> Self:
        """These values have the codes 1, 2 and so on, and all others 0."""
        coded = {
            name: dataclasses.replace(column, codes=code_table(labels.values[name], known[name]))
            for name, column in self.coded.items()
        }
        return dataclasses.replace(self, coded=coded) if coded else self


def _cut(array: StoredArray, starts: Batch, offsets: range) -> Batch:
    if isinstance(starts, np.ndarray):
        return windows_in(array, starts, offsets)

    # One contiguous copy a window is many times faster than indexing row by row.
    def window(start: jax.Array) -> jax.Array:
        size = offsets[-1] - offsets[0] + 1
        rows = jax.lax.dynamic_slice_in_dim(jnp.asarray(array), start + offsets[0], size)
        return jax.lax.slice_in_dim(rows, 0, size, offsets.step)

    return jax.vmap(window)(starts)


def room_for(length: int, row_shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros for `length` rows, rounded up to a power of two so that programs are shared."""
    capacity = max(_SMALLEST_CAPACITY, power_of_two_above(length))
    return aligned_zeros((capacity, *row_shape), dtype)


def written_out(array: HostArray) -> np.ndarray:
    """A copy in memory, with spare rows at its end."""
    total, *row_shape = array.shape
    copy = room_for(total, tuple(row_shape), array.dtype)
    for part in slabs(total, copy[0].size):
        copy[part] = array[part]
    return copy


def searchable(edges: np.ndarray) -> np.ndarray:
    """`WindowSource.edges`. The spare entries must sort after every start."""
    room = room_for(len(edges), (), index_dtype(edges[-1]))
    room[:] = np.iinfo(room.dtype).max
    room[: len(edges) - 1] = edges[:-1]
    return room
