"""Data that is on an accelerator, and stays there.

This file says only whether a user's array is such data. Where programs run is for the placement,
which reads the same `HOST_PLATFORMS`.
"""

import contextlib
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxgrad._base.types import ArrayData, External
from jaxgrad._data.columns import library_of
from jaxgrad._data.fields import Field, any_in_row
from jaxgrad._data.indices import power_of_two_above
from jaxgrad._data.tables import Table, as_table

HOST_PLATFORMS = {"cpu"}
"""Devices whose memory is the host's. NumPy reads their arrays in place, and faster than XLA."""
_ALIGNMENT = 256
"""XLA on a GPU refuses a buffer that is not aligned, and only when a program runs."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResidentTable(Table):
    """A table whose rows are gathered, cast and checked on their device.

    The programs that do so are apart from the model's. They take a moment to compile for each
    new length, and in return the model's program never depends on the number of rows.
    """

    length: int
    """The rows in use. `values` may have room for more."""

    def __len__(self) -> int:
        return self.length

    def take(self, positions: np.ndarray | slice) -> np.ndarray:
        """Copies rows to the host, for an error's message, a digest or statistics in float64."""
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(len(self)))
        # Rounded up to a power of two, so that few programs serve every count.
        padded = np.resize(positions, power_of_two_above(len(positions)))
        with self._own_width():
            rows = np.asarray(_take(self.values, padded.astype(np.int32)))[: len(positions)]
        if rows.dtype.kind not in "iufb":  # Such as bfloat16, which is no type of NumPy's own.
            return rows.astype(np.float32)
        return rows

    def gather(
        self, index: jax.Array, field: Field, *, check: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """`cast_and_check` of the rows at `index`, which may have several axes."""
        with self._own_width():
            return _gather(self.values, index, field, check)

    def gather_range(
        self, part: slice, shape: tuple[int, ...], field: Field, *, check: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """`gather` of a range of rows, filled up to `shape` with its last. No index is sent."""
        bounds = np.array([part.start, part.stop], np.int32)
        with self._own_width():
            return _gather_range(self.values, bounds, shape, field, check)

    def _own_width(self) -> contextlib.AbstractContextManager[None]:
        """JAX would narrow a torch tensor of 64 bits before it could be checked."""
        if self.values.dtype.itemsize == 8:
            return jax.enable_x64(True)
        return contextlib.nullcontext()


def as_table_in_place(name: str, data: ArrayData) -> Table:
    """`as_table`, except that an array or tensor on an accelerator is left there."""
    array = shared_with_jax(data) if library_of(data) == "torch" else data
    if not (isinstance(array, jax.Array) and is_resident(array)):
        return as_table(name, data)
    sharding = array.sharding
    if isinstance(sharding, NamedSharding) and is_explicit(array):
        # Indexing raises along explicit axes. The same layout on automatic ones moves no data.
        mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        array = jax.device_put(array, NamedSharding(mesh, sharding.spec))
    return ResidentTable(name, array, length=len(array))


def is_explicit(array: jax.Array) -> bool:
    """Whether it was made under a mesh with explicit axes, which is then part of its type."""
    return isinstance(array.sharding, NamedSharding) and bool(array.sharding.mesh.explicit_axes)


def cast_and_check(raw: jax.Array, field: Field) -> tuple[jax.Array, jax.Array]:
    """Rows in the form of `field`, and the number of the first bad one, or -1.

    The tests are those of `TypedTable.read`, which is given that row to say what is wrong with it.
    """
    values = raw.astype(field.dtype)
    is_bad = jnp.isinf(values) if field.allows_nan else ~jnp.isfinite(values)
    if field.dtype.kind in "iu":
        # The cast back alone would miss an unsigned number that has wrapped around.
        is_bad |= (values.astype(raw.dtype) != raw) | ((values < 0) != (raw < 0))
    is_bad = any_in_row(is_bad)
    if field.constraint is not None:
        # A constraint's bounds may not fit in a narrow type.
        is_wide_enough = field.dtype.kind in "iu" and raw.dtype.itemsize >= 4
        wide = raw if is_wide_enough else raw.astype("float32")
        is_bad |= any_in_row(field.constraint.violations(wide))
    first = jnp.where(is_bad.any(), is_bad.argmax(), -1)
    if field.dtype.kind == "f" and (raw.dtype.kind in "iu" or field.holds_ids):
        # A rounded whole number earns only a warning, so it must not hide a bad row.
        is_rounded = any_in_row((values.astype(raw.dtype) != raw) & (raw % 1 == 0))
        first = jnp.where((first < 0) & is_rounded.any(), is_rounded.argmax(), first)
    return field.conform(values), first.astype(jnp.int32)


def is_resident(array: jax.Array) -> bool:
    """What is not, goes the host's way, which also has the errors for unusable data."""
    if isinstance(array, jax.core.Tracer) or array.ndim == 0 or array.size == 0:
        return False
    is_real = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))
    platforms = {device.platform for device in array.devices()}
    is_in_reach = array.is_fully_addressable and array.sharding.memory_kind in (None, "device")
    return is_real and is_in_reach and not platforms <= HOST_PLATFORMS


def shared_with_jax(tensor: External) -> jax.Array | None:
    """A tensor's own memory as a JAX array, or None if JAX cannot reach it."""
    if not hasattr(tensor, "detach") or tensor.device.type in HOST_PLATFORMS:
        return None
    try:
        dense = tensor.detach().resolve_neg().contiguous()
        if dense.data_ptr() % _ALIGNMENT:  # A slice can start anywhere.
            dense = dense.clone()
        with jax.enable_x64(True):  # Or a tensor of 64 bits would be narrowed, in a copy.
            return jax.dlpack.from_dlpack(dense)
    except (RuntimeError, BufferError, TypeError, ValueError):  # The host then takes a copy.
        return None


@jax.jit
def _take(values: jax.Array, index: jax.Array) -> jax.Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnames=("field", "check"))
def _gather(
    values: jax.Array, index: jax.Array, field: Field, check: bool
) -> tuple[jax.Array, jax.Array | None]:
    rows, first_bad = cast_and_check(_take(values, index.reshape(-1)), field)
    return rows.reshape(*index.shape, *field.shape), first_bad if check else None


@functools.partial(jax.jit, static_argnames=("shape", "field", "check"))
def _gather_range(
    values: jax.Array, bounds: jax.Array, shape: tuple[int, ...], field: Field, check: bool
) -> tuple[jax.Array, jax.Array | None]:
    start, stop = bounds
    offsets = jnp.minimum(jnp.arange(math.prod(shape), dtype=jnp.int32), stop - 1 - start)
    return _gather(values, (start + offsets).reshape(shape), field, check)
