"""JAX's settings: those that a program depends on, and how they reach another thread."""

import contextlib
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax

from jaxgrad._surroundings import plain_surroundings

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


def is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Multiplies in full float32, where a GPU would take TF32, unless the user chose otherwise."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def with_settings(function: Callable[[T], R]) -> Callable[[T], R]:
    """Carries this thread's JAX settings to the thread that will call `function`."""
    values = [(state, state.value) for state in _STATES.values()]
    disabled = is_jit_disabled()

    def call(item: T) -> R:
        with contextlib.ExitStack() as stack:
            for state, value in values:
                if state.value != value:
                    stack.enter_context(state(value))
            stack.enter_context(jax.disable_jit(disabled))
            stack.enter_context(plain_surroundings())
            return function(item)

    return call
