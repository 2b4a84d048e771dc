"""Each window's own mean and deviation, and the units that they give a loss."""

from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._types import Batch

PAST = "past"
"""The input that holds the window, where there are several."""
RESOLUTION = 1e-6
"""A deviation under this share of the mean is little more than float32's rounding."""
FAR = 20.0
"""Past this many deviations from a window's mean, the loss's units grow as a logarithm."""


class Measured(NamedTuple, Generic[Batch]):
    scaled: Batch
    mean: Batch
    deviation: Batch
    """Like the mean, it has one step."""


class WindowUnits(NamedTuple):
    """Plain numbers, since programs apply them to targets, where no array of a model is at hand."""

    floors: tuple[float, ...]
    """The least deviation of each channel."""
    targets: tuple[int, ...]
    """The channel that holds each target column. Without any, the outputs are not scaled."""

    def measure(self, past: Batch) -> Measured[Batch]:
        """`past` has the axes (windows, steps, channels)."""
        xp = past.__array_namespace__()
        floors, last = np.array(self.floors, past.dtype).reshape(1, 1, -1), past[:, -1:]
        # Counted from one of its values, a flat window has no rounding error. Counted in floors,
        # squares stay in range whatever the unit, and no square root is taken of 0.
        values = (past - last) * (1 / floors)
        mean = xp.mean(values, axis=1, keepdims=True)
        variance = xp.mean(xp.square(values - mean), axis=1, keepdims=True)
        least = RESOLUTION * xp.abs(last * (1 / floors) + mean)
        deviation = xp.maximum(xp.sqrt(xp.maximum(variance, 1)), least)
        return Measured((values - mean) * (1 / deviation), last + floors * mean, floors * deviation)

    def of_targets(self, past: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and deviation of the targets' channels, with shape (windows, 1, targets, 1)."""
        measured = self.measure(past)
        mean, deviation = (
            jnp.stack([moment[:, :, channel, None] for channel in self.targets], axis=2)
            for moment in (measured.mean, measured.deviation)
        )
        return mean, deviation


def compressed(z: jax.Array) -> jax.Array:
    """`z` up to `FAR`, and beyond it a logarithm that joins smoothly.

    No floor bounds the jump that may follow a flat window, unless it is so high that it hides
    the small series. This does, and it keeps the order, so medians and quantiles stay in place.
    """
    near = jnp.clip(z, -FAR, FAR)
    return near + jnp.sign(z) * jnp.log1p(jnp.abs(z - near))
