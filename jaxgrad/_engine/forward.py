"""The passes that need no gradient: predictions and losses."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Leaves
from jaxgrad._data.rows import Rows
from jaxgrad._engine.by_length import by_length
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import Chunk, Pass, Results
from jaxgrad._losses.kinds import Sum


def prediction_pass(job: Job, chunk_size: int | None = None) -> Pass:
    predict = lambda job, chunk: Results(predictions_of(job, chunk))
    return _forward_pass(job, "predict", predict, chunk_size)


def padded_predictions(job: Job, chunk_size: int | None, progress: bool | None) -> np.ndarray:
    """Joined outputs would hide where each one's positions lie, so they are taken apart."""

    def apart(job: Job, chunk: Chunk) -> Results:
        return Results(job.packing.cut(predictions_of(job, chunk)))

    outputs = _forward_pass(job, "predict apart", apart, chunk_size).run("predict", progress)
    if len(outputs) == 1:
        return outputs[0]
    return np.hstack([each.reshape(len(each), math.prod(each.shape[1:])) for each in outputs])


def loss_pass(job: Job, chunk_size: int | None = None) -> Pass:
    """Each row's loss, and their sum. One program serves both `losses` and validation."""

    def losses(job: Job, chunk: Chunk) -> Results:
        each = _sums(job, chunk)
        wide = jnp.promote_types(each.total.dtype, jnp.float32)  # A model may give bfloat16.
        whole = Sum(*(jnp.sum(part.astype(wide), where=chunk.is_real) for part in each))
        return Results(each.mean, whole)

    return _forward_pass(job, "losses", losses, chunk_size)


def total_loss(losses: Pass, rows: Rows, leaves: Leaves) -> tuple[float, float]:
    """The total and count of a `loss_pass`, of which only two numbers per block are fetched."""
    total, count = losses.fold(rows, leaves)
    if np.isinf(total):  # Finite losses can still overflow a sum in float32.
        sums = lambda job, chunk: Results(_sums(job, chunk))
        by_row = _forward_pass(losses.job, "loss sums", sums, None)
        total, count = (part.sum(dtype=np.float64) for part in by_row.collect(rows, leaves))
    return float(total), float(count)


def _forward_pass(
    job: Job, name: str, function: Callable[[Job, Chunk], Results], chunk_size: int | None
) -> Pass:
    # The key is a trace at about the chunk's size, since a model may branch on len(x).
    placement = job.placement
    rows = placement.limits.chunk_rows * placement.size
    if chunk_size is not None:
        rows = placement.round_up(int(chunk_size))

    def make(job: Job) -> Pass:
        key = name, job.network.forward_key(job.rows.x_field, rows)
        return Pass(job, key, functools.partial(function, job), chunk_size)

    return by_length(job, make)


def _sums(job: Job, chunk: Chunk) -> Sum:
    predictions = job.for_loss(chunk.leaves, chunk.x, predictions_of(job, chunk))
    return job.loss.sums(chunk.loss_consts, predictions, jnp.asarray(chunk.y))


def predictions_of(job: Job, chunk: Chunk) -> jax.Array:
    return job.network.apply(chunk.leaves, chunk.x).reshape(len(chunk.is_real), *job.output.shape)
