"""Some windows as the rest of the library reads them: their arrays, starts and facts."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxgrad._data.fields import any_in_row
from jaxgrad._data.indices import spread_over
from jaxgrad._data.questions import Categories, WindowSpec
from jaxgrad._data.rows import Columns
from jaxgrad._windows import filling
from jaxgrad._windows.codes import lacks_value, seen_before
from jaxgrad._windows.layout import Labels, SeriesLayout
from jaxgrad._windows.lazy import on_host
from jaxgrad._windows.source import Geometry, WindowSource
from jaxgrad._windows.starts import Starts


@dataclasses.dataclass(frozen=True)
class TableNotes:
    """What is known of a stored series from the table that it came from."""

    columns: Columns
    lost_in_float32: str | None
    """A warning for whoever casts it to float32. Integers and float64 are stored exactly."""


@dataclasses.dataclass(frozen=True)
class WindowFacts:
    """What is known of some windows besides their arrays. It is static under `jax.jit`."""

    input_notes: tuple[tuple[str, TableNotes], ...]
    target_notes: TableNotes
    target_channels: tuple[int, ...] | None
    spec: WindowSpec
    has_time: bool
    given_rows: int
    has_targets: bool = True
    dropped: tuple[tuple[str, int], ...] = ()
    """The number of windows that were left out, for each cause that there was."""
    keeps_codes: bool = False
    """Whether the codes are a model's, so that neither a split nor training changes them."""
    has_copies: bool = False
    """Whether `concat` has joined windows of the same data, whose rows are then stored twice."""


class StoredWindows(NamedTuple):
    source: WindowSource
    starts: Starts
    """Each window's first row in the stored series."""
    layout: SeriesLayout
    own_rows: np.ndarray
    """Of series i, rows own_rows[0, i] to own_rows[1, i] belong to this part of a split."""
    facts: WindowFacts

    def is_missing(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Which of these stored rows lack a value of "past", "future", "static" or "targets"."""
        is_missing = np.zeros(rows.shape, bool)
        for column in self.source.coded.values():
            if name in column.roles and name != "targets":
                places = np.asarray(column.places)
                is_missing |= lacks_value(name, places, rows, self.layout, self.facts.spec.on_nan)
        has_numbers = self.source.array(name) is not None
        return is_missing | self._lacks_number(name, rows) if has_numbers else is_missing

    def _lacks_number(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name == "static":
            return any_in_row(np.isnan(self.source.entry(name, rows)))
        if name == "past" and self.source.observed is not None:
            marks = on_host(self.source.observed)[rows.ravel()]
            least = filling.LEAST_MARK[self.facts.spec.on_nan]
            return any_in_row(marks < least).reshape(rows.shape)
        values = on_host(self.source.array(name))[rows.ravel()]
        return any_in_row(np.isnan(values)).reshape(rows.shape) | self.is_blank(name, rows)

    def is_blank(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Which rows are absent steps that were not filled. Integers have no NaN to show it."""
        layout, on_nan = self.layout, self.facts.spec.on_nan
        if layout.absent is None or name == "targets" or on_nan not in filling.FILLING:
            return layout.is_absent(rows)
        is_blank = layout.absent[rows]
        is_blank[is_blank] = rows[is_blank] >= layout.ends[layout.series_of(rows[is_blank])]
        return is_blank

    def between(self, low: np.ndarray, high: np.ndarray) -> "StoredWindows":
        """The windows whose targets all lie in rows low[i] to high[i] of their series i."""
        offsets = self.source.geometry.target_offsets
        bounds = low - offsets[0], high - offsets[-1]
        spoiled = sorted((self.layout.spoiled or {}).items())
        counts = ((cause, len(starts.within(*bounds))) for cause, starts in spoiled)
        facts = dataclasses.replace(self.facts, dropped=tuple(each for each in counts if each[1]))
        starts = self.starts.within(*bounds)
        return self._replace(starts=starts, own_rows=np.stack([low, high]), facts=facts)

    def has_series_of(self, other: "StoredWindows") -> bool:
        """Told by a sample, since each `concat` of the same parts has a storage of its own."""
        if not np.array_equal(self.layout.edges, other.layout.edges):
            return False
        sample = spread_over(self.layout.edges[-1], 64)
        ours, theirs = (on_host(each.source.series)[sample] for each in (self, other))
        return np.array_equal(ours, theirs, equal_nan=True)

    @property
    def starts_the_series(self) -> bool:
        return np.array_equal(self.own_rows[0], self.layout.firsts)

    def categories_seen(self, labels: Labels) -> Categories:
        """Up to the end of this part."""
        return seen_before(self.own_rows[1], self.source.coded, self.layout, labels)


def keeps_unknown_targets(on_nan: str, geometry: Geometry, row_size: int) -> bool:
    """Whether a window's `y` may hold NaN. If it is one value, that is known or it is dropped."""
    return on_nan == "mask" and len(geometry.target_offsets) * row_size > 1
