"""Columns of categories as they are stored, and the codes that a model is given for them.

A row holds its value's place among all of the column's values. A small table then takes a place
to its code. So another fold, or a model that knows other values, needs only another table.
"""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.indices import in_ranges, power_of_two_above, spread_over
from jaxgrad._data.questions import Categories, Category, Question
from jaxgrad._windows.calendar import EvenTimeline, Timeline, UnevenTimeline
from jaxgrad._windows.categories import CategoryColumn, loosely
from jaxgrad._windows.layout import Labels, SeriesLayout

NOT_STATIC = (
    "Column {} of static changes within a series: it has {} and {}. Pass it in inputs= or future=, "
    "or check that groups tells the series apart."
)
_FEWEST_CODES = 64
_OFTEN = 0.1
"""A column with this share of blanks, as of holidays' names, means something by them."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CodedColumn:
    places: jax.Array | np.ndarray
    """For each stored row, as in `CategoryColumn`."""
    codes: jax.Array
    """The code of each place. It is padded, so that a few more values change no shape."""
    roles: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def code_table(values: tuple[Category, ...], known: tuple[Category, ...]) -> jax.Array:
    table = np.zeros(max(_FEWEST_CODES, power_of_two_above(len(values) + 1)), np.int32)
    table[1 : len(values) + 1] = _codes(values, known)
    return jax.device_put(table)


def _codes(values: tuple[Category, ...], known: tuple[Category, ...]) -> list[int]:
    """A value is known if it reads the same, as 7 and "7" do, or is equal, as True and 1 are."""
    codes = {key: code for code, value in enumerate(known, 1) for key in (value, str(value))}
    return [codes.get(str(value)) or codes.get(value, 0) for value in values]


def categories_of(coded: Mapping[str, CodedColumn], labels: Labels) -> Categories:
    """The values that have a code, in the order of their codes."""
    found = {}
    for name, column in coded.items():
        codes = np.asarray(column.codes)
        places = np.argsort(codes)[np.sum(codes == 0) :]
        found[name] = tuple(labels.values[name][place - 1] for place in places)
    return found


def seen_before(
    stops: np.ndarray, coded: Mapping[str, CodedColumn], layout: SeriesLayout, labels: Labels
) -> Categories:
    """The values that any series i has before row stops[i], by when they first came, then sorted.

    So later rows change nothing, and a later cut only adds codes to those of an earlier one.
    """
    if not coded:
        return {}
    is_seen = in_ranges(layout.edges[-1], layout.firsts.clip(max=stops), stops)
    ranks = _ranks_in_time(layout, labels.timeline)[is_seen]
    never, found = np.iinfo(ranks.dtype).max, {}
    for name, column in coded.items():
        values = labels.values[name]
        first = np.full(len(values) + 1, never)
        np.minimum.at(first, np.asarray(column.places)[: len(is_seen)][is_seen], ranks)
        pairs = zip(first[1:].tolist(), values, strict=True)
        seen = sorted((at, isinstance(value, str), value) for at, value in pairs if at < never)
        found[name] = tuple(value for _, _, value in seen)
    return found


def _ranks_in_time(layout: SeriesLayout, timeline: Timeline | None) -> np.ndarray:
    """A number for each stored row, which rises with its time."""
    counts = np.diff(layout.edges)
    places = np.arange(layout.edges[-1]) - np.repeat(layout.firsts, counts)
    if isinstance(timeline, EvenTimeline):
        return np.repeat(timeline.firsts, counts) + places * timeline.calendar.step
    if isinstance(timeline, UnevenTimeline):
        return timeline.stored[np.repeat(timeline.edges[:-1], counts) + places.clip(0)]
    return places


def extended(known: tuple[Category, ...], more: tuple[Category, ...]) -> tuple[Category, ...]:
    pairs = zip(more, _codes(more, known), strict=True)
    return (*known, *(value for value, code in pairs if not code))


def codes_of(
    trained_on: Question, own: Categories, labels: Labels, *, adds_codes: bool = False
) -> Categories:
    """The model's, for each column that it knows. With `adds_codes`, new values will get some."""
    known = {name: trained_on.categories.get(name, values) for name, values in own.items()}
    for name, theirs in known.items():
        if theirs == own[name]:
            continue
        values = labels.values[name]
        if not adds_codes and theirs and values and not any(_codes(values, theirs)):
            checks.warn(
                f"The model knows none of the values in column {name!r}, so all get the code 0. "
                f"The column has such values as {values[0]!a}, and the model as {theirs[0]!a}."
            )
        else:
            _warn_if_respelt(name, values, theirs)
    return known


def warn_if_forgotten(trained_on: Question, own: Categories, labels: Labels) -> None:
    """Codes follow from a frame's rows, so tomorrow's frame may give others than training's."""
    if names := sorted(own.keys() - trained_on.categories.keys() - labels.usage.handed_out):
        checks.warn(
            f"The model remembers no codes for {checks.listing(names, 5)}, so it gets those of "
            "these windows. That is fine if it is untrained, or was trained on this frame. But a "
            "state_dict, a pickle or a copy loses the codes of another frame. Keep a trained "
            "model with save, and use Windows.like."
        )


def _warn_if_respelt(name: str, values: tuple[Category, ...], known: tuple[Category, ...]) -> None:
    new = extended(known, values)[len(known) :]
    spellings = {loosely(value): value for value in known} if new else {}
    for value in new:
        if loosely(value) in spellings:
            checks.warn(
                f"Column {name!r} has {value!a}, which the model takes for a new category, though "
                f"it knows {spellings[loosely(value)]!a}. If they are one, write them alike."
            )
            return


def stored_places(
    name: str, column: CategoryColumn, layout: SeriesLayout, on_nan: str
) -> np.ndarray:
    rows = layout.given(np.arange(layout.edges[-1]))
    places = column.places[rows]
    if "static" not in column.roles:
        return with_holes(places, layout, on_nan)
    # It is enough for one row of a series to have the value.
    highest = np.maximum.reduceat(places, layout.edges[:-1]) if len(rows) else places
    own = np.repeat(highest, np.diff(layout.edges))
    if (differs := (places > 0) & (places != own)).any():
        one = int(differs.argmax())
        start = layout.edges[layout.series_of(np.array(one))]
        other = start + int(np.argmax(places[start:] == own[one]))
        cells = (f"{column.values[places[i] - 1]!r} at row {rows[i]}" for i in sorted((one, other)))
        raise ValueError(NOT_STATIC.format(repr(name), *cells))
    return own


def with_holes(places: np.ndarray, layout: SeriesLayout, on_nan: str) -> np.ndarray:
    """With 0 at each absent step, or with "ffill" the last value, up to the series' known end."""
    low, high = layout.edges[:-1], layout.edges[1:]
    is_filled = np.zeros(len(places), bool)
    if on_nan == "ffill":
        is_filled = in_ranges(
            len(places), layout.firsts.clip(low, high), layout.ends.clip(low, high)
        )
    if layout.absent is not None:
        places = np.where(layout.absent[:] & ~is_filled, 0, places)
    if not is_filled.any():
        return places
    is_source = places > 0
    is_source[low] = True  # Nothing is filled from another series.
    last = np.maximum.accumulate(np.where(is_source, np.arange(len(places)), 0))
    return np.where(is_filled, places[last], places)


def lacks_value(
    role: str, places: np.ndarray, rows: np.ndarray, layout: SeriesLayout, on_nan: str
) -> np.ndarray:
    """Which of these stored rows a window may not read in this role.

    Padding has the code 0. With "mask" so has a missing value, unless it is one still to come that
    has no row, or that seems to have been forgotten.
    """
    is_lacking = places[rows] == 0
    series = layout.series_of(rows[is_lacking])
    if on_nan == "mask":
        is_lacking[is_lacking] = (role == "future") & (rows[is_lacking] >= layout.ends[series])
        if is_lacking.any() and _is_often_blank(places, layout):
            is_lacking &= layout.is_absent(rows)
    elif role != "static":
        is_lacking[is_lacking] = rows[is_lacking] >= layout.firsts[series]
    return is_lacking


def _is_often_blank(places: np.ndarray, layout: SeriesLayout) -> bool:
    rows = spread_over(layout.edges[-1], 4096)
    rows = rows[(rows < layout.ends[layout.series_of(rows)]) & ~layout.is_absent(rows)]
    return bool(np.sum(places[rows] == 0) > _OFTEN * len(rows))
