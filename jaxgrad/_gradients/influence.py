"""How much each training row helps or hurts the loss of other rows: g^T H^-1 g'.

H is K-FAC's curvature, with a block for each parameter. A weight's block is the Kronecker product
of two second moments, that of its layer's inputs and that of its errors. Whitening each factor by
its own moment whitens their product, so H^-1/2 g is again a term, and the scores are its plain
inner products.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.machine import nbytes, require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.threads import run_ahead
from jaxgrad._base.types import Array, ArrayData, Leaves, Model, PyTree, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.datasets import Dataset, is_dataset
from jaxgrad._data.indices import spans
from jaxgrad._data.lengths import at_same_lengths
from jaxgrad._data.named_columns import are_names, is_frame
from jaxgrad._data.roles import is_name
from jaxgrad._data.rows import Payload, require_same_order
from jaxgrad._data.torch_data import is_loader
from jaxgrad._door import prepare
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.passes import Chunk, Pass, Results, rows_of
from jaxgrad._engine.placement import place
from jaxgrad._engine.programs import FACTS, call_compiled
from jaxgrad._gradients.derivatives import Example, Examples, Gradient, example_pass, examples_pass
from jaxgrad._gradients.kernel import GROUP_ROWS, Embedded, Embedding, has_vanished, require_alike
from jaxgrad._gradients.one_length import with_same_gradients
from jaxgrad._gradients.terms import Dense, Factors, Outer, OuterSum, ScatteredRows, Term
from jaxgrad._losses.kinds import Loss
from jaxgrad._torch.signatures import signature_of
from jaxgrad._windows.windows import Windows

Queries = tuple[Inputs, ArrayData] | Windows | Dataset
_Sides = tuple[Array, ...]
"""For each factor of a term, a matrix (groups, width, width) or its diagonal (groups, width)."""

_CALLS_AHEAD = 4
_KEPT_BYTES = 2**30
"""Of factors on each device. If the shorter side has more, the longer is read again."""
_WIDEST = 10_000
"""A wider factor, such as a vocabulary, keeps only the diagonal of its moment."""
_LEAST_PIVOT_OVER_ROUNDING = 100
"""How many times as large as its rounding error each pivot of a damped moment must be."""
_COPIES = 10
"""Of the moments, in their own dtype: a block's, the sum in float64, and its factorisation."""
_BLOCKS_PER_REPORT = 16
_RESCALE = "Rescale the inputs and targets, or enable float64 in JAX."


@entry_point
def influence(
    model: Model,
    x: Inputs,
    y: Targets = None,
    *,
    on: Queries | None = None,
    loss: Loss = "mse",
    wrt: Wrt = None,
    method: str = "kfac",
    damping: float = 1.0,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """`g_i' H^-1 g_j` for each training row i and each row j of `on`, with shape (n, m).

    `g` is the gradient of a row's loss, in evaluation mode. A score is positive where training
    on i lowers the loss of j. The other options are those of `grad_norms`.

    Args:
        on: The rows whose losses are to be explained: a pair `(x, y)`, a `Dataset`, a
            `DataLoader` or a `Windows`. A name in `y` applies here too. Without `on`, the result
            is each row's influence on itself, with shape (n,).
        method: "kfac" takes as H, for each layer's weight, the Kronecker product of the second
            moments of its inputs and of its errors over the training rows. For other parameters
            it takes the mean squared gradient, as a diagonal. "dot" takes the identity (TracIn).
        damping: For "kfac". Each moment gains this many times its own mean eigenvalue.
        subset: The training rows. H is taken over these alone.

    Raises:
        FloatingPointError: If a gradient or a score is not finite.

    Examples:
        >>> jg.influence(model, x, y, on=(x[:3], y[:3])).shape
        (512, 3)
    """
    checks.choice("method", method, ["kfac", "dot"])
    if (damping := checks.number("damping", damping)) == 0 and method == "kfac":
        raise ValueError("damping must be above 0, or a dead unit would leave H with no inverse.")
    pair = None if on is None else _as_pair(on, y)
    with place(mesh).processes.agreement():
        signature = signature_of(model, loss)
        rows = as_rows(x, y, subset, signature=signature)
        with _about_on():
            queries = None if pair is None else as_rows(*pair, name="on's x", signature=signature)
    job = prepare(model, at_same_lengths(rows, queries), None, loss, mesh=mesh, wrt=wrt)
    jobs = [job]
    if queries is not None:
        with _about_on():
            jobs.append(prepare(model, at_same_lengths(queries, rows), None, loss, mesh=mesh))
        require_alike("x", job.rows, "on's x", jobs[1].rows)
        require_same_order("y", job.rows.target_columns, "on's y", jobs[1].rows.target_columns)
    job.warn_if_loss_underflows()
    shape = tuple(len(each.rows) for each in jobs)
    params = job.network.parameters(wrt).get(job.leaves)
    dtype = jnp.result_type(np.float32, *params.values())
    with job.placement.processes.agreement() as agreement:
        agreement.view = f"{method}, damping={damping}"
        way_out = "Pass on in parts, or leave it out for each row's influence on itself."
        require_room(math.prod(shape) * dtype.itemsize, f"Scores of shape {shape}", way_out)
    if 0 in shape:
        return np.empty(shape, dtype)

    jobs = [with_same_gradients(each, wrt) for each in jobs]
    job = jobs[0]
    gradient: Gradient = Example.loss_gradient
    passes = 2 if method == "kfac" else 1  # The moments take one of their own.
    with job.bar(progress, "influence", passes * shape[0] + sum(shape[1:])) as bar:
        if method == "kfac":
            # As an argument of the programs, so that other data or damping compile nothing.
            roots = job.placement.replicate(_whitening(job, wrt, damping, chunk_size, bar))
            jobs = [dataclasses.replace(each, argument=roots) for each in jobs]
            gradient = _whitened_gradient
        scores = np.empty(shape, dtype)
        if on is None:
            scores[:] = _squared_norms(jobs[0], gradient, wrt, chunk_size, bar)
        else:
            _fill(scores, jobs, gradient, wrt, chunk_size, bar)
    # For "kfac", the moments have shown this already.
    if method == "dot" and has_vanished(max(scores.max(), -scores.min()), dtype):
        _warn_if_out_of_range(job, wrt, chunk_size)
    return scores


@contextlib.contextmanager
def _about_on() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note("This is about on, a batch of rows with their targets. x and y are fine.")
        raise


def _as_pair(on: Queries, y: Targets) -> tuple[Inputs, Targets]:
    """What `y` names in `x`, it names in `on` too."""
    name = y if is_name(y) or are_names(y) else None
    if isinstance(on, Windows):
        return on, None
    if isinstance(on, tuple | list) and len(on) == 2 and not is_dataset(on):
        return on[0], on[1]
    is_table = name is not None and (isinstance(on, Mapping) or is_frame(on))
    if is_table or is_loader(on) or is_dataset(on, of_parts=True):
        return on, name
    raise TypeError(
        "on must be a pair (x, y), a Windows, a Dataset or a DataLoader, but got a "
        f"{type(on).__name__}."
    )


def _squared_norms(
    job: Job, gradient: Gradient, wrt: Wrt, chunk_size: int | None, bar: Bar
) -> np.ndarray:
    def square(example: Example) -> jax.Array:
        return gradient(example).norms(careful=False)[1] ** 2

    squares = example_pass(job, ("self-influence", gradient), square, wrt, chunk_size)
    return squares.collect(job.rows, bar=bar, finite="The influence")


def _fill(
    scores: np.ndarray,
    jobs: list[Job],
    gradient: Gradient,
    wrt: Wrt,
    chunk_size: int | None,
    bar: Bar,
) -> None:
    """The product is symmetric, so the shorter side is kept and the longer streams past it."""
    longer, shorter = jobs
    if len(longer.rows) < len(shorter.rows):
        scores, longer, shorter = scores.T, shorter, longer  # A view, so it fills the caller's.
    streamed, kept = (Embedding(job, gradient, wrt, chunk_size) for job in (longer, shorter))
    placement, by_rows = longer.placement, longer.placement.by_rows
    width = kept.group_size(GROUP_ROWS)
    groups_per_turn = max(1, _KEPT_BYTES // (width * kept.group_row_bytes))
    turns = spans(len(shorter.rows), groups_per_turn * width)
    for turn in turns:
        groups = list(kept.groups(shorter.rows.at(shorter.rows.positions(turn)), width))
        bar.advance(turn.stop - turn.start)
        for part, block, _ in streamed.blocks(longer.rows):
            calls = (call_compiled(Embedded.inner, block, g, out=by_rows) for _, g in groups)
            for (span, _), products in zip(groups, run_ahead(calls, _CALLS_AHEAD), strict=True):
                values = rows_of(placement.fetch(products), part)[:, : span.stop - span.start]
                scores[part, turn][:, span] = values
            if turn == turns[-1]:  # The bar counts each row once.
                bar.advance(part.stop - part.start)


# K-FAC.


def _whitening(
    job: Job, wrt: Wrt, damping: float, chunk_size: int | None, bar: Bar
) -> list[_Sides]:
    """The `_inverse_root` of each moment."""
    shapes = _shapes(job, wrt)
    with job.placement.processes.agreement():
        way_out = 'Leave the widest layers out with wrt=, or pass method="dot".'
        require_room(_COPIES * nbytes(shapes), "The covariances of the layers", way_out)
    if chunk_size is None and 8 * nbytes(shapes) > job.placement.limits.chunk_bytes:
        # No chunk is small enough to make room for these sums, so go by what the rows need.
        chunk_size = _norm_pass(job, wrt, None).chunk_size

    is_padded = job.rows.lengths is not None
    moments = lambda examples: Results(total=_moments(examples, is_padded=is_padded))
    summing = examples_pass(job, ("moments", is_padded), moments, wrt, chunk_size)
    rows, structure = job.rows, jax.tree.structure(shapes)
    means = [np.zeros(each.shape) for each in jax.tree.leaves(shapes)]
    # In parts only so that the bar moves: a fold says nothing until it ends.
    for part in spans(len(rows), _BLOCKS_PER_REPORT * summing.block_rows):
        with np.errstate(invalid="ignore"):  # Infinities of both signs are reported below.
            sums = summing.fold(rows.at(rows.positions(part)))
            for mean, total in zip(means, jax.tree.leaves(sums), strict=True):
                mean += total / len(rows)
        bar.advance(part.stop - part.start)

    if not all(np.isfinite(mean).all() for mean in means):
        # This raises if a row is to blame, and names it.
        _norm_pass(job, wrt, chunk_size).collect(rows, finite="The gradient")
        raise FloatingPointError(f"The squares of a layer's inputs or errors overflow. {_RESCALE}")
    pairs = list(zip(means, (each.dtype for each in jax.tree.leaves(shapes)), strict=True))
    if any(has_vanished(mean.max(), dtype) for mean, dtype in pairs):
        _warn_if_out_of_range(job, wrt, chunk_size)
    roots = [_inverse_root(mean, damping, dtype) for mean, dtype in pairs]
    return jax.tree.unflatten(structure, roots)


def _layer_terms(example: Example) -> Factors:
    """The loss's gradient, in which only weights are products. A bias can happen to be one."""
    terms = example.loss_gradient().terms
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
    # `Factors` holds a shared array once, so a bias is known by being the very same array.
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


def _moments(examples: Examples, *, is_padded: bool = False) -> list[_Sides]:
    """Each term's second moments, summed over the rows of a chunk.

    The steps of a sequence and the places of an image count as independent (Grosse and Martens,
    ICML 2016). So one factor is summed over them, and the other is averaged. Padding has
    inputs but no errors, so among padded rows the average is over the steps that have errors.
    """
    terms, is_real = examples.map(_layer_terms).terms, examples.is_real

    def moment(factor: jax.Array, *, diagonal: bool = False) -> jax.Array:
        # The copies that fill the last chunk would count its last row many times.
        factor = jnp.where(is_real[:, None, None, None], factor, 0)
        if diagonal or factor.shape[-1] > _WIDEST:
            return jnp.square(factor).sum(axis=(0, 2))
        return jnp.einsum("rgti,rgtj->gij", factor, factor)

    def shares(errors: jax.Array) -> jax.Array:
        """Of each step in its row's average."""
        counts = errors.any(axis=-1) if is_padded else jnp.ones(errors.shape[:-1], bool)
        return (counts / jnp.maximum(counts.sum(axis=-1, keepdims=True), 1)).astype(errors.dtype)

    def sides(term: Term) -> _Sides:
        if isinstance(term, Dense):
            return (moment(term.vector[:, None, None], diagonal=True),)
        if isinstance(term, ScatteredRows):  # Its inputs are one-hot, so their moment is diagonal.
            each = is_real[:, None] * shares(term.values)
            uses = jnp.zeros(term.count, term.values.dtype).at[term.ids].add(each)
            return uses[None], moment(term.values[:, None])
        term = _as_sum(term)
        if is_padded and term.inputs.shape[2] > 1:
            inputs = term.inputs * jnp.sqrt(shares(term.errors))[..., None]
            return moment(inputs), moment(term.errors)
        return moment(term.inputs) / term.inputs.shape[2], moment(term.errors)

    return [sides(term) for term in terms]


def _whitened_gradient(example: Example) -> Factors:
    """For a job whose argument is the `_inverse_root` of each of the `_moments`."""
    pairs = zip(_layer_terms(example).terms, example.argument, strict=True)
    return Factors.of([_whitened(term, roots) for term, roots in pairs])


def _whitened(term: Term, roots: _Sides) -> Term:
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


def _inverse_root(moment: np.ndarray, damping: float, dtype: np.dtype) -> np.ndarray:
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
        # A diagonal entry times the inverse's: how much the others inflate a feature's variance.
        inflation = np.max(damped * np.einsum("gij,gij->gi", root, root))
    except np.linalg.LinAlgError:
        inflation = np.inf
    if inflation * np.finfo(dtype).eps * _LEAST_PIVOT_OVER_ROUNDING > 1:
        raise ValueError(
            f"damping={damping:g} is too small: a layer's inputs or errors are so correlated that "
            f"the inverse of their covariance is lost to rounding in {dtype}. Raise damping."
        )
    return np.multiply(root, is_alive[:, :, None], dtype=dtype, order="C")


def _inverse_of_lower(lower: np.ndarray) -> np.ndarray:
    """In place, by halves. NumPy's general inverse does four times the work."""
    # The inverse of [[A, 0], [C, B]] is [[A^-1, 0], [-B^-1 C A^-1, B^-1]].
    half = lower.shape[-1] // 2
    if half < 32:
        lower[:] = np.linalg.inv(lower)
    else:
        first = _inverse_of_lower(lower[:, :half, :half])
        second = _inverse_of_lower(lower[:, half:, half:])
        lower[:, half:, :half] = -(second @ lower[:, half:, :half] @ first)
    return lower


def _warn_if_out_of_range(job: Job, wrt: Wrt, chunk_size: int | None) -> None:
    """For squares that have vanished, which is right if the gradients are 0 too."""
    norms = _norm_pass(job, wrt, chunk_size).collect(job.rows)
    if norms.any() and has_vanished(float(norms.max()) ** 2, norms.dtype):
        checks.warn(
            f"The scores are not reliable: the gradients are at most {norms.max():.3g} in size, so "
            f"their squares are at the end of {norms.dtype}'s range. {_RESCALE}"
        )


def _norm_pass(job: Job, wrt: Wrt, chunk_size: int | None) -> Pass:
    def norm(example: Example) -> jax.Array:
        return example.loss_gradient().norms(careful=True)[1]

    return example_pass(job, "careful norm", norm, wrt, chunk_size)


def _shapes(job: Job, wrt: Wrt) -> PyTree:
    """Of the moments, before anything is compiled."""
    params = job.network.parameters(wrt)

    def of_a_row(leaves: Leaves, operands: Operands, payload: Payload) -> list[_Sides]:
        x, y = job.gather(leaves, operands.source, payload)
        is_real = jnp.ones(job.placement.size, bool)
        chunk = Chunk(leaves, operands.loss, x, y, is_real, operands.argument)
        return _moments(Examples(job, params, chunk))

    payload = job.payload_shapes((job.placement.size,))
    key = "moments", job.key, params, job.network.gradient_key(job.rows.x_field, params)
    return FACTS.get(key, lambda: jax.eval_shape(of_a_row, job.leaves, job.operands, payload))
