"""Turns a range of steps for each network into a program's inputs, on the devices.

Networks are known by their slots. One that is trained alone has slot 0.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxgrad._base.machine import cores
from jaxgrad._base.seeds import bits_of_seed
from jaxgrad._base.threads import ordered_map
from jaxgrad._base.types import Array, Shape
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import Payload, Rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.placement import Placement
from jaxgrad._training.batches import Batches, Drawn, Draws
from jaxgrad._training.failure import blaming
from jaxgrad._training.plan import Plan
from jaxgrad._training.step import Steps

T = TypeVar("T")
R = TypeVar("R")

BySlot: TypeAlias = dict[int, np.ndarray]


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


class StagedSteps(NamedTuple):
    """Those that one program takes."""

    drawn: dict[int, Drawn]
    inputs: Steps


class Stager:
    """A network gets the same batches, weights, rates and keys, alone or in any stack."""

    def __init__(
        self,
        plans: Sequence[Plan],
        feed: StepFeed,
        feed_for: Callable[[Drawn], StepFeed] | None = None,
    ) -> None:
        """`feed_for` gives each size and shape of batch its feed. A stack has only `feed`."""
        self._plans, self._feed, self._feed_for = plans, feed, feed_for
        self._real = real_dtype(plans[0].job)
        self._draws = _draws(plans)
        seeds = [bits_of_seed(plan.options.seed) for plan in plans]  # For dropout's masks.
        self._seeds = feed.padded(dict(enumerate(seeds)), (2,), np.uint32)
        self._weights = {slot: _row_weights(plan) for slot, plan in enumerate(plans)}
        self._are_weights_equal = all(each.ndim == 0 for each in self._weights.values())
        self._equal_weights: dict[Shape, Array] = {}
        """One block then serves every call of its shape."""

    def stage(self, steps: dict[int, range]) -> list[StagedSteps]:
        """A block for each program that is needed. A slot that is not in `steps` gets no step."""
        rates = {}
        for slot, own in steps.items():
            with blaming(slot):
                rates[slot] = self._plans[slot].rates.take(own.start, len(own))
        draws, blocks = self._draw(steps), []
        for parts in zip(*draws.values(), strict=True):
            drawn = dict(zip(draws, parts, strict=True))
            own_rates = {i: rates[i][each.steps - steps[i].start] for i, each in drawn.items()}
            feed = self._feed_for(parts[0]) if self._feed_for else self._feed
            blocks.append(StagedSteps(drawn, self._inputs(feed, drawn, own_rates)))
        return blocks

    def close(self) -> None:
        for each in self._draws.values():
            each.close()

    def _inputs(self, feed: StepFeed, drawn: dict[int, Drawn], rates: BySlot) -> Steps:
        at = {slot: each.at for slot, each in drawn.items()}
        sizes = {slot: each.sizes for slot, each in drawn.items()}
        numbers = {slot: d.steps if d.numbers is None else d.numbers for slot, d in drawn.items()}
        return Steps(
            payload=feed.batches(at),
            weights=self._weights_at(feed, at),
            sizes=feed.padded(sizes, (feed.capacity,), np.int32),
            rates=feed.padded(rates, (feed.capacity, *self._plans[0].rates.shape), self._real),
            numbers=feed.padded(numbers, (feed.capacity,), np.uint32),
            seed=self._seeds,
        )

    def _weights_at(self, feed: StepFeed, at: BySlot) -> Array:
        if not self._are_weights_equal:
            return feed.weights(self._weights, at)
        shape = next(iter(at.values())).shape[1:]
        if shape not in self._equal_weights:
            self._equal_weights[shape] = feed.equal_weights(self._weights)
        return self._equal_weights[shape]

    def _draw(self, steps: dict[int, range]) -> dict[int, list[Drawn]]:
        """Networks that are at the same steps of the same shuffles share one draw."""
        wanted = {slot: (self._plans[slot].batches, own) for slot, own in steps.items()}
        distinct = list(dict.fromkeys(wanted.values()))
        draws = shared_out(
            lambda each: self._draws[each[0]].draw(each[1]), distinct, self._feed.placement
        )
        if self._feed_for and not self._plans[0].tops_up:
            draws = [[part for each in own for part in each.by_size()] for own in draws]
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


def _draws(plans: Sequence[Plan]) -> dict[Batches, Draws]:
    """Networks with one seed and as many rows have the same shuffles."""
    longest: dict[Batches, int] = {}
    for plan in plans:
        longest[plan.batches] = max(plan.steps, longest.get(plan.batches, 0))
    threads = 0
    # At large batches a GPU steps through an epoch faster than one core shuffles it. A stack
    # keeps the cores busy already, with its networks' shuffles side by side.
    if len(plans) == 1:
        threads = min(cores() - 1, plans[0].job.placement.limits.staging_threads)
    return {batches: batches.draws(steps, threads) for batches, steps in longest.items()}


def _row_weights(plan: Plan) -> np.ndarray:
    """What each row's loss is multiplied by. Without sample weights it is one number for all."""
    share, weights = plan.batches.share, plan.weights()
    shares = share if weights is None else share * weights
    return np.asarray(shares * plan.units.weight, real_dtype(plan.job))
