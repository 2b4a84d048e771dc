"""Runs a `ResidualTree` sparsely: each node sees only the rows that fall in its box.

How many rows those are depends on the data, which a compiled program cannot follow. So NumPy
routes the rows down the tree, and only the networks run on the device.
"""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx

from jaxgrad._data.fields import Field
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import ArrayRows, Rows
from jaxgrad._data.tables import Table
from jaxgrad._engine.forward import loss_pass, prediction_pass
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import Network
from jaxgrad._engine.passes import require_finite
from jaxgrad._models.structure import take_apart
from jaxgrad._models.tree import ResidualTree, pick, regions_of, table_on_host

_BLOCK_ROWS = 2**18
"""The rows that are routed at a time. Each node costs a call for each block that reaches it."""


def applies_to(job: Job) -> bool:
    """Rows are routed on the host, where windows do not exist."""
    return job.network.traits.sparse is not None and isinstance(job.rows, ArrayRows)


def predict(job: Job, chunk_size: int | None, progress: bool | None) -> np.ndarray:
    results = np.empty((len(job.rows), *job.output.shape), job.output.dtype)
    for part, predictions, _ in _blocks(job, chunk_size, progress):
        results[part] = predictions
    return results


def losses(job: Job, chunk_size: int | None, progress: bool | None) -> np.ndarray:
    results = np.empty(len(job.rows), np.promote_types(job.output.dtype, np.float32))
    for part, predictions, y in _blocks(job, chunk_size, progress):
        require_finite("The loss", predictions, job.rows, part)
        # As the inputs of a model that does nothing, the predictions meet the usual loss pass.
        rows = _rows(predictions, y, job.rows.y_field)
        compare = dataclasses.replace(job, network=Network(_Passthrough()), rows=rows)
        results[part] = loss_pass(compare, chunk_size).collect(rows)
        require_finite("The loss", results[part], job.rows, part)
    return results


class _Passthrough(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x


class _Router:
    """A tree's nodes, and the one program that runs any of them."""

    def __init__(self, tree: ResidualTree, job: Job, chunk_size: int | None) -> None:
        self._placement = job.placement
        self._table = table_on_host(tree)
        self._regions = regions_of(self._table)
        parts = take_apart(tree.networks)
        self._stacked = [np.asarray(leaf) for leaf in parts.leaves]

        self._children: list[list[int]] = [[] for _ in self._table["lineage"]]
        for child, lineage in enumerate(self._table["lineage"][1:], start=1):
            parent = lineage[1]
            self._children[parent].append(child)

        # All nodes have one architecture, so the root's program runs any node's weights.
        root = Network(parts.assemble([leaf[0] for leaf in self._stacked]))
        no_points = _rows(self._table["low"][:0])  # They give the shape and dtype of a point.
        root_job = dataclasses.replace(job, network=root, rows=no_points)
        self._forward = prediction_pass(root_job, chunk_size)

    def add_to(self, total: np.ndarray, x: np.ndarray) -> None:
        """Adds the tree's values at `x` to `total`, which has shape (rows, outputs)."""
        points = x.reshape(len(x), -1).astype(self._regions.low.dtype)
        self._add_node(total, 0, points, np.arange(len(x)), np.ones(len(x), points.dtype))

    def _add_node(
        self, total: np.ndarray, node: int, x: np.ndarray, rows: np.ndarray, weight: np.ndarray
    ) -> None:
        """`x` are the rows of `total` numbered `rows`, and `weight` is the parent's at each."""
        region = pick(self._regions, node)
        weight = weight * region.share(x)
        inside = np.flatnonzero(weight)
        if len(inside) == 0:  # No descendant has any weight either.
            return
        x, rows, weight = x[inside], rows[inside], weight[inside]
        leaves = self._placement.replicate([leaf[node] for leaf in self._stacked])
        y = self._forward.collect(_rows(region.local(x)), leaves).reshape(len(x), -1)
        raw = y * self._table["scale"][node] + self._table["mean"][node]
        total[rows] += weight[:, None] * raw
        for child in self._children[node]:
            self._add_node(total, child, x, rows, weight)


def _blocks(
    job: Job, chunk_size: int | None, progress: bool | None
) -> Iterator[tuple[slice, np.ndarray, np.ndarray | None]]:
    """Yields a slice of the rows, its predictions and its targets."""
    form = job.network.traits.sparse
    assert form is not None
    router = _Router(form.tree, job, chunk_size)
    with job.bar(progress, "predict", len(job.rows)) as bar:
        for part in spans(len(job.rows), _BLOCK_ROWS):
            x, *targets = job.rows.read(job.rows.positions(part))
            total = np.zeros((len(x), *job.output.shape), job.output.dtype)
            # `before` and `after` are those of a wrapper, as `standardized` puts around a tree.
            router.add_to(total.reshape(len(x), -1), form.before(x))
            bar.advance(len(x))
            yield part, form.after(total), targets[0] if targets else None


def _rows(x: np.ndarray, y: np.ndarray | None = None, y_field: Field | None = None) -> Rows:
    rows = ArrayRows(Table("x", x), None if y is None else Table("y", y))
    return rows.typed(Field(x.shape[1:], x.dtype), y_field)
