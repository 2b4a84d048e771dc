"""One pass over rows, which every score and prediction goes through.

A chunk is the rows that a model sees at once, few enough to stay in cache. A block is the chunks
sent to the device together. Blocks have one shape and the program takes the count of chunks in
use, so a new number of rows compiles nothing and a few rows cost only one chunk.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data import checks
from jaxgrad._data.indices import spans
from jaxgrad._data.memory import nbytes, require_room
from jaxgrad._data.rows import Rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import PROGRAMS, compile_now
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.settings import full_precision
from jaxgrad._engine.threads import ordered_map
from jaxgrad._losses import LossFunction
from jaxgrad._types import Leaves, PyTree

ChunkFunction = Callable[[Leaves, LossFunction, jax.Array, Any], Any]
"""From the model's leaves, the loss, and a chunk of x and y, to arrays with a row for each row."""


@dataclasses.dataclass(frozen=True)
class _Limits:
    chunk_rows: int
    chunk_bytes: int
    block_rows: int


_CPU = _Limits(chunk_rows=512, chunk_bytes=2**25, block_rows=2**14)
_ACCELERATOR = _Limits(chunk_rows=2**14, chunk_bytes=2**29, block_rows=2**17)


@dataclasses.dataclass(frozen=True)
class _Program:
    run: jax.stages.Compiled
    chunk_size: int
    capacity: int
    """The chunks in a block."""
    row: Any
    """The shapes and dtypes of one row's results."""
    held: int
    """The bytes that one call holds on each device, by the compiler's own account."""


class Pass:
    """`function` compiled for a job. `name` must tell it from every other function."""

    def __init__(
        self, job: Job, name: Hashable, function: ChunkFunction, chunk_size: int | None = None
    ) -> None:
        if chunk_size is not None:
            chunk_size = job.placement.round_up(checks.integer("chunk_size", chunk_size))
        self.job = job
        key = (name, job.key, chunk_size)
        self._program = program = PROGRAMS.get(key, lambda: _build(job, function, chunk_size))
        self.chunk_size, self.row = program.chunk_size, program.row
        self._workers = job.placement.workers
        if program.held > 2**28:
            self._workers = 1
            what = f"A chunk of {self.chunk_size:,} rows"
            way_out = "Pass a smaller chunk_size, or for gradients fewer parameters as wrt."
            free = job.placement.free_bytes()
            require_room(program.held * job.placement.size, what, way_out, free=free)

    def blocks(
        self, rows: Rows, leaves: Leaves | None = None, *, fetch: bool = True
    ) -> Iterator[tuple[slice, Any]]:
        """Yields a slice of `rows`, and its results.

        Without `fetch` they stay on the devices, with shape (chunks, rows of a chunk, ...) and
        padding after the last row.
        """
        job, program, size = self.job, self._program, self.chunk_size
        arguments = job.leaves if leaves is None else leaves, *job.operands

        def run(part: slice) -> tuple[slice, Any]:
            positions = rows.positions(part)
            chunks = -(-len(positions) // size)
            filled = np.append(positions, np.full(chunks * size - len(positions), positions[-1]))
            payload = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), rows.read(filled))
            block = program.run(*arguments, job.stage(payload, program.capacity), np.int32(chunks))
            if not fetch:
                return part, jax.block_until_ready(block)
            return part, jax.tree.map(lambda a: rows_of(a, part), job.placement.fetch(block))

        step = size * min(program.capacity, max(1, -(-len(rows) // (size * self._workers))))
        return ordered_map(run, spans(len(rows), step), self._workers)

    def collect(
        self,
        rows: Rows,
        leaves: Leaves | None = None,
        *,
        bar: Bar | None = None,
        finite: str | None = None,
        way_out: str = "Take the rows in parts, with subset=.",
    ) -> Any:
        """All the results. `finite` names them, if they are to be refused where they are not."""
        require_room(len(rows) * nbytes(self.row), f"The results for {len(rows):,} rows", way_out)
        results = jax.tree.map(lambda a: np.empty((len(rows), *a.shape), a.dtype), self.row)
        for part, block in self.blocks(rows, leaves):
            if finite:
                require_finite(finite, block, rows.positions(part))
            for result, values in zip(*map(jax.tree.leaves, (results, block)), strict=True):
                result[part] = values
            if bar:
                bar.advance(part.stop - part.start)
        return results

    def run(self, name: str, progress: bool | None, **options: Any) -> Any:
        """`collect` on the job's own rows, with a bar called `name`."""
        with self.job.bar(progress, name, len(self.job.rows)) as bar:
            return self.collect(self.job.rows, bar=bar, **options)


def rows_of(block: np.ndarray, part: slice) -> np.ndarray:
    """A fetched block as plain rows, without its padding."""
    chunks, size, *rest = block.shape
    return block.reshape(chunks * size, *rest)[: part.stop - part.start]


def require_finite(what: str, results: Any, positions: np.ndarray) -> None:
    bad = [~np.isfinite(values) for values in jax.tree.leaves(results)]
    rows = [mask.reshape(len(mask), -1).any(axis=1).argmax() for mask in bad if mask.any()]
    if rows:
        raise FloatingPointError(
            f"{what} of row {positions[min(rows)]} is not finite, though the row's data are. Look "
            "for NaN in the weights, an overflow, or a log, root or division at 0 in the model or "
            "loss. To go on without the row, leave it out with subset=."
        )


def _build(job: Job, function: ChunkFunction, chunk_size: int | None) -> _Program:
    """Compiles, and if that holds too much for an automatic chunk size, compiles a smaller one."""
    placement = job.placement
    limits = _CPU if placement.on_cpu else _ACCELERATOR
    budget = max(limits.chunk_bytes, 4 * nbytes(job.leaves))  # Weights may be copied once a call.
    no_payload = job.rows.read(np.arange(0))

    @jax.jit  # So that `eval_shape` and the program share one trace.
    def chunk(leaves: Leaves, consts: Any, source: Any, payload: PyTree) -> Any:
        return function(leaves, job.loss.bind(consts), *job.gather(source, payload))

    def payload(*lead: int, sharding: Any = None) -> Any:
        def like(a: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*lead, *a.shape[1:]), a.dtype, sharding=sharding)

        return jax.tree.map(like, no_payload)

    share = limits.chunk_rows if chunk_size is None else chunk_size // placement.size
    while True:
        size = share * placement.size
        with full_precision():
            results = chunk.eval_shape(job.leaves, *job.operands, payload(size))
        held = moved = nbytes((results, payload(size))) // placement.size
        settled = chunk_size is not None or share == 1
        if settled or held <= budget:
            capacity = max(1, min(limits.block_rows // share, placement.block_bytes // moved))
            block = payload(capacity, size, sharding=placement.by_rows)
            arguments = job.leaves, *job.operands, block, np.int32(0)
            run = compile_now(_looped(chunk, results, capacity), *arguments, out=placement.by_rows)
            held = capacity * moved + getattr(run.memory_analysis(), "temp_size_in_bytes", 0)
            if settled or held <= budget:
                row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), results)
                return _Program(run, size, capacity, row, held)
        share = 1 << max(0, (share * budget // held).bit_length() - 1)


def _looped(chunk: Callable[..., Any], results: Any, capacity: int) -> Callable[..., Any]:
    def program(leaves: Leaves, consts: Any, source: Any, block: Any, count: jax.Array) -> Any:
        def at(index: Any) -> Any:
            return chunk(leaves, consts, source, jax.tree.map(lambda a: a[index], block))

        if capacity == 1:
            return jax.tree.map(lambda a: a[None], at(0))

        def write(index: jax.Array, done: Any) -> Any:
            put = jax.lax.dynamic_update_index_in_dim
            return jax.tree.map(lambda whole, part: put(whole, part, index, 0), done, at(index))

        empty = jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape), a.dtype), results)
        return jax.lax.fori_loop(0, count, write, empty)

    return program
