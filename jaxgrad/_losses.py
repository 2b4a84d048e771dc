"""The named losses, each of one example, and the targets that each one takes."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data import checks
from jaxgrad._data.fields import Field, any_in_row
from jaxgrad._types import Batch

LossFunction = Callable[[jax.Array, jax.Array], jax.Array]
Loss = str | LossFunction


def mse(prediction: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(prediction - target))


def mae(prediction: jax.Array, target: jax.Array) -> jax.Array:
    error = prediction - target
    return jnp.mean(error * jnp.sign(error))  # Unlike `abs`, it has PyTorch's slope of 0 at 0.


def huber(prediction: jax.Array, target: jax.Array) -> jax.Array:
    error = jnp.abs(prediction - target)
    return jnp.mean(jnp.where(error < 1, 0.5 * jnp.square(error), error - 0.5))


def cross_entropy(logits: jax.Array, target: jax.Array) -> jax.Array:
    if target.shape != logits.shape:
        target = jax.nn.one_hot(target, logits.shape[-1], dtype=logits.dtype)
    terms = jnp.where(target > 0, target * jax.nn.log_softmax(logits), 0)  # Logits may be -inf.
    return -jnp.mean(jnp.sum(terms, axis=-1))


def binary_cross_entropy(logits: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.mean(target * jax.nn.softplus(-logits) + (1 - target) * jax.nn.softplus(logits))


REGRESSION: dict[str, LossFunction] = {"mse": mse, "mae": mae, "huber": huber}
CLASSIFICATION: dict[str, LossFunction] = {
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": binary_cross_entropy,
}
NAMED = REGRESSION | CLASSIFICATION


def check_loss(loss: object) -> None:
    is_torch = str(getattr(loss, "__module__", "")).partition(".")[0] == "torch"
    if is_torch or not (callable(loss) or isinstance(loss, str)):
        raise TypeError(
            f"loss must be one of {checks.listing(NAMED)}, or a JAX function "
            f"f(prediction, target) of one example, but got {loss!r}."
        )
    if isinstance(loss, str):
        checks.choice("loss", loss, NAMED)


def class_count(output: Field) -> int:
    """The classes that cross entropy sees, along the last axis."""
    if not output.shape or output.shape[-1] < 2:
        raise ValueError(
            f'loss="cross_entropy" needs a logit for each class on the last axis, but a '
            f'prediction has shape {output.shape}. For one logit, use "binary_cross_entropy".'
        )
    return output.shape[-1]


def target_field(loss: Loss, output: Field, shape: tuple[int, ...], is_integer: bool) -> Field:
    """How targets of `shape` are matched to predictions. Only axes of size 1 may differ."""
    real = jnp.promote_types(output.dtype, np.float32)
    whole = jax.dtypes.canonicalize_dtype(int)
    same_shape = checks.squeezed(shape) == checks.squeezed(output.shape)

    if callable(loss):
        if same_shape:
            shape = output.shape
        elif math.prod(shape) == 1:
            shape = ()
        return Field(shape, whole if is_integer else real)

    expected = f"{output.shape}"
    if loss == "cross_entropy":
        classes = class_count(output)
        if checks.squeezed(shape) == checks.squeezed(output.shape[:-1]):
            return Field(output.shape[:-1], whole, _Labels(classes))
        if same_shape:
            return Field(output.shape, real, _Distributions(classes))
        expected = f"{output.shape[:-1]} for labels or {output.shape} for probabilities"
    elif same_shape:
        is_binary = loss == "binary_cross_entropy"
        return Field(output.shape, real, _Probabilities() if is_binary else None)
    elif is_integer and math.prod(shape) == 1:
        expected += '. For class labels, pass loss="cross_entropy"'
    raise ValueError(
        f"A target has shape {shape} and a prediction {output.shape}, which loss={loss!r} does "
        f"not broadcast. Apart from axes of size 1, a target's shape must be {expected}."
    )


@dataclasses.dataclass(frozen=True)
class _Labels:
    classes: int

    @property
    def message(self) -> str:
        return (
            f"The model has {self.classes} outputs, so labels must be integers from 0 to "
            f"{self.classes - 1}."
        )

    def violations(self, values: Batch) -> Batch:
        return (values < 0) | (values >= self.classes) | (values % 1 != 0)


@dataclasses.dataclass(frozen=True)
class _Probabilities:
    message = "Binary targets must lie between 0 and 1."

    def violations(self, values: Batch) -> Batch:
        return (values < 0) | (values > 1)


@dataclasses.dataclass(frozen=True)
class _Distributions:
    classes: int
    message = "Class probabilities must not be negative, and must sum to 1."

    def violations(self, values: Batch) -> Batch:
        values = values.reshape(len(values), -1, self.classes)
        return any_in_row(values < 0) | any_in_row(abs(values.sum(axis=2) - 1) > 0.01)
