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
import typing
from collections.abc import Callable, Mapping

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
from jaxgrad._files.container import TENSORS
from jaxgrad._files.schema import (
    MOST_AXES,
    Recipe,
    RecipeError,
    check_options,
    is_flag,
    is_layer_name,
    is_list,
    is_shape,
    is_text,
)
from jaxgrad._models.layers import default_float

_TRIAL_ROWS = 2
_MOST_ELEMENTS = 2**32
"""Of any one result, on the trial's rows."""
_LONGEST_LIST = 10_000
_LONG_LISTS = ("tensors", "params", "split_sizes")
"""Any other list has an item or two for each axis."""

_Tests = Mapping[str, Callable[[Json], bool]]


def _is_dict(value: Json) -> bool:
    return isinstance(value, dict)


def _is_names(value: Json) -> bool:
    return is_list(value) and all(map(is_text, value))


_ARRAY: _Tests = {"shape": is_shape, "dtype": lambda name: name in typing.get_args(DType)}
_INPUT: _Tests = {"name": is_text, **_ARRAY}
_TENSOR: _Tests = {
    "path": is_layer_name,
    **_ARRAY,
    "kind": lambda kind: kind in typing.get_args(Tensor.__annotations__["kind"]),
    "aliases": _is_names,
}
_NODE: _Tests = {"name": is_text, "op": is_text, "arguments": _is_dict, "layer": is_text}
_PROGRAM: _Tests = {
    "nodes": is_list,
    "output": is_text,
    "updates": lambda updates: _is_dict(updates) and _is_names(list(updates.values())),
}
_GRAPH: _Tests = {
    "kind": is_text,
    "inputs": is_list,
    "takes_keywords": is_flag,
    "tensors": is_list,
    "evaluation": _is_dict,
    "training": lambda program: program is None or _is_dict(program),
}


def recipe_of(definition: Definition) -> Recipe:
    training = definition.training
    return {
        "kind": "graph",
        "inputs": [_written_record(each, _INPUT) for each in definition.inputs],
        "takes_keywords": definition.takes_keywords,
        "tensors": [_written_record(each, _TENSOR) for each in definition.tensors],
        "evaluation": _written_program(definition.evaluation),
        "training": None if training is None else _written_program(training),
    }


def _written_record(record: GraphInput | Tensor, fields: _Tests) -> Json:
    return {name: _written(getattr(record, name)) for name in fields}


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
    if recipe.keys() != _PROGRAM.keys():
        return {name: condensed(part, with_programs=with_programs) for name, part in recipe.items()}
    if not with_programs:
        return None
    digests: dict[str, str] = {}

    def digest(part: Json) -> str:
        text = re.sub(r'"(%\d+)"', lambda name: digests[name[1]], json.dumps(part, sort_keys=True))
        return hashlib.sha256(text.encode()).hexdigest()

    for node in recipe["nodes"]:
        digests[node["name"]] = digest([node["op"], node["arguments"]])
    return digest([recipe["output"], recipe["updates"]])


def definition_in(recipe: Recipe) -> Definition:
    """Raises unless each part has its form, and each name is defined once and before its use."""
    check_options("the graph", recipe, _GRAPH)
    TENSORS.check(len(recipe["inputs"]) + len(recipe["tensors"]))
    inputs = tuple(GraphInput(**_record("an input", each, _INPUT)) for each in recipe["inputs"])
    tensors = tuple(Tensor(**_record("a tensor", each, _TENSOR)) for each in recipe["tensors"])
    if not inputs or (len(inputs) > 1 and not recipe["takes_keywords"]):
        raise RecipeError(f"the graph cannot take {len(inputs)} inputs")
    names = [*(each.name for each in inputs), *(each.path for each in tensors)]
    if len(set(names)) < len(names):
        raise RecipeError("two of the graph's inputs and tensors have one name")
    evaluation, training = _program(recipe["evaluation"], names), recipe["training"]
    training = None if training is None else _program(training, names)
    return Definition(inputs, recipe["takes_keywords"], tensors, evaluation, training)


def _record(what: str, written: Json, tests: _Tests) -> dict[str, Json]:
    check_options(what, written, tests)
    return {name: tuple(value) if is_list(value) else value for name, value in written.items()}


def _program(written: Json, names: list[str]) -> Subgraph:
    check_options("a program", written, _PROGRAM)
    container.NODES.check(len(written["nodes"]))
    nodes, defined = [], set(names)
    for each in written["nodes"]:
        check_options("a node", each, _NODE)
        arguments = tuple((name, _argument(name, v)) for name, v in each["arguments"].items())
        check_node(node := OpNode(**each | {"arguments": arguments}))
        _require_defined(tuple(value for _, value in arguments), defined)
        if node.name in defined:
            raise RecipeError(f"two values are called {reprlib.repr(node.name)}")
        defined.add(node.name)
        nodes.append(node)
    output, updates = Ref(written["output"]), {k: Ref(v) for k, v in written["updates"].items()}
    _require_defined((output, *updates.values()), defined)
    return Subgraph(tuple(nodes), output, tuple(updates.items()))


def _argument(name: str, written: Json) -> Argument:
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
        if len(shape) > MOST_AXES or math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
            raise RecipeError(f"the operation {node.op!r} gives an array of shape {shape}")
