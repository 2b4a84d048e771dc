"""The inner products of rows' gradients."""

import jax
import numpy as np

from jaxgrad._base.entry import entry_point
from jaxgrad._data.columns import require_same_order
from jaxgrad._data.inputs import Inputs
from jaxgrad._data.memory import require_room
from jaxgrad._engine.job import prepare
from jaxgrad._gradients.derivatives import Example
from jaxgrad._gradients.stored import Embedded, Embedding, Pool
from jaxgrad._types import Model, Subset, Wrt

_COLUMNS = 256


@entry_point
def grad_kernel(
    model: Model,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """The gradient (neural tangent) kernel, with shape (n1, n2).

    `K(a, b)` is the sum over outputs o of `<grad f_o(a), grad f_o(b)>`. The other options are
    those of `grad_norms`.

    Args:
        x1: The rows of the result. Their factors are kept in memory.
        x2: Its columns. By default, the same as its rows.
        subset: The rows of `x1` to take.

    Example:
        >>> jg.grad_kernel(model, x[:5], x[:3]).shape
        (5, 3)
    """
    job = prepare(model, x1, subset=subset, name="x1", wrt=wrt)
    other = job if x2 is None else prepare(model, x2, name="x2")
    if other.rows.x_field.shape != job.rows.x_field.shape and len(other.rows) and len(job.rows):
        raise ValueError(
            f"The rows of x1 have shape {job.rows.x_given.shape}, but those of x2 "
            f"{other.rows.x_given.shape}."
        )
    require_same_order("x1", job.rows.columns, "x2", other.rows.columns)
    rows = Embedding(job, Example.jacobian, wrt, chunk_size, is_pool=True)
    columns = rows if x2 is None else Embedding(other, Example.jacobian, wrt, chunk_size)
    shape, dtype = (len(job.rows), len(other.rows)), rows.dtype
    way_out = "Take fewer rows with subset=, or pass x2 in parts."
    require_room(shape[0] * shape[1] * dtype.itemsize, f"A kernel of shape {shape}", way_out)

    kernel = np.empty(shape, dtype)
    with job.bar(progress, "grad_kernel", sum(shape)) as bar:
        pool = Pool(rows, job.rows, bar)
        for span, group in columns.groups(other.rows, columns.group_size(_COLUMNS)):
            count = span.stop - span.start
            for part, products in pool.map(_inner, group):
                kernel[part, span] = products[:, :count]
            bar.advance(count)
    rows.warn_if_vanished("The kernel's entries are")
    return kernel


def _inner(block: Embedded, group: Embedded) -> jax.Array:
    return block.factors.inner(group.factors)
