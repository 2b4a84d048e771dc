"""Writes a program's nodes, from ATen's operations and their arguments."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import sympy
import torch

from jaxgrad._models.interpreter import refs_in
from jaxgrad._models.operations import OPERATIONS, check_node
from jaxgrad._models.program import Argument, Node, Program, Ref
from jaxgrad._types import External

Overload: TypeAlias = torch._ops.OpOverload
Arguments: TypeAlias = dict[str, External]

_IRRELEVANT = frozenset(
    "device layout pin_memory memory_format non_blocking implicit requires_grad cudnn_enabled "
    "cudnn_enable".split()
)
_SIZE_OPERATIONS = {
    "Add": "size_add",
    "Mul": "size_mul",
    "Max": "size_max",
    "Min": "size_min",
    "ToFloat": "size_float",
    "FloorToInt": "size_floor",
    "CeilToInt": "size_ceil",
    "TruncToInt": "size_trunc",
    "OpaqueUnaryFn_sqrt": "size_sqrt",
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "size_floordiv"),
    **dict.fromkeys(["Mod", "PythonMod"], "size_mod"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "size_truediv"),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], "size_pow"),
}


class Unsupported(Exception):
    """The table has no such operation, or not with such arguments."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bind(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> Arguments:
    """Every argument that affects values, by the name that a node gives it."""
    bound = {}
    for index, parameter in enumerate(op._schema.arguments):
        default = kwargs.get(parameter.name, parameter.default_value)
        value = args[index] if index < len(args) else default
        if "ScalarType" in str(parameter.real_type) and isinstance(value, int):
            value = torch.int64  # The only default of its kind, which a schema gives as a number.
        if parameter.name not in _IRRELEVANT:
            bound["input" if parameter.name == "self" else parameter.name] = value
    return bound


class Writer:
    def __init__(self, batch: Ref) -> None:
        """`batch` is an input, whose first axis is the only size that varies."""
        self.layer = ""
        self.attached: set[Ref] = set()
        """The values that a gradient may flow through."""
        self._batch = batch
        self._nodes: list[Node] = []
        self._sizes: dict[sympy.Expr, Argument] = {}

    def add(self, op: str, **arguments: External) -> Ref:
        encoded = tuple((name, self._encode(value)) for name, value in arguments.items())
        node = Node(f"%{len(self._nodes)}", op, encoded, self.layer)
        try:
            check_node(node)
        except ValueError as error:
            raise Unsupported(str(error)) from error
        self._nodes.append(node)
        if op not in ("detach", "sym_size") and not self.attached.isdisjoint(_refs(node)):
            self.attached.add(Ref(node.name))
        return Ref(node.name)

    def detach(self, ref: Ref) -> Ref:
        return self.add("detach", input=ref) if ref in self.attached else ref

    def program(self, output: Ref, updates: Mapping[str, Ref]) -> Program:
        """Without the nodes that nothing needs."""
        needed, kept = {output, *updates.values()}, []
        for node in reversed(self._nodes):
            if Ref(node.name) in needed or is_draw(node) or updates_statistics(node):
                kept.append(node)
                needed.update(_refs(node))
        return Program(tuple(reversed(kept)), output, tuple(updates.items()))

    def _encode(self, value: External) -> Argument:
        if isinstance(value, list | tuple):
            return tuple(map(self._encode, value))
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return self._size(value.node.expr)
        if isinstance(value, torch.dtype):
            return dtype_name(value)
        if value is None or isinstance(value, Ref | bool | int | float | str):
            return value
        raise Unsupported(f"No operation takes a {type(value).__name__}.")

    def _size(self, size: sympy.Expr) -> Argument:
        if size.is_Number:
            return int(size) if size.is_Integer else float(size)
        if size not in self._sizes:
            self._sizes[size] = self._compute_size(size)
        return self._sizes[size]

    def _compute_size(self, size: sympy.Expr) -> Argument:
        if size.is_Symbol:
            return self.add("sym_size", input=self._batch, dim=0)
        op = _SIZE_OPERATIONS.get(type(size).__name__)
        if op is None:
            raise Unsupported(f"No operation computes {type(size).__name__} of the batch size.")
        first, *others = map(self._size, size.args)
        if not others:
            return self.add(op, input=first)
        return functools.reduce(lambda a, b: self.add(op, input=a, other=b), others, first)


def _refs(node: Node) -> Iterable[Ref]:
    return (ref for _, value in node.arguments for ref in refs_in(value))


def is_draw(node: Node) -> bool:
    """Whether it is a random array, rather than dropout."""
    return OPERATIONS[node.op].key_name == "rng"


def statistics_of(node: Node) -> list[Ref]:
    given = dict(node.arguments)
    return list(refs_in((given.get("running_mean"), given.get("running_var"))))


def updates_statistics(node: Node) -> bool:
    given = dict(node.arguments)
    return bool(statistics_of(node) and (given.get("training") or given.get("use_input_stats")))
