"""A loss, checked against the model and the targets that it will be given."""

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.fields import Field, Fields
from jaxgrad._data.indices import spread_over
from jaxgrad._data.resident import ResidentTable
from jaxgrad._data.rows import Rows
from jaxgrad._engine.dataflow import may_overflow
from jaxgrad._engine.example_loss import ExampleLoss
from jaxgrad._losses.kinds import CLASSIFICATION, KnownLoss, kind_of
from jaxgrad._losses.targets import target_field
from jaxgrad._models.traits import Traits

_TAKES = {
    "cross_entropy": ("logits", ("softmax", "sigmoid")),
    "binary_cross_entropy": ("logits", ("softmax", "sigmoid", "log_softmax")),
    "nll": ("log-probabilities", ("softmax", "sigmoid")),
    "binary_probabilities": ("probabilities", ("log_softmax",)),
}
"""What each kind of loss takes, and the last operations that show that it gets something else."""


def check_logits(traits: Traits, loss: KnownLoss) -> None:
    """Refuses a classification loss for a model that is known not to give what it takes."""
    kind, last = kind_of(loss), traits.last_op
    if kind not in CLASSIFICATION:
        return
    takes, wrong_endings = _TAKES[str(kind)]
    if traits.target_scale is not None or traits.loss_units is not None:
        raise ValueError(
            f"loss={loss!r} takes {takes}, but the model's outputs are scaled to its targets. "
            "Pass outputs=False to standardized."
        )
    if last not in wrong_endings:
        return
    problem = f"loss={loss!r} takes {takes}, but the model ends in a {last}."
    if isinstance(loss, str):
        raise ValueError(
            f"{problem} Convert it without that layer, or pass a loss function of probabilities."
        )
    checks.warn(f"{problem} The results are PyTorch's, but are probably not what you mean.")


def warn_if_loss_underflows(loss: KnownLoss, traits: Traits, output: Field, rows: Rows) -> None:
    """For results in raw units. The square of a number under 1e-19 is 0 in float32."""
    if kind_of(loss) in ("mae", "quantiles", *CLASSIFICATION) or traits.loss_units is not None:
        return
    if output.dtype == np.float64 or len(rows) == 0:
        return
    scale = traits.target_scale
    table, field = rows.tables[-1]
    if scale is None and field.dtype.kind == "f" and not isinstance(table, ResidentTable):
        scale = np.abs(table.take(rows.positions(spread_over(len(rows), 16)))).max()
    if scale and float(scale) < 1e-17:
        checks.warn(
            f"The targets are about {scale:.3g} in size, so squared errors and their gradients may "
            "fall below the range of float32 and count as 0. Rescale the targets, or enable "
            "float64 in JAX."
        )


def require_targets(rows: Rows) -> None:
    if rows.y_shape is not None:
        return
    more = "The windows of ahead() have none."
    if isinstance(rows.x_given, Fields):
        more += ' Targets go beside the inputs: a Dataset\'s item is (x, y), or ({"ids": ids}, y).'
    raise TypeError(
        f"A loss needs targets. Pass y, or as x a Dataset of pairs (x, y) or a Windows. {more}"
    )


def fit_targets(traits: Traits, loss: KnownLoss, output: Field, rows: Rows) -> Field:
    check_logits(traits, loss)
    shape = rows.y_shape or ()
    if rows.total == 0 and not shape and kind_of(loss):  # `[]` has no shape to compare.
        shape = output.shape
    # Targets in other units than their own are no longer whole numbers.
    return target_field(loss, output, shape, rows.y_is_integer and traits.loss_units is None)


def warn_if_loss_overflows(loss: ExampleLoss, rows: Rows) -> None:
    """A loss function gets integer targets as int32, since they may be labels."""
    if loss.trace is None or not rows.y_is_integer or not may_overflow(loss.trace, [None, 2**31]):
        return
    slabs = rows.channels(targets=True)
    largest = max((np.abs(slab.astype(np.float64)).max() for slab in slabs), default=0)
    if may_overflow(loss.trace, [None, largest]):
        checks.warn(
            f"The loss multiplies or sums integer targets of up to {largest:,.0f}, which "
            "overflows their int32. Pass the targets as floats."
        )
