"""How unsure the linearised model still is of each row, once it has seen the labelled ones.

The variance is a small difference of large products, so those are taken in float64. The factors
themselves may be float32: rounding them only moves each row a little, the same in every product.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.machine import require_room
from jaxgrad._base.types import Model, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.rows import Rows, as_positions
from jaxgrad._door import prepare
from jaxgrad._engine.inputs import Inputs, as_rows
from jaxgrad._engine.passes import rows_of
from jaxgrad._engine.programs import call_compiled
from jaxgrad._gradients.derivatives import Example
from jaxgrad._gradients.kernel import GROUP_ROWS, Embedded, Embedding
from jaxgrad._gradients.one_length import with_same_gradients
from jaxgrad._gradients.sketch import ProbedJacobian, sketches
from jaxgrad._gradients.terms import Factors
from jaxgrad._torch.signatures import signature_of

_Posterior = Callable[[slice, Embedded], np.ndarray]
"""From a slice of some rows and their block, to their variances."""

_HOST_MATRICES = 4
"""At a time: the matrix, its eigenvectors and the work space of their decomposition."""
_LEAST_NOISE = 1e-13
"""Of the largest eigenvalue. Below it, float64's rounding is more than a thousandth of it."""


@entry_point
def posterior_variance(
    model: Model,
    x: Inputs,
    *,
    labeled: Subset,
    noise: float,
    sketch: int | None = None,
    wrt: Wrt = None,
    seed: int = 0,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """Each row's variance under a Gaussian process with `grad_kernel`'s k, in float64.

    It is `k(x, x) - k(x, L) (k(L, L) + noise I)^-1 k(L, x)`, for the labelled rows L. The other
    options are those of `grad_norms`.

    Args:
        labeled: The rows of `x` that have labels, as indices or a mask, in `subset` or not.
        noise: The variance of a label. It is not added to the result.
        sketch: Estimate k from this many numbers per row, as `select` does. The work then grows
            with its square, and not with that of the labelled rows.
        seed: For the sketch.

    Examples:
        >>> variance = jg.posterior_variance(model, x, labeled=np.arange(100), noise=0.01)
        >>> variance.shape, bool(variance[:100].max() < 0.01)
        ((512,), True)
    """
    if (noise := checks.number("noise", noise)) == 0:
        raise ValueError("noise must be above 0, or two labelled rows that are alike divide by 0.")
    seed = checks.integer("seed", seed, minimum=0)
    sketch = None if sketch is None else checks.integer("sketch", sketch)
    rows = as_rows(x, None, subset, signature=signature_of(model))
    known = as_positions("labeled", labeled, rows.total)
    side, way_out = sketch or len(known), "Pass sketch=512, or a smaller one."
    require_room(_HOST_MATRICES * 8 * side**2, f"A posterior of {side:,} x {side:,}", way_out)

    job = with_same_gradients(prepare(model, rows, mesh=mesh, wrt=wrt), wrt)
    if sketch:
        embedding = sketches(job, ProbedJacobian(sketch), sketch, seed, wrt, chunk_size)
        posterior = _over_weights(embedding, job.rows.at(known), sketch, noise)
    else:
        embedding = Embedding(job, Example.jacobian, wrt, chunk_size)
        posterior = _over_rows(embedding, job.rows.at(known), noise)
    variances = np.empty(len(rows))
    with job.bar(progress, "posterior_variance", len(rows)) as bar:
        for part, block, _ in embedding.blocks(job.rows):
            variances[part] = posterior(part, block)
            bar.advance(part.stop - part.start)
    embedding.warn_if_vanished("The variances are")
    return variances


def _over_rows(embedding: Embedding, labeled: Rows, noise: float) -> _Posterior:
    """The formula as it stands. The labelled rows' gradients stay on the devices."""
    placement, width = embedding.placement, embedding.group_size(GROUP_ROWS)
    require_room(
        len(labeled) * embedding.group_row_bytes * 8 // embedding.dtype.itemsize,
        f"The gradients of {len(labeled):,} labelled rows",
        "Pass sketch=512 to keep 512 numbers per row, or take fewer parameters with wrt=.",
        free=placement.free_bytes(),
    )
    groups = []
    for span, rows in embedding.groups(labeled, width, Embedded.take):
        with jax.enable_x64(True):
            groups.append((call_compiled(_group, rows, out=placement.whole), span))

    def for_rows(function: Callable[..., jax.Array], part: slice, *args: object) -> np.ndarray:
        with jax.enable_x64(True):
            results = call_compiled(function, *args, out=placement.by_rows)
        return rows_of(placement.fetch(results), part)

    def with_labeled(part: slice, block: Embedded) -> np.ndarray:
        products = np.empty((part.stop - part.start, len(labeled)))
        for group, span in groups:  # A short one was filled up with repeats.
            products[:, span] = for_rows(_inner, part, block, group)[:, : span.stop - span.start]
        return products

    kernel = np.empty((len(labeled), len(labeled)))
    for part, block, _ in embedding.blocks(labeled):
        kernel[part] = with_labeled(part, block)
    root = _inverse_root(kernel, noise)

    def posterior(part: slice, block: Embedded) -> np.ndarray:
        explained = np.square(with_labeled(part, block) @ root).sum(axis=1)
        return np.maximum(for_rows(_with_itself, part, block) - explained, 0)

    return posterior


def _over_weights(embedding: Embedding, labeled: Rows, d: int, noise: float) -> _Posterior:
    """For a sketch f and the labelled rows' F, the same is noise f (F^T F + noise I)^-1 f."""

    def features(part: slice, block: Embedded) -> np.ndarray:
        return rows_of(embedding.placement.fetch(block.factors.arrays[0]), part).astype(np.float64)

    moment = np.zeros((d, d))
    for part, block, _ in embedding.blocks(labeled):
        some = features(part, block)
        moment += some.T @ some
    root = _inverse_root(moment, noise)
    return lambda part, block: noise * np.square(features(part, block) @ root).sum(axis=1)


def _inverse_root(matrix: np.ndarray, noise: float) -> np.ndarray:
    """W, such that W W^T = (matrix + noise I)^-1."""
    values, vectors = np.linalg.eigh(matrix)
    if noise < _LEAST_NOISE * (largest := values.max(initial=0)):
        checks.warn(
            f"The variances are not reliable: beside a kernel as large as {largest:.3g}, a noise "
            f"of {noise:.3g} is lost to float64's rounding. Pass a larger noise."
        )
    return vectors / np.sqrt(np.maximum(values, 0) + noise)  # Rounding can go below 0.


# Programs, which run with 64 bits on.


def _group(rows: Embedded) -> Factors:
    return _in_float64(rows.factors).expanded()


def _inner(block: Embedded, group: Factors) -> jax.Array:
    return _in_float64(block.factors).inner(group)


def _with_itself(block: Embedded) -> jax.Array:
    """Not the squared norm, which may rest on a basis that is orthonormal only in float32."""

    def of_row(row: Factors) -> jax.Array:
        return row.inner(jax.tree.map(lambda array: array[None], row))[0]

    return jax.vmap(jax.vmap(of_row))(_in_float64(block.factors))


def _in_float64(factors: Factors) -> Factors:
    def wide(array: jax.Array) -> jax.Array:
        return array.astype(float) if jnp.issubdtype(array.dtype, jnp.floating) else array

    return jax.tree.map(wide, factors)
