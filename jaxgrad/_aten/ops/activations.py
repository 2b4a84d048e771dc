"""Activations. Each comparison is strict or not so as to give PyTorch's slope at the kink."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxgrad._aten.ops.dtypes import DType, as_named, cast
from jaxgrad._aten.ops.pointwise import times
from jaxgrad._aten.ops.table import operation
from jaxgrad._models import layers


@operation("relu")
def relu(input: jax.Array) -> jax.Array:
    return jax.nn.relu(input)


@operation("leaky_relu")
def leaky_relu(input: jax.Array, negative_slope: float = 0.01) -> jax.Array:
    return layers.leaky_relu(input, negative_slope)


@operation("rrelu")
def rrelu(
    input: jax.Array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: Literal[False] = False,
    generator: None = None,
) -> jax.Array:
    return leaky_relu(input, (lower + upper) / 2)


@operation("_prelu_kernel")
def prelu(input: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.where(input > 0, input, jnp.broadcast_to(weight, input.shape) * input)


@operation("hardtanh")
def hardtanh(input: jax.Array, min_val: float = -1, max_val: float = 1) -> jax.Array:
    low, high = cast(min_val, input.dtype), cast(max_val, input.dtype)
    return jnp.where(input <= low, low, jnp.where(input >= high, high, input))


@operation("hardsigmoid")
def hardsigmoid(input: jax.Array) -> jax.Array:
    return (hardtanh(input, -3, 3) + 3) / 6


@operation("hardswish")
def hardswish(input: jax.Array) -> jax.Array:
    return input * hardsigmoid(input)


@operation("threshold")
def threshold(input: jax.Array, threshold: float, value: float) -> jax.Array:
    return jnp.where(input <= threshold, cast(value, input.dtype), input)


@operation("elu")
def elu(input: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> jax.Array:
    below = jnp.expm1(times(input_scale, jnp.where(input > 0, 0, input)))  # It must not overflow.
    return times(scale, jnp.where(input > 0, input, times(alpha, below)))


@operation("celu")
def celu(input: jax.Array, alpha: float = 1) -> jax.Array:
    return elu(input, alpha, input_scale=1 / alpha)


@operation("gelu")
def gelu(input: jax.Array, approximate: Literal["none", "tanh"] = "none") -> jax.Array:
    return layers.gelu(input, approximate)


@operation("silu")
def silu(input: jax.Array) -> jax.Array:
    return jax.nn.silu(input)


@operation("mish")
def mish(input: jax.Array) -> jax.Array:
    return jax.nn.mish(input)


@operation("softplus")
def softplus(input: jax.Array, beta: float = 1, threshold: float = 20) -> jax.Array:
    return layers.softplus(input, beta, threshold)


@operation("log_sigmoid")
def log_sigmoid(input: jax.Array) -> jax.Array:
    return jax.nn.log_sigmoid(input)


@operation("softmax", "_softmax")
def softmax(
    input: jax.Array, dim: int, dtype: DType | None = None, half_to_float: Literal[False] = False
) -> jax.Array:
    return jax.nn.softmax(as_named(input, dtype), dim)


@operation("log_softmax", "_log_softmax")
def log_softmax(
    input: jax.Array, dim: int, dtype: DType | None = None, half_to_float: Literal[False] = False
) -> jax.Array:
    return jax.nn.log_softmax(as_named(input, dtype), dim)


@operation("_safe_softmax")
def safe_softmax(input: jax.Array, dim: int, dtype: DType | None = None) -> jax.Array:
    """Where everything is masked it gives zeros, and not NaN."""
    is_masked = jnp.all(input == -jnp.inf, dim, keepdims=True)
    return jnp.where(is_masked, 0, softmax(jnp.where(is_masked, 0, input), dim, dtype))
