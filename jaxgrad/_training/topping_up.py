"""Whether a loader's short batch can be topped up with rows that the model then leaves out."""

import functools

from flax import nnx

from jaxgrad._aten.ir import Definition
from jaxgrad._aten.model import Graph, definition_of
from jaxgrad._aten.rowwise import rows_meet_only_in_norms
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import FACTS


def can_be_masked(job: Job) -> bool:
    """Whether rows meet nowhere but in BatchNorm, which can be told to leave some out."""
    if not job.network.is_stock or job.network.traits.sparse is not None:
        return False
    return all(
        FACTS.get(("masked", each.digest), functools.partial(rows_meet_only_in_norms, each))
        for each in _graphs_in(job.model)
    )


def has_norms(job: Job) -> bool:
    """A graph's BatchNorm need not keep statistics."""
    programs = [each.training for each in _graphs_in(job.model) if each.training]
    has_node = any(node.op == "batch_norm" for each in programs for node in each.nodes)
    return has_node or bool(job.network.indices(nnx.BatchStat))


def _graphs_in(model: nnx.Module) -> list[Definition]:
    if type(model) is Graph:  # Flax's walk takes longer than a short run.
        return [definition_of(model)]
    return [definition_of(each) for _, each in nnx.iter_modules(model) if type(each) is Graph]
