"""What can be told of a loss without running it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.fields import Field
from jaxgrad._losses.criteria import Criterion

# The named losses, each of one example.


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


NAMED = {
    "mse": mse,
    "mae": mae,
    "huber": huber,
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": binary_cross_entropy,
}


# The loss that makes a model predict quantiles.


@dataclasses.dataclass(frozen=True, init=False)
class Quantiles:
    """The pinball loss, to pass as `loss=`. The output has a last axis with one entry per level.

    For a level q and an error e = target - prediction, it is `max(q * e, (q - 1) * e)`, averaged
    over the levels and the targets. Each level is fitted by itself, so predictions may cross.

    Example:
        >>> bands = jg.MLP(2, 3, rngs=nnx.Rngs(0))
        >>> history = jg.fit(bands, x, y, loss=jg.Quantiles([0.1, 0.5, 0.9]), epochs=2)
        >>> low, median, high = jg.predict(bands, x).T
    """

    levels: tuple[float, ...]
    """Rising numbers between 0 and 1."""

    def __init__(self, levels: Iterable[float]) -> None:
        if not isinstance(levels, Iterable):
            raise TypeError(f"levels must be a list, such as [0.1, 0.5, 0.9], but got {levels!r}.")
        values = tuple(checks.number("A quantile's level", level, below=1) for level in levels)
        if not values or any(a >= b for a, b in itertools.pairwise((0, *values))):
            raise ValueError(f"levels must rise, from above 0 to below 1, but got {list(values)}.")
        object.__setattr__(self, "levels", values)

    def __call__(self, prediction: jax.Array, target: jax.Array) -> jax.Array:
        error = jnp.expand_dims(target, -1) - prediction.reshape(*target.shape, len(self.levels))
        slopes = jnp.asarray(self.levels, error.dtype) - (error < 0)
        return jnp.mean(jnp.where(error == 0, 0, slopes) * error)


# What can be told of a loss without running it.

LossFunction: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

Loss: TypeAlias = str | LossFunction | External
"""What users pass as `loss`: a name, a JAX function of one example, or one of PyTorch's losses."""

KnownLoss: TypeAlias = str | LossFunction | Criterion
"""A `Loss` that has been checked and, if it was PyTorch's, read."""

POINT_REGRESSION = ("mse", "mae", "huber", "smooth_l1")
REGRESSION = (*POINT_REGRESSION, "quantiles")
MULTICLASS = ("cross_entropy", "nll")
BINARY = ("binary_cross_entropy", "binary_probabilities")
CLASSIFICATION = (*MULTICLASS, *BINARY)


def kind_of(loss: KnownLoss) -> str | None:
    """One of the kinds above, or None for a function of the user's."""
    if isinstance(loss, Criterion):
        return loss.rule.kind
    if isinstance(loss, Quantiles):
        return "quantiles"
    return loss if isinstance(loss, str) else None


def class_axis(loss: KnownLoss) -> int:
    """Within a row. PyTorch's losses keep PyTorch's convention."""
    return 0 if isinstance(loss, Criterion) else -1


def class_count(loss: KnownLoss, output: Field) -> int:
    axis = class_axis(loss)
    if not output.shape or output.shape[axis] < 2:
        where = "axis 1" if axis == 0 else "the last axis"
        raise ValueError(
            f"loss={loss!r} needs a logit for each class on {where}, but a prediction has shape "
            f'{output.shape}. For one logit, use "binary_cross_entropy".'
        )
    return output.shape[axis]


def require_kind(name: str, loss: KnownLoss | None, kinds: tuple[str, ...]) -> None:
    """For functions that need to know what a loss is for. `name` opens the error."""
    if loss is None or kind_of(loss) not in kinds:
        names = [kind for kind in kinds if kind in NAMED]
        raise ValueError(
            f"{name} must be one of {checks.listing(names)}, or such a loss of PyTorch's, but got "
            f"{loss!r}."
        )
