"""What can be told of a loss without running it."""

from collections.abc import Callable
from typing import TypeAlias

import jax

from jaxgrad._base import checks
from jaxgrad._data.fields import Field
from jaxgrad._losses.criteria import Criterion
from jaxgrad._losses.named import NAMED
from jaxgrad._losses.quantiles import Quantiles
from jaxgrad._types import External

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
