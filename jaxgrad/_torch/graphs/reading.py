"""Reads a module as the definition of a graph.

For each mode, `branches` finds the path that suits all data. `batch_sizes` records that path at
several sizes, has `replay` turn each recording into nodes, and joins them into one program.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxgrad._data.tables import to_numpy
from jaxgrad._models import interpreter
from jaxgrad._models.program import Definition, GraphInput, Ref, Subgraph, Tensor
from jaxgrad._torch.errors import Refusal, refusal, state_refusal
from jaxgrad._torch.graphs import batch_sizes, batches, weights
from jaxgrad._torch.graphs.branches import Decider, EvenMasks
from jaxgrad._torch.graphs.recording import Recording, digest, record
from jaxgrad._torch.graphs.replay import WITHOUT_VALUES, Request
from jaxgrad._torch.graphs.source import Answers, UserModule
from jaxgrad._torch.graphs.writing import (
    dtype_name,
    finished,
    refs_of,
    statistics_of,
    updates_statistics,
)


class Premises(NamedTuple):
    """What the program of one mode rests on, besides a recording of the example."""

    answers: Answers
    """To the forward's branches on data."""
    other_paths: tuple[Answers, ...]
    short_cuts: tuple[EvenMasks, ...]
    settled: tuple[str, ...]
    """The buffers whose values were read."""


class Evidence(NamedTuple):
    """How some `Premises` stand now."""

    key: Hashable
    arrays: dict[str, np.ndarray]
    """The constants that the forward brought along, by their digests."""


class TracedGraph(NamedTuple):
    definition: Definition
    constants: dict[str, np.ndarray]
    """The tensors that the module uses and has not registered, by the paths that they are given."""
    premises: dict[bool, Premises]
    """By `training`."""


def read(source: UserModule, recordings: Mapping[bool, Recording]) -> TracedGraph:
    """`recordings` has one of the example in each mode to read, by `training`."""
    batch = recordings[False].batch
    inputs = tuple(
        GraphInput(name, tuple(x.shape[1:]), dtype_name(x.dtype))
        for name, x in batches.named(batch).items()
    )
    if taken := [each.name for each in inputs if each.name in source.tensors]:
        raise refusal(
            f"{taken[0]!r}, which names both an input and a tensor", "Rename one of them."
        )
    trained = frozenset().union(*(each.reached for each in recordings.values()))
    programs, premises, paths, constants = {}, {}, dict[str, str](), {}
    for training, natural in recordings.items():
        with naming_mode(training=training):
            decider = Decider(Request(source, training, trained), natural)
            answers, recording = decider.decide()
            request = Request(dataclasses.replace(source, answers=answers), training, trained)
            replayed = batch_sizes.for_any_size(request, recording)
            for key, array in replayed.arrays.items():
                constants[paths.setdefault(key, f"_constant{len(paths)}")] = array
            programs[training] = program = finished(replayed.draft, Ref(inputs[0].name), paths)
            for ref in refs_of(program) & replayed.failures.keys():
                raise replayed.failures[ref]
            _refuse_changes(request, program)
        premises[training] = Premises(
            answers,
            tuple(decider.tried),
            tuple(dict.fromkeys(decider.short_cuts)),
            tuple(sorted(replayed.settled)),
        )

    nodes = [node for program in programs.values() for node in program.nodes]
    statistics = {ref.name for node in nodes for ref in statistics_of(node)}
    tensors = (
        *(_tensor(source, path, trained, statistics) for path in source.tensors),
        *(Tensor(path, a.shape, a.dtype.name, "constant") for path, a in constants.items()),
    )
    takes_keywords = isinstance(batch, dict)
    definition = Definition(inputs, takes_keywords, tensors, programs[False], programs.get(True))
    settled = {path for each in premises.values() for path in each.settled}
    for path in sorted(settled.intersection(weights.changing(definition))):
        with naming_mode(training=True):
            what = f"a branch on data, or a number, from {path!r}, which training changes"
            raise refusal(what, WITHOUT_VALUES)
    return TracedGraph(definition, constants, premises)


def evidence_for(
    premises: Premises, source: UserModule, natural: Recording, *, training: bool
) -> Evidence:
    """If its key is as it was when a program was read, so is the program."""
    keys: list[Hashable] = [digest(to_numpy(p, source.tensors[p])) for p in premises.settled]
    recordings: dict[Answers, Recording] = {(): natural}
    for answers in dict.fromkeys([*premises.other_paths, premises.answers]):
        if answers:
            try:
                forced = dataclasses.replace(source, answers=answers)
                recordings[answers] = record(forced, natural.batch, training=training)
                keys.append(recordings[answers].key)
            except Exception as error:  # The user's forward may raise anything.
                keys.append(type(error).__name__)
    for masks in premises.short_cuts:
        with contextlib.suppress(Exception):  # Then its absence is what the key says.
            keys.append(record(source, masks.put_in(natural.batch), training=training).key)
    taken = recordings.get(premises.answers, natural)
    if taken.suspects is not None:
        forced = dataclasses.replace(source, answers=premises.answers)
        keys.append(batch_sizes.key_for_sizes(forced, taken, training=training))
    return Evidence((natural.key, *keys), taken.arrays)


@contextlib.contextmanager
def naming_mode(*, training: bool) -> Iterator[None]:
    """Evaluation mode is always read first, so a refusal in training mode has a way out."""
    try:
        yield
    except Refusal as error:
        if not training:
            raise
        raise Refusal(
            f"{error} This is only so in training mode: to predict or score, pass the module "
            "itself to those functions."
        ) from error.__cause__


def _refuse_changes(request: Request, program: Subgraph) -> None:
    for path, _ in program.updates:
        if path in request.source.parameters:
            raise refusal(
                f"a forward that changes the parameter {path!r}",
                "Only the optimizer may. Use a parametrization for a constraint like max_norm.",
            )
    if request.training:
        return
    for node in program.nodes:
        where = request.source.describe(node.layer)
        if updates_statistics(node):
            raise refusal(
                f"{where}, which stays in training mode after eval()",
                "jaxgrad scores in evaluation mode. Let eval() reach that layer.",
            )
        if interpreter.is_random(Subgraph((node,), program.output)):
            raise refusal(
                f"the random operation {node.op!r}, in {where}, in evaluation mode",
                "Scores must be repeatable. Draw only if self.training, and pass "
                "training=self.training to F.dropout.",
            )
    if program.updates:
        path, _ = program.updates[0]
        raise state_refusal(f"{path!r}, which forward changes in evaluation mode")


def _tensor(source: UserModule, path: str, trained: frozenset[str], statistics: set[str]) -> Tensor:
    tensor = source.tensors[path]
    dtype = dtype_name(source.dtype if tensor.is_floating_point() else tensor.dtype)
    shape, aliases = tuple(tensor.shape), source.aliases[path]
    if path in source.parameters:
        return Tensor(path, shape, dtype, "parameter" if path in trained else "frozen", aliases)
    return Tensor(path, shape, dtype, "statistic" if path in statistics else "buffer", aliases)
