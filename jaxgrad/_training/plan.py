"""Everything that a run settles before its first step.

A `Plan` is made for each network, and nothing is trained until all of a call's have been. It
chooses the two parts of a step, `gradient` and `optimizer`, and keys the step's program by theirs.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.settings import signature
from jaxgrad._base.types import Json, Leaves, Model
from jaxgrad._data.datasets import runs_users_code
from jaxgrad._data.lengths import at_same_lengths
from jaxgrad._data.loaders import is_loader
from jaxgrad._data.rows import Rows, require_same_order
from jaxgrad._door import prepare
from jaxgrad._engine.feed import check_every_row
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import digest
from jaxgrad._engine.losses import MIXES_ROWS, ExampleLoss
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.placement import place
from jaxgrad._engine.probe import warn_if_chunks_matter
from jaxgrad._engine.watch import Watch
from jaxgrad._losses.kinds import LINEAR, NAMED, REGRESSION, LossFunction, kind_of
from jaxgrad._losses.targets import require_targets
from jaxgrad._models.origins import stand_ins
from jaxgrad._torch.adoption import require_model, require_parts
from jaxgrad._torch.errors import require_graphs
from jaxgrad._torch.losses import warn_if_meant_for_a_batch
from jaxgrad._torch.signatures import signature_of
from jaxgrad._training import padded, privacy
from jaxgrad._training.accounting import Guarantee
from jaxgrad._training.batches import Batches, EvenBatches, read_weights
from jaxgrad._training.history import Monitor
from jaxgrad._training.loaded import LoaderBatches, can_be_masked, has_norms
from jaxgrad._training.metrics import monitor_of, prepare_metric
from jaxgrad._training.optimizer import (
    Optimizer,
    Rates,
    check_optimizer,
    default_optimizer,
    make_optimizer,
)
from jaxgrad._training.options import Options
from jaxgrad._training.shapes import LeafMap, form_of
from jaxgrad._training.step import (
    GradientFunction,
    State,
    StepFunction,
    loss_gradient,
    make_step,
    masters_of,
    on_own_rows,
)
from jaxgrad._training.validation import (
    ValidationData,
    Validator,
    hold_out,
    own_data,
    rows_of,
)

if TYPE_CHECKING:
    from jaxgrad._training.loan import Loan, ScheduledRates

T = TypeVar("T")

_WEIGHTS = "sample_weight", "validation weights"
_EXTREME_SCALE = 1e15
"""Beyond this, either way, the square of an error is near the end of float32's range."""
_SAFE_GRADIENTS = 1e-5, 1e15
"""Between these sizes, neither Adam's epsilon nor overflow matters."""


class Shared:
    """What the networks of one call have in common, so that it is worked out for the first alone.

    It serves the planning of that call, during which the user's objects cannot change. A plan that
    is made again takes only the checks of the data from it.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[object, object]] = {}

    def once(self, key: Hashable, make: Callable[[], T], *, about: object = None) -> T:
        """`make()`, or its result for an equal key. `about` keeps the ids in `key` from reuse."""
        if key not in self._known:
            self._known[key] = make(), about
        return cast(T, self._known[key][0])

    def check(self, rows: Rows) -> None:
        """Raises for the first bad row, among those that no other network has had checked."""
        key = data_key(rows)
        if ("whole", key) in self._known:
            return
        if rows.subset is None:
            self.once(("whole", key), lambda: check_every_row(rows), about=rows)
            return
        is_checked = self.once(("parts", key), lambda: np.zeros(rows.total, bool), about=rows)
        fresh = rows.subset[~is_checked[rows.subset]]
        if len(fresh):
            check_every_row(rows.at(fresh))
            is_checked[fresh] = True


def data_key(rows: Rows) -> Hashable:
    """Equal for live rows that read the same data in the same form, whatever their subsets."""
    tables = tuple((id(table.values), field) for table, field in rows.tables)
    return tables, id(rows.source), rows.x_field, rows.y_field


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
            options = dataclasses.replace(options, batch_size=privacy.batch_size_of(x))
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
        every, rows, given = _divided(model, x, y, options, shared)
        # What can be checked without the model comes first, since reading a module takes a while.
        weights = read_weights(options.sample_weight, rows) if len(rows) else None
        if given and options.loss != "model":
            require_targets(as_rows(given.x))
        if options.privacy:
            privacy.check_rows(rows)
        require_parts(model, "frozen_stats", options.frozen_stats)
        job = prepare(
            model,
            rows,
            None,
            options.loss,
            mesh=options.mesh,
            wrt=options.wrt,
            batch_size=batch_size,
            **_other_readers(options),
        )
        # A PyTorch module's stand-in serves both, so that they have the same leaves.
        validation, is_read_again = None, False
        if given:
            # A loader that pads has a first batch of any length.
            is_collated = self.loader is not None and self.loader.is_collated
            is_read_again = is_collated and as_rows(given.x).x_given.shape != rows.x_given.shape
            validation = prepare(
                model if is_read_again else job.model,
                given.x,
                None,
                options.loss,
                gradient=False,
                mesh=options.mesh,
                validates=True,
                **_other_readers(options),
            )
        with job.placement.processes.agreement() as agreement:
            network = job.network.holding(options.frozen_stats)
            network.warn_if_modes_are_undone(job.model, training=True)
            job = dataclasses.replace(job, network=network)
            _check_rows(job, validation, shared)
            if self.loader is None:
                _require_several_rows(job, batch_size)
            self.job = job = padded.for_training(job, options)
            _check_loss(job, options, given)
            _warn_if_unscaled(job, options)
            self.units = _choose_units(job, options)
            self.step_job = self.units.applied_to(job)
            """The job with the loss that the steps compute."""
            self.validator: Validator | None = None
            if given and validation:
                validation = padded.for_validation(
                    validation, functools.partial(self._validator, shared=shared)
                )
                self.validator = self._validator(validation, given, shared)
                if is_read_again:
                    self.validator.own_leaves = LeafMap(network, validation).there
            self.wrt = self._trained(job, batch_size)

            self.batches: Batches = self.loader or EvenBatches(
                len(job.rows), options.batch_size, options.shuffle, options.seed
            )
            self.size = self.batches.size
            """The rows that the program of `step` takes."""
            self.tops_up = not job.loss.mixes_rows and (not self.loader or can_be_masked(job))
            """Whether a smaller batch may be filled up to `size` with rows of weight 0."""
            self._variants: dict[Hashable, Plan] = {}
            self._map: LeafMap | None = None
            """In a variant whose model was read again."""
            per_epoch = self.batches.per_epoch
            if options.epochs is None:
                assert options.steps is not None
                self.epochs = -(-options.steps // per_epoch)
            else:
                self.epochs = options.epochs
            self.steps = self.epochs * per_epoch
            self.guarantee: Guarantee | None = None
            """With privacy, that of all the steps."""

            # The two parts of a step. Everything else knows them through `step` and `step_key`.
            self.gradient = self._gradient()
            optimizers = earlier._optimizers_now() if earlier else shared
            self.optimizer = self._optimizer(optimizers)
            if self.loan:
                self.rates, self.rate_watch = self.loan.rates, Watch()
            elif earlier is None or not callable(options.learning_rate):
                self.read_rates(first=0)
            else:
                self.rates, self.rate_watch = earlier.rates, earlier.rate_watch
            self.model_key = network.training_key(job.rows.x_field, self.size, self.wrt)
            self.loss_key = job.loss.key, digest(*job.loss.consts)
            if options.privacy:
                self._check_privacy()
                self.guarantee = privacy.guarantee_of(options.privacy, per_epoch, self.steps)
            self.plain_options = self._summarize(weights)
            # Processes that were given other options would take other steps, or hang.
            agreement.view = repr(self.plain_options)
        if self.loader:  # What its last batch is refused for, it is refused for before any step.
            self.loader.isolates_single_rows = has_norms(job)
            if self.loader.last_size == 1 and self.loader.isolates_single_rows:
                _require_one_row_to_work(job)
        if self.guarantee:  # Only now are all processes known to be waiting for its secret.
            self._make_private(self.guarantee)
        if options.on_epoch is not None:
            self._every, self._shared, self._optimizers = every, shared, optimizers
            self._optimizer_watch = Watch(options.optax_optimizer)
            self.readings = self._readings()
            """What `on_epoch` can change, by the name that a warning has for it."""
            arrays = zip(network.parts.names, network.leaves, strict=True)
            self.given_arrays = {n: a.copy() if isinstance(a, np.ndarray) else a for n, a in arrays}
            """Those of the user's model, safe from edits in place."""
            self.watch = earlier.watch if earlier else Watch()
            self.watch_again()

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
        form = form_of(self.job.rows if rows is None else rows)
        is_like_own = form == form_of(self.job.rows)
        if size == self.size and is_like_own:
            return self
        if (size, form) not in self._variants:
            variant = copy.copy(self)
            variant.size, variant._variants = size, {}
            # What a forward does with a single row is checked only for a run that has one.
            if not is_like_own or size == 1:
                variant._take_up(self.job.rows if rows is None else rows)
            job = variant.job
            if size == 1:
                _require_one_row_to_work(job)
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
    def reads_items(self) -> bool:
        """Whether the user's code makes the rows, and so may fail in any epoch."""
        is_collated = self.loader is not None and self.loader.is_collated
        return is_collated or any(runs_users_code(each.table) for each in self.job.rows.tables)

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
            privacy.check_validation(self.job.rows, validation, "patience")
        if self.loan and self.loan.waits_for_epochs:
            privacy.check_validation(self.job.rows, validation, "ReduceLROnPlateau")
        params = self.wrt.get(self.job.network.leaves)
        privacy.check_optimizer(self.optimizer, params | masters_of(params))
        privacy.check_job(self.job)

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

    def _gradient(self) -> GradientFunction:
        if self.guarantee:
            return privacy.private_gradient(self.step_job, self.wrt, self.options.batch_size)
        gradient = loss_gradient(self.step_job, self.wrt)
        return on_own_rows(gradient, is_topped_up=self.tops_up) if self.loader else gradient

    def _take_up(self, rows: Rows) -> None:
        """Makes a copy of a plan the variant for these rows."""
        options, usual = self.options, self.job.network
        job = prepare(
            self.model,
            rows,
            None,
            options.loss,
            mesh=options.mesh,
            batch_size=self.size,
            **_other_readers(options),
        )
        network = job.network.holding(options.frozen_stats)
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
            "metrics": tuple((each.key, digest(*each.consts)) for each in scores),
            "wrt": self.wrt.paths,
            "frozen_stats": job.network.held,
        } | {name: options[name] for name in _WEIGHTS}

    def _validator(self, job: Job, given: ValidationData, shared: Shared) -> Validator:
        loss, metrics = self.options.loss, {}
        for name, each in self.options.known_metrics.items():
            metrics[name] = metric = prepare_metric(
                name, each, loss, job, self.options.wrt, is_weighted=given.weights is not None
            )
            if metric.target.constraint is not None:
                shared.check(job.rows.typed(job.rows.x_field, metric.target))
        size = self.loader.size if self.loader else self.options.batch_size
        return Validator(self.units.applied_to(job), given, metrics, self.units.to_raw, size)

    def _optimizer(self, shared: Shared) -> Optimizer:
        given, per_epoch = self.options.optimizer, self.batches.per_epoch
        params = self.wrt.get(self.job.network.leaves)
        params |= masters_of(params)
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
    both = zip(_WEIGHTS, (weights, validator.weights() if validator else None), strict=True)
    return {name: None if each is None else digest(each) for name, each in both}


def _other_readers(options: Options) -> dict[str, Any]:
    """For `prepare`. `Epoch.model` and a checkpoint's model must predict as the user's own does."""
    is_copied = options.on_epoch is not None or options.checkpoint is not None
    return {"metrics": list(options.known_metrics.values()), "everything": is_copied}


def _divided(
    model: Model, x: Inputs | Rows, y: Targets, options: Options, shared: Shared
) -> tuple[Rows, Rows, ValidationData | None]:
    """All rows of `x`, those to train on, and those to validate on."""
    validation = options.validation
    with place(options.mesh).processes.agreement():
        takes = signature_of(model, options.loss)
        rows = as_rows(x, y, options.subset, signature=takes)
        every = rows if options.subset is None else rows.at(None)
        if validation is None:
            return every, rows, None
        given = own_data(validation)
        if given is None:
            return every, *hold_out(rows, validation, options.sample_weight)
        key = "validation", id(given.x), id(given.y), repr(rows.roles)
        own = shared.once(key, lambda: rows_of(given, rows, takes), about=given)
        if rows.lengths and own.lengths:  # A PyTorch module's stand-in takes one shape.
            both = lambda: (at_same_lengths(rows, own), at_same_lengths(own, rows))
            longer, own = shared.once((rows.lengths, own.lengths), both)
            rows = longer.at(rows.subset)
        return every, rows, given._replace(x=own, y=None)


# Checks of a run's data against each other and against the model.


def _check_rows(job: Job, validation: Job | None, shared: Shared) -> None:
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


def _require_several_rows(job: Job, batch_size: int) -> None:
    # Statistics that are held are not taken from the batch.
    is_normalising = len(job.network.indices(nnx.BatchStat)) > len(job.network.held)
    if min(len(job.rows), batch_size) == 1 and is_normalising:
        raise ValueError(
            f"BatchNorm cannot train on one row at a time, but there are {len(job.rows)} rows and "
            f"batch_size is {batch_size}. Use more of both, or a model without BatchNorm."
        )


def _check_loss(job: Job, options: Options, validation: ValidationData | None) -> None:
    loss, target = job.loss, job.rows.y_field
    weights = options.sample_weight, validation.weights if validation else None
    for name, given in zip(_WEIGHTS, weights, strict=True):
        if given is not None and loss.mixes_rows:
            raise ValueError(f"{name} cannot go with this loss: {MIXES_ROWS}")
    # A sum over one example is usual in JAX. With PyTorch's optimizer, its steps are expected.
    like = ["mean"] if options.has_torch_optimizer else ["mean", "sum"]
    warn_if_meant_for_a_batch("The loss", options.loss, loss, target, job, like=like)
    if loss.parameters and not options.has_torch_optimizer:  # That has said what is trained.
        checks.warn(
            f"fit does not train the loss's own {checks.listing(loss.parameters, 3)}. To train "
            'them, move the loss into the model and pass loss="model". To keep them as they are, '
            "call the loss's requires_grad_(False)."
        )


def _require_one_row_to_work(job: Job) -> None:
    """An image has many values for each channel, so one of them can be normalised."""
    key = jax.random.key(0, impl="threefry2x32")
    try:
        jax.eval_shape(job.network.train, job.network.leaves, job.rows.x_field.batch(1), key)
    except ValueError as error:
        if "more than one row" not in str(error):
            raise
        raise ValueError(
            "A batch has a single row, on which BatchNorm cannot train, here or in PyTorch. Give "
            "the DataLoader drop_last=True, or choose another batch_size."
        ) from error


def _warn_if_unscaled(job: Job, options: Options) -> None:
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


# The units of the loss.


class Units(NamedTuple):
    """The units of the loss that a run descends, where the model's outputs are in raw ones.

    Adam is blind to scale, except that its epsilon would swamp tiny gradients and the squares of
    huge ones would overflow. So for a standardized model the default Adam sees standard units.
    """

    loss: ExampleLoss
    """The loss that programs compute."""
    weight: float = 1.0
    """What it is multiplied by before its gradient is taken."""
    to_raw: float = 1.0
    """What takes it, without the weight, to the units that are reported."""

    @property
    def function_weight(self) -> float:
        """The weight of a loss function of the user's. The first release gave it none."""
        return 1.0 if self.loss.trace is None else self.weight

    def reported(self, losses: np.ndarray) -> np.ndarray:
        """The losses of some steps, in the units of the history."""
        return losses.astype(np.float64) / self.weight * self.to_raw

    def applied_to(self, job: Job) -> Job:
        return job if self.to_raw == 1 else dataclasses.replace(job, loss=self.loss)


def _choose_units(job: Job, options: Options) -> Units:
    scale, loss = job.network.traits.target_scale, options.loss
    if scale is None or job.network.traits.loss_units is not None:
        return Units(job.loss)
    if options.privacy:  # The clip is in raw units, and bounds a gradient whatever the scale.
        return Units(job.loss)
    kind = kind_of(loss)
    is_linear = kind in LINEAR or (kind in ("huber", "smooth_l1") and scale >= 1)
    power = 1 if is_linear else 2  # The loss grows as this power of the targets' scale.
    size = scale**power if kind else _gradient_size(job, scale)
    is_safe = _SAFE_GRADIENTS[0] < size < _SAFE_GRADIENTS[1]

    # An optimizer of the user's has a rate that was chosen for raw units, so it is only warned of.
    if options.optimizer is None and isinstance(loss, str):
        if 1 / _EXTREME_SCALE < scale < _EXTREME_SCALE or job.output.dtype == np.float64:
            return Units(job.loss, weight=scale**-power)
        return _in_standard_units(loss, scale, power)
    if options.optimizer is None and not is_safe and 1e-30 < size < 1e30:
        return Units(job.loss, weight=1 / size)
    if not is_safe:
        checks.warn(
            f"At the targets' scale of {scale:.3g}, gradients are about {size:.3g} times their "
            "usual size, which an optimizer's epsilon or float32's range will spoil. Rescale the "
            "targets, or use a named loss and the default Adam, which correct for it."
        )
    return Units(job.loss)


def _in_standard_units(name: str, scale: float, power: int) -> Units:
    """Scales the errors before they are squared. Huber's kink at 1 is then far to one side."""
    function = NAMED["mse" if power == 2 else "mae"]

    def bind(consts: Leaves) -> LossFunction:
        gain = jnp.asarray(consts[0])
        return lambda prediction, target: function(gain * prediction, gain * target)

    loss = ExampleLoss(("in standard units", power), [np.array(1 / scale, np.float32)], bind)
    factor = 0.5 if name == "huber" and power == 2 else 1.0  # Below its kink it is half a square.
    return Units(loss, to_raw=factor * scale**power)


def _gradient_size(job: Job, scale: float) -> float:
    """How fast a loss function changes with a standardized output that is one deviation off."""
    target = job.rows.y_field
    is_ordinary = 1e-2 < scale < 1e7  # Then so is the gradient of any likely loss.
    if is_ordinary or target is None or target.shape != job.output.shape:
        return 1.0
    prediction = jnp.full(job.output.shape, 4 * scale, job.output.dtype)  # Positive, for a log.
    gradient = jax.grad(job.loss.bind(job.loss.consts))(
        prediction, jnp.full(target.shape, 3 * scale).astype(target.dtype)
    )
    size = scale * float(np.abs(np.asarray(gradient, np.float64)).sum())
    return size if np.isfinite(size) and size > 0 else 1.0
