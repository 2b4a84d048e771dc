"""Training mode and evaluation mode, in each of the ways that Flax has to switch them."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TypeVar

from flax import nnx

T = TypeVar("T")

EVALUATION_FLAGS = ("deterministic", "use_running_average")
"""Flax's own names, which are true in evaluation mode."""
_TRAINING_FLAGS = ("train", "training", "is_training")


def set_mode(model: nnx.Module, *, training: bool) -> None:
    """`set_view` on the modules that switch by it, and then `train()` or `eval()`.

    Those come last, because a model may override them to hold a layer in one mode.
    """
    for _, module in nnx.iter_modules(model, graph=True):
        set_view = getattr(type(module), "set_view", None)
        if set_view is not None and not set_view.__module__.startswith("flax."):
            _set_view(module, set_view, training)
    if training:
        model.train()
    else:
        model.eval()


def in_mode(graphdef: nnx.GraphDef[T], *, training: bool) -> nnx.GraphDef[T] | None:
    """`set_mode` on a model's structure, which saves two slow walks over the model itself.

    None unless the mode lies in Flax's plain flags alone, and no class switches it in its own way.
    """
    kinds = {
        getattr(node, "type", object)
        for node in graphdef.nodes
        if getattr(node, "num_attributes", 0)
    }
    if not all(map(_switches_plainly, kinds)):
        return None
    attributes = []
    for name, attribute in graphdef.attributes:
        if name in EVALUATION_FLAGS:
            if not isinstance(attribute, nnx.graphlib.Static):
                return None
            attribute = nnx.graphlib.Static(not training)
        attributes.append((name, attribute))
    return dataclasses.replace(graphdef, attributes=attributes)


def _switches_plainly(kind: type) -> bool:
    if not issubclass(kind, nnx.Module):  # A dict may have a key that is named like a flag.
        return kind in (nnx.Rngs, nnx.RngStream)
    methods = [
        getattr(kind, name, None) for name in ("train", "eval", "set_attributes", "set_view")
    ]
    is_flaxs = all(each is None or each.__module__.startswith("flax.") for each in methods)
    return is_flaxs and not any(hasattr(kind, name) for name in (*EVALUATION_FLAGS, "__getattr__"))


def _set_view(module: nnx.Module, set_view: Callable[..., object], training: bool) -> None:
    flags = {name: training == (name in _TRAINING_FLAGS) for name in _flags_of(set_view)}
    if not flags:
        return
    try:
        set_view(module, **flags)
    except (TypeError, KeyError, ValueError):
        # One that takes any keyword may still know only some, or need one that is no mode.
        for name, value in flags.items():
            with contextlib.suppress(TypeError, KeyError, ValueError):
                set_view(module, **{name: value})


@functools.lru_cache(256)
def _flags_of(set_view: Callable[..., object]) -> tuple[str, ...]:
    parameters = inspect.signature(set_view).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return tuple(
        name for name in (*EVALUATION_FLAGS, *_TRAINING_FLAGS) if takes_any or name in parameters
    )
