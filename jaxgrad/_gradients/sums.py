"""Sums over the rows' gradients: clipped, squared, or along one direction."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, Model, Params, PyTree, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.fields import Field
from jaxgrad._data.rows import Rows
from jaxgrad._data.tables import Table, TypedTable, as_table
from jaxgrad._door import prepare
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.jaxprs import coarsest_rounding
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import digest
from jaxgrad._engine.passes import Results, require_finite
from jaxgrad._engine.placement import place
from jaxgrad._gradients.derivatives import Example, Examples, example_pass, examples_pass
from jaxgrad._gradients.kernel import has_vanished
from jaxgrad._gradients.labels import LabelSpace
from jaxgrad._gradients.norms import in_model_order, mean_and_deviations, with_separate_labels
from jaxgrad._gradients.rows import RowGradients, unfused
from jaxgrad._gradients.terms import Dense, Factors
from jaxgrad._losses.kinds import KnownLoss, Loss, needs_targets
from jaxgrad._losses.targets import check_logits
from jaxgrad._models.layers import widened
from jaxgrad._torch.losses import known_loss
from jaxgrad._torch.signatures import signature_of

_COTANGENTS_AT_ONCE = 16
_LEAST_VARIANCE_OVER_ROUNDING = 1e5
"""Below this, the mean square less the squared mean would keep fewer than four digits."""
_RESCALE = "Rescale the inputs and targets, or enable float64 in JAX."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradMoments:
    """The result of `grad_moments`. The arrays have the paths and shapes of the parameters."""

    mean: dict[str, np.ndarray]
    """The mean of the rows' gradients."""
    mean_square: dict[str, np.ndarray]
    """The mean of each entry's square, which is the diagonal of the Fisher information."""
    noise_scale: float
    """The trace of the gradients' covariance, over the squared norm of their mean."""

    def __repr__(self) -> str:
        return f"GradMoments({len(self.mean)} parameters, noise scale {self.noise_scale:.4g})"


@entry_point
def grad_sum(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    clip: float | None = None,
    weights: ArrayData | None = None,
    loss: Loss = "mse",
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> dict[str, np.ndarray]:
    """The sum of the rows' gradients, in evaluation mode, with the paths and shapes of `grads`.

    It is the sum of `weight * min(1, clip / norm) * gradient`. The other options are those of
    `grad_norms`.

    Args:
        clip: Each row's gradient, by all of `wrt` together, is scaled to a norm of at most this.
        weights: A number of either sign for each row of `x`, in `subset` or not. It multiplies
            the gradient after clipping.

    Raises:
        FloatingPointError: If a row's gradient, or the sum, is not finite.

    Examples:
        >>> jg.grad_sum(model, x, y, clip=1.0)["head.kernel"].shape
        (64, 1)
    """
    if clip is not None and (clip := checks.number("clip", clip)) == 0:
        raise ValueError("clip must be above 0. To leave the gradients as they are, pass None.")
    table = None if weights is None else as_table("weights", weights)
    processes = place(mesh).processes
    with processes.agreement() as agreement:
        rows = as_rows(x, y, subset, signature=signature_of(model, known_loss(loss)))
        if table is not None and not len(table) == table.values.size == rows.total:
            raise ValueError(
                f"weights must have one number for each of the {rows.total} rows, in subset or "
                f"not, but has shape {table.values.shape}."
            )
        if processes.are_several:
            agreement.view = f"clip={clip}, weights {table and digest(table.values)[:8]}"
    job = prepare(model, rows, loss=loss, mesh=mesh, wrt=wrt)
    job.warn_if_loss_underflows()
    dtype = _real_dtype(job, wrt)
    job = dataclasses.replace(job, weights=_weights(table, job.rows, dtype))

    if clip is None:
        total = _fold(job, "grad_sum", _plain_sum, wrt, chunk_size, progress)
    else:
        limits = np.finfo(dtype)
        if clip < float(limits.tiny):
            raise ValueError(f"clip={clip} is too small for {dtype}. {_RESCALE}")
        job = dataclasses.replace(job, argument=np.asarray(min(clip, float(limits.max)), dtype))
        total, _ = _fold(job, "grad_sum", _clipped_sum, wrt, chunk_size, progress)
    return _as_result(job, total, "The sum")


@entry_point
def grad_moments(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    loss: Loss | None = None,
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> GradMoments:
    """The mean and the mean square of the rows' gradients, and their noise scale.

    With targets, in `y` or in `x` itself, `mean_square` is the diagonal of the empirical Fisher.
    Without any it is that of the true Fisher: the exact expectation over labels that are drawn
    from the model's predictions, or for a regression loss the sum of the squares of each output's
    gradient. The other options are those of `grad_norms`.

    Args:
        loss: By default "mse". Without targets it must be given, as for `expected_grad_norms`.

    Raises:
        FloatingPointError: If a row's gradient, or its square, is not finite.

    Examples:
        >>> moments = jg.grad_moments(model, x, y)
        >>> moments.mean_square["head.kernel"].shape, moments.noise_scale > 0
        ((64, 1), True)
    """
    known = known_loss("mse" if loss is None else loss)
    rows = as_rows(x, y, subset, signature=signature_of(model, known))
    if len(rows) == 0:
        raise ValueError("There are no rows, so their gradients have no mean.")
    if rows.y_shape is None and needs_targets(known):
        if loss is None:
            raise TypeError(
                "Without targets, grad_moments takes the expectation over the labels that the "
                'model predicts, so it needs the loss. Pass y, or loss="cross_entropy", "mse" or '
                "whichever the model is trained with."
            )
        return _expected_moments(model, rows, known, wrt, chunk_size, mesh, progress)
    job = prepare(model, rows, loss="mse" if loss is None else loss, mesh=mesh, wrt=wrt)
    job.warn_if_loss_underflows()
    mean, mean_square = _means(job, _moments, wrt, chunk_size, progress)
    result = _as_result(job, mean, "The mean"), _as_result(job, mean_square, "The mean square")

    signal = _squared_norm(mean)
    variance = _trace(mean_square) - signal
    if variance < _LEAST_VARIANCE_OVER_ROUNDING * np.finfo(_real_dtype(job, wrt)).eps * signal:
        variance = _variance(dataclasses.replace(job, argument=result[0]), wrt, chunk_size)
    return GradMoments(*result, _ratio(variance, signal))


@entry_point
def grad_dot(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    direction: Mapping[str, ArrayData],
    loss: Loss = "mse",
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """The inner product of each row's gradient with `direction`, with shape (n,).

    It is the rate at which the row's loss rises as the parameters move that way. The other options
    are those of `grad_norms`.

    Args:
        direction: An array or a tensor for each parameter of `wrt`, by path, as `grad_sum` gives.

    Raises:
        FloatingPointError: If a row's result is not finite.

    Examples:
        >>> direction = jg.grad_sum(model, x[:10], y[:10])
        >>> jg.grad_dot(model, x, y, direction=direction).shape
        (512,)
    """
    arrays = _read_direction(direction)
    job = prepare(model, x, y, loss, subset=subset, mesh=mesh, wrt=wrt)
    job.warn_if_loss_underflows()
    with job.placement.processes.agreement() as agreement:
        arrays = _fitted_direction(arrays, job.network.parameters(wrt).get(job.network.leaves))
        if job.placement.processes.are_several:
            agreement.view = f"direction {digest(*arrays.values())[:8]}"
    job = dataclasses.replace(job, argument=arrays)

    dots = example_pass(job, "dot", _quick_dot, wrt, chunk_size).run("grad_dot", progress)
    # Forward mode takes 0 times infinity where a backward pass may not, as in sqrt(relu(z)).
    if len(again := np.flatnonzero(~np.isfinite(dots))):
        backward = example_pass(job, "dot, backward", _backward_dot, wrt, chunk_size)
        dots[again] = backward.collect(job.rows.at(job.rows.positions(again)))
        require_finite("The gradient's product with direction", dots, job.rows, slice(0, len(dots)))
    return dots


# What is summed over a chunk.


def _plain_sum(examples: Examples) -> Params:
    """One backward pass for all the rows, as in training, where that gives the same."""

    def total(params: Params) -> jax.Array:
        return jnp.sum(examples.weights * examples.map(lambda example: example.loss_at(params)))

    if _needs_each_gradient(total, examples.params):
        return examples.map(Example.loss_row_gradient).weighted_sum(examples.weights)
    return unfused(lambda: jax.grad(total)(examples.params), examples.weights)


def _clipped_sum(examples: Examples) -> tuple[Params, jax.Array]:
    """With a number that is finite if every norm is, since the sum leaves the other rows out."""
    gradients = examples.map(Example.loss_row_gradient)
    total, norms = gradients.clipped_sum(examples.argument, examples.weights)
    return total, jnp.where(jnp.isfinite(norms).all(), 0, jnp.nan)


def _moments(examples: Examples) -> tuple[Params, Params]:
    return examples.map(Example.loss_row_gradient).moments(examples.weights)


@dataclasses.dataclass(frozen=True)
class _ExpectedMoments:
    """Equal ones share their programs."""

    labels: LabelSpace | None
    """None for a regression."""

    def cotangents(self, example: Example, output: jax.Array) -> jax.Array:
        """Their gradients' squares add up to the expected one. With labels, the mean is first."""
        if self.labels is None:
            return jnp.eye(len(output), dtype=output.dtype)
        return mean_and_deviations(self.labels, example, output).astype(output.dtype)

    def __call__(self, examples: Examples) -> tuple[Params, Params]:
        def every(example: Example) -> jax.Array:
            return self.cotangents(example, example.forward(example.params).ravel())

        count = jax.eval_shape(lambda: examples.map(every)).shape[1]
        turns = -(-count // _COTANGENTS_AT_ONCE)
        size = -(-count // turns)

        def of_turn(turn: int | jax.Array) -> tuple[Params, Params]:
            def some(example: Example, output: jax.Array) -> jax.Array:
                padded = jnp.pad(
                    self.cotangents(example, output), [(0, turns * size - count), (0, 0)]
                )
                return jax.lax.dynamic_slice_in_dim(padded, turn * size, size)

            def gradients(example: Example) -> RowGradients:
                return example.pulled_back_apart(functools.partial(some, example))

            each = examples.map(gradients)
            has_mean = (turn == 0) & (self.labels is not None)
            mean = jax.tree.map(lambda a: a[:, 0], each).weighted_sum(has_mean * examples.weights)
            as_rows = jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), each)
            return mean, as_rows.moments(jnp.repeat(examples.weights, size))[1]

        if turns == 1:
            return of_turn(0)
        zeros = jax.tree.map(lambda leaf: widened(jnp.zeros_like(leaf)), (examples.params,) * 2)
        add = lambda turn, total: jax.tree.map(jnp.add, total, of_turn(turn))
        return jax.lax.fori_loop(0, turns, add, zeros)


def _quick_dot(example: Example) -> jax.Array:
    """Forward mode keeps no activations, and needs no factors."""
    if _needs_each_gradient(example.loss_at, example.params):
        return _backward_dot(example)
    return jax.jvp(example.loss_at, (example.params,), (example.argument,))[1]


def _backward_dot(example: Example) -> jax.Array:
    return example.loss_row_gradient().dot(example.argument)


def _needs_each_gradient(loss: Callable[[Params], jax.Array], params: Params) -> bool:
    """Whether weights or a direction must wait until the backward pass has ended.

    Inside it they would be rounded to a layer's 16 bits, or meet a `custom_vjp`. That has no
    forward mode, and need not be linear, as when it clips.
    """
    jaxpr = jax.make_jaxpr(loss)(params).jaxpr
    is_narrow = any(leaf.dtype.itemsize < 4 for leaf in params.values())
    return (
        is_narrow
        or coarsest_rounding(jaxpr) > float(np.finfo(np.float32).eps)
        or _has_custom_vjp(jaxpr)
    )


def _has_custom_vjp(jaxpr: core.Jaxpr) -> bool:
    return any(
        eqn.primitive.name.startswith("custom_vjp")
        or any(map(_has_custom_vjp, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


# From the sums of chunks to results.


def _fold(
    job: Job,
    name: str,
    function: Callable[[Examples], PyTree],
    wrt: Wrt,
    chunk_size: int | None,
    progress: bool | None,
) -> PyTree:
    """The sum of `function` over the chunks, in float64. It raises for a row that spoils it."""
    if chunk_size is not None:  # A CPU adds up a chunk's rows one by one, in float32.
        chunk_size = min(chunk_size, 4 * job.placement.limits.chunk_rows * job.placement.size)
    summing = examples_pass(
        job, function, lambda each: Results(total=function(each)), wrt, chunk_size
    )
    with job.bar(progress, name, len(job.rows)) as bar, np.errstate(invalid="ignore"):
        total = summing.fold(job.rows, bar=bar)
    if all(np.isfinite(each).all() for each in jax.tree.leaves(total)):
        return total

    def norm(example: Example) -> jax.Array:
        if isinstance(function, _ExpectedMoments):
            gradient = example.pulled_back(functools.partial(function.cotangents, example))
        else:
            gradient = example.loss_gradient()
        return gradient.norms(careful=True)[1]

    example_pass(job, ("blame", function), norm, wrt, chunk_size).collect(
        job.rows, finite="The gradient"
    )
    raise FloatingPointError(
        f"Each row's gradient is finite, but a product or sum in {name} overflows. {_RESCALE}"
    )


def _means(
    job: Job,
    moments: Callable[[Examples], PyTree],
    wrt: Wrt,
    chunk_size: int | None,
    progress: bool | None,
) -> tuple[Params, Params]:
    total = _fold(job, "grad_moments", moments, wrt, chunk_size, progress)
    mean, mean_square = jax.tree.map(lambda each: each / len(job.rows), total)
    dtype, largest = _real_dtype(job, wrt), max(a.max(initial=0) for a in mean_square.values())
    if has_vanished(largest, dtype) and (largest > 0 or _squared_norm(mean) > 0):
        checks.warn(f"The gradients are so small that their squares vanish in {dtype}. {_RESCALE}")
    return mean, mean_square


def _expected_moments(
    model: Model,
    rows: Rows,
    loss: KnownLoss,
    wrt: Wrt,
    chunk_size: int | None,
    mesh: Mesh | None,
    progress: bool | None,
) -> GradMoments:
    job = prepare(model, rows, mesh=mesh, wrt=wrt)
    check_logits(job.network.traits, loss)
    job, labels = with_separate_labels(job, loss, chunk_size)
    mean, mean_square = _means(job, _ExpectedMoments(labels), wrt, chunk_size, progress)

    # Unless the loss weighs or smooths the classes, the mean is 0, and all of it here is rounding.
    if _squared_norm(mean) < (100 * np.finfo(_real_dtype(job, wrt)).eps) ** 2 * _trace(mean_square):
        mean = jax.tree.map(np.zeros_like, mean)
    signal = _squared_norm(mean)
    result = _as_result(job, mean, "The mean"), _as_result(job, mean_square, "The mean square")
    return GradMoments(*result, _ratio(max(_trace(mean_square) - signal, 0), signal))


def _variance(job: Job, wrt: Wrt, chunk_size: int | None) -> float:
    """About the job's argument. Rows that nearly agree differ by no product, so they are formed."""
    if len(job.rows) == 1:
        return 0.0

    def distance(example: Example) -> jax.Array:
        gaps = jax.tree.map(jnp.subtract, example.value_and_grad()[1], example.argument)
        return Factors.of([Dense(gap.ravel()) for gap in gaps.values()]).squared_norm()

    summed = lambda rows: Results(total=jnp.sum(rows.map(distance), where=rows.is_real))
    total = examples_pass(job, "variance", summed, wrt, chunk_size).fold(job.rows)
    return float(total) / len(job.rows)


def _squared_norm(arrays: Params) -> float:
    return sum(float(np.vdot(each, each).real) for each in arrays.values())


def _trace(diagonal: Params) -> float:
    return sum(float(each.sum().real) for each in diagonal.values())


def _ratio(variance: float, signal: float) -> float:
    if signal > 0:
        return variance / signal
    return math.inf if variance > 0 else math.nan


def _as_result(job: Job, sums: Params, what: str) -> dict[str, np.ndarray]:
    """In the model's order, and in its parameters' dtype but at least float32."""
    leaves = dict(zip(job.network.architecture.paths, job.network.leaves, strict=True))
    with np.errstate(over="ignore"):
        result = {p: np.asarray(a, _wide_dtype(leaves[p].dtype)) for p, a in sums.items()}
    for path, array in result.items():
        if not np.isfinite(array).all():
            raise FloatingPointError(f"{what} for {path!r} overflows {array.dtype}. {_RESCALE}")
    return in_model_order(job, result)


def _wide_dtype(*dtypes: np.dtype) -> np.dtype:
    return jnp.result_type(np.float32, *dtypes)


def _real_dtype(job: Job, wrt: Wrt) -> np.dtype:
    params = job.network.parameters(wrt).get(job.network.leaves)
    return np.finfo(_wide_dtype(*(each.dtype for each in params.values()))).dtype


# The user's weights and direction.


def _weights(table: Table | None, rows: Rows, dtype: np.dtype) -> TypedTable:
    """Their values are checked as they are read, like those of `x`."""
    if table is None:  # Ones, so that one program serves with weights and without.
        table = Table("weights", np.broadcast_to(np.ones((), dtype), rows.total))
    return TypedTable(table, Field((), dtype))


def _read_direction(direction: Mapping[str, ArrayData]) -> dict[str, np.ndarray]:
    if not isinstance(direction, Mapping) or not all(isinstance(key, str) for key in direction):
        raise TypeError(
            "direction must be a dict from the parameters' dotted paths to arrays, as grad_sum "
            f"returns, but got a {type(direction).__name__}."
        )
    arrays = {path: to_numpy(f"direction[{path!r}]", each) for path, each in direction.items()}
    for path, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.number):
            found = "None" if direction[path] is None else f"a {type(direction[path]).__name__}"
            raise TypeError(f"direction[{path!r}] must be an array of numbers, but is {found}.")
    return arrays


def _fitted_direction(direction: dict[str, np.ndarray], params: Params) -> dict[str, np.ndarray]:
    """With the parameters' paths and shapes, and their dtypes but at least float32."""
    if extra := [path for path in direction if path not in params]:
        raise ValueError(
            f"direction has {checks.listing(extra, 5)}, but the gradient is by "
            f"{checks.listing(params)}. Leave out what is frozen, unused or not in wrt."
        )
    if missing := [path for path in params if path not in direction]:
        raise ValueError(
            f"direction lacks {checks.listing(missing, 5)}. To move only the parameters that it "
            "has, pass wrt=list(direction)."
        )
    fitted = {}
    for path, leaf in params.items():
        given, dtype = direction[path], _wide_dtype(leaf.dtype)
        if given.shape != leaf.shape:
            is_transposed = given.shape == leaf.shape[::-1]
            hint = " A Flax kernel is (in, out), and PyTorch's weight (out, in)."
            raise ValueError(
                f"direction[{path!r}] has shape {given.shape}, but the parameter has shape "
                f"{leaf.shape}.{hint if is_transposed else ''}"
            )
        if np.iscomplexobj(given) and dtype.kind != "c":
            raise TypeError(f"direction[{path!r}] is complex, but the parameter is real.")
        with np.errstate(over="ignore"):
            fitted[path] = given.astype(dtype, copy=False)
        if not np.isfinite(fitted[path]).all():
            raise ValueError(f"direction[{path!r}] has values that are not finite in {dtype}.")
    return fitted
