"""Takes a stack through its epochs. Each network has its own `Run`, and ends by itself."""

import contextlib
import functools
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.progress import Bar
from jaxgrad._base.threads import Prefetcher
from jaxgrad._base.types import Array, Leaves
from jaxgrad._data.rows import Payload
from jaxgrad._engine.feed import Residence
from jaxgrad._engine.job import Operands
from jaxgrad._engine.programs import PROGRAMS, Program, compile_now
from jaxgrad._training.checkpoint import Checkpoint
from jaxgrad._training.loop import edit_watch
from jaxgrad._training.plan import Plan
from jaxgrad._training.run import Ending, Run, running
from jaxgrad._training.shared import data_key
from jaxgrad._training.stack.layout import StackLayout
from jaxgrad._training.stack.staging import StackFeed, StackStager, StepRanges
from jaxgrad._training.stack.step import OWN_LOSS, SlotState, Stack, Turn, stack_stepper, stacked
from jaxgrad._training.staging import real_dtype
from jaxgrad._training.step import Report, State, Steps, looped, state_of
from jaxgrad._training.validation import ValidationScores, Validator

# Drives a stack's stepper in rounds. A round ends when every network is at the end of an epoch.

_CALLS_PER_ROUND = 4
"""Where nobody needs each epoch. Networks wait for each other at the end of a round."""


class Round(NamedTuple):
    state: State
    stop: np.ndarray
    """The step that each network has reached."""
    losses: list[np.ndarray]
    """For each network, the loss of each of its steps, in the stepper's units."""
    is_finite: np.ndarray


class StackDriver:
    """Close a driver to end its threads."""

    def __init__(self, plans: Sequence[Plan], layout: StackLayout, residence: Residence) -> None:
        self._plan, self._layout = plans[0], layout
        padding = 0, layout.slots - len(plans)
        self._last = np.pad([plan.steps for plan in plans], padding)
        self._per_epoch = np.pad([plan.batches.per_epoch for plan in plans], padding, "edge")
        # A callback may edit the data in place, and the next epoch must then see that.
        self._reads_ahead = all(plan.options.on_epoch is None for plan in plans)
        self._operands = Operands(
            stacked([list(plan.step_job.loss.consts) for plan in plans], layout),
            layout.placement.replicate(plans[0].job.rows.source),
        )
        self._stager = StackStager(plans, layout, residence)
        self._staged = Prefetcher(self._stager.stage)
        self._program: Program | None = None

    def retire(self, slot: int) -> None:
        """The network takes no more steps. It keeps its slot."""
        self._last[slot] = 0

    def advance(
        self,
        state: State,
        done: Sequence[int],
        bar: Bar,
        cancelled: threading.Event,
        *,
        one_by_one: bool,
    ) -> Iterator[Round]:
        """Yields rounds from the steps `done` on. With `one_by_one`, each is one epoch.

        A network that is not finite has diverged in its next epoch, and must be retired.
        """
        at = np.pad(done, (0, self._layout.slots - len(done)))
        suspects = np.zeros(len(at), bool)

        def is_careful() -> bool:
            return one_by_one or bool(np.any(suspects & (at < self._last)))

        while np.any(at < self._last):
            was_careful = is_careful()
            for ended in self._rounds(state, at, bar, cancelled, one_by_one=was_careful):
                is_unclear = ~ended.is_finite & (ended.stop - at > self._per_epoch)
                if is_unclear.any():  # Go through those epochs again, to find the last good one.
                    suspects |= is_unclear
                    bar.advance(-int(np.sum(ended.stop - at)))
                    break
                yield ended
                state, at = ended.state, ended.stop
                if is_careful() != was_careful:
                    break

    def close(self) -> None:
        self._staged.close()
        self._stager.close()

    def _rounds(
        self,
        state: State,
        at: np.ndarray,
        bar: Bar,
        cancelled: threading.Event,
        *,
        one_by_one: bool,
    ) -> Iterator[Round]:
        calls: list[tuple[np.ndarray, Report]] = []
        blocks = itertools.chain(self._blocks(at, one_by_one), [None])
        for block, following in itertools.pairwise(blocks):
            assert block is not None
            steps = None
            while (counts := np.maximum(np.minimum(block.stop, self._last) - at, 0)).any():
                if cancelled.is_set():
                    raise KeyboardInterrupt
                if steps is None:
                    is_early = block.ends_epochs and not self._reads_ahead
                    steps = self._staged.get(
                        block, [following] if following and not is_early else []
                    )
                if one_by_one:
                    counts = np.minimum(counts, self._per_epoch)
                state, report = self._call(state, steps, at - block.first, counts)
                calls.append((counts, report))
                at = at + counts
                bar.advance(int(counts.sum()))
                if not np.any((at % self._per_epoch > 0) & (at < self._last)):
                    yield _joined(state, at, calls)
                    calls = []

    def _blocks(self, at: np.ndarray, one_by_one: bool) -> Iterator[StepRanges]:
        """Short epochs share a block, so that staging costs the same for a step of any epoch."""
        capacity, per_epoch = self._layout.capacity, self._per_epoch
        while (is_active := at < self._last).any():
            longest = per_epoch[is_active].max()
            if not one_by_one:
                epochs = max(longest, _CALLS_PER_ROUND * capacity) // per_epoch
            else:
                epochs = max(capacity // longest, 1) if self._reads_ahead else 1
            end = at + epochs * per_epoch
            while (left := np.maximum(np.minimum(end, self._last) - at, 0)).any():
                stop = at + np.minimum(left, capacity)
                yield StepRanges(at, stop, ends_epochs=left.max() <= capacity)
                at = stop

    def _call(
        self, state: State, steps: Steps, first: np.ndarray, counts: np.ndarray
    ) -> tuple[State, Report]:
        plan, layout = self._plan, self._layout
        turn = layout.shard(Turn(first.astype(np.uint32), counts.astype(np.uint32)))
        arguments = state, self._operands, steps, turn, np.uint32(counts.max())
        if self._program is None:
            self._program = PROGRAMS.get(
                (layout, plan.step_key),
                lambda: compile_now(stack_stepper(plan), *arguments, out=layout.by_slots),
            )
        state, report = self._program(*arguments)
        return state, layout.placement.fetch(report)  # The one wait of a call.


def _joined(state: State, stop: np.ndarray, calls: list[tuple[np.ndarray, Report]]) -> Round:
    taken = [np.arange(counts.max()) < counts[:, None] for counts, _ in calls]
    losses = [report.losses[:, : counts.max()] for counts, report in calls]
    by_slot = zip(np.hstack(losses), np.hstack(taken), strict=True)
    is_finite = np.all([report.is_finite for _, report in calls], axis=0)
    return Round(state, stop, [own[is_taken] for own, is_taken in by_slot], is_finite)


# Validates the networks of a stack after a round.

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


# Takes a stack through its epochs. Each network has its own `Run`, and ends by itself.


def train_stack(
    plans: Sequence[Plan],
    checkpoints: Sequence[Checkpoint | None],
    layout: StackLayout,
    residence: Residence,
    bar: Bar,
    cancelled: threading.Event,
) -> list[Ending]:
    with contextlib.closing(_Runs()) as runs:
        for plan, checkpoint in zip(plans, checkpoints, strict=True):
            bar.advance(runs.start(plan, checkpoint))
        while runs.active:
            with contextlib.closing(StackDriver(plans, layout, residence)) as driver:
                _train_until_edited(plans, runs, driver, layout, residence, bar, cancelled)
            residence = Residence()
    return [runs.outcomes[slot] for slot in range(len(plans))]


class _Runs:
    """A stack's runs by slot. One that ends is saved and handed back at once, and then let go."""

    def __init__(self) -> None:
        self.active: dict[int, Run] = {}
        self.outcomes: dict[int, Ending] = {}
        self._contexts: list[contextlib.ExitStack] = []

    def start(self, plan: Plan, checkpoint: Checkpoint | None) -> int:
        """Gives the steps that an earlier call has taken."""
        slot = len(self._contexts)
        self._contexts.append(context := contextlib.ExitStack())
        self.active[slot] = run = context.enter_context(running(plan, checkpoint))
        if run.is_over:
            self.end(slot)
        return run.steps_done

    def end(self, slot: int, error: Exception | None = None) -> None:
        history = self.active.pop(slot).now.history
        if isinstance(error, FloatingPointError):  # Its frames would keep a whole stack alive.
            traceback.clear_frames(error.__traceback__)
        try:
            self._contexts[slot].close()
        except Exception as failure:
            error = error or failure
        self.outcomes[slot] = Ending(history, error)

    def close(self) -> None:
        for slot in list(self.active):
            self.end(slot)


def _train_until_edited(
    plans: Sequence[Plan],
    runs: _Runs,
    driver: StackDriver,
    layout: StackLayout,
    residence: Residence,
    bar: Bar,
    cancelled: threading.Event,
) -> None:
    """Returns when every run is over, or when `on_epoch` has edited rows that were placed."""
    score, edits = stack_scorer(plans, layout, residence), edit_watch(plans)
    by_slot = [runs.active.get(slot) for slot in range(len(plans))]
    for slot in runs.outcomes:
        driver.retire(slot)
    rounds = driver.advance(
        stacked([run and state_of(run.now.state) for run in by_slot], layout),
        [run.steps_done if run else 0 for run in by_slot],
        bar,
        cancelled,
        one_by_one=any(run.needs_every_epoch for run in runs.active.values()),
    )
    del by_slot  # A run that has ended must not keep an old stack alive.
    started = time.perf_counter()
    for state, _, losses, is_finite in rounds:
        stack = Stack(state, layout)
        due = {slot: SlotState(stack, slot) for slot in runs.active if len(losses[slot])}
        scores = score(state.leaves, {slot: due[slot] for slot in due if is_finite[slot]})
        seconds = time.perf_counter() - started
        for slot, own in due.items():
            run = runs.active[slot]
            try:
                if not is_finite[slot]:
                    raise run.divergence()
                run.record(own, _by_epoch(run.plan, losses[slot]), scores.get(slot), seconds)
            except Exception as error:  # It is this network's alone.
                runs.end(slot, error)
            else:
                if run.is_over:
                    runs.end(slot)
            if slot not in runs.active:
                driver.retire(slot)
        if edits.has_changed():
            return
        started = time.perf_counter()


def _by_epoch(plan: Plan, losses: np.ndarray) -> np.ndarray:
    reported = losses.astype(np.float64) / plan.units.weight * plan.units.to_raw
    return reported.reshape(-1, plan.batches.per_epoch).mean(axis=1)
