"""Takes a stack through its epochs. Each network has its own `Run`, and ends by itself."""

import contextlib
import threading
import time
import traceback
from collections.abc import Sequence

import numpy as np

from jaxgrad._base.progress import Bar
from jaxgrad._engine.residence import Residence
from jaxgrad._training.checkpoint import Checkpoint
from jaxgrad._training.loop import edit_watch
from jaxgrad._training.plan import Plan
from jaxgrad._training.run import Ending, Run, running
from jaxgrad._training.stack.driver import StackDriver
from jaxgrad._training.stack.layout import StackLayout
from jaxgrad._training.stack.scoring import stack_scorer
from jaxgrad._training.stack.slots import SlotState, Stack, stacked
from jaxgrad._training.stepper import state_of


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
