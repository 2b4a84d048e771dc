"""An `Objective` that is written in torch. It is read with its module, as that module's forward.

The graph's program then runs on the tensors of the module's stand-in, which have the same paths.
"""

import dataclasses
import functools
from typing import TypeVar

import jax
import torch
from torch import nn

from jaxgrad._aten.ir import Definition, is_constant
from jaxgrad._aten.model import Graph, arrays_of, definition_of, graph_with, key_of, run_on
from jaxgrad._aten.run import run
from jaxgrad._base.types import External, ModelInput, Params
from jaxgrad._data.fields import Fields, row_count
from jaxgrad._data.rows import Rows
from jaxgrad._engine.objective import A_LOSS_FOR_EACH_ROW, BoundObjective, by_row
from jaxgrad._losses.objective import Objective
from jaxgrad._models.outputs import Choice
from jaxgrad._models.traits import traits_of
from jaxgrad._torch import live
from jaxgrad._torch.adoption import standing_for
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.example import EXAMPLE_ROWS
from jaxgrad._torch.modules import source_of

T = TypeVar("T")

_X, _Y = "<x>", "<y>"
"""The graph's inputs. No tensor is called so. One of several has its own name after the first."""


class TorchObjective:
    """What it computes now, on rows like these. `batch_size` is that of a run that trains."""

    def __init__(
        self, objective: Objective, module: External, rows: Rows, batch_size: int | None
    ) -> None:
        call = functools.partial(_in_torch, objective)
        self._source = dataclasses.replace(source_of(module), call=call, batch_size=batch_size)
        self._x, self._trains = rows.example(EXAMPLE_ROWS), batch_size is not None
        y = None if rows.y_shape is None else rows.example_targets(EXAMPLE_ROWS)
        self._example = _joined(self._x, y)
        self._graph = live.graph_of_objective(self._source, self._example, training=self._trains)

    def bound(self) -> BoundObjective:
        traits = traits_of(self._graph)
        assert isinstance(traits.inputs, Fields)
        x, y = _parted(dict(traits.inputs.items))
        constants = {path: a for path, a in arrays_of(self._graph).items() if is_constant(path)}
        definition, inputs = definition_of(self._graph), Fields.of(x) if type(x) is dict else x
        function = functools.partial(_in_jax, definition, constants)
        return BoundObjective(function, y, inputs, traits.draws, _reached(definition))

    def stand_in(self, predictions: Choice | None) -> Graph:
        """It holds the module's tensors. With `predictions`, it can also be called and saved."""
        source, graph = self._source, self._graph
        if predictions is not None:
            example = live.first_call(source, self._example)
            try:
                predictor = live.graph_of(
                    source.module,
                    self._x if example is None else example,
                    training=self._trains,
                    stands_in=True,
                    choose=predictions,
                )
            except Refusal as error:
                error.add_note("on_epoch, checkpoint and metrics need the module's own forward.")
                raise
            # The objective decides what is trained, such as a coefficient that forward never reads.
            own = {t.path: t for t in definition_of(graph).tensors if not is_constant(t.path)}
            definition = definition_of(predictor)
            tensors = tuple(own.get(each.path, each) for each in definition.tensors)
            definition = dataclasses.replace(definition, tensors=tensors)
            graph = graph_with(definition, arrays_of(predictor))
        return standing_for(source.module, graph, self._x)


def _reached(definition: Definition) -> frozenset[str] | None:
    """A parameter that only evaluation mode gives a gradient is detached in training."""
    if definition.training is None:
        return None
    nodes = [node for node in definition.training.nodes if node.op != "detach"]
    read = {ref.name for node in nodes for ref in node.refs}
    return frozenset(t.path for t in definition.tensors if t.kind == "parameter") & read


def _in_torch(objective: Objective, module: nn.Module, batch: External) -> torch.Tensor:
    losses = objective.f(module, *_parted(batch))
    if not isinstance(losses, torch.Tensor):
        raise refusal(f"an Objective that gives a {type(losses).__name__}", A_LOSS_FOR_EACH_ROW)
    if losses.ndim == 0:
        raise refusal("an Objective that gives a scalar", A_LOSS_FOR_EACH_ROW)
    return losses


def _in_jax(
    definition: Definition,
    constants: Params,
    model: Graph,
    x: ModelInput,
    y: jax.Array | None,
    key: jax.Array | None,
) -> jax.Array:
    inputs, rows = _joined(x, y), row_count(x)
    program = functools.partial(_run, definition, key is not None)
    if key is None:
        # A row by itself draws by its values. In a batch, that would make it depend on the others.
        key = key_of(inputs.values() if rows == 1 else ())
    return by_row(run_on(model, program, constants | inputs, key), rows)


# Each call of jaxgrad's traces an objective several times, and derivatives are slow to trace.
@functools.partial(jax.jit, static_argnames=("definition", "training", "held"), inline=True)
def _run(
    definition: Definition, training: bool, values: Params, key: jax.Array, *, held: frozenset[str]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    program = definition.training if training else definition.evaluation
    assert program is not None
    return run(program, values, key, held=held)


def _joined(x: T | dict[str, T], y: T | None) -> dict[str, T]:
    inputs = {_X + name: each for name, each in x.items()} if isinstance(x, dict) else {_X: x}
    return inputs if y is None else {_Y: y} | inputs


def _parted(inputs: dict[str, External]) -> tuple[External, External]:
    x = {name.removeprefix(_X): each for name, each in inputs.items() if name != _Y}
    return x.get("", x), inputs.get(_Y)
