"""The folding pass that estimates K-FAC's curvature over the training rows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.progress import Bar
from jaxgrad._data.indices import spans
from jaxgrad._data.memory import nbytes, require_room
from jaxgrad._data.rows import Payload
from jaxgrad._engine.block_program import Chunk
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.passes import Pass
from jaxgrad._engine.programs import FACTS
from jaxgrad._gradients.curvature import Sides, inverse_root, layer_terms, loss_gradient, moments
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._types import Leaves, PyTree, Wrt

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
