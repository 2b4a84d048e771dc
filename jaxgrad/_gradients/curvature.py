"""K-FAC on factors: a curvature H with a block for each parameter, and gradients times H^-1/2.

A weight's block is the Kronecker product of two second moments, that of its layer's inputs and
that of its errors. Whitening each factor by its own moment whitens their product, so the result
is again a term, and its inner products are g^T H^-1 g'.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.machine import nbytes, require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Array, Leaves, PyTree, Wrt
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import Payload
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.passes import Chunk, Pass
from jaxgrad._engine.programs import FACTS
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.factors import Factors, factorize
from jaxgrad._gradients.terms import Dense, Outer, OuterSum, ScatteredRows, Term

# K-FAC on factors: a curvature H with a block for each parameter, and gradients times H^-1/2.

_WIDEST = 10_000
"""A wider factor, such as a vocabulary, keeps only the diagonal of its moment."""
_LEAST_PIVOT_OVER_ROUNDING = 100
"""How many times as large as its rounding error each pivot of a damped moment must be."""

Sides = tuple[Array, ...]
"""For each factor of a term, a matrix (groups, width, width) or its diagonal (groups, width)."""


def loss_gradient(example: Example) -> Factors:
    return factorize(example.value_and_grad)[1]


def layer_terms(example: Example) -> Factors:
    """The loss's gradient, in which only weights are products. A bias can happen to be one."""
    terms = loss_gradient(example).terms
    for i, leaf in enumerate(jax.tree.leaves(example.params)):
        if leaf.ndim < 2 and isinstance(term := terms[i], Outer | OuterSum):
            terms[i] = _as_sum(term).dense()
    return Factors.of(_with_biases_inside(terms, sorted(example.params)))


def _with_biases_inside(terms: list[Term], paths: list[str]) -> list[Term]:
    """A dense layer's bias is the weight of one more input, which is always 1.

    Its gradient is the layer's errors. A diagonal of its own would miss how those are correlated,
    which costs a fifth of the scores' rank correlation with retraining.
    """
    weights = {i: term for i, term in enumerate(terms) if isinstance(term, Outer)}
    vectors = {i: term.vector for i, term in enumerate(terms) if isinstance(term, Dense)}
    pairs = [(i, j) for i in weights for j in vectors if weights[i].errors is vectors[j]]
    # Layers whose outputs are added have the same errors. Each takes its own bias first.
    layers = [path.rpartition(".")[0] for path in paths]
    pairs.sort(key=lambda pair: layers[pair[0]] != layers[pair[1]])
    kept = dict(enumerate(terms))
    for i, j in pairs:
        if i in weights and j in kept:
            term = weights.pop(i)
            kept[i] = Outer(jnp.pad(term.inputs, (0, 1), constant_values=1), term.errors)
            del kept[j]
    return list(kept.values())


def moments(chunk: Factors, is_real: jax.Array) -> list[Sides]:
    """Each term's second moments, summed over the rows of a chunk.

    The steps of a sequence and the places of an image count as independent (Grosse and Martens,
    ICML 2016). So one factor is summed over them, and the other is averaged.
    """

    def moment(factor: jax.Array, *, diagonal: bool = False) -> jax.Array:
        factor = jnp.where(is_real[:, None, None, None], factor, 0)
        if diagonal or factor.shape[-1] > _WIDEST:
            return jnp.square(factor).sum(axis=(0, 2))
        return jnp.einsum("rgti,rgtj->gij", factor, factor)

    def sides(term: Term) -> Sides:
        if isinstance(term, Dense):
            return (moment(term.vector[:, None, None], diagonal=True),)
        if isinstance(term, ScatteredRows):  # Its inputs are one-hot, so their moment is diagonal.
            uses = jnp.zeros(term.count, term.values.dtype).at[term.ids].add(is_real[:, None])
            return uses[None] / term.ids.shape[1], moment(term.values[:, None])
        term = _as_sum(term)
        return moment(term.inputs) / term.inputs.shape[2], moment(term.errors)

    return [sides(term) for term in chunk.terms]


def inverse_root(moment: np.ndarray, damping: float, dtype: np.dtype) -> np.ndarray:
    """W with W W^T = (moment + damping * its mean eigenvalue)^-1, for each group.

    Where a moment is 0, so is every training row's gradient, and W is 0.
    """
    diagonal = moment if moment.ndim == 2 else np.diagonal(moment, axis1=1, axis2=2)
    mean = diagonal.mean(axis=1, keepdims=True)
    is_alive = mean > 0
    damped = np.where(is_alive, diagonal + damping * mean, 1)
    if moment.ndim == 2:
        return (is_alive / np.sqrt(damped)).astype(dtype)

    every = np.arange(moment.shape[1])
    moment[:, every, every] = damped  # In place, since a wide layer's takes hundreds of MiB.
    try:
        root = _inverse_of_lower(np.linalg.cholesky(moment)).swapaxes(1, 2)
        inflation = np.max(damped * np.einsum("gij,gij->gi", root, root))
    except np.linalg.LinAlgError:
        inflation = np.inf
    if inflation * np.finfo(dtype).eps * _LEAST_PIVOT_OVER_ROUNDING > 1:
        raise ValueError(
            f"damping={damping:g} is too small: a layer's inputs or errors are so correlated that "
            f"the inverse of their covariance is lost to rounding in {dtype}. Raise damping."
        )
    return np.multiply(root, is_alive[:, :, None], dtype=dtype, order="C")


def whitened_gradient(example: Example) -> Factors:
    """For a job whose argument is the `inverse_root` of each of the `moments`."""
    pairs = zip(layer_terms(example).terms, example.argument, strict=True)
    return Factors.of([_whitened(term, roots) for term, roots in pairs])


def _whitened(term: Term, roots: Sides) -> Term:
    if isinstance(term, Dense):
        return Dense(term.vector * roots[0][0])
    if isinstance(term, ScatteredRows):
        by_id, by_error = roots
        values = _times(term.values[None], by_error)[0] * by_id[0, term.ids, None]
        return dataclasses.replace(term, values=values)
    steps = _as_sum(term)
    inputs, errors = map(_times, (steps.inputs, steps.errors), roots)
    if isinstance(term, Outer):
        return Outer(inputs[0, 0], errors[0, 0])
    return OuterSum(inputs, errors)


def _times(factor: jax.Array, root: Array) -> jax.Array:
    return factor * root[:, None] if root.ndim == 2 else factor @ root


def _as_sum(term: Term) -> OuterSum:
    if isinstance(term, Outer):
        return OuterSum(term.inputs[..., None, None, :], term.errors[..., None, None, :])
    assert isinstance(term, OuterSum)
    return term


def _inverse_of_lower(lower: np.ndarray) -> np.ndarray:
    """In place, by halves. NumPy's general inverse does four times the work."""
    half = lower.shape[-1] // 2
    if half < 32:
        lower[:] = np.linalg.inv(lower)
    else:
        first = _inverse_of_lower(lower[:, :half, :half])
        second = _inverse_of_lower(lower[:, half:, half:])
        lower[:, half:, :half] = -(second @ lower[:, half:, :half] @ first)
    return lower


# The folding pass that estimates K-FAC's curvature over the training rows.

_COPIES = 10
"""Of the moments, in their own dtype: a block's, the sum in float64, and its factorisation."""
_BLOCKS_PER_REPORT = 16
_RESCALE = "Rescale the inputs and targets, or enable float64 in JAX."


def whitening(job: Job, wrt: Wrt, damping: float, chunk_size: int | None, bar: Bar) -> list[Sides]:
    """The `inverse_root` of each moment."""
    shapes = _shapes(job, wrt)
    with job.placement.processes.agreement():
        way_out = 'Leave the widest layers out with wrt=, or pass method="dot".'
        require_room(_COPIES * nbytes(shapes), "The covariances of the layers", way_out)
    if chunk_size is None and 8 * nbytes(shapes) > job.placement.limits.chunk_bytes:
        # No chunk is small enough to make room for these sums, so go by what the rows need.
        chunk_size = _norm_pass(job, wrt, None).chunk_size

    summing = example_pass(job, "moments", layer_terms, wrt, chunk_size, fold=moments)
    rows, structure = job.rows, jax.tree.structure(shapes)
    means = [np.zeros(each.shape) for each in jax.tree.leaves(shapes)]
    for part in spans(len(rows), _BLOCKS_PER_REPORT * summing.block_rows):
        with np.errstate(invalid="ignore"):  # Infinities of both signs are reported below.
            sums = summing.fold(rows.at(rows.positions(part)))
            for mean, total in zip(means, jax.tree.leaves(sums), strict=True):
                mean += total / len(rows)
        bar.advance(part.stop - part.start)

    if not all(np.isfinite(mean).all() for mean in means):
        _norm_pass(job, wrt, chunk_size).collect(rows, finite="The gradient")
        raise FloatingPointError(f"The squares of a layer's inputs or errors overflow. {_RESCALE}")
    pairs = list(zip(means, (each.dtype for each in jax.tree.leaves(shapes)), strict=True))
    if any(has_vanished(mean.max(), dtype) for mean, dtype in pairs):
        warn_if_out_of_range(job, wrt, chunk_size)
    roots = [inverse_root(mean, damping, dtype) for mean, dtype in pairs]
    return jax.tree.unflatten(structure, roots)


def has_vanished(square: float, dtype: np.dtype) -> bool:
    return square < 1e6 * np.finfo(dtype).tiny


def warn_if_out_of_range(job: Job, wrt: Wrt, chunk_size: int | None) -> None:
    """For squares that have vanished, which is right if the gradients are 0 too."""
    norms = _norm_pass(job, wrt, chunk_size).collect(job.rows)
    if norms.any() and has_vanished(float(norms.max()) ** 2, norms.dtype):
        checks.warn(
            f"The scores are not reliable: the gradients are at most {norms.max():.3g} in size, so "
            f"their squares are at the end of {norms.dtype}'s range. {_RESCALE}"
        )


def _norm_pass(job: Job, wrt: Wrt, chunk_size: int | None) -> Pass:
    def norm(example: Example) -> jax.Array:
        return loss_gradient(example).norms(careful=True)[1]

    return example_pass(job, "careful norm", norm, wrt, chunk_size)


def _shapes(job: Job, wrt: Wrt) -> PyTree:
    """Of the moments, before anything is compiled."""
    params = job.network.parameters(wrt)

    def of_a_row(leaves: Leaves, operands: Operands, payload: Payload) -> list[Sides]:
        x, y = job.gather(operands.source, payload)
        is_real = jnp.ones(job.placement.size, bool)
        chunk = Chunk(leaves, operands.loss, x, y, is_real, operands.argument)
        terms = jax.vmap(lambda x, y: layer_terms(Example(job, params, chunk, x, y)))(x, y)
        return moments(terms, is_real)

    payload = job.payload_shapes((job.placement.size,))
    key = "moments", job.key, params, job.network.gradient_key(job.rows.x_field, params)
    return FACTS.get(key, lambda: jax.eval_shape(of_a_row, job.leaves, job.operands, payload))
