"""A module as it is now: its graph, which is read again only when it computes something else."""

import collections
import warnings
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from torch import nn

from jaxgrad._models.graph import Graph, definition_of
from jaxgrad._models.program import Definition
from jaxgrad._torch import modules
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.example import Example
from jaxgrad._torch.graphs import checking, reading, recording, weights
from jaxgrad._torch.graphs.batches import Batch
from jaxgrad._torch.graphs.source import Source, refuse_opaque, source_of
from jaxgrad._torch.tensors import warn_of_shared_memory

_CAPACITY = 64


class _Entry(NamedTuple):
    definition: Definition
    digests: dict[str, str]
    """Of the constants that each recording brings along, by path."""
    literals: dict[str, np.ndarray]
    """The other constants, which are written out in the forward."""


_ENTRIES: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()


def graph_of(module: nn.Module, example: Example, *, training: bool) -> Graph:
    """The module with a copy of its present weights, in evaluation mode.

    Args:
        module: Is left as it was.
        example: Any number of rows, as an array or as a dict of forward's keywords.
        training: Whether to read training mode too.
    """
    with modules.isolated(), warnings.catch_warnings(action="ignore"):
        source = source_of(module)
        refuse_opaque(source)
        batch, evaluation = recording.record_example(source, example)
        recordings = {False: evaluation}
        if training:
            recordings[True] = _record_training(source, batch)
        constants = {k: a for each in recordings.values() for k, a in each.constants.items()}
        key = recording.outline(source), *(each.key for each in recordings.values())
        entry = _ENTRIES.pop(key, None) or _read(source, batch, recordings, constants)
        _ENTRIES[key] = entry
        if len(_ENTRIES) > _CAPACITY:
            _ENTRIES.popitem(last=False)
        arrays = entry.literals | {path: constants[each] for path, each in entry.digests.items()}
        graph = Graph(entry.definition, arrays | weights.arrays_in(source))
    trained = [(p, t) for p, t in source.tensors.items() if t.requires_grad and t.numel()]
    warn_of_shared_memory(trained, "To tie them, assign one Parameter to both.")
    return graph


def write_back(graph: Graph, module: nn.Module) -> None:
    """Copies what training changed into the module's own tensors, so that its optimizer works."""
    with modules.isolated():
        weights.write(graph, source_of(module), weights.changing(definition_of(graph)))


def _record_training(source: Source, batch: Batch) -> recording.Recording:
    try:
        return recording.record(source, batch, training=True)
    except Refusal as error:
        raise reading.in_training(error) from error.__cause__
    except Exception as error:  # The user's forward may raise anything.
        what = f"this {type(source.module).__name__}, which fails on the example ({error})"
        raise reading.in_training(refusal(what, "Its forward must run on x alone.")) from error


def _read(
    source: Source,
    batch: Batch,
    recordings: Mapping[bool, recording.Recording],
    recorded: Mapping[str, np.ndarray],
) -> _Entry:
    reached = {training: each.reached for training, each in recordings.items()}
    with modules.quiet():
        definition, constants = reading.read(source, batch, reached)
        found = checking.difference(source, batch, definition, constants)
    if found:
        raise refusal(
            f"this {type(source.module).__name__}: torch.export's graph differs from it in {found}",
            "Export misses code that runs only on real tensors or only for some batch sizes. "
            "Take that out of forward, or write the model as an nnx.Module.",
        )
    digests = {path: digest for digest, path in constants.paths.items() if digest in recorded}
    literals = {path: array for path, array in constants.items() if path not in digests}
    return _Entry(definition, digests, literals)
