"""How a box is divided."""

from collections.abc import Iterator

import numpy as np

from jaxgrad._models.tree import Region


def bounding(points: np.ndarray) -> Region:
    zeros = np.zeros(points.shape[1], points.dtype)
    return Region(points.min(axis=0), points.max(axis=0), zeros, zeros, zeros)


def children(
    parent: Region, points: np.ndarray, *, divide: str, overlap: float, min_points: int
) -> Iterator[tuple[Region, np.ndarray]]:
    """Yields each child that holds enough of `points`, and which ones it holds."""
    width = parent.high - parent.low
    offered = [int(width.argmax())] if divide == "widest" else range(len(width))
    axes = [axis for axis in offered if width[axis] > 0]

    def cut(
        region: Region, inside: np.ndarray, axes: list[int]
    ) -> Iterator[tuple[Region, np.ndarray]]:
        inside = inside[region.share(points[inside]) > 0]
        if len(inside) < min_points:
            return
        if not axes:
            yield region, inside
            return
        for side in (-1, 1):
            yield from cut(_part(region, axes[0], side, overlap), inside, axes[1:])

    if axes:
        whole = parent._replace(side=np.zeros_like(width))
        yield from cut(whole, np.arange(len(points)), axes)


def _part(region: Region, axis: int, side: int, overlap: float) -> Region:
    part = Region(*(np.array(field) for field in region))
    width = region.high[axis] - region.low[axis]
    middle = region.low[axis] + width / 2
    part.side[axis], part.cut[axis], part.blend[axis] = side, middle, overlap * width
    (part.high if side < 0 else part.low)[axis] = middle - side * overlap * width / 2
    return part
