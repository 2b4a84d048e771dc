"""Some of a model's outputs as one array with a row for each example, which is all the engine sees.

Kernels, curvatures and cotangents are then of one flat prediction, whatever the model returns. A
loss of the user's gets the outputs back in their places. XLA takes the joins and cuts out again.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import External
from jaxgrad._data.fields import Field
from jaxgrad._models.outputs import Form, Output, Place, Unread, apart, together

_EXACT = 2**24
"""float32 holds every integer up to this."""


@dataclasses.dataclass(frozen=True)
class Packing:
    outputs: tuple[Output, ...]
    form: Form = dataclasses.field(default=None, compare=False)
    """What they are handed over in. None for one array by itself."""

    @property
    def field(self) -> Field:
        dtypes = [_dtype_of(each) for each in self.outputs]
        if len(dtypes) == 1:
            return Field(self.outputs[0].shape, dtypes[0])
        size = sum(math.prod(each.shape) for each in self.outputs)
        return Field((size,), jnp.dtype(jnp.result_type(np.float32, *dtypes)))

    @property
    def is_bare(self) -> bool:
        """Whether the model returns a batch of predictions, and nothing around it."""
        return self.outputs[0].place == Place() and not self.lacks_rows

    @property
    def lacks_rows(self) -> bool:
        """Whether an output is one of the whole batch, so that a row's own takes a batch of one."""
        return any(each.axis is None for each in self.outputs)

    def by_rows(self, returned: object, rows: int) -> list[jax.Array]:
        """The outputs, rows first. One of the whole batch is repeated for each row."""
        _, arrays = apart(returned)
        result = []
        for each in self.outputs:
            # A module's stand-in gives a single output by itself.
            array = arrays.get(each.place, arrays.get(Place()))
            if array is None:
                raise ValueError(f"The model returns {each.place} in one mode, and not the other.")
            if each.axis is None:
                array = jnp.broadcast_to(array, (rows, *each.shape))
            elif rows > 1:  # For one row there is nothing to move, and a squeeze may have taken it.
                array = jnp.moveaxis(array, each.axis, 0)
            result.append(jnp.reshape(array, (rows, *each.shape)))
        return result

    def joined(self, arrays: Sequence[jax.Array]) -> jax.Array:
        if len(arrays) == 1:
            return arrays[0]

        def flat(array: jax.Array) -> jax.Array:
            values = array.astype(self.field.dtype).reshape(len(array), -1)
            is_rounded = jnp.issubdtype(array.dtype, jnp.integer) and values.dtype == np.float32
            return jnp.where(jnp.abs(values) >= _EXACT, np.nan, values) if is_rounded else values

        return jnp.concatenate(list(map(flat, arrays)), axis=1)

    def cut(self, joined: External) -> list[External]:
        """The inverse of `joined` but for the dtypes, on a row or a batch, in JAX or in torch."""
        if len(self.outputs) == 1:
            return [joined]
        ends = [0, *itertools.accumulate(math.prod(each.shape) for each in self.outputs)]
        return [
            joined[..., start:stop].reshape((*joined.shape[:-1], *each.shape))
            for each, (start, stop) in zip(self.outputs, itertools.pairwise(ends), strict=True)
        ]

    def in_places(self, arrays: Sequence[External], rows: int) -> External:
        if self.form is None:
            return arrays[0]
        known = {each.place: array for each, array in zip(self.outputs, arrays, strict=True)}
        unused = "which it did not use when it was tried. It must do the same for every batch"
        return together(
            self.form, lambda place: known.get(place, Unread(f"{place}, {unused}")), rows
        )

    def for_jax(self, loss: External) -> External:
        """A function of one example, as one of its joined outputs."""

        def of_joined(joined: jax.Array, target: jax.Array) -> jax.Array:
            pairs = zip(self.outputs, self.cut(joined), strict=True)
            arrays = [array.astype(_dtype_of(each)) for each, array in pairs]
            return loss(self.in_places(arrays, rows=1), target)

        return loss if self.form is None else of_joined

    def on_host(self, joined: np.ndarray, *, is_mean: bool = False) -> External:
        """Results as users get them. Each has its rows on the axis where the model has them."""
        if self.form is None:
            return joined
        arrays = []
        for each, array in zip(self.outputs, self.cut(joined), strict=True):
            dtype = array.dtype if is_mean else _dtype_of(each)
            if dtype.kind in "iu" and np.isnan(array).any():
                raise ValueError(
                    f"{each.place} has integers beyond {_EXACT:,}, or comes from an index out of "
                    "range. Beside other outputs, larger ones need jax_enable_x64."
                )
            is_one_each = array.ndim == len(each.shape) + 1  # Samples stay next to their row.
            array = np.moveaxis(array, 0, each.axis or 0) if is_one_each else array
            arrays.append(np.array(array, dtype, order="C"))
        return self.in_places(arrays, len(joined))


def _dtype_of(output: Output) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(output.dtype))
