"""Finds the layer in which a graph and its module part, once their outputs differ."""

import itertools

import jax
import numpy as np
import torch

from jaxgrad._models import interpreter
from jaxgrad._models.operations.table import Value
from jaxgrad._models.program import OpNode, Subgraph
from jaxgrad._torch.comparison import full_float64
from jaxgrad._torch.graphs import batches, trials
from jaxgrad._torch.graphs.source import UserModule
from jaxgrad._torch.graphs.torch_side import Watcher
from jaxgrad._torch.graphs.trials import Trial


def first_to_differ(
    source: UserModule, trial: Trial, program: Subgraph, values: dict[str, np.ndarray]
) -> str:
    """The first layer whose result is nowhere in the graph. Results are matched by their norms."""
    norms = [np.linalg.norm(array.astype(float)) for array in values.values()]

    def watch(node: OpNode, value: Value) -> None:
        norms.extend(np.linalg.norm(np.asarray(each, float)) for each in jax.tree.leaves(value))

    with full_float64():
        interpreter.run(program, values, dropout=False, watch=watch)
    tensors = trials.leaves(source, trial.values)
    watcher = Watcher(source, tensors, trial.dtype, training=trial.training)
    watcher.call(batches.each(torch.clone, trial.batch))
    for layer, results in itertools.groupby(watcher.results, lambda result: result[0]):
        *_, (_, _, last) = results
        if last.is_floating_point() and not np.isclose(norms, last.norm().item()).any():
            return layer
    return ""
