"""The columns that each live model was last trained on.

A model of the user's has no place for them, and jaxgrad adds no attribute to it. So they are kept
here, for as long as the model lives, and are not saved with it.
"""

import weakref
from typing import NamedTuple

from flax import nnx

from jaxgrad._data import checks
from jaxgrad._data.columns import Columns, are_misplaced
from jaxgrad._data.rows import Rows


class _Seen(NamedTuple):
    x: Columns = None
    y: Columns = None


_SEEN: dict[int, _Seen] = {}


def remember_columns(model: nnx.Module, rows: Rows) -> None:
    if id(model) not in _SEEN:  # By id, because a model may define equality.
        weakref.finalize(model, _SEEN.pop, id(model), None)
    _SEEN[id(model)] = _Seen(rows.columns, rows.target_columns)


def warn_if_reordered(model: nnx.Module, rows: Rows) -> None:
    seen = _SEEN.get(id(model), _Seen())
    pairs = ("input", seen.x, rows.columns), ("target", seen.y, rows.target_columns)
    for what, expected, found in pairs:
        if expected and found and are_misplaced(expected, found):
            checks.warn(
                f"The model was trained on the {what} columns {checks.listing(expected)}, but got "
                f"them in another order: {checks.listing(found)}. Columns are matched by position. "
                "Select them in the first order, or if you mean this one, pass frame.to_numpy()."
            )
