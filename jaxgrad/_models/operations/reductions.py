"""Sums, extremes, moments and orderings along axes."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._models.operations.dtypes import DType, Ints, as_floats, as_named, is_float, promoted
from jaxgrad._models.operations.pointwise import absolute
from jaxgrad._models.operations.table import Value, operation
from jaxgrad._models.operations.views import axis_of, slice_

_Dims: TypeAlias = int | Ints | None
_Reduce = Callable[..., jax.Array]
_Chosen = tuple[jax.Array, jax.Array]
"""Values, and their indices along the axis."""


def _axes(x: jax.Array, dim: _Dims) -> int | Ints | None:
    return None if dim == () or x.ndim == 0 else dim


def _widened(x: jax.Array, dtype: DType | None) -> jax.Array:
    return as_named(x, dtype or (None if is_float(x.dtype) else "int64"))


def _plain(reduce: _Reduce) -> _Reduce:
    def apply(input: jax.Array, dim: _Dims = None, keepdim: bool = False) -> jax.Array:
        return reduce(input, _axes(input, dim), keepdims=keepdim)

    return apply


def _accumulating(reduce: _Reduce) -> _Reduce:
    def apply(
        input: jax.Array, dim: _Dims = None, keepdim: bool = False, dtype: DType | None = None
    ) -> jax.Array:
        x = _widened(input, dtype)
        return reduce(x, _axes(x, dim), dtype=x.dtype, keepdims=keepdim)

    return apply


def _running(scan: _Reduce) -> _Reduce:
    def apply(input: jax.Array, dim: int, dtype: DType | None = None) -> jax.Array:
        return scan(_widened(input, dtype), axis_of(dim, input.ndim))

    return apply


def _taken(x: jax.Array, indices: jax.Array, dim: int, keepdim: bool = True) -> _Chosen:
    """Taking the values by index sends the gradient of a tie to one element."""
    values = jnp.take_along_axis(x, indices, dim)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _extreme(reduce: _Reduce, find: _Reduce, of_two: _Reduce) -> Callable[..., Value]:
    def apply(
        input: jax.Array,
        dim: int | None = None,
        keepdim: bool = False,
        other: jax.Array | None = None,
    ) -> Value:
        if other is not None:
            return of_two(*promoted(input, other))
        if dim is None:
            return reduce(input)
        return _taken(input, find(input, dim, keepdims=True), dim, keepdim)

    return apply


for _name in ("amax", "amin", "argmax", "argmin", "any", "all"):
    operation(_name)(_plain(getattr(jnp, _name)))
for _name in ("sum", "prod", "mean"):
    operation(_name)(_accumulating(getattr(jnp, _name)))
operation("logsumexp")(_plain(jax.nn.logsumexp))
operation("cumsum")(_running(lax.cumsum))
operation("cumprod")(_running(lax.cumprod))
operation("logcumsumexp")(_running(lax.cumlogsumexp))
operation("max")(_extreme(jnp.max, jnp.argmax, jnp.maximum))
operation("min")(_extreme(jnp.min, jnp.argmin, jnp.minimum))


def _root(x: jax.Array, degree: float = 2) -> jax.Array:
    """At 0 its slope is 0, and not infinite."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def _spread(finish: Callable[[jax.Array], jax.Array]) -> _Reduce:
    def apply(
        input: jax.Array,
        dim: _Dims = None,
        correction: float | None = None,
        keepdim: bool = False,
        unbiased: bool = True,
    ) -> jax.Array:
        axes = _axes(input, dim)
        squares = jnp.square(input - input.mean(axes, keepdims=True)).sum(axes, keepdims=keepdim)
        count = input.size // max(squares.size, 1)
        return finish(squares / max(count - (unbiased if correction is None else correction), 0))

    return apply


operation("var")(_spread(lambda variance: variance))
operation("std")(_spread(_root))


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
    powers = jnp.where(x == 0, 0 if ord > 0 else jnp.inf, jnp.abs(jnp.where(x == 0, 1, x)) ** ord)
    return _root(powers.sum(axes, keepdims=keepdim), ord)


@operation("cdist", "_cdist_forward")
def cdist(x1: jax.Array, x2: jax.Array, p: float = 2, compute_mode: int | None = None) -> jax.Array:
    x1, x2 = as_floats(x1, x2)
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@operation("sort")
def sort(
    input: jax.Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> _Chosen:
    order = jnp.argsort(lax.stop_gradient(input), dim, stable=True, descending=descending)
    return _taken(input, order, dim)


@operation("topk")
def topk(
    input: jax.Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> _Chosen:
    if not 0 <= k <= input.shape[dim]:
        raise ValueError(f"There are not {k} elements among {input.shape[dim]}.")
    return _taken(input, slice_(sort(input, dim, largest)[1], dim, 0, k), dim)
