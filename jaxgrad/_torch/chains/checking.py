"""Checks a conversion of a chain, and says what is wrong with one that fails."""

import math
from collections.abc import Sequence

from flax import nnx
from torch import nn

from jaxgrad._base import checks
from jaxgrad._models.chain import Step
from jaxgrad._torch import hooks, modules
from jaxgrad._torch.chains import shapes, weights
from jaxgrad._torch.chains.comparing import Pair
from jaxgrad._torch.errors import refusal
from jaxgrad._types import Shape

_UNHOOK = "Remove them before converting, with their handle's remove()."


def check_from_torch(
    module: nn.Module, steps: Sequence[Step], model: nnx.Module, layers: weights.Layers
) -> None:
    rows = _cheapest(shapes.row_shapes(tuple(steps)))
    if not rows:
        _refuse_mixing_rows(steps)
    own_code = sorted({type(child).__name__ for child in module.modules() if _is_custom(child)})
    with modules.isolated():
        pair = Pair(module, steps, model, layers, is_exact=True)
        # Only the user's own code can take another path for rows of another rank.
        tried = rows if own_code else rows[:1]
        difference = pair.difference([(row, row) for row in tried], training=True)
    hooked = hooks.find(module)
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
    layers: weights.Layers,
    *,
    rows: Sequence[Shape],
    training: bool,
) -> None:
    """The module may take the model's `rows` in another shape, and reshape its outputs."""
    pairs = []
    for row in _cheapest(rows):
        if shapes.misfit(steps, row) is None:
            pairs.append((row, row))
        elif others := shapes.row_shapes(tuple(steps), math.prod(row)):
            pairs.append((row, others[0]))
    if rows and not pairs:
        difference: str | None = f"the rows that they take, of shape {rows[0]} in the model"
    else:
        with modules.isolated():
            pair = Pair(module, steps, model, layers, is_exact=False)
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
        if shapes.row_shapes(before) and not shapes.row_shapes(including):
            raise refusal(
                f"the view or reshape to {(-1, *dict(step.options)['shape'])} at step {index}, "
                "which changes the number of rows",
                "Keep the batch axis, as in x.view(x.size(0), -1).",
            )
