"""The program of a pass: a function of a chunk, looped over a block, at a size that fits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgrad._base.machine import nbytes
from jaxgrad._base.settings import full_precision
from jaxgrad._base.types import Array, Leaves, ModelInput, PyTree
from jaxgrad._data.fields import row_count
from jaxgrad._data.indices import power_of_two_within
from jaxgrad._data.rows import Payload
from jaxgrad._engine.forms import TRIAL_ROWS
from jaxgrad._engine.jaxprs import AnyJaxpr, dtype_of, jaxpr_of, shape_of
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.programs import FACTS, Program, compile_now

# How much a model computes for each row, judged from its trace before anything is compiled.

_FUSED = ("broadcast_in_dim", "iota")
"""XLA makes the results of these only as they are used."""


def activation_bytes(job: Job) -> int:
    """The size, per row, of the outputs of the layers that run along a sequence or over an image.

    These make a row large though the weights are small. A dense network has none.
    """

    def measure() -> int:
        trace, _ = job.network.trace_forward(job.rows.x_field, TRIAL_ROWS)
        return _layer_bytes(trace.jaxpr, steps=1) // TRIAL_ROWS

    key = "activations", job.network.architecture, job.rows.x_field, job.trace_key
    return FACTS.get(key, measure)


def _layer_bytes(jaxpr: core.Jaxpr, steps: int) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            shape, dtype = shape_of(eqn.outvars[0]), dtype_of(eqn.outvars[0])
            if steps > 1 or len(shape) > 2:
                total += steps * math.prod(shape) * dtype.itemsize
        turns = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        total += sum(_layer_bytes(f, steps * turns) for f in core.jaxprs_in_params(eqn.params))
    return total


def working_bytes(function: AnyJaxpr) -> int:
    """The most that a traced function holds at a time. XLA's own figure is mostly within 2x."""
    jaxpr = jaxpr_of(function)
    return _peak(jaxpr, [var for var in jaxpr.outvars if isinstance(var, core.Var)])


def _peak(jaxpr: core.Jaxpr, wanted: list[core.Var]) -> int:
    """It walks backwards, and so passes over what XLA will drop, such as the dense gradients."""
    live, peak = set(wanted), 0
    sizes = {v: _size(v) for e in jaxpr.eqns if e.primitive.name not in _FUSED for v in e.outvars}
    held = sum(sizes.get(var, 0) for var in live)
    for eqn in reversed(jaxpr.eqns):
        if live.isdisjoint(eqn.outvars):
            continue
        for var in {v for v in eqn.invars if isinstance(v, core.Var)} - live:
            live.add(var)
            held += sizes.get(var, 0)
        inner = 0
        for each in core.jaxprs_in_params(eqn.params):
            results = zip(eqn.outvars, each.outvars, strict=False)
            inner = max(
                inner, _peak(each, [v for o, v in results if o in live and isinstance(v, core.Var)])
            )
        made = sum(sizes.get(var, 0) for var in eqn.outvars if var in live)
        peak = max(peak, held, held - made + inner)
        held -= made
    return peak


def _size(var: core.Var) -> int:
    return math.prod(shape_of(var)) * dtype_of(var).itemsize if shape_of(var) else 0


# The program of a pass: a function of a chunk, looped over a block, at a size that fits.

_WORST_MISS = 4
"""A program that holds this many times its budget, against the estimate, is compiled again."""
_LIGHT_SHARED_ROWS = 4096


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


class Results(NamedTuple):
    rows: PyTree = None
    """Arrays with an entry for each row."""
    total: PyTree = None
    """Arrays that are added up over the chunks."""


ChunkFunction = Callable[[Chunk], Results]
_TracedChunk = Callable[[Leaves, Operands, Payload, jax.Array], Results]
"""It takes the model, the operands, a chunk or block of rows, and how many of them are real."""


@dataclasses.dataclass(frozen=True)
class BlockProgram:
    run: Program
    chunk_size: int
    chunks: int
    """The chunks in a block."""
    row: PyTree
    """The shapes and dtypes of one row's results."""
    total: PyTree
    """The shapes and dtypes of the sum."""
    moved_bytes: int
    """The size of a block's rows and results, on each device."""
    held_bytes: int
    """That, and what the compiler says that a call needs besides."""
    fewest_shared_rows: int
    """On a CPU, fewer rows than this are not worth a thread of their own."""


def compile_block_program(
    job: Job, function: ChunkFunction, chunk_size: int | None
) -> BlockProgram:
    """An automatic chunk size shrinks until its trace fits. Tracing is quicker than compiling."""
    placement, limits = job.placement, job.placement.limits
    budget = max(limits.chunk_bytes, 4 * nbytes(job.leaves))  # Weights may be copied once a call.
    count = np.int32(0)

    @jax.jit  # So that the measuring and the program share one trace.
    def chunk(leaves: Leaves, operands: Operands, payload: Payload, count: jax.Array) -> Results:
        x, y = job.gather(operands.source, payload)
        is_real = jnp.arange(row_count(x)) < count
        return function(Chunk(leaves, operands.loss, x, y, is_real, operands.argument))

    per_device = _first_chunk(job) if chunk_size is None else chunk_size // placement.size
    while True:
        size = per_device * placement.size
        is_settled = chunk_size is not None or per_device == 1
        payload = job.payload_shapes((size,))
        with full_precision():
            traced = chunk.trace(job.leaves, job.operands, payload, count)
        results = traced.out_info
        moved = max(1, nbytes((results.rows, payload)) // placement.size)
        allowed = max(limits.chunk_moved_bytes, 4 * nbytes(job.leaves))
        if moved > allowed and not is_settled:
            per_device = power_of_two_within(per_device * allowed // moved)
            continue

        chunks = max(1, min(limits.block_rows // per_device, limits.block_bytes // moved))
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
            # A GPU's compiler tries its kernels out at full size, and can itself run out of memory.
            if is_settled or "RESOURCE_EXHAUSTED" not in str(error):
                raise
            per_device = power_of_two_within(per_device // 16)
            continue
        held = chunks * moved + run.working_bytes()
        if is_settled or held <= _WORST_MISS * budget:
            row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), results.rows)
            shared = _LIGHT_SHARED_ROWS if _is_light(job) else 1
            return BlockProgram(run, size, chunks, row, results.total, chunks * moved, held, shared)
        per_device = power_of_two_within(per_device * budget // held)


def _is_light(job: Job) -> bool:
    """Whether the device takes only about a microsecond per row: the model is small and dense."""
    is_small = nbytes(job.leaves) <= job.placement.limits.light_model_bytes
    return is_small and activation_bytes(job) == 0


def _first_chunk(job: Job) -> int:
    """The rows for each device. A good guess saves tracing twice, and keeps a chunk in cache."""
    limits = job.placement.limits
    room = max(limits.chunk_activation_bytes, nbytes(job.leaves))  # Each chunk reads the weights.
    # A small call is padded to one chunk, and half of one costs a light model's long pass only 2%.
    most = limits.chunk_rows // 2 if _is_light(job) else limits.chunk_rows
    return min(most, power_of_two_within(room // max(activation_bytes(job), 1)))


def _over_block(chunk: _TracedChunk, shapes: Results, chunks: int, size: int) -> _TracedChunk:
    """Runs `chunk` on as many chunks of a block as hold real rows."""

    def program(leaves: Leaves, operands: Operands, block: Payload, count: jax.Array) -> Results:
        def at(index: int | jax.Array) -> Results:
            payload = tuple(array[index] for array in block)
            return chunk(leaves, operands, payload, (count - index * size).astype(jnp.int32))

        if chunks == 1:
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
        return jax.lax.fori_loop(0, -(-count // size), add, empty)

    return program
