"""Predictions and losses for every row."""

import numpy as np
from jax.sharding import Mesh

from jaxgrad._data.inputs import Inputs
from jaxgrad._engine.forward import loss_pass, prediction_pass
from jaxgrad._engine.job import prepare, prepare_with_loss
from jaxgrad._engine.probe import warn_if_chunks_matter
from jaxgrad._losses.kinds import Loss
from jaxgrad._surroundings import entry_point
from jaxgrad._tree import routing
from jaxgrad._types import ArrayData, Model, Subset


@entry_point
def predict(
    model: Model,
    x: Inputs,
    *,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """`model(x)` in evaluation mode, a chunk at a time. The model is not changed.

    Args:
        model: Any Flax or PyTorch module that maps a batch to a batch.
        x: The inputs, a dict of several that the model takes by keyword, a `Windows`, or a
            map-style `Dataset` of `x` or `(x, y)`.
        subset: The rows to take, as indices or a boolean mask. Results follow its order.
        chunk_size: The rows that the model sees at once. By default, chosen from its memory use.
        mesh: The devices to shard the rows over.
        progress: Whether to show a bar. By default, for long work in a terminal or notebook.

    Example:
        >>> jg.predict(model, x, subset=[3, 0]).shape
        (2, 1)
    """
    job = prepare(model, x, subset=subset, mesh=mesh)
    warn_if_chunks_matter(job, chunk_size)
    if routing.applies_to(job):
        return routing.predict(job, chunk_size, progress)
    return prediction_pass(job, chunk_size).run("predict", progress)


@entry_point
def losses(
    model: Model,
    x: Inputs,
    y: ArrayData | None = None,
    *,
    loss: Loss = "mse",
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """Each row's loss, in evaluation mode. The other options are those of `predict`.

    Args:
        y: The targets. Leave them out where `x` holds them.
        loss: "mse", "mae", "huber", "cross_entropy", "binary_cross_entropy", `Quantiles`, one of
            PyTorch's loss modules or functions, or a JAX function `f(prediction, target)` of one
            example, whose result is averaged.

    Raises:
        FloatingPointError: If a row's loss is not finite.

    Example:
        >>> jg.losses(model, x, y, loss="mae").shape
        (512,)
    """
    job = prepare_with_loss(model, x, y, loss, gradient=False, subset=subset, mesh=mesh)
    warn_if_chunks_matter(job, chunk_size)
    job.warn_if_loss_underflows(loss)
    if routing.applies_to(job):
        return routing.losses(job, chunk_size, progress)
    return loss_pass(job, chunk_size).run("losses", progress, finite="The loss")
