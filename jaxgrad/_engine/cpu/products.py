"""Batches of small matrix products, as in attention and in each row's own gradient."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxgrad._engine.dataflow import dtype_of, shape_of


def rule_for(eqn: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    shape = shape_of(eqn.invars[0])
    batches, terms = (math.prod(shape[axis] for axis in axes) for axes in (batch, summed))
    is_matrix = 1 not in (batches, terms) and math.prod(shape) > batches * terms
    is_plain = dtype_of(eqn.invars[0]) == np.float32 and eqn.params.get("out_sharding") is None
    return _upright if is_matrix and is_plain else None


def _upright(eqn: core.JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    """XLA has quick code only for a stack of matrices whose left side is not transposed.

    It would fold a transposition back into the product, so a barrier stands between them.
    """
    summed, batch = eqn.params["dimension_numbers"]
    left = _merged(left, batch[0], _others(left, *batch[0], *summed[0]), summed[0])
    right = _merged(right, batch[1], summed[1], _others(right, *batch[1], *summed[1]))
    params = eqn.params | {"dimension_numbers": (((2,), (1,)), ((0,), (0,)))}
    product = eqn.primitive.bind(lax.optimization_barrier(left), right, **params)
    return product.reshape(shape_of(eqn.outvars[0]))


def _others(array: jax.Array, *axes: int) -> list[int]:
    return [axis for axis in range(array.ndim) if axis not in axes]


def _merged(array: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """With one axis for each group of its axes."""
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return lax.transpose(array, [axis for group in groups for axis in group]).reshape(shape)
