"""Runs a module to find what no trace of one call shows: state, and rows that affect each other."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch

from jaxgrad._aten.ir import Definition, OpNode, Ref, Subgraph
from jaxgrad._aten.ops.dtypes import is_float
from jaxgrad._aten.ops.table import Value
from jaxgrad._aten.run import run
from jaxgrad._base.types import External, Params
from jaxgrad._torch import batches, modules, trials
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.comparison import Outcome, check_program, differ, first_difference, full_float64
from jaxgrad._torch.errors import refusal, state_refusal
from jaxgrad._torch.lower import is_draw
from jaxgrad._torch.modules import PrivateDraws, UserModule, copy_of
from jaxgrad._torch.record import attributes_of
from jaxgrad._torch.sandbox import Sandbox, replicate
from jaxgrad._torch.trials import Trial, Watcher, run_in_torch

# Finds the layer in which a graph and its module part, once their outputs differ.


def first_to_differ(
    source: UserModule, trial: Trial, program: Subgraph, values: dict[str, np.ndarray]
) -> str:
    """The first layer whose result is nowhere in the graph. Results are matched by their norms."""
    norms = [np.linalg.norm(array.astype(float)) for array in values.values()]

    def watch(node: OpNode, value: Value) -> None:
        norms.extend(np.linalg.norm(np.asarray(each, float)) for each in jax.tree.leaves(value))

    with full_float64():
        run(program, values, dropout=False, watch=watch)
    tensors = trials.leaves(source, trial.values)
    watcher = Watcher(source, tensors, trial.dtype, training=trial.training)
    watcher.call(batches.each(torch.clone, trial.batch))
    for layer, results in itertools.groupby(watcher.results, lambda result: result[0]):
        *_, (_, _, last) = results
        if last.is_floating_point() and not np.isclose(norms, last.norm().item()).any():
            return layer
    return ""


# Checks that a graph and its module compute the same outputs, gradients and buffers.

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
            runs.append(TorchResult(trial, run_in_torch(self.source, trial, draws), draws))
        return runs

    def in_jax(self, runs: Sequence[TorchResult]) -> list[Outcome | str]:
        """What the graph gives on the same tensors, or why it gives nothing."""
        return [self._outcome(result) for result in runs]

    def difference(
        self, runs: Sequence[TorchResult], outcomes: Sequence[Outcome | str]
    ) -> str | None:
        """Names what differs."""
        for result, ours in zip(runs, outcomes, strict=True):
            if found := ours if isinstance(ours, str) else self._compare(result, ours):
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

    def _given(self, result: TorchResult) -> dict[str, np.ndarray]:
        tensors = result.trial.values | batches.named(result.trial.batch)
        given = {name: tensor.numpy() for name, tensor in tensors.items()} | dict(self.constants)
        given |= zip(_draw_names(self._program), result.draws, strict=True)
        return {
            n: a.astype(float, copy=False) if is_float(a.dtype) else a for n, a in given.items()
        }

    def _outcome(self, result: TorchResult) -> Outcome | str:
        if len(result.draws) != len(_draw_names(self._program)):
            return "the random arrays that it draws"
        others = self._given(result)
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

    def _compare(self, result: TorchResult, ours: Outcome) -> str | None:
        trial, theirs, _ = result
        if ours.output.shape != theirs.output.shape:
            return f"the output's shape, {ours.output.shape} against {theirs.output.shape}"
        nudged = functools.partial(run_in_torch, self.source, trial, nudge=True)
        found = first_difference(ours, theirs, nudged, trial.tolerance)
        if found is None or found.row is None:
            return found.what if found else None
        program = _with_given_draws(self._program)
        layer = first_to_differ(self.source, trial, program, self._given(result))
        return f"the output for row {found.row}, from {self.source.describe(layer)} on"


def _run(
    program: Subgraph, trained: Params, others: Params
) -> tuple[jax.Array, _NamedJaxArrays, _NamedJaxArrays]:
    def forward(trained: Params) -> tuple[jax.Array, _NamedJaxArrays]:
        return run(program, {**trained, **others}, dropout=False)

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


# Runs a module to find what no trace of one call shows: state, and rows that affect each other.


def refuse_state(source: UserModule, batch: TorchBatch, *, training: bool) -> None:
    """A module may cache or log in its attributes, as long as no later result depends on it."""
    values = trials.random_values(source, source.dtype)
    other = batches.each(lambda x: x[[1, 1, 0]], batch)

    def call(sandbox: Sandbox, rows: TorchBatch) -> np.ndarray:
        for path, tensor in sandbox.state().items():
            if path not in source.parameters:
                tensor.detach().copy_(values[path])
        sandbox.draws = PrivateDraws()  # Each call draws the same.
        return sandbox.call(batches.each(torch.clone, rows)).numpy(force=True).copy()

    used, fresh = (
        Sandbox(source, trials.leaves(source, values), source.dtype, training=training)
        for _ in range(2)
    )
    start = attributes_of(used)
    call(used, batch)
    first = attributes_of(used)
    expected = call(fresh, other)
    is_same = np.allclose(call(used, other), expected, rtol=1e-6, atol=0, equal_nan=True)
    second = attributes_of(used)
    # A count changes no result yet, but a warm-up schedule would.
    kept = [p for p, v in second.items() if type(v) in (int, float) and v != first.get(p)]
    if not is_same:
        kept += [path for path, value in first.items() if value != start.get(path)]
    if kept or not is_same:
        name = repr(kept[0]) if kept else f"something in {type(source.module).__name__}"
        raise state_refusal(f"{name}, which forward keeps from one call to the next")


def refuse_mixing_rows(source: UserModule, batch: TorchBatch) -> None:
    """A row's scores are those of a batch of one, and its prediction is made among others."""
    batch, dtype = trials.widest(source, batch, training=False)
    values = trials.random_values(source, dtype)
    last = batches.each(lambda x: x[-1:], batch)

    def run(rows: TorchBatch, kind: type[Sandbox] = Sandbox) -> tuple[np.ndarray, External]:
        sandbox = kind(source, trials.leaves(source, values), dtype, training=False)
        return sandbox.call(batches.each(torch.clone, rows)).numpy(force=True), sandbox

    together = run(batch)[0][-1]
    try:
        alone = run(last)[0]
    except (RuntimeError, IndexError, ValueError):
        # As after a bare `squeeze()`, where a graph keeps the axis. Copies of the row stand in.
        last = batches.each(lambda x: x[[-1, -1]], batch)
        alone = run(last)[0][:1]
    if not _differ(alone, together):
        return
    pairs = zip(run(batch, Watcher)[1].results, run(last, Watcher)[1].results, strict=False)
    layers = (
        layer
        for (layer, func, many), (_, other_func, few) in pairs
        if func != other_func or (_has_rows(many, few) and _differ(few[-1], many[-1]))
    )
    raise refusal(
        f"{source.describe(next(layers, ''))}, whose result for a row depends on the rest of the "
        "batch, or on its size, in evaluation mode",
        "A row then has no scores of its own. The first axis must be the batch: look for a missing "
        "batch_first=True, a dim=0, or track_running_stats=False.",
    )


def refuse_fast_path(source: UserModule, batch: TorchBatch) -> None:
    """Where it needs no gradient, an encoder skips the padding and returns zeros there."""
    encoders = encoders_with_fast_paths(source)
    if not encoders:
        return
    values = trials.leaves(source, trials.own_values(source, source.dtype))
    sandbox = Sandbox(source, values, source.dtype, training=False)
    ordinary = sandbox.call(batches.each(torch.clone, batch)).numpy(force=True)
    # Any sandbox turns the fast path off, so this runs on the module's own tensors.
    weight = next(source.layers[encoders[0]].parameters())
    rows = batches.each(lambda x: copy_of(x, weight.dtype).to(weight.device), batch)
    module = replicate(source.module)
    modules.set_mode(module, training=False)
    output = batches.sole_output(batches.forward(module, rows))
    tolerance = torch.finfo(weight.dtype).eps ** (1 / 3)
    if differ(ordinary, copy_of(output, source.dtype).numpy(), tolerance, slack=0.0):
        raise refusal(
            f"{source.describe(encoders[0])}, whose outputs at the padding are read, and are zeros "
            "only on torch's fast path",
            "Mask them out, or build it with enable_nested_tensor=False.",
        )


def encoders_with_fast_paths(source: UserModule) -> list[str]:
    return [path for path, layer in source.layers.items() if vars(layer).get("use_nested_tensor")]


def _has_rows(many: torch.Tensor, few: torch.Tensor) -> bool:
    return many.shape[:1] == (batches.ROWS,) and many.shape != few.shape and few.ndim > 0


def _differ(alone: External, together: External) -> bool:
    alone, together = np.asarray(alone).ravel(), np.asarray(together).ravel()
    if alone.size != together.size:
        return True
    tolerance = 1e-7 if alone.dtype == np.float64 else 1e-3
    return differ(alone, together, tolerance, slack=tolerance**2)
