"""Writes a program's nodes, from ATen's operations and their arguments."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from jaxgrad._models.interpreter import is_random, refs_in
from jaxgrad._models.operations import OPERATIONS, check_node
from jaxgrad._models.program import Argument, OpNode, Ref, Subgraph
from jaxgrad._torch import compat
from jaxgrad._torch.compat import Overload
from jaxgrad._torch.graphs.formulas import ROWS, Formula
from jaxgrad._types import External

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
