"""Sums, extremes, moments, norms, softmaxes and losses along axes."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._aten.ops.dtypes import DType, Ints, as_floats, as_named, is_float
from jaxgrad._aten.ops.pointwise import absolute
from jaxgrad._aten.ops.table import Value, operation
from jaxgrad._aten.ops.views import axis_of
from jaxgrad._models.layers import centred

_Dims: TypeAlias = int | Ints | None
_Reduce = Callable[..., jax.Array]

LEAST_VARIANCE = 1e-12
"""PyTorch's bound on p (1 - p), in the slope of its loss of probabilities."""


def _axes(x: jax.Array, dim: _Dims) -> int | Ints | None:
    # To PyTorch an empty list means all axes, and a scalar has an axis 0.
    return None if dim == () or x.ndim == 0 else dim


def _as_summed(x: jax.Array, dtype: DType | None) -> jax.Array:
    # PyTorch sums booleans and narrow integers in int64.
    return as_named(x, dtype or (None if is_float(x.dtype) else "int64"))


def _plain(reduce: _Reduce) -> _Reduce:
    def apply(input: jax.Array, dim: _Dims = None, keepdim: bool = False) -> jax.Array:
        return reduce(input, _axes(input, dim), keepdims=keepdim)

    return apply


def _accumulating(reduce: _Reduce) -> _Reduce:
    def apply(
        input: jax.Array, dim: _Dims = None, keepdim: bool = False, dtype: DType | None = None
    ) -> jax.Array:
        x = _as_summed(input, dtype)
        return reduce(x, _axes(x, dim), dtype=x.dtype, keepdims=keepdim)

    return apply


def _running(scan: _Reduce) -> _Reduce:
    def apply(input: jax.Array, dim: int, dtype: DType | None = None) -> jax.Array:
        return scan(_as_summed(input, dtype), axis_of(dim, input.ndim))

    return apply


def _mean(x: jax.Array, axes: _Dims, dtype: jnp.dtype, keepdims: bool) -> jax.Array:
    """The one that `std` takes, or a flat row's z-score would be its rounding divided by `eps`."""
    mean = centred(x, axes)[1].astype(dtype)
    return mean if keepdims else mean.squeeze(axes)


def _cumulative_logsumexp(x: jax.Array, axis: int) -> jax.Array:
    # What is masked gets no gradient. Two masked neighbours would give each other NaN.
    return lax.cumlogsumexp(jnp.where(x == -jnp.inf, -jnp.inf, x), axis)


for _name in ("amax", "amin", "argmax", "argmin", "any", "all"):
    operation(_name)(_plain(getattr(jnp, _name)))
for _name in ("sum", "prod"):
    operation(_name)(_accumulating(getattr(jnp, _name)))
operation("mean")(_accumulating(_mean))
operation("logsumexp")(_plain(jax.nn.logsumexp))
operation("cumsum")(_running(lax.cumsum))
operation("cumprod")(_running(lax.cumprod))
operation("logcumsumexp")(_running(_cumulative_logsumexp))


def _root(x: jax.Array, degree: float = 2) -> jax.Array:
    """At 0 its slope is 0, and not infinite."""
    # Masking the result alone would leave 0 times infinity in the gradient.
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def _spread(finish: _Reduce, *, with_mean: bool) -> Callable[..., Value]:
    def apply(
        input: jax.Array,
        dim: _Dims = None,
        correction: float | None = None,
        keepdim: bool = False,
        unbiased: bool = True,
    ) -> Value:
        axes = _axes(input, dim)
        deviations, mean = centred(input, axes)
        squares = (deviations * deviations.conj()).real.sum(axes, keepdims=keepdim)
        count = input.size // max(squares.size, 1)
        if correction is None:  # Older overloads have a flag in its place.
            correction = 1 if unbiased else 0
        spread = finish(squares / max(count - correction, 0)).astype(input.real.dtype)
        return (spread, mean.reshape(spread.shape).astype(input.dtype)) if with_mean else spread

    return apply


_FROM_VARIANCE: dict[str, _Reduce] = {"var": jnp.positive, "std": _root}
for _name, _finish in _FROM_VARIANCE.items():
    operation(_name)(_spread(_finish, with_mean=False))
    operation(f"{_name}_mean")(_spread(_finish, with_mean=True))


@operation("linalg_vector_norm")
def vector_norm(
    input: jax.Array,
    ord: float = 2,
    dim: _Dims = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> jax.Array:
    x, axes = as_named(input, dtype), _axes(input, dim)
    if ord == 0:
        return (x != 0).sum(axes, x.dtype, keepdims=keepdim)
    if abs(ord) == jnp.inf:
        return (jnp.max if ord > 0 else jnp.min)(absolute(x), axes, keepdims=keepdim)
    if ord == 2:
        return _root(jnp.square(x).sum(axes, keepdims=keepdim))
    # Zeros are kept out of the power, whose slope there is infinite for an order below 1.
    powers = jnp.where(x == 0, 0 if ord > 0 else jnp.inf, jnp.abs(jnp.where(x == 0, 1, x)) ** ord)
    return _root(powers.sum(axes, keepdims=keepdim), ord)


@operation("cdist", "_cdist_forward")
def cdist(x1: jax.Array, x2: jax.Array, p: float = 2, compute_mode: int | None = None) -> jax.Array:
    x1, x2 = as_floats(x1, x2)
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@operation("_pdist_forward")
def pdist(input: jax.Array, p: float = 2) -> jax.Array:
    count = len(input) * (len(input) - 1) // 2
    # The pairs above the diagonal, row by row, which is PyTorch's order.
    first, second = jnp.nonzero(~jnp.tri(len(input), dtype=bool), size=count)
    return vector_norm(input[first] - input[second], p, -1)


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


@operation("binary_cross_entropy")
def binary_cross_entropy(
    input: jax.Array,
    target: jax.Array,
    weight: jax.Array | None = None,
    reduction: Literal[0, 1, 2] = 1,
) -> jax.Array:
    """PyTorch's decomposition has the same values, but not the same gradient near 0 and 1."""
    losses = binary_losses(*as_floats(input, target))
    if weight is not None:
        losses *= jnp.broadcast_to(weight, losses.shape)
    return (jnp.positive, jnp.mean, jnp.sum)[reduction](losses)


def _bounded_logs(p: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.maximum(jnp.log(p), -100), jnp.maximum(jnp.log1p(-p), -100)


@jax.custom_jvp
def binary_losses(p: jax.Array, target: jax.Array) -> jax.Array:
    """PyTorch keeps the loss and its slope finite at 0 and 1, each by a bound of its own."""
    of_one, of_zero = _bounded_logs(p)
    return -target * of_one - (1 - target) * of_zero


@binary_losses.defjvp
def _binary_losses_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    p, target = primals
    of_one, of_zero = _bounded_logs(p)
    slope = (p - target) / jnp.maximum(p * (1 - p), LEAST_VARIANCE)
    return binary_losses(p, target), tangents[0] * slope + tangents[1] * (of_zero - of_one)
