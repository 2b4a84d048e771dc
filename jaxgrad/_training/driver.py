"""Drives a stepper through a run's epochs: compiles it, paces its calls and keeps it fed."""

import threading
import time
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad._data.memory import nbytes
from jaxgrad._engine.activations import activation_bytes
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import PROGRAMS, Program, compile_now
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.threads import Prefetcher
from jaxgrad._training.batches import Batches
from jaxgrad._training.staging import Stager
from jaxgrad._training.stepper import State, Stepper, Steps

_MOST_STEPS = 512
_HEAVY_ROW_BYTES = 2**17
"""With such activations, one step on a CPU is as long as a call should be."""
_FIRST_PACE = 32
_SECONDS_PER_CALL = 0.25
"""Calls are kept about this short, so that Ctrl-C and the bar stay responsive."""
_LARGE_BATCH = 2048
_LARGE_MODEL_BYTES = 2**20
"""From either size on, a step's activations or updates are worth sharing among threads."""


class Advance(NamedTuple):
    """One or more whole epochs."""

    state: State
    losses: np.ndarray
    """Each epoch's mean loss."""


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
        first, last = epochs.start * per_epoch, epochs.stop * per_epoch
        good_state, good_step = state, first
        losses: list[np.ndarray] = []
        steps = self._next_call(first, last, one_by_one)
        while steps:
            if cancelled.is_set():
                raise KeyboardInterrupt
            ends_epoch = steps.stop % per_epoch == 0
            following = self._next_call(steps.stop, last, one_by_one)
            stage_following = following and (stage_next_epoch or not ends_epoch)
            inputs = self._staged.get(steps, [following] if stage_following else [])
            state, values = self._call(state, inputs, len(steps))

            if values is None:
                if steps.stop - good_step <= per_epoch:
                    raise DivergedError
                # Go through those epochs again, to find the last good one.
                state, losses, one_by_one = good_state, [], True
                steps = self._next_call(good_step, last, one_by_one)
                continue
            losses.append(values)
            bar.advance(len(steps), loss=values.mean())
            if ends_epoch:
                yield Advance(state, np.concatenate(losses).reshape(-1, per_epoch).mean(axis=1))
                good_state, good_step, losses = state, steps.stop, []
            steps = following

    def close(self) -> None:
        self._staged.close()
        self._stager.close()

    def _next_call(self, first: int, last: int, one_by_one: bool) -> range:
        """The steps from `first` on. A call that passes an epoch's end also ends with one."""
        per_epoch = self._batches.per_epoch
        epoch_end = (first // per_epoch + 1) * per_epoch
        stop = min(first + self._pace, last)
        if stop > epoch_end:
            stop = epoch_end if one_by_one else stop // per_epoch * per_epoch
        return range(first, stop)

    def _call(self, state: State, inputs: Steps, count: int) -> tuple[State, np.ndarray | None]:
        """The state after the steps, and their losses, or None if something is not finite."""
        job = self._job
        program = self._compiled(state, inputs)
        started = time.perf_counter()
        state, report = program(state, job.operands, inputs)
        losses, is_finite = job.placement.fetch(report)  # The one wait of a call.
        self._keep_pace((time.perf_counter() - started) / count)
        if not is_finite:
            return state, None
        units = self._stager.units
        return state, losses[:count].astype(np.float64) / units.weight * units.to_raw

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
            self._program = PROGRAMS.get(self._key, build)
        return self._program

    def _keep_pace(self, seconds_per_step: float) -> None:
        pace = min(max(int(_SECONDS_PER_CALL / seconds_per_step), 1), self._stager.capacity)
        # All processes must cut the run into the same calls, so they take the leader's pace.
        self._pace = int(self._job.placement.processes.share(b"%d" % pace)[0])
