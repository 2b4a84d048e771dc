"""What can be told of a graph without running it."""

import dataclasses
import functools

import numpy as np

from jaxgrad._data.fields import Constraint, Field, Fields, Ids
from jaxgrad._models.operations.dtypes import dtype_named, is_float
from jaxgrad._models.program import Definition, Node, Program, Ref
from jaxgrad._models.traits import Traits
from jaxgrad._types import Batch

_RESHAPES = frozenset(
    "alias clone view _unsafe_view squeeze unsqueeze permute expand flip repeat".split()
)
"""Operations whose result holds every element of their input, and nothing else."""
_KEEPS_VALUES = _RESHAPES | {"detach", "dropout", "feature_dropout", "_to_copy", "select", "slice"}


@dataclasses.dataclass(frozen=True)
class _Flags:
    """The constraint on an input of booleans, to which any other number would be true."""

    @property
    def message(self) -> str:
        return "The model takes booleans there, so values must be 0 or 1."

    def violations(self, values: Batch) -> Batch:
        return (values != 0) & (values != 1)


@functools.lru_cache(64)
def traits_of_graph(definition: Definition, default_float: np.dtype) -> Traits:
    """The dtypes follow `default_float`, which is an argument for the sake of the cache."""
    limits, fields = id_limits(definition), {}
    for each in definition.inputs:
        dtype = dtype_named(each.dtype)
        constraint: Constraint | None = None
        if each.dtype == "bool":
            constraint = _Flags()
        elif each.name in limits and not is_float(dtype):
            constraint = Ids(limits[each.name])
        holds_ids = is_float(dtype) and _makes_integers(definition.evaluation, each.name)
        fields[each.name] = Field(each.shape, dtype, constraint, holds_ids)
    return Traits(
        inputs=Fields.of(fields) if definition.takes_keywords else next(iter(fields.values())),
        may_mix_rows=True,
        path_order=tuple(tensor.path for tensor in definition.tensors),
        last_op=_last_op(definition.evaluation),
    )


def _source(ref: object, nodes: dict[str, Node], through: frozenset[str]) -> str | None:
    """The name that `ref` leads back to, past the operations `through`."""
    while isinstance(ref, Ref) and ref.name in nodes and nodes[ref.name].op in through:
        given = dict(nodes[ref.name].arguments)
        if given.get("dtype") in ("bool", "uint8", "int8", "int16"):  # These change values.
            break
        ref = given["input"]
    return ref.name if isinstance(ref, Ref) else None


def _makes_integers(program: Program, name: str) -> bool:
    """Whether some elements of an input are cast to integers as they are."""
    nodes = {node.name: node for node in program.nodes}
    casts = [dict(node.arguments) for node in program.nodes if node.op == "_to_copy"]
    return any(
        cast.get("dtype") in ("int32", "int64")
        and _source(cast["input"], nodes, _KEEPS_VALUES) == name
        for cast in casts
    )


def _last_op(program: Program) -> str | None:
    """The last operation that changes values."""
    nodes = {node.name: node for node in program.nodes}
    name = _source(program.output, nodes, _KEEPS_VALUES)
    return nodes[name].op.removeprefix("_") if name in nodes else None


def id_limits(definition: Definition) -> dict[str, int]:
    """For each input that is looked up whole, the number that its ids must stay below."""
    nodes = {node.name: node for node in definition.evaluation.nodes}
    shapes = {tensor.path: tensor.shape for tensor in definition.tensors}
    inputs = {each.name for each in definition.inputs}
    limits: dict[str, int] = {}
    for node in nodes.values():
        given = dict(node.arguments)
        if node.op == "one_hot":
            ids, limit = given["input"], given["num_classes"]
        elif "embedding" in node.op:
            table = _source(given["weight"], nodes, frozenset({"alias", "detach", "_to_copy"}))
            ids, limit = given["indices"], shapes[table][0] if table in shapes else None
        else:
            continue
        name = _source(ids, nodes, _RESHAPES | {"detach", "_to_copy"})
        if name in inputs and isinstance(limit, int):
            limits[name] = min(limit, limits.get(name, limit))
    return limits
