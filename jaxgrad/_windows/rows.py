"""A `Windows` as the engine sees it."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.machine import aligned_empty
from jaxgrad._base.types import External
from jaxgrad._data.fields import Field, Fields, any_in_row, fields_of
from jaxgrad._data.indices import in_ranges, slabs
from jaxgrad._data.questions import Categories, Question
from jaxgrad._data.rows import ArraySource, Rows, by_channel, joined_columns
from jaxgrad._data.tables import Table, TypedTable, VirtualTable, placeholder
from jaxgrad._data.torch_data import (
    behind_subsets,
    collates_by_default,
    is_loader,
    is_stream,
    is_torch,
    positions_behind,
)
from jaxgrad._windows.codes import categories_of, codes_of, extended, warn_if_forgotten
from jaxgrad._windows.lazy import index_dtype, on_host
from jaxgrad._windows.source import WindowSource
from jaxgrad._windows.starts import Starts, rows_read
from jaxgrad._windows.stored import StoredWindows, keeps_unknown_targets
from jaxgrad._windows.windows import Windows


class WindowRows(Rows):
    """The payload is the starts, and the source the series.

    Over a memmap, the payload is the windows themselves, as for arrays. Shuffled windows share no
    rows, so nothing shorter could be sent.
    """

    windows: StoredWindows
    target_channels: tuple[int, ...] | None
    """The channel of `x`, or of `x["past"]`, that holds each target column, if all are there."""

    def __init__(self, windows: Windows, picked: np.ndarray | None = None) -> None:
        """With `picked`, the whole of the data is the windows at those positions."""
        windows._require_some()
        stored = windows._stored()
        source, facts = stored.source, stored.facts
        self._starts = stored.starts if picked is None else stored.starts[picked]
        self.total = len(self._starts)
        self._read_from(stored)
        fields = {name: source.field(name) for name in source.input_shapes}
        columns = {name: notes.columns for name, notes in facts.input_notes}
        if len(fields) == 1:
            self.x_given, self.columns = fields["past"], columns["past"]
        else:
            self.x_given, self.columns = Fields.of(fields), joined_columns(columns)
        self.target_columns = facts.target_notes.columns
        self.target_channels = facts.target_channels
        self.y_shape = source.target_shape if facts.has_targets else None
        self.y_is_integer = facts.has_targets and source.field("targets").is_integer
        self.has_unknown_targets = keeps_unknown_targets(
            facts.spec.on_nan, source.geometry, math.prod(source.targets.shape[1:])
        )
        self._labels = windows._own_labels() if source.coded else windows._labels
        self.question = Question(facts.spec, categories_of(source.coded, self._labels))

    def _read_from(self, windows: StoredWindows) -> None:
        """Tables are made here and not by `typed`, since runs share what has the same ones."""
        self.windows, source = windows, windows.source
        self._tables: list[Table]
        if source.is_streamed:
            names = sorted(source.input_shapes)
            self.source = ArraySource(tuple(names) if len(names) > 1 else None)
            self._tables = [
                _EntryTable.of(source, name, self._starts) for name in (*names, "targets")
            ]
            return
        starts = self._starts
        listed = starts.listed if isinstance(starts, Starts) else starts.astype(np.int32)
        self.source, self._tables = source, [Table("starts", listed)]

    def for_model(self, trained_on: Question, *, learns: bool = False) -> Self:
        windows, labels, own = self.windows, self._labels, self.question.categories
        if trained_on.levels and not learns:
            labels.usage.levels.add(trained_on.levels)
        if not (learns or windows.facts.keeps_codes):
            warn_if_forgotten(trained_on, own, labels)
        adds_codes = learns and not windows.facts.keeps_codes
        known = codes_of(trained_on, own, labels, adds_codes=adds_codes)
        if adds_codes:
            seen = own if windows.starts_the_series else windows.categories_seen(labels)
            known = {name: extended(values, seen[name]) for name, values in known.items()}
        if (label := windows.source.label) is not None:
            others = [each for each in labels.usage.classes if each != known[label]]
            labels.usage.classes = [*others, known[label]]
        if known == own:
            return self
        rows = copy.copy(self)
        rows._read_from(windows._replace(source=windows.source.with_codes(labels, known)))
        rows.question = dataclasses.replace(self.question, categories=known)
        return rows

    def example(self, count: int) -> np.ndarray | dict[str, np.ndarray]:
        return self.windows.source.inputs(self._starts[self.positions(slice(count))])

    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        # Checkpoints hold a digest of this, so neither its parts nor their order may change.
        source, total = self.windows.source, self.windows.layout.edges[-1]
        none = np.zeros(0, index_dtype(total))
        yield np.array(dataclasses.astuple(source.geometry)), none
        for part in slabs(len(self), 1):
            yield none, self._starts[self.slice_or_positions(part)].astype(none.dtype)
        by_row = jax.tree.leaves((source.series, source.targets, source.future, source.observed))
        by_row += [column.places for column in source.coded.values()]
        for part in self._slabs("past"):
            yield tuple(on_host(each)[part] for each in by_row)
        by_series = jax.tree.leaves((source.static, source.edges))
        by_series += [column.codes for column in source.coded.values()]
        yield *(none for _ in by_row), *map(np.asarray, by_series)

    def channels(self, *, targets: bool, name: str | None = None) -> Iterator[np.ndarray]:
        name = "targets" if targets else name or "past"
        is_whole = self.subset is None and self._starts is self.windows.starts
        # The part's own rows, and not those before a cut that its first windows reach back to.
        used = self._own_rows(name) if is_whole else self._rows_read(name)
        return (by_channel(values) for _, values in self._values(name, used))

    def past_by_series(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In slabs, the rows that the windows hold, each with the rising number of its series."""
        for rows, values in self._values("past", self._rows_read("past")):
            flat, series = by_channel(values), self.windows.layout.series_of(rows)
            yield np.repeat(series, len(flat) // len(rows)), flat

    def steps_read(self) -> Iterator[np.ndarray]:
        """In slabs, a mask of the stored rows that are in any window, or among its targets."""
        geometry = self.windows.source.geometry
        offsets = geometry.input_offsets, geometry.target_offsets
        return rows_read(self._rising_starts(), offsets, self._slabs("past"))

    @property
    def series_count(self) -> int:
        return len(self.windows.layout.ends)

    def _typed_tables(self) -> tuple[TypedTable, ...]:
        if not self.windows.source.is_streamed:
            return (TypedTable(self._tables[0], self._tables[0].field),)
        fields = fields_of(self.x_field) + ([] if self.y_field is None else [self.y_field])
        return tuple(map(TypedTable, self._tables, fields))

    def _check_up_front(self) -> None:
        facts = self.windows.facts
        notes = dict(facts.input_notes) | {"targets": facts.target_notes}
        names = sorted(self.windows.source.input_shapes)
        fields = dict(zip(names, fields_of(self.x_field), strict=True))
        fields.pop("observed", None)
        for name in self.windows.source.coded_inputs:
            self._check_codes(name, fields.pop(name))
        if self.y_field is not None:
            fields["targets"] = self.y_field
        for name, field in fields.items():
            lost = notes[name].lost_in_float32
            if field.dtype == np.float32 and lost:
                checks.warn(lost)
                break  # A series that is its own target would say the same again.
        for name, field in fields.items():
            self._check_values(name, field)

    def _check_codes(self, name: str, field: Field) -> None:
        if not field.is_integer:
            checks.warn(
                f"The model takes the codes of {name!r} as quantities. An MLP embeds them if it is "
                "built from the windows' own input_shape, and not from a copy of its numbers."
            )
        codes = np.asarray(self.windows.source.coded[name].codes)
        if field.constraint is None or not field.constraint.violations(codes).any():
            return
        read = self._values(name, self._rows_read(name))
        highest = np.max([values.max() for _, values in read], initial=0)
        if field.constraint.violations(highest):
            value = self.question.categories[name][highest - 1]
            raise ValueError(
                f"The category {value!r} of {name!r} has the code {highest}. "
                f"{field.constraint.message} Give the embedding a row for each of these windows' "
                "categories and one for 0, or keep a trained model's with Windows.like."
            )

    def _check_values(self, name: str, field: Field) -> None:
        is_truncated = field.is_integer and self.windows.source.array(name).dtype.kind == "f"
        if field.constraint is None and not is_truncated:
            return
        for rows, values in self._values(name, self._rows_read(name)):
            if field.constraint is not None:
                bad = field.constraint.violations(values)
                self._refuse(name, rows, values, bad, field.constraint.message)
            if is_truncated:
                self._refuse(name, rows, values, values % 1 > 0, "Values must be whole.")

    def _refuse(
        self, name: str, rows: np.ndarray, values: np.ndarray, bad: np.ndarray, expected: str
    ) -> None:
        layout, bad = self.windows.layout, any_in_row(bad)
        if bad.any():
            row = layout.given(layout.edges[rows[bad]] if name == "static" else rows[bad])[0]
            subject = "series" if name == "past" else name
            raise ValueError(f"{subject} has {values[bad][0]} at row {row}. {expected}")

    # Whatever goes through all the stored rows does so in slabs, with a mask for each.

    def _slabs(self, name: str) -> list[slice]:
        """Of the stored rows, or for "static" of the series."""
        total = self.series_count if name == "static" else self.windows.layout.edges[-1]
        return slabs(total, math.prod(self.windows.source.array(name).shape[1:]))

    def _rising_starts(self) -> Starts | np.ndarray:
        starts = self._starts if self.subset is None else self._starts[self.subset]
        return starts if isinstance(starts, Starts) else np.sort(starts)

    def _rows_read(self, name: str) -> Iterator[np.ndarray]:
        source, starts = self.windows.source, self._rising_starts()
        if name == "static":
            has_windows = np.diff(starts.searchsorted(self.windows.layout.edges)) > 0
            return (has_windows[part] for part in self._slabs(name))
        offsets: Sequence[range] = source.coded_inputs.get(name, [source.geometry.offsets(name)])
        return rows_read(starts, offsets, self._slabs(name))

    def _own_rows(self, name: str) -> Iterator[np.ndarray]:
        low, high = self.windows.own_rows
        for part in self._slabs(name):
            if name == "static":
                yield (low < high)[part]
                continue
            first, last = self.windows.layout.series_of(np.array([part.start, part.stop - 1]))
            own = self.windows.own_rows[:, first : last + 1].clip(part.start, part.stop)
            yield in_ranges(part.stop - part.start, *(own - part.start))

    def _values(
        self, name: str, used: Iterator[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The stored rows that some masks pick, and their values. Unknown ones are NaN."""
        source = self.windows.source
        stored = on_host(source.array(name))
        for part, is_used in zip(self._slabs(name), used, strict=True):
            if not is_used.any():
                continue
            rows = part.start + np.flatnonzero(is_used)
            if name != "static" and self.windows.facts.spec.on_nan == "mask":
                # A closed shop has such steps, filled in `future`, only if it opens again later.
                rows = rows[~self.windows.layout.is_absent(rows)]
            elif name != "static" and self.windows.layout.absent is not None:
                # Among floats an absent step is NaN. Among integers it would pass for a value.
                rows = rows[~self.windows.is_blank(name, rows)]
            if not len(rows):
                continue
            if name == "past" and source.observed is not None:
                yield rows, np.where(source.is_real(rows), stored[rows], np.nan)
            else:
                yield rows, source.as_read(name, stored[rows])


def rows_behind(data: External) -> WindowRows | None:
    """If it hands out the items of a `Windows` as they are, as a `Subset` or a plain loader does.

    Read as windows, they keep their masks, and get the codes that a model knows.
    """
    if is_loader(data):
        is_plain = collates_by_default(data) and not is_stream(data)
        return rows_behind(data.dataset) if is_plain else None
    root = behind_subsets(data)
    return WindowRows(root, positions_behind(data)) if type(root) is Windows else None


def codes_behind(data: External) -> list[Categories]:
    """Those of each `Windows` whose items it hands out."""
    if is_loader(data) or is_torch(data, "Subset"):
        return codes_behind(data.dataset)
    if is_torch(data, "ConcatDataset"):
        return [codes for part in data.datasets for codes in codes_behind(part)]
    known = data.categories if isinstance(data, Windows) else {}
    return [{name: tuple(values) for name, values in known.items()}] if known else []


@dataclasses.dataclass(frozen=True, kw_only=True)
class _EntryTable(VirtualTable):
    """One entry of every window."""

    is_checked = True
    source: WindowSource
    starts: Starts | np.ndarray

    @classmethod
    def of(cls, source: WindowSource, name: str, starts: Starts | np.ndarray) -> Self:
        field = source.field(name)
        values = placeholder(len(starts), field.shape, field.dtype)
        return cls(name, values, source=source, starts=starts)

    def take(self, positions: np.ndarray | slice) -> np.ndarray:
        starts = self.starts[positions]
        windows = aligned_empty((len(starts), *self.values.shape[1:]), self.values.dtype)
        # In the order of the files, and so few at a time that each copy is made in the cache.
        order = np.argsort(starts)
        for part in slabs(len(starts), self.row_size):
            windows[order[part]] = self.source.entry(self.name, starts[order[part]])
        return windows
