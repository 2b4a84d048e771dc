"""A loss, checked against the model and the targets that it will be given."""

import numpy as np

from jaxgrad._data import checks
from jaxgrad._data.fields import Field
from jaxgrad._data.indices import spread_over
from jaxgrad._data.resident import ResidentTable
from jaxgrad._data.rows import Rows
from jaxgrad._engine.dataflow import may_overflow
from jaxgrad._engine.example_loss import ExampleLoss
from jaxgrad._losses import CLASSIFICATION, Loss, check_loss, target_field
from jaxgrad._models.traits import Traits


def check_logits(traits: Traits, loss: Loss) -> None:
    """Refuses a loss on logits for a model that is known not to give them."""
    if not isinstance(loss, str) or loss not in CLASSIFICATION:
        return
    if traits.target_scale is not None:
        raise ValueError(
            f"loss={loss!r} takes logits, but the model's outputs are scaled to its targets. "
            "Pass outputs=False to standardized."
        )
    last = traits.last_op
    if last in ("softmax", "sigmoid") or (last == "log_softmax" and loss != "cross_entropy"):
        raise ValueError(
            f"loss={loss!r} takes logits, but the model ends in a {last}. Convert it without "
            "that layer, or pass a loss function of probabilities."
        )


def warn_if_loss_underflows(loss: Loss, traits: Traits, output: Field, rows: Rows) -> None:
    """For results in raw units. The square of a number under 1e-19 is 0 in float32."""
    if loss == "mae" or output.dtype == np.float64 or len(rows) == 0:
        return
    scale = traits.target_scale
    table, field = rows.tables[-1]
    if scale is None and field.dtype.kind == "f" and not isinstance(table, ResidentTable):
        scale = np.abs(table.take(rows.positions(spread_over(len(rows), 16)))).max()
    if scale and float(scale) < 1e-17 and not (isinstance(loss, str) and loss in CLASSIFICATION):
        checks.warn(
            f"The targets are about {scale:.3g} in size, so squared errors and their gradients may "
            "fall below the range of float32 and count as 0. Rescale the targets, or enable "
            "float64 in JAX."
        )


def fit_targets(traits: Traits, loss: Loss, output: Field, rows: Rows) -> Field:
    check_loss(loss)
    check_logits(traits, loss)
    if rows.y_shape is None:
        raise TypeError(
            "A loss needs targets. Pass y, or as x a Windows or a Dataset of pairs (x, y)."
        )
    shape = rows.y_shape
    if rows.total == 0 and not shape and isinstance(loss, str):  # `[]` has no shape to compare.
        shape = output.shape
    return target_field(loss, output, shape, rows.y_is_integer)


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
