"""Keeps the caller's mesh and Flax defaults from changing what a public function does."""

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
        yield


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Runs a public function in `plain_surroundings`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with plain_surroundings():
            return function(*args, **kwargs)

    return call
