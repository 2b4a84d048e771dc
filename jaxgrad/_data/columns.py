"""Checks that two tables whose columns have names hold them in the same order."""

from collections.abc import Sequence

from jaxgrad._data import checks

Columns = tuple[str, ...] | None
"""A DataFrame's column names, or None for data that has none."""


def are_misplaced(expected: Sequence[str] | None, found: Sequence[str] | None) -> bool:
    """Whether a name that both have stands in another place. New names alone prove nothing."""
    if expected is None or found is None:
        return False
    return any(
        a != b and (a in found or b in expected) for a, b in zip(expected, found, strict=False)
    )


def require_same_order(first: str, expected: Columns, second: str, found: Columns) -> None:
    """`first` and `second` are what the error calls the two tables."""
    if expected and found and are_misplaced(expected, found):
        raise ValueError(
            f"The columns of {first} are {checks.listing(expected)}, but {second} has them in "
            f"another order: {checks.listing(found)}. Columns are matched by position, so "
            f"select them in the same order, as in frame[[{checks.listing(expected, 3)}]]."
        )
