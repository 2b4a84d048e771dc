"""One network's run: epochs, validation, early stopping and checkpoints."""

import threading
import time
from typing import Any

import numpy as np
from flax import nnx

from jaxgrad._data.rows import Inputs, Rows
from jaxgrad._engine.fingerprint import digest
from jaxgrad._engine.forward import loss_pass
from jaxgrad._engine.job import prepare_with_loss
from jaxgrad._engine.progress import Bar
from jaxgrad._training import preflight
from jaxgrad._training.batches import Batches, read_weights
from jaxgrad._training.checkpoint import Checkpoint, Snapshot, digest_rows
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.optimizer import Rates, make_optimizer
from jaxgrad._training.options import Options
from jaxgrad._training.step import State, Stepper
from jaxgrad._types import ArrayData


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
            weights = read_weights(options.sample_weight, job.rows)
            self._batches = Batches(
                job.rows, options.batch_size, options.shuffle, options.seed, weights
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

    def train(self, bar: Bar, cancelled: threading.Event) -> History:
        """Whatever is raised, the model is left with the last epoch that ended well."""
        leaves = None
        try:
            self._train(bar, cancelled)
            leaves = self._now.best
        finally:
            leaves = self.job.placement.release(leaves or self._now.state.leaves)
            self.job.network.write_to(self._model, leaves)
        return self._now.history

    def _train(self, bar: Bar, cancelled: threading.Event) -> None:
        options, per_epoch = self._options, self._batches.per_epoch
        scale = preflight.loss_scale(self.job.network.traits, options)
        stepper = Stepper(
            self.job, self._wrt, self._optimizer, self._batches, self._rates, options.seed, scale
        )
        validate = self._validation and loss_pass(self._validation)
        one_by_one = bool(validate or options.on_epoch or self._checkpoint)
        bar.advance(len(self._now.history.seconds) * per_epoch)

        while (epoch := len(self._now.history.seconds)) < self._epochs and not self._is_stale():
            at_once = 1 if one_by_one else max(stepper.pace // per_epoch, 1)
            count = min(at_once, self._epochs - epoch)
            started = time.perf_counter()
            steps = range(epoch * per_epoch, (epoch + count) * per_epoch)
            result = stepper.run(self._now.state, steps, bar, cancelled)
            if result is None and count > 1:
                one_by_one = True  # Go through them again, to find the last good one.
                continue
            if result is None:
                raise _divergence("The loss or a weight", epoch)
            state, losses = result
            val_loss = None
            if validate:
                val_loss = validate.collect(validate.job.rows, state.leaves).mean(dtype=np.float64)
                if not np.isfinite(val_loss):
                    raise _divergence("The validation loss", epoch)
            seconds = np.full(count, (time.perf_counter() - started) / count)
            self._record(state, losses.reshape(count, per_epoch).mean(axis=1), val_loss, seconds)
            if self._is_told_to_stop(epoch):
                break

    def _record(self, state: State, losses: np.ndarray, val_loss: Any, seconds: np.ndarray) -> None:
        past, best = self._now.history, self._now.best
        history = History(
            np.append(past.train_loss, losses),
            None if past.val_loss is None else np.append(past.val_loss, val_loss),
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
        done = len(history.seconds)
        return bool(patience and done and done - 1 - history.best_epoch >= patience)

    def _is_told_to_stop(self, epoch: int) -> bool:
        if self._options.on_epoch is None:
            return False
        placement = self.job.placement
        model = self.job.network.parts.evaluating(placement.release(self._now.state.leaves))
        with placement.processes.agreement():
            answer = self._options.on_epoch(Epoch(epoch, model, self._now.history, self._index))
        # Only a boolean counts: a callback may well return a plot or a count by accident.
        is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
        return any(placement.processes.share(b"stop" if is_boolean and answer else b""))

    def _plan(self) -> dict[str, Any]:
        """The options that decide the result, apart from functions."""
        options, weights = self._options, self._batches.weights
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
