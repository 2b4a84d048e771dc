"""Checks that a graph and its module compute the same outputs, gradients and buffers.

It also runs the module to find what no recording of one call shows: state, and rows that affect
each other.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxgrad._aten.ir import Definition, OpNode, Ref, Subgraph
from jaxgrad._aten.ops.dtypes import is_float
from jaxgrad._aten.ops.table import Value
from jaxgrad._aten.run import is_draw, run
from jaxgrad._base.types import External, Params
from jaxgrad._models.outputs import places_in
from jaxgrad._torch import batches, modules
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.comparison import (
    IN_FLOAT32,
    IN_FLOAT64,
    Outcome,
    Tolerance,
    check_program,
    differ,
    first_difference,
    full_float64,
)
from jaxgrad._torch.compat import Overload
from jaxgrad._torch.errors import refusal, state_refusal
from jaxgrad._torch.modules import UserModule, attributes_of, copy_of, refuse_kept, replicate
from jaxgrad._torch.record import inventory_of
from jaxgrad._torch.sandbox import PrivateDraws, Sandbox, Tensors, TorchFunction

_NamedJaxArrays = dict[str, jax.Array]

_LARGEST_WHOLE_GRADIENT = 2**16
"""A larger gradient is kept as its products with two random vectors."""


class Trial(NamedTuple):
    """What both libraries are given."""

    values: Tensors
    batch: TorchBatch
    dtype: torch.dtype
    training: bool

    @property
    def tolerance(self) -> Tolerance:
        return IN_FLOAT64 if self.dtype == torch.float64 else IN_FLOAT32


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
        batch, dtype = widest(self.source, self.batch, training=self.training)
        values = [random_values(self.source, dtype)]
        if not self.training:
            # The real weights too, since they may reach a clip or a tie that random ones miss.
            values.insert(0, _own_values(self.source, dtype))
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
        if self.source.is_loss:
            return ("output",) if batches.named(self.batch)["output"].is_floating_point() else ()
        return tuple(each.path for each in self.definition.tensors if each.kind == "parameter")

    def _given(self, result: TorchResult) -> dict[str, np.ndarray]:
        tensors = result.trial.values | batches.named(result.trial.batch)
        given = {name: tensor.numpy() for name, tensor in tensors.items()} | dict(self.constants)
        given |= zip(_draw_names(self._program), result.draws, strict=True)
        # JAX's side is in float64, even where the module insists on float32.
        for name, array in given.items():
            if is_float(array.dtype):
                given[name] = array.astype(float, copy=False)
        return given

    def _outcome(self, result: TorchResult) -> Outcome | str:
        # Draws are paired by their order, so their numbers must agree.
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
        summaries = {path: _summary(np.asarray(g)) for path, g in gradients.items()}
        return Outcome(np.asarray(output), summaries, buffers)

    def _compare(self, result: TorchResult, ours: Outcome) -> str | None:
        trial, theirs, _ = result
        if ours.output.shape != theirs.output.shape:
            return f"the output's shape, {ours.output.shape} against {theirs.output.shape}"
        nudged = functools.partial(run_in_torch, self.source, trial, nudge=True)
        found = first_difference(ours, theirs, nudged, trial.tolerance)
        if found is None or found.row is None:
            return found.what if found else None
        # An output differs, so both run again under watch to name the layer.
        program = _with_given_draws(self._program)
        layer = _first_to_differ(self.source, trial, program, self._given(result))
        what = f"the output for row {found.row}"
        if len(program.outputs) > 1:
            what = str(list(places_in(program.form))[found.row])
        return f"{what}, from {self.source.describe(layer)} on"


def refuse_state(source: UserModule, batch: TorchBatch, *, training: bool) -> None:
    """A module may cache or log in its attributes, as long as no later result depends on it."""
    values = random_values(source, source.dtype)
    # Other rows, or a result that was kept from the first call would be right for the second.
    other = batches.each(lambda x: x[[1, 1, 0]], batch)

    def call(sandbox: Sandbox, rows: TorchBatch) -> np.ndarray:
        for path, tensor in sandbox.state().items():
            if path not in source.parameters:  # A graph does keep buffers, so they are no fault.
                tensor.detach().copy_(values[path])
        sandbox.draws = PrivateDraws()  # Each call draws the same.
        return sandbox.call(rows).numpy(force=True).copy()

    used, fresh = (
        Sandbox(source, _leaves(source, values), source.dtype, training=training) for _ in range(2)
    )

    def require_same(actual: np.ndarray, expected: np.ndarray, suspects: Sequence[str]) -> None:
        if actual.shape != expected.shape or not np.allclose(actual, expected, 1e-6, 0, True):
            name = repr(suspects[0]) if suspects else f"something in {type(source.module).__name__}"
            raise state_refusal(f"{name}, which forward keeps from one call to the next")

    # The same rows must give the same, in a module that has seen a batch and in one that has not.
    start = inventory_of(used)
    call(used, batch)
    changed = inventory_of(used).changed_since(start)
    expected = call(fresh, other)
    require_same(call(used, other), expected, changed)

    # A count in a tensor changes no result yet, but a warm-up would.
    before = inventory_of(used, with_tensors=True)
    call(used, other)
    kept = inventory_of(used, with_tensors=True).kept_since(before, training=training)
    refuse_kept(source.module, kept)
    # So would the length of a list, which is tried as it is after many calls.
    for path in kept.doubts:
        items = attributes_of(used.layers).get(path)
        if type(items) is list and len(items) < modules.LONGEST:  # A longer one is the user's own.
            items += items[-1:] * modules.LONGEST
            require_same(call(used, other), expected, [path])
    # Statistics that training gathers in an attribute are read only in evaluation mode.
    if training and changed:
        untrained = Sandbox(source, _leaves(source, values), source.dtype, training=False)
        with used.draws, used:
            modules.set_mode(used.module, training=False)
        used.chosen = untrained.chosen
        require_same(call(used, other), call(untrained, other), changed)


def refuse_mixing_rows(source: UserModule, batch: TorchBatch) -> None:
    """A row's scores are those of a batch of one, and its prediction is made among others."""
    axes = [each.axis for each in source.chosen[False].outputs] if source.chosen else [0]
    # An output without rows is always taken on a batch of one. The door judges an Objective.
    if all(axis is None for axis in axes) or source.is_objective:
        return
    batch, dtype = widest(source, batch, training=False)
    values = random_values(source, dtype)
    last = batches.each(lambda x: x[-1:], batch)

    def call(rows: TorchBatch, kind: type[Sandbox] = Sandbox) -> tuple[list[np.ndarray], External]:
        """The outputs for the last row."""
        sandbox = kind(source, _leaves(source, values), dtype, training=False)
        sandbox.draws = _EvenDraws()
        outputs = zip(sandbox.call_on(batches.each(torch.clone, rows)), axes, strict=True)
        is_alone = batches.row_count(rows) == 1  # A bare `squeeze()` may have taken its axis.
        own = [y if is_alone else y.select(axis, -1) for y, axis in outputs if axis is not None]
        return [each.numpy(force=True) for each in own], sandbox

    together = call(batch)[0]
    try:
        alone = call(last)[0]
    except (RuntimeError, IndexError, ValueError):
        # As after a bare `squeeze()`, where a graph keeps the axis. Copies of the row stand in.
        last = batches.each(lambda x: x[[-1, -1]], batch)
        alone = call(last)[0]
    if not any(map(_differ, alone, together)):
        return
    # Both run again under watch, to name the layer in which they part.
    (_, in_batch), (_, by_itself) = call(batch, _Watcher), call(last, _Watcher)
    pairs = zip(in_batch.results, by_itself.results, strict=False)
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
    values = _leaves(source, _own_values(source, source.dtype))
    sandbox = Sandbox(source, values, source.dtype, training=False)
    ordinary = sandbox.call(batch).numpy(force=True)
    # Any sandbox turns the fast path off, so this runs on the module's own tensors.
    weight = next(source.layers[encoders[0]].parameters())
    rows = batches.each(lambda x: copy_of(x, weight.dtype).to(weight.device), batch)
    module = replicate(source.module)
    modules.set_mode(module, training=False)
    output = batches.joined(batches.picked(source.call(module, rows), sandbox.chosen))
    # The two paths use other kernels, perhaps in half precision, so only a gross gap counts.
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


def _first_to_differ(
    source: UserModule, trial: Trial, program: Subgraph, values: dict[str, np.ndarray]
) -> str:
    """The first layer whose result is nowhere in the graph. Results are matched by their norms."""
    norms = [np.linalg.norm(array.astype(float)) for array in values.values()]

    def watch(node: OpNode, value: Value) -> None:
        norms.extend(np.linalg.norm(np.asarray(each, float)) for each in jax.tree.leaves(value))

    with full_float64():
        run(program, values, dropout=False, watch=watch)
    tensors = _leaves(source, trial.values)
    watcher = _Watcher(source, tensors, trial.dtype, training=trial.training)
    watcher.call(trial.batch)
    for layer, results in itertools.groupby(watcher.results, lambda result: result[0]):
        *_, (_, _, last) = results  # The graph may reach a layer's result by other steps.
        if last.is_floating_point() and not np.isclose(norms, last.norm().item()).any():
            return layer
    return ""


def _run(
    program: Subgraph, trained: Params, others: Params
) -> tuple[jax.Array, _NamedJaxArrays, _NamedJaxArrays]:
    def forward(trained: Params) -> tuple[jax.Array, _NamedJaxArrays]:
        output, updates = run(program, {**trained, **others}, dropout=False)
        return _joined(jax.tree.leaves(output)), updates

    output, backward, updates = jax.vjp(forward, trained, has_aux=True)
    if not is_float(output.dtype):
        return output, {}, updates
    (gradients,) = backward(_output_weights(output.shape).astype(output.dtype))
    return output, gradients, updates


def _joined(outputs: Sequence[jax.Array]) -> jax.Array:
    """As `batches.joined` does."""
    if len(outputs) == 1:
        return jnp.atleast_1d(outputs[0])
    longest = max(each.size for each in outputs)
    return jnp.stack([jnp.pad(y.astype(float).ravel(), (0, longest - y.size)) for y in outputs])


def _with_given_draws(program: Subgraph) -> Subgraph:
    """The program with an input in the place of each random array."""

    def given(node: OpNode) -> OpNode:
        return OpNode(node.name, "detach", (("input", Ref(_draw_name(node))),), node.layer)

    nodes = tuple(given(node) if is_draw(node) else node for node in program.nodes)
    return dataclasses.replace(program, nodes=nodes)


def _draw_names(program: Subgraph) -> list[str]:
    return [_draw_name(node) for node in program.nodes if is_draw(node)]


def _draw_name(node: OpNode) -> str:
    return f"{node.name} drawn"


def run_in_torch(
    source: UserModule, trial: Trial, draws: list[np.ndarray] | None = None, *, nudge: bool = False
) -> Outcome:
    """Adds each random array to `draws`. A nudge moves every number by about its rounding."""
    values, size = trial.values, 1e-13 if trial.dtype == torch.float64 else 1e-7
    if nudge:
        values = {path: _nudged(tensor, size) for path, tensor in values.items()}
    tensors = _leaves(source, values)
    sandbox = _Repeatable(source, tensors, trial.dtype, training=trial.training)
    sandbox.is_nudged = nudge
    trained = {
        path: t for path, t in tensors.items() if path in source.parameters and t.requires_grad
    }
    batch = trial.batch
    if source.is_loss and (given := batches.named(batch)["output"]).is_floating_point():
        trained = {"output": (_nudged(given, size) if nudge else given).detach().requires_grad_()}
        batch = batches.named(batch) | trained
    output = sandbox.call(batch)
    if draws is not None:
        draws += [each.numpy() for each in sandbox.draws.drawn]
    buffers = {
        path: tensor.numpy(force=True)
        for path, tensor in sandbox.state().items()
        if path not in source.parameters
    }
    return Outcome(output.numpy(force=True), _gradients(output, trained), buffers)


def _gradients(output: torch.Tensor, trained: Tensors) -> dict[str, np.ndarray]:
    if not (trained and output.requires_grad):
        return {}
    weights = torch.from_numpy(_output_weights(output.shape)).to(output.dtype)
    total = (output * weights).sum().real  # Given the weights, `grad` would import sympy.
    try:
        found = torch.autograd.grad(total, list(trained.values()), materialize_grads=True)
    except RuntimeError as error:
        # torch runs some modules that it cannot differentiate. They have outputs to compare.
        if "inplace" in str(error).lower() or "is not implemented" in str(error):
            return {}
        if "graph a second time" in str(error):
            raise refusal(
                "a torch.autograd.grad that frees the graph which the loss still needs",
                "Pass it create_graph=True. For a derivative that is to count as a constant, pass "
                "retain_graph=True.",
            ) from error
        raise
    return {path: _summary(g.to_dense().numpy()) for path, g in zip(trained, found, strict=True)}


class _Repeatable(Sandbox):
    """Leaves out dropout, since the two libraries cannot drop the same units."""

    is_nudged = False

    def skips_dropout(self) -> bool:
        return True

    def recast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Such a result was rounded to float32, as it is not in JAX."""
        wide = super().recast(tensor)
        if not self.is_nudged:
            return wide
        # Whole numbers are exact in both, and may be masks or counts.
        return torch.where(wide == wide.round(), wide, _nudged(wide, 1e-8))


class _EvenDraws(PrivateDraws):
    """Every draw is one number throughout, so that a row gets the same in any batch."""

    def dispatch(self, op: Overload, args: Sequence[External], kwargs: External) -> External:
        count, result = len(self.drawn), super().dispatch(op, args, kwargs)
        is_drawn = len(self.drawn) > count and isinstance(result, torch.Tensor)
        return result.fill_(0.5) if is_drawn else result


class _Watcher(_Repeatable):
    """Keeps each result with its layer, to name the first in which two runs part."""

    def __init__(
        self, source: UserModule, tensors: Tensors, dtype: torch.dtype, *, training: bool
    ) -> None:
        self.results: list[tuple[str, TorchFunction, torch.Tensor]] = []
        super().__init__(source, tensors, dtype, training=training)

    def run(
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        result = super().run(func, args, kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor):
            self.results.append((self.layer(), func, first.detach().clone()))
        return result


def _nudged(tensor: torch.Tensor, size: float) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    noise = np.random.default_rng(tensor.numel()).uniform(1 - size, 1 + size, tuple(tensor.shape))
    return tensor * torch.from_numpy(noise).to(tensor.dtype)


def widest(
    source: UserModule, batch: TorchBatch, *, training: bool
) -> tuple[TorchBatch, torch.dtype]:
    """The batch in float64, unless the module insists on its own dtype."""
    wide = batches.each(lambda x: copy_of(x, torch.float64), batch)
    sandbox = Sandbox(source, _own_values(source, torch.float64), torch.float64, training=training)
    try:
        sandbox.call(wide)
    except Exception:  # The user's forward may raise anything.
        return batch, source.dtype
    return wide, torch.float64


def _own_values(source: UserModule, dtype: torch.dtype) -> Tensors:
    return {path: copy_of(tensor, dtype) for path, tensor in source.tensors.items()}


def random_values(source: UserModule, dtype: torch.dtype) -> Tensors:
    """Real weights may be zero, dead or saturated. These keep a signal at about its size.

    Buffers and frozen parameters stay, since they may be masks or tables.
    """
    generator, values = torch.Generator().manual_seed(0), {}
    for path, tensor in source.tensors.items():
        if not tensor.requires_grad:
            values[path] = copy_of(tensor, dtype)
            continue
        if tensor.ndim > 1:
            # A variance of one over the number of inputs.
            bound = math.sqrt(3 / max(math.prod(tensor.shape[1:]), 1))
            low, high = -bound, bound
        else:  # A positive bias keeps narrow layers alive, and a positive scale suits a logarithm.
            low, high = (0.0, 0.3) if "bias" in path.rpartition(".")[2] else (0.5, 1.5)
        drawn = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
        values[path] = drawn.uniform_(low, high, generator=generator).to(dtype)
    return values


def _leaves(source: UserModule, values: Tensors) -> Tensors:
    """Tensors for one call. Parameters are shared, as a forward that changes them is refused."""
    return {
        path: values[path].detach().requires_grad_(own.requires_grad)
        if path in source.parameters
        else values[path].clone()
        for path, own in source.tensors.items()
    }


def _output_weights(shape: Sequence[int]) -> np.ndarray:
    """Irregular, since a plain sum has no gradient through a softmax or a norm."""
    return np.random.default_rng(1).normal(size=shape)


def _summary(gradient: np.ndarray) -> np.ndarray:
    if gradient.size <= _LARGEST_WHOLE_GRADIENT or gradient.ndim < 2:
        return gradient.ravel()
    matrix = gradient.reshape(len(gradient), -1)
    left, right = (_output_weights([size]) for size in matrix.shape)
    return np.concatenate([left @ matrix, matrix @ right])
