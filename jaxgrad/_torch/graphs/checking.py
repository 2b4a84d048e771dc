"""Checks that a graph and its module compute the same outputs, gradients and buffers."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._models import interpreter
from jaxgrad._models.operations.dtypes import is_float
from jaxgrad._models.program import Definition, OpNode, Ref, Subgraph
from jaxgrad._torch.comparison import Outcome, check_program, first_difference, full_float64
from jaxgrad._torch.graphs import batches, torch_side, trials
from jaxgrad._torch.graphs.batches import TorchBatch
from jaxgrad._torch.graphs.locating import first_to_differ
from jaxgrad._torch.graphs.source import UserModule
from jaxgrad._torch.graphs.trials import Trial
from jaxgrad._torch.graphs.writing import is_draw
from jaxgrad._types import Params

_NamedJaxArrays = dict[str, jax.Array]


class TorchResult(NamedTuple):
    """A trial, and what PyTorch made of it."""

    trial: Trial
    outcome: Outcome
    draws: list[np.ndarray]
    """The two libraries cannot draw the same numbers, so JAX is given torch's."""


@dataclasses.dataclass(frozen=True)
class ModeCheck:
    """Of one mode, in three steps. All but `in_jax` need `modules.isolated()`."""

    source: UserModule
    batch: TorchBatch
    definition: Definition
    constants: Mapping[str, np.ndarray]
    training: bool

    @property
    def key(self) -> Hashable:
        """What the graph's side computes."""
        return self._program.digest, self._trained

    def in_torch(self) -> list[TorchResult]:
        batch, dtype = trials.widest(self.source, self.batch, training=self.training)
        values = [trials.random_values(self.source, dtype)]
        if not self.training:
            values.insert(0, trials.own_values(self.source, dtype))
        runs = []
        for each in values:
            trial, draws = Trial(each, batch, dtype, self.training), list[np.ndarray]()
            runs.append(TorchResult(trial, torch_side.run(self.source, trial, draws), draws))
        return runs

    def in_jax(self, runs: Sequence[TorchResult]) -> list[Outcome | str]:
        """What the graph gives on the same tensors, or why it gives nothing."""
        return [self._outcome(run) for run in runs]

    def difference(
        self, runs: Sequence[TorchResult], outcomes: Sequence[Outcome | str]
    ) -> str | None:
        """Names what differs."""
        for run, ours in zip(runs, outcomes, strict=True):
            if found := ours if isinstance(ours, str) else self._compare(run, ours):
                return f"{found}, in {'training' if self.training else 'evaluation'} mode"
        return None

    @property
    def _program(self) -> Subgraph:
        program = self.definition.training if self.training else self.definition.evaluation
        assert program is not None
        return program

    @property
    def _trained(self) -> tuple[str, ...]:
        return tuple(each.path for each in self.definition.tensors if each.kind == "parameter")

    def _given(self, run: TorchResult) -> dict[str, np.ndarray]:
        tensors = run.trial.values | batches.named(run.trial.batch)
        given = {name: tensor.numpy() for name, tensor in tensors.items()} | dict(self.constants)
        given |= zip(_draw_names(self._program), run.draws, strict=True)
        return {
            n: a.astype(float, copy=False) if is_float(a.dtype) else a for n, a in given.items()
        }

    def _outcome(self, run: TorchResult) -> Outcome | str:
        if len(run.draws) != len(_draw_names(self._program)):
            return "the random arrays that it draws"
        others = self._given(run)
        trained = {path: others.pop(path) for path in self._trained}
        function = functools.partial(_run, _with_given_draws(self._program))
        try:
            with full_float64():
                program = check_program(self.key, function, trained, others)
                output, gradients, updates = program(trained, others)
        except ValueError as error:
            return f"that only PyTorch runs ({error})"
        buffers = {path: np.asarray(updates.get(path, array)) for path, array in others.items()}
        summaries = {path: trials.summary(np.asarray(g)) for path, g in gradients.items()}
        return Outcome(np.asarray(output), summaries, buffers)

    def _compare(self, run: TorchResult, ours: Outcome) -> str | None:
        trial, theirs, _ = run
        if ours.output.shape != theirs.output.shape:
            return f"the output's shape, {ours.output.shape} against {theirs.output.shape}"
        nudged = functools.partial(torch_side.run, self.source, trial, nudge=True)
        found = first_difference(ours, theirs, nudged, trial.tolerance)
        if found is None or found.row is None:
            return found.what if found else None
        program = _with_given_draws(self._program)
        layer = first_to_differ(self.source, trial, program, self._given(run))
        return f"the output for row {found.row}, from {self.source.describe(layer)} on"


def _run(
    program: Subgraph, trained: Params, others: Params
) -> tuple[jax.Array, _NamedJaxArrays, _NamedJaxArrays]:
    def forward(trained: Params) -> tuple[jax.Array, _NamedJaxArrays]:
        return interpreter.run(program, {**trained, **others}, dropout=False)

    output, backward, updates = jax.vjp(forward, trained, has_aux=True)
    if not is_float(output.dtype):
        return output, {}, updates
    (gradients,) = backward(trials.output_weights(output.shape).astype(output.dtype))
    return output, gradients, updates


def _with_given_draws(program: Subgraph) -> Subgraph:
    def given(node: OpNode) -> OpNode:
        return OpNode(node.name, "detach", (("input", Ref(_draw_name(node))),), node.layer)

    nodes = tuple(given(node) if is_draw(node) else node for node in program.nodes)
    return dataclasses.replace(program, nodes=nodes)


def _draw_names(program: Subgraph) -> list[str]:
    return [_draw_name(node) for node in program.nodes if is_draw(node)]


def _draw_name(node: OpNode) -> str:
    return f"{node.name} drawn"
