"""Runs a module on other tensors than its own, on the CPU and in one precision.

The module is left as it was, and so is torch. Recording and checking each extend `Sandbox.run`.
"""

import contextlib
import linecache
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from jaxgrad._aten.ir import instances_in
from jaxgrad._aten.run import drops_out
from jaxgrad._base.types import External
from jaxgrad._torch import batches, compat, modules, noting
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.compat import Overload
from jaxgrad._torch.errors import Refusal, SeveralOutputs, refusal
from jaxgrad._torch.modules import UserModule, copy_of, refuse_unusable, replicate

TorchFunction: TypeAlias = Callable[..., External]
Tensors: TypeAlias = dict[str, torch.Tensor]

QUESTIONS = frozenset(
    [torch.Tensor.__bool__, torch.Tensor.__contains__, torch.Tensor.item]
    + [getattr(owner, n) for owner in (torch, torch.Tensor) for n in ("equal", "allclose")]
)
"""Where one of these gives True or False, the forward is about to branch on a tensor's values."""
_CASTS = {
    torch.Tensor.half: torch.float16,
    torch.Tensor.bfloat16: torch.bfloat16,
    torch.Tensor.float: torch.float32,
    torch.Tensor.double: torch.float64,
}
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout".split()
_NATIVE_DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout".split()
_DROPOUT_RATES: dict[TorchFunction, tuple[int, str]] = {
    **{getattr(functional, name): (1, "p") for name in _DROPOUTS},
    **{getattr(torch, name + end): (1, "p") for name in _NATIVE_DROPOUTS for end in ("", "_")},
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], (5, "dropout")),
    torch.native_dropout: (1, "p"),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}
"""The place and name of the probability, in each function with dropout."""
_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_OWN_BACKWARD = (
    "Its backward cannot be read. Write it with torch's operations; a straight-through "
    "estimator is x + (f(x) - x).detach()."
)
_ASKS_IF_TRACED = re.compile("is_.*(compiling|tracing|exporting)")


class Sandbox(TorchFunctionMode):
    """Use it within `modules.isolated()`. Being a mode, it turns off attention's fast path."""

    def __init__(
        self, source: UserModule, tensors: Tensors, dtype: torch.dtype, *, training: bool
    ) -> None:
        super().__init__()
        self.source, self.dtype, self.training = source, dtype, training
        self.chosen = source.chosen.get(training)
        self.module = replicate(source.module)
        self.layers = dict(self.module.named_modules())
        self.constants: list[torch.Tensor] = []
        """Copies of the tensors that a call used, and that the module has not registered."""
        self.asked: list[bool] = []
        """The true answer to each of the `QUESTIONS`, whatever `source.answers` made of it."""
        self.draws = PrivateDraws()
        self._paths = {id(layer): path for path, layer in self.layers.items()}
        # Each entry holds on to the tensor that it is keyed by, so that no id is used twice.
        self._known = {id(tensor): (tensor, tensor) for tensor in tensors.values()}
        # The replica holds the module's own tensors, and each stands for the sandbox's copy.
        self._known |= {id(own): (own, tensors[path]) for path, own in source.tensors.items()}
        self._varying = {id(tensors[path]) for path in source.parameters}
        """The sandbox's tensors that come from the rows or the weights."""
        self._was_recast = False
        with self.draws, self:  # An overridden `train` may freeze parameters.
            modules.set_mode(self.module, training=training)
        self._asked_by_train = len(self.asked)

    def call(self, batch: TorchBatch) -> torch.Tensor:
        """The joined outputs for a copy of `batch`, since a forward may write into its input."""
        return batches.joined(self.call_on(batches.each(torch.clone, batch)))

    def call_on(self, batch: TorchBatch) -> list[torch.Tensor]:
        output = self.forward(batch)
        if not (self.chosen or self.source.takes_logits or isinstance(output, torch.Tensor)):
            raise SeveralOutputs(
                f"Cannot convert a forward that returns a {type(output).__name__}."
            )
        return self._swap(batches.picked(output, self.chosen))

    def forward(self, batch: TorchBatch) -> object:
        inputs = self._admit(list(batches.named(batch).values()))
        self._varying.update(map(id, inputs))
        # Questions are numbered anew in each call.
        del self.asked[self._asked_by_train :]
        with torch.enable_grad(), self.draws, self, self.rewriting():
            return self.source.call(self.module, batch)

    def rewriting(self) -> contextlib.AbstractContextManager[object]:
        """A mode that sees the forward's calls first, and may make others in their place."""
        return contextlib.nullcontext()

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

    def stand_in_for(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None if no call has used or made it."""
        return self._known.get(id(tensor), (None, None))[1]

    def run(
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        """One call into torch, on the sandbox's own tensors."""
        with _without_checkpoints():
            result = func(*args, **kwargs)
        if type(result) is bool and func in QUESTIONS:
            self.asked.append(result)
            # A forced answer sends the forward down the side that these rows would not take.
            return dict(self.source.answers).get(len(self.asked) - 1, result)
        is_read = func is torch.Tensor.item and id(args[0]) in self._varying
        if is_read and (self.source.is_loss or _may_be_skipped()):  # A metric often ends in one.
            result = args[0].detach().reshape(())  # A branch on it is then one of the `QUESTIONS`.
        return self._admit(result)

    def skips_dropout(self) -> bool:
        """Samples come from training mode, so their module may leave dropout on in the other."""
        return self.source.is_sampled and not self.training

    def recast(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a result in the default dtype, as of `torch.zeros` or of integers divided."""
        return tensor.to(self.dtype)

    def as_asked(
        self, func: TorchFunction, args: Sequence[External], kwargs: Mapping[str, External]
    ) -> External:
        """A call on constants, in the dtype and on the device that the forward named."""
        if not tensors_in(*args, *kwargs.values()) and kwargs.get("device") is None:
            kwargs = {**kwargs, "device": self.source.default_device}
        try:
            with PrivateDraws(), torch.no_grad():  # On copies, since it may write into them.
                return func(*map(_cloned, args), **{k: _cloned(v) for k, v in kwargs.items()})
        except Exception:  # It names a device that is not there, say.
            return None

    def layer(self) -> str:
        """The path of the layer that is running."""
        layers = compat.running_layers()
        return next((self._paths[id(each)] for each in layers if id(each) in self._paths), "")

    def refusal(self, what: str, cure: str) -> Refusal:
        return refusal(f"{what}, in {self.source.describe(self.layer())}", cure)

    def __torch_function__(
        self,
        func: TorchFunction,
        types: External,
        args: Sequence[External] = (),
        kwargs: Mapping[str, External] | None = None,
    ) -> External:
        self._refuse_unreadable(func)
        if func is compat.ASSERT and not tensors_in(args):  # Its message may spell out a shape.
            return func(*args, **kwargs or {})
        if compat.is_of_the_profiler(func):
            return func(*args, **kwargs or {})
        if func is compat.VALIDATE:  # Its answer would be a branch on data.
            return self.run(torch.ones, [()], {"dtype": torch.bool})
        # "Not causal" is always right, since the mask is then applied as it is.
        if func is torch.Tensor.__bool__ and calling_frame().f_code is compat.IS_MASK_CAUSAL:
            return False
        kwargs, self._was_recast = kwargs or {}, False
        own_func, own_args, own_kwargs = self._translate(func, args, kwargs)
        # The sandbox stays on the CPU, and there may be no GPU at all.
        if func is torch.Tensor.cuda:
            result = own_args[0]
        else:
            result = self.run(own_func, own_args, own_kwargs)

        given, own = [*args, *kwargs.values()], [*own_args, *own_kwargs.values()]
        noting.note(given, result)
        if any(id(tensor) in self._varying for tensor in tensors_in(own)):
            # A call without a result, such as `out[:, 0] = h`, has written to its first argument.
            written = own[:1] if result is None else result
            self._varying.update(map(id, tensors_in(written)))
            return result
        is_moved = func is torch.Tensor.cuda or self.source.default_device.type != "cpu"
        is_altered = is_moved or self._was_recast or own_func is not func or _differ(given, own)
        if not (is_altered and tensors_in(result)):
            return result
        # The forward may keep a constant for good, as `functools.cache` does. So it is handed the
        # tensor that it asked for, and the sandbox swaps that for its own wherever it is used.
        return self._standing_for(result, self.as_asked(func, args, kwargs))

    def _translate(
        self, func: TorchFunction, args: Sequence[External], kwargs: Mapping[str, External]
    ) -> tuple[TorchFunction, list[External], dict[str, External]]:
        """The call on the sandbox's own tensors, device and dtype."""
        args = [self._swap(value) for value in args]
        kwargs = {name: self._swap(value) for name, value in kwargs.items()}
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        if func is torch.Tensor.to:
            # `x.to("cuda")` and `x.to(0)` both name a device.
            args = ["cpu" if type(value) in (str, int) else value for value in args]
        elif _CASTS.get(func) in self.source.floats:
            func, args = torch.Tensor.to, [args[0], self.dtype]
        elif func is functional.rms_norm and kwargs.get("eps") is None:
            kwargs["eps"] = torch.finfo(self.source.dtype).eps  # Whatever it now runs in.
        elif func in _DROPOUT_RATES and self.skips_dropout():
            place, name = _DROPOUT_RATES[func]
            if place < len(args):
                args[place] = 0.0
            else:
                kwargs[name] = 0.0
        return func, args, kwargs

    def _standing_for(self, result: External, asked: External) -> External:
        if asked is None:
            return result
        for own, given in zip(tensors_in(result), tensors_in(asked), strict=True):
            self._known[id(given)] = given, own
        return asked

    def _refuse_unreadable(self, func: TorchFunction) -> None:
        if func is torch.Tensor.register_hook:
            raise self.refusal("a hook on a tensor", "Take register_hook out of forward.")
        if func is compat.PACK_SEQUENCE:
            raise self.refusal(
                "pack_padded_sequence, whose shapes depend on the data",
                "Run the layer on the padded batch, and read each row's output at its length.",
            )
        if isinstance(func, compat.ControlFlow):
            raise self.refusal(
                f"the operation {func.name()!r}", "Use torch.where, or a plain loop."
            )
        if func in _GRADIENTS and not (func is torch.autograd.grad and self.source.is_objective):
            raise self.refusal(
                "a backward pass",
                "Take a derivative by torch.autograd.grad(u.sum(), x, create_graph=True)."
                if self.source.is_objective
                else "Only an Objective may take a derivative, by torch.autograd.grad. Move it "
                "into one, or write it out.",
            )
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise self.refusal("torch.autocast", "Move it to where the module is called.")
        if compat.is_in_autograd_function():
            name = compat.autograd_function_in(calling_frame())
            if name != compat.SAVER_OF_A_CHECKPOINT:
                raise self.refusal(f"the autograd function {name}", _OWN_BACKWARD)

    def _swap(self, value: External) -> External:
        """What stands for an argument here."""
        if isinstance(value, torch.Tensor):
            if id(value) not in self._known and isinstance(value, torch.nn.Parameter):
                self._find_made_parameter(value)
            if id(value) not in self._known:
                self._adopt(value)
            return self._known[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        if type(value) is slice:
            return slice(*map(self._swap, (value.start, value.stop, value.step)))
        if isinstance(value, torch.dtype):
            return self.dtype if value in self.source.floats else value
        if isinstance(value, torch.device):
            return torch.device("cpu")
        # As in `x.type(torch.cuda.FloatTensor)`, which names a device too.
        if isinstance(value, type(torch.FloatTensor)):
            return self._swap(value.dtype)
        if isinstance(value, torch.Generator):
            raise self.refusal("a torch.Generator", "Draw without generator=.")
        return value

    def _find_made_parameter(self, parameter: torch.Tensor) -> None:
        """No mode sees `nn.Parameter(h)`, which is `h.detach()` by another name."""
        place = _place(parameter)
        own = next((own for given, own in self._known.values() if _place(given) == place), None)
        if own is not None:
            detached = self.run(torch.Tensor.detach, [own], {})
            self._known[id(parameter)] = parameter, detached
            if id(own) in self._varying:
                self._varying.add(id(detached))

    def _adopt(self, tensor: torch.Tensor) -> None:
        """Takes a tensor from outside the call, such as a global or an attribute, as a constant."""
        # No mode sees `Function.apply`. One that calls nothing shows only in its result.
        if name := compat.autograd_function_behind(tensor):
            raise self.refusal(f"the autograd function {name}", _OWN_BACKWARD)
        if compat.is_transformed(tensor):
            raise self.refusal("torch.func", "An Objective may use torch.autograd.grad instead.")
        if tensor.grad_fn is not None:
            raise self.refusal(
                "a tensor with a gradient that was computed before the call",
                "Compute it in forward, or detach it.",
            )
        refuse_unusable(f"a tensor in {self.source.describe(self.layer())}", tensor)
        # The forward may be in inference mode here, and use the same constant outside it later.
        with torch.inference_mode(False):
            copied = self._admit(copy_of(tensor, self.dtype))
            if self.source.is_objective:  # It may differentiate by some fixed points.
                copied.requires_grad_(tensor.requires_grad)
        self._known[id(tensor)] = tensor, copied
        self.constants.append(copied)

    def _admit(self, result: External) -> External:
        """Makes a result one of the sandbox's own tensors, which stand for themselves."""
        if isinstance(result, torch.Tensor):
            if result.dtype != self.dtype and result.dtype in self.source.floats:
                result, self._was_recast = self.recast(result), True
            self._known[id(result)] = result, result
        elif type(result) in (list, tuple):
            return type(result)(map(self._admit, result))
        elif isinstance(result, tuple):  # The named results of `max` and the like.
            self._admit(tuple(result))
        return result


def tensors_in(*values: object) -> list[torch.Tensor]:
    return instances_in(torch.Tensor, *values)


def _cloned(value: External) -> External:
    if type(value) in (list, tuple):
        return type(value)(map(_cloned, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _differ(given: External, own: External) -> bool:
    """Whether the sandbox has changed a dtype or a device."""
    if isinstance(given, torch.Tensor):
        return (given.dtype, given.device) != (own.dtype, own.device)
    if type(given) in (list, tuple):
        return any(map(_differ, given, own))
    return given is not own and str(given) != str(own)


@contextlib.contextmanager
def _without_checkpoints() -> Iterator[None]:
    """A checkpoint would run again in the backward pass, outside the sandbox."""
    if not compat.is_checkpointing():
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        yield


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    """What two tensors share if they are the same numbers in memory."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage(), *layout


class PrivateDraws(compat.DispatchMode):
    """Runs torch's random operations on a generator of its own, and keeps the results in `drawn`.

    The default generator belongs to the whole process. Restoring its state after a trial run would
    make every other thread draw the same numbers twice.
    """

    def __init__(self) -> None:
        super().__init__()
        self.drawn: list[torch.Tensor] = []
        self._generator = torch.Generator().manual_seed(0)  # So any two runs draw alike.

    def dispatch(self, op: Overload, args: Sequence[External], kwargs: External) -> External:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        names = [each.name for each in compat.arguments_of(op)]
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("generator") is not None:  # It comes from another of these modes.
            return op(*args, **kwargs)
        if "generator" in names:
            result = op(**given | {"generator": self._generator})
        elif _has_overload_with_generator(op):
            result = op.overloadpacket(*args, **kwargs, generator=self._generator)
        elif not drops_out(given) and op is not torch.ops.aten.native_dropout.default:
            return op(*args, **kwargs)
        else:  # It takes no generator, but the operations that make it up do.
            with self:
                return compat.in_parts(op, args, kwargs)
        # A clone, since the forward may go on to write into it.
        self.drawn.append((result[0] if isinstance(result, tuple) else result).detach().clone())
        return result


def _has_overload_with_generator(op: Overload) -> bool:
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return any(p.name == "generator" for each in overloads for p in compat.arguments_of(each))


class Caller(NamedTuple):
    """The line of Python that made a call into torch."""

    file: str
    line: int
    is_torch: bool
    """Whether it is one of torch's own layers."""
    may_be_skipped: bool
    """Whether its author lets a tracer pass over it, as with a warning or an assertion."""

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def calling_frame() -> types.FrameType:
    """The innermost that is neither ours nor one of torch's that hand a call to a mode."""
    frame = sys._getframe()
    while frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if not (module.startswith("jaxgrad.") or module in compat.HANDING_ON):
            break
        frame = frame.f_back
    return frame


def caller_in(frame: types.FrameType) -> Caller:
    module = frame.f_globals.get("__name__", "")
    codes = [each.f_code for each in (frame, frame.f_back) if each]  # It may be in a helper.
    asks = any(_ASKS_IF_TRACED.match(name) for code in codes for name in code.co_names)
    may_be_skipped = asks or module == "torch.distributions.constraints"
    is_torch = is_torch_code(frame.f_globals)
    return Caller(frame.f_code.co_filename, frame.f_lineno, is_torch, may_be_skipped)


def is_torch_code(globals_: dict[str, Any]) -> bool:
    return globals_.get("__name__", "").startswith("torch.")


def _may_be_skipped() -> bool:
    return caller_in(calling_frame()).may_be_skipped
