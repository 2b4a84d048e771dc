"""Runs a module on other tensors than its own, on the CPU and in one precision.

The module is left as it was. Recording and checking each extend `Sandbox.run`.
"""

import collections
import contextlib
import dis
import functools
import linecache
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from jaxgrad._base.types import External
from jaxgrad._torch import batches, compat, modules
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.modules import PrivateDraws, UserModule, copy_of, refuse_unusable

# What the Python code that made a call into torch can tell about it.

_PASS_ON = re.compile(r"jaxgrad\.|torch\.(overrides|_tensor)$")
"""The modules that lie between a call and the mode that sees it."""
_ASKS_IF_TRACED = re.compile("is_.*(compiling|tracing|exporting)")
_SMALL_BATCH = 128


class Caller(NamedTuple):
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
    frame = sys._getframe()
    while frame.f_back and _PASS_ON.match(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame


def caller_in(frame: types.FrameType) -> Caller:
    module = frame.f_globals.get("__name__", "")
    codes = [each.f_code for each in (frame, frame.f_back) if each]  # It may be in a helper.
    asks = any(_ASKS_IF_TRACED.match(name) for code in codes for name in code.co_names)
    may_be_skipped = asks or module == "torch.distributions.constraints"
    is_torch = _is_torch(frame.f_globals)
    return Caller(frame.f_code.co_filename, frame.f_lineno, is_torch, may_be_skipped)


def _is_torch(globals_: dict[str, Any]) -> bool:
    return globals_.get("__name__", "").startswith("torch.")


def integers_in(frame: types.FrameType) -> Iterator[int]:
    """Those that its code can compare a size with: `100`, `BATCH`, or `self.config.batch_size`.

    The functions that it names may do the comparing, so theirs count too. Code that compares
    may also compute its bound, so for that every small batch is a suspect.
    """
    values = _named_by(frame.f_code, frame.f_globals, frame.f_locals.values())
    helpers = [each for each in values if isinstance(each, types.FunctionType)]
    for each in dict.fromkeys(h for h in helpers if not _is_torch(h.__globals__)):
        values += _named_by(each.__code__, each.__globals__, each.__defaults__ or ())
    if dis.opmap["COMPARE_OP"] in frame.f_code.co_code[::2]:
        values += range(_SMALL_BATCH)
    return (value for value in values if type(value) is int)


def _named_by(
    code: types.CodeType, globals_: dict[str, Any], own: Iterable[object]
) -> list[object]:
    names = [*code.co_names, *(each for each in code.co_consts if type(each) is str)]
    found = values = [*code.co_consts, *own, *map(globals_.get, names)]
    for _ in range(2):
        owners = [each for value in values for each in (value, type(value))]
        spaces = [each if type(each) is dict else getattr(each, "__dict__", {}) for each in owners]
        values = [space[name] for space in spaces for name in names if name in space]
        found = found + values
    return found


# A cheap copy of a module's structure, whose mode and attributes a call is free to change.
#
# `deepcopy` would copy every weight, fail on a lock or an open file, and leave a closure pointing
# at the original. A replica shares the tensors, which its sandbox swaps as they are used.

T = TypeVar("T")

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (collections.OrderedDict, set)
_LONGEST = 10_000
"""A longer list or dict is data, such as a vocabulary, and is shared."""


def replicate(module: nn.Module) -> nn.Module:
    return _Replicator().copy(module)


class _Replicator:
    def __init__(self) -> None:
        self._copies: dict[int, object] = {}

    def copy(self, value: T) -> T:
        if type(value) in _PLAIN:
            return value
        if type(value) in _CONTAINERS and not value:  # Each layer has a dozen, for its hooks.
            return type(value)()
        if id(value) not in self._copies:
            self._copies[id(value)] = self._make(value)
        return self._copies[id(value)]  # type: ignore[return-value]

    def _make(self, value: object) -> object:
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | list | tuple | set) and len(value) > _LONGEST:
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
        self._copies[id(module)] = replica = object.__new__(_PassThrough if inner else type(module))
        attributes = vars(nn.Module()) if inner else vars(module)
        vars(replica).update({name: self.copy(value) for name, value in attributes.items()})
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
    def forward(self, *args: object, **kwargs: object) -> object:
        (inner,) = self.children()
        return inner(*args, **kwargs)


# Runs a module on other tensors than its own, on the CPU and in one precision.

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
_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_OWN_BACKWARD = (
    "Its backward cannot be read. Write it with torch's operations; a straight-through "
    "estimator is x + (f(x) - x).detach()."
)


class Sandbox(TorchFunctionMode):
    """Use it within `modules.isolated()`. Being a mode, it turns off attention's fast path."""

    def __init__(
        self, source: UserModule, tensors: Tensors, dtype: torch.dtype, *, training: bool
    ) -> None:
        super().__init__()
        self.source, self.dtype = source, dtype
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
        self._known |= {id(own): (own, tensors[path]) for path, own in source.tensors.items()}
        self._varying = {id(tensors[path]) for path in source.parameters}
        """The sandbox's tensors that come from the rows or the weights."""
        self._was_recast = False
        with self.draws, self:  # An overridden `train` may freeze parameters.
            modules.set_mode(self.module, training=training)
        self._asked_by_train = len(self.asked)

    def call(self, batch: TorchBatch) -> torch.Tensor:
        inputs = self._admit(list(batches.named(batch).values()))
        self._varying.update(map(id, inputs))
        del self.asked[self._asked_by_train :]
        with torch.enable_grad(), self.draws, self:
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
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        """One call into torch, on the sandbox's own tensors."""
        with _without_checkpoints():
            result = func(*args, **kwargs)
        if type(result) is bool and func in QUESTIONS:
            self.asked.append(result)
            return dict(self.source.answers).get(len(self.asked) - 1, result)
        if func is torch.Tensor.item and id(args[0]) in self._varying and _may_be_skipped():
            result = args[0].detach().reshape(())  # A branch on it is then one of the `QUESTIONS`.
        return self._admit(result)

    def recast(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a result in the default dtype, as of `torch.zeros` or of integers divided."""
        return tensor.to(self.dtype)

    def as_asked(
        self, func: TorchFunction, args: Sequence[External], kwargs: Mapping[str, External]
    ) -> External:
        """A call on constants, in the dtype and on the device that the forward named."""
        if not tensors_in([*args, *kwargs.values()]) and kwargs.get("device") is None:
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
        if func is compat.VALIDATE:
            return self.run(torch.ones, [()], {"dtype": torch.bool})
        if func is torch.Tensor.__bool__ and sys._getframe(1).f_code is compat.IS_MASK_CAUSAL:
            return False
        kwargs, self._was_recast = kwargs or {}, False
        own_func, own_args, own_kwargs = self._translate(func, args, kwargs)
        result = (
            own_args[0] if func is torch.Tensor.cuda else self.run(own_func, own_args, own_kwargs)
        )

        given, own = [*args, *kwargs.values()], [*own_args, *own_kwargs.values()]
        if any(id(tensor) in self._varying for tensor in tensors_in(own)):
            # A call without a result, such as `out[:, 0] = h`, has written to its first argument.
            self._varying.update(map(id, tensors_in(own[:1] if result is None else [result])))
            return result
        is_moved = func is torch.Tensor.cuda or self.source.default_device.type != "cpu"
        is_altered = is_moved or self._was_recast or own_func is not func or _differ(given, own)
        if not (is_altered and tensors_in([result])):
            return result
        # The forward may keep a constant for good, as `functools.cache` does. So it is handed the
        # tensor that it asked for, and the sandbox swaps that for its own wherever it is used.
        return self._standing_for(result, self.as_asked(func, args, kwargs))

    def _translate(
        self, func: TorchFunction, args: Sequence[External], kwargs: Mapping[str, External]
    ) -> tuple[TorchFunction, list[External], dict[str, External]]:
        args = [self._swap(value) for value in args]
        kwargs = {name: self._swap(value) for name, value in kwargs.items()}
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        if func is torch.Tensor.to:
            args = ["cpu" if type(value) in (str, int) else value for value in args]
        elif _CASTS.get(func) in self.source.floats:
            func, args = torch.Tensor.to, [args[0], self.dtype]
        elif func is torch.nn.functional.rms_norm and kwargs.get("eps") is None:
            kwargs["eps"] = torch.finfo(self.source.dtype).eps  # Whatever it now runs in.
        return func, args, kwargs

    def _standing_for(self, result: External, asked: External) -> External:
        if asked is None:
            return result
        for own, given in zip(tensors_in([result]), tensors_in([asked]), strict=True):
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
        if func in _GRADIENTS:
            raise self.refusal("a backward pass", "Write the derivative out, or use an nnx.Module.")
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise self.refusal("torch.autocast", "Move it to where the module is called.")
        if compat.is_in_autograd_function():
            raise self.refusal(f"the autograd function {_running_function()}", _OWN_BACKWARD)

    def _swap(self, value: External) -> External:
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
                result, self._was_recast = self.recast(result), True
            self._known[id(result)] = result, result
        elif type(result) in (list, tuple):
            return type(result)(map(self._admit, result))
        elif isinstance(result, tuple):  # The named results of `max` and the like.
            self._admit(tuple(result))
        return result


def tensors_in(values: Sequence[object]) -> list[torch.Tensor]:
    """Among arguments or results, which may be in lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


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


def _may_be_skipped() -> bool:
    return caller_in(calling_frame()).may_be_skipped


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    """What two tensors share if they are the same numbers in memory."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage(), *layout


def _running_function() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code is not torch.autograd.Function.apply.__code__:
        frame = frame.f_back
    return getattr(frame.f_locals.get("cls"), "__name__", "of an extension")
