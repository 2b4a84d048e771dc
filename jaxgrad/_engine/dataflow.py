"""Questions about a traced function that are answered by following its inputs through it."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.extend import core

Fact = TypeVar("Fact")
"""Something known of an array. None stands for nothing."""

_CALLS = ("jit", "remat2", "checkpoint", "closed_call")
_KEEP_VALUES = frozenset(
    "slice dynamic_slice gather squeeze reshape transpose broadcast_in_dim copy rev split "
    "round floor ceil stop_gradient".split()
)
"""Whole numbers in the first operand come out of these unchanged."""


def callee(eqn: core.JaxprEqn) -> core.ClosedJaxpr | core.Jaxpr | None:
    """The function that an equation does nothing but call."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))


def propagate(
    function: core.ClosedJaxpr | core.Jaxpr,
    inputs: Sequence[Fact | None],
    rule: Callable[[core.JaxprEqn, list[Fact | None]], Fact | None],
) -> list[Fact | None]:
    """What is known of the outputs. `rule` gives an equation's fact from those of its operands."""
    jaxpr = getattr(function, "jaxpr", function)
    facts = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: core.Var | core.Literal) -> Fact | None:
        return None if isinstance(var, core.Literal) else facts.get(var)

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if all(fact is None for fact in operands):
            continue
        if (inner := callee(eqn)) is not None:
            results = propagate(inner, operands, rule)
        else:
            results = [rule(eqn, operands)] * len(eqn.outvars)
        facts.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


class IntegerUse(enum.Enum):
    """Whether a function of floats makes integers of them, as it would of ids."""

    NEVER = enum.auto()
    SOMETIMES = enum.auto()
    ONLY = enum.auto()
    """It does nothing else with them, so it could as well be given integers."""


def integer_use(function: core.ClosedJaxpr) -> IntegerUse:
    """What a function does with its last argument."""
    seen = set()

    def rule(eqn: core.JaxprEqn, operands: list[str | None]) -> str | None:
        name = eqn.primitive.name
        if name == "convert_element_type" and _is_integer(eqn.outvars[0]):
            if jnp.issubdtype(_dtype(eqn.invars[0]), jnp.floating):
                seen.add("cast")
            return None
        if name in _KEEP_VALUES:
            return operands[0]
        if "as given" in operands:
            seen.add("arithmetic")
        return "computed"

    others = [None] * (len(function.jaxpr.invars) - 1)
    outputs = propagate(function, [*others, "as given"], rule)
    if "cast" not in seen:
        return IntegerUse.NEVER
    is_mixed = "arithmetic" in seen or "as given" in outputs
    return IntegerUse.SOMETIMES if is_mixed else IntegerUse.ONLY


def may_overflow(function: core.ClosedJaxpr, bounds: Sequence[float | None]) -> bool:
    """Whether a product or power of integers can wrap around, for inputs up to these sizes."""
    overflows = []

    def rule(eqn: core.JaxprEqn, operands: list[float | None]) -> float | None:
        name, result = eqn.primitive.name, eqn.outvars[0] if eqn.outvars else None
        if result is None or not _is_integer(result):
            return None
        sizes = [
            float(np.abs(var.val).max()) if isinstance(var, core.Literal) else bound
            for var, bound in zip(eqn.invars, operands, strict=True)
        ]
        known = [size for size in sizes if size is not None]
        if name in ("mul", "square", "integer_pow"):
            power = 2 if name == "square" else eqn.params.get("y", 1)
            size = math.prod(known * power)
            overflows.append(size > np.iinfo(_dtype(result)).max)
            return size
        if name in ("min", "rem"):
            return min(known)
        if name == "div" and isinstance(eqn.invars[1], core.Literal):
            return known[0] / max(known[1], 1)
        if name in _KEEP_VALUES or name in ("add", "sub", "max", "neg", "abs", "select_n"):
            return max(known)
        return operands[0] if name == "convert_element_type" else None

    propagate(function, bounds, rule)
    return any(overflows)


def _dtype(var: core.Var | core.Literal) -> Any:
    """A token has none, and counts as a boolean."""
    return getattr(var.aval, "dtype", np.bool_)


def _is_integer(var: core.Var | core.Literal) -> bool:
    return jnp.issubdtype(_dtype(var), jnp.integer)
