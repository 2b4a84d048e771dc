"""Finds the targets among the inputs, and says so where that gives the answer away."""

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.indices import spread_over
from jaxgrad._data.tables import Table


def width(table: Table) -> int:
    return table.values.shape[-1] if table.values.ndim > 1 else 1


def channels_of(y: Table, x: Table) -> dict[int, int]:
    """For each column of `y` that is also in `x`, value for value, its place there."""
    if y is x:
        return {i: i for i in range(width(x))}
    if x.values.ndim > 2 or y.values.ndim > 2:
        return {}
    xs, ys = (np.asarray(each.values).reshape(len(each), width(each)) for each in (x, y))
    sample = spread_over(len(x), 64)
    x_sample, y_sample = xs[sample], ys[sample]
    found = {}
    for i in range(width(y)):
        wanted = y_sample[:, i, None]
        is_alike = (x_sample == wanted) | (np.isnan(x_sample) & np.isnan(wanted))
        alike = np.flatnonzero(is_alike.all(axis=0)).tolist()
        alike.sort(key=lambda j: x.column_name(j) != y.column_name(i))  # Its namesake first.
        equal = (j for j in alike if np.array_equal(xs[:, j], ys[:, i], equal_nan=True))
        if (j := next(equal, None)) is not None:
            found[i] = j
    return found


def _first_giveaway(y: Table, channels: dict[int, int]) -> int | None:
    """The first of these inputs that gives a target away. Equal constants may be chance."""
    for i, j in channels.items():
        values = np.asarray(y.values).reshape(len(y), width(y))[:, i]
        if len(values) and np.fmin.reduce(values) < np.fmax.reduce(values):
            return j
    return None


def warn_if_label_is_input(y: Table, x: Table, channels: dict[int, int], is_named: bool) -> None:
    channel = next(iter(channels.values()), None) if is_named else _first_giveaway(y, channels)
    if channel is not None:
        checks.warn(
            f"With horizon=0 a window is labelled by its own last row, and column "
            f"{x.column_name(channel)} of the inputs is that label, so a model can copy it. Name "
            "the columns that it should see in inputs=."
        )


def refuse_target_in_future(y: Table, future: Table) -> None:
    channel = _first_giveaway(y, channels_of(y, future))
    if channel is not None:
        raise ValueError(
            f"Column {future.column_name(channel)} of future equals the targets. The model would "
            "be given its own answer. Take it out of future."
        )
