"""One network's run: epochs, validation, early stopping and checkpoints."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx

from jaxgrad._data.rows import Inputs, Rows
from jaxgrad._engine.fingerprint import digest
from jaxgrad._engine.forward import loss_pass, mean_loss
from jaxgrad._engine.job import prepare_with_loss
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.residence import Residence
from jaxgrad._training import preflight
from jaxgrad._training.batches import Batches, read_weights
from jaxgrad._training.checkpoint import Checkpoint, Snapshot, digest_rows
from jaxgrad._training.driver import DivergedError, Driver
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.optimizer import Rates, make_optimizer
from jaxgrad._training.options import Options
from jaxgrad._training.staging import Stager
from jaxgrad._training.stepper import State, network_stepper
from jaxgrad._types import ArrayData, Leaves


class Run:
    """Making one checks everything and changes nothing. `train` then does the work."""

    def __init__(
        self,
        model: nnx.Module,
        x: Inputs | Rows,
        y: ArrayData | None,
        options: Options,
        index: int = 0,
    ) -> None:
        self._model, self._options, self._index = model, options, index
        self.job = job = prepare_with_loss(
            model, x, y, options.loss, subset=options.subset, mesh=options.mesh
        )
        self._validation = preflight.validation_job(model, options)
        with job.placement.processes.agreement() as agreement:
            preflight.check_rows(job, self._validation, options.batch_size)
            preflight.warn_if_unscaled(job, options)
            self._wrt = job.network.parameters(options.wrt)
            self._weights = read_weights(options.sample_weight, job.rows)
            self._batches = Batches(
                len(job.rows), options.batch_size, options.shuffle, options.seed
            )
            self._epochs = options.epochs or -(-(options.steps or 0) // self._batches.per_epoch)
            self.steps = self._epochs * self._batches.per_epoch
            default_rate = 1e-3 if options.optimizer is None else 1.0
            rate = default_rate if options.learning_rate is None else options.learning_rate
            self._rates = Rates(rate, options.decay, self.steps)
            params = self._wrt.get(job.network.leaves)
            self._optimizer = make_optimizer(options.optimizer, params)
            agreement.view = repr(self._plan())

        state = State(list(job.leaves), job.placement.replicate(self._optimizer.start))
        nothing = np.empty(0)
        self._now = Snapshot(
            state, History(nothing, nothing if self._validation else None, nothing)
        )
        self._checkpoint = None if options.checkpoint is None else self._open_checkpoint()
        if self._checkpoint:
            self._now = self._checkpoint.resume(self._now)

    def train(
        self, bar: Bar, cancelled: threading.Event, residence: Residence | None = None
    ) -> History:
        """Whatever is raised, the model is left with the last epoch that ended well."""
        leaves = None
        try:
            residence = residence or Residence()
            with contextlib.closing(self._driver(residence)) as driver:
                self._train(driver, residence, bar, cancelled)
            leaves = self._now.best
        finally:
            leaves = self.job.placement.release(leaves or self._now.state.leaves)
            self.job.network.write_to(self._model, leaves)
        return self._now.history

    def _driver(self, residence: Residence) -> Driver:
        job, batches = self.job, self._batches
        rows = residence.place(job.rows, job.placement)
        scale = preflight.loss_scale(job.network.traits, self._options)
        stager = Stager(job, rows, batches, self._rates, self._weights, scale)
        stepper = network_stepper(job, self._wrt, self._optimizer, batches.size)
        key = "fit", job.key, self._wrt, self._optimizer.key, batches.size
        return Driver(job, stepper, key, stager, batches)

    def _train(
        self, driver: Driver, residence: Residence, bar: Bar, cancelled: threading.Event
    ) -> None:
        bar.advance(self._epochs_done * self._batches.per_epoch)
        if self._is_stale():
            return
        validate, on_epoch = self._validator(residence), self._options.on_epoch
        advances = driver.advance(
            self._now.state,
            range(self._epochs_done, self._epochs),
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
                    raise _divergence("The validation loss", self._epochs_done)
                seconds = np.full(len(losses), (time.perf_counter() - started) / len(losses))
                self._record(state, losses, val_loss, seconds)
                if self._is_told_to_stop() or self._is_stale():
                    break
                started = time.perf_counter()
        except DivergedError:
            raise _divergence("The loss or a weight", self._epochs_done) from None

    @property
    def _epochs_done(self) -> int:
        return len(self._now.history.seconds)

    def _validator(self, residence: Residence) -> Callable[[Leaves], float] | None:
        job = self._validation
        if job is None:
            return None
        return functools.partial(
            mean_loss, loss_pass(job), residence.place(job.rows, job.placement)
        )

    def _record(
        self, state: State, losses: np.ndarray, val_loss: float | None, seconds: np.ndarray
    ) -> None:
        past, best = self._now.history, self._now.best
        history = History(
            np.append(past.train_loss, losses),
            None if past.val_loss is None else np.append(past.val_loss, np.float64(val_loss)),
            np.append(past.seconds, seconds),
        )
        if self._options.patience and history.best_epoch == len(past.seconds):
            best = state.leaves
        snapshot = Snapshot(state, history, best)
        if self._checkpoint:
            self._checkpoint.save(snapshot, before=self._now)
        self._now = snapshot  # One assignment, which Ctrl-C cannot split.

    def _is_stale(self) -> bool:
        history, patience = self._now.history, self._options.patience
        done = self._epochs_done
        return bool(patience and done and done - 1 - history.best_epoch >= patience)

    def _is_told_to_stop(self) -> bool:
        if self._options.on_epoch is None:
            return False
        placement = self.job.placement
        model = self.job.network.parts.evaluating(placement.release(self._now.state.leaves))
        with placement.processes.agreement():
            answer = self._options.on_epoch(
                Epoch(self._epochs_done - 1, model, self._now.history, self._index)
            )
        # Only a boolean counts: a callback may well return a plot or a count by accident.
        is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
        return any(placement.processes.share(b"stop" if is_boolean and answer else b""))

    def _plan(self) -> dict[str, Any]:
        """The options that decide the result, apart from functions."""
        options, weights = self._options, self._weights
        rate = options.learning_rate
        return {
            "epochs": self._epochs,
            "batch_size": options.batch_size,
            "shuffle": bool(options.shuffle),
            "seed": options.seed,
            "loss": options.loss if isinstance(options.loss, str) else "a function",
            "optimizer": "Adam" if options.optimizer is None else "optax",
            "learning_rate": "a schedule" if callable(rate) else rate,
            "decay": options.decay,
            "patience": options.patience,
            "wrt": list(self._wrt.paths),
            "sample_weight": None if weights is None else digest(weights),
        }

    def _open_checkpoint(self) -> Checkpoint:
        job, optimizer = self.job, self._optimizer
        identity = self._plan() | {
            "data": digest_rows(job.rows),
            "validation": self._validation and digest_rows(self._validation.rows),
        }
        rates = [
            self._rates.take(i, min(2**16, self.steps - i)) for i in range(0, self.steps, 2**16)
        ]
        traced = {
            "loss": (job.loss.key, digest(*job.loss.consts)),
            "optimizer": (optimizer.key, digest(*optimizer.start)),
            "learning_rate": digest(*(each.astype(np.float32) for each in rates)),
        }
        return Checkpoint(self._options.checkpoint, self._model, job, identity, traced)


def _divergence(what: str, epoch: int) -> FloatingPointError:
    kept = f"the weights of epoch {epoch - 1}" if epoch else "its starting weights"
    return FloatingPointError(
        f"{what} stopped being finite in epoch {epoch}. The model holds {kept}. Lower the "
        "learning rate, or scale the data with standardized()."
    )
