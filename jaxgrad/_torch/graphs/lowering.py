"""Rewrites ATen's operations as those of the table, none of which works in place.

`run_decompositions` would lose `no_grad` and take BatchNorm and dropout apart, and it traces the
whole model again. So torch's own decompositions are run here, one operation at a time.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxgrad._torch.graphs.decompositions import decompose
from jaxgrad._torch.graphs.memory import Memory, Value, View
from jaxgrad._torch.graphs.recurrent import NAMESPACE
from jaxgrad._torch.graphs.writing import Arguments, Overload, Unsupported, Writer, bind
from jaxgrad._types import External

aten = torch.ops.aten

_MAY_DO_NOTHING = ("to", "type_as", "contiguous", "dropout", "feature_dropout", "resolve_conj")
"""When these have nothing to do, they return their very input."""
_KNOWN_NAMESPACES = ("aten", NAMESPACE)
_PURE_NAMES = {"normal_": "normal_functional"}


class Lowering(TorchDispatchMode):
    """Tensors are fake: they have shapes, and share memory as the real ones would."""

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self.writer, self.memory = writer, Memory(writer)
        self.is_tracked = True
        """False under `no_grad`."""
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._decomposing: list[Overload] = []

    def __getitem__(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self._values:
            raise Unsupported("Its decomposition makes a tensor from Python's numbers.")
        return self._values[id(tensor)][1]

    def __setitem__(self, tensor: torch.Tensor, value: Value) -> None:
        self._values[id(tensor)] = tensor, value  # Held, so that no id is used twice.

    def __torch_dispatch__(
        self,
        func: Overload,
        types: External,
        args: Sequence[External] = (),
        kwargs: Mapping[str, External] | None = None,
    ) -> External:
        result = func(*args, **(kwargs or {}))
        if any(_tensors(result)):
            self.lower(func, args, kwargs or {}, result)
        return result

    def lower(
        self,
        op: Overload,
        args: Sequence[External],
        kwargs: Mapping[str, External],
        result: External,
    ) -> None:
        """Gives a value to each tensor of `result`, which is what `op` returns."""
        name = op.overloadpacket.__name__
        first = op._schema.arguments[0].alias_info if op._schema.arguments else None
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
            try:
                self._keep(
                    name if op.namespace in _KNOWN_NAMESPACES else str(op),
                    bind(op, args, kwargs),
                    result,
                )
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
            self[tensor] = Value(ref, tensor.shape)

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
        pure: torch._ops.OpOverloadPacket,
        args: Sequence[External],
        kwargs: Mapping[str, External],
        target: Value,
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
                parts = decompose(op, args, kwargs)
        finally:
            self._decomposing.pop()
        if parts is NotImplemented:
            return False
        inputs = [tensor for _, tensor in _tensors(args)]
        for (_, tensor), (_, part) in zip(_tensors(result), _tensors(parts), strict=True):
            value = self[part]
            is_view = any(_share_memory(tensor, each) for each in inputs)
            self[tensor] = value if is_view else Value(self.memory.read(value), tensor.shape)
        return True


def _tensors(result: External) -> Iterator[tuple[int | None, torch.Tensor]]:
    """Each tensor, with its place if there are several results."""
    if isinstance(result, torch.Tensor):
        yield None, result
    elif isinstance(result, list | tuple):
        yield from ((i, each) for i, each in enumerate(result) if isinstance(each, torch.Tensor))


def _share_memory(tensor: torch.Tensor, other: object) -> bool:
    return isinstance(other, torch.Tensor) and tensor.untyped_storage() is other.untyped_storage()
