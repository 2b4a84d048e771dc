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


def least_deviations(
    slabs: Iterable[tuple[np.ndarray, np.ndarray]], shape: tuple[int, int]
) -> np.ndarray:
    """For each channel, the deviation of the quietest series that is not flat, or infinity.

    Args:
        slabs: Rows without NaN, after the rising numbers of their series.
        shape: The numbers of series and of channels.
    """
    count, origin, sums, squares = np.zeros((4, *shape))
    for series, values in slabs:
        firsts = np.flatnonzero(np.diff(series, prepend=-1))
        present = series[firsts]
        # Counted from the series' first row, a flat series has no rounding error.
        origin[present] = np.where(count[present], origin[present], values[firsts])
        shifted = values - origin[series]
        count[present] += np.diff(firsts, append=len(series))[:, None]
        sums[present] += np.add.reduceat(shifted, firsts)
        squares[present] += np.add.reduceat(np.square(shifted), firsts)
    shift, square = sums / np.maximum(count, 1), squares / np.maximum(count, 1)
    deviations = np.sqrt(np.maximum(square - shift**2, 0))
    varies = deviations > RESOLUTION * np.abs(origin + shift)
    return deviations.min(axis=0, where=varies, initial=np.inf)


def deviation_floors(
    windows: np.ndarray, overall: np.ndarray, ceilings: np.ndarray
) -> tuple[float, ...]:
    """For each channel, a tenth of a quiet window's deviation: that of the lowest decile.

    So it has the channel's own unit, and leaves small series their own scale beside large ones.

    Args:
        windows: A sample, with the axes (windows, steps, channels). Flat ones do not count.
        overall: Each channel's scale, for one that is flat in every window.
        ceilings: What each floor may not pass, since small series may be under a tenth of all.
    """
    windows = windows.astype(np.float64)
    deviations = windows.std(axis=1)
    varies = deviations > RESOLUTION * np.abs(windows.mean(axis=1))
    quiet = [
        np.quantile(own[keep], 0.1, method="lower") if keep.any() else fallback
        for own, keep, fallback in zip(deviations.T, varies.T, overall, strict=True)
    ]
    floors = np.minimum(np.array(quiet) / 10, ceilings)
    return tuple(np.maximum(floors, _SMALLEST_FLOOR).tolist())
