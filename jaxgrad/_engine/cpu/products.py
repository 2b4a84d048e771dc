"""Matrix products in the form that XLA has quick code for: with a left side that is not transposed.

That serves batches of small products, as in attention and in each row's own gradient, and the
gradient of a dense layer's weights, which sums over the rows of a batch.
"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxgrad._engine.dataflow import dtype_of, shape_of

_FEWEST_TERMS = 128
_NARROW = range(8, 129)
"""A sum over rows gains only if it has that many terms, and its narrower side is this wide."""
_IS_SLOW_OVER_ROWS = jax.__version_info__ < (0, 11)
"""JAX 0.12 has quick code of its own for such a sum."""


def product_rule(eqn: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    if dtype_of(eqn.invars[0]) != np.float32 or eqn.params.get("out_sharding") is not None:
        return None
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    shape = shape_of(eqn.invars[0])
    batches, terms = (math.prod(shape[axis] for axis in axes) for axes in (batch, summed))
    sides = [math.prod(shape_of(each)) // (batches * terms) for each in eqn.invars]
    if batches > 1:
        return _upright if terms > 1 and sides[0] > 1 else None
    is_over_rows = all(0 in axes for axes in eqn.params["dimension_numbers"][0]) and not batch
    gains = _IS_SLOW_OVER_ROWS and terms >= _FEWEST_TERMS and min(sides) in _NARROW
    return _over_rows if is_over_rows and gains else None


def _upright(eqn: core.JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    summed, batch = eqn.params["dimension_numbers"]
    left = _merged(left, batch[0], _others(left, *batch[0], *summed[0]), summed[0])
    right = _merged(right, batch[1], summed[1], _others(right, *batch[1], *summed[1]))
    params = eqn.params | {"dimension_numbers": (((2,), (1,)), ((0,), (0,)))}
    product = eqn.primitive.bind(_as_it_is(left), right, **params)
    return product.reshape(shape_of(eqn.outvars[0]))


def _over_rows(eqn: core.JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    """A^T B, or (B^T A)^T if B is the smaller matrix to transpose."""
    summed, _ = eqn.params["dimension_numbers"]
    a, b = (_merged(x, k, _others(x, *k)) for x, k in zip((left, right), summed, strict=True))
    params = eqn.params | {"dimension_numbers": (((1,), (0,)), ((), ()))}
    if a.size < b.size:
        product = _as_it_is(eqn.primitive.bind(_as_it_is(a.T), b, **params))
    else:
        product = _as_it_is(eqn.primitive.bind(_as_it_is(b.T), a, **params)).T
    return product.reshape(shape_of(eqn.outvars[0]))


def _as_it_is(array: jax.Array) -> jax.Array:
    """Without a barrier, XLA would fold a transposition back into the product."""
    return lax.optimization_barrier(array)


def _others(array: jax.Array, *axes: int) -> list[int]:
    return [axis for axis in range(array.ndim) if axis not in axes]


def _merged(array: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """With one axis for each group of its axes."""
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return lax.transpose(array, [axis for group in groups for axis in group]).reshape(shape)
