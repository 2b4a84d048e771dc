"""Which columns are inputs, targets, ids and times, and whether one gives a target away."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.columns import Column, library_of
from jaxgrad._data.frames import Frame
from jaxgrad._data.indices import spread_over
from jaxgrad._data.tables import Table, as_table, warn_if_misaligned
from jaxgrad._data.text import first_misfit, kind_of_text
from jaxgrad._windows.times import readings_of

Names = str | Sequence[Hashable]
"""The name of a column or of an index level, or a list of them."""


@dataclasses.dataclass(frozen=True)
class Roles:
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
    frame = Frame("series", series)
    if _is_list(groups) and not len(groups):  # As code that builds the list of ids may pass.
        groups = None
    group_names = _names(frame, "groups", groups) if _are_names(frame, groups) else []
    time_names = _names(frame, "time", time) if _are_names(frame, time) else []
    target_names = _names(frame, "targets", targets) if _are_names(frame, targets) else []
    future_names = [] if future is None else _names(frame, "future", future)
    static_names = [] if static is None else _names(frame, "static", static)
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
        input_names = _names(frame, "inputs", inputs)
    if not input_names and (frame.columns or inputs is not None):
        raise ValueError("No column is left for the windows to hold. Name one or more in inputs=.")
    past = _table("series", frame, input_names, has_time=time is not None)
    tables = {"past": past}
    for option, names in (("future", future_names), ("static", static_names)):
        if names:
            tables[option] = _table(option, frame, names, has_time=time is not None)

    # A column that is known ahead needs no forecast.
    if targets is None and set(input_names) & set(future_names):
        target_names = [name for name in input_names if name not in future_names]
        if not target_names:
            raise ValueError("Every input is also in future, so name the column to forecast.")
    if isinstance(targets, str | int | np.integer):
        # One name gives a flat column, and a list of names an axis of columns.
        y = as_table("targets", frame.column(target_names[0]).values)
        y = dataclasses.replace(y, columns=(str(target_names[0]),))
    elif target_names:
        y = as_table("targets", frame.select(target_names))
    else:
        y = past if targets is None else as_table("targets", targets)
    if len(past) != len(y):
        raise ValueError(f"series has {len(past)} rows, but targets has {len(y)}.")

    for option, values in (("targets", targets), ("groups", groups), ("time", time)):
        warn_if_misaligned(option, values, "series", series)
    # By value, since targets that are passed as an array have no names to go by.
    channels = _channels_of(y, past)
    if is_labelled and inputs is None:
        _warn_if_label_is_input(y, past, channels, is_named=bool(target_names))
    if "future" in tables:
        _refuse_target_in_future(y, tables["future"])
    used = {*input_names, *target_names, *group_names, *future_names, *static_names}
    times = _columns(frame, "time", time, time_names, len(past))
    return Roles(
        frame=frame,
        inputs=tables,
        input_names=input_names,
        targets=y,
        groups=_columns(frame, "groups", groups, group_names, len(past)),
        time=times[0] if times else None,
        unused=[name for name in frame.columns if name not in used and frame.has_names],
        target_channels=tuple(channels.values()) if len(channels) == _width(y) else None,
        target_names=_names_of_values(y, series if targets is None else targets),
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
        return as_table(option, frame.select(names))
    except TypeError as error:
        refusal = error
    for name in names if frame.has_names else ():
        column = frame.column(name)
        try:
            as_table(option, column.values)
        except TypeError:
            leave_out = "leave it out with inputs=" if option == "series" else "leave it out"
            if _holds_times(column):
                cure = "Convert it to a number" if has_time else f"Pass time={name!r}"
                raise TypeError(
                    f"Column {name!r} of {option} holds dates or durations, not numbers. {cure}, "
                    f"or {leave_out}."
                ) from None
            if option == "series" and _may_hold_ids(column.numpy()):
                cure = f"If it tells series apart, name it in groups=. Or {leave_out}."
                raise TypeError(f"{refusal} {cure}") from None
            break
    raise refusal


def _may_hold_ids(values: np.ndarray) -> bool:
    return kind_of_text(values) == "labels" or first_misfit(values) is None


def _holds_times(column: Column) -> bool:
    try:
        sample = column.take(spread_over(len(column.values), 16))
        return readings_of(sample)[0].type.kind != "number"
    except ValueError:
        return False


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
    xs, ys = (np.asarray(each.values).reshape(len(each), _width(each)) for each in (x, y))
    # A sample rules out most pairs, so that few columns are compared in full.
    sample = spread_over(len(x), 64)
    x_sample, y_sample = xs[sample], ys[sample]
    found = {}
    for i in range(_width(y)):
        wanted = y_sample[:, i, None]
        is_alike = (x_sample == wanted) | (np.isnan(x_sample) & np.isnan(wanted))
        alike = np.flatnonzero(is_alike.all(axis=0)).tolist()
        alike.sort(key=lambda j: x.column_name(j) != y.column_name(i))  # Its namesake first.
        for j in alike:
            if np.array_equal(xs[:, j], ys[:, i], equal_nan=True):
                found[i] = j
                break
    return found


def _warn_if_label_is_input(y: Table, x: Table, channels: dict[int, int], is_named: bool) -> None:
    if is_named:  # Then it is the same column, even if it is constant.
        channel = next(iter(channels.values()), None)
    else:
        channel = _first_giveaway(y, channels)
    if channel is not None:
        checks.warn(
            f"With horizon=0 a window is labelled by its own last row, and column "
            f"{x.column_name(channel)} of the inputs is that label, so a model can copy it. Name "
            "the columns that it should see in inputs=."
        )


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
        values = np.asarray(y.values).reshape(len(y), _width(y))[:, i]
        if len(values) and np.fmin.reduce(values) < np.fmax.reduce(values):
            return j
    return None


def _width(table: Table) -> int:
    return table.values.shape[-1] if table.values.ndim > 1 else 1
