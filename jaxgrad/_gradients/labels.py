"""The labels that a row might get, for scores that are taken before it has one."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxgrad._engine.example_loss import criterion_loss
from jaxgrad._engine.job import Job
from jaxgrad._gradients.derivatives import Example
from jaxgrad._gradients.factors import Factors
from jaxgrad._losses.criteria import Criterion, Rule
from jaxgrad._losses.kinds import MULTICLASS, KnownLoss, class_count, kind_of
from jaxgrad._types import Shape


@dataclasses.dataclass(frozen=True)
class Labels:
    """How a model's flat output stands for one label. Equal ones share their programs."""

    kind: str
    output_shape: Shape
    is_plain: bool
    """Whether the loss is cross entropy on logits and no more. If not, the job's loss is asked."""

    def outcomes(self, example: Example, output: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each class's probability, and the loss's gradient by the output if it were the label."""
        probabilities = self.probabilities(output)
        if not self.is_plain:
            return probabilities, self._slopes(example, output, len(probabilities))
        if len(output) == 1:
            return probabilities, jnp.stack([probabilities[1:], -probabilities[:1]])
        is_label = jnp.eye(len(output), dtype=bool)
        others = jnp.where(is_label, 0, probabilities).sum(axis=1, keepdims=True)
        return probabilities, jnp.where(is_label, -others, probabilities)  # p - 1 would cancel.

    def probabilities(self, output: jax.Array) -> jax.Array:
        if self.kind in MULTICLASS:
            return jax.nn.softmax(output)
        if self.kind == "binary_probabilities":
            return jnp.concatenate([1 - output, output])
        return jax.nn.sigmoid(jnp.concatenate([-output, output]))

    def _slopes(self, example: Example, output: jax.Array, classes: int) -> jax.Array:
        shape = self.output_shape

        def loss(output: jax.Array, label: jax.Array) -> jax.Array:
            if self.kind in MULTICLASS:
                return example.loss(output.reshape(shape), label.reshape(shape[1:]))
            return example.loss(output.reshape(shape), label.reshape(shape).astype(output.dtype))

        return jax.vmap(jax.grad(loss), (None, 0))(output, jnp.arange(classes))


@dataclasses.dataclass(frozen=True)
class PredictedClassGradient:
    """The gradient of the loss if the model's own best guess were the label."""

    labels: Labels

    def __call__(self, example: Example) -> Factors:
        output, gradient = example.linearized()
        probabilities, cotangents = self.labels.outcomes(example, output)
        return gradient(cotangents[jnp.argmax(probabilities)])


def with_labels(job: Job, loss: KnownLoss) -> tuple[Job, Labels]:
    """For a classification loss. The job gains it, if `Labels` will ask for it."""
    kind = str(kind_of(loss))
    logits = class_count(loss, job.output) if kind in MULTICLASS else 1
    if math.prod(job.output.shape) != logits:
        raise ValueError(
            f"With loss={loss!r}, a prediction of shape {job.output.shape} stands for several "
            "labels, and an expectation over all their combinations is not supported. Pass "
            'loss="mse" for the norm of the Jacobian, or select with method="lcmd".'
        )
    if not isinstance(loss, Criterion) or _is_plain(loss):
        return job, Labels(kind, job.output.shape, is_plain=True)
    job = dataclasses.replace(job, loss=criterion_loss(loss, job.output))
    return job, Labels(kind, job.output.shape, is_plain=False)


def _is_plain(loss: Criterion) -> bool:
    has_weights = loss.weight is not None or loss.pos_weight is not None
    return not has_weights and loss.rule in (Rule("cross_entropy"), Rule("binary_cross_entropy"))
