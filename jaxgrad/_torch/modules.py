"""Runs a user's torch module without leaving a mark on it, or on torch."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._torch import compat
from jaxgrad._torch.compat import Overload
from jaxgrad._torch.errors import refusal

# Finds the hooks that tracing passes over.
#
# Most only log, so they are not refused out of hand. They run in the check, which shows whether
# they change anything.


def find(module: nn.Module) -> str | None:
    """Names the first hooks that a call of `module` or its backward pass would run."""
    for kind in compat.HOOK_KINDS:
        if compat.has_global_hooks(kind):
            return f"torch's global {kind.replace('_', ' ')}"
    for name, child in module.named_modules():
        if compat.hooks_on(child, "backward_hooks") or compat.hooks_on(child, "backward_pre_hooks"):
            return f"the backward hooks on {name or type(child).__name__!r}"
    for name, tensor in module.named_parameters():
        if compat.gradient_hooks(tensor) or compat.has_accumulation_hooks(tensor):
            return f"the gradient hooks on {name!r}"
    return None


def copy_parameter_hooks(module: nn.Module, duplicate: nn.Module) -> None:
    """A deep copy keeps a module's hooks, but not a tensor's."""
    for tensor, copied in zip(module.parameters(), duplicate.parameters(), strict=True):
        for hook in compat.gradient_hooks(tensor) if copied.requires_grad else ():
            copied.register_hook(hook)


# What a copy of a module's tensors can lose: a shared address, and values too large to hold.


def warn_of_shared_memory(named: Iterable[tuple[str, torch.Tensor]], cure: str) -> None:
    """Two tensors at one address each have a gradient of their own, but one value."""
    owners: dict[tuple[torch.device, int], str] = {}
    for path, tensor in named:
        owner = owners.setdefault((tensor.device, tensor.data_ptr()), path)
        if owner != path:
            checks.warn(
                f"The model gets a copy of {path!r}, which shares its memory with {owner!r}. "
                "Scores are right, but fit trains the two apart, where PyTorch would keep them "
                f"equal. {cure}"
            )
            return


def overflows(values: np.ndarray, rounded: np.ndarray) -> bool:
    return bool((np.isinf(rounded) & np.isfinite(values)).any())


# Runs torch's random operations on a generator of jaxgrad's own.
#
# The default generator belongs to the whole process. Restoring its state after a trial run would
# make every other thread draw the same numbers twice.

_RATES = ("p", "dropout", "dropout_p")
"""What the operations with dropout call its probability."""


class PrivateDraws(compat.DispatchMode):
    """Each one draws the same numbers, and keeps them in `drawn`."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn: list[torch.Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def dispatch(self, op: Overload, args: Sequence[External], kwargs: External) -> External:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        names = [each.name for each in compat.parameters_of(op)]
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("generator") is not None:  # It comes from another of these modes.
            return op(*args, **kwargs)
        if "generator" in names:
            result = op(**given | {"generator": self._generator})
        elif _has_overload_with_generator(op):
            result = op.overloadpacket(*args, **kwargs, generator=self._generator)
        elif _drops_nothing(given) and op is not torch.ops.aten.native_dropout.default:
            return op(*args, **kwargs)
        else:
            with self:
                return compat.in_parts(op, args, kwargs)
        self.drawn.append((result[0] if isinstance(result, tuple) else result).detach().clone())
        return result


def _has_overload_with_generator(op: Overload) -> bool:
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return any(p.name == "generator" for each in overloads for p in compat.parameters_of(each))


def _drops_nothing(given: Mapping[str, External]) -> bool:
    """Recurrent layers and attention count as random, but draw nothing with their dropout off."""
    return given.get("train") is False or not any(given.get(name) for name in _RATES)


# Runs a user's torch module without leaving a mark on it, or on torch.


def with_names(module: object) -> nn.Module:
    """A lone layer has no name of its own, so it is called "0"."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(module).__name__}.")
    return nn.Sequential(module) if is_layer(module) else module


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's own, and more than a container."""
    is_torchs = type(module).__module__.startswith(("torch.nn", "torch.ao.nn"))
    return is_torchs and not isinstance(module, nn.Sequential)


def duplicate(module: nn.Module) -> nn.Module:
    """A deep copy. `deepcopy` alone refuses cached tensors that hang on an autograd graph."""
    held: list[object] = list(module.buffers())
    for child in module.modules():
        held += vars(child).values()
    attached = [each for each in held if isinstance(each, torch.Tensor) and not each.is_leaf]
    try:
        return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in attached})
    except TypeError as error:
        raise refusal(
            f"a module that cannot be copied ({error})",
            "A conversion runs on a copy. Take open files, locks and the like out of the module.",
        ) from error


def set_mode(module: nn.Module, *, training: bool) -> None:
    """Switches as a user does, since either method may be overridden."""
    if training:
        module.train()
    else:
        module.eval()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Sets aside the caller's gradient mode, autocast and default device, in this thread alone."""
    with compat.without_modes(), torch.inference_mode(False), torch.enable_grad():
        yield


class _MissingArgument:
    """Stands for a further required argument of `forward`. Computing with it fails."""


def call(module: nn.Module, x: External) -> External:
    """`module(x)`, with every optional argument at its default."""
    args: list[object] = []
    kwargs: dict[str, object] = {}
    for index, parameter in enumerate(inspect.signature(module.forward).parameters.values()):
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if index > 0 and (variadic or parameter.default is not parameter.empty):
            continue
        value = x if index == 0 else _MissingArgument()
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return module(*args, **kwargs)


# A user's module: its tensors by name, and what rules it out before it is run.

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
    hooked = find(source.module)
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
