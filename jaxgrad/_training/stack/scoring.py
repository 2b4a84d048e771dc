"""Validates the networks of a stack after a round."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data.rows import Payload
from jaxgrad._engine.job import Operands
from jaxgrad._engine.programs import PROGRAMS, Program, compile_now
from jaxgrad._engine.residence import Residence
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import data_key
from jaxgrad._training.stack.layout import StackLayout
from jaxgrad._training.stack.slots import SlotState, stacked
from jaxgrad._training.stack.staging import StackFeed
from jaxgrad._training.stack.stepper import OWN_LOSS
from jaxgrad._training.staging import real_dtype
from jaxgrad._training.stepper import looped
from jaxgrad._training.validation import ValidationScores, Validator
from jaxgrad._types import Array, Leaves

Scorer = Callable[[Leaves, dict[int, SlotState]], dict[int, ValidationScores]]
"""From a stack's leaves, and the slots that are due, to the scores of those with validation."""

_MOST_KEPT_BLOCKS = 2


def stack_scorer(plans: Sequence[Plan], layout: StackLayout, residence: Residence) -> Scorer:
    """One program serves all, if they are scored alike on the same data or on parts of it."""
    validators = {slot: plan.validator for slot, plan in enumerate(plans) if plan.validator}
    kinds = {(data_key(v.rows), v.job.key, v.job.trace_key) for v in validators.values()}
    if len(kinds) == 1:
        may_change = any(plan.options.on_epoch for plan in plans)
        return _Together(validators, layout, residence, may_change)

    # These rows are not placed, since hundreds of tables would not fit on a device.
    scorers = {slot: each.scorer(each.rows) for slot, each in validators.items()}
    return lambda _, due: {slot: scorers[slot](due[slot].leaves) for slot in due if slot in scorers}


class _ValidationBlock(NamedTuple):
    payload: Payload
    weights: Array
    used: np.uint32
    """The batches in use, in the slot that has most."""


class _Together:
    """Takes the rows a training batch at a time, so it needs less memory than a step does."""

    def __init__(
        self,
        validators: dict[int, Validator],
        layout: StackLayout,
        residence: Residence,
        may_change: bool,
    ) -> None:
        self._validators, self._layout = validators, layout
        self._first = first = next(iter(validators.values()))
        self._feed = StackFeed({slot: v.rows for slot, v in validators.items()}, layout, residence)
        self._weights = {slot: each.weights() for slot, each in validators.items()}
        consts = {slot: list(each.job.loss.consts) for slot, each in validators.items()}
        self._operands = Operands(
            stacked([consts.get(slot) for slot in range(layout.slots)], layout),
            layout.placement.replicate(first.rows.source),
        )
        longest = max(len(each.rows) for each in validators.values())
        self._starts = range(0, longest, layout.capacity * layout.batch_size)
        is_fixed = not may_change and not any(each.table.is_lazy for each in first.rows.tables)
        self._kept = (
            list(self._blocks()) if is_fixed and len(self._starts) <= _MOST_KEPT_BLOCKS else []
        )
        self._program: Program | None = None

    def __call__(self, leaves: Leaves, due: dict[int, SlotState]) -> dict[int, ValidationScores]:
        layout, added = self._layout, np.zeros(())
        for block in self._kept or self._blocks():
            arguments = leaves, self._operands, block
            if self._program is None:
                function = functools.partial(_sums_by_batch, self._first)
                build = functools.partial(compile_now, function, *arguments, out=layout.by_slots)
                self._program = PROGRAMS.get((layout, self._first.key(layout.batch_size)), build)
            sums = layout.placement.fetch(self._program(*arguments))
            with np.errstate(invalid="ignore"):  # A network that has diverged is not due.
                added = added + sums[:, : block.used].sum(axis=1, dtype=np.float64)
        return {slot: v.scores(*added[slot]) for slot, v in self._validators.items() if slot in due}

    def _blocks(self) -> Iterator[_ValidationBlock]:
        layout, size = self._layout, self._layout.batch_size
        for start in self._starts:
            positions, counts = self._feed.blank(), np.zeros(layout.slots, int)
            weights = np.zeros(layout.shape, real_dtype(self._first.job))
            for slot, validator in self._validators.items():
                at = np.arange(start, min(start + self._starts.step, len(validator.rows)))
                counts[slot] = count = -(-len(at) // size)
                topped_up = np.resize(at, (count, size))  # With real rows, at weight zero.
                positions[slot, :count] = self._feed.positions(slot, topped_up)
                own = self._weights[slot]
                # A batch's sum is then no larger than its losses, and cannot overflow. Dividing
                # by a power of two rounds nothing.
                share = (1 if own is None else own[at]) / 2 ** size.bit_length()
                weights[slot].reshape(-1)[: len(at)] = share
            payload = self._feed.payload(positions, counts)
            yield _ValidationBlock(payload, layout.shard(weights), np.uint32(counts.max()))


def _sums_by_batch(
    validator: Validator, leaves: Leaves, operands: Operands, block: _ValidationBlock
) -> Array:
    """With shape (slots, batches, 2, scores): the weighted totals, and the weighted counts."""

    @functools.partial(jax.vmap, in_axes=(0, OWN_LOSS, 0, 0))
    def of_batch(leaves: Leaves, operands: Operands, payload: Payload, weights: Array) -> jax.Array:
        x, y = validator.job.gather(operands.source, payload)
        sums = jnp.stack(validator.sums(leaves, operands.loss, x, jnp.asarray(y)))
        return jnp.sum(weights[:, None] * sums, axis=1, where=weights[:, None] > 0)

    def body(i: jax.Array, sums: jax.Array) -> jax.Array:
        batch = jax.tree.map(lambda a: a[:, i], (block.payload, block.weights))
        return sums.at[:, i].set(of_batch(leaves, operands, *batch))

    slots, capacity, _ = block.weights.shape
    empty = jnp.zeros((slots, capacity, 2, 1 + len(validator.metrics)), block.weights.dtype)
    return looped(body, empty, block.used, most=capacity)
