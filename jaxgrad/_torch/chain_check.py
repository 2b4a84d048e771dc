"""Checks that a model and a chain of torch's layers compute the same, and says how they differ.

Their layers are lined up, and then both run on made-up rows, since a chain comes with no example.
Gradients are compared on random weights, since the real ones may be zero, dead or saturated.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn
from torch.overrides import TorchFunctionMode

from jaxgrad._base import checks
from jaxgrad._base.types import Array, External, Leaves, Params, PyTree, Shape
from jaxgrad._engine.stock import read_stock
from jaxgrad._models.chain import Chain, Step, at_path, squeezed_shape, steps_of
from jaxgrad._models.layers import BatchNorm
from jaxgrad._models.mlp import MLP
from jaxgrad._models.structure import Parts, take_apart
from jaxgrad._models.traits import label
from jaxgrad._torch import compat, modules
from jaxgrad._torch.chain import SIGNATURES, Layers, LayerTensor, call_with_defaults, tensors
from jaxgrad._torch.comparison import (
    IN_FLOAT64,
    Outcome,
    check_program,
    first_difference,
    full_float64,
)
from jaxgrad._torch.errors import refusal
from jaxgrad._torch.modules import first_hooks
from jaxgrad._torch.sandbox import PrivateDraws

_Values: TypeAlias = dict[str, np.ndarray]
"""Float64 arrays in jaxgrad's layout, by their paths in the jaxgrad model."""

_ROWS = 12
_NUDGE = 1e-13
"""A relative change hundreds of times float64's rounding, and far too small to hide a fault."""
_DROPOUTS = (nn.functional.dropout, torch.dropout, torch.dropout_)
_LAYERS = (nn.functional.linear, nn.functional.batch_norm, nn.functional.layer_norm)
_MAX_RANK = 4
_TRIES_PER_RANK = 4096
_BATCH = 2
_KEEP_LAYERS = "to_torch takes an MLP with the kinds of layer that it was made with."
_UNHOOK = "Remove them before converting, with their handle's remove()."


def check_from_torch(
    module: nn.Module, steps: Sequence[Step], model: nnx.Module, layers: Layers
) -> None:
    rows = _cheapest(_row_shapes(tuple(steps)))
    if not rows:
        _refuse_mixing_rows(steps)
    own_code = sorted({type(child).__name__ for child in module.modules() if _is_custom(child)})
    with modules.isolated():
        pair = _Pair(module, steps, model, layers, is_exact=True)
        # Only the user's own code can take another path for rows of another rank.
        tried = rows if own_code else rows[:1]
        difference = pair.difference([(row, row) for row in tried], training=True)
    # Most hooks only log, so they are not refused out of hand. They have just run in the check.
    hooked = first_hooks(module)
    if hooked and difference:
        raise refusal(f"a module with {hooked}: without them it differs in {difference}", _UNHOOK)
    if hooked:
        checks.warn(
            f"The converted model does not run {hooked}. They changed nothing on the few random "
            f"rows of the check, but may on yours, as clipping would. {_UNHOOK}"
        )
    if difference:
        raise refusal(
            f"{' or '.join(own_code) or type(module).__name__}: the steps that torch.fx traced "
            f"differ from it in {difference}",
            "Tracing misses branches on isinstance or is_tensor, the backward of an "
            "autograd.Function, and patched layers. Take these out of forward, or write the model "
            "as an nnx.Module.",
        )


def check_to_torch(
    module: nn.Module,
    steps: Sequence[Step],
    model: nnx.Module,
    layers: Layers,
    *,
    rows: Sequence[Shape],
    training: bool,
) -> None:
    """The module may take the model's `rows` in another shape, and reshape its outputs."""
    pairs = []
    for row in _cheapest(rows):
        if _misfit(steps, row) is None:
            pairs.append((row, row))
        elif others := _row_shapes(tuple(steps), math.prod(row)):
            pairs.append((row, others[0]))
    if rows and not pairs:
        difference: str | None = f"the rows that they take, of shape {rows[0]} in the model"
    else:
        with modules.isolated():
            pair = _Pair(module, steps, model, layers, is_exact=False)
            difference = pair.difference(pairs, training=training)
    if difference:
        raise refusal(
            f"this {type(model).__name__}: with the same weights, it and `like` differ in "
            f"{difference}",
            "The model's own __call__, a replaced layer, or a reshape or no_grad in `like` can "
            "cause this. Make the two compute the same.",
        )


def _is_custom(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.")


def _cheapest(rows: Sequence[Shape]) -> list[Shape]:
    """The first shape, and the next if it is about as cheap."""
    return [row for row in rows[:2] if math.prod(row) <= 4 * math.prod(rows[0])]


def _refuse_mixing_rows(steps: Sequence[Step]) -> None:
    """Where no rows fit, blames a reshape that changes the batch, if there is one."""
    for index, step in enumerate(steps):
        if step.op != "reshape":
            continue
        before, including = tuple(steps[:index]), tuple(steps[: index + 1])
        if _row_shapes(before) and not _row_shapes(including):
            raise refusal(
                f"the view or reshape to {(-1, *dict(step.options)['shape'])} at step {index}, "
                "which changes the number of rows",
                "Keep the batch axis, as in x.view(x.size(0), -1).",
            )


class _Placed(NamedTuple):
    """A step of the model, with the layer that holds its variables."""

    step: Step
    layer: nnx.Module | None = None


class Alignment(NamedTuple):
    placed: list[_Placed]
    rows: tuple[Shape, ...]
    """Shapes of rows that the model takes."""


def layout_of(model: nnx.Module) -> Alignment:
    """What a model's layers suggest that it computes. Only a check can show that it does."""
    if isinstance(model, Chain):
        steps = steps_of(model)
        placed = [_Placed(s, at_path(model, s.name) if s.name else None) for s in steps]
        return Alignment(placed, _row_shapes(steps))
    is_plain = isinstance(model, MLP) and not (model.fourier_features or model.omega)
    if not isinstance(model, MLP) or not is_plain or callable(model.activation):
        raise TypeError(
            "With like=, to_torch takes a model from from_torch, or an MLP with a named activation "
            f"and no Fourier features or omega, but got {label(model)}. Leave like out."
        )
    if isinstance(model.in_features, dict):
        raise TypeError("With like=, to_torch takes an MLP of one input. Leave like out.")
    placed = []
    for index, block in enumerate(model.blocks):
        placed.append(_linear(f"blocks.{index}.linear", getattr(block, "linear", block)))
        if block.norm is not None:
            placed.append(_batch_norm(f"blocks.{index}.norm", block.norm))
        placed.append(_Placed(Step(model.activation)))
    return Alignment([*placed, _linear("head", model.head)], (model.in_features,))


def matched_layers(layout: Alignment, steps: Sequence[Step]) -> dict[str, nnx.Module]:
    """The model's layer for each layer of `steps`, by name."""
    # Only steps that change values must pair up. Whether the rest matter, the check will show.
    ours = [each for each in layout.placed if each.step.changes_values]
    theirs = [step for step in steps if step.changes_values]
    for index in range(max(len(ours), len(theirs))):
        mine = _describe(ours[index].step) if index < len(ours) else "nothing"
        other = _describe(theirs[index]) if index < len(theirs) else "nothing"
        if mine != other:
            raise ValueError(f"At step {index} the model has {mine}, but `like` has {other}.")

    layers: dict[str, nnx.Module] = {}
    for step, (_, layer) in zip(theirs, ours, strict=True):
        if step.name and layer is not None and layers.setdefault(step.name, layer) is not layer:
            raise ValueError(f"`like` uses {step.name!r} twice, where the model has two layers.")
    return layers


def share_statistics(layout: Alignment, steps: Sequence[Step]) -> bool:
    """Whether both keep running statistics, in the same way. `like` is free to train otherwise."""

    def updates(steps: Sequence[Step]) -> list[tuple[str, float]]:
        return [(s.op, dict(s.options)["momentum"]) for s in steps if s.op.endswith("batch_norm")]

    theirs = updates(steps)
    return bool(theirs) and theirs == updates([each.step for each in layout.placed])


def _linear(path: str, layer: object) -> _Placed:
    if not isinstance(layer, nnx.Linear):
        raise refusal(f"{path!r}, a {type(layer).__name__}", _KEEP_LAYERS)
    inputs, outputs = layer.kernel.shape
    options = {"in_features": inputs, "out_features": outputs, "bias": layer.bias is not None}
    return _Placed(Step("linear", tuple(options.items())), layer)


def _batch_norm(path: str, layer: object) -> _Placed:
    if not isinstance(layer, BatchNorm):
        raise refusal(f"{path!r}, a {type(layer).__name__}", _KEEP_LAYERS)
    options = {
        "features": len(layer.mean[...]),
        "eps": layer.eps,
        "momentum": layer.momentum,
        "scale": layer.scale is not None,
        "bias": layer.bias is not None,
    }
    return _Placed(Step("batch_norm", tuple(options.items())), layer)


def _describe(step: Step) -> str:
    """What a step computes in evaluation mode. Equal steps have equal descriptions."""
    options = SIGNATURES.get(step.op, {}) | dict(step.options)
    shown = (f"{key}={value}" for key, value in options.items() if key != "momentum")
    return f"{step.op.removeprefix('held_')}({', '.join(shown)})"


class _ChainTrial(NamedTuple):
    values: _Values
    x: np.ndarray
    training: bool
    nudge: float = 0.0
    """The relative size of noise on each layer's input, which stands in for other rounding."""


class _Pair:
    """A module and a model. If `is_exact`, output shapes and frozen parameters must agree too."""

    def __init__(
        self,
        module: nn.Module,
        steps: Sequence[Step],
        model: nnx.Module,
        layers: Layers,
        *,
        is_exact: bool,
    ) -> None:
        self._ours, self._is_exact = _JaxSide(model), is_exact
        variables = {slot.path: slot.variable(layers) for slot in tensors(module, steps)}
        paths = {path: self._ours.path_of(variable) for path, variable in variables.items()}
        self._theirs = _TorchSide(module, steps, paths)
        self._values = {paths[p]: np.asarray(v[...], np.float64) for p, v in variables.items()}
        self._has_statistics = any(step.op.endswith("batch_norm") for step in steps)

    def difference(self, rows: Sequence[tuple[Shape, Shape]], *, training: bool) -> str | None:
        """What differs, on rows of the model's and the module's shapes. Warns if none run."""
        reason, checked = "no shape of rows was found that fits every step", False
        for our_row, their_row in rows:
            plain = _ChainTrial(self._values, _random_rows(their_row, 1, 1), training=False)
            try:
                self._theirs.run(plain)
            except Exception as error:  # The user's forward may insist on another shape.
                reason = f"the module fails on rows of shape {their_row} ({error})"
                continue
            for trial, is_random in _trials_of(self._values, their_row, training=training):
                if found := self._compare(trial, our_row, with_gradients=is_random):
                    mode = "training" if trial.training else "evaluation"
                    return f"{found}, in {mode} mode, on rows of shape {our_row}"
            checked = True
        if not checked:
            checks.warn(
                f"The conversion could not be checked, because {reason}. Compare jg.predict with "
                "the module on a few of your own rows."
            )
        return None

    def _compare(self, trial: _ChainTrial, our_row: Shape, *, with_gradients: bool) -> str | None:
        # Without BatchNorm or dropout a chain has one mode, which saves compiling the other.
        training = trial.training and (self._has_statistics or not self._is_exact)
        try:
            x = trial.x.reshape(_ROWS, *our_row)
            ours = self._ours.run(_ChainTrial(trial.values, x, training))
        except (TypeError, ValueError) as error:
            return f"the rows that they take, as only PyTorch runs ({error})"
        theirs = self._theirs.run(trial)
        our_shape, their_shape = ours.output.shape, theirs.output.shape
        same_size = our_shape[:1] == their_shape[:1] and ours.output.size == theirs.output.size
        if not same_size or (self._is_exact and our_shape != their_shape):
            return f"the shape of the outputs, {our_shape} here and {their_shape} in PyTorch"

        ours = self._counted(ours, trial, with_gradients)
        if self._is_exact and trial.training:  # A frozen parameter has no gradient.
            frozen = ours.gradients.keys() - self._ours.trainable
            zeros = {path: np.zeros_like(ours.gradients[path]) for path in frozen}
            ours = ours._replace(gradients={**ours.gradients, **zeros})
        run_nudged = functools.partial(self._theirs.run, _nudged(trial))
        found = first_difference(ours, theirs, run_nudged, IN_FLOAT64)
        return found.what if found else None

    def _counted(self, ours: Outcome, trial: _ChainTrial, with_gradients: bool) -> Outcome:
        """The model's arrays that are to be compared."""
        if not with_gradients:
            return Outcome(ours.output, {}, {})
        counts_frozen = self._is_exact and trial.training
        paths = [path for path in ours.gradients if counts_frozen or path in self._ours.trainable]
        return ours._replace(gradients={path: ours.gradients[path] for path in paths})


class _JaxSide:
    """Runs a model on a trial, in float64."""

    def __init__(self, model: nnx.Module) -> None:
        self._parts = parts = take_apart(model)
        self._paths = {id(node): ".".join(map(str, path)) for path, node in nnx.iter_graph(model)}
        owners = zip(parts.names, parts.owners, strict=True)
        self.trainable = {name for name, (_, owner) in owners if isinstance(owner, nnx.Param)}
        self._stock = read_stock(model)

    def path_of(self, variable: nnx.Variable) -> str:
        return self._paths[id(variable)]

    def run(self, trial: _ChainTrial) -> Outcome:
        leaves = zip(self._parts.names, self._parts.leaves, strict=True)
        # The leaves that no torch layer has, such as random keys, stay as the model has them.
        others = [None if name in trial.values else np.asarray(leaf) for name, leaf in leaves]
        run: Callable[..., tuple[Array, Params, Params]]
        run = functools.partial(_run, self._parts, trial.training)
        arguments: tuple[PyTree, ...] = others, trial.values, trial.x
        with full_float64():
            # The user's own code may compute something else tomorrow, so it runs uncompiled.
            if self._stock is not None:
                run = check_program((self._stock.key, trial.training), run, *arguments)
            outputs, gradients, state = run(*arguments)
            return Outcome(np.asarray(outputs), _on_host(gradients), _on_host(state))


def _run(
    parts: Parts, training: bool, others: Leaves, values: Params, x: Array
) -> tuple[Array, Params, Params]:
    def forward(values: Params) -> tuple[jax.Array, Params]:
        leaves = [values.get(name, leaf) for name, leaf in zip(parts.names, others, strict=True)]
        model = parts.in_mode([jnp.asarray(leaf) for leaf in leaves], training=training)
        # The two libraries cannot drop the same units.
        model.set_attributes(deterministic=True, raise_if_not_found=False)
        outputs = model(jnp.asarray(x))
        after = take_apart(model)
        state = dict(zip(after.names, after.leaves, strict=True))
        return outputs, {path: state[path] for path in values}

    outputs, backward, state = jax.vjp(forward, values, has_aux=True)
    weights = _output_weights(len(outputs), outputs.size // len(outputs))
    (gradients,) = backward(weights.reshape(outputs.shape).astype(outputs.dtype))
    return outputs, gradients, state


def _on_host(arrays: Params) -> _Values:
    return {path: np.asarray(array) for path, array in arrays.items()}


class _TorchSide:
    """Runs a copy of a module on a trial, in float64. Use it within `modules.isolated()`."""

    def __init__(self, module: nn.Module, steps: Sequence[Step], paths: Mapping[str, str]) -> None:
        """`paths` gives the model's path for the path of each of the module's tensors."""
        self._module = modules.duplicate(module).cpu().double()  # Apple's GPUs have no float64.
        self._steps, self._paths = steps, paths
        for slot in tensors(self._module, steps):  # `to` misses plain attributes.
            slot.tensor.data = slot.tensor.data.cpu().to(torch.float64, copy=True)
        _copy_parameter_hooks(module, self._module)

    def run(self, trial: _ChainTrial) -> Outcome:
        slots = list(tensors(self._module, self._steps))
        # Anew for each trial, since a call in training mode moves the running statistics.
        for slot in slots:
            slot.write(trial.values[self._paths[slot.path]])
        modules.set_mode(self._module, training=trial.training)
        try:
            outputs = self._forward(trial, with_gradients=True)
            trained = [slot for slot in slots if slot.tensor.requires_grad]
            # A module may keep no graph at all in evaluation mode.
            has_graph = outputs.requires_grad or trial.training
            gradients = self._gradients(outputs, trained) if has_graph else {}
        except RuntimeError as error:
            # torch runs some modules that it cannot differentiate. They have outputs to compare.
            if "inplace" not in str(error).lower() and "Inference tensor" not in str(error):
                raise
            # The failed call may have moved the statistics already.
            for slot in slots:
                slot.write(trial.values[self._paths[slot.path]])
            outputs, gradients = self._forward(trial, with_gradients=False), {}
        state = {self._paths[slot.path]: slot.read().copy() for slot in slots}
        return Outcome(outputs.numpy(force=True), gradients, state)

    def _forward(self, trial: _ChainTrial, *, with_gradients: bool) -> torch.Tensor:
        rows = torch.tensor(trial.x, device="cpu")
        with torch.set_grad_enabled(with_gradients), PrivateDraws(), _WithoutDropout(trial.nudge):
            return call_with_defaults(self._module, rows)

    def _gradients(self, outputs: torch.Tensor, slots: list[LayerTensor]) -> _Values:
        gradients = {self._paths[s.path]: s.oriented(np.zeros(s.tensor.shape)) for s in slots}
        if slots and outputs.requires_grad:
            weighting = _output_weights(len(outputs), outputs[0].numel()).reshape(outputs.shape)
            inputs = [slot.tensor for slot in slots]
            total = (outputs * torch.from_numpy(weighting)).sum()
            found = torch.autograd.grad(total, inputs, allow_unused=True)
            for slot, gradient in zip(slots, found, strict=True):
                if gradient is not None:  # Added, since one variable may fill two layers.
                    gradients[self._paths[slot.path]] += slot.oriented(gradient.numpy(force=True))
        return gradients


def _copy_parameter_hooks(module: nn.Module, duplicate: nn.Module) -> None:
    """A deep copy keeps a module's hooks, but not a tensor's."""
    for tensor, copied in zip(module.parameters(), duplicate.parameters(), strict=True):
        for hook in compat.gradient_hooks(tensor) if copied.requires_grad else ():
            copied.register_hook(hook)


class _WithoutDropout(TorchFunctionMode):
    """Leaves out dropout, and keeps float64 where the forward asks for float32."""

    def __init__(self, nudge: float) -> None:
        super().__init__()
        self._nudge, self._generator = nudge, np.random.default_rng(4)

    def __torch_function__(
        self,
        func: Callable[..., External],
        types: External,
        args: Sequence[External] = (),
        kwargs: dict[str, External] | None = None,
    ) -> External:
        if func in _DROPOUTS or func is torch.Tensor.float:
            return args[0]
        args = [_in_float64(value) for value in args]
        if self._nudge and func in _LAYERS and args:
            noise = self._generator.normal(1, self._nudge, args[0].shape)
            args[0] = args[0] * torch.from_numpy(noise)
        return func(*args, **{key: _in_float64(value) for key, value in (kwargs or {}).items()})


def _in_float64(value: External) -> External:
    return torch.float64 if value is torch.float32 else value


def _trials_of(own: _Values, row: Shape, *, training: bool) -> Iterator[tuple[_ChainTrial, bool]]:
    """Each trial of a model with the weights `own`, and whether the trial's weights are random."""
    x = _random_rows(row, 1e-2, 1e4)  # Wide, to reach any clipping.
    yield _ChainTrial(own, x, training=False), False
    signed = _random_like(own)
    yield _ChainTrial(signed, x, training=False), True
    # Signed weights can still kill every unit of a narrow layer, and positive ones cannot.
    positive = {path: np.abs(array) / _growth(path, array) for path, array in signed.items()}
    yield _ChainTrial(positive, x, training=False), True
    if training:
        yield _ChainTrial(signed, _random_rows(row, 0.5, 5), training=True), True


def _random_rows(shape: Shape, smallest: float, largest: float) -> np.ndarray:
    """Rows of growing scale. float32 holds them exactly, in case a model casts its input."""
    normal = np.random.default_rng(0).normal(size=(_ROWS, math.prod(shape)))
    x = normal * np.geomspace(smallest, largest, _ROWS)[:, None]
    return x.astype(np.float32).astype(np.float64).reshape(_ROWS, *shape)


def _random_like(values: _Values) -> _Values:
    """Weights that keep a signal at about its size."""
    generator, drawn = np.random.default_rng(2), {}
    for path, array in values.items():
        if path.endswith(".kernel"):
            drawn[path] = generator.normal(0, math.sqrt(2 / len(array)), array.shape)
        elif path.endswith((".scale", ".var")):
            drawn[path] = generator.uniform(0.5, 1.5, array.shape)
        else:
            drawn[path] = generator.normal(0, 0.3, array.shape)
    return drawn


def _growth(path: str, array: np.ndarray) -> float:
    """How much more a signal grows once the signs no longer cancel."""
    return math.sqrt(len(array)) if path.endswith(".kernel") else 1.0


def _nudged(trial: _ChainTrial) -> _ChainTrial:
    generator = np.random.default_rng(3)

    def nudge(array: np.ndarray) -> np.ndarray:
        return array * generator.normal(1, _NUDGE, array.shape)

    values = {path: nudge(array) for path, array in trial.values.items()}
    return _ChainTrial(values, nudge(trial.x), trial.training, _NUDGE)


def _output_weights(rows: int, size: int) -> np.ndarray:
    """Irregular, since a plain sum has no gradient through a softmax or a norm.

    They fall as the rows of a trial grow, so that every row counts.
    """
    normal = np.random.default_rng(1).normal(size=(rows, size))
    return normal * np.geomspace(1e2, 1e-3, rows)[:, None]


@functools.lru_cache(maxsize=64)
def _row_shapes(steps: tuple[Step, ...], size: int | None = None) -> tuple[Shape, ...]:
    """Shapes of rows that a chain takes, of `size` values if that is given.

    There is at most one of each rank, and the lowest rank is first.
    """
    lengths = _lengths(steps, size)
    found = []
    for rank in range(1, _MAX_RANK + 1):
        # The candidates multiply with the rank, so the search is cut short.
        for shape in itertools.islice(_candidates(steps, lengths, rank), _TRIES_PER_RANK):
            if size in (None, math.prod(shape)) and _misfit(steps, shape) is None:
                found.append(shape)
                break
    return tuple(found)


def _misfit(steps: Sequence[Step], row: Shape) -> Step | None:
    """The first step that cannot take what rows of this shape have become."""
    shape = (_BATCH, *row)
    for step in steps:
        after = _after(step, shape)
        if after is None:
            return step
        shape = after
    return None


def _candidates(steps: Sequence[Step], lengths: list[int], rank: int) -> Iterator[Shape]:
    for step in steps:  # A long shape that a step spells out would be slow to find.
        spelled = dict(step.options).get("shape", ())
        if len(spelled) == rank and -1 not in spelled:
            yield spelled
    # Reversed, so that the last axis, which a Linear fixes, is the first to try every length.
    for shape in itertools.product(lengths, repeat=rank):
        yield shape[::-1]


def _lengths(steps: Sequence[Step], size: int | None) -> list[int]:
    """The sizes that the steps name, and their ratios, which a flattened axis must make up."""
    named = {size or 1}
    for step in steps:
        options = dict(step.options)
        shape = [abs(length) for length in options.get("shape", ())]
        named |= {options.get(key, 1) for key in ("in_features", "out_features", "features")}
        named |= {*shape, math.prod(shape)}
    named.discard(0)
    ratios = {a // b for a in named for b in named if a % b == 0}
    # 1 comes last, because a softmax or a norm over one value hides what came before it.
    return [*sorted((ratios | {2}) - {1}), 1]


def _after(step: Step, shape: Shape) -> Shape | None:
    """The shape of a step's result, batch axis included, or None if it would fail or mix rows."""
    options, row, rank = dict(step.options), shape[1:], len(shape)
    dims = [options.get(key) for key in ("dim", "start_dim", "end_dim")]
    axes = [axis for dim in dims for axis in (dim if isinstance(dim, tuple) else [dim])]
    if not all(axis is None or -rank <= axis < rank for axis in axes):
        return None
    match step.op:
        case "linear":
            fits = row[-1:] == (options["in_features"],)
            return (*shape[:-1], options["out_features"]) if fits else None
        case "batch_norm" | "held_batch_norm":
            return shape if rank <= 3 and row[:1] == (options["features"],) else None
        case "layer_norm":
            return shape if row[-len(options["shape"]) :] == options["shape"] else None
        case "softmax" | "log_softmax":
            # Axis 0 is the batch.
            return shape if options["dim"] % rank else None
        case "squeeze":
            return squeezed_shape(shape, options["dim"])
        case "flatten":
            start, stop = options["start_dim"] % rank, options["end_dim"] % rank + 1
            merged = math.prod(shape[start:stop])
            return (*shape[:start], merged, *shape[stop:]) if 0 < start < stop else None
        case "reshape":
            # The length that a -1 stands for.
            free = math.prod(row) // max(abs(math.prod(options["shape"])), 1)
            target = [free if length == -1 else length for length in options["shape"]]
            return (_BATCH, *target) if math.prod(target) == math.prod(row) else None
    return shape
