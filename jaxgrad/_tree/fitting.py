"""Fitting a `ResidualTree`, level by level.

The nodes of a level depend only on what their ancestors left, so they train together, as the
models of `fit_many` do. A node that is kept hands its residual on to the boxes that it is cut into.
"""

import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxgrad._aten.model import Graph
from jaxgrad._base import checks
from jaxgrad._base.threads import ordered_map
from jaxgrad._base.types import ArrayData, FilePath, Model, Shape
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.fields import Field
from jaxgrad._data.roles import ONE_ARRAY
from jaxgrad._data.rows import ArrayRows, Columns, Rows
from jaxgrad._door import prepare
from jaxgrad._engine.forward import prediction_pass
from jaxgrad._engine.inputs import as_rows
from jaxgrad._engine.keys import digest
from jaxgrad._engine.network import Network
from jaxgrad._engine.placement import Placement
from jaxgrad._losses.kinds import POINT_REGRESSION, kind_of, require_kind
from jaxgrad._models.layers import default_float
from jaxgrad._models.outputs import usual
from jaxgrad._models.seen_columns import columns_of, remember_columns, remember_target
from jaxgrad._models.structure import is_torch_module
from jaxgrad._models.tree import COLUMNS, Region, ResidualTree
from jaxgrad._torch.adoption import adopted
from jaxgrad._torch.example import EXAMPLE_ROWS
from jaxgrad._training.batches import read_weights
from jaxgrad._training.checkpoint import Folder, locked_folder
from jaxgrad._training.identity import RunIdentity, digest_key, identity_of
from jaxgrad._training.loop import Ending
from jaxgrad._training.many import (
    first_failure,
    for_threads,
    refuse_loader,
    require_separate,
    train_together,
)
from jaxgrad._training.options import Options, passed_on
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import Shared
from jaxgrad._training.stack import lay_out, stack_placement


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
        **fit_options: Those of `fit`, for each node, except `privacy`, `validation` and those
            that need validation.

    Example:
        >>> make = lambda rngs: jg.MLP(2, 1, rngs=rngs)
        >>> tree = jg.fit_tree(make, x, y, max_depth=1, min_points=64, steps=100)
        >>> tree.nodes[0].n_points, jg.predict(tree, x).shape
        (512, (512, 1))
    """
    if fit_options.get("privacy") is not None:
        raise ValueError(
            "fit_tree cannot take privacy: a tree's regions and scales come from the rows with no "
            "noise, and each row trains several networks. Use fit."
        )
    without = ("privacy", "validation", "metrics", "monitor", "patience")
    options = for_threads(passed_on("fit_tree", fit_options, without), threading.Lock())
    if options.has_torch_optimizer:
        raise TypeError(
            "A PyTorch optimizer belongs to one model, but fit_tree makes a model for each node. "
            "Use the default Adam, with learning_rate and weight_decay, or an optax optimizer."
        )
    placement = stack_placement(stack, mesh)
    if kind_of(options.loss):  # A user's own function has no kind, and is taken on trust.
        require_kind("A tree fits residuals, so loss", options.loss, POINT_REGRESSION)
    is_model = isinstance(make_model, nnx.Module) or is_torch_module(make_model)
    if is_model or not callable(make_model):  # A model is callable too.
        raise TypeError("make_model must be a function, such as lambda rngs: MLP(2, 1, rngs=rngs).")
    growth = _Growth(
        max_depth=checks.integer("max_depth", max_depth, minimum=0),
        tolerance=checks.number("tolerance", tolerance),
        divide=checks.choice("divide", divide, ("widest", "all")),
        overlap=checks.number("overlap", overlap, below=1),
        min_points=checks.integer("min_points", min_points, minimum=2),
    )
    refuse_loader("fit_tree", x)
    rows = as_rows(x, y, options.subset, signature=ONE_ARRAY)
    if rows.lengths is not None:
        raise TypeError("fit_tree takes points with the same coordinates, and so no Padded.")
    points, y_shape = _read(rows, options)

    # What a checkpoint's folder must agree with, for this call to go on from it.
    call = {"function": "fit_tree", "stack": stack, "seed": options.seed} | growth._asdict()
    if checkpoint is not None:
        call["data"] = digest(points.x, points.residual, points.weight)
    with locked_folder(checkpoint, call) as folder:
        nodes = _grow(_LevelFitter(make_model, y_shape, options, placement, folder), points, growth)
    tree = _assemble(nodes, rows.columns)
    remember_columns(tree, columns_of(rows))
    remember_target(tree, rows)
    return tree


class _Growth(NamedTuple):
    """The options that say which nodes a tree gets."""

    max_depth: int
    tolerance: float
    divide: str
    overlap: float
    min_points: int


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


class _Box(NamedTuple):
    """The place of a node that is yet to be fitted."""

    region: Region
    ancestors: list[int]
    """Their places in the tree, the parent first."""
    points: _Points


class _FittedNode(NamedTuple):
    network: Network
    columns: dict[str, Any]
    """Its row of the tree's table."""


class _Fitted(NamedTuple):
    box: _Box
    node: _FittedNode
    left: _Points
    """The node's points, with what it leaves for its children."""


def _read(rows: Rows, options: Options) -> tuple[_Points, Shape]:
    """All the points, flat and on the host, and the shape of a target."""
    shape = rows.x_given.shape
    is_windows = not isinstance(rows, ArrayRows)
    if is_windows or isinstance(shape, dict) or len(shape) > 1 or rows.y_shape is None:
        raise ValueError("fit_tree takes an array x of shape (n, axes), and an array y.")
    if len(rows) == 0:
        raise ValueError("There are no rows to train on.")
    x_field = Field((math.prod(shape),), default_float())
    y_field = Field((math.prod(rows.y_shape),), np.dtype(np.float64))
    weights = read_weights(options.sample_weight, rows)
    # Residuals are kept in float64, but predictions are not, so the same warnings apply.
    rows.typed(x_field, dataclasses.replace(y_field, dtype=default_float()))
    points, values = rows.typed(x_field, y_field).read(rows.positions())
    return _Points(points, values, np.ones(len(rows)) if weights is None else weights), rows.y_shape


def _grow(fitter: "_LevelFitter", points: _Points, growth: _Growth) -> list[_FittedNode]:
    """Breadth first, so that every node comes after its parent."""
    nodes: list[_FittedNode] = []
    level = [_Box(_bounding(points.x), [], points)]
    while level:
        next_level = []
        for box, node, left in fitter.fit(level):
            lineage = [len(nodes), *box.ancestors]
            nodes.append(_FittedNode(node.network, node.columns | {"lineage": lineage}))
            if len(box.ancestors) < growth.max_depth and node.columns["rmse"] > growth.tolerance:
                for region, inside in _children(box.region, left.x, growth):
                    next_level.append(_Box(region, lineage, left.within(region, inside)))
        level = next_level
    return nodes


def _assemble(nodes: list[_FittedNode], x_columns: Columns) -> ResidualTree:
    networks, rows = zip(*nodes, strict=True)
    # The last node is a deepest one. The others are filled up with the root, whose share is 1.
    longest = len(rows[-1]["lineage"])
    for row in rows:
        row["lineage"] += [0] * (longest - len(row["lineage"]))
    columns = {name: np.array([row[name] for row in rows]) for name in COLUMNS}
    stacked = [np.stack(leaves) for leaves in zip(*(n.leaves for n in networks), strict=True)]
    together = networks[0].parts.evaluating(jax.device_put(stacked))
    return ResidualTree(together, columns=x_columns, **jax.device_put(columns))


# The nodes of one level.


class _Candidate(NamedTuple):
    """A box, its model, and what takes that model's outputs to raw units."""

    box: _Box
    model: nnx.Module
    number: int
    seed: int
    mean: np.ndarray
    scale: np.ndarray

    def inputs(self) -> np.ndarray:
        return self.box.region.local(self.box.points.x)

    def targets(self) -> np.ndarray:
        # A constant channel has a scale of 0, so the node predicts exactly its mean.
        return (self.box.points.residual - self.mean) / np.where(self.scale > 0, self.scale, 1)


@dataclasses.dataclass
class _LevelFitter:
    """Fits a tree's levels in turn. With `stacks_on`, each level is stacked on those devices."""

    make_model: Callable[[nnx.Rngs], Model]
    y_shape: Shape
    options: Options
    stacks_on: Placement | None
    folder: Folder | None
    _tried: int = 0
    """Nodes that are left out count too, so that each node's seed and file are its own."""
    _outline: Hashable = None
    """The root's."""

    def fit(self, level: list[_Box]) -> list[_Fitted]:
        """The nodes that are kept, in the order of their boxes."""
        candidates, depth = self._candidates(level), len(level[0].ancestors)
        if not candidates:
            return []
        plans = self._plans(candidates)
        if self.options.on_epoch is None:
            self._require_alike(candidates)
        layout = lay_out(plans, self.stacks_on) if self.stacks_on else None
        outcomes = train_together(plans, layout, self.folder, f"depth {depth}", _without_data)
        # A child that diverged holds its last good epoch, and is judged like any other.
        if error := first_failure(outcomes, may_diverge=depth > 0):
            raise error
        if self.options.on_epoch is not None:  # It may change a node, so only the end counts.
            self._require_alike(candidates)
        pairs = list(zip(candidates, outcomes, strict=True))
        judged = ordered_map(lambda pair: _judged(*pair), pairs, Placement().workers)
        return [each for each in judged if each is not None]

    def _candidates(self, level: list[_Box]) -> list[_Candidate]:
        numbers = range(self._tried, self._tried + len(level))
        self._tried = numbers.stop
        seeds = [
            int(np.random.default_rng([self.options.seed, i]).integers(2**31)) for i in numbers
        ]
        candidates = []
        for box, model, number, seed in zip(
            level, self._models(level[0], seeds), numbers, seeds, strict=True
        ):
            residual, weight = box.points.residual, box.points.weight
            if weight.any():  # `sample_weight` may be 0 all over a box.
                mean = np.average(residual, axis=0, weights=weight)
                scale = np.sqrt(np.average((residual - mean) ** 2, axis=0, weights=weight))
                candidates.append(_Candidate(box, model, number, seed, mean, scale))
        return candidates

    def _models(self, first: _Box, seeds: list[int]) -> list[nnx.Module]:
        models = [self.make_model(nnx.Rngs(seed)) for seed in seeds]
        require_separate(models)
        example = first.region.local(first.points.x[:EXAMPLE_ROWS])

        def converted(module: Model) -> nnx.Module:
            graph = adopted(module, lambda _: example, training=True)
            # A copy is cut loose from the module, and so is spared reading it again at each use.
            return nnx.clone(graph) if self.options.on_epoch is None else graph

        return [converted(model) if is_torch_module(model) else model for model in models]

    def _plans(self, candidates: list[_Candidate]) -> list[Plan]:
        """The level's points are one table, in which each node has a range."""
        x = np.concatenate([each.inputs() for each in candidates])
        y = np.concatenate([each.targets() for each in candidates], dtype=default_float())
        weights = np.concatenate([each.box.points.weight for each in candidates])
        rows, shared = as_rows(x, y.reshape(len(x), *self.y_shape)), Shared()
        plans, start = [], 0
        for each in candidates:
            part = slice(start, start + len(each.box.points.x))
            own = dataclasses.replace(
                self.options, seed=each.seed, subset=part, sample_weight=weights
            )
            plans.append(Plan(each.model, rows, None, own, shared, each.number))
            start = part.stop
        job = plans[0].job if plans else None
        # A module's graph gives its logits by themselves, and a Flax model its whole record.
        if job and not (
            job.packing.is_bare or (isinstance(job.model, Graph) and usual(job.returned))
        ):
            raise TypeError(
                "A tree adds up its nodes' predictions, so make_model must build a model that "
                f"returns one array, but this one returns {job.returned.listing()}."
            )
        return plans

    def _require_alike(self, candidates: list[_Candidate]) -> None:
        """A tree keeps only its root's structure, and each node's arrays."""
        outlines = [_outline_of(each.model, each.box.points.x) for each in candidates]
        self._outline = self._outline or outlines[0]
        if any(each != self._outline for each in outlines):
            cure = ", and on_epoch must leave all nodes alike" if self.options.on_epoch else ""
            raise ValueError(f"make_model must build the same architecture every time{cure}.")


def _outline_of(model: nnx.Module, x: np.ndarray) -> Hashable:
    network = Network(model)
    # As a digest, because the keys of two traces with a callback are never equal.
    return network.architecture, digest_key(
        network.forward_key(Field(x.shape[1:], default_float()), 2)
    )


def _without_data(plan: Plan) -> RunIdentity:
    """The folder knows the tree's data. A node's residuals round differently on another machine."""
    return dataclasses.replace(identity_of(plan), data={})


def _judged(candidate: _Candidate, outcome: Ending) -> _Fitted | None:
    """None for a child that makes things worse."""
    box, points = candidate.box, candidate.box.points
    job = prepare(candidate.model, candidate.inputs())
    outputs = prediction_pass(job).collect(job.rows).reshape(len(points.x), -1)
    fitted = outputs * candidate.scale + candidate.mean
    left = dataclasses.replace(points, residual=points.residual - fitted)
    if box.ancestors and not left.error() < points.error():  # An error of NaN is worse too.
        return None
    figures = {
        "mean": candidate.mean,
        "scale": candidate.scale,
        "n_points": len(points.x),
        "rmse": np.sqrt(np.mean(left.residual**2)),
        "seconds": outcome.history.seconds.sum(),
    }
    return _Fitted(box, _FittedNode(job.network, box.region._asdict() | figures), left)


# How a box is divided.


def _bounding(points: np.ndarray) -> Region:
    zeros = np.zeros(points.shape[1], points.dtype)
    return Region(points.min(axis=0), points.max(axis=0), zeros, zeros, zeros)


def _children(
    parent: Region, points: np.ndarray, growth: _Growth
) -> Iterator[tuple[Region, np.ndarray]]:
    """Yields each child that holds enough of `points`, and which ones it holds."""
    width = parent.high - parent.low
    offered = [int(width.argmax())] if growth.divide == "widest" else range(len(width))
    axes = [axis for axis in offered if width[axis] > 0]

    def cut(
        region: Region, inside: np.ndarray, axes: list[int]
    ) -> Iterator[tuple[Region, np.ndarray]]:
        inside = inside[region.share(points[inside]) > 0]
        if len(inside) < growth.min_points:  # Its own parts could only have fewer.
            return
        if not axes:
            yield region, inside
            return
        for side in (-1, 1):
            yield from cut(_part(region, axes[0], side, growth.overlap), inside, axes[1:])

    if axes:
        # A region holds only its own cuts. Its ancestors' shares are multiplied in later.
        whole = parent._replace(side=np.zeros_like(width))
        yield from cut(whole, np.arange(len(points)), axes)


def _part(region: Region, axis: int, side: int, overlap: float) -> Region:
    """The lower (-1) or upper (1) part of a box along one axis."""
    part = Region(*(np.array(field) for field in region))
    width = region.high[axis] - region.low[axis]
    middle = region.low[axis] + width / 2
    part.side[axis], part.cut[axis], part.blend[axis] = side, middle, overlap * width
    if side < 0:
        part.high[axis] = middle + overlap * width / 2
    else:
        part.low[axis] = middle - overlap * width / 2
    return part
