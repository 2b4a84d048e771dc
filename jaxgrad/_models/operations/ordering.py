"""Operations that choose elements by their order, and give their indices too."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._models.operations.dtypes import Operand, default_int, promoted
from jaxgrad._models.operations.table import Value, operation
from jaxgrad._models.operations.views import axis_of, slice_

_Pick = Callable[..., jax.Array]
_Chosen = tuple[jax.Array, jax.Array]
"""Values, and their indices along the axis."""


def _taken(x: jax.Array, indices: jax.Array, dim: int, keepdim: bool = True) -> _Chosen:
    """Taking the values by index sends the gradient of a tie to one element."""
    values = jnp.take_along_axis(x, indices, dim)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _extreme(reduce: _Pick, find: _Pick, of_two: _Pick) -> Callable[..., Value]:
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


def _running(scan: _Pick) -> Callable[..., _Chosen]:
    def apply(input: jax.Array, dim: int) -> _Chosen:
        axis = axis_of(dim, input.ndim)
        is_record = (input == scan(lax.stop_gradient(input), axis)) | jnp.isnan(input)
        places = lax.broadcasted_iota(int, input.shape, axis)
        return _taken(input, lax.cummax(jnp.where(is_record, places, 0), axis), axis)

    return apply


operation("max")(_extreme(jnp.max, jnp.argmax, jnp.maximum))
operation("min")(_extreme(jnp.min, jnp.argmin, jnp.minimum))
operation("cummax")(_running(lax.cummax))
operation("cummin")(_running(lax.cummin))


def _order(x: jax.Array, dim: int, descending: bool = False) -> jax.Array:
    return jnp.argsort(lax.stop_gradient(x), dim, stable=True, descending=descending)


@operation("sort")
def sort(
    input: jax.Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> _Chosen:
    return _taken(input, _order(input, dim, descending), dim)


@operation("topk")
def topk(
    input: jax.Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> _Chosen:
    if not 0 <= k <= input.shape[dim]:
        raise ValueError(f"There are not {k} elements among {input.shape[dim]}.")
    return _taken(input, slice_(_order(input, dim, largest), dim, 0, k), dim)


@operation("kthvalue")
def kthvalue(input: jax.Array, k: int, dim: int = -1, keepdim: bool = False) -> _Chosen:
    return _taken(input, slice_(_order(input, dim), dim, k - 1, k), dim, keepdim)


@operation("median")
def median(input: jax.Array, dim: int | None = None, keepdim: bool = False) -> Value:
    """The lower of two middle values, or NaN if there is one."""
    if dim is None:  # Its gradient is shared by all the elements that equal it.
        middle = _median(input.reshape(-1), 0, False)[0]
        return jnp.where((input == middle) | jnp.isnan(input), input, input.min() - 1).max()
    return _median(input, dim, keepdim)


def _median(x: jax.Array, dim: int, keepdim: bool) -> _Chosen:
    middle, is_nan = kthvalue(x, (x.shape[dim] + 1) // 2, dim, True)[1], jnp.isnan(x)
    first_nan = is_nan.argmax(dim, keepdims=True)
    return _taken(x, jnp.where(is_nan.any(dim, keepdims=True), first_nan, middle), dim, keepdim)


@operation("searchsorted")
def searchsorted(
    sorted_sequence: jax.Array,
    input: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: Literal["left", "right", None] = None,
    sorter: None = None,
) -> jax.Array:
    sequence, values = promoted(sorted_sequence, input)
    side = "right" if right else side or "left"
    search = lambda sequence, values: jnp.searchsorted(sequence, values, side, method="compare_all")
    if sorted_sequence.ndim == 1:
        sequence, values = sequence.reshape(-1), values.reshape(jnp.shape(input))
    for _ in range(sorted_sequence.ndim - 1):
        search = jax.vmap(search)
    return search(sequence, values).astype(default_int())


@operation("bucketize")
def bucketize(
    input: Operand, boundaries: jax.Array, out_int32: bool = False, right: bool = False
) -> jax.Array:
    return searchsorted(boundaries, input, right=right)
