"""The windows of an image, side by side, so that a convolution becomes a product of matrices."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def patches(
    image: jax.Array,
    *,
    places: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[tuple[int, int]],
    spacing: Sequence[int],
) -> jax.Array:
    """From (batch, *sides, channels) to (batch, *places, *window, channels).

    The entry for place p and offset k is at `p * stride + k * dilation` in the image, once its own
    entries are `spacing` apart and it has been padded.
    """
    config = [(low, high, gap - 1) for (low, high), gap in zip(padding, spacing, strict=True)]
    image = lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), *config, (0, 0, 0)])
    # One side at a time takes 3 + 3 slices for a 3 x 3 window, and the later ones copy longer runs.
    for side in reversed(range(len(window))):
        reach = (places[side] - 1) * strides[side] + 1
        starts = [offset * dilation[side] for offset in range(window[side])]
        parts = [lax.slice_in_dim(image, at, at + reach, strides[side], side + 1) for at in starts]
        image = jnp.stack(parts, axis=len(window) + 1)
    return image
