"""Each row's gradient, or only its norm."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jax.sharding import Mesh

from jaxgrad._base.entry import entry_point
from jaxgrad._data.inputs import Inputs
from jaxgrad._engine.job import Job, prepare_with_loss
from jaxgrad._engine.passes import Pass, require_finite
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.factors import factorize
from jaxgrad._gradients.scores import NormScores, score_rows
from jaxgrad._losses.kinds import Loss
from jaxgrad._types import ArrayData, Model, Subset, Wrt


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradNorms:
    """The result of `grad_norms`. Each array has an entry for each row."""

    loss: np.ndarray
    norm: np.ndarray
    by_param: dict[str, np.ndarray] | None = None
    """The norm by each parameter alone, if it was asked for."""

    def __repr__(self) -> str:
        parts = [f"{len(self.norm):,} rows"]
        if len(self.norm):
            parts.append(f"mean loss {self.loss.mean():.4g}")
            parts.append(f"norms from {self.norm.min():.4g} to {self.norm.max():.4g}")
        if self.by_param is not None:
            parts.append(f"by {len(self.by_param)} parameters")
        return f"GradNorms({', '.join(parts)})"


@entry_point
def grad_norms(
    model: Model,
    x: Inputs,
    y: ArrayData | None = None,
    *,
    loss: Loss = "mse",
    wrt: Wrt = None,
    by_param: bool = False,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> GradNorms:
    """Each row's loss, and the Euclidean norm of its gradient, in evaluation mode.

    The result is the norm of `jax.vmap(jax.grad(...))`, or of one `backward()` an example in
    PyTorch, for every model. Dense layers' gradients are never formed. The other options are
    those of `losses`.

    Args:
        wrt: The parameters, by default all: a dotted path, a prefix of whole segments, a list of
            those, or an NNX filter. PyTorch's `weight` also names a `kernel` or `scale`. For a
            PyTorch module, also its own layers and parameters.
        by_param: Whether to give each parameter's own norm too.

    Raises:
        FloatingPointError: If a row's loss or norm is not finite.

    Example:
        >>> scores = jg.grad_norms(model, x, y, wrt="head.kernel")
        >>> scores.loss.shape, scores.norm.shape
        ((512,), (512,))
    """

    def norms(example: Example, careful: bool) -> NormScores:
        value, factors = factorize(example.value_and_grad)
        each, norm = factors.norms(careful=careful)
        by_path = dict(zip(sorted(example.params), each, strict=True))  # As JAX flattens a dict.
        return NormScores(norm, (value, by_path if by_param else None))

    job = prepare_with_loss(model, x, y, loss, subset=subset, mesh=mesh, wrt=wrt)
    job.warn_if_loss_underflows(loss)
    with job.bar(progress, "grad_norms", len(job.rows)) as bar:
        scores = score_rows(job, ("norms", bool(by_param)), norms, wrt, chunk_size, bar)
    require_finite("The loss or gradient norm", scores, job.rows, slice(0, len(job.rows)))
    norm, (value, each) = scores
    return GradNorms(value, norm, _in_model_order(job, each) if by_param else None)


@entry_point
def grads(
    model: Model,
    x: Inputs,
    y: ArrayData | None = None,
    *,
    loss: Loss = "mse",
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> dict[str, np.ndarray]:
    """Each row's gradient, as `{path: (n, *shape)}`: `jax.vmap(jax.grad(...))` in chunks.

    The options are those of `grad_norms`. Paths and shapes are the model's own: a Flax kernel is
    (in, out), and the weight of a PyTorch module (out, in). For more rows than fit in memory, use
    `iter_grads`.

    Example:
        >>> jg.grads(model, x, y, wrt="head")["head.kernel"].shape
        (512, 64, 1)
    """
    job = prepare_with_loss(model, x, y, loss, subset=subset, wrt=wrt)
    job.warn_if_loss_underflows(loss)
    way_out = (
        "Use iter_grads or grad_norms, or take fewer parameters with wrt= or rows with subset=."
    )
    gradients = _gradient_pass(job, wrt, chunk_size)
    result = gradients.run("grads", progress, finite="The gradient", way_out=way_out)
    return _in_model_order(job, result)


@entry_point
def iter_grads(
    model: Model,
    x: Inputs,
    y: ArrayData | None = None,
    *,
    loss: Loss = "mse",
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """`grads` a chunk at a time. Yields the rows' positions in `x`, and their gradients.

    All chunks use the weights that the model has at the time of this call.

    Example:
        >>> for rows, gradient in jg.iter_grads(model, x, y, wrt="head", chunk_size=300):
        ...     print(rows[0], gradient["head.kernel"].shape)
        0 (300, 64, 1)
        300 (212, 64, 1)
    """
    job = prepare_with_loss(model, x, y, loss, subset=subset, wrt=wrt)
    job.warn_if_loss_underflows(loss)
    gradients = _gradient_pass(job, wrt, chunk_size)

    def chunks() -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        with job.bar(progress, "iter_grads", len(job.rows)) as bar:
            for part, block in gradients.blocks(job.rows):
                positions, block = job.rows.positions(part), _in_model_order(job, block)
                for start in range(0, len(positions), gradients.chunk_size):
                    chunk = slice(start, start + gradients.chunk_size)
                    values = {path: array[chunk].copy() for path, array in block.items()}
                    require_finite("The gradient", values, job.rows.at(positions), chunk)
                    yield positions[chunk].copy(), values
                bar.advance(len(positions))

    return chunks()


def _gradient_pass(job: Job, wrt: Wrt, chunk_size: int | None) -> Pass:
    return example_pass(job, "grads", lambda example: example.value_and_grad()[1], wrt, chunk_size)


def _in_model_order(job: Job, by_path: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """JAX sorts a dict's keys as text, which puts `blocks.10` before `blocks.2`."""
    order = *job.network.traits.path_order, *job.network.architecture.paths
    return {path: by_path[path] for path in order if path in by_path}
