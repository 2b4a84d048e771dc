"""Fitting a `ResidualTree`, in rounds.

A node depends only on what its ancestors left. So a round divides some leaves, and trains all their
children together, as the models of `fit_many` are. Without `max_nodes`, a round is a whole level.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable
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
from jaxgrad._engine.watch import reach_of
from jaxgrad._losses.kinds import POINT_REGRESSION, kind_of, require_kind
from jaxgrad._losses.objective import Objective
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
from jaxgrad._tree.division import Divide, bounding, halves, in_boxes

_DERIVATIVES = {"grad", "value_and_grad", "jvp", "vjp", "jacfwd", "jacrev", "jacobian", "hessian"}


@entry_point
def fit_tree(
    make_model: Callable[[nnx.Rngs], Model],
    x: ArrayData,
    y: ArrayData,
    *,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    tolerance: float = 0.0,
    divide: str | Divide = "widest",
    overlap: float = 0.2,
    min_points: int = 256,
    stack: bool = False,
    checkpoint: FilePath | None = None,
    mesh: Mesh | None = None,
    **fit_options: Any,
) -> ResidualTree:
    """Fits a network to `y`, then networks on ever smaller boxes to what is left.

    Each node sees its box mapped to [0, 1], and what its ancestors left there, standardised.
    Where siblings overlap they blend smoothly. A child that makes things worse is left out. Nodes
    train side by side, and without `stack` none compiles anything after the root.

    Args:
        make_model: Builds a node from an `nnx.Rngs`. All nodes must have one architecture.
        x: The points, with shape (n, axes).
        y: The values at the points.
        max_depth: The deepest level. The root has depth 0.
        max_nodes: The most networks. With it, the leaves that have the most squared error are
            divided first, and without it level by level. Give this, `max_depth` or both.
        tolerance: A node whose RMSE, in the units of `y`, is within this has no children.
        divide: "widest" cuts the box's longest axis, in the units of `x`. "all" cuts every axis.
            A function `divide(x, residual)` of a node's points returns its children's boxes, with
            shape (children, 2, axes), or None. They must not overlap, and may leave gaps.
        overlap: The share of a cut axis that both children span. With 0.2 each spans 60%.
        min_points: A child with fewer points is left out.
        stack: Whether to train many nodes in one program, as `fit_many` does.
        checkpoint: A folder. After a kill or Ctrl-C, the same call goes on from what was saved
            there, and gives the same tree as an unbroken one. Without it, such a call is lost.
        mesh: With `stack`, the devices to share the nodes among.
        **fit_options: Those of `fit`, for each node, except `privacy`, `validation` and those
            that need validation.

    Examples:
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
    if options.is_masked:
        raise ValueError("A tree needs a residual at each point, so it takes no Masked loss.")
    if options.has_torch_optimizer:
        raise TypeError(
            "A PyTorch optimizer belongs to one model, but fit_tree makes a model for each node. "
            "Use the default Adam, with learning_rate and weight_decay, or an optax optimizer."
        )
    placement = stack_placement(stack, mesh)
    if kind_of(options.loss):  # A user's own function has no kind, and is taken on trust.
        require_kind("A tree fits residuals, so loss", options.loss, POINT_REGRESSION)
    if isinstance(options.loss, Objective) and reach_of(options.loss).words & _DERIVATIVES:
        checks.warn(
            "In fit_tree, an Objective sees one node, which fits a scaled residual on its box "
            "mapped to [0, 1]. So a derivative there is not the tree's, nor in the units of x and "
            "y. For an equation or an eikonal loss, use fit."
        )
    is_model = isinstance(make_model, nnx.Module) or is_torch_module(make_model)
    if is_model or not callable(make_model):  # A model is callable too.
        raise TypeError("make_model must be a function, such as lambda rngs: MLP(2, 1, rngs=rngs).")
    if max_depth is None and max_nodes is None:
        raise TypeError("fit_tree must know where to stop. Pass max_depth=, max_nodes= or both.")
    growth = _Growth(
        max_depth=None if max_depth is None else checks.integer("max_depth", max_depth, minimum=0),
        max_nodes=None if max_nodes is None else checks.integer("max_nodes", max_nodes),
        tolerance=checks.number("tolerance", tolerance),
        divide=divide if callable(divide) else checks.choice("divide", divide, ("widest", "all")),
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
    if callable(divide):  # It is known by its boxes, which each node's own file records.
        call["divide"] = "a function"
    if checkpoint is not None:
        call["data"] = digest(points.x, points.residual, points.weight)
    with locked_folder(checkpoint, call) as folder:
        nodes = _grow(_RoundFitter(make_model, y_shape, options, placement, folder), points, growth)
    tree = _assemble(nodes, rows.columns)
    remember_columns(tree, columns_of(rows))
    remember_target(tree, rows)
    return tree


class _Growth(NamedTuple):
    """The options that say which nodes a tree gets."""

    max_depth: int | None
    max_nodes: int | None
    tolerance: float
    divide: str | Divide
    overlap: float
    min_points: int


@dataclasses.dataclass(frozen=True)
class _Points:
    """A box's points, with what is left to fit at each and how much each counts."""

    x: np.ndarray
    residual: np.ndarray
    weight: np.ndarray
    is_known: np.ndarray
    """False where `sample_weight` is 0, and so `y` may hold any filler."""

    def within(self, region: Region, inside: np.ndarray) -> "_Points":
        x = self.x[inside]
        weight = self.weight[inside] * region.share(x)
        return _Points(x, self.residual[inside], weight, self.is_known[inside])

    def rmse(self) -> float:
        known = self.residual[self.is_known]
        return np.sqrt(np.mean(known**2)) if len(known) else 0.0

    def error(self) -> float:
        return float(self.weight @ np.square(self.residual).sum(axis=1))


class _Box(NamedTuple):
    """The place of a node that is yet to be fitted."""

    region: Region
    ancestors: list[int]
    """Their places in the tree, the parent first."""
    points: _Points


class _Leaf(NamedTuple):
    """A node that has no children yet."""

    region: Region
    lineage: list[int]
    """Its own place in the tree, and then its ancestors'."""
    left: _Points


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
    weights = np.ones(len(rows)) if weights is None else weights
    return _Points(points, values, weights, weights > 0), rows.y_shape


def _grow(fitter: "_RoundFitter", points: _Points, growth: _Growth) -> list[_FittedNode]:
    """The nodes in the order in which they were fitted."""
    children = functools.partial(_children, growth=growth, y_shape=fitter.y_shape)
    nodes: list[_FittedNode] = []
    leaves: list[_Leaf] = []  # Those that may still be divided.
    boxes = [_Box(bounding(points.x), [], points)]
    while boxes:
        for box, node, left in fitter.fit(boxes):
            lineage = [len(nodes), *box.ancestors]
            nodes.append(_FittedNode(node.network, node.columns | {"lineage": lineage}))
            if len(box.ancestors) != growth.max_depth and node.columns["rmse"] > growth.tolerance:
                leaves.append(_Leaf(box.region, lineage, left))
        if growth.max_nodes is None:
            boxes, leaves = [box for leaf in leaves for box in children(leaf)], []
        else:
            boxes = _divide_worst(leaves, children, room=growth.max_nodes - len(nodes))
    return nodes


def _divide_worst(
    leaves: list[_Leaf], children: Callable[[_Leaf], list[_Box]], room: int
) -> list[_Box]:
    """Takes the leaves with the most squared error out of `leaves`, and gives their children.

    A child is seldom left with more than half of its parent's error. So all leaves with at least
    half as much as the worst come before its children, and can be divided in the same round.
    """
    leaves.sort(key=lambda leaf: leaf.left.error())
    boxes: list[_Box] = []
    least = 0.0
    while leaves and len(boxes) < room and leaves[-1].left.error() >= least:
        leaf = leaves.pop()
        boxes += sorted(children(leaf), key=lambda box: -box.points.error())
        if boxes:
            least = max(least, leaf.left.error() / 2)
    return boxes[:room]


def _children(leaf: _Leaf, growth: _Growth, y_shape: Shape) -> list[_Box]:
    region, lineage, left = leaf
    limits: dict[str, Any] = {"overlap": growth.overlap, "min_points": growth.min_points}
    if callable(growth.divide):
        # Copies, which the user's function may change.
        given = growth.divide(left.x.copy(), left.residual.reshape(-1, *y_shape).copy())
        parts = in_boxes(given, region, left.x, **limits)
    else:
        parts = halves(region, left.x, every_axis=growth.divide == "all", **limits)
    return [_Box(part, lineage, left.within(part, inside)) for part, inside in parts]


def _assemble(nodes: list[_FittedNode], x_columns: Columns) -> ResidualTree:
    order = sorted(range(len(nodes)), key=lambda i: len(nodes[i].columns["lineage"]))  # By level.
    networks, rows = zip(*(nodes[i] for i in order), strict=True)
    place, longest = np.argsort(order), len(rows[-1]["lineage"])
    for row in rows:  # Shorter lineages are filled up with the root, whose share is 1.
        row["lineage"] = place[row["lineage"] + [0] * (longest - len(row["lineage"]))]
    columns = {name: np.array([row[name] for row in rows]) for name in COLUMNS}
    stacked = [np.stack(leaves) for leaves in zip(*(n.leaves for n in networks), strict=True)]
    together = networks[0].parts.evaluating(jax.device_put(stacked))
    return ResidualTree(together, columns=x_columns, **jax.device_put(columns))


# The nodes of one round.


class _Candidate(NamedTuple):
    """A box, its model, and what takes that model's outputs to raw units."""

    box: _Box
    model: nnx.Module
    number: int
    seed: int
    mean: np.ndarray
    scale: np.ndarray

    def inputs(self) -> np.ndarray:
        # A point on the border may round to just outside, which a `GridMLP` would refuse.
        return self.box.region.local(self.box.points.x).clip(0, 1)

    def targets(self) -> np.ndarray:
        # A constant channel has a scale of 0, so the node predicts exactly its mean.
        return (self.box.points.residual - self.mean) / np.where(self.scale > 0, self.scale, 1)


@dataclasses.dataclass
class _RoundFitter:
    """Fits a tree's rounds in turn. With `stacks_on`, each round is stacked on those devices."""

    make_model: Callable[[nnx.Rngs], Model]
    y_shape: Shape
    options: Options
    stacks_on: Placement | None
    folder: Folder | None
    _tried: int = 0
    """Nodes that are left out count too, so that each node's seed and file are its own."""
    _outline: Hashable = None
    """The root's."""

    def fit(self, boxes: list[_Box]) -> list[_Fitted]:
        """The nodes that are kept, in the order of their boxes."""
        candidates, depth = self._candidates(boxes), max(len(box.ancestors) for box in boxes)
        if not candidates:
            return []
        plans = self._plans(candidates)
        if self.options.on_epoch is None:
            self._require_alike(candidates)
        layout = lay_out(plans, self.stacks_on) if self.stacks_on else None
        regions = {plan: each.box.region for plan, each in zip(plans, candidates, strict=True)}
        identity = lambda plan: _identity(plan, regions[plan])
        outcomes = train_together(plans, layout, self.folder, f"depth {depth}", identity)
        # A child that diverged holds its last good epoch, and is judged like any other.
        if error := first_failure(outcomes, may_diverge=depth > 0):
            raise error
        if self.options.on_epoch is not None:  # It may change a node, so only the end counts.
            self._require_alike(candidates)
        pairs = list(zip(candidates, outcomes, strict=True))
        judged = ordered_map(lambda pair: _judged(*pair), pairs, Placement().workers)
        return [each for each in judged if each is not None]

    def _candidates(self, boxes: list[_Box]) -> list[_Candidate]:
        numbers = range(self._tried, self._tried + len(boxes))
        self._tried = numbers.stop
        seeds = [
            int(np.random.default_rng([self.options.seed, i]).integers(2**31)) for i in numbers
        ]
        models, candidates = self._models(boxes[0], seeds), []
        for box, model, number, seed in zip(boxes, models, numbers, seeds, strict=True):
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
        """The round's points are one table, in which each node has a range."""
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
        job = plans[0].job
        # A module's graph gives its logits by themselves, and a Flax model its whole record.
        if not (job.packing.is_bare or (isinstance(job.model, Graph) and usual(job.returned))):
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
    key = network.forward_key(Field(x.shape[1:], default_float()), 2)
    # As a digest, because the keys of two traces with a callback are never equal.
    return network.architecture, digest_key(key)


def _identity(plan: Plan, region: Region) -> RunIdentity:
    """A node is known by its box, and the folder knows the tree's data.

    On another machine residuals round differently, and may even put two leaves in another order.
    """
    own, box = identity_of(plan), [region.low.tolist(), region.high.tolist()]
    return dataclasses.replace(own, options={"box": box} | own.options, data={})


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
        "rmse": left.rmse(),
        "seconds": outcome.history.seconds.sum(),
    }
    return _Fitted(box, _FittedNode(job.network, box.region._asdict() | figures), left)
