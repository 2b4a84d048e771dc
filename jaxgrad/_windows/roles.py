"""Which columns are inputs, targets, ids and times, and whether one gives a target away."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.columns import Column, library_of
from jaxgrad._data.frames import Frame
from jaxgrad._data.indices import slabs, spread_over
from jaxgrad._data.tables import Table, as_table, warn_if_misaligned
from jaxgrad._data.text import first_misfit
from jaxgrad._windows.categories import (
    IF_CATEGORY,
    CategoryColumn,
    find_categories,
    holds_numbers,
    holds_times,
    is_categorical,
    read_categories,
    text_categories,
)
from jaxgrad._windows.lazy import columns_table

Names = str | Sequence[Hashable]
"""The name of a column or of an index level, or a list of them."""

_ByOption = dict[str, list[Hashable]]
"""The columns that each argument of `Windows` names."""
_ROLES = {"inputs": "past", "future": "future", "static": "static"}
_APART = ("future", "targets"), ("static", "targets"), ("time", "groups"), ("time", "categorical")
_ENTRIES = ("past", "observed", "future", "static", "targets")
_LABEL_IS_INPUT = (
    "With horizon=0 a window is labelled by its own last row, and column {} of the inputs is that "
    "label, so a model can copy it. Name the columns that it should see in inputs=."
)


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    """The caller's data, taken apart. Every table has the rows as they were given."""

    frame: Frame
    inputs: dict[str, Table]
    """Always "past", and "future" and "static" if there are any."""
    input_names: list[Hashable]
    """The columns of "past", as the frame names them."""
    targets: Table
    groups: list[Column]
    time: Column | None
    unused: list[Hashable]
    """The columns that have no role."""
    target_channels: tuple[int, ...] | None
    """The channel of "past" that holds each target column, if all of them are there."""
    target_names: tuple[str, ...]
    """What a table of forecasts calls each value in a row of the targets."""
    categories: dict[str, CategoryColumn]
    """They are in no table of `inputs`. `targets` holds the places of one that is the label."""
    named: dict[str, Any]
    """The columns of each role, as a `WindowSpec` has them."""


def assign_roles(
    series: External,
    targets: External,
    *,
    groups: External,
    time: External,
    inputs: Names | None,
    future: Names | None,
    static: Names | None,
    categorical: Names | None,
    is_labelled: bool,
) -> ColumnRoles:
    """`is_labelled` says that a window's target is its own last row."""
    frame = Frame("series", series)
    if _is_list(groups) and not len(groups):  # As code that builds the list of ids may pass.
        groups = None
    either = {"targets": targets, "groups": groups, "time": time}
    by_name = {"inputs": inputs, "future": future, "static": static, "categorical": categorical}
    names = _columns_by_option(frame, either, by_name)
    label = _label(frame, targets, names, is_labelled=is_labelled)
    if label and inputs is None:
        names["inputs"] = [name for name in names["inputs"] if name not in names["targets"]]

    coded = _coded_inputs(frame, names)
    if time is None and groups is None:
        _warn_of_ids({name: coded[name] for name in coded if name not in names["categorical"]})
    numeric = {
        role: [n for n in names[option] if n not in coded] for option, role in _ROLES.items()
    }
    if frame.columns and not numeric["past"]:
        raise ValueError(
            "The windows need a column of numbers, but there are only categories and labels. Add "
            "one, which may be a constant."
        )
    past = _table("series", frame, numeric["past"], has_time=time is not None)
    tables = {"past": past}
    for option in ("future", "static"):
        if numeric[option]:
            tables[option] = _table(option, frame, numeric[option], has_time=time is not None)

    target_names, is_flat = names["targets"], isinstance(targets, str | int | np.integer)
    # A column that is known ahead needs no forecast.
    if targets is None and set(numeric["past"]) & set(names["future"]):
        target_names = [name for name in numeric["past"] if name not in names["future"]]
        if not target_names:
            raise ValueError("Every input is also in future, so name the column to forecast.")
    categories = {str(name): coded[name] for name in sorted(coded, key=str)}
    if label:
        name = _add_label(categories, *label, may_be_input=inputs is not None)
        y = categories[name].as_table("targets", name, is_flat=is_flat or not target_names)
    elif is_flat:
        # One name gives a flat column, and a list of names an axis of columns.
        y = as_table("targets", frame.column(target_names[0]).values)
        y = dataclasses.replace(y, columns=(str(target_names[0]),))
    elif target_names:
        y = columns_table("targets", frame, target_names)
    else:
        y = past if targets is None else as_table("targets", targets)
    if len(past) != len(y):
        raise ValueError(f"series has {len(past)} rows, but targets has {len(y)}.")

    for option, values in either.items():
        warn_if_misaligned(option, values, "series", series)
    # By value, since targets that are passed as an array have no names to go by.
    channels = {} if label else _channels_of(y, past)
    if is_labelled and inputs is None:
        _warn_if_label_is_input(y, past, channels, is_named=bool(target_names))
    if "future" in tables:
        _refuse_target_in_future(y, tables["future"])
    used = {name for option in names if option != "time" for name in names[option]}
    times = _columns(frame, "time", time, names["time"], len(past))
    value_names = _names_of_values(y, series if targets is None else targets)

    names["categorical"] = list(dict.fromkeys([*coded, *(target_names if label else ())]))
    named: dict[str, Any] = {option: tuple(map(str, each)) for option, each in names.items()}
    named |= {
        "targets": named["targets"][0] if is_flat else named["targets"],
        "by_value": tuple(each for each in either if either[each] is not None and not names[each]),
        "target_names": () if value_names[:1] in (("target",), ("target_0",)) else value_names,
    }
    return ColumnRoles(
        frame=frame,
        inputs=tables,
        input_names=numeric["past"],
        targets=y,
        groups=_columns(frame, "groups", groups, names["groups"], len(past)),
        time=times[0] if times else None,
        unused=[name for name in frame.columns if name not in used and frame.has_names],
        target_channels=tuple(channels.values()) if len(channels) == _width(y) else None,
        target_names=value_names,
        categories=categories,
        named=named,
    )


def _columns_by_option(
    frame: Frame, either: dict[str, External], by_name: dict[str, Names | None]
) -> _ByOption:
    """With the default for `inputs`. The options in `either` may hold values instead of names."""
    given = {option: each for option, each in either.items() if _are_names(frame, each)}
    given |= {option: each for option, each in by_name.items() if each is not None}
    names: _ByOption = {option: [] for option in (*either, *by_name)}
    names |= {option: _names(frame, option, each) for option, each in given.items()}
    for option, other in _APART:
        _require_apart(option, names[option], other, names[other])
    if len(names["time"]) > 1:
        raise ValueError(
            f"time must name one column, but names {checks.listing(names['time'])}. Join them "
            "first, with pandas.to_datetime or polars.datetime."
        )
    if "inputs" not in given:
        set_aside = {*names["groups"], *names["time"], *names["static"]}
        names["inputs"] = [name for name in frame.columns if name not in set_aside]
    if not names["inputs"] and (frame.columns or "inputs" in given):
        raise ValueError("No column is left for the windows to hold. Name one or more in inputs=.")
    placed = {name for option in names if option != "categorical" for name in names[option]}
    names["inputs"] += [name for name in names["categorical"] if name not in placed]
    return names


def _coded_inputs(frame: Frame, names: _ByOption) -> dict[Hashable, CategoryColumn]:
    """The categories in `x`, with their roles. An id that is named as one is static."""
    every = dict.fromkeys(name for option in _ROLES for name in names[option])
    named = [name for name in names["categorical"] if name in every or name in names["groups"]]
    static = [*names["static"], *names["groups"]]
    found = find_categories(frame, [*every], named=named, static=static, targets=names["targets"])
    for name, column in found.items():
        if name in _ENTRIES:
            raise ValueError(
                f"A category is an entry of x under its own name, and {name!r} has another meaning "
                "there. Rename the column."
            )
        roles = tuple(role for option, role in _ROLES.items() if name in names[option])
        found[name] = dataclasses.replace(column, roles=("static",) if name in static else roles)
    return found


def _add_label(
    categories: dict[str, CategoryColumn], name: str, label: CategoryColumn, *, may_be_input: bool
) -> str:
    """Gives the name that it has among the categories."""
    twin = categories.get(name)
    if twin and not (twin.values == label.values and np.array_equal(twin.places, label.places)):
        name, twin = f"{name}_target", None  # Such as an input that was shifted by a step.
    if twin and not may_be_input:
        checks.warn(_LABEL_IS_INPUT.format(repr(name)))
    categories[name] = dataclasses.replace(label, roles=(*(twin.roles if twin else ()), "targets"))
    return name


def _label(
    frame: Frame, targets: External, by_option: _ByOption, *, is_labelled: bool
) -> tuple[str, CategoryColumn] | None:
    """The target and its name, if it is one column of categories."""
    names, named = by_option["targets"], by_option["categorical"]
    if len(names) == 1:
        column = frame.column(names[0])
    elif not names and _is_one_column(targets):
        column = Column.of(getattr(targets, "name", None) or "target", targets)
    else:
        column = None
    found: CategoryColumn | None
    if coded := [name for name in names if name in named]:
        found = read_categories(frame.column(coded[0]))
    elif column is None or column.is_typed or holds_numbers(column):
        return None
    elif (found := text_categories(column, is_categorical(frame, column))) is None:
        return None
    if column is None or not is_labelled:
        name, row = coded[0] if column is None else column.name, int(np.argmax(found.places > 0))
        raise TypeError(
            f"The target {name!r} holds categories, such as {checks.listing(found.values[:1])} at "
            f"row {row}, and only numbers can be forecast. To classify windows by it, pass it as "
            "the only target, with horizon=0."
        )
    return str(column.name), found


def _is_one_column(given: External) -> bool:
    """Told without reading it, which a stream allows only once."""
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], str)
    return len(getattr(given, "shape", ())) == 1 or hasattr(given, "dictionary_encode")


def _warn_of_ids(coded: dict[Hashable, CategoryColumn]) -> None:
    """Without times, nothing else shows that a frame holds one series after another."""
    for name, column in coded.items():
        runs = 1 + np.count_nonzero(np.diff(column.places))
        if 1 < runs == len(column.values):
            checks.warn(
                f"Each value of {name!r} is one run of rows, and windows cross from one into the "
                f"next. If it tells series apart, name it in groups=. {IF_CATEGORY}"
            )


def _is_list(given: External) -> bool:
    is_index = library_of(given) == "pandas" and hasattr(given, "nlevels")
    return is_index or isinstance(given, list | tuple)


def _are_names(frame: Frame, given: External) -> bool:
    """Whether an option names columns or levels, and does not hold a value for each row."""
    if isinstance(given, str | int | np.integer):
        return True
    if not _is_list(given) or not len(given):
        return False
    is_one_per_row = len(given) == len(frame)
    if isinstance(given, list | tuple) and isinstance(given[0], str):
        # Text of another length can only be names, so a misspelt one is reported as such.
        return not is_one_per_row or all(map(frame.has, given))
    return frame.has_names and not is_one_per_row and all(map(frame.has, given))


def _names(frame: Frame, option: str, given: External) -> list[Hashable]:
    """The one or more columns or index levels that an option names."""
    if isinstance(given, set | frozenset):
        raise TypeError(f"{option} needs its columns in an order. Pass a list, not a set.")
    # Under a MultiIndex of columns, one name is a tuple.
    is_one = np.isscalar(given) or (isinstance(given, tuple) and frame.has(given))
    names: list[External] = [given] if is_one else list(given)
    if frame.library == "pyarrow":  # Arrow itself takes a position for a name.
        by_position = dict(enumerate(frame.columns))
        names = [by_position.get(name, name) for name in names]
    unknown = [name for name in names if not frame.has(name)]
    if not unknown:
        return names
    index = f" Its index has {checks.listing(frame.levels)}." if frame.levels else ""
    if not frame.has_names and isinstance(unknown[0], str):
        raise TypeError(f"{option} names a column, but the series is not a DataFrame.{index}")
    raise ValueError(
        f"{option} names {checks.listing(unknown, 8)}, but the series has the columns "
        f"{checks.listing(frame.columns)}.{index}"
    )


def _require_apart(
    option: str, names: Sequence[Hashable], other: str, others: Sequence[Hashable]
) -> None:
    shared = [name for name in names if name in others]
    if shared:
        why = " The model would be given its own answer." if other == "targets" else ""
        raise ValueError(
            f"{option} and {other} both name {checks.listing(shared)}.{why} Take it out of one."
        )


def _table(option: str, frame: Frame, names: Sequence[Hashable], *, has_time: bool) -> Table:
    """A column that is not numbers is refused with the role that it may have been meant for."""
    try:
        return columns_table(option, frame, names)
    except TypeError as error:
        refusal = error
    for name in names if frame.has_names else ():
        column = frame.column(name)
        try:
            as_table(option, column.values)
        except TypeError:
            leave_out = "leave it out with inputs=" if option == "series" else "leave it out"
            if holds_times(column):
                cure = "Convert it to a number" if has_time else f"Pass time={name!r}"
                raise TypeError(
                    f"Column {name!r} of {option} holds dates or durations, not numbers: it has "
                    f"{str(column.item(0))!r} at row 0. {cure}, or {leave_out}."
                ) from None
            cure = IF_CATEGORY if "text" in str(refusal) else ""
            if option == "series" and first_misfit(column.numpy()) is None:
                cure += f" If it tells series apart, name it in groups=. Or {leave_out}."
            raise TypeError(f"{refusal} {cure.strip()}".strip()) from None
    raise refusal


def _columns(
    frame: Frame, option: str, given: External, names: Sequence[Hashable], total: int
) -> list[Column]:
    """The columns that an option names, or the values that it holds."""
    if given is None or names:
        return [frame.column(name) for name in names]
    beside = Frame(option, given)
    if option == "groups" and beside.has_names:
        columns, shape = list(beside.each_column()), beside.shape[:1]
    else:
        name = getattr(given, "name", None) or ("series" if option == "groups" else "time")
        columns, shape = [Column(name, beside.data)], beside.shape
    if shape != (total,):
        what = "a series id" if option == "groups" else "a time"
        raise ValueError(
            f"{option} must give {what} for each of the {total} rows, but has shape {shape}."
        )
    return [Column.of(*column) for column in columns]


def _names_of_values(y: Table, given: External) -> tuple[str, ...]:
    if y.columns is not None:
        return y.columns
    if y.values.ndim == 1:
        return (str(getattr(given, "name", None) or "target"),)
    return tuple(f"target_{i}" for i in range(y.row_size))


def _channels_of(y: Table, x: Table) -> dict[int, int]:
    """For each column of `y` that is also in `x`, value for value, its place there."""
    if y is x:
        return {i: i for i in range(_width(x))}
    if x.values.ndim > 2 or y.values.ndim > 2:
        return {}
    # A sample rules out most pairs, so that few columns are compared in full.
    sample = spread_over(len(x), 64)
    x_sample, y_sample = (each.take(sample).reshape(len(sample), _width(each)) for each in (x, y))
    found = {}
    for i in range(_width(y)):
        wanted = y_sample[:, i, None]
        is_alike = (x_sample == wanted) | (np.isnan(x_sample) & np.isnan(wanted))
        alike = np.flatnonzero(is_alike.all(axis=0)).tolist()
        alike.sort(key=lambda j: x.column_name(j) != y.column_name(i))  # Its namesake first.
        for j in alike:
            parts = slabs(len(x), max(_width(x), _width(y)))
            if all(_are_equal(_cells(x, j, part), _cells(y, i, part)) for part in parts):
                found[i] = j
                break
    return found


def _warn_if_label_is_input(y: Table, x: Table, channels: dict[int, int], is_named: bool) -> None:
    if is_named:  # Then it is the same column, even if it is constant.
        channel = next(iter(channels.values()), None)
    else:
        channel = _first_giveaway(y, channels)
    if channel is not None:
        checks.warn(_LABEL_IS_INPUT.format(x.column_name(channel)))


def _refuse_target_in_future(y: Table, future: Table) -> None:
    channel = _first_giveaway(y, _channels_of(y, future))
    if channel is not None:
        raise ValueError(
            f"Column {future.column_name(channel)} of future equals the targets. The model would "
            "be given its own answer. Take it out of future."
        )


def _first_giveaway(y: Table, channels: dict[int, int]) -> int | None:
    """The first of these inputs that gives a target away. Equal constants may be chance."""
    for i, j in channels.items():
        low, high = np.inf, -np.inf
        for part in slabs(len(y), _width(y)):
            values = _cells(y, i, part)
            low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
            if low < high:
                return j
    return None


def _cells(table: Table, number: int, part: slice) -> np.ndarray:
    """Some rows of a column, since the whole of a memmap's may not fit in memory."""
    return table.take(part).reshape(-1, _width(table))[:, number]


def _are_equal(ours: np.ndarray, theirs: np.ndarray) -> bool:
    # The second test is far slower.
    return np.array_equal(ours, theirs) or np.array_equal(ours, theirs, equal_nan=True)


def _width(table: Table) -> int:
    return table.values.shape[-1] if table.values.ndim > 1 else 1
