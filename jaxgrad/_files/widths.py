"""Arrays from a file into JAX, which holds no 64-bit numbers unless it is told to."""

import os

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._files.container import NamedArrays
from jaxgrad._types import Array, FilePath

_NEAREST: dict[type, type] = {np.longdouble: float, np.clongdouble: complex}
"""For the types that JAX never holds."""


class Placer:
    """Puts arrays on the device, and notes where that is not all that was saved."""

    def __init__(self) -> None:
        self._rounded: set[str] = set()
        self._too_large: list[str] = []

    def place(self, name: str, values: np.ndarray, like: Array | None = None) -> Array:
        narrow = jax.dtypes.canonicalize_dtype(_NEAREST.get(values.dtype.type, values.dtype))
        if narrow == values.dtype:
            return jax.device_put(values)
        if isinstance(like, np.ndarray | np.generic):
            return values.copy()
        if values.dtype.kind not in "iu":
            self._rounded.add(values.dtype.name)
            return jax.device_put(values.astype(narrow))
        if not np.array_equal(values.astype(narrow), values):
            # A rounded float is still near its value, but a wrapped integer is another number.
            self._too_large.append(name)
            return values.copy()
        return jax.device_put(values)

    def place_all(self, tensors: NamedArrays) -> dict[str, jax.Array]:
        return {name: jax.device_put(self.place(name, values)) for name, values in tensors.items()}

    def warn(self, path: FilePath) -> None:
        shown = repr(os.fspath(path))
        for dtype in sorted(self._rounded):
            checks.warn(f"{shown} holds {dtype}. Enable it in JAX to load it exactly.")
        if self._too_large:
            checks.warn(
                f"{shown} holds integers of more than 32 bits in "
                f"{checks.listing(self._too_large, 5)}, which JAX would wrap around. Enable 64 "
                "bits in JAX to compute with them."
            )
