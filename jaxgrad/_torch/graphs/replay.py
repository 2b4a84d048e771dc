"""Plays a recording back under `Lowering`, which gives the nodes of a graph for that batch size."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from jaxgrad._models.program import Ref
from jaxgrad._torch import compat
from jaxgrad._torch.draws import PrivateDraws
from jaxgrad._torch.errors import Refusal, refusal, state_refusal
from jaxgrad._torch.graphs import batches
from jaxgrad._torch.graphs.formulas import Formula, formulas_in
from jaxgrad._torch.graphs.lowering import FROM_THE_START, DependsOnData, Lowering
from jaxgrad._torch.graphs.memory import LiveTensor
from jaxgrad._torch.graphs.recording import (
    LITERALS,
    VALUE_READS,
    Call,
    Nest,
    Placeholder,
    Recording,
    Script,
    decode,
)
from jaxgrad._torch.graphs.sandbox import QUESTIONS, TorchFunction, tensors_in
from jaxgrad._torch.graphs.source import UserModule, copy_of
from jaxgrad._torch.graphs.writing import Draft, Unsupported, Writer
from jaxgrad._types import External

WITHOUT_VALUES = (
    "A graph runs the same operations, on the same shapes, for all data. Use torch.where or a "
    "mask, and keep numbers in tensors."
)
_OTHER_OPERATIONS = "Write it with other operations, or write the model as an nnx.Module."


class Request(NamedTuple):
    """One mode of a module, to be read."""

    source: UserModule
    training: bool
    trained: Collection[str]
    """The parameters that get a gradient in some mode."""


class Branch(NamedTuple):
    """A question that the forward asks of values which vary."""

    number: int
    """Among all its `QUESTIONS`."""
    place: int
    """Among the calls."""
    origins: frozenset[str]
    """The inputs, parameters and random nodes that the answer comes from."""


class Replayed(NamedTuple):
    draft: Draft
    arrays: dict[str, np.ndarray]
    """The constants, by their digests."""
    settled: frozenset[str]
    """The buffers whose values were read, so that the graph holds only while they stay."""
    branches: list[Branch]
    failures: dict[Ref, Refusal]
    """What could not be written. That matters only if the graph needs it."""


def replay(request: Request, recording: Recording, general: Script | None = None) -> Replayed:
    """`general` is the script for any size of batch, which shows the numbers that vary."""
    return _Player(request, recording).play(general or recording.script)


class _Player:
    def __init__(self, request: Request, recording: Recording) -> None:
        self._source, self._recording = request.source, recording
        source, inputs = request.source, batches.named(recording.batch)
        self._writer = Writer(varying={*inputs, *source.parameters})
        self._writer.attached.update(map(Ref, [*inputs, *request.trained]))
        self._lowering = Lowering(self._writer)
        self._branches: list[Branch] = []
        self._failures: dict[Ref, Refusal] = {}
        self._questions = 0

        self._tensors: dict[Placeholder, torch.Tensor] = {}
        self._own: dict[str, LiveTensor] = {}
        for number, (name, given) in enumerate((source.tensors | inputs).items()):
            self._tensors[Placeholder(number)] = tensor = copy_of(given, source.dtype)
            ref = Ref(name)
            if name in request.trained and name not in recording.reached:
                ref = self._writer.detach(ref)
            self._lowering[tensor] = self._own[name] = LiveTensor(ref, tensor.shape)

    def play(self, general: Script) -> Replayed:
        script, lowering = self._recording.script, self._lowering
        with compat.below_autograd(), PrivateDraws():
            for place, (call, in_general) in enumerate(
                zip(script.calls, general.calls, strict=True)
            ):
                self._writer.layer, lowering.is_tracked = call.layer, call.is_tracked
                try:
                    self._play(place, call, in_general)
                except DependsOnData as error:
                    where = self._source.describe(call.layer)
                    what = f"{error}, whose result or its shape depends on the data, in {where}"
                    raise refusal(what, WITHOUT_VALUES) from None

        own = {path: self._own[path] for path in self._source.tensors}
        updates = {path: lowering.memory.read(value) for path, value in own.items() if value.writes}
        for number, (path, slot) in enumerate(zip(own, script.state, strict=True)):
            if slot != Placeholder(number):  # The forward has assigned another tensor.
                if self._tensor_in(slot).shape != own[path].shape:
                    raise state_refusal(f"{path!r}, to which forward gives another shape")
                updates[path] = self._ref_of(self._tensors[slot])
        assert script.output is not None
        draft = self._writer.draft(self._ref_of(self._tensor_in(script.output)), updates)
        settled = frozenset(lowering.settled & own.keys())
        return Replayed(draft, lowering.arrays, settled, self._branches, self._failures)

    def _play(self, place: int, call: Call, in_general: Call) -> None:
        func: External = call.function.value
        tensor_in = functools.partial(self._tensor_in, is_fresh="lift_fresh" in call.function.text)
        args = [decode(each, tensor_in) for each in call.args]
        kwargs = {name: decode(each, tensor_in) for name, each in call.kwargs}
        if type(call.result) is bool and func in QUESTIONS:
            self._ask(place, tensors_in(args))
        elif call.name in VALUE_READS and not isinstance(call.result, Placeholder):
            self._lowering.settle(call.name, tensors_in(args))
        elif any(_slots_in(call.result)) or _writes_in_place(call):
            self._lowering.settle(call.name, _read_as_numbers(call, args))
            self._lower(call, *self._as_lowered(func, args, kwargs, in_general))

    def _tensor_in(self, slot: Placeholder, *, is_fresh: bool = False) -> torch.Tensor:
        """One that no call has made is a constant. `Lowering` copies a fresh one by itself."""
        if slot not in self._tensors:
            key = dict(self._recording.script.constants)[slot]
            self._tensors[slot] = constant = torch.from_numpy(self._recording.arrays[key].copy())
            if not is_fresh:
                self._lowering.add_constant(constant)
                with self._lowering:  # Dropout's keys count nodes, and saved runs have this one.
                    self._tensors[slot] = constant.to(constant.dtype, copy=True)
        return self._tensors[slot]

    def _ask(self, place: int, tensors: Sequence[torch.Tensor]) -> None:
        try:
            self._lowering.settle("bool", tensors)
        except DependsOnData as error:
            self._branches.append(Branch(self._questions, place, error.origins))
        self._questions += 1

    def _as_lowered(
        self, func: TorchFunction, args: list[External], kwargs: dict[str, External], general: Call
    ) -> tuple[TorchFunction, list[External], dict[str, External]]:
        """The call in a form in which torch shows all of it, whatever the size of the batch."""
        if general.name == "data":  # The check runs the real thing, and sees where it differs.
            return torch.Tensor.detach, args, kwargs
        if general.name == "item":  # `Sandbox.run` has left it a tensor.
            return lambda tensor: tensor.detach().reshape(()), args, kwargs
        if general.name == "set_data":
            self._lowering.is_tracked = False
            return torch.Tensor.copy_, args, kwargs
        if func is torch.tensor and isinstance(general.args[0], Formula):
            dtype = kwargs.get("dtype") or torch.tensor(args[0]).dtype
            return torch.scalar_tensor, args[:1], {"dtype": dtype}
        if general.name in ("__getitem__", "__setitem__") and type(args[1]) is tuple:
            index = list(args[1])
            for place, *_ in varying_slices(general):
                if not index[place].start:  # torch would skip one that takes in this whole batch.
                    index[place] = slice(FROM_THE_START, index[place].stop, index[place].step)
            args[1] = tuple(index)
        elif general.name == "batch_norm" and general.layer in self._recording.script.cumulative:
            count = self._own.get(f"{general.layer}.num_batches_tracked".lstrip("."))
            self._lowering.count = count.ref if count else None
        return func, args, kwargs

    def _lower(
        self, call: Call, func: TorchFunction, args: list[External], kwargs: dict[str, External]
    ) -> None:
        try:
            with self._lowering:
                result = func(*args, **kwargs)
                self._fill(call.result, result)
        except (Unsupported, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            what = (
                f"the operation {self._lowering.latest!r}, in {self._source.describe(call.layer)}"
            )
            failure = refusal(what, f"{reason} {_OTHER_OPERATIONS}")
            if _writes_in_place(call) or isinstance(error, RuntimeError):
                raise failure from error
            ref = self._writer.unknown()
            self._failures[ref] = failure
            self._fill(call.result, func(*args, **kwargs))
            for slot in _slots_in(call.result):
                self._lowering[self._tensors[slot]] = LiveTensor(ref, self._tensors[slot].shape)

    def _fill(self, slots: External, result: External) -> None:
        if isinstance(slots, Placeholder):
            is_real = result.dtype in self._source.floats and result.dtype != self._source.dtype
            self._tensors[slots] = result.to(self._source.dtype) if is_real else result
        elif isinstance(slots, Nest):
            for each, item in zip(slots.items, result, strict=True):
                self._fill(each, item)

    def _ref_of(self, tensor: torch.Tensor) -> Ref:
        return self._lowering.memory.read(self._lowering[tensor])


def varying_slices(general: Call) -> Iterator[tuple[int, Formula | int, Sequence[External]]]:
    """Each slice of an index that varies, or whose axis does: its place, size and bounds."""
    index = general.args[1]
    items = index.items if isinstance(index, Nest) and index.kind is tuple else (index,)
    axes = [_axes_taken(item) for item in items]
    axis = 0
    for place, item in enumerate(items):
        if isinstance(item, Nest) and item.kind is slice and axis < len(general.shape):
            if any(formulas_in((general.shape[axis], item))):
                yield place, general.shape[axis], item.items
        axis += len(general.shape) - sum(axes) if item is ... else axes[place]


def _axes_taken(item: External) -> int:
    if isinstance(item, Placeholder):
        return item.axes_taken
    return 0 if item is None or item is ... or type(item) is bool else 1


def _read_as_numbers(call: Call, args: Sequence[External]) -> list[torch.Tensor]:
    """torch makes one tensor of a list of tensors by reading each, out of any mode's sight."""
    if call.function.value in LITERALS:
        return tensors_in([each for each in args if not isinstance(each, torch.Tensor)])
    if call.name in ("__getitem__", "__setitem__") and type(args[1]) is tuple:
        return tensors_in([each for each in args[1] if type(each) is list])
    return []


def _writes_in_place(call: Call) -> bool:
    is_marked = call.name.endswith("_") and not call.name.endswith("__")
    return is_marked or call.name in ("__setitem__", "set_data")


def _slots_in(value: External) -> Iterator[Placeholder]:
    if isinstance(value, Placeholder):
        yield value
    elif isinstance(value, Nest):
        for item in value.items:
            yield from _slots_in(item)
