"""Convolutions in the forms that a CPU runs quickly, inside a loop as well as outside."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxgrad._engine.dataflow import dtype_of, shape_of
from jaxgrad._engine.patches import padded, patches, patches_fit, sides_of

_PATCH_BYTES = 2**21
"""The patches that are made at a time. They should still be in cache when they are multiplied."""
_LONG_SUM = 256
"""From this many places on, each row's product is best taken by itself."""
_LARGEST_DEPTHWISE = 49
"""Each entry of such a kernel takes a slice."""


def convolution_rule(eqn: core.JaxprEqn) -> Callable[..., jax.Array]:
    entries, places = map(math.prod, sides_of(eqn))
    if entries > places or eqn.params["batch_group_count"] > 1:
        return _by_patches if patches_fit(eqn) else _plain
    depth = shape_of(eqn.invars[1])[eqn.params["dimension_numbers"].rhs_spec[1]]
    is_depthwise = depth == 1 and eqn.params["feature_group_count"] > 1
    return _depthwise if is_depthwise and entries <= _LARGEST_DEPTHWISE else _plain


def _plain(eqn: core.JaxprEqn, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """XLA has quick code for one layout. It changes to that by itself, but not inside a loop."""
    last, spatial = image.ndim - 1, range(1, image.ndim - 1)
    layout = 0, last, *spatial
    numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    params = eqn.params | {"dimension_numbers": numbers}
    return _as_asked(eqn, eqn.primitive.bind(*_channels_last(eqn, image, kernel), **params))


def _depthwise(eqn: core.JaxprEqn, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """XLA takes one channel at a time. Shifted copies of the image take them all at once."""
    image, kernel = _channels_last(eqn, image, kernel)
    dtype, strides = dtype_of(eqn.outvars[0]), (1, *eqn.params["window_strides"], 1)
    wide = jnp.promote_types(dtype, jnp.float32)
    image = jnp.repeat(padded(eqn, image), kernel.shape[-1] // image.shape[-1], axis=-1)
    gaps, sides = np.array([1, *eqn.params["rhs_dilation"], 1]), (1, *kernel.shape[:-2], 1)
    reach = image.shape - gaps * np.subtract(sides, 1)
    parts = []
    for entry in np.ndindex(sides):
        shifted = lax.slice(image, gaps * entry, gaps * entry + reach, strides).astype(wide)
        parts.append(shifted * jnp.broadcast_to(kernel[entry[1:-1]][0], shifted.shape).astype(wide))
    return _as_asked(eqn, functools.reduce(lax.add, parts).astype(dtype))


def _by_patches(eqn: core.JaxprEqn, image: jax.Array, errors: jax.Array) -> jax.Array:
    """A kernel's gradient, whose filter is as large as an image. It takes a few rows at a time."""
    params, (image_axes, error_axes, result_axes) = eqn.params, eqn.params["dimension_numbers"]
    channels, features, *kernel = (shape_of(eqn.outvars[0])[axis] for axis in result_axes)
    # A grouped layer gives groups of the batch, and `vmap` gives groups of what is summed over.
    groups, mapped = params["batch_group_count"], params["feature_group_count"]
    image = lax.transpose(image, (*image_axes[1:], image_axes[0]))
    errors = lax.transpose(errors, (*error_axes[1:], error_axes[0]))
    rows, places, dtype = len(errors), math.prod(errors.shape[1:-1]), dtype_of(eqn.outvars[0])
    row_bytes = mapped * places * math.prod(kernel) * image.shape[-1] * image.dtype.itemsize
    together = _largest_divisor(rows, _PATCH_BYTES // row_bytes)
    apart = together if places >= _LONG_SUM else 1

    # Each turn takes rows from all over the batch, so a batch on several devices stays there.
    image = image.reshape(mapped * together, -1, *image.shape[1:])
    errors = errors.reshape(together, -1, *errors.shape[1:])

    def product(turn: int | jax.Array) -> jax.Array:
        some, their_errors = (lax.dynamic_index_in_dim(a, turn, 1, False) for a in (image, errors))
        windows = patches(eqn, some).reshape(mapped, apart, -1, math.prod(kernel), groups, channels)
        their_errors = their_errors.reshape(*windows.shape[1:3], mapped, groups, -1)
        wide = jnp.promote_types(dtype, jnp.float32)
        formula = "atmgf,matkgc->amgfkc"
        return jnp.einsum(formula, their_errors, windows, preferred_element_type=wide)

    if together == rows:
        sums = product(0)
    else:
        zeros = jnp.zeros_like(jax.eval_shape(product, 0))
        sums = lax.fori_loop(0, rows // together, lambda turn, sums: sums + product(turn), zeros)
    total = sums.sum(axis=0).astype(dtype).reshape(features, *kernel, channels)
    return _in_order(total, (result_axes[1], *result_axes[2:], result_axes[0]))


def _largest_divisor(number: int, most: int) -> int:
    return max((each for each in range(1, min(number, most) + 1) if number % each == 0), default=1)


def _channels_last(
    eqn: core.JaxprEqn, image: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """With shapes (batch, *sides, in) and (*sides, in, out)."""
    image_axes, filter_axes, _ = eqn.params["dimension_numbers"]
    return (
        lax.transpose(image, (image_axes[0], *image_axes[2:], image_axes[1])),
        lax.transpose(kernel, (*filter_axes[2:], filter_axes[1], filter_axes[0])),
    )


def _as_asked(eqn: core.JaxprEqn, result: jax.Array) -> jax.Array:
    """From channels last to the equation's own layout."""
    batch, features, *sides = eqn.params["dimension_numbers"].out_spec
    return _in_order(result, (batch, *sides, features))


def _in_order(array: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Moves each axis to the place that `axes` gives for it."""
    return lax.transpose(array, [axes.index(axis) for axis in range(array.ndim)])


OF_IMAGES = _plain, _depthwise
"""The rules that make their result with its channels last."""
