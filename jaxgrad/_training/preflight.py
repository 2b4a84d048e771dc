"""Checks of a run's data against each other and against the model."""

import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._data.columns import require_same_order
from jaxgrad._engine.job import Job
from jaxgrad._engine.probe import warn_if_chunks_matter
from jaxgrad._losses.kinds import REGRESSION, kind_of
from jaxgrad._training.options import Options
from jaxgrad._training.shared import Shared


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
