"""Refusals for want of memory, and arrays that cost only what is written to them."""

import math

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxgrad._data.machine import free_bytes
from jaxgrad._types import PyTree, Shape

_ALIGNMENT = 64


def aligned_zeros(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Zeros that JAX adopts on the CPU without a copy. Pages never written take no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def nbytes(tree: PyTree) -> int:
    """The size of a pytree of arrays, or of their shapes and dtypes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require_room(needed: int, what: str, way_out: str, *, free: float | None = None) -> None:
    """Refuses work that would exhaust memory, before it starts."""
    if free is None:
        if needed < 2**26:  # Not worth asking the system.
            return
        free = free_bytes()
    if needed > 0.9 * free:
        raise ValueError(
            f"{what} would take {_size(needed)}, but {_size(free)} of memory is free. {way_out}"
        )


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
