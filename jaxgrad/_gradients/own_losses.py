"""What a loss of the user's takes a model's outputs for, where there are no targets to show it."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Leaves
from jaxgrad._data.fields import Field
from jaxgrad._engine.job import Job
from jaxgrad._engine.losses import ExampleLoss
from jaxgrad._engine.packing import Packing
from jaxgrad._engine.programs import call_compiled
from jaxgrad._losses.kinds import KnownLoss
from jaxgrad._models.outputs import usual
from jaxgrad._torch.loss_job import traced_loss
from jaxgrad._torch.losses import is_torchs


class Reading(NamedTuple):
    class_axis: int | None
    """Within a row, 0 or -1. None if the outputs are not shown to be those of rival classes."""
    takes_probabilities: bool
    loss: ExampleLoss | None
    """It takes a class for each label, or without classes a number for each output, if it can."""
    is_guess: bool = False
    """Whether the loss could not be run, so that only the outputs' shape was left to go by."""


class _Response(NamedTuple):
    """What a loss does on made-up outputs."""

    ignores_shift: bool
    takes_negatives: bool
    slope: np.ndarray


def reading_of(loss: KnownLoss, job: Job) -> Reading:
    """Outputs stand for classes if a label raises its own, or if only their differences count."""
    shape, last = job.output.shape, job.network.traits.last_op
    is_bounded = last in ("softmax", "sigmoid")
    axes = [axis for axis in (-1, 0)[: len(shape)] if shape[axis] > 1]
    for axis in axes:
        labels = Field(tuple(np.delete(shape, axis).tolist()), jax.dtypes.canonicalize_dtype(int))
        if (of_labels := _traced(loss, job, labels)) is None:
            continue
        # Being traced shows little, since a label may just have been broadcast.
        responses = {c: _response(of_labels, job, labels, c) for c in range(shape[axis])[-2:]}
        if all((each.slope.argmin(axis) == c).all() for c, each in responses.items()):
            takes_negatives = all(each.takes_negatives for each in responses.values())
            return Reading(axis, is_bounded or not takes_negatives, of_labels)

    values = Field(shape, jnp.promote_types(job.output.dtype, np.float32))
    if (of_values := _traced(loss, job, values)) is None:  # It may want the other outputs too.
        return Reading(axes[0] if axes else None, is_bounded, None, is_guess=True)
    response = _response(of_values, job, values, 1)
    is_bounded = is_bounded or not response.takes_negatives
    if axes and (response.ignores_shift or last in ("softmax", "log_softmax")):
        return Reading(axes[0], is_bounded, None)
    return Reading(None, is_bounded, of_values)


def _traced(loss: KnownLoss, job: Job, target: Field) -> ExampleLoss | None:
    # A function is written for all that the model returns, so it gets the prediction in its place.
    if not (usual(job.returned) or is_torchs(loss)):
        job = dataclasses.replace(job, packing=Packing(job.packing.outputs, job.returned.form))
    try:
        return traced_loss(loss, job, target, None, gradient=True)[0]
    except ValueError:
        return None


def _response(loss: ExampleLoss, job: Job, target: Field, fill: int) -> _Response:
    shape, dtype = job.output.shape, job.output.dtype
    # They may pass for probabilities, and are close enough that no hinge is flat.
    output = np.linspace(0.5, 0.4, math.prod(shape)).reshape(shape)
    outputs = np.stack([output, output - 1]).astype(dtype)
    arguments = list(loss.consts), outputs, np.full(target.shape, fill, target.dtype)

    def both(consts: Leaves, outputs: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.vmap(jax.value_and_grad(loss.bind(consts)), in_axes=(0, None))(outputs, y)

    found = call_compiled(both, *arguments, key=("loss on made-up outputs", loss.key))
    (plain, shifted), slopes = jax.device_get(found)
    return _Response(math.isclose(plain, shifted, rel_tol=0.02), math.isfinite(shifted), slopes[0])
