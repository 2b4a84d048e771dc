"""Everything that a run settles before its first step."""

import dataclasses
from collections.abc import Hashable

import jax
import numpy as np
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._data.indices import spans
from jaxgrad._data.inputs import Inputs
from jaxgrad._data.rows import Rows
from jaxgrad._engine.example_loss import example_loss
from jaxgrad._engine.fingerprint import digest
from jaxgrad._engine.job import prepare_with_loss
from jaxgrad._training import preflight
from jaxgrad._training.batches import Batches, read_weights
from jaxgrad._training.identity import Identity, digest_key
from jaxgrad._training.optimizer import make_optimizer
from jaxgrad._training.optimizer_checks import check_optimizer
from jaxgrad._training.options import Options
from jaxgrad._training.rates import Rates
from jaxgrad._training.stepper import masters_of
from jaxgrad._training.units import choose_units
from jaxgrad._types import ArrayData, Json, Model


class Plan:
    """Making one checks the model, the data and the options, and changes nothing."""

    def __init__(
        self, model: Model, x: Inputs | Rows, y: ArrayData | None, options: Options
    ) -> None:
        self.options = options
        job = prepare_with_loss(
            model, x, y, options.loss, subset=options.subset, mesh=options.mesh, training=True
        )
        # A PyTorch module's stand-in serves both, so that they have the same leaves.
        self.validation = preflight.validation_job(job.model, options)
        with job.placement.processes.agreement() as agreement:
            network = job.network.holding(options.frozen_stats)
            self.job = job = dataclasses.replace(job, network=network)
            preflight.check_rows(job, self.validation, options.batch_size)
            preflight.warn_if_unscaled(job, options)
            self.units = choose_units(job, options)
            self.wrt = job.network.parameters(options.wrt)

            self.batches = Batches(len(job.rows), options.batch_size, options.shuffle, options.seed)
            per_epoch = self.batches.per_epoch
            self.epochs = options.epochs or -(-(options.steps or 0) // per_epoch)
            self.steps = self.epochs * per_epoch
            # The rate multiplies the updates, and an optimizer of the user's has its own.
            default_rate = 1e-3 if options.optimizer is None else 1.0
            rate = default_rate if options.learning_rate is None else options.learning_rate
            self.rates = Rates(rate, options.decay, self.steps)

            params = self.wrt.get(job.network.leaves)
            self.masters = masters_of(params)
            self.optimizer = make_optimizer(options.optimizer, params | self.masters)
            check_optimizer(self.optimizer, params | self.masters, self.steps, per_epoch)

            self.model_key = self._trace_model()
            self._loss_key = job.loss.key, digest(*job.loss.consts)
            self._plain_options = self._summarize()
            agreement.view = repr(self._plain_options)

    def weights(self) -> np.ndarray | None:
        """Read anew each time, so that the runs that wait their turn in `fit_many` hold none."""
        return read_weights(self.options.sample_weight, self.job.rows)

    def identity(self) -> Identity:
        options, optimizer = self.options, self.optimizer
        functions: dict[str, Hashable] = {}
        if not isinstance(options.loss, str):
            functions["loss"] = self._loss_key
        if options.optimizer is not None:
            functions["optimizer"] = optimizer.key, digest(*optimizer.start)
        if callable(options.learning_rate):
            parts = spans(self.steps, 2**16)
            rates = (self.rates.take(part.start, part.stop - part.start) for part in parts)
            functions["learning_rate"] = digest(*(each.astype(np.float32) for each in rates))
        validation = self.validation.rows if self.validation else None
        data = {"data": self.job.rows, "validation": validation}
        return Identity(self._plain_options, data, functions)

    def warn_if_redefined(self) -> None:
        """A run keeps the program that it began with, so `on_epoch` cannot anneal a global."""
        job = self.job
        assert job.rows.y_field is not None
        loss = example_loss(self.options.loss, job.output, job.rows.y_field, gradient=True)
        before = self.model_key, self._loss_key
        after = self._trace_model(), (loss.key, digest(*loss.consts))
        # As digests, because the keys of two traces with a callback are never equal.
        if before != after and digest_key(before) != digest_key(after):
            checks.warn(
                "What the model or the loss computes was changed during the run, which went on "
                "with what they computed at its start. Call fit once for each setting."
            )

    def _trace_model(self) -> Hashable:
        return self.job.network.training_key(self.job.rows.x_field, self.batches.size, self.wrt)

    def _summarize(self) -> dict[str, Json]:
        """The options that decide the result, apart from functions."""
        options, network = self.options, self.job.network
        rate = options.learning_rate
        weights = self.weights()
        summary = {
            "epochs": self.epochs,
            "batch_size": options.batch_size,
            "shuffle": bool(options.shuffle),
            "seed": options.seed,
            "loss": options.loss if isinstance(options.loss, str) else "a function",
            "optimizer": "Adam" if options.optimizer is None else "optax",
            "learning_rate": "a schedule" if callable(rate) else rate,
            "decay": options.decay,
            "patience": options.patience,
            "wrt": list(self.wrt.paths),
            "frozen_stats": list(network.param_set(network.held).paths),
            "sample_weight": None if weights is None else digest(weights),
        }
        if network.indices(nnx.RngKey):  # It decides dropout's masks.
            summary["jax_threefry_partitionable"] = jax.threefry_partitionable.value
        return summary
