"""The two passes that need no gradient."""

from typing import Any

import jax

from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import Pass
from jaxgrad._losses import LossFunction
from jaxgrad._types import Leaves


def prediction_pass(job: Job, chunk_size: int | None = None) -> Pass:
    def chunk(leaves: Leaves, loss: LossFunction, x: jax.Array, y: Any) -> jax.Array:
        return job.network.apply(leaves, x).reshape(len(x), *job.output.shape)

    return Pass(job, "predict", chunk, chunk_size)


def loss_pass(job: Job, chunk_size: int | None = None) -> Pass:
    def chunk(leaves: Leaves, loss: LossFunction, x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.vmap(loss)(job.network.apply(leaves, x).reshape(len(x), *job.output.shape), y)

    return Pass(job, "losses", chunk, chunk_size)
