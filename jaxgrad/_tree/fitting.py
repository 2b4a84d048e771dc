"""Fitting a `ResidualTree`, level by level."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._data.array_rows import ArrayRows
from jaxgrad._data.columns import Columns
from jaxgrad._data.fields import Field
from jaxgrad._data.inputs import as_rows
from jaxgrad._data.rows import Rows
from jaxgrad._engine.forward import prediction_pass
from jaxgrad._engine.job import prepare
from jaxgrad._engine.network import Network
from jaxgrad._engine.progress import Bar
from jaxgrad._losses.kinds import kind_of, require_kind
from jaxgrad._models.layers import default_float
from jaxgrad._models.seen_columns import columns_of, remember_columns
from jaxgrad._models.tree import COLUMNS, Region, ResidualTree
from jaxgrad._surroundings import entry_point
from jaxgrad._torch.adoption import EXAMPLE_ROWS, adopted, is_torch_module
from jaxgrad._training.batches import read_weights
from jaxgrad._training.identity import digest_key
from jaxgrad._training.loop import Run
from jaxgrad._training.many import for_threads, require_separate, side_by_side
from jaxgrad._training.options import Options, passed_on
from jaxgrad._tree import regions
from jaxgrad._types import ArrayData, Model

_POINT_LOSSES = ("mse", "mae", "huber", "smooth_l1")


@dataclasses.dataclass(frozen=True)
class _Points:
    """A box's points, with what is left to fit at each and how much each counts."""

    x: np.ndarray
    residual: np.ndarray
    weight: np.ndarray

    def within(self, region: Region, inside: np.ndarray) -> "_Points":
        x = self.x[inside]
        return _Points(x, self.residual[inside], self.weight[inside] * region.share(x))

    def error(self) -> float:
        return float(self.weight @ np.square(self.residual).sum(axis=1))


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A node that is yet to be fitted."""

    region: Region
    ancestors: list[int]
    points: _Points


class _Node(NamedTuple):
    network: Network
    columns: dict[str, Any]
    """Its row of the tree's table."""


class _Fitted(NamedTuple):
    node: _Node
    left: _Points
    """The node's points, with what it leaves for its children."""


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
    **fit_options: Any,
) -> ResidualTree:
    """Fits a network to `y`, then networks on ever smaller boxes to what is left.

    Each node sees its box mapped to [0, 1], and what its ancestors left there, standardised.
    Where siblings overlap they blend smoothly. A child that makes things worse is left out. The
    nodes of a level train side by side, and none compiles anything after the root.

    Args:
        make_model: Builds a node from an `nnx.Rngs`. All nodes must have one architecture.
        x: The points, with shape (n, axes).
        y: The values at the points.
        max_depth: The deepest level. The root has depth 0.
        tolerance: A node whose RMSE, in the units of `y`, is within this has no children.
        divide: "widest" cuts the box's longest axis, in the units of `x`. "all" cuts every axis.
        overlap: The share of a cut axis that both children span. With 0.2 each spans 60%.
        min_points: A child with fewer points is left out.
        **fit_options: Those of `fit`, for each node, except `validation`, `patience`,
            `checkpoint` and `mesh`.

    Example:
        >>> make = lambda rngs: jg.MLP(2, 1, rngs=rngs)
        >>> tree = jg.fit_tree(make, x, y, max_depth=1, min_points=64, steps=100)
        >>> tree.nodes[0].n_points, jg.predict(tree, x).shape
        (512, (512, 1))
    """
    without = ("validation", "patience", "checkpoint", "mesh")
    options = for_threads(passed_on("fit_tree", fit_options, without))
    if kind_of(options.loss):
        require_kind("A tree fits residuals, so loss", options.loss, _POINT_LOSSES)
    if (
        isinstance(make_model, nnx.Module)
        or is_torch_module(make_model)
        or not callable(make_model)
    ):
        raise TypeError("make_model must be a function, such as lambda rngs: MLP(2, 1, rngs=rngs).")
    max_depth = checks.integer("max_depth", max_depth, minimum=0)
    tolerance = checks.number("tolerance", tolerance)
    divided = functools.partial(
        regions.children,
        divide=checks.choice("divide", divide, ("widest", "all")),
        overlap=checks.number("overlap", overlap, below=1),
        min_points=checks.integer("min_points", min_points, minimum=2),
    )
    rows = as_rows(x, y, options.subset)
    points, y_shape = _read(rows, options)

    nodes: list[_Node] = []
    level = [_Plan(regions.bounding(points.x), [], points)]
    tried = 0  # Nodes that are left out count too, so that each node's seed is its own.
    for depth in range(max_depth + 1):
        root = nodes[0].network if nodes else None
        results = _fit_level(make_model, level, y_shape, options, tried, root)
        tried += len(level)
        next_level = []
        for plan, result in zip(level, results, strict=True):
            if result is None:
                continue
            node, left = result
            lineage = [len(nodes), *plan.ancestors]
            nodes.append(_Node(node.network, node.columns | {"lineage": lineage}))
            if depth < max_depth and node.columns["rmse"] > tolerance:
                for region, inside in divided(plan.region, left.x):
                    next_level.append(_Plan(region, lineage, left.within(region, inside)))
        level = next_level
        if not level:
            break
    tree = _assemble(nodes, rows.columns)
    remember_columns(tree, columns_of(rows))
    return tree


def _read(rows: Rows, options: Options) -> tuple[_Points, tuple[int, ...]]:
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
    return _Points(points, values, np.ones(len(rows)) if weights is None else weights), rows.y_shape


def _fit_level(
    make_model: Callable[[nnx.Rngs], Model],
    level: list[_Plan],
    y_shape: tuple[int, ...],
    options: Options,
    first: int,
    root: Network | None,
) -> list[_Fitted | None]:
    indices = range(first, first + len(level))
    seeds = [int(np.random.default_rng([options.seed, i]).integers(2**31)) for i in indices]
    models = [make_model(nnx.Rngs(seed)) for seed in seeds]
    require_separate(models)
    example = level[0].region.local(level[0].points.x[:EXAMPLE_ROWS])
    # Copies, which are cut loose from a PyTorch module that they came from.
    models = [
        nnx.clone(adopted(model, lambda _: example, training=True))
        if is_torch_module(model)
        else model
        for model in models
    ]
    if root:
        _require_alike(root, models, Field(level[0].points.x.shape[1:], default_float()))

    def fit(i: int, bar: Bar, cancelled: threading.Event) -> _Fitted | None:
        plan, started = level[i], time.perf_counter()
        points = plan.points
        if not points.weight.any():
            return None
        mean = np.average(points.residual, axis=0, weights=points.weight)
        scale = np.sqrt(np.average((points.residual - mean) ** 2, axis=0, weights=points.weight))
        x = plan.region.local(points.x)
        y = ((points.residual - mean) / np.where(scale > 0, scale, 1)).reshape(len(x), *y_shape)
        own = dataclasses.replace(options, seed=seeds[i], subset=None, sample_weight=points.weight)
        try:
            Run(models[i], x, y, own, indices[i]).train(Bar(False), cancelled)
        except FloatingPointError:
            if not plan.ancestors:
                raise
            # It holds its last good epoch, and is judged like any other child.

        job = prepare(models[i], x)
        fitted = prediction_pass(job).collect(job.rows).reshape(len(x), -1) * scale + mean
        left = dataclasses.replace(points, residual=points.residual - fitted)
        bar.advance(1)
        if plan.ancestors and not left.error() < points.error():
            return None
        rmse, seconds = np.sqrt(np.mean(left.residual**2)), time.perf_counter() - started
        figures = {
            "mean": mean,
            "scale": scale,
            "n_points": len(x),
            "rmse": rmse,
            "seconds": seconds,
        }
        return _Fitted(_Node(job.network, plan.region._asdict() | figures), left)

    with Bar(options.progress, f"depth {len(level[0].ancestors)}", len(level), "nodes") as bar:
        tasks = [functools.partial(fit, i, bar) for i in range(len(level))]
        return side_by_side(tasks, [len(plan.points.x) for plan in level])


def _require_alike(root: Network, models: list[nnx.Module], x: Field) -> None:
    """A tree keeps only its root's structure, and each node's arrays."""

    def outline(network: Network) -> Hashable:
        # As a digest, because the keys of two traces with a callback are never equal.
        return network.architecture, digest_key(network.forward_key(x, 2))

    expected = outline(root)
    if any(outline(Network(model)) != expected for model in models):
        raise ValueError("make_model must build the same architecture every time.")


def _assemble(nodes: list[_Node], x_columns: Columns) -> ResidualTree:
    networks, rows = zip(*nodes, strict=True)
    longest = len(rows[-1]["lineage"])
    for row in rows:
        row["lineage"] += [0] * (longest - len(row["lineage"]))
    columns = {name: np.array([row[name] for row in rows]) for name in COLUMNS}
    stacked = [np.stack(leaves) for leaves in zip(*(n.leaves for n in networks), strict=True)]
    together = networks[0].parts.evaluating(jax.device_put(stacked))
    return ResidualTree(together, columns=x_columns, **jax.device_put(columns))
