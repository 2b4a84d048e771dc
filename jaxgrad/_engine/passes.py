"""One pass over rows, which every score and prediction goes through.

A pass maps rows to results, and may also fold them into a sum. Blocks have one shape and the
program takes the count of rows in use, so a new number of rows compiles nothing.
"""

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import waiting
from jaxgrad._base.machine import nbytes, require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Leaves, PyTree
from jaxgrad._data.fields import any_in_row
from jaxgrad._data.rows import Rows
from jaxgrad._engine.blocks import Chunk, ChunkFunction, Results, compile_block_program
from jaxgrad._engine.feed import FedBlock, Feed
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import PROGRAMS
from jaxgrad._losses.criteria import Sum

# One pass over rows, which every score and prediction goes through.

_MOST_QUEUED_BLOCKS = 64
_MOST_QUEUED_BYTES = 2**30
IN_PARTS = "Take the rows in parts, with subset=."


class _Launched(NamedTuple):
    """A block that a device may still be working on."""

    part: slice
    results: Results
    first_bad: tuple[jax.Array | None, ...]


class Pass:
    """`function` compiled for a job.

    `name` must tell it from every other function, and hold the key of what it uses of the model.
    """

    def __init__(
        self, job: Job, name: Hashable, function: ChunkFunction, chunk_size: int | None = None
    ) -> None:
        if chunk_size is not None:
            chunk_size = job.placement.round_up(int(chunk_size))
        key = name, job.key, chunk_size
        build = functools.partial(compile_block_program, job, function, chunk_size)
        program = waiting.alongside(lambda: PROGRAMS.get(key, build))
        self.job, self._program = job, program
        self.chunk_size = program.chunk_size
        self.block_rows = program.chunks * program.chunk_size
        self.row = program.row
        self._workers = job.placement.workers
        if program.held_bytes > 2**28:
            self._workers = 1  # Each would hold as much again.
            require_room(
                program.held_bytes * job.placement.size,
                f"A chunk of {self.chunk_size:,} rows",
                "Pass a smaller chunk_size, or for gradients fewer parameters as wrt.",
                free=job.placement.free_bytes(),
            )

    def run(
        self,
        name: str,
        progress: bool | None,
        *,
        finite: str | None = None,
        way_out: str = IN_PARTS,
    ) -> PyTree:
        """`collect` on the job's own rows, with a bar called `name`."""
        with self.job.bar(progress, name, len(self.job.rows)) as bar:
            return self.collect(self.job.rows, bar=bar, finite=finite, way_out=way_out)

    def collect(
        self,
        rows: Rows,
        leaves: Leaves | None = None,
        *,
        bar: Bar | None = None,
        finite: str | None = None,
        way_out: str = IN_PARTS,
    ) -> PyTree:
        """Every row's results. With `finite`, their name, they are refused unless they are."""
        require_room(len(rows) * nbytes(self.row), f"The results for {len(rows):,} rows", way_out)
        results = jax.tree.map(lambda a: np.empty((len(rows), *a.shape), a.dtype), self.row)
        for part, block in self.blocks(rows, leaves):
            if finite:
                require_finite(finite, block, rows, part)
            for result, values in zip(
                jax.tree.leaves(results), jax.tree.leaves(block), strict=True
            ):
                result[part] = values
            if bar:
                bar.advance(part.stop - part.start)
        return results

    def fold(self, rows: Rows, leaves: Leaves | None = None) -> PyTree:
        """The sum over all rows. A device sums each block, and the blocks add up in float64."""
        total = jax.tree.map(lambda a: np.zeros(a.shape), self._program.total)
        for _, results in self._finished(rows, leaves, fetch_rows=False):
            total = jax.tree.map(np.add, total, results.total)
        return total

    def blocks(self, rows: Rows, leaves: Leaves | None = None) -> Iterator[tuple[slice, PyTree]]:
        """Yields a slice of `rows`, and its results in NumPy."""
        for part, results in self._finished(rows, leaves, fetch_rows=True):
            yield part, rows_of(results.rows, part)

    def device_blocks(self, rows: Rows) -> Iterator[tuple[slice, PyTree]]:
        """`blocks` that stay on the devices, with shape (chunks, rows of a chunk, ...).

        Padding follows each block's last row. On an accelerator only the last block has any.
        """
        for part, results in self._finished(rows, None, fetch_rows=False):
            yield part, results.rows

    def _finished(
        self, rows: Rows, leaves: Leaves | None, *, fetch_rows: bool
    ) -> Iterator[tuple[slice, Results]]:
        job, program, placement = self.job, self._program, self.job.placement
        leaves = job.leaves if leaves is None else leaves
        feed = Feed(rows, (program.chunks, program.chunk_size), placement)

        def stage(part: slice) -> tuple[slice, FedBlock]:
            return part, feed.span(part)

        def launch(staged: tuple[slice, FedBlock]) -> _Launched:
            part, block = staged
            count = np.int32(part.stop - part.start)
            results = program.run(leaves, job.operands, block.payload, count)
            placement.start_fetch((results if fetch_rows else results.total, block.first_bad))
            return _Launched(part, results, block.first_bad)

        def finish(launched: _Launched) -> tuple[slice, Results]:
            part, results, first_bad = launched
            wanted = results if fetch_rows else Results(total=results.total)
            fetched, first_bad = placement.fetch((wanted, first_bad))
            feed.require_good(part, first_bad)
            if fetch_rows:
                return part, fetched
            return part, Results(jax.block_until_ready(results.rows), fetched.total)

        share = max(-(-len(rows) // self._workers), program.fewest_shared_rows)
        parts = placement.cut(len(rows), feed.shape, share)
        senders = 2 if feed.streams else 1
        depth = min(max(_MOST_QUEUED_BYTES // program.moved_bytes, 1), _MOST_QUEUED_BLOCKS)
        return placement.pipeline(
            parts, stage, launch, finish, workers=self._workers, senders=senders, depth=depth
        )


def rows_of(block: PyTree, part: slice) -> PyTree:
    """A fetched block as plain rows, without its padding."""

    def rows(array: np.ndarray) -> np.ndarray:
        chunks, size, *rest = array.shape
        return array.reshape(chunks * size, *rest)[: part.stop - part.start]

    return jax.tree.map(rows, block)


def require_finite(what: str, results: PyTree, rows: Rows, part: slice) -> None:
    """Raises if `results`, those of the rows numbered `part`, hold NaN or infinity."""
    masks = (np.isfinite(values) for values in jax.tree.leaves(results))
    numbers = [any_in_row(~mask).argmax() for mask in masks if not mask.all()]
    if numbers:
        raise not_finite(what, rows.positions(part)[min(numbers)])


def not_finite(what: str, position: int) -> FloatingPointError:
    return FloatingPointError(
        f"{what} of row {position} is not finite, though the row's data are. Look for NaN in the "
        "weights, an overflow, an index out of range, or a log, root or division at 0 in the model "
        "or loss. To go on without the row, leave it out with subset=."
    )


# The passes that need no gradient.


def prediction_pass(job: Job, chunk_size: int | None = None) -> Pass:
    return _forward_pass(
        job, "predict", lambda chunk: Results(_predictions(job, chunk)), chunk_size
    )


def loss_pass(job: Job, chunk_size: int | None = None) -> Pass:
    """Each row's loss, and their sum. One program serves both `losses` and validation."""

    def losses(chunk: Chunk) -> Results:
        each = _sums(job, chunk)
        wide = jnp.promote_types(each.total.dtype, jnp.float32)  # A model may give bfloat16.
        whole = Sum(*(jnp.sum(part.astype(wide), where=chunk.is_real) for part in each))
        return Results(each.mean, whole)

    return _forward_pass(job, "losses", losses, chunk_size)


def mean_loss(losses: Pass, rows: Rows, leaves: Leaves) -> float:
    """The mean of a `loss_pass`, for which only two numbers per block leave the device."""
    total, count = losses.fold(rows, leaves)
    if np.isinf(total):  # Finite losses can still overflow a sum in float32.
        job = losses.job
        by_row = _forward_pass(job, "loss sums", lambda chunk: Results(_sums(job, chunk)), None)
        total, count = (part.sum(dtype=np.float64) for part in by_row.collect(rows, leaves))
    return float(total) / (float(count) or 1.0)


def _forward_pass(job: Job, name: str, function: ChunkFunction, chunk_size: int | None) -> Pass:
    placement = job.placement
    rows = placement.limits.chunk_rows * placement.size
    if chunk_size is not None:
        rows = placement.round_up(int(chunk_size))
    return Pass(job, (name, job.network.forward_key(job.rows.x_field, rows)), function, chunk_size)


def _sums(job: Job, chunk: Chunk) -> Sum:
    predictions = job.for_loss(chunk.x, _predictions(job, chunk))
    return job.loss.sums(chunk.loss_consts, predictions, jnp.asarray(chunk.y))


def _predictions(job: Job, chunk: Chunk) -> jax.Array:
    return job.network.apply(chunk.leaves, chunk.x).reshape(len(chunk.is_real), *job.output.shape)
