"""Gives a graph's weights to a copy of a module, and checks that the two then agree."""

import numpy as np
import torch
from torch import nn

from jaxgrad._models.graph import Graph, arrays_of, definition_of
from jaxgrad._models.graph_traits import id_limits
from jaxgrad._models.program import Definition, GraphInput
from jaxgrad._torch import modules
from jaxgrad._torch.errors import refusal
from jaxgrad._torch.graphs import batches, checking, weights
from jaxgrad._torch.graphs.batches import TorchBatch
from jaxgrad._torch.graphs.source import UserModule, refuse_opaque, source_of

_SAME_ARCHITECTURE = "Pass a module of the architecture that the model was converted from."


def copy_like(graph: Graph, like: nn.Module) -> nn.Module:
    definition, arrays = definition_of(graph), arrays_of(graph)
    constants = {
        t.path: np.asarray(arrays[t.path]) for t in definition.tensors if t.kind == "constant"
    }
    paths = [path for path in arrays if path not in constants]
    refuse_opaque(source_of(like))
    source = source_of(modules.duplicate(like))
    with modules.isolated():
        if lacking := [path for path in source.tensors if path not in paths]:
            what = f"this model, which lacks the {lacking[0]!r} of `like`"
            raise refusal(what, _SAME_ARCHITECTURE)
        weights.write(graph, source, paths)
        batch = _made_up_batch(definition, source)
        # `like` keeps its own dropout and momentum, so training mode is not compared.
        check = checking.ModeCheck(source, batch, definition, constants, training=False)
        try:
            runs = check.in_torch()
            found = check.difference(runs, check.in_jax(runs))
        except (RuntimeError, TypeError, IndexError) as error:
            found = f"the rows that they take ({error})"
    if found:
        what = f"this model: with the same weights, it and `like` differ in {found}"
        raise refusal(what, _SAME_ARCHITECTURE)
    source.module.eval()
    return source.module


def _made_up_batch(definition: Definition, source: UserModule) -> TorchBatch:
    limits, generator = id_limits(definition), np.random.default_rng(0)

    def rows(input: GraphInput) -> torch.Tensor:
        shape, dtype = (batches.ROWS, *input.shape), getattr(torch, input.dtype)
        if dtype.is_floating_point:
            return torch.from_numpy(generator.random(shape)).to(source.dtype)
        # Other integers are masks, lengths or codes, and 1 suits most of those.
        low, high = (0, limits[input.name]) if input.name in limits else (1, 2)
        if dtype == torch.bool:  # True means padding in some masks and data in others.
            low = 0
        return torch.from_numpy(generator.integers(low, high, shape)).to(dtype)

    named = {each.name: rows(each) for each in definition.inputs}
    return named if definition.takes_keywords else named[definition.inputs[0].name]
