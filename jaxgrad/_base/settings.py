"""JAX's settings: those that a program depends on, and how they reach another thread."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import jax
from flax import nnx

from jaxgrad._base.types import PyTree

T = TypeVar("T")
R = TypeVar("R")

_STATES = {name: each for name, each in vars(jax).items() if type(each) is type(jax.enable_x64)}
"""Every setting that a `with` block changes for one thread alone."""
_IN_PROGRAMS = (
    "enable_x64",
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "threefry_partitionable",
    "softmax_custom_jvp",
    "allow_f16_reductions",
)


def settings() -> Hashable:
    """The JAX settings that a program depends on. They belong in every key."""
    return tuple(_STATES[name].value for name in _IN_PROGRAMS if name in _STATES)


def signature(tree: PyTree) -> Hashable:
    """What a program depends on in its arguments."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Multiplies in full float32, where a GPU would take TF32, unless the user chose otherwise."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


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


def with_settings(function: Callable[[T], R]) -> Callable[[T], R]:
    """Carries this thread's JAX settings and context to the thread that will call `function`."""
    values = [(state, state.value) for state in _STATES.values()]
    disabled, context = is_jit_disabled(), contextvars.copy_context()

    def call(item: T) -> R:
        with contextlib.ExitStack() as stack:
            for state, value in values:
                if state.value != value:
                    stack.enter_context(state(value))
            stack.enter_context(jax.disable_jit(disabled))
            stack.enter_context(plain_surroundings())
            # One context cannot be entered by two threads at once.
            return context.copy().run(function, item)

    return call
