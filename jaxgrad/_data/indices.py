"""Arithmetic on row numbers: slices, samples, masks, and sizes that programs can share."""

import numpy as np

_SLAB_VALUES = 2**18


def spans(total: int, step: int) -> list[slice]:
    """Cuts `total` rows into slices of `step`. The last one ends at `total`."""
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def slabs(total: int, row_size: int) -> list[slice]:
    """Cuts `total` rows into slices small enough for temporary copies not to matter."""
    return spans(total, max(1, _SLAB_VALUES // max(row_size, 1)))


def spread_over(total: int, count: int = 512) -> np.ndarray:
    """About `count` positions that sample `total` rows evenly."""
    return np.arange(0, total, max(1, total // count))


def in_ranges(total: int, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """A mask of `total` rows that is set in some ranges, which rise and do not overlap."""
    bounds = np.stack([starts, np.maximum(starts, stops)], axis=1).ravel()
    # The bounds cut the rows into runs, which lie outside and inside a range by turns.
    lengths = np.diff(bounds, prepend=0, append=total)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def power_of_two_above(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_within(limit: int) -> int:
    """The greatest that is `limit` or less, but at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
