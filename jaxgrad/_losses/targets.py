"""The targets that each loss takes."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Batch, Shape
from jaxgrad._data.fields import Field, any_in_row
from jaxgrad._losses.criteria import Criterion
from jaxgrad._losses.kinds import (
    BINARY,
    MULTICLASS,
    KnownLoss,
    Quantiles,
    class_axis,
    class_count,
    kind_of,
)


def target_field(loss: KnownLoss, output: Field, shape: Shape, is_integer: bool) -> Field:
    """How targets of `shape` are matched to predictions. Only axes of size 1 may differ."""
    real = jnp.promote_types(output.dtype, np.float32)
    whole = jax.dtypes.canonicalize_dtype(int)
    same_shape = checks.squeezed(shape) == checks.squeezed(output.shape)

    if isinstance(loss, Quantiles):
        return Field(_without_levels(loss, output, shape), real)
    if callable(loss):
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
            ignored = loss.rule.ignore_index if isinstance(loss, Criterion) else None
            return Field(labels, whole, _ClassRange(classes, ignored))
        expected = f"{labels} for labels"
        if kind_of(loss) == "cross_entropy":
            if same_shape:
                return Field(output.shape, real, _Distributions(classes, axis))
            expected += f" or {output.shape} for probabilities"
    elif same_shape:
        return Field(output.shape, real, _Probabilities() if kind_of(loss) in BINARY else None)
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


@dataclasses.dataclass(frozen=True)
class _ClassRange:
    classes: int
    ignored: int | None

    @property
    def message(self) -> str:
        return (
            f"The model has {self.classes} outputs, so labels must be integers from 0 to "
            f"{self.classes - 1}."
        )

    def violations(self, values: Batch) -> Batch:
        is_bad = (values < 0) | (values >= self.classes) | (values % 1 != 0)
        # As floats, because an unsigned label cannot be compared with -100.
        return is_bad if self.ignored is None else is_bad & (values != float(self.ignored))


@dataclasses.dataclass(frozen=True)
class _Probabilities:
    message = "Binary targets must lie between 0 and 1."

    def violations(self, values: Batch) -> Batch:
        return (values < 0) | (values > 1)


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
