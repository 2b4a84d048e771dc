"""Weights to and from PyTorch. The modules that import torch are imported only when called."""

from flax import nnx

from jaxgrad._extras import optional_import
from jaxgrad._models.chain import Chain, layer_of
from jaxgrad._surroundings import entry_point
from jaxgrad._torch import matching
from jaxgrad._types import External


@entry_point
def from_torch(module: External) -> Chain:
    """Converts a PyTorch module, with its weights, running statistics and names.

    The module's `forward` must be a chain of Linear, BatchNorm1d, LayerNorm, Dropout, Flatten and
    common activations, as modules or functions. Anything else is refused by name. A kernel is the
    transpose of PyTorch's weight. Parameters with `requires_grad=False`, or cut off by `no_grad`
    or `detach`, stay frozen. The result's outputs and gradients are checked against the module's.

    Example:
        >>> import torch
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> jg.grad_norms(jg.from_torch(net), x, y, wrt="2.weight").norm.shape
        (512,)
    """
    optional_import("torch", needed_by="from_torch")
    from jaxgrad._torch import checking, modules, reading, weights

    named = modules.with_names(module)
    steps, frozen = reading.read(named)
    chain = Chain(steps, frozen)
    layers = {step.name: layer_of(chain, step.name) for step in steps if step.name}
    weights.copy_from_torch(named, steps, layers)
    checking.check_from_torch(named, steps, chain, layers)
    if not named.training:
        chain.eval()
    return chain


@entry_point
def to_torch(model: nnx.Module, *, like: External) -> External:
    """A copy of the PyTorch module `like`, in evaluation mode, with the weights of `model`.

    The copy's outputs and gradients are checked against the model's.

    Args:
        model: An `MLP`, or a model from `from_torch`.
        like: A module with the same layers and activations in the same order. Names may differ.
    """
    optional_import("torch", needed_by="to_torch")
    from jaxgrad._torch import checking, modules, reading, weights

    layout = matching.layout_of(model)
    modules.with_names(like)  # Refuses what is not a module.
    result = modules.duplicate(like)
    named = modules.with_names(result)
    steps = reading.read(named).steps
    layers = matching.matched_layers(layout, steps)
    weights.copy_to_torch(named, steps, layers)
    training = matching.share_statistics(layout, steps)
    checking.check_to_torch(named, steps, model, layers, rows=layout.rows, training=training)
    result.eval()
    return result
