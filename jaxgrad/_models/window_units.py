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
        floors = np.array(self.floors, past.dtype).reshape(1, 1, -1)
        # Counted from a typical value, the median of three, squares do not cancel, and a flat
        # window has no rounding error. Counted in floors, they stay in range whatever the unit.
        first, middle, last = past[:, :1], past[:, past.shape[1] // 2, None], past[:, -1:]
        typical = xp.clip(middle, xp.minimum(first, last), xp.maximum(first, last))
        shift, square = _means_of_powers((past - typical) * (1 / floors))
        mean = typical + floors * shift
        # The floor comes before the square root, which has no derivative at 0.
        deviation = xp.sqrt(xp.maximum(square - shift * shift, 1))
        deviation = xp.maximum(deviation, xp.abs(mean) * (RESOLUTION / floors))
        centre, gain = mean, (1 / floors) * (1 / deviation)
        if not isinstance(past, np.ndarray):  # Or XLA works them out again for each step.
            centre, gain = jax.lax.optimization_barrier((centre, gain))
        return Measured((past - centre) * gain, mean, floors * deviation)

    def of_targets(self, past: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and deviation of the targets' channels, with shape (windows, 1, targets, 1)."""
        measured = self.measure(past)
        mean, deviation = (
            jnp.stack([moment[:, :, channel, None] for channel in self.targets], axis=2)
            for moment in (measured.mean, measured.deviation)
        )
        return mean, deviation


def _means_of_powers(values: Batch) -> tuple[Batch, Batch]:
    """The mean and the mean square along the steps."""
    if isinstance(values, np.ndarray):
        sums = values.sum(axis=1), np.square(values).sum(axis=1)
    else:  # One reduction for both halves the cost on a CPU, where XLA stores each one's operand.
        zero = np.zeros((), values.dtype)
        add = lambda a, b: (a[0] + b[0], a[1] + b[1])
        sums = jax.lax.reduce((values, values * values), (zero, zero), add, (1,))
    return sums[0][:, None] / values.shape[1], sums[1][:, None] / values.shape[1]


def compressed(z: jax.Array) -> jax.Array:
    """`z` up to `FAR`, and beyond it a logarithm that joins smoothly.

    No floor bounds the jump that may follow a flat window, unless it is so high that it hides
    the small series. This does, and it keeps the order, so medians and quantiles stay in place.
    """
    near = jnp.clip(z, -FAR, FAR)
    return near + jnp.sign(z) * jnp.log1p(jnp.abs(z - near))
