"""The epoch loop, which serves a network and a stack alike.

A `Driver` takes the steps. Whenever it leaves every network at the end of an epoch, a round is
over: the networks are validated, and each reports to its `Run`, which keeps its history, early
stopping, callback and checkpoint. A round has many epochs unless a run needs to see each one.

The state at the start of a round is kept. If a network stops being finite somewhere in many epochs,
the round is replayed an epoch at a time, so that its model is left with the last good one. If a
network's rows or rates cannot be had, it ends, and the others go on from the start of the round.
"""

import contextlib
import dataclasses
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad._base import waiting
from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Leaves
from jaxgrad._data.rows import Rows
from jaxgrad._engine.feed import EditWatch, Residence
from jaxgrad._models.questions import after_training, question_of, remember_question
from jaxgrad._models.seen_columns import columns_of, remember_columns
from jaxgrad._training.changes import Follower, Revision, warn_if_loss_has_moved
from jaxgrad._training.checkpoint import Checkpoint, Snapshot
from jaxgrad._training.driver import Driver, NetworkDriver
from jaxgrad._training.failure import SlotError
from jaxgrad._training.history import Epoch, History, monitored
from jaxgrad._training.metrics import warn_if_upside_down
from jaxgrad._training.plan import Plan
from jaxgrad._training.privacy import (
    note_trained,
    telling_the_cost,
    warn_of_gaps,
    warn_of_lost_rows,
)
from jaxgrad._training.shared import data_key
from jaxgrad._training.stack import StackDriver, StackLayout, difference_between
from jaxgrad._training.staging import BySlot, covering
from jaxgrad._training.step import State, StateLike
from jaxgrad._training.validation import ValidationScores

_End = Callable[[int, Exception | None], None]
"""Is told that the run in a slot has ended, and by which error. The run is then active no more."""


class Ending(NamedTuple):
    """How a run among many has ended."""

    history: History
    error: Exception | None = None


def train_network(
    run: "Run",
    residence: Residence,
    bar: Bar,
    cancelled: threading.Event,
    *,
    is_alone: bool = False,
) -> None:
    """Raises whatever ends the run early. `is_alone` says that no other runs beside it."""

    def end(slot: int, error: Exception | None) -> None:
        del active[slot]
        if error is not None:
            raise error

    bar.advance(run.steps_done)
    active = {} if run.is_over else {0: run}
    loop = _EpochLoop([run.plan], active, end, bar, cancelled, is_alone)
    loop.train(lambda plans, residence: NetworkDriver(plans[0], residence), residence)


def train_stack(
    plans: Sequence[Plan],
    checkpoints: Sequence[Checkpoint | None],
    layout: StackLayout,
    residence: Residence,
    bar: Bar,
    cancelled: threading.Event,
) -> list[Ending]:
    """Each network ends by itself, and an error of its own ends no other."""
    with contextlib.closing(_StackRuns()) as runs:
        for plan, checkpoint in zip(plans, checkpoints, strict=True):
            bar.advance(runs.start(plan, checkpoint))
        loop = _EpochLoop(plans, runs.active, runs.end, bar, cancelled)
        loop.train(lambda plans, residence: StackDriver(plans, layout, residence), residence)
    return [runs.endings[slot] for slot in range(len(plans))]


@dataclasses.dataclass
class _EpochLoop:
    plans: Sequence[Plan]
    """By slot, with those that have ended."""
    active: dict[int, "Run"]
    end: _End
    bar: Bar
    cancelled: threading.Event
    is_alone: bool = False
    _suspects: set[int] = dataclasses.field(default_factory=set)
    """They fail in an epoch that is yet to be found."""
    _so_far: "_RoundLosses" = dataclasses.field(default_factory=lambda: _RoundLosses())

    def train(
        self, make_driver: Callable[[Sequence[Plan], Residence], Driver], residence: Residence
    ) -> None:
        if not self.is_alone:  # Others may have been trained since these were planned.
            self._for_each(self.end, self.active, Run.look_for_others)
            self._follow_changes(self.end)
        while self.active:
            edits = _edit_watch(self.plans)
            try:
                with contextlib.closing(make_driver(self.plans, residence)) as driver:
                    are_rows_edited = self._train_until_changed(driver, edits)
            except SlotError as failure:
                slot, error = failure.slot, failure.error
            else:
                if are_rows_edited:  # The old one has copies from before that.
                    residence = Residence()
                continue
            # Outside the `except`, so that the user's error is not chained to ours.
            if self._has_passed_an_epoch(slot):
                self._suspects.add(slot)
            elif slot in self.active:  # Its rows may have been read ahead of its end.
                self.end(slot, error)
            self._rewind()

    def _train_until_changed(self, driver: Driver, edits: EditWatch) -> bool:
        """Until every run is over, or `on_epoch` has changed a plan or rows that were placed.

        Gives whether it has changed such rows.
        """

        def end(slot: int, error: Exception | None) -> None:
            self._end(driver, slot, error)

        states = {slot: run.now.state for slot, run in self.active.items()}
        rounds = self._rounds(driver, driver.join(states))
        del states  # They would stay in memory beside every later state.
        started = time.perf_counter()
        for state, losses in rounds:
            due = driver.split(state, losses)
            scores = driver.score(state.leaves, due)
            seconds = time.perf_counter() - started
            if not self.is_alone:
                self._for_each(end, due, Run.look_for_others)
            for slot in [slot for slot in due if slot in self.active]:
                with _own_error(end, slot):
                    self.active[slot].record(due[slot], losses[slot], scores.get(slot), seconds)
            # Only now, since one callback may change what all networks of a stack compute.
            is_revised = self._follow_changes(end)
            self._for_each(end, due, Run.save_if_due)
            for slot in [slot for slot, run in self.active.items() if run.is_over]:
                end(slot, None)
            if not self.active:
                break
            if (are_rows_edited := edits.has_changed()) or is_revised:
                return are_rows_edited
            started = time.perf_counter()
        return False

    def _follow_changes(self, end: _End) -> bool:
        """Gives whether the networks that go on have new plans."""
        revisions: dict[int, Revision] = {}
        for slot, run in list(self.active.items()):
            with _own_error(end, slot):
                if revision := run.revision():
                    revisions[slot] = revision
        if not revisions:
            return False
        plans = [
            revisions[slot].plan if slot in revisions else run.plan
            for slot, run in self.active.items()
            if not run.is_over
        ]
        clash = next(filter(None, (difference_between(plans[0], p) for p in plans[1:])), None)
        for slot, revision in revisions.items():
            with _own_error(end, slot):
                self.active[slot].follow(revision, clash, is_alone=self.is_alone)
        if clash or not self.active:
            return False
        # A slot that has ended is never stepped again, but must fit the program.
        going_on = {slot: run.plan for slot, run in self.active.items() if not run.is_over}
        if going_on:
            filler = next(iter(going_on.values()))
            self.plans = [going_on.get(slot, filler) for slot in range(len(self.plans))]
        return True

    def _for_each(self, end: _End, slots: Iterable[int], action: Callable[["Run"], None]) -> None:
        for slot in [slot for slot in slots if slot in self.active]:
            with _own_error(end, slot):
                action(self.active[slot])

    def _rounds(self, driver: Driver, state: State) -> Iterator[tuple[State, BySlot]]:
        """Yields the state after each round, and the mean loss of each network's epochs in it.

        A network that diverges is ended here, and has no part in what is yielded.
        """
        per_epoch = [plan.batches.per_epoch for plan in self.plans]
        while self.active:
            self._raise_if_cancelled()
            one_by_one = self._needs_every_epoch()
            done = {slot: run.steps_done for slot, run in self.active.items()}
            for call in driver.calls(state, done, one_by_one=one_by_one):
                so_far = self._so_far
                self.bar.advance(so_far.add(call.losses, call.sizes), **call.figures)
                if unclear := [i for i in call.not_finite if so_far.steps[i] > per_epoch[i]]:
                    self._suspects.update(unclear)
                    self._rewind()
                    break  # To replay the round: `state` is still the one that it began with.
                for slot in call.not_finite:  # In the first epoch after its last good one.
                    so_far.drop(slot)
                    self._end(driver, slot, self.active[slot].divergence())
                if so_far.steps and all(n % per_epoch[i] == 0 for i, n in so_far.steps.items()):
                    state, self._so_far = call.state, _RoundLosses()
                    yield state, so_far.by_epoch(self.plans)
                    if self._needs_every_epoch() != one_by_one:  # The last that did has ended.
                        break
                if self.active:
                    self._raise_if_cancelled()

    def _has_passed_an_epoch(self, slot: int) -> bool:
        """In a round that is not over. A stack's networks end their epochs at different steps."""
        is_past = self._so_far.steps.get(slot, 0) >= self.plans[slot].batches.per_epoch
        return is_past and not self._needs_every_epoch()

    def _needs_every_epoch(self) -> bool:
        return any(run.needs_every_epoch or i in self._suspects for i, run in self.active.items())

    def _rewind(self) -> None:
        self.bar.advance(-sum(self._so_far.steps.values()))
        self._so_far = _RoundLosses()

    def _end(self, driver: Driver, slot: int, error: Exception | None) -> None:
        driver.retire(slot)
        self.end(slot, error)

    def _raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():  # Ctrl-C itself reaches only the main thread.
            raise KeyboardInterrupt


@contextlib.contextmanager
def _own_error(end: _End, slot: int) -> Iterator[None]:
    """An error in the block is this network's alone."""
    try:
        yield
    except Exception as error:
        end(slot, error)


class _RoundLosses:
    """The steps that each network has taken so far in a round, and their losses."""

    def __init__(self) -> None:
        self.steps: dict[int, int] = {}
        self._losses: dict[int, list[np.ndarray]] = {}
        self._sizes: list[np.ndarray] = []

    def add(self, losses: BySlot, sizes: np.ndarray | None) -> int:
        """Gives the number of steps that were added."""
        if sizes is not None:
            self._sizes.append(sizes)
        for slot, own in losses.items():
            self.steps[slot] = self.steps.get(slot, 0) + len(own)
            self._losses.setdefault(slot, []).append(own)
        return sum(map(len, losses.values()))

    def drop(self, slot: int) -> None:
        del self.steps[slot], self._losses[slot]

    def by_epoch(self, plans: Sequence[Plan]) -> BySlot:
        means = {}
        for slot, parts in self._losses.items():
            losses = plans[slot].units.reported(np.concatenate(parts))
            losses = losses.reshape(-1, plans[slot].batches.per_epoch)
            sizes = np.concatenate(self._sizes).reshape(losses.shape) if self._sizes else None
            means[slot] = np.average(losses, axis=1, weights=sizes)
        return means


def _edit_watch(plans: Sequence[Plan]) -> EditWatch:
    """Watches the rows that an `on_epoch` could edit after they were placed."""
    by_data: dict[Hashable, list[Rows]] = {}
    if any(plan.options.on_epoch and plan.job.placement.keeps_rows for plan in plans):
        for plan in plans:
            held = [plan.validator.rows] if plan.validator else []
            for rows in (plan.job.rows, *held):
                by_data.setdefault(data_key(rows), []).append(rows)
    return EditWatch([covering(parts) for parts in by_data.values()])


class _StackRuns:
    """A stack's runs by slot. One that ends is saved and handed back at once, and then let go."""

    def __init__(self) -> None:
        self.active: dict[int, Run] = {}
        self.endings: dict[int, Ending] = {}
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
        history = self.active.pop(slot).history
        if isinstance(error, FloatingPointError):  # Its frames would keep a whole stack alive.
            traceback.clear_frames(error.__traceback__)
        try:
            self._contexts[slot].close()
        except Exception as failure:
            error = error or failure
        self.endings[slot] = Ending(history, error)

    def close(self) -> None:
        for slot in list(self.active):
            self.end(slot)


# One network's books.


class Run:
    """A network that is being trained. `running` makes one."""

    def __init__(self, plan: Plan, now: Snapshot, checkpoint: Checkpoint | None) -> None:
        self.plan, self.now, self._checkpoint = plan, now, checkpoint
        self._follower = Follower(plan, now.state) if plan.options.on_epoch else None

    @property
    def epochs_done(self) -> int:
        return self.now.epochs

    @property
    def steps_done(self) -> int:
        return self.epochs_done * self.plan.batches.per_epoch

    @property
    def history(self) -> History:
        """For the user. Its privacy counts all the steps of its epochs, also of earlier calls."""
        if self.plan.guarantee is None:
            return self.now.history
        spent = dataclasses.replace(self.plan.guarantee, steps=self.steps_done)
        return dataclasses.replace(self.now.history, privacy=spent)

    @property
    def is_over(self) -> bool:
        patience, done = self.plan.options.patience, self.epochs_done
        if self.now.is_stopped or done >= self.plan.epochs:
            return True
        if patience is None or done == 0:
            return False
        return done - 1 - self.now.history.best_epoch >= patience

    @property
    def needs_every_epoch(self) -> bool:
        """Whether epochs must be recorded one by one."""
        plan = self.plan
        is_saved = self._checkpoint is not None and self._checkpoint.saves_every_epoch
        # An item that fails takes all the steps that were staged with it. It may not come again.
        return bool(plan.validator or plan.waits_for_epochs or is_saved or plan.reads_items)

    @property
    def kept(self) -> Leaves:
        """What the model would be left with now."""
        return self.now.best_leaves if self.plan.options.patience else self.now.state.leaves

    def record(
        self, state: StateLike, losses: np.ndarray, scores: ValidationScores | None, seconds: float
    ) -> None:
        """Takes in some whole epochs, each with its mean loss. With `scores` there is one."""
        if scores is not None and not np.isfinite(scores.loss):
            raise self.divergence("The validation loss")
        history = _extended(self.now.history, losses, scores, seconds)
        best = None  # A second set of weights is held only if somebody will ask for it.
        is_best_kept = scores is not None and (self.plan.options.patience or self._checkpoint)
        if is_best_kept and history.best_epoch != self.epochs_done:
            best = self.now.best_leaves
        position = None
        if loan := self.plan.loan:
            position = loan.rates.end_epoch(len(history.seconds), monitored(history)[-1])
        snapshot = Snapshot(state, history, best, schedule=position)
        checkpoint = self._checkpoint
        if checkpoint and checkpoint.saves_every_epoch:
            checkpoint.save(snapshot, before=self.kept)
        self.now = snapshot  # One assignment, which Ctrl-C cannot split.
        if self._is_told_to_stop():
            self.now = dataclasses.replace(self.now, is_stopped=True)

    def save_if_due(self) -> None:
        if self._checkpoint and self._checkpoint.is_due():
            self._checkpoint.catch_up(self.now, before=self.kept)

    def look_for_others(self) -> None:
        if self._follower:
            self._follower.look_for_others()

    def revision(self) -> Revision | None:
        """What `on_epoch` has changed. New rates are data, and so are taken at once."""
        follower, epoch, is_last = self._follower, self.epochs_done, self.is_over
        if follower is None:
            return None
        if follower.new_rates(epoch, is_last=is_last) and self._checkpoint:
            self._checkpoint.follow(self.plan)
        return follower.revision(self.now.state, epoch, is_last=is_last)

    def follow(self, revision: Revision, clash: str | None, *, is_alone: bool) -> None:
        """`clash` is what the networks of its stack would differ in."""
        assert self._follower is not None
        if clash and not self.is_over:
            reason = f"The networks of a stack would differ in {clash} Pass stack=False."
            self._follower.decline(self.epochs_done, reason)
            return
        now = self._follower.accept(revision, self.now, is_alone=is_alone)
        self.plan, self.now = revision.plan, now
        if self.plan.loan:
            self.plan.loan.rates.start_at(self.epochs_done)
        if self._checkpoint:
            self._checkpoint.follow(self.plan, are_arrays_edited=bool(revision.edits))

    def warn_in_hindsight(self) -> None:
        """Of what shows only once the model has been handed back."""
        warn_if_loss_has_moved(self.plan)
        if self.plan.guarantee:
            warn_of_lost_rows(self.now.history.train_loss)
        warn_if_upside_down(self.now.history, self.plan.monitor, self.plan.options.known_metrics)
        if self._follower:
            self._follower.warn_if_best_has_changed(self.now)

    def divergence(self, what: str = "The loss or a weight") -> FloatingPointError:
        epoch = self.epochs_done
        if epoch == 0:
            kept = "its starting weights"
        elif self.plan.options.patience:
            kept = f"the weights of epoch {self.now.history.best_epoch}, the best"
        else:
            kept = f"the weights of epoch {epoch - 1}"
        return FloatingPointError(
            f"{what} stopped being finite in epoch {epoch}. The model holds {kept}. Lower the "
            "learning rate, or scale the data with standardized()."
        )

    @contextlib.contextmanager
    def _optimizer_shown(self) -> Iterator[None]:
        """Within it a PyTorch optimizer and its module are up to date. Its edits are kept."""
        loan = self.plan.loan
        if loan is None:
            yield
            return
        assert self._follower is not None
        self._follower.show_weights(self.now.state)
        loan.show(self.now.state.optimizer)
        try:
            yield
        finally:
            loan.look_for_edits()
            position = loan.rates.start_at(self.epochs_done)
            if self._checkpoint and (loan.is_edited or position != self.now.schedule):
                self._checkpoint.fall_behind()
            self.now = dataclasses.replace(self.now, schedule=position)

    def _is_told_to_stop(self) -> bool:
        on_epoch, job = self.plan.options.on_epoch, self.plan.job
        if on_epoch is None:
            return False
        model = job.network.parts.evaluating(job.placement.release(self.now.state.leaves))
        remember_question(model, question_of(self.plan.model))
        history, steps = self.history, self.steps_done
        rate = self.plan.learning_rate_at(steps - 1)
        epoch = Epoch(self.epochs_done - 1, model, history, self.plan.index, steps, rate)
        # If it raises in one process, all end.
        with job.placement.processes.agreement(), self._optimizer_shown():
            answer = on_epoch(epoch)
        # Only a boolean counts: a callback may well return a plot or a count by accident.
        is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
        # If one process stops, all must, or the others would wait for it in their next step.
        return job.placement.processes.in_any(is_boolean and bool(answer))


@contextlib.contextmanager
def running(plan: Plan, checkpoint: Checkpoint | None) -> Iterator[Run]:
    """Starts or resumes a run. Whatever is raised, the model is left with a good epoch."""
    nothing = np.empty(0)
    metrics = dict.fromkeys(plan.options.known_metrics, nothing)
    val_loss = nothing if plan.validator else None
    start = Snapshot(
        plan.start(),
        History(nothing, val_loss, nothing, metrics, _monitor=plan.monitor),
        schedule=plan.loan and plan.loan.position(),
    )
    with contextlib.ExitStack() as stack:
        if checkpoint:
            waiting.settle()  # No file is made for a model that is refused.
            start = stack.enter_context(checkpoint.opened(start))
        if plan.loan and start.epochs:
            plan.loan.resume(start.epochs, start.schedule, start.state.optimizer)
        elif plan.loan:  # A run that resumes was asked when it began.
            plan.loan.rates.require_room(plan.epochs)
        if plan.guarantee and not start.epochs:
            warn_of_gaps(plan.model, plan.job, plan.guarantee)
        # Before the first step, since `on_epoch` may predict with the model, or save it.
        remember_question(plan.model, after_training(plan.model, plan.job.question))
        run = Run(plan, start, checkpoint)
        del start  # The optimizer's first state is as large as the model.
        # Callbacks run in reverse: the model is handed back last, and even if the save fails.
        stack.callback(_hand_back, run)
        if checkpoint:
            stack.callback(lambda: checkpoint.catch_up(run.now, before=run.kept))
        if plan.guarantee:
            stack.enter_context(telling_the_cost(plan.guarantee, lambda: run.steps_done))
        yield run
    run.warn_in_hindsight()


def _hand_back(run: Run) -> None:
    loan = run.plan.loan
    if loan:  # It may have been stepped for steps that were staged, and never taken.
        loan.rates.move_to(run.now.schedule)
    if waiting.has_failed():  # No step was taken, and a model that is refused is left as it was.
        return
    job = run.plan.job
    job.network.write_to(job.model, job.placement.release(run.kept))
    if loan and run.epochs_done:
        loan.write(run.now.state.optimizer)
    if run.plan.guarantee and run.epochs_done:
        note_trained(run.plan.model)
    columns = columns_of(job.rows)
    if any(columns):  # An array has no names, and leaves the known ones as they are.
        remember_columns(run.plan.model, columns)


def _extended(
    past: History, losses: np.ndarray, scores: ValidationScores | None, seconds: float
) -> History:
    val_loss, metrics = past.val_loss, past.metrics
    if scores is not None and val_loss is not None:
        val_loss = np.append(val_loss, scores.loss)
        metrics = {name: np.append(old, scores.metrics[name]) for name, old in metrics.items()}
    times = np.append(past.seconds, np.full(len(losses), seconds / len(losses)))
    train_loss = np.append(past.train_loss, losses)
    return dataclasses.replace(
        past, train_loss=train_loss, val_loss=val_loss, seconds=times, metrics=metrics
    )
