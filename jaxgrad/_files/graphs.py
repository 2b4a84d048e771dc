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
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import msgspec

from jaxgrad._aten.ir import Argument, Definition, GraphInput, OpNode, Ref, Subgraph, Tensor
from jaxgrad._aten.ops import check_node
from jaxgrad._aten.ops.dtypes import DType, dtype_named
from jaxgrad._aten.ops.table import Value
from jaxgrad._aten.run import run
from jaxgrad._base.cache import Cache
from jaxgrad._base.types import Json, Shape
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
from jaxgrad._models.outputs import Bundle, Form, Key, Place, together

_TRIAL_ROWS = 2
_MOST_ELEMENTS = 2**32
"""Of any one result, on the trial's rows."""
_LONGEST_LIST = 10_000
_LONG_LISTS = ("tensors", "params", "split_sizes", "numbers")
"""Any other list has an item or two for each axis."""

_PASSED = Cache(16)
"""The members of an ensemble often have one recipe."""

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


class _WrittenNode(Strict, gc=False):  # There may be so many that the collector's visits count.
    name: str
    op: str
    arguments: Json  # A dict, which msgspec would copy if it knew.
    layer: str


class _WrittenBundle(Strict):
    """Each item is the name of a node, a plain value in a list of one, or another bundle."""

    kind: Literal["tuple", "list", "dict", "record"]
    items: "list[tuple[str | int, str | tuple[bool | int | float | str | None] | _WrittenBundle]]"


class _WrittenProgram(Strict):
    nodes: list[_WrittenNode]
    output: "str | _WrittenBundle"
    updates: dict[str, str]


class _WrittenGraph(Strict):
    kind: str
    inputs: list[_WrittenGraphInput]
    takes_keywords: bool
    tensors: list[_WrittenTensor]
    evaluation: _WrittenProgram
    training: _WrittenProgram | None


class _WithTensors(msgspec.Struct):
    tensors: list[_WrittenTensor]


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
    output = _written_form(program.form or Place(), iter(program.outputs))
    return {"nodes": nodes, "output": output, "updates": updates}


def _written_form(form: Form, outputs: Iterator[Ref]) -> Json:
    if isinstance(form, Bundle):
        items = [[key, _written_form(item, outputs)] for key, item in form.items]
        return {"kind": form.kind, "items": items}
    if isinstance(form, Place):
        return next(outputs).name
    return [None if isinstance(form, float) and not math.isfinite(form) else form]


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


def shapes_in(recipe: Recipe) -> dict[str, Shape]:
    """Of the tensors, by path."""
    return {each.path: each.shape for each in parsed("the graph", recipe, _WithTensors).tensors}


def definition_in(recipe: Recipe) -> Definition:
    """For the recipe of a live model, or one that `check_graph` has passed."""
    graph = parsed("the graph", recipe, _WrittenGraph)
    inputs = tuple(GraphInput(each.name, each.shape, each.dtype) for each in graph.inputs)
    tensors = tuple(Tensor(t.path, t.shape, t.dtype, t.kind, t.aliases) for t in graph.tensors)
    training = None if graph.training is None else _program(graph.training)
    return Definition(inputs, graph.takes_keywords, tensors, _program(graph.evaluation), training)


def _program(written: _WrittenProgram) -> Subgraph:
    nodes = tuple(_node(each, each.arguments) for each in written.nodes)
    updates = tuple((path, Ref(new)) for path, new in written.updates.items())
    if isinstance(written.output, str):
        return Subgraph(nodes, Ref(written.output), updates)
    outputs: list[Ref] = []
    form = _bundle(written.output, (), outputs)
    return Subgraph(nodes, tuple(outputs), updates, form)


def _bundle(written: _WrittenBundle, keys: tuple[Key, ...], outputs: list[Ref]) -> Bundle:
    """It adds the nodes that it names to `outputs`."""
    items: dict[Key, Form] = {}
    for key, item in written.items:
        if isinstance(item, str):
            outputs.append(Ref(item))
            items[key] = Place((*keys, key))
        elif isinstance(item, tuple):
            items[key] = item[0]
        else:
            items[key] = _bundle(item, (*keys, key), outputs)
    if len(items) < len(written.items):
        raise RecipeError(f"two outputs have one name in {Place(keys)}")
    return Bundle(written.kind, tuple(items.items()))


def _node(written: _WrittenNode, arguments: dict[str, Json]) -> OpNode:
    pairs = tuple((name, _argument(name, value)) for name, value in arguments.items())
    return OpNode(written.name, written.op, pairs, written.layer)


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


def zeros_of(definition: Definition) -> dict[str, jax.Array]:
    """For each tensor, under a trace."""
    return {t.path: jnp.zeros(t.shape, dtype_named(t.dtype)) for t in definition.tensors}


def check_graph(recipe: Recipe) -> None:
    """Raises unless each part has its form and both modes run. Nothing is computed or allocated."""
    graph = parsed("the graph", recipe, _WrittenGraph)
    container.TENSORS.check(len(graph.inputs) + len(graph.tensors))
    programs = [each for each in (graph.evaluation, graph.training) if each is not None]
    for program in programs:
        container.NODES.check(len(program.nodes))
    key = hashlib.sha256(msgspec.json.encode(graph)).digest(), default_float()
    _PASSED.get(key, lambda: _checked(graph, programs))


def _checked(graph: _WrittenGraph, programs: list[_WrittenProgram]) -> bool:
    if not graph.inputs or (len(graph.inputs) > 1 and not graph.takes_keywords):
        raise RecipeError(f"the graph cannot take {len(graph.inputs)} inputs")
    for tensor in graph.tensors:
        check_path("a tensor", tensor.path)
    tensors = {t.path: jax.ShapeDtypeStruct(t.shape, dtype_named(t.dtype)) for t in graph.tensors}
    inputs = {
        each.name: jax.ShapeDtypeStruct((_TRIAL_ROWS, *each.shape), dtype_named(each.dtype))
        for each in graph.inputs
    }
    if len(tensors | inputs) < len(graph.tensors) + len(graph.inputs):
        raise RecipeError("two of the graph's inputs and tensors have one name")
    for program in programs:
        jax.eval_shape(functools.partial(_try, program), tensors, inputs)
    return True


def _try(
    program: _WrittenProgram, tensors: dict[str, jax.Array], inputs: dict[str, jax.Array]
) -> None:
    trial = _Trial(tensors, inputs)
    # `run` asks for each node only when it has shown the result of the one before.
    distinct = Subgraph(trial.distinct(program.nodes), Ref(next(iter(inputs))))  # type: ignore[arg-type]
    _, updates = run(distinct, tensors | inputs, jax.random.key(0), watch=trial.note)
    returned = _program(msgspec.structs.replace(program, nodes=[]))
    if not returned.outputs:
        raise RecipeError("the graph returns no array")
    for each in returned.outputs:
        trial.single(each.name)
    together(returned.form, lambda _: None)  # A record's names must be ones that Python takes.
    updates |= {path: trial.single(new) for path, new in program.updates.items()}
    for path, new in updates.items():
        if path not in tensors or new.shape != tensors[path].shape:
            raise RecipeError(f"the graph has no tensor {path!r} of shape {new.shape}")


class _Trial:
    """Picks the nodes to trace. One that repeats another on the same shapes can show nothing new.

    A graph is long only because it repeats itself, and tracing a node takes fifty times as long as
    reading it. So of all values with one shape and dtype, the first stands for the rest.
    """

    def __init__(self, tensors: dict[str, jax.Array], inputs: dict[str, jax.Array]) -> None:
        self._values: dict[str, Value] = dict(inputs)
        self._first_of_kind: dict[str, str] = {}
        # An input stands only for itself, since a norm may update a value but not an input.
        self._stand_ins: dict[str, Json] = {name: {"ref": name} for name in inputs}
        """For each name so far, a reference to the value that stands for it."""
        for path, tensor in tensors.items():
            self._add(path, tensor)

    def distinct(self, nodes: list[_WrittenNode]) -> Iterator[OpNode]:
        seen: dict[bytes, Json] = {}
        for written in nodes:
            if written.name in self._stand_ins:
                raise RecipeError(f"two values are called {reprlib.repr(written.name)}")
            arguments = {name: self._replaced(value) for name, value in written.arguments.items()}
            key = msgspec.json.encode((written.op, arguments))
            if key not in seen:
                node = _node(written, arguments)
                check_node(node)
                yield node
                seen[key] = self._stand_ins[written.name]
            self._stand_ins[written.name] = seen[key]

    def note(self, node: OpNode, result: Value) -> None:
        _check_result(node, result)
        self._add(node.name, result)

    def single(self, name: str) -> jax.Array:
        value = self._values[self._replaced({"ref": name})["ref"]]
        if isinstance(value, tuple):
            raise RecipeError(f"{reprlib.repr(name)} is several results, where one is needed")
        return jnp.asarray(value)

    def _add(self, name: str, value: Value) -> None:
        # A size is a plain number, and its value matters.
        kind = jax.tree.map(lambda v: jax.typeof(v) if isinstance(v, jax.Array) else v, value)
        self._values[name] = value
        self._stand_ins[name] = {"ref": self._first_of_kind.setdefault(repr(kind), name)}

    def _replaced(self, written: Json) -> Json:
        if isinstance(written, list):
            return [self._replaced(item) for item in written]
        if not isinstance(written, dict) or len(written) != 1 or "ref" not in written:
            return written
        if written["ref"] not in self._stand_ins:
            raise RecipeError(f"{reprlib.repr(written['ref'])} is used before it is defined")
        return self._stand_ins[written["ref"]]


def _check_result(node: OpNode, result: Value) -> None:
    for array in jax.tree.leaves(result):
        shape = jnp.shape(array)
        # An axis of size 0 must not hide the size of the others.
        if len(shape) > MOST_AXES or math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
            raise RecipeError(f"the operation {node.op!r} gives an array of shape {shape}")
