"""Gives a job its loss, in either library. This imports without torch."""

import dataclasses
from collections.abc import Callable, Collection

import jax
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import Wrt
from jaxgrad._data.columns import library_of
from jaxgrad._data.fields import Field
from jaxgrad._engine.job import Job
from jaxgrad._engine.losses import (
    ExampleLoss,
    arrays_in,
    example_loss,
    model_loss,
    warn_if_loss_overflows,
)
from jaxgrad._engine.masks import masked_loss
from jaxgrad._engine.watch import reach_of
from jaxgrad._losses.kinds import Criterion, KnownLoss
from jaxgrad._losses.targets import fit_targets
from jaxgrad._models.origins import stand_ins
from jaxgrad._torch.adoption import modules_in, parameters_of
from jaxgrad._torch.example import EXAMPLE_ROWS
from jaxgrad._torch.losses import refuse_leftovers, traced_in_either
from jaxgrad._torch.noting import storage_of, storages_read

CONSTANT_WEIGHTS = (
    "but only its prediction is differentiated. So those are constants: a penalty on them shows in "
    "the loss, and changes no gradient. Pass loss=Objective(f), for an f(model, x, y) that sees "
    "the model."
)


def with_loss(job: Job, known: KnownLoss, wrt: Wrt, *, gradient: bool) -> Job:
    loss, y_field, read = fitted_loss(known, job, wrt, gradient=gradient)
    if read and gradient and loss.trace is None:
        raise ValueError(
            f"The loss reads the model's own {checks.listing(read, 3)}, but only the model's "
            "output is differentiated. Pass loss=Objective(f), for an f(model, x, y) that sees the "
            "model. For an L2 penalty, weight_decay will do."
        )
    if read and gradient:
        checks.warn(f"The loss reads the model's own {checks.listing(read, 3)}, {CONSTANT_WEIGHTS}")
    warn_if_loss_overflows(loss, job.rows)
    rows = job.rows.typed(job.rows.x_field, y_field)
    return dataclasses.replace(job, rows=rows, known_loss=known, loss=loss)


def fitted_loss(
    known: KnownLoss, job: Job, wrt: Wrt, *, gradient: bool
) -> tuple[ExampleLoss, Field, list[str]]:
    """`traced_loss` on the job's own targets, with the form in which it takes them."""
    traits = job.network.traits
    if known == "model":  # It reads no targets, but a metric may.
        dtype = jax.dtypes.canonicalize_dtype(int if job.rows.y_is_integer else float)
        loss = model_loss(is_of_batch=job.packing.lacks_rows)
        return loss, Field(job.rows.y_shape or (), dtype), []
    target = fit_targets(traits, known, job.output, job.rows)

    def examples() -> np.ndarray:
        given = job.rows.example_targets(EXAMPLE_ROWS)
        return given if traits.loss_units is None else given.astype(float)

    loss, read = traced_loss(known, job, target, wrt, gradient=gradient, examples=examples)
    target = loss.target or target
    if job.rows.has_unknown_targets:
        return masked_loss(loss, known, job.output, target), target.with_nan(), read
    return loss, target, read


def traced_loss(
    known: KnownLoss,
    job: Job,
    target: Field,
    wrt: Wrt,
    *,
    gradient: bool,
    examples: Callable[[], np.ndarray] | None = None,
) -> tuple[ExampleLoss, list[str]]:
    """With the paths, among `wrt`, of the model's parameters that it read as it was traced.

    A loss in torch is run on the targets that `examples` gives, or else on some like `target`.
    """
    if known == "model":
        raise ValueError("It cannot be taken for other labels than those that the model is given.")
    if isinstance(known, str | Criterion):
        return example_loss(known, job.output, target, gradient=gradient), []
    examples = examples or (lambda: np.empty((0, *target.shape), target.dtype))
    with storages_read() as storages:
        loss = traced_in_either(known, job.packing, target, examples, gradient=gradient)
    if loss.trace is None:
        refuse_leftovers(known, [module for _, module in modules_in(job.model)])
    arrays = set(map(id, arrays_in(loss.trace) if loss.trace else ()))
    return loss, _parameters_read(known, job, wrt, arrays, storages)


def _parameters_read(
    known: KnownLoss, job: Job, wrt: Wrt, arrays: set[int], storages: Collection[object]
) -> list[str]:
    """Their paths, from the ids of the arrays and the storages of the tensors that a loss read."""
    network = job.network
    held = {id(leaf) for leaf in network.leaves} & arrays
    if not (held or storages):
        return []

    own = {id(each): each for each in parameters_of(job.model)}
    # A clone, such as a teacher, has variables of its own that hold the model's very arrays.
    variables = [each for each in reach_of(known).holders if isinstance(each, nnx.Param)]
    of_model = {id(v.get_raw_value()) for v in variables if id(v) in own}
    of_others = {id(v.get_raw_value()) for v in variables if id(v) not in own}
    held -= of_others - of_model
    tensors = [t for t in own.values() if library_of(t) == "torch" and storage_of(t) in storages]
    in_torch = {
        prefix + path
        for prefix, _, origin in stand_ins(job.model)
        for tensor in tensors
        for path in origin.paths(tensor)
    }
    params = network.parameters(wrt).get(network.leaves) if own else {}
    return [path for path, leaf in params.items() if id(leaf) in held or path in in_torch]
