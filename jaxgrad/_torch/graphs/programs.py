"""Reads an exported module as a program."""

import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental import symbolic_shapes

from jaxgrad._models import interpreter
from jaxgrad._models.program import Program, Ref
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.graphs.exporting import WITHOUT_VALUES, Export, Place
from jaxgrad._torch.graphs.lowering import Lowering
from jaxgrad._torch.graphs.memory import Value
from jaxgrad._torch.graphs.recording import digest
from jaxgrad._torch.graphs.source import Source, copy_of
from jaxgrad._torch.graphs.writing import Overload, Unsupported, Writer, updates_statistics
from jaxgrad._types import External

_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
"""Each node inside knows whether it is tracked, and an autocast that is on was refused before."""
_OTHER_OPERATIONS = "Write it with other operations, or write the model as an nnx.Module."


class Constants(dict[str, np.ndarray]):
    """The tensors that a module uses and has not registered, by the paths that they are given."""

    def __init__(self) -> None:
        super().__init__()
        self.paths: dict[str, str] = {}
        """By digest."""

    def path_of(self, array: np.ndarray) -> str:
        path = self.paths.setdefault(digest(array), f"_constant{len(self)}")
        self[path] = array
        return path


class Request(NamedTuple):
    source: Source
    inputs: Sequence[str]
    training: bool
    trained: Collection[str]
    """The parameters that get a gradient in some mode."""
    reached: Collection[str]
    """Those that get one in this mode."""
    constants: Constants


def program_of(exported: Export, request: Request) -> Program:
    return _Reader(exported, request).read()


class _Reader:
    def __init__(self, exported: Export, request: Request) -> None:
        self._exported, self._request, self._source = exported, request, request.source
        self._writer = Writer(Ref(request.inputs[0]))
        self._writer.attached.update(map(Ref, [*request.inputs, *request.trained]))
        self._lowering = Lowering(self._writer)
        self._tensors: dict[str, Value] = {}

    def read(self) -> Program:
        graph = self._exported.program.graph_module
        placeholders = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        for fake, name in zip(placeholders, self._names(), strict=True):
            ref = Ref(name)
            if name in self._request.trained and name not in self._request.reached:
                ref = self._writer.detach(ref)
            self._lowering[fake] = Value(ref, fake.shape)
            if name in self._source.tensors:
                self._tensors[name] = self._lowering[fake]
        # Below autograd, composite operations such as `linear` arrive whole. Only the kernels
        # that are written in Python all keep a size symbolic.
        with (
            placeholders[-1].fake_mode,
            torch._C._AutoDispatchBelowAutograd(),
            enable_python_dispatcher(),
        ):
            output, *replacements = self._walk(graph, placeholders)

        read = self._lowering.memory.read
        updates = {path: read(value) for path, value in self._tensors.items() if value.writes}
        for path, fake in zip(self._exported.replaced, replacements, strict=True):
            if fake.shape != self._tensors[path].shape:
                raise state_refusal(f"{path!r}, to which forward gives another shape")
            updates[path] = read(self._lowering[fake])
        program = self._writer.program(read(self._lowering[output]), updates)
        self._refuse_changes(program)
        return program

    def _names(self) -> list[str]:
        """Of the placeholders, among which export puts the constants first."""
        program, names = self._exported.program, []
        for spec in program.graph_signature.input_specs:
            if spec.target is not None:
                with torch._subclasses.fake_tensor.unset_fake_temporarily():
                    array = copy_of(program.constants[spec.target], self._source.dtype).numpy()
                names.append(self._request.constants.path_of(array))
        return [*names, *self._request.inputs, *self._source.tensors]

    def _walk(self, graph: fx.GraphModule, inputs: Sequence[External]) -> External:
        known = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                known[node] = getattr(graph, node.target)
            elif node.target is operator.getitem:
                known[node] = args[0][args[1]]
            elif getattr(node.target, "__name__", None) in _REGIONS:
                start = next(i for i, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
                known[node] = self._walk(args[start], args[start + 1 :])
            elif node.op == "call_function":
                known[node] = node.meta.get("val")
                self._lower(node, args, kwargs)

    def _lower(self, node: fx.Node, args: Sequence[External], kwargs: dict[str, External]) -> None:
        op, result = node.target, node.meta.get("val")
        place = Place(*node.meta.get("custom", {}).get("place", (self._writer.layer, True)))
        self._writer.layer, self._lowering.is_tracked = place
        name = (
            op.overloadpacket.__name__ if isinstance(op, Overload) else getattr(op, "__name__", op)
        )
        where = self._source.describe(place.layer)
        if node.meta.get("unbacked_bindings") or name == "item":
            what = f"{name!r}, whose result or its shape depends on the data, in {where}"
            raise refusal(what, WITHOUT_VALUES)
        if not isinstance(result, torch.Tensor | list | tuple):
            return  # An assertion, or a size, which carries its own formula.
        if name == "batch_norm" and place.layer in self._exported.cumulative and args[5]:
            args = [*args[:6], self._cumulative_momentum(place.layer), *args[7:]]
        try:
            if not isinstance(op, Overload):
                raise Unsupported("It is not one of ATen's operations.")
            self._lowering.lower(op, args, kwargs, result)
        except (Unsupported, RuntimeError, symbolic_shapes.GuardOnDataDependentSymNode) as error:
            reason = str(error).partition("\n")[0]
            what = f"the operation {name!r}, in {where}"
            raise refusal(what, f"{reason} {_OTHER_OPERATIONS}") from error

    def _cumulative_momentum(self, layer: str) -> Ref | float:
        count = self._tensors.get(f"{layer}.num_batches_tracked".lstrip("."))
        return 0.0 if count is None else self._writer.add("reciprocal", input=count.ref)

    def _refuse_changes(self, program: Program) -> None:
        for path, _ in program.updates:
            if path in self._source.parameters:
                raise refusal(
                    f"a forward that changes the parameter {path!r}",
                    "Only the optimizer may. Use a parametrization for a constraint like max_norm.",
                )
        if self._request.training:
            return
        for node in program.nodes:
            where = self._source.describe(node.layer)
            if updates_statistics(node):
                raise refusal(
                    f"{where}, which stays in training mode after eval()",
                    "jaxgrad scores in evaluation mode. Let eval() reach that layer.",
                )
            if interpreter.is_random(Program((node,), program.output)):
                raise refusal(
                    f"the random operation {node.op!r}, in {where}, in evaluation mode",
                    "Scores must be repeatable. Draw only if self.training, and pass "
                    "training=self.training to F.dropout.",
                )
        if program.updates:
            path, _ = program.updates[0]
            raise state_refusal(f"{path!r}, which forward changes in evaluation mode")


def state_refusal(what: str) -> Refusal:
    return refusal(
        what,
        "A graph keeps no state between calls, other than buffers that change in training mode. "
        "Start it anew in each forward, or pass it as an input.",
    )
