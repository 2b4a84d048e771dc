"""Normalisation layers. They only read their running statistics, which `run` moves."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._aten.ops.dtypes import Ints
from jaxgrad._aten.ops.table import operation
from jaxgrad._models import layers

_Optional = jax.Array | None
_WithMoments = tuple[jax.Array, jax.Array, jax.Array]
"""The output, the mean, and one over the deviation."""


def _affine(x: jax.Array, weight: _Optional, bias: _Optional, axes: Ints) -> jax.Array:
    if weight is not None:
        x = x * lax.broadcast_in_dim(weight, x.shape, axes)
    return x if bias is None else x + lax.broadcast_in_dim(bias, x.shape, axes)


def _trailing(x: jax.Array, shape: Ints) -> Ints:
    if x.shape[x.ndim - len(shape) :] != shape:
        raise ValueError(f"It takes arrays that end in {shape}, not {x.shape}.")
    return tuple(range(x.ndim - len(shape), x.ndim))


@operation("native_layer_norm")
def native_layer_norm(
    input: jax.Array, normalized_shape: Ints, weight: _Optional, bias: _Optional, eps: float
) -> _WithMoments:
    axes = _trailing(input, normalized_shape)
    y, mean, inverse = layers.normalized(input, axes, eps)
    return _affine(y, weight, bias, axes), mean, inverse


@operation("layer_norm")
def layer_norm(
    input: jax.Array,
    normalized_shape: Ints,
    weight: _Optional = None,
    bias: _Optional = None,
    eps: float = 1e-5,
) -> jax.Array:
    return native_layer_norm(input, normalized_shape, weight, bias, eps)[0]


@operation("rms_norm")
def rms_norm(
    input: jax.Array, normalized_shape: Ints, weight: _Optional = None, eps: float | None = None
) -> jax.Array:
    axes, x = _trailing(input, normalized_shape), layers.widened(input)
    eps = float(jnp.finfo(x.dtype).eps) if eps is None else eps
    y = x * layers.inverse_root(jnp.square(x).mean(axes, keepdims=True) + eps)
    return _affine(y.astype(input.dtype), weight, None, axes)


@operation("native_group_norm")
def native_group_norm(
    input: jax.Array,
    weight: _Optional,
    bias: _Optional,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> _WithMoments:
    y, mean, inverse = layers.normalized(input.reshape(N, group, C * HxW // group), (2,), eps)
    return _affine(y.reshape(input.shape), weight, bias, (1,)), mean[..., 0], inverse[..., 0]


@operation("group_norm")
def group_norm(
    input: jax.Array,
    num_groups: int,
    weight: _Optional = None,
    bias: _Optional = None,
    eps: float = 1e-5,
) -> jax.Array:
    rows, channels, *rest = input.shape
    places = math.prod(rest)
    y, _, _ = native_group_norm(input, weight, bias, rows, channels, places, num_groups, eps)
    return y


@operation("batch_norm")
def batch_norm(
    input: jax.Array,
    weight: _Optional,
    bias: _Optional,
    running_mean: _Optional,
    running_var: _Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> jax.Array:
    if training:
        # Every place of every row is one sample of the channels.
        x = jnp.moveaxis(layers.widened(input), 1, -1)
        scale, shift = 1.0 if weight is None else weight, 0.0 if bias is None else bias
        y = layers.batch_norm(eps, _as_rows(x), scale, shift).reshape(x.shape)
        return jnp.moveaxis(y, -1, 1).astype(input.dtype)
    if running_mean is None or running_var is None:
        raise ValueError("In evaluation mode it needs running statistics.")
    mean, variance = lax.stop_gradient((running_mean, running_var))
    y = _affine(_affine(input, None, -mean, (1,)), lax.rsqrt(variance + eps), None, (1,))
    return _affine(y, weight, bias, (1,)).astype(input.dtype)


def _as_rows(channels_last: jax.Array) -> jax.Array:
    rows = channels_last.reshape(-1, channels_last.shape[-1])
    if len(rows) == 1:
        raise ValueError("Statistics of the batch need more than one row.")
    return rows


@operation("instance_norm")
def instance_norm(
    input: jax.Array,
    weight: _Optional,
    bias: _Optional,
    running_mean: _Optional,
    running_var: _Optional,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> jax.Array:
    if not use_input_stats:
        return batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)
    return _affine(
        layers.normalized(input, tuple(range(2, input.ndim)), eps)[0], weight, bias, (1,)
    )


def _batch_statistics(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # PyTorch normalises by the biased variance, but keeps the unbiased one.
    return layers.unbiased_moments(_as_rows(jnp.moveaxis(layers.widened(x), 1, -1)))


def _instance_statistics(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = layers.widened(x).reshape(*x.shape[:2], -1)
    return x.mean((0, 2)), x.var(2, ddof=1).mean(0)


class _Tracking(NamedTuple):
    """How a norm keeps running statistics."""

    flag: str
    """The argument that is true when it measures its input."""
    measure: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    """The mean and the unbiased variance of each channel."""


TRACKING = {
    "batch_norm": _Tracking("training", _batch_statistics),
    "instance_norm": _Tracking("use_input_stats", _instance_statistics),
}
