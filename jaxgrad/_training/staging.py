"""Turns a range of steps into a stepper's inputs, on the devices."""

import threading

import jax.numpy as jnp
import numpy as np

from jaxgrad._data.machine import cores
from jaxgrad._data.rows import Rows
from jaxgrad._engine.feed import Feed
from jaxgrad._engine.job import Job
from jaxgrad._engine.threads import Prefetcher
from jaxgrad._training.batches import Batches
from jaxgrad._training.rates import Rates
from jaxgrad._training.stepper import Steps
from jaxgrad._training.units import Units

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
        self._placement, self._batches, self._rates = placement, batches, rates
        self.units = units
        self._real = jnp.promote_types(job.output.dtype, np.float32)
        self._seed = np.random.SeedSequence(batches.seed).generate_state(2)

        row_bytes = 4 + sum(each.row_bytes for each in rows.tables)
        block_rows = min(limits.block_bytes // row_bytes, limits.training_rows)
        self.capacity = min(max(block_rows // batches.size, 1), most_steps)
        """The steps that one call has room for."""
        shape = self.capacity, placement.round_up(batches.size)
        self._feed = Feed(rows, shape, placement)

        # Each row's share of an average step, so that every row of an epoch counts alike.
        share = batches.per_epoch / batches.rows
        if weights is None:
            self._weights = None
            self._equal_weights = placement.scatter(
                np.full(shape, share * units.weight, self._real)
            )
        else:
            self._weights = (share * weights * units.weight).astype(self._real)

        # At large batches a GPU steps through an epoch faster than one core shuffles it.
        ahead = min(cores() - 1, _MOST_SHUFFLES_AHEAD, _MOST_ROWS_AHEAD // batches.rows)
        self._shuffles_ahead = 0 if placement.on_host or not batches.shuffle else ahead
        self._groups = -(-rates.total // batches.steps_per_group)
        self._shuffles = Prefetcher(batches.orders, max(self._shuffles_ahead, 1))
        self._latest: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def stage(self, steps: range) -> Steps:
        at, sizes = self._batches.draw(steps, self._orders)
        if self._weights is None:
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

    def _orders(self, group: int) -> np.ndarray:
        if not self._batches.shuffle:
            group = 0  # They are all the same.
        with self._lock:  # Two ranges of steps may be staged at once.
            if group not in self._latest:
                self._latest.clear()  # First, so that two long orders are not held together.
                upcoming = range(group + 1, self._groups)[: self._shuffles_ahead]
                self._latest[group] = self._shuffles.get(group, upcoming)
            return self._latest[group]
