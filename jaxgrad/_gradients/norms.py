"""The norm of each row's gradient, with or without its label, and the gradients themselves."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Model, PyTree, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.rows import Rows
from jaxgrad._door import prepare
from jaxgrad._engine.inputs import Inputs, Targets
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import Pass, require_finite
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.jaxpr import factorize
from jaxgrad._gradients.labels import LabelSpace, with_labels
from jaxgrad._losses.kinds import REGRESSION, Criterion, KnownLoss, Loss, kind_of
from jaxgrad._losses.objective import refuse_objective
from jaxgrad._losses.targets import check_logits
from jaxgrad._torch.losses import known_loss


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradNorms:
    """The result of `grad_norms`. Each array has an entry for each row."""

    loss: np.ndarray
    """The loss, in evaluation mode."""
    norm: np.ndarray
    """The Euclidean norm of the gradient, by all of `wrt` together."""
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
    y: Targets = None,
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

    Examples:
        >>> scores = jg.grad_norms(model, x, y, wrt="head.kernel")
        >>> scores.loss.shape, scores.norm.shape
        ((512,), (512,))
    """

    def norms(example: Example, careful: bool) -> _Scores:
        value, factors = factorize(example.value_and_grad)
        each, norm = factors.norms(careful=careful)
        by_path = dict(zip(sorted(example.params), each, strict=True))  # As JAX flattens a dict.
        return _Scores(norm, (value, by_path if by_param else None))

    job = prepare(model, x, y, loss, subset=subset, mesh=mesh, wrt=wrt)
    job.warn_if_loss_underflows()
    with job.bar(progress, "grad_norms", len(job.rows)) as bar:
        scores = _score_rows(job, ("norms", bool(by_param)), norms, wrt, chunk_size, bar)
    require_finite("The loss or gradient norm", scores, job.rows, slice(0, len(job.rows)))
    norm, (value, each) = scores
    return GradNorms(value, norm, in_model_order(job, each) if by_param else None)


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
        loss: The loss that the model is trained with. One of your own must take a class as its
            target, and the outputs as logits or probabilities.

    Examples:
        >>> jg.expected_grad_norms(model, x, loss="mse").shape
        (512,)
    """
    known = known_loss(loss)
    refuse_objective("expected_grad_norms", known, "Use grad_norms, where it needs no y.")
    job = prepare(model, x, subset=subset, mesh=mesh, wrt=wrt)
    check_logits(job.network.traits, known)
    return expected_norms(job, known, wrt, chunk_size, progress)


def value_and_grad_norm(
    fun: Callable[..., jax.Array],
) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Like `jax.value_and_grad(fun)`, but with the gradient's Euclidean norm in its place.

    The norm is that of the whole gradient, for any function. It is fast because the gradient of
    a dense layer's weight is never formed. Write `fun` for one example, then apply `jax.vmap`
    and `jax.jit`.

    Args:
        fun: `fun(params, *example)` returns a scalar. `params` is any pytree, such as a dict or
            a Linen or Equinox model. Leaves that are not floating-point arrays are held fixed.

    Examples:
        >>> def loss(params, x, y):
        ...     return jnp.sum((x @ params["w"] - y) ** 2)
        >>> score = jax.jit(jax.vmap(jg.value_and_grad_norm(loss), in_axes=(None, 0, 0)))
        >>> value, norm = score({"w": jnp.zeros((2, 1))}, jnp.array([[3.0, 4.0]]), jnp.ones(1))
        >>> print(value, norm)
        [1.] [10.]
    """
    require_function(fun)

    def value_and_norm(
        params: PyTree, *args: PyTree, **kwargs: PyTree
    ) -> tuple[jax.Array, jax.Array]:
        value, factors = factorize(by_floats(lambda params: fun(params, *args, **kwargs), params))
        return value, _root(factors.squared_norm())

    return value_and_norm


def require_function(fun: object) -> None:
    if not callable(fun):
        raise TypeError(f"fun must be a function fun(params, *example), but got {fun!r}.")


def by_floats(
    fun: Callable[[PyTree], jax.Array], params: PyTree
) -> Callable[[], tuple[jax.Array, dict[int, jax.Array]]]:
    """What gives the value, and the gradient by each floating-point leaf, under its number."""
    leaves, treedef = jax.tree.flatten(params)
    varying = {i: leaf for i, leaf in enumerate(leaves) if _is_inexact(leaf)}
    if not varying:
        raise TypeError("params holds no floating-point array to take the gradient by.")

    def scalar(varying: dict[int, jax.Array]) -> jax.Array:
        merged = [varying.get(i, leaf) for i, leaf in enumerate(leaves)]
        return fun(jax.tree.unflatten(treedef, merged))

    return lambda: jax.value_and_grad(scalar)(varying)


@entry_point
def grads(
    model: Model,
    x: Inputs,
    y: Targets = None,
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

    Examples:
        >>> jg.grads(model, x, y, wrt="head")["head.kernel"].shape
        (512, 64, 1)
    """
    job = prepare(model, x, y, loss, subset=subset, wrt=wrt)
    job.warn_if_loss_underflows()
    way_out = (
        "Use iter_grads or grad_norms, or take fewer parameters with wrt= or rows with subset=."
    )
    gradients = _gradient_pass(job, wrt, chunk_size)
    result = gradients.run("grads", progress, finite="The gradient", way_out=way_out)
    return in_model_order(job, result)


@entry_point
def iter_grads(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    loss: Loss = "mse",
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """`grads` a chunk at a time. Yields the rows' positions in `x`, and their gradients.

    All chunks use the weights that the model has at the time of this call.

    Examples:
        >>> for rows, gradient in jg.iter_grads(model, x, y, wrt="head", chunk_size=300):
        ...     print(rows[0], gradient["head.kernel"].shape)
        0 (300, 64, 1)
        300 (212, 64, 1)
    """
    job = prepare(model, x, y, loss, subset=subset, wrt=wrt)
    job.warn_if_loss_underflows()
    gradients = _gradient_pass(job, wrt, chunk_size)

    # An inner generator, so that the checks above run at this call and not at the first `next`.
    def chunks() -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        with job.bar(progress, "iter_grads", len(job.rows)) as bar:
            for part, block in gradients.blocks(job.rows):
                positions, block = job.rows.positions(part), in_model_order(job, block)
                for start in range(0, len(positions), gradients.chunk_size):
                    chunk = slice(start, start + gradients.chunk_size)
                    # Copies, so that a chunk which the caller keeps does not keep its block.
                    values = {path: array[chunk].copy() for path, array in block.items()}
                    require_finite("The gradient", values, job.rows.at(positions), chunk)
                    yield positions[chunk].copy(), values
                bar.advance(len(positions))

    return chunks()


def expected_norms(
    job: Job, loss: KnownLoss, wrt: Wrt, chunk_size: int | None, progress: bool | None
) -> np.ndarray:
    """`expected_grad_norms` of a job's rows."""
    job, labels = with_separate_labels(job, loss, chunk_size)

    def score(example: Example, careful: bool) -> _Scores:
        if labels is None:
            return _Scores(example.jacobian().norms(careful=careful)[1])
        if labels.count > 1:  # The mean norm would take every combination of their classes.
            spread = functools.partial(mean_and_deviations, labels, example)
            return _Scores(example.pulled_back(spread).norms(careful=careful)[1])
        # One forward pass, and a backward pass for each class.
        output, gradient = example.linearized()
        norms = jax.vmap(gradient)(labels.slopes(example, output)).norms(careful=careful)[1]
        return _Scores(labels.probabilities(output)[0] @ norms)

    with job.bar(progress, "expected_grad_norms", len(job.rows)) as bar:
        norms = _score_rows(job, ("expected", labels), score, wrt, chunk_size, bar).norm
    require_finite("The expected gradient norm", norms, job.rows, slice(0, len(job.rows)))
    return norms


def mean_and_deviations(labels: LabelSpace, example: Example, output: jax.Array) -> jax.Array:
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


def with_separate_labels(
    job: Job, loss: KnownLoss, chunk_size: int | None
) -> tuple[Job, LabelSpace | None]:
    """The labels that an expectation is taken over, one by one. A regression has none."""
    if kind_of(loss) in REGRESSION:
        return job, None
    job, labels = with_labels(job, loss, chunk_size)
    _require_separate(loss, labels)
    return job, labels


def _require_separate(loss: KnownLoss, labels: LabelSpace) -> None:
    if labels.count > 1 and labels.is_own:
        raise ValueError(
            f"A prediction of shape {labels.output_shape} stands for several labels, which "
            f"{loss!r} may weigh against each other, so the expectation would take all their "
            'combinations. Pass loss="cross_entropy".'
        )
    if labels.count == 1 or labels.class_axis is None or not isinstance(loss, Criterion):
        return
    ignores_a_class = 0 <= loss.rule.ignore_index < labels.output_shape[labels.class_axis]
    if loss.rule.reduction == "mean" and (loss.weight is not None or ignores_a_class):
        raise ValueError(
            f"A prediction of shape {labels.output_shape} stands for several labels, and "
            f"{loss!r} divides by the sum of their classes' weights, so the expectation would "
            'take all their combinations. Give the loss reduction="sum".'
        )


class _Scores(NamedTuple):
    norm: PyTree
    others: PyTree = None


def _score_rows(
    job: Job,
    name: Hashable,
    score: Callable[..., _Scores],
    wrt: Wrt,
    chunk_size: int | None,
    bar: Bar,
) -> _Scores:
    """`score(example, careful)` for each row, right over the whole range of its dtype.

    The quick way sums squares. The rare rows whose squares leave the range are done again.
    """

    def scores_of(rows: Rows, careful: bool, bar: Bar | None) -> _Scores:
        function = functools.partial(score, careful=careful)
        return example_pass(job, (name, careful), function, wrt, chunk_size).collect(rows, bar=bar)

    scores = scores_of(job.rows, False, bar)
    norms = scores.norm
    smallest = 1e4 * np.sqrt(np.finfo(norms.dtype).tiny)  # What is lost below it would not show.
    if smallest <= norms.min(initial=np.inf) and np.isfinite(norms.max(initial=0)):
        return scores
    # A norm of 0 is done again too, since it may be a square that vanished.
    again = np.flatnonzero((norms < smallest) | ~np.isfinite(norms))
    better = scores_of(job.rows.at(job.rows.positions(again)), True, None)
    for whole, part in zip(jax.tree.leaves(scores), jax.tree.leaves(better), strict=True):
        whole[again] = part
    return scores


def _gradient_pass(job: Job, wrt: Wrt, chunk_size: int | None) -> Pass:
    return example_pass(job, "grads", lambda example: example.value_and_grad()[1], wrt, chunk_size)


def in_model_order(job: Job, by_path: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """JAX sorts a dict's keys as text, which puts `blocks.10` before `blocks.2`."""
    order = *job.network.traits.path_order, *job.network.architecture.paths
    return {path: by_path[path] for path in order if path in by_path}


def _root(square: jax.Array) -> jax.Array:
    """A square root whose own derivative at 0 is 0, not NaN."""
    is_zero = square == 0
    # The inner `where` is needed too: the branch that is not taken is still differentiated.
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, square)))


def _is_inexact(leaf: object) -> bool:
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float)
