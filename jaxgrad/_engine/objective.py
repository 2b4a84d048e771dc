"""An `Objective` as the engine takes it: what a network calls in the place of its model.

Such a network's input holds the targets too, and its prediction is the loss. So no score, sum or
step knows of it, and the model's arrays, paths and files are as for any other loss.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base.types import ModelInput, PyTree
from jaxgrad._data.fields import Field, InputForm, row_count
from jaxgrad._data.rows import Rows
from jaxgrad._losses.objective import Objective
from jaxgrad._models.layers import default_float

A_LOSS_FOR_EACH_ROW = (
    "It must give one array, with a loss for each row: leave out the mean over the batch. A term "
    "without rows, such as a penalty on the weights, is added to each."
)
_IN_TRAINING_MODE = (
    "This is only so in training mode. There a row's output under BatchNorm depends on the whole "
    "batch, and so has no slope of its own: build an MLP with batch_norm=False, or pass "
    "frozen_stats=True. A layer that changes its state, as dropout does, can be differentiated "
    "only as an argument: nnx.grad(lambda x, model: model(x).sum())(x, model)."
)


class Labelled(NamedTuple):
    """The input of such a network. As in every trace of a model, `x` comes last."""

    y: jax.Array | None
    x: ModelInput


@dataclasses.dataclass(frozen=True)
class BoundObjective:
    function: Callable[[Any, Any, Any, jax.Array | None], PyTree]
    """Of the Flax model, `x`, `y` and, in training mode, a random key."""
    target: Field | None
    """The form in which it takes `y`, if there is one."""
    inputs: InputForm | None = None
    """Likewise `x`, if that is known. The model's own says nothing, since it may get other rows."""
    draws: bool = False
    """Whether the function samples in evaluation mode too."""
    reached: frozenset[str] | None = None
    """If it was read from torch for training, the parameters that PyTorch gives a gradient."""

    def __call__(self, model: nnx.Module, given: Labelled, key: jax.Array | None) -> PyTree:
        # A metric is given the rows in the forms that the run's loss takes.
        x = self.inputs.conform(given.x) if self.inputs else given.x
        return self.function(model, x, self.target and self.target.conform(given.y), key)


def in_flax(objective: Objective, rows: Rows) -> BoundObjective:
    def losses(model: nnx.Module, x: ModelInput, y: jax.Array, key: jax.Array | None) -> jax.Array:
        try:
            values = objective.f(model, x, y)
        except Exception as error:  # The user's function may raise anything.
            # Evaluation mode is always traced first.
            cure = f"It is written in JAX, since this {type(model).__name__} is a Flax model."
            shapes = jax.tree.map(jnp.shape, (x, y))
            raise ValueError(
                f"The Objective fails on an x of shape {shapes[0]} and a y of {shapes[1]}, with "
                f"{type(error).__name__}: {error}\n{cure if key is None else _IN_TRAINING_MODE}"
            ) from error
        return by_row(values, row_count(x))

    return BoundObjective(losses, _as_given(rows))


def by_row(losses: object, rows: int) -> jax.Array:
    """Several losses for a row are averaged, as those of any other function are."""
    if not isinstance(losses, jax.Array) or losses.shape[:1] != (rows,):
        is_array = isinstance(losses, jax.Array)
        what = f"shape {jnp.shape(losses)}" if is_array else f"a {type(losses).__name__}"  # type: ignore[arg-type]
        raise ValueError(f"For {rows} rows, the Objective gives {what}. {A_LOSS_FOR_EACH_ROW}")
    return jnp.mean(losses.reshape(rows, -1), axis=1, dtype=jnp.result_type(losses, np.float32))


def _as_given(rows: Rows) -> Field | None:
    if rows.y_shape is None:
        return None
    kind = rows.example_targets(1).dtype.kind
    whole = jax.dtypes.canonicalize_dtype(bool if kind == "b" else int)
    return Field(rows.y_shape, whole if rows.y_is_integer else default_float())
