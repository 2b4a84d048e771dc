"""Python's own operations: on sizes, which are numbers while tracing, and on several results."""

import math
import operator
from collections.abc import Callable

import jax

from jaxgrad._models.operations.table import operation

_LARGEST = 2**63


@operation("getitem")
def getitem(input: jax.Array, index: int) -> jax.Array:
    if not isinstance(input, tuple):
        raise TypeError("It takes the results of an operation that has several.")
    return input[index]


@operation("sym_size")
def sym_size(input: jax.Array, dim: int) -> int:
    return input.shape[dim]


@operation("sym_numel")
def sym_numel(input: jax.Array) -> int:
    return input.size


def _checked(size: float) -> float:
    """Python's integers have no bound, and a file could ask for one that fills the memory."""
    if not isinstance(size, int | float) or abs(size) > _LARGEST:
        raise ValueError(f"A size must be a number that fits in 64 bits, not {size!r:.40}.")
    return size


def _power(base: float, exponent: float) -> float:
    _checked(math.pow(base, exponent))
    return base**exponent


def _of_one(function: Callable[[float], float]) -> Callable[..., float]:
    def apply(input: float) -> float:
        return function(_checked(input))

    return apply


def _of_two(function: Callable[[float, float], float]) -> Callable[..., float]:
    def apply(input: float, other: float) -> float:
        return _checked(function(_checked(input), _checked(other)))

    return apply


_UNARY: dict[str, Callable[[float], float]] = {
    "neg": operator.neg,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "sqrt": math.sqrt,
}
_BINARY: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "truediv": operator.truediv,
    "mod": operator.mod,
    "pow": _power,
    "max": max,
    "min": min,
}
for _name, _unary in _UNARY.items():
    operation(f"size_{_name}")(_of_one(_unary))
for _name, _binary in _BINARY.items():
    operation(f"size_{_name}")(_of_two(_binary))
