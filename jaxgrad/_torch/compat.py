"""Every private name of torch that jaxgrad uses. A new release of torch can break only this file.

Importing it must work on the oldest torch that converts chains, so what came later is looked up
inside a function.
"""

import contextlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self, TypeAlias

import torch
from torch import nn
from torch._decomp import decomposition_table
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from jaxgrad._base.types import External

Overload: TypeAlias = torch._ops.OpOverload
Packet: TypeAlias = torch._ops.OpOverloadPacket
ControlFlow = torch._ops.HigherOrderOperator
"""Such as `torch.cond`, which takes functions."""
BatchNormBase = nn.modules.batchnorm._BatchNorm

PACK_SEQUENCE = torch._pack_padded_sequence
ASSERT = torch._assert
SET_GRAD_MODE = torch._C._set_grad_enabled
"""What `no_grad` calls."""
VALIDATE = torch._is_all_true
"""What a distribution calls on the test of its arguments, only to raise."""
IS_MASK_CAUSAL = nn.modules.transformer._detect_is_causal_mask.__code__
"""It looks into a mask only to choose a faster kernel."""
ATEN_READS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
"""ATen's operations that hand a tensor's values to Python."""
HANDING_ON = ("torch.overrides", "torch._tensor")
"""torch's modules that lie between a call and the mode that sees it."""
STACK_LEVEL = "_stacklevel"
"""An argument of `softmax` and its like, which only places a warning."""
SAVER_OF_A_CHECKPOINT = "_NoopSaveInputs"
"""In torch 2.11, an autograd function that only keeps the inputs. No gradient passes through it."""
HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


# Modes. Each thread has stacks of its own, so no other thread sees them.


class DispatchMode(TorchDispatchMode):
    """Sees the ATen operations of this thread, within a `with` block."""

    def dispatch(self, op: Overload, args: Sequence[External], kwargs: External) -> External:
        raise NotImplementedError

    def __torch_dispatch__(
        self, op: External, types: External, args: External = (), kwargs: External = None
    ) -> External:
        return self.dispatch(op, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operation imports torch's compiler, which takes over a second.

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)  # torch's own also sets flags for all threads.
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Sets aside autocast and the caller's modes, among which is a default device."""
    of_functions, of_operations = _pop_modes()
    try:
        with torch._C._DisableAutocast():
            yield
    finally:
        _pop_modes()  # Ctrl-C can fall between the push of one of ours and its `with` block.
        # They were popped from the top down.
        for mode in reversed(of_functions):
            torch._C._push_on_torch_function_stack(mode)
        for mode in reversed(of_operations):
            torch._C._push_on_torch_dispatch_stack(mode)


def _pop_modes() -> tuple[list[External], list[External]]:
    c = torch._C
    return (
        [c._pop_torch_function_stack() for _ in range(c._len_torch_function_stack())],
        [c._pop_torch_dispatch_stack(None) for _ in range(c._len_torch_dispatch_stack())],
    )


def below_autograd() -> contextlib.AbstractContextManager[None]:
    """There a `DispatchMode` sees composite operations, such as `linear` and `lstm`, whole."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


# Operations.


def arguments_of(op: Overload) -> list[torch.Argument]:
    return op._schema.arguments


def is_of_the_profiler(func: object) -> bool:
    """`record_function` calls these, which compute nothing."""
    return isinstance(func, Overload | Packet) and str(func).startswith("profiler.")


def in_parts(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> External:
    """Calls the operations that make up `op` by torch's own rule, or returns NotImplemented."""
    # First the definition of a composite operation, and then the rules for torch's compiler.
    parts = op.decompose(*args, **kwargs)
    if parts is NotImplemented and op in decomposition_table:
        return decomposition_table[op](*args, **kwargs)
    return parts


# Autograd.


def is_in_autograd_function() -> bool:
    """Besides inference mode, only the forward of one turns off gradients of the forward kind."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autograd_function_in(frame: types.FrameType) -> str:
    """For a message, the name of the one within which `frame` has called torch."""
    frames = [each for each, _ in traceback.walk_stack(frame)]
    if apply := getattr(torch.autograd.Function.apply, "__code__", None):
        classes = (each.f_locals["cls"] for each in frames if each.f_code is apply)
        return next((each.__name__ for each in classes), "of an extension")

    # From torch 2.14 on, `apply` is in C++ and has no frame. The function's own forward has one.
    functions = list(_subclasses(torch.autograd.Function))
    by_forward = {id(getattr(each.forward, "__code__", None)): each for each in functions}
    for each in frames:
        if id(each.f_code) in by_forward:
            return by_forward[id(each.f_code)].__name__
    # A forward that only hands back its input is over when torch takes a view of that.
    code = frame.f_code
    names = {each.__name__ for each in functions} & {*code.co_names, *code.co_freevars}
    return " or ".join(sorted(names)) or "that is applied"


def _subclasses(base: type) -> Iterator[External]:
    children: list[type] = base.__subclasses__()
    for each in children:
        yield each
        yield from _subclasses(each)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is inside `torch.func.grad`, `vmap` or their like."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_checkpointing() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def autograd_function_behind(tensor: torch.Tensor) -> str | None:
    """The name of the one that has made `tensor`, if any has."""
    if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
        return type(tensor.grad_fn).__name__.removesuffix("Backward")
    return None


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., External]]:
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


# Optimizers and schedulers.


def step_hooks(optimizer: torch.optim.Optimizer) -> str | None:
    """Names the hooks that its `step` would run, if there are any."""
    if _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return "torch's global optimizer step hooks"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return f"the step hooks on this {type(optimizer).__name__}"
    return None


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Or a scheduler would warn that it is stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True


def schedulers_in(scheduler: External) -> Sequence[External]:
    """The parts of a `SequentialLR` or a `ChainedScheduler`."""
    return getattr(scheduler, "_schedulers", ())


def milestones_of(sequence: External) -> Sequence[int]:
    return sequence._milestones


# Modules.


def hooks_on(layer: nn.Module, kind: str) -> list[Callable[..., External]]:
    return list(getattr(layer, f"_{kind}").values())


def has_global_hooks(kind: str) -> bool:
    return bool(getattr(torch_module, f"_global_{kind}"))


def own_parameters(layer: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return layer._parameters


def own_buffers(layer: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return layer._buffers


def hold_parameters_in(layer: nn.Module, parameters: dict[str, External]) -> None:
    vars(layer)["_parameters"] = parameters


def divert_calls(layer: nn.Module, function: Callable[..., External] | None) -> None:
    """`layer(...)` then calls this, and no hook. None undoes that, and `layer.compile()` too."""
    vars(layer)["_compiled_call_impl"] = function


def is_scripted(layer: nn.Module) -> bool:
    """TorchScript is on its way out of torch."""
    return isinstance(layer, getattr(getattr(torch, "jit", None), "ScriptModule", ()))


def wrapped_child(module: nn.Module) -> str | None:
    """The name of the child, in a wrapper that only changes how fast it runs."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def running_layers() -> Iterator[nn.Module]:
    """The modules whose calls led here, from the innermost outwards."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _CALL_OF_A_MODULE:
            yield frame.f_locals["self"]
        frame = frame.f_back


_CALL_OF_A_MODULE = nn.Module._call_impl.__code__
