"""Fits the nodes of one level of a tree."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxgrad._data.fields import Field
from jaxgrad._data.inputs import as_rows
from jaxgrad._engine.forward import prediction_pass
from jaxgrad._engine.job import prepare
from jaxgrad._engine.network import Network
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.threads import ordered_map
from jaxgrad._models.layers import default_float
from jaxgrad._models.structure import is_torch_module
from jaxgrad._models.tree import Region
from jaxgrad._torch.adoption import adopted
from jaxgrad._torch.example import EXAMPLE_ROWS
from jaxgrad._training.folder import Folder
from jaxgrad._training.identity import RunIdentity, digest_key
from jaxgrad._training.options import Options
from jaxgrad._training.plan import Plan
from jaxgrad._training.run import Ending
from jaxgrad._training.shared import Shared
from jaxgrad._training.stack.layout import lay_out
from jaxgrad._training.together import first_failure, require_separate, train_together
from jaxgrad._types import Model, Shape


@dataclasses.dataclass(frozen=True)
class Points:
    """A box's points, with what is left to fit at each and how much each counts."""

    x: np.ndarray
    residual: np.ndarray
    weight: np.ndarray

    def within(self, region: Region, inside: np.ndarray) -> "Points":
        x = self.x[inside]
        return Points(x, self.residual[inside], self.weight[inside] * region.share(x))

    def error(self) -> float:
        return float(self.weight @ np.square(self.residual).sum(axis=1))


class Box(NamedTuple):
    """The place of a node that is yet to be fitted."""

    region: Region
    ancestors: list[int]
    points: Points


class FittedNode(NamedTuple):
    network: Network
    columns: dict[str, Any]
    """Its row of the tree's table."""


class Fitted(NamedTuple):
    box: Box
    node: FittedNode
    left: Points
    """The node's points, with what it leaves for its children."""


class _Candidate(NamedTuple):
    """A box, its model, and what takes that model's outputs to raw units."""

    box: Box
    model: nnx.Module
    number: int
    seed: int
    mean: np.ndarray
    scale: np.ndarray

    def inputs(self) -> np.ndarray:
        return self.box.region.local(self.box.points.x)

    def targets(self) -> np.ndarray:
        return (self.box.points.residual - self.mean) / np.where(self.scale > 0, self.scale, 1)


@dataclasses.dataclass
class LevelFitter:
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

    def fit(self, level: list[Box]) -> list[Fitted]:
        """The nodes that are kept, in the order of their boxes."""
        candidates, depth = self._candidates(level), len(level[0].ancestors)
        if not candidates:
            return []
        plans = self._plans(candidates)
        layout = lay_out(plans, self.stacks_on) if self.stacks_on else None
        outcomes = train_together(plans, layout, self.folder, f"depth {depth}", _without_data)
        # A child that diverged holds its last good epoch, and is judged like any other.
        if error := first_failure(outcomes, may_diverge=depth > 0):
            raise error
        pairs = list(zip(candidates, outcomes, strict=True))
        judged = ordered_map(lambda pair: _judged(*pair), pairs, Placement().workers)
        return [each for each in judged if each is not None]

    def _candidates(self, level: list[Box]) -> list[_Candidate]:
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
            if weight.any():
                mean = np.average(residual, axis=0, weights=weight)
                scale = np.sqrt(np.average((residual - mean) ** 2, axis=0, weights=weight))
                candidates.append(_Candidate(box, model, number, seed, mean, scale))
        return candidates

    def _models(self, first: Box, seeds: list[int]) -> list[nnx.Module]:
        models = [self.make_model(nnx.Rngs(seed)) for seed in seeds]
        require_separate(models)
        example = first.region.local(first.points.x[:EXAMPLE_ROWS])
        # Copies, which are cut loose from a PyTorch module that they came from.
        return [
            nnx.clone(adopted(model, lambda _: example, training=True))
            if is_torch_module(model)
            else model
            for model in models
        ]

    def _plans(self, candidates: list[_Candidate]) -> list[Plan]:
        """The level's points are one table, in which each node has a range."""
        x = np.concatenate([each.inputs() for each in candidates])
        y = np.concatenate([each.targets() for each in candidates], dtype=default_float())
        weights = np.concatenate([each.box.points.weight for each in candidates])
        rows, shared = as_rows(x, y.reshape(len(x), *self.y_shape)), Shared()
        plans, start = [], 0
        for each in candidates:
            if self._outline is not None:
                self._require_alike(each.model, x)
            part = slice(start, start + len(each.box.points.x))
            own = dataclasses.replace(
                self.options, seed=each.seed, subset=part, sample_weight=weights
            )
            plans.append(Plan(each.model, rows, None, own, shared, each.number))
            start = part.stop
        self._outline = self._outline or _outline_of(candidates[0].model, x)
        return plans

    def _require_alike(self, model: nnx.Module, x: np.ndarray) -> None:
        """A tree keeps only its root's structure, and each node's arrays."""
        if _outline_of(model, x) != self._outline:
            raise ValueError("make_model must build the same architecture every time.")


def _outline_of(model: nnx.Module, x: np.ndarray) -> Hashable:
    network = Network(model)
    # As a digest, because the keys of two traces with a callback are never equal.
    return network.architecture, digest_key(
        network.forward_key(Field(x.shape[1:], default_float()), 2)
    )


def _without_data(plan: Plan) -> RunIdentity:
    """The folder knows the tree's data. A node's residuals round differently on another machine."""
    return dataclasses.replace(plan.identity(), data={})


def _judged(candidate: _Candidate, outcome: Ending) -> Fitted | None:
    """None for a child that makes things worse."""
    box, points = candidate.box, candidate.box.points
    job = prepare(candidate.model, candidate.inputs())
    outputs = prediction_pass(job).collect(job.rows).reshape(len(points.x), -1)
    fitted = outputs * candidate.scale + candidate.mean
    left = dataclasses.replace(points, residual=points.residual - fitted)
    if box.ancestors and not left.error() < points.error():
        return None
    figures = {
        "mean": candidate.mean,
        "scale": candidate.scale,
        "n_points": len(points.x),
        "rmse": np.sqrt(np.mean(left.residual**2)),
        "seconds": outcome.history.seconds.sum(),
    }
    return Fitted(box, FittedNode(job.network, box.region._asdict() | figures), left)
