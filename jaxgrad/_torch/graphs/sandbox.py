"""Runs a module on other tensors than its own, on the CPU and in one precision.

The module is left as it was. Recording, exporting and checking each extend `Sandbox.run`.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from jaxgrad._torch import modules
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.graphs import batches, replica
from jaxgrad._torch.graphs.batches import Batch
from jaxgrad._torch.graphs.source import Source, copy_of, refuse_unusable
from jaxgrad._types import External

Function: TypeAlias = Callable[..., External]
Tensors: TypeAlias = dict[str, torch.Tensor]

_CASTS = {
    torch.Tensor.half: torch.float16,
    torch.Tensor.bfloat16: torch.bfloat16,
    torch.Tensor.float: torch.float32,
    torch.Tensor.double: torch.float64,
}
_OWN_BACKWARD = (
    "Its backward cannot be read. Write it with torch's operations; a straight-through "
    "estimator is x + (f(x) - x).detach()."
)


class Sandbox(TorchFunctionMode):
    """Use it within `modules.isolated()`. Being a mode, it turns off attention's fast path."""

    def __init__(
        self, source: Source, tensors: Tensors, dtype: torch.dtype, *, training: bool
    ) -> None:
        super().__init__()
        self.source, self.dtype = source, dtype
        self.module = replica.replicate(source.module)
        self.layers = dict(self.module.named_modules())
        self.constants: list[torch.Tensor] = []
        """Copies of the tensors that a call used, and that the module has not registered."""
        self._paths = {id(layer): path for path, layer in self.layers.items()}
        # Each entry holds on to the tensor that it is keyed by, so that no id is used twice.
        self._known = {id(tensor): (tensor, tensor) for tensor in tensors.values()}
        self._known |= {id(own): (own, tensors[path]) for path, own in source.tensors.items()}
        with self:  # An overridden `train` may freeze parameters.
            modules.set_mode(self.module, training=training)

    def call(self, batch: Batch) -> torch.Tensor:
        self._admit(list(batches.named(batch).values()))
        with torch.enable_grad(), self:
            output = batches.forward(self.module, batch)
        return self._swap(batches.sole_output(output))

    def state(self) -> Tensors:
        """The parameters and buffers as they are now. A call may have replaced some."""
        state = {}
        for path in self.source.tensors:
            layer, _, name = path.rpartition(".")
            tensor = getattr(self.module.get_submodule(layer), name, None)
            if not isinstance(tensor, torch.Tensor):
                raise refusal(f"a forward that deletes {path!r}", "Keep it as it is.")
            state[path] = self._swap(tensor)
        return state

    def run(
        self, func: Function, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
            return self._admit(func(*args, **kwargs))
        # A checkpoint would run again in the backward pass, outside the sandbox.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
            return self._admit(func(*args, **kwargs))

    def recast(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a result in the default dtype, as of `torch.zeros` or of integers divided."""
        return tensor.to(self.dtype)

    def layer(self, error: BaseException | None = None) -> str:
        """The path of the layer that is running, or that raised `error`."""
        trace = error.__traceback__ if error else None
        while trace and trace.tb_next:
            trace = trace.tb_next
        layers = replica.running_layers(trace.tb_frame if trace else None)
        return next((self._paths[id(each)] for each in layers if id(each) in self._paths), "")

    def refusal(self, what: str, cure: str, error: BaseException | None = None) -> Refusal:
        return refusal(f"{what}, in {self.source.describe(self.layer(error))}", cure)

    def __torch_function__(
        self,
        func: Function,
        types: External,
        args: Sequence[External] = (),
        kwargs: Mapping[str, External] | None = None,
    ) -> External:
        self._refuse_unreadable(func)
        args = [self._swap(value) for value in args]
        kwargs = {name: self._swap(value) for name, value in (kwargs or {}).items()}
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = ["cpu" if type(value) in (str, int) else value for value in args]
        elif _CASTS.get(func) in self.source.floats:
            func, args = torch.Tensor.to, [args[0], self.dtype]
        elif func is torch.nn.functional.rms_norm and kwargs.get("eps") is None:
            kwargs["eps"] = torch.finfo(self.source.dtype).eps  # Whatever it now runs in.
        return self.run(func, args, kwargs)

    def _refuse_unreadable(self, func: Function) -> None:
        if func is torch.Tensor.register_hook:
            raise self.refusal("a hook on a tensor", "Take register_hook out of forward.")
        if func is torch._pack_padded_sequence:
            raise self.refusal(
                "pack_padded_sequence, whose shapes depend on the data",
                "Run the layer on the padded batch, and read each row's output at its length.",
            )
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise self.refusal("torch.autocast", "Move it to where the module is called.")
        # Besides inference mode, only an `autograd.Function` turns this off.
        if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            raise self.refusal(f"the autograd function {_running_function()}", _OWN_BACKWARD)

    def _swap(self, value: External) -> External:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._known:
                self._adopt(value)
            return self._known[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        if isinstance(value, torch.dtype):
            return self.dtype if value in self.source.floats else value
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, type(torch.FloatTensor)):
            return self._swap(value.dtype)
        if isinstance(value, torch.Generator):
            raise self.refusal("a torch.Generator", "Draw without generator=.")
        return value

    def _adopt(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            name = type(tensor.grad_fn).__name__.removesuffix("Backward")
            raise self.refusal(f"the autograd function {name}", _OWN_BACKWARD)
        if tensor.grad_fn is not None:
            raise self.refusal(
                "a tensor with a gradient that was computed before the call",
                "Compute it in forward, or detach it.",
            )
        refuse_unusable(f"a tensor in {self.source.describe(self.layer())}", tensor)
        with torch.inference_mode(False):
            copied = self._admit(copy_of(tensor, self.dtype))
        self._known[id(tensor)] = tensor, copied
        self.constants.append(copied)

    def _admit(self, result: External) -> External:
        if isinstance(result, torch.Tensor):
            if result.dtype != self.dtype and result.dtype in self.source.floats:
                result = self.recast(result)
            self._known[id(result)] = result, result
        elif type(result) in (list, tuple):
            return type(result)(map(self._admit, result))
        elif isinstance(result, tuple):  # The named results of `max` and the like.
            self._admit(tuple(result))
        return result


def _running_function() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code is not torch.autograd.Function.apply.__code__:
        frame = frame.f_back
    return getattr(frame.f_locals.get("cls"), "__name__", "of an extension")
