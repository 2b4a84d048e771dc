"""Turns a range of steps into a stepper's inputs, on the devices."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxgrad._base.machine import aligned_zeros, cores
from jaxgrad._data.rows import Rows
from jaxgrad._engine.feed import Feed
from jaxgrad._engine.job import Job
from jaxgrad._training.batches import Batches, Shuffles
from jaxgrad._training.optimizer import Rates
from jaxgrad._training.step import Steps
from jaxgrad._training.units import Units

_ENOUGH_STEPS = 48
"""A call costs about as much as a step or two, which this many steps make up for."""
_MOST_SHUFFLES_AHEAD = 8
_MOST_ROWS_AHEAD = 2**26


class Stager:
    """Stages the steps of one run. `weights` has an entry for each of `rows`.

    The rows' weights also carry that of the loss's `units`.
    """

    def __init__(
        self,
        job: Job,
        rows: Rows,
        batches: Batches,
        rates: Rates,
        weights: np.ndarray | None,
        units: Units,
        most_steps: int,
    ) -> None:
        placement, limits = job.placement, job.placement.limits
        self._placement, self._rates = placement, rates
        self.units = units
        self._real = real_dtype(job)
        self._seed = batches.key_bits

        row_bytes = 4 + sum(each.row_bytes for each in rows.tables)
        enough = min(_ENOUGH_STEPS * batches.size, limits.training_bytes // row_bytes)
        block_rows = min(max(limits.block_bytes // row_bytes, enough), limits.training_rows)
        self.capacity = min(max(block_rows // batches.size, 1), most_steps)
        """The steps that one call has room for."""
        shape = self.capacity, placement.round_up(batches.size)
        self._feed = Feed(rows, shape, placement)

        self._weights = row_weights(job, batches, weights, units)
        if self._weights.ndim == 0:
            equal = aligned_zeros(shape, self._weights.dtype)
            equal[...] = self._weights
            self._equal_weights = placement.scatter(equal)

        # At large batches a GPU steps through an epoch faster than one core shuffles it.
        ahead = min(cores() - 1, _MOST_SHUFFLES_AHEAD, _MOST_ROWS_AHEAD // batches.rows)
        self._shuffles = Shuffles(batches, rates.total, 0 if placement.on_host else ahead)

    def stage(self, steps: range) -> Steps:
        at, sizes = self._shuffles.draw(steps)
        if self._weights.ndim == 0:
            weights = self._equal_weights
        else:
            weights = self._placement.scatter(self._feed.padded(self._weights[at]))
        unused = 0, self.capacity - len(steps)
        rates = self._rates.take(steps.start, len(steps)).astype(self._real)
        return Steps(
            payload=self._feed.batches(at),
            weights=weights,
            sizes=np.pad(sizes.astype(np.int32), unused),
            rates=np.pad(rates, unused),
            seed=self._seed,
            span=np.array([steps.start, len(steps)], np.uint32),
        )

    def close(self) -> None:
        self._shuffles.close()


def real_dtype(job: Job) -> np.dtype:
    """That of the weights, the rates and the losses."""
    return jnp.promote_types(job.output.dtype, np.float32)


def row_weights(job: Job, batches: Batches, weights: np.ndarray | None, units: Units) -> np.ndarray:
    """What each row's loss is multiplied by. Without `weights` it is one number for all."""
    # Each row's share of an average step, so that every row of an epoch counts alike.
    share = batches.per_epoch / batches.rows
    return np.asarray(
        (share if weights is None else share * weights) * units.weight, real_dtype(job)
    )


def covering(parts: Sequence[Rows]) -> Rows:
    """Each row that is in any of some parts of the same data, once and in the data's order."""
    first = parts[0]
    if any(part.subset is None for part in parts):
        return first.at(None)
    is_used = np.zeros(first.total, bool)
    for part in parts:
        is_used[part.subset] = True
    return first.at(None if is_used.all() else np.flatnonzero(is_used))
