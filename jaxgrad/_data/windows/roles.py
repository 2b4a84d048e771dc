"""Which columns are inputs, targets, ids and times."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from jaxgrad._data import checks
from jaxgrad._data.indices import spread_over
from jaxgrad._data.tables import Table, as_table, require_loaded
from jaxgrad._data.windows.frames import Column, Frame, as_column
from jaxgrad._types import External

Names = str | Sequence[Hashable]
"""The name of a column or of an index level, or a list of them."""


@dataclasses.dataclass(frozen=True)
class Roles:
    """The caller's data, taken apart. Every table has the rows as they were given."""

    frame: Frame
    inputs: dict[str, Table]
    """Always "past", and "future" and "static" if there are any."""
    targets: Table
    groups: list[Column]
    time: Column | None
    target_channels: tuple[int, ...] | None
    """The channel of "past" that holds each target column, if all of them are there."""
    target_names: tuple[str, ...]
    """What a table of forecasts calls each value in a row of the targets."""


def assign_roles(
    series: External,
    targets: External,
    *,
    groups: External,
    time: External,
    inputs: Names | None,
    future: Names | None,
    static: Names | None,
    is_labelled: bool,
) -> Roles:
    """`is_labelled` says that a window's target is its own last row."""
    require_loaded("series", series)
    frame = Frame(series)
    group_names = frame.names("groups", groups) if _names_columns(frame, groups) else []
    time_names = frame.names("time", time) if _names_columns(frame, time) else []
    target_names = frame.names("targets", targets) if _names_columns(frame, targets) else []
    future_names = [] if future is None else frame.names("future", future)
    static_names = [] if static is None else frame.names("static", static)
    _require_apart("future", future_names, "targets", target_names)
    _require_apart("static", static_names, "targets", target_names)
    _require_apart("time", time_names, "groups", group_names)
    if len(time_names) > 1:
        raise ValueError(
            f"time must name one column, but names {checks.listing(time_names)}. Join them first, "
            "with pandas.to_datetime or polars.datetime."
        )

    if inputs is None:
        set_aside = {*group_names, *time_names, *static_names}
        input_names = [name for name in frame.columns if name not in set_aside]
    else:
        input_names = frame.names("inputs", inputs)
    if not input_names and (frame.columns or inputs is not None):
        raise ValueError("No column is left for the windows to hold. Name one or more in inputs=.")
    past = _past(frame, input_names)
    tables = {"past": past}
    for option, names in (("future", future_names), ("static", static_names)):
        if names:
            tables[option] = as_table(option, frame.select(names))

    if targets is None and set(input_names) & set(future_names):
        target_names = [name for name in input_names if name not in future_names]
        if not target_names:
            raise ValueError("Every input is also in future, so name the column to forecast.")
    if isinstance(targets, str):
        y = as_table("targets", frame.column(targets).values)
        y = dataclasses.replace(y, columns=(targets,))
    elif target_names:
        y = as_table("targets", frame.select(target_names))
    else:
        y = past if targets is None else as_table("targets", targets)
    if len(past) != len(y):
        raise ValueError(f"series has {len(past)} rows, but targets has {len(y)}.")

    channels = _channels_of(y, past)
    if is_labelled and inputs is None:
        _warn_if_label_is_input(y, past, channels, is_named=bool(target_names))
    if "future" in tables and not target_names:
        _refuse_target_in_future(y, tables["future"])
    times = _columns(frame, "time", time, time_names, len(past))
    return Roles(
        frame,
        tables,
        y,
        _columns(frame, "groups", groups, group_names, len(past)),
        times[0] if times else None,
        tuple(channels.values()) if len(channels) == _width(y) else None,
        _names_of_values(y, getattr(series if targets is None else targets, "name", None)),
    )


def _names_columns(frame: Frame, given: External) -> bool:
    """A list of text as long as the series holds its values, unless the columns have such names."""
    if isinstance(given, str):
        return True
    if not isinstance(given, list | tuple) or not given or not isinstance(given[0], str):
        return False
    return len(given) != len(frame.data) or all(frame.has(name) for name in given)


def _columns(
    frame: Frame, option: str, given: External, names: Sequence[Hashable], total: int
) -> list[Column]:
    if given is None or names:
        return [frame.column(name) for name in names]
    if option == "groups" and hasattr(given, "columns"):
        return [as_column(option, given[name], total, "series") for name in given.columns]
    return [as_column(option, given, total, "series" if option == "groups" else "time")]


def _past(frame: Frame, names: Sequence[Hashable]) -> Table:
    return as_table("series", frame.select(names))


def _require_apart(
    option: str, names: Sequence[Hashable], other: str, others: Sequence[Hashable]
) -> None:
    shared = [name for name in names if name in others]
    if shared:
        why = " The model would be given its own answer." if other == "targets" else ""
        raise ValueError(
            f"{option} and {other} both name {checks.listing(shared)}.{why} Take it out of one."
        )


def _width(table: Table) -> int:
    return table.values.shape[-1] if table.values.ndim > 1 else 1


def _channels_of(y: Table, x: Table) -> dict[int, int]:
    """For each column of `y` that is also in `x`, value for value, its place there."""
    if y is x:
        return {i: i for i in range(_width(x))}
    if x.values.ndim > 2 or y.values.ndim > 2:
        return {}
    xs, ys = (np.asarray(each.values).reshape(len(each), _width(each)) for each in (x, y))
    sample = spread_over(len(x), 64)
    x_sample, y_sample = xs[sample], ys[sample]
    found = {}
    for i in range(_width(y)):
        wanted = y_sample[:, i, None]
        is_alike = (x_sample == wanted) | (np.isnan(x_sample) & np.isnan(wanted))
        alike = np.flatnonzero(is_alike.all(axis=0)).tolist()
        alike.sort(key=lambda j: x.column_name(j) != y.column_name(i))  # Its namesake first.
        equal = (j for j in alike if np.array_equal(xs[:, j], ys[:, i], equal_nan=True))
        if (j := next(equal, None)) is not None:
            found[i] = j
    return found


def _first_telling(y: Table, channels: dict[int, int]) -> int | None:
    """The first of these inputs that gives a target away. Equal constants may be chance."""
    for i, j in channels.items():
        values = np.asarray(y.values).reshape(len(y), _width(y))[:, i]
        if len(values) and np.fmin.reduce(values) < np.fmax.reduce(values):
            return j
    return None


def _warn_if_label_is_input(y: Table, x: Table, channels: dict[int, int], is_named: bool) -> None:
    channel = next(iter(channels.values()), None) if is_named else _first_telling(y, channels)
    if channel is not None:
        checks.warn(
            f"With horizon=0 a window is labelled by its own last row, and column "
            f"{x.column_name(channel)} of the inputs is that label, so a model can copy it. Name "
            "the columns that it should see in inputs=."
        )


def _refuse_target_in_future(y: Table, future: Table) -> None:
    channel = _first_telling(y, _channels_of(y, future))
    if channel is not None:
        raise ValueError(
            f"Column {future.column_name(channel)} of future equals the targets. The model would "
            "be given its own answer. Take it out of future."
        )


def _names_of_values(y: Table, own_name: Hashable) -> tuple[str, ...]:
    if y.columns is not None:
        return y.columns
    if y.values.ndim == 1:
        return (str(own_name or "target"),)
    return tuple(f"target_{i}" for i in range(y.row_size))
