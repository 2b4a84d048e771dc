"""What a run settles about its model and data before the first step."""

import numpy as np
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._data.windows import Windows
from jaxgrad._engine.job import Job, prepare_with_loss
from jaxgrad._engine.residence import check_every_row
from jaxgrad._losses import REGRESSION
from jaxgrad._models.traits import Traits
from jaxgrad._training.options import Options


def validation_job(model: nnx.Module, options: Options) -> Job | None:
    if options.validation is None:
        return None
    given = options.validation
    x, y = (given, None) if isinstance(given, Windows) else given
    return prepare_with_loss(
        model, x, y, options.loss, gradient=False, mesh=options.mesh, name="validation x"
    )


def check_rows(job: Job, validation: Job | None, batch_size: int) -> None:
    for what, each in (("train", job), ("validate", validation)):
        if each is not None:
            if len(each.rows) == 0:
                raise ValueError(f"There are no rows to {what} on.")
            check_every_row(each.rows, each.placement)
    columns = job.rows.columns, validation.rows.columns if validation else None
    if None not in columns and columns[0] != columns[1]:
        raise ValueError(f"x has the columns {columns[0]}, but validation has {columns[1]}.")
    if min(len(job.rows), batch_size) == 1 and job.network.indices(nnx.BatchStat):
        raise ValueError(
            f"BatchNorm cannot train on one row at a time, but there are {len(job.rows)} rows and "
            f"batch_size is {batch_size}. Use more of both, or a model without BatchNorm."
        )


def warn_if_unscaled(job: Job, options: Options) -> None:
    """`standardized` takes integer targets for labels. Only the loss shows that they are not."""
    is_regression = isinstance(options.loss, str) and options.loss in REGRESSION
    is_unscaled = job.network.traits.is_standardized and job.network.traits.target_scale is None
    if is_regression and is_unscaled and job.rows.y_is_integer:
        if np.abs(next(job.rows.channels(targets=True))).max() > 10:
            checks.warn(
                "The targets are large integers, which standardized does not scale by default, "
                "so training will be slow to reach them. Pass outputs=True to standardized."
            )


def loss_scale(traits: Traits, options: Options) -> float:
    """Takes the default Adam's gradients to standard units, where the model's are raw.

    Adam is blind to scale, except that its epsilon would swamp tiny gradients and the squares of
    huge ones would overflow.
    """
    scale = traits.target_scale
    if scale is None or options.optimizer is not None:
        return 1.0
    powers = {"mse": 2, "mae": 1, "huber": 2 if scale < 1 else 1}
    return scale ** -powers.get(options.loss, 0) if isinstance(options.loss, str) else 1.0
