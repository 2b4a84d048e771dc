"""Lines up the layers of a jaxgrad model with those of the torch module that it is copied into."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flax import nnx

from jaxgrad._base.types import Shape
from jaxgrad._models.chain import Chain, Step, at_path, squeezed_shape, steps_of
from jaxgrad._models.layers import BatchNorm
from jaxgrad._models.mlp import MLP
from jaxgrad._models.traits import label
from jaxgrad._torch.chains.read import SIGNATURES
from jaxgrad._torch.errors import refusal

# Finds shapes of rows that a chain takes, since a module comes with no example input.

_MAX_RANK = 4
_TRIES_PER_RANK = 4096
_BATCH = 2


@functools.lru_cache(maxsize=64)
def row_shapes(steps: tuple[Step, ...], size: int | None = None) -> tuple[Shape, ...]:
    """At most one shape of each rank, lowest rank first, of `size` values if that is given."""
    lengths = _lengths(steps, size)
    found = []
    for rank in range(1, _MAX_RANK + 1):
        for shape in itertools.islice(_candidates(steps, lengths, rank), _TRIES_PER_RANK):
            if size in (None, math.prod(shape)) and misfit(steps, shape) is None:
                found.append(shape)
                break
    return tuple(found)


def misfit(steps: Sequence[Step], row: Shape) -> Step | None:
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
            return shape if options["dim"] % rank else None
        case "squeeze":
            return squeezed_shape(shape, options["dim"])
        case "flatten":
            start, stop = options["start_dim"] % rank, options["end_dim"] % rank + 1
            merged = math.prod(shape[start:stop])
            return (*shape[:start], merged, *shape[stop:]) if 0 < start < stop else None
        case "reshape":
            free = math.prod(row) // max(abs(math.prod(options["shape"])), 1)
            target = [free if length == -1 else length for length in options["shape"]]
            return (_BATCH, *target) if math.prod(target) == math.prod(row) else None
    return shape


# Lines up the layers of a jaxgrad model with those of the torch module that it is copied into.

_KEEP_LAYERS = "to_torch takes an MLP with the kinds of layer that it was made with."


class Placed(NamedTuple):
    step: Step
    layer: nnx.Module | None = None


class Alignment(NamedTuple):
    placed: list[Placed]
    rows: tuple[Shape, ...]
    """Shapes of rows that the model takes."""


def layout_of(model: nnx.Module) -> Alignment:
    """What a model's layers suggest that it computes. Only a check can show that it does."""
    if isinstance(model, Chain):
        steps = steps_of(model)
        placed = [Placed(s, at_path(model, s.name) if s.name else None) for s in steps]
        return Alignment(placed, row_shapes(steps))
    if not isinstance(model, MLP) or model.fourier_features or callable(model.activation):
        raise TypeError(
            "to_torch takes a model from from_torch, or an MLP with a named activation and no "
            f"Fourier features, but got {label(model)}."
        )
    if isinstance(model.in_features, dict):
        raise TypeError("to_torch takes an MLP of one input, but this one joins several.")
    placed = []
    for index, block in enumerate(model.blocks):
        placed.append(_linear(f"blocks.{index}.linear", getattr(block, "linear", block)))
        if block.norm is not None:
            placed.append(_batch_norm(f"blocks.{index}.norm", block.norm))
        placed.append(Placed(Step(model.activation)))
    return Alignment([*placed, _linear("head", model.head)], (model.in_features,))


def matched_layers(layout: Alignment, steps: Sequence[Step]) -> dict[str, nnx.Module]:
    """The model's layer for each layer of `steps`, by name."""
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


def _linear(path: str, layer: object) -> Placed:
    if not isinstance(layer, nnx.Linear):
        raise refusal(f"{path!r}, a {type(layer).__name__}", _KEEP_LAYERS)
    inputs, outputs = layer.kernel.shape
    options = {"in_features": inputs, "out_features": outputs, "bias": layer.bias is not None}
    return Placed(Step("linear", tuple(options.items())), layer)


def _batch_norm(path: str, layer: object) -> Placed:
    if not isinstance(layer, BatchNorm):
        raise refusal(f"{path!r}, a {type(layer).__name__}", _KEEP_LAYERS)
    options = {
        "features": len(layer.mean[...]),
        "eps": layer.eps,
        "momentum": layer.momentum,
        "scale": layer.scale is not None,
        "bias": layer.bias is not None,
    }
    return Placed(Step("batch_norm", tuple(options.items())), layer)


def _describe(step: Step) -> str:
    """What a step computes in evaluation mode. Equal steps have equal descriptions."""
    options = SIGNATURES.get(step.op, {}) | dict(step.options)
    shown = (f"{key}={value}" for key, value in options.items() if key != "momentum")
    return f"{step.op.removeprefix('held_')}({', '.join(shown)})"
