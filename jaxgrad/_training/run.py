"""One network's books: its history, early stopping, callback and checkpoint.

Whoever takes the steps, for this network alone or for a stack of them, reports each epoch here.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad._base import waiting
from jaxgrad._base.types import Leaves
from jaxgrad._models.seen_columns import columns_of, remember_columns
from jaxgrad._training.checkpoint import Checkpoint, Snapshot
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.plan import Plan
from jaxgrad._training.step import StateLike
from jaxgrad._training.validation import ValidationScores


class Ending(NamedTuple):
    """How a run among many has ended."""

    history: History
    error: Exception | None = None


class Run:
    """A network that is being trained. `running` makes one."""

    def __init__(self, plan: Plan, now: Snapshot, checkpoint: Checkpoint | None) -> None:
        self.plan, self.now, self._checkpoint = plan, now, checkpoint

    @property
    def epochs_done(self) -> int:
        return len(self.now.history.seconds)

    @property
    def steps_done(self) -> int:
        return self.epochs_done * self.plan.batches.per_epoch

    @property
    def is_over(self) -> bool:
        patience, done = self.plan.options.patience, self.epochs_done
        if self.now.is_stopped or done >= self.plan.epochs:
            return True
        return bool(patience and done and done - 1 - self.now.history.best_epoch >= patience)

    @property
    def needs_every_epoch(self) -> bool:
        """Whether epochs must be recorded one by one."""
        is_saved = self._checkpoint is not None and self._checkpoint.saves_every_epoch
        return bool(self.plan.validator or self.plan.options.on_epoch or is_saved)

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
        is_best_kept = scores is not None and (self.plan.options.patience or self._checkpoint)
        is_past_best = is_best_kept and history.best_epoch != self.epochs_done
        snapshot = Snapshot(state, history, self.now.best_leaves if is_past_best else None)
        checkpoint = self._checkpoint
        if checkpoint and checkpoint.saves_every_epoch:
            checkpoint.save(snapshot, before=self.kept)
        self.now = snapshot  # One assignment, which Ctrl-C cannot split.
        if self._is_told_to_stop():
            self.now = dataclasses.replace(snapshot, is_stopped=True)
        if checkpoint and checkpoint.is_due():
            checkpoint.save(self.now, before=self.kept)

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

    def _is_told_to_stop(self) -> bool:
        on_epoch, job = self.plan.options.on_epoch, self.plan.job
        if on_epoch is None:
            return False
        model = job.network.parts.evaluating(job.placement.release(self.now.state.leaves))
        epoch = Epoch(self.epochs_done - 1, model, self.now.history, self.plan.index)
        with job.placement.processes.agreement():
            answer = on_epoch(epoch)
        # Only a boolean counts: a callback may well return a plot or a count by accident.
        is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
        return any(job.placement.processes.share(b"stop" if is_boolean and answer else b""))


@contextlib.contextmanager
def running(plan: Plan, checkpoint: Checkpoint | None) -> Iterator[Run]:
    """Starts or resumes a run. Whatever is raised, the model is left with a good epoch."""
    nothing = np.empty(0)
    metrics = dict.fromkeys(plan.options.known_metrics, nothing)
    start = Snapshot(
        plan.start(), History(nothing, nothing if plan.validator else None, nothing, metrics)
    )
    with contextlib.ExitStack() as stack:
        if checkpoint:
            waiting.settle()  # No file is made for a model that is refused.
            start = stack.enter_context(checkpoint.opened(start))
        run = Run(plan, start, checkpoint)
        del start  # The optimizer's first state is as large as the model.
        stack.callback(_hand_back, run)
        if checkpoint:
            stack.callback(lambda: checkpoint.catch_up(run.now, before=run.kept))
        yield run
    if plan.options.on_epoch is not None:
        plan.warn_if_redefined()


def _hand_back(run: Run) -> None:
    if waiting.has_failed():  # No step was taken, and a model that is refused is left as it was.
        return
    job = run.plan.job
    job.network.write_to(job.model, job.placement.release(run.kept))
    columns = columns_of(job.rows)
    if any(columns):  # An array has no names, and leaves the known ones as they are.
        remember_columns(run.plan.model, columns)


def _extended(
    past: History, losses: np.ndarray, scores: ValidationScores | None, seconds: float
) -> History:
    val_loss, metrics = past.val_loss, past.metrics
    if scores is not None and val_loss is not None:
        val_loss = np.append(val_loss, scores.loss)
        metrics = {name: np.append(metrics[name], each) for name, each in scores.metrics.items()}
    times = np.append(past.seconds, np.full(len(losses), seconds / len(losses)))
    return History(np.append(past.train_loss, losses), val_loss, times, metrics)
