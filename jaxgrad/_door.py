"""The door: where a user's model, data and loss become a `Job`.

Whatever is PyTorch's is settled here, so that the engine behind it sees only Flax and JAX.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxgrad._base import checks, waiting
from jaxgrad._base.types import Model, Subset, Wrt
from jaxgrad._data.fields import Fields
from jaxgrad._data.indices import spread_over
from jaxgrad._data.lengths import Size
from jaxgrad._data.padded import entry_name
from jaxgrad._data.roles import Signature
from jaxgrad._data.rows import Rows
from jaxgrad._engine.forms import find_forms, warn_of_leaks
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import digest
from jaxgrad._engine.losses import warn_if_meant_for_raw_units
from jaxgrad._engine.network import Network
from jaxgrad._engine.one_length import PAD_YOURSELF
from jaxgrad._engine.placement import Placement, place
from jaxgrad._losses.kinds import KnownLoss, Loss, Masked, kind_of
from jaxgrad._losses.objective import Objective
from jaxgrad._losses.targets import require_targets
from jaxgrad._models.outputs import usual
from jaxgrad._models.questions import question_of, warn_of_another_question
from jaxgrad._models.seen_columns import columns_of, remember_target, warn_if_reordered
from jaxgrad._models.traits import wrapped_by
from jaxgrad._scaling.model import SEVERAL_OUTPUTS
from jaxgrad._torch.adoption import adopted, require_model, require_parts, unread
from jaxgrad._torch.loss_job import with_loss
from jaxgrad._torch.losses import known_loss, warn_if_meant_for_a_batch
from jaxgrad._torch.needs import EVERYTHING, Needs
from jaxgrad._torch.objective import bind, objective_job, with_mixing_known
from jaxgrad._torch.own_loss import warn_if_given_labels, with_labels_as_input
from jaxgrad._torch.signatures import signature_of

_DRAWS = (
    "The model draws random numbers in evaluation mode, so each row's result is one sample. Its "
    "draws are fixed by its values, and are not PyTorch's. For more, use predict(samples=). For "
    "none, draw only if self.training."
)

_NO_LOSS: Loss = lambda prediction, target: prediction
"""Stands for a `loss` that was not passed. None would hide a user's `loss=None` from its error."""


class Purpose(NamedTuple):
    """What a job is for."""

    task: Literal["differentiate", "evaluate", "sample", "train", "validate"] = "differentiate"
    """Samples run the model in training mode for its draws, and do not train it."""
    batch_size: int | None = None
    """Of a job that trains."""
    metrics: Sequence[object] = ()
    """Those of a run, which may need other outputs of the model than its loss does."""
    is_whole: bool = False
    """Whether the model must give all that `predict` does. Without a loss, that is the output."""

    @property
    def is_of_a_run(self) -> bool:
        return self.task in ("train", "validate")

    @property
    def has_gradient(self) -> bool:
        return self.task in ("differentiate", "train")

    @property
    def in_training_mode(self) -> bool:
        return self.task in ("sample", "train")


def prepare(
    model: Model,
    x: Inputs | Rows,
    y: Targets = None,
    loss: Loss = _NO_LOSS,
    *,
    subset: Subset | None = None,
    mesh: Mesh | None = None,
    wrt: Wrt = None,
    purpose: Purpose = Purpose(),  # noqa: B008 (It is a tuple.)
) -> Job:
    """Checks a model, its rows and its loss against each other. The cheap checks come first.

    Args:
        model: The user's.
        x: The inputs, or rows that have been read already.
        y: The targets, or their name in `x`, unless it holds them in their usual place.
        loss: Without it, the job reads no targets.
        subset: The rows to work on.
        mesh: The devices to work on.
        wrt: Is checked first, so that a wrong name is reported before a module is read.
        purpose: By default, to take gradients in evaluation mode.
    """
    placement = place(mesh)
    # With several processes, an error in one is raised in all, or the others would wait for it.
    with placement.processes.agreement() as agreement:
        require_model(model)
        require_parts(model, "wrt", wrt)
        known = None if loss is _NO_LOSS else known_loss(loss)
        request = _Request(
            known, signature_of(model, known), wrt, placement, purpose, isinstance(loss, Masked)
        )
        rows = as_rows(x, y, subset, signature=request.signature)
        if purpose.task != "validate":  # A run's validation has the run's codes.
            rows = rows.for_model(question_of(model), learns=purpose.task == "train")
        if rows.lengths is not None and not purpose.is_of_a_run:
            model = unread(model)  # What has been read takes only the shape that it was read on.

        job = request.job(model, rows)
        request.warn_of_slips(job)
        if purpose.task == "train":
            remember_target(model, rows)
        if rows.lengths is not None and rows.lengths.is_ragged.any():
            job = dataclasses.replace(job, prepare_size=request.other_sizes(model, job))
        agreement.view = _describe(job)
    if job.network.objective:  # This runs a program, so all processes must have come this far.
        return with_mixing_known(job, may_mix=purpose.is_of_a_run)
    return job


@dataclasses.dataclass(frozen=True)
class _Request:
    """All that a job is made from, besides a model and its rows."""

    loss: KnownLoss | None
    signature: Signature
    wrt: Wrt
    placement: Placement
    purpose: Purpose
    is_masked: bool

    def job(self, model: Model, rows: Rows) -> Job:
        if self.loss == "model":
            has_metrics = self.purpose.task == "validate" and bool(self.purpose.metrics)
            rows = with_labels_as_input(rows, self.signature, keep_targets=has_metrics)
        rows = rows.at(rows.subset)  # A copy, since the caller's rows may serve another model.
        rows.has_unknown_targets |= self.is_masked and not rows.y_is_integer
        if isinstance(self.loss, Objective):
            return self._of_objective(self.loss, model, rows)
        if self.loss is not None:
            require_targets(rows)
        try:
            job = self._fitted_to_inputs(model, rows)
        except ValueError as error:
            if rows.hint not in str(error):  # A module's refusal does not know what was left out.
                error.add_note(rows.hint.strip())
            raise
        if self.loss is None:
            return dataclasses.replace(job, rows=job.rows.typed(job.rows.x_field))
        return with_loss(job, self.loss, self.wrt, gradient=self.purpose.has_gradient)

    def _of_objective(self, objective: Objective, given: Model, rows: Rows) -> Job:
        predicts = self.purpose.is_whole or bool(self.purpose.metrics)
        model, bound = bind(objective, given, rows, self.purpose.batch_size, predicts=predicts)
        network = Network(model, bound)
        _check_columns(given, network, rows)
        return objective_job(objective, model, network, rows, self.placement)

    def _fitted_to_inputs(self, given: Model, rows: Rows) -> Job:
        """Its rows have an `x_field`, but cannot be read until they are typed."""
        purpose, training = self.purpose, self.purpose.in_training_mode
        reader = EVERYTHING if purpose.is_whole and self.loss is None else self.loss
        # A wrapper's stand-in outlasts the call, and may then be called under the user's `jit`.
        is_whole = purpose.is_whole or (isinstance(given, nnx.Module) and bool(wrapped_by(given)))
        needs = Needs(reader, purpose.metrics, rows, training, is_whole, purpose.task == "sample")
        with waiting.deferring():  # The check of a conversion runs beside the work's own compiling.
            model = adopted(
                given,
                rows.example,
                training=training,
                batch_size=purpose.batch_size,
                choose=needs.choice,
            )
        network = Network(model)
        _check_columns(given, network, rows)
        rows.x_field, traced, trace_key = find_forms(model, network, rows)
        returned, packings = needs.seen.get(False, traced), needs.packings(traced)
        packing = packings[training]
        is_scaled = network.traits.target_scale is not None or network.traits.loss_units is not None
        if is_scaled and packing.outputs != (usual(returned),):
            raise TypeError(SEVERAL_OUTPUTS)
        network = network.packed(packings)
        return Job(
            model, network, rows, packing.field, packing, returned, self.placement, trace_key
        )

    def warn_of_slips(self, job: Job) -> None:
        if self.purpose.task != "validate":
            warn_of_another_question(job.model, job.question)
        job.network.warn_if_narrowed()
        if self.loss != "model" and not job.network.objective:  # Those two may read any input.
            warn_of_leaks(job.network, job.rows)
            if self.loss is not None:
                warn_if_given_labels(job.rows, self.signature, job.packing)
        is_own = kind_of(job.known_loss) is None and not job.network.objective
        is_scaled = job.network.traits.loss_units is not None
        if is_own and is_scaled and job.rows.y_field and self.purpose.task != "validate":
            warn_if_meant_for_raw_units(job.loss, job.output, job.rows.y_field)
        # A run has checks of its own, since it knows its optimizer and its frozen statistics.
        if self.purpose.is_of_a_run or self.purpose.in_training_mode:
            return
        job.network.warn_if_modes_are_undone(job.model, training=False)
        if job.network.traits.draws:
            checks.warn(_DRAWS)
        target = job.rows.y_field
        warn_if_meant_for_a_batch("The loss", job.known_loss, job.loss, target, job, like=["any"])

    def other_sizes(self, model: Model, longest: Job) -> Callable[[Size, np.ndarray], Job]:
        """A call may make several passes over padded rows, and reads each size once."""
        purpose, lengths = self.purpose, longest.lengths
        if purpose.task == "train":
            purpose = purpose._replace(metrics=())
            # Of training mode, only running statistics are compared between sizes.
            if not longest.network.indices(nnx.BatchStat):
                purpose = Purpose(is_whole=purpose.is_whole)
        request = dataclasses.replace(self, purpose=purpose)
        jobs: dict[Size, Job] = {}

        def at(size: Size, positions: np.ndarray) -> Job:
            if size in jobs:
                return jobs[size]
            try:
                with self.placement.processes.agreement():
                    jobs[size] = request.job(unread(model), lengths.rows(size, positions))
            except ValueError as error:
                shapes = {entry_name(path): shape for path, shape in lengths.shapes(size).items()}
                raise ValueError(
                    f"Padded needs a model and a loss that take any length, but they take the "
                    f"longest row and not one of {shapes}. Of a converted model, pass the PyTorch "
                    f"module itself. {PAD_YOURSELF} The cause: {error}"
                ) from error
            return jobs[size]

        return at


def _check_columns(given: Model, network: Network, rows: Rows) -> None:
    network.traits.check_columns(rows.columns, of_several=isinstance(rows.x_given, Fields))
    warn_if_reordered(given, columns_of(rows))


def _describe(job: Job) -> str:
    """What processes compare. It samples the data, because a pool may be too large to hash."""
    if not job.placement.processes.are_several:
        return ""
    rows = job.rows
    sample = rows.read(rows.positions(spread_over(len(rows), 16)))
    data = digest(*jax.tree.leaves((sample, rows.subset)))
    resident = [leaf.shape for leaf in jax.tree.leaves(rows.source)]
    return (
        f"{len(rows)} of {rows.total} rows, x {rows.x_given.shape}, y {rows.y_shape}, "
        f"data {data[:8]}{resident or ''}, weights {digest(*job.network.leaves)[:8]}"
    )
