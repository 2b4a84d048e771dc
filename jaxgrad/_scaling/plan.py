"""Which values a standardized model scales, and how. It is plain data, apart from the arrays.

`ScalingPlan` says it for all inputs and outputs. `WindowUnits`, a part of the plan, scales each
window by its own mean and deviation.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Batch, ModelInput, Shape
from jaxgrad._data.fields import Field, Fields, InputForm
from jaxgrad._models.layers import default_float

T = TypeVar("T")

PAST = "past"
"""The input that holds the window, where there are several."""
OBSERVED = "observed"
"""The input that says which values of the window are real."""
LAST = -1
"""The usual axis of channels. Any other is counted from that of the rows, which is 0."""
RESOLUTION = 1e-6
"""A deviation under this share of the mean is little more than float32's rounding."""
FAR = 20.0
"""Past this many deviations from a window's mean, the loss's units grow as a logarithm."""
LEAST_MEAN = 0.01
"""Where outputs are logs, this stands for a lower mean, such as that of a window of zeros."""


class Measured(NamedTuple, Generic[Batch]):
    scaled: Batch
    mean: Batch
    deviation: Batch
    """Like the mean, it has one step."""


class WindowUnits(NamedTuple):
    floors: tuple[float, ...] | jax.Array
    """The least deviation of each channel. Inside a program they are an array."""
    targets: tuple[int, ...]
    """The channel that holds each target column. Without any, the outputs are not scaled."""

    def measure(self, past: Batch, observed: Batch | None = None) -> Measured[Batch]:
        """`past` has the axes (windows, steps, channels). Only its `observed` values count."""
        xp, tiny = past.__array_namespace__(), float(jnp.finfo(past.dtype).tiny)
        floors = xp.maximum(xp.asarray(self.floors, past.dtype), tiny).reshape(1, 1, -1)
        first, middle, last = past[:, :1], past[:, past.shape[1] // 2, None], past[:, -1:]
        # Counted from a typical value, the median of three, squares do not cancel, and a flat
        # window has no rounding error.
        if observed is None:
            real, typical = past, xp.clip(middle, xp.minimum(first, last), xp.maximum(first, last))
        else:  # The last input is the latest real one. In its place the unknown add nothing.
            real, typical = xp.where(observed, past, last), last
        # Counted in the window's largest value, squares stay in range whatever the data's unit.
        unit = xp.clip(xp.abs(real).max(axis=1, keepdims=True), floors, 1 / tiny)
        if not isinstance(past, np.ndarray):  # It cancels, and so has no part in a derivative.
            unit = jax.lax.stop_gradient(unit)
        per_unit = _once(1 / unit)
        shift, square = _means_of_powers((real - typical) * per_unit, observed)
        mean = typical + unit * shift
        least = xp.maximum(floors, xp.abs(mean) * RESOLUTION) * per_unit
        # The floor comes before the square root, which has no derivative at 0.
        deviation = xp.sqrt(xp.maximum(square - shift * shift, least * least))
        centre, gain = _once((mean, 1 / deviation))
        scaled = (past - centre) * per_unit * gain
        if observed is not None:  # Only a value filled in from before the window can lie further.
            scaled = xp.clip(scaled, -math.sqrt(past.shape[1]), math.sqrt(past.shape[1]))
        return Measured(scaled, mean, unit * deviation)

    def of_targets(
        self, past: jax.Array, observed: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The mean and deviation of the targets' channels, with shape (windows, 1, targets, 1)."""
        measured = self.measure(past, observed)
        mean, deviation = (
            jnp.stack([moment[:, :, channel, None] for channel in self.targets], axis=2)
            for moment in (measured.mean, measured.deviation)
        )
        return mean, deviation


InputName: TypeAlias = str | None
"""None stands for the only input, where `x` is not a dict."""


class InputScaling(NamedTuple):
    name: InputName
    channels: int
    """Its share of `x_mean` and `x_scale`. With 0 it reaches the model as it is, in its dtype."""
    skipped: tuple[int, ...] = ()
    """The channels that keep their values."""
    axis: int = LAST
    """Where a batch has its channels."""


class ScalingPlan(NamedTuple):
    """The default is one input, and outputs whose last axis is the targets' channels."""

    inputs: tuple[InputScaling, ...] = ()
    """In the order of their names, as their channels lie in the statistics."""
    window: WindowUnits | None = None
    target_shape: Shape | None = None
    """If given, an output has this shape and maybe one more axis, such as of quantiles."""
    target_axis: int = LAST
    """Where a batch of targets has its channels. If it is another, no shape is needed."""
    gives_logs: bool = False
    """Whether an output is the log of a target's mean. Losses then get the targets as they are."""
    is_masked: bool = False
    """Whether the input "observed" says which values of "past" are real."""

    @property
    def takes_keywords(self) -> bool:
        return bool(self.inputs) and self.inputs[0].name is not None

    @property
    def scales_outputs_by_window(self) -> bool:
        return self.window is not None and bool(self.window.targets)

    def is_window(self, input: InputScaling) -> bool:
        return self.window is not None and input.name in (None, PAST)

    def spans(self, channels: int) -> list[tuple[InputScaling, slice]]:
        """Each input, and its part of statistics with this many channels."""
        spans, start = [], 0
        for input in self.inputs or [InputScaling(None, channels)]:
            spans.append((input, slice(start, start + input.channels)))
            start += input.channels
        return spans

    def scale(
        self, x: Mapping[InputName, Batch], mean: Batch, scale: Batch
    ) -> dict[InputName, Batch]:
        return {
            input.name: self._scaled(input, x, mean[span], _part(scale, span, mean))
            for input, span in self.spans(len(mean))
        }

    def _scaled(
        self, input: InputScaling, x: Mapping[InputName, Batch], mean: Batch, scale: Batch
    ) -> Batch:
        batch = x[input.name]
        if input.channels == 0:
            return batch
        values, observed = self._with_mask(input, x)
        xp = values.__array_namespace__()
        if self.window is not None and self.is_window(input):
            scaled = self.window.measure(values, observed).scaled
        else:
            scaled = (values - mean) / scale
            if observed is not None:  # A column that has had no value holds 0, whatever its mean.
                scaled = xp.where(observed.any(axis=1, keepdims=True), scaled, 0)
        if input.skipped:
            is_skipped = np.isin(np.arange(input.channels), input.skipped).reshape(1, 1, -1)
            scaled = xp.where(is_skipped, values, scaled)
        if input.axis == LAST:
            return scaled.reshape(batch.shape)
        moved = xp.moveaxis(batch, input.axis, LAST)
        return xp.moveaxis(scaled.reshape(moved.shape), LAST, input.axis)

    def unscale(self, y: Batch, mean: Batch, scale: Batch) -> Batch:
        """By the targets' overall statistics."""
        mean, scale = self._of_outputs(mean, scale)
        if self.target_shape is None and self.target_axis == LAST:
            hint = " For a classifier, pass outputs=False to standardized."
            return (_last_axis("output", y, len(mean), hint) * scale + mean).reshape(y.shape)
        by_target = self._by_target(y, len(mean))
        return (by_target * scale.reshape(1, 1, -1, 1) + mean.reshape(1, 1, -1, 1)).reshape(y.shape)

    def unscale_by_window(self, x: ModelInput, y: jax.Array) -> jax.Array:
        mean, deviation = self._of_outputs(*self._target_moments(x))
        return (self._by_target(y, mean.shape[2]) * deviation + mean).reshape(y.shape)

    def deviations(self, x: ModelInput, y: jax.Array) -> jax.Array:
        """That of its window for each entry of the outputs."""
        _, deviation = self._target_moments(x)
        by_target = self._by_target(y, deviation.shape[2])
        return jnp.broadcast_to(deviation, by_target.shape).reshape(y.shape)

    def loss_units(self, x: ModelInput, y: jax.Array) -> jax.Array:
        """Outputs or targets, from raw units to those of their windows."""
        mean, deviation = self._target_moments(x)
        return _compressed(self._by_target(y, mean.shape[2]) - mean, deviation).reshape(y.shape)

    def output_axes(self, shape: Shape, channels: int) -> Shape:
        """One output, or one target, as (steps, channels, quantiles or further steps)."""
        if self.target_axis != LAST:
            require_channels("output", shape, channels, self.target_axis)
            before, after = shape[: self.target_axis - 1], shape[self.target_axis :]
            return math.prod(before), channels, math.prod(after)
        size = math.prod(shape)
        if channels == 1 or self.target_shape is None:  # Then no axis needs to be told apart.
            return size // channels, channels, 1
        found, expected = checks.squeezed(shape), checks.squeezed(self.target_shape)
        if expected not in (found, found[:-1]):
            raise ValueError(
                f"The model was standardized on targets of shape {self.target_shape}, but each "
                f"output has shape {tuple(shape)}. It must have the targets' shape, and may have "
                "one more axis at the end."
            )
        return math.prod(expected) // channels, channels, size // math.prod(expected)

    def declared(self, inner: InputForm | None) -> InputForm | None:
        """What the wrapper takes, given what its model does. Raw values obey none of its rules."""
        scaled = {input.name for input, _ in self.spans(1) if input.channels}

        def raw(name: InputName, field: Field) -> Field:
            return dataclasses.replace(field, constraint=None) if name in scaled else field

        if isinstance(inner, Fields):
            return Fields.of({name: raw(name, field) for name, field in inner.items})
        return None if inner is None else raw(None, inner)

    def _of_outputs(self, mean: Batch, deviation: Batch) -> tuple[Batch, Batch]:
        """Among logs too, an inner output of 0 stands for the mean, and 1 for a deviation more."""
        if not self.gives_logs:
            return mean, deviation
        xp = mean.__array_namespace__()
        mean = xp.maximum(mean, LEAST_MEAN)
        return xp.log(mean), xp.log1p(deviation / mean)

    def _target_moments(self, x: ModelInput) -> tuple[jax.Array, jax.Array]:
        assert self.window is not None
        input = next(filter(self.is_window, self.inputs))
        named = dict[InputName, jax.Array](x.items() if isinstance(x, dict) else [(None, x)])
        return self.window.of_targets(*self._with_mask(input, named))

    def _with_mask(
        self, input: InputScaling, x: Mapping[InputName, Batch]
    ) -> tuple[Batch, Batch | None]:
        """An input by channel, and which of its values are real if some may not be."""
        values = _by_channel(input, x[input.name])
        if not self.is_masked or input.name != PAST:
            return values, None
        return values, x[OBSERVED].reshape(values.shape) != 0

    def _by_target(self, y: Batch, channels: int) -> Batch:
        return y.reshape(len(y), *self.output_axes(y.shape[1:], channels))


def by_input(form: InputForm) -> dict[InputName, Field]:
    return dict(form.items if isinstance(form, Fields) else [(None, form)])


def _part(scale: Batch, span: slice, mean: Batch) -> Batch:
    """A file may hold one scale for all channels."""
    return scale[span] if scale.shape == mean.shape else scale


def _by_channel(input: InputScaling, batch: Batch) -> Batch:
    """As floats, with the axes (rows, steps, channels)."""
    what = "input" if input.name is None else f"{input.name!r}"
    if input.axis != LAST:
        require_channels(what, batch.shape[1:], input.channels, input.axis)
        batch = batch.__array_namespace__().moveaxis(batch, input.axis, LAST)
    values = _last_axis(what, batch, input.channels)
    return values.astype(default_float()) if values.dtype.kind in "iub" else values


def _last_axis(what: str, batch: Batch, channels: int, hint: str = "") -> Batch:
    require_channels(what, batch.shape[1:], channels, LAST, hint)
    return batch.reshape(len(batch), math.prod(batch.shape[1:]) // channels, channels)


def require_channels(what: str, shape: Shape, channels: int, axis: int, hint: str = "") -> None:
    """`shape` is that of one row. After the last axis there may be more, of size 1."""
    found = checks.squeezed(shape)[-1:] if axis == LAST else tuple(shape[axis - 1 : axis])
    if channels > 1 and found != (channels,):
        place = "" if axis == LAST else f" along axis {axis}"
        raise ValueError(
            f"The model was standardized on {channels} {what} channels{place}, but each {what} has "
            f"shape {tuple(shape)}.{hint}"
        )


def _once(values: T) -> T:
    """What is the same for a whole window, which XLA would work out again for each step."""
    is_on_host = isinstance(jax.tree.leaves(values)[0], np.ndarray)
    return values if is_on_host else jax.lax.optimization_barrier(values)


def _means_of_powers(values: Batch, observed: Batch | None) -> tuple[Batch, Batch]:
    """The mean and the mean square along the steps. Values that are not `observed` must be 0."""
    terms = [values, values * values]
    if observed is not None:
        terms.append(observed.astype(values.dtype))
    if isinstance(values, np.ndarray):
        sums = [each.sum(axis=1) for each in terms]
    else:  # One reduction for all halves the cost on a CPU, where XLA stores each one's operand.
        zeros = [np.zeros((), values.dtype)] * len(terms)
        sums = jax.lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (1,))
    count = values.shape[1] if observed is None else sums[2][:, None].clip(1)
    return sums[0][:, None] / count, sums[1][:, None] / count


def _compressed(offset: jax.Array, deviation: jax.Array) -> jax.Array:
    """`offset / deviation` up to `FAR`, and beyond it a logarithm that joins smoothly.

    No floor bounds the jump that may follow a flat window, unless it is so high that it hides
    the small series. This does, and it keeps the order, so medians and quantiles stay in place.
    """
    is_far = jnp.abs(offset) > FAR * deviation
    # As a difference of logarithms, because the quotient may overflow.
    beyond = jnp.where(is_far, jnp.abs(offset) - (FAR - 1) * deviation, 1)
    far = jnp.sign(offset) * (FAR + jnp.log(beyond) - _once(jnp.log(deviation)))
    # XLA multiplies by the inverse, which is 0 for the largest quarter of the floats.
    shrink = jnp.where(deviation > 1, 0.25, 1)
    return jnp.where(is_far, far, jnp.where(is_far, 0, offset) * shrink / (deviation * shrink))
