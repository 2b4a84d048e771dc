"""Pairs a torch module's tensors with a model's variables, and copies between them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import torch
from flax import nnx
from torch import nn

from jaxgrad._data.tables import to_numpy
from jaxgrad._models.chain import Step
from jaxgrad._torch.errors import refusal
from jaxgrad._torch.tensors import overflows, warn_of_shared_memory

_STATISTICS = {"mean": "running_mean", "var": "running_var"}
_AFFINE = {"scale": "weight", "bias": "bias"}
_TORCH_NAMES = {
    "linear": {"kernel": "weight", "bias": "bias"},
    "batch_norm": _AFFINE | _STATISTICS,
    "held_batch_norm": _AFFINE | _STATISTICS,
    "layer_norm": _AFFINE,
}

Layers: TypeAlias = Mapping[str, nnx.Module]
"""A model's layers, by the names of the torch layers that they stand for."""


class LayerTensor(NamedTuple):
    """One tensor of a torch layer."""

    layer: str
    key: str
    """What jaxgrad calls it, such as "kernel"."""
    tensor: torch.Tensor

    @property
    def path(self) -> str:
        return f"{self.layer}.{self.key}"

    def oriented(self, values: np.ndarray) -> np.ndarray:
        """From either library's layout to the other's."""
        return values.T if self.key == "kernel" else values

    def read(self) -> np.ndarray:
        return self.oriented(to_numpy(self.path, self.tensor))

    def write(self, values: np.ndarray) -> None:
        with torch.no_grad():
            self.tensor.copy_(torch.from_numpy(self.oriented(np.array(values, np.float64))))

    def variable(self, layers: Layers) -> nnx.Variable:
        return getattr(layers[self.layer], self.key)


def tensors(module: nn.Module, steps: Sequence[Step]) -> Iterator[LayerTensor]:
    """Each tensor of the steps' layers, once."""
    for name, op in {step.name: step.op for step in steps if step.name}.items():
        for key, torch_name in _TORCH_NAMES.get(op, {}).items():
            tensor = getattr(module.get_submodule(name), torch_name, None)
            if tensor is not None:
                yield LayerTensor(name, key, tensor)


def frozen_paths(module: nn.Module, steps: Sequence[Step]) -> list[str]:
    """The parameters that get no gradient. An optimizer skips these, even for weight decay."""
    start = max((index for index, step in enumerate(steps) if step.op == "detach"), default=0)
    reached = {step.name for step in steps[start:]}
    return [
        slot.path
        for slot in tensors(module, steps)
        if slot.key not in _STATISTICS and not (slot.tensor.requires_grad and slot.layer in reached)
    ]


def refuse_unusable(module: nn.Module, steps: Sequence[Step]) -> None:
    """Refuses a tensor that is more than an array of real numbers of its own."""
    owners: dict[int, str] = {}
    for slot in tensors(module, steps):
        path, tensor = slot.path, slot.tensor
        if tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
            raise refusal(f"{path!r}, which does not hold dense, real floating-point numbers")
        if not tensor.is_leaf:
            raise refusal(f"{path!r}, which is computed from other tensors")
        owner = owners.setdefault(id(tensor), path)
        if owner != path:
            raise refusal(f"{path!r}, which is tied to {owner!r}")


def copy_from_torch(module: nn.Module, steps: Sequence[Step], layers: Layers) -> None:
    slots = list(tensors(module, steps))
    named = [(slot.path, slot.tensor) for slot in slots]
    warn_of_shared_memory(named, "If that is what you want, clone one first.")
    for slot in slots:
        variable, values = slot.variable(layers), slot.read()
        with np.errstate(over="ignore"):
            rounded = np.array(values, variable.dtype, order="C")
        _refuse_overflow(slot.path, values, rounded, "Turn on jax_enable_x64.")
        variable.set_value(jax.device_put(rounded))


def copy_to_torch(module: nn.Module, steps: Sequence[Step], layers: Layers) -> None:
    for slot in tensors(module, steps):
        values = np.array(slot.variable(layers)[...], np.float64)
        slot.write(values)
        _refuse_overflow(slot.path, values, slot.read(), "Pass like.float() or like.double().")


def _refuse_overflow(path: str, values: np.ndarray, rounded: np.ndarray, cure: str) -> None:
    if overflows(values, rounded):
        raise refusal(f"{path!r}, whose values are too large for the new dtype", cure)
