"""Runs a traced function an equation at a time, so that each can be read or replaced on the way."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.extend import core

T = TypeVar("T")
Atom = core.Var | core.Literal
AnyJaxpr = core.ClosedJaxpr | core.Jaxpr

_CALLS = ("jit", "remat2", "checkpoint", "closed_call")


def jaxpr_of(function: AnyJaxpr) -> core.Jaxpr:
    return function.jaxpr if isinstance(function, core.ClosedJaxpr) else function


def interpret(
    function: AnyJaxpr,
    arguments: Sequence[T],
    apply: Callable[[core.JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[jax.Array], T],
) -> list[T]:
    """The outputs, where `apply` gives an equation's results from its operands."""
    jaxpr = jaxpr_of(function)
    consts = map(constant, getattr(function, "consts", ()))
    values = dict(zip(jaxpr.constvars, consts, strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Atom) -> T:
        return constant(var.val) if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, [read(var) for var in eqn.invars]), strict=True))
    return [read(var) for var in jaxpr.outvars]


def bind(eqn: core.JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The equation's own results."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def callee(eqn: core.JaxprEqn) -> AnyJaxpr | None:
    """The function that an equation does nothing but call."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
