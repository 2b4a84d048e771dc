"""Splits and folds: parts of some windows, cut in time.

A cut of any kind becomes the stored row at which it falls in each series. A part is then the
windows whose targets lie between two such rows.
"""

import itertools
import numbers
from collections.abc import Sequence

import numpy as np

from jaxgrad._base import checks
from jaxgrad._windows.calendar import EvenTimeline, Timeline
from jaxgrad._windows.layout import Labels
from jaxgrad._windows.stored import StoredWindows
from jaxgrad._windows.times import read_moment


def split(whole: StoredWindows, labels: Labels, cuts: Sequence[object]) -> list[StoredWindows]:
    if any(isinstance(cut, list | tuple) or getattr(cut, "ndim", 0) for cut in cuts):
        raise TypeError("split takes each cut as an argument of its own. Pass split(*cuts).")
    timeline = labels.timeline
    # NumPy registers its durations as integers.
    are_numbers = all(
        isinstance(cut, numbers.Real) and not isinstance(cut, np.timedelta64) for cut in cuts
    )
    are_whole = are_numbers and all(isinstance(cut, numbers.Integral) for cut in cuts)
    counts_time = timeline is not None and whole.facts.has_time and timeline.times.kind == "number"
    are_times = not are_numbers or (are_whole and counts_time)
    if not cuts or not are_times:
        bounds = _bounded(whole, _rows_at_numbers(whole, cuts))
        if timeline is not None:
            _warn_if_parts_overlap(whole, bounds, timeline, labels)
    elif timeline is None:
        raise TypeError(
            f"Cuts must be numbers, since these windows have no times, but got {cuts}. To cut at "
            "a date, pass time= to Windows."
        )
    else:
        bounds = _bounded(whole, _rows_at_times(whole, timeline, cuts))
    return [whole.between(low, high) for low, high in itertools.pairwise(bounds)]


def folds(
    whole: StoredWindows, labels: Labels, count: int, size: int | None
) -> list[tuple[StoredWindows, StoredWindows]]:
    needed = len(whole.source.geometry.target_offsets)
    count = checks.integer("n", count)
    size = needed if size is None else checks.integer("size", size, minimum=needed)
    firsts, (low, high) = whole.layout.firsts, whole.own_rows

    def cut(steps: int) -> np.ndarray:
        if labels.timeline is None:
            return np.clip(high - steps, low, high)
        places = labels.timeline.rows_before_last(steps, low - firsts, high - firsts)
        return np.clip(firsts + places, low, high)

    pairs = []
    for i in range(count):
        later = count - 1 - i
        start = cut((later + 1) * size)
        stop = cut(later * size) if later else high
        train, test = whole.between(low, start), whole.between(start, stop)
        if not len(train.starts):
            raise ValueError(
                f"{count} folds of {size} steps leave no window to train the first on. Pass a "
                "smaller n or size."
            )
        if not len(test.starts):
            or_stride = ", or stride=1 to Windows" if whole.facts.spec.stride > 1 else ""
            raise ValueError(
                f"Fold {i} has no window to test on: none has all its targets in the fold's {size} "
                f"steps, with nothing missing. Pass a larger size{or_stride}."
            )
        pairs.append((train, test))
    _warn_if_stride_skips_series([test for _, test in pairs], size)
    return pairs


def _bounded(whole: StoredWindows, rows: np.ndarray) -> np.ndarray:
    """The rows of the cuts, kept within this part, between its own first row and its end."""
    low, high = whole.own_rows
    return np.concatenate([[low], np.clip(rows.astype(np.int64), low, high), [high]])


def _rows_at_numbers(whole: StoredWindows, cuts: Sequence[object]) -> np.ndarray:
    (low, high), layout = whole.own_rows, whole.layout
    values = np.array([checks.number("A cut", cut) for cut in cuts])
    if not cuts or np.any(np.diff(values) <= 0):
        raise ValueError(
            f"split needs one or more rising cuts, but got {cuts}. Fractions are cumulative: "
            "split(0.6, 0.8) gives 60%, 20% and 20%."
        )
    is_whole = [isinstance(cut, numbers.Integral) for cut in cuts]
    if all(is_whole):
        longest = (layout.edges[1:] - layout.firsts).max()
        if values[-1] > longest:
            raise ValueError(f"The cut {cuts[-1]} is past the end: there are {longest} rows.")
        return layout.firsts + values[:, None]
    if any(is_whole) or values[-1] > 1:
        raise ValueError(
            f"Cuts must be all row positions or all fractions up to 1, but got {cuts}."
        )
    rows = np.minimum(high, layout.known_ends) - low
    return low + np.floor(values[:, None] * rows + 1e-6)  # 0.29 * 100 < 29.


def _rows_at_times(whole: StoredWindows, timeline: Timeline, cuts: Sequence[object]) -> np.ndarray:
    moments = [read_moment(cut, timeline.times) for cut in cuts]
    if np.any(np.diff(moments) <= 0):
        raise ValueError(f"split needs rising cuts, but got {cuts}.")
    firsts, show = whole.layout.firsts, timeline.times.show
    series, lengths = np.arange(len(firsts)), whole.layout.edges[1:] - firsts
    first = timeline.moments(series, np.zeros_like(lengths)).min()
    last = timeline.moments(series, lengths - 1).max()
    # A cut may be one step past the last row, if the calendar tells when that is.
    end = timeline.moments(series, lengths).max() if isinstance(timeline, EvenTimeline) else last
    for cut, moment in zip(cuts, moments, strict=True):
        if not first <= moment <= end:
            is_number = timeline.times.kind == "number"
            hint = " A whole number is a time here, not a row." if is_number else ""
            raise ValueError(
                f"The cut {cut} is outside the series, which runs from {show(first)} to "
                f"{show(last)}.{hint}"
            )
    return firsts + np.stack([timeline.rows_before(moment) for moment in moments])


def _warn_if_parts_overlap(
    whole: StoredWindows, bounds: np.ndarray, timeline: Timeline, labels: Labels
) -> None:
    places = bounds - whole.layout.firsts
    for cut in places[1:-1]:
        before, after = np.flatnonzero(cut > places[0]), np.flatnonzero(cut < places[-1])
        if not len(before) or not len(after):
            continue
        last = timeline.moments(before, cut[before] - 1).max()
        first = timeline.moments(after, cut[after]).min()
        if last >= first:
            show, is_number = timeline.times.show, timeline.times.kind == "number"
            cure = f"split({show(first) if is_number else repr(show(first))})"
            if is_number and not whole.facts.has_time:
                cure += f" after time={labels.time_name!r}"
            checks.warn(
                "Rows and fractions count within each series, so these parts overlap in time: one "
                f"runs to {show(last)}, and a later one starts at {show(first)}. A model could "
                f"learn the future from another series. Cut at one time for all, as in {cure}."
            )
            return


def _warn_if_stride_skips_series(tests: Sequence[StoredWindows], size: int) -> None:
    """Starts count from each series' first row, so a short fold can fall between two of them."""
    geometry, stride, layout = tests[0].source.geometry, tests[0].facts.spec.stride, tests[0].layout
    enough = len(geometry.target_offsets) + stride - 1
    if size >= enough:
        return
    for i, test in enumerate(tests):
        low, high = test.own_rows
        is_skipped = (high - low == size) & (high - layout.edges[:-1] >= geometry.span)
        is_skipped &= np.diff(test.starts.searchsorted(layout.edges)) == 0
        if is_skipped.any():
            checks.warn(
                f"With stride={stride}, fold {i} tests no window of {is_skipped.sum():,} series "
                f"that cover it. Pass size={enough} or more, or stride=1 to Windows."
            )
            return
