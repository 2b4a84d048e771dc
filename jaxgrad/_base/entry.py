"""What every public function does first and last."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from jaxgrad._base import checks, waiting
from jaxgrad._base.settings import plain_surroundings

P = ParamSpec("P")
R = TypeVar("R")


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Checks the options that many functions share, and runs one in `plain_surroundings`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in ("wrt", "frozen_stats"):  # `layer.parameters()` can be read only once.
            if isinstance(value := kwargs.get(name), Iterator):
                kwargs[name] = list(value)
        if kwargs.get("chunk_size") is not None:
            checks.integer("chunk_size", kwargs["chunk_size"])
        progress: Any = kwargs.get("progress")
        if progress not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, but got {progress!r}.")
        with plain_surroundings(), waiting.public_call(progress):
            return function(*args, **kwargs)

    return call
