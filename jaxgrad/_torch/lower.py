"""Rewrites ATen's operations as those of the table, none of which works in place.

An operation that the table lacks is taken apart by torch's own decomposition, and its parts are
rewritten in turn.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from jaxgrad._aten.ir import Argument, OpNode, Ref, Subgraph
from jaxgrad._aten.ops import OPERATIONS, check_node
from jaxgrad._aten.run import is_random, refs_in
from jaxgrad._base.types import External
from jaxgrad._torch import compat
from jaxgrad._torch.compat import Overload
from jaxgrad._torch.formulas import ROWS, Formula
from jaxgrad._torch.record import array_of, digest
from jaxgrad._torch.sandbox import tensors_in

# Writes a program's nodes, from ATen's operations and their arguments.

Arguments: TypeAlias = dict[str, External]

_IRRELEVANT = frozenset(
    "device layout pin_memory memory_format non_blocking implicit requires_grad cudnn_enabled "
    "cudnn_enable".split()
)


class Unsupported(Exception):
    """The table has no such operation, or not with such arguments."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bind(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> Arguments:
    """Every argument that affects values, by the name that a node gives it."""
    bound = {}
    for index, parameter in enumerate(compat.parameters_of(op)):
        default = kwargs.get(parameter.name, parameter.default_value)
        value = args[index] if index < len(args) else default
        if "ScalarType" in str(parameter.real_type) and isinstance(value, int):
            value = torch.int64  # The only default of its kind, which a schema gives as a number.
        if parameter.name not in _IRRELEVANT:
            bound["input" if parameter.name == "self" else parameter.name] = value
    return bound


class Draft(NamedTuple):
    """A program as plain tuples, with every node that was written. Its sizes may be formulas."""

    nodes: tuple[tuple[str, str, tuple[tuple[str, External], ...], str], ...]
    output: Ref
    updates: tuple[tuple[str, Ref], ...]


class Writer:
    """Writes the nodes for one size of batch."""

    def __init__(self, varying: set[str]) -> None:
        self.layer = ""
        self.attached: set[Ref] = set()
        """The values that a gradient may flow through."""
        self.varying = varying
        """The inputs, parameters and random nodes, whose values change from call to call."""
        self._nodes: dict[str, OpNode] = {}

    def add(self, op: str, **arguments: External) -> Ref:
        encoded = tuple((name, _encode(value)) for name, value in arguments.items())
        node = OpNode(f"%{len(self._nodes)}", op, encoded, self.layer)
        try:
            check_node(node)
        except ValueError as error:
            raise Unsupported(str(error)) from error
        self._nodes[node.name], ref = node, Ref(node.name)
        if op != "detach" and not self.attached.isdisjoint(_refs(node)):
            self.attached.add(ref)
        if is_random(Subgraph((node,), ref)):
            self.varying.add(node.name)
        return ref

    def detach(self, ref: Ref) -> Ref:
        return self.add("detach", input=ref) if ref in self.attached else ref

    def unknown(self) -> Ref:
        """Stands for the result of an operation that could not be written."""
        self.varying.add(name := f"?{len(self.varying)}")
        return Ref(name)

    def origins(self, refs: Iterable[Ref]) -> frozenset[str]:
        """The names of all that these values are computed from."""
        found, pending = set(), [ref.name for ref in refs]
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += (
                    [ref.name for ref in _refs(self._nodes[name])] if name in self._nodes else []
                )
        return frozenset(found)

    def draft(self, output: Ref, updates: Mapping[str, Ref]) -> Draft:
        nodes = tuple((n.name, n.op, n.arguments, n.layer) for n in self._nodes.values())
        return Draft(nodes, output, tuple(updates.items()))


def _encode(value: External) -> Argument:
    if isinstance(value, list | tuple):
        return tuple(map(_encode, value))
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if value is None or isinstance(value, Ref | bool | int | float | str):
        return value
    raise Unsupported(f"No operation takes a {type(value).__name__}.")


def finished(draft: Draft, batch: Ref, names: Mapping[str, str]) -> Subgraph:
    """The program, with nodes that compute its formulas, and without those that nothing needs.

    `batch` is an input, whose first axis is the size. `names` has the paths of the constants.
    """
    nodes: list[OpNode] = []
    known: dict[Ref | Formula, Ref] = {Ref(old): Ref(new) for old, new in names.items()}

    def add(op: str, arguments: Iterable[tuple[str, External]], layer: str) -> Ref:
        written = tuple((name, write(value, layer)) for name, value in arguments)
        nodes.append(OpNode(f"%{len(nodes)}", op, written, layer))
        return Ref(nodes[-1].name)

    def write(value: External, layer: str) -> External:
        if isinstance(value, tuple):
            return tuple(write(each, layer) for each in value)
        if isinstance(value, Formula) and value not in known:
            if value == ROWS:
                known[value] = add("sym_size", [("input", batch), ("dim", 0)], layer)
            else:
                operands = zip(("input", "other"), value.operands, strict=False)
                known[value] = add(f"size_{value.op}", operands, layer)
        return known.get(value, value) if isinstance(value, Ref | Formula) else value

    for name, op, arguments, layer in draft.nodes:
        known[Ref(name)] = add(op, arguments, layer)
    output, updates = write((draft.output, draft.updates), "")

    needed, kept = {output, *(ref for _, ref in updates)}, []
    for node in reversed(nodes):
        if Ref(node.name) in needed or is_draw(node) or updates_statistics(node):
            kept.append(node)
            needed.update(_refs(node))
    return Subgraph(tuple(reversed(kept)), output, updates)


def refs_of(program: Subgraph) -> set[Ref]:
    """All that it reads."""
    ends = program.output, *(ref for _, ref in program.updates)
    return {*ends, *(ref for node in program.nodes for ref in _refs(node))}


def _refs(node: OpNode) -> Iterable[Ref]:
    return (ref for _, value in node.arguments for ref in refs_in(value))


def is_draw(node: OpNode) -> bool:
    """Whether it is a random array, rather than dropout."""
    return OPERATIONS[node.op].key_name == "rng"


def statistics_of(node: OpNode) -> list[Ref]:
    given = dict(node.arguments)
    return list(refs_in((given.get("running_mean"), given.get("running_var"))))


def updates_statistics(node: OpNode) -> bool:
    given = dict(node.arguments)
    return bool(statistics_of(node) and (given.get("training") or given.get("use_input_stats")))


# Turns writes into tensors, also through their views, into new values.
#
# A write to a view is carried up to the tensor that owns the memory. Every other view of that
# tensor is then stale, and is taken again when it is next read.

_KEEP_ORDER = ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "dropout")
_SCATTERED = ("select", "slice", "diagonal")


class View(NamedTuple):
    parent: "LiveTensor"
    op: str
    arguments: Arguments
    """All but the parent."""
    place: int | None
    """Among several results."""
    is_tracked: bool
    """Whether a gradient goes on to the parent."""


class LiveTensor:
    """A tensor of the forward, and the node that holds its contents at present."""

    def __init__(self, ref: Ref, shape: torch.Size, view: View | None = None) -> None:
        self.ref, self.shape, self.view = ref, shape, view
        self.owner: LiveTensor = view.parent.owner if view else self
        self.writes: int = self.owner.writes if view else 0
        """How many writes to the owner `ref` reflects."""


class Memory:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def view(self, view: View, shape: torch.Size) -> LiveTensor:
        return LiveTensor(self._take(view, self.read(view.parent)), shape, view)

    def read(self, value: LiveTensor) -> Ref:
        if value.view and value.writes != value.owner.writes:
            value.ref = self._take(value.view, self.read(value.view.parent))
            value.writes = value.owner.writes
        return value.ref

    def write(self, value: LiveTensor, new: Ref, *, is_tracked: bool) -> None:
        if not is_tracked:
            new = self._with_history(new, self.read(value))
        if value.view is None:
            value.ref, value.writes = new, value.writes + 1
            return
        self.write(value.view.parent, self._put(value.view, new), is_tracked=value.view.is_tracked)
        value.ref, value.writes = new, value.owner.writes

    def _with_history(self, new: Ref, old: Ref) -> Ref:
        """A write that autograd does not see leaves the gradient flowing to the old contents."""
        add, detach = self._writer.add, self._writer.detach
        if old not in self._writer.attached:
            return detach(new)
        return add("add", input=detach(new), other=add("sub", input=old, other=detach(old)))

    def _take(self, view: View, parent: Ref) -> Ref:
        parent = parent if view.is_tracked else self._writer.detach(parent)
        if view.op in ("alias", "detach"):
            return parent
        taken = self._writer.add(view.op, input=parent, **view.arguments)
        if view.place is None:
            return taken
        return self._writer.add("getitem", input=taken, index=view.place)

    def _put(self, view: View, new: Ref) -> Ref:
        """The parent's contents, with `new` in the place of the view."""
        add, shape = self._writer.add, tuple(view.parent.shape)
        if view.op in _KEEP_ORDER:
            return add("view", input=new, size=shape)
        old = self.read(view.parent)
        if view.op in _SCATTERED:
            return add(f"{view.op}_scatter", input=old, src=new, **view.arguments)
        # The same view of each element's position says where the elements of any view lie.
        positions = add("view", input=add("arange", end=math.prod(shape)), size=shape)
        flat = add("view", input=old, size=(-1,))
        flat = add("index_put", input=flat, indices=(self._take(view, positions),), values=new)
        return add("view", input=flat, size=shape)


# Rewrites ATen's operations as those of the table, none of which works in place.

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
