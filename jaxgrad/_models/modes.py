"""Training mode and evaluation mode, in each of the ways that Flax has to switch them."""

import functools
import inspect
from collections.abc import Callable

from flax import nnx

EVALUATION_FLAGS = ("deterministic", "use_running_average")
"""Flax's own names, which are true in evaluation mode."""
_TRAINING_FLAGS = ("train", "training", "is_training")


def set_mode(model: nnx.Module, *, training: bool) -> None:
    """`train()` or `eval()`, and also `set_view` on the modules that switch by it."""
    if training:
        model.train()
    else:
        model.eval()
    for _, module in nnx.iter_modules(model, graph=True):
        set_view = getattr(type(module), "set_view", None)
        if set_view and (flags := _flags_of(set_view)):
            set_view(module, **{name: training == (name in _TRAINING_FLAGS) for name in flags})


@functools.lru_cache(256)
def _flags_of(set_view: Callable[..., object]) -> tuple[str, ...]:
    parameters = inspect.signature(set_view).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return (
        *(name for name in EVALUATION_FLAGS if name in parameters or takes_any),
        *(name for name in _TRAINING_FLAGS if name in parameters),
    )
