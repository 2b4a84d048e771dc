"""Runs a copy of a torch module on a trial, in float64."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from jaxgrad._models.chain import Step
from jaxgrad._torch import hooks, modules
from jaxgrad._torch.chains import weights
from jaxgrad._torch.chains.trials import ChainTrial, Values, output_weights
from jaxgrad._torch.comparison import Outcome
from jaxgrad._torch.draws import PrivateDraws
from jaxgrad._types import External

_DROPOUTS = (nn.functional.dropout, torch.dropout, torch.dropout_)
_LAYERS = (nn.functional.linear, nn.functional.batch_norm, nn.functional.layer_norm)


class _WithoutDropout(TorchFunctionMode):
    """Leaves out dropout, and keeps float64 where the forward asks for float32."""

    def __init__(self, nudge: float) -> None:
        super().__init__()
        self._nudge, self._generator = nudge, np.random.default_rng(4)

    def __torch_function__(
        self,
        func: Callable[..., External],
        types: External,
        args: Sequence[External] = (),
        kwargs: dict[str, External] | None = None,
    ) -> External:
        if func in _DROPOUTS or func is torch.Tensor.float:
            return args[0]
        args = [_widened(value) for value in args]
        if self._nudge and func in _LAYERS and args:
            noise = self._generator.normal(1, self._nudge, args[0].shape)
            args[0] = args[0] * torch.from_numpy(noise)
        return func(*args, **{key: _widened(value) for key, value in (kwargs or {}).items()})


def _widened(value: External) -> External:
    return torch.float64 if value is torch.float32 else value


class TorchSide:
    """Use it within `modules.isolated()`."""

    def __init__(self, module: nn.Module, steps: Sequence[Step], paths: Mapping[str, str]) -> None:
        """`paths` gives the model's path for the path of each of the module's tensors."""
        self._module = modules.duplicate(module).cpu().double()  # Apple's GPUs have no float64.
        self._steps, self._paths = steps, paths
        for slot in weights.tensors(self._module, steps):  # `to` misses plain attributes.
            slot.tensor.data = slot.tensor.data.cpu().to(torch.float64, copy=True)
        hooks.copy_parameter_hooks(module, self._module)

    def run(self, trial: ChainTrial) -> Outcome:
        slots = list(weights.tensors(self._module, self._steps))
        for slot in slots:
            slot.write(trial.values[self._paths[slot.path]])
        modules.set_mode(self._module, training=trial.training)
        try:
            outputs = self._forward(trial, with_gradients=True)
            trained = [slot for slot in slots if slot.tensor.requires_grad]
            # A module may keep no graph at all in evaluation mode.
            has_graph = outputs.requires_grad or trial.training
            gradients = self._gradients(outputs, trained) if has_graph else {}
        except RuntimeError as error:
            # torch runs some modules that it cannot differentiate. They have outputs to compare.
            if "inplace" not in str(error).lower() and "Inference tensor" not in str(error):
                raise
            for slot in slots:
                slot.write(trial.values[self._paths[slot.path]])
            outputs, gradients = self._forward(trial, with_gradients=False), {}
        state = {self._paths[slot.path]: slot.read().copy() for slot in slots}
        return Outcome(outputs.numpy(force=True), gradients, state)

    def _forward(self, trial: ChainTrial, *, with_gradients: bool) -> torch.Tensor:
        rows = torch.tensor(trial.x, device="cpu")
        with torch.set_grad_enabled(with_gradients), PrivateDraws(), _WithoutDropout(trial.nudge):
            return modules.call(self._module, rows)

    def _gradients(self, outputs: torch.Tensor, slots: list[weights.LayerTensor]) -> Values:
        gradients = {self._paths[s.path]: s.oriented(np.zeros(s.tensor.shape)) for s in slots}
        if slots and outputs.requires_grad:
            weighting = output_weights(len(outputs), outputs[0].numel()).reshape(outputs.shape)
            inputs = [slot.tensor for slot in slots]
            total = (outputs * torch.from_numpy(weighting)).sum()
            found = torch.autograd.grad(total, inputs, allow_unused=True)
            for slot, gradient in zip(slots, found, strict=True):
                if gradient is not None:  # Added, since one variable may fill two layers.
                    gradients[self._paths[slot.path]] += slot.oriented(gradient.numpy(force=True))
        return gradients
