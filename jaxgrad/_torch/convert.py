"""Weights to and from PyTorch. The modules that import torch are imported only when called."""

import copy
import dataclasses
import functools
from collections.abc import Mapping

from flax import nnx

from jaxgrad._aten.model import Graph
from jaxgrad._base.checks import listing, optional_import
from jaxgrad._base.types import External
from jaxgrad._base.waiting import entry_point
from jaxgrad._engine.inputs import Inputs
from jaxgrad._engine.programs import FACTS
from jaxgrad._engine.stock import read_stock
from jaxgrad._files import recipes
from jaxgrad._models import origins
from jaxgrad._models.chain import Chain, Step, at_path
from jaxgrad._models.ensemble import Ensemble, Unconverted
from jaxgrad._models.grid import GridMLP
from jaxgrad._models.layers import ACTIVATIONS
from jaxgrad._models.mlp import MLP
from jaxgrad._models.modes import warn_if_undone
from jaxgrad._models.questions import question_of, remember_question
from jaxgrad._models.seen_columns import remember_columns, seen_columns
from jaxgrad._models.traits import wrapped_by
from jaxgrad._models.tree import ResidualTree
from jaxgrad._scaling.calibration import Calibrated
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
    converted is refused by name. A chain is checked on random rows, and not on `example`. If the
    module fails on those, the chain is returned unchecked, with a warning.

    Args:
        module: A `torch.nn.Module`, which is left as it was.
        example: A batch, a dict of batches by the names of `forward`'s arguments, or any other data
            that `predict` takes. Only a chain converts without it.

    Examples:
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
        if now != trained:
            for path, layer in nnx.iter_modules(model):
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
def to_torch(model: nnx.Module, *, like: External = None) -> External:
    """The model as a PyTorch module, in evaluation mode and with a copy of its weights.

    `torch.export` reads the result, with any batch size. A standardized model's takes and gives raw
    units, with the statistics as buffers.

    Args:
        model: An `MLP` or a `GridMLP`, a model from `from_torch`, or any of jaxgrad's wrappers,
            ensembles and trees of those or of PyTorch modules.
        like: A module to copy and give the weights to, in a wrapper for each network inside. It
            has the same layers and activations in the same order. Names may differ, unless the
            model was converted with an example and is not a chain. The copy's outputs and
            gradients are checked. Only what was converted from PyTorch needs it.

    Examples:
        >>> import torch
        >>> jg.to_torch(jg.GridMLP(2, 3, resolution=64, rngs=nnx.Rngs(0)))(torch.rand(5, 2)).shape
        torch.Size([5, 3])
    """
    optional_import("torch", needed_by="to_torch")
    from jaxgrad._torch import modules

    if like is not None:
        modules.with_names(like)  # Refuses what is not a module.
    origins.refresh(model, training=False)
    with modules.isolated():
        return _in_torch(model, None if like is None else _Template(like))


@dataclasses.dataclass
class _Template:
    """A module to copy for each network. A tree has many, so only the first copy is read."""

    module: External
    steps: list[Step] | None = None


def _in_torch(model: nnx.Module, like: _Template | None) -> External:
    from jaxgrad._scaling.in_torch import CalibratedModule, StandardizedModule, wrap_like
    from jaxgrad._torch import modules, twins

    result: External
    if isinstance(model, Standardized):
        inner = _in_torch(model.model, like)
        is_twin = isinstance(inner, twins.MLPModule | twins.GridModule | twins.TreeModule)
        if is_twin or wrapped_by(model.model):
            result = StandardizedModule(inner, model)
        else:  # A module of the user's may take its rows in another shape.
            result = wrap_like(model, inner)
    elif type(model) is Calibrated:
        result = CalibratedModule(_in_torch(model.model, like), model)
    elif type(model) is Ensemble:
        result = twins.EnsembleModule([_in_torch(member, like) for member in model.members])
    elif type(model) is ResidualTree:
        result = twins.TreeModule(model, [_in_torch(node.model, like) for node in model.nodes])
    elif isinstance(model, Unconverted):
        result = modules.duplicate(model.module)
    elif like is not None:
        result = _copy_like(model, like)
    elif own := next(origins.stand_ins(model), None):
        result = _copy_like(model, _Template(own.origin.module))
    else:
        result = (twins.GridModule if type(model) is GridMLP else twins.MLPModule)(_as_built(model))
    result.eval()
    remember_columns(result, seen_columns(model))
    remember_question(result, question_of(model))
    return result


def _as_built(model: External) -> External:
    """An `MLP` or a `GridMLP` that is what its options say, as it must be for a file."""
    if isinstance(model, Chain | Graph):
        raise TypeError(
            "A model that was converted from PyTorch goes back into a copy of its own module. Pass "
            "one as like=. For a tree or an ensemble, pass that of one network."
        )
    if type(model) not in (MLP, GridMLP):
        raise TypeError(f"to_torch takes jaxgrad's own models, but got a {type(model).__name__}.")
    if callable(activation := getattr(model, "activation", None)):
        model = copy.copy(model)
        model.activation = next((k for k, f in ACTIVATIONS.items() if f is activation), activation)

    def has_recipe() -> bool:
        return recipes.for_saving(model)["kind"] != "custom"

    stock = read_stock(model)  # Its key spares all but one node of a tree a trace.
    if stock is None or not FACTS.get(("has a recipe", stock.key), has_recipe):
        raise ValueError(
            f"to_torch cannot rebuild this {type(model).__name__}, which was edited or has a "
            f"function of your own as its activation. It knows {listing(ACTIVATIONS)}."
        )
    return model


def _copy_like(model: nnx.Module, like: _Template) -> External:
    from jaxgrad._torch import modules
    from jaxgrad._torch.chain import copy_to_torch, read
    from jaxgrad._torch.chain_check import (
        check_to_torch,
        layout_of,
        matched_layers,
        share_statistics,
    )

    if isinstance(model, Graph):
        require_graphs()
        from jaxgrad._torch.live import copy_like

        return copy_like(model, like.module)
    layout = layout_of(model)
    result = modules.duplicate(like.module)
    named = modules.with_names(result)
    steps = like.steps = like.steps or read(named).steps
    layers = matched_layers(layout, steps)
    copy_to_torch(named, steps, layers)
    training = share_statistics(layout, steps)
    check_to_torch(named, steps, model, layers, rows=layout.rows, training=training)
    return result
