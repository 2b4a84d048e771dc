"""Takes one network through its epochs."""

import collections
import contextlib
import threading
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad._base import waiting
from jaxgrad._base.machine import nbytes
from jaxgrad._base.progress import Bar
from jaxgrad._base.threads import Prefetcher
from jaxgrad._data.rows import Rows
from jaxgrad._engine.feed import EditWatch, Residence
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import activation_bytes
from jaxgrad._engine.programs import PROGRAMS, Program, compile_now
from jaxgrad._training.batches import Batches
from jaxgrad._training.plan import Plan
from jaxgrad._training.run import Run
from jaxgrad._training.shared import data_key
from jaxgrad._training.staging import Stager, covering
from jaxgrad._training.step import Report, State, Stepper, Steps, network_stepper, state_of

# Drives a stepper through a run's epochs: compiles it, paces its calls and keeps it fed.

_MOST_STEPS = 512
_HEAVY_ROW_BYTES = 2**17
"""With such activations, one step on a CPU is as long as a call should be."""
_FIRST_PACE = 32
_SECONDS_PER_CALL = 0.25
"""Calls are kept about this short, so that Ctrl-C and the bar stay responsive."""
_SHORT_CALL_SECONDS = 0.1
"""A shorter call is launched before the last one has ended, so that no gap opens between them."""
_LARGE_BATCH = 2048
_LARGE_MODEL_BYTES = 2**20
"""From either size on, a step's activations or updates are worth sharing among threads."""


class Advance(NamedTuple):
    """One or more whole epochs."""

    state: State
    losses: np.ndarray
    """Each epoch's mean loss."""


class _Launch(NamedTuple):
    """One that a device may still be working on."""

    steps: range
    state: State
    report: Report
    launched_at: float


class DivergedError(Exception):
    """The loss or a weight stopped being finite in the epoch after the last `Advance`."""


def most_steps(job: Job) -> int:
    """The steps that one call may take. With 1, the program has no loop."""
    return 1 if job.placement.on_host and activation_bytes(job) >= _HEAVY_ROW_BYTES else _MOST_STEPS


class Driver:
    """`key` must tell `stepper` from every other. Close a driver to end its threads."""

    def __init__(
        self, job: Job, stepper: Stepper, key: Hashable, stager: Stager, batches: Batches
    ) -> None:
        self._job, self._stepper, self._key = job, stepper, key
        self._stager, self._batches = stager, batches
        self._staged = Prefetcher(stager.stage)
        self._program: Program | None = None
        self._pace = min(_FIRST_PACE, stager.capacity)
        self._calls_ahead, self._last_wait = 0, 0.0
        self._upcoming = range(0)
        """The steps that are being staged."""

    def advance(
        self,
        state: State,
        epochs: range,
        bar: Bar,
        cancelled: threading.Event,
        *,
        one_by_one: bool,
        stage_next_epoch: bool,
    ) -> Iterator[Advance]:
        """Yields at the end of an epoch: with `one_by_one` of each, or else of some.

        Without `stage_next_epoch`, no row of an epoch is read until the one before was yielded.
        """
        per_epoch = self._batches.per_epoch
        done, last = epochs.start * per_epoch, epochs.stop * per_epoch
        while done < last:
            # The caller may stop after any epoch that it sees alone, so no call runs past that.
            stretch = range(done, done + per_epoch if one_by_one else last)
            horizon = last if stage_next_epoch else stretch.stop
            losses: list[np.ndarray] = []
            for call in self._calls(state, stretch, horizon, one_by_one):
                values = self._wait_for(call)
                if values is None:
                    if call.steps.stop - done <= per_epoch:
                        raise DivergedError
                    one_by_one = True  # Go through those epochs again, to find the last good one.
                    break
                losses.append(values)
                bar.advance(len(call.steps), loss=values.mean())
                if call.steps.stop % per_epoch == 0:
                    means = np.concatenate(losses).reshape(-1, per_epoch).mean(axis=1)
                    state, done, losses = call.state, call.steps.stop, []
                    yield Advance(state, means)
                if cancelled.is_set() and done < last:
                    raise KeyboardInterrupt

    def close(self) -> None:
        self._staged.close()
        self._stager.close()

    def _calls(
        self, state: State, stretch: range, horizon: int, one_by_one: bool
    ) -> Iterator[_Launch]:
        """Launches the calls of a stretch. Steps before `horizon` may be staged in advance."""
        launched: collections.deque[_Launch] = collections.deque()
        first = stretch.start
        while first < stretch.stop:
            steps = self._upcoming
            if not steps or steps.start != first:
                steps = self._next_call(first, stretch.stop, one_by_one)
            self._upcoming = self._next_call(steps.stop, horizon, one_by_one)
            inputs = self._staged.get(steps, [self._upcoming] if self._upcoming else [])
            program = self._compiled(state, inputs)
            started = time.perf_counter()
            state, report = program(state, self._job.operands, inputs)
            launched.append(_Launch(steps, state, report, started))
            first = steps.stop
            while len(launched) > self._calls_ahead:
                yield launched.popleft()
        yield from launched

    def _next_call(self, first: int, last: int, one_by_one: bool) -> range:
        """The steps from `first` on. A call that passes an epoch's end also ends with one."""
        per_epoch = self._batches.per_epoch
        epoch_end = (first // per_epoch + 1) * per_epoch
        stop = min(first + self._pace, last)
        if stop > epoch_end:
            stop = epoch_end if one_by_one else stop // per_epoch * per_epoch
        return range(first, stop)

    def _wait_for(self, call: _Launch) -> np.ndarray | None:
        """The losses of its steps, or None if something is not finite."""
        losses, is_finite = self._job.placement.fetch(call.report)
        started, self._last_wait = max(call.launched_at, self._last_wait), time.perf_counter()
        self._keep_pace(len(call.steps), self._last_wait - started)
        if not is_finite:
            return None
        units = self._stager.units
        return losses[: len(call.steps)].astype(np.float64) / units.weight * units.to_raw

    def _compiled(self, state: State, inputs: Steps) -> Program:
        job = self._job

        def build() -> Program:
            is_large = (
                self._batches.size >= _LARGE_BATCH or nbytes(job.leaves) >= _LARGE_MODEL_BYTES
            )
            arguments = state, job.operands, inputs
            return compile_now(
                self._stepper, *arguments, out=job.placement.whole, split_loops=is_large
            )

        if self._program is None:
            self._program = waiting.alongside(lambda: PROGRAMS.get(self._key, build))
        return self._program

    def _keep_pace(self, steps: int, seconds: float) -> None:
        placement = self._job.placement
        pace = min(max(int(_SECONDS_PER_CALL * steps / seconds), 1), self._stager.capacity)
        # All processes must cut the run into the same calls, so they take the leader's pace.
        self._pace = int(placement.processes.share(b"%d" % pace)[0])
        is_short = seconds / steps * self._pace < _SHORT_CALL_SECONDS
        self._calls_ahead = int(is_short and placement.workers > 1)


# Takes one network through its epochs.


def train(run: Run, residence: Residence, bar: Bar, cancelled: threading.Event) -> None:
    bar.advance(run.steps_done)
    while not run.is_over:
        with contextlib.closing(_driver(run.plan, residence)) as driver:
            _train_until_edited(run, driver, residence, bar, cancelled)
        residence = Residence()


def edit_watch(plans: Iterable[Plan]) -> EditWatch:
    """Watches the rows that an `on_epoch` could edit after they were placed."""
    plans = list(plans)
    by_data: dict[object, list[Rows]] = {}
    if any(plan.options.on_epoch and plan.job.placement.keeps_rows for plan in plans):
        for plan in plans:
            held = [plan.validator.rows] if plan.validator else []
            for rows in (plan.job.rows, *held):
                by_data.setdefault(data_key(rows), []).append(rows)
    return EditWatch([covering(parts) for parts in by_data.values()])


def _driver(plan: Plan, residence: Residence) -> Driver:
    job, batches = plan.step_job, plan.batches
    rows = residence.place(job.rows, job.placement)
    stager = Stager(job, rows, batches, plan.rates, plan.weights(), plan.units, most_steps(job))
    stepper = network_stepper(job, plan.wrt, plan.optimizer, batches.size)
    return Driver(job, stepper, plan.step_key, stager, batches)


def _train_until_edited(
    run: Run, driver: Driver, residence: Residence, bar: Bar, cancelled: threading.Event
) -> None:
    """Returns when the run is over, or when `on_epoch` has edited rows that were placed."""
    plan, validator = run.plan, run.plan.validator
    score = validator and validator.scorer(residence.place(validator.rows, plan.job.placement))
    edits = edit_watch([plan])
    advances = driver.advance(
        state_of(run.now.state),
        range(run.epochs_done, plan.epochs),
        bar,
        cancelled,
        one_by_one=run.needs_every_epoch,
        stage_next_epoch=plan.options.on_epoch is None,  # A callback may edit the data in place.
    )
    started = time.perf_counter()
    try:
        for state, losses in advances:
            scores = score(state.leaves) if score else None
            run.record(state, losses, scores, time.perf_counter() - started)
            if run.is_over or edits.has_changed():
                return
            started = time.perf_counter()
    except DivergedError:
        raise run.divergence() from None
