"""Scores that need no labels."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxgrad._data import checks
from jaxgrad._data.inputs import Inputs
from jaxgrad._engine.job import Job, prepare
from jaxgrad._engine.passes import require_finite
from jaxgrad._engine.targets import check_logits
from jaxgrad._gradients.derivatives import Example
from jaxgrad._gradients.factors import Factors
from jaxgrad._gradients.scores import Scores, score_rows
from jaxgrad._losses import NAMED, REGRESSION, class_count
from jaxgrad._surroundings import entry_point
from jaxgrad._types import Subset, Wrt


@entry_point
def expected_grad_norms(
    model: nnx.Module,
    x: Inputs,
    *,
    loss: str,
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
        loss: The name of the loss that the model is trained with.

    Example:
        >>> jg.expected_grad_norms(model, x, loss="mse").shape
        (512,)
    """
    checks.choice("loss", loss, NAMED)
    job = prepare(model, x, subset=subset, mesh=mesh)
    check_logits(job.network.traits, loss)
    return expected_norms(job, loss, wrt, chunk_size, progress)


def expected_norms(
    job: Job, loss: str, wrt: Wrt, chunk_size: int | None, progress: bool | None
) -> np.ndarray:
    if loss in REGRESSION:
        loss = "regression"
    else:
        require_one_label(job, loss)

    def score(example: Example, careful: bool) -> Scores:
        if loss == "regression":
            return Scores(example.jacobian().norms(careful=careful)[1])
        logits, gradient = example.linearized()
        probabilities, cotangents = _outcomes(logits)
        return Scores(probabilities @ jax.vmap(gradient)(cotangents).norms(careful=careful)[1])

    with job.bar(progress, "expected_grad_norms", len(job.rows)) as bar:
        norms = score_rows(job, ("expected", loss), score, wrt, chunk_size, bar).norm
    require_finite("The expected gradient norm", norms, job.rows, slice(0, len(job.rows)))
    return norms


def predicted_class_gradient(example: Example) -> Factors:
    """The gradient of the loss if the model's own best guess were the label."""
    logits, gradient = example.linearized()
    probabilities, cotangents = _outcomes(logits)
    return gradient(cotangents[jnp.argmax(probabilities)])


def require_one_label(job: Job, loss: str) -> None:
    logits = class_count(job.output) if loss == "cross_entropy" else 1
    if np.prod(job.output.shape) != logits:
        raise ValueError(
            f"With loss={loss!r}, a prediction of shape {job.output.shape} stands for several "
            "labels, and an expectation over all their combinations is not supported. Pass "
            'loss="mse" for the norm of the Jacobian, or select with method="lcmd".'
        )


def _outcomes(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each class's probability, and the loss's gradient by the logits if it were the label."""
    if len(logits) == 1:
        p, q = jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)
        return jnp.concatenate([q, p]), jnp.stack([p, -q])
    p, is_label = jax.nn.softmax(logits), jnp.eye(len(logits), dtype=bool)
    others = jnp.where(is_label, 0, p)
    return p, jnp.where(is_label, -others.sum(axis=1, keepdims=True), p)  # p - 1 would cancel.
