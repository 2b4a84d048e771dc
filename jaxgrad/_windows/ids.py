"""Numbers the series by their ids, and looks for one id that was written in two ways."""

import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.columns import Column

_TYPESET = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----")
"""The quotes and dashes that editors put in for those that were typed."""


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
        if len(distinct) and isinstance(distinct[0], str):
            _check_spelling(column, distinct, codes, positions, is_strict=is_strict)
        # Each column splits the series so far. Numbering them anew keeps the product small.
        pairs = series * np.int64(len(distinct)) + codes
        series, firsts = _by_first_appearance(pairs, len(firsts) * len(distinct))
    return series, [column.take(positions[firsts]) for column in columns]


def _by_first_appearance(codes: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes below `bound`, numbered again from 0, and where each first appears."""
    # A table of every possible code would be larger than the data.
    if bound > len(codes):
        distinct, codes = np.unique(codes, return_inverse=True)
        bound = len(distinct)
    first = np.full(bound, len(codes), np.int32)
    np.minimum.at(first, codes, np.arange(len(codes), dtype=np.int32))
    numbers = np.argsort(np.argsort(first)).astype(np.int32)
    return numbers[codes], np.sort(first[first < len(codes)])


def _check_spelling(
    column: Column,
    distinct: np.ndarray,
    codes: np.ndarray,
    positions: np.ndarray,
    *,
    is_strict: bool,
) -> None:
    """Looks for an id that is blank, or that is another one written differently."""
    # An id that only empty rows have, which were dropped, does no harm.
    used = np.flatnonzero(np.bincount(codes, minlength=len(distinct)))

    def place(i: int, show: Callable[[str], str] = repr) -> str:
        return f"{show(str(distinct[used[i]]))} at row {positions[np.argmax(codes == used[i])]}"

    def about(twins: np.ndarray, how: str, show: Callable[[str], str] = repr) -> str:
        one, other = (place(i, show) for i in twins)
        return (
            f"The ids in {column.name!r} include {one} and {other}, which differ only by {how} "
            "and would be two series. Write them alike, or if they are two, rename one."
        )

    stripped = np.char.strip(distinct[used].astype(str))
    seen = _unpadded(np.array([as_seen(each) for each in stripped], str))
    if np.any(stripped == ""):
        blank = place(int(np.argmax(stripped == "")))
        slip = f"groups has missing ids: {column.name!r} has {blank}. Give every row an id."
    elif len(twins := _first_twins(_unpadded(stripped))):
        slip = about(twins, "padding")
    elif len(twins := _first_twins(seen)):
        slip, is_strict = about(twins, "characters that look alike or do not show", ascii), False
    elif len(twins := _first_twins(np.char.lower(seen))):
        slip, is_strict = about(twins, "case"), False  # Generated ids can differ only so.
    else:
        return
    if is_strict:
        raise ValueError(slip)
    checks.warn(slip)


def _unpadded(ids: np.ndarray) -> np.ndarray:
    """A spreadsheet turns "007" into "7"."""
    return np.where(np.char.isdigit(ids), np.char.lstrip(ids, "0"), ids)


def as_seen(text: str) -> str:
    """One spelling for all that look like this one, such as those with a no-break space."""
    if not text.isascii():
        # The category Cf has the zero-width spaces, the soft hyphen and the byte-order mark.
        shown = (each for each in text if unicodedata.category(each) != "Cf")
        text = unicodedata.normalize("NFKC", "".join(shown)).translate(_TYPESET)
    return " ".join(text.split())


def _first_twins(values: np.ndarray) -> np.ndarray:
    """The places of two equal values, or none."""
    order = np.argsort(values, kind="stable")
    repeats = np.flatnonzero(values[order][1:] == values[order][:-1])
    return order[repeats[0] :][:2] if len(repeats) else repeats
