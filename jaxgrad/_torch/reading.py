"""Reads a torch module's `forward` as a chain of steps. Imported only when torch is needed."""

import copy
import operator
from typing import Any

import torch
from torch import fx, nn

from jaxgrad._models.chain import Step

_REQUIRED = object()

# Each function's arguments after the input, in order, with their defaults.
SIGNATURES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("relu", "relu6", "selu", "silu", "mish", "sigmoid", "tanh", "sin")},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "softmax": {"dim": _REQUIRED},
    "log_softmax": {"dim": _REQUIRED},
    "flatten": {"start_dim": 0, "end_dim": -1},
    "squeeze": {"dim": None},
    "dropout": {"p": 0.5, "training": True},
}
_MODULES: dict[type, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.ELU: "elu",
    nn.SELU: "selu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
    nn.Mish: "mish",
    nn.Softplus: "softplus",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
    nn.Softmax: "softmax",
    nn.LogSoftmax: "log_softmax",
    nn.Flatten: "flatten",
}


def read_steps(module: nn.Module) -> list[Step]:
    """The steps of `module`, or an error that names what cannot be converted."""
    for name, child in module.named_modules():
        if child._forward_hooks or child._forward_pre_hooks:
            raise _refusal(f"the hooks on {name or type(child).__name__!r}")
        if "forward" in vars(child) or type(child).__call__ is not nn.Module.__call__:
            raise _refusal(f"{name or type(child).__name__!r}, whose forward or call is replaced")
    steps = _trace(module, training=True)
    if steps != _trace(module, training=False):
        raise _refusal("a forward that takes another path in training mode")
    return steps


def with_names(module: nn.Module) -> nn.Module:
    """A lone layer has no name of its own, so it is called "0"."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(module).__name__}.")
    return nn.Sequential(module) if fx.Tracer().is_leaf_module(module, "") else module


def _trace(module: nn.Module, *, training: bool) -> list[Step]:
    # Tracing needs another mode, and `deepcopy` refuses tensors that hang on an autograd graph.
    cached = (value for child in module.modules() for value in vars(child).values())
    shared = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, cached)]
    module = copy.deepcopy(module, {id(tensor): tensor for tensor in shared}).train(training)
    try:
        graph = fx.Tracer().trace(module)
    except Exception as error:
        raise _refusal(f"a forward that torch.fx cannot trace ({error})") from error

    steps: list[Step] = []
    current, *nodes = graph.nodes
    for node in nodes:
        if _asks_shape(node) or (node.op == "placeholder" and not node.users):
            continue
        name = _name(node)
        if node.op in ("placeholder", "get_attr"):
            raise _refusal(f"the use of {name!r} in forward")
        if not node.args or node.args[0] is not current:
            raise _refusal(f"{name!r}, which does not take just the result of the step before")
        if node.op == "call_module":
            steps += _module_steps(name, module.get_submodule(name))
        elif node.op != "output":
            steps.append(_function_step(node, training, len(steps)))
        current = node
    return steps


def _module_steps(name: str, layer: Any) -> list[Step]:
    kind = type(layer)
    affine = {
        "scale": getattr(layer, "weight", None) is not None,
        "bias": getattr(layer, "bias", None) is not None,
    }
    if kind is nn.Identity:
        return []
    if kind in _MODULES:
        op = _MODULES[kind]
        return [_checked(op, {key: getattr(layer, key) for key in SIGNATURES[op]})]
    options: dict[str, Any]
    if kind is nn.Linear:
        sizes = {"in_features": layer.in_features, "out_features": layer.out_features}
        op, options = "linear", sizes | {"bias": affine["bias"]}
    elif kind is nn.BatchNorm1d:
        if layer.momentum is None or not layer.track_running_stats:
            raise _refusal(f"{name!r}, which has momentum=None or track_running_stats=False")
        options = {"features": layer.num_features, "eps": layer.eps, "momentum": layer.momentum}
        op, options = "batch_norm", options | affine
    elif kind is nn.LayerNorm:
        shape = tuple(layer.normalized_shape)
        op, options = "layer_norm", {"shape": shape, "eps": layer.eps} | affine
    elif kind is nn.Dropout:
        op, options = "dropout", {"p": layer.p}
    else:
        raise _refusal(f"{name!r}, a {kind.__name__}")
    return [Step(op, tuple(options.items()), name)]


def _function_step(node: fx.Node, training: bool, index: int) -> Step:
    op = _name(node).removesuffix("_")
    from_torch = node.op == "call_method" or node.target.__module__.startswith("torch")
    if from_torch and op in ("view", "reshape"):
        return _reshape_step(node)
    if not from_torch or op not in SIGNATURES:
        raise _refusal(f"the operation {op!r}")
    signature = SIGNATURES[op]
    given = dict(zip(signature, node.args[1:], strict=False)) | dict(node.kwargs)
    if given.get("dtype") is not None or len(node.all_input_nodes) > 1:
        raise _refusal(f"{op!r} with these arguments")
    options = {key: given.get(key, default) for key, default in signature.items()}
    if op != "dropout":
        return _checked(op, options)
    if options["training"] != training:
        raise _refusal("F.dropout without training=self.training")
    return Step(op, (("p", options["p"]),), f"dropout_at_{index}")


def _reshape_step(node: fx.Node) -> Step:
    sizes: Any = node.args[1:]
    batch, *shape = sizes[0] if sizes and isinstance(sizes[0], tuple | list) else sizes or [None]
    if not all(isinstance(size, int) for size in shape) or not (batch == -1 or _is_batch(batch)):
        raise _refusal(f"{_name(node)!r} to anything but (batch size, fixed sizes...)")
    return Step("reshape", (("shape", tuple(shape)),))


def _checked(op: str, options: dict[str, Any]) -> Step:
    if op.endswith("softmax") and options["dim"] in (None, _REQUIRED, 0):
        raise _refusal(f"{op!r} over the batch, or without dim=")
    if op == "flatten" and options["start_dim"] == 0:
        raise _refusal("'flatten' over the batch")
    return Step(op, tuple(options.items()))


def _asks_shape(node: Any) -> bool:
    if node.target is operator.getitem:
        return _asks_shape(node.args[0])
    is_size = node.op == "call_method" and node.target == "size"
    return is_size or (node.target is getattr and node.args[1] == "shape")


def _is_batch(node: Any) -> bool:
    """Whether this is `x.size(0)` or `x.shape[0]`."""
    return isinstance(node, fx.Node) and _asks_shape(node) and node.args[1:] == (0,)


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"Cannot convert {what}. from_torch takes a plain chain of Linear, BatchNorm1d, LayerNorm, "
        "Dropout, Flatten and common activations. Write any other model as an nnx.Module."
    )
