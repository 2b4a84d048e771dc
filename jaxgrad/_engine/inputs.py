"""The one way in for data: whatever users pass as `x` and `y`, as rows."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, External, Subset
from jaxgrad._data import loaders
from jaxgrad._data.arrow import offers_arrow
from jaxgrad._data.datasets import Dataset, dataset_tables, is_dataset
from jaxgrad._data.lengths import Lengths
from jaxgrad._data.named_columns import are_names, split_frame
from jaxgrad._data.padded import Padded, PaddedItems
from jaxgrad._data.resident import as_table_in_place
from jaxgrad._data.roles import Roles, Signature, TargetName, find_roles, is_name
from jaxgrad._data.rows import ArrayRows, Rows, as_positions
from jaxgrad._data.sampling import reachable
from jaxgrad._data.tables import Table, warn_if_misaligned
from jaxgrad._data.torch_data import Loader, is_loader, is_stream
from jaxgrad._windows.rows import WindowRows, codes_behind, rows_behind
from jaxgrad._windows.windows import Windows

Inputs = ArrayData | Mapping[str, ArrayData] | Windows | Dataset | Loader
"""What users pass as `x`. A `Windows` holds its targets too, and the last three may."""
Targets: TypeAlias = ArrayData | TargetName | None
"""What users pass as `y`: the targets, or where `x` holds them."""

_MOST_INPUTS = 8
"""A longer tuple is surely meant as rows."""


def as_rows(
    x: Inputs | Rows,
    y: Targets = None,
    subset: Subset | None = None,
    *,
    name: str = "x",
    signature: Signature = Signature(),  # noqa: B008 (It is frozen.)
) -> Rows:
    """`name` is what the caller's errors call `x`, and `signature` is that of the model."""
    rows: Rows
    if are_names(y) and _has_entries(x, y):
        first = cast(Sequence[str], y)[0]
        raise TypeError(
            f"Only a frame's columns can be named in a list. Name one, as in y={first!r}."
        )
    if isinstance(x, Rows):
        rows = x
    elif isinstance(x, Windows):
        if y is not None:
            raise TypeError("A Windows holds its own targets, so leave y out, or pass validation=.")
        rows = WindowRows(x)
    elif y is None and (windows := rows_behind(x)) is not None:
        rows = windows.at(reachable(x)) if is_loader(x) else windows
    elif is_loader(x):
        rows = _loader_rows(x, y, subset, name, signature)
        rows.item_codes = codes_behind(x)
    elif loaders.padded_behind(x) is not None or isinstance(y, Padded):
        rows = _padded_rows(loaders.padded_if_ragged(x), y, subset, name, signature)
    elif not offers_arrow(x) and is_dataset(x, subset, of_parts=is_name(y) or signature.least > 1):
        rows = _dataset_rows(x, y, subset, name, signature)
        rows.item_codes = codes_behind(x)
    else:
        rows = _array_rows(x, y, name, signature)
    return rows if subset is None else rows.at(as_positions("subset", subset, rows.total))


def _has_entries(x: External, names: External) -> bool:
    """Whether a list of text is meant as names. Otherwise it is refused as targets."""
    if isinstance(x, Mapping):
        return names[0] in x
    return is_loader(x) or (not offers_arrow(x) and is_dataset(x) and len(x) != len(names))


def _loader_rows(
    x: External, y: External, subset: Subset | None, name: str, signature: Signature
) -> Rows:
    """Without a `subset`, the rows that its sampler can draw."""
    if is_stream(x):
        used = None  # Its rows are not counted until they are read.
    elif subset is None:
        used = reachable(x)
    else:
        used = as_positions("subset", subset, len(x.dataset))
    items = loaders.padded_if_ragged(loaders.dataset_of(name, x, used))
    read = _padded_rows if isinstance(items, Padded) or isinstance(y, Padded) else _dataset_rows
    return read(items, y, used, name, signature).at(used)


def _padded_rows(
    x: External, y: External, subset: Subset | None, name: str, signature: Signature
) -> ArrayRows:
    items, y = (PaddedItems.of(x, y), None) if isinstance(y, Padded) else (PaddedItems.of(x), y)
    rows = _dataset_rows(items, y, subset, name, signature)
    roles = rows.roles  # A few items of one length might suggest others.

    def read(items: PaddedItems, positions: np.ndarray | None) -> Rows:
        return _dataset_rows(items, y, positions, name, signature, roles).at(positions)

    rows.lengths = Lengths(items, read)
    return rows


def _dataset_rows(
    x: External,
    y: External,
    subset: Subset | None,
    name: str,
    signature: Signature,
    roles: Roles | None = None,
) -> ArrayRows:
    used = None
    if subset is not None and hasattr(x, "__len__"):  # `dataset_tables` refuses the rest.
        used = as_positions("subset", subset, len(x))
    target_name = y if is_name(y) else None
    inputs, targets, roles = dataset_tables(name, x, used, target_name, signature, roles)
    if y is not None and target_name is None:
        if targets is not None:
            raise TypeError(f"The items of {name} hold their own targets, so leave y out.")
        targets = as_table_in_place(_name_of_y(name), y)
        roles = dataclasses.replace(roles, suspects=())
    return ArrayRows(inputs, targets, roles.hint, roles=roles, target_name=target_name)


def _array_rows(x: External, y: External, name: str, signature: Signature) -> ArrayRows:
    y_name, hint = _name_of_y(name), _hint_at_a_dict(x)
    roles: Roles | None = None
    target_name = y if is_name(y) else None
    if split := split_frame(name, x, y, signature):
        x, y, target_name, hint = split
    if isinstance(x, Mapping):
        key = None if split else target_name
        roles = find_roles(name, [x], key, signature)
        x, under_key = roles.split(x)
        if key is not None:
            y = under_key
        elif y is not None and not split:
            roles = dataclasses.replace(roles, suspects=())
    elif target_name is not None and not split:
        raise TypeError(
            f"{y_name} must have a row for each example, but got the scalar {y!r}. It can name the "
            f"target only where {name} is a Dataset, a DataLoader, a dict or a frame."
        )
    if target_name is not None:
        y_name = f"{name}[{target_name!r}]"

    targets = None if y is None else as_table_in_place(y_name, y)
    named = {f"{name}[{key!r}]": x[key] for key in x} if isinstance(x, Mapping) else {name: x}
    for (first, data), (second, other) in itertools.combinations((named | {y_name: y}).items(), 2):
        warn_if_misaligned(second, other, first, data)
    inputs: Table | dict[str, Table]
    try:
        inputs = _named_tables(name, x) if isinstance(x, Mapping) else as_table_in_place(name, x)
    except ValueError as error:
        if not hint:
            raise
        raise ValueError(f"{error}{hint}") from error
    return ArrayRows(inputs, targets, hint, roles=roles, target_name=target_name)


def _name_of_y(name: str) -> str:
    return name.removesuffix("x") + "y"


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
