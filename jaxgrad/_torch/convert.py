"""Weights to and from PyTorch. The modules that import torch are imported only when called."""

import functools
from collections.abc import Mapping

from flax import nnx

from jaxgrad._aten.model import Graph
from jaxgrad._base.checks import optional_import
from jaxgrad._base.types import External
from jaxgrad._base.waiting import entry_point
from jaxgrad._engine.inputs import Inputs
from jaxgrad._models import origins
from jaxgrad._models.chain import Chain, at_path
from jaxgrad._models.modes import warn_if_undone
from jaxgrad._models.questions import question_of, remember_question
from jaxgrad._models.seen_columns import remember_columns, seen_columns
from jaxgrad._scaling.model import Standardized
from jaxgrad._torch.errors import Refusal, require_graphs
from jaxgrad._torch.example import first_rows
from jaxgrad._torch.signatures import remember_arguments, signature_of

_PASS_AN_EXAMPLE = (
    "A module that is not a plain chain is read from a batch: call from_torch(module, example)."
)


@entry_point
def from_torch(module: External, example: Inputs | None = None) -> Chain | Graph:
    """Converts a PyTorch module, with its weights, running statistics and names.

    A chain of Linear, BatchNorm1d, LayerNorm, Dropout, Flatten and common activations becomes a
    model of Flax's layers, where a kernel is the transpose of PyTorch's weight. Any other module
    is recorded as it runs, and keeps PyTorch's layouts. Parameters that get no gradient stay
    frozen. The result's outputs and gradients are checked against the module's, and what cannot be
    converted is refused by name.

    Args:
        module: A `torch.nn.Module`, which is left as it was.
        example: A batch, a dict of batches by the names of `forward`'s arguments, or any other data
            that `predict` takes. Only a chain converts without it.

    Example:
        >>> import torch
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> jg.grad_norms(jg.from_torch(net), x, y, wrt="2.weight").norm.shape
        (512,)
    """
    optional_import("torch", needed_by="from_torch")
    from jaxgrad._torch import modules

    modules.with_names(module)  # Refuses what is not a module.
    model = _converted(module, example)
    remember_columns(model, seen_columns(module))
    remember_question(model, question_of(module))
    remember_arguments(model, module)
    modes_of = functools.partial(modules.modes_of, module)
    warn_if_undone("", modes_of, training=False)
    if module.training:  # A layer that was held by hand stays so, and `fit` can then tell.
        now, trained = modes_of(None), modes_of(True)
        for path, layer in nnx.iter_modules(model) if now != trained else ():
            name = ".".join(map(str, path))
            if trained.get(name) and not now[name]:
                layer.eval()
    return model


def _converted(module: External, example: Inputs | None) -> Chain | Graph:
    takes = signature_of(module)
    # A chain of one input needs no example, so one that is plainly an array is not read for it.
    rows = None if example is None or hasattr(example, "__array__") else first_rows(example, takes)
    if not isinstance(rows, Mapping):  # A chain takes no keywords.
        try:
            return _chain_of(module)
        except Refusal as error:
            if example is None:
                raise Refusal(f"{error} {_PASS_AN_EXAMPLE}") from error.__cause__
    require_graphs()
    from jaxgrad._torch import live

    graph = live.graph_of(
        module, first_rows(example, takes) if rows is None else rows, training=True
    )
    if module.training:
        graph.train()
    return graph


def _chain_of(module: External) -> Chain:
    from jaxgrad._torch import modules
    from jaxgrad._torch.chain import copy_from_torch, read
    from jaxgrad._torch.chain_check import check_from_torch

    named = modules.with_names(module)
    steps, frozen = read(named)
    chain = Chain(steps, frozen)
    layers = {step.name: at_path(chain, step.name) for step in steps if step.name}
    copy_from_torch(named, steps, layers)
    check_from_torch(named, steps, chain, layers)
    if not named.training:
        chain.eval()
    return chain


@entry_point
def to_torch(model: nnx.Module, *, like: External) -> External:
    """A copy of the PyTorch module `like`, in evaluation mode, with the weights of `model`.

    The copy's outputs and gradients are checked against the model's.

    Args:
        model: An `MLP`, or a model from `from_torch`. If it is standardized, the copy is wrapped
            in a module that takes and gives raw units, with the statistics as buffers.
        like: A module with the same layers and activations in the same order. Names may differ,
            unless the model was converted with an example and is not a chain.
    """
    optional_import("torch", needed_by="to_torch")
    result = _copy_like(model, like)
    remember_columns(result, seen_columns(model))
    remember_question(result, question_of(model))
    return result


def _copy_like(model: nnx.Module, like: External) -> External:
    from jaxgrad._scaling.in_torch import wrap_like
    from jaxgrad._torch import modules
    from jaxgrad._torch.chain import copy_to_torch, read
    from jaxgrad._torch.chain_check import (
        check_to_torch,
        layout_of,
        matched_layers,
        share_statistics,
    )

    modules.with_names(like)  # Refuses what is not a module.
    origins.refresh(model, training=False)
    if isinstance(model, Standardized):
        return wrap_like(model, to_torch(model.model, like=like))
    if isinstance(model, Graph):
        require_graphs()
        from jaxgrad._torch.live import copy_like

        return copy_like(model, like)
    layout = layout_of(model)
    result = modules.duplicate(like)
    named = modules.with_names(result)
    steps = read(named).steps
    layers = matched_layers(layout, steps)
    copy_to_torch(named, steps, layers)
    training = share_statistics(layout, steps)
    check_to_torch(named, steps, model, layers, rows=layout.rows, training=training)
    result.eval()
    return result
