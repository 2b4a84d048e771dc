"""Checks a loss against the outputs and the targets that it will be given."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Batch, Shape
from jaxgrad._data.fields import Field, Fields, any_in_row
from jaxgrad._data.indices import spread_over
from jaxgrad._data.resident import ResidentTable
from jaxgrad._data.rows import Rows
from jaxgrad._losses.kinds import (
    BINARY,
    CLASSIFICATION,
    KINDS,
    LINEAR,
    MULTICLASS,
    REGRESSION,
    KnownLoss,
    Quantiles,
    class_axis,
    class_count,
    ignored_label,
    kind_of,
)
from jaxgrad._models.traits import LOG_MEANS, Traits


def require_targets(rows: Rows) -> None:
    if rows.y_shape is not None:
        return
    more = "The windows of ahead() have none."
    if rows.roles is not None:
        more = rows.roles.doubt
    elif rows.columns and not rows.question.windows:
        more = f"y may name a column of x, as in y={rows.columns[-1]!r}."
    if isinstance(rows.x_given, Fields) and "labels" in rows.x_given.shape:
        more += ' If the model computes its own loss from its labels, pass loss="model".'
    raise TypeError(
        f"A loss needs targets. Pass y, or as x a Dataset of pairs (x, y) or a Windows. {more}"
    )


def fit_targets(traits: Traits, loss: KnownLoss, output: Field, rows: Rows) -> Field:
    """The form in which the loss gets its targets. Raises if they, or the model, do not suit it."""
    check_logits(traits, loss)
    shape = rows.y_shape or ()
    if rows.total == 0 and not shape and kind_of(loss):  # `[]` has no shape to compare.
        shape = output.shape
    # Targets in other units than their own are no longer whole numbers.
    return _target_field(loss, output, shape, rows.y_is_integer and traits.loss_units is None)


def check_logits(traits: Traits, loss: KnownLoss) -> None:
    """Refuses a loss for a model that is known not to give what it takes."""
    kind, last = kind_of(loss), traits.last_op
    if last == LOG_MEANS and kind not in (None, "poisson"):
        raise ValueError(
            f"The model's outputs are the logs of means, which loss={loss!r} does not take. Pass "
            'loss="poisson", or a function that takes the exp of the prediction.'
        )
    if kind is None or kind in REGRESSION:
        return
    takes, is_count = KINDS[kind].takes, kind == "poisson"
    if traits.target_scale is not None or traits.loss_units is not None:
        outputs = '"log"' if is_count else False
        raise ValueError(
            f"loss={loss!r} takes {takes}, but the model's outputs are scaled to its targets. "
            f"Pass outputs={outputs} to standardized."
        )
    if last not in KINDS[kind].wrong_endings:
        return
    problem = f"loss={loss!r} takes {takes}, but the model ends in a {last}."
    if isinstance(loss, str):
        raise ValueError(
            f"{problem} Convert it without that layer, or pass a loss function of "
            f"{'means' if is_count else 'probabilities'}."
        )
    # PyTorch runs this pairing, and a user who compares with it must get its numbers.
    checks.warn(f"{problem} The results are PyTorch's, but are probably not what you mean.")


def warn_if_loss_underflows(loss: KnownLoss, traits: Traits, output: Field, rows: Rows) -> None:
    """For results in raw units. The square of a number under 1e-19 is 0 in float32."""
    if kind_of(loss) in (*LINEAR, *CLASSIFICATION) or traits.loss_units is not None:
        return
    if output.dtype == np.float64 or len(rows) == 0:
        return
    scale = traits.target_scale
    table, field = rows.tables[-1]
    # A sample tells the size. Targets on an accelerator are not fetched for the sake of a warning.
    if scale is None and field.dtype.kind == "f" and not isinstance(table, ResidentTable):
        scale = np.abs(table.take(rows.positions(spread_over(len(rows), 16)))).max()
    if scale and float(scale) < 1e-17:
        checks.warn(
            f"The targets are about {scale:.3g} in size, so squared errors and their gradients may "
            "fall below the range of float32 and count as 0. Rescale the targets, or enable "
            "float64 in JAX."
        )


def _target_field(loss: KnownLoss, output: Field, shape: Shape, is_integer: bool) -> Field:
    """How targets of `shape` are matched to predictions. Only axes of size 1 may differ."""
    real = jnp.promote_types(output.dtype, np.float32)
    whole = jax.dtypes.canonicalize_dtype(int)
    same_shape = checks.squeezed(shape) == checks.squeezed(output.shape)

    if isinstance(loss, Quantiles):
        return Field(_without_levels(loss, output, shape), real)
    if callable(loss):  # A function of the user's may take targets of any shape.
        if same_shape:
            shape = output.shape
        elif math.prod(shape) == 1:
            shape = ()
        return Field(shape, whole if is_integer else real)

    expected = f"{output.shape}"
    if kind_of(loss) in MULTICLASS:
        classes, axis = class_count(loss, output), class_axis(loss)
        labels = output.shape[1:] if axis == 0 else output.shape[:-1]
        if checks.squeezed(shape) == checks.squeezed(labels):
            return Field(labels, whole, ClassRange(classes, ignored_label(loss)))
        expected = f"{labels} for labels"
        if kind_of(loss) == "cross_entropy":
            if same_shape:
                return Field(output.shape, real, _Distributions(classes, axis))
            expected += f" or {output.shape} for probabilities"
        if axis == 0 and checks.squeezed(shape) == checks.squeezed(output.shape[:-1]):
            expected += '. For classes on the last axis, pass loss="cross_entropy"'
    elif same_shape and kind_of(loss) == "poisson":
        return Field(output.shape, real, _Counts())
    elif same_shape:
        return Field(output.shape, real, _Probabilities() if kind_of(loss) in BINARY else None)
    # The rest are mistakes. The shapes may show which.
    elif is_integer and math.prod(shape) == 1:
        expected += '. For class labels, pass loss="cross_entropy"'
    elif checks.squeezed(shape) == checks.squeezed(output.shape[:-1]):
        expected += ". If the last axis holds quantiles, pass loss=Quantiles([...])"
    raise ValueError(
        f"A target has shape {shape} and a prediction {output.shape}, which loss={loss!r} does "
        f"not broadcast. Apart from axes of size 1, a target's shape must be {expected}."
    )


def _without_levels(loss: Quantiles, output: Field, shape: Shape) -> Shape:
    expected = (*checks.squeezed(shape), len(loss.levels))
    if checks.squeezed(output.shape) != checks.squeezed(expected):
        raise ValueError(
            f"With {len(loss.levels)} quantiles and a target of shape {shape}, a prediction must "
            f"have shape {expected}, but has {output.shape}. Give the model that last axis."
        )
    return expected[:-1]


# Constraints on the targets' values, which are checked as rows are read.


@dataclasses.dataclass(frozen=True)
class ClassRange:
    classes: int
    ignored: int

    @property
    def message(self) -> str:
        return (
            f"The model has {self.classes} outputs, so labels must be integers from 0 to "
            f"{self.classes - 1}, or {self.ignored} to be ignored."
        )

    def violations(self, values: Batch) -> Batch:
        is_bad = (values < 0) | (values >= self.classes) | (values % 1 > 0)
        # As floats, because an unsigned label cannot be compared with -100.
        return is_bad & (values != float(self.ignored))


@dataclasses.dataclass(frozen=True)
class _Probabilities:
    message = "Binary targets must lie between 0 and 1."

    def violations(self, values: Batch) -> Batch:
        return (values < 0) | (values > 1)


@dataclasses.dataclass(frozen=True)
class _Counts:
    message = "A Poisson loss takes counts, which cannot be negative."

    def violations(self, values: Batch) -> Batch:
        return values < 0


@dataclasses.dataclass(frozen=True)
class _Distributions:
    classes: int
    axis: int
    """Of the classes within a row: the first or the last."""
    message = "Class probabilities must not be negative, and must sum to 1."

    def violations(self, values: Batch) -> Batch:
        if self.axis == 0:
            sums = values.reshape(len(values), self.classes, -1).sum(axis=1)
        else:
            sums = values.reshape(len(values), -1, self.classes).sum(axis=2)
        return any_in_row(values < 0) | any_in_row(abs(sums - 1) > 0.01)
