"""Everything that a run settles before its first step.

A `Plan` is made for each network, and nothing is trained until all of a call's have been. It
chooses the two parts of a step, `gradient` and `optimizer`, and keys the step's program by theirs.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import jax
import numpy as np
from flax import nnx

from jaxgrad._base import checks, waiting
from jaxgrad._base.settings import signature
from jaxgrad._base.types import Json, Model, Params
from jaxgrad._data.datasets import runs_users_code
from jaxgrad._data.questions import warn_if_codes_differ
from jaxgrad._data.rows import Rows
from jaxgrad._data.torch_data import is_loader
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import digest
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.watch import Watch
from jaxgrad._losses.kinds import needs_targets
from jaxgrad._losses.targets import require_targets
from jaxgrad._models.origins import stand_ins
from jaxgrad._models.questions import after_training
from jaxgrad._torch.adoption import require_model, require_parts
from jaxgrad._torch.errors import require_graphs
from jaxgrad._torch.signatures import signature_of
from jaxgrad._training import jobs, one_length, privacy, privacy_checks
from jaxgrad._training.accounting import Guarantee
from jaxgrad._training.batches import (
    MOST_LISTED_WINDOWS,
    Batches,
    ComputedBatches,
    EvenBatches,
    read_weights,
)
from jaxgrad._training.history import Monitor
from jaxgrad._training.loader_batches import LoaderBatches
from jaxgrad._training.loader_validation import LoaderValidator
from jaxgrad._training.metrics import monitor_of, prepare_metric
from jaxgrad._training.optimizer import (
    Optimizer,
    check_optimizer,
    default_optimizer,
    make_optimizer,
)
from jaxgrad._training.options import Options
from jaxgrad._training.rates import Rates
from jaxgrad._training.shapes import LeafMap, form_of
from jaxgrad._training.shared import Shared
from jaxgrad._training.step import (
    GradientFunction,
    State,
    StepFunction,
    loss_gradient,
    make_step,
    masters_of,
    on_own_rows,
)
from jaxgrad._training.topping_up import can_be_masked, has_norms
from jaxgrad._training.units import choose_units
from jaxgrad._training.validation import ValidationData, Validator
from jaxgrad._windows.rows import WindowRows

if TYPE_CHECKING:
    from jaxgrad._training.loan import Loan, ScheduledRates


class Plan:
    """Making one checks the model, the data and the options, and changes nothing."""

    rates: "Rates | ScheduledRates"
    rate_watch: Watch
    watch: Watch

    def __init__(
        self,
        model: Model,
        x: Inputs | Rows,
        y: Targets,
        options: Options,
        shared: Shared,
        index: int = 0,
        *,
        earlier: "Plan | None" = None,
    ) -> None:
        if options.privacy and is_loader(x):
            options = dataclasses.replace(options, batch_size=privacy_checks.batch_size_of(x))
        self.model, self.options, self.index = model, options, index
        self.monitor = monitor_of(options.monitor, options.known_metrics)
        self.owner: object = earlier.owner if earlier else None
        """If set, the step's program serves no plan with another."""
        self.loan = _loan(model, options, self.monitor) if options.has_torch_optimizer else None
        self.loader: LoaderBatches | None = earlier.loader if earlier else None
        if is_loader(x) and not options.privacy:
            require_model(model)
            self.loader = LoaderBatches(x, y, signature_of(model, options.loss), options)
            x, y = self.loader.rows, None
        batch_size = self.loader.size if self.loader else options.batch_size
        self.validation_batches = self.loader.validation if self.loader else None
        held = self.validation_batches.rows if self.validation_batches else None
        every, rows, given = jobs.divided(model, x, y, options, shared, held)

        # What can be checked without the model comes first, since reading a module takes a while.
        weights = read_weights(options.sample_weight, rows) if len(rows) else None
        if given and needs_targets(options.loss):
            require_targets(as_rows(given.x))
        if options.privacy:
            privacy_checks.check_rows(rows)
        require_parts(model, "frozen_stats", options.frozen_stats)

        job = jobs.job_of(model, rows, options, batch_size=batch_size)
        validation = self._validation_job(job, as_rows(given.x)) if given else None
        with job.placement.processes.agreement() as agreement:
            self._settle_jobs(job, validation, given, batch_size, shared)
            self._settle_batches()
            optimizers = earlier._optimizers_now() if earlier else shared
            self._settle_step(optimizers, earlier)
            self.plain_options = self._summarize(weights)
            # Processes that were given other options would take other steps, or hang.
            agreement.view = repr(self.plain_options)
        if self.loader:  # What its last batch is refused for, it is refused for before any step.
            self.loader.isolates_single_rows = has_norms(self.job)
            if self.loader.last_size == 1 and self.loader.isolates_single_rows:
                jobs.require_one_row_to_work(self.job)
        if self.guarantee:  # Only now are all processes known to be waiting for its secret.
            self._make_private(self.guarantee)
        if options.on_epoch is not None:
            self._every, self._shared, self._optimizers = every, shared, optimizers
            self._start_watching(earlier)

    # The stages of planning, in their order.

    def _validation_job(self, job: Job, rows: Rows) -> Job:
        """A PyTorch module's stand-in serves both jobs if it can, so that they share its leaves."""
        model = self.model if self._reads_again(job, rows) else job.model
        rows = rows.for_model(after_training(self.model, job.question))
        if job.rows.item_codes:  # They are no part of its question.
            warn_if_codes_differ([*job.rows.item_codes, *rows.item_codes, rows.question.categories])
        return jobs.job_of(model, rows, self.options)

    def _reads_again(self, job: Job, validation: Rows) -> bool:
        """A loader that pads has a first batch of any length, and a stand-in takes one shape."""
        may_pad = self.validation_batches or self.is_collated
        return bool(may_pad) and validation.x_given.shape != job.rows.x_given.shape

    def _settle_jobs(
        self,
        job: Job,
        validation: Job | None,
        given: ValidationData | None,
        batch_size: int,
        shared: Shared,
    ) -> None:
        options = self.options
        network = job.network.with_frozen_stats(options.frozen_stats)
        network.warn_if_modes_are_undone(job.model, training=True)
        job = dataclasses.replace(job, network=network)
        jobs.check_rows(job, validation, shared)
        if self.loader is None:
            jobs.require_several_rows(job, batch_size)
        self.job = job = one_length.for_training(job, options)
        jobs.check_loss(job, options, given)
        jobs.warn_if_unscaled(job, options)
        self.units = choose_units(job, options)
        self.step_job = self.units.applied_to(job)
        """The job with the loss that the steps compute."""
        self.validator: Validator | None = None
        if given and validation:
            make_validator = functools.partial(self._validator, shared=shared)
            validation = one_length.for_validation(validation, make_validator)
            kind: Callable[..., Validator] = Validator
            if self.validation_batches:
                kind = functools.partial(
                    LoaderValidator, self.validation_batches, self._validator_for
                )
            self.validator = make_validator(validation, given, kind=kind)
        self.wrt = self._trained(job, batch_size)

    def _settle_batches(self) -> None:
        job, options = self.job, self.options
        is_vast = isinstance(job.rows, WindowRows) and len(job.rows) > MOST_LISTED_WINDOWS
        kind = ComputedBatches if is_vast else EvenBatches
        self.batches: Batches = self.loader or kind(
            len(job.rows), options.batch_size, options.shuffle, options.seed
        )
        self.size = self.batches.size
        """The rows that the program of `step` takes."""
        self.tops_up = not job.loss.mixes_rows and (not self.loader or can_be_masked(job))
        """Whether a smaller batch may be filled up to `size` with rows of weight 0."""
        self._variants: dict[Hashable, Plan] = {}
        self._map: LeafMap | None = None
        """In a variant whose model was read again."""
        if options.epochs is None:
            assert options.steps is not None
            self.epochs = -(-options.steps // self.batches.per_epoch)
        else:
            self.epochs = options.epochs
        self.steps = self.epochs * self.batches.per_epoch

    def _settle_step(self, optimizers: Shared, earlier: "Plan | None") -> None:
        """Its two parts. Everything else knows them through `step` and `step_key`."""
        job, options = self.job, self.options
        self.guarantee: Guarantee | None = None
        """With privacy, that of all the steps."""
        self.gradient = self._gradient()
        self.optimizer = self._optimizer(optimizers)
        if self.loan:
            self.rates, self.rate_watch = self.loan.rates, Watch()
        elif earlier is None or not callable(options.learning_rate):
            self.read_rates(first=0)
        else:
            self.rates, self.rate_watch = earlier.rates, earlier.rate_watch
        self.model_key = job.network.training_key(job.rows.x_field, self.size, self.wrt)
        self.loss_key = job.loss.full_key
        if options.privacy:
            self._check_privacy()
            per_epoch = self.batches.per_epoch
            self.guarantee = privacy.guarantee_of(options.privacy, per_epoch, self.steps)

    def _start_watching(self, earlier: "Plan | None") -> None:
        network = self.job.network
        self._optimizer_watch = Watch(self.options.optax_optimizer)
        self.readings = self._readings()
        """What `on_epoch` can change, by the name that a warning has for it."""
        arrays = zip(network.parts.names, network.leaves, strict=True)
        self.given_arrays = {n: a.copy() if isinstance(a, np.ndarray) else a for n, a in arrays}
        """Those of the user's model, safe from edits in place."""
        self.watch = earlier.watch if earlier else Watch()
        self.watch_again()

    # What a run asks of its plan.

    def again(self) -> "Plan":
        """The plan for what the user's objects compute now. It keeps a schedule's rates."""
        options = self.options.again()
        return Plan(self.model, self._every, None, options, self._shared, self.index, earlier=self)

    def read_rates(self, first: int) -> None:
        options = self.options
        # The rate multiplies the updates, and an optimizer of the user's has its own.
        default_rate = 1e-3 if options.optimizer is None else 1.0
        rate = default_rate if options.learning_rate is None else options.learning_rate
        self.rates = Rates(rate, options.decay, self.steps, first, options.weight_decay)
        if options.on_epoch is not None:
            self.rate_watch = Watch(rate)

    def learning_rate_at(self, step: int) -> float | None:
        """An optax optimizer keeps its own to itself."""
        return None if self.options.optax_optimizer else float(self.rates.take(step, 1).flat[0])

    def watch_again(self) -> None:
        if not self.watch.is_blind:  # It would walk as far again, only to give up.
            origins = [each.origin for each in stand_ins(self.job.model)]
            self.watch = Watch(self.model, origins, *self.options.changeable)

    def may_be_outdated(self) -> bool:
        # The weights of many networks are often one long array, so each looks only at its own part.
        weights = _weight_digests(self.weights(), self.validator)
        is_weighted_anew = not weights.items() <= self.readings.items()
        return self.watch.has_changed() or is_weighted_anew or self.is_optimizer_edited

    @property
    def is_optimizer_edited(self) -> bool:
        return self.loan is not None and self.loan.is_edited

    @property
    def waits_for_epochs(self) -> bool:
        """Whether no step may be staged until the epochs before it have been recorded."""
        return bool(self.options.on_epoch or (self.loan and self.loan.waits_for_epochs))

    def step(self) -> StepFunction:
        return make_step(self.step_job, self.wrt, self.size, self.gradient, self.optimizer.update)

    def variant(self, size: int, rows: Rows | None = None) -> "Plan":
        """The plan for steps that take `size` rows like these. It serves only to compile them.

        A PyTorch module is read again for new shapes, which must be in the caller's own thread.
        """
        rows = self.job.rows if rows is None else rows
        form = form_of(rows)
        is_like_own = form == form_of(self.job.rows)
        if size == self.size and is_like_own:
            return self
        if (size, form) not in self._variants:
            variant = copy.copy(self)
            variant.size, variant._variants = size, {}
            # What a forward does with a single row is checked only for a run that has one.
            if not is_like_own or size == 1:
                variant._take_up(rows)
            job = variant.job
            if size == 1:
                jobs.require_one_row_to_work(job)
            variant.model_key = job.network.training_key(job.rows.x_field, size, variant.wrt)
            self._variants[size, form] = variant
        return self._variants[size, form]

    def adapted(self, state: State) -> State:
        """The run's state as this variant's program takes it."""
        return state._replace(leaves=self._map.there(state.leaves)) if self._map else state

    def restored(self, after: State, before: State) -> State:
        """The inverse of `adapted`, for the state `after` this variant's steps."""
        if self._map is None:
            return after
        return after._replace(leaves=self._map.back(after.leaves, before.leaves))

    @property
    def step_key(self) -> Hashable:
        """All that the program of `step` depends on."""
        rules = self.gradient.key, self.optimizer.key
        return "fit", self.step_job.key, self.model_key, self.wrt, self.size, rules

    @property
    def program_key(self) -> Hashable:
        return self.step_key if self.owner is None else (self.owner, self.step_key)

    @property
    def is_collated(self) -> bool:
        """Whether a loader is itself run. The job's rows are then only its first batch."""
        return self.loader is not None and self.loader.is_collated

    @property
    def reads_items(self) -> bool:
        """Whether the user's code makes the rows, and so may fail in any epoch."""
        return self.is_collated or any(runs_users_code(each.table) for each in self.job.rows.tables)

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

    def _check_privacy(self) -> None:
        validation = self.validator.rows if self.validator else None
        if self.options.patience:
            privacy_checks.check_validation(self.job.rows, validation, "patience")
        if self.loan and self.loan.waits_for_epochs:
            privacy_checks.check_validation(self.job.rows, validation, "ReduceLROnPlateau")
        privacy_checks.check_optimizer(self.optimizer, self._params_to_update())
        privacy_checks.check_job(self.job)

    def _make_private(self, guarantee: Guarantee) -> None:
        secret = privacy.new_secret(self.job.placement.processes)
        batches = privacy.PoissonBatches(len(self.job.rows), self.options.batch_size, secret)
        self.job = self.step_job = privacy.with_argument(self.job, guarantee, batches)
        self.batches, self.size, self.gradient = batches, batches.size, self._gradient()

    def _trained(self, job: Job, size: int) -> ParamSet:
        wrt = job.network.parameters(self.options.wrt)
        if self.loan is None:
            return wrt
        return self.loan.trained(job, wrt, size, is_named=self.options.wrt is not None)

    def _params_to_update(self) -> Params:
        """As the optimizer sees them."""
        params = self.wrt.get(self.job.network.leaves)
        return params | masters_of(params)

    def _gradient(self) -> GradientFunction:
        if self.guarantee:
            return privacy.private_gradient(self.step_job, self.wrt, self.options.batch_size)
        gradient = loss_gradient(self.step_job, self.wrt)
        return on_own_rows(gradient, is_topped_up=self.tops_up) if self.loader else gradient

    def _take_up(self, rows: Rows) -> None:
        """Makes a copy of a plan the variant for these rows."""
        options, usual = self.options, self.job.network
        job = jobs.job_of(self.model, rows, options, batch_size=self.size)
        network = job.network.with_frozen_stats(options.frozen_stats)
        wrt = self._trained(job, self.size)
        if unlike := {*wrt.paths} ^ {*self.wrt.paths}:
            raise ValueError(
                f"The model uses {checks.listing(sorted(unlike))} for only one of the shapes "
                f"{self.job.rows.x_given.shape} and {rows.x_given.shape}. Pad all rows to one."
            )
        if self.loader and self.tops_up and self.size > 1 and not can_be_masked(job):
            raise ValueError(
                f"The model keeps a batch's rows apart at the shape {self.job.rows.x_given.shape}, "
                f"but may mix them at {rows.x_given.shape}. Pad all rows to one."
            )
        self._map = LeafMap(usual, job)
        # Each variant would otherwise keep a copy of all the weights.
        network.leaves = self._map.there(usual.leaves)
        network.parts = network.parts.holding(network.leaves)
        self.job = dataclasses.replace(
            job, model=self.job.model, network=network, argument=self.job.argument
        )
        self.step_job, self.wrt = self.units.applied_to(self.job), wrt
        self.gradient = self._gradient()

    def _optimizers_now(self) -> Shared:
        """An optimizer is slow to trace, and is seldom what has changed."""
        return Shared() if self._optimizer_watch.has_changed() else self._optimizers

    def _readings(self) -> dict[str, Hashable]:
        job, options, validator = self.job, self.plain_options, self.validator
        scores = validator.functions.values() if validator else []
        subsets = [each.rows.subset for each in (job, validator) if each]
        return {
            "subset": digest(*(each for each in subsets if each is not None)),
            "set of metrics": tuple(options["metrics"]),
            "model": (self.model_key, job.trace_key),
            "loss": self.loss_key,
            "optimizer": self.optimizer.key,
            "learning_rate": options["learning_rate"],
            "metrics": tuple(each.full_key for each in scores),
            "wrt": self.wrt.paths,
            "frozen_stats": job.network.held,
        } | {name: options[name] for name in jobs.WEIGHTS}

    def _validator_for(self, rows: Rows) -> Validator:
        """For a loader's rows of another form than its first batch."""
        validator = self._validator(
            self._validation_job(self.job, rows), ValidationData(rows), Shared()
        )
        waiting.settle()
        return validator

    def _validator(
        self,
        job: Job,
        given: ValidationData,
        shared: Shared,
        kind: Callable[..., Validator] = Validator,
    ) -> Validator:
        metrics = {}
        for name, each in self.options.known_metrics.items():
            metrics[name] = metric = prepare_metric(
                name, each, job, self.options.wrt, is_weighted=given.weights is not None
            )
            if metric.target.constraint is not None:
                shared.check(job.rows.typed(job.rows.x_field, metric.target))
        size = self.loader.size if self.loader else self.options.batch_size
        is_other = self._reads_again(self.job, job.rows)
        own_leaves = LeafMap(self.job.network, job).there if is_other else list
        return kind(self.units.applied_to(job), given, metrics, self.units.to_raw, size, own_leaves)

    def _optimizer(self, shared: Shared) -> Optimizer:
        given, per_epoch = self.options.optimizer, self.batches.per_epoch
        params = self._params_to_update()
        if self.loan:
            return self.loan.optimizer(params, per_epoch)
        decays = self.options.weight_decay is not None

        def make() -> Optimizer:
            if given is None:
                return default_optimizer(params, self.job.placement, decays=decays)
            return make_optimizer(given, params)

        # Networks that are given one optimizer trace it once, and check it once for each length.
        key = "optimizer", id(given), signature(params), decays
        optimizer = shared.once(key, make, about=given)
        check = functools.partial(check_optimizer, optimizer, params, self.steps, per_epoch)
        shared.once(("checked", id(optimizer), self.steps, per_epoch), check)
        return optimizer

    def _summarize(self, weights: np.ndarray | None) -> dict[str, Json]:
        """The options that decide the result, apart from functions."""
        options, network = self.options, self.job.network
        rate = options.learning_rate
        summary = {
            "epochs": self.epochs,
            "batch_size": options.batch_size,
            "shuffle": bool(options.shuffle),
            "seed": options.seed,
            "loss": options.loss if isinstance(options.loss, str) else "a function",
            "optimizer": "Adam" if options.optimizer is None else "optax",
            "learning_rate": "a schedule" if callable(rate) else rate,
            "decay": options.decay,
            "monitor": self.monitor and list(self.monitor),
            "patience": options.patience,
            "wrt": list(self.wrt.paths),
            "frozen_stats": list(network.param_set(network.held).paths),
            **_weight_digests(weights, self.validator),
            "metrics": {
                name: each if isinstance(each, str) else "a function"
                for name, each in options.known_metrics.items()
            },
        }
        if self.loader:
            summary |= self.loader.summary()
        # Another name for the optimizer makes a release that lacks these options refuse the file.
        if options.weight_decay is not None:
            summary |= {"optimizer": "AdamW", "weight_decay": options.weight_decay}
        if self.loan:
            summary |= self.loan.summary
        if network.indices(nnx.RngKey):  # It decides dropout's masks.
            summary["jax_threefry_partitionable"] = jax.threefry_partitionable.value
        if self.guarantee:
            # Every release compares "shuffle", so no call without privacy goes on with this run.
            private = {name: getattr(self.guarantee, name) for name in ("clip", "noise", "delta")}
            return {"privacy": private} | summary | {"shuffle": "Poisson, for privacy"}
        return summary


def _loan(model: Model, options: Options, monitor: Monitor | None) -> "Loan":
    require_graphs()
    from jaxgrad._training.loan import Loan  # It imports torch.

    return Loan(model, options, monitor)


def _weight_digests(weights: np.ndarray | None, validator: Validator | None) -> dict[str, Json]:
    both = zip(jobs.WEIGHTS, (weights, validator.weights() if validator else None), strict=True)
    return {name: None if each is None else digest(each) for name, each in both}
