"""Runs a `ResidualTree` sparsely: each node sees only the rows that fall in its box."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._data.indices import spans
from jaxgrad._data.rows import ArrayRows, Field, Rows
from jaxgrad._data.tables import Table
from jaxgrad._engine.forward import loss_pass, prediction_pass
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import Network
from jaxgrad._engine.passes import require_finite
from jaxgrad._models.structure import take_apart
from jaxgrad._models.tree import ResidualTree, pick, regions_of

_BLOCK_ROWS = 2**18


class _Identity(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def predict(
    tree: ResidualTree, job: Job, chunk_size: int | None, progress: bool | None
) -> np.ndarray:
    results = np.empty((len(job.rows), *job.output.shape), job.output.dtype)
    for part, predictions, _ in _blocks(tree, job, chunk_size, progress):
        results[part] = predictions
    return results


def losses(
    tree: ResidualTree, job: Job, chunk_size: int | None, progress: bool | None
) -> np.ndarray:
    results = np.empty(len(job.rows), np.promote_types(job.output.dtype, np.float32))
    for part, predictions, y in _blocks(tree, job, chunk_size, progress):
        positions = job.rows.positions(part)
        require_finite("The loss", predictions, positions)
        rows = _rows(predictions, y, job.rows.y_field)
        compare = dataclasses.replace(job, network=Network(_Identity()), rows=rows)
        results[part] = loss_pass(compare, chunk_size).collect(rows)
        require_finite("The loss", results[part], positions)
    return results


def _blocks(
    tree: ResidualTree, job: Job, chunk_size: int | None, progress: bool | None
) -> Iterator[tuple[slice, np.ndarray, Any]]:
    """Yields a slice of the rows, its predictions and its targets."""
    if not isinstance(job.rows, ArrayRows):
        raise TypeError("A ResidualTree takes an array of points, not a Windows.")
    table, parts = tree._on_host(), take_apart(tree.networks)
    regions, stacked = regions_of(table), [np.asarray(leaf) for leaf in parts.leaves]
    children: list[list[int]] = [[] for _ in table["lineage"]]
    for child, lineage in enumerate(table["lineage"][1:], 1):
        children[lineage[1]].append(child)

    root = Network(parts.assemble([leaf[0] for leaf in stacked]))
    forward = prediction_pass(
        dataclasses.replace(job, network=root, rows=_rows(regions.low[:0])), chunk_size
    )

    def add(node: int, x: np.ndarray, rows: np.ndarray, weight: Any, total: np.ndarray) -> None:
        region = pick(regions, node)
        weight = weight * region.share(x)
        inside = np.flatnonzero(weight)
        if len(inside):
            x, rows, weight = x[inside], rows[inside], weight[inside]
            leaves = job.placement.replicate([leaf[node] for leaf in stacked])
            y = forward.collect(_rows(region.local(x)), leaves).reshape(len(x), -1)
            total[rows] += weight[:, None] * (y * table["scale"][node] + table["mean"][node])
            for child in children[node]:
                add(child, x, rows, weight, total)

    with job.bar(progress, "predict", len(job.rows)) as bar:
        for part in spans(len(job.rows), _BLOCK_ROWS):
            x, y = job.rows.read(job.rows.positions(part))
            total = np.zeros((len(x), table["mean"].shape[1]), job.output.dtype)
            add(0, x.reshape(len(x), -1).astype(regions.low.dtype), np.arange(len(x)), 1, total)
            bar.advance(len(x))
            yield part, total.reshape(len(x), *job.output.shape), y


def _rows(x: np.ndarray, y: np.ndarray | None = None, y_field: Field | None = None) -> Rows:
    rows = ArrayRows(Table("x", x), None if y is None else Table("y", y))
    return rows.typed(Field(x.shape[1:], x.dtype), y_field)
