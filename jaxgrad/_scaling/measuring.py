"""From the training rows and the options of `standardized` to a plan and its statistics."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.fields import Field, InputForm
from jaxgrad._data.indices import spread_over
from jaxgrad._data.rows import Rows
from jaxgrad._models.layers import default_float
from jaxgrad._scaling.model import as_given
from jaxgrad._scaling.plan import (
    PAST,
    RESOLUTION,
    InputName,
    InputScaling,
    ScalingPlan,
    WindowUnits,
    by_input,
)
from jaxgrad._windows.windows import WindowRows

_SAMPLE_WINDOWS, _SAMPLE_VALUES = 2048, 2**21
"""About as many windows set the floors, or fewer if they hold more values than this."""


Skip: TypeAlias = str | int | Iterable[str | int]


class ScaledInput(NamedTuple):
    name: InputName
    label: str
    """What `skip` and errors call it."""
    field: Field
    columns: tuple[str, ...]
    """A name for each channel: its column's, or else its position."""


class Planner:
    """It may plan twice, before and after a PyTorch module is read, but measures inputs once."""

    def __init__(
        self, rows: Rows, *, outputs: bool | None, per_window: bool, skip: Skip | None
    ) -> None:
        self.given = _given_inputs(rows)
        self.skipped = _skipped_channels(skip, self.given)
        self.scales_outputs = _scales_outputs(rows, outputs, per_window)
        self._rows = rows
        self._measured: dict[InputName, tuple[np.ndarray, np.ndarray]] = {}
        self._window = self._window_units() if per_window else None

    def plan(self, declared: InputForm | None) -> ScalingPlan:
        """`declared` is the form in which the model says that it takes its inputs."""
        fields = {} if declared is None else by_input(declared)
        inputs = tuple(self._input(each, fields.get(each.name)) for each in self.given)
        if self._window is None and inputs == (InputScaling(None, len(self.given[0].columns)),):
            return ScalingPlan()  # It means the same, and a file of format 1 can hold it.
        return ScalingPlan(inputs, self._window)

    def input_statistics(self, plan: ScalingPlan) -> list[np.ndarray]:
        """`x_mean` and `x_scale`."""
        spans = plan.spans(len(self.given[0].columns))
        mean, scale = np.zeros(spans[-1][1].stop), np.ones(spans[-1][1].stop)
        for input, span in spans:
            if input.channels and not plan.is_window(input):
                mean[span], scale[span] = self._moments(input.name)
                skipped = span.start + np.array(input.skipped, int)
                mean[skipped], scale[skipped] = 0, 1
        return [mean.astype(default_float()), scale.astype(default_float())]

    def output_statistics(self) -> list[np.ndarray]:
        """`y_mean` and `y_scale`, if the model has them."""
        if not self.scales_outputs or self._window is not None:
            return []
        return [
            each.astype(default_float())
            for each in _mean_and_scale(self._rows.channels(targets=True))
        ]

    def example(self, count: int) -> np.ndarray | dict[str, np.ndarray]:
        """Some rows, as a model that has declared nothing would get them."""
        plan, first = self.plan(None), self._rows.example(count)
        batches = {each.name: _select(first, each.name) for each in self.given}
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
        return InputScaling(given.name, channels, tuple(sorted(skipped)))

    def _is_code(self, given: ScaledInput, declared: Field | None) -> bool:
        """Whether an input holds ids or a mask. In windows, a dtype is an accident of columns."""
        if given.name is None or not given.field.is_integer or isinstance(self._rows, WindowRows):
            return False
        if declared is None or declared.is_integer or given.field.dtype == np.bool_:
            return True
        # The model takes floats here, so these are quantities unless they are a mask.
        slabs = self._rows.channels(targets=False, name=given.name)
        return all(((slab == 0) | (slab == 1)).all() for slab in slabs)

    def _moments(self, name: InputName) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._measured:
            self._measured[name] = _mean_and_scale(self._rows.channels(targets=False, name=name))
        return self._measured[name]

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
        count = min(_SAMPLE_WINDOWS, 1 + _SAMPLE_VALUES // math.prod(past.field.shape))
        sample = rows.at(rows.positions(spread_over(len(rows), count)))
        windows = _select(sample.example(len(sample)), past.name)
        windows = windows.reshape(len(windows), -1, len(past.columns))
        least = _least_deviations(rows.past_by_series(), (rows.series_count, len(past.columns)))
        return WindowUnits(_deviation_floors(windows, self._moments(past.name)[1], least), targets)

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


def _select(x: np.ndarray | dict[str, np.ndarray], name: InputName) -> np.ndarray:
    return x[str(name)] if isinstance(x, dict) else x


# The inputs that `standardized` is given, and the channels of them that `skip` names.


def _given_inputs(rows: Rows) -> list[ScaledInput]:
    is_windows = isinstance(rows, WindowRows)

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
        count = 1 if is_series or not field.shape else field.shape[-1]
        names = columns if len(columns) == count else map(str, range(count))
        return ScaledInput(name, label, field, tuple(names))

    return [describe(name, field) for name, field in by_input(rows.x_given).items()]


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

_SMALLEST_FLOOR = 1e-30
"""Its inverse is still a float32."""


def _mean_and_scale(slabs: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and scale, passing over NaN. Slabs merge by Chan's update."""
    count = mean = squares = np.zeros(())
    for slab in slabs:
        slab = slab.astype(np.float64)
        seen = np.sum(~np.isnan(slab), axis=0)
        centre = np.nansum(slab, axis=0) / np.maximum(seen, 1)
        share, shift = seen / np.maximum(count + seen, 1), centre - mean
        squares = squares + np.nansum(np.square(slab - centre), axis=0) + shift**2 * count * share
        count, mean = count + seen, mean + shift * share
    if not count.all():
        raise ValueError("There are no rows to take statistics from.")
    scale = np.sqrt(squares / count)
    # Summing a constant leaves a spread of rounding error, not of zero.
    return mean, np.where(scale > 1e-10 * np.abs(mean), scale, 1.0)


def _least_deviations(
    slabs: Iterable[tuple[np.ndarray, np.ndarray]], shape: tuple[int, int]
) -> np.ndarray:
    """For each channel, the deviation of the quietest series that is not flat, or infinity.

    Args:
        slabs: Rows without NaN, after the rising numbers of their series.
        shape: The numbers of series and of channels.
    """
    count, origin, sums, squares = np.zeros((4, *shape))
    for series, values in slabs:
        firsts = np.flatnonzero(np.diff(series, prepend=-1))
        present = series[firsts]
        # Counted from the series' first row, a flat series has no rounding error.
        origin[present] = np.where(count[present], origin[present], values[firsts])
        shifted = values - origin[series]
        count[present] += np.diff(firsts, append=len(series))[:, None]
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
        windows: A sample, with the axes (windows, steps, channels). Flat ones do not count.
        overall: Each channel's scale, for one that is flat in every window.
        ceilings: What each floor may not pass, since small series may be under a tenth of all.
    """
    windows = windows.astype(np.float64)
    deviations = windows.std(axis=1)
    varies = deviations > RESOLUTION * np.abs(windows.mean(axis=1))
    quiet = [
        np.quantile(own[keep], 0.1, method="lower") if keep.any() else fallback
        for own, keep, fallback in zip(deviations.T, varies.T, overall, strict=True)
    ]
    floors = np.minimum(np.array(quiet) / 10, ceilings)
    return tuple(np.maximum(floors, _SMALLEST_FLOOR).tolist())
