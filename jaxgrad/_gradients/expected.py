"""Scores that need no labels."""

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgrad._data.inputs import Inputs
from jaxgrad._engine.job import Job, prepare
from jaxgrad._engine.passes import require_finite
from jaxgrad._engine.targets import check_logits
from jaxgrad._gradients.derivatives import Example
from jaxgrad._gradients.labels import with_labels
from jaxgrad._gradients.scores import Scores, score_rows
from jaxgrad._losses.kinds import CLASSIFICATION, REGRESSION, KnownLoss, Loss, kind_of, require_kind
from jaxgrad._surroundings import entry_point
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
    a regression loss it is the Frobenius norm of the outputs' Jacobian by the parameters. The
    other options are those of `grad_norms`.

    Args:
        loss: The loss that the model is trained with, by name or as PyTorch's.

    Example:
        >>> jg.expected_grad_norms(model, x, loss="mse").shape
        (512,)
    """
    known = known_loss(loss)
    require_kind("loss", known, (*REGRESSION, *CLASSIFICATION))
    job = prepare(model, x, subset=subset, mesh=mesh)
    check_logits(job.network.traits, known)
    return expected_norms(job, known, wrt, chunk_size, progress)


def expected_norms(
    job: Job, loss: KnownLoss, wrt: Wrt, chunk_size: int | None, progress: bool | None
) -> np.ndarray:
    labels = None
    if kind_of(loss) in CLASSIFICATION:
        job, labels = with_labels(job, loss)

    def score(example: Example, careful: bool) -> Scores:
        if labels is None:
            return Scores(example.jacobian().norms(careful=careful)[1])
        output, gradient = example.linearized()
        probabilities, cotangents = labels.outcomes(example, output)
        return Scores(probabilities @ jax.vmap(gradient)(cotangents).norms(careful=careful)[1])

    with job.bar(progress, "expected_grad_norms", len(job.rows)) as bar:
        norms = score_rows(job, ("expected", labels), score, wrt, chunk_size, bar).norm
    require_finite("The expected gradient norm", norms, job.rows, slice(0, len(job.rows)))
    return norms
