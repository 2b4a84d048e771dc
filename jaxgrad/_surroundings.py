"""Keeps the caller's mesh, strictness and Flax defaults out of the public functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
from flax import nnx

P = ParamSpec("P")
R = TypeVar("R")


@contextlib.contextmanager
def plain_surroundings() -> Iterator[None]:
    """Plain variables, Flax's graph mode, and no mesh but the one that is passed as `mesh=`.

    A mesh of one device stays, since a model may name its axes and it cannot clash with another.
    """
    with contextlib.ExitStack() as stack:
        if jax.sharding.get_abstract_mesh().size > 1:
            stack.enter_context(jax.set_mesh(None))
        stack.enter_context(nnx.var_defaults(ref=False, hijax=False))
        stack.enter_context(nnx.set_graph_mode(True))
        # These only forbid, and the library's own code relies on both kinds of promotion.
        stack.enter_context(jax.numpy_rank_promotion("allow"))
        stack.enter_context(jax.numpy_dtype_promotion("standard"))
        yield


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Runs a public function in `plain_surroundings`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in ("wrt", "frozen_stats"):  # `layer.parameters()` can be read only once.
            if isinstance(value := kwargs.get(name), Iterator):
                kwargs[name] = list(value)
        with plain_surroundings():
            return function(*args, **kwargs)

    return call
