"""Checks that two tables whose columns have names hold them in the same order."""

from collections.abc import Mapping, Sequence

from jaxgrad._base import checks

Columns = tuple[str, ...] | None
"""A DataFrame's column names, or None for data that has none."""


def joined_columns(by_input: Mapping[str, Columns]) -> Columns:
    """The columns of several inputs as one list, each as "input.column"."""
    names = (f"{name}.{column}" for name in sorted(by_input) for column in by_input[name] or ())
    return tuple(names) or None


def are_misplaced(expected: Sequence[str] | None, found: Sequence[str] | None) -> bool:
    """Whether the names that both have come in another order. New names prove nothing."""
    if expected is None or found is None or expected == found:
        return False
    shared = set(expected) & set(found)
    first, second = (
        list(dict.fromkeys(n for n in each if n in shared)) for each in (expected, found)
    )
    return first != second


def require_same_order(first: str, expected: Columns, second: str, found: Columns) -> None:
    """`first` and `second` are what the error calls the two tables."""
    if expected and found and are_misplaced(expected, found):
        raise ValueError(
            f"The columns of {first} are {checks.listing(expected)}, but {second} has them in "
            f"another order: {checks.listing(found)}. Columns are matched by position, so "
            f"select them in the same order, as in frame[[{checks.listing(expected, 3)}]]."
        )
