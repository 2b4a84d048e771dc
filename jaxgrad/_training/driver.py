"""Cuts a run into calls of a compiled program, and keeps that program fed.

`NetworkDriver` does so for one network, and `stack.StackDriver` for many at once. Neither's
results depend on where the cuts fall. Most runs have one program. One whose batches differ in
shape, or in a size that cannot be topped up, has a program for each: see `Plan.variant`.
"""

import collections
import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from jaxgrad._base import waiting
from jaxgrad._base.machine import aligned_zeros, nbytes
from jaxgrad._base.threads import Prefetcher
from jaxgrad._base.types import Array, Shape
from jaxgrad._data.rows import Payload, Rows
from jaxgrad._engine.feed import Feed, Residence, check_every_row
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.passes import activation_bytes
from jaxgrad._engine.programs import PROGRAMS, Program, compile_now
from jaxgrad._training.batches import Drawn
from jaxgrad._training.plan import Plan
from jaxgrad._training.staging import BySlot, StagedSteps, Stager
from jaxgrad._training.step import Report, State, StateLike, Steps, report_on, state_of, take_steps
from jaxgrad._training.validation import Scorer, separate_scorer

_MOST_STEPS = 512
_ENOUGH_STEPS = 48
"""A call costs about as much as a step or two, which this many steps make up for."""
_FIRST_PACE = 32
_SECONDS_PER_CALL = 0.25
"""Calls are kept about this short, so that Ctrl-C and the bar stay responsive."""
_SHORT_CALL_SECONDS = 0.1
"""A shorter call is launched before the last one has ended, so that no gap opens between them."""
_LARGE_BATCH = 2048
_LARGE_MODEL_BYTES = 2**20
"""From either size on, a step's activations or updates are worth sharing among threads."""


class StepsTaken(NamedTuple):
    """What one call of a program has done."""

    state: State
    losses: BySlot
    """For each network that took steps, the loss of each, in the units that it descends."""
    not_finite: list[int]
    """Those of them with a loss or a weight that is not finite."""
    figures: dict[str, float]
    """What the progress bar shows."""
    sizes: np.ndarray | None = None
    """With a loader, the rows of each step. Each loss is then a mean over so many."""


class Driver(Protocol):
    """What the epoch loop needs of whoever takes the steps. Networks are known by their slots."""

    score: Scorer

    def join(self, states: Mapping[int, StateLike]) -> State:
        """The networks' states, as the program takes them."""

    def split(self, state: State, slots: Iterable[int]) -> dict[int, StateLike]:
        """The inverse of `join`."""

    def calls(
        self, state: State, done: Mapping[int, int], *, one_by_one: bool
    ) -> Iterator[StepsTaken]:
        """Goes on from the steps `done`, which are whole epochs.

        Every so often a call leaves all networks at the end of an epoch. With `one_by_one`, none
        takes more than one epoch between two such calls. If a network has an `on_epoch`, which may
        edit the data in place, no row of the next epoch is read until the next call is asked for.
        If steps cannot be staged, every call before them is yielded before the error is raised.
        """

    def retire(self, slot: int) -> None:
        """The network takes no more steps, even in `calls` that have begun."""

    def close(self) -> None:
        """Ends its threads."""


class _Launch(NamedTuple):
    """Steps that a device may still be working on."""

    steps: range
    state: State
    reports: list[Report]
    """One for each call. Steps are in one call as long as they have one program."""
    counts: list[int]
    sizes: np.ndarray
    launched_at: float


class NetworkDriver:
    """Times its calls, and gives each as many steps as fit into `_SECONDS_PER_CALL`."""

    def __init__(self, plan: Plan, residence: Residence) -> None:
        rows = residence.place(plan.job.rows, plan.job.placement)
        feed = _NetworkFeed(plan, rows, _capacity(plan, rows), plan.size)
        self._plan, self._job, self._capacity = plan, plan.step_job, feed.capacity
        self._stager = stager = Stager([plan], feed, feed.like)
        self._staged = Prefetcher[range, list[StagedSteps]](lambda steps: stager.stage({0: steps}))
        self._upcoming = range(0)
        """The steps that are being staged."""
        self._programs: dict[Plan, Program] = {}
        self._pace = min(_FIRST_PACE, feed.capacity)
        self._calls_ahead, self._last_wait = 0, 0.0
        validators = {0: plan.validator} if plan.validator else {}
        placed = {slot: residence.place(v.rows, feed.placement) for slot, v in validators.items()}
        self.score = separate_scorer(validators, placed)

    def join(self, states: Mapping[int, StateLike]) -> State:
        return state_of(states[0])

    def split(self, state: State, slots: Iterable[int]) -> dict[int, StateLike]:
        return dict.fromkeys(slots, state)

    def calls(
        self, state: State, done: Mapping[int, int], *, one_by_one: bool
    ) -> Iterator[StepsTaken]:
        plan = self._plan
        # The caller may stop after any epoch that it sees alone, so no call is launched past that.
        length = plan.batches.per_epoch if one_by_one else plan.steps
        for first in range(done[0], plan.steps, length):
            stretch = range(first, min(first + length, plan.steps))
            horizon = stretch.stop if plan.waits_for_epochs else plan.steps
            for launch in self._launches(state, stretch, horizon, one_by_one):
                state = launch.state
                yield self._wait_for(launch)

    def retire(self, slot: int) -> None:
        """With its only network gone, no further call is asked for."""

    def close(self) -> None:
        self._staged.close()
        self._stager.close()

    def _launches(
        self, state: State, stretch: range, horizon: int, one_by_one: bool
    ) -> Iterator[_Launch]:
        """Launches the calls of a stretch. Steps before `horizon` may be staged in advance."""
        launched: collections.deque[_Launch] = collections.deque()
        first = stretch.start
        while first < stretch.stop:
            steps = self._upcoming  # The pace may have changed since, but they are staged.
            if not steps or steps.start != first:
                steps = self._next_call(first, stretch.stop, one_by_one)
            # The next call's rows are staged on a thread while this one runs.
            if self._plan.loader is None:
                self._upcoming = self._next_call(steps.stop, horizon, one_by_one)
            try:
                blocks = self._staged.get(steps, [self._upcoming] if self._upcoming else [])
            except Exception:
                yield from launched  # They may end epochs, which the model should keep.
                raise
            launched.append(self._launch(state, steps, blocks))
            state, first = launched[-1].state, steps.stop
            # A loader draws in this thread, so it needs a call to be running meanwhile.
            while len(launched) > (1 if self._plan.loader else self._calls_ahead):
                yield launched.popleft()
        yield from launched

    def _launch(self, state: State, steps: range, blocks: list[StagedSteps]) -> _Launch:
        plan, drawn = self._plan, [block.drawn[0] for block in blocks]
        variants = [plan.variant(each.at.shape[1], each.rows) for each in drawn]
        programs = [
            self._compiled(variant, variant.adapted(state), block.inputs)
            for variant, block in zip(variants, blocks, strict=True)
        ]
        started, reports, counts = time.perf_counter(), [], []
        for i, first, count in _turns(steps, drawn):
            variant, span = variants[i], np.array([first, count], np.uint32)
            after, report = programs[i](
                variant.adapted(state), variant.step_job.operands, blocks[i].inputs, span
            )
            state = variant.restored(after, state)
            reports.append(report)
            counts.append(count)
        sizes = np.empty(len(steps), int)
        for each in drawn:
            sizes[each.steps - steps.start] = each.sizes
        return _Launch(steps, state, reports, counts, sizes, started)

    def _next_call(self, first: int, last: int, one_by_one: bool) -> range:
        """The steps from `first` on. A call that passes an epoch's end also ends with one."""
        per_epoch = self._plan.batches.per_epoch
        epoch_end = (first // per_epoch + 1) * per_epoch
        stop = min(first + self._pace, last)
        if stop > epoch_end:
            stop = epoch_end if one_by_one else stop // per_epoch * per_epoch
        return range(first, stop)

    def _wait_for(self, launch: _Launch) -> StepsTaken:
        reports = self._job.placement.fetch(launch.reports)
        # A call that was launched ahead could not begin until the one before it had ended.
        started = max(launch.launched_at, self._last_wait)
        self._last_wait = time.perf_counter()
        self._keep_pace(len(launch.steps), self._last_wait - started)
        parts = zip(reports, launch.counts, strict=True)
        losses = np.concatenate([report.losses[:count] for report, count in parts])
        if not all(report.is_finite for report in reports):
            return StepsTaken(launch.state, {0: losses}, not_finite=[0], figures={})
        figures = {"loss": self._plan.units.reported(losses).mean()}
        sizes = launch.sizes if self._plan.loader else None
        return StepsTaken(launch.state, {0: losses}, not_finite=[], figures=figures, sizes=sizes)

    def _keep_pace(self, steps: int, seconds: float) -> None:
        placement = self._job.placement
        pace = min(max(int(_SECONDS_PER_CALL * steps / seconds), 1), self._capacity)
        # All processes must cut the run into the same calls, so they take the leader's pace.
        self._pace = int(placement.processes.share(b"%d" % pace)[0])
        is_short = seconds / steps * self._pace < _SHORT_CALL_SECONDS
        self._calls_ahead = 1 if is_short and placement.workers > 1 else 0

    def _compiled(self, plan: Plan, state: State, inputs: Steps) -> Program:
        job = plan.step_job

        def build() -> Program:
            is_large = plan.size >= _LARGE_BATCH or nbytes(state.leaves) >= _LARGE_MODEL_BYTES
            function = functools.partial(_advance, plan)
            arguments = state, job.operands, inputs, np.zeros(2, np.uint32)
            return compile_now(function, *arguments, out=job.placement.whole, split_loops=is_large)

        if plan not in self._programs:  # The model's checks that were put off compile beside it.
            key = plan.program_key, self._capacity
            self._programs[plan] = waiting.alongside(lambda: PROGRAMS.get(key, build))
        return self._programs[plan]


def _turns(steps: range, drawn: list[Drawn]) -> Iterator[tuple[int, int, int]]:
    """For each call in order: which of `drawn` it takes, from which place, and how many steps."""
    if len(drawn) == 1:
        yield 0, 0, len(steps)
        return
    owners, places = np.empty(len(steps), int), [0] * len(drawn)
    for i, each in enumerate(drawn):
        owners[each.steps - steps.start] = i
    for i, neighbours in itertools.groupby(owners.tolist()):
        count = len(list(neighbours))
        yield i, places[i], count
        places[i] += count


def most_steps(job: Job) -> int:
    """The steps that one call may take. With 1, the program has no loop."""
    heavy = job.placement.limits.heavy_row_bytes
    is_heavy = math.isfinite(heavy) and activation_bytes(job) >= heavy  # Measuring takes a trace.
    return 1 if is_heavy else _MOST_STEPS


def _capacity(plan: Plan, rows: Rows) -> int:
    """The steps that a block has room for."""
    limits, size = plan.job.placement.limits, plan.size
    row_bytes = 4 + sum(each.row_bytes for each in rows.tables)  # With its weight.
    # A block may outgrow its usual size, if it would otherwise hold only a few steps.
    enough = min(_ENOUGH_STEPS * size, limits.training_bytes // row_bytes)
    block_rows = min(max(limits.block_bytes // row_bytes, enough), limits.training_rows)
    capacity = min(max(block_rows // size, 1), most_steps(plan.step_job))
    # A loader's own Python takes far longer than a call, and each shape needs a whole block.
    return min(capacity, _ENOUGH_STEPS) if plan.is_collated else capacity


def _advance(
    plan: Plan, state: State, operands: Operands, steps: Steps, span: Array
) -> tuple[State, Report]:
    """The program of one network. `span` has the place of its first step, and their count."""
    step = plan.step()
    state, losses = take_steps(
        lambda state, i: step(state, operands, steps, span[0] + i), state, steps, count=span[1]
    )
    # A private run must not end for a row's sake. Its steps leave out a row that is not finite.
    watched = losses if plan.guarantee is None else losses[:0]
    return state, report_on(plan.step_job, plan.wrt, state, watched)._replace(losses=losses)


class _NetworkFeed:
    """The `StepFeed` of one network. A mesh shares out the rows of each batch."""

    def __init__(self, plan: Plan, rows: Rows, capacity: int, size: int) -> None:
        self._plan, self.placement, self.capacity = plan, plan.job.placement, capacity
        self._feed = Feed(rows, (capacity, self.placement.round_up(size)), self.placement)

    def like(self, drawn: Drawn) -> "_NetworkFeed":
        """The feed of these batches."""
        rows, size = self._feed.rows, drawn.at.shape[1]
        if drawn.rows is not None:
            form = self._plan.variant(size, drawn.rows).job.rows
            rows = drawn.rows.typed(form.x_field, form.y_field)
            check_every_row(rows)
        return _NetworkFeed(self._plan, rows, self.capacity, size)

    def batches(self, at: BySlot) -> Payload:
        return self._feed.batches(at[0])

    def weights(self, weights: BySlot, at: BySlot) -> Array:
        return self.placement.scatter(self._feed.padded(weights[0][at[0]]))

    def equal_weights(self, weights: BySlot) -> Array:
        block = aligned_zeros(self._feed.shape, weights[0].dtype)
        block[...] = weights[0]
        return self.placement.scatter(block)

    def padded(self, parts: BySlot, shape: Shape, dtype: np.dtype | type) -> Array:
        whole = np.zeros(shape, dtype)
        whole[: len(parts[0])] = parts[0]
        return whole
