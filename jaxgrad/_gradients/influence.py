"""How much each training row helps or hurts the loss of other rows."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.machine import require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.threads import run_ahead
from jaxgrad._base.types import ArrayData, Model, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.datasets import Dataset, is_dataset
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import Rows, require_same_order
from jaxgrad._data.tables import require_no_loader
from jaxgrad._door import prepare
from jaxgrad._engine.inputs import Inputs
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import rows_of
from jaxgrad._engine.programs import call_compiled
from jaxgrad._gradients.curvature import (
    has_vanished,
    loss_gradient,
    warn_if_out_of_range,
    whitened_gradient,
    whitening,
)
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.kernel import Embedded, Embedding
from jaxgrad._gradients.sketch import Gradient
from jaxgrad._losses.kinds import Loss
from jaxgrad._windows.windows import Windows

Queries = tuple[Inputs, ArrayData] | Windows | Dataset

_GROUP = 256
_CALLS_AHEAD = 4
_KEPT_BYTES = 2**30
"""Of factors on each device. If the shorter side has more, the longer is read again."""


@entry_point
def influence(
    model: Model,
    x: Inputs,
    y: ArrayData | None = None,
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
        on: The rows whose losses are to be explained: a pair `(x, y)`, a `Dataset` or a
            `Windows`. Without it, the result is each row's influence on itself, with shape (n,).
        method: "kfac" takes as H, for each layer's weight, the Kronecker product of the second
            moments of its inputs and of its errors over the training rows. For other parameters
            it takes the mean squared gradient, as a diagonal. "dot" takes the identity (TracIn).
        damping: For "kfac". Each moment gains this many times its own mean eigenvalue.
        subset: The training rows. H is taken over these alone.

    Raises:
        FloatingPointError: If a gradient or a score is not finite.

    Example:
        >>> jg.influence(model, x, y, on=(x[:3], y[:3])).shape
        (512, 3)
    """
    checks.choice("method", method, ["kfac", "dot"])
    if (damping := checks.number("damping", damping)) == 0 and method == "kfac":
        raise ValueError("damping must be above 0, or a dead unit would leave H with no inverse.")
    pair = None if on is None else _as_pair(on)
    job = prepare(model, x, y, loss, subset=subset, mesh=mesh, wrt=wrt)
    jobs = [job]
    if pair is not None:
        try:
            jobs.append(prepare(model, *pair, loss, mesh=mesh, name="on's x"))
        except (TypeError, ValueError) as error:
            error.add_note(
                "This is about on, a batch of rows with their targets. x and y are fine."
            )
            raise
        _require_alike(job.rows, jobs[1].rows)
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

    gradient: Gradient = loss_gradient
    passes = 2 if method == "kfac" else 1
    with job.bar(progress, "influence", passes * shape[0] + sum(shape[1:])) as bar:
        if method == "kfac":
            roots = job.placement.replicate(whitening(job, wrt, damping, chunk_size, bar))
            jobs = [dataclasses.replace(each, argument=roots) for each in jobs]
            gradient = whitened_gradient
        scores = np.empty(shape, dtype)
        if on is None:
            scores[:] = _squared_norms(jobs[0], gradient, wrt, chunk_size, bar)
        else:
            _fill(scores, jobs, gradient, wrt, chunk_size, bar)
    if method == "dot" and has_vanished(max(scores.max(), -scores.min()), dtype):
        warn_if_out_of_range(job, wrt, chunk_size)
    return scores


def _as_pair(on: Queries) -> tuple[Inputs, ArrayData | None]:
    if isinstance(on, tuple | list) and len(on) == 2:
        return on[0], on[1]
    if isinstance(on, Windows) or is_dataset(on):
        return on, None
    require_no_loader("on", on)
    raise TypeError(
        f"on must be a pair (x, y), a Windows or a Dataset, but got a {type(on).__name__}."
    )


def _require_alike(rows: Rows, queries: Rows) -> None:
    if rows.x_field.shape != queries.x_field.shape and len(rows) and len(queries):
        raise ValueError(
            f"The rows of x have shape {rows.x_given.shape}, but those of on "
            f"{queries.x_given.shape}. Pad them to one shape."
        )
    require_same_order("x", rows.columns, "on's x", queries.columns)
    require_same_order("y", rows.target_columns, "on's y", queries.target_columns)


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
        scores, longer, shorter = scores.T, shorter, longer
    streamed, kept = (Embedding(job, gradient, wrt, chunk_size) for job in (longer, shorter))
    placement, width = longer.placement, kept.group_size(_GROUP)
    turns = spans(len(shorter.rows), width * max(1, _KEPT_BYTES // (width * kept.group_row_bytes)))
    for turn in turns:
        groups = list(kept.groups(shorter.rows.at(shorter.rows.positions(turn)), width))
        bar.advance(turn.stop - turn.start)
        for part, block, _ in streamed.blocks(longer.rows):
            calls = (call_compiled(_inner, block, g, out=placement.by_rows) for _, g in groups)
            for (span, _), products in zip(groups, run_ahead(calls, _CALLS_AHEAD), strict=True):
                values = rows_of(placement.fetch(products), part)[:, : span.stop - span.start]
                scores[part, turn][:, span] = values
            if turn == turns[-1]:
                bar.advance(part.stop - part.start)


def _inner(block: Embedded, group: Embedded) -> jax.Array:
    return block.factors.inner(group.factors)
