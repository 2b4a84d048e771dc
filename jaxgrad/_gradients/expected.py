"""Scores that need no labels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._base.entry import entry_point
from jaxgrad._data.inputs import Inputs
from jaxgrad._engine.job import Job, prepare
from jaxgrad._engine.passes import require_finite
from jaxgrad._engine.targets import check_logits
from jaxgrad._gradients.derivatives import Example
from jaxgrad._gradients.labels import LabelSpace, with_labels
from jaxgrad._gradients.scores import NormScores, score_rows
from jaxgrad._losses.criteria import Criterion
from jaxgrad._losses.kinds import CLASSIFICATION, REGRESSION, KnownLoss, Loss, kind_of, require_kind
from jaxgrad._torch.losses import known_loss
from jaxgrad._types import Model, Subset, Wrt


@entry_point
def expected_grad_norms(
    model: Model,
    x: Inputs,
    *,
    loss: Loss,
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """How large each row's gradient is expected to be, before its label is known.

    For a classification loss it is the sum over classes c of `p_c * norm(grad loss(x, c))`. For
    a row with several labels it is the root of the expected squared norm, with each label drawn
    independently. For a regression loss it is the Frobenius norm of the outputs' Jacobian by the
    parameters. The other options are those of `grad_norms`.

    Args:
        loss: The loss that the model is trained with, by name or as PyTorch's.

    Example:
        >>> jg.expected_grad_norms(model, x, loss="mse").shape
        (512,)
    """
    known = known_loss(loss)
    require_kind("loss", known, (*REGRESSION, *CLASSIFICATION))
    job = prepare(model, x, subset=subset, mesh=mesh, wrt=wrt)
    check_logits(job.network.traits, known)
    return expected_norms(job, known, wrt, chunk_size, progress)


def expected_norms(
    job: Job, loss: KnownLoss, wrt: Wrt, chunk_size: int | None, progress: bool | None
) -> np.ndarray:
    labels = None
    if kind_of(loss) in CLASSIFICATION:
        job, labels = with_labels(job, loss, chunk_size)
        _require_separate_labels(loss, labels)

    def score(example: Example, careful: bool) -> NormScores:
        if labels is None:
            return NormScores(example.jacobian().norms(careful=careful)[1])
        if labels.count > 1:
            spread = functools.partial(_mean_and_deviations, labels, example)
            return NormScores(example.pulled_back(spread).norms(careful=careful)[1])
        output, gradient = example.linearized()
        norms = jax.vmap(gradient)(labels.slopes(example, output)).norms(careful=careful)[1]
        return NormScores(labels.probabilities(output)[0] @ norms)

    with job.bar(progress, "expected_grad_norms", len(job.rows)) as bar:
        norms = score_rows(job, ("expected", labels), score, wrt, chunk_size, bar).norm
    require_finite("The expected gradient norm", norms, job.rows, slice(0, len(job.rows)))
    return norms


def _mean_and_deviations(labels: LabelSpace, example: Example, output: jax.Array) -> jax.Array:
    """Cotangents whose gradients' squared norms add up to the expected squared norm.

    The labels are independent, so E |g|^2 = |E g|^2 + the variance that each label adds.
    """
    shares = labels.probabilities(output).T[:, :, None]
    slopes = jax.vmap(labels.by_label)(labels.slopes(example, output))
    mean = jnp.sum(shares * slopes, axis=0)
    deviations = jnp.sqrt(shares) * (slopes - mean)
    if len(shares) == 2:  # The two deviations are parallel, so one backward pass serves both.
        deviations = jnp.sqrt(shares[:1] * shares[1:]) * (slopes[1:] - slopes[:1])
    each_alone = jnp.eye(labels.count)[:, None, :, None] * deviations
    return jax.vmap(labels.flat)(jnp.concatenate([mean[None], each_alone.reshape(-1, *mean.shape)]))


def _require_separate_labels(loss: KnownLoss, labels: LabelSpace) -> None:
    if labels.count == 1 or labels.class_axis is None or not isinstance(loss, Criterion):
        return
    ignores_a_class = 0 <= loss.rule.ignore_index < labels.output_shape[labels.class_axis]
    if loss.rule.reduction == "mean" and (loss.weight is not None or ignores_a_class):
        raise ValueError(
            f"A prediction of shape {labels.output_shape} stands for several labels, and "
            f"{loss!r} divides by the sum of their classes' weights, so the expectation would "
            'take all their combinations. Give the loss reduction="sum".'
        )
