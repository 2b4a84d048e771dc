"""Rewrites a traced program for the CPU, just before it is compiled.

Gradients and `vmap` have been taken by then, so one rule serves scoring and training alike. A
program without a slow primitive is left exactly as it is.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxgrad._engine.cpu import convolutions, pooling, products
from jaxgrad._engine.cpu.layouts import Held, follow
from jaxgrad._engine.dataflow import dtype_of, shape_of
from jaxgrad._engine.interpreter import AnyJaxpr, bind, interpret, jaxpr_of

_CHOOSERS: dict[str, Callable[[core.JaxprEqn], Callable[..., jax.Array] | None]] = {
    "conv_general_dilated": convolutions.convolution_rule,
    "dot_general": products.product_rule,
    **dict.fromkeys(pooling.POOLINGS, pooling.pooling_rule),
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
    if _rule_for(eqn) in convolutions.OF_IMAGES:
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
