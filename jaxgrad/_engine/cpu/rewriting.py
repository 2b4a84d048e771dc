"""Rewrites a traced program for the CPU, just before it is compiled.

Gradients and `vmap` have been taken by then, so one rule serves scoring and training alike. A
program without a slow primitive is left exactly as it is.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxgrad._engine.cpu.images import (
    OF_IMAGES,
    POOLINGS,
    Held,
    convolution_rule,
    follow,
    pooling_rule,
)
from jaxgrad._engine.jaxprs import AnyJaxpr, bind, dtype_of, interpret, jaxpr_of, shape_of

# Matrix products in the form that XLA has quick code for: with a left side that is not transposed.
#
# That serves batches of small products, as in attention and in each row's own gradient, and the
# gradient of a dense layer's weights, which sums over the rows of a batch.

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


# Rewrites a traced program for the CPU, just before it is compiled.

_CHOOSERS: dict[str, Callable[[core.JaxprEqn], Callable[..., jax.Array] | None]] = {
    "conv_general_dilated": convolution_rule,
    "dot_general": product_rule,
    **dict.fromkeys(POOLINGS, pooling_rule),
}
_ENTERED = ("scan", "while", "cond")
_INLINED = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


def is_slow(function: AnyJaxpr) -> bool:
    """Whether a rule applies anywhere in it."""
    return any(_rule_for(eqn) or _holds_slow(eqn) for eqn in jaxpr_of(function).eqns)


def run_rewritten(function: AnyJaxpr, *operands: jax.Array) -> list[jax.Array]:
    return [each.plain() for each in interpret(function, list(map(Held, operands)), _apply, Held)]


def _rule_for(eqn: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    """A function of the equation and its operands that gives the same result."""
    choose = _CHOOSERS.get(eqn.primitive.name)
    if choose is None:
        return None
    variables = (*eqn.invars, *eqn.outvars)
    if not all(jnp.issubdtype(dtype_of(v), jnp.floating) and all(shape_of(v)) for v in variables):
        return None
    return choose(eqn)


def _holds_slow(eqn: core.JaxprEqn) -> bool:
    is_known = eqn.primitive.name in _ENTERED + _INLINED
    return is_known and any(map(is_slow, core.jaxprs_in_params(eqn.params)))


def _apply(eqn: core.JaxprEqn, operands: list[Held]) -> list[Held]:
    name = eqn.primitive.name
    if name in _INLINED and (_holds_slow(eqn) or any(each.axis != -1 for each in operands)):
        if name == "remat2":  # Or XLA would keep what is meant to be computed again.
            operands = [Held(jax.lax.optimization_barrier(a), axis) for a, axis in operands]
        (inner,) = (value for value in eqn.params.values() if isinstance(value, AnyJaxpr))
        return interpret(inner, operands, _apply, Held)
    if held := follow(eqn, operands, _run):
        return [held]
    results = _run(eqn, [each.plain() for each in operands])
    if _rule_for(eqn) in OF_IMAGES:
        channels = eqn.params["dimension_numbers"].out_spec[1]
        return [Held.moving(results[0], channels - results[0].ndim)]
    return list(map(Held, results))


def _run(eqn: core.JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    if rule := _rule_for(eqn):
        return [rule(eqn, *map(jnp.asarray, operands))]
    if _holds_slow(eqn):
        eqn = eqn.replace(params={name: _rewritten(value) for name, value in eqn.params.items()})
    return bind(eqn, operands)


def _rewritten(param: object) -> object:
    """A parameter of a loop or a branch. Those that are functions are traced again."""
    if type(param) is tuple:
        return tuple(map(_rewritten, param))
    if not isinstance(param, core.ClosedJaxpr) or not is_slow(param):
        return param
    return jax.make_jaxpr(lambda *operands: run_rewritten(param, *operands))(*param.in_avals)
