"""What `standardized` measures on the training rows, in float64."""

from collections.abc import Iterable

import numpy as np

from jaxgrad._models.window_units import RESOLUTION

_SMALLEST_FLOOR = 1e-30
"""Its inverse is still a float32."""


def moments(slabs: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and scale, passing over NaN. Slabs merge by Chan's update."""
    count = mean = squares = np.zeros(())
    for slab in slabs:
        slab = slab.astype(np.float64)
        seen = np.sum(~np.isnan(slab), axis=0)
        centre = np.nansum(slab, axis=0) / np.maximum(seen, 1)
        share, shift = seen / np.maximum(count + seen, 1), centre - mean
        squares = squares + np.nansum(np.square(slab - centre), axis=0) + shift**2 * count * share
        count, mean = count + seen, mean + shift * share
    if not count.all():
        raise ValueError("There are no rows to take statistics from.")
    scale = np.sqrt(squares / count)
    # Summing a constant leaves a spread of rounding error, not of zero.
    return mean, np.where(scale > 1e-10 * np.abs(mean), scale, 1.0)


def deviation_floors(windows: np.ndarray, overall: np.ndarray) -> tuple[float, ...]:
    """For each channel, a tenth of a quiet window's deviation: that of the lowest decile.

    So it has the channel's own unit, and leaves small series their own scale beside large ones.

    Args:
        windows: A sample, with the axes (windows, steps, channels). Flat ones do not count.
        overall: Each channel's scale, for one that is flat in every window.
    """
    windows = windows.astype(np.float64)
    deviations = windows.std(axis=1)
    varies = deviations > RESOLUTION * np.abs(windows.mean(axis=1))
    quiet = [
        np.quantile(own[keep], 0.1, method="lower") if keep.any() else fallback
        for own, keep, fallback in zip(deviations.T, varies.T, overall, strict=True)
    ]
    return tuple(max(float(each) / 10, _SMALLEST_FLOOR) for each in quiet)
