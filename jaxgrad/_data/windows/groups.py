"""Numbers the series, from one or more columns of ids."""

from collections.abc import Sequence

import numpy as np

from jaxgrad._data import checks
from jaxgrad._data.windows.frames import Column


def number_series(
    columns: Sequence[Column], rows: np.ndarray | slice, total: int, *, is_strict: bool
) -> tuple[np.ndarray, list[Column]]:
    """The series of each of `rows`, in order of first appearance, and the ids of each series.

    Ids that look like a slip in a file are refused if `is_strict`, and otherwise warned of.
    """
    positions = np.arange(total, dtype=np.int32)[rows]
    series, firsts = np.zeros(len(positions), np.int32), np.zeros(1, np.int32)
    for column in columns:
        try:
            codes, distinct = column.factorize()
            if distinct.dtype == object:
                np.sort(distinct)  # 1 and "1" would be two series.
        except TypeError:
            raise ValueError(
                f"groups has missing ids, or ids of mixed types, in {column.name!r}. Give every "
                "row an id, all of one type."
            ) from None
        codes = codes[rows]
        if np.any(codes < 0):
            raise ValueError(
                f"groups has missing ids: {column.name!r} has none at row "
                f"{positions[codes.argmin()]}. Give every row an id."
            )
        if slip := _slip_in(column, distinct, codes, positions):
            if is_strict:
                raise ValueError(slip)
            checks.warn(slip)
        pairs = series * np.int64(len(distinct)) + codes
        series, firsts = _by_first_appearance(pairs, len(firsts) * len(distinct))
    return series, [column.take(positions[firsts]) for column in columns]


def _by_first_appearance(codes: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes below `bound`, numbered again from 0, and where each first appears."""
    if bound > len(codes):
        distinct, codes = np.unique(codes, return_inverse=True)
        bound = len(distinct)
    first = np.full(bound, len(codes), np.int32)
    np.minimum.at(first, codes, np.arange(len(codes), dtype=np.int32))
    numbers = np.argsort(np.argsort(first)).astype(np.int32)
    return numbers[codes], np.sort(first[first < len(codes)])


def _slip_in(
    column: Column, distinct: np.ndarray, codes: np.ndarray, positions: np.ndarray
) -> str | None:
    """Words an id that is blank, or that differs from another only by padding."""
    if not len(distinct) or not isinstance(distinct[0], str):
        return None
    used = np.flatnonzero(np.bincount(codes, minlength=len(distinct)))
    bare = np.char.strip(distinct[used].astype(str))

    def place(i: int) -> str:
        return f"{str(distinct[used[i]])!r} at row {positions[np.argmax(codes == used[i])]}"

    if np.any(bare == ""):
        blank = place(int(np.argmax(bare == "")))
        return f"groups has missing ids: {column.name!r} has {blank}. Give every row an id."
    bare = np.where(np.char.isdigit(bare), np.char.lstrip(bare, "0"), bare)
    order = np.argsort(bare, kind="stable")
    twins = np.flatnonzero(bare[order][1:] == bare[order][:-1])
    if not len(twins):
        return None
    one, other = order[twins[0] :][:2]
    return (
        f"The ids in {column.name!r} include {place(one)} and {place(other)}, which differ only "
        "by padding and would be two series. Strip the padding, or if they are two, rename one."
    )
