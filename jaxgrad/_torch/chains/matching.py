"""Lines up the layers of a jaxgrad model with those of the torch module that it is copied into."""

from collections.abc import Sequence
from typing import NamedTuple

from flax import nnx

from jaxgrad._models.chain import Chain, Step, at_path, steps_of
from jaxgrad._models.layers import BatchNorm
from jaxgrad._models.mlp import MLP
from jaxgrad._models.traits import label
from jaxgrad._torch.chains import shapes
from jaxgrad._torch.chains.signatures import SIGNATURES
from jaxgrad._torch.errors import refusal
from jaxgrad._types import Shape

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
        return Alignment(placed, shapes.row_shapes(steps))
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
