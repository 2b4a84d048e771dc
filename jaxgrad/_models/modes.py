"""Layers that were put in another mode than the rest by hand.

Scoring calls a model's `eval()`, and `fit` its `train()`, so both undo that. It is what a training
loop does too, and so it stays. But it is seldom what the user meant, and they are told.
"""

from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

from flax import nnx

from jaxgrad._base import checks
from jaxgrad._models.structure import EVALUATION_FLAGS, set_mode
from jaxgrad._models.traits import wrapped_by

Modes: TypeAlias = dict[str, bool]
"""By path, whether each layer that has two modes is in training mode."""
ModesOf: TypeAlias = Callable[[bool | None], Modes]
"""A model's modes as they are, for None, or as its `train()` or its `eval()` would leave them."""


def warn_if_undone(
    prefix: str, modes_of: ModesOf, *, training: bool, held: Collection[str] = ()
) -> None:
    """`held` are the layers that `frozen_stats` keeps in evaluation mode."""
    now = modes_of(None)
    # A module that is in training mode as a whole is not meant to be scored as it is.
    if len(set(now.values())) < 2 or (now.get("") and not training):
        return
    if now == modes_of(not training):  # Its own `train()` holds these layers.
        return
    switched = [path for path, mode in modes_of(training).items() if mode != now.get(path, mode)]
    undone = [prefix + path for path in switched if path and prefix + path not in held]
    if undone and training:
        checks.warn(
            f"The model has {checks.listing(undone, 3)} in evaluation mode and other layers in "
            "training mode, but fit calls train() on all of it. To hold a BatchNorm, name it in "
            "frozen_stats. To hold any layer, override the model's train(). Otherwise call train() "
            "before fit."
        )
    elif undone:
        checks.warn(
            f"The model has {checks.listing(undone, 3)} in training mode and other layers in "
            "evaluation mode, but scores and predictions call eval() on all of it: dropout is off, "
            "and BatchNorm uses its running statistics. For Monte Carlo dropout, call the model "
            "yourself. Otherwise call eval() first."
        )


def unwrapped(model: nnx.Module, prefix: str = "") -> Iterator[tuple[str, nnx.Module]]:
    """The models inside any wrappers. One member of an ensemble may be trained, and another new."""
    inner = wrapped_by(model)
    if not inner:
        yield prefix, model
    for inner_prefix, each in inner.items():
        yield from unwrapped(each, prefix + inner_prefix)


def flax_modes(model: nnx.Module, training: bool | None) -> Modes:
    if training is not None:
        model = nnx.clone(model, graph=True)
        set_mode(model, training=training)
    return {
        ".".join(map(str, path)): not flag
        for path, layer in nnx.iter_modules(model, graph=True)
        for flag in map(vars(layer).get, EVALUATION_FLAGS)
        if type(flag) is bool and getattr(layer, "rate", getattr(layer, "dropout_rate", 1))
    }
