"""Reads a module as the definition of a graph."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import sympy

from jaxgrad._models.program import Definition, Input, Program, Tensor
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.graphs import batches, behaviour, exporting
from jaxgrad._torch.graphs.batches import Batch
from jaxgrad._torch.graphs.programs import Constants, Request, program_of
from jaxgrad._torch.graphs.source import Source
from jaxgrad._torch.graphs.writing import dtype_name, statistics_of

_BATCH_SIZES = (*range(2, 34), *(2**n + odd for n in range(6, 21) for odd in (0, 1)))
"""The batch sizes that export's conditions are tried on, besides the numbers in them."""


class Reading(NamedTuple):
    definition: Definition
    constants: Constants


def read(source: Source, batch: Batch, reached: Mapping[bool, frozenset[str]]) -> Reading:
    """`reached` has the parameters that get a gradient in each mode to read, by `training`."""
    inputs = tuple(
        Input(name, tuple(x.shape[1:]), dtype_name(x.dtype))
        for name, x in batches.named(batch).items()
    )
    names, constants = [each.name for each in inputs], Constants()
    if taken := [name for name in names if name in source.tensors]:
        raise refusal(
            f"{taken[0]!r}, which names both an input and a tensor", "Rename one of them."
        )
    trained = frozenset().union(*reached.values())
    programs = {
        training: _program(Request(source, names, training, trained, paths, constants), batch)
        for training, paths in reached.items()
    }
    nodes = [node for program in programs.values() for node in program.nodes]
    statistics = {ref.name for node in nodes for ref in statistics_of(node)}
    tensors = (
        *(_tensor(source, path, trained, statistics) for path in source.tensors),
        *(_constant(path, array) for path, array in constants.items()),
    )
    takes_keywords = isinstance(batch, dict)
    definition = Definition(inputs, takes_keywords, tensors, programs[False], programs.get(True))
    return Reading(definition, constants)


def _program(request: Request, batch: Batch) -> Program:
    source, training = request.source, request.training
    try:
        exported = exporting.export(source, batch, training=training)
        program = program_of(exported, request)
        behaviour.refuse_state(source, batch, training=training)
        if not training:
            behaviour.refuse_mixing_rows(source, batch)
            behaviour.refuse_fast_path(source, batch)
        _refuse_other_paths(exported, program, request, batch)
    except Refusal as error:
        if training:
            raise in_training(error) from error.__cause__
        raise
    return program


def in_training(error: Refusal) -> Refusal:
    return Refusal(
        f"{error} This is only so in training mode: to predict or score, pass the module itself "
        "to those functions."
    )


def _refuse_other_paths(
    exported: exporting.Export, program: Program, request: Request, batch: Batch
) -> None:
    """Export notes each condition on the batch size. Most are torch's own, and change nothing."""
    *_, last = exported.program.graph.find_nodes(op="placeholder")
    tried = set()
    for guard in last.meta["val"].fake_mode.shape_env.guards:
        rows = _breaking_size(guard.expr)
        if rows is None or rows in tried:
            continue
        tried.add(rows)
        try:
            other = exporting.export(request.source, batch, training=request.training, rows=rows)
            is_same = program_of(other, request) == program
        except (Refusal, RuntimeError):  # It may insist on its size, or be too large to allocate.
            is_same = False
        if not is_same:
            raise refusal(
                f"a forward that does something else for {rows} rows than for {exporting.ROWS} "
                f"{guard.sloc}",
                "jaxgrad chooses the size of a batch. Use x.shape[0] only as a size: do not loop "
                "over it, branch on it or pass it to int().",
            )


def _breaking_size(condition: sympy.Basic) -> int | None:
    near = {int(abs(n)) + step for n in condition.atoms(sympy.Integer) for step in (-1, 0, 1)}
    sizes = sorted(
        {*_BATCH_SIZES, *(size for size in near if _BATCH_SIZES[0] <= size <= _BATCH_SIZES[-1])}
    )
    for size in sizes:
        if not condition.xreplace(dict.fromkeys(condition.free_symbols, sympy.Integer(size))):
            return size
    return None


def _tensor(source: Source, path: str, trained: frozenset[str], statistics: set[str]) -> Tensor:
    tensor = source.tensors[path]
    dtype = dtype_name(source.dtype if tensor.is_floating_point() else tensor.dtype)
    shape, aliases = tuple(tensor.shape), source.aliases[path]
    if path in source.parameters:
        return Tensor(path, shape, dtype, "parameter" if path in trained else "frozen", aliases)
    return Tensor(path, shape, dtype, "statistic" if path in statistics else "buffer", aliases)


def _constant(path: str, array: np.ndarray) -> Tensor:
    return Tensor(path, array.shape, array.dtype.name, "constant")
