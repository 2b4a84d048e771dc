"""Wraps a module as a standardized or calibrated model is wrapped."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import torch
from torch import nn

from jaxgrad._aten.model import Graph, definition_of
from jaxgrad._base import checks
from jaxgrad._base.types import External, Shape
from jaxgrad._data.fields import Field
from jaxgrad._models.direct_call import call, one_or_named, pass_on
from jaxgrad._models.layers import Constant, default_float
from jaxgrad._models.mlp import MLP
from jaxgrad._models.structure import take_apart
from jaxgrad._models.traits import traits_of
from jaxgrad._scaling.calibration import Calibrated
from jaxgrad._scaling.model import Standardized, as_given, plan_of
from jaxgrad._scaling.plan import (
    LAST,
    LEAST_MEAN,
    OBSERVED,
    PAST,
    RESOLUTION,
    InputName,
    by_input,
    require_channels,
)
from jaxgrad._torch import modules
from jaxgrad._torch.batches import picked
from jaxgrad._torch.chain_check import layout_of
from jaxgrad._torch.errors import refusal

_ROWS = 5
_NamedInputs = dict[InputName, np.ndarray]


def wrap_like(model: Standardized, inner: nn.Module) -> nn.Module:
    """Checks that the two then agree. `inner` is known to compute `model.model`, in some shape."""
    rows, expected = _trial(model)
    parameter = next(inner.parameters(), torch.zeros(()))
    batch = {name: _tensor(values, parameter) for name, values in rows.items()}
    # A module may give a forecast flat, where an MLP gives it with its axes.
    output_shape = expected.shape[1:] if isinstance(model.model, MLP) else None
    flat = (math.prod(next(iter(rows.values())).shape[1:]),)
    cause = "its outputs differ from the model's"
    with modules.isolated(), torch.no_grad():
        # An MLP flattens its rows itself, but `inner` may expect them flat already.
        for row_shape in (None, flat):
            module = StandardizedModule(inner, model, row_shape, output_shape)
            module.to(parameter.device).eval()
            try:
                found = module(as_given(batch)).cpu().numpy()
            except (RuntimeError, ValueError, IndexError) as error:
                cause = str(error)
                continue
            if _agree(found, expected):
                return module
    raise refusal(
        f"this standardized model: with `like` inside, {cause}",
        "Let `like` take rows, and give outputs, in the shapes that the model does.",
    )


class StandardizedModule(nn.Module):
    """`model` on raw inputs, with outputs in raw units. The statistics are buffers.

    Several inputs come by keyword, or as one dict, which torch.export needs for dynamic shapes.

    Args:
        model: Stands for the model inside `source`.
        source: Gives the plan and the statistics.
        row_shape: What `model` takes, if that is not the shape in which rows come.
        output_shape: That of `source`, if `model` gives another.
    """

    x_mean: torch.Tensor
    x_scale: torch.Tensor
    y_mean: torch.Tensor | None
    y_scale: torch.Tensor | None
    floors: torch.Tensor | None

    def __init__(
        self,
        model: nn.Module,
        source: Standardized,
        row_shape: Shape | None = None,
        output_shape: Shape | None = None,
    ) -> None:
        super().__init__()
        self.model, self._plan = model, plan_of(source)
        self._row_shape, self._output_shape = row_shape, output_shape
        self._hold("x", source.x_mean, source.x_scale)
        # What is absent is no buffer, since torch.export miscounts buffers that are None.
        if source.y_mean is None or source.y_scale is None:
            self.y_mean = self.y_scale = None
        else:
            self._hold("y", source.y_mean, source.y_scale)
        if (window := self._plan.window) is None:
            self.floors = None
        else:
            self.register_buffer("floors", torch.tensor(window.floors, dtype=self.x_mean.dtype))

    def _hold(self, side: str, mean: Constant, scale: Constant) -> None:
        # A file of format 1 may hold one scale for all channels.
        means, scales = np.broadcast_arrays(mean[...], scale[...])
        self.register_buffer(f"{side}_mean", torch.tensor(means))
        self.register_buffer(f"{side}_scale", torch.tensor(scales))

    def forward(self, x: torch.Tensor | None = None, **inputs: torch.Tensor) -> torch.Tensor:
        scaled, y_mean, y_scale = self._scaled(self._by_name(x, inputs))
        y = pass_on(self.model, as_given(scaled))
        if not isinstance(y, torch.Tensor):
            (y,) = picked(y, None)
        if self._output_shape is not None:
            y = y.reshape(-1, *self._output_shape)
        return y if y_mean is None or y_scale is None else self._unscale(y, y_mean, y_scale)

    def deviations(self, x: External, y: torch.Tensor) -> torch.Tensor:
        """What `ScalingPlan.deviations` computes."""
        *_, scale = self._scaled(self._by_name(x, {}))
        assert scale is not None
        axes = self._plan.output_axes(y.shape[1:], scale.shape[-1])
        return scale[..., None].expand(y.shape[0], *axes).reshape(y.shape)

    def _scaled(
        self, raw: Mapping[InputName, torch.Tensor]
    ) -> tuple[dict[InputName, torch.Tensor], torch.Tensor | None, torch.Tensor | None]:
        """The inputs for `model`, and the mean and the scale of its outputs."""
        scaled, y_mean, y_scale = dict(raw), self.y_mean, self.y_scale
        for input, span in self._plan.spans(len(self.x_mean)):
            if input.channels == 0:
                continue
            batch = raw[input.name]
            require_channels("input", batch.shape[1:], input.channels, input.axis)
            moved = batch.movedim(input.axis, LAST)
            values = moved if moved.is_floating_point() else moved.to(self.x_mean.dtype)
            values = values.reshape(
                values.shape[0], math.prod(values.shape[1:]) // input.channels, input.channels
            )
            observed = None
            if self._plan.is_masked and input.name == PAST:
                observed = raw[OBSERVED].reshape(values.shape) != 0
            if self._plan.window is not None and self._plan.is_window(input):
                result, mean, deviation = self._by_window(values, observed)
                if targets := list(self._plan.window.targets):
                    y_mean, y_scale = mean[..., targets], deviation[..., targets]
            else:
                result = (values - self.x_mean[span]) / self.x_scale[span]
                if observed is not None:
                    result = result * observed.any(1, keepdim=True)
            if input.skipped:
                is_skipped = [channel in input.skipped for channel in range(input.channels)]
                result = torch.where(torch.tensor(is_skipped, device=batch.device), values, result)
            if result.dtype == torch.float64:  # It is narrowed only now, when its offset is gone.
                result = result.to(next(self.model.parameters(), self.x_mean).dtype)
            result = result.reshape(moved.shape).movedim(LAST, input.axis)
            scaled[input.name] = result.reshape(-1, *(self._row_shape or batch.shape[1:]))
        return scaled, y_mean, y_scale

    def _by_name(
        self, x: torch.Tensor | None, inputs: dict[str, torch.Tensor]
    ) -> Mapping[str | None, torch.Tensor]:
        given: dict[str | None, torch.Tensor] = {name: inputs[name] for name in inputs}
        if isinstance(x, Mapping):
            given |= x
        elif x is not None:
            given["x" if self._plan.takes_keywords else None] = x
        names = [input.name for input, _ in self._plan.spans(1)]
        if set(given) != set(names):
            wanted = (
                f"{checks.listing(names)} by name" if self._plan.takes_keywords else "one batch"
            )
            raise TypeError(f"The model takes {wanted}.")
        return given

    def _by_window(
        self, past: torch.Tensor, observed: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """What `WindowUnits.measure` computes."""
        assert self.floors is not None
        floors = self.floors.clamp(min=torch.finfo(self.floors.dtype).tiny)
        first, middle, last = past[:, :1], past[:, past.shape[1] // 2, None], past[:, -1:]
        if observed is None:
            typical = middle.clamp(first.minimum(last), first.maximum(last))
            observed = torch.ones_like(past, dtype=torch.bool)
        else:
            typical = last
        real, count = torch.where(observed, past, typical), observed.sum(1, keepdim=True).clamp(1)
        unit = torch.maximum(real.detach().abs().amax(1, keepdim=True), floors)
        values = (real - typical) / unit
        shift = values.sum(1, keepdim=True) / count
        variance = ((values - shift) * observed).square().sum(1, keepdim=True) / count
        mean, reach = typical + unit * shift, math.sqrt(past.shape[1])
        least = torch.maximum(floors, RESOLUTION * mean.abs()) / unit
        deviation = torch.maximum(variance, least.square()).sqrt()
        scaled = ((past - typical) / unit - shift) / deviation
        return scaled.clamp(-reach, reach), mean, unit * deviation

    def _unscale(self, y: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        if self._plan.gives_logs:
            mean = mean.clamp(min=LEAST_MEAN)
            mean, scale = mean.log(), (scale / mean).log1p()
        by_target = y.reshape(y.shape[0], *self._plan.output_axes(y.shape[1:], mean.shape[-1]))
        return (by_target * scale[..., None] + mean[..., None]).reshape(y.shape)


class CalibratedModule(nn.Module):
    """`model`, with its levels moved as those of `source` are."""

    shifts: torch.Tensor
    minimum: torch.Tensor

    def __init__(self, model: nn.Module, source: Calibrated) -> None:
        super().__init__()
        self.model, self._is_per_window = model, traits_of(source).loss_units is not None
        device = next(model.parameters(), torch.zeros(())).device
        for name in ("shifts", "minimum"):
            values = np.asarray(getattr(source, name)[...])
            self.register_buffer(name, torch.tensor(values, device=device))

    def forward(self, /, x: torch.Tensor | None = None, **inputs: External) -> torch.Tensor:
        given = one_or_named(x, inputs)
        (y,) = picked(pass_on(self.model, given), None)
        shifts = self.shifts.reshape(y.shape[1:])
        if self._is_per_window:  # The first wrapper has the units, as in `output_units`.
            scaler = next(each for each in self.modules() if isinstance(each, StandardizedModule))
            shifts = shifts * scaler.deviations(given, y)
        moved = (y + shifts).reshape(y.shape[0], *self.shifts.shape)
        ordered = moved.maximum(self.minimum[..., None]).sort().values
        return torch.where(moved.isnan().any(-1, keepdim=True), torch.nan, ordered).reshape(y.shape)


def _trial(model: Standardized) -> tuple[_NamedInputs, np.ndarray]:
    """Some rows in raw units, and the model's outputs for them."""
    if isinstance(model.model, Graph) and definition_of(model.model).evaluation.form is not None:
        raise refusal(
            "a standardized model with several outputs",
            "Pass its inner `.model` to to_torch, and scale the inputs by x_mean and x_scale.",
        )
    parts = take_apart(model)
    run = jax.jit(lambda leaves, x: call(parts.evaluating(leaves), x))
    for fields in _forms(model):
        rows = _made_up(model, fields)
        with contextlib.suppress(TypeError, ValueError), jax.default_matmul_precision("highest"):
            return rows, np.asarray(run(parts.leaves, as_given(rows)))
    raise refusal(
        "this standardized model, since no shape of rows fits both its statistics and its layers",
        "Standardize it on the rows that it takes.",
    )


def _forms(model: Standardized) -> Iterator[dict[InputName, Field]]:
    declared = traits_of(model).inputs
    if declared is not None:
        yield by_input(declared)
    else:
        channels = max(len(model.x_mean[...]), 1)
        for shape in layout_of(model.model).rows:
            # A chain that flattens its input does not tell which axes that had.
            steps = math.prod(shape) // channels
            for each in (shape, (steps, channels), (channels, steps)):
                yield {None: Field(each, default_float())}


def _made_up(model: Standardized, fields: dict[InputName, Field]) -> _NamedInputs:
    plan, generator = plan_of(model), np.random.default_rng(0)
    means, scales = np.broadcast_arrays(model.x_mean[...], model.x_scale[...])
    rows = {}
    for input, span in plan.spans(len(means)):
        field = fields[input.name]
        shape = (_ROWS, *field.shape)
        if input.channels == 0:  # Every embedding has a row 0, and 1 suits masks and lengths.
            rows[input.name] = np.full(shape, field.constraint is None, field.dtype)
            continue
        mean, scale = means[span], scales[span]
        if plan.window is not None and plan.is_window(input):
            mean = scale = 30 * np.array(plan.window.floors)  # Well clear of the floors.
        values = mean + scale * generator.normal(size=(math.prod(shape), input.channels))
        values[:, list(input.skipped)] = 0  # They may be an embedding's codes.
        moved = np.moveaxis(np.empty(shape), input.axis, LAST).shape
        values = np.moveaxis(np.resize(values, moved), LAST, input.axis)
        rows[input.name] = values.astype(field.dtype)
    return rows


def _tensor(values: np.ndarray, parameter: torch.Tensor) -> torch.Tensor:
    dtypes = {"f": parameter.dtype, "b": torch.bool}
    dtype = dtypes.get(values.dtype.kind, torch.int64)
    return torch.tensor(values).to(parameter.device, dtype)


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Up to float32's rounding, of the outputs' offset and of what varies."""
    if found.shape != expected.shape:
        return False
    spread = np.nan_to_num(np.ptp(expected, axis=0)).max(initial=0)
    return np.allclose(found, expected, rtol=1e-4, atol=1e-3 * spread, equal_nan=True)
