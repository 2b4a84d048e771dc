"""Drives a stack's stepper in rounds. A round ends when every network is at the end of an epoch."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad._base.progress import Bar
from jaxgrad._engine.job import Operands
from jaxgrad._engine.programs import PROGRAMS, Program, compile_now
from jaxgrad._engine.residence import Residence
from jaxgrad._engine.threads import Prefetcher
from jaxgrad._training.plan import Plan
from jaxgrad._training.stack.layout import StackLayout
from jaxgrad._training.stack.slots import stacked
from jaxgrad._training.stack.staging import StackStager, StepRanges
from jaxgrad._training.stack.stepper import Turn, stack_stepper
from jaxgrad._training.stepper import Report, State, Steps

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
