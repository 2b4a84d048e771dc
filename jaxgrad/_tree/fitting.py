"""Fitting a `ResidualTree`, level by level."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.entry import entry_point
from jaxgrad._data.array_rows import ArrayRows
from jaxgrad._data.columns import Columns
from jaxgrad._data.fields import Field
from jaxgrad._data.inputs import as_rows
from jaxgrad._data.rows import Rows
from jaxgrad._engine.fingerprint import digest
from jaxgrad._losses.kinds import POINT_REGRESSION, kind_of, require_kind
from jaxgrad._models.layers import default_float
from jaxgrad._models.seen_columns import columns_of, remember_columns
from jaxgrad._models.structure import is_torch_module
from jaxgrad._models.tree import COLUMNS, ResidualTree
from jaxgrad._training.batches import read_weights
from jaxgrad._training.folder import locked_folder
from jaxgrad._training.options import Options, passed_on
from jaxgrad._training.stack.layout import stack_placement
from jaxgrad._training.together import for_threads
from jaxgrad._tree import regions
from jaxgrad._tree.levels import Box, FittedNode, LevelFitter, Points
from jaxgrad._types import ArrayData, FilePath, Model


class _Growth(NamedTuple):
    """The options that say which nodes a tree gets."""

    max_depth: int
    tolerance: float
    divide: str
    overlap: float
    min_points: int


@entry_point
def fit_tree(
    make_model: Callable[[nnx.Rngs], Model],
    x: ArrayData,
    y: ArrayData,
    *,
    max_depth: int,
    tolerance: float = 0.0,
    divide: str = "widest",
    overlap: float = 0.2,
    min_points: int = 256,
    stack: bool = False,
    checkpoint: FilePath | None = None,
    mesh: Mesh | None = None,
    **fit_options: Any,
) -> ResidualTree:
    """Fits a network to `y`, then networks on ever smaller boxes to what is left.

    Each node sees its box mapped to [0, 1], and what its ancestors left there, standardised.
    Where siblings overlap they blend smoothly. A child that makes things worse is left out. The
    nodes of a level train side by side, and without `stack` none compiles anything after the root.

    Args:
        make_model: Builds a node from an `nnx.Rngs`. All nodes must have one architecture.
        x: The points, with shape (n, axes).
        y: The values at the points.
        max_depth: The deepest level. The root has depth 0.
        tolerance: A node whose RMSE, in the units of `y`, is within this has no children.
        divide: "widest" cuts the box's longest axis, in the units of `x`. "all" cuts every axis.
        overlap: The share of a cut axis that both children span. With 0.2 each spans 60%.
        min_points: A child with fewer points is left out.
        stack: Whether to train the nodes of a level in one program, as `fit_many` does.
        checkpoint: A folder. After a kill or Ctrl-C, the same call goes on from what was saved
            there, and gives the same tree as an unbroken one.
        mesh: With `stack`, the devices to share a level's nodes among.
        **fit_options: Those of `fit`, for each node, except `validation`, `metrics` and `patience`.

    Example:
        >>> make = lambda rngs: jg.MLP(2, 1, rngs=rngs)
        >>> tree = jg.fit_tree(make, x, y, max_depth=1, min_points=64, steps=100)
        >>> tree.nodes[0].n_points, jg.predict(tree, x).shape
        (512, (512, 1))
    """
    without = ("validation", "metrics", "patience")
    options = for_threads(passed_on("fit_tree", fit_options, without), threading.Lock())
    placement = stack_placement(stack, mesh)
    if kind_of(options.loss):
        require_kind("A tree fits residuals, so loss", options.loss, POINT_REGRESSION)
    if (
        isinstance(make_model, nnx.Module)
        or is_torch_module(make_model)
        or not callable(make_model)
    ):
        raise TypeError("make_model must be a function, such as lambda rngs: MLP(2, 1, rngs=rngs).")
    growth = _Growth(
        max_depth=checks.integer("max_depth", max_depth, minimum=0),
        tolerance=checks.number("tolerance", tolerance),
        divide=checks.choice("divide", divide, ("widest", "all")),
        overlap=checks.number("overlap", overlap, below=1),
        min_points=checks.integer("min_points", min_points, minimum=2),
    )
    rows = as_rows(x, y, options.subset)
    points, y_shape = _read(rows, options)

    call = {"function": "fit_tree", "stack": stack, "seed": options.seed} | growth._asdict()
    if checkpoint is not None:
        call["data"] = digest(points.x, points.residual, points.weight)
    with locked_folder(checkpoint, call) as folder:
        nodes = _grow(LevelFitter(make_model, y_shape, options, placement, folder), points, growth)
    tree = _assemble(nodes, rows.columns)
    remember_columns(tree, columns_of(rows))
    return tree


def _grow(fitter: LevelFitter, points: Points, growth: _Growth) -> list[FittedNode]:
    divided = functools.partial(
        regions.children, divide=growth.divide, overlap=growth.overlap, min_points=growth.min_points
    )
    nodes: list[FittedNode] = []
    level = [Box(regions.bounding(points.x), [], points)]
    while level:
        next_level = []
        for box, node, left in fitter.fit(level):
            lineage = [len(nodes), *box.ancestors]
            nodes.append(FittedNode(node.network, node.columns | {"lineage": lineage}))
            if len(box.ancestors) < growth.max_depth and node.columns["rmse"] > growth.tolerance:
                for region, inside in divided(box.region, left.x):
                    next_level.append(Box(region, lineage, left.within(region, inside)))
        level = next_level
    return nodes


def _read(rows: Rows, options: Options) -> tuple[Points, tuple[int, ...]]:
    shape = rows.x_given.shape
    is_windows = not isinstance(rows, ArrayRows)
    if is_windows or isinstance(shape, dict) or len(shape) > 1 or rows.y_shape is None:
        raise ValueError("fit_tree takes an array x of shape (n, axes), and an array y.")
    if len(rows) == 0:
        raise ValueError("There are no rows to train on.")
    x_field = Field((math.prod(shape),), default_float())
    y_field = Field((int(np.prod(rows.y_shape)),), np.dtype(np.float64))
    weights = read_weights(options.sample_weight, rows)
    # Residuals are kept in float64, but predictions are not, so the same warnings apply.
    rows.typed(x_field, dataclasses.replace(y_field, dtype=default_float()))
    points, values = rows.typed(x_field, y_field).read(rows.positions())
    return Points(points, values, np.ones(len(rows)) if weights is None else weights), rows.y_shape


def _assemble(nodes: list[FittedNode], x_columns: Columns) -> ResidualTree:
    networks, rows = zip(*nodes, strict=True)
    longest = len(rows[-1]["lineage"])
    for row in rows:
        row["lineage"] += [0] * (longest - len(row["lineage"]))
    columns = {name: np.array([row[name] for row in rows]) for name in COLUMNS}
    stacked = [np.stack(leaves) for leaves in zip(*(n.leaves for n in networks), strict=True)]
    together = networks[0].parts.evaluating(jax.device_put(stacked))
    return ResidualTree(together, columns=x_columns, **jax.device_put(columns))
