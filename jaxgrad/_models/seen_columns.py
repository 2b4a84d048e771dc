"""The columns that each live model was last trained or standardized on.

A model of the user's has no place for them, and jaxgrad adds no attribute to it. So they are kept
beside it, for as long as it lives, and in the header of its files.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxgrad._base import checks
from jaxgrad._base.cache import notes_on
from jaxgrad._base.types import Model
from jaxgrad._data.roles import TargetName
from jaxgrad._data.rows import Columns, Rows, are_misplaced
from jaxgrad._models.structure import is_torch_module
from jaxgrad._models.traits import Described, wrapped_by


class SeenColumns(NamedTuple):
    x: Columns = None
    y: Columns = None


def columns_of(rows: Rows) -> SeenColumns:
    return SeenColumns(rows.columns, rows.target_columns)


def seen_columns(model: Model) -> SeenColumns:
    """Its own, or those of the models inside it. Raises if an ensemble's members disagree."""
    own = notes_of(model).get("columns", SeenColumns())
    inner = [seen_columns(each) for each in wrapped_by(model).values()]
    if len(inner) > 1:  # Members are asked each time, since one may be trained after it has joined.
        x, y = zip(*inner, strict=True)
        return SeenColumns(_agreed("input", x), _agreed("target", y))
    return SeenColumns(own.x or inner[0].x, own.y or inner[0].y) if inner else own


def remember_columns(model: Model, columns: SeenColumns, *, inside_too: bool = True) -> None:
    """To train a wrapper is to train the models inside it, which users may also hold."""
    notes_of(model)["columns"] = columns
    for inner in wrapped_by(model).values() if inside_too else ():
        remember_columns(inner, columns)


def seen_target(model: Model) -> TargetName | None:
    """The key, position or column that was its target, if `y` named one."""
    inner = (seen_target(each) for each in wrapped_by(model).values())
    return notes_of(model).get("target", next(inner, None))


def remember_target(model: Model, rows: Rows) -> None:
    """A list of columns is among the seen columns."""
    notes_of(model)["target"] = None if isinstance(rows.target_name, list) else rows.target_name
    for inner in wrapped_by(model).values():
        remember_target(inner, rows)


def warn_if_reordered(model: Model, given: SeenColumns) -> None:
    seen = seen_columns(model)
    pairs = ("input", seen.x, given.x), ("target", seen.y, given.y)
    for what, expected, found in pairs:
        if expected and found and are_misplaced(expected, found):
            checks.warn(
                f"The model was trained on the {what} columns {checks.listing(expected)}, but got "
                f"them in another order: {checks.listing(found)}. Columns are matched by position. "
                "Select them in the first order, or if you mean this one, pass frame.to_numpy()."
            )


def notes_of(model: Model) -> dict[str, Any]:
    """A PyTorch module's own, also for its stand-in, or for a member that is not yet converted."""
    notes = notes_on(model)
    if not isinstance(model, Described):
        return notes
    module = getattr(notes.get("origin", model), "module", None)
    return notes_on(module) if is_torch_module(module) else notes


def _agreed(what: str, by_member: Sequence[Columns]) -> Columns:
    """The first that are known. No name may have another place in another member."""
    known = {columns: member for member, columns in enumerate(by_member) if columns}
    places: dict[str, tuple[int, tuple[str, ...]]] = {}
    for columns, member in known.items() if len(known) > 1 else ():
        for place, name in enumerate(columns):
            at, first = places.setdefault(name, (place, columns))
            if columns[at : at + 1] != (name,):
                raise ValueError(
                    f"Member {known[first]} of the Ensemble has the {what} columns "
                    f"{checks.listing(first)}, but member {member} has {checks.listing(columns)}. "
                    "Columns are matched by position, so train all members on one order."
                )
    return next(iter(known), None)
