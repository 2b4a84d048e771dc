"""Reads a plain chain of layers as steps, by torch.fx, and copies its tensors to and from a model.

Unlike a graph, a chain needs no example, and converts on an older torch too.
"""

import functools
import inspect
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import torch
from flax import nnx
from torch import fx, nn

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.columns import to_numpy
from jaxgrad._models.chain import Step
from jaxgrad._models.hidden_state import MOST_ITEMS, Inventory, doubt_about
from jaxgrad._torch import compat, modules
from jaxgrad._torch.errors import refusal
from jaxgrad._torch.modules import (
    attributes_of,
    refuse_kept,
    refuse_overflow,
    warn_of_shared_memory,
)
from jaxgrad._torch.sandbox import PrivateDraws

Layers: TypeAlias = Mapping[str, nnx.Module]
"""A model's layers, by the names of the torch layers that they stand for."""

_REQUIRED = object()
# Each function's arguments after the input, in order, with their defaults.
SIGNATURES: dict[str, dict[str, object]] = {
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
    "detach": {},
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
_SYNONYMS = {"axis": "dim", "train": "training"}
_STATISTICS = {"mean": "running_mean", "var": "running_var"}
_AFFINE = {"scale": "weight", "bias": "bias"}
_TORCH_NAMES = {
    "linear": {"kernel": "weight", "bias": "bias"},
    "batch_norm": _AFFINE | _STATISTICS,
    "held_batch_norm": _AFFINE | _STATISTICS,
    "layer_norm": _AFFINE,
}
_DETACH = Step("detach")


class TracedChain(NamedTuple):
    steps: list[Step]
    frozen: list[str]
    """The paths of the parameters that get no gradient in training."""


def read(module: nn.Module) -> TracedChain:
    """The steps of `module`, or an error that names what cannot be converted."""
    _refuse_interceptions(module)
    with modules.isolated():
        # One list of steps serves both modes, so both are traced and compared.
        training = _Trace(module, training=True)
        evaluation = _Trace(module, training=False)
    # `set_grad_enabled(self.training)` only saves memory, and scores are of the training graph.
    is_same_path = _without_detach(training) == _without_detach(evaluation)
    only_saves_memory = is_same_path and not evaluation.is_attached
    if training.steps != evaluation.steps and not only_saves_memory:
        raise refusal("a forward that takes another path, or gradient mode, in training mode")
    for step in evaluation.steps:
        if _depends_on_mode(step) and evaluation.is_training(step):
            raise refusal(
                f"{step.name!r}, which stays in training mode after eval()",
                "jaxgrad scores in evaluation mode. Let eval() reach that layer.",
            )
    _refuse_unusable(module, training.steps)
    if doubts := training.doubts + evaluation.doubts:
        checks.warn(doubt_about(doubts))

    # Of the layers that `train()` holds in evaluation mode, dropout goes and a norm is held too.
    steps = []
    for step in training.steps:
        if not _depends_on_mode(step) or training.is_training(step):
            steps.append(step)
        elif step.op == "batch_norm":
            steps.append(step._replace(op="held_batch_norm"))
    return TracedChain(steps, _frozen_paths(training.module, steps))


def copy_from_torch(module: nn.Module, steps: Sequence[Step], layers: Layers) -> None:
    slots = list(tensors(module, steps))
    named = [(slot.path, slot.tensor) for slot in slots]
    warn_of_shared_memory(named, "If that is what you want, clone one first.")
    for slot in slots:
        variable, values = slot.variable(layers), slot.read()
        with np.errstate(over="ignore"):
            rounded = np.array(values, variable.dtype, order="C")
        refuse_overflow(slot.path, values, rounded, "the new dtype", "Turn on jax_enable_x64.")
        variable.set_value(jax.device_put(rounded))


def copy_to_torch(module: nn.Module, steps: Sequence[Step], layers: Layers) -> None:
    for slot in tensors(module, steps):
        values = np.array(slot.variable(layers)[...], np.float64)
        slot.write(values)
        cure = "Pass like.float() or like.double()."
        refuse_overflow(slot.path, values, slot.read(), "the new dtype", cure)


def _refuse_interceptions(module: nn.Module) -> None:
    for name, child in module.named_modules():
        label = name or type(child).__name__
        if compat.hooks_on(child, "forward_hooks") or compat.hooks_on(child, "forward_pre_hooks"):
            raise refusal(f"the hooks on {label!r}", "Remove them, with their handle's remove().")
        if "forward" in vars(child) or type(child).__call__ is not nn.Module.__call__:
            raise refusal(f"{label!r}, whose forward or call is replaced")


def _depends_on_mode(step: Step) -> bool:
    return step.op == "batch_norm" or (step.op == "dropout" and dict(step.options)["p"] > 0)


class _Trace:
    """The steps that a copy of a module takes in one mode."""

    def __init__(self, module: nn.Module, *, training: bool) -> None:
        self.module = modules.duplicate(module)
        modules.set_mode(self.module, training=training)
        self.steps: list[Step] = []
        self._training = training
        self._layers = dict(self.module.named_modules())
        # Whether a gradient of the latest result would reach any parameter.
        self.is_attached = False
        self._tracer = _Tracer(self.module)

        before = self._inventory()
        graph = self._graph(self._tracer)
        self.doubts = self._refuse_state(before)

        # In a chain, each node takes the result of the one before, and the first is the input.
        first, *nodes = graph.nodes
        latest = {first}
        for node in nodes:
            # `x.size(0)` is no step. The reshape that takes it looks back at it.
            if _asks_shape(node):
                continue
            name = _name_of(node)
            if node.op == "get_attr":
                raise refusal(f"the use of {name!r} in forward")
            if not node.args or not any(node.args[0] is each for each in latest):
                raise refusal(f"{name!r}, which does not take just the result of the step before")
            if node.op != "output":
                self._add(node)
            # After a step in place, its input and its result are one tensor.
            latest = latest | {node} if self._is_in_place(node) else {node}

    def is_training(self, step: Step) -> bool:
        """An overridden `train` can hold a layer in one mode. `F.dropout` has no layer."""
        layer = self._layers.get(step.name or "")
        return self._training if layer is None else layer.training

    def _inventory(self) -> Inventory:
        """With the buffers, since a chain keeps none but BatchNorm's."""
        attributes = attributes_of(self._layers) | dict(self.module.named_buffers())
        return Inventory(attributes, self._layers.values(), _small_content)

    def _refuse_state(self, before: Inventory) -> list[str]:
        """Returns what may be state, though no call has shown that it is."""
        after = self._inventory()
        doubts = after.unseen() if self._training else []
        if after.changed_since(before):
            self._graph(_Tracer(self.module))
            kept = self._inventory().kept_since(after, training=self._training)
            refuse_kept(self.module, kept)
            doubts += kept.doubts
        return doubts

    def _graph(self, tracer: "_Tracer") -> fx.Graph:
        try:
            # The forward may switch gradients off for good.
            with torch.enable_grad(), PrivateDraws() as draws:
                graph = tracer.trace()
        except Exception as error:
            raise refusal(f"a forward that torch.fx cannot trace ({error})") from error
        # fx has made a constant of the draw, or has taken one side of a branch on it.
        if draws.drawn:
            raise refusal("a forward that draws random numbers, other than for dropout")
        return graph

    def _add(self, node: fx.Node) -> None:
        name = _name_of(node)
        if node.op == "call_module":
            step = _layer_step(name, self._layers[name])
        else:
            step = _function_step(node, training=self._training, index=len(_without_detach(self)))
        if step is None:
            return
        if step.changes_values and node in self._tracer.under_autocast:
            raise refusal(
                f"{name!r}, which runs under torch.autocast",
                "Move the autocast out of forward, to where the module is called.",
            )
        if step != _DETACH:
            self.steps.append(step)
        self.is_attached |= any(t.tensor.requires_grad for t in tensors(self.module, [step]))
        # A cut before any trained parameter changes nothing, and gets no step.
        if self.is_attached and (step == _DETACH or self._cuts_gradient(node, step)):
            self.steps.append(_DETACH)
            self.is_attached = False

    def _cuts_gradient(self, node: fx.Node, step: Step) -> bool:
        if node not in self._tracer.without_gradient:
            return False
        if self._is_in_place(node) or step.op == "dropout":
            # These hand on their input, at least in one mode, with its old history.
            raise refusal(
                f"{_name_of(node)!r}, which gets a tensor with a gradient under no_grad",
                "Call detach() on its input.",
            )
        return step.changes_values

    def _is_in_place(self, node: fx.Node) -> bool:
        name = _name_of(node)
        if node.op == "call_module":
            return bool(getattr(self._layers[name], "inplace", False))
        return name.endswith("_") or bool(node.kwargs.get("inplace"))


def _small_content(value: External) -> Hashable:
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    return repr(value.tolist()) if is_dense and value.numel() <= MOST_ITEMS else None


def _without_detach(trace: _Trace) -> list[Step]:
    return [step for step in trace.steps if step != _DETACH]


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Passes an fx proxy through a copy of a module, and notes what an fx graph leaves out.

    `fx.Tracer` would patch `nn.Module` for all threads. Here only the copy's calls are diverted.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(fx.Graph())
        self._module = module
        self._devices = {each.device.type for each in module.parameters()} - {"meta"} or {"cpu"}
        # The conversion may itself be called from within some module's forward.
        self._outer_calls = len(list(compat.running_layers()))
        self.without_gradient: set[fx.Node] = set()
        self.under_autocast: set[fx.Node] = set()

    def trace(self) -> fx.Graph:
        layers = dict(self._module.named_modules())
        parameters = {path: dict(compat.own_parameters(each)) for path, each in layers.items()}
        for path, layer in layers.items():
            # Its hooks, which would run on proxies, are left to the check.
            call = functools.partial(self.create_proxy_of_call, path)
            compat.divert_calls(layer, call if modules.is_layer(layer) else layer.forward)
            compat.hold_parameters_in(layer, _Watched(self, path, parameters[path]))
        output = call_with_defaults(self._module, self.create_proxy("placeholder", "x", (), {}))
        self.create_node("output", "output", (self.create_arg(output),), {})
        for path, layer in layers.items():  # The steps are read from the real parameters.
            compat.hold_parameters_in(layer, parameters[path])
        return self.graph

    def create_proxy_of_call(self, path: str, *args: External, **kwargs: External) -> fx.Proxy:
        return self.create_proxy("call_module", path, args, kwargs)

    def create_arg(self, value: External) -> External:
        if isinstance(value, torch.Tensor):
            paths = {id(tensor): path for path, tensor in self._module.named_buffers()}
            return self.create_node("get_attr", paths.get(id(value), "a tensor"), (), {})
        return super().create_arg(value)

    def create_node(self, *args: External, **kwargs: External) -> fx.Node:
        # The copy's own layers are diverted, so any call in torch's usual way is of another.
        if len(list(compat.running_layers())) > self._outer_calls:
            raise NameError("it calls a layer that is not one of its own")
        node = super().create_node(*args, **kwargs)
        # An `autograd.Function` turns off gradients, but brings its own backward.
        is_tracked = torch.is_grad_enabled() or compat.is_in_autograd_function()
        if torch.is_inference_mode_enabled() or not is_tracked:
            self.without_gradient.add(node)
        if any(torch.is_autocast_enabled(device) for device in self._devices):
            self.under_autocast.add(node)
        return node


class _Watched(dict[str, External]):
    """A layer's parameters. One that the forward takes by name becomes a node."""

    def __init__(self, tracer: _Tracer, layer: str, parameters: dict[str, External]) -> None:
        super().__init__(parameters)
        self._tracer, self._layer = tracer, layer

    def __getitem__(self, name: str) -> External:
        if super().__getitem__(name) is None:
            return None
        return self._tracer.create_proxy("get_attr", f"{self._layer}.{name}".lstrip("."), (), {})


def call_with_defaults(module: nn.Module, x: External) -> External:
    """`module(x)`, with every optional argument at its default."""
    args: list[object] = []
    kwargs: dict[str, object] = {}
    for index, parameter in enumerate(inspect.signature(module.forward).parameters.values()):
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if index > 0 and (variadic or parameter.default is not parameter.empty):
            continue
        value = x if index == 0 else _MissingArgument()
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return module(*args, **kwargs)


class _MissingArgument:
    """Stands for a further required argument of `forward`. Computing with it fails."""


def _layer_step(name: str, layer: External) -> Step | None:
    """None for a layer that does nothing.

    Sizes come from the tensors, as they do in torch: pruning leaves attributes out of date.
    """
    kind = type(layer)
    if kind is nn.Identity:
        return None
    # By the exact class, since a subclass may compute anything.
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


def _function_step(node: fx.Node, *, training: bool, index: int) -> Step:
    op = _name_of(node).removesuffix("_")
    is_torch = node.op == "call_method" or node.target.__module__.startswith("torch")
    if is_torch and op in ("view", "reshape"):
        return _reshape_step(node)
    if not is_torch or op not in SIGNATURES:
        raise refusal(f"the operation {op!r}")
    options = _bind(op, node)
    if op != "dropout":
        return _stateless_step(op, options)
    # A constant flag is wrong in one of the two traces.
    if options["training"] != training:
        raise refusal("F.dropout without training=self.training")
    # In the model it becomes a layer, which needs a name.
    return Step(op, (("p", options["p"]),), f"dropout_at_{index}")


def _bind(op: str, node: fx.Node) -> dict[str, object]:
    """The value of each option. An argument that is not understood is never dropped."""
    signature, values = SIGNATURES[op], list(node.args[1:])
    # `x.squeeze(1, 2)` means `x.squeeze((1, 2))`.
    if op == "squeeze" and len(values) > 1:
        values = [tuple(values)]
    names = [*signature, "dtype"] if op.endswith("softmax") else list(signature)
    given: dict[str, object] = dict(zip(names, values, strict=False))
    given |= {_SYNONYMS.get(key, key): value for key, value in node.kwargs.items()}
    for key in ("inplace", compat.STACK_LEVEL):  # Neither changes the result.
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
        raise refusal(f"{_name_of(node)!r} to anything but (batch size, fixed sizes...)")
    return Step("reshape", (("shape", tuple(sizes[1:])),))


def _stateless_step(op: str, options: dict[str, object]) -> Step:
    if op.endswith("softmax") and options["dim"] in (None, _REQUIRED, 0):
        raise refusal(f"{op!r} over the batch, or without dim=")
    if op == "flatten" and options["start_dim"] == 0:
        raise refusal("'flatten' over the batch")
    return Step(op, tuple(options.items()))


def _asks_shape(node: External) -> bool:
    if node.target is operator.getitem:
        return _asks_shape(node.args[0])
    is_size = node.op == "call_method" and node.target == "size"
    return is_size or (node.target is getattr and node.args[1] == "shape")


def _is_batch_size(node: External) -> bool:
    """Whether this is `x.size(0)` or `x.shape[0]`, and not, say, `x.shape[1:][0]`."""
    if not isinstance(node, fx.Node) or not _asks_shape(node):
        return False
    if (*node.args[1:], *node.kwargs.values()) != (0,):
        return False
    source: External = node.args[0]
    # Back through slices of the shape, each of which must keep its first entry first.
    while source.target is operator.getitem:
        source, part = source.args
        if not isinstance(part, slice) or part.start or part.step not in (None, 1):
            return False
    return True


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


class LayerTensor(NamedTuple):
    """One tensor of a torch layer."""

    layer: str
    key: str
    """What jaxgrad calls it, such as "kernel"."""
    tensor: torch.Tensor

    @property
    def path(self) -> str:
        return f"{self.layer}.{self.key}"

    def oriented(self, values: np.ndarray) -> np.ndarray:
        """From either library's layout to the other's."""
        return values.T if self.key == "kernel" else values

    def read(self) -> np.ndarray:
        return self.oriented(to_numpy(self.path, self.tensor))

    def write(self, values: np.ndarray) -> None:
        with torch.no_grad():
            self.tensor.copy_(torch.from_numpy(self.oriented(np.array(values, np.float64))))

    def variable(self, layers: Layers) -> nnx.Variable:
        return getattr(layers[self.layer], self.key)


def tensors(module: nn.Module, steps: Sequence[Step]) -> Iterator[LayerTensor]:
    """Each tensor of the steps' layers, once."""
    for name, op in {step.name: step.op for step in steps if step.name}.items():
        for key, torch_name in _TORCH_NAMES.get(op, {}).items():
            tensor = getattr(module.get_submodule(name), torch_name, None)
            if tensor is not None:
                yield LayerTensor(name, key, tensor)


def _frozen_paths(module: nn.Module, steps: Sequence[Step]) -> list[str]:
    """The parameters that get no gradient. An optimizer skips these, even for weight decay."""
    # No gradient gets past the last cut.
    start = max((index for index, step in enumerate(steps) if step.op == "detach"), default=0)
    reached = {step.name for step in steps[start:]}
    return [
        slot.path
        for slot in tensors(module, steps)
        if slot.key not in _STATISTICS and not (slot.tensor.requires_grad and slot.layer in reached)
    ]


def _refuse_unusable(module: nn.Module, steps: Sequence[Step]) -> None:
    """Refuses a tensor that is more than an array of real numbers of its own."""
    owners: dict[int, str] = {}
    for slot in tensors(module, steps):
        path, tensor = slot.path, slot.tensor
        if tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
            raise refusal(f"{path!r}, which does not hold dense, real floating-point numbers")
        if not tensor.is_leaf:
            raise refusal(f"{path!r}, which is computed from other tensors")
        owner = owners.setdefault(id(tensor), path)
        if owner != path:
            raise refusal(f"{path!r}, which is tied to {owner!r}")
