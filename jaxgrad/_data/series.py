"""Cuts rows into slabs."""

from jaxgrad._data.indices import spans

_SLAB_VALUES = 2**18


def slabs(total: int, row_size: int) -> list[slice]:
    """Cuts `total` rows into slices small enough for temporary copies not to matter."""
    return spans(total, max(1, _SLAB_VALUES // max(row_size, 1)))
