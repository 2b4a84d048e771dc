"""Wraps a module as a standardized model is wrapped, and checks that the two then agree."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import torch
from torch import nn

from jaxgrad._base import checks
from jaxgrad._base.types import Shape
from jaxgrad._data.fields import Field
from jaxgrad._models.direct_call import call
from jaxgrad._models.layers import default_float
from jaxgrad._models.mlp import MLP
from jaxgrad._models.structure import take_apart
from jaxgrad._models.traits import traits_of
from jaxgrad._scaling.model import Standardized, as_given, plan_of
from jaxgrad._scaling.plan import RESOLUTION, InputName, InputScaling, by_input
from jaxgrad._torch import modules
from jaxgrad._torch.batches import sole_output
from jaxgrad._torch.chain_check import layout_of
from jaxgrad._torch.errors import refusal

_ROWS = 5
_NamedInputs = dict[InputName, np.ndarray]


def wrap_like(model: Standardized, inner: nn.Module) -> nn.Module:
    """`inner` is already known to compute `model.model`, though maybe on rows of another shape."""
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
        x, y = (source.x_mean, source.x_scale), (source.y_mean, source.y_scale)
        for side, (mean, scale) in {"x": x, "y": y}.items():
            pair: list[torch.Tensor | None] = [None, None]
            if mean is not None and scale is not None:
                # A file of format 1 may hold one scale for all channels.
                pair = [torch.tensor(each) for each in np.broadcast_arrays(mean[...], scale[...])]
            self.register_buffer(f"{side}_mean", pair[0])
            self.register_buffer(f"{side}_scale", pair[1])
        window, dtype = self._plan.window, self.x_mean.dtype
        floors = None if window is None else torch.tensor(window.floors, dtype=dtype)
        self.register_buffer("floors", floors)

    def forward(self, x: torch.Tensor | None = None, **inputs: torch.Tensor) -> torch.Tensor:
        raw = self._by_name(x, inputs)
        scaled, y_mean, y_scale = dict(raw), self.y_mean, self.y_scale
        for input, span in self._plan.spans(len(self.x_mean)):
            if input.channels == 0:
                continue
            batch = raw[input.name]
            values = self._by_channel(input, batch)
            if self._plan.window is not None and self._plan.is_window(input):
                result, mean, deviation = self._by_window(values)
                if targets := list(self._plan.window.targets):
                    y_mean, y_scale = mean[..., targets], deviation[..., targets]
            else:
                result = (values - self.x_mean[span]) / self.x_scale[span]
            if input.skipped:
                is_skipped = [channel in input.skipped for channel in range(input.channels)]
                result = torch.where(torch.tensor(is_skipped, device=batch.device), values, result)
            scaled[input.name] = result.reshape(-1, *(self._row_shape or batch.shape[1:]))

        given = as_given(scaled)
        y = self.model(**given) if isinstance(given, dict) else self.model(given)
        if not isinstance(y, torch.Tensor):
            y = sole_output(y)
        if self._output_shape is not None:
            y = y.reshape(-1, *self._output_shape)
        return y if y_mean is None or y_scale is None else self._unscale(y, y_mean, y_scale)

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

    def _by_channel(self, input: InputScaling, batch: torch.Tensor) -> torch.Tensor:
        if input.channels > 1 and checks.squeezed(batch.shape[1:])[-1:] != (input.channels,):
            raise ValueError(
                f"The model was standardized on {input.channels} channels, but rows have shape "
                f"{tuple(batch.shape[1:])}."
            )
        values = batch if batch.is_floating_point() else batch.to(self.x_mean.dtype)
        return values.reshape(
            batch.shape[0], batch.shape[1:].numel() // input.channels, input.channels
        )

    def _by_window(self, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """What `WindowUnits.measure` computes."""
        assert self.floors is not None
        floors, last = self.floors, past[:, -1:]
        values = (past - last) / floors
        mean = values.mean(1, keepdim=True)
        variance = (values - mean).square().mean(1, keepdim=True)
        least = RESOLUTION * (last / floors + mean).abs()
        deviation = torch.maximum(variance.clamp(min=1).sqrt(), least)
        return (values - mean) / deviation, last + floors * mean, floors * deviation

    def _unscale(self, y: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        by_target = y.reshape(y.shape[0], *self._plan.output_axes(y.shape[1:], mean.shape[-1]))
        return (by_target * scale[..., None] + mean[..., None]).reshape(y.shape)


def _trial(model: Standardized) -> tuple[_NamedInputs, np.ndarray]:
    """Some rows in raw units, and the model's outputs for them."""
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
            for each in (shape, (math.prod(shape) // channels, channels)):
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
        rows[input.name] = np.resize(values, shape).astype(field.dtype)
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
