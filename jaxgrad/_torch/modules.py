"""A user's module: its tensors by name, what rules it out before it runs, and copies of it."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from jaxgrad._base import checks
from jaxgrad._models.hidden_state import Kept
from jaxgrad._models.modes import Modes
from jaxgrad._models.outputs import Chosen
from jaxgrad._torch import batches, compat
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.errors import refusal, state_refusal

# These hooks of torch's own only compute a weight from other tensors.
_REPARAMETRISATIONS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ATTRIBUTES_OF_EVERY_MODULE = frozenset(vars(nn.Module()))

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
    chosen: Mapping[bool, Chosen] = dataclasses.field(default_factory=dict)
    """The outputs to read, by `training`, where they are not the `logits` or the only tensor."""
    takes_logits: bool = True
    """If false, anything but a bare batch calls for a choice. See `Choice`."""
    is_loss: bool = False
    """Whether it is a loss. That has one mode, and is differentiated by its input `output`."""
    is_sampled: bool = False
    """See `Choice`."""
    call: Callable[[nn.Module, TorchBatch], object] = batches.forward
    """What is read of the module, or of a replica."""

    @property
    def is_objective(self) -> bool:
        """Whether that is an `Objective`, which may take derivatives and may mix its rows."""
        return self.call is not batches.forward

    def with_answers(self, answers: Answers) -> "UserModule":
        return dataclasses.replace(self, answers=answers)

    def describe(self, layer: str) -> str:
        kind = type(self.layers[layer]).__name__
        if self.is_loss and layer in ("", "loss"):
            return f"the loss {kind}" if layer else "the loss"
        if self.is_objective and not layer:
            return "the Objective"
        return f"{layer!r} ({kind})" if layer else f"the forward of {kind}"


def source_of(module: nn.Module) -> UserModule:
    """Call it outside `isolated()`, which hides the default device."""
    layers = dict(module.named_modules())
    tensors: dict[str, torch.Tensor] = {}
    paths: dict[int, list[str]] = {}
    parameters = set()
    # With duplicates, so that a tied tensor is found under every one of its paths.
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
    # The parameters decide the precision, so that a float64 buffer does not widen a whole model.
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
    hooked = first_hooks(source.module)
    for path, layer in source.layers.items():
        if compat.is_scripted(layer):
            raise refusal(
                f"{source.describe(path)}, which is TorchScript",
                "Use the module as it was before torch.jit.script or torch.jit.trace.",
            )
        before = compat.hooks_on(layer, "forward_pre_hooks")
        after = compat.hooks_on(layer, "forward_hooks")
        if after or not all(isinstance(h, _REPARAMETRISATIONS) for h in before):
            hooked = hooked or f"the forward hooks on {path or type(layer).__name__!r}"
    if hooked:
        raise refusal(hooked, "Remove them first, with their handle's remove().")


def first_hooks(module: nn.Module) -> str | None:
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


def attributes_of(layers: Mapping[str, nn.Module]) -> dict[str, object]:
    """By path, without those in which torch keeps tensors, children and hooks."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, layer in layers.items()
        for name, value in vars(layer).items()
        if name not in _ATTRIBUTES_OF_EVERY_MODULE
    }


def refuse_kept(module: nn.Module, kept: Kept) -> None:
    if kept.draws:
        raise refusal(
            f"a {type(module).__name__} that does something else each time it is called, as it "
            f"draws from {kept.draws[0]!r}",
            "A graph would keep one draw for good. Draw with torch, only in training mode, and "
            "choose with torch.where.",
        )
    if kept.values:
        raise state_refusal(f"{kept.values[0]!r}, which forward keeps from one call to the next")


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


def refuse_overflow(
    path: str, values: np.ndarray, rounded: np.ndarray, dtype: object, cure: str
) -> None:
    if (np.isinf(rounded) & np.isfinite(values)).any():
        raise refusal(f"{path!r}, whose values are too large for {dtype}", cure)


def with_names(module: object) -> nn.Module:
    """A lone layer has no name of its own, so it is called "0"."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(module).__name__}.")
    return nn.Sequential(module) if is_layer(module) else module


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's own, and more than a container."""
    is_torchs = type(module).__module__.startswith(("torch.nn", "torch.ao.nn"))
    return is_torchs and not isinstance(module, nn.Sequential)


def set_mode(module: nn.Module, *, training: bool) -> None:
    """Switches as a user does, since either method may be overridden."""
    if training:
        module.train()
    else:
        module.eval()


def modes_of(module: nn.Module, training: bool | None) -> Modes:
    """See `ModesOf`. It is empty for a module that is now in one mode throughout."""
    if all(layer.training == module.training for layer in module.modules()):
        return {}
    if training is not None:
        # On tensors of its own, since an overridden `train` may freeze parameters.
        module = _Replicator({id(p): _alias(p) for p in module.parameters()}).copy(module)
        set_mode(module, training=training)
    layers = module.named_modules()
    return {path: layer.training for path, layer in layers if not path or _has_two_modes(layer)}


def _alias(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.detach(), parameter.requires_grad)


def _has_two_modes(layer: nn.Module) -> bool:
    """A new head on a module in evaluation mode is in training mode, which mostly means nothing."""
    if is_layer(layer):
        rates = [vars(layer).get(name) for name in ("p", "dropout", "upper")]
        reads_mode = "training" in inspect.unwrap(type(layer).forward).__code__.co_names
        is_random = reads_mode and any(isinstance(rate, int | float) and rate > 0 for rate in rates)
        return is_random or bool(vars(layer).get("track_running_stats"))
    classes = [each for each in type(layer).__mro__ if each is not nn.Module]
    methods = [
        inspect.unwrap(m) for c in classes for m in vars(c).values() if inspect.isfunction(m)
    ]
    return any("training" in m.__code__.co_names for m in methods if inspect.isfunction(m))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Sets aside the caller's gradient mode, autocast and default device, in this thread alone."""
    with compat.without_modes(), torch.inference_mode(False), torch.enable_grad():
        yield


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


def duplicate(module: nn.Module) -> nn.Module:
    """A deep copy. `deepcopy` alone refuses cached tensors that hang on an autograd graph."""
    held: list[object] = list(module.buffers())
    for child in module.modules():
        held += vars(child).values()
    attached = [each for each in held if isinstance(each, torch.Tensor) and not each.is_leaf]
    try:
        # The memo tells `deepcopy` that these are copied already.
        return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in attached})
    except TypeError as error:
        raise refusal(
            f"a module that cannot be copied ({error})",
            "A conversion runs on a copy. Take open files, locks and the like out of the module.",
        ) from error


T = TypeVar("T")

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (collections.OrderedDict, set)
LONGEST = 10_000
"""A longer list or dict is data, such as a vocabulary, and is shared."""


def replicate(module: nn.Module) -> nn.Module:
    """A cheap copy of a module's structure, whose mode and attributes a call is free to change.

    `deepcopy` would copy every weight, fail on a lock or an open file, and leave a closure pointing
    at the original. A replica shares the tensors, which its sandbox swaps as they are used.
    """
    return _Replicator({}).copy(module)


class _Replicator:
    def __init__(self, copies: dict[int, object]) -> None:
        self._copies = copies

    def copy(self, value: T) -> T:
        if type(value) in _PLAIN:
            return value
        if type(value) in _CONTAINERS and not value:  # Each layer has a dozen, for its hooks.
            return type(value)()
        # One copy of each object, so that a layer that is used twice stays one layer.
        if id(value) not in self._copies:
            self._copies[id(value)] = self._make(value)
        return self._copies[id(value)]  # type: ignore[return-value]

    def _make(self, value: object) -> object:
        """A copy is noted before it is filled, since its contents may lead back to it."""
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | list | tuple | set) and len(value) > LONGEST:
            return value
        if isinstance(value, dict) and type(value) in (dict, collections.OrderedDict):
            self._copies[id(value)] = mapping = type(value)()
            for key, item in value.items():
                mapping[key] = self.copy(item)
            return mapping
        if type(value) is list:
            self._copies[id(value)] = items = list(value)
            items[:] = map(self.copy, value)
            return items
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if type(value) in (set, collections.deque):
            return value.copy()  # type: ignore[attr-defined]
        # A method, partial or closure that holds a layer must call the replica's.
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            function, args = self.copy(value.func), self.copy(value.args)
            return functools.partial(function, *args, **self.copy(value.keywords))
        if isinstance(value, types.FunctionType) and any(map(_holds_module, _cells(value))):
            return self._closure(value)
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        inner = compat.wrapped_child(module)
        # Without `__init__`, whose arguments are unknown, and which would draw new weights.
        self._copies[id(module)] = replica = object.__new__(_PassThrough if inner else type(module))
        attributes = vars(nn.Module()) if inner else vars(module)
        vars(replica).update({name: self.copy(value) for name, value in attributes.items()})
        # A compiled call is bound to the original.
        compat.divert_calls(replica, None)
        if inner:
            replica.add_module(inner, self.copy(module.get_submodule(inner)))
        return replica

    def _closure(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(
            types.CellType(self.copy(cell.cell_contents)) if _holds_module(cell) else cell
            for cell in _cells(function)
        )
        copied = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        copied.__kwdefaults__ = function.__kwdefaults__
        return copied


def _cells(function: types.FunctionType) -> tuple[types.CellType, ...]:
    return function.__closure__ or ()


def _holds_module(cell: types.CellType) -> bool:
    try:
        value = cell.cell_contents
    except ValueError:  # The variable is not assigned.
        return False
    return isinstance(getattr(value, "__self__", value), nn.Module)


class _PassThrough(nn.Module):
    """Stands for `DataParallel` or a compiled module, so that its tensors keep their paths."""

    def forward(self, *args: object, **kwargs: object) -> object:
        (inner,) = self.children()
        return inner(*args, **kwargs)
