"""From the training rows and the options of `standardized` to a plan and its statistics."""

import math

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.fields import Field, InputForm
from jaxgrad._data.indices import spread_over
from jaxgrad._data.rows import Rows
from jaxgrad._data.window_rows import WindowRows
from jaxgrad._models.channels import ScaledInput, Skip, given_inputs, skipped_channels
from jaxgrad._models.layers import default_float
from jaxgrad._models.scaling import as_given
from jaxgrad._models.scaling_plan import InputName, InputScaling, ScalingPlan, by_input
from jaxgrad._models.statistics import deviation_floors, least_deviations, moments
from jaxgrad._models.window_units import PAST, WindowUnits

_SAMPLE_WINDOWS, _SAMPLE_VALUES = 2048, 2**21
"""About as many windows set the floors, or fewer if they hold more values than this."""


class Planner:
    def __init__(
        self, rows: Rows, *, outputs: bool | None, per_window: bool, skip: Skip | None
    ) -> None:
        self.given = given_inputs(rows)
        self.skipped = skipped_channels(skip, self.given)
        self.scales_outputs = _scales_outputs(rows, outputs, per_window)
        self._rows = rows
        self._measured: dict[InputName, tuple[np.ndarray, np.ndarray]] = {}
        self._window = self._window_units() if per_window else None

    def plan(self, declared: InputForm | None) -> ScalingPlan:
        """`declared` is the form in which the model says that it takes its inputs."""
        fields = {} if declared is None else by_input(declared)
        inputs = tuple(self._input(each, fields.get(each.name)) for each in self.given)
        if self._window is None and inputs == (InputScaling(None, len(self.given[0].columns)),):
            return ScalingPlan()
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
        return [each.astype(default_float()) for each in moments(self._rows.channels(targets=True))]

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
        slabs = self._rows.channels(targets=False, name=given.name)
        return all(((slab == 0) | (slab == 1)).all() for slab in slabs)

    def _moments(self, name: InputName) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._measured:
            self._measured[name] = moments(self._rows.channels(targets=False, name=name))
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
        least = least_deviations(rows.past_by_series(), (rows.series_count, len(past.columns)))
        return WindowUnits(deviation_floors(windows, self._moments(past.name)[1], least), targets)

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
