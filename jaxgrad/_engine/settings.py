"""JAX's settings: those that a program depends on, and how they reach another thread."""

import contextlib
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax

T = TypeVar("T")
R = TypeVar("R")


def settings() -> Hashable:
    """The JAX settings that a program depends on. They belong in every key."""
    return (
        jax.enable_x64.value,
        jax.default_matmul_precision.value,
        jax.default_device.value,
        jax.threefry_partitionable.value,
    )


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Multiplies in full float32, where a GPU would take TF32, unless the user chose otherwise."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def with_settings(function: Callable[[T], R]) -> Callable[[T], R]:
    """Carries this thread's JAX settings to the thread that will call `function`."""
    x64, device = jax.enable_x64.value, jax.default_device.value
    precision = jax.default_matmul_precision.value

    def call(item: T) -> R:
        with jax.enable_x64(x64), jax.default_device(device):
            with jax.default_matmul_precision(precision):
                return function(item)

    return call
