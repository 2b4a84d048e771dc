"""New arrays, be they copies, casts, constants or random draws."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._aten.ops.dtypes import (
    DType,
    Ints,
    Operand,
    Scalar,
    as_floats,
    as_named,
    cast,
    dtype_named,
    result_type,
)
from jaxgrad._aten.ops.table import operation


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


@operation("listed")
def listed(input: jax.Array, numbers: tuple[float, ...], widens: bool) -> jax.Array:
    """A range, as the `numbers` that PyTorch made of it. Their last bits depend on its kernel.

    One that `widens` was asked for in the model's own dtype, so in 64 bits it has other numbers.
    """
    if widens and input.dtype == np.float64:
        return input
    return jnp.asarray(np.array(numbers, input.dtype).reshape(input.shape))


# Dropout and random arrays. They have PyTorch's distributions, but not its numbers.

_Sampler = Callable[..., jax.Array]
_SELU_FLOOR = -1.7580993408473766
"""SELU's limit far below 0, which alpha dropout puts in place of what it drops."""


def _scaled(x: jax.Array, is_kept: jax.Array, p: float) -> jax.Array:
    return jnp.where(is_kept, x / (1 - p), 0)


def _moments_kept(x: jax.Array, is_kept: jax.Array, p: float) -> jax.Array:
    # This gain and shift keep a mean of 0 and a variance of 1.
    gain = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    return gain * (jnp.where(is_kept, x, _SELU_FLOOR) - p * _SELU_FLOOR)


def _dropout(finish: _Sampler, *, by_channel: bool) -> _Sampler:
    def apply(
        input: jax.Array, p: float, train: bool = True, *, dropout_rng: jax.Array | None
    ) -> jax.Array:
        if not 0 <= p <= 1:
            raise ValueError(f"{p} is not a probability.")
        if dropout_rng is None or not train or p == 0:
            return input
        if p == 1:
            # Scaling would divide by zero.
            return jnp.zeros_like(input)
        shape = input.shape[:2] + (1,) * (input.ndim - 2) if by_channel else input.shape
        return finish(input, jax.random.bernoulli(dropout_rng, 1.0 - p, shape), p)

    return apply


dropout = operation("dropout")(_dropout(_scaled, by_channel=False))
operation("feature_dropout")(_dropout(_scaled, by_channel=True))
operation("alpha_dropout")(_dropout(_moments_kept, by_channel=False))
operation("feature_alpha_dropout")(_dropout(_moments_kept, by_channel=True))


@operation("native_dropout")
def native_dropout(
    input: jax.Array, p: float, train: bool | None, *, dropout_rng: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    gains = dropout(jnp.ones_like(input), p, train is not False, dropout_rng=dropout_rng)
    return input * gains, gains != 0


def _enter_sampler(name: str, sample: _Sampler) -> None:
    @operation(name)
    def of_size(
        size: Ints, dtype: DType | None = None, generator: None = None, *, rng: jax.Array
    ) -> jax.Array:
        return sample(rng, size, dtype_named(dtype or "float32"))

    @operation(f"{name}_like")
    def like(
        input: jax.Array, dtype: DType | None = None, generator: None = None, *, rng: jax.Array
    ) -> jax.Array:
        return sample(rng, input.shape, as_named(input, dtype).dtype)


_enter_sampler("rand", jax.random.uniform)
_enter_sampler("randn", jax.random.normal)


@operation("bernoulli")
def bernoulli(
    input: jax.Array, p: Operand | None = None, generator: None = None, *, rng: jax.Array
) -> jax.Array:
    (chance,) = as_floats(input if p is None else p)
    return jax.random.bernoulli(rng, jnp.broadcast_to(chance, input.shape)).astype(input.dtype)


@operation("normal", "normal_functional")
def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Ints = (),
    input: jax.Array | None = None,
    dtype: DType | None = None,
    generator: None = None,
    *,
    rng: jax.Array,
) -> jax.Array:
    """As in PyTorch, no gradient reaches `mean` or `std`."""
    like = jnp.zeros(size) if input is None else input
    mean, std, like = jnp.broadcast_arrays(*as_floats(mean, std, like))
    draws = mean + std * jax.random.normal(rng, like.shape, like.dtype)
    return jax.lax.stop_gradient(as_named(draws, dtype))


@operation("randint")
def randint(
    high: int,
    size: Ints,
    low: int = 0,
    dtype: DType | None = None,
    generator: None = None,
    *,
    rng: jax.Array,
) -> jax.Array:
    return as_named(jax.random.randint(rng, size, low, high), dtype)


@operation("randint_like")
def randint_like(
    input: jax.Array,
    high: int,
    low: int = 0,
    dtype: DType | None = None,
    generator: None = None,
    *,
    rng: jax.Array,
) -> jax.Array:
    return randint(high, input.shape, low, rng=rng).astype(as_named(input, dtype).dtype)


@operation("randperm")
def randperm(
    n: int, dtype: DType | None = None, generator: None = None, *, rng: jax.Array
) -> jax.Array:
    return as_named(jax.random.permutation(rng, n), dtype)


@operation("uniform")
def uniform(
    input: jax.Array, from_: float = 0, to: float = 1, generator: None = None, *, rng: jax.Array
) -> jax.Array:
    return jax.random.uniform(rng, input.shape, input.dtype, from_, to)


@operation("exponential")
def exponential(
    input: jax.Array, lambd: float = 1, generator: None = None, *, rng: jax.Array
) -> jax.Array:
    draws = jax.random.exponential(rng, input.shape, input.dtype) / lambd
    return jnp.maximum(draws, jnp.finfo(input.dtype).tiny)  # Gumbel noise takes its logarithm.
