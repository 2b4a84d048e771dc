"""A graph's definition as a recipe, and what a file may say of one.

A file can only name operations of the table, so it holds no code. What it could still do is ask for
work without end, and the bounds here keep the work of loading in proportion to the header's length.
"""

import functools
import hashlib
import json
import math
import re
import reprlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._aten.ir import Argument, Definition, GraphInput, OpNode, Ref, Subgraph, Tensor
from jaxgrad._aten.ops import check_node
from jaxgrad._aten.ops.dtypes import DType, dtype_named
from jaxgrad._aten.ops.table import Value
from jaxgrad._aten.run import refs_in, run
from jaxgrad._base.types import Json
from jaxgrad._files import container
from jaxgrad._files.schema import (
    MOST_AXES,
    BoundedShape,
    Recipe,
    RecipeError,
    Strict,
    check_path,
    parsed,
)
from jaxgrad._models.layers import default_float

_TRIAL_ROWS = 2
_MOST_ELEMENTS = 2**32
"""Of any one result, on the trial's rows."""
_LONGEST_LIST = 10_000
_LONG_LISTS = ("tensors", "params", "split_sizes")
"""Any other list has an item or two for each axis."""

_TensorKind = Tensor.__annotations__["kind"]

# These fix the fields of a file and their order, whatever becomes of the classes of `ir`.


class _WrittenGraphInput(Strict):
    name: str
    shape: BoundedShape
    dtype: DType


class _WrittenTensor(Strict):
    path: str
    shape: BoundedShape
    dtype: DType
    kind: _TensorKind  # type: ignore[valid-type]
    aliases: tuple[str, ...]


class _WrittenNode(Strict):
    name: str
    op: str
    arguments: dict[str, Json]
    layer: str


class _WrittenProgram(Strict):
    nodes: list[_WrittenNode]
    output: str
    updates: dict[str, str]


class _WrittenGraph(Strict):
    kind: str
    inputs: list[_WrittenGraphInput]
    takes_keywords: bool
    tensors: list[_WrittenTensor]
    evaluation: _WrittenProgram
    training: _WrittenProgram | None


def recipe_of(definition: Definition) -> Recipe:
    training = definition.training
    return {
        "kind": "graph",
        "inputs": [_written_record(each, _WrittenGraphInput) for each in definition.inputs],
        "takes_keywords": definition.takes_keywords,
        "tensors": [_written_record(each, _WrittenTensor) for each in definition.tensors],
        "evaluation": _written_program(definition.evaluation),
        "training": None if training is None else _written_program(training),
    }


def _written_record(record: GraphInput | Tensor, form: type[Strict]) -> Json:
    return {name: _written(getattr(record, name)) for name in form.__struct_fields__}


def _written_program(program: Subgraph) -> Json:
    container.NODES.check(len(program.nodes))
    nodes = [
        {
            "name": node.name,
            "op": node.op,
            "arguments": {name: _written(value) for name, value in node.arguments},
            "layer": node.layer,
        }
        for node in program.nodes
    ]
    updates = {path: new.name for path, new in program.updates}
    return {"nodes": nodes, "output": program.output.name, "updates": updates}


def _written(value: Argument) -> Json:
    if isinstance(value, Ref):
        return {"ref": value.name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}  # With a NaN in it, a recipe would not equal itself.
    return [_written(item) for item in value] if isinstance(value, tuple) else value


def condensed(recipe: Json, *, with_programs: bool) -> Json:
    """Any model's recipe, with each program of its graphs as a digest of what it computes, or None.

    The digest does not depend on the names of the nodes, their layers or their order.
    """
    if isinstance(recipe, list):
        return [condensed(each, with_programs=with_programs) for each in recipe]
    if not isinstance(recipe, dict):
        return recipe
    if recipe.keys() != set(_WrittenProgram.__struct_fields__):
        return {name: condensed(part, with_programs=with_programs) for name, part in recipe.items()}
    if not with_programs:
        return None
    digests: dict[str, str] = {}

    def digest(part: Json) -> str:
        # A node is called "%" and a number. Its digest stands in for that name.
        text = re.sub(r'"(%\d+)"', lambda name: digests[name[1]], json.dumps(part, sort_keys=True))
        return hashlib.sha256(text.encode()).hexdigest()

    for node in recipe["nodes"]:
        digests[node["name"]] = digest([node["op"], node["arguments"]])
    return digest([recipe["output"], recipe["updates"]])


def definition_in(recipe: Recipe) -> Definition:
    """Raises unless each part has its form, and each name is defined once and before its use."""
    graph = parsed("the graph", recipe, _WrittenGraph)
    container.TENSORS.check(len(graph.inputs) + len(graph.tensors))
    inputs = tuple(GraphInput(each.name, each.shape, each.dtype) for each in graph.inputs)
    tensors = tuple(Tensor(t.path, t.shape, t.dtype, t.kind, t.aliases) for t in graph.tensors)
    if not inputs or (len(inputs) > 1 and not graph.takes_keywords):
        raise RecipeError(f"the graph cannot take {len(inputs)} inputs")
    for tensor in tensors:
        check_path("a tensor", tensor.path)
    names = [*(each.name for each in inputs), *(each.path for each in tensors)]
    if len(set(names)) < len(names):
        raise RecipeError("two of the graph's inputs and tensors have one name")
    evaluation = _program(graph.evaluation, names)
    training = None if graph.training is None else _program(graph.training, names)
    return Definition(inputs, graph.takes_keywords, tensors, evaluation, training)


def _program(written: _WrittenProgram, names: list[str]) -> Subgraph:
    container.NODES.check(len(written.nodes))
    nodes, defined = [], set(names)
    for each in written.nodes:
        arguments = tuple((name, _argument(name, value)) for name, value in each.arguments.items())
        node = OpNode(each.name, each.op, arguments, each.layer)
        check_node(node)
        _require_defined(tuple(value for _, value in arguments), defined)
        if node.name in defined:
            raise RecipeError(f"two values are called {reprlib.repr(node.name)}")
        defined.add(node.name)
        nodes.append(node)
    output, updates = Ref(written.output), {path: Ref(new) for path, new in written.updates.items()}
    _require_defined((output, *updates.values()), defined)
    return Subgraph(tuple(nodes), output, tuple(updates.items()))


def _argument(name: str, written: Json) -> Argument:
    """The inverse of `_written`."""
    match written:
        case {"ref": str(target)} if len(written) == 1:
            return Ref(target)
        case {"float": "inf" | "-inf" | "nan" as text} if len(written) == 1:
            return float(text)
        case list() if len(written) <= (_LONGEST_LIST if name in _LONG_LISTS else 2 * MOST_AXES):
            return tuple(_argument(name, item) for item in written)
        case int() if -(2**63) <= written < 2**63:
            return written
        case None | float() | str():
            return written
    raise RecipeError(f"a node has {reprlib.repr(name)}={reprlib.repr(written)}")


def _require_defined(argument: Argument, defined: set[str]) -> None:
    for ref in refs_in(argument):
        if ref.name not in defined:
            raise RecipeError(f"{reprlib.repr(ref.name)} is used before it is defined")


def zeros_of(definition: Definition) -> dict[str, jax.Array]:
    """For each tensor, under a trace."""
    return {t.path: jnp.zeros(t.shape, dtype_named(t.dtype)) for t in definition.tensors}


def check_runs(definition: Definition) -> None:
    """Traces both modes on a small batch. Nothing is computed or allocated."""
    _check_runs(definition, default_float())


@functools.lru_cache(16)
def _check_runs(definition: Definition, default_float: np.dtype) -> None:
    """The outcome depends on `default_float`, which is an argument for the sake of the cache."""

    def trial(program: Subgraph) -> None:
        tensors = zeros_of(definition)
        inputs = {
            each.name: jnp.zeros((_TRIAL_ROWS, *each.shape), dtype_named(each.dtype))
            for each in definition.inputs
        }
        _, updates = run(program, tensors | inputs, jax.random.key(0), watch=_check_result)
        for path, new in updates.items():
            if path not in tensors or new.shape != tensors[path].shape:
                raise RecipeError(f"the graph has no tensor {path!r} of shape {new.shape}")

    for program in (definition.evaluation, definition.training):
        if program is not None:
            jax.eval_shape(functools.partial(trial, program))


def _check_result(node: OpNode, result: Value) -> None:
    for array in jax.tree.leaves(result):
        shape = jnp.shape(array)
        # An axis of size 0 must not hide the size of the others.
        if len(shape) > MOST_AXES or math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
            raise RecipeError(f"the operation {node.op!r} gives an array of shape {shape}")
