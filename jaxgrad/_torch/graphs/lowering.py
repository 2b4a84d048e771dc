"""Rewrites ATen's operations as those of the table, none of which works in place.

An operation that the table lacks is taken apart by torch's own decomposition, and its parts are
rewritten in turn.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from jaxgrad._models.program import Ref
from jaxgrad._torch import compat
from jaxgrad._torch.compat import Overload
from jaxgrad._torch.graphs.memory import LiveTensor, Memory, View
from jaxgrad._torch.graphs.recording import array_of, digest
from jaxgrad._torch.graphs.sandbox import tensors_in
from jaxgrad._torch.graphs.writing import Arguments, Unsupported, Writer, bind
from jaxgrad._types import External

aten = torch.ops.aten

_MAY_DO_NOTHING = ("to", "type_as", "contiguous", "feature_dropout", "resolve_conj")
"""When these have nothing to do, they return their very input."""
_PURE_NAMES = {"normal_": "normal_functional"}
FROM_THE_START = -(2**61)
"""As the start of a slice it means 0, but torch never takes such a slice for one it can skip."""


class DependsOnData(Exception):
    """Python, or a shape, needs the values of a tensor that varies."""

    def __init__(self, name: str, origins: frozenset[str]) -> None:
        super().__init__(repr(name))
        self.origins = origins


class Lowering(compat.DispatchMode):
    """Each operation really runs, which shows its shapes and what shares memory."""

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self.writer, self.memory = writer, Memory(writer)
        self.is_tracked = True
        """False under `no_grad`."""
        self.count: Ref | None = None
        """The batches seen by the next BatchNorm, if it keeps a plain mean of them all."""
        self.latest = ""
        """The name of the operation that the forward itself called last."""
        self.arrays: dict[str, np.ndarray] = {}
        """The constants, by their digests, which is what nodes call them."""
        self.settled: set[str] = set()
        """The buffers and constants whose values were read."""
        self._values: dict[int, tuple[torch.Tensor, LiveTensor]] = {}
        self._decomposing: list[Overload] = []

    def __getitem__(self, tensor: torch.Tensor) -> LiveTensor:
        if id(tensor) not in self._values:
            raise Unsupported("Its decomposition makes a tensor from Python's numbers.")
        return self._values[id(tensor)][1]

    def __setitem__(self, tensor: torch.Tensor, value: LiveTensor) -> None:
        self._values[id(tensor)] = tensor, value  # Held, so that no id is used twice.

    def add_constant(self, tensor: torch.Tensor) -> None:
        array = array_of(tensor)
        self.arrays[key := digest(array)] = array
        self[tensor] = LiveTensor(Ref(key), tensor.shape)

    def settle(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        """Lets the operation `name` read these tensors, unless their values vary."""
        origins = self.writer.origins([self.memory.read(self[each]) for each in tensors])
        if varying := origins & self.writer.varying:
            raise DependsOnData(name, varying)
        self.settled |= origins

    def dispatch(self, op: Overload, args: Sequence[External], kwargs: External) -> External:
        name = op.overloadpacket.__name__
        if not self._decomposing:
            self.latest = name
        if name == "lift_fresh":  # `torch.tensor` has made this from Python's numbers.
            self.add_constant(args[0])
            op = aten.lift_fresh_copy.default
        elif name == "slice" and args[2:3] == (FROM_THE_START,):
            args = *args[:2], 0, *args[3:]
        elif name == "index":
            args = args[0], [each for index in args[1] for each in self._without_mask(index)]
        result = op(*args, **kwargs)
        if name in compat.VALUE_READS or _has_shape_from_values(op, args):
            self.settle(name, tensors_in(args))
            for _, tensor in _tensors(result):
                self.add_constant(tensor)
        elif any(_tensors(result)):
            self.lower(op, args, kwargs, result)
        return result

    def _without_mask(self, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        """A mask that never changes stands for the places at which it is true."""
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        self.settle("index", [index])
        places = [each.clone() for each in index.nonzero(as_tuple=True)]
        for each in places:
            self.add_constant(each)
        return [*places]

    def lower(
        self,
        op: Overload,
        args: Sequence[External],
        kwargs: Mapping[str, External],
        result: External,
    ) -> None:
        """Gives a value to each tensor of `result`, which is what `op` returns."""
        name = op.overloadpacket.__name__
        first = next((each.alias_info for each in compat.parameters_of(op)), None)
        if first is not None and first.is_write:
            self._in_place(op, args, kwargs, result)
        elif isinstance(out := kwargs.get("out"), torch.Tensor):
            others = {key: value for key, value in kwargs.items() if key != "out"}
            self._write(op.overloadpacket, args, others, self[out], result)
        elif name in _MAY_DO_NOTHING and _share_memory(result, args[0]):
            self[result] = self[args[0]]
        elif name == "squeeze":  # By its shape, so that a batch of one keeps its axis.
            self._keep("view", {"input": args[0], "size": tuple(result.shape)}, result)
        else:
            arguments = bind(op, args, kwargs)
            if name == "batch_norm" and self.count and arguments["training"]:
                arguments["momentum"] = self.writer.add("reciprocal", input=self.count)
            self.count = None
            try:
                self._keep(name if op.namespace == "aten" else str(op), arguments, result)
            except Unsupported:
                if not self._decompose(op, args, kwargs, result):
                    raise

    def _keep(self, name: str, arguments: Arguments, result: External) -> None:
        parent: External = arguments.get("input")
        refs = {key: self._read(value) for key, value in arguments.items()}
        others = {key: value for key, value in refs.items() if key != "input"}
        whole = None
        for index, tensor in _tensors(result):
            if _share_memory(tensor, parent):
                is_tracked = self.is_tracked and name != "detach"
                view = View(self[parent], name, others, index, is_tracked)
                self[tensor] = self.memory.view(view, tensor.shape)
                continue
            ref = whole = whole or self.writer.add(name, **refs)
            if index is not None:
                ref = self.writer.add("getitem", input=whole, index=index)
            self[tensor] = LiveTensor(ref, tensor.shape)

    def _read(self, value: External) -> External:
        if isinstance(value, list | tuple):
            return tuple(map(self._read, value))
        if not isinstance(value, torch.Tensor):
            return value
        ref = self.memory.read(self[value])
        return ref if self.is_tracked else self.writer.detach(ref)

    def _in_place(
        self,
        op: Overload,
        args: Sequence[External],
        kwargs: Mapping[str, External],
        result: External,
    ) -> None:
        name = op.overloadpacket.__name__
        pure_name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
        pure = getattr(aten, _PURE_NAMES.get(name, pure_name), None)
        if pure is None or pure is op.overloadpacket:
            raise Unsupported(f"There is no operation called {name!r}.")
        if name == "bernoulli_" and len(args) == 1:
            args = [*args, 0.5]
        target = self[args[0]]
        if torch.Tag.inplace_view in op.tags:  # It changes the shape, and no contents.
            before = torch.empty(target.shape, dtype=result.dtype)
            self[before] = target
            with self:
                self[result] = self[pure(before, *args[1:], **kwargs)]
        else:
            self._write(pure, args, kwargs, target, result)

    def _write(
        self,
        pure: compat.Packet,
        args: Sequence[External],
        kwargs: Mapping[str, External],
        target: LiveTensor,
        result: torch.Tensor,
    ) -> None:
        with self:
            new = pure(*args, **kwargs).to(result.dtype)
        self.memory.write(target, self.memory.read(self[new]), is_tracked=self.is_tracked)
        self[result] = target

    def _decompose(
        self,
        op: Overload,
        args: Sequence[External],
        kwargs: Mapping[str, External],
        result: External,
    ) -> bool:
        if op in self._decomposing:
            return False
        self._decomposing.append(op)
        try:
            with self:
                parts = _in_parts(op, args, kwargs)
        finally:
            self._decomposing.pop()
        if parts is NotImplemented:
            return False
        inputs = [tensor for _, tensor in _tensors(args)]
        for (_, tensor), (_, part) in zip(_tensors(result), _tensors(parts), strict=True):
            value = self[part]
            is_view = any(_share_memory(tensor, each) for each in inputs)
            self[tensor] = value if is_view else LiveTensor(self.memory.read(value), tensor.shape)
        return True


def _in_parts(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> External:
    if op is aten.empty_like.default:  # torch's own rule leads to strides, which a graph has not.
        return torch.full_like(args[0], 0, dtype=kwargs.get("dtype"))
    if op.overloadpacket is aten.eye:  # torch's own counts in the least dtype that this size needs.
        rows, columns = (torch.arange(size) for size in (args[0], args[-1]))
        return (rows.unsqueeze(-1) == columns).to(kwargs.get("dtype") or torch.get_default_dtype())
    return compat.in_parts(op, args, kwargs)


def _has_shape_from_values(op: Overload, args: Sequence[External]) -> bool:
    if op is aten.one_hot.default:
        return len(args) < 2 or args[1] < 0
    return torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor


def _tensors(result: External) -> Iterator[tuple[int | None, torch.Tensor]]:
    """Each tensor, with its place if there are several results."""
    if isinstance(result, torch.Tensor):
        yield None, result
    elif isinstance(result, list | tuple):
        yield from ((i, each) for i, each in enumerate(result) if isinstance(each, torch.Tensor))


def _share_memory(tensor: torch.Tensor, other: object) -> bool:
    return isinstance(other, torch.Tensor) and tensor.untyped_storage() is other.untyped_storage()
