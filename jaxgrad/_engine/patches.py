"""A convolution as a product of matrices: the patches of its image, times its filter.

A kernel's gradient is itself a convolution, of the layer's input with its errors. There the errors
are the filter, the input's channels are the batch, the batch is summed over as if it were
channels, and the places of the result are those of the kernel.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxgrad._engine.jaxprs import shape_of

_MOST_ENTRIES = 2**26


def patches(eqn: core.JaxprEqn, image: jax.Array) -> jax.Array:
    """What each entry of the filter meets in `image`, at each place of the result.

    `image` has shape (summed, *sides, batch), which for a kernel's gradient is channels last. The
    patches have shape (summed, *the filter's sides, *the result's sides, batch).
    """
    params, (entries, places) = eqn.params, sides_of(eqn)
    image = padded(eqn, image)

    # A gather of whole pixels at constant places is several times as quick as slices.
    grid, sides = np.indices(entries + places, sparse=True), len(places)
    along = [
        grid[side] * params["rhs_dilation"][side] + grid[sides + side] * stride
        for side, stride in enumerate(params["window_strides"])
    ]
    at = np.ravel_multi_index(tuple(along), image.shape[1:-1]).astype(np.int32)
    numbers = lax.GatherDimensionNumbers((0, 2), collapsed_slice_dims=(1,), start_index_map=(1,))
    sizes = len(image), 1, image.shape[-1]
    pixels = lax.collapse(image, 1, -1)
    windows = lax.gather(pixels, at.reshape(-1, 1), numbers, sizes, mode="promise_in_bounds")
    return windows.reshape(len(image), *at.shape, -1)


def sides_of(eqn: core.JaxprEqn) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the filter, and those of the result."""
    _, filter_axes, result_axes = eqn.params["dimension_numbers"]
    return (
        tuple(shape_of(eqn.invars[1])[axis] for axis in filter_axes[2:]),
        tuple(shape_of(eqn.outvars[0])[axis] for axis in result_axes[2:]),
    )


def patches_fit(eqn: core.JaxprEqn) -> bool:
    """Whether one image's patches may be made. They repeat it for each place of the kernel."""
    entries, places = sides_of(eqn)
    batch = shape_of(eqn.invars[0])[eqn.params["dimension_numbers"].lhs_spec[0]]
    return math.prod(entries + places) * batch <= _MOST_ENTRIES


def padded(eqn: core.JaxprEqn, image: jax.Array) -> jax.Array:
    """With the zeros that the convolution puts around and between the pixels of its middle axes."""
    gaps = zip(eqn.params["padding"], eqn.params["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in gaps), (0, 0, 0)]
    return lax.pad(image, jnp.zeros((), image.dtype), config)
