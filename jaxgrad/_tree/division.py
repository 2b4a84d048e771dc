"""Cutting a node's box into its children's: in halves, or as the user's function says."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxgrad._base.types import ArrayData
from jaxgrad._data.columns import to_numpy
from jaxgrad._models.tree import BETWEEN, Region

Divide = Callable[[np.ndarray, np.ndarray], ArrayData | None]
"""From a node's points and its residual at each, to boxes of shape (children, 2, axes)."""
Child = tuple[Region, np.ndarray]
"""Its region, and which of its parent's points it holds."""

_ROUNDING = 1e-6
"""Boxes that share less than this much of an axis only touch."""


def bounding(points: np.ndarray) -> Region:
    zeros = np.zeros(points.shape[1], points.dtype)
    return Region(points.min(axis=0), points.max(axis=0), zeros, zeros, zeros)


def halves(
    parent: Region, points: np.ndarray, *, every_axis: bool, overlap: float, min_points: int
) -> Iterator[Child]:
    """Cuts the widest axis in the middle, or every axis."""
    width = parent.high - parent.low
    offered = range(len(width)) if every_axis else [int(width.argmax())]
    axes = [axis for axis in offered if width[axis] > 0]

    def cut(region: Region, inside: np.ndarray, axes: list[int]) -> Iterator[Child]:
        inside = inside[region.share(points[inside]) > 0]
        if len(inside) < min_points:  # Its own parts could only have fewer.
            return
        if not axes:
            yield region, inside
            return
        for side in (-1, 1):
            yield from cut(_half(region, axes[0], side, overlap), inside, axes[1:])

    if axes:
        # A region holds only its own cuts. Its ancestors' shares are multiplied in later.
        whole = parent._replace(side=np.zeros_like(width))
        yield from cut(whole, np.arange(len(points)), axes)


def _half(region: Region, axis: int, side: int, overlap: float) -> Region:
    """The lower (-1) or upper (1) part of a box along one axis."""
    part = Region(*(np.array(field) for field in region))
    width = region.high[axis] - region.low[axis]
    middle = region.low[axis] + width / 2
    part.side[axis], part.cut[axis], part.blend[axis] = side, middle, overlap * width
    if side < 0:
        part.high[axis] = middle + overlap * width / 2
    else:
        part.low[axis] = middle - overlap * width / 2
    return part


def in_boxes(
    given: ArrayData | None, parent: Region, points: np.ndarray, *, overlap: float, min_points: int
) -> Iterator[Child]:
    """The children of what a `Divide` returned."""
    first, last = points.min(axis=0), points.max(axis=0)
    boxes = _checked(given, points)
    within = np.clip(boxes, first, last)
    meets = (boxes[:, 0] <= last) & (boxes[:, 1] >= first)
    has_width = (within[:, 0] < within[:, 1]) | (first == last)
    is_kept = (meets & has_width).all(axis=1)
    boxes, within = boxes[is_kept], within[is_kept]
    if not len(boxes):
        return
    _require_apart(boxes, within, last - first)
    # With one width of blend for all, the weights of boxes that tile a space sum to 1 in it, also
    # where three meet. For two halves, it is the width that `halves` gives.
    blend = min(2 * overlap, 1) * np.ptp(within, axis=1).min(axis=0)
    for low, high in within:
        # A face with no point beyond it is no cut: the box goes on, as its parent does.
        is_cut_below, is_cut_above = low > first, high < last
        side = np.select(
            [is_cut_below & is_cut_above, is_cut_below, is_cut_above], [BETWEEN, 1, -1]
        )
        region = Region(
            low=np.where(is_cut_below, low - blend / 2, parent.low),
            high=np.where(is_cut_above, high + blend / 2, parent.high),
            side=side.astype(points.dtype),
            cut=np.where(is_cut_below, low, high),
            blend=blend,
        )
        inside = np.flatnonzero(region.share(points))
        if len(inside) >= min_points:
            yield region, inside


def _checked(given: ArrayData | None, points: np.ndarray) -> np.ndarray:
    axes = points.shape[1]
    boxes = to_numpy("What divide returned", [] if given is None else given)
    if not boxes.size:
        return np.empty((0, 2, axes), points.dtype)
    if boxes.shape[1:] != (2, axes) or boxes.dtype.kind not in "iuf":
        raise ValueError(
            "divide must return a lower and an upper corner for each child, with shape "
            f"(children, 2, {axes}), but returned {boxes.dtype} of shape {boxes.shape}."
        )
    is_in_order = (boxes[:, 0] <= boxes[:, 1]).all(axis=1)  # NaN fails this too.
    if not is_in_order.all():
        raise ValueError(
            f"divide returned the box {boxes[is_in_order.argmin()].tolist()}, whose first corner "
            "is not below its second on every axis."
        )
    return boxes.astype(points.dtype)


def _require_apart(boxes: np.ndarray, within: np.ndarray, extent: np.ndarray) -> None:
    """Where two overlapped, both would fit the same residual, and it would be added twice."""
    for i, (low, high) in enumerate(within):
        shared = np.minimum(high, within[:i, 1]) - np.maximum(low, within[:i, 0])
        overlaps = (shared >= _ROUNDING * extent).all(axis=1)
        if overlaps.any():
            raise ValueError(
                f"divide returned boxes that overlap: {boxes[overlaps.argmax()].tolist()} and "
                f"{boxes[i].tolist()}. Let them touch at most. overlap= widens and blends them."
            )
