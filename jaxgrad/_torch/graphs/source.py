"""A user's module: its tensors by name, and what rules it out before it is run."""

import dataclasses

import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from jaxgrad._torch import compat, hooks
from jaxgrad._torch.errors import refusal

# These hooks of torch's own only compute a weight from other tensors.
_REPARAMETRISATIONS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Answers = tuple[tuple[int, bool], ...]
"""What a forward is told when it asks of a tensor's values, by the question's place in the call."""


@dataclasses.dataclass(frozen=True)
class UserModule:
    module: nn.Module
    layers: dict[str, nn.Module]
    tensors: dict[str, torch.Tensor]
    """Parameters and buffers in the module's order, a tied one under its first path."""
    aliases: dict[str, tuple[str, ...]]
    parameters: frozenset[str]
    floats: frozenset[torch.dtype]
    """The dtypes that stand for a real number. A cast to any other is meant to round."""
    dtype: torch.dtype
    """What it is read in."""
    default_device: torch.device
    """Where the user's own call would make new tensors."""
    answers: Answers = ()
    batch_size: int | None = None
    """Of the run that it is read for. Training mode must be right at this size above all."""

    def describe(self, layer: str) -> str:
        kind = type(self.layers[layer]).__name__
        return f"{layer!r} ({kind})" if layer else f"the forward of {kind}"


def source_of(module: nn.Module) -> UserModule:
    """Call it outside `modules.isolated()`, which hides the default device."""
    layers = dict(module.named_modules())
    tensors: dict[str, torch.Tensor] = {}
    paths: dict[int, list[str]] = {}
    parameters = set()
    for prefix, layer in module.named_modules(remove_duplicate=False):
        own = compat.own_parameters(layer)
        for name, tensor in (*own.items(), *compat.own_buffers(layer).items()):
            if tensor is not None:
                known = paths.setdefault(id(tensor), [])
                known.append(f"{prefix}.{name}" if prefix else name)
                tensors[known[0]] = tensor
                if name in own:
                    parameters.add(known[0])
    for path, tensor in tensors.items():
        refuse_unusable(repr(path), tensor)
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    weights = {tensors[path].dtype for path in parameters} or dtypes
    return UserModule(
        module,
        layers,
        tensors,
        aliases={first: tuple(others) for first, *others in paths.values()},
        parameters=frozenset(parameters),
        floats=frozenset({torch.float32, torch.float64, *dtypes}),
        dtype=torch.float64 if torch.float64 in weights else torch.float32,
        default_device=torch.get_default_device(),
    )


def refuse_unusable(label: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise refusal(
            f"{label}, which a lazy layer has not made yet", "Call the module on one batch first."
        )
    is_real = tensor.dtype in _FLOATS or not (tensor.is_floating_point() or tensor.is_complex())
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized or not is_real:
        raise refusal(
            f"{label}, which does not hold dense, real numbers",
            "Meta, sparse, quantized and complex tensors are not supported.",
        )


def refuse_opaque(source: UserModule) -> None:
    """Refuses hooks, which a graph cannot run, and layers that cannot be looked into."""
    hooked = hooks.find(source.module)
    for path, layer in source.layers.items():
        if isinstance(layer, torch.jit.ScriptModule):
            raise refusal(
                f"{source.describe(path)}, which is TorchScript",
                "Use the module as it was before torch.jit.script or torch.jit.trace.",
            )
        before, after = (compat.hooks_on(layer, f"forward{each}_hooks") for each in ("_pre", ""))
        if after or not all(isinstance(h, _REPARAMETRISATIONS) for h in before):
            hooked = hooked or f"the forward hooks on {path or type(layer).__name__!r}"
    if hooked:
        raise refusal(hooked, "Remove them first, with their handle's remove().")


def copy_of(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """On the CPU, with floats in `dtype`."""
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().cpu().to(dtype, copy=True)  # In two steps: Apple's GPUs have no float64.


def tensors_of(source: UserModule) -> dict[str, torch.Tensor]:
    """Copies to run the module on."""
    return {
        path: copy_of(tensor, source.dtype).requires_grad_(tensor.requires_grad)
        for path, tensor in source.tensors.items()
    }
