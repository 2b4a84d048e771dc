"""The columns that each live model was last trained or standardized on.

A model of the user's has no place for them, and jaxgrad adds no attribute to it. So they are kept
beside it, for as long as it lives, and in the header of its files.
"""

from typing import NamedTuple

from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.cache import notes_on
from jaxgrad._data.rows import Columns, Rows, are_misplaced


class SeenColumns(NamedTuple):
    x: Columns = None
    y: Columns = None


def columns_of(rows: Rows) -> SeenColumns:
    return SeenColumns(rows.columns, rows.target_columns)


def seen_columns(model: nnx.Module) -> SeenColumns:
    return notes_on(model).get("columns", SeenColumns())


def remember_columns(model: nnx.Module, columns: SeenColumns) -> None:
    notes_on(model)["columns"] = columns


def warn_if_reordered(model: nnx.Module, given: SeenColumns) -> None:
    seen = seen_columns(model)
    pairs = ("input", seen.x, given.x), ("target", seen.y, given.y)
    for what, expected, found in pairs:
        if expected and found and are_misplaced(expected, found):
            checks.warn(
                f"The model was trained on the {what} columns {checks.listing(expected)}, but got "
                f"them in another order: {checks.listing(found)}. Columns are matched by position. "
                "Select them in the first order, or if you mean this one, pass frame.to_numpy()."
            )
