"""What the recipe of a network may say, checked before anything is built from it."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Array, Json
from jaxgrad._data.rows import Columns
from jaxgrad._files.container import STEPS
from jaxgrad._models import tree
from jaxgrad._models.layers import ACTIVATIONS

# What the recipe of a network may say, checked before anything is built from it.

Recipe: TypeAlias = dict[str, Json]
_Test: TypeAlias = Callable[[Json], bool]

MOST_AXES = 32
_MOST_SEGMENTS = 64


class RecipeError(ValueError):
    """A recipe, or the arrays of a wrapper, make no model that could run."""


def _is_integer(value: Json) -> bool:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and abs(value) < 2**31


def _is_size(value: Json) -> bool:
    return _is_integer(value) and value >= 0


def _is_number(value: Json) -> bool:
    if isinstance(value, numbers.Integral):  # JAX refuses a Python int past int32.
        return abs(int(value)) < 2**31
    return isinstance(value, numbers.Real)


def is_shape(value: Json) -> bool:
    return isinstance(value, list) and len(value) <= MOST_AXES and all(map(_is_size, value))


def _is_input_shapes(value: Json) -> bool:
    """One shape, or a shape for each named input."""
    return all(map(is_shape, value.values())) if isinstance(value, dict) else is_shape(value)


def _is_new_shape(value: Json) -> bool:
    """One size may be -1, for whatever is left."""
    if not isinstance(value, list) or not all(map(_is_integer, value)):
        return False
    sizes = [size for size in value if size != -1]
    return len(value) - len(sizes) <= 1 and is_shape(sizes) and 0 not in sizes


def _is_axes(value: Json) -> bool:
    """One axis, several, or None for all."""
    if isinstance(value, list):
        return len(value) <= MOST_AXES and all(map(_is_integer, value))
    return value is None or _is_integer(value)


def is_flag(value: Json) -> bool:
    return isinstance(value, bool)


def is_text(value: Json) -> bool:
    return isinstance(value, str)


def is_list(value: Json) -> bool:
    return isinstance(value, list)


def is_layer_name(value: Json) -> bool:
    return is_text(value) and value.count(".") < _MOST_SEGMENTS and all(value.split("."))


MLP_OPTIONS: dict[str, _Test] = {
    "in_features": _is_input_shapes,
    "out_features": is_shape,
    "depth": _is_size,
    "width": _is_size,
    "batch_norm": is_flag,
    "activation": is_text,
    "dropout": _is_number,
    "fourier_features": _is_size,
    "fourier_scale": _is_number,
}
_NORM: dict[str, _Test] = {"eps": _is_number, "scale": is_flag, "bias": is_flag}
_LAYERS: dict[str, dict[str, _Test]] = {
    "linear": {"in_features": _is_size, "out_features": _is_size, "bias": is_flag},
    "batch_norm": _NORM | {"features": _is_size, "momentum": _is_number},
    "held_batch_norm": _NORM | {"features": _is_size, "momentum": _is_number},
    "layer_norm": _NORM | {"shape": is_shape},
    "dropout": {"p": lambda p: _is_number(p) and 0 <= p <= 1},
}
_FUNCTIONS: dict[str, dict[str, _Test]] = {
    **{name: {} for name in ACTIVATIONS},
    "leaky_relu": {"negative_slope": _is_number},
    "elu": {"alpha": _is_number},
    "gelu": {"approximate": is_text},
    "softplus": {"beta": _is_number, "threshold": _is_number},
    "softmax": {"dim": _is_integer},
    "log_softmax": {"dim": _is_integer},
    "flatten": {"start_dim": _is_integer, "end_dim": _is_integer},
    "squeeze": {"dim": _is_axes},
    "detach": {},
    "reshape": {"shape": _is_new_shape},
}


def check_network(recipe: Recipe) -> None:
    """For the recipe of an MLP or of a chain."""
    if recipe["kind"] == "mlp":
        later = {"bias": is_flag} if "bias" in recipe["options"] else {}
        check_options("the MLP", recipe["options"], MLP_OPTIONS | later)
    else:
        check_options("the chain", recipe, {"kind": is_text, "steps": is_list, "frozen": is_list})
        _check_chain(recipe["steps"], recipe["frozen"])


def _check_chain(steps: list[Json], frozen: list[Json]) -> None:
    STEPS.check(len(steps))
    layers: dict[str, Json] = {}
    features = 1  # The size of a row is a multiple of this, whatever the input.
    for step in steps:
        op, name, options = step["op"], step["name"], step["options"]
        known = _FUNCTIONS if name is None else _LAYERS
        if op not in known:
            raise RecipeError(f"there is no step called {reprlib.repr(op)}")
        check_options(f"the step {op!r}", options, known[op])
        if name is not None:
            if not is_layer_name(name):
                raise RecipeError(f"a layer is called {reprlib.repr(name)}")
            if layers.setdefault(name, step) != step:
                raise RecipeError(f"two different layers are called {name!r}")
        if op == "linear":
            features = max(options["out_features"], 1)
        elif op == "reshape" and -1 not in options["shape"]:
            if math.prod(options["shape"]) % features:
                raise RecipeError(f"{features} features cannot take the shape {options['shape']}")
        elif op == "flatten":
            start, end = options["start_dim"], options["end_dim"]
            if start > end and (start < 0) == (end < 0):
                raise RecipeError(f"the step 'flatten' runs from axis {start} back to {end}")

    parameters = {f"{name}.{leaf}" for name in layers for leaf in ("kernel", "scale", "bias")}
    if len(parameters.intersection(frozen)) != len(frozen):
        raise RecipeError(f"the frozen paths {reprlib.repr(frozen)} are not distinct parameters")


def check_options(owner: str, options: Json, tests: Mapping[str, _Test]) -> None:
    if not isinstance(options, dict) or options.keys() != tests.keys():
        raise RecipeError(f"{owner} takes {list(tests)}, but has {reprlib.repr(options)}")
    for name, is_valid in tests.items():
        if not is_valid(options[name]):
            raise RecipeError(f"{owner} has {name}={reprlib.repr(options[name])}")


# What a wrapper needs of its columns, and a tree of its own arrays.
#
# `stack` is the leading axes that every array has inside a tree, one for each tree around it.

StackShape = tuple[int, ...]

TABLE = tuple(f"table.{name}" for name in tree.COLUMNS)


def as_columns(names: Json) -> Columns:
    if names is None:
        return None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RecipeError("the columns are not a list of names")
    return tuple(names)


def check_table(arrays: Mapping[str, Array], stack: StackShape) -> None:
    if set(arrays) != set(TABLE):
        raise RecipeError(f"the tree's table has the columns {sorted(arrays)}")
    table = {name: np.asarray(arrays[f"table.{name}"]) for name in tree.COLUMNS}
    low, lineage, mean = table["low"], table["lineage"], table["mean"]
    if any(column.ndim != len(stack) + 2 or column.size == 0 for column in (low, lineage, mean)):
        raise RecipeError("the tree's boxes, lineage and means are not a row per node")

    nodes = (*stack, low.shape[-2])
    widths = dict.fromkeys(tree.Region._fields, low.shape[-1:])
    widths |= {"lineage": lineage.shape[-1:], "mean": mean.shape[-1:], "scale": mean.shape[-1:]}
    for name, column in table.items():
        if name in ("lineage", "n_points"):
            is_valid = column.dtype.kind in "iu"
        elif name == "side":
            is_signed = is_float(column) or column.dtype.kind == "i"
            is_valid = is_signed and bool(np.isin(column, (-1, 0, 1)).all())
        elif name == "high":  # Together with `low`, it sets the dtype of the networks' inputs.
            is_valid = column.dtype == low.dtype
        else:
            is_valid = is_float(column)
        if not is_valid or column.shape != (*nodes, *widths.get(name, ())):
            raise RecipeError(f"the tree's {name!r} is wrong, as {column.dtype} {column.shape}")

    for index in np.ndindex(stack):
        _check_order(lineage[index])
        _check_ancestors(lineage[index])


def check_tree_runs(model: tree.ResidualTree) -> None:
    """Whether the networks take the table's axes and give its outputs. Nothing is computed."""
    low, mean = model.table["low"][...], model.table["mean"][...]
    point = jax.ShapeDtypeStruct((1, low.shape[1]), low.dtype)
    outputs = math.prod(jax.eval_shape(lambda x: model(x), point).shape)
    if outputs != mean.shape[1]:
        raise RecipeError(f"the tree scales {mean.shape[1]} outputs, but its nodes give {outputs}")


def _check_order(lineage: np.ndarray) -> None:
    nodes = np.arange(len(lineage))
    if not np.array_equal(lineage[:, 0], nodes):
        raise RecipeError("a lineage of the tree does not start with its own node")
    if np.any(lineage < 0) or np.any(lineage[1:, 1:] >= nodes[1:, None]):
        raise RecipeError("a node of the tree comes before its parent")


def _check_ancestors(lineage: np.ndarray) -> None:
    """`predict` follows parents and a call follows whole lineages, so the two must agree."""
    if lineage.shape[1] == 1:
        agree = len(lineage) == 1
    else:
        ends_at_root = not lineage[0].any() and not lineage[:, -1].any()
        agree = ends_at_root and np.array_equal(lineage[:, 1:], lineage[lineage[:, 1], :-1])
    if not agree:
        raise RecipeError("a node of the tree has other ancestors than its parent")


def is_float(array: Array) -> bool:
    """JAX promotes no float of 8 bits or fewer, and holds none of more than 64."""
    return jnp.issubdtype(array.dtype, jnp.floating) and 2 <= array.dtype.itemsize <= 8
