"""The order in which rows are stored."""

import numpy as np

from jaxgrad._data.series import Layout
from jaxgrad._data.tables import library_of, to_numpy
from jaxgrad._types import External


def layout_of(groups: External, total: int) -> Layout:
    """Puts each series' rows together, the series in order of first appearance."""
    if groups is None or total == 0:
        return Layout(np.array([0, total]), np.array([total]))
    ids = to_numpy("groups", groups)
    if ids.shape != (total,):
        raise ValueError(
            f"groups must give a series id for each of the {total} rows, but has shape {ids.shape}."
        )
    try:
        _, first, codes = np.unique(ids, return_index=True, return_inverse=True)
        complete = not np.any(ids != ids)
    except TypeError:
        complete = False
    if not complete:
        raise ValueError("groups has missing ids, or ids of mixed types. Give every row an id.")
    codes = np.argsort(np.argsort(first))[codes]
    edges = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    together = np.all(codes[1:] >= codes[:-1])
    return Layout(edges, edges[1:], None if together else np.argsort(codes, kind="stable"))


def check_time_index(series: External, layout: Layout) -> None:
    """Refuses a pandas time index that does not rise within each series."""
    if library_of(series) != "pandas":
        return
    for level in range(series.index.nlevels):
        index = series.index.get_level_values(level)
        if not type(index).__name__.startswith(("Datetime", "Period", "Timedelta")):
            continue
        times = index.asi8 if layout.order is None else index.asi8[layout.order]
        stalls = np.setdiff1d(np.flatnonzero(times[1:] <= times[:-1]) + 1, layout.edges)
        if len(stalls):
            before, row = layout.given(np.array([stalls[0] - 1, stalls[0]]))
            raise ValueError(
                f"The time index does not rise at row {row}: {index[row]} follows {index[before]}. "
                "Sort it and drop repeats, or pass groups= if the rows hold several series."
            )
