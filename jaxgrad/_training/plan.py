"""Everything that a run settles before its first step."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.settings import signature
from jaxgrad._base.types import ArrayData, Json, Model
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import Rows, require_same_order
from jaxgrad._door import prepare
from jaxgrad._engine.inputs import Inputs, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import digest
from jaxgrad._engine.losses import example_loss
from jaxgrad._engine.placement import place
from jaxgrad._engine.probe import warn_if_chunks_matter
from jaxgrad._losses.kinds import REGRESSION, kind_of
from jaxgrad._losses.targets import require_targets
from jaxgrad._torch.adoption import require_parts
from jaxgrad._training.batches import Batches, read_weights
from jaxgrad._training.identity import RunIdentity, digest_key
from jaxgrad._training.optimizer import (
    Optimizer,
    Rates,
    check_optimizer,
    default_optimizer,
    make_optimizer,
)
from jaxgrad._training.options import Options
from jaxgrad._training.shared import Shared
from jaxgrad._training.step import State, StepFunction, loss_gradient, make_step, masters_of
from jaxgrad._training.units import choose_units
from jaxgrad._training.validation import (
    ValidationData,
    Validator,
    hold_out,
    own_data,
    prepare_metric,
    rows_of,
)

# Checks of a run's data against each other and against the model.


def check_rows(job: Job, validation: Job | None, batch_size: int, shared: Shared) -> None:
    for what, each in (("train", job), ("validate", validation)):
        if each is not None:
            if len(each.rows) == 0:
                raise ValueError(f"There are no rows to {what} on.")
            shared.check(each.rows)
    columns = job.rows.columns, validation.rows.columns if validation else None
    if None not in columns and columns[0] != columns[1]:
        raise ValueError(f"x has the columns {columns[0]}, but validation has {columns[1]}.")
    if validation is not None:
        targets = job.rows.target_columns, validation.rows.target_columns
        require_same_order("y", targets[0], "validation y", targets[1])
        warn_if_chunks_matter(validation, None, "The validation loss will depend on that.")
    is_normalising = len(job.network.indices(nnx.BatchStat)) > len(job.network.held)
    if min(len(job.rows), batch_size) == 1 and is_normalising:
        raise ValueError(
            f"BatchNorm cannot train on one row at a time, but there are {len(job.rows)} rows and "
            f"batch_size is {batch_size}. Use more of both, or a model without BatchNorm."
        )


def warn_if_unscaled(job: Job, options: Options) -> None:
    """`standardized` takes integer targets for labels. Only the loss shows that they are not."""
    traits, targets = job.network.traits, job.rows.y_field
    if kind := kind_of(options.loss):
        is_regression = kind in REGRESSION
    else:  # Labels have no axis for the classes. A user who passed `outputs` knows best.
        is_like_output = targets is not None and targets.shape == job.output.shape
        is_regression = is_like_output and not traits.outputs_were_chosen
    is_unscaled = traits.is_standardized and traits.target_scale is None and not traits.loss_units
    if is_regression and is_unscaled and job.rows.y_is_integer:
        if np.abs(next(job.rows.channels(targets=True)).astype(np.float64)).max() > 10:
            checks.warn(
                "The targets are large integers, which standardized does not scale by default, "
                "so training will be slow to reach them. Pass outputs=True to standardized."
            )


# Everything that a run settles before its first step.


class Plan:
    """Making one checks the model, the data and the options, and changes nothing."""

    def __init__(
        self,
        model: Model,
        x: Inputs | Rows,
        y: ArrayData | None,
        options: Options,
        shared: Shared,
        index: int = 0,
    ) -> None:
        self.model, self.options, self.index = model, options, index
        rows, given = _divided(x, y, options, shared)
        # What can be checked without the model comes first, since reading a module takes a while.
        weights = read_weights(options.sample_weight, rows) if len(rows) else None
        if given:
            require_targets(rows_of(given))
        require_parts(model, "frozen_stats", options.frozen_stats)
        job = prepare(
            model,
            rows,
            None,
            options.loss,
            mesh=options.mesh,
            wrt=options.wrt,
            batch_size=options.batch_size,
        )
        # A PyTorch module's stand-in serves both, so that they have the same leaves.
        validation = given and prepare(
            job.model, given.x, None, options.loss, gradient=False, mesh=options.mesh
        )
        with job.placement.processes.agreement() as agreement:
            network = job.network.holding(options.frozen_stats)
            self.job = job = dataclasses.replace(job, network=network)
            check_rows(job, validation, options.batch_size, shared)
            warn_if_unscaled(job, options)
            self.units = choose_units(job, options)
            self.step_job = self.units.applied_to(job)
            """The job with the loss that the steps compute."""
            self.validator: Validator | None = None
            if given and validation:
                self.validator = self._validator(validation, given, shared)
            self.wrt = job.network.parameters(options.wrt)

            self.batches = Batches(len(job.rows), options.batch_size, options.shuffle, options.seed)
            per_epoch = self.batches.per_epoch
            self.epochs = options.epochs or -(-(options.steps or 0) // per_epoch)
            self.steps = self.epochs * per_epoch
            # The rate multiplies the updates, and an optimizer of the user's has its own.
            default_rate = 1e-3 if options.optimizer is None else 1.0
            rate = default_rate if options.learning_rate is None else options.learning_rate
            self.rates = Rates(rate, options.decay, self.steps)

            self.gradient = loss_gradient(self.step_job, self.wrt)
            self.optimizer = self._optimizer(shared)
            self.model_key = self._trace_model()
            self._loss_key = job.loss.key, digest(*job.loss.consts)
            self._plain_options = self._summarize(weights)
            agreement.view = repr(self._plain_options)

    def step(self) -> StepFunction:
        size = self.batches.size
        return make_step(self.step_job, self.wrt, size, self.gradient, self.optimizer.update)

    @property
    def step_key(self) -> Hashable:
        """All that the program of `step` depends on."""
        rules = self.gradient.key, self.optimizer.key
        return "fit", self.step_job.key, self.model_key, self.wrt, self.batches.size, rules

    def start(self) -> State:
        """Made only now, so that the runs that wait their turn hold no optimizer's state."""
        params = self.wrt.get(self.job.network.leaves)
        masters = masters_of(params)
        optimizer = self.optimizer.start_at(params | masters)
        return State(
            list(self.step_job.leaves), *self.job.placement.replicate((optimizer, masters))
        )

    def weights(self) -> np.ndarray | None:
        """Read anew each time, so that the runs that wait their turn in `fit_many` hold none."""
        return read_weights(self.options.sample_weight, self.job.rows)

    def identity(self) -> RunIdentity:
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
        metrics = self.validator.metrics if self.validator else {}
        for name, given in options.known_metrics.items():
            if not isinstance(given, str):
                score = metrics[name].score
                functions[f"metric {name!r}"] = score.key, digest(*score.consts)
        validation = self.validator.rows if self.validator else None
        data = {"data": self.job.rows, "validation": validation}
        return RunIdentity(self._plain_options, data, functions)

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

    def _validator(self, job: Job, given: ValidationData, shared: Shared) -> Validator:
        loss, metrics = self.options.loss, {}
        for name, each in self.options.known_metrics.items():
            metrics[name] = metric = prepare_metric(name, each, loss, job)
            if metric.target.constraint is not None:
                shared.check(job.rows.typed(job.rows.x_field, metric.target))
        return Validator(self.units.applied_to(job), given, metrics, self.units.to_raw)

    def _optimizer(self, shared: Shared) -> Optimizer:
        given, per_epoch = self.options.optimizer, self.batches.per_epoch
        params = self.wrt.get(self.job.network.leaves)
        params |= masters_of(params)

        def make() -> Optimizer:
            if given is None:
                return default_optimizer(params, self.job.placement)
            return make_optimizer(given, params)

        optimizer = shared.once(("optimizer", id(given), signature(params)), make, about=given)
        check = functools.partial(check_optimizer, optimizer, params, self.steps, per_epoch)
        shared.once(("checked", id(optimizer), self.steps, per_epoch), check)
        return optimizer

    def _trace_model(self) -> Hashable:
        return self.job.network.training_key(self.job.rows.x_field, self.batches.size, self.wrt)

    def _summarize(self, weights: np.ndarray | None) -> dict[str, Json]:
        """The options that decide the result, apart from functions."""
        options, network = self.options, self.job.network
        rate = options.learning_rate
        held_weights = self.validator.weights() if self.validator else None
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
            "validation weights": None if held_weights is None else digest(held_weights),
            "metrics": {
                name: each if isinstance(each, str) else "a function"
                for name, each in options.known_metrics.items()
            },
        }
        if network.indices(nnx.RngKey):  # It decides dropout's masks.
            summary["jax_threefry_partitionable"] = jax.threefry_partitionable.value
        return summary


def _divided(
    x: Inputs | Rows, y: ArrayData | None, options: Options, shared: Shared
) -> tuple[Rows, ValidationData | None]:
    """The rows to train on, and those to validate on."""
    validation = options.validation
    with place(options.mesh).processes.agreement():
        rows = as_rows(x, y, options.subset)
        if validation is None:
            return rows, None
        given = own_data(validation)
        if given is None:
            return hold_out(rows, validation, options.sample_weight)
        key = "validation", id(given.x), id(given.y)
        own = shared.once(key, lambda: rows_of(given), about=given)
        return rows, ValidationData(own, None, given.weights)
