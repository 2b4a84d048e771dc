"""Reads a torch module's `forward` as a chain of steps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx, nn

from jaxgrad._models.chain import Step
from jaxgrad._torch import modules
from jaxgrad._torch.chains import operations, weights
from jaxgrad._torch.errors import refusal
from jaxgrad._types import External

_DETACH = Step("detach")


class Reading(NamedTuple):
    steps: list[Step]
    frozen: list[str]
    """The paths of the parameters that get no gradient in training."""


def read(module: nn.Module) -> Reading:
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
    return Reading(steps, weights.frozen_paths(training.module, steps))


def _without_detach(trace: "_Trace") -> list[Step]:
    return [step for step in trace.steps if step != _DETACH]


def _depends_on_mode(step: Step) -> bool:
    return step.op == "batch_norm" or (step.op == "dropout" and dict(step.options)["p"] > 0)


def _refuse_interceptions(module: nn.Module) -> None:
    for name, child in module.named_modules():
        label = name or type(child).__name__
        if child._forward_hooks or child._forward_pre_hooks:
            raise refusal(f"the hooks on {label!r}", "Remove them, with their handle's remove().")
        if "forward" in vars(child) or type(child).__call__ is not nn.Module.__call__:
            raise refusal(f"{label!r}, whose forward or call is replaced")


class _Caller(nn.Module):
    """Gives fx a `forward` of one argument. It would make a proxy of every optional one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: External) -> External:
        return modules.call(self.module, x)


class _Tracer(fx.Tracer):
    """Also notes what an fx graph leaves out."""

    def __init__(self, devices: set[str]) -> None:
        super().__init__()
        self.devices = devices
        self.without_gradient: set[fx.Node] = set()
        self.under_autocast: set[fx.Node] = set()

    def path_of_module(self, mod: nn.Module) -> str:
        return super().path_of_module(mod).partition(".")[2]  # Without the `_Caller`'s segment.

    def call_module(
        self, m: nn.Module, forward: Callable[..., External], args: External, kwargs: External
    ) -> External:
        # `forward` would run the hooks, on proxies. They are left to the check.
        return super().call_module(m, m.forward, args, kwargs)

    def create_node(self, *args: External, **kwargs: External) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        # An `autograd.Function` turns off both kinds of gradient, but brings its own backward.
        in_function = not torch._C._is_fwd_grad_enabled()
        if torch.is_inference_mode_enabled() or not (torch.is_grad_enabled() or in_function):
            self.without_gradient.add(node)
        if any(torch.is_autocast_enabled(device) for device in self.devices):
            self.under_autocast.add(node)
        return node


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
        devices = {parameter.device.type for parameter in module.parameters()} - {"meta"}
        self._tracer = _Tracer(devices or {"cpu"})

        first, *nodes = self._graph().nodes
        latest = {first}
        for node in nodes:
            if operations.asks_shape(node):
                continue
            name = operations.name_of(node)
            if node.op == "get_attr":
                raise refusal(f"the use of {name.removeprefix('module.')!r} in forward")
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
        random_state = torch.get_rng_state()
        try:
            with torch.enable_grad():  # The forward may switch gradients off for good.
                graph = self._tracer.trace(_Caller(self.module))
        except Exception as error:
            raise refusal(f"a forward that torch.fx cannot trace ({error})") from error
        if not torch.equal(random_state, torch.get_rng_state()):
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
