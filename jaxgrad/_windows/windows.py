"""Sliding windows over one or many series.

`Windows(...)` takes three steps, each in a file of its own:

1. `roles.assign_roles` takes the caller's frame apart, into tables of numbers, ids and times.
2. `layout.arrange` decides where each row is stored, and keeps the ids and times as `Labels`.
3. `storage.store_windows` puts the tables on the device, and lists the row at which each window
   starts.

A batch is then `WindowSource.gather` of some starts. `Windows.batch` calls it for users, and the
library's programs call it on the starts that `WindowRows` hands them. A split, a fold or `ahead()`
is other starts in the same storage.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.threads import require_own_jax
from jaxgrad._base.types import Array, ArrayData, External, Model, ModelInput, PyTree, Shape
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.fields import Field, Fields, any_in_row, fields_of
from jaxgrad._data.frames import Frame
from jaxgrad._data.indices import in_ranges, slabs
from jaxgrad._data.questions import Categories, Category, Question
from jaxgrad._data.rows import Rows, by_channel, in_range, joined_columns
from jaxgrad._data.tables import Table, TypedTable
from jaxgrad._models.questions import question_of
from jaxgrad._windows import specs
from jaxgrad._windows.codes import (
    CodedColumn,
    categories_of,
    code_table,
    extended,
    seen_before,
    warn_if_respelt,
)
from jaxgrad._windows.filling import REAL
from jaxgrad._windows.forecasts import HasLevels, ahead, latest, long_table
from jaxgrad._windows.frequency import Frequency
from jaxgrad._windows.layout import Labels, arrange
from jaxgrad._windows.roles import Names, assign_roles
from jaxgrad._windows.splits import folds, split
from jaxgrad._windows.storage import (
    Geometry,
    StoredWindows,
    WindowSource,
    keeps_unknown_targets,
    padded,
    rows_read,
    store_windows,
    with_codes,
)

_gather = jax.jit(WindowSource.gather)


@jax.tree_util.register_pytree_node_class
class Windows:
    """Sliding windows over a series, gathered on the device as they are needed.

    A `Windows` stands for both `x` and `y` in every function. For each start
    `s = 0, stride, ...` that fits, with `last = s + (length - 1) * dilation`, it holds

        x = series[s : last + 1 : dilation]
        y = targets[last + 1 + gap :][:horizon]     # targets[last] if horizon is 0

    Args:
        series: Rows in time order, or with `time` in any order. They are copied once.
        targets: A row for each row of `series`, or the name or names of its columns. By default
            the inputs, less those in `future`.
        length: The rows in an input window.
        horizon: The rows to forecast. With 0, a window is labelled by its own last row.
        gap: The rows skipped between a window and its targets.
        stride: The rows from one start to the next.
        dilation: The rows from one input row to the next.
        groups: Each row's series id, or the name or names of the columns or index levels that
            hold them. No window crosses two series.
        time: The column or index level that holds each row's time, or the times themselves: dates,
            their text, durations or whole numbers. A step with no row counts as a missing row.
        freq: The step between rows, such as `"h"`, `"B"`, `"MS"`, a `timedelta` or an offset of
            pandas. By default it is inferred.
        inputs: The columns of `x`. By default all but those of `time`, `groups` and `static`.
        future: Columns that are known ahead. `x["future"]` holds them at the target steps.
        static: Columns that are constant within a series. `x["static"]` holds them once. With
            `future` or `static`, `x` is a dict, and the window itself is `x["past"]`.
        categorical: Columns of categories, besides those of text or of a categorical type. Each is
            an integer entry of `x` under its own name, at the input steps and then any `future`
            ones, or once if it is `static` or in `groups`. See `categories`.
        on_nan: What to do about a window that reads a NaN. `"raise"` refuses it and `"skip"`
            leaves it out. `"ffill"` fills inputs from the past, and skips what stays missing and
            missing targets. `"mask"` keeps every window that has a known input and a known target.
            It fills inputs from the past, `x["observed"]` says which values of `x["past"]` are
            real, and unknown targets are NaN, which count in no loss, metric or statistic.
        min_length: The fewest input rows that a window needs within its series. A shorter history
            than `length` is padded in front, which `x["observed"]` shows.

    Example:
        >>> w = jg.Windows(np.arange(10.0), length=3, horizon=2)
        >>> len(w)
        6
        >>> x, y = w.batch([5])
        >>> print(x, y)
        [[5. 6. 7.]] [[8. 9.]]
    """

    def __init__(
        self,
        series: ArrayData,
        targets: ArrayData | None = None,
        *,
        length: int,
        horizon: int,
        gap: int = 0,
        stride: int = 1,
        dilation: int = 1,
        groups: ArrayData | None = None,
        time: str | ArrayData | None = None,
        freq: Frequency | None = None,
        inputs: Names | None = None,
        future: Names | None = None,
        static: Names | None = None,
        categorical: Names | None = None,
        on_nan: str = "raise",
        min_length: int | None = None,
    ) -> None:
        geometry = Geometry(
            length=checks.integer("length", length),
            horizon=checks.integer("horizon", horizon, minimum=0),
            gap=checks.integer("gap", gap, minimum=0),
            dilation=checks.integer("dilation", dilation),
        )
        stride = checks.integer("stride", stride)
        checks.choice("on_nan", on_nan, ("raise", "skip", "ffill", "mask"))
        if min_length is not None:
            min_length = checks.integer("min_length", min_length)
            if min_length > length:
                raise ValueError(f"min_length must be at most length={length}, not {min_length}.")
        if horizon == 0 and (targets is None or gap):
            raise ValueError(
                "horizon=0 labels each window by its own last row, so it needs targets and takes "
                "no gap. To forecast, pass horizon=1 or more."
            )

        roles = assign_roles(
            series,
            targets,
            groups=groups,
            time=time,
            inputs=inputs,
            future=future,
            static=static,
            categorical=categorical,
            is_labelled=horizon == 0,
        )
        layout, labels = arrange(roles, freq)
        self._labels, self._token = labels, labels.token
        stored = store_windows(
            roles, layout, labels, geometry, stride=stride, on_nan=on_nan, min_length=min_length
        )
        facts = dataclasses.replace(stored.facts, spec=specs.spec_of(roles, labels, stored))
        source = with_codes(stored.source, labels, _seen_by(stored, labels))
        self._hold(stored._replace(source=source, facts=facts))

    @classmethod
    def like(cls, model: Model, series: ArrayData, **options: Any) -> Self:
        """Windows of a new frame, like those that a model was last trained on.

        They have the same columns, found by name, and the same step, geometry, `on_nan` and codes.
        A category that the model does not know has the code 0. A classifier's frame needs no label.

        Args:
            model: One that `fit` has trained on a `Windows`, or that was loaded from its file.
            series: The new rows. Columns that the model does not read are left out.
            options: Arguments of `Windows` to change, and any that were not names of columns.

        Example:
            >>> forecaster = jg.MLP(3, 2, rngs=nnx.Rngs(0))
            >>> history = jg.fit(forecaster, jg.Windows(y, length=3, horizon=2), epochs=1)
            >>> jg.Windows.like(forecaster, y[:10])
            Windows(6 of (3,) -> (2,))
        """
        question = question_of(model) if callable(model) else Question()
        if (spec := question.windows) is None:
            raise ValueError(
                f"This {type(model).__name__} remembers no windows. Windows.like(model, frame) "
                "takes a model that fit has trained on a Windows, or that load has read from such "
                "a model's file. For any other, call Windows with the arguments that it had."
            )
        frame = Frame("series", series)
        is_unlabelled = "targets" not in options and specs.lacks_labels(spec, frame)
        if is_unlabelled:
            coded = tuple(name for name in spec.categorical if name not in spec.target_names)
            spec = dataclasses.replace(spec, categorical=coded)
            options["targets"] = np.zeros(len(frame))
        self = cls(frame.data, **specs.arguments_like(spec, frame, options))
        stored, labels = self._stored(), self._labels
        if is_unlabelled:
            stored, labels = _unlabelled(stored, labels, question)
        if "freq" not in options:
            specs.warn_if_sparser(stored, spec.step)

        known = _codes_of(question, categories_of(stored.source.coded, labels), labels)
        self._labels = labels = dataclasses.replace(
            labels,
            values={name: extended(values, known[name]) for name, values in labels.values.items()},
            levels={question.levels} if question.levels else set(),
        )
        self._token = labels.token
        facts = dataclasses.replace(stored.facts, keeps_codes=True)
        return self._with(
            stored._replace(source=with_codes(stored.source, labels, known), facts=facts)
        )

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        count = len(self._layout.edges) - 1
        series = f" in {count:,} series" if count > 1 else ""
        targets = self.target_shape if self._facts.has_targets else "no targets"
        causes = ", ".join(f"{count:,} for {cause}" for cause, count in self.dropped.items())
        dropped = f"; dropped {causes}" if causes else ""
        return f"Windows({len(self):,} of {self.input_shape} -> {targets}{series}{dropped})"

    @property
    def dropped(self) -> dict[str, int]:
        """How many windows were left out, for each cause that there was. Each counts under one.

        The causes are "missing input", "missing target", "missing future" and "missing static", and
        for `ahead()` also "short history". A part of a split counts those of its own period.
        """
        return dict(self._facts.dropped)

    @property
    def categories(self) -> dict[str, list[Category]]:
        """For each column of categories, the values whose codes are 1, 2 and so on.

        They come in order of time. Any other value has the code 0. The parts of a split or a fold
        all have those of the first part, so 0 is a value that training never saw.
        """
        known = categories_of(self._source.coded, self._own_labels(may_do_without=True))
        return {name: list(values) for name, values in known.items()}

    @property
    def input_shape(self) -> Shape | dict[str, Shape]:
        """The shape of one window's `x`. If that is a dict, a dict of shapes."""
        shapes = self._source.input_shapes
        return shapes if len(shapes) > 1 else shapes["past"]

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of one window's `y`."""
        return (*self._source.geometry.target_steps, *self._source.targets.shape[1:])

    @property
    def starts(self) -> np.ndarray:
        """Each window's first row, as a position in the series as it was given.

        For an absent step it is the last row before, and for padding the series' first.
        """
        return self._layout.given(self._stored().starts)

    @property
    def target_rows(self) -> np.ndarray:
        """The positions of each window's targets: (n, horizon), or (n,) if the horizon is 0.

        With `"mask"`, a step that has no row is -1.
        """
        self._require_targets("target_rows")
        geometry, stored = self._source.geometry, self._stored()
        rows = stored.starts[:, None] + geometry.target_offsets
        rows = np.where(stored.is_blank("targets", rows), -1, stored.layout.given(rows))
        return rows if geometry.horizon else rows[:, 0]

    def batch(self, indices: ArrayData | int) -> tuple[ModelInput, jax.Array | None]:
        """The inputs and targets of the windows at `indices`. It also works inside `jax.jit`.

        An index out of range is refused. Where it is traced and so cannot be, it gives NaN, or
        for integer data the dtype's smallest value. The targets of `ahead()` are None.
        """
        require_own_jax()
        self._require_some()
        is_traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(indices))
        if is_traced:
            indices = jnp.asarray(indices)
        else:
            indices = in_range("indices", to_numpy("indices", indices), len(self))
        flat = indices.reshape(-1)
        x, y = _gather(self._source, jnp.asarray(self._starts)[flat])
        batch = (x, y) if self._facts.has_targets else (x, None)
        if is_traced:
            # JAX clamps an index that is out of range, which would give another window.
            batch = jax.tree.map(lambda a: _blank(a, (flat < 0) | (flat >= len(self))), batch)
        return jax.tree.map(lambda a: a.reshape(indices.shape + a.shape[1:]), batch)

    def split(self, *cuts: float | str | External) -> tuple[Self, ...]:
        """Cuts each series in time. n cuts give n + 1 parts, which share this one's storage.

        A window belongs to the part that holds all its target rows, and to none if they straddle
        a cut. Its inputs may reach back into the part before.

        Args:
            cuts: Rising times, each the same moment in every series and the first of the later
                part. Or rising row positions within each series, or fractions of its rows. Where
                `time` holds whole numbers, a whole number is a time.
        """
        self._require_targets("split")
        parts = split(self._stored(), self._own_labels(may_do_without=True), cuts)
        return self._parts(parts)

    def folds(self, n: int, size: int | None = None) -> list[tuple[Self, Self]]:
        """n pairs `(train, test)` with rolling origins. The last test ends with the data.

        Each `train` holds all that comes before its test. Without times, steps are counted back
        from each series' own end.

        Args:
            n: The number of folds.
            size: The steps in each test. By default the horizon, which is one window per series.
        """
        self._require_targets("folds")
        self._require_some()
        pairs = folds(self._stored(), self._own_labels(), n, size)
        return [(train, test) for train, test in map(self._parts, pairs)]

    def ahead(self, *, cutoff: str | int | External = None) -> Self:
        """Each series' last input window, with no targets, to forecast from.

        It ends at the last row with a known target, or for a part of a split at the part's final
        row. The rows after that supply `future`. A series that is too short, or that lacks a value,
        is left out with a warning. Series that end at different times also get one.

        Args:
            cutoff: The time of the last input in every series, or without times its row. Steps
                between a series' end and this one are missing, and `on_nan` may fill them.
        """
        return self._with(ahead(self._stored(), self._own_labels(), cutoff))

    def latest(self) -> np.ndarray | dict[str, np.ndarray]:
        """The inputs of `ahead()` as an array: (number of series, *input_shape), or a dict of them.

        Its rows have no ids, so it refuses to leave a series out.
        """
        return latest(self._stored(), self._own_labels(may_do_without=True))

    def to_frame(
        self, predictions: ArrayData, *, quantiles: Sequence[float] | HasLevels | None = None
    ) -> External:
        """A long table in the series' own library, with a row for each window and step.

        Its columns are the groups, `cutoff` (the last input's time), the time, `step` (counted from
        the cutoff), and for each target its true value and `<target>_predicted`. Without times,
        `cutoff` and `time` are positions within each series.

        Args:
            predictions: What `predict` gives for these windows.
            quantiles: The `Quantiles` loss or its levels, if the last axis of `predictions` holds
                quantiles. Each then gets a column such as `<target>_q0.9`. By default, the levels
                that the model which predicted these windows was trained on.
        """
        self._require_some()
        return long_table(self._stored(), self._own_labels(), predictions, quantiles)

    def tree_flatten(self) -> tuple[PyTree, PyTree]:
        children = self._source, self._starts, self._layout, self._own_rows, self._token
        return children, (self._count, self._facts, self._labels)

    @classmethod
    def tree_unflatten(cls, static: PyTree, children: PyTree) -> Self:
        self = cls.__new__(cls)
        self._source, self._starts, self._layout, self._own_rows, self._token = children
        self._count, self._facts, self._labels = static
        return self

    def _hold(self, stored: StoredWindows) -> None:
        self._source, starts, self._layout, self._own_rows, self._facts = stored
        # Padded like the series, so that `batch` looks starts up with one program for many counts.
        room = padded(len(starts), (), np.int32)
        room[: len(starts)] = starts
        self._starts, self._count = jax.device_put(room), len(starts)

    def _with(self, stored: StoredWindows) -> Self:
        other = copy.copy(self)
        other._hold(stored)
        return other

    def _parts(self, parts: Sequence[StoredWindows]) -> tuple[Self, ...]:
        """All get the codes of the first. Those of a later part were settled by an earlier cut."""
        source, first = self._source, parts[0]
        if source.coded and not self._facts.keeps_codes and _starts_the_series(first):
            labels = self._own_labels()
            source = with_codes(source, labels, _seen_by(first, labels))
        return tuple(self._with(part._replace(source=source)) for part in parts)

    def _stored(self) -> StoredWindows:
        # After `jax.device_put` or `jax.jit`, every leaf is on the device.
        on_host = self._starts, self._layout, self._own_rows
        starts, layout, own = jax.tree.map(np.asarray, on_host)
        return StoredWindows(self._source, starts[: self._count], layout, own, self._facts)

    def _own_labels(self, *, may_do_without: bool = False) -> Labels:
        """Refuses labels that a compiled function swapped in from other windows: see `Labels`."""
        if np.array_equal(self._token, self._labels.token):
            return self._labels
        if may_do_without and not (self._facts.has_time or self._source.coded):
            return Labels(None, [], ())
        raise ValueError(
            "These windows were returned by a compiled function, which does not carry ids and "
            "times. Use the Windows that was passed to it."
        )

    def _require_targets(self, what: str) -> None:
        if not self._facts.has_targets:
            raise ValueError(
                f"{what} needs targets, and the windows of ahead() have none. For the times that "
                "they forecast, use to_frame."
            )

    def _require_some(self) -> None:
        if self._count:
            return
        geometry = self._source.geometry
        span = geometry.span - geometry.padding(self._facts.min_length)
        is_traced = isinstance(self._own_rows, jax.core.Tracer)
        why = "." if is_traced else _why_empty(self._stored())
        raise ValueError(f"There are no windows. One needs {span} rows in a series{why}")


class WindowRows(Rows):
    """A `Windows` as the engine sees it. The payload is the starts, and the source the series."""

    source: WindowSource
    target_channels: tuple[int, ...] | None
    """The channel of `x`, or of `x["past"]`, that holds each target column, if all are there."""

    def __init__(self, windows: Windows) -> None:
        windows._require_some()
        self._windows = stored = windows._stored()
        self._starts, facts = stored.starts, stored.facts
        self.total, self.source = len(windows), stored.source
        fields = {
            name: Field(
                tuple(shape),
                np.dtype(bool) if name == "observed" else self.source.array(name).dtype,
            )
            for name, shape in self.source.input_shapes.items()
        }
        columns = {name: notes.columns for name, notes in facts.input_notes}
        if len(fields) == 1:
            self.x_given, self.columns = fields["past"], columns["past"]
        else:
            self.x_given, self.columns = Fields.of(fields), joined_columns(columns)
        self.target_columns = facts.target_notes.columns
        self.target_channels = facts.target_channels
        self.y_shape = windows.target_shape if facts.has_targets else None
        is_integer = self.source.targets.dtype.kind == "i" or self.source.label is not None
        self.y_is_integer = facts.has_targets and is_integer
        self.has_unknown_targets = keeps_unknown_targets(
            facts.on_nan, self.source.geometry, math.prod(self.source.targets.shape[1:])
        )
        self._labels = windows._own_labels() if self.source.coded else windows._labels
        self.question = Question(facts.spec, categories_of(self.source.coded, self._labels))

    def for_model(self, trained_on: Question, *, learns: bool = False) -> Self:
        windows, labels, own = self._windows, self._labels, self.question.categories
        if trained_on.levels and not learns:
            labels.levels.add(trained_on.levels)
        known = _codes_of(trained_on, own, labels)
        if learns and not windows.facts.keeps_codes:
            seen = own if _starts_the_series(windows) else _seen_by(windows, labels)
            known = {name: extended(values, seen[name]) for name, values in known.items()}
        if known == own:
            return self
        rows = copy.copy(self)
        rows.source = with_codes(self.source, labels, known)
        rows.question = dataclasses.replace(self.question, categories=known)
        return rows

    def example(self, count: int) -> np.ndarray | dict[str, np.ndarray]:
        return self.source.inputs_on_host(self._starts[self.positions(slice(count))])

    def contents(self) -> Iterator[tuple[np.ndarray, ...]]:
        # Checkpoints hold a digest of this, so neither its parts nor their order may change.
        yield np.array(dataclasses.astuple(self.source.geometry)), self._starts[:0]
        for part in slabs(len(self), 1):
            yield self._starts[:0], self._starts[self.positions(part)]
        source, stored = self.source, self._windows.layout.edges[-1]
        by_row = jax.tree.leaves((source.series, source.targets, source.future, source.observed))
        by_row += [column.places for column in source.coded.values()]
        by_series = jax.tree.leaves((source.static, source.edges))
        by_series += [column.codes for column in source.coded.values()]
        yield *(np.asarray(each)[:stored] for each in by_row), *map(np.asarray, by_series)

    def channels(self, *, targets: bool, name: str | None = None) -> Iterator[np.ndarray]:
        name = "targets" if targets else name or "past"
        low, high = self._windows.own_rows
        if self.subset is not None:
            used = self._rows_read(name)
        elif name == "static":
            used = low < high
        else:
            # The part's own rows, and not those before a cut that its first windows reach back to.
            used = in_ranges(self._windows.layout.edges[-1], low, high)
        return (by_channel(values) for _, values in self._stored(used, name))

    def past_by_series(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In slabs, the rows that the windows hold, each with the rising number of its series."""
        for rows, values in self._stored(self._rows_read("past"), "past"):
            flat, series = by_channel(values), self._windows.layout.series_of(rows)
            yield np.repeat(series, len(flat) // len(rows)), flat

    def steps_read(self) -> np.ndarray:
        """A mask of the stored rows that are in any window, or among its targets."""
        return self._rows_read("past") | self._rows_read("targets")

    @property
    def series_count(self) -> int:
        return len(self._windows.layout.ends)

    def _typed_tables(self) -> tuple[TypedTable, ...]:
        return (TypedTable(Table("starts", self._starts), Field((), self._starts.dtype)),)

    def _check_up_front(self) -> None:
        facts = self._windows.facts
        notes = dict(facts.input_notes) | {"targets": facts.target_notes}
        fields = dict(zip(sorted(self.source.input_shapes), fields_of(self.x_field), strict=True))
        fields.pop("observed", None)
        for name in self.source.coded_inputs:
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
        codes = np.asarray(self.source.coded[name].codes)
        if field.constraint is None or not field.constraint.violations(codes).any():
            return
        offsets = self.source.coded_inputs[name]
        total, starts = self._windows.layout.edges[-1], self._starts[self.positions()]
        used = np.any([rows_read(total, starts, each) for each in offsets], axis=0)
        highest = codes[np.asarray(self.source.array(name))[:total][used]].max(initial=0)
        if field.constraint.violations(highest):
            value = self.question.categories[name][highest - 1]
            raise ValueError(
                f"The category {value!r} of {name!r} has the code {highest}. "
                f"{field.constraint.message} Give the embedding a row for each of these windows' "
                "categories and one for 0, or keep a trained model's with Windows.like."
            )

    def _check_values(self, name: str, field: Field) -> None:
        is_truncated = field.is_integer and self.source.array(name).dtype.kind == "f"
        if field.constraint is None and not is_truncated:
            return
        for rows, values in self._stored(self._rows_read(name), name):
            if field.constraint is not None:
                bad = field.constraint.violations(values)
                self._refuse(name, rows, values, bad, field.constraint.message)
            if is_truncated:
                self._refuse(name, rows, values, values % 1 > 0, "Values must be whole.")

    def _refuse(
        self, name: str, rows: np.ndarray, values: np.ndarray, bad: np.ndarray, expected: str
    ) -> None:
        layout, bad = self._windows.layout, any_in_row(bad)
        if bad.any():
            row = layout.given(layout.edges[rows[bad]] if name == "static" else rows[bad])[0]
            subject = "series" if name == "past" else name
            raise ValueError(f"{subject} has {values[bad][0]} at row {row}. {expected}")

    def _rows_read(self, name: str) -> np.ndarray:
        """A mask over the stored rows, or for "static" over the series."""
        geometry, layout = self.source.geometry, self._windows.layout
        starts = self._starts if self.subset is None else self._starts[self.subset]
        if name == "static":
            return np.bincount(layout.series_of(starts), minlength=len(layout.ends)) > 0
        return rows_read(layout.edges[-1], starts, geometry.offsets(name))

    def _stored(self, used: np.ndarray, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In slabs, the stored rows that a mask picks, and their values. Unknown ones are NaN."""
        stored = np.asarray(self.source.array(name))
        for part in slabs(len(used), stored[0].size):
            rows = part.start + np.flatnonzero(used[part])
            if name != "static" and stored.dtype.kind != "f":
                # Among floats an absent step is NaN. Among integers it would pass for a value.
                rows = rows[~self._windows.is_blank(name, rows)]
            if not len(rows):
                continue
            if name == "past" and self.source.observed is not None:
                is_real = np.asarray(self.source.observed)[rows] == REAL
                yield rows, np.where(is_real, stored[rows], np.nan)
            else:
                yield rows, self.source.as_read(name, stored[rows])


def _seen_by(part: StoredWindows, labels: Labels) -> Categories:
    return seen_before(part.own_rows[1], part.source.coded, part.layout, labels)


def _starts_the_series(part: StoredWindows) -> bool:
    return np.array_equal(part.own_rows[0], part.layout.firsts)


def _codes_of(trained_on: Question, own: Categories, labels: Labels) -> Categories:
    """The model's, for each column that it knows."""
    known = {name: trained_on.categories.get(name, values) for name, values in own.items()}
    for name in (name for name in own if known[name] != own[name]):
        warn_if_respelt(name, labels.values[name], known[name])
    return known


def _unlabelled(
    windows: StoredWindows, labels: Labels, question: Question
) -> tuple[StoredWindows, Labels]:
    """Takes away the stand-in for a classifier's labels."""
    assert question.windows is not None
    source, names = windows.source, question.windows.target_names or ("target",)
    coded, values = dict(source.coded), dict(labels.values)
    if names[0] in question.categories:
        none = jnp.zeros(len(source.targets), np.int32)
        coded[names[0]], values[names[0]] = CodedColumn(none, code_table((), ()), ("targets",)), ()
    unknown = jnp.full((len(source.targets), len(names)), np.nan).squeeze()
    source = dataclasses.replace(source, targets=unknown, coded=coded)
    facts = dataclasses.replace(windows.facts, has_targets=False)
    labels = dataclasses.replace(labels, target_names=names, values=values)
    return windows._replace(source=source, facts=facts), labels


def _blank(rows: jax.Array, is_outside: Array) -> jax.Array:
    is_float = jnp.issubdtype(rows.dtype, jnp.floating)
    filler = jnp.nan if is_float else (False if rows.dtype == bool else jnp.iinfo(rows.dtype).min)
    return jnp.where(is_outside.reshape((-1,) + (1,) * (rows.ndim - 1)), filler, rows)


def _why_empty(windows: StoredWindows) -> str:
    """The rest of a sentence that gives the rows which one window needs."""
    geometry, layout = windows.source.geometry, windows.layout
    longest = (layout.edges[1:] - layout.firsts).max()
    message = f", and the longest has {longest}."
    if longest < geometry.span - geometry.padding(windows.facts.min_length):
        return message
    if column := _empty_column(windows):
        return f"{message} But {column} has no value in any row. Fill it in, or leave it out."
    need = "a known input and target" if windows.facts.on_nan == "mask" else "no NaN"
    message += (
        f" Those rows must hold {need}, and the {len(geometry.target_offsets)} with its targets "
        f"must lie in this part, which has {np.ptp(windows.own_rows, 0).max()}."
    )
    if layout.absent is not None and layout.origins is None:  # Padding is absent too.
        message += (
            f" {layout.absent.sum():,} of the {len(layout.absent):,} steps have no row, and count "
            "as NaN. If no row is due then, as on days off, pass a freq= that says so."
        )
    return message


def _empty_column(windows: StoredWindows) -> str | None:
    layout, facts = windows.layout, windows.facts
    for name, notes in (("targets", facts.target_notes), *facts.input_notes):
        count = len(layout.ends) if name == "static" else layout.edges[-1]
        values = np.asarray(windows.source.array(name))[:count].reshape(count, -1)
        is_empty = np.isnan(np.fmax.reduce(values))
        if is_empty.any():
            i = int(is_empty.argmax())
            table = "series" if name == "past" else name
            return f"column {notes.columns[i] if notes.columns else i!r} of {table}"
    return None
