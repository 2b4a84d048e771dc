"""Weights to and from PyTorch."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._data.tables import to_numpy
from jaxgrad._extras import optional_import
from jaxgrad._models.chain import Chain, Step
from jaxgrad._models.mlp import MLP
from jaxgrad._models.scaling import Standardized
from jaxgrad._models.traits import label

_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def from_torch(module: Any) -> Chain:
    """Converts a PyTorch module, with its weights, running statistics and names.

    The module's `forward` must be a chain of Linear, BatchNorm1d, LayerNorm, Dropout, Flatten and
    common activations, as modules or functions. Anything else is refused by name. A kernel is the
    transpose of PyTorch's weight. Parameters with `requires_grad=False` stay frozen.

    Example:
        >>> import torch
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> jg.grad_norms(jg.from_torch(net), x, y, wrt="2.weight").norm.shape
        (512,)
    """
    module, steps = _read(module, "from_torch")
    tensors = {f"{step.name}.{key}": tensor for step, key, tensor in _tensors(module, steps)}
    parameters = {id(parameter) for parameter in module.parameters()}
    frozen = [p for p, t in tensors.items() if id(t) in parameters and not t.requires_grad]
    chain = Chain(steps, frozen)
    for path, tensor in tensors.items():
        variable, values = chain._find(path), to_numpy(path, tensor)
        values = values.T if path.endswith(".kernel") else values
        variable.set_value(jax.device_put(np.array(values, variable.dtype, order="C")))
    if not module.training:
        chain.eval()
    return chain


def to_torch(model: nnx.Module, *, like: Any) -> Any:
    """A copy of the PyTorch module `like`, in evaluation mode, with the weights of `model`.

    Args:
        model: An `MLP`, or a model from `from_torch`.
        like: A module with the same layers and activations in the same order. Names may differ.
    """
    torch = optional_import("torch", needed_by="to_torch")
    ours = _steps_and_layers(model)
    result = copy.deepcopy(like)
    module, steps = _read(result, "to_torch")
    theirs = [step for step in steps if step.changes_values]
    for index in range(max(len(ours), len(theirs))):
        mine = _describe(ours[index].step) if index < len(ours) else "nothing"
        other = _describe(theirs[index]) if index < len(theirs) else "nothing"
        if mine != other:
            raise ValueError(f"At step {index} the model has {mine}, but `like` has {other}.")

    layers: dict[str | None, Any] = {}
    for step, each in zip(theirs, ours, strict=True):
        if layers.setdefault(step.name, each.layer) is not each.layer:
            raise ValueError(f"`like` uses {step.name!r} twice, where the model has two layers.")
    with torch.no_grad():
        for step, key, tensor in _tensors(module, theirs):
            values = np.array(getattr(layers[step.name], key)[...], np.float64)
            tensor.copy_(torch.from_numpy(values.T if key == "kernel" else values))
    return result.eval()


@dataclasses.dataclass(frozen=True)
class _Placed:
    step: Step
    layer: Any = None


def _read(module: Any, caller: str) -> tuple[Any, list[Step]]:
    optional_import("torch", needed_by=caller)
    from jaxgrad._torch import reading

    named = reading.with_names(module)
    steps = reading.read_steps(named)
    owners: dict[int, str] = {}
    for step, key, tensor in _tensors(named, steps):
        path = f"{step.name}.{key}"
        if owners.setdefault(id(tensor), path) != path:
            raise ValueError(f"Cannot convert {path!r}, which is tied to {owners[id(tensor)]!r}.")
    return named, steps


def _tensors(module: Any, steps: list[Step]) -> Iterator[tuple[Step, str, Any]]:
    """Each tensor of the steps' layers, with the name that it has here."""
    for step in steps:
        if step.name and step.op != "dropout":
            layer = module.get_submodule(step.name)
            for key, torch_name in _TORCH_NAMES.items():
                tensor = getattr(layer, torch_name, None)
                if tensor is not None and key != ("scale" if step.op == "linear" else "kernel"):
                    yield step, key, tensor


def _steps_and_layers(model: Any) -> list[_Placed]:
    if isinstance(model, Chain):
        steps = [step for step in model._steps if step.changes_values]
        return [_Placed(step, step.name and model._find(step.name)) for step in steps]
    if not isinstance(model, MLP) or model.fourier_features or callable(model.activation):
        hint = (
            " Convert model.model, and scale in PyTorch." if isinstance(model, Standardized) else ""
        )
        raise TypeError(
            "to_torch takes a model from from_torch, or an MLP with a named activation and no "
            f"Fourier features, but got {label(model)}.{hint}"
        )
    placed = []
    for block in model.blocks:
        placed.append(_linear(block.linear))
        if block.norm is not None:
            options = {"features": model.width, "eps": block.norm.eps, "scale": True, "bias": True}
            placed.append(_Placed(Step("batch_norm", tuple(options.items())), block.norm))
        placed.append(_Placed(Step(model.activation)))
    return [*placed, _linear(model.head)]


def _linear(layer: nnx.Linear) -> _Placed:
    sizes = {"in_features": layer.in_features, "out_features": layer.out_features}
    return _Placed(Step("linear", (*sizes.items(), ("bias", layer.use_bias))), layer)


def _describe(step: Step) -> str:
    """What a step computes in evaluation mode. Equal steps have equal descriptions."""
    from jaxgrad._torch.reading import SIGNATURES

    options = SIGNATURES.get(step.op, {}) | dict(step.options)
    shown = (f"{key}={value}" for key, value in options.items() if key != "momentum")
    return f"{step.op}({', '.join(shown)})"
