"""Notes which tensors' values some code reads. torch is looked at only if it is imported."""

import contextlib
import functools
import sys
from collections.abc import Iterator

import jax
import numpy as np

from jaxgrad._base.types import External


@contextlib.contextmanager
def storages_read() -> Iterator[set[int | None]]:
    """Yields a set that gains the `storage_of` each tensor that this thread reads."""
    found: set[int | None] = set()
    torch = sys.modules.get("torch")
    with _mode(torch)(found) if hasattr(torch, "overrides") else contextlib.nullcontext():
        yield found
    found.discard(None)


def storage_of(tensor: External) -> int | None:
    """The same for a parameter, its `.data` and its entry in `state_dict`."""
    try:
        return tensor.untyped_storage().data_ptr() or None
    except RuntimeError:  # A sparse tensor has none.
        return None


@functools.cache
def _mode(torch: External) -> type:
    class Noting(torch.overrides.TorchFunctionMode):
        def __init__(self, found: set[int | None]) -> None:
            self.found = found

        def __torch_function__(
            self, function: External, types: object, args: tuple = (), kwargs: dict | None = None
        ) -> object:
            result = function(*args, **(kwargs or {}))
            # A shape, a count or a dtype says nothing of the values.
            if isinstance(result, torch.Tensor | np.ndarray | list | float):
                given = jax.tree.leaves((args, kwargs))
                self.found.update(storage_of(a) for a in given if isinstance(a, torch.Tensor))
            return result

    return Noting
