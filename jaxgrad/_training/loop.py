"""One network's run: epochs, validation, early stopping and checkpoints."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable

import jax
import numpy as np
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import Inputs, Rows
from jaxgrad._engine.example_loss import example_loss
from jaxgrad._engine.fingerprint import digest
from jaxgrad._engine.forward import loss_pass, mean_loss
from jaxgrad._engine.job import prepare_with_loss
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.residence import Residence
from jaxgrad._models.seen_columns import columns_of, remember_columns
from jaxgrad._training import preflight
from jaxgrad._training.batches import Batches, read_weights
from jaxgrad._training.checkpoint import Checkpoint, Snapshot
from jaxgrad._training.driver import DivergedError, Driver
from jaxgrad._training.history import Epoch, History
from jaxgrad._training.identity import Identity, digest_key
from jaxgrad._training.optimizer import make_optimizer
from jaxgrad._training.optimizer_checks import check_optimizer
from jaxgrad._training.options import Options
from jaxgrad._training.rates import Rates
from jaxgrad._training.staging import Stager
from jaxgrad._training.stepper import State, masters_of, network_stepper
from jaxgrad._training.units import choose_units
from jaxgrad._types import ArrayData, Json, Leaves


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
            self._units = choose_units(job, options)
            self._wrt = job.network.parameters(options.wrt)

            self._batches = Batches(
                len(job.rows), options.batch_size, options.shuffle, options.seed
            )
            per_epoch = self._batches.per_epoch
            self._epochs = options.epochs or -(-(options.steps or 0) // per_epoch)
            self.steps = self._epochs * per_epoch
            # The rate multiplies the updates, and an optimizer of the user's has its own.
            default_rate = 1e-3 if options.optimizer is None else 1.0
            rate = default_rate if options.learning_rate is None else options.learning_rate
            self._rates = Rates(rate, options.decay, self.steps)

            params = self._wrt.get(job.network.leaves)
            masters = masters_of(params)
            self._optimizer = make_optimizer(options.optimizer, params | masters)
            check_optimizer(self._optimizer, params | masters, self.steps, per_epoch)
            self._model_key = self._trace_model()
            self._loss_arrays = digest(*job.loss.consts)
            self._plan = self._make_plan()
            agreement.view = repr(self._plan)

        nothing = np.empty(0)
        self._now = Snapshot(
            State(list(job.leaves), *job.placement.replicate((self._optimizer.start, masters))),
            History(nothing, nothing if self._validation else None, nothing),
        )
        self._checkpoint = None
        if options.checkpoint is not None:
            self._checkpoint = Checkpoint(options.checkpoint, model, job, self._identity())

    def train(
        self, bar: Bar, cancelled: threading.Event, residence: Residence | None = None
    ) -> History:
        """Whatever is raised, the model is left with an epoch that ended well."""
        residence = residence or Residence()
        with contextlib.ExitStack() as stack:
            if self._checkpoint:
                self._now = stack.enter_context(self._checkpoint.opened(self._now))
            stack.callback(self._hand_back)
            driver = stack.enter_context(contextlib.closing(self._driver(residence)))
            self._train(driver, residence, bar, cancelled)
        if self._options.on_epoch is not None:
            self._warn_if_redefined()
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
        self.job.network.write_to(self._model, self.job.placement.release(self._kept))
        columns = columns_of(self.job.rows)
        if any(columns):  # An array has no names, and leaves the known ones as they are.
            remember_columns(self._model, columns)

    def _driver(self, residence: Residence) -> Driver:
        job, batches = self._units.applied_to(self.job), self._batches
        rows = residence.place(job.rows, job.placement)
        # Read anew, so that the runs that wait their turn in `fit_many` hold no weights.
        weights = read_weights(self._options.sample_weight, job.rows)
        stager = Stager(job, rows, batches, self._rates, weights, self._units)
        stepper = network_stepper(job, self._wrt, self._optimizer, batches.size)
        key = "fit", job.key, self._model_key, self._wrt, self._optimizer.key, batches.size
        return Driver(job, stepper, key, stager, batches)

    def _validator(self, residence: Residence) -> Callable[[Leaves], float] | None:
        if self._validation is None:
            return None
        job = self._units.applied_to(self._validation)
        losses, rows = loss_pass(job), residence.place(job.rows, job.placement)
        return lambda leaves: mean_loss(losses, rows, leaves) * self._units.to_raw

    def _train(
        self, driver: Driver, residence: Residence, bar: Bar, cancelled: threading.Event
    ) -> None:
        bar.advance(self._epochs_done * self._batches.per_epoch)
        if self._is_out_of_patience():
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
                    raise self._divergence("The validation loss")
                seconds = np.full(len(losses), (time.perf_counter() - started) / len(losses))
                self._record(state, losses, val_loss, seconds)
                if self._is_told_to_stop() or self._is_out_of_patience():
                    break
                started = time.perf_counter()
        except DivergedError:
            raise self._divergence("The loss or a weight") from None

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

    def _trace_model(self) -> Hashable:
        job = self.job
        return job.network.training_key(job.rows.x_field, self._batches.size, self._wrt)

    def _warn_if_redefined(self) -> None:
        """A run keeps the program that it began with, so `on_epoch` cannot anneal a global."""
        job = self.job
        assert job.rows.y_field is not None
        loss = example_loss(self._options.loss, job.output, job.rows.y_field, gradient=True)
        before = self._model_key, job.loss.key, self._loss_arrays
        after = self._trace_model(), loss.key, digest(*loss.consts)
        # As digests, because the keys of two traces with a callback are never equal.
        if before != after and digest_key(before) != digest_key(after):
            checks.warn(
                "What the model or the loss computes was changed during the run, which went on "
                "with what they computed at its start. Call fit once for each setting."
            )

    def _make_plan(self) -> dict[str, Json]:
        """The options that decide the result, apart from functions."""
        options, network = self._options, self.job.network
        rate = options.learning_rate
        weights = read_weights(options.sample_weight, self.job.rows)
        plan = {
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
        if network.indices(nnx.RngKey):  # It decides dropout's masks.
            plan["jax_threefry_partitionable"] = jax.threefry_partitionable.value
        return plan

    def _identity(self) -> Identity:
        job, options, optimizer = self.job, self._options, self._optimizer
        functions: dict[str, Hashable] = {}
        if callable(options.loss):
            functions["loss"] = job.loss.key, self._loss_arrays
        if options.optimizer is not None:
            functions["optimizer"] = optimizer.key, digest(*optimizer.start)
        if callable(options.learning_rate):
            parts = spans(self.steps, 2**16)
            rates = (self._rates.take(part.start, part.stop - part.start) for part in parts)
            functions["learning_rate"] = digest(*(each.astype(np.float32) for each in rates))
        validation = self._validation.rows if self._validation else None
        return Identity(self._plan, {"data": job.rows, "validation": validation}, functions)
