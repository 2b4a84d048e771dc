"""Turns a range of steps for each network into a program's inputs, on the devices.

Networks are known by their slots. One that is trained alone has slot 0.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxgrad._base.machine import cores
from jaxgrad._base.threads import ordered_map
from jaxgrad._base.types import Array, Shape
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import Payload, Rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.placement import Placement
from jaxgrad._training.batches import Batches, Drawn, Shuffles
from jaxgrad._training.failure import blaming
from jaxgrad._training.plan import Plan
from jaxgrad._training.step import Steps

T = TypeVar("T")
R = TypeVar("R")

BySlot: TypeAlias = dict[int, np.ndarray]

_MOST_ROWS_AHEAD = 2**26


class StepFeed(Protocol):
    """Lays arrays out as a program takes them: padded to one shape, and in a stack by slot.

    `at` has the numbers of each network's rows, with shape (steps, batch size).
    """

    placement: Placement
    capacity: int
    """The steps that one call has room for."""

    def batches(self, at: BySlot) -> Payload: ...

    def weights(self, weights: BySlot, at: BySlot) -> Array:
        """Looks up each row's weight."""

    def equal_weights(self, weights: BySlot) -> Array:
        """A full block, from one number for each network."""

    def padded(self, parts: BySlot, shape: Shape, dtype: np.dtype | type) -> Array:
        """Each network's part, filled up with zeros along its first axis to `shape`."""


class Stager:
    """A network gets the same batches, weights, rates and keys, alone or in any stack."""

    def __init__(self, plans: Sequence[Plan], feed: StepFeed) -> None:
        self._plans, self._feed = plans, feed
        self._real = real_dtype(plans[0].job)
        self._shuffles = _shuffles(plans)
        seeds = {slot: plan.batches.key_bits for slot, plan in enumerate(plans)}
        self._seeds = feed.padded(seeds, (2,), np.uint32)

        self._weights = {slot: _row_weights(plan) for slot, plan in enumerate(plans)}
        self._equal_weights: Array | None = None
        if all(each.ndim == 0 for each in self._weights.values()):  # One block serves every call.
            self._equal_weights = feed.equal_weights(self._weights)

    def stage(self, steps: dict[int, range]) -> Steps:
        """A slot that is not in `steps` gets none."""
        feed, plans = self._feed, self._plans
        drawn = self._draw(steps)
        at = {slot: each.at for slot, each in drawn.items()}
        sizes = {slot: each.sizes for slot, each in drawn.items()}
        rates = {}
        for slot, own in steps.items():
            with blaming(slot):
                rates[slot] = plans[slot].rates.take(own.start, len(own))
        span = {slot: np.array([own.start, len(own)]) for slot, own in steps.items()}
        weights = self._equal_weights
        return Steps(
            payload=feed.batches(at),
            weights=feed.weights(self._weights, at) if weights is None else weights,
            sizes=feed.padded(sizes, (feed.capacity,), np.int32),
            rates=feed.padded(rates, (feed.capacity, *plans[0].rates.shape), self._real),
            seed=self._seeds,
            span=feed.padded(span, (2,), np.uint32),
        )

    def close(self) -> None:
        for each in self._shuffles.values():
            each.close()

    def _draw(self, steps: dict[int, range]) -> dict[int, Drawn]:
        """Networks that are at the same steps of the same shuffles share one draw."""
        wanted = {slot: (self._plans[slot].batches, own) for slot, own in steps.items()}
        distinct = list(dict.fromkeys(wanted.values()))
        draws = shared_out(
            lambda each: self._shuffles[each[0]].draw(each[1]), distinct, self._feed.placement
        )
        found = dict(zip(distinct, draws, strict=True))
        return {slot: found[each] for slot, each in wanted.items()}


def real_dtype(job: Job) -> np.dtype:
    """That of the weights, the rates and the losses."""
    return jnp.promote_types(job.output.dtype, np.float32)


def covering(parts: Sequence[Rows]) -> Rows:
    """Each row that is in any of some parts of the same data, once and in the data's order."""
    first = parts[0]
    if any(part.subset is None for part in parts):
        return first.at(None)
    is_used = np.zeros(first.total, bool)
    for part in parts:
        is_used[part.subset] = True
    return first.at(None if is_used.all() else np.flatnonzero(is_used))


def shared_out(function: Callable[[T], R], items: Sequence[T], placement: Placement) -> list[R]:
    """`map`, on threads for an accelerator, which takes a block faster than one core makes it."""
    threads = min(cores(), placement.limits.staging_threads)
    if len(items) <= 1 or threads <= 1:
        return [function(item) for item in items]
    parts = spans(len(items), -(-len(items) // threads))
    results = ordered_map(lambda part: [function(item) for item in items[part]], parts, threads)
    return [result for part in results for result in part]


def _shuffles(plans: Sequence[Plan]) -> dict[Batches, Shuffles]:
    """Networks with one seed and as many rows have the same shuffles."""
    longest: dict[Batches, int] = {}
    for plan in plans:
        longest[plan.batches] = max(plan.steps, longest.get(plan.batches, 0))
    ahead = 0
    # At large batches a GPU steps through an epoch faster than one core shuffles it. A stack
    # keeps the cores busy already, with its networks' shuffles side by side.
    if len(plans) == 1:
        threads = min(cores() - 1, plans[0].job.placement.limits.staging_threads)
        ahead = min(threads, _MOST_ROWS_AHEAD // plans[0].batches.rows)
    return {batches: Shuffles(batches, steps, ahead) for batches, steps in longest.items()}


def _row_weights(plan: Plan) -> np.ndarray:
    """What each row's loss is multiplied by. Without sample weights it is one number for all."""
    # Each row's share of an average step, so that every row of an epoch counts alike.
    share, weights = plan.batches.per_epoch / plan.batches.rows, plan.weights()
    shares = share if weights is None else share * weights
    return np.asarray(shares * plan.units.weight, real_dtype(plan.job))
