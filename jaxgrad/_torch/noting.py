"""Notes which tensors' values some code reads. torch is looked at only if it is imported."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator

import jax
import numpy as np

from jaxgrad._aten.ir import instances_in
from jaxgrad._base.types import External

_FOUND: contextvars.ContextVar[set[int | None] | None] = contextvars.ContextVar(
    "storages read", default=None
)


@contextlib.contextmanager
def storages_read() -> Iterator[set[int | None]]:
    """Yields a set that gains the `storage_of` each tensor that this thread reads."""
    found: set[int | None] = set()
    torch, token = sys.modules.get("torch"), _FOUND.set(found)
    try:
        with _mode(torch)() if hasattr(torch, "overrides") else contextlib.nullcontext():
            yield found
    finally:
        _FOUND.reset(token)
    found.discard(None)


def note(given: object, result: object) -> None:
    """One call into torch. A sandbox sets all modes aside, and so reports its calls itself."""
    if (found := _FOUND.get()) is None:
        return
    tensor = sys.modules["torch"].Tensor
    # A shape, a count or a dtype says nothing of the values.
    if isinstance(result, tensor | np.ndarray | list | float) or instances_in(tensor, result):
        found.update(storage_of(a) for a in jax.tree.leaves(given) if isinstance(a, tensor))


def storage_of(tensor: External) -> int | None:
    """The same for a parameter, its `.data` and its entry in `state_dict`."""
    try:
        return tensor.untyped_storage().data_ptr() or None
    except RuntimeError:  # A sparse tensor has none.
        return None


@functools.cache
def _mode(torch: External) -> type:
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: External, types: object, args: tuple = (), kwargs: dict | None = None
        ) -> object:
            result = function(*args, **(kwargs or {}))
            note((args, kwargs), result)
            return result

    return Noting
