"""Turns a recording into the nodes of a graph, for one size of batch.

Four parts do it, each of which calls the next:

- `_Player` makes the recorded calls again.
- `_Lowering` sees the ATen operations that they come to, and rewrites them as those of the table.
  One that the table lacks is taken apart by torch's own decomposition.
- `_Memory` turns writes into new values, since no node works in place.
- `_Writer` collects the nodes.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from jaxgrad._aten.exact import exact_nodes
from jaxgrad._aten.ir import DERIVATIVE, Argument, OpNode, Ref, Subgraph, instances_in
from jaxgrad._aten.ops import check_node
from jaxgrad._aten.run import is_draw, needs_key, updates_statistics
from jaxgrad._base.types import External
from jaxgrad._models.outputs import Bundle
from jaxgrad._torch import batches, compat
from jaxgrad._torch.compat import Overload
from jaxgrad._torch.errors import Refusal, refusal, state_refusal, torch_version
from jaxgrad._torch.modules import UserModule, copy_of
from jaxgrad._torch.record import (
    LITERALS,
    VALUE_READS,
    Call,
    Nest,
    Placeholder,
    Recording,
    Script,
    decode,
    keep_array,
)
from jaxgrad._torch.sandbox import QUESTIONS, PrivateDraws, TorchFunction, tensors_in

aten = torch.ops.aten

_Arguments: TypeAlias = dict[str, External]

WITHOUT_VALUES = (
    "A graph runs the same operations, on the same shapes, for all data. Use torch.where, as in "
    "torch.where(mask, x, 0).sum() / mask.sum() for x[mask].mean(), and keep numbers in tensors."
)
_OTHER_OPERATIONS = "Write it with other operations, or write the model as an nnx.Module."
_MAY_DO_NOTHING = ("to", "type_as", "contiguous", "feature_dropout", "resolve_conj")
"""When these have nothing to do, they return their very input."""
_PURE_NAMES = {"normal_": "normal_functional"}
_FROM_THE_START = -(2**61)
"""As the start of a slice it means 0, but torch never takes such a slice for one it can skip."""
_KEEP_ORDER = ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "dropout")
"""Views that hold all of their parent, in its order. Dropout is one when it is off."""
_SCATTERED = ("select", "slice", "diagonal")
"""Views that the table has an inverse for."""
_RANGES = ("arange", "linspace", "logspace")
_LONGEST_LISTED = 10_000
"""As many numbers as a node of a file may hold."""
_IRRELEVANT = frozenset(
    "device layout pin_memory memory_format non_blocking implicit requires_grad cudnn_enabled "
    "cudnn_enable".split()
)


@dataclasses.dataclass(frozen=True)
class Formula:
    """One of the table's operations on sizes, without its prefix. "rows" is the size itself."""

    op: str
    operands: tuple["Formula | float", ...] = ()


BATCH_SIZE = Formula("rows")


class Draft(NamedTuple):
    """A program as plain tuples, with every node that was written. Its sizes may be formulas."""

    nodes: tuple[tuple[str, str, tuple[tuple[str, External], ...], str], ...]
    output: Ref | tuple[Ref, ...]
    updates: tuple[tuple[str, Ref], ...]


class Request(NamedTuple):
    """One mode of a module, to be read."""

    source: UserModule
    training: bool
    trained: Collection[str]
    """The parameters that get a gradient in some mode."""

    @property
    def form(self) -> Bundle | None:
        chosen = self.source.chosen.get(self.training)
        return None if chosen is None else chosen.form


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
            if value == BATCH_SIZE:
                known[value] = add("sym_size", [("input", batch), ("dim", 0)], layer)
            else:
                operands = zip(("input", "other"), value.operands, strict=False)
                known[value] = add(f"size_{value.op}", operands, layer)
        return known.get(value, value) if isinstance(value, Ref | Formula) else value

    # Nodes are numbered anew, since those for a formula go in before its first use.
    exact = exact_nodes([OpNode(*each) for each in draft.nodes])
    for name, op, arguments, layer in draft.nodes:
        if op == "listed" and name not in exact:  # Its last bits decide nothing.
            known[Ref(name)] = write(dict(arguments)["input"], layer)
        else:
            known[Ref(name)] = add(op, arguments, layer)
    output, updates = write((draft.output, draft.updates), "")

    # A draw stays though nothing reads it, since the check pairs them with torch's one by one. A
    # norm stays for its statistics.
    needed, kept = set(instances_in(Ref, output, updates)), []
    for node in reversed(nodes):
        if Ref(node.name) in needed or is_draw(node) or updates_statistics(node):
            kept.append(node)
            needed.update(node.refs)
    return Subgraph(tuple(reversed(kept)), output, updates)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Unsupported(Exception):
    """The table has no such operation, or not with such arguments."""


class _DependsOnData(Exception):
    """Python, or a shape, needs the values of a tensor that varies."""

    def __init__(self, name: str, origins: frozenset[str]) -> None:
        super().__init__(repr(name))
        self.origins = origins


class _Player:
    def __init__(self, request: Request, recording: Recording) -> None:
        self._source, self._recording = request.source, recording
        self._form = request.form
        source, inputs = request.source, batches.named(recording.batch)
        self._writer = _Writer(varying={*inputs, *source.parameters})
        self._writer.attached.update(map(Ref, [*inputs, *request.trained]))
        self._lowering = _Lowering(self._writer)
        self._branches: list[Branch] = []
        self._failures: dict[Ref, Refusal] = {}
        self._questions = 0
        derivatives = [c for c in recording.script.calls if c.function.value is torch.autograd.grad]
        self._variables = set(instances_in(Placeholder, [call.args[1] for call in derivatives]))
        """The tensors that will be differentiated by, until they are first read."""

        self._tensors: dict[Placeholder, torch.Tensor] = {}
        self._own: dict[str, _LiveTensor] = {}
        for number, (name, given) in enumerate((source.tensors | inputs).items()):
            self._tensors[Placeholder(number)] = tensor = copy_of(given, source.dtype)
            ref = Ref(name)
            # It gets a gradient in the other mode alone.
            if name in request.trained and name not in recording.reached:
                ref = self._writer.detach(ref)
            self._lowering[tensor] = self._own[name] = _LiveTensor(ref, tensor.shape)

    def play(self, general: Script) -> Replayed:
        script, lowering = self._recording.script, self._lowering
        calls = zip(script.calls, general.calls, strict=True)
        # Random operations really run here, and must not move the user's generator.
        with compat.below_autograd(), PrivateDraws():
            for place, (call, in_general) in enumerate(calls):
                self._writer.layer, lowering.is_tracked = call.layer, call.is_tracked
                try:
                    self._play(place, call, in_general)
                except _DependsOnData as error:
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
        refs = tuple(self._ref_of(self._tensor_in(each)) for each in script.outputs)
        draft = self._writer.draft(refs if self._form else refs[0], updates)
        settled = frozenset(lowering.settled & own.keys())
        return Replayed(draft, lowering.arrays, settled, self._branches, self._failures)

    def _play(self, place: int, call: Call, in_general: Call) -> None:
        func: External = call.function.value
        tensor_in = functools.partial(self._tensor_in, is_fresh="lift_fresh" in call.function.text)
        args = [decode(each, tensor_in) for each in call.args]
        kwargs = {name: decode(each, tensor_in) for name, each in call.kwargs}
        # A call that gives no tensor and writes to none, such as `x.shape`, leaves no node.
        if type(call.result) is bool and func in QUESTIONS:
            self._ask(place, tensors_in(args))
        elif call.name in VALUE_READS and not isinstance(call.result, Placeholder):
            self._lowering.settle(call.name, tensors_in(args))
        elif func is torch.autograd.grad:
            self._differentiate(call, *args, **kwargs)
        elif instances_in(Placeholder, call.result) or _writes_in_place(call):
            self._lowering.settle(call.name, _read_as_numbers(call, args))
            self._lower(call, *self._as_lowered(func, args, kwargs, in_general))
            if call.name in _RANGES and not instances_in(Formula, in_general):
                self._list_range(call, func, args, kwargs)

    def _differentiate(
        self,
        call: Call,
        outputs: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        *,
        grad_outputs: External,
        create_graph: bool,
        is_grads_batched: bool,
        **_: object,
    ) -> None:
        """Autograd is off here, and its operations are not the table's. So JAX will do the work."""
        if is_grads_batched:
            raise refusal("is_grads_batched=True", "Call torch.autograd.grad once for each.")
        if not isinstance(grad_outputs, list | tuple):
            grad_outputs = [grad_outputs] * len(outputs)
        given = {
            "outputs": list(map(self._ref_of, outputs)),
            "grad_outputs": [None if each is None else self._ref_of(each) for each in grad_outputs],
        }
        for input, slot in zip(inputs, call.result.items, strict=True):
            if slot is not None:
                ref = self._writer.add(DERIVATIVE, input=self._ref_of(input), **given)
                ref = ref if create_graph else self._writer.detach(ref)
                self._tensors[slot] = tensor = torch.ones_like(input)
                self._lowering[tensor] = _LiveTensor(ref, tensor.shape)

    def _list_range(
        self, call: Call, func: TorchFunction, args: list[External], kwargs: dict[str, External]
    ) -> None:
        """Keeps torch's own numbers, so that a value on the edge of a bin falls on torch's side."""
        if tensors_in(*args, *kwargs.values()):  # Its ends may vary.
            return
        numbers = func(*args, **kwargs)
        if not numbers.is_floating_point() or len(numbers) > _LONGEST_LISTED:
            return
        if call.name != "arange" or numbers.frac().any():  # Whole numbers are exact anyway.
            (slot,) = instances_in(Placeholder, call.result)
            tensor, widens = self._tensors[slot], kwargs.get("dtype") == torch.float32
            given = {"input": self._ref_of(tensor), "numbers": numbers.tolist(), "widens": widens}
            self._lowering[tensor] = _LiveTensor(self._writer.add("listed", **given), tensor.shape)

    def _tensor_in(self, slot: Placeholder, *, is_fresh: bool = False) -> torch.Tensor:
        """One that no call has made is a constant. `_Lowering` copies a fresh one by itself."""
        if slot not in self._tensors:
            key = dict(self._recording.script.constants)[slot]
            self._tensors[slot] = constant = torch.from_numpy(self._recording.arrays[key].copy())
            if not is_fresh:
                self._lowering.add_constant(constant)
                with self._lowering:  # Dropout's keys count nodes, and saved runs have this one.
                    self._tensors[slot] = constant.to(constant.dtype, copy=True)
        tensor = self._tensors[slot]
        if slot in self._variables:
            # A node of its own tells its uses from those of an alias, as after `x.detach()`.
            self._variables.remove(slot)
            self._lowering[tensor].ref = ref = self._writer.add("clone", input=self._ref_of(tensor))
            self._writer.attached.add(ref)
        return tensor

    def _ask(self, place: int, tensors: Sequence[torch.Tensor]) -> None:
        try:
            self._lowering.settle("bool", tensors)
        except _DependsOnData as error:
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
        if func is torch.nn.functional.gaussian_nll_loss:
            return self._lowering.gaussian_nll_loss, args, kwargs
        if func is torch.nn.functional.cross_entropy and _is_smoothed_mean(args, kwargs):
            return _smoothed_cross_entropy, args, kwargs
        if general.name == "set_data":
            # `x.data = y` is a write that autograd does not see.
            self._lowering.is_tracked = False
            return torch.Tensor.copy_, args, kwargs
        if func is torch.tensor and isinstance(general.args[0], Formula):
            # `torch.tensor(len(x))` would be a constant, where this takes the size as an argument.
            dtype = kwargs.get("dtype") or torch.tensor(args[0]).dtype
            return torch.scalar_tensor, args[:1], {"dtype": dtype}
        if general.name in ("__getitem__", "__setitem__") and type(args[1]) is tuple:
            index = list(args[1])
            for place, *_ in varying_slices(general):
                if not index[place].start:  # torch would skip one that takes in this whole batch.
                    index[place] = slice(_FROM_THE_START, index[place].stop, index[place].step)
            args[1] = tuple(index)
        elif general.name == "batch_norm" and general.layer in self._recording.script.cumulative:
            # The layer has already added this batch to its count.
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
        except (_Unsupported, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            where = self._source.describe(call.layer)
            what = f"the operation {self._lowering.latest!r}, in {where}"
            failure = refusal(what, f"{reason} {_OTHER_OPERATIONS}")
            if _writes_in_place(call) or isinstance(error, RuntimeError):
                raise failure from error
            # The result may only be logged. So it runs unseen, and fails if the graph needs it.
            ref = self._writer.unknown()
            self._failures[ref] = failure
            self._fill(call.result, func(*args, **kwargs))
            for slot in instances_in(Placeholder, call.result):
                self._lowering[self._tensors[slot]] = _LiveTensor(ref, self._tensors[slot].shape)

    def _fill(self, slots: External, result: External) -> None:
        if isinstance(slots, Placeholder):
            if result.dtype in self._source.floats and result.dtype != self._source.dtype:
                result = result.to(self._source.dtype)  # As the sandbox did.
            self._tensors[slots] = result
        elif isinstance(slots, Nest):
            for each, item in zip(slots.items, result, strict=True):
                self._fill(each, item)

    def _ref_of(self, tensor: torch.Tensor) -> Ref:
        return self._lowering.memory.read(self._lowering[tensor])


def _is_smoothed_mean(args: Sequence[External], kwargs: _Arguments) -> bool:
    """For a cross entropy. A mode is given all of its options by name."""
    how = [kwargs.get(name) for name in ("reduction", "reduce", "size_average")]
    is_mean = how == ["mean", None, None] and not args[1].is_floating_point()
    return is_mean and bool(kwargs.get("label_smoothing"))


def _smoothed_cross_entropy(
    logits: torch.Tensor, labels: torch.Tensor, **options: External
) -> torch.Tensor:
    """As one ratio. torch adds two, whose graph does not show that they have one divisor."""
    options["reduction"] = "sum"
    total = torch.nn.functional.cross_entropy(logits, labels, **options)
    is_kept, weight = labels != options["ignore_index"], options["weight"]
    return total / (is_kept if weight is None else weight[labels.long() * is_kept] * is_kept).sum()


def varying_slices(general: Call) -> Iterator[tuple[int, Formula | int, Sequence[External]]]:
    """Each slice of an index that varies, or whose axis does: its place, size and bounds."""
    index = general.args[1]
    items = index.items if isinstance(index, Nest) and index.kind is tuple else (index,)
    axes = [_axes_taken(item) for item in items]
    axis = 0
    for place, item in enumerate(items):
        if isinstance(item, Nest) and item.kind is slice and axis < len(general.shape):
            if instances_in(Formula, general.shape[axis], item):
                yield place, general.shape[axis], item.items
        # An ellipsis takes all the axes that the other items leave.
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


class _View(NamedTuple):
    parent: "_LiveTensor"
    op: str
    arguments: _Arguments
    """All but the parent."""
    place: int | None
    """Among several results."""
    is_tracked: bool
    """Whether a gradient goes on to the parent."""


class _LiveTensor:
    """A tensor of the forward, and the node that holds its contents at present."""

    def __init__(self, ref: Ref, shape: torch.Size, view: _View | None = None) -> None:
        self.ref, self.shape, self.view = ref, shape, view
        self.owner: _LiveTensor = view.parent.owner if view else self
        self.writes: int = self.owner.writes if view else 0
        """How many writes to the owner `ref` reflects."""


class _Writer:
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
            if op != DERIVATIVE:
                check_node(node)
        except ValueError as error:
            raise _Unsupported(str(error)) from error
        self._nodes[node.name], ref = node, Ref(node.name)
        if op != "detach" and not self.attached.isdisjoint(node.refs):
            self.attached.add(ref)
        if needs_key(node):
            self.varying.add(node.name)
        return ref

    def detach(self, ref: Ref) -> Ref:
        return self.add("detach", input=ref) if ref in self.attached else ref

    def unknown(self) -> Ref:
        """Stands for the result of an operation that could not be written."""
        name = f"?{len(self.varying)}"
        # Nothing is known of it, so Python may not read it either.
        self.varying.add(name)
        return Ref(name)

    def origins(self, refs: Iterable[Ref]) -> frozenset[str]:
        """The names of all that these values are computed from."""
        found, pending = set(), [ref.name for ref in refs]
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                if name in self._nodes:
                    pending += [ref.name for ref in self._nodes[name].refs]
        return frozenset(found)

    def draft(self, output: Ref | tuple[Ref, ...], updates: Mapping[str, Ref]) -> Draft:
        nodes = tuple((n.name, n.op, n.arguments, n.layer) for n in self._nodes.values())
        return Draft(nodes, output, tuple(updates.items()))


def _encode(value: External) -> Argument:
    if isinstance(value, list | tuple):
        return tuple(map(_encode, value))
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if value is None or isinstance(value, Ref | bool | int | float | str):
        return value
    raise _Unsupported(f"No operation takes a {type(value).__name__}.")


class _Memory:
    """Turns writes into tensors, also through their views, into new values.

    A write to a view is carried up to the tensor that owns the memory. Every other view of that
    tensor is then stale, and is taken again when it is next read.
    """

    def __init__(self, writer: _Writer) -> None:
        self._writer = writer

    def view(self, view: _View, shape: torch.Size) -> _LiveTensor:
        return _LiveTensor(self._take(view, self.read(view.parent)), shape, view)

    def read(self, value: _LiveTensor) -> Ref:
        if value.view and value.writes != value.owner.writes:
            value.ref = self._take(value.view, self.read(value.view.parent))
            value.writes = value.owner.writes
        return value.ref

    def write(self, value: _LiveTensor, new: Ref, *, is_tracked: bool) -> None:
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
        # The value is that of `new`, and the slope that of `old`.
        return add("add", input=detach(new), other=add("sub", input=old, other=detach(old)))

    def _take(self, view: _View, parent: Ref) -> Ref:
        parent = parent if view.is_tracked else self._writer.detach(parent)
        if view.op in ("alias", "detach"):
            return parent
        taken = self._writer.add(view.op, input=parent, **view.arguments)
        if view.place is None:
            return taken
        return self._writer.add("getitem", input=taken, index=view.place)

    def _put(self, view: _View, new: Ref) -> Ref:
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


class _Lowering(compat.DispatchMode):
    """Each operation really runs, which shows its shapes and what shares memory."""

    def __init__(self, writer: _Writer) -> None:
        super().__init__()
        self.writer, self.memory = writer, _Memory(writer)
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
        self._values: dict[int, tuple[torch.Tensor, _LiveTensor]] = {}
        self._decomposing: list[Overload] = []
        self._is_in_gaussian = False

    def __getitem__(self, tensor: torch.Tensor) -> _LiveTensor:
        if id(tensor) not in self._values:
            raise _Unsupported("Its decomposition makes a tensor from Python's numbers.")
        return self._values[id(tensor)][1]

    def __setitem__(self, tensor: torch.Tensor, value: _LiveTensor) -> None:
        self._values[id(tensor)] = tensor, value  # Held, so that no id is used twice.

    def add_constant(self, tensor: torch.Tensor) -> None:
        self[tensor] = _LiveTensor(Ref(keep_array(tensor, self.arrays)), tensor.shape)

    def settle(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        """Lets the operation `name` read these tensors, unless their values vary."""
        origins = self.writer.origins([self.memory.read(self[each]) for each in tensors])
        if varying := origins & self.writer.varying:
            raise _DependsOnData(name, varying)
        self.settled |= origins

    def gaussian_nll_loss(
        self, input: torch.Tensor, target: torch.Tensor, var: External, **options: External
    ) -> torch.Tensor:
        """torch raises for a negative variance. A graph cannot, and gives NaN."""
        if isinstance(var, torch.Tensor):
            var = torch.where(var < 0, math.nan, var)
        self._is_in_gaussian, was_tracked = True, self.is_tracked
        try:
            with torch.set_grad_enabled(was_tracked):
                return torch.nn.functional.gaussian_nll_loss(input, target, var, **options)
        finally:
            self._is_in_gaussian, self.is_tracked = False, was_tracked

    def dispatch(self, op: Overload, args: Sequence[External], kwargs: External) -> External:
        name = op.overloadpacket.__name__
        if self._is_in_gaussian:
            # It clamps the variance under a `no_grad` of its own, which no recording shows.
            self.is_tracked = torch.is_grad_enabled()
            if name in compat.ATEN_READS:
                return op(*args, **kwargs)
        if not self._decomposing:
            self.latest = name
        if name == "lift_fresh":  # `torch.tensor` has made this from Python's numbers.
            self.add_constant(args[0])
            op = aten.lift_fresh_copy.default
        elif name == "slice" and args[2:3] == (_FROM_THE_START,):
            args = *args[:2], 0, *args[3:]
        elif name == "index":
            args = args[0], [each for index in args[1] for each in self._without_mask(index)]
        result = op(*args, **kwargs)
        # Once its inputs are known never to vary, its results are constants.
        if name in compat.ATEN_READS or _has_shape_from_values(op, args):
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
        # The schema marks an argument that is written to, as in `add_(Tensor(a!) self, ...)`.
        first = next((each.alias_info for each in compat.arguments_of(op)), None)
        if first is not None and first.is_write:
            self._in_place(op, args, kwargs, result)
        elif isinstance(out := kwargs.get("out"), torch.Tensor):
            others = {key: value for key, value in kwargs.items() if key != "out"}
            self._write(op.overloadpacket, args, others, self[out], result)
        elif name in _MAY_DO_NOTHING and _share_memory(result, args[0]):
            self[result] = self[args[0]]
        elif name == "squeeze":  # By its shape, so that a batch of one keeps its axis.
            self._keep("view", {"input": args[0], "size": tuple(result.shape)}, result)
        elif name == "clamp_min" and aten.multi_margin_loss.default in self._decomposing:
            # The loss has no slope on the margin itself, unlike torch's decomposition of it.
            self._keep("relu", {"input": args[0]}, result)
        elif _has_other_ties(op, args, kwargs) and op not in self._decomposing:
            self._decompose(op, args, kwargs, result)
        else:
            arguments = _bind(op, args, kwargs)
            if name == "batch_norm" and self.count and arguments["training"]:
                # With a momentum of 1 / n, a running mean is the plain mean of n batches.
                arguments["momentum"] = self.writer.add("reciprocal", input=self.count)
            self.count = None
            try:
                self._keep(name if op.namespace == "aten" else str(op), arguments, result)
            except _Unsupported:
                if not self._decompose(op, args, kwargs, result):
                    raise

    def _keep(self, name: str, arguments: _Arguments, result: External) -> None:
        parent: External = arguments.get("input")
        refs = {key: self._read(value) for key, value in arguments.items()}
        others = {key: value for key, value in refs.items() if key != "input"}
        whole = None
        for index, tensor in _tensors(result):
            # A view stays tied to its parent, so that a write to either shows in both.
            if _share_memory(tensor, parent):
                is_tracked = self.is_tracked and name != "detach"
                view = _View(self[parent], name, others, index, is_tracked)
                self[tensor] = self.memory.view(view, tensor.shape)
                continue
            if whole is None:  # One node gives all the results.
                whole = self.writer.add(name, **refs)
            ref = whole if index is None else self.writer.add("getitem", input=whole, index=index)
            self[tensor] = _LiveTensor(ref, tensor.shape)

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
        # `add_` becomes `add`, and `__iand__` becomes `__and__`.
        pure_name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
        pure = getattr(aten, _PURE_NAMES.get(name, pure_name), None)
        if pure is None or pure is op.overloadpacket:
            raise _Unsupported(f"There is no operation called {name!r}.")
        if name == "bernoulli_" and len(args) == 1:  # The pure one reads chances from its input.
            args = [*args, 0.5]
        target = self[args[0]]
        if torch.Tag.inplace_view in op.tags:  # It changes the shape, and no contents.
            # The operation has already run, so a blank stands for the tensor in its old shape.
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
        target: _LiveTensor,
        result: torch.Tensor,
    ) -> None:
        with self:
            if pure is aten.copy and tensors_in(args[1]) and not result.is_floating_point():
                args = [args[0], args[1].to(result.dtype)]  # The graph must show that it rounds.
            # A write keeps the dtype of its target, where the pure operation would promote.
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
        if op in self._decomposing:  # Its parts lead back to itself.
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
            # The parts may hand back a view where the whole made a copy, which no write may reach.
            is_view = any(_share_memory(tensor, each) for each in inputs)
            self[tensor] = value if is_view else _LiveTensor(self.memory.read(value), tensor.shape)
        return True


def _bind(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> _Arguments:
    """Every argument that affects values, by the name that a node gives it."""
    bound = {}
    for index, parameter in enumerate(compat.arguments_of(op)):
        default = kwargs.get(parameter.name, parameter.default_value)
        value = args[index] if index < len(args) else default
        if "ScalarType" in str(parameter.real_type) and isinstance(value, int):
            value = torch.int64  # The only default of its kind, which a schema gives as a number.
        if parameter.name not in _IRRELEVANT:
            bound["input" if parameter.name == "self" else parameter.name] = value
    return bound


def _in_parts(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> External:
    if op is aten.empty_like.default:  # torch's own rule leads to strides, which a graph has not.
        return torch.full_like(args[0], 0, dtype=kwargs.get("dtype"))
    if op.overloadpacket is aten.eye:  # torch's own counts in the least dtype that this size needs.
        rows, columns = (torch.arange(size) for size in (args[0], args[-1]))
        return (rows.unsqueeze(-1) == columns).to(kwargs.get("dtype") or torch.get_default_dtype())
    if op is aten.multilabel_margin_loss_forward.default:
        return _multilabel_margin_loss(*args)
    if _has_other_ties(op, args, kwargs):
        return _with_new_ties(op, *_bind(op, args, kwargs).values())
    return compat.in_parts(op, args, kwargs)


def _multilabel_margin_loss(x: torch.Tensor, labels: torch.Tensor, reduction: int) -> External:
    """torch's own rule takes the padding for class 0, and has a slope on the margin itself."""
    is_label = (labels < 0).cumsum(-1) == 0  # The first -1 ends them.
    is_class = labels.unsqueeze(-1) == torch.arange(x.shape[-1])
    is_target = (is_class & is_label.unsqueeze(-1)).any(-2)
    margins = 1 - x.gather(-1, labels * is_label).unsqueeze(-1) + x.unsqueeze(-2)
    counts = is_label.unsqueeze(-1) & ~is_target.unsqueeze(-2)
    losses = torch.where(counts, margins.relu(), 0).sum((-2, -1)) / x.shape[-1]
    return (torch.clone, torch.mean, torch.sum)[reduction](losses), is_target.to(x.dtype)


def _has_other_ties(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> bool:
    """Whether this torch's gradient at a tie is another than the table's, which is that of 2.13.

    Saved models keep their meaning, so it is the graph that changes, and not the table.
    """
    if op.overloadpacket not in (aten.clamp, aten.fmax, aten.fmin) or torch_version() < (2, 14):
        return False
    operands = list(_bind(op, args, kwargs).values())
    if op is aten.clamp.default:
        low, high = _bounds(*operands[1:])
        if not low <= high:  # The result is then one number, with no slope anywhere.
            return False
    return any(each.is_floating_point() for each in tensors_in(operands))


def _with_new_ties(op: Overload, x: torch.Tensor, *others: External) -> torch.Tensor:
    """From torch 2.14 on, two tensors share the gradient of a tie, and a number takes it all."""
    if op is aten.clamp.default:
        return aten.hardtanh(x, *_bounds(*others))
    # Where these call `op` again, it is the table's own that they get.
    if op is aten.clamp.Tensor:
        low, high = others
        y = x if low is None else torch.maximum(x, low)
        y = y if high is None else torch.minimum(y, high)
        return y if low is None or high is None else torch.where(low == high, op(x, low, high), y)
    (other,) = others
    extreme = torch.maximum if op.overloadpacket is aten.fmax else torch.minimum
    return torch.where(x == other, extreme(x, other), op(x, other))


def _bounds(low: float | None, high: float | None) -> tuple[float, float]:
    return -math.inf if low is None else low, math.inf if high is None else high


def _has_shape_from_values(op: Overload, args: Sequence[External]) -> bool:
    if op is aten.one_hot.default:
        # Without a number of classes, it takes that from the largest id.
        return len(args) < 2 or args[1] < 0
    # `index` has the tag for the sake of masks, which `_without_mask` has taken out.
    return torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor


def _tensors(result: External) -> Iterator[tuple[int | None, torch.Tensor]]:
    """Each tensor, with its place if there are several results."""
    if isinstance(result, torch.Tensor):
        yield None, result
    elif isinstance(result, list | tuple):
        yield from ((i, each) for i, each in enumerate(result) if isinstance(each, torch.Tensor))


def _share_memory(tensor: torch.Tensor, other: object) -> bool:
    return isinstance(other, torch.Tensor) and tensor.untyped_storage() is other.untyped_storage()
