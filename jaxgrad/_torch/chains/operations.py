"""Turns one torch layer, or one traced call, into a step."""

import operator

import torch
from torch import fx, nn

from jaxgrad._models.chain import Step
from jaxgrad._torch.chains.signatures import REQUIRED, SIGNATURES
from jaxgrad._torch.errors import refusal
from jaxgrad._types import External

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
_SYNONYMS = {"axis": "dim", "train": "training"}


def layer_step(name: str, layer: External) -> Step | None:
    """None for a layer that does nothing.

    Sizes come from the tensors, as they do in torch: pruning leaves attributes out of date.
    """
    kind = type(layer)
    if kind is nn.Identity:
        return None
    if kind in _MODULES:
        op = _MODULES[kind]
        return _stateless_step(op, {key: getattr(layer, key) for key in SIGNATURES[op]})
    affine = {
        "scale": getattr(layer, "weight", None) is not None,
        "bias": getattr(layer, "bias", None) is not None,
    }
    options: dict[str, object]
    if kind is nn.Linear:
        if layer.weight.ndim != 2:
            raise refusal(f"{name!r}, whose weight is not a matrix")
        outputs, inputs = layer.weight.shape
        op = "linear"
        options = {"in_features": inputs, "out_features": outputs, "bias": affine["bias"]}
    elif kind is nn.BatchNorm1d:
        tracks = layer.running_mean is not None and layer.running_var is not None
        if layer.momentum is None or not layer.track_running_stats or not tracks:
            raise refusal(
                f"{name!r}, which has momentum=None, track_running_stats=False or no statistics"
            )
        options = {"features": len(layer.running_mean), "eps": layer.eps}
        op, options = "batch_norm", options | {"momentum": layer.momentum} | affine
    elif kind is nn.LayerNorm:
        shape = tuple(layer.normalized_shape)
        op, options = "layer_norm", {"shape": shape, "eps": layer.eps} | affine
    elif kind is nn.Dropout:
        op, options = "dropout", {"p": layer.p}
    else:
        raise refusal(f"{name!r}, a {kind.__name__}")
    return Step(op, tuple(options.items()), name)


def function_step(node: fx.Node, *, training: bool, index: int) -> Step:
    op = name_of(node).removesuffix("_")
    is_torch = node.op == "call_method" or node.target.__module__.startswith("torch")
    if is_torch and op in ("view", "reshape"):
        return _reshape_step(node)
    if not is_torch or op not in SIGNATURES:
        raise refusal(f"the operation {op!r}")
    options = _bind(op, node)
    if op != "dropout":
        return _stateless_step(op, options)
    if options["training"] != training:
        raise refusal("F.dropout without training=self.training")
    return Step(op, (("p", options["p"]),), f"dropout_at_{index}")


def _bind(op: str, node: fx.Node) -> dict[str, object]:
    """The value of each option. An argument that is not understood is never dropped."""
    signature, values = SIGNATURES[op], list(node.args[1:])
    if op == "squeeze" and len(values) > 1:
        values = [tuple(values)]
    names = [*signature, "dtype"] if op.endswith("softmax") else list(signature)
    given: dict[str, object] = dict(zip(names, values, strict=False))
    given |= {_SYNONYMS.get(key, key): value for key, value in node.kwargs.items()}
    for key in ("inplace", "_stacklevel"):  # Neither changes the result.
        given.pop(key, None)
    is_precise = given.pop("dtype", None) in (None, torch.float32, torch.float64)
    unknown = [key for key, value in given.items() if key not in signature and value is not None]
    if unknown or not is_precise or len(values) > len(names) or len(node.all_input_nodes) > 1:
        raise refusal(f"{op!r} with these arguments")
    options = {key: given.get(key, default) for key, default in signature.items()}
    return {key: tuple(v) if isinstance(v, list) else v for key, v in options.items()}


def _reshape_step(node: fx.Node) -> Step:
    sizes: External = (*node.args[1:], *node.kwargs.values())
    if len(sizes) == 1 and isinstance(sizes[0], tuple | list):
        sizes = sizes[0]
    keeps_batch = bool(sizes) and (sizes[0] == -1 or _is_batch_size(sizes[0]))
    if not keeps_batch or not all(isinstance(size, int) for size in sizes[1:]):
        raise refusal(f"{name_of(node)!r} to anything but (batch size, fixed sizes...)")
    return Step("reshape", (("shape", tuple(sizes[1:])),))


def _stateless_step(op: str, options: dict[str, object]) -> Step:
    if op.endswith("softmax") and options["dim"] in (None, REQUIRED, 0):
        raise refusal(f"{op!r} over the batch, or without dim=")
    if op == "flatten" and options["start_dim"] == 0:
        raise refusal("'flatten' over the batch")
    return Step(op, tuple(options.items()))


def asks_shape(node: External) -> bool:
    if node.target is operator.getitem:
        return asks_shape(node.args[0])
    is_size = node.op == "call_method" and node.target == "size"
    return is_size or (node.target is getattr and node.args[1] == "shape")


def _is_batch_size(node: External) -> bool:
    """Whether this is `x.size(0)` or `x.shape[0]`, and not, say, `x.shape[1:][0]`."""
    if not isinstance(node, fx.Node) or not asks_shape(node):
        return False
    if (*node.args[1:], *node.kwargs.values()) != (0,):
        return False
    source: External = node.args[0]
    while source.target is operator.getitem:
        source, part = source.args
        if not isinstance(part, slice) or part.start or part.step not in (None, 1):
            return False
    return True


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))
