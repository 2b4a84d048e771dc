"""A standardized model in PyTorch."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from jaxgrad._base import checks
from jaxgrad._models import scaling
from jaxgrad._models.scaling_plan import InputScaling
from jaxgrad._models.window_units import RESOLUTION
from jaxgrad._torch.graphs.batches import sole_output
from jaxgrad._types import Shape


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
        source: scaling.Standardized,
        row_shape: Shape | None = None,
        output_shape: Shape | None = None,
    ) -> None:
        super().__init__()
        self.model, self._plan = model, scaling.plan_of(source)
        self._row_shape, self._output_shape = row_shape, output_shape
        x, y = (source.x_mean, source.x_scale), (source.y_mean, source.y_scale)
        for side, (mean, scale) in {"x": x, "y": y}.items():
            pair: list[torch.Tensor | None] = [None, None]
            if mean is not None and scale is not None:
                pair = [torch.tensor(each) for each in np.broadcast_arrays(mean[...], scale[...])]
            self.register_buffer(f"{side}_mean", pair[0])
            self.register_buffer(f"{side}_scale", pair[1])
        window, dtype = self._plan.window, self.x_mean.dtype
        self.register_buffer("floors", window and torch.tensor(window.floors, dtype=dtype))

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

        given = scaling.as_given(scaled)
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
