"""The passes that need no gradient."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data.rows import Rows
from jaxgrad._engine.block_program import Chunk, ChunkFunction, Results
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import Pass
from jaxgrad._losses.criteria import Sum
from jaxgrad._types import Leaves


def prediction_pass(job: Job, chunk_size: int | None = None) -> Pass:
    return _forward_pass(
        job, "predict", lambda chunk: Results(_predictions(job, chunk)), chunk_size
    )


def loss_pass(job: Job, chunk_size: int | None = None) -> Pass:
    """Each row's loss, and their sum. One program serves both `losses` and validation."""

    def losses(chunk: Chunk) -> Results:
        each = _sums(job, chunk)
        wide = jnp.promote_types(each.total.dtype, jnp.float32)  # A model may give bfloat16.
        whole = Sum(*(jnp.sum(part.astype(wide), where=chunk.is_real) for part in each))
        return Results(each.mean, whole)

    return _forward_pass(job, "losses", losses, chunk_size)


def mean_loss(losses: Pass, rows: Rows, leaves: Leaves) -> float:
    """The mean of a `loss_pass`, for which only two numbers per block leave the device."""
    total, count = losses.fold(rows, leaves)
    if np.isinf(total):  # Finite losses can still overflow a sum in float32.
        job = losses.job
        by_row = _forward_pass(job, "loss sums", lambda chunk: Results(_sums(job, chunk)), None)
        total, count = (part.sum(dtype=np.float64) for part in by_row.collect(rows, leaves))
    return float(total) / (float(count) or 1.0)


def _forward_pass(job: Job, name: str, function: ChunkFunction, chunk_size: int | None) -> Pass:
    placement = job.placement
    rows = placement.limits.chunk_rows * placement.size
    if chunk_size is not None:
        rows = placement.round_up(int(chunk_size))
    return Pass(job, (name, job.network.forward_key(job.rows.x_field, rows)), function, chunk_size)


def _sums(job: Job, chunk: Chunk) -> Sum:
    predictions = job.for_loss(chunk.x, _predictions(job, chunk))
    return job.loss.sums(chunk.loss_consts, predictions, jnp.asarray(chunk.y))


def _predictions(job: Job, chunk: Chunk) -> jax.Array:
    return job.network.apply(chunk.leaves, chunk.x).reshape(len(chunk.is_real), *job.output.shape)
