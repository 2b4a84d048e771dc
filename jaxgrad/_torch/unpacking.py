"""Gives a loss in torch what the model returns, and finds which of those tensors it uses."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Self, cast

import numpy as np
import torch
from torch import nn

from jaxgrad._base.types import External, Shape
from jaxgrad._data.fields import Field
from jaxgrad._engine.packing import Packing
from jaxgrad._models.outputs import Output, UnreadError
from jaxgrad._torch import batches, modules
from jaxgrad._torch.needs import Use
from jaxgrad._torch.sandbox import Sandbox, TorchFunction, tensors_in

_ROWS = 7


def unpacked(packing: Packing, joined: torch.Tensor) -> object:
    """What the model has returned for the batch that `joined` is made of."""
    if packing.form is None:
        return joined
    tensors = list(map(_as_returned, packing.outputs, packing.cut(joined)))
    return packing.in_places(tensors, len(joined))


def _as_returned(output: Output, rows_first: torch.Tensor) -> torch.Tensor:
    dtype = getattr(torch, output.dtype)
    tensor = rows_first if dtype.is_floating_point else rows_first.to(dtype)
    if output.axis is None:  # Each row has a copy.
        return tensor.mean(0) if dtype.is_floating_point else tensor[0]
    # A loss may call `view`, which a cut out of the joined array would refuse.
    return (tensor.movedim(0, output.axis) if output.axis else tensor).contiguous()


def use_in_torch(loss: External, packing: Packing, targets: np.ndarray) -> Use:
    """What it does with a made-up batch."""
    source, looks_inside = modules.source_of(_OnSeparateOutputs(loss, packing)), False
    with modules.isolated():
        tensors = {}
        for index, each in enumerate(packing.outputs):
            values = torch.full((batches.ROWS, *each.shape), 0.5, dtype=source.dtype)
            tensors[f"output{index}"] = _as_returned(each, values)
        for target in batches.forms(targets, source.dtype):
            sandbox, value = _Touches(source), None
            try:
                value = sandbox.forward({"target": cast(torch.Tensor, target), **tensors})
            except Exception as error:  # The user's loss may raise anything.
                looks_inside |= isinstance(error, LookupError | UnreadError)
            touched = {id(value), *sandbox.touched}
            pairs = zip(packing.outputs, tensors.values(), strict=True)
            used = tuple(each for each, tensor in pairs if id(tensor) in touched)
            if isinstance(value, torch.Tensor):
                return Use(used, looks_inside=True)
            looks_inside |= bool(used)
    return Use((), looks_inside)


def differs_on_a_batch(
    function: External, packing: Packing, target: Field, given: Shape, like: Collection[str]
) -> bool:
    """Whether it seems written for a batch, and then gives other numbers than for bare examples.

    `like` names what a batch's value may be: the "mean" or the "sum" of its examples' values, or
    "any", for scores, which must only agree on a batch of one. `given` is the targets' own shape.
    """
    rng = np.random.default_rng(0)
    outputs = torch.from_numpy(rng.uniform(0.05, 0.95, (_ROWS, *packing.field.shape)))
    flags = torch.from_numpy(rng.integers(2, size=(_ROWS, *target.shape)))
    targets = flags if target.is_integer else flags.double()

    def on_batch(rows: list[int], shape: Shape) -> float:
        batch = unpacked(packing, outputs[rows])
        return float(function(batch, targets[rows].view(-1, *shape)).detach())

    def on_example(row: int) -> float:
        example = packing.in_places(packing.cut(outputs[row].clone()), rows=1)
        return float(function(example, targets[row].clone()).detach().double().mean())

    rows, verdicts = list(range(_ROWS)), []
    with modules.isolated():
        outputs.requires_grad_()  # As in training, where NumPy cannot take them.
        # A column of predictions suits targets of one shape or the other.
        for shape in {target.shape, given}:
            with contextlib.suppress(Exception):  # The user's function may raise anything.
                whole, each = on_batch(rows, shape), [on_example(row) for row in rows]
                # `p[0]` is written for one example, and on a batch would favour the first row.
                is_even = np.isclose(whole, on_batch(rows[::-1], shape))
                if "any" in like:
                    whole, each = on_batch([0], shape), each[:1]
                expected = [sum(each) / (1 if kind == "sum" else len(each)) for kind in like]
                verdicts.append(is_even and not np.isclose(whole, expected).any())
    return bool(verdicts) and all(verdicts)


class LossHolder(nn.Module):
    """A loss inside a module, which a sandbox can run."""

    def __init__(self, loss: External, packing: Packing) -> None:
        super().__init__()
        self.loss, self.packing = loss, packing

    def train(self, mode: bool = True) -> Self:
        """A training loop switches the model, and leaves its loss in the mode that it has."""
        return self


class _OnSeparateOutputs(LossHolder):
    def forward(self, target: torch.Tensor, **outputs: torch.Tensor) -> object:
        return self.loss(self.packing.in_places(list(outputs.values()), batches.ROWS), target)


class _Touches(Sandbox):
    def __init__(self, source: modules.UserModule) -> None:
        self.touched: set[int] = set()
        super().__init__(source, modules.tensors_of(source), source.dtype, training=False)

    def run(
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        result = super().run(func, args, kwargs)  # It fails on a whole tuple, and touches nothing.
        self.touched.update(map(id, tensors_in(*args, *kwargs.values())))
        return result
