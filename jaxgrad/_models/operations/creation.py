"""New arrays, copies and casts."""

import math

import jax
import jax.numpy as jnp

from jaxgrad._models.operations.dtypes import (
    DType,
    Ints,
    Scalar,
    as_named,
    cast,
    dtype_named,
    result_type,
)
from jaxgrad._models.operations.table import operation


@operation("alias", "clone", "lift_fresh_copy")
def identity(input: jax.Array) -> jax.Array:
    return input


@operation("detach")
def detach(input: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(input)


@operation("_to_copy")
def to_copy(input: jax.Array, dtype: DType | None = None) -> jax.Array:
    return as_named(input, dtype)


@operation("copy")
def copy(input: jax.Array, src: jax.Array | Scalar) -> jax.Array:
    return jnp.broadcast_to(cast(src, input.dtype), input.shape)


@operation("fill")
def fill(input: jax.Array, value: jax.Array | Scalar) -> jax.Array:
    return copy(input, value)


@operation("full")
def full(size: Ints, fill_value: Scalar, dtype: DType | None = None) -> jax.Array:
    kind = result_type(fill_value) if dtype is None else dtype_named(dtype)
    return jnp.broadcast_to(cast(fill_value, kind), size)


@operation("full_like")
def full_like(input: jax.Array, fill_value: Scalar, dtype: DType | None = None) -> jax.Array:
    return copy(as_named(input, dtype), fill_value)


@operation("empty", "empty_strided")
def empty(size: Ints, stride: Ints = (), dtype: DType | None = None) -> jax.Array:
    return full(size, 0.0, dtype)


@operation("scalar_tensor")
def scalar_tensor(s: Scalar, dtype: DType | None = None) -> jax.Array:
    return full((), s, dtype or "float32")


@operation("arange")
def arange(end: float, start: float = 0, step: float = 1, dtype: DType | None = None) -> jax.Array:
    count, kind = max(math.ceil((end - start) / step), 0), result_type(start, end, step)
    return as_named(cast(start, kind) + cast(step, kind) * jax.lax.iota(kind, count), dtype)
