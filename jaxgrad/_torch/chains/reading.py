"""Reads a torch module's `forward` as a chain of steps."""

import functools
from typing import NamedTuple

import torch
from torch import fx, nn

from jaxgrad._models.chain import Step
from jaxgrad._torch import compat, modules
from jaxgrad._torch.chains import operations, weights
from jaxgrad._torch.draws import PrivateDraws
from jaxgrad._torch.errors import refusal
from jaxgrad._types import External

_DETACH = Step("detach")


class TracedChain(NamedTuple):
    steps: list[Step]
    frozen: list[str]
    """The paths of the parameters that get no gradient in training."""


def read(module: nn.Module) -> TracedChain:
    """The steps of `module`, or an error that names what cannot be converted."""
    _refuse_interceptions(module)
    with modules.isolated():
        training = _Trace(module, training=True)
        evaluation = _Trace(module, training=False)
    # `set_grad_enabled(self.training)` only saves memory, and scores are of the training graph.
    only_saves_memory = not evaluation.is_attached and _without_detach(training) == _without_detach(
        evaluation
    )
    if training.steps != evaluation.steps and not only_saves_memory:
        raise refusal("a forward that takes another path, or gradient mode, in training mode")
    for step in evaluation.steps:
        if _depends_on_mode(step) and evaluation.is_training(step):
            raise refusal(
                f"{step.name!r}, which stays in training mode after eval()",
                "jaxgrad scores in evaluation mode. Let eval() reach that layer.",
            )
    weights.refuse_unusable(module, training.steps)

    steps = []
    for step in training.steps:
        if not _depends_on_mode(step) or training.is_training(step):
            steps.append(step)
        elif step.op == "batch_norm":
            steps.append(step._replace(op="held_batch_norm"))
    return TracedChain(steps, weights.frozen_paths(training.module, steps))


def _without_detach(trace: "_Trace") -> list[Step]:
    return [step for step in trace.steps if step != _DETACH]


def _depends_on_mode(step: Step) -> bool:
    return step.op == "batch_norm" or (step.op == "dropout" and dict(step.options)["p"] > 0)


def _refuse_interceptions(module: nn.Module) -> None:
    for name, child in module.named_modules():
        label = name or type(child).__name__
        if compat.hooks_on(child, "forward_hooks") or compat.hooks_on(child, "forward_pre_hooks"):
            raise refusal(f"the hooks on {label!r}", "Remove them, with their handle's remove().")
        if "forward" in vars(child) or type(child).__call__ is not nn.Module.__call__:
            raise refusal(f"{label!r}, whose forward or call is replaced")


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Passes an fx proxy through a copy of a module, and notes what an fx graph leaves out.

    `fx.Tracer` would patch `nn.Module` for all threads. Here only the copy's calls are diverted.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(fx.Graph())
        self._module = module
        self._devices = {each.device.type for each in module.parameters()} - {"meta"} or {"cpu"}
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
        output = modules.call(self._module, self.create_proxy("placeholder", "x", (), {}))
        self.create_node("output", "output", (self.create_arg(output),), {})
        for path, layer in layers.items():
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

        first, *nodes = self._graph().nodes
        latest = {first}
        for node in nodes:
            if operations.asks_shape(node):
                continue
            name = operations.name_of(node)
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

    def _graph(self) -> fx.Graph:
        try:
            # The forward may switch gradients off for good.
            with torch.enable_grad(), PrivateDraws() as draws:
                graph = self._tracer.trace()
        except Exception as error:
            raise refusal(f"a forward that torch.fx cannot trace ({error})") from error
        if draws.drawn:
            raise refusal("a forward that draws random numbers, other than for dropout")
        return graph

    def _add(self, node: fx.Node) -> None:
        name = operations.name_of(node)
        if node.op == "call_module":
            step = operations.layer_step(name, self._layers[name])
        else:
            step = operations.function_step(
                node, training=self._training, index=len(_without_detach(self))
            )
        if step is None:
            return
        if step.changes_values and node in self._tracer.under_autocast:
            raise refusal(
                f"{name!r}, which runs under torch.autocast",
                "Move the autocast out of forward, to where the module is called.",
            )
        if step != _DETACH:
            self.steps.append(step)
        self.is_attached |= any(
            t.tensor.requires_grad for t in weights.tensors(self.module, [step])
        )
        if self.is_attached and (step == _DETACH or self._cuts_gradient(node, step)):
            self.steps.append(_DETACH)
            self.is_attached = False

    def _cuts_gradient(self, node: fx.Node, step: Step) -> bool:
        if node not in self._tracer.without_gradient:
            return False
        if self._is_in_place(node) or step.op == "dropout":
            # These hand on their input, at least in one mode, with its old history.
            raise refusal(
                f"{operations.name_of(node)!r}, which gets a tensor with a gradient under no_grad",
                "Call detach() on its input.",
            )
        return step.changes_values

    def _is_in_place(self, node: fx.Node) -> bool:
        name = operations.name_of(node)
        if node.op == "call_module":
            return bool(getattr(self._layers[name], "inplace", False))
        return name.endswith("_") or bool(node.kwargs.get("inplace"))
