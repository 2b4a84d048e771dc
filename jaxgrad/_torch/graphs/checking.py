"""Checks that a graph and its module compute the same outputs, gradients and buffers.

Both run in float64, so that rounding does not move a unit across a ReLU's kink.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
import torch

from jaxgrad._models import interpreter
from jaxgrad._models.operations.dtypes import is_float
from jaxgrad._models.program import Definition, Node, Program, Ref
from jaxgrad._torch.graphs import batches, torch_side, trials
from jaxgrad._torch.graphs.batches import Batch
from jaxgrad._torch.graphs.locating import first_to_differ
from jaxgrad._torch.graphs.source import Source
from jaxgrad._torch.graphs.trials import Outcome, Trial
from jaxgrad._torch.graphs.writing import is_draw
from jaxgrad._torch.jax_settings import QUICK_COMPILE, full_float64
from jaxgrad._types import Params

_Arrays = dict[str, jax.Array]

_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-2}
"""Relative to the largest entry of an array. In float32 a few units do cross their kinks."""
_NEGLIGIBLE = {torch.float64: 1e-12, torch.float32: 1e-6}
"""Relative to the largest gradient of all, and absolute for other values."""


def difference(
    source: Source, batch: Batch, definition: Definition, constants: Mapping[str, np.ndarray]
) -> str | None:
    """Names what differs. The graph runs on the module's tensors."""
    batch, dtype = trials.widest(source, batch)
    check = _Check(source, definition, definition.evaluation, constants)
    for make in (trials.own_values, trials.random_values):
        values = make(source, dtype)
        if found := check.difference(Trial(values, batch, dtype, training=False)):
            return f"{found}, in evaluation mode"
    if definition.training is None:
        return None
    if definition.training != definition.evaluation:
        check = _Check(source, definition, definition.training, constants)
    found = check.difference(Trial(values, batch, dtype, training=True))
    return found and f"{found}, in training mode"


class _Check:
    def __init__(
        self,
        source: Source,
        definition: Definition,
        program: Program,
        constants: Mapping[str, np.ndarray],
    ) -> None:
        self._source, self._constants = source, constants
        self._trained = [each.path for each in definition.tensors if each.kind == "parameter"]
        # The two libraries cannot draw the same numbers, so JAX is given torch's.
        self._draws = [_draw_name(node) for node in program.nodes if is_draw(node)]
        nodes = tuple(_replayed(node) if is_draw(node) else node for node in program.nodes)
        self._program = dataclasses.replace(program, nodes=nodes)
        run = functools.partial(_run, self._program)
        self._run: Callable[..., tuple[jax.Array, _Arrays, _Arrays]]
        self._run = jax.jit(run, compiler_options=QUICK_COMPILE)

    def difference(self, trial: Trial) -> str | None:
        draws: list[np.ndarray] = []
        theirs = torch_side.run(self._source, trial, draws if self._draws else None)
        if len(draws) != len(self._draws):
            return "the random arrays that it draws"
        try:
            ours = self._ours(trial, draws)
        except ValueError as error:
            return f"that only PyTorch runs ({error})"
        if ours.output.shape != theirs.output.shape:
            return f"the output's shape, {ours.output.shape} against {theirs.output.shape}"
        actual, expected = self._named(ours), self._named(theirs)
        tolerance = _TOLERANCES[trial.dtype]
        shared = [name for name in expected if name in actual]
        suspects = [n for n in shared if trials.differ(actual[n], expected[n], tolerance, 0.0)]
        if not suspects:
            return None
        # A badly conditioned network magnifies rounding, and a true zero is all rounding. What a
        # nudge does to PyTorch's own results shows by how much.
        nudged = self._named(torch_side.run(self._source, trial, nudge=True))
        largest = max(map(_largest, theirs.gradients.values()), default=0.0)
        for name in suspects:
            noise = 100 * _largest(nudged[name].astype(float) - expected[name])
            floor = _NEGLIGIBLE[trial.dtype] * (largest if name.startswith("the gradient") else 1)
            if not trials.differ(actual[name], expected[name], tolerance, noise + floor):
                continue
            if name.startswith("the output"):
                layer = first_to_differ(
                    self._source, trial, self._program, self._given(trial, draws)
                )
                return f"{name}, from {self._source.describe(layer)} on"
            return name
        return None

    def _given(self, trial: Trial, draws: list[np.ndarray]) -> dict[str, np.ndarray]:
        tensors = trial.values | batches.named(trial.batch)
        given = {name: tensor.numpy() for name, tensor in tensors.items()}
        given |= {**self._constants, **dict(zip(self._draws, draws, strict=True))}
        return {
            n: a.astype(float, copy=False) if is_float(a.dtype) else a for n, a in given.items()
        }

    def _ours(self, trial: Trial, draws: list[np.ndarray]) -> Outcome:
        others = self._given(trial, draws)
        trained = {path: others.pop(path) for path in self._trained}
        with full_float64():
            output, gradients, updates = self._run(trained, others)
        buffers = {path: np.asarray(updates.get(path, array)) for path, array in others.items()}
        summaries = {path: trials.summary(np.asarray(g)) for path, g in gradients.items()}
        return Outcome(np.asarray(output), summaries, buffers)

    def _named(self, outcome: Outcome) -> dict[str, np.ndarray]:
        named = {f"the output for row {index}": row for index, row in enumerate(outcome.output)}
        # From the last layer back, so that the first to differ is next to the cause.
        for path in reversed(self._trained):
            if path in outcome.gradients:
                named[f"the gradient of {path!r}"] = outcome.gradients[path]
        return named | {f"the new value of {p!r}": array for p, array in outcome.buffers.items()}


def _run(program: Program, trained: Params, others: Params) -> tuple[jax.Array, _Arrays, _Arrays]:
    def forward(trained: Params) -> tuple[jax.Array, _Arrays]:
        return interpreter.run(program, {**trained, **others}, dropout=False)

    output, backward, updates = jax.vjp(forward, trained, has_aux=True)
    if not is_float(output.dtype):
        return output, {}, updates
    (gradients,) = backward(trials.output_weights(output.shape).astype(output.dtype))
    return output, gradients, updates


def _draw_name(node: Node) -> str:
    return f"{node.name} drawn"


def _replayed(node: Node) -> Node:
    return Node(node.name, "detach", (("input", Ref(_draw_name(node))),), node.layer)


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
