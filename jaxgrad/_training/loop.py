"""One network's run: epochs, validation, early stopping and checkpoints."""

import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np

from jaxgrad._data.inputs import Inputs
from jaxgrad._data.rows import Rows
from jaxgrad._engine.forward import loss_pass, mean_loss
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.residence import EditWatch, Residence
from jaxgrad._models.seen_columns import columns_of, remember_columns
from jaxgrad._training.checkpoint import Checkpoint, Snapshot
from jaxgrad._training.driver import DivergedError, Driver, most_steps
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.options import Options
from jaxgrad._training.plan import Plan
from jaxgrad._training.staging import Stager
from jaxgrad._training.stepper import State, network_stepper
from jaxgrad._types import ArrayData, Leaves, Model


class Run:
    """Making one checks everything and changes nothing. `train` then does the work."""

    def __init__(
        self,
        model: Model,
        x: Inputs | Rows,
        y: ArrayData | None,
        options: Options,
        index: int = 0,
    ) -> None:
        self._model, self._options, self._index = model, options, index
        self._plan = plan = Plan(model, x, y, options)
        self.job, self.steps = plan.job, plan.steps
        optimizer, masters = self.job.placement.replicate((plan.optimizer.start, plan.masters))
        nothing = np.empty(0)
        self._now = Snapshot(
            State(list(self.job.leaves), optimizer, masters),
            History(nothing, nothing if plan.validation else None, nothing),
        )
        self._checkpoint = None
        if options.checkpoint is not None:
            self._checkpoint = Checkpoint(
                options.checkpoint,
                self.job.model,
                self.job,
                plan.identity(),
                plan.units.function_weight,
            )

    def train(
        self, bar: Bar, cancelled: threading.Event, residence: Residence | None = None
    ) -> History:
        """Whatever is raised, the model is left with an epoch that ended well."""
        residence = residence or Residence()
        with contextlib.ExitStack() as stack:
            if self._checkpoint:
                self._now = stack.enter_context(self._checkpoint.opened(self._now))
            stack.callback(self._hand_back)
            bar.advance(self._epochs_done * self._plan.batches.per_epoch)
            is_over = self._is_out_of_patience()
            while not is_over:
                with contextlib.closing(self._driver(residence)) as driver:
                    is_over = self._train(driver, residence, bar, cancelled)
                residence = Residence()
        if self._options.on_epoch is not None:
            self._plan.warn_if_redefined()
        return self._now.history

    @property
    def _epochs_done(self) -> int:
        return len(self._now.history.seconds)

    @property
    def _kept(self) -> Leaves:
        """What the model would be left with now."""
        if self._options.patience and self._now.best is not None:
            return self._now.best
        return self._now.state.leaves

    def _hand_back(self) -> None:
        self.job.network.write_to(self.job.model, self.job.placement.release(self._kept))
        columns = columns_of(self.job.rows)
        if any(columns):  # An array has no names, and leaves the known ones as they are.
            remember_columns(self._model, columns)

    def _driver(self, residence: Residence) -> Driver:
        plan = self._plan
        job, batches = plan.units.applied_to(plan.job), plan.batches
        rows = residence.place(job.rows, job.placement)
        stager = Stager(job, rows, batches, plan.rates, plan.weights(), plan.units, most_steps(job))
        stepper = network_stepper(job, plan.wrt, plan.optimizer, batches.size)
        key = "fit", job.key, plan.model_key, plan.wrt, plan.optimizer.key, batches.size
        return Driver(job, stepper, key, stager, batches)

    def _validator(self, residence: Residence) -> Callable[[Leaves], float] | None:
        if self._plan.validation is None:
            return None
        units = self._plan.units
        job = units.applied_to(self._plan.validation)
        losses, rows = loss_pass(job), residence.place(job.rows, job.placement)
        return lambda leaves: mean_loss(losses, rows, leaves) * units.to_raw

    def _train(
        self, driver: Driver, residence: Residence, bar: Bar, cancelled: threading.Event
    ) -> bool:
        """True once the run is over, and False if `on_epoch` has edited rows that were placed."""
        validate, on_epoch = self._validator(residence), self._options.on_epoch
        is_watched = on_epoch is not None and self.job.placement.keeps_rows
        jobs = [job for job in (self.job, self._plan.validation) if job and is_watched]
        edits = EditWatch([job.rows for job in jobs])
        advances = driver.advance(
            self._now.state,
            range(self._epochs_done, self._plan.epochs),
            bar,
            cancelled,
            one_by_one=bool(validate or on_epoch or self._checkpoint),
            stage_next_epoch=on_epoch is None,  # A callback may edit the data in place.
        )
        started = time.perf_counter()
        try:
            for state, losses in advances:
                val_loss = validate(state.leaves) if validate else None
                if val_loss is not None and not np.isfinite(val_loss):
                    raise self._divergence("The validation loss")
                seconds = np.full(len(losses), (time.perf_counter() - started) / len(losses))
                self._record(state, losses, val_loss, seconds)
                if self._is_told_to_stop() or self._is_out_of_patience():
                    break
                if edits.has_changed():
                    return False
                started = time.perf_counter()
        except DivergedError:
            raise self._divergence("The loss or a weight") from None
        return True

    def _record(
        self, state: State, losses: np.ndarray, val_loss: float | None, seconds: np.ndarray
    ) -> None:
        past, best = self._now.history, self._now.best
        history = History(
            np.append(past.train_loss, losses),
            None if past.val_loss is None else np.append(past.val_loss, np.float64(val_loss)),
            np.append(past.seconds, seconds),
        )
        if val_loss is not None and history.best_epoch == self._epochs_done:
            best = state.leaves
        snapshot = Snapshot(state, history, best)
        if self._checkpoint:
            self._checkpoint.save(snapshot, before=self._kept)
        self._now = snapshot  # One assignment, which Ctrl-C cannot split.

    def _is_out_of_patience(self) -> bool:
        patience, done = self._options.patience, self._epochs_done
        return bool(patience and done and done - 1 - self._now.history.best_epoch >= patience)

    def _is_told_to_stop(self) -> bool:
        if self._options.on_epoch is None:
            return False
        placement = self.job.placement
        model = self.job.network.parts.evaluating(placement.release(self._now.state.leaves))
        epoch = Epoch(self._epochs_done - 1, model, self._now.history, self._index)
        with placement.processes.agreement():
            answer = self._options.on_epoch(epoch)
        # Only a boolean counts: a callback may well return a plot or a count by accident.
        is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
        return any(placement.processes.share(b"stop" if is_boolean and answer else b""))

    def _divergence(self, what: str) -> FloatingPointError:
        epoch = self._epochs_done
        if epoch == 0:
            kept = "its starting weights"
        elif self._options.patience:
            kept = f"the weights of epoch {self._now.history.best_epoch}, the best"
        else:
            kept = f"the weights of epoch {epoch - 1}"
        return FloatingPointError(
            f"{what} stopped being finite in epoch {epoch}. The model holds {kept}. Lower the "
            "learning rate, or scale the data with standardized()."
        )
