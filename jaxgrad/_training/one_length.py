"""A run on padded rows, which takes them all at their longest length.

Batches of similar lengths would change what is learned, and a random batch nearly always holds a
long row.
"""

import itertools
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from jaxgrad._base.seeds import fixed_key
from jaxgrad._base.types import Leaves, ModelInput, PyTree
from jaxgrad._data.rows import Rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.one_length import Measure, at_one_length, has_positions
from jaxgrad._engine.programs import call_compiled
from jaxgrad._gradients.one_length import with_same_gradients
from jaxgrad._training.jobs import learns_statistics
from jaxgrad._training.options import Options
from jaxgrad._training.validation import ValidationData, Validator

_BATCH_NORM = (
    "A BatchNorm over positions counts the padded ones too. Use LayerNorm or a mask, or keep the "
    "statistics with frozen_stats=True."
)


def for_training(job: Job, options: Options) -> Job:
    """`job` for plain rows, once padding is shown not to change what a step does."""
    if job.prepare_size is None:
        return job
    plain = with_same_gradients(job, options.wrt)
    if learns_statistics(job):
        measure = lambda each: _statistics(each, options)
        at_one_length(job, measure, what="BatchNorm's statistics", cure=_BATCH_NORM)
    return plain


def for_validation(job: Job, validator: Callable[[Job, ValidationData], Validator]) -> Job:
    """`job` for plain rows, once padding is shown not to change their loss and metrics."""
    if job.prepare_size is None:
        return job
    # Otherwise they are given the same as the loss is. A user's may not stand a few rows.
    needs_whole_metrics = has_positions(job)

    def measure(each: Job) -> Measure:
        own = validator(each, ValidationData(each.rows))
        if not needs_whole_metrics:
            own.whole_metrics = {}
        return lambda rows, leaves: own.scorer(rows)(leaves)

    return at_one_length(job, measure, what="the validation loss or a metric")


def _statistics(job: Job, options: Options) -> Measure:
    """How far a step moves them. Each call draws anew, so that dropout shows as noise."""
    network = job.network.with_frozen_stats(options.frozen_stats)
    seeds = itertools.count()

    def moves(leaves: Leaves, x: ModelInput, seed: jax.Array) -> PyTree:
        _, after = network.train(leaves, x, fixed_key(seed))
        real = [i for i in network.indices(nnx.BatchStat) if leaves[i].dtype.kind not in "iu"]
        return [after[i] - leaves[i] for i in real]

    def measure(rows: Rows, leaves: Leaves) -> PyTree:
        x = network.input_of(*rows.source.gather(*rows.read(rows.positions())))
        arguments = leaves, x, np.int32(next(seeds))
        trace = network.training_key(job.rows.x_field, len(rows))
        key = "statistics", job.key, network.held, trace
        moved = call_compiled(moves, *arguments, key=key, out=job.placement.whole)
        return job.placement.fetch(moved)

    return measure
