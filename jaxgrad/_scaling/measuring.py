"""From the training rows and the options of `standardized` to a plan and its statistics."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Shape
from jaxgrad._data.fields import Field, InputForm
from jaxgrad._data.indices import spread_over
from jaxgrad._data.rows import Rows, by_channel
from jaxgrad._models.grid import UnitBox, takes_unit_box
from jaxgrad._models.layers import default_float
from jaxgrad._scaling.model import as_given, input_of
from jaxgrad._scaling.plan import (
    LAST,
    OBSERVED,
    PAST,
    RESOLUTION,
    InputName,
    InputScaling,
    ScalingPlan,
    WindowUnits,
    by_input,
)
from jaxgrad._windows.rows import WindowRows

_SAMPLE_WINDOWS, _SAMPLE_VALUES = 2048, 2**21
"""About as many windows set the floors, or fewer if they hold more values than this."""
_SAMPLE_ROWS = 64
_ROUNDING = 1e-10
"""Values that differ by a smaller share are one value, as float64 has rounded it."""
_TOLERANCE = 1e-3
"""The share of a typical difference between two values that rounding may change unremarked."""
_HUGE = 1e30
"""The gradient of a loss by a raw output is about the inverse, and float32 ends at 1e-38."""

Skip: TypeAlias = str | int | Iterable[str | int]
Axis: TypeAlias = int | Mapping[str, int]


class ScaledInput(NamedTuple):
    name: InputName
    label: str
    """What `skip` and errors call it."""
    field: Field
    columns: tuple[str, ...]
    """A name for each channel: its column's, or else its position."""
    axis: int


class Planner:
    """It may plan twice, before and after a PyTorch module is read, but measures inputs once."""

    def __init__(
        self,
        rows: Rows,
        *,
        outputs: bool | None,
        per_window: bool,
        skip: Skip | None,
        axis: Axis | None,
    ) -> None:
        self.given = _given_inputs(rows, axis)
        self.skipped = _skipped_channels(skip, self.given)
        self.scales_outputs = _scales_outputs(rows, outputs, per_window)
        self._target_count, self._target_axis = _channels_in_y(
            rows, axis if self.scales_outputs else None
        )
        self._rows = rows
        self._is_masked = isinstance(rows, WindowRows) and rows.windows.source.observed is not None
        self._measured: dict[InputName, tuple[np.ndarray, np.ndarray]] = {}
        self._window = self._window_units() if per_window else None

    def plan(self, declared: InputForm | None) -> ScalingPlan:
        """`declared` is the form in which the model says that it takes its inputs."""
        fields = {} if declared is None else by_input(declared)
        if takes_unit_box(declared):
            first = self.given[0]
            self._measured[first.name] = _low_and_extent(self._inputs(self._rows, first))
            if skipped := list(self.skipped[first.name]):
                slabs = self._inputs(self._rows, first)
                if any(UnitBox().violations(slab[:, skipped]).any() for slab in slabs):
                    raise ValueError(
                        "skip leaves a coordinate outside [0, 1], where a GridMLP would keep its "
                        "value at the edge. Take it out of skip."
                    )
        inputs = tuple(self._input(each, fields.get(each.name)) for each in self.given)
        if self._window is None and inputs == (InputScaling(None, len(self.given[0].columns)),):
            inputs = ()  # It means the same, and a file of format 1 can hold it.
        target_axis = _kept(self._target_axis, self._target_count)
        return ScalingPlan(inputs, self._window, target_axis=target_axis, is_masked=self._is_masked)

    def input_statistics(self, plan: ScalingPlan) -> list[np.ndarray]:
        """`x_mean` and `x_scale`."""
        spans = plan.spans(len(self.given[0].columns))
        mean, scale = np.zeros(spans[-1][1].stop), np.ones(spans[-1][1].stop)
        for given, (input, span) in zip(self.given, spans, strict=True):
            if input.channels and not plan.is_window(input):
                mean[span], scale[span] = self._moments(given)
                skipped = span.start + np.array(input.skipped, int)
                mean[skipped], scale[skipped] = 0, 1
        return [mean.astype(default_float()), scale.astype(default_float())]

    def output_statistics(self) -> list[np.ndarray]:
        """`y_mean` and `y_scale`, if the model has them."""
        if not self.scales_outputs or self._window is not None:
            return []
        moments = _mean_and_scale(self._targets(self._rows), "y", self._rows.target_columns)
        return [each.astype(default_float()) for each in moments]

    def sample(self, input: ScaledInput) -> np.ndarray:
        """Some rows from all over an input that is no window, in float64."""
        slabs = self._sampled_rows().channels(targets=False, name=input.name)
        return np.concatenate(list(slabs)).reshape(-1, *input.field.shape)

    def warn_if_rounded(self, plan: ScalingPlan, y_mean: np.ndarray | None) -> None:
        """A program gets raw values in its own floats, and takes the mean from them there."""
        rows = self._sampled_rows()
        for given, (input, _) in zip(self.given, plan.spans(1), strict=True):
            if input.channels and not plan.is_window(input):
                values = np.concatenate(list(self._inputs(rows, given)), dtype=np.float64)
                values[:, list(input.skipped)] = 0
                _warn_if_rounded(given.label, given.columns, values, self._moments(given)[0])
        if y_mean is not None:
            values = np.concatenate(list(self._targets(rows)), dtype=np.float64)
            columns = rows.target_columns or tuple(map(str, range(len(y_mean))))
            _warn_if_rounded("y", columns, values, y_mean)

    def example(self, count: int) -> np.ndarray | dict[str, np.ndarray]:
        """Some rows, as a model that has declared nothing would get them."""
        plan, first = self.plan(None), self._rows.example(count)
        batches = {each.name: input_of(first, each.name) for each in self.given}
        return as_given(plan.scale(batches, *self.input_statistics(plan)))

    def _input(self, given: ScaledInput, declared: Field | None) -> InputScaling:
        skipped, channels = self.skipped[given.name], len(given.columns)
        if len(skipped) == channels or (not skipped and self._is_code(given, declared)):
            return InputScaling(given.name, 0)
        if declared is not None and declared.is_integer:
            raise ValueError(
                f"The model takes {given.label!r} as {declared.dtype}, so it cannot be scaled. "
                f"Pass skip={given.label!r}."
            )
        return InputScaling(
            given.name, channels, tuple(sorted(skipped)), _kept(given.axis, channels)
        )

    def _is_code(self, given: ScaledInput, declared: Field | None) -> bool:
        """Whether an input holds ids or a mask. In windows, a dtype is an accident of columns."""
        if isinstance(self._rows, WindowRows):
            return given.name == OBSERVED or given.name in self._rows.windows.source.coded_inputs
        if given.name is None or not given.field.is_integer:
            return False
        if declared is None or declared.is_integer or given.field.dtype == np.bool_:
            return True
        # The model takes floats here, so these are quantities unless they are a mask.
        slabs = self._rows.channels(targets=False, name=given.name)
        return all(((slab == 0) | (slab == 1)).all() for slab in slabs)

    def _moments(self, input: ScaledInput) -> tuple[np.ndarray, np.ndarray]:
        if input.name not in self._measured:
            slabs = self._inputs(self._rows, input)
            self._measured[input.name] = _mean_and_scale(slabs, input.label, input.columns)
        return self._measured[input.name]

    def _inputs(self, rows: Rows, input: ScaledInput) -> Iterator[np.ndarray]:
        return _along(input.axis, input.field.shape, rows.channels(targets=False, name=input.name))

    def _targets(self, rows: Rows) -> Iterator[np.ndarray]:
        return _along(self._target_axis, rows.y_shape or (), rows.channels(targets=True))

    def _sampled_rows(self) -> Rows:
        size = sum(math.prod(each.field.shape) for each in self.given)
        return _sample(self._rows, _SAMPLE_ROWS, size)

    def _window_units(self) -> WindowUnits:
        rows = self._rows
        if not isinstance(rows, WindowRows):
            raise TypeError(
                "per_window=True takes a Windows as x, since only that says which axis is time "
                "and which column is the target."
            )
        past = next(each for each in self.given if each.label == PAST)
        targets = self._target_channels(rows, past) if self.scales_outputs else ()
        if len(self.skipped[past.name]) == len(past.columns):
            raise ValueError("per_window=True scales the past, but skip names all of it.")
        if past.field.shape[0] == 1 or len(rows) == 0:
            raise ValueError(
                f"per_window=True needs windows of two rows or more, but there are {len(rows)} of "
                f"length {past.field.shape[0]}."
            )
        sample = _sample(rows, _SAMPLE_WINDOWS, math.prod(past.field.shape))
        x = sample.example(len(sample))
        windows = input_of(x, past.name)
        if self._is_masked:
            windows = np.where(input_of(x, OBSERVED), windows, np.nan)
        windows = windows.reshape(len(windows), -1, len(past.columns))
        least = _least_deviations(rows.past_by_series(), (rows.series_count, len(past.columns)))
        overall = self._moments(past)[1]
        _warn_if_huge(past, overall, targets)
        return WindowUnits(_deviation_floors(windows, overall, least), targets)

    def _target_channels(self, rows: WindowRows, past: ScaledInput) -> tuple[int, ...]:
        if rows.target_channels is None:
            raise ValueError(
                "per_window=True scales the outputs by the target's own past, but the target is "
                "not among the windows' inputs. Name a column of the frame as the target and keep "
                "it in inputs, or pass outputs=False to scale the inputs alone."
            )
        if both := sorted(self.skipped[past.name].intersection(rows.target_channels)):
            raise ValueError(
                f"skip has the target {checks.listing(past.columns[i] for i in both)}, whose past "
                "must set the outputs' scale. Take it out of skip, or pass outputs=False."
            )
        return tuple(map(int, rows.target_channels))


def _scales_outputs(rows: Rows, outputs: bool | None, per_window: bool) -> bool:
    if outputs and rows.y_shape is None:
        raise ValueError("outputs=True needs y, to take the outputs' statistics from.")
    if outputs is not None or rows.y_shape is None:
        return bool(outputs)
    # Integers are taken for labels, unless they are a series that is forecast from its own past.
    is_forecast = per_window and isinstance(rows, WindowRows) and rows.target_channels is not None
    return is_forecast or not rows.y_is_integer


def _sample(rows: Rows, most: int, row_size: int) -> Rows:
    count = min(most, 1 + _SAMPLE_VALUES // max(row_size, 1))
    return rows.at(rows.positions(spread_over(len(rows), count)))


# The inputs that `standardized` is given, and their channels, as `axis` and `skip` name them.


def _given_inputs(rows: Rows, axis: Axis | None) -> list[ScaledInput]:
    is_windows, fields = isinstance(rows, WindowRows), by_input(rows.x_given)
    if is_windows and axis not in (None, LAST):
        raise ValueError("A Windows has its channels on the last axis, so leave axis out.")
    if isinstance(axis, Mapping) and (unknown := [name for name in axis if name not in fields]):
        names = "x is no dict" if None in fields else f"the inputs are {checks.listing(fields)}"
        raise ValueError(f"axis names the input {unknown[0]!r}, but {names}.")

    def describe(name: InputName, field: Field) -> ScaledInput:
        label = name
        if label is None:
            label = PAST if is_windows else "x"
        prefix = "" if name is None else f"{name}."
        columns = [
            each.removeprefix(prefix) for each in rows.columns or () if each.startswith(prefix)
        ]
        # The windows of a plain series have one axis, which is time and not channels.
        is_series = is_windows and label == PAST and len(field.shape) == 1
        asked = axis.get(str(name)) if isinstance(axis, Mapping) else axis
        count, place = (1, LAST) if is_series else _channels_in(label, field.shape, asked)
        names = columns if len(columns) == count else map(str, range(count))
        return ScaledInput(name, label, field, tuple(names), place)

    return [describe(name, field) for name, field in fields.items()]


def _channels_in(label: str, shape: Shape, axis: int | None) -> tuple[int, int]:
    """Their number, and their axis."""
    if axis is None or not shape:
        return shape[-1] if shape else 1, LAST
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an integer, or a dict of them by input, but got {axis!r}.")
    if not 0 < abs(axis) <= len(shape):
        raise ValueError(
            f"axis={axis} is no axis of channels in {label!r}, whose rows have shape {shape}. "
            "Axis 0 counts the rows, so for (rows, channels, time) pass axis=1."
        )
    axis = int(axis) % (len(shape) + 1)
    return shape[axis - 1], LAST if axis == len(shape) else axis


def _channels_in_y(rows: Rows, axis: Axis | None) -> tuple[int, int]:
    """Targets with as many axes as the inputs are taken to be laid out like them."""
    shape, fields = rows.y_shape or (), by_input(rows.x_given).values()
    if isinstance(axis, Mapping) or len(shape) != max(len(each.shape) for each in fields):
        axis = None
    return _channels_in("y", shape, axis)


def _kept(axis: int, channels: int) -> int:
    """A single channel is scaled alike along any axis, and older formats hold only the last."""
    return LAST if channels == 1 else axis


def _along(axis: int, shape: Shape, slabs: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Slabs of whole rows of this shape, with their channels taken from another axis."""
    if axis == LAST:
        return slabs
    return (by_channel(np.moveaxis(slab.reshape(-1, *shape), axis, LAST)) for slab in slabs)


def _skipped_channels(
    skip: Skip | None, inputs: Sequence[ScaledInput]
) -> dict[InputName, set[int]]:
    """A name may be an input's, a column's in whichever inputs have it, or "input.column"."""
    skipped: dict[InputName, set[int]] = {each.name: set() for each in inputs}
    for item in _items(skip):
        found = {each.name: _matches(item, each) for each in inputs}
        if not any(found.values()):
            columns = (f"{each.label}.{column}" for each in inputs for column in each.columns)
            raise ValueError(
                f"skip has {item!r}, which is no input or column. The inputs are "
                f"{checks.listing(each.label for each in inputs)}, and their columns "
                f"{checks.listing(columns)}."
            )
        if not isinstance(item, str) and len(inputs) > 1:
            raise ValueError(
                f"skip has the position {item}, but there are several inputs. Say which, as in "
                f"'{inputs[0].label}.{item}'."
            )
        for name, channels in found.items():
            skipped[name] |= channels
    return skipped


def _items(skip: Skip | None) -> list[str | int]:
    if skip is None:
        return []
    items = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | numbers.Integral):
            raise TypeError(f"skip takes names of columns or inputs, or positions, not {item!r}.")
    return items


def _matches(item: str | int, given: ScaledInput) -> set[int]:
    by_name = {
        channel
        for channel, column in enumerate(given.columns)
        if str(item) in (column, f"{given.label}.{column}")
    }
    everything = set(range(len(given.columns)))
    # A frame's own labels come first: they may be numbers, and a column may be called "x".
    if by_name and (given.name is None or item != given.label):
        return by_name
    return everything if item == given.label else everything & {item}


# What `standardized` measures on the training rows, in float64.


def _mean_and_scale(
    slabs: Iterable[np.ndarray], label: str, columns: Sequence[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and scale, passing over NaN. Slabs merge by Chan's update."""
    count = mean = squares = np.zeros(())
    for slab in slabs:
        slab = slab.astype(np.float64)
        seen = np.sum(~np.isnan(slab), axis=0)
        centre = np.nansum(slab, axis=0) / np.maximum(seen, 1)
        share, shift = seen / np.maximum(count + seen, 1), centre - mean
        squares = squares + np.nansum(np.square(slab - centre), axis=0) + shift**2 * count * share
        count, mean = count + seen, mean + shift * share
    if not count.any():
        raise ValueError("There are no rows to take statistics from.")
    if not count.all():
        i = int(count.argmin())
        raise ValueError(
            f"Column {columns[i] if columns else i!r} of {label} has no value in these rows, so it "
            "has no statistics. Leave it out, or train on rows that have some."
        )
    scale = np.sqrt(squares / count)
    # Summing a constant leaves a spread of rounding error, not of zero.
    return mean, np.where(scale > _ROUNDING * np.abs(mean), scale, 1.0)


def _low_and_extent(slabs: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """In the place of a mean and a scale, these take each channel to [0, 1]."""
    ends = [reduce(slab) for slab in slabs for reduce in (np.fmin.reduce, np.fmax.reduce)]
    if not ends:
        raise ValueError("There are no rows to take statistics from.")
    low, high = np.fmin.reduce(ends), np.fmax.reduce(ends)
    return low, np.where(high > low, high - low, 1.0)


def _least_deviations(
    slabs: Iterable[tuple[np.ndarray, np.ndarray]], shape: tuple[int, int]
) -> np.ndarray:
    """For each channel, the deviation of the quietest series that is not flat, or infinity.

    Args:
        slabs: Rows, after the rising numbers of their series. NaN is passed over.
        shape: The numbers of series and of channels.
    """
    count, origin, sums, squares = np.zeros((4, *shape))
    for series, values in slabs:
        firsts = np.flatnonzero(np.diff(series, prepend=-1))
        present = series[firsts]
        is_known, leading = ~np.isnan(values), values[firsts]
        # Counted from one of its own values, a flat series has no rounding error.
        if not is_known.all():
            leading = np.nan_to_num(np.fmin.reduceat(values, firsts))
        origin[present] = np.where(count[present], origin[present], leading)
        shifted = np.where(is_known, values - origin[series], 0)
        count[present] += np.add.reduceat(is_known, firsts, dtype=np.int64)
        sums[present] += np.add.reduceat(shifted, firsts)
        squares[present] += np.add.reduceat(np.square(shifted), firsts)
    shift, square = sums / np.maximum(count, 1), squares / np.maximum(count, 1)
    deviations = np.sqrt(np.maximum(square - shift**2, 0))
    varies = deviations > RESOLUTION * np.abs(origin + shift)
    return deviations.min(axis=0, where=varies, initial=np.inf)


def _deviation_floors(
    windows: np.ndarray, overall: np.ndarray, ceilings: np.ndarray
) -> tuple[float, ...]:
    """For each channel, a tenth of a quiet window's deviation: that of the lowest decile.

    So it has the channel's own unit, and leaves small series their own scale beside large ones.

    Args:
        windows: A sample, with the axes (windows, steps, channels). Flat ones do not count,
            and NaN is passed over.
        overall: Each channel's scale, for one that is flat in every window.
        ceilings: What each floor may not pass, since small series may be under a tenth of all.
    """
    windows = windows.astype(np.float64)
    counts = np.maximum(np.sum(~np.isnan(windows), axis=1), 1)
    means = np.nansum(windows, axis=1) / counts
    deviations = np.sqrt(np.nansum(np.square(windows - means[:, None]), axis=1) / counts)
    varies = deviations > RESOLUTION * np.abs(means)
    quiet = [
        np.quantile(own[keep], 0.1, method="lower") if keep.any() else fallback
        for own, keep, fallback in zip(deviations.T, varies.T, overall, strict=True)
    ]
    return tuple(np.minimum(np.array(quiet) / 10, ceilings).tolist())


# What float32 cannot scale.

_IF_MISSING = "If that marks a missing value, make it NaN, and fill it in or leave its rows out."


def _warn_if_rounded(
    label: str, columns: Sequence[str], values: np.ndarray, mean: np.ndarray
) -> None:
    """Compares a sample's distances from its median before and after the mean is taken away."""
    dtype = default_float()
    middle = np.argsort(values, axis=0)[np.sum(~np.isnan(values), axis=0) // 2, range(len(mean))]
    with np.errstate(all="ignore"):  # Values out of range are refused when they are read.
        centred = (values.astype(dtype) - mean.astype(dtype)).astype(np.float64)
        exact, found = (each - each[middle, range(len(mean))] for each in (values, centred))
        differs = np.abs(exact) > _ROUNDING * np.abs(values)
        is_changed = differs & (np.abs(found - exact) > _TOLERANCE * np.abs(exact))
    is_lost = 2 * is_changed.sum(axis=0) > differs.sum(axis=0)
    if not is_lost.any():
        return
    i = int(is_lost.argmax())
    median, spread = values[middle[i], i], np.median(np.abs(exact[differs[:, i], i]))
    subject = f"Column {columns[i]!r} of {label} varies by about {spread:.3g} around {median:.6g}"
    if abs(mean[i]) > 10 * abs(median):
        checks.warn(
            f"{subject}, but a far larger value takes its mean to {mean[i]:.3g}, beside which "
            f"{dtype} rounds the others together. {_IF_MISSING}"
        )
    else:
        checks.warn(
            f"{subject}, and is cast to {dtype} before it is scaled, which rounds it to steps of "
            f"{np.spacing(dtype.type(abs(median))):.3g}. Subtract its offset (for timestamps, the "
            "first one), or enable float64 in JAX and give the model float64 weights."
        )


def _warn_if_huge(past: ScaledInput, scales: np.ndarray, targets: Sequence[int]) -> None:
    huge = [channel for channel in targets if scales[channel] > _HUGE]
    if huge and default_float() == np.float32:
        checks.warn(
            f"The target {past.columns[huge[0]]!r} has a value beyond {_HUGE:.0e}, where float32 "
            f"may round the gradients of a window to 0. {_IF_MISSING} Otherwise rescale it."
        )
