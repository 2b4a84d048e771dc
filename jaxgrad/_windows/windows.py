"""Sliding windows over one or many series.

`Windows(...)` takes three steps, each in a file of its own:

1. `roles.assign_roles` takes the caller's frame apart, into tables of numbers, ids and times.
2. `layout.arrange` decides where each row is stored, and keeps the ids and times as `Labels`.
3. `storage.store_windows` stores the tables, on the device unless they are a memmap's, and
   `dropping` leaves the starts of the windows that `on_nan` keeps.

A batch is then cut from the `WindowSource` at some starts. `Windows.batch` does that for users, and
`rows.WindowRows` for the library's programs. A split, a fold or `ahead()` is other starts in the
same storage.
"""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.threads import require_own_jax
from jaxgrad._base.types import Array, ArrayData, External, Model, ModelInput, PyTree, Shape
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.frames import Frame
from jaxgrad._data.questions import Categories, Category, Question
from jaxgrad._data.resident import is_resident
from jaxgrad._data.rows import in_range
from jaxgrad._models.questions import question_of
from jaxgrad._windows import specs
from jaxgrad._windows.ahead import ahead, latest
from jaxgrad._windows.codes import CodedColumn, categories_of, code_table, codes_of, extended
from jaxgrad._windows.concat import concat
from jaxgrad._windows.dropping import why_empty
from jaxgrad._windows.forecasts import HasLevels, long_table
from jaxgrad._windows.frequency import Frequency
from jaxgrad._windows.layout import Labels, arrange
from jaxgrad._windows.lazy import rows_at
from jaxgrad._windows.roles import Names, assign_roles
from jaxgrad._windows.source import Geometry, WindowSource
from jaxgrad._windows.splits import folds, split
from jaxgrad._windows.storage import store_windows
from jaxgrad._windows.stored import StoredWindows

_gather = jax.jit(WindowSource.gather)


@jax.tree_util.register_pytree_node_class
class Windows:
    """Sliding windows over a series, gathered on the device as they are needed.

    A `Windows` stands for both `x` and `y` in every function. For each start
    `s = 0, stride, ...` that fits, with `last = s + (length - 1) * dilation`, it holds

        x = series[s : last + 1 : dilation]
        y = targets[last + 1 + gap :][:horizon]     # targets[last] if horizon is 0

    Args:
        series: Rows in time order, or with `time` in any order. They are copied once,
            unless they are a memmap, which stays in its file and must not change.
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

    Examples:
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
        settings = {"stride": stride, "on_nan": on_nan, "min_length": min_length}
        spec = specs.spec_of(roles, labels, **vars(geometry), **settings)
        stored = store_windows(roles, layout, labels, geometry, spec)
        self._begin(stored, labels, stored.categories_seen(labels))

    @classmethod
    def like(cls, model: Model, series: ArrayData, **options: Any) -> Self:
        """Windows of a new frame, like those that a model was last trained on.

        They have the same columns, found by name, and the same step, geometry, `on_nan` and codes.
        A category that the model does not know has the code 0. A classifier's frame needs no label.

        Args:
            model: One that `fit` has trained on a `Windows`, or that was loaded from its file.
            series: The new rows. Columns that the model does not read are left out.
            options: Arguments of `Windows` to change, and any that were not names of columns.

        Examples:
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

        known = codes_of(question, categories_of(stored.source.coded, labels), labels)
        values = {name: extended(own, known[name]) for name, own in labels.values.items()}
        labels = dataclasses.replace(labels, values=values)
        if question.levels:
            labels.usage.levels.add(question.levels)
        facts = dataclasses.replace(stored.facts, keeps_codes=True)
        self._begin(stored._replace(facts=facts), labels, known)
        return self

    @classmethod
    def concat(cls, parts: Iterable["Windows"]) -> Self:
        """The windows of several files or frames, one part after another.

        Each series of each part stays a series of its own, so no window crosses two, and a split
        cuts each. Memmaps stay in their files. The parts must have the same columns and arguments.
        `to_frame` numbers them in a column `part`, and `starts` counts through their rows in turn.
        Categories get one set of codes. The result is a copy, unless any part is a memmap.

        Examples:
            >>> files = [np.arange(10.0), np.arange(6.0)]
            >>> jg.Windows.concat(jg.Windows(each, length=3, horizon=2) for each in files)
            Windows(8 of (3,) -> (2,) in 2 series)
        """
        if isinstance(parts, Windows):
            raise TypeError("concat takes a list of Windows, as in Windows.concat([a, b]).")
        if not (parts := list(parts)):
            raise ValueError("concat needs one or more Windows, but got none.")
        for number, part in enumerate(parts):
            if not isinstance(part, Windows):
                raise TypeError(
                    f"concat joins Windows, but part {number} is a {type(part).__name__}. Make "
                    "a Windows of each, with the same arguments."
                )
        self = cls.__new__(cls)
        self._begin(*concat([p._stored() for p in parts], [p._own_labels() for p in parts]))
        return self

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | ArrayData) -> Any:
        """One window's `(x, y)` in NumPy, so that a `DataLoader` takes a `Windows`.

        Integers are int64, as PyTorch wants its labels. Without targets it is `x` alone.
        """
        if isinstance(index, slice):
            raise TypeError(
                "A Windows takes no slice. For a period use split, and for arrays use batch."
            )
        if isinstance(series := self._source.series, jax.Array) and is_resident(series):
            require_own_jax()  # A DataLoader's forked worker can read only the host's memory.
        indices = to_numpy("index", index)
        if indices.dtype.kind not in "iu":
            raise TypeError(f"A Windows is indexed by position, but got {index!r}.")
        if np.any((indices < -len(self)) | (indices >= len(self))):
            raise IndexError(f"There are {len(self):,} windows, so {index} is out of range.")

        self._labels.usage.handed_out.update(self._source.coded)

        def as_item(values: np.ndarray) -> np.ndarray:
            dtype = np.int64 if values.dtype.kind == "i" else values.dtype
            return values.astype(dtype, copy=False).reshape(indices.shape + values.shape[1:])

        x, y = jax.tree.map(as_item, self._on_host(indices.ravel().astype(np.int64) % len(self)))
        return x if y is None else (x, y)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        """How a `DataLoader` fetches a batch."""
        arrays, form = jax.tree.flatten(self[indices])
        return [jax.tree.unflatten(form, item) for item in zip(*arrays, strict=True)]

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        # NumPy would otherwise read it as a sequence, window by window.
        raise TypeError("A Windows is no array. Pass it as x, or take arrays from it with batch.")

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
        all have those of the first part, so 0 is a value that training never saw. A model that
        was trained on another frame has its own: `Windows.like(model, frame).categories`.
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
        return self._source.target_shape

    @property
    def starts(self) -> np.ndarray:
        """Each window's first row, as a position in the series as it was given.

        For an absent step it is the last row before, and for padding the series' first.
        """
        return self._layout.given(self._stored().starts[:])

    @property
    def target_rows(self) -> np.ndarray:
        """The positions of each window's targets: (n, horizon), or (n,) if the horizon is 0.

        With `"mask"`, a step that has no row is -1.
        """
        self._require_targets("target_rows")
        geometry, stored = self._source.geometry, self._stored()
        rows = rows_at(stored.starts[:], geometry.target_offsets)
        rows = np.where(stored.is_blank("targets", rows), -1, stored.layout.given(rows))
        return rows if geometry.horizon else rows[:, 0]

    def batch(self, indices: ArrayData | int) -> tuple[ModelInput, jax.Array | None]:
        """The inputs and targets of the windows at `indices`. It also works inside `jax.jit`.

        An index out of range is refused. Where it is traced and so cannot be, it gives NaN, or
        for integer data the dtype's smallest value. The targets of `ahead()` are None.
        """
        require_own_jax()
        self._require_some()
        self._labels.usage.handed_out.update(self._source.coded)
        is_traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(indices))
        if is_traced:
            indices = jnp.asarray(indices)
        else:
            indices = in_range("indices", to_numpy("indices", indices), len(self))
        flat = indices.reshape(-1)
        batch = self._gathered(flat)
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
                `time` holds whole numbers, a whole number is a time. In a part that is split again,
                a fraction is of that part, but a position still counts from the series' start.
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

        Its rows have no ids, so it refuses to leave a series out. Nor has it column names, so a
        standardized model cannot check them. Categories keep these windows' codes, which are a
        trained model's only if the windows come from `like`.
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
            predictions: What `predict` gives for these windows. For a target of categories, its
                `argmax(-1)`, which is named by the codes of the last model to be given the windows.
            quantiles: The `Quantiles` loss or its levels, if the last axis of `predictions` holds
                quantiles. Each then gets a column such as `<target>_q0.9`. By default, the levels
                that the model which predicted these windows was trained on.
        """
        self._require_some()
        return long_table(self._stored(), self._own_labels(), predictions, quantiles)

    def tree_flatten(self) -> tuple[PyTree, PyTree]:
        if self._source.is_streamed:  # No program can take its arrays, so all of it is static.
            return (), self
        children = self._source, self._starts, self._layout, self._own_rows, self._token
        return children, (self._count, self._facts, self._labels)

    @classmethod
    def tree_unflatten(cls, static: PyTree, children: PyTree) -> Self:
        if not children:
            return static
        self = cls.__new__(cls)
        self._source, self._starts, self._layout, self._own_rows, self._token = children
        self._count, self._facts, self._labels = static
        return self

    def _begin(self, stored: StoredWindows, labels: Labels, known: Categories) -> None:
        """For a storage of its own, in which the `known` values get their codes."""
        self._labels, self._token = labels, labels.token
        self._hold(stored._replace(source=stored.source.with_codes(labels, known)))

    def _hold(self, stored: StoredWindows) -> None:
        self._source, self._starts, self._layout, self._own_rows, self._facts = stored
        self._count = len(stored.starts)

    def _gathered(self, positions: Array) -> tuple[ModelInput, jax.Array | None]:
        """A batch on the device. Traced positions may be out of range."""
        source, starts = self._source, self._starts
        if not source.is_streamed:
            if isinstance(positions, np.ndarray) and isinstance(starts.firsts, np.ndarray):
                x, y = _gather(source, starts[positions])
            else:
                x, y = _gather(source, starts.traced(positions))
            return x, y if self._facts.has_targets else None
        if isinstance(positions, np.ndarray):
            return jax.device_put(self._on_host(positions))

        def read(positions: jax.Array) -> PyTree:
            at = np.asarray(positions, np.int64).clip(0, len(self) - 1)
            batch = self._on_host(at.ravel())
            return jax.tree.map(lambda a: a.reshape(at.shape + a.shape[1:]), batch)

        def for_all(first: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(positions), *first.shape[1:]), first.dtype)

        shapes = jax.tree.map(for_all, self._on_host(np.arange(1)))
        return jax.pure_callback(read, shapes, positions, vmap_method="expand_dims")

    def _on_host(self, positions: np.ndarray) -> tuple[PyTree, np.ndarray | None]:
        source, starts = self._source, self._stored().starts[positions]
        targets = source.entry("targets", starts) if self._facts.has_targets else None
        return source.inputs(starts), targets

    def _with(self, stored: StoredWindows) -> Self:
        other = copy.copy(self)
        other._hold(stored)
        return other

    def _parts(self, parts: Sequence[StoredWindows]) -> tuple[Self, ...]:
        """All get the codes of the first. Those of a later part were settled by an earlier cut."""
        source, first = self._source, parts[0]
        if source.coded and not self._facts.keeps_codes and first.starts_the_series:
            labels = self._own_labels()
            source = source.with_codes(labels, first.categories_seen(labels))
        return tuple(self._with(part._replace(source=source)) for part in parts)

    def _stored(self) -> StoredWindows:
        held = self._starts, self._layout, self._own_rows
        if isinstance(self._own_rows, jax.Array):  # As after `jax.device_put` or `jax.jit`.
            held = jax.tree.map(np.asarray, held)
        return StoredWindows(self._source, *held, self._facts)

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
        span = geometry.span - geometry.padding(self._facts.spec.min_length)
        is_traced = isinstance(self._own_rows, jax.core.Tracer)
        why = "." if is_traced else why_empty(self._stored())
        raise ValueError(f"There are no windows. One needs {span} rows in a series{why}")


def _unlabelled(
    windows: StoredWindows, labels: Labels, question: Question
) -> tuple[StoredWindows, Labels]:
    """Takes away the stand-in for a classifier's labels."""
    assert question.windows is not None
    source, names = windows.source, question.windows.target_names or ("target",)
    coded, values = dict(source.coded), dict(labels.values)
    if names[0] in question.categories:
        none = jnp.zeros(source.targets.shape[0], np.int32)
        coded[names[0]], values[names[0]] = CodedColumn(none, code_table((), ()), ("targets",)), ()
    unknown = jnp.full((source.targets.shape[0], len(names)), np.nan).squeeze()
    source = dataclasses.replace(source, targets=unknown, coded=coded)
    facts = dataclasses.replace(windows.facts, has_targets=False)
    labels = dataclasses.replace(labels, target_names=names, values=values)
    return windows._replace(source=source, facts=facts), labels


def _blank(rows: jax.Array, is_outside: Array) -> jax.Array:
    if jnp.issubdtype(rows.dtype, jnp.floating):
        filler = jnp.nan
    else:
        filler = False if rows.dtype == bool else jnp.iinfo(rows.dtype).min
    return jnp.where(is_outside.reshape((-1,) + (1,) * (rows.ndim - 1)), filler, rows)
