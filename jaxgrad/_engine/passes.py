"""One pass over rows, which every score and prediction goes through.

A pass maps rows to results, and may also fold them into a sum. Its function sees a chunk of rows,
and its program loops that over a block. Blocks have one shape and the program takes the count of
rows in use, so a new number of rows compiles nothing.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import waiting
from jaxgrad._base.machine import nbytes, require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.settings import full_precision
from jaxgrad._base.types import Array, Leaves, ModelInput, PyTree
from jaxgrad._data.fields import any_in_row, row_count
from jaxgrad._data.indices import power_of_two_within
from jaxgrad._data.rows import Payload, Rows
from jaxgrad._engine.feed import FedBlock, Feed
from jaxgrad._engine.forms import TRIAL_ROWS
from jaxgrad._engine.jaxprs import layer_bytes, working_bytes
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.programs import FACTS, PROGRAMS, Program, compile_now

IN_PARTS = "Take the rows in parts, with subset=."

_MOST_QUEUED_BLOCKS = 64
_MOST_QUEUED_BYTES = 2**30
_LARGE_PROGRAM_BYTES = 2**28
_WORST_MISS = 4
"""A program that holds this many times its budget, against the estimate, is compiled again."""
_LIGHT_SHARED_ROWS = 4096
_MOST_SUMMED_CHUNKS = 256
"""A device adds them one by one, so more would cost a sum in float32 its fifth digit."""
_MAY_BE_TOO_LARGE = re.compile("RESOURCE_EXHAUSTED|out of memory|Autotuning failed", re.IGNORECASE)
"""A GPU's compiler tries its kernels out at full size. If none fits, it may not say why."""


class Chunk(NamedTuple):
    """What the function of a pass is given, inside the program."""

    leaves: Leaves
    loss_consts: Sequence[Array]
    x: ModelInput
    y: jax.Array | None
    is_real: jax.Array
    """False for the copies that fill the last chunk. A sum must leave them out."""
    argument: PyTree
    """See `Job`."""
    weights: jax.Array | None = None
    """See `Job`."""


class Results(NamedTuple):
    rows: PyTree = None
    """Arrays with an entry for each row."""
    total: PyTree = None
    """Arrays that are added up over the chunks."""


_ChunkFunction = Callable[[Chunk], Results]
_TracedChunk = Callable[[Leaves, Operands, Payload, jax.Array], Results]
"""It takes the model, the operands, a chunk or block of rows, and how many of them are real."""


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
        self, job: Job, name: Hashable, function: _ChunkFunction, chunk_size: int | None = None
    ) -> None:
        assert job.prepare_size is None, "Padded rows go through by_length or at_one_length."
        if chunk_size is not None:
            chunk_size = job.placement.round_up(int(chunk_size))
        key = name, job.key, chunk_size
        build = functools.partial(_compile, job, function, chunk_size)
        # The checks that were put off compile meanwhile, on other threads.
        program = waiting.alongside(lambda: PROGRAMS.get(key, build))
        self.job, self._program = job, program
        self.chunk_size = program.chunk_size
        self.block_rows = program.chunks * program.chunk_size
        self.row = program.row
        """The shapes and dtypes of one row's results."""
        self._workers = job.placement.workers
        if program.held_bytes > _LARGE_PROGRAM_BYTES:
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

    def fold(self, rows: Rows, leaves: Leaves | None = None, *, bar: Bar | None = None) -> PyTree:
        """The sum over all rows. A device sums each block, and the blocks add up in float64."""
        total = jax.tree.map(lambda a: np.zeros(a.shape), self._program.total)
        for part, results in self._finished(rows, leaves, fetch_rows=False):
            total = jax.tree.map(np.add, total, results.total)
            if bar:
                bar.advance(part.stop - part.start)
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
        feed = Feed(job.with_weights(rows), (program.chunks, program.chunk_size), placement)

        # The three stages of a block. The placement says which threads run them.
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
            # There may have been nothing to fetch, and without a wait the queue has no bound.
            return part, Results(jax.block_until_ready(results.rows), fetched.total)

        share = max(-(-len(rows) // self._workers), program.fewest_shared_rows)
        chunks = program.chunks
        if program.total is not None and not fetch_rows:
            chunks = min(chunks, _MOST_SUMMED_CHUNKS)
        parts = placement.cut(len(rows), (chunks, program.chunk_size), share)
        senders = 2 if feed.streams else 1  # One reads the next block while the other sends.
        # Each queued block holds its rows and results on the device until it is finished.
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
        raise FloatingPointError(
            f"{what} of row {rows.positions(part)[min(numbers)]} is not finite, though the row's "
            "data are. Look for NaN in the weights, an overflow, an index out of range, or a log, "
            "root or division at 0 in the model or loss. To go on without the row, leave it out "
            "with subset=."
        )


# The program of a pass, at a size that fits.


@dataclasses.dataclass(frozen=True)
class _BlockProgram:
    run: Program
    chunk_size: int
    chunks: int
    """The chunks in a block."""
    row: PyTree
    """The shapes and dtypes of one row's results."""
    total: PyTree
    """The shapes and dtypes of the sum."""
    moved_bytes: int
    """The size of a block's rows, results and sum, on each device."""
    held_bytes: int
    """That, and what the compiler says that a call needs besides."""
    fewest_shared_rows: int
    """On a CPU, fewer rows than this are not worth a thread of their own."""


def _compile(job: Job, function: _ChunkFunction, chunk_size: int | None) -> _BlockProgram:
    """An automatic chunk size shrinks until its trace fits. Tracing is quicker than compiling."""
    placement, limits = job.placement, job.placement.limits
    # Weights may be copied once a call, and one row's result may be as large as they are.
    budget = max(limits.chunk_bytes, 4 * nbytes(job.leaves))
    allowed = max(limits.chunk_moved_bytes, 4 * nbytes(job.leaves))
    count = np.int32(0)  # Only its type matters to a trace.

    @jax.jit  # So that the measuring and the program share one trace.
    def chunk(leaves: Leaves, operands: Operands, payload: Payload, count: jax.Array) -> Results:
        weights = None
        if job.weights is not None:
            payload, weights = payload[:-1], jnp.asarray(payload[-1])
        x, y = job.gather(leaves, operands.source, payload)
        is_real = jnp.arange(row_count(x)) < count
        return function(Chunk(leaves, operands.loss, x, y, is_real, operands.argument, weights))

    per_device = _first_chunk(job) if chunk_size is None else chunk_size // placement.size
    # Each turn tests a size in three ways, the cheapest first: by the bytes that go in and out, by
    # the trace's estimate of its memory, and by the compiler's own figure.
    while True:
        size = per_device * placement.size
        is_settled = chunk_size is not None or per_device == 1  # It may not, or cannot, shrink.
        payload = job.payload_shapes((size,))
        with full_precision():
            traced = chunk.trace(job.leaves, job.operands, payload, count)
        results = traced.out_info
        budget = max(budget, 4 * nbytes(results.total))  # No chunk is small enough to shrink a sum.
        moved = max(1, nbytes((results.rows, payload)) // placement.size)
        if moved > allowed and not is_settled:
            per_device = power_of_two_within(per_device * allowed // moved)
            continue

        chunks = max(1, min(limits.block_rows // per_device, limits.block_bytes // moved))
        # Each block's sum is fetched, so one that outweighs a chunk's rows is still worth a loop.
        if limits.loops_wait and chunk_size is None and nbytes(results.total) <= moved:
            chunks = 1
        expected = chunks * moved + working_bytes(traced.jaxpr) // placement.size
        if expected > budget and not is_settled:
            per_device = power_of_two_within(per_device * budget // expected)
            continue

        block = job.payload_shapes((chunks, size), placement.by_rows)
        program = _over_block(chunk, results, chunks, size)
        out = Results(placement.by_rows, placement.whole)
        try:
            run = compile_now(program, job.leaves, job.operands, block, count, out=out)
        except jax.errors.JaxRuntimeError as error:
            if is_settled or not _MAY_BE_TOO_LARGE.search(str(error)):
                raise
            per_device = power_of_two_within(per_device // 16)
            continue
        in_and_out = chunks * moved + nbytes(results.total)
        held = in_and_out + run.working_bytes()
        if is_settled or held <= _WORST_MISS * budget:
            row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), results.rows)
            shared = _LIGHT_SHARED_ROWS if _is_light(job) else 1
            return _BlockProgram(run, size, chunks, row, results.total, in_and_out, held, shared)
        per_device = power_of_two_within(per_device * budget // held)


def activation_bytes(job: Job) -> int:
    """The size, per row, of the outputs of the layers that run along a sequence or over an image.

    These make a row large though the weights are small. A dense network has none.
    """

    def measure() -> int:
        trace, _ = job.network.trace_forward(job.rows.x_field, TRIAL_ROWS)
        return layer_bytes(trace.jaxpr) // TRIAL_ROWS

    key = "activations", job.network.architecture, job.rows.x_field, job.trace_key
    return FACTS.get(key, measure)


def _is_light(job: Job) -> bool:
    """Whether the device takes only about a microsecond per row: the model is small and dense."""
    is_small = nbytes(job.leaves) <= job.placement.limits.light_model_bytes
    return is_small and activation_bytes(job) == 0


def _first_chunk(job: Job) -> int:
    """The rows for each device. A good guess saves tracing twice, and keeps a chunk in cache."""
    limits = job.placement.limits
    room = max(limits.chunk_activation_bytes, nbytes(job.leaves))  # Each chunk reads the weights.
    # A small call is padded to one chunk, and half of one costs a light model's long pass little.
    most = limits.chunk_rows // 2 if _is_light(job) else limits.chunk_rows
    return min(most, power_of_two_within(room // max(activation_bytes(job), 1)))


def _over_block(chunk: _TracedChunk, shapes: Results, chunks: int, size: int) -> _TracedChunk:
    """Runs `chunk` on as many chunks of a block as hold real rows."""

    def program(leaves: Leaves, operands: Operands, block: Payload, count: jax.Array) -> Results:
        def at(index: int | jax.Array) -> Results:
            payload = tuple(array[index] for array in block)
            return chunk(leaves, operands, payload, (count - index * size).astype(jnp.int32))

        if chunks == 1:  # A GPU would read a loop's count back to the host.
            rows, total = at(0)
            return Results(jax.tree.map(lambda a: a[None], rows), total)

        def add(index: jax.Array, done: Results) -> Results:
            def write(whole: jax.Array, part: jax.Array) -> jax.Array:
                return jax.lax.dynamic_update_index_in_dim(whole, part, index, 0)

            rows, total = at(index)
            return Results(
                jax.tree.map(write, done.rows, rows), jax.tree.map(jnp.add, done.total, total)
            )

        empty = Results(
            jax.tree.map(lambda a: jnp.zeros((chunks, *a.shape), a.dtype), shapes.rows),
            jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes.total),
        )
        # The count is traced, so a short block skips its empty chunks and compiles nothing.
        return jax.lax.fori_loop(0, -(-count // size), add, empty)

    return program
