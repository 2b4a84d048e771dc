"""The one way in for data: whatever users pass as `x` and `y`, as rows."""

import itertools
from collections.abc import Mapping

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, External, Subset
from jaxgrad._data.arrow import offers_arrow
from jaxgrad._data.datasets import Dataset, dataset_tables, is_dataset
from jaxgrad._data.resident import as_table_in_place
from jaxgrad._data.rows import ArrayRows, Rows, as_positions
from jaxgrad._data.tables import Table, warn_if_misaligned
from jaxgrad._windows.windows import WindowRows, Windows

Inputs = ArrayData | Mapping[str, ArrayData] | Windows | Dataset
"""What users pass as `x`. A `Windows` holds its targets too, and a `Dataset` may."""

_MOST_INPUTS = 8
"""A longer tuple is surely meant as rows."""


def as_rows(
    x: Inputs | Rows, y: ArrayData | None = None, subset: Subset | None = None, *, name: str = "x"
) -> Rows:
    """`name` is what the caller's errors call `x`."""
    rows: Rows
    if isinstance(x, Rows):
        rows = x
    elif isinstance(x, Windows):
        if y is not None:
            raise TypeError("A Windows holds its own targets, so leave y out, or pass validation=.")
        rows = WindowRows(x)
    else:
        rows = _array_rows(x, y, subset, name)
    return rows if subset is None else rows.at(as_positions("subset", subset, rows.total))


def _array_rows(x: External, y: ArrayData | None, subset: Subset | None, name: str) -> ArrayRows:
    y_name = name.removesuffix("x") + "y"
    if not offers_arrow(x) and is_dataset(x):
        used = None
        if subset is not None and hasattr(x, "__len__"):  # `dataset_tables` refuses the rest.
            used = as_positions("subset", subset, len(x))
        inputs, own_targets = dataset_tables(name, x, used)
        if own_targets is not None and y is not None:
            raise TypeError(f"The items of {name} hold their own targets, so leave y out.")
        return ArrayRows(inputs, own_targets if y is None else as_table_in_place(y_name, y))

    targets = None if y is None else as_table_in_place(y_name, y)
    named = {f"{name}[{key!r}]": x[key] for key in x} if isinstance(x, Mapping) else {name: x}
    for (first, data), (second, other) in itertools.combinations((named | {y_name: y}).items(), 2):
        warn_if_misaligned(second, other, first, data)
    if isinstance(x, Mapping):
        return ArrayRows(_named_tables(name, x), targets)
    hint = _hint_at_a_dict(x)
    try:
        table = as_table_in_place(name, x)
    except ValueError as error:
        if not hint:
            raise
        raise ValueError(f"{error}{hint}") from error
    return ArrayRows(table, targets, hint)


def _named_tables(name: str, x: Mapping[str, ArrayData]) -> dict[str, Table]:
    checks.input_names(name, x)
    return {key: as_table_in_place(f"{name}[{key!r}]", values) for key, values in x.items()}


def _hint_at_a_dict(x: object) -> str:
    if not isinstance(x, tuple | list) or not 1 < len(x) <= _MOST_INPUTS:
        return ""
    if not all(getattr(part, "shape", ()) for part in x):
        return ""
    entries = ", ".join(f'"{name}": x[{i}]' for i, name in enumerate("abcdefgh"[: len(x)]))
    return (
        f" A {type(x).__name__} is read as rows. Pass several inputs as a dict, by the names of "
        f"the model's arguments: {{{entries}}}."
    )
