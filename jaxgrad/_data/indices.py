"""Row positions: those that a user picks, and ranges and samples of them."""

import numpy as np

from jaxgrad._base.types import Subset
from jaxgrad._data.tables import to_numpy


def as_positions(name: str, picked: Subset, total: int) -> np.ndarray:
    """The positions that `picked` names among `total` rows, in its order."""
    if isinstance(picked, slice):
        return np.arange(*picked.indices(total))
    values = to_numpy(name, sorted(picked) if isinstance(picked, set | frozenset) else picked)
    if values.ndim != 1:
        raise ValueError(
            f"{name} must be a list of row positions or a boolean mask, with one axis, but has "
            f"shape {values.shape}."
        )
    if values.dtype == bool:
        if len(values) != total:
            raise ValueError(f"{name} is a mask of {len(values)} rows, but there are {total}.")
        return np.flatnonzero(values)
    positions = in_range(name, values, total)
    # With one or two rows, [0] and [0, 1] are the only ways to name them all.
    names_all = total <= 2 and len(set(positions.tolist())) == total
    if len(positions) == total and not names_all and positions.max() <= 1:
        raise ValueError(
            f"{name} is as long as the data and holds only 0 and 1, so it could be a mask or "
            f"indices. For a mask, pass {name}.astype(bool)."
        )
    return positions


def in_range(name: str, indices: np.ndarray, total: int) -> np.ndarray:
    """Checks indices on the host, because JAX clamps those that are out of range."""
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer positions, but its dtype is {indices.dtype}.")
    outside = (indices < 0) | (indices >= total)
    if outside.any():
        raise ValueError(
            f"{name} has the index {indices[outside][0]}, but there are {total} rows. Indices are "
            "positions from 0, not pandas labels, and are never negative."
        )
    return indices.astype(np.int64)


def spans(total: int, step: int) -> list[slice]:
    """Cuts `total` rows into slices of `step`. The last one ends at `total`."""
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def spread_over(total: int, count: int = 512) -> np.ndarray:
    """About `count` positions that sample `total` rows evenly."""
    return np.arange(0, total, max(1, total // count))


def in_ranges(total: int, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """A mask of `total` rows that is set in some ranges, which rise and do not overlap."""
    bounds = np.stack([starts, np.maximum(starts, stops)], axis=1).ravel()
    lengths = np.diff(bounds, prepend=0, append=total)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def power_of_two_above(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_within(limit: int) -> int:
    """The greatest that is `limit` or less, but at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
