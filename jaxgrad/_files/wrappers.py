"""What a wrapper needs of its columns, and a tree of its own arrays.

`stack` is the leading axes that every array has inside a tree, one for each tree around it.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data.columns import Columns
from jaxgrad._files.schema import RecipeError
from jaxgrad._models import tree
from jaxgrad._types import Array, Json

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
