"""The rows that a run trains and validates on, taken through the door and checked."""

import contextlib
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import Array, External, Model
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.lengths import at_same_lengths
from jaxgrad._data.rows import Rows, require_same_order
from jaxgrad._door import Purpose, prepare
from jaxgrad._engine.forms import TRIAL_ROWS
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.losses import MIXES_ROWS, arrays_in
from jaxgrad._engine.placement import place
from jaxgrad._engine.probe import warn_if_chunks_matter
from jaxgrad._engine.watch import reach_of
from jaxgrad._losses.kinds import REGRESSION, Masked, kind_of
from jaxgrad._losses.objective import Objective
from jaxgrad._models.traits import LOG_MEANS
from jaxgrad._scaling.calibration import Calibrated
from jaxgrad._scaling.model import giving_logs
from jaxgrad._torch.adoption import parameters_of
from jaxgrad._torch.losses import warn_if_meant_for_a_batch
from jaxgrad._torch.signatures import signature_of
from jaxgrad._training.options import Options
from jaxgrad._training.shared import Shared
from jaxgrad._training.validation import ValidationData, hold_out, validation_rows

WEIGHTS = "sample_weight", "validation weights"
"""What errors and a run's identity call the two kinds of weights."""


def divided(
    model: Model, x: Inputs | Rows, y: Targets, options: Options, shared: Shared, held: Rows | None
) -> tuple[Rows, Rows, ValidationData | None]:
    """All rows of `x`, those to train on, and those to validate on, unless they are `held`."""
    if isinstance(model, Calibrated):
        raise ValueError(
            "Training would undo the model's calibration. Train its .model, and calibrate it again."
        )
    with place(options.mesh).processes.agreement():
        takes = signature_of(model, options.loss)
        rows = as_rows(x, y, options.subset, signature=takes)
        every = rows if options.subset is None else rows.at(None)
        if options.validation is None:
            return every, rows, None
        if held is not None:
            return every, rows, ValidationData(held)
        given = options.validation_data
        if given is None:
            return every, *hold_out(rows, options.validation, options.sample_weight)
        key = "validation", id(given.x), id(given.y), repr(rows.roles)
        own = shared.once(key, lambda: validation_rows(given, rows, takes), about=given)
        if rows.lengths and own.lengths:  # A PyTorch module's stand-in takes one shape.
            both = lambda: (at_same_lengths(rows, own), at_same_lengths(own, rows))
            longer, own = shared.once((rows.lengths, own.lengths), both)
            rows = longer.at(rows.subset)
        return every, rows, given._replace(x=own, y=None)


def outputs_suited(model: Model, options: Options) -> contextlib.AbstractContextManager[None]:
    """Around the planning of a run. `standardized` could not know that the loss takes logs."""
    kind = kind_of(options.loss)
    if kind == "poisson" or kind in REGRESSION:
        return giving_logs(model, kind == "poisson")
    return contextlib.nullcontext()


def job_of(model: Model, rows: Rows, options: Options, *, batch_size: int | None = None) -> Job:
    """Without a `batch_size`, it is the job that validates."""
    purpose = Purpose(
        "validate" if batch_size is None else "train",
        batch_size,
        list(options.known_metrics.values()),
        # `Epoch.model` and a checkpoint's model must predict as the user's own does.
        is_whole=options.on_epoch is not None or options.checkpoint is not None,
    )
    wrt = None if batch_size is None else options.wrt
    loss = Masked(options.loss) if options.is_masked else options.loss
    return prepare(model, rows, None, loss, mesh=options.mesh, wrt=wrt, purpose=purpose)


# Checks of a run's data against each other and against the model.


def check_rows(job: Job, validation: Job | None, shared: Shared) -> None:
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
        if differences := job.question.differences(validation.question):
            checks.warn(
                f"The validation asks another question than x, which has "
                f"{', and '.join(differences)}. Make both by a split of one Windows."
            )
        if validation.network.objective is None:  # One that mixes rows is taken in batches.
            warn_if_chunks_matter(validation, None, "The validation loss will depend on that.")


def learns_statistics(job: Job) -> bool:
    """Those that are held are not taken from the batch."""
    return len(job.network.indices(nnx.BatchStat)) > len(job.network.held)


def require_several_rows(job: Job, batch_size: int) -> None:
    if min(len(job.rows), batch_size) == 1 and learns_statistics(job):
        raise ValueError(
            f"BatchNorm cannot train on one row at a time, but there are {len(job.rows)} rows and "
            f"batch_size is {batch_size}. Use more of both, or a model without BatchNorm."
        )


def check_loss(job: Job, options: Options, validation: ValidationData | None) -> None:
    loss, target = job.loss, job.rows.y_field
    weights = options.sample_weight, validation.weights if validation else None
    for name, given in zip(WEIGHTS, weights, strict=True):
        if given is not None and loss.mixes_rows:
            raise ValueError(f"{name} cannot go with this loss: {MIXES_ROWS}")
    # A sum over one example is usual in JAX. With PyTorch's optimizer, its steps are expected.
    like = ["mean"] if options.has_torch_optimizer else ["mean", "sum"]
    warn_if_meant_for_a_batch("The loss", options.loss, loss, target, job, like=like)
    if options.has_torch_optimizer or loss.trace is not None:  # The first says what is trained.
        return
    if isinstance(options.loss, Objective):
        _warn_of_other_parameters(options.loss, job)
    elif own := loss.parameters or _parameters_named_by(options.loss, loss.consts):
        raise ValueError(
            f"fit would not train the loss's own {checks.listing(own, 3)}. To train them, move "
            'the loss into the model and pass loss="model". To keep them as they are, call '
            "requires_grad_(False) on them."
        )


def _warn_of_other_parameters(objective: Objective, job: Job) -> None:
    """Such as an equation's coefficient. A plain tensor with a gradient is usually some points."""
    parameter = getattr(sys.modules.get("torch.nn"), "Parameter", ())
    own = set(map(id, parameters_of(job.model)))
    reached = [each for each in reach_of(objective).arrays if isinstance(each, parameter)]
    if others := [each for each in reached if id(each) not in own]:
        trace, _ = job.network.trace_forward(job.rows.x_field, TRIAL_ROWS)
        read = [np.asarray(a) for a in arrays_in(trace) if _is_float(a)]
        if found := _parameters_named_by(others, read):
            checks.warn(
                "The Objective reads parameters that are not the model's, and fit will not train "
                f"them: {checks.listing(found, 3)}. To train them, make them attributes of the "
                "model. To keep them as they are, call requires_grad_(False) on them."
            )


def _is_float(array: External) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.floating)


def _parameters_named_by(function: object, consts: Sequence[Array]) -> list[str]:
    """Those in a closure or a global. The loss's graph holds their values as constants."""
    return [
        f"tensor of shape {tuple(each.shape)}"
        for each in (reach_of(function).arrays if consts else ())
        if getattr(each, "requires_grad", False)
        and any(np.array_equal(c, to_numpy("A tensor", each).astype(c.dtype)) for c in consts)
    ]


def require_one_row_to_work(job: Job) -> None:
    """An image has many values for each channel, so one of them can be normalised."""
    try:
        jax.eval_shape(job.network.trial_train, job.network.leaves, job.batch(1))
    except ValueError as error:
        if "more than one row" not in str(error):
            raise
        raise ValueError(
            "A batch has a single row, on which BatchNorm cannot train, here or in PyTorch. Give "
            "the DataLoader drop_last=True, or choose another batch_size."
        ) from error


def warn_if_unscaled(job: Job, options: Options) -> None:
    """`standardized` takes integer targets for labels. Only the loss shows that they are not."""
    traits, targets = job.network.traits, job.rows.y_field
    if kind := kind_of(options.loss):
        is_regression = kind in REGRESSION
    else:  # Labels have no axis for the classes. A user who passed `outputs` knows best.
        is_like_output = targets is not None and targets.shape == job.output.shape
        is_regression = is_like_output and not (traits.outputs_were_chosen or job.network.objective)
    is_unscaled = traits.is_standardized and traits.target_scale is None and not traits.loss_units
    if is_regression and is_unscaled and traits.last_op != LOG_MEANS and job.rows.y_is_integer:
        if np.abs(next(job.rows.channels(targets=True)).astype(np.float64)).max() > 10:
            checks.warn(
                "The targets are large integers, which standardized does not scale by default, "
                "so training will be slow to reach them. Pass outputs=True to standardized."
            )
